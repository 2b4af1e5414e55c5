"""Records a Baton cluster's state during a run, by polling its router's `/metrics`."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import get_args

from prometheus_client.parser import text_string_to_metric_families

from baton_common.settings import Role
from baton_loadtest.client import BenchClient

_POLL_SECONDS = 0.25
_PROMPT, _CACHED = "baton_prompt_tokens_total", "baton_cached_tokens_total"
_TRANSFERS, _SECONDS = "baton_kv_transfer_seconds_count", "baton_kv_transfer_seconds_sum"
_COUNTERS = _PROMPT, _CACHED, _TRANSFERS, _SECONDS
_REQUESTS, _POOL = "baton_role_requests", "baton_role_kv_tokens"
_STARTED = "process_start_time_seconds"


@dataclass(frozen=True)
class TimelinePoint:
    """The cluster's state at one moment of a run."""

    seconds: float  # since the run began
    hit_rate: float | None  # the cache hit rate of the requests that have ended so far
    transfer_ms: float | None  # the mean KV transfer time since the previous point
    pool_in_use: dict[str, float]  # by role, the fraction of the KV pools that requests hold
    queued: dict[str, int]  # by role
    transfers: int = 0  # the KV transfers since the previous point


def mean_transfer_ms(points: Sequence[TimelinePoint]) -> float | None:
    """Returns the mean time of a run's KV transfers, or None if it had none."""
    total = sum((point.transfer_ms or 0) * point.transfers for point in points)
    count = sum(point.transfers for point in points)
    return total / count if count > 0 else None


async def is_baton(client: BenchClient) -> bool:
    """Whether the server is a Baton router."""
    return "\nbaton_router_info" in await client.metrics()


@asynccontextmanager
async def record_timeline(client: BenchClient) -> AsyncIterator[list[TimelinePoint]]:
    """Polls the router while the context is open, and fills the yielded list on exit.

    The metrics are parsed only at the end, so that polling takes little CPU time during the run.
    """
    readings: list[tuple[float, str]] = []
    points: list[TimelinePoint] = []

    async def read() -> None:
        lines = (await client.metrics()).splitlines()
        wanted = *_COUNTERS, _REQUESTS, _POOL, _STARTED
        if kept := [line for line in lines if line.startswith(wanted)]:
            readings.append((time.perf_counter(), "\n".join(kept)))

    async def poll() -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await read()

    await read()
    started = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        poller = tasks.create_task(poll())
        yield points
        poller.cancel()
    await read()
    points.extend(parse_timeline([(max(0.0, at - started), text) for at, text in readings]))


def parse_timeline(readings: Sequence[tuple[float, str]]) -> Iterator[TimelinePoint]:
    """Yields a point for each `(seconds, metrics text)` reading."""
    # The last counters of each router, keyed by its start time. That tells apart routers behind one
    # address, and a restarted router from its predecessor.
    last: dict[float, dict[str, float]] = {}
    totals = Counter[str]()
    for seconds, text in readings:
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        now = {s.name: s.value for s in samples if not s.labels}
        before = last.get(router := now.get(_STARTED, 0), now)
        last[router] = now
        increase = {name: now.get(name, 0) - before.get(name, 0) for name in _COUNTERS}
        totals.update(increase)
        in_use, queued = {}, {}
        for role in get_args(Role):
            role_samples = {
                (s.name, s.labels["state"]): s.value
                for s in samples
                if s.labels.get("role") == role
            }
            if pool := sum(tokens for (name, _), tokens in role_samples.items() if name == _POOL):
                in_use[role] = role_samples[_POOL, "in_use"] / pool
                queued[role] = int(role_samples[_REQUESTS, "queued"])
        yield TimelinePoint(
            seconds,
            totals[_CACHED] / totals[_PROMPT] if totals[_PROMPT] > 0 else None,
            1e3 * increase[_SECONDS] / increase[_TRANSFERS] if increase[_TRANSFERS] > 0 else None,
            in_use,
            queued,
            int(increase[_TRANSFERS]),
        )
