"""Batching, admission, preemption and status transitions, on a scheduler without an engine."""

from collections import defaultdict
from itertools import product

import numpy as np
import pytest

from baton.cache.manager import KVCacheManager
from baton.hisparse.config import HiSparseConfig
from baton.hisparse.extension import HiSparseExtension
from baton.scheduler.events import (
    FirstTokenArrived,
    FlushCommand,
    PullFinished,
    ReleaseCommand,
    RequestArrived,
)
from baton.scheduler.limits import NO_LIMITS
from baton.scheduler.plan import StepResult
from baton.scheduler.queue import MAX_OVERTAKES
from baton.scheduler.request import TRANSITIONS, Request, RequestStatus
from baton.scheduler.scheduler import Scheduler
from baton_common.cache_namespace import namespace_for
from baton_proto.v1.worker_pb2 import (
    FINISH_INTERRUPTED,
    FINISH_LENGTH,
    FINISH_STOP,
    Peer,
    Sampling,
    Submit,
    TransferStats,
)
from baton_sim.device import make_kv_group
from tests.support.simulation import random_tokens, settings

SAMPLED_TOKEN = 7


class SchedulerHarness:
    """A scheduler whose steps always sample the same token."""

    def __init__(self, tokens=1024, chunk=512, limits=NO_LIMITS, **changes):
        cache = KVCacheManager([make_kv_group("kv", 4)], tokens)
        self.scheduler = Scheduler(cache, settings(**changes), chunk, limits=limits)
        self.outputs = defaultdict(list)
        self.admitted = []
        self.num_computed_tokens = 0

    def add(self, id, tokens, max_tokens=1, priority=0, **sampling):
        prompt = np.array(tokens, "<i4").tobytes()
        submit = Submit(tokens=prompt, max_tokens=max_tokens, sampling=Sampling(**sampling))
        submit.priority = priority
        self.scheduler.handle(RequestArrived(request := Request.from_submit(id, 0, submit)))
        return request

    def commit(self, plan):
        self.num_computed_tokens += sum(span.end - span.start for span in plan.spans)
        num_samples = sum(span.samples_token for span in plan.spans)
        self.scheduler.commit(StepResult([SAMPLED_TOKEN] * num_samples, [None] * num_samples))
        self.collect()

    def collect(self):
        for output in self.scheduler.take_actions().reports[0].outputs:
            self.outputs[output.attempt_id].append(output)
            if output.HasField("cached_tokens"):
                self.admitted.append(output.attempt_id)

    def step(self):
        if plan := self.scheduler.plan():
            self.commit(plan)
        return plan

    def drain(self):
        while self.step():
            pass
        assert not self.scheduler.requests
        assert self.scheduler.load_report().in_use_tokens == 0

    def output_tokens(self, id):
        return [token for output in self.outputs[id] for token in output.tokens]


def shapes(plan):
    return [(span.start, span.end, span.samples_token) for span in plan.spans]


def test_a_long_prompt_goes_in_chunks_while_a_stream_goes_on():
    harness = SchedulerHarness(chunk=8)
    harness.add("stream", random_tokens(3, 0), 10)
    harness.step()
    harness.add("long", random_tokens(20, 1))
    assert [shapes(harness.step()) for _ in range(3)] == [
        [(3, 4, True), (0, 8, False)],
        [(4, 5, True), (8, 16, False)],
        [(5, 6, True), (16, 20, True)],
    ]


def test_the_next_plan_refers_to_a_token_that_is_still_being_sampled():
    harness = SchedulerHarness()
    harness.add("a", random_tokens(3, 0), 2)
    first, second = harness.scheduler.plan(), harness.scheduler.plan()
    assert (first.spans[0].input_in_flight, second.spans[0].input_in_flight) == (False, True)
    harness.commit(first)
    assert harness.scheduler.plan() is None  # no step is spent beyond max_tokens
    harness.commit(second)
    assert [output.finish for output in harness.outputs["a"]][-1] == FINISH_LENGTH


@pytest.mark.parametrize("ending", ["abort", "stop token"])
def test_a_step_in_flight_keeps_the_pages_of_a_request_that_has_ended(ending):
    harness = SchedulerHarness()
    harness.add(
        "a", random_tokens(6, 0), 10, stop_tokens=[SAMPLED_TOKEN] if ending == "stop token" else []
    )
    first, second = harness.scheduler.plan(), harness.scheduler.plan()
    harness.commit(first)
    if ending == "abort":
        harness.scheduler.handle(ReleaseCommand("a"))
    else:
        assert harness.outputs["a"][-1].finish == FINISH_STOP
    assert (
        harness.scheduler.load_report().admitted,
        harness.scheduler.load_report().in_use_tokens,
    ) == (0, 8)
    harness.commit(second)
    assert (harness.output_tokens("a"), harness.scheduler.load_report().in_use_tokens) == (
        [SAMPLED_TOKEN],
        0,
    )


def test_a_prefix_shared_by_waiting_requests_is_computed_once():
    harness = SchedulerHarness(chunk=64)
    for index in range(8):
        harness.add(str(index), random_tokens(101, 31) + random_tokens(5, index))
    harness.drain()
    assert harness.num_computed_tokens == 101 + 8 * 5


@pytest.mark.parametrize(("policy", "order"), [("lpm", "cba"), ("fcfs", "abc")])
def test_the_order_of_admission(policy, order):
    harness = SchedulerHarness(max_running_requests=1, schedule_policy=policy)
    harness.add("warm", random_tokens(40, 31))
    harness.drain()
    for index, id in enumerate("abc"):
        harness.add(id, random_tokens(40, 31)[: 15 * index] + random_tokens(10, index))
    harness.drain()
    assert "".join(harness.admitted[1:]) == order


def test_a_stream_of_cache_hits_starves_nobody():
    harness = SchedulerHarness(max_running_requests=1)
    harness.add("warm", random_tokens(40, 31))
    harness.drain()
    harness.add("cold", random_tokens(10, 0))
    for index in range(2 * MAX_OVERTAKES):
        harness.add(f"hit {index}", random_tokens(40, 31))
        harness.step()
    assert harness.admitted[1:].index("cold") == MAX_OVERTAKES


@pytest.mark.parametrize(("policy", "max_passes"), [("lpm", 0), ("deadline", MAX_OVERTAKES)])
def test_small_requests_do_not_starve_one_that_needs_the_whole_pool(policy, max_passes):
    harness = SchedulerHarness(64, schedule_policy=policy)
    harness.add("first", random_tokens(4, 1), 3)
    harness.step()
    harness.add("large", random_tokens(63, 0))
    for index in range(2 * MAX_OVERTAKES):
        harness.add(str(index), random_tokens(4, 2 + index), 3)
        harness.step()
    assert harness.admitted.index("large") <= 1 + max_passes


def test_the_request_that_is_cheapest_to_recompute_is_preempted():
    harness = SchedulerHarness(128)
    requests = [
        harness.add("owner", random_tokens(48, 0) + random_tokens(12, 1), 40),
        harness.add("alone", random_tokens(20, 2), 40),
        harness.add(
            "sharer", random_tokens(48, 0) + random_tokens(2, 3), 40
        ),  # longer, but mostly shared
    ]
    while not harness.scheduler.num_preemptions:
        assert harness.step()
    assert [request.id for request in requests if request.num_preemptions] == ["sharer"]
    harness.drain()
    assert [len(harness.output_tokens(request.id)) for request in requests] == [40, 40, 40]


def test_a_request_for_no_tokens_only_fills_the_cache():
    harness = SchedulerHarness()
    harness.add("warm", random_tokens(10, 0), 0)
    harness.drain()
    assert (harness.output_tokens("warm"), harness.outputs["warm"][-1].finish) == (
        [],
        FINISH_LENGTH,
    )
    assert harness.scheduler.cache.tree.match(np.array(random_tokens(10, 0)), "").length == 10


def test_without_the_radix_cache_nothing_is_reused_or_kept():
    harness = SchedulerHarness(disable_radix_cache=True)
    for id in "ab":
        harness.add(id, random_tokens(40, 0))
        harness.drain()
    assert (harness.num_computed_tokens, harness.scheduler.load_report().evictable_tokens) == (
        80,
        0,
    )


def test_a_failed_step_ends_its_requests_and_caches_nothing_of_theirs():
    harness = SchedulerHarness(max_running_requests=1)
    harness.add("doomed", random_tokens(10, 0), 5)
    harness.add("waiting", random_tokens(10, 0), 5)
    harness.scheduler.plan()
    second = harness.scheduler.plan()
    harness.scheduler.fail("out of luck")
    harness.commit(second)
    harness.drain()
    last = harness.outputs["doomed"][-1]
    assert (last.finish, last.error, harness.output_tokens("doomed")) == (
        FINISH_INTERRUPTED,
        "out of luck",
        [],
    )
    assert (harness.outputs["waiting"][0].cached_tokens, len(harness.output_tokens("waiting"))) == (
        0,
        5,
    )


def test_a_preempted_request_goes_before_those_that_are_aged():
    harness = SchedulerHarness(64, max_running_requests=2)
    pair = [harness.add(id, random_tokens(20, seed), 30) for seed, id in enumerate("ab")]
    harness.step()
    harness.add("aged", random_tokens(4, 2))
    harness.scheduler.waiting._num_admissions += 2 * MAX_OVERTAKES
    while not harness.scheduler.num_preemptions:
        harness.step()
    (victim,) = (request for request in pair if request.num_preemptions)
    while victim.block_table is None:
        assert "aged" not in harness.admitted
        harness.step()


@pytest.mark.parametrize(("enabled", "order"), [(True, "bca"), (False, "abc")])
def test_priority_orders_admission_only_where_it_is_enabled(enabled, order):
    harness = SchedulerHarness(max_running_requests=1, enable_priority_scheduling=enabled)
    for seed, (id, priority) in enumerate({"a": -1, "b": 5, "c": 0}.items()):
        harness.add(id, random_tokens(10, seed), priority=priority)
    harness.drain()
    assert "".join(harness.admitted) == order


@pytest.mark.parametrize("limit", [{"tokens": 128}, {"max_running_requests": 2}])
def test_a_higher_priority_preempts_the_lowest_and_an_equal_one_nobody(limit):
    harness = SchedulerHarness(enable_priority_scheduling=True, **limit)
    low, middle = (harness.add(str(n), random_tokens(40, n), 20, priority=n) for n in (1, 2))
    harness.step()
    harness.add("equal", random_tokens(40, 3), priority=1)
    for _ in range(3):
        harness.step()
    assert harness.scheduler.num_preemptions == 0
    harness.add("high", random_tokens(50, 4), priority=3)
    for _ in range(2):
        harness.step()
    assert (harness.output_tokens("high"), low.num_preemptions, middle.num_preemptions) == (
        [SAMPLED_TOKEN],
        1,
        0,
    )
    harness.drain()
    assert len(harness.output_tokens("1")) == 20


def test_when_pages_run_out_the_lowest_priority_is_preempted_whatever_its_cost():
    harness = SchedulerHarness(128, enable_priority_scheduling=True)
    low, high = (
        harness.add("low", random_tokens(60, 0), 50),
        harness.add("high", random_tokens(8, 1), 50, priority=1),
    )
    harness.drain()
    assert (low.num_preemptions, high.num_preemptions) == (1, 0)


def test_admission_leaves_room_to_grow_and_after_a_preemption_all_of_it():
    harness = SchedulerHarness(512)
    for seed in range(30):
        harness.add(str(seed), random_tokens(16, seed), 112)
    harness.step()
    assert len(harness.admitted) == 10  # each counts for 16 + 28 and a page; 25 prompts would fit
    harness.drain()
    assert harness.scheduler.num_preemptions <= 6  # until only the four that fit are left


def test_a_features_limits_cap_the_batch_and_its_step_resource_only_the_prefills():
    config = HiSparseConfig(0, True, 1, 4, 8, 8, prefill_scratch_tokens=100, num_buffers=3)
    extension = HiSparseExtension(config, make_kv_group("kv", 4))
    harness = SchedulerHarness(limits=extension.scheduler_limits())
    for index in range(4):
        harness.add(str(index), [index + 1] * 45, max_tokens=5)
    assert shapes(harness.step()) == [(0, 45, True)] * 2
    assert shapes(harness.step()) == [(45, 46, True)] * 2 + [(0, 45, True)]
    assert shapes(harness.step()) == [(46, 47, True)] * 2 + [(45, 46, True)]
    load = harness.scheduler.load_report()
    assert (load.running, load.queued) == (3, 1)
    harness.drain()
    assert [harness.output_tokens(str(index)) for index in range(4)] == [[SAMPLED_TOKEN] * 5] * 4


def test_an_output_carries_the_stats_of_its_step_and_the_scheduler_adds_them_up():
    harness = SchedulerHarness()
    harness.add("a", random_tokens(5, 0), 2)
    for hits, misses in (0, 0), (3, 2):
        harness.scheduler.plan()
        stats = {"hits": [hits], "misses": [misses]}
        harness.scheduler.commit(StepResult([SAMPLED_TOKEN], [None], stats=stats))
    harness.collect()
    _, first, last = harness.outputs["a"]
    assert dict(first.stats) == {"hits": 0, "misses": 0}
    assert dict(last.stats) == harness.scheduler.stats == {"hits": 3, "misses": 2}


def new_request(id, max_tokens=1, **fields):
    prompt = np.array(random_tokens(10, 0), "<i4").tobytes()
    return Request.from_submit(id, 0, Submit(tokens=prompt, max_tokens=max_tokens, **fields))


@pytest.mark.parametrize(("before", "after"), list(product(RequestStatus, repeat=2)))
def test_only_the_listed_status_transitions_are_allowed(before, after):
    request = new_request("a")
    request.status = before
    if after in TRANSITIONS[before]:
        request.set_status(after)
        assert request.status is after
    else:
        with pytest.raises(AssertionError, match="cannot become"):
            request.set_status(after)


def test_the_statuses_of_a_prefill_request():
    harness, request = SchedulerHarness(), new_request("a", hold_kv=True)
    harness.scheduler.handle(RequestArrived(request))
    assert request.status is RequestStatus.WAITING
    plan = harness.scheduler.plan()
    assert request.status is RequestStatus.RUNNING
    harness.commit(plan)
    assert (request.status, harness.scheduler.load_report().in_use_tokens) == (
        RequestStatus.HELD,
        12,
    )
    harness.scheduler.handle(ReleaseCommand("a"))
    assert (request.status, harness.scheduler.load_report().in_use_tokens) == (
        RequestStatus.FINISHED,
        0,
    )


def test_the_statuses_of_a_decode_request():
    harness, request = SchedulerHarness(), new_request("a", 3, prefill_peer=Peer(id="prefill"))
    harness.scheduler.handle(RequestArrived(request))
    assert harness.step() is None
    assert request.status is RequestStatus.PULLING
    harness.scheduler.handle(PullFinished("a", TransferStats(tokens=10)))
    assert (request.status, harness.step()) == (RequestStatus.RUNNING, None)
    harness.scheduler.handle(FirstTokenArrived("a", [5]))
    harness.drain()
    assert (request.status, harness.num_computed_tokens) == (RequestStatus.FINISHED, 2)


def test_a_prefix_fetch_fills_the_cache_without_a_step_or_an_output():
    scheduler = SchedulerHarness().scheduler
    fetch = Request.prefix_fetch(request := new_request("a"), Peer(id="peer"), 8)
    scheduler.handle(RequestArrived(fetch))
    assert scheduler.plan() is None
    scheduler.handle(PullFinished(fetch.id, TransferStats(tokens=8)))
    actions = scheduler.take_actions()
    assert (actions.pulls, actions.reports, fetch.status) == ([fetch], {}, RequestStatus.FINISHED)
    assert scheduler.cache.tree.match_length(request.prompt_tokens, "") == 8


def test_pinned_kv_outlives_its_request_and_a_flush():
    harness = SchedulerHarness()
    scheduler, request = harness.scheduler, harness.add("a", random_tokens(10, 0))
    harness.drain()
    assert scheduler.lease_kv("a", request.prompt_tokens, "", [range(4, 11)]) is None
    leased = scheduler.lease_kv("a", request.prompt_tokens, "", [range(4, 8)])
    scheduler.handle(FlushCommand())
    assert scheduler.load_report().in_use_tokens == 4
    leased.lease.release()
    assert scheduler.load_report().in_use_tokens == 0


def test_a_flush_of_one_namespace_leaves_the_sessions_of_another():
    harness = SchedulerHarness()
    for name in "ab":
        key = namespace_for(name) + "chat"
        harness.scheduler.handle(RequestArrived(new_request(name, session=key, cache_salt=key)))
    while harness.step():
        pass
    harness.scheduler.handle(FlushCommand(namespace_for("a")))
    assert harness.scheduler.load_report().sessions == 1
