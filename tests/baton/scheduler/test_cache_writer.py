"""Prefix reuse for each kind of KV cache group, on the simulator, which checks every read."""

import asyncio
from dataclasses import replace

import pytest

from baton.cache.sizing import SNAPSHOT_MARGIN
from baton.cache.spec import FullAttentionSpec, OpenBlockSpec, RecurrentSpec, SlidingWindowSpec
from baton_proto.v1.worker_pb2 import Sampling
from baton_sim.device import KVGroupKind
from baton_sim.scenario import check_no_leaks, expected_output, run_request
from tests.support.simulation import make_request, new_cluster, random_tokens, settings, simulated

WINDOWED = [KVGroupKind(FullAttentionSpec()), KVGroupKind(SlidingWindowSpec(32))]
RECURRENT = [KVGroupKind(FullAttentionSpec()), KVGroupKind(RecurrentSpec())]
MIXTURES = {
    "windowed": WINDOWED,
    "recurrent": RECURRENT,
    "compressed": [
        KVGroupKind(FullAttentionSpec(), 4),
        KVGroupKind(SlidingWindowSpec(32)),
        KVGroupKind(OpenBlockSpec(4, 1)),
        KVGroupKind(OpenBlockSpec(64)),
    ],
    "only a window": [KVGroupKind(SlidingWindowSpec(32))],
    "only recurrent": [KVGroupKind(RecurrentSpec())],
}
each_mixture = pytest.mark.parametrize("kinds", MIXTURES.values(), ids=MIXTURES)
each_layout = pytest.mark.parametrize("roles", [["unified"], ["prefill", "decode"]], ids=" ".join)


async def start(cluster, kinds, roles=("unified",), **changes):
    options = {"max_total_tokens": 4096} | changes
    return [await cluster.add_worker(settings(role, **options), kinds=kinds) for role in roles]


async def cached(cluster, tokens, **changes):
    return (await run_request(cluster, replace(make_request(tokens), **changes))).cached_tokens


def computed(worker):
    return worker.transfer_agent.ranks[0].copier.computed_tokens


@each_mixture
@each_layout
@simulated
async def test_the_next_turn_reuses_the_prompt_and_the_output(kinds, roles):
    async with new_cluster() as cluster:
        await start(cluster, kinds, roles, chunked_prefill_size=64)
        first = make_request(random_tokens(203, 0), 50)
        await run_request(cluster, first)
        trace = await run_request(
            cluster, make_request([*first.tokens, *expected_output(first), *random_tokens(9, 1)])
        )
        assert trace.cached_tokens == 203 + 49
        assert roles == ["unified"] or trace.transfer.tokens == 1 + 9


@each_mixture
@each_layout
@simulated
async def test_an_output_that_stops_with_a_step_in_flight_is_reused_at_once(kinds, roles):
    async with new_cluster() as cluster:
        await start(cluster, kinds, roles)
        first = make_request(random_tokens(100, 0), 200)
        first = replace(first, sampling=Sampling(stop_tokens=[expected_output(first)[30]]))
        await run_request(cluster, first)
        history = [*first.tokens, *expected_output(first)]
        assert len(history) > 110
        assert await cached(cluster, history + random_tokens(9, 1)) >= len(history) - 1


@each_mixture
@each_layout
@simulated
async def test_the_second_request_to_diverge_at_a_point_reuses_up_to_it(kinds, roles):
    async with new_cluster() as cluster:
        await start(cluster, kinds, roles)
        prompts = [random_tokens(157, 31) + random_tokens(100, seed) for seed in range(3)]
        assert [await cached(cluster, prompt) for prompt in prompts] == [0, 0, 157]


@each_mixture
@simulated
async def test_a_turn_that_rewrites_the_end_of_the_prompt_loses_only_that(kinds):
    async with new_cluster() as cluster:
        await start(cluster, kinds)
        await run_request(cluster, make_request(random_tokens(200, 0) + random_tokens(3, 1)))
        assert (
            await cached(cluster, random_tokens(200, 0) + random_tokens(30, 2))
            >= 203 - SNAPSHOT_MARGIN
        )


@simulated
async def test_a_prompt_within_the_window_is_reused_to_any_token():
    async with new_cluster() as cluster:
        await start(cluster, WINDOWED)
        await run_request(cluster, make_request(random_tokens(30, 0)))
        for n in (21, 13, 5, 21):
            assert (
                await cached(cluster, random_tokens(30, 0)[:n] + [random_tokens(30, 0)[n] ^ 1] * 3)
                >= n
            )


@each_mixture
@simulated
async def test_a_burst_computes_its_shared_prefix_once(kinds):
    async with new_cluster() as cluster:
        (worker,) = await start(cluster, kinds)
        prompts = [random_tokens(301, 31) + random_tokens(20, seed) for seed in range(6)]
        await asyncio.gather(*(run_request(cluster, make_request(prompt, 1)) for prompt in prompts))
        assert computed(worker) == 301 + 6 * 20


@each_mixture
@simulated
async def test_a_short_prompt_does_not_wait_for_a_long_one_with_the_same_opening(kinds):
    async with new_cluster() as cluster:
        (worker,) = await start(cluster, kinds, chunked_prefill_size=64)
        long, short = (random_tokens(40, 31) + random_tokens(n, n) for n in (3000, 10))
        running = asyncio.create_task(run_request(cluster, make_request(long, 1)))
        await worker.engine.wait_until(lambda: computed(worker))
        await run_request(cluster, make_request(short, 1))
        assert computed(worker) < 1000
        await running


@simulated
async def test_snapshots_cost_no_step_of_their_own():
    async with new_cluster() as cluster:
        (worker,) = await start(cluster, RECURRENT)
        for seed in range(2):
            await run_request(
                cluster, make_request(random_tokens(100, 31) + random_tokens(100, seed), 1)
            )
        assert worker.engine.stats.num_steps == 2


@simulated
async def test_streams_that_fill_a_windows_pool_leave_a_prompt_room_for_whole_chunks():
    async with new_cluster() as cluster:
        options = {"state_memory_ratio": 0.07, "chunked_prefill_size": 256}
        (worker,) = await start(cluster, WINDOWED, **options)
        streams = [
            cluster.worker_pool.start(make_request(random_tokens(40, seed), 200))
            for seed in range(8)
        ]
        await asyncio.sleep(0.3)
        assert worker.engine.scheduler.load_report().admitted == 4
        for stream in streams[3:]:
            stream.close()
        await asyncio.sleep(0.02)
        steps = worker.engine.stats.num_steps
        await run_request(cluster, make_request(random_tokens(1024, 9), 1))
        assert worker.engine.stats.num_steps - steps <= 12


@pytest.mark.parametrize(("kinds", "rows"), [(WINDOWED, 31), (RECURRENT, 1)])
@simulated
async def test_only_what_the_end_of_the_prompt_needs_is_sent_and_held(kinds, rows):
    async with new_cluster() as cluster:
        # Drafts would hold further states during their steps.
        options = {"chunked_prefill_size": 100, "speculative_algorithm": "none"}
        _, decode = await start(cluster, kinds, ["prefill", "decode"], **options)
        generation = cluster.worker_pool.start(make_request(random_tokens(1000, 0), 500))
        pool, most = decode.engine.scheduler.cache.pools[1], 0
        async for _ in generation:
            most = max(most, pool.num_in_use * pool.group.page_size)
        assert generation.stats.transfer.bytes == 8 * (1000 + rows)
        assert rows <= most <= (2 if rows == 1 else rows + SNAPSHOT_MARGIN + 3 * 16)


@simulated
async def test_decode_is_sent_no_row_of_a_window_that_it_holds():
    async with new_cluster() as cluster:
        await start(cluster, WINDOWED, ["prefill", "decode"])
        await run_request(cluster, make_request(random_tokens(200, 0)))
        longer = make_request(
            [
                *random_tokens(200, 0),
                expected_output(make_request(random_tokens(200, 0)))[0] ^ 1,
                1,
                2,
            ]
        )
        assert (await run_request(cluster, longer)).transfer.bytes == 8 * (3 + 3)


@pytest.mark.parametrize("kinds", [WINDOWED, RECURRENT])
@simulated
async def test_an_old_snapshot_is_evicted_while_the_full_kv_of_its_prefix_stays(kinds):
    async with new_cluster() as cluster:
        (worker,) = await start(cluster, kinds, state_memory_ratio=1e-4, chunked_prefill_size=16)
        cache, history = worker.engine.scheduler.cache, random_tokens(100, 0)
        for seed in range(1, 6):
            await run_request(cluster, make_request(history, 1))
            before, history = history, history + random_tokens(100, seed)
        assert await cached(cluster, history, max_tokens=1) == len(before)
        match = cache.tree.match(make_request(history[:100]).tokens, "")
        assert (match.common_length, match.length) == (100, 0)


@pytest.mark.parametrize("kinds", [WINDOWED, RECURRENT])
@simulated
async def test_full_kv_is_evicted_with_the_last_snapshot_that_could_use_it(kinds):
    async with new_cluster() as cluster:
        (worker,) = await start(cluster, kinds, state_memory_ratio=1e-4, chunked_prefill_size=16)
        for seed in range(8):
            await run_request(cluster, make_request(random_tokens(160, seed), 1))
        full = worker.engine.scheduler.cache.pools[0]
        assert 10 <= full.num_pages - full.num_free <= 3 * 10  # of 80, for which there was room


@each_mixture
@simulated
async def test_a_handoff_that_breaks_off_is_recomputed(kinds):
    async with new_cluster(flipped_bit=1) as cluster:
        await start(cluster, kinds, ["prefill", "decode"])
        assert (
            await run_request(cluster, make_request(random_tokens(90, 0)))
        ).transfer.recomputed_tokens == 90
        await check_no_leaks(cluster)


@pytest.mark.parametrize("kinds", [[KVGroupKind()], WINDOWED, RECURRENT])
@simulated
async def test_a_session_outlasts_what_evicts_everything_else(kinds):
    async with new_cluster() as cluster:
        await start(cluster, kinds, max_total_tokens=512)
        await cached(cluster, random_tokens(100, 0), max_tokens=1, session="kept")
        await cached(cluster, random_tokens(100, 1), max_tokens=1)
        for seed in range(2, 12):
            await cached(cluster, random_tokens(200, seed))
        assert await cached(cluster, random_tokens(110, 0), session="kept") == 100
        assert await cached(cluster, random_tokens(110, 1)) == 0


async def crowd_out(cluster):
    for seed in range(10, 30):
        await cached(cluster, random_tokens(150, seed))


@pytest.mark.parametrize("kinds", [WINDOWED, RECURRENT])
@each_layout
@simulated
async def test_a_session_holds_what_a_turn_that_rewrites_its_history_needs(kinds, roles):
    async with new_cluster() as cluster:
        await start(cluster, kinds, roles, max_total_tokens=1024, max_running_requests=2)
        await cached(cluster, random_tokens(200, 0), max_tokens=60, session="kept")
        await cached(cluster, random_tokens(200, 0), max_tokens=1)  # somebody else's
        await crowd_out(cluster)
        assert (
            await cached(cluster, random_tokens(198, 0) + random_tokens(9, 1), session="kept")
            >= 200 - SNAPSHOT_MARGIN
        )


@pytest.mark.parametrize("kinds", [WINDOWED, RECURRENT])
@simulated
async def test_a_session_of_several_turns_outlasts_streams_that_fill_the_pool(kinds):
    async with new_cluster() as cluster:
        await start(cluster, kinds, max_total_tokens=1024)
        history = []
        for turn in range(3):
            request = replace(make_request(history + random_tokens(43, turn), 12), session="kept")
            await run_request(cluster, request)
            history = [*request.tokens, *expected_output(request)]
        await asyncio.gather(
            *(
                run_request(cluster, make_request(random_tokens(100, seed), 300))
                for seed in range(5, 8)
            )
        )
        assert (
            await cached(cluster, history + random_tokens(5, 9), session="kept") == len(history) - 1
        )


@simulated
async def test_a_shared_prompt_stays_while_more_clients_than_states_use_it():
    async with new_cluster() as cluster:
        await start(cluster, RECURRENT, max_total_tokens=16_384, state_memory_ratio=0.0008)

        async def client(index):
            prompts = (
                [*random_tokens(500, 31), index, turn, *random_tokens(40, turn)]
                for turn in range(4)
            )
            return [await cached(cluster, prompt, max_tokens=30) for prompt in prompts]

        hits = [n for each in await asyncio.gather(*map(client, range(16))) for n in each]
        assert sum(n < 500 for n in hits) == 1


@simulated
async def test_a_short_turn_too_can_have_its_end_rewritten():
    async with new_cluster() as cluster:
        await start(cluster, RECURRENT)
        for length in (58, 78):
            await cached(cluster, random_tokens(length, 0), max_tokens=1)
        assert (
            await cached(cluster, random_tokens(76, 0) + [random_tokens(77, 0)[-1] ^ 1] * 9)
            == 78 - SNAPSHOT_MARGIN
        )


@simulated
async def test_sessions_hold_their_share_and_give_way_to_what_needs_the_whole_pool():
    async with new_cluster() as cluster:
        (worker,) = await start(
            cluster, [KVGroupKind()], max_total_tokens=512, session_pool_share=0.4
        )
        for seed in range(4):
            await cached(cluster, random_tokens(96, seed), max_tokens=1, session=str(seed))
        await cached(cluster, random_tokens(300, 9), max_tokens=1, session="too large")
        load = worker.engine.scheduler.load_report()
        assert (load.sessions, load.in_use_tokens) == (2, 192)
        assert await cached(cluster, random_tokens(100, 3)) == 96
        await run_request(cluster, make_request(random_tokens(500, 10), 12))
        await check_no_leaks(cluster)


@simulated
async def test_a_router_that_is_gone_leaves_no_session_behind():
    async with new_cluster() as cluster:
        (worker,) = await start(cluster, RECURRENT)
        await cached(cluster, random_tokens(50, 0), session="idle")
        cluster.worker_pool.start(
            replace(make_request(random_tokens(50, 1), 500), session="in a turn")
        )
        await asyncio.sleep(0.1)
        assert worker.engine.scheduler.load_report().sessions == 1
        cluster.links[worker.info.id].cut()
        await asyncio.sleep(0.1)
        load = worker.engine.scheduler.load_report()
        assert (load.sessions, load.in_use_tokens) == (0, 0)
