"""The commands, as a user runs them, on real processes."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from baton.kernels.cpu.cores import SHARED_FILE_BYTES
from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.cluster import (
    BATON,
    START_SECONDS,
    Cluster,
    environment,
    free_port,
    is_alive,
    run_baton,
    wait_for,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "key-of-the-test"
SMALL = ("--max-total-tokens", 4096)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def cluster():
    with Cluster(MODEL, *SMALL, env={"BATON_API_KEY": KEY}) as running:
        yield running


def assert_all_end(processes):
    try:
        wait_for(lambda: not any(map(is_alive, processes)), 10, lambda: processes)
    finally:
        for process in filter(is_alive, processes):
            process.kill()


def test_serve_is_a_router_a_prefill_worker_and_a_decode_worker(cluster):
    processes = cluster.children()
    assert processes.keys() == {"router", "prefill-0", "decode-0"}
    assert {worker["role"]: worker["pid"] for worker in cluster.workers()} == {
        "prefill": processes["prefill-0"].pid,
        "decode": processes["decode-0"].pid,
    }
    assert [model["id"] for model in cluster.get("/v1/models")["data"]] == [MODEL]


def test_secrets_are_in_no_command_line_and_no_log(cluster):
    visible = cluster.log() + str([child.cmdline() for child in cluster.children().values()])
    assert cluster.token not in visible
    assert KEY not in visible


def test_the_banners_curl_command_gets_a_response(cluster):
    if subprocess.run(["sh", "-c", "command -v curl"], capture_output=True).returncode:
        pytest.skip("curl is not installed")
    log = cluster.log()
    line = log[log.index("  curl ") :].split("\n\n")[0]
    variables = environment(BATON_API_KEY=KEY, no_proxy="*")
    reply = subprocess.run(["sh", "-c", line], env=variables, capture_output=True, check=True)
    assert json.loads(reply.stdout)["choices"][0]["message"]["content"]


def test_status_shows_each_worker_and_its_cache(cluster):
    cluster.generate(range(100, 140), max_new_tokens=2)
    cluster.wait_clean()
    result = run_baton("status", "--url", cluster.url, "--api-key", KEY)
    rows = [line.split() for line in result.stdout.splitlines()]
    for worker in cluster.workers():
        tokens = [f"{worker['kv_tokens'][kind]:,}" for kind in ("in_use", "cached", "free")]
        assert [worker["id"], "ready", str(worker["pid"]), "0", "0", *tokens] in rows
    for words in "first tokens .* --ttft-target 2", "gaps .* --itl-target 0.1", "requests .* both":
        assert re.search(rf"\d+ of [1-9][\d,]* {words}\n", result.stdout)
    assert "Warning" not in result.stdout


def test_status_without_the_key_says_so(cluster):
    result = run_baton("status", "--url", cluster.url)
    assert result.returncode == 1
    assert "--api-key" in result.stderr


def test_status_watches_until_ctrl_c(cluster):
    variables = environment(BATON_URL=cluster.url, BATON_API_KEY=KEY)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*BATON, "status", "--watch"], env=variables, **pipes) as watch:
        rows = (line for line in watch.stdout if "decode-" in line)
        assert next(rows).split()[0] == next(rows).split()[0]
        watch.send_signal(signal.SIGINT)
        assert (watch.communicate(timeout=10)[1], watch.returncode) == ("", 0)


def test_bench_counts_exact_tokens_and_measures_the_floor(cluster):
    flags = ("--url", cluster.url, "--api-key", KEY, "--workload", "single", "--json")
    result = run_baton("bench", *flags, timeout=START_SECONDS)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    [run] = report["workloads"]["single"]
    assert (run["prompt_tokens"], run["output_tokens"], run["errors"]) == (512, 512, [])
    assert run["hit_rate"] < 0.02
    assert not report["cache_flushed"]
    if cluster.workers()[0]["backend"].startswith("cpu"):
        floor = report["floor"]
        assert floor["step_bytes"] == pytest.approx(2 * 134.5e6, rel=0.01)
        rate = report["share_of_floor"] * floor["output_tokens_per_second"]
        assert rate == pytest.approx(run["output_tokens_per_second"])


def test_doctor_names_what_the_cluster_uses(cluster):
    result = run_baton("doctor", env={"COLUMNS": "200"})
    assert result.returncode == 0
    facts = [line.split() for line in result.stdout.splitlines()]
    worker = cluster.workers()[0]
    assert ["transport", worker["transport"]] in facts
    assert ["kernels", *worker["backend"].split()] in facts
    assert "shared memory" in result.stdout


def test_doctor_reports_a_problem_and_goes_on():
    result = run_baton("doctor", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    assert "--device cuda" in result.stdout
    assert "KV transport" in result.stdout


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_reported_before_the_model_is_looked_for(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_baton("serve", "--model", tmp_path, flag, port, env={"BATON_PORT": "0"})
    assert result.returncode == 1
    assert result.stderr == (
        f"Error: port {port} on 127.0.0.1 is already in use; choose another with {flag}\n"
    )


def test_a_worker_that_cannot_start_stops_everything_with_its_reason(tmp_path):
    edit_config(tiny_checkpoint(tmp_path), model_type="abacus", architectures=["Abacus"])
    # This returns only when every process that holds the launcher's output has ended.
    result = run_baton("serve", "--model", tmp_path, "--port", 0)
    assert result.returncode == 1
    assert "could not start" in result.stderr.splitlines()[-1]
    assert "abacus" in result.stderr.splitlines()[-1].lower()
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("moment", "ending"),
    [
        ("starting", "SIGINT"),
        ("starting", "SIGTERM"),
        ("starting", "SIGKILL"),
        ("serving", "SIGINT"),
        pytest.param("serving", "SIGTERM", marks=pytest.mark.full),
        ("serving", "SIGKILL"),
    ],
)
def test_no_process_outlives_the_launcher_even_a_frozen_one(tiny, moment, ending):
    cluster = Cluster(tiny, *SMALL)
    with ExitStack() as stack:
        if moment == "serving":
            stack.enter_context(cluster)
        else:
            cluster.start()
            stack.callback(cluster.stop)
            wait_for(lambda: len(cluster.children()) == 3, 60, cluster.log)
        processes = cluster.children()
        processes["decode-0"].suspend()
        cluster.process.send_signal(signal.Signals[ending])
        assert_all_end(list(processes.values()))
        assert cluster.process.wait(10) == (-9 if ending == "SIGKILL" else 0)
    assert "Traceback" not in cluster.log()


def test_a_process_that_dies_is_restarted_on_the_same_ports(tiny):
    with Cluster(tiny, *SMALL) as cluster:
        answer = cluster.generate(range(10, 50), max_new_tokens=8)["output_ids"]
        [before] = cluster.workers("decode")
        for name in ("decode-0", "router"):
            cluster.children()[name].kill()
            wait_for(lambda name=name: f"{name} was ended by signal 9" in cluster.log(), 10)

        def replacement():
            with suppress(OSError):
                return cluster.get("/health") is not None and cluster.workers("decode")

        [after] = wait_for(replacement, START_SECONDS, cluster.log)
        assert after["id"] != before["id"]
        assert (after["address"], after["http_port"]) == (before["address"], before["http_port"])
        assert cluster.generate(range(10, 50), max_new_tokens=8)["output_ids"] == answer


@pytest.mark.skipif(sys.platform != "linux", reason="opens the busy flags through /proc")
def test_a_worker_that_dies_while_busy_gives_up_its_cores(cluster):
    worker = cluster.children()["decode-0"]
    links = Path(f"/proc/{cluster.process.pid}/fd").iterdir()
    [flags_file] = [
        link
        for link in links
        if link.is_file() and link.stat().st_size == SHARED_FILE_BYTES and int(link.name) > 2
    ]
    worker.suspend()
    with flags_file.open("r+b") as busy_flags:
        busy_flags.write(b"\0\1")
    worker.kill()
    wait_for(lambda: "decode-0 was ended" in cluster.log(), 10)
    assert flags_file.read_bytes()[:2] == b"\0\0"
    wait_for(lambda: any(w["pid"] != worker.pid for w in cluster.workers("decode")), START_SECONDS)


@pytest.mark.full
def test_a_router_and_a_worker_started_by_hand_find_each_other(tiny):
    variables = environment(BATON_CLUSTER_TOKEN="shared", BATON_MODEL_PATH=str(tiny))
    port, worker_port = free_port(), free_port()
    commands = (
        ("router", "--port", port, "--discovery", f"static://127.0.0.1:{worker_port}"),
        ("worker", "--role", "unified", "--port", 0, "--grpc-port", worker_port, *SMALL),
    )
    services = [subprocess.Popen([*BATON, *map(str, c)], env=variables) for c in commands]
    try:
        wait_for(
            lambda: "unified-" in run_baton("status", "--url", f"127.0.0.1:{port}").stdout, 120
        )
        for service in services:
            service.terminate()
        assert [service.wait(20) for service in services] == [0, 0]
    finally:
        for service in services:
            service.kill()
