"""Tests the counts of tokens and requests that meet the latency targets."""

import asyncio

import pytest

from baton_router.metrics.goodput import RESULTS, GoodputTracker
from baton_router.metrics.latency import LatencyTracker
from tests.router.scripted import COMPLETIONS, serving
from tests.support.prometheus import value

NONE = dict.fromkeys(RESULTS, 0)


@pytest.mark.parametrize(
    ("outcome", "num_tokens", "first_token", "last_token", "end", "result"),
    [
        ("stop", 5, 2, 3, 3, "met"),  # exactly at both targets
        ("length", 5, 2.01, 3, 3, "missed_ttft"),
        ("length", 5, 1, 2.01, 2.01, "missed_itl"),
        ("length", 5, 3, 9, 9, "missed_both"),
        ("stop", 1, 1, 1, 9, "met"),
        ("length", 0, None, 9, 9, None),  # It only asked for the prompt's logprobs.
        ("error", 5, 0.1, 0.2, 0.2, "failed"),
        ("abort", 5, 1, 1.4, 1.5, "met"),
        ("abort", 5, 1, 1.4, 30, "missed_itl"),  # The client left during a stall.
        ("abort", 0, None, 0, 2.5, "missed_ttft"),
        ("abort", 0, None, 0, 1, None),
    ],
)
def test_a_request_is_judged_by_its_first_token_and_its_mean_gap(
    outcome, num_tokens, first_token, last_token, end, result
):
    goodput = GoodputTracker(ttft_target=2, itl_target=0.25)
    goodput.record(
        outcome, num_tokens=num_tokens, first_token=first_token, last_token=last_token, end=end
    )
    assert goodput.totals == goodput.last_minute() == NONE | ({result: 1} if result else {})


def test_the_last_minute_forgets_and_the_totals_do_not():
    now = 1000.0
    goodput = GoodputTracker(2, 0.25, clock=lambda: now)
    for _ in range(100):
        now += 1
        goodput.record("stop", num_tokens=1, first_token=1, last_token=1, end=1)
    now += 1
    assert (goodput.totals["met"], goodput.last_minute()["met"]) == (100, 59)
    now += 60
    assert goodput.last_minute() == NONE


def test_misses_are_exact_where_no_bucket_could_tell_them_apart():
    latency = LatencyTracker(target=0.123)
    latency.observe(0.123, 7)
    latency.observe(0.1231, 2)
    last_minute = latency.recent()["last_minute"]
    assert (last_minute["count"], last_minute["misses"]) == (9, 2)


def test_a_stall_is_the_longest_latency_while_it_lasts_and_moves_no_percentile():
    now = 1000.0
    latency = LatencyTracker(target=0.1, clock=lambda: now)
    latency.observe(0.01, 500)
    now += 2
    latency.observe_wait(2)
    assert latency.recent()["points"][1] == {"age": 0, "count": 0, "misses": 0, "longest": 2}
    latency.observe(3.5)
    latency.observe(0.01, 500)
    point = latency.recent()["points"][1]
    assert (point["longest"], point["p99"]) == pytest.approx((3.5, 0.01), rel=0.0203)
    assert (point["misses"], latency.count) == (1, 1001)


@pytest.mark.parametrize(
    ("ttft_target", "itl_target", "result"),
    [(600, 600, "met"), (1e-9, 600, "missed_ttft"), (600, 1e-9, "missed_itl")],
)
async def test_each_token_and_choice_is_counted_once(tmp_path, ttft_target, itl_target, result):
    async with serving(tmp_path, ttft_target=ttft_target, itl_target=itl_target) as router:
        await router.join()
        router.say("H")
        response = asyncio.create_task(router.post(COMPLETIONS, max_tokens=2, n=2))
        while (await router.status())["totals"]["generation_tokens"] < 2:
            await asyncio.sleep(0.002)
        for index in (0, 1):
            router.worker.finish(router.encode("i")[0], index=index)
        num_prompt_tokens = (await response)["usage"]["prompt_tokens"]
        text = await (await router.http.get("/metrics")).text()
        assert (await router.status())["goodput"] == NONE | {result: 2}
    assert value(text, "baton_target_requests_total", result=result) == 2
    for latency in ("ttft", "itl"):
        met = value(text, "baton_target_met_total", latency=latency)
        misses = value(text, "baton_target_misses_total", latency=latency)
        assert (met, misses) == ((0, 2) if result == f"missed_{latency}" else (2, 0))
    computed = value(text, "baton_computed_prompt_tokens_total", role="unified")
    assert computed == num_prompt_tokens - 1  # The scripted worker has cached one token.
