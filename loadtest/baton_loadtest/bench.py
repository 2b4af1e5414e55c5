"""Runs a whole benchmark: a warm-up, and then each workload on each server in turn.

Every run has new prompts, so it starts with a cold cache. A server may have other users, so its
cache is flushed only if the user asks for that.
"""

import random
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import psutil
from rich.progress import Progress

from baton_common.errors import StartupError
from baton_common.settings.field_types import is_loopback
from baton_loadtest import machine, timeline
from baton_loadtest.client import BenchClient
from baton_loadtest.report import BenchReport, median_run
from baton_loadtest.roofline import Roofline, compute_floor
from baton_loadtest.runner import LatencyTargets, RunResult, run_workload
from baton_loadtest.workloads import Workload, random_words, turns_of


async def warm_up(servers: Mapping[str, tuple[BenchClient, str]]) -> None:
    """Sends each server a short prompt, and raises `StartupError` if one cannot complete it."""
    for client, model in servers.values():
        prompt = "".join(random_words(random.Random(), 32))
        if error := (await client.complete(model, prompt, 8)).error:
            raise StartupError(f"{client.url} could not complete a short prompt: {error}")


async def benchmark_servers(
    servers: Mapping[str, tuple[BenchClient, str]],
    workloads: Mapping[str, Workload],
    *,
    repeat: int,
    progress: Progress,
    targets: LatencyTargets | None = None,
    watch: bool = False,
    flush_cache: bool = False,
    between: Callable[[str], Awaitable[None]] | None = None,
) -> dict[str, BenchReport]:
    """Runs every workload `repeat` times on every server, and returns a report for each server.

    `servers` maps a name to a client and a model. `watch` records the metrics of Baton servers
    during each run. `between(workload)` is awaited just before and just after each run.
    """
    rng = random.Random()  # It has no seed, so that no cache has seen the prompts before.
    task = progress.add_task("warming up", total=None)
    advance = partial(progress.advance, task)
    await warm_up(servers)

    names = list(servers)
    runs: dict[str, dict[str, list[RunResult]]] = {n: {w: [] for w in workloads} for n in names}
    flushed = dict.fromkeys(names, flush_cache)
    # All servers get the same prompts. Two Baton routers may share workers or storage, so each run
    # gets its own cache salt.
    salted = {name for name in names if await servers[name][0].supports_cache_salt()}
    watched = {name for name in names if watch and await timeline.is_baton(servers[name][0])}
    for step, (repetition, workload) in enumerate(product(range(repeat), workloads), 1):
        groups = workloads[workload](rng)
        num_requests = len(turns_of(groups))
        first = repetition % len(names)  # Rotate the order, so that no server always goes first.
        for name in names[first:] + names[:first]:
            client, model = servers[name]
            description = f"{step}/{repeat * len(workloads)} {workload} {name}"
            progress.reset(task, total=num_requests, description=description)
            if between:
                await between(workload)
            if flush_cache:
                flushed[name] &= await client.flush_cache()
            if name in salted:
                client = client.with_new_salt()
            recording = timeline.record_timeline(client) if name in watched else nullcontext()
            async with recording as points:
                run = await run_workload(client, model, groups, advance, targets)
            runs[name][workload].append(replace(run, timeline=points))
            if between:
                await between(workload)
    return {
        name: BenchReport(
            str(client.url.with_user(None)),
            model,
            machine.describe_processor(),
            flushed[name],
            runs[name],
        )
        for name, (client, model) in servers.items()
    }


async def benchmark(
    client: BenchClient,
    model: str,
    workloads: Mapping[str, Workload],
    *,
    measure: Callable[[str], Awaitable[Roofline | None]],
    **options: Any,
) -> BenchReport:
    """Benchmarks one server, and compares its `single` workload with the roofline floor.

    The floor is computed only if the server is Baton's CPU backend on this machine.
    `measure(dtype)` measures the machine's roofline, and `options` go to `benchmark_servers`.
    """
    worker = await _local_cpu_worker(client) if "single" in workloads else None
    rooflines: list[Roofline | None] = []  # measured before and after each run of `single`

    async def measure_for(workload: str) -> None:
        if worker and workload == "single":
            rooflines.append(await measure(worker["dtype"]))

    servers = {"": (client, model)}
    report = (await benchmark_servers(servers, workloads, between=measure_for, **options))[""]
    if not worker or (single := median_run(report.workloads["single"])).errors:
        return report
    before, after, *_ = rooflines[2 * report.workloads["single"].index(single) :]
    if not before:
        return report
    floor = compute_floor(
        before.combined_with(after or before),
        worker["step_bytes"],
        worker["dtype"],
        single.prompt_tokens / single.requests,
        single.output_tokens / single.requests,
    )
    share = single.output_tokens_per_second / floor.output_tokens_per_second
    return replace(report, floor=floor, share_of_floor=share)


async def _local_cpu_worker(client: BenchClient) -> dict[str, Any] | None:
    """Returns the first entry of `/workers`, if that is a Baton CPU worker on this machine."""
    match await client.get("workers"):
        case {
            "workers": [{"backend": str(backend), "pid": int(pid), "step_bytes": int()} as w, *_]
        }:
            if (
                backend.startswith("cpu")
                and is_loopback(client.url.host or "")
                and _runs_baton(pid)
            ):
                return dict(w)
    return None


def _runs_baton(pid: int) -> bool:
    """Whether `pid` is a local Baton process. A loopback port could be a tunnel to another host."""
    try:
        return any("baton" in word for word in psutil.Process(pid).cmdline())
    except psutil.Error:
        return False
