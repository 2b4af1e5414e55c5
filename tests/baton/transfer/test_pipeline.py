"""The overlap of a handoff's stages, and faults in each of them, on simulated time."""

import asyncio
import gc
from contextlib import asynccontextmanager

import pytest

from baton.transfer.staging import MAX_BUFFERS_PER_PULL, NUM_BUFFERS
from baton_sim.network import SteadyLink
from baton_sim.scenario import check_no_leaks, run_request
from tests.support.simulation import make_request, new_cluster, random_tokens, settings, simulated

DELAY = 0.002
CHUNK_TOKENS, CHUNK_BYTES = 32, 256  # of a staging buffer
SIZES = {"staging_size_mb": NUM_BUFFERS * CHUNK_BYTES / 2**20, "max_total_tokens": 4096}


async def add_worker(cluster, role, copy_seconds, **changes):
    worker = await cluster.add_worker(settings(role, **SIZES | changes))
    for rank in worker.transfer_agent.ranks:
        rank.copier._copy_seconds = lambda: copy_seconds
    return worker


@asynccontextmanager
async def pair(gather=0.003, read=0.004, scatter=0.003, **changes):
    """Yields a cluster and its two workers, in which each stage takes that long for a chunk."""
    async with new_cluster(config={"disaggregate": "always"}) as cluster:
        cluster.fabric.link = SteadyLink(DELAY, CHUNK_BYTES / read)
        prefill = await add_worker(cluster, "prefill", gather, **changes)
        yield cluster, prefill, await add_worker(cluster, "decode", scatter, **changes)


def prompt(chunks, seed=0):
    return make_request(random_tokens(chunks * CHUNK_TOKENS, seed))


async def pull_has_begun(prefill):
    while not prefill.transfer_agent.ring.num_in_use:
        await asyncio.sleep(0.0005)


@pytest.mark.parametrize("slowest", ["gather", "read", "scatter"])
@pytest.mark.parametrize("depth", [1, MAX_BUFFERS_PER_PULL])
@simulated
async def test_eight_chunks_take_little_longer_than_their_slowest_stage(slowest, depth):
    stages = {"gather": 0.004, "read": 0.004, "scatter": 0.004} | {slowest: 0.01}
    async with pair(**stages) as (cluster, _, decode):
        decode.transfer_agent.max_chunks_in_flight = depth
        transfer = (await run_request(cluster, prompt(8))).transfer
        assert (len(cluster.fabric.reads), transfer.recomputed_tokens) == (8, 0)
        if depth == 1:
            assert transfer.seconds > 1.9 * 8 * 0.01
        else:  # The other stages count once, as do the offer and two round trips less one way.
            assert transfer.seconds == pytest.approx(8 * 0.01 + 2 * 0.004 + 4 * DELAY)


@simulated
async def test_routers_are_told_the_speed_of_the_pipeline():
    async with pair(read=0.01) as (cluster, _, decode):
        transfer = (await run_request(cluster, prompt(8))).transfer
        latency = decode.transfer_agent.latency
        assert (latency.total_units, latency.total_seconds) == (8 * CHUNK_BYTES, transfer.seconds)


@simulated
async def test_a_short_handoff_passes_a_long_one():
    async with pair(read=0.01, chunked_prefill_size=4096) as (cluster, prefill, decode):
        long = asyncio.ensure_future(run_request(cluster, prompt(40)))
        await pull_has_begun(prefill)
        short = (await run_request(cluster, prompt(1, seed=1))).transfer
        assert decode.transfer_agent.counts["tokens"] == short.tokens == CHUNK_TOKENS
        # It waits on the link for the reads that have already started, and for nothing else.
        assert short.seconds < (MAX_BUFFERS_PER_PULL + 2) * 0.01
        assert (await long).transfer.recomputed_tokens == 0


@simulated
async def test_many_pulls_by_several_readers_all_get_their_turn():
    async with pair(transfer_timeout=0.5) as (cluster, _, _):
        for tp_size in (1, 2, 4):
            await add_worker(cluster, "decode", 0.003, tp_size=tp_size, transfer_timeout=0.5)
        requests = [prompt(1 + seed % 6, seed) for seed in range(30)]
        traces = await asyncio.gather(*(run_request(cluster, each) for each in requests))
        assert [each.transfer.tokens for each in traces] == [len(r.tokens) for r in requests]
        assert len({target.split("/")[0] for _, target in cluster.fabric.reads}) == 4
        await check_no_leaks(cluster)


@simulated
async def test_the_chunks_before_a_damaged_one_are_kept_and_those_behind_it_are_not():
    async with pair() as (cluster, _, decode):
        running = asyncio.ensure_future(run_request(cluster, prompt(8)))
        for num_reads, rate in (3, 1), (4, 0):
            while len(cluster.fabric.reads) < num_reads:
                await asyncio.sleep(0.0005)
            cluster.fabric.damage_rate = rate
        transfer = (await running).transfer
        assert (transfer.tokens, transfer.recomputed_tokens) == (3 * CHUNK_TOKENS, 5 * CHUNK_TOKENS)
        assert decode.transfer_agent.counts["damaged"] == 1
        await check_no_leaks(cluster)


@simulated
async def test_chunks_in_flight_still_arrive_when_the_source_lacks_a_later_one():
    async with pair() as (cluster, prefill, _):
        lease_kv = prefill.engine.lease_kv
        prefill.engine.lease_kv = lambda *key: (
            key[-1][0].start < 5 * CHUNK_TOKENS and lease_kv(*key)
        )
        assert (await run_request(cluster, prompt(8))).transfer.tokens == 5 * CHUNK_TOKENS
        await check_no_leaks(cluster)


async def freeze(cluster, worker):
    cluster.gates[worker.info.id].clear()
    await asyncio.sleep(0.3)
    cluster.gates[worker.info.id].set()


@pytest.mark.parametrize("interval", [0.007, pytest.param(0.001, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "fault", ["abort", "stall", "kill source", "kill reader", "freeze source", "freeze reader"]
)
@simulated
async def test_a_fault_at_any_moment_changes_no_output_and_leaks_nothing(fault, interval, caplog):
    most_in_flight = 0
    for index in range(round(0.056 / interval)):
        async with pair(transfer_timeout=0.1) as (cluster, prefill, decode):
            running = asyncio.ensure_future(run_request(cluster, prompt(8)))
            await pull_has_begun(prefill)
            await asyncio.sleep(index * interval)
            rings = [worker.transfer_agent.ring for worker in (prefill, decode)]
            most_in_flight = max(most_in_flight, min(ring.num_in_use for ring in rings))
            worker = prefill if fault.endswith("source") else decode
            if fault == "abort":
                running.cancel()
            elif fault == "stall":
                cluster.fabric.stall_rate = 0.5
            elif fault.startswith("kill"):
                cluster.kill(worker.info.id)
            else:
                await freeze(cluster, worker)
            await asyncio.wait([running])
            assert fault == "abort" or running.result()
            await run_request(cluster, prompt(8, seed=1))  # reuses the pages and the buffers
            await check_no_leaks(cluster)
            assert [ring.num_in_use + ring.num_quarantined for ring in rings] == [0, 0]
            assert decode.transfer_agent.counts["damaged"] == 0
    assert most_in_flight >= 3
    gc.collect()
    assert not [record for record in caplog.records if record.name == "asyncio"]
