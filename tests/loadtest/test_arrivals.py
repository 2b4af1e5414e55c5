"""Tests open-loop workloads with Poisson arrivals, and goodput."""

import asyncio
import itertools
import math
import random
import statistics
import time

import pytest

from baton_common.errors import StartupError
from baton_loadtest.client import RequestResult, connect
from baton_loadtest.plan import BenchPlan, with_poisson_arrivals
from baton_loadtest.report import BenchReport, warnings
from baton_loadtest.runner import Goodput, LatencyTargets, TargetAttainment, run_workload, summarize
from baton_loadtest.workloads import WORKLOADS, ClientGroup, unrelated_requests
from tests.support.peers import serving


def short(rng):
    return [ClientGroup(unrelated_requests(rng, 2, 4, 4), concurrency=1)]


def times(workload):
    return [group.delay for group in workload(random.Random()) if group.conversations]


def test_gaps_between_arrivals_are_exponential_at_the_rate():
    arrivals = times(with_poisson_arrivals(short, rate=50, seconds=100, seed=0))
    gaps = [b - a for a, b in itertools.pairwise(arrivals)]
    assert len(arrivals) == 5000
    assert statistics.mean(gaps) == pytest.approx(1 / 50, rel=0.01)
    for means in 0.5, 1, 3:
        longer = sum(gap > means / 50 for gap in gaps) / len(gaps)
        assert longer == pytest.approx(math.exp(-means), abs=0.02)


def test_the_seed_fixes_each_repeat_s_arrivals_but_not_its_prompts():
    one, again, other = (
        BenchPlan(["unique"], rates=[1], seed=s).cases()["unique@1"] for s in (7, 7, 8)
    )
    first, second = times(one), times(one)
    assert [times(again), times(again)] == [first, second]
    assert second != first != times(other)
    assert one(random.Random())[0].conversations != again(random.Random())[0].conversations


def test_arrivals_keep_the_sharing_of_their_workload():
    groups = with_poisson_arrivals(WORKLOADS["shared"], 128, 1, seed=0)(random.Random(0))
    prompts = [each[0].words for group in groups for each in group.conversations]
    assert (len(set(prompts)), len({prompt[:1024] for prompt in prompts})) == (128, 8)


async def test_arrivals_do_not_wait_for_responses():
    all_came = asyncio.Barrier(10)
    async with serving(hold=all_came.wait) as peer, connect(peer.url, None) as client:
        groups = with_poisson_arrivals(short, 100, 0.1, seed=0)(random.Random(0))
        run = await asyncio.wait_for(run_workload(client, "model", groups, lambda: None), 60)
    assert (run.requests, run.errors) == (10, [])


async def test_a_run_lasts_its_duration_even_if_every_request_has_finished():
    groups = with_poisson_arrivals(short, 4, 0.25, seed=1)(random.Random(0))
    assert groups[0].delay < 0.05
    async with serving() as peer, connect(peer.url, None) as client:
        assert (await run_workload(client, "model", groups, lambda: None)).seconds > 0.24


async def test_a_late_client_adds_its_delay_to_ttft_and_is_warned_of():
    async def stall():
        time.sleep(0.3)

    [conversation] = unrelated_requests(random.Random(0), 1, 4, 4)
    groups = [ClientGroup([conversation], 1, delay=0.05, is_open_loop=True)]
    async with serving() as peer, connect(peer.url, None) as client:
        run, _ = await asyncio.gather(run_workload(client, "model", groups, lambda: None), stall())
    assert run.ttft_ms.p50 > run.send_lag_ms.p50 > 240
    [warning] = warnings(BenchReport("", "", "", True, {"w": [run]}))
    assert "could not keep up" in warning


@pytest.mark.parametrize(
    ("targets", "met"),
    [(LatencyTargets(1, 0.25), 2), (LatencyTargets(1, 9), 3), (LatencyTargets(9, 0.25), 3)],
)
def test_goodput_counts_requests_within_the_targets_and_a_failure_as_a_miss(targets, met):
    answers = [
        RequestResult("", [1.0, 2.0], output_tokens=5),  # four tokens in one chunk: 0.25 s each
        RequestResult("", [0.5], output_tokens=1),
        RequestResult("", [1.5, 1.6], output_tokens=2),
        RequestResult("", [0.5, 1.0], output_tokens=2),
        RequestResult(error="lost"),
    ]
    run = summarize(answers, 2.0, 0, targets)
    assert run.goodput == Goodput(requests_per_second=met / 2, share=met / 5)
    assert (run.time_per_token_ms.p50, run.tokens_per_chunk) == (250, 10 / 7)


def test_a_stall_that_a_request_s_mean_hides_shows_in_the_share_of_gaps():
    stalled = RequestResult("", [1.0, 1.01, 1.02, 1.03, 1.3], output_tokens=5)
    late = RequestResult("", [2.5], output_tokens=1)
    run = summarize([stalled, late], 1.0, 0, LatencyTargets())
    assert run.goodput.share == 0.5
    assert run.attainment == TargetAttainment(ttft=0.5, itl=1, gaps=0.75)


async def test_behind_reports_the_latency_of_its_short_prompt_only():
    groups = WORKLOADS["behind"](random.Random(0))
    async with (
        serving(delay=lambda tokens: 0.4 * (tokens == 8000)) as peer,
        connect(peer.url, None) as client,
    ):
        run = await run_workload(client, "model", groups, lambda: None, LatencyTargets(600, 600))
    assert (run.requests, run.prompt_tokens) == (2, 8020)
    assert run.ttft_ms.p50 == run.ttft_ms.max
    assert run.goodput == Goodput(1 / run.seconds, 1)


@pytest.mark.parametrize("settings", [{"rates": [1]}, {"find_goodput": True}])
def test_behind_is_refused_at_a_rate_because_its_long_prompt_would_be_timed(settings):
    with pytest.raises(StartupError, match="behind has its own times"):
        BenchPlan(["unique", "behind"], **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rates": [0]}, "--rate must be"),
        ({"rates": [math.nan]}, "--rate must be"),
        ({"rates": [1], "duration": math.inf}, "--duration must be"),
        ({"rates": [0.01]}, "makes 0.3 arrivals"),
        ({"rates": [1e9]}, "1 to 100,000"),
        ({"targets": LatencyTargets(itl=-1)}, "--itl-target must be"),
    ],
)
def test_a_plan_that_cannot_be_run_is_refused(settings, message):
    with pytest.raises(StartupError, match=message):
        BenchPlan(["unique"], **settings)
