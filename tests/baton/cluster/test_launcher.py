import json
import os
import socket
from contextlib import ExitStack

import pytest

from baton.cluster import launcher, ports, process_settings
from baton.cluster.planner.policy import PlannerConfig
from baton.kernels.cpu.cores import BusyWorkers
from baton_common.errors import StartupError
from baton_common.parallel_config import ParallelConfig
from baton_common.settings import ServeSettings


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


def test_workers_stay_on_loopback_and_the_router_knows_each(stack):
    settings = ServeSettings(model_path="m", host="0.0.0.0", prefill=2, page_size=4, api_key="k")
    processes = process_settings.local_process_settings(settings, stack)
    router = processes.pop("router")

    assert list(processes) == ["prefill-0", "prefill-1", "decode-0"]
    assert {(w.host, w.page_size, w.local_workers) for w in processes.values()} == {
        ("127.0.0.1", 4, 3)
    }
    assert len({port for w in processes.values() for port in (w.port, w.grpc_port)}) == 6
    assert (router.host, router.api_key[0].get_secret_value()) == ("0.0.0.0", "k")
    assert router.expected_workers == 3
    listed = router.discovery.removeprefix("static://").split(",")
    assert listed == [f"127.0.0.1:{w.grpc_port}" for w in processes.values()]


def test_workers_share_one_empty_core_board_and_get_distinct_entries(stack):
    _, *workers = process_settings.local_process_settings(
        ServeSettings(model_path="m", unified=3), stack
    ).values()
    [flags_file] = {worker.busy_flags_fd for worker in workers}

    assert [worker.busy_flags_index for worker in workers] == [0, 1, 2]
    assert not BusyWorkers(flags_file, 2).busy_flags.any()
    assert os.fstat(flags_file).st_nlink == 0


def test_on_ray_each_role_has_its_parallel_config_and_one_thread_per_local_rank(tmp_path):
    sizes = {"prefill_tp": 4, "decode_dp": 4, "ep_size": 4, "decode_nnodes": 2}
    settings = ServeSettings(model_path="m", ray_address="auto", **sizes)
    router, by_role = process_settings.ray_process_settings(
        settings, tmp_path / "addresses", has_gpus=False
    )
    assert {role: (each.parallel_config, each.cpu_threads) for role, each in by_role.items()} == {
        "prefill": (ParallelConfig(tp_size=4, ep_size=4), 4),
        "decode": (ParallelConfig(dp_size=4, ep_size=4, nnodes=2), 2),
    }
    assert router.expected_workers == 2


def test_the_latency_targets_reach_every_process_locally_and_on_ray(stack, tmp_path):
    given = {"model_path": "m", "ttft_target": 0.75, "itl_target": 0.03}
    local = process_settings.local_process_settings(ServeSettings(**given), stack)
    on_ray = ServeSettings(**given, ray_address="auto", max_gpus=4)
    router, by_role = process_settings.ray_process_settings(
        on_ray, tmp_path / "addresses", has_gpus=False
    )
    processes = [*local.values(), router, *by_role.values()]
    assert [(each.ttft_target, each.itl_target) for each in processes] == [(0.75, 0.03)] * 6
    planner = PlannerConfig.from_settings(on_ray, 1, 1)
    assert planner.latency_targets == {"prefill": 0.75, "decode": 0.03}


def test_a_reserved_port_can_be_served_and_is_then_in_use(stack):
    port = ports.reserve(stack, "127.0.0.1")
    stack.enter_context(socket.create_server(("127.0.0.1", port)))
    with pytest.raises(StartupError, match=f"port {port} .* in use; .* --grpc-port"):
        ports.reserve(stack, "127.0.0.1", port, "--grpc-port")


def test_a_host_that_is_no_address_is_refused_by_name(stack):
    with pytest.raises(StartupError, match=r"cannot listen on --host a\.\.b"):
        ports.reserve(stack, "a..b", 0)


def test_workers_with_different_transports_stop_the_start(monkeypatch):
    workers = [{"id": "prefill-a", "transport": "ucx"}, {"id": "decode-b", "transport": "tcp"}]
    workers = [each | {"state": "ready"} for each in workers]
    responses = {"/workers": json.dumps({"workers": workers}), "/health": None}
    monkeypatch.setattr(launcher, "_get", lambda _, path: responses[path])
    with pytest.raises(StartupError, match="prefill-a has ucx, decode-b has tcp"):
        launcher._is_healthy(ServeSettings(model_path="any"))


@pytest.mark.parametrize(
    ("given", "seconds"), [({}, [600, 10, 10]), ({"drain_timeout": 3}, [3] * 3)]
)
def test_routers_and_workers_have_different_default_drain_timeouts(stack, given, seconds):
    processes = process_settings.local_process_settings(
        ServeSettings(model_path="m", **given), stack
    )
    assert [each.drain_timeout for each in processes.values()] == seconds
