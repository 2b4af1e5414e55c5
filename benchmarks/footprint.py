"""Measures the default cluster's start-up time, idle CPU use and memory.

This module does not import torch, because a process that maps the same libraries would take a share
of the cluster's proportional set size (PSS).
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from random import Random
from statistics import median

import click

from baton_loadtest.client import connect
from baton_loadtest.workloads import random_words
from benchmarks.figures import Figure, benchmark_command
from benchmarks.serving import SMOL, RunningServer, cpu_seconds, serve

REQUESTS, PROMPT, ANSWER = 8, 256, 32


def figures(flags: Sequence[object], starts: int, idle_seconds: float) -> Iterator[Figure]:
    """Times `starts` starts after one that warms the caches, and measures the last cluster."""
    seconds = []
    for start in range(starts + 1):
        began = time.monotonic()
        with serve(flags) as server:
            seconds.append(time.monotonic() - began)
            if start == starts:
                first, *warm = seconds
                detail = f"worst {max(warm):.1f} of {starts}; {first:.1f} at the first start"
                yield Figure("Ready, with warm caches", median(warm), " s", detail, most=15)
                yield memory(server, asyncio.run(use(server)))
                yield from idle(server, idle_seconds)


async def use(server: RunningServer) -> float:
    """Sends a few requests at once, and returns the bytes of KV that they leave in the pools."""
    async with connect(server.url, None) as client:

        async def ask(seed: int) -> float:
            sampling = {"max_new_tokens": ANSWER, "ignore_eos": True}
            text = "".join(random_words(Random(seed), PROMPT))
            body = {"text": text, "sampling_params": sampling, "force_handoff": True}
            (reply,) = [each async for each in client.post("generate", body)]
            moved = reply["meta_info"]["kv_transfer"]
            return float(moved["bytes"] / max(1, moved["tokens"]))

        token_bytes = median(await asyncio.gather(*map(ask, range(REQUESTS))))
        pools = [each["kv_tokens"] for each in (await client.get("workers"))["workers"]]
    return token_bytes * sum(int(pool["total"] - pool["free"]) for pool in pools)


def memory(server: RunningServer, kv_bytes: float) -> Figure:
    """Sums the processes' PSS, less the KV that was written. Unwritten pages take no memory."""
    sizes = [(name, each.memory_full_info().pss) for each, name in server.processes().items()]
    parts = ", ".join(f"{name} {size / 1e6:.0f}" for name, size in sizes)
    beyond = sum(size for _, size in sizes) - kv_bytes
    detail = f"in MB: {parts}; less {kv_bytes / 1e6:.0f} of KV"
    return Figure("Summed PSS beyond the KV pools", beyond / 1e9, " GB", detail, most=1.5)


def idle(server: RunningServer, seconds: float) -> Iterator[Figure]:
    names = server.processes()
    time.sleep(seconds / 10)  # threads spin for a while after a step
    before = {each: cpu_seconds(each) for each in names}
    time.sleep(seconds)
    for each, name in names.items():
        share = 100 * (cpu_seconds(each) - before[each]) / seconds
        yield Figure(f"Idle {name}, of a core", share, "%", most=2)


@benchmark_command
@click.option("--model", default=SMOL)
@click.option("--starts", type=click.IntRange(min=1), default=3, help="The timed starts.")
@click.option("--idle-seconds", type=click.FloatRange(min=0, min_open=True), default=10.0)
def main(model: str, starts: int, idle_seconds: float) -> Iterator[Figure]:
    """Measures `baton serve` with no flag but the model."""
    yield from figures(["--model", model], starts, idle_seconds)


if __name__ == "__main__":
    main()
