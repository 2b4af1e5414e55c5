"""The router's metrics about its workers, and the list of workers for Prometheus to scrape.

Workers are summed by role, because a worker's id changes at every start and would make an unbounded
label. Every router of a cluster reports the same workers, so queries must take the `max` over
routers, not the sum.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from baton_common.settings import Role
from baton_router.routing.worker_pool import WorkerPool


class WorkerMetricsCollector:
    """A Prometheus collector that reads the `WorkerPool` at each scrape."""

    def __init__(self, worker_pool: WorkerPool, model: str, version: str) -> None:
        self._worker_pool = worker_pool
        self._info = {"model": model, "version": version}

    def collect(self) -> Iterator[Metric]:
        pool, by = self._worker_pool, ["role", "state"]
        yield InfoMetricFamily("baton_router", "The router's model and version.", self._info)
        yield GaugeMetricFamily("baton_can_serve", "1 if workers can serve.", int(pool.can_serve()))
        yield GaugeMetricFamily("baton_active_requests", "Open generations.", pool.num_active)
        text = "Times that a request moved after a failure."
        yield CounterMetricFamily("baton_migrations", text, pool.num_failovers)
        text = "Workers whose latency targets differ from the router's."
        num_differing = sum(bool(pool.other_targets(worker)) for worker, *_ in pool.workers)
        yield GaugeMetricFamily("baton_workers_with_other_targets", text, num_differing)
        text = "Queued prompts that decode workers took over."
        yield CounterMetricFamily("baton_takeovers", text, pool.takeovers.count)
        workers = GaugeMetricFamily("baton_workers", "Connected workers.", labels=by)
        requests = GaugeMetricFamily("baton_role_requests", "Requests on workers.", labels=by)
        tokens = GaugeMetricFamily("baton_role_kv_tokens", "Tokens in KV pools.", labels=by)
        lost = CounterMetricFamily("baton_workers_lost", "Undrained workers lost.", labels=["role"])
        states = Counter((w.info.role, w.state) for w, *_ in (*pool.workers, *pool.mismatched))
        for role in get_args(Role):
            loads = [handle.load for handle in pool.handles if handle.info.role == role]
            for state in ("ready", "draining", "mismatched"):
                workers.add_metric([role, state], states[role, state])
            lost.add_metric([role], pool.num_lost[role])
            if loads:
                requests.add_metric([role, "running"], sum(load.admitted for load in loads))
                requests.add_metric([role, "queued"], sum(load.queued for load in loads))
                tokens.add_metric([role, "free"], sum(load.free_tokens for load in loads))
                tokens.add_metric([role, "cached"], sum(load.evictable_tokens for load in loads))
                tokens.add_metric([role, "in_use"], sum(load.in_use_tokens for load in loads))
        yield from (workers, requests, tokens, lost)


def scrape_targets(worker_pool: WorkerPool) -> list[dict[str, Any]]:
    """Returns the workers' HTTP addresses, in the format of Prometheus's `http_sd_configs`."""
    hosts = ((w.address.rpartition(":")[0], w.info.http_port) for w, *_ in worker_pool.workers)
    return [{"targets": [f"{host}:{port}" for host, port in hosts]}]
