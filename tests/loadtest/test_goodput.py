"""Tests the goodput search: its trials, its choice of rates and its reports."""

import asyncio
import json
import random
from types import SimpleNamespace

import pytest

from baton.cli import bench as command
from baton_loadtest.client import connect
from baton_loadtest.goodput.idle import IdleProbe
from baton_loadtest.goodput.report import compare_goodput, goodput_tables
from baton_loadtest.goodput.search import GoodputReport, GoodputSearch, next_rate
from baton_loadtest.goodput.trial import run_trial
from baton_loadtest.plan import BenchPlan
from baton_loadtest.runner import LatencyTargets
from baton_loadtest.workloads import ClientGroup, Turn, random_words, unrelated_requests
from tests.support.peers import serving

NEVER = 3600
LOOSE = LatencyTargets(600, 600)


def search(passes, first, overlaps=lambda rate: True):
    trials, rate = [], first
    while rate:
        outcome = {"passed": passes(rate), "overlapped": overlaps(rate)}
        trials.append(SimpleNamespace(rate=rate, seconds=1, skipped_seconds=0, **outcome))
        rate = next_rate(trials, max_rate=100, precision=0.1)
    return [trial.rate for trial in trials]


@pytest.mark.parametrize("capacity", [0.03, 0.7, 4, 5, 90])
def test_the_search_brackets_the_capacity_from_either_side(capacity):
    rates = search(lambda rate: rate <= capacity, first=4)
    highest = max(rate for rate in rates if rate <= capacity)
    assert highest <= capacity < min(rate for rate in rates if rate > capacity) <= 1.1 * highest
    assert len(rates) <= 12


def test_the_search_ends_at_the_highest_rate_and_where_requests_no_longer_overlap():
    assert search(lambda rate: True, first=32) == [32, 64, 100]
    assert search(lambda rate: False, first=4, overlaps=lambda rate: rate > 1) == [4, 2, 1]


async def trial_of(peer, delays, targets=LOOSE):
    conversations = unrelated_requests(random.Random(0), len(delays), 4, 4)
    groups = [ClientGroup([c], 1, delay) for c, delay in zip(conversations, delays, strict=True)]
    async with connect(peer.url, None) as client, asyncio.timeout(60):
        return await run_trial(
            client, "model", groups, rate=1, targets=targets, on_result=lambda: None
        )


async def test_a_trial_skips_the_time_in_which_nothing_is_in_flight():
    async with serving() as peer:
        trial = await trial_of(peer, [NEVER, NEVER, 2 * NEVER])
    assert (trial.passed, trial.met, trial.overlapped) == (True, 3, False)
    assert trial.seconds + trial.skipped_seconds > 2 * NEVER


async def test_a_trial_skips_no_time_and_waits_for_no_response_while_a_request_is_in_flight():
    async with serving(hold=asyncio.Barrier(2).wait) as peer:
        trial = await trial_of(peer, [0, 0.2])
    assert (trial.met, trial.overlapped, trial.skipped_seconds) == (2, True, 0)
    assert trial.seconds > 0.19


@pytest.mark.parametrize(("failures", "passed", "sent"), [(1, True, 10), (2, False, 2)])
async def test_a_trial_allows_a_tenth_to_miss_and_stops_at_the_next(failures, passed, sent):
    async with serving(refuses=lambda number: number <= failures) as peer:
        trial = await trial_of(peer, [NEVER * n for n in range(10)])
    assert (trial.passed, trial.missed, peer.requests) == (passed, failures, sent)
    assert trial.attainment == (0.9 if passed else 0)


async def test_an_overdue_first_token_is_a_miss_at_once_despite_keep_alives():
    async with serving(delay=lambda _: NEVER) as peer:
        trial = await trial_of(peer, [0, NEVER], LatencyTargets(0.1, 1))
    assert (trial.passed, trial.missed, trial.finished) == (False, 1, None)


async def test_draining_goes_on_until_a_short_request_is_fast_again():
    delays = [0, 0, 0, 0.3, 0.3]
    async with (
        serving(delay=lambda _: delays.pop(0) if delays else 0) as peer,
        connect(peer.url, None) as client,
    ):
        probe = IdleProbe(client, "model", LOOSE)
        await probe.calibrate()
        await probe.drain()
    assert (delays, probe.failed_drains) == ([], 0)


@pytest.mark.parametrize(
    ("num_long", "shared", "attainment"), [(2, 0, None), (3, 0, 0.85), (3, 190, None)]
)
async def test_single_requests_show_whether_any_rate_can_pass(num_long, shared, attainment):
    rng = random.Random(0)
    turns = [Turn(random_words(rng, 20), 4)] * (20 - num_long)
    turns += [Turn(random_words(rng, 200), 4, shared)] * num_long
    async with (
        serving(delay=lambda tokens: NEVER * (tokens > 100)) as peer,
        connect(peer.url, None) as client,
    ):
        probe = IdleProbe(client, "model", LatencyTargets(0.5, 1))
        await probe.calibrate()
        limits = await probe.find_limits(turns)
    assert limits.attainment == attainment
    assert bool(limits.prompt_tokens_per_second) == (attainment is None)


def test_the_ratio_is_to_the_best_peer_and_a_peer_s_zero_gives_none():
    def table(**rates):
        reports = {
            name: GoodputReport("", "", "", False, {"w": [GoodputSearch(rate, 9, 1, [], [], 0)]})
            for name, rate in rates.items()
        }
        [found] = goodput_tables(compare_goodput(BenchPlan(["w"]), reports, ["x", "y"]))
        return found.rows[0][-1].text, found.rows[0][-1].details

    assert table(a=3, x=1, y=2) == ("1.50x", ["y"])
    assert table(a=3, x=0, y=0) == ("-", ["x has 0"])


@pytest.mark.full
async def test_a_search_reports_every_endpoint_s_goodput_with_cold_prompts(tmp_path, capsys):
    trace, files = tmp_path / "t", {"html": tmp_path / "h", "output_file": tmp_path / "j"}
    fields = {"input_length": 512, "output_length": 32}
    lines = (json.dumps({"timestamp": 1000 * n, "hash_ids": [n], **fields}) for n in range(10))
    trace.write_text("\n".join(lines))
    one_at_a_time = asyncio.Lock()

    async def queue():
        async with one_at_a_time:
            await asyncio.sleep(0.2)

    async with (
        serving() as fast,
        serving(hold=queue) as queued,
        serving(delay=lambda tokens: NEVER * (tokens == 64)) as slow,
    ):
        endpoints = [f"<b>fast={fast.url}", f"queued={queued.url}", f"slow={slow.url}"]
        options = {"trace_file": trace, "scale": 8, "find_goodput": True, "precision": 0.5}
        assert await command.run(
            "", None, None, [], 1, False, endpoints=endpoints, ttft_target=0.6, **options, **files
        )
    result = json.loads(files["output_file"].read_text())
    [ours], [theirs], [none] = (r["workloads"]["replay"] for r in result["endpoints"].values())
    assert (ours["goodput"], ours["failed_rate"]) == (pytest.approx(9 / 0.6), None)
    assert 0 < theirs["goodput"] < theirs["failed_rate"] <= 1.5 * theirs["goodput"]
    assert (none["goodput"], none["attainment"], none["trials"]) == (0, 0, [])
    [ratio] = result["ratios"]
    assert (ratio["peer"], ratio["by_repeat"]) == ("queued", [ours["goodput"] / theirs["goodput"]])
    assert len({prompt for _, prompt in queued.log}) == len(queued.log)

    page, captured = files["html"].read_text(), capsys.readouterr()
    assert "<b>" not in page
    assert page.index("Against best peer") < page.index("<img")
    for text in page, captured.out:
        assert "slow: no rate of replay can pass" in text
        assert "fast: replay passed at the highest rate" in text
    assert captured.err.count("replay queued: ") == len(theirs["trials"])
