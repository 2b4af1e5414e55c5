"""The router's Prometheus metrics about requests. No label takes its value from a client.

Every series whose labels are known is created at start-up, because `rate` would otherwise miss its
first increase.
"""

import collections
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from baton_common.settings import Role
from baton_proto.v1.worker_pb2 import TransferStats
from baton_router.features import STAT_DESCRIPTIONS
from baton_router.metrics.goodput import GoodputTracker
from baton_router.metrics.latency import LatencyHistogram, LatencyTracker
from baton_router.routing.interface import GenerationStats, GenerationTimings

# A UCX lane's name includes devices and percentages, so there can be any number of names. Those
# beyond this limit are all labeled `other`.
MAX_LANE_LABELS = 32
# The kinds of lane, slowest first, each with a regex for the names of its UCX transports.
_LANE_KINDS = {
    "tcp": r"\btcp\b",
    "shared_memory": r"\b(cma|knem|posix|self|sysv|xpmem)/",
    "rdma": r"\b((rc|dc|ud|gga)_\w+|srd)/",
    "cuda_ipc": r"\bcuda_ipc/",
}
_APIS = "chat", "completions", "responses", "messages", "generate", "grpc"
_OUTCOMES = "stop", "length", "abort", "error"
_SERVER_ERRORS = {
    429: ["overloaded"],
    500: ["worker_error", "internal_error"],
    503: ["no_workers", "worker_lost"],
}


def lane_kind(lane: str) -> str:
    """Classifies a UCX lane by its name. If the name lists several lanes, the slowest counts."""
    return next((kind for kind, name in _LANE_KINDS.items() if re.search(name, lane)), "unknown")


class RouterMetrics:
    """The registry of the router's metrics, with the methods that record each event."""

    def __init__(self, ttft_target: float | None = None, itl_target: float | None = None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", description, labels, registry=registry)

        self.ttft, self.itl = LatencyTracker(ttft_target), LatencyTracker(itl_target)
        self.goodput = GoodputTracker(ttft_target, itl_target)
        self.transfer, self.e2e_latency = LatencyTracker(), LatencyHistogram()
        self._handoff_wait = LatencyHistogram()
        self._ttft_parts = {part: LatencyHistogram() for part in ("router", "queued", "prefill")}
        self.requests = counter("requests", "Finished generations, by outcome.", "api", "outcome")
        self.errors = counter("request_errors", "Errors sent to clients.", "status", "code")
        self.generation_tokens = counter("generation_tokens", "Output tokens.")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in accepted prompts.")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the cache.")
        self._tiers = counter("cache_hit_tokens", "Cached prompt tokens, by cache tier.", "tier")
        self._computed = counter(
            "computed_prompt_tokens", "Uncached prompt tokens, by their worker's role.", "role"
        )
        lane_labels = "transport", "lane"
        self._transfer_tokens = counter("kv_transfer_tokens", "Tokens of KV moved.", *lane_labels)
        self._transfer_bytes = counter("kv_transfer_bytes", "Bytes of KV moved.", *lane_labels)
        self._lane_bytes = counter("kv_lane_bytes", "Bytes of KV moved, by kind of lane.", "kind")
        self._lane_seconds = counter("kv_lane_seconds", "Transfer time, by kind of lane.", "kind")
        self._lanes: set[str] = set()
        self._recomputed = counter("kv_recomputed_tokens", "Tokens whose KV did not arrive.")
        self._forced = counter("forced_tokens", "Tokens that a grammar supplied without a step.")
        self._counters = {name: counter(name, text) for name, text in STAT_DESCRIPTIONS.items()}
        self.sessions = Gauge("baton_open_sessions", "Sessions that are open.", registry=registry)
        self.session_tokens = Gauge(
            "baton_session_tokens", "Tokens in histories.", registry=registry
        )
        self.sessions_ended = counter("sessions_ended", "Sessions that have ended.", "reason")

        for api, outcome in product(_APIS, _OUTCOMES):
            self.requests.labels(api, outcome)
        for status, codes in _SERVER_ERRORS.items():
            for code in codes:
                self.errors.labels(status, code)
        for tier in ("device", "host", "storage"):
            self._tiers.labels(tier)
        for role in get_args(Role):
            self._computed.labels(role)
        for reason in ("closed", "timeout", "displaced"):
            self.sessions_ended.labels(reason)
        for kind in (*_LANE_KINDS, "unknown"):
            self._lane_bytes.labels(kind)
            self._lane_seconds.labels(kind)

    def record_first_token(self, seconds: float, timings: GenerationTimings) -> None:
        """Records a time to first token, and its split into router, queue and prefill time."""
        self.ttft.observe(seconds)
        self._ttft_parts["router"].observe(max(0, seconds - timings.queued - timings.prefill))
        self._ttft_parts["queued"].observe(timings.queued)
        self._ttft_parts["prefill"].observe(timings.prefill)

    def record_prefill(self, tokens: int, stats: GenerationStats) -> None:
        """Records which role has computed a prompt of `tokens` tokens."""
        self._computed.labels(stats.prefill_role).inc(tokens - stats.cached_tokens)

    def record_handoff(self, transfer: TransferStats, waited: float) -> None:
        """Records a KV transfer. `waited` is the seconds from the first token until it ended."""
        self._handoff_wait.observe(waited)
        self._recomputed.inc(transfer.recomputed_tokens)
        if not transfer.tokens:
            return
        self.transfer.observe(transfer.seconds)
        if len(self._lanes) < MAX_LANE_LABELS:
            self._lanes.add(transfer.lane)
        lane = transfer.lane if transfer.lane in self._lanes else "other"
        self._transfer_tokens.labels(transfer.transport, lane).inc(transfer.tokens)
        self._transfer_bytes.labels(transfer.transport, lane).inc(transfer.bytes)
        kind = lane_kind(transfer.lane)
        self._lane_bytes.labels(kind).inc(transfer.bytes)
        self._lane_seconds.labels(kind).inc(transfer.seconds)

    def record_prompt(self, tokens: int, stats: GenerationStats) -> None:
        """Records a prompt's length and its cache hits."""
        self._prompt_tokens.inc(tokens)
        self._cached.inc(stats.cached_tokens)
        for tier, cached in stats.cached_by_tier.items():
            self._tiers.labels(tier).inc(cached)

    def record_generation(self, stats: GenerationStats) -> None:
        """Records the counters of a generation that has ended."""
        self._forced.inc(len(stats.forced_positions))
        for name in stats.counters.keys() & self._counters.keys():
            self._counters[name].inc(stats.counters[name])

    def totals(self) -> dict[str, Any]:
        """Returns the status page's totals since the router started."""
        errors = _counts(self.errors, "status")
        return {
            "answers": _counts(self.requests).total(),
            "errors": sum(n for status, n in errors.items() if status == "429" or status >= "500"),
            "prompt_tokens": _counts(self._prompt_tokens).total(),
            "cached_tokens": _counts(self._cached).total(),
            "generation_tokens": _counts(self.generation_tokens).total(),
            "computed_prompt_tokens": dict(_counts(self._computed, "role")),
            "lane_bytes": dict(_counts(self._lane_bytes, "kind")),
        }

    def collect(self) -> Iterator[Metric]:
        """Yields the latency metrics. Prometheus's registry calls this at each scrape."""
        for name, description, histogram in (
            ("time_to_first_token", "From arrival to the first token.", self.ttft),
            ("inter_token_latency", "From one token to the next.", self.itl),
            ("e2e_request_latency", "From arrival to the last token.", self.e2e_latency),
            ("kv_transfer", "Moving one request's KV to its decode worker.", self.transfer),
            ("handoff_wait", "From the first token until decode had the KV.", self._handoff_wait),
        ):
            yield HistogramMetricFamily(
                f"baton_{name}_seconds", description, histogram.buckets(), histogram.sum
            )
        parts = HistogramMetricFamily(
            "baton_first_token_part_seconds", "Parts of the TTFT.", labels=["part"]
        )
        for part, histogram in self._ttft_parts.items():
            parts.add_metric([part], histogram.buckets(), histogram.sum)
        yield parts
        yield from self._target_metrics()

    def _target_metrics(self) -> Iterator[Metric]:
        """Yields the targets, and exact counts of the tokens and requests that met them."""
        targets = GaugeMetricFamily("baton_target_seconds", "Latency targets.", labels=["latency"])
        met = CounterMetricFamily(
            "baton_target_met", "Tokens that came within their target.", labels=["latency"]
        )
        misses = CounterMetricFamily(
            "baton_target_misses", "Tokens that came later than their target.", labels=["latency"]
        )
        for name, latency in (("ttft", self.ttft), ("itl", self.itl)):
            if latency.target:
                targets.add_metric([name], latency.target)
                met.add_metric([name], latency.count - latency.misses)
                misses.add_metric([name], latency.misses)
        requests = CounterMetricFamily(
            "baton_target_requests", "Ended requests, by the targets they met.", labels=["result"]
        )
        for result, count in self.goodput.totals.items():
            requests.add_metric([result], count)
        yield from (targets, met, misses, requests)


def _counts(counter: Counter, label: str = "") -> collections.Counter[str]:
    """Sums a counter's series by the value of one label."""
    [family], counts = counter.collect(), collections.Counter[str]()
    for sample in family.samples:
        if sample.name.endswith("_total"):
            counts[sample.labels.get(label, "")] += int(sample.value)
    return counts
