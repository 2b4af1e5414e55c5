"""The planner and Ray settings that are rejected or derived before anything starts."""

import re
import sys

import pytest

from baton.cli.resolver import resolve_settings
from baton.cluster import process_settings
from baton.cluster.on_ray import job
from baton_common.errors import StartupError
from baton_common.settings import PlannerSettings, ServeSettings

PLANNER = {"router_url": "http://router:1", "platform": "kubernetes://n/p,d", "max_gpus": 8}
ON_RAY = {"model_path": "org/model", "ray_address": "auto"}


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"router_url": "router:30000"}, "--router-url 'router:30000': must look like http://"),
        ({"platform": "kubernetes://n/p"}, "must look like kubernetes://NAMESPACE/PREFILL,DECODE"),
        ({"platform": "kubernetes://n/p,p"}, "need a Deployment each"),
        ({"platform": "kubernetes://n/a+b,b+c"}, "StatefulSets of their own"),
        ({"platform": None}, "or give --advise-only"),
        ({"max_gpus": None}, "--max-gpus (or BATON_MAX_GPUS) is required"),
        ({"prefill_gpus": 4, "min_prefill": 2}, "take 9 GPUs, which is more than --max-gpus 8"),
        ({"itl_target": "nan"}, "--itl-target 'nan'"),
    ],
)
def test_the_planner_refuses(flags, reason):
    with pytest.raises(StartupError, match=re.escape(reason)):
        resolve_settings(
            PlannerSettings, {"ttft_target": 1, "itl_target": 1} | PLANNER | flags, {}, None
        )


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"ray_address": "ray://head:10001"}, "must be the head's host:port, or auto"),
        ({"ray_address": "local"}, "must be the head's host:port, or auto"),
        ({"ray_address": "head:99999"}, "must be the head's host:port, or auto"),
        ({"base_gpu_id": 2}, "--base-gpu-id cannot work with --ray-address"),
        ({"discovery": "static://a:1"}, "--discovery cannot work with --ray-address"),
        ({"advise_only": True}, "--advise-only needs --max-gpus"),
        ({"max_gpus": 4, "ray_address": None}, "--max-gpus needs --ray-address"),
        ({"max_gpus": 4, "unified": 1}, "cannot work with --unified"),
        ({"max_gpus": 4, "prefill": 2, "prefill_tp": 2}, "take 5 GPUs, more than --max-gpus 4"),
    ],
)
def test_serve_refuses(flags, reason):
    with pytest.raises(StartupError, match=re.escape(reason)):
        resolve_settings(ServeSettings, ON_RAY | flags, {}, None)


def test_without_ray_the_error_names_the_extra_and_usage_reports_are_off(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(job.os, "environ", variables := {"RAY_USAGE_STATS_ENABLED": "1"})
    with pytest.raises(StartupError, match="`ray` extra"), job.connect("auto"):
        pass
    assert variables["RAY_USAGE_STATS_ENABLED"] == "0"


@pytest.mark.parametrize(
    ("has_gpus", "device", "threads"), [(True, "cuda", None), (False, "cpu", 4)]
)
def test_workers_on_ray_get_the_hub_name_and_what_the_cluster_has(
    has_gpus, device, threads, tmp_path
):
    found = {"model_path": str(tmp_path), "given_model_path": "org/model"}
    settings = ServeSettings(**ON_RAY | found, prefill_tp=4, decode=2, api_key="secret")
    router, by_role = process_settings.ray_process_settings(
        settings, tmp_path / "workers", has_gpus=has_gpus
    )
    prefill = by_role["prefill"]
    assert (prefill.model_path, prefill.device, prefill.cpu_threads) == (
        "org/model",
        device,
        threads,
    )
    assert (prefill.tp_size, by_role["decode"].tp_size, router.expected_workers) == (4, 1, 3)
    assert "secret" not in prefill.to_json()
