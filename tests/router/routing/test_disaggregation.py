"""Tests `--disaggregate auto` and its takeovers, with real workers on simulated time."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from baton_common.settings import FrontendSettings
from baton_router.routing.worker_pool import WorkerPool
from baton_sim.layouts import H100Device
from baton_sim.scenario import check_no_leaks, expected_output, run_request
from tests.router.routing.test_placement import computed
from tests.router.routing.test_worker_pool import add
from tests.support.simulation import make_request, new_cluster, random_tokens, simulated

LONG = 1000  # tokens, which take 0.2 s


@asynccontextmanager
async def measured_pair(disaggregate="auto", itl_target=0.1, decode_pool=65_536):
    """Yields a cluster of `prefill-0` and `decode-1`, which have both measured their costs."""
    async with new_cluster(config={"disaggregate": disaggregate, "itl_target": itl_target}) as c:
        await add(c, "prefill", max_total_tokens=65_536, itl_target=itl_target)
        await add(c, "decode", max_total_tokens=decode_pool, itl_target=itl_target)
        for seed, length in enumerate((LONG, 60, 300, 40, 700, 20)):
            await run_request(c, make_request(random_tokens(length, seed), 8, salt="warm-up"))
        await asyncio.sleep(0.5)
        yield c
        await check_no_leaks(c)


def long_requests(count):
    return [make_request(random_tokens(LONG, seed)) for seed in range(count)]


async def run_all(cluster, requests, samples=1):
    return await asyncio.gather(*(run_request(cluster, each, samples) for each in requests))


def computing_workers(stats):
    return Counter(each.prefill_worker for each in stats)


async def start_streams(cluster, count, length=20):
    """Starts long streams on the decode worker. The caller must close them."""
    requests = [make_request(random_tokens(length, 100 + n), 1500) for n in range(count)]
    streams = [cluster.worker_pool.start(replace(r, force_handoff=True)) for r in requests]
    for stream in streams:
        await stream.wait()
    await asyncio.sleep(1)
    return streams


def test_auto_is_the_default():
    assert FrontendSettings(model_path="-").disaggregate == "auto"


@simulated
async def test_an_idle_cluster_hands_off_long_prompts_and_not_short_or_cached_ones():
    async with measured_pair() as cluster:
        prompts = [random_tokens(30, 0), *(random_tokens(n, 1) for n in (2000, 2150, 3000))]
        stats = [await run_request(cluster, make_request(prompt)) for prompt in prompts]
        assert [each.prefill_worker for each in stats] == ["decode-1", "prefill-0"] * 2
        assert stats[1].transfer.tokens == 2000


@simulated
async def test_a_burst_is_shared_by_takeovers_and_nothing_is_computed_twice():
    async with measured_pair() as cluster:
        before = computed(cluster)
        stats = await run_all(cluster, long_requests(24))
        assert computing_workers(stats)["decode-1"] in range(9, 14)
        taken = [each for each in stats if each.was_taken_over]
        assert len(taken) == cluster.worker_pool.takeovers.count >= 5
        assert {(each.prefill_worker, each.decode_worker) for each in taken} == {("decode-1",) * 2}
        assert not any(each.num_failovers for each in stats)
        assert computed(cluster) - before == 24 * (LONG + 3)


@pytest.mark.parametrize(("disaggregate", "force"), [("always", False), ("auto", True)])
@simulated
async def test_a_handoff_that_is_asked_for_happens_under_any_load(disaggregate, force):
    async with measured_pair(disaggregate) as cluster:
        requests = [*long_requests(8), make_request([1, 2, 3])]
        stats = await run_all(cluster, [replace(each, force_handoff=force) for each in requests])
        assert computing_workers(stats) == {"prefill-0": 9}
        assert all(each.transfer.tokens for each in stats)


@simulated
async def test_the_samples_of_a_prompt_move_together():
    async with measured_pair() as cluster:
        before = computed(cluster)
        stats = await run_all(cluster, long_requests(12), samples=3)
        assert sum(each.was_taken_over for each in stats) == cluster.worker_pool.takeovers.count > 0
        assert computed(cluster) - before <= 12 * (LONG + 3 * 4)


@simulated
async def test_a_prefix_that_queued_prompts_share_is_computed_once():
    async with measured_pair() as cluster:
        before, prefix = computed(cluster), random_tokens(2 * LONG, 31)
        sharing = [make_request(prefix + random_tokens(300, seed)) for seed in range(8)]
        await run_all(cluster, [*long_requests(8), *sharing])
        assert computed(cluster) - before == 8 * (LONG + 3) + 2 * LONG + 8 * 303


@simulated
async def test_a_session_that_was_taken_over_keeps_its_kv_on_one_worker():
    async with measured_pair() as cluster:
        turns = [replace(each, session=str(n)) for n, each in enumerate(long_requests(12))]
        stats = await run_all(cluster, turns)
        taken = [turn for turn, each in zip(turns, stats, strict=True) if each.was_taken_over]
        history = [*taken[0].tokens, *expected_output(taken[0])]
        second = replace(make_request([*history, 1]), session=taken[0].session)
        assert (await run_request(cluster, second)).cached_tokens == len(history) - 1
        await asyncio.sleep(0.1)
        num_pinned = [handle.load.sessions for handle in cluster.worker_pool.handles]
        assert num_pinned == [computing_workers(stats)["prefill-0"], 12]
        for turn in turns:
            cluster.worker_pool.close_session(turn.session)


@simulated
async def test_a_prompt_moves_out_of_another_routers_queue():
    async with measured_pair() as cluster:
        settings = FrontendSettings(model_path="-", disaggregate="always")
        other = WorkerPool(settings, asyncio.get_running_loop().time)
        for id in cluster.workers:
            await cluster.connect(id, other)
        queued = [other.start(each) for each in long_requests(10)]
        # This router has yet to hear of that queue.
        await asyncio.sleep(0.005)
        stats = await run_request(cluster, make_request(random_tokens(2 * LONG, 20)))
        assert (stats.was_taken_over, stats.prefill_worker) == (True, "decode-1")
        stats = await run_request(cluster, make_request(random_tokens(2 * LONG, 21)))
        assert (stats.was_taken_over, stats.prefill_worker) == (False, "decode-1")
        for each in queued:
            each.close()


@pytest.mark.parametrize(
    ("limits", "num_streams", "length"),
    [({"itl_target": 0.012}, 24, 20), ({"decode_pool": 8192}, 4, LONG)],
)
@simulated
async def test_a_decode_worker_without_spare_time_or_pages_gets_no_prompt(
    limits, num_streams, length
):
    async with measured_pair(**limits) as cluster:
        streams = await start_streams(cluster, num_streams, length)
        prompts = [random_tokens(3 * LONG, seed) for seed in range(4)]
        stats = await run_all(cluster, [make_request(prompt, 1) for prompt in prompts])
        assert computing_workers(stats) == {"prefill-0": 4}
        for stream in streams:
            stream.close()


@pytest.mark.parametrize(("hot_buffers", "has_room"), [(2, False), (64, True)])
@simulated
async def test_a_decode_worker_gets_a_prompt_only_if_it_has_a_hot_buffer_for_it(
    hot_buffers, has_room
):
    async with measured_pair() as cluster:
        cluster.worker_pool.handles[1].info.request_resources["hot_buffers"] = hot_buffers
        streams = await start_streams(cluster, 2)
        prompts = [random_tokens(length, length % 31) for length in (20, *range(LONG, LONG + 8))]
        stats = await run_all(cluster, [make_request(prompt, 1) for prompt in prompts])
        assert ("decode-1" in computing_workers(stats)) == has_room
        for stream in streams:
            stream.close()


@simulated
async def test_a_prompt_counts_for_the_role_that_computed_it_even_if_the_output_moves():
    async with measured_pair() as cluster:
        generation = cluster.worker_pool.start(make_request(random_tokens(20, 0), 100))
        await generation.wait()
        cluster.kill("decode-1")
        await asyncio.sleep(5)
        stats = generation.stats
        assert (stats.prefill_worker, stats.prefill_role) == ("prefill-0", "decode")
        generation.close()


@pytest.mark.parametrize(
    ("role", "num_streams", "queued", "length"),
    [
        ("prefill", 0, [], 12_000),
        ("prefill", 0, [4000] * 4, 6000),
        ("prefill", 0, [60_000], 4000),  # It passes the long prompt.
        ("unified", 30, [], 8000),  # It gets about half of each step.
        ("unified", 30, [4000], 8000),
    ],
)
@simulated
async def test_the_router_predicts_the_time_to_first_token(role, num_streams, queued, length):
    async with new_cluster(config={"itl_target": 0.02}) as cluster:
        roles = ["prefill", "decode"] if role == "prefill" else [role]
        cluster.checks_matches, cluster.device_type = False, H100Device
        await add(
            cluster, *roles, max_total_tokens=2**18, itl_target=0.02, chunked_prefill_size=2048
        )
        pool = cluster.worker_pool
        for seed, size in enumerate((16_000, 60, 300, 40, 2000, 20)):
            await pool.start(make_request(random_tokens(size, seed), 1, salt="warm-up")).wait()
        await start_streams(cluster, num_streams, 2000)
        for seed, size in enumerate(queued):
            pool.start(make_request(random_tokens(size, seed), 1))
        await asyncio.sleep(0.01)
        model = pool._placer.models()[pool.handles[0]]
        work = model.step.span_seconds(0, length)
        predicted = model.first_token_seconds(work, model.position_for(work))
        await (generation := pool.start(make_request(random_tokens(length, 31), 1))).wait()
        assert sum(generation.timings()[:2]) == pytest.approx(predicted, rel=0.2)
