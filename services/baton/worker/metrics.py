"""A worker's Prometheus metrics. They are read when they are scraped, so a step pays nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from types import SimpleNamespace

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest

from baton.extension import Extension
from baton.transfer.staging import NUM_BUFFERS
from baton.worker.core import WorkerCore
from baton.worker.tiers import LowerTiers
from baton_proto.v1.worker_pb2 import WorkTotals


def core_metrics(core: WorkerCore, extension: Extension) -> Iterator[Metric]:
    """Yields the metrics of one DP group's scheduler, KV transfers and cache tiers."""
    scheduler, stats, agent = core.engine.scheduler, core.engine.stats, core.transfer_agent
    load, ring, pulled = scheduler.load_report(), agent.ring, agent.counts
    tokens = GaugeMetricFamily("baton_kv_tokens", "KV cache tokens, by state.", labels=["state"])
    tokens.add_metric(["free"], load.free_tokens)
    tokens.add_metric(["cached"], load.evictable_tokens)
    tokens.add_metric(["in_use"], load.in_use_tokens)
    yield tokens
    for name, text, value in (
        ("running_requests", "Requests that have pages.", load.admitted),
        ("queued_requests", "Requests that wait for pages.", load.queued),
        ("held_sessions", "Sessions whose KV is held between turns.", load.sessions),
        ("staging_slots", "Staging buffers for KV transfers.", NUM_BUFFERS),
        ("staging_slots_in_use", "Staging buffers that are in use.", ring.num_in_use),
        ("staging_slots_quarantined", "Buffers held by abandoned copies.", ring.num_quarantined),
    ):
        yield GaugeMetricFamily(f"baton_{name}", text, value)
    work = stats.work.read()
    for name, text, value in (
        (
            "step_tokens",
            "Tokens computed, less rejected drafts.",
            work.tokens + work.accepted_tokens,
        ),
        ("preemptions", "Preemptions of running requests.", scheduler.num_preemptions),
        ("kv_pulled_tokens", "Tokens of KV pulled from other workers.", pulled["tokens"]),
        ("kv_fetched_tokens", "Pulled tokens that came from prefix fetches.", pulled["fetched"]),
        ("kv_pulled_bytes", "Bytes of KV pulled from other workers.", pulled["bytes"]),
        ("kv_recomputed_tokens", "Tokens recomputed after a failed pull.", pulled["recomputed"]),
        ("kv_checksum_failures", "Chunks of KV that had a wrong checksum.", pulled["damaged"]),
    ):
        yield CounterMetricFamily(f"baton_{name}", text, value)
    weight = 1 / core.info.dp_size  # DP groups step concurrently, so their sum must be a mean
    yield CounterMetricFamily("baton_steps", "Steps run.", stats.num_steps * weight)
    seconds = work.busy * weight
    yield CounterMetricFamily("baton_step_seconds", "Time spent in steps.", seconds)
    text = "The coefficients of the cost model that the worker has fitted to its steps."
    costs = GaugeMetricFamily("baton_step_cost_seconds", text, labels=["per"])
    if step_cost := stats.step_cost.cost:
        for name, seconds in asdict(step_cost).items():
            costs.add_metric([name.removeprefix("per_")], seconds * weight)
    yield costs
    if core.info.speculative_algorithm:
        yield from _speculation_metrics(work, weight)
    yield from extension.metrics(scheduler.stats, load.running)
    if core.tiers:
        yield from _tier_metrics(core.tiers, load.host_cached_tokens)
    if core.info.dp_size > 1:
        text = "Requests that have pages, in each attention-DP group."
        running = GaugeMetricFamily("baton_group_running_requests", text, labels=["group"])
        running.add_metric([str(core.info.dp_rank)], load.admitted)
        yield running


def expert_metrics(loads: Mapping[int, Mapping[int, int]]) -> Iterator[Metric]:
    """Yields the load of the experts, given the token counts by global rank and by expert."""
    text = "Tokens that were routed to an expert, in all layers."
    tokens = CounterMetricFamily("baton_expert_tokens", text, labels=["rank", "expert"])
    for rank, load in loads.items():
        for expert, count in load.items():
            tokens.add_metric([str(rank), str(expert)], count)
    if tokens.samples:
        yield tokens


def kernel_metrics(outcomes: Mapping[tuple[str, str, str], int]) -> Iterator[Metric]:
    """Yields the results of the GPU kernels' trials, from `KernelBackend.kernel_outcomes`."""
    text = "The shapes for which a GPU kernel had this outcome in its trial at start-up."
    trials = GaugeMetricFamily(
        "baton_kernel_trials", text, labels=["operation", "kernel", "outcome"]
    )
    for labels, count in outcomes.items():
        trials.add_metric(labels, count)
    if outcomes:
        yield trials


def sum_groups(groups: Iterable[Iterable[Metric]]) -> list[Metric]:
    """Adds up the metrics of DP groups, so that a worker has the same series for any DP size."""
    families: dict[str, Metric] = {}
    totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for metric in (metric for group in groups for metric in group):
        families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
        for sample in metric.samples:
            series = metric.name, sample.name, tuple(sorted(sample.labels.items()))
            totals[series] = totals.get(series, 0) + sample.value
    for (family, name, labels), total in totals.items():
        families[family].add_sample(name, dict(labels), total)
    return list(families.values())


def to_text(metrics: Iterable[Metric]) -> str:
    """Encodes metrics in Prometheus's text format."""
    return generate_latest(SimpleNamespace(collect=lambda: metrics)).decode()


def _speculation_metrics(work: WorkTotals, time_weight: float) -> Iterator[Metric]:
    for name, text, value in (
        ("decode_spans", "Decode spans, with drafts or without.", work.decode_tokens),
        ("draft_tokens", "Draft tokens that were verified.", work.draft_tokens),
        ("accepted_tokens", "Draft tokens that were accepted.", work.accepted_tokens),
        ("draft_model_seconds", "Time spent in drafting.", work.draft_model_seconds * time_weight),
    ):
        yield CounterMetricFamily(f"baton_spec_{name}", text, value)


def _tier_metrics(tiers: LowerTiers, host_cached: int) -> Iterator[Metric]:
    host, num_delayed = tiers.host, tiers.num_delayed_prefills
    counts = tiers.storage.counts if tiers.storage else Counter[str]()
    yield GaugeMetricFamily("baton_host_cached_tokens", "Tokens in the host tier.", host_cached)
    yield GaugeMetricFamily("baton_host_tokens", "The host tier's capacity.", host.capacity)
    for name, text, value in (
        ("host_loaded_tokens", "Tokens copied from the host tier.", host.num_loaded_tokens),
        ("host_stored_tokens", "Tokens copied to the host tier.", host.num_stored_tokens),
        ("delayed_prefills", "Requests that --prefill-delay held back.", num_delayed),
        ("storage_read_tokens", "Tokens read from storage.", counts["read"]),
        ("storage_written_bytes", "Bytes written to storage.", counts["written"]),
    ):
        yield CounterMetricFamily(f"baton_{name}", text, value)
    text = "Storage reads and writes that failed, were late or were deferred."
    faults = CounterMetricFamily("baton_storage_faults", text, labels=["kind"])
    for kind in ("damaged", "vanished", "errors", "late", "dropped"):
        faults.add_metric([kind], counts[kind])
    yield faults
