"""Collects the body of `/status.json`, which the status page and `baton status` show."""

import time
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from baton_router.health import RouterHealth
from baton_router.metrics.latency import INTERVAL_SECONDS
from baton_router.pipeline import RequestPipeline
from baton_router.routing.worker_pool import WorkerPool


def collect_status(
    pipeline: RequestPipeline, health: RouterHealth, version: str | None
) -> dict[str, Any]:
    """Returns the router's state, its workers, and its recent latencies and losses."""
    pool, metrics = pipeline.worker_pool, pipeline.metrics
    state, warnings = health.unavailable_error().code, []
    if health.is_healthy():
        warnings = [_missing_role_warning(pool, role) for role in health.missing_roles()]
        state = "degraded" if warnings else "serving"
    connected = {handle.worker_id for handle in pool.handles}
    return {
        "model": pipeline.model_name,
        "version": version,
        "time": time.time(),
        "state": state,
        "warnings": warnings + _target_warnings(pool),
        "active_requests": pool.num_active,
        "workers": pool.describe(),
        "workers_lost": pool.num_lost.total(),
        "recent_losses": [
            asdict(loss) | {"has_rejoined": loss.id in connected}
            for loss in reversed(pool.recent_losses)
        ],
        "totals": metrics.totals() | {"migrations": pool.num_failovers},
        "slot_seconds": INTERVAL_SECONDS,
        "goodput": metrics.goodput.last_minute(),
        "ttft": metrics.ttft.recent(),
        "transfer": metrics.transfer.recent(),
        "itl": metrics.itl.recent(),
    }


def _missing_role_warning(pool: WorkerPool, role: str) -> str:
    if any(handle.info.role == role and not handle.is_draining for handle in pool.handles):
        return (
            f"Some workers have no {role} worker with the same --dtype, --kv-cache-dtype, "
            "--indexer-cache-dtype and --transport."
        )
    return f"No {role} worker is ready. The other workers do its work meanwhile."


def _target_warnings(pool: WorkerPool) -> list[str]:
    """Returns one sentence for each set of targets that workers have instead of the router's."""
    ids_by_difference = defaultdict(list)
    for worker, *_ in pool.workers:
        if difference := pool.other_targets(worker):
            ids_by_difference[difference].append(worker.worker_id)
    warnings = []
    for difference, (first, *others) in ids_by_difference.items():
        subject = f"{first} and {len(others)} more have" if others else f"{first} has"
        advice = "Give the router and its workers the same targets."
        warnings.append(f"{subject} {difference}. {advice}")
    return warnings
