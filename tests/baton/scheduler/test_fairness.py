"""An API call with many samples or prompts shares a worker fairly with other calls."""

import asyncio
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from baton.scheduler.events import RequestArrived
from baton.scheduler.queue import MAX_OVERTAKES, MAX_RANKED_PER_CALL
from baton.scheduler.request import Request
from baton.scheduler.scheduler import PROTECTED_TOKENS
from baton_proto.v1.worker_pb2 import Sampling, Submit
from baton_sim.scenario import check_no_leaks, run_request
from tests.baton.scheduler.test_scheduler import SchedulerHarness
from tests.support.simulation import make_request, new_cluster, random_tokens, settings, simulated


def add_call(harness, call, prompts, max_tokens, priority=0, hold=False):
    requests = []
    for index, prompt in enumerate(prompts):
        submit = Submit(
            tokens=np.array(prompt, "<i4").tobytes(),
            max_tokens=max_tokens,
            sampling=Sampling(sample_index=index),
            call_id=call,
            priority=priority,
            hold_kv=hold,
        )
        requests.append(Request.from_submit(f"{call}{index}", 0, submit))
        harness.scheduler.handle(RequestArrived(requests[-1]))
    return requests


def steps_until(harness, condition):
    steps = 0
    while not condition():
        assert harness.step()
        steps += 1
    return steps


@pytest.mark.parametrize("calls", ["a", "abc"])
@pytest.mark.parametrize(
    ("limits", "age"),
    [
        pytest.param({"tokens": 1 << 16, "max_running_requests": 8}, 5, id="batch size"),
        pytest.param({"tokens": 1024}, 5, id="room to grow"),
        pytest.param({"tokens": 1024}, 60, id="pages"),
    ],
)
def test_a_small_request_is_served_at_once_beside_calls_that_hold_everything(calls, limits, age):
    harness = SchedulerHarness(**limits)
    samples = [
        each
        for seed, call in enumerate(calls)
        for each in add_call(harness, call, [random_tokens(20, seed)] * 32, 200)
    ]
    for _ in range(age):
        harness.step()
    assert harness.scheduler.load_report().queued
    harness.add("small", random_tokens(150, 9), 4)
    assert steps_until(harness, lambda: len(harness.output_tokens("small")) == 4) <= 8
    harness.drain()
    assert {len(harness.output_tokens(each.id)) for each in samples} == {200}


def test_large_calls_come_to_equal_shares_and_then_preempt_no_more():
    harness = SchedulerHarness(1 << 16, max_running_requests=12)
    calls = []
    for seed, call in enumerate("abc"):
        calls.append(add_call(harness, call, [random_tokens(20, seed)] * 16, 100))
        for _ in range(20):
            harness.step()
    assert [sum(each.req_index >= 0 for each in call) for call in calls] == [4, 4, 4]
    assert harness.scheduler.num_preemptions == 6 + 4


@pytest.mark.parametrize("policy", ["lpm", "fcfs"])
def test_prompts_that_end_at_once_alternate_with_other_calls(policy):
    harness = SchedulerHarness(max_running_requests=1, schedule_policy=policy)
    add_call(
        harness, "a", [random_tokens(40, 0) + random_tokens(5, index) for index in range(4)], 1
    )
    add_call(harness, "b", [random_tokens(10, 10 + index) for index in range(3)], 1)
    harness.drain()
    assert "".join(id[0] for id in harness.admitted) == "abababa"


def test_only_the_front_of_a_large_call_is_ranked_and_it_is_still_admitted_in_order():
    harness = SchedulerHarness(chunk=100)
    requests = add_call(harness, "a", [random_tokens(8, seed) for seed in range(30)], 1)
    ranked = [request for request, *_ in harness.scheduler.waiting.prompts({})]
    assert ranked == requests[:MAX_RANKED_PER_CALL]
    assert harness.step().num_tokens == 100
    harness.drain()
    assert harness.admitted == [request.id for request in requests]


# Under `deadline`, shorter prompts pass the call's first sample for four steps.
@pytest.mark.parametrize(("policy", "num_steps"), [("lpm", 30), ("deadline", 50)])
def test_a_stream_of_small_requests_does_not_starve_a_large_call(policy, num_steps):
    harness = SchedulerHarness(max_running_requests=1, schedule_policy=policy)
    samples = add_call(harness, "a", [random_tokens(20, 0)] * 8, 1)
    for index in range(num_steps):
        harness.add(f"small {index}", random_tokens(10, 1 + index))
        if index % 2:
            harness.add(f"other {index}", random_tokens(10, 1))
        harness.step()
    assert sum(bool(harness.output_tokens(each.id)) for each in samples) >= 4


@pytest.mark.parametrize("max_running", [9, 64])
@pytest.mark.parametrize("cached", [0, 3800])
def test_nobody_is_preempted_for_a_prompt_that_still_would_not_fit(max_running, cached):
    harness = SchedulerHarness(8192, max_running_requests=max_running)
    prompt = random_tokens(5000, 2)
    if cached:
        harness.add("earlier", prompt[:cached])
        harness.drain()
    harness.add("stream", random_tokens(4000, 1), 200)
    samples = add_call(harness, "a", [random_tokens(20, 0)] * 8, 100)
    steps_until(harness, lambda: all(harness.output_tokens(each.id) for each in samples))
    harness.add("large", prompt, 4)
    assert (
        steps_until(harness, lambda: all(len(harness.output_tokens(s.id)) == 100 for s in samples))
        < 100
    )
    assert (harness.scheduler.num_preemptions, harness.output_tokens("large")) == (0, [])
    harness.drain()


def test_a_prompt_that_does_not_fit_yet_and_the_small_calls_behind_it_are_all_served():
    harness = SchedulerHarness(8192, max_running_requests=9)
    harness.add("stream", random_tokens(4000, 1), 60)
    add_call(harness, "a", [random_tokens(20, 0)] * 128, 100)
    for _ in range(20):
        harness.step()
    harness.add("large", random_tokens(5000, 2), 4)
    for index in range(80):
        harness.add(f"small {index}", random_tokens(10, 3 + index), 4)
        harness.step()
    assert len(harness.output_tokens("large")) == len(harness.output_tokens("small 0")) == 4


def test_the_request_that_a_sample_is_preempted_for_is_admitted():
    harness = SchedulerHarness(1024)
    add_call(harness, "a", [random_tokens(20, 0)] * 2, 900)
    for _ in range(300):
        harness.step()
    harness.add("other", random_tokens(600, 1), 4)
    assert steps_until(harness, lambda: len(harness.output_tokens("other")) == 4) <= 8
    assert harness.scheduler.num_preemptions == 1


@pytest.mark.parametrize(("length", "ended"), [(500, 0), (300, 2)])
def test_held_requests_are_ended_only_for_a_prompt_that_then_fits(length, ended):
    harness = SchedulerHarness(1024)
    add_call(harness, "single", [random_tokens(600, 9)], 1, hold=True)
    held = add_call(harness, "a", [random_tokens(60, seed) for seed in range(4)], 1, hold=True)
    while harness.step():
        pass
    harness.add("large", random_tokens(length, 8))
    while harness.step():
        pass
    assert sum(each.id not in harness.scheduler.requests for each in held) == ended
    assert bool(harness.output_tokens("large")) == bool(ended)


@pytest.mark.parametrize("age", [0, 5], ids=["waiting", "preempted"])
def test_a_backlog_of_single_requests_overtakes_a_sample_only_so_often(age):
    harness = SchedulerHarness(1 << 16, max_running_requests=8)
    samples = add_call(harness, "a", [random_tokens(20, 0)] * 2, 400)
    for _ in range(age):
        harness.step()
    names = count()
    admissions_at_tokens = [0]
    while not any(len(harness.output_tokens(each.id)) == 400 for each in samples):
        while harness.scheduler.load_report().queued < 12:
            harness.add(f"single {(index := next(names))}", random_tokens(20, 1 + index), 20)
        before = [each.num_tokens for each in samples]
        harness.step()
        if all(each.num_tokens > length for each, length in zip(samples, before, strict=True)):
            admissions_at_tokens.append(len(harness.admitted))
    # Those that were waiting already, or that were admitted in the same step, did not overtake it.
    assert max(np.diff([*admissions_at_tokens, len(harness.admitted)])) <= MAX_OVERTAKES + 12 + 8
    assert min(len(harness.output_tokens(each.id)) for each in samples) >= 2 * PROTECTED_TOKENS


@pytest.mark.parametrize(
    "limits",
    [
        pytest.param({"tokens": 1 << 16, "max_running_requests": 8}, id="batch size"),
        pytest.param({"tokens": 2048}, id="pages"),
    ],
)
def test_starved_calls_do_not_hold_up_small_requests(limits):
    harness = SchedulerHarness(**limits)
    for seed, call in enumerate("abc"):
        add_call(harness, call, [random_tokens(20, seed)] * 128, 400)
    for _ in range(20):
        harness.step()
    for index in range(3 * MAX_OVERTAKES):
        harness.add(name := f"small {index}", random_tokens(40, 3 + index), 4)
        assert steps_until(harness, lambda name=name: len(harness.output_tokens(name)) == 4) <= 8
        for _ in range(index % 2):
            harness.step()


def test_samples_that_take_turns_still_compute_their_prompt_once():
    harness = SchedulerHarness(chunk=64, max_running_requests=4)
    for seed, call in enumerate("ab"):
        add_call(harness, call, [random_tokens(100, seed)] * 8, 1)
    harness.drain()
    assert harness.num_computed_tokens == 2 * (100 + 7)


def test_a_large_call_of_a_higher_priority_gives_up_nothing():
    harness = SchedulerHarness(max_running_requests=4, enable_priority_scheduling=True)
    add_call(harness, "a", [random_tokens(20, 0)] * 4, 20, priority=1)
    harness.step()
    harness.step()
    harness.add("small", random_tokens(4, 1))
    harness.drain()
    assert (harness.scheduler.num_preemptions, harness.admitted[-1]) == (0, "small")


@pytest.mark.parametrize("is_one_prompt", [True, False])
@simulated
async def test_a_small_request_passes_a_large_call_on_both_sides_of_a_handoff(is_one_prompt):
    async with new_cluster() as cluster:
        for role in "prefill", "decode":
            await cluster.add_worker(settings(role, max_total_tokens=512, max_running_requests=4))
        requests = [
            make_request(random_tokens(48, 0 if is_one_prompt else seed), 80) for seed in range(16)
        ]
        large = [
            asyncio.create_task(run_request(cluster, replace(each, call_id="a")))
            for each in requests
        ]
        await asyncio.sleep(0.15)
        await run_request(cluster, make_request(random_tokens(40, 20), 4))
        assert not any(each.done() for each in large)
        await asyncio.gather(*large)
        await check_no_leaks(cluster)
