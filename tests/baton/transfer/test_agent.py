"""Handoffs on the simulator's clock, whose device checks every row that a step reads."""

import asyncio
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from baton.cache.spec import RecurrentSpec
from baton.transfer.protocol import PullFailed
from baton_proto.v1.worker_pb2 import StartDecode
from baton_router.errors import RequestError
from baton_router.routing import generation as attempt
from baton_sim.device import KVGroupKind
from baton_sim.scenario import check_no_leaks, expected_output, run_request
from tests.support.simulation import make_request, new_cluster, random_tokens, settings, simulated


async def pair(cluster, **changes):
    return [await cluster.add_worker(settings(role, **changes)) for role in ("prefill", "decode")]


@simulated
async def test_decode_is_sent_only_what_it_lacks():
    async with new_cluster() as cluster:
        await pair(cluster)
        first = make_request(random_tokens(50, 0), 10)
        assert (await run_request(cluster, first)).transfer.tokens == 50
        assert (await run_request(cluster, first)).transfer.tokens == 0
        # Decode has the output too, except for the last token, which was sampled but not computed.
        turn = make_request([*random_tokens(50, 0), *expected_output(first), *random_tokens(7, 1)])
        assert (await run_request(cluster, turn)).transfer.tokens == 1 + 7


@simulated
async def test_a_prefix_shared_by_a_burst_is_transferred_once():
    async with new_cluster() as cluster:
        _, decode = await pair(cluster)
        await asyncio.gather(
            *(
                run_request(cluster, make_request(random_tokens(99, 31) + random_tokens(5, i)))
                for i in range(8)
            )
        )
        assert decode.transfer_agent.counts["tokens"] == 99 + 8 * 5


@simulated
async def test_finished_chunks_travel_while_later_ones_compute():
    async with new_cluster() as cluster:
        prefill, decode = await pair(cluster, chunked_prefill_size=100)
        steps_done, scatter = [], decode.transfer_agent.ranks[0].copier.scatter
        decode.transfer_agent.ranks[0].copier.scatter = lambda extents: (
            steps_done.append(prefill.engine.stats.num_steps) or scatter(extents)
        )
        await run_request(cluster, make_request(random_tokens(400, 0)))
        assert steps_done == [1, 2, 3, 4]


@simulated
async def test_the_first_token_does_not_wait_for_the_transfer():
    async with new_cluster(stalled_read=1) as cluster:
        _, decode = await pair(cluster)
        generation = cluster.worker_pool.start(make_request(random_tokens(40, 0)))
        assert len((await anext(generation)).tokens) == 1
        assert (generation.stats.transfer, decode.engine.stats.num_steps) == (None, 0)
        generation.close()


@simulated
async def test_a_read_that_outlives_the_source_s_buffer_is_not_used():
    async with new_cluster(stalled_read=1) as cluster:
        await cluster.add_worker(settings("prefill", transfer_timeout=0.001))
        await cluster.add_worker(settings("decode"))
        traces = await asyncio.gather(
            *(run_request(cluster, make_request(random_tokens(40, i))) for i in range(20))
        )
        assert {(t.transfer.tokens, t.transfer.recomputed_tokens) for t in traces} == {(0, 40)}
        await check_no_leaks(cluster)


@simulated
async def test_when_decode_refuses_a_request_prefill_is_clean_at_once():
    async with new_cluster() as cluster:
        prefill, decode = await pair(cluster, chunked_prefill_size=8)
        decode.info.context_length = 100  # behind the router's back
        with pytest.raises(RequestError, match="904 tokens, but this worker's limit is 100"):
            await run_request(cluster, make_request(random_tokens(900, 0)))
        await asyncio.sleep(0.03)
        load = prefill.engine.scheduler.load_report()
        assert (load.admitted, load.in_use_tokens) == (0, 0)
        assert prefill.transfer_agent.ranks[0].copier.computed_tokens < 100


@pytest.mark.parametrize(
    ("tokens", "fault"),
    [([-1], "outside the vocabulary"), ([1 << 30], "outside the"), ([1] * 5, "exceed its max")],
)
@simulated
async def test_decode_refuses_bad_first_tokens_and_serves_on(monkeypatch, tokens, fault):
    async with new_cluster() as cluster:
        await pair(cluster)
        with monkeypatch.context() as patch:
            patch.setattr(attempt, "StartDecode", lambda **_: StartDecode(tokens=tokens))
            with pytest.raises(RequestError, match=fault):
                await run_request(cluster, make_request(random_tokens(40, 0), 4))
        assert (
            await run_request(cluster, make_request(random_tokens(40, 1)))
        ).transfer.tokens == 40
        await check_no_leaks(cluster)


@simulated
async def test_an_abort_that_reaches_prefill_first_is_not_a_failed_handoff(caplog):
    async with new_cluster() as cluster:
        _, decode = await pair(cluster, chunked_prefill_size=8)
        generation = cluster.worker_pool.start(make_request(random_tokens(900, 0)))
        while not decode.engine.scheduler.is_busy:
            await asyncio.sleep(0.001)
        _, member = cluster.worker_pool.handles
        member.send = partial(asyncio.get_running_loop().call_later, 0.05, member.send)
        generation.close()
        await check_no_leaks(cluster)
        assert decode.transfer_agent.counts["recomputed"] == 0
        assert "recomputing" not in caplog.text


@simulated
async def test_another_worker_at_the_same_address_is_not_read_from():
    async with new_cluster() as cluster:
        prefill, _ = await pair(cluster)
        prefill.transfer_agent.dp_group_id = "its successor"
        assert (
            await run_request(cluster, make_request(random_tokens(40, 0)))
        ).transfer.recomputed_tokens == 40


@simulated
async def test_a_source_that_has_lost_the_kv_says_so():
    async with new_cluster() as cluster:
        prefill, _ = await pair(cluster)
        headers, serve = [], prefill.transfer_agent.serve

        async def capture_header(stream):
            headers.append(await stream.receive())

        prefill.transfer_agent.serve = capture_header
        await run_request(cluster, make_request(random_tokens(40, 0)))
        await check_no_leaks(cluster)
        await cluster.worker_pool.flush()
        with pytest.raises(PullFailed, match="no longer has KV from position 0"):
            await serve(SimpleNamespace(receive=AsyncMock(side_effect=headers)))
        await check_no_leaks(cluster)


@pytest.mark.parametrize(
    ("heads", "sizes", "pairs"),
    [
        (8, (4, 1), 4),
        (8, (1, 4), 4),
        (6, (2, 3), 4),
        (6, (3, 2), 4),
        (2, (1, 4), 4),
        (2, (8, 1), 2),
    ],
)
@simulated
async def test_each_pair_of_ranks_makes_one_transfer_for_a_chunk(heads, sizes, pairs):
    async with new_cluster() as cluster:
        for role, size, pages in zip(("prefill", "decode"), sizes, ([16, 4], [1, 8]), strict=True):
            await cluster.add_worker(settings(role, tp_size=size), pages, heads=heads)
        transfer = (await run_request(cluster, make_request(random_tokens(50, 0)))).transfer
        assert len(cluster.fabric.reads) == len(set(cluster.fabric.reads)) == pairs
        assert (transfer.tokens, transfer.bytes) == (50, 2 * 50 * 8 * max(heads, sizes[1]))


@simulated
async def test_ranks_with_the_same_head_take_turns():
    async with new_cluster() as cluster:
        await cluster.add_worker(settings("prefill", tp_size=4), heads=2)
        await cluster.add_worker(settings("decode"), heads=2)
        for seed in range(6):
            await run_request(cluster, make_request(random_tokens(20, seed)))
        sources = Counter(source for source, _ in cluster.fabric.reads)
        assert sources == {f"prefill-0/{rank}": 3 for rank in range(4)}


async def reads_into_groups(kinds):
    """Hands off four prompts of three chunks each, from TP 4 to four DP groups of one rank.

    Returns, for each prompt, the source rank of every read, and the number of (row, head) pairs.
    """
    async with new_cluster("round_robin") as cluster:
        prefill = settings("prefill", tp_size=4, chunked_prefill_size=100)
        await cluster.add_worker(prefill, kinds=kinds)
        groups = [await cluster.add_worker(settings("decode"), kinds=kinds) for _ in range(4)]
        handoffs, readers = [], set()
        for seed in range(4):
            cluster.fabric.reads.clear()
            transfer = (await run_request(cluster, make_request(random_tokens(300, seed)))).transfer
            assert (transfer.tokens, transfer.recomputed_tokens) == (300, 0)
            (reader,) = {target for _, target in cluster.fabric.reads}
            readers.add(reader)
            handoffs.append(([source for source, _ in cluster.fabric.reads], transfer.bytes // 8))
        assert readers == {f"{group.info.id}/0" for group in groups}
        await check_no_leaks(cluster)
        return handoffs


@simulated
async def test_head_slices_and_recurrent_state_reach_a_group_in_one_read_per_source_and_chunk():
    states = [KVGroupKind(RecurrentSpec(), heads=heads) for heads in (16, 16, 4)]
    for sources, rows in await reads_into_groups([KVGroupKind(heads=8), *states]):
        assert Counter(sources) == {f"prefill-0/{rank}": 3 for rank in range(4)}
        assert rows == 300 * 8 + 16 + 16 + 4


@simulated
async def test_a_head_that_two_sources_hold_reaches_a_group_once_beside_all_their_state():
    for sources, rows in await reads_into_groups(
        [KVGroupKind(heads=2), KVGroupKind(RecurrentSpec(), heads=16)]
    ):
        assert [len(set(chunk)) for chunk in (sources[:2], sources[2:4], sources[4:])] == [2, 2, 4]
        assert (len(sources), rows) == (8, 300 * 2 + 16)


@simulated
async def test_one_copy_of_a_latent_and_its_index_reaches_a_group_in_one_read_per_chunk():
    for sources, rows in await reads_into_groups([KVGroupKind(heads=1), KVGroupKind(heads=1)]):
        assert (len(sources), rows) == (3, 2 * 300)


@simulated
async def test_a_flipped_bit_is_counted_and_the_kv_is_recomputed():
    async with new_cluster(flipped_bit=1) as cluster:
        await cluster.add_worker(settings("prefill", tp_size=2), heads=6)
        decode = await cluster.add_worker(settings("decode", tp_size=3), heads=6)
        transfer = (await run_request(cluster, make_request(random_tokens(40, 0)))).transfer
        assert (transfer.tokens, transfer.recomputed_tokens) == (0, 40)
        assert decode.transfer_agent.counts["damaged"] == 1
        await check_no_leaks(cluster)


@pytest.mark.parametrize("pairs", [1, 3])
@simulated
async def test_workers_that_pull_from_each_other_do_not_deadlock(pairs):
    async def chat(tokens):
        for turn in range(3):
            await run_request(cluster, asked := make_request(tokens, 20))
            tokens = [*tokens, *expected_output(asked), *random_tokens(60, turn)]

    async with new_cluster() as cluster:
        sizes = {"max_total_tokens": 16384, "staging_size_mb": 0.002}
        workers = [worker for _ in range(pairs) for worker in await pair(cluster, **sizes)]
        await asyncio.gather(*(chat(random_tokens(60, seed)) for seed in range(30 * pairs)))
        counts = sum((worker.transfer_agent.counts for worker in workers), Counter())
        assert counts["fetched"] > 500
        assert counts["recomputed"] == 0
