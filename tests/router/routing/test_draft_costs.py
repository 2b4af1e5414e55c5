"""The router's predictions for workers that draft, against real workers on simulated time."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from baton_common.settings import FrontendSettings
from baton_router.routing.disaggregation import has_spare_time
from baton_router.routing.worker_model import ClusterModel
from baton_sim.autoscaling import TimedDevice
from tests.router.routing.test_worker_pool import add
from tests.support.simulation import make_request, new_cluster, random_tokens, simulated


@asynccontextmanager
async def decoding(algorithms, num_streams, itl_target=1):
    """Yields a cluster with a worker for each algorithm, and streams that have run for a while."""
    async with new_cluster(config={"itl_target": itl_target}) as cluster:
        cluster.checks_matches, cluster.device_type = False, TimedDevice
        limits = {"max_total_tokens": 2**17, "page_size": 64, "itl_target": itl_target}
        for algorithm in algorithms:
            await add(cluster, "unified", speculative_algorithm=algorithm, **limits)
        streams = []
        for seed in range(num_streams):
            streams.append(cluster.worker_pool.start(make_request(random_tokens(50, seed), 900)))
            await asyncio.sleep(0.5)
        await asyncio.sleep(15)
        yield cluster, streams
        for stream in streams:
            stream.close()


def models_of(cluster, itl_target=1):
    handles = list(cluster.worker_pool.handles)
    models = ClusterModel(handles, FrontendSettings(model_path="-", itl_target=itl_target))
    return [models[handle] for handle in handles]


@pytest.mark.parametrize(("algorithm", "num_streams"), [("none", 8), ("NEXTN", 8), ("NEXTN", 24)])
@simulated
async def test_the_predicted_gap_is_the_time_for_each_token(algorithm, num_streams):
    async with decoding([algorithm], num_streams - 1) as (cluster, streams):
        predicted = models_of(cluster)[0].gap_seconds(50)
        streams.append(cluster.worker_pool.start(make_request(random_tokens(50, 99), 900)))
        before = sum(stream.num_unread_tokens for stream in streams)
        await asyncio.sleep(10)
        num_tokens = sum(stream.num_unread_tokens for stream in streams) - before
        assert predicted == pytest.approx(10 * num_streams / num_tokens, rel=0.15)


@simulated
async def test_drafts_that_would_not_pay_in_a_large_batch_are_not_predicted_there():
    async with decoding(["NEXTN"], 1) as (cluster, _):
        [model] = models_of(cluster)
        assert model.gap_seconds(0) < model.own_step.decode_seconds(2, 0) / 2
        model.worker.other_routers.num_decoding = 500
        assert model.gap_seconds(0) == model.own_step.decode_seconds(
            502, model.worker.decode_batch[1]
        )


@pytest.mark.parametrize(("algorithm", "has_spare"), [("none", False), ("NEXTN", True)])
@simulated
async def test_accepted_drafts_leave_time_for_prompts_inside_the_gap_target(algorithm, has_spare):
    async with decoding([algorithm], 4, itl_target=0.15) as (cluster, _):
        assert has_spare_time(models_of(cluster, 0.15)[0], 50) == has_spare


@simulated
async def test_a_worker_that_drafts_gets_more_of_the_streams():
    async def streams_by_worker(*algorithms):
        async with decoding(algorithms, 20) as (cluster, _):
            return [handle.num_requests for handle in cluster.worker_pool.handles]

    assert await streams_by_worker("NEXTN", "NEXTN") == [10, 10]
    assert (await streams_by_worker("none", "NEXTN"))[1] >= 12
