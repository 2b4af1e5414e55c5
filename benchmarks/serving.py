"""Starts a real `baton serve` for a benchmark, sends it requests, and inspects its processes."""

import json
import re
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import psutil

from baton_common.checkpoint import locate_checkpoint
from baton_loadtest.client import BenchClient
from benchmarks.shapes import SMOL_135M

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # It ignores any proxy.

_TINY_SMOL = SMOL_135M | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_NAMES = {
    "daemon": "weight cache",
    "fork_server": "fork server",
    "compile_worker": "grammar compiler",
}


@dataclass(frozen=True)
class RunningServer:
    """The address and the process id of a `baton serve` that is ready."""

    url: str
    pid: int

    def processes(self) -> dict[psutil.Process, str]:
        """Returns its current processes, with names such as `router` and `decode-0`."""
        launcher = psutil.Process(self.pid)
        named = {launcher: "launcher"}
        for child in launcher.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if found := re.search(r"-m baton\S*\.(\w+)(.*)", " ".join(child.cmdline())):
                    module, arguments = found.groups()
                    named[child] = _NAMES.get(module) or (arguments.split() or [module])[-1]
        return named

    def process(self, name: str) -> psutil.Process:
        return next(each for each, own in self.processes().items() if own == name)


def fetch(url: str, body: object = None, timeout: float = 600) -> str:
    """Sends a GET, or a POST if there is a body, and returns the response's text."""
    data = None if body is None else json.dumps(body).encode()
    with DIRECT.open(url, data, timeout) as response:
        return str(response.read().decode())


def fetch_json(url: str, body: object = None) -> Any:
    return json.loads(fetch(url, body))


async def generate(client: BenchClient, prompt: list[int], count: int) -> tuple[float, Any]:
    """Streams `count` greedy tokens. Returns the TTFT and the last event, which has all of them."""
    params = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": params, "stream": True}
    began = perf_counter()
    events = [(perf_counter() - began, each) async for each in client.post("generate", body)]
    return events[0][0], events[-1][1]


@contextmanager
def serve(flags: Sequence[object]) -> Iterator[RunningServer]:
    """Runs `baton serve`, with no drafter unless `flags` choose one.

    Answers to random words, and those of random weights, repeat themselves and would flatter it.
    """
    command = [sys.executable, "-m", "baton", "serve", "--port", "0", "--log-level", "warning"]
    if not any(str(flag).startswith("--speculative") for flag in flags):
        command += "--speculative-algorithm", "none"
    with subprocess.Popen(
        [*command, *map(str, flags)], stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                if ready := re.match(r"Baton is ready at (\S+)", line):
                    yield RunningServer(ready[1], process.pid)
                    return
            raise RuntimeError(f"baton serve ended with status {process.wait()}")
        finally:
            process.terminate()


@contextmanager
def tiny_model() -> Iterator[list[object]]:
    """Yields the flags for a tiny random model with SmolLM2's tokenizer and chat template.

    The model gets one thread, because more threads would mostly wait for each other.
    """
    with TemporaryDirectory() as folder:
        for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
            shutil.copy(locate_checkpoint(SMOL, weights=False) / name, folder)
        Path(folder, "config.json").write_text(json.dumps(_TINY_SMOL))
        yield ["--model", folder, "--load-format", "dummy", "--cpu-threads", 1]


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def anonymous_bytes(process: psutil.Process) -> int:
    """Returns a process's anonymous memory, which other programs' mappings do not affect."""
    memory = process.memory_info()
    return memory.rss - memory.shared
