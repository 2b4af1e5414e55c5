"""Chunk sizes and the order of prompts, on a scheduler whose steps take known times."""

import logging
from itertools import pairwise, permutations, product
from random import Random

import pytest

from baton.engine.step_work import step_size
from baton.scheduler.events import FirstTokenArrived, PullFinished, RequestArrived, StepMeasured
from baton.scheduler.prefill_order import OLDEST_SHARE, _schedule_on_time
from baton.scheduler.request import RequestStatus
from baton_common.step_cost import EFFICIENT_PREFILL_SHARE, MIN_PREFILL_SHARE, StepCost
from baton_proto.v1.worker_pb2 import Peer, TransferStats
from tests.baton.scheduler.test_scheduler import SchedulerHarness, new_request, shapes
from tests.support.simulation import random_tokens

COST = StepCost(0.01, 0.0005, 0.001, 2e-6, 2e-7)


class TimedHarness(SchedulerHarness):
    """Runs steps that take exactly what `cost` predicts, and records when each token comes."""

    def __init__(self, cost=COST, tokens=16384, **changes):
        super().__init__(tokens, **changes)
        self.cost, self.now, self.arrivals, self.token_times = cost, 0.0, {}, {}
        self.scheduler.handle(StepMeasured(0, cost))

    def add_prompt(self, id, length, max_tokens=1, **fields):
        self.arrivals[id], self.token_times[id] = self.now, []
        return self.add(id, random_tokens(length, len(self.arrivals)), max_tokens, **fields)

    def commit(self, plan):
        seconds = self.cost.seconds(step_size(plan.spans))
        self.now += seconds
        self.scheduler.handle(StepMeasured(seconds, self.cost))
        super().commit(plan)
        for id, times in self.token_times.items():
            times += [self.now] * (len(self.output_tokens(id)) - len(times))

    def run_until_first_token(self, id):
        plans = []
        while not self.token_times[id]:
            plans.append(self.step())
        return plans

    def start_streams(self, count, max_tokens=1000):
        for index in range(count):
            self.add_prompt(f"stream {index}", 4, max_tokens)
        for index in range(count):
            self.run_until_first_token(f"stream {index}")

    def ttft(self, id):
        return self.token_times[id][0] - self.arrivals[id]

    def gaps(self, id):
        return [after - before for before, after in pairwise(self.token_times[id])]


def chunk_length(plan):
    return max(span.end - span.start for span in plan.spans)


@pytest.mark.parametrize("itl_target", [0.05, 0.1, 0.3])
def test_chunks_fill_the_gap_target_and_shrink_as_their_context_grows(itl_target):
    harness = TimedHarness(itl_target=itl_target)
    harness.start_streams(4)
    harness.add_prompt("long", 4000)
    plans = harness.run_until_first_token("long")
    assert all(0.95 * itl_target < gap <= itl_target for gap in harness.gaps("stream 0")[:-1])
    assert chunk_length(plans[-2]) < 0.7 * chunk_length(plans[0])


@pytest.mark.parametrize(("ttft_target", "length"), [(0.5, 233), (2, 512)])
def test_without_streams_a_step_takes_half_the_ttft_target_up_to_the_ceiling(ttft_target, length):
    harness = TimedHarness(ttft_target=ttft_target)
    harness.add_prompt("long", 2000)
    assert shapes(harness.step()) == [(0, length, False)]


@pytest.mark.parametrize("ttft_target", [0.001, 0.02])
def test_a_ttft_target_that_no_step_can_meet_leaves_chunks_efficient(ttft_target):
    harness = TimedHarness(ttft_target=ttft_target)
    harness.start_streams(1)
    harness.step()
    harness.add_prompt("long", 2000)
    harness.step()
    without_prompt, with_prompt = harness.gaps("stream 0")[-2:]
    assert 1 - without_prompt / with_prompt == pytest.approx(EFFICIENT_PREFILL_SHARE, abs=0.02)


@pytest.mark.parametrize("targets", list(product([0.001, 3600], repeat=2)))
def test_extreme_targets_finish_every_request(targets):
    harness = TimedHarness(ttft_target=targets[0], itl_target=targets[1])
    for index, length in enumerate([1, 2, 700, 30]):
        harness.add_prompt(str(index), length, 5)
    harness.drain()
    assert [len(times) for times in harness.token_times.values()] == [5] * 4


def test_a_worker_that_expects_streams_keeps_the_gap_target_without_any():
    harness = TimedHarness()
    harness.scheduler.prefill.expects_streams = True
    harness.add_prompt("long", 2000)
    harness.step()
    assert 0.095 < harness.now <= 0.1


def test_the_first_step_of_a_handed_off_stream_is_short():
    harness = TimedHarness()
    harness.scheduler.handle(RequestArrived(new_request("a", 9, prefill_peer=Peer(id="prefill"))))
    harness.add_prompt("long", 2000)
    before = harness.step()
    harness.scheduler.handle(PullFinished("a", TransferStats(tokens=10)))
    harness.scheduler.handle(FirstTokenArrived("a", [5]))
    first, second = harness.step(), harness.step()
    assert [chunk_length(plan) for plan in (before, first, second)] == [512, 2, 78]


@pytest.mark.parametrize(
    ("cost", "num_streams", "share"),
    [
        (StepCost(0.01, 0.01, 0.0001, 1e-9, 1e-9), 20, MIN_PREFILL_SHARE),
        (StepCost(0.2, 0.0001, 0.001, 1e-9, 1e-9), 1, EFFICIENT_PREFILL_SHARE),
    ],
)
def test_prompts_advance_where_decoding_exceeds_the_target(cost, num_streams, share, caplog):
    harness = TimedHarness(cost, chunk=8192, tokens=65536, context_length=65536)
    harness.start_streams(num_streams, max_tokens=100)
    harness.step()
    harness.add_prompt("long", 30_000)
    harness.step()
    without_prompt, with_prompt = harness.gaps("stream 0")[-2:]
    assert 1 - without_prompt / with_prompt == pytest.approx(share, abs=0.01)
    with caplog.at_level(logging.WARNING):
        harness.run_until_first_token("long")
    (record,) = caplog.records
    assert "--itl-target" in record.message


def test_a_prompt_advances_even_if_reading_its_context_exceeds_the_target():
    harness = TimedHarness(StepCost(0.01, 0.0005, 0.001, 1e-4, 1e-9))
    harness.start_streams(1)
    harness.add_prompt("long", 3000)
    assert min(map(chunk_length, harness.run_until_first_token("long")[:-1])) > 30


@pytest.mark.parametrize("num_streams", [0, 2])
def test_a_short_prompt_passes_a_long_one(num_streams):
    harness = TimedHarness()
    harness.start_streams(num_streams)
    harness.add_prompt("long", 8000)
    harness.step()
    harness.add_prompt("short", 20)
    assert len(harness.run_until_first_token("short")) == 1
    assert harness.ttft("short") <= 0.1


@pytest.mark.parametrize("policy", ["lpm", "fcfs"])
def test_the_other_policies_finish_a_prompt_before_the_next(policy):
    harness = TimedHarness(schedule_policy=policy)
    harness.add_prompt("long", 2000)
    harness.step()
    harness.add_prompt("short", 20)
    harness.run_until_first_token("short")
    assert harness.token_times["long"]


def test_a_short_prompt_does_not_pass_one_that_it_would_make_late():
    harness = TimedHarness()
    harness.add_prompt("urgent", 1600)
    for _ in range(2):
        harness.step()
    harness.add_prompt("short", 400)
    harness.drain()
    assert harness.token_times["urgent"] < harness.token_times["short"]
    assert max(harness.ttft("urgent"), harness.ttft("short")) <= 2


@pytest.mark.parametrize(("policy", "num_on_time"), [("deadline", 4), ("fcfs", 1)])
def test_as_many_prompts_as_possible_meet_the_target(policy, num_on_time):
    harness = TimedHarness(schedule_policy=policy)
    for index, length in enumerate([1300, 1300, 300, 300, 300, 300]):
        harness.add_prompt(str(index), length)
    harness.drain()
    assert sum(harness.ttft(id) <= 2 for id in harness.arrivals) == num_on_time


def test_short_prompts_that_never_end_leave_a_long_one_its_share():
    harness = TimedHarness(tokens=65536)
    long = harness.add_prompt("long", 3000)
    for index in range(40):
        if harness.token_times["long"]:
            break
        for each in range(3):
            harness.add_prompt(f"short {index} {each}", 200)
        harness.step()
    assert long.num_prompt_tokens / harness.num_computed_tokens >= 0.9 * OLDEST_SHARE
    assert harness.token_times["long"]


def run_beside_short_prompts(harness, num_steps, before_step=lambda: None):
    """Runs steps for which there are always more short prompts than fit."""
    for index in range(num_steps):
        for each in range(3):
            harness.add_prompt(f"short {index} {each}", 200)
        before_step()
        harness.step()


def add_grammar_stream(harness):
    """Starts a stream, and returns a function that appends tokens as jump-forward decoding does."""
    stream = harness.add_prompt("stream", 4, 1000)
    harness.run_until_first_token("stream")
    return lambda: [stream.append(token) for token in (1, 2)]


def test_a_prompt_for_whose_prefix_the_oldest_waits_is_not_starved():
    harness = TimedHarness(tokens=65536)
    shared = random_tokens(2000, 99)
    oldest = harness.add("oldest", shared + random_tokens(100, 98))
    harness.add("shorter", shared)
    harness.step()
    assert harness.admitted == ["shorter"]
    run_beside_short_prompts(harness, 40)
    assert oldest.status is RequestStatus.FINISHED


def test_a_stream_with_forced_tokens_does_not_count_as_the_oldest_prompt():
    harness = TimedHarness(tokens=65536)
    force_tokens = add_grammar_stream(harness)
    harness.add_prompt("long", 600)
    run_beside_short_prompts(harness, 40, force_tokens)
    assert harness.token_times["long"]


def test_forced_tokens_do_not_stall_a_prompt_whose_context_fills_the_step():
    harness = TimedHarness(StepCost(0.01, 0.0005, 0.001, 1e-4, 1e-9))
    force_tokens = add_grammar_stream(harness)
    harness.add_prompt("long", 1500)
    for _ in range(60):
        force_tokens()
        harness.step()
    assert harness.token_times["long"]


def test_lower_priorities_do_not_make_a_prompt_late():
    harness = TimedHarness(enable_priority_scheduling=True)
    urgent = harness.add_prompt("urgent", 1600, priority=1)
    for _ in range(2):
        harness.step()
    for index in range(4):
        harness.add_prompt(f"unimportant {index}", 400)
    harness.add_prompt("short", 400, priority=1)
    harness.drain()
    assert harness.ttft(urgent.id) <= 2


def test_a_preempted_stream_is_computed_again_before_new_prompts():
    harness = TimedHarness(tokens=4096, disable_radix_cache=True, enable_priority_scheduling=True)
    stream = harness.add_prompt("stream", 2000, max_tokens=5)
    harness.run_until_first_token("stream")
    harness.add_prompt("important", 3000, priority=1)
    harness.run_until_first_token("important")
    assert stream.num_preemptions == 1
    num_before = len(harness.token_times["stream"])
    harness.add_prompt("new", 1000)
    harness.drain()
    assert harness.token_times["stream"][num_before] < harness.token_times["new"][0]


def test_a_higher_priority_goes_before_a_shorter_prompt():
    harness = TimedHarness(enable_priority_scheduling=True)
    harness.add_prompt("short", 20)
    harness.add_prompt("important", 3000, priority=1)
    harness.drain()
    assert harness.token_times["important"] <= harness.token_times["short"]


def test_no_step_is_planned_behind_a_long_one_so_that_a_new_prompt_is_next():
    harness = TimedHarness()
    harness.add_prompt("long", 4000)
    first = harness.scheduler.plan()
    assert harness.scheduler.plan() is None
    harness.add_prompt("short", 20)
    harness.commit(first)
    assert (0, 20, True) in shapes(harness.step())


@pytest.mark.parametrize("seed", range(30))
def test_no_order_of_jobs_has_more_on_time(seed):
    random = Random(seed)
    durations = [random.randint(1, 9) for _ in range(5)]
    deadlines = sorted(random.randint(0, 20) for _ in durations)

    def count_on_time(order):
        ends = [sum(durations[each] for each in order[: n + 1]) for n in range(len(order))]
        return sum(end <= deadlines[job] for job, end in zip(order, ends, strict=True))

    chosen = _schedule_on_time(durations, deadlines)
    assert len(chosen) == count_on_time(chosen) == max(map(count_on_time, permutations(range(5))))
