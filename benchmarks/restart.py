"""Measures how fast a killed worker returns, and how fast shared weights decode."""

import os
import re
import secrets
import socket
import statistics
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from queue import SimpleQueue

import click
import numpy as np
import psutil

from baton.runner.request_states import InputSpan, plan_from_spans
from baton.startup.load import LoadedModel, load_model
from baton.weight_cache import daemon
from baton_common.settings import WorkerSettings
from benchmarks.figures import Figure, benchmark_command
from benchmarks.ranks import GREEDY
from benchmarks.serving import RunningServer, cpu_seconds, fetch, fetch_json

CASES = {
    "cache, fork server": ["--weight-cache-mode", "daemon"],
    "fork server only": ["--weight-cache-mode", "off"],
    "cache only": ["--weight-cache-mode", "daemon", "--disable-fork-server"],
    "neither": ["--weight-cache-mode", "off", "--disable-fork-server"],
}
STEADY_SECONDS = 17  # The supervisor delays the restart of a worker that dies sooner.
TIMEOUT_SECONDS = 600


class LoggedServer:
    """A `baton serve` process whose log lines are collected with their times."""

    def __init__(self, process: "subprocess.Popen[str]", port: int) -> None:
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self._lines: SimpleQueue[tuple[float, str | None]] = SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def logged(self, pattern: str) -> tuple[float, re.Match[str]]:
        """Waits for the next log line that matches, and returns its time and the match."""
        seen = ""
        while True:
            moment, line = self._lines.get(timeout=TIMEOUT_SECONDS)
            if line is None:
                sys.exit(f"baton serve ended:\n{seen}")
            if match := re.search(pattern, line):
                return moment, match
            seen += line

    def answered(self) -> float:
        """Retries a request until it is served, and returns the time of that."""
        body = {"text": "The capital of France is", "sampling_params": {"max_new_tokens": 1}}
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(urllib.error.HTTPError):
                fetch(f"{self.url}/generate", body)
                return time.monotonic()
            time.sleep(0.02)
        sys.exit("no worker came back")

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self._lines.put((time.monotonic(), line))
        self._lines.put((time.monotonic(), None))


@contextmanager
def serving(model: str, flags: Sequence[str]) -> Iterator[LoggedServer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "baton", "serve", "--model", model, "--port", str(port)]
    command += "--speculative-algorithm", "none"
    process = subprocess.Popen(
        [*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    try:
        yield LoggedServer(process, port)
    finally:
        process.terminate()
        process.wait()


def restarts(model: str, case: str, kills: int) -> Iterator[Figure]:
    rows = []
    with serving(model, ["--unified", "1", *CASES[case]]) as server:
        server.logged("Baton is ready")
        for kill in range(kills):
            time.sleep(STEADY_SECONDS if kill else 0)
            (worker,) = fetch_json(f"{server.url}/workers")["workers"]
            killed = time.monotonic()
            psutil.Process(worker["pid"]).kill()
            server.logged("was ended by signal")
            served = server.answered()
            weights, match = server.logged(r"had its weights after ([\d.]+) s")
            rows.append((float(match[1]), weights - killed, served - killed))
    names = ("weights, from the load's start", "weights, from the kill", "served, from the kill")
    targets = (0.5, None, 3) if case == next(iter(CASES)) else (None,) * 3
    for name, most, values in zip(names, targets, zip(*rows, strict=True), strict=True):
        detail = f"{case}; worst {max(values):.2f} of {kills}, {_load()}"
        yield Figure(name, statistics.median(values), " s", detail, most=most)


def default_cluster(model: str, case: str) -> Iterator[Figure]:
    with serving(model, CASES[case]) as server:
        _, match = server.logged(r"started in ([\d.]+) s")
        server.answered()
        processes = RunningServer(server.url, server.process.pid).processes()
        before = {each: cpu_seconds(each) for each in processes}
        time.sleep(5)
        spent = max(cpu_seconds(each) - before[each] for each in processes)
        memory = sum(each.memory_full_info().pss for each in processes)
    yield Figure("default cluster: first start", float(match[1]), " s", f"{case}; {_load()}")
    yield Figure("default cluster: summed PSS", memory / 1e9, " GB", case)
    yield Figure("default cluster: busiest idle process", 100 * spent / 5, "%", case)


def decode(model: str, steps: int = 200) -> Iterator[Figure]:
    """Alternates steps on private and on shared weights, so that noise affects both alike."""
    name = f"@baton-benchmark-{secrets.token_hex(8)}"
    with ExitStack() as stack:
        listener = stack.enter_context(daemon.listening(name))
        threading.Thread(
            target=daemon.WeightCacheDaemon(2**50).serve, args=(listener,), daemon=True
        ).start()
        fields = {"model_path": model, "role": "decode", "weight_cache_socket": name}
        ranks = [
            load_model(WorkerSettings.model_validate(fields | {"weight_cache_mode": mode}))
            for mode in ("off", "client")
        ]
        times = np.array([[_step(each) for each in ranks] for _ in range(steps)])
    for label, column in zip(("private", "shared"), times.T, strict=True):
        detail = f"median {1e3 * np.median(column):.2f} ms of {steps}, {_load()}"
        fast = 1e3 * float(np.quantile(column, 0.1))
        yield Figure(f"decode step, {label} weights: p10", fast, " ms", detail)


def _step(loaded: LoadedModel) -> float:
    time.sleep(0.005)  # The other runner's threads spin for a while after its step.
    tokens, pages = np.ones(1, np.int32), [np.zeros(1, np.int32) for _ in loaded.kv_groups]
    plan = plan_from_spans([InputSpan(0, 0, 1, tokens, False, 1, pages, GREEDY)])
    began = time.perf_counter()
    loaded.runner.launch(plan)()
    return time.perf_counter() - began


def _load() -> str:
    return f"load {os.getloadavg()[0]:.1f}"


@benchmark_command
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--kills", default=3)
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, default=list(CASES))
@click.option("--only", type=click.Choice(["restart", "cluster", "decode"]))
def main(model: str, kills: int, cases: Sequence[str], only: str | None) -> Iterator[Figure]:
    """Times a killed worker's return, with and without the weight cache and the fork server."""
    parts = {
        "restart": [restarts(model, case, kills) for case in cases],
        "cluster": [default_cluster(model, case) for case in cases],
        "decode": [decode(model)],
    }
    for part in [only] if only else parts:
        yield from chain(*parts[part])


if __name__ == "__main__":
    main()
