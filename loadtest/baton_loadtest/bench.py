"""A whole benchmark: warm up, play each workload on a cold cache, and compare with the floor."""

import ipaddress
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

import psutil
from rich.progress import Progress

from baton_loadtest import machine
from baton_loadtest.client import Client
from baton_loadtest.floor import Roofline, floor
from baton_loadtest.report import Report, median_run
from baton_loadtest.runner import Run, play
from baton_loadtest.workloads import Workload, words
from baton_proto.errors import StartupError


async def benchmark(
    client: Client,
    model: str,
    workloads: Mapping[str, Workload],
    *,
    repeat: int,
    progress: Progress,
    measure: Callable[[str], Awaitable[Roofline | None]],
) -> Report:
    """`measure(dtype)` is called only if the server is Baton's CPU backend on this machine."""
    rng = random.Random()  # unseeded: a cache that cannot be flushed must not have seen the prompts
    task = progress.add_task("warming up", total=None)
    warm_up = await client.complete(model, "".join(words(rng, 32)), 8)
    if warm_up.error:
        raise StartupError(f"{client.url} could not complete a short prompt: {warm_up.error}")

    worker = await _local_cpu_worker(client) if "single" in workloads else None

    async def measure_for(name: str) -> Roofline | None:
        progress.update(task, description="measuring")
        return await measure(worker["dtype"]) if worker and name == "single" else None

    scripts = [(name, make(rng)) for _ in range(repeat) for name, make in workloads.items()]
    turns = sum(len(c) for _, groups in scripts for group in groups for c in group.conversations)
    progress.update(task, total=turns)
    runs: dict[str, list[Run]] = {name: [] for name in workloads}
    flushed = True
    rooflines: dict[int, Roofline] = {}  # by the id of a run
    for name, groups in scripts:
        before = await measure_for(name)
        progress.update(task, description=name)
        flushed &= await client.flush_cache()
        runs[name].append(run := await play(client, model, groups, lambda: progress.advance(task)))
        if before:
            rooflines[id(run)] = before.with_next(await measure_for(name) or before)

    report = Report(str(client.url), model, machine.processor(), flushed, runs)
    if not worker or (single := median_run(runs["single"])).errors or id(single) not in rooflines:
        return report
    limit = floor(
        rooflines[id(single)],
        worker["step_bytes"],
        worker["dtype"],
        single.prompt_tokens / single.requests,
        single.output_tokens / single.requests,
    )
    share = single.output_tokens_per_second / limit.output_tokens_per_second
    return replace(report, floor=limit, share_of_floor=share)


async def _local_cpu_worker(client: Client) -> dict[str, Any] | None:
    match await client.get("workers"):
        case {
            "workers": [{"backend": str(backend), "pid": int(pid), "step_bytes": int()} as w, *_]
        }:
            if backend.startswith("cpu") and _is_loopback(client.url.host) and _runs_baton(pid):
                return dict(w)
    return None


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _runs_baton(pid: int) -> bool:
    """A loopback port may be a tunnel, whose worker is no process of this machine."""
    try:
        return any("baton" in word for word in psutil.Process(pid).cmdline())
    except psutil.Error:
        return False
