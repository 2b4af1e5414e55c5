"""Tests the router's Prometheus metrics and its latency percentiles."""

import numpy as np
import pytest
from prometheus_client import generate_latest

from baton_proto.v1.worker_pb2 import TransferStats, WorkerReport
from baton_router.metrics.latency import LatencyTracker
from baton_router.metrics.requests import MAX_LANE_LABELS, RouterMetrics, lane_kind
from tests.router.scripted import COMPLETIONS, serving, until
from tests.support.prometheus import samples, value


async def scraped(router):
    return await (await router.http.get("/metrics")).text()


@pytest.mark.parametrize(
    ("lane", "kind"),
    [
        ("rc_mlx5/mlx5_0:1 50% on path0 and 50% on path1", "rdma"),
        ("rc_verbs/mlx5_0:1/path0", "rdma"),
        ("dc_mlx5/mlx5_3:1", "rdma"),
        ("srd/rdmap135s0:1", "rdma"),
        ("cuda_ipc/cuda", "cuda_ipc"),
        ("cma/memory", "shared_memory"),
        ("tcp/eth0", "tcp"),
        ("tcp", "tcp"),
        ("rc_mlx5/mlx5_0:1, tcp/ib0", "tcp"),
        ("cuda_ipc/cuda, rc_mlx5/mlx5_0:1", "rdma"),
        ("unknown", "unknown"),
    ],
)
def test_a_transfer_is_classified_by_its_slowest_lane(lane, kind):
    assert lane_kind(lane) == kind


def test_lanes_beyond_the_bound_share_a_label_and_keep_their_kind():
    metrics = RouterMetrics()
    for n in range(100):
        transfer = TransferStats(tokens=1, bytes=10, transport="ucx", lane=f"tcp/eth{n}")
        metrics.record_handoff(transfer, 0)
    text, name = generate_latest(metrics.registry).decode(), "baton_kv_transfer_bytes_total"
    assert sum(each.name == name for each in samples(text)) == MAX_LANE_LABELS + 1
    assert value(text, name) == value(text, "baton_kv_lane_bytes_total", kind="tcp") == 1000


@pytest.mark.parametrize("reason", ["closed", "timeout", "displaced"])
def test_the_first_session_to_end_is_a_rise_from_zero(reason):
    found = samples(generate_latest(RouterMetrics().registry).decode())
    ended = [each for each in found if each.name == "baton_sessions_ended_total"]
    assert [each.value for each in ended if each.labels["reason"] == reason] == [0]


def test_observations_are_weighted_by_count_and_bucket_bounds_are_inclusive():
    latency = LatencyTracker(target=0.02)
    latency.observe(0.02, 3)
    latency.observe(0.021, 4)
    latency.observe(1e6)
    buckets = dict(latency.buckets())
    assert [buckets[le] for le in ("0.01", "0.02", "0.03", "750.0", "+Inf")] == [0, 3, 7, 7, 8]
    assert (latency.misses, latency.sum) == (5, pytest.approx(1e6 + 0.144, abs=1e-6))


def test_recent_percentiles_are_within_two_percent_and_expire():
    now = 1000.0
    latency, durations = (
        LatencyTracker(clock=lambda: now),
        np.random.default_rng(0).lognormal(-3, 1, 999),
    )
    for seconds in durations:
        latency.observe(seconds)
    (point,) = latency.recent()["points"]
    for n in (50, 90, 99):
        exact = np.percentile(durations, n, method="inverted_cdf")
        assert point[f"p{n}"] == pytest.approx(exact, rel=0.0203)
    latency.observe(0)
    assert latency.recent()["points"][0]["count"] == 1000
    now += 100
    latency.observe(1)
    assert [point["age"] for point in latency.recent()["points"]] == [100, 0]
    assert latency.recent()["last_minute"] == {"count": 1, "misses": 0} | dict.fromkeys(
        ("p50", "p90", "p99", "longest"), 1
    )
    now += 301
    assert latency.recent() == {"target": None, "points": [], "last_minute": None}


async def test_the_parts_add_up_to_the_time_to_first_token_and_misses_are_counted(tmp_path):
    async with serving(tmp_path, ttft_target=1e-9, itl_target=600) as router:
        await router.join()
        router.worker.batch = 3
        await router.post(COMPLETIONS, max_tokens=9)
        text = await scraped(router)
    whole = value(text, "baton_time_to_first_token_seconds_sum")
    assert value(text, "baton_first_token_part_seconds_sum") == pytest.approx(whole)
    assert value(text, "baton_target_seconds", latency="itl") == 600
    assert value(text, "baton_target_misses_total", latency="ttft") == 1
    assert value(text, "baton_target_misses_total", latency="itl") == 0
    assert value(text, "baton_cache_hit_tokens_total", tier="device") == 1


async def test_a_worker_that_drained_is_not_lost(tmp_path):
    async with serving(tmp_path) as router:
        await router.join()
        router.worker._reports.put_nowait(WorkerReport(draining=True))
        await until(lambda: router.worker_pool.handles[0].is_draining)
        assert value(await scraped(router), "baton_workers", state="draining") == 1
        for lost in (0, 1):
            router.worker.die()
            await until(lambda: not router.worker_pool.handles)
            text = await scraped(router)
            assert value(text, "baton_workers_lost_total", role="unified") == lost
            assert value(text, "baton_workers") == value(text, "baton_can_serve") == 0
            await router.join()


async def test_only_the_page_itself_needs_no_key(tmp_path):
    async with serving(tmp_path, api_key="k") as router:
        for path, status in (("/status.json", 401), ("/metrics/targets", 401), ("/status", 200)):
            reply = await router.http.get(path)
            assert (reply.status, "org/tiny" in await reply.text()) == (status, False)


async def test_a_request_that_no_worker_takes_over_is_logged_as_failed(tmp_path, caplog):
    caplog.set_level("INFO", "baton.requests")
    async with serving(tmp_path, failover_timeout=0.01) as router:
        await router.join()
        router.say("Hi")
        reply = await router.send(COMPLETIONS, rid="r", stream=True)
        router.worker.die()
        await reply.read()
    lines = {each.message: each.fields for each in caplog.records if each.name == "baton.requests"}
    assert list(lines) == ["placed", "failed", "finished"]
    assert lines["failed"] == {"request_id": "r", "status": 503, "code": "worker_lost"}
    assert lines["finished"]["outcome"] == "error"
