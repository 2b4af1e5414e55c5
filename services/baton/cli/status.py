"""`baton status`, which shows how often a router meets its targets, and its workers' load."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table

from baton.cli.terminal import plain_console
from baton_common.errors import StartupError
from baton_loadtest.client import BenchClient, connect

_WATCH_SECONDS = 1.0


async def run(url: str, api_key: str | None, watch: bool) -> None:
    console = plain_console()
    if not console.is_terminal:
        console.width = 200  # so that values are not truncated in a pipe
    async with connect(url, api_key) as client:
        view = await _view(client)
        if not watch:
            console.print(view)
        elif console.is_terminal:
            with Live(view, console=console, auto_refresh=False) as live:
                async for view in _later_views(client):
                    live.update(view, refresh=True)
        else:
            console.print(view)
            async for view in _later_views(client):
                console.print(view)


async def _later_views(client: BenchClient) -> AsyncIterator[RenderableType]:
    last_contact = time.time()
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        try:
            view = await _view(client)
            last_contact = time.time()
        except StartupError as error:  # keep watching while the router restarts
            view = f"No answer since {_clock_time(last_contact)}: {error}"
        yield view


async def _view(client: BenchClient) -> RenderableType:
    listing, status = await client.get("workers"), None
    # A proxy may publish `/workers` and not `/status.json`, as the chart's Ingress does.
    with suppress(StartupError):
        status = await client.get("status.json")
    summary = _summary(status) if isinstance(status, dict) and "goodput" in status else ()
    match listing:
        case {"workers": []}:
            return Group(f"{client.url} has no workers.", *summary)
        case {"workers": [{"kv_tokens": _}, *_] as workers}:
            engines = {f"{w['backend']}, {w['dtype']}, KV over {w['transport']}" for w in workers}
            heading = f"{client.url}: {'; '.join(sorted(engines))}"
            return Group(heading, _table(list(workers)), *_drafters(workers), *summary)
    raise StartupError(f"{client.url} is not a Baton router: it does not list /workers")


def _drafters(workers: Iterable[Any]) -> Iterator[str]:
    """Yields a line for each drafter, with the results of its workers since they started."""
    by_drafter = defaultdict[str, list[Any]](list)
    for worker in workers:
        if algorithm := worker.get("speculative_algorithm"):
            by_drafter[" with ".join(filter(None, (algorithm, worker["draft_model"])))] += [worker]
    for drafter, users in by_drafter.items():
        spans, drafts, accepted = (
            sum(worker["work"][name] for worker in users)
            for name in ("decode_tokens", "draft_tokens", "accepted_tokens")
        )
        results = "no drafts yet"
        if drafts:
            length = 1 + accepted / spans
            results = f"accepted length {length:.2f}, {_share(accepted, drafts, 'drafts')} accepted"
        yield f"Drafter {drafter} on {len(users)} worker{'s' * (len(users) > 1)}: {results}"


def _summary(status: dict[str, Any]) -> Iterator[str]:
    """Yields lines about the latency targets, the router's warnings and the lost workers."""
    yield "In the last minute:"
    for name, subject in ("ttft", "first tokens"), ("itl", "gaps between tokens"):
        counts = status[name]["last_minute"] or {"count": 0, "misses": 0}
        share = _share(counts["count"] - counts["misses"], counts["count"], subject)
        yield f"  {share} met --{name}-target {status[name]['target']:g}"
    goodput = status["goodput"]
    yield f"  {_share(goodput['met'], sum(goodput.values()), 'requests')} met both"
    for warning in status["warnings"]:
        yield f"Warning: {warning}"
    for loss in status["recent_losses"]:
        rejoined = ", and has rejoined" if loss["has_rejoined"] else ""
        yield f"{loss['id']} was lost at {_clock_time(loss['time'])}{rejoined}: {loss['reason']}"


def _share(met: int, total: int, subject: str) -> str:
    # The percentage is rounded down, so that 100% means that nothing missed.
    percent = f" ({1000 * met // total / 10:g}%)" if total else ""
    return f"{met:,} of {total:,} {subject}{percent}"


def _clock_time(seconds: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(seconds))


def _table(workers: list[Any]) -> Table:
    table = Table("worker", "state", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("pid", "running", "queued", "KV tokens\nin use", "cached", "free"):
        table.add_column(heading, justify="right")
    has_sessions = any(worker.get("sessions") for worker in workers)
    if has_sessions:
        table.add_column("sessions", justify="right")
    has_several_hosts = len({worker["host"] for worker in workers}) > 1
    if has_several_hosts:
        table.add_column("host")
    for worker in sorted(workers, key=lambda worker: (worker["role"] != "prefill", worker["id"])):
        table.add_row(
            *(str(worker[key]) for key in ("id", "state", "pid", "running", "queued")),
            *(f"{worker['kv_tokens'][key]:,}" for key in ("in_use", "cached", "free")),
            *([str(worker["sessions"])] if has_sessions else []),
            *([worker["host"]] if has_several_hosts else []),
        )
    return table
