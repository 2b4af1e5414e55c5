"""A drafter's KV in handoffs and tiers, on the simulator, whose device checks every valid row.

`cluster.draft_counts` has the rows that a draft model found missing, so it shows any that are lost.
"""

import asyncio

import pytest

from baton.cache.spec import RecurrentSpec, SlidingWindowSpec
from baton.speculative.catch_up import MAX_CATCH_UP_TOKENS
from baton_sim.device import FULL, KVGroupKind
from baton_sim.scenario import check_no_leaks, expected_output, run_request
from tests.baton.worker.test_tiers import (
    DOCUMENT,
    evict_from_device,
    flush_to_storage,
    hits_by_tier,
    tiered,
)
from tests.support.simulation import make_request, new_cluster, random_tokens, settings, simulated

FORCED = {"disable_adaptive_speculation": True}
NONE = {"speculative_algorithm": "none"}
HEAD = {"speculative_algorithm": "NEXTN", **FORCED}
OTHER_HEAD = HEAD | {"speculative_draft_model_path": "other"}
STANDALONE = OTHER_HEAD | {"speculative_algorithm": "STANDALONE"}
STORED = {"hicache_storage": "simulated", "hicache_ratio": 4}
ROW_BYTES = 8
WINDOW, STATE = KVGroupKind(SlidingWindowSpec(9)), KVGroupKind(RecurrentSpec())


async def run_checked(cluster, request):
    stats = await run_request(cluster, request)
    assert not stats.num_failovers  # wrong rows fail a step, and the second try would hide that
    return stats


async def replace_workers(cluster, *new_settings, **shape):
    await asyncio.sleep(2)  # for the storage writes
    for id in list(cluster.workers):
        cluster.kill(id)
    await asyncio.sleep(1)
    return [await cluster.add_worker(each, **shape) for each in new_settings]


@pytest.mark.parametrize("tp_sizes", [(1, 1), (1, 2), (4, 1)])
@pytest.mark.parametrize(
    ("prefill", "decode", "num_groups", "num_zeroed"),
    [
        (NONE, NONE, 1, 0),
        (HEAD, NONE, 1, 0),
        (NONE, HEAD, 1, 50),
        (OTHER_HEAD, HEAD, 1, 50),
        (HEAD, HEAD, 2, 0),
    ],
)
@simulated
async def test_a_handoff_carries_draft_kv_only_between_equal_drafters(
    tp_sizes, prefill, decode, num_groups, num_zeroed
):
    async with new_cluster() as cluster:
        await cluster.add_worker(settings("prefill", tp_size=tp_sizes[0], **prefill), [3], heads=2)
        await cluster.add_worker(settings("decode", tp_size=tp_sizes[1], **decode), [16], heads=2)
        transfer = (await run_checked(cluster, make_request(DOCUMENT[:50], 10))).transfer
        assert (transfer.tokens, transfer.bytes) == (50, 50 * 2 * ROW_BYTES * num_groups)
        assert cluster.draft_counts["zeroed"] == num_zeroed * tp_sizes[1]
        # The reader's own prefix ends inside a page, and none of it is sent again.
        transfer = (await run_checked(cluster, make_request([*DOCUMENT[:40], *[7] * 5]))).transfer
        assert transfer.bytes == 5 * 2 * ROW_BYTES * num_groups
        await check_no_leaks(cluster)


@pytest.mark.parametrize("kinds", [[WINDOW], [FULL, STATE]], ids=["window", "hybrid"])
@simulated
async def test_a_model_with_snapshots_hands_off_and_stores_all_its_draft_kv(kinds):
    pair = [tiered(role, **HEAD, **STORED) for role in ("prefill", "decode")]
    async with new_cluster() as cluster:
        await replace_workers(cluster, *pair, kinds=kinds)
        await run_checked(cluster, make_request(DOCUMENT))
        await replace_workers(cluster, *pair, kinds=kinds)
        assert await hits_by_tier(cluster) == (0, 0, 400)
        assert not cluster.draft_counts["zeroed"]


@pytest.mark.parametrize("drafter", [HEAD, STANDALONE], ids=["head", "standalone"])
@simulated
async def test_draft_kv_follows_its_prefix_through_every_tier(drafter):
    async with new_cluster() as cluster:
        await cluster.add_worker(tiered(**drafter, **STORED))
        await hits_by_tier(cluster)
        assert await hits_by_tier(cluster, DOCUMENT[:390]) == (390, 0, 0)
        await evict_from_device(cluster)
        assert await hits_by_tier(cluster, DOCUMENT[:395]) == (0, 395, 0)
        await flush_to_storage(cluster)
        assert await hits_by_tier(cluster) == (0, 0, 384)
        assert not cluster.draft_counts.total()


@simulated
async def test_the_target_models_entries_are_the_same_with_any_drafter():
    stores = []
    for drafter in NONE, HEAD, OTHER_HEAD:
        async with new_cluster() as cluster:
            await cluster.add_worker(tiered(**drafter, **STORED), kinds=[FULL, WINDOW])
            await run_checked(cluster, make_request(DOCUMENT, 1))
            await flush_to_storage(cluster)
            stores.append(cluster.store.entries)
    plain, first, second = stores
    assert plain.items() < first.items()
    assert first.keys() & second.keys() == plain.keys()


@pytest.mark.parametrize("fault", ["missing", "damaged", "unreadable"])
@simulated
async def test_a_bad_draft_entry_costs_only_its_own_rows(fault):
    async with new_cluster() as cluster:
        await cluster.add_worker(tiered(**HEAD, **STORED))
        await hits_by_tier(cluster)
        await flush_to_storage(cluster)
        entries, read = cluster.store.entries, cluster.store.read
        key = list(entries)[-3]  # The draft entries are written last. This one ends a stage.

        def read_or_raise(wanted, size):
            if wanted == key:
                raise OSError("input/output error")
            return read(wanted, size)

        if fault == "missing":
            del entries[key]
        elif fault == "damaged":
            entries[key] = entries[key][:-1] + bytes([entries[key][-1] ^ 1])
        else:
            cluster.store.read = read_or_raise
        assert await hits_by_tier(cluster) == (0, 0, 384)
        assert cluster.draft_counts["zeroed"] == 64
        await asyncio.sleep(2)
        assert (key in entries) == (fault == "unreadable")  # The zeros were not stored.


@simulated
async def test_a_head_sends_the_rows_after_a_gap_and_not_its_zeros():
    async with new_cluster() as cluster:
        await cluster.add_worker(tiered(**NONE, **STORED))
        await hits_by_tier(cluster, DOCUMENT[:130])
        await replace_workers(
            cluster, tiered("prefill", **HEAD, **STORED), settings("decode", **HEAD)
        )
        stats = await run_checked(cluster, make_request(DOCUMENT))
        assert stats.cached_by_tier["storage"] == 128
        assert stats.transfer.bytes == (400 + 400 - 128) * ROW_BYTES
        assert cluster.draft_counts["zeroed"] == 2 * 128


@simulated
async def test_a_standalone_model_fills_a_cached_gap_once_and_over_several_steps():
    async with new_cluster() as cluster:
        await cluster.add_worker(tiered(**NONE, **STORED))
        await hits_by_tier(cluster)
        (worker,) = await replace_workers(cluster, tiered(**STANDALONE, **STORED))
        await run_checked(cluster, make_request(DOCUMENT, 1))
        assert cluster.draft_counts["caught up"] == MAX_CATCH_UP_TOKENS + 400 - 384
        await run_checked(cluster, make_request([*DOCUMENT, 0], 3))
        assert worker.engine.scheduler.stats["spec_draft_tokens"]
        cluster.draft_counts.clear()
        await run_checked(cluster, make_request([*DOCUMENT, *random_tokens(9, 1)], 1))
        assert not cluster.draft_counts.total()


@simulated
async def test_a_prompt_makes_a_standalone_model_compute_the_output_that_it_skipped():
    async with new_cluster() as cluster:
        worker = await cluster.add_worker(settings(**STANDALONE))
        worker.engine.scheduler.speculator.proposer.propose = lambda *_: None
        first = make_request(DOCUMENT[:50], 31)
        await run_checked(cluster, first)
        turn = [*DOCUMENT[:50], *expected_output(first), 1, 2]
        assert (await run_checked(cluster, make_request(turn, 1))).cached_tokens == 80
        assert cluster.draft_counts["caught up"] == 30
