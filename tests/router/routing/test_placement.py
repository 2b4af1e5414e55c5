"""Tests which workers get each request, with real workers on simulated time."""

import asyncio
from collections import Counter
from dataclasses import asdict, replace
from random import Random

import pytest

from baton_common.settings import FrontendSettings
from baton_common.step_cost import TYPICAL_PROPORTIONS
from baton_proto.v1.worker_pb2 import MeasuredCosts, WorkerInfo
from baton_router.routing.worker_handle import WorkerHandle
from baton_router.routing.worker_model import ClusterModel
from baton_router.routing.worker_pool import WorkerPool
from baton_sim import device
from baton_sim.document_qa import hit_rate
from baton_sim.scenario import check_no_leaks, expected_output, run_request
from tests.router.routing.test_worker_pool import add
from tests.support.simulation import make_request, new_cluster, random_tokens, simulated

NO_PULLS = {"disable_peer_pulls": True}


def computed(cluster):
    return sum(
        worker.transfer_agent.ranks[0].copier.computed_tokens for worker in cluster.workers.values()
    )


@pytest.mark.parametrize(("config", "times"), [(NO_PULLS, 2), ({}, 1)])
@simulated
async def test_a_burst_with_one_hot_prefix_spreads_and_fetches_it(config, times):
    async with new_cluster(config=config) as cluster:
        await add(cluster, "prefill", "prefill", max_total_tokens=4096)
        await add(cluster, "decode", max_total_tokens=4096)
        await run_request(cluster, make_request(random_tokens(208, 31), 1))
        requests = [
            make_request(random_tokens(208, 31) + random_tokens(100, i), 1) for i in range(30)
        ]
        traces = await asyncio.gather(*(run_request(cluster, each) for each in requests))
        assert min(Counter(trace.prefill_worker for trace in traces).values()) in range(10, 16)
        assert computed(cluster) == times * 208 + 30 * 100


@simulated
async def test_affinity_is_judged_on_all_of_a_prompt():
    async with new_cluster(config=NO_PULLS) as cluster:
        await add(cluster, "prefill", "prefill", "decode", max_total_tokens=8192)
        prompts = [random_tokens(160, 31) + random_tokens(2000, seed) for seed in range(2)]
        holders = [
            (await run_request(cluster, make_request(prompt))).prefill_worker for prompt in prompts
        ]
        assert len(set(holders)) == 2  # The common prefix is so short that the costs are tied.
        for prompt, holder in zip(prompts, holders, strict=True):
            assert (await run_request(cluster, make_request([*prompt, 1]))).prefill_worker == holder


@simulated
async def test_a_prefix_that_is_still_being_computed_attracts_its_requests():
    async with new_cluster(config=NO_PULLS) as cluster:
        await add(cluster, *["prefill"] * 3, "decode", max_total_tokens=4096)
        await asyncio.gather(
            *(
                run_request(cluster, make_request([*random_tokens(1000, 31), i], 1))
                for i in range(3)
            )
        )
        assert computed(cluster) == 1000 + 3


@simulated
async def test_load_counts_from_dispatch_to_the_last_token():
    async with new_cluster() as cluster:
        await add(cluster, "prefill", "decode", "decode", "decode")
        streams = [
            cluster.worker_pool.start(make_request(random_tokens(20, seed), 500))
            for seed in range(2)
        ]
        await asyncio.sleep(0.5)
        streams.append(cluster.worker_pool.start(make_request(random_tokens(20, 2), 500)))
        assert len({stream.stats.decode_worker for stream in streams}) == 3
        for stream in streams:
            stream.close()
        await check_no_leaks(cluster)


@simulated
async def test_workers_measure_their_rates_and_a_slow_one_gets_less():
    async with new_cluster() as cluster:
        await add(cluster, *["unified"] * 3, max_total_tokens=16_384)
        slow = cluster.workers["unified-0"].engine.executor
        run, in_order = slow.run, asyncio.Lock()

        async def slowly(plan):
            async with in_order:
                await asyncio.sleep(4 * plan.num_tokens * device.TOKEN_SECONDS)
                step = run(plan)
            return await step

        slow.run = lambda plan: asyncio.ensure_future(slowly(plan))
        for turn in range(4):
            await asyncio.gather(
                *(
                    run_request(cluster, make_request(random_tokens(300, 40 + 3 * turn + n), 9))
                    for n in range(3)
                )
            )
        await asyncio.sleep(0.5)
        costs = cluster.worker_pool.handles[1].measured
        assert (costs.per_step, costs.per_token) == pytest.approx((0.004, 0.0002), rel=0.4)
        traces = await asyncio.gather(
            *(run_request(cluster, make_request(random_tokens(300, i))) for i in range(6, 30))
        )
        assert Counter(trace.prefill_worker for trace in traces)["unified-0"] <= 3


@pytest.mark.parametrize(("ep", "steps"), [(3, [0.02] * 3), (1, [0.09, 0.02, 0.02])])
def test_groups_that_share_experts_are_equally_fast_whatever_each_has_measured(ep, steps):
    groups = [
        WorkerHandle(
            "", WorkerInfo(id=f"w/{n}", worker_id="w", dp_size=3, ep_size=ep), max_prefixes=100
        )
        for n in range(3)
    ]
    for handle, step in zip(groups, (0.09, 0.02, 0.02), strict=True):
        handle.dp_groups = groups
        handle.measured = MeasuredCosts(**asdict(TYPICAL_PROPORTIONS * (step / 32)))
    models = ClusterModel(groups, FrontendSettings(model_path="-"))
    assert [models[handle].step.per_step for handle in groups] == steps


@pytest.mark.parametrize(("token_bytes", "cached"), [(8, 400), (10**6, 0)])
@simulated
async def test_a_prefix_is_fetched_only_if_that_is_faster_than_computing_it(token_bytes, cached):
    async with new_cluster("round_robin") as cluster:
        await add(cluster, "unified", "unified")
        for handle in cluster.worker_pool.handles:
            handle.info.kv_bytes_per_token = token_bytes
        await run_request(cluster, make_request(random_tokens(400, 0), 1))
        assert (
            await run_request(cluster, make_request(random_tokens(400, 0) + random_tokens(9, 1)))
        ).cached_tokens == cached


@pytest.mark.parametrize("output_tokens", [3, 40])
@simulated
async def test_no_turn_of_a_chat_recomputes_an_output(output_tokens):
    async with new_cluster() as cluster:
        await add(cluster, "prefill", "prefill", "decode", "decode")
        history = []
        for turn in range(5):
            request = make_request(history + random_tokens(17, turn), output_tokens)
            assert (await run_request(cluster, request)).cached_tokens == max(0, len(history) - 1)
            history = [*request.tokens, *expected_output(request)]
        assert computed(cluster) == len(history) - 1


@simulated
async def test_a_peer_that_is_silent_or_has_lost_the_prefix_is_only_a_miss():
    async with new_cluster("round_robin") as cluster:
        await add(cluster, "unified", "unified")
        await run_request(cluster, make_request(random_tokens(400, 0)))
        cluster.gates["unified-0"].clear()
        async with asyncio.timeout(1.5):
            assert (
                await run_request(cluster, make_request(random_tokens(400, 0)))
            ).cached_tokens == 0
        cluster.gates["unified-0"].set()
        await run_request(cluster, make_request(random_tokens(400, 1)))
        cluster.workers["unified-0"].engine.scheduler.cache.tree.clear()
        assert (await run_request(cluster, make_request(random_tokens(400, 1)))).cached_tokens == 0


async def second_turns(cluster, count):
    firsts = [make_request(random_tokens(40, 100 + seed), 8) for seed in range(count)]
    await asyncio.gather(*(run_request(cluster, each) for each in firsts))
    return [make_request([*each.tokens, *expected_output(each), 1, 2]) for each in firsts]


@simulated
async def test_turns_that_fetch_wait_neither_for_long_prompts_nor_for_each_other():
    async with new_cluster() as cluster:
        await add(cluster, "prefill", "decode", max_total_tokens=32_768)
        turns = await second_turns(cluster, 24)
        long = asyncio.gather(
            *(run_request(cluster, make_request(random_tokens(2000, seed), 1)) for seed in range(8))
        )
        await asyncio.sleep(0.01)
        async with asyncio.timeout(1.2):
            traces = await asyncio.gather(*(run_request(cluster, turn) for turn in turns))
        assert {trace.cached_tokens for trace in traces} == {47}
        await long


@simulated
async def test_a_frozen_peer_holds_up_no_turn_of_another_peers_chats():
    async with new_cluster() as cluster:
        await add(cluster, "prefill", "decode", "decode", max_total_tokens=8192)
        turns = await second_turns(cluster, 30)
        cluster.gates["decode-1"].clear()
        pending = [
            asyncio.ensure_future(run_request(cluster, replace(turn, max_tokens=1)))
            for turn in turns
        ]
        done, _ = await asyncio.wait(pending, timeout=0.3)
        assert len(done) >= 10
        await asyncio.wait_for(asyncio.gather(*pending), 1.5)


@simulated
async def test_priority_gets_through_a_prefill_worker_that_is_full_of_held_prompts():
    async with new_cluster() as cluster:
        await add(cluster, "prefill", "decode", enable_priority_scheduling=True)
        low = asyncio.gather(
            *(
                run_request(cluster, make_request(random_tokens(300, seed), 400))
                for seed in range(10)
            )
        )
        await asyncio.sleep(0.8)
        async with asyncio.timeout(0.5):
            await run_request(cluster, replace(make_request(random_tokens(300, 20)), priority=9))
        await low


@simulated
async def test_unified_workers_share_the_load_with_a_pair():
    async with new_cluster() as cluster:
        await add(cluster, "prefill", "decode", "unified", "unified", max_total_tokens=16_384)
        traces = await asyncio.gather(
            *(run_request(cluster, make_request(random_tokens(50, i), 200)) for i in range(30))
        )
        assert min(Counter(trace.decode_worker for trace in traces).most_common(3)[2][1:]) >= 7


@simulated
async def test_the_index_repairs_itself_after_a_report_is_lost():
    async with new_cluster() as cluster:
        await add(cluster, "unified", max_total_tokens=128)
        await run_request(cluster, make_request(random_tokens(100, 0)))
        await asyncio.sleep(0.1)
        link, dropped = cluster.links["unified-0"].other, []
        send = link.send

        async def lossy(report):
            if report.evicted and not report.outputs and not dropped:
                dropped.append(report)
            else:
                await send(report)

        link.send = lossy
        await asyncio.sleep(0.5)
        cluster.workers["unified-0"].engine.scheduler.cache.tree.clear()
        cluster.workers["unified-0"]._report_prefixes()
        await asyncio.sleep(0.1)
        assert dropped
        assert cluster.worker_pool.handles[0].prefix_index.hashes
        await run_request(cluster, make_request(random_tokens(20, 1)))
        await check_no_leaks(cluster)


@simulated
async def test_the_index_keeps_its_bound_and_is_whole_again_once_the_tree_fits():
    async with new_cluster(config={"max_indexed_prefixes": 60}) as cluster:
        await add(cluster, "unified")
        for seed in range(10):
            await run_request(cluster, make_request(random_tokens(20, seed)))
        assert len(cluster.worker_pool.handles[0].prefix_index.hashes) == 60
        assert (await run_request(cluster, make_request(random_tokens(20, 9)))).cached_tokens == 19
        await run_request(cluster, make_request(random_tokens(700, 10)))
        await run_request(cluster, make_request(random_tokens(1000, 11)))
        await cluster.worker_pool.flush()
        await run_request(cluster, make_request(random_tokens(20, 0)))
        await check_no_leaks(cluster)


@simulated
async def test_routers_see_each_others_load_and_a_new_one_knows_the_prefixes():
    async with new_cluster() as cluster:
        await add(cluster, "unified", "unified", max_total_tokens=4096)
        holder = (await run_request(cluster, make_request(random_tokens(200, 0)))).prefill_worker
        second = WorkerPool(FrontendSettings(model_path="-"), asyncio.get_running_loop().time)
        for id in cluster.workers:
            await cluster.connect(id, second)
        (warm := second.start(make_request(random_tokens(200, 0)))).close()
        assert warm.stats.prefill_worker == holder

        for seed in Random(0).sample(range(1, 30), 4):
            stream = cluster.worker_pool.start(make_request(random_tokens(20, seed), 2000))
            await asyncio.sleep(0.2)
            (other := second.start(make_request(random_tokens(20, 31), 2000))).close()
            assert other.stats.decode_worker != stream.stats.decode_worker
            stream.close()
            await asyncio.sleep(0.2)


def test_cheap_fetches_do_not_fill_tight_pools_with_copies():
    assert hit_rate("cache_aware", 4, pulls=True) >= hit_rate("cache_aware", 4) - 0.02


@pytest.mark.parametrize("workers", [4, pytest.param(64, marks=pytest.mark.full)])
def test_documents_that_fit_only_all_pools_hit_three_times_as_often_as_by_round_robin(workers):
    assert hit_rate("cache_aware", workers) >= 3 * hit_rate("round_robin", workers) > 0
