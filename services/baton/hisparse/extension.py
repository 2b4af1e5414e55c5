"""Sets HiSparse up for a model, and connects it to the general hooks of the worker.

`adapt_model_config` and `make_config` check `--hisparse-config` against the model.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from baton.cache.spec import KVCacheGroup
from baton.extension import Extension
from baton.hisparse.buffers import STATS, HotBufferManager
from baton.hisparse.config import HiSparseConfig
from baton.kernels.interface import BatchLimits
from baton.models.config import ModelConfig
from baton.runner.hooks import RunnerHook
from baton.scheduler.limits import SchedulerLimits
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings

logger = logging.getLogger(__name__)

# This is `top_k` for a model without an indexer. Halving it loses 5% on
# `benchmarks.sparse_quality`.
DEFAULT_TOP_K = 4096
_DEFAULT_DENSE_LAYERS = 2
_DEFAULT_HOST_RATIO = 8
# The most drafts in one step. Their scratch is as large as a default hot buffer of 32 layers.
_MAX_DRAFTS = 64
_PAGE_ALIGNMENT = 16  # the CPU kernels store rows in tiles of this many


def adapt_model_config(config: ModelConfig, settings: EngineSettings) -> ModelConfig:
    """Sets `dense_layers` if HiSparse is enabled for a model without an indexer.

    Sparse decoding changes the KV of such a model's later layers. The field gives those layers a KV
    cache group of their own, and keeps their KV from being shared with workers that are exact.
    """
    if not settings.enable_hisparse:
        return config
    options, specs = settings.hisparse_config or {}, config.kv_group_specs()
    if indexer_top_k := max(spec.top_k for spec in specs):
        if options.get("top_k", indexer_top_k) != indexer_top_k:
            raise StartupError(
                f"top_k in --hisparse-config is {options['top_k']}, but this model's indexer "
                f"chooses {indexer_top_k} rows. Leave it out"
            )
        if "dense_layers" in options:
            raise StartupError(
                "dense_layers in --hisparse-config is for models with no indexer. Leave it out"
            )
        return config
    num_layers = sum(len(spec.layers) for spec in specs if spec.is_dense)
    if not num_layers:
        raise StartupError("--enable-hisparse needs a model with layers of full attention")
    dense_layers = options.get("dense_layers", min(_DEFAULT_DENSE_LAYERS, num_layers - 1))
    if dense_layers >= num_layers:
        raise StartupError(
            f"dense_layers in --hisparse-config is {dense_layers}, which leaves none of this "
            f"model's {num_layers} layers of full attention to offload"
        )
    return config.model_copy(update={"dense_layers": dense_layers})


def make_config(
    config: ModelConfig,
    groups: Sequence[KVCacheGroup],
    settings: EngineSettings,
    limits: BatchLimits,
) -> HiSparseConfig | None:
    """Returns the config with one hot buffer, or None if HiSparse is off.

    The final number of buffers depends on the memory that is free, so `MemoryPlan` sets it.
    """
    if not settings.enable_hisparse:
        return None
    options, specs = settings.hisparse_config or {}, config.kv_group_specs()
    # Offload the group that an indexer selects from, or else the layers after `dense_layers`.
    index = max(range(len(specs)), key=lambda i: (bool(specs[i].top_k), specs[i].is_dense, i))
    group, is_exact = groups[index], bool(specs[index].top_k)
    top_k = specs[index].top_k or int(options.get("top_k", DEFAULT_TOP_K))
    buffer_rows = int(options.get("device_buffer_size", 2 * top_k))
    if buffer_rows < top_k:
        raise StartupError(
            f"device_buffer_size in --hisparse-config is {buffer_rows}, but a step reads "
            f"top_k = {top_k} rows"
        )
    item_rows = 1 if is_exact else group.page_rows
    if not is_exact and (item_rows % _PAGE_ALIGNMENT or top_k < 2 * item_rows):
        raise StartupError(
            f"HiSparse chooses whole pages of a model with no indexer, so --page-size {item_rows} "
            f"must be a multiple of {_PAGE_ALIGNMENT}, and at most half of top_k = {top_k}"
        )
    context_rows = max(1, limits.context_length // group.tokens_per_row)
    if (tokens := settings.max_total_tokens) and tokens < min(buffer_rows, context_rows):
        raise StartupError(
            f"--max-total-tokens {tokens} has no room for one hot buffer: raise it, or lower "
            f"device_buffer_size = {buffer_rows} in --hisparse-config"
        )
    has_drafts = settings.speculative_algorithm != "none"
    return HiSparseConfig(
        group_index=index,
        is_exact=is_exact,
        item_rows=item_rows,
        top_k_items=-(-min(top_k, context_rows) // item_rows),
        buffer_items=-(-min(buffer_rows, context_rows) // item_rows),
        host_to_device_ratio=options.get("host_to_device_ratio", _DEFAULT_HOST_RATIO),
        prefill_scratch_tokens=max(limits.context_length, limits.max_num_tokens),
        max_drafts=min(_MAX_DRAFTS, limits.max_num_spans) if has_drafts else 0,
    )


@dataclass(frozen=True)
class HiSparseExtension(Extension):
    """HiSparse, as the rest of the worker sees it."""

    config: HiSparseConfig
    kv_group: KVCacheGroup  # the group whose pool is in host memory

    def scheduler_limits(self) -> SchedulerLimits:
        """Allows one request per hot buffer, and prefills and drafts that fit their scratch."""
        scratch = _PrefillScratch(self.config.prefill_scratch_tokens)
        return SchedulerLimits(
            max_batch_size=self.config.num_buffers,
            resources=[scratch],
            max_drafts=self.config.max_drafts,
            has_lossy_decode=not self.config.is_exact,
        )

    def runner_hooks(self, limits: BatchLimits) -> list[RunnerHook]:
        return [HotBufferManager(self.config, limits.max_num_spans)]

    def request_resources(self) -> dict[str, int]:
        return {"hot_buffers": self.config.num_buffers}

    def metrics(self, stats: Mapping[str, int], batch_size: int) -> Iterator[Metric]:
        description = "Hot buffers, by state."
        gauge = GaugeMetricFamily("baton_hisparse_buffers", description, labels=["state"])
        gauge.add_metric(["free"], self.config.num_buffers - batch_size)
        gauge.add_metric(["in_use"], batch_size)
        yield gauge
        for name, description in STATS.items():
            yield CounterMetricFamily(f"baton_{name}", description, stats.get(name, 0))

    def log_summary(self) -> None:
        config, group = self.config, self.kv_group
        logger.info(
            "HiSparse keeps %d layers of %s on the host, with %d hot buffers of %d rows",
            *(group.num_layers, group.name, config.num_buffers, config.buffer_rows),
        )
        if config.max_drafts:
            logger.info("HiSparse verifies at most %d drafts in a step", config.max_drafts)
        if not config.is_exact:
            message = "HiSparse is lossy for this model: a token attends to at most %d others"
            logger.warning(message, config.top_k_items * config.item_rows)

    def capacity_notes(self, max_total_tokens: int) -> list[str]:
        return [
            f"HiSparse keeps that KV on the host, and {self.config.num_buffers:,} hot buffers on "
            f"each GPU, as with --max-total-tokens {max_total_tokens}."
        ]


@dataclass(frozen=True)
class _PrefillScratch:
    """A `StepResource`. A span that no hot buffer serves needs its whole context on the device."""

    capacity: int

    def cost(self, start: int, end: int, *, is_decode: bool, is_continuation: bool) -> int:
        if is_continuation:  # the request's previous span has paid for the earlier positions
            return end - start
        return 0 if is_decode else end
