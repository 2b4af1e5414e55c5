"""Estimates a worker's KV capacity from config.json alone, for GPUs that are not present.

If the model does not fit, `find_suggestions` searches for the smallest changes that would help.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from baton.cache import sizing
from baton.cache.spec import FLOAT_BYTES
from baton.kernels.interface import BatchLimits
from baton.models.config import Json, ModelConfig
from baton.models.loading.tensors import RandomTensorSource
from baton.models.shard import Shard
from baton.speculative.drafters import TargetCheckpoint
from baton.startup import memory_plan
from baton.startup.drafter import choose_algorithm, find_draft_checkpoint
from baton.startup.memory_plan import MemoryPlan, MemoryProfile, PoolSizes
from baton_common.errors import StartupError
from baton_common.parallel_config import ParallelConfig
from baton_common.settings import WorkerSettings

DRIVER_BYTES = 3 * 2**29  # the part of a GPU's nominal memory that the driver and CUDA context take
_GPU = torch.device("cuda")
_UNLIMITED_BYTES = 2**60

# These bound the search for suggestions.
MAX_RANKS = 64
_GPUS_PER_NODE = 8
_MEM_FRACTIONS = 0.9, 0.95  # the remainder is needed for NCCL and the kernels' code
_GPU_SIZES = range(2**30, 2**43, 2**30)

# These describe the working memory of a step.
_WORKSPACE_BYTES = 2**30  # the workspaces of attention and the indexer, and the decode graphs
# This many tensors of the hidden size exist at once, including those of a recurrent layer.
_HIDDEN_COPIES = 8
_QUERY_COPIES = 4  # tensors of the queries' size: projected, rotated, attended and gated
_DISPATCH_COPIES = 4  # copies of all DP groups' tokens: sent, received, unpacked and returned
_ALL_REDUCE_ROWS = 4 * 256  # for each TP rank, in the buffers of FlashInfer's all-reduce
_LOGIT_COPIES = 4  # the rank's shard, the gathered logits, the graphs' output and the sampler's
_COUNT_BYTES = 4  # for penalties, the sampler counts each token of each request


@dataclass(frozen=True)
class CapacityEstimate:
    """The KV that a worker would hold on a given kind of GPU."""

    pools: PoolSizes  # the pools of one rank; all ranks have the same
    host_bytes: int  # each node's host memory for offloaded pools and host tiers


@dataclass(frozen=True)
class WorkerEstimate:
    """The memory that a worker's ranks would need apart from KV, if each had its own GPU."""

    settings: WorkerSettings
    config: ModelConfig
    profiles: Sequence[MemoryProfile]  # by rank
    working_bytes: int
    speculative_algorithm: str  # never `auto`
    # If `auto` has chosen an MTP layer, this returns the estimate for a worker that leaves it out.
    without_mtp: Callable[[], "WorkerEstimate"] | None = None

    @classmethod
    def from_config(
        cls,
        settings: WorkerSettings,
        raw_config: Json,
        *,
        working_bytes: int | None = None,
        first_only: bool = False,
    ) -> "WorkerEstimate":
        """Profiles the ranks, and estimates the working memory unless `working_bytes` gives it.

        With `first_only`, only rank 0 is profiled. That is enough for the capacity, since rank 0
        has the biases and the widest shard of every tensor.
        """
        host_memory = settings.host_memory or _UNLIMITED_BYTES
        settings = settings.model_copy(update={"host_memory": host_memory})
        family, config = memory_plan.resolve_model(settings, raw_config)
        ranks = range(1 if first_only else settings.parallel_config.world_size)
        shards = [Shard.for_rank(settings.parallel_config, rank) for rank in ranks]
        shards[0].check_tp_size(config)
        model = family, config, RandomTensorSource()
        folder = Path(settings.model_path)
        target = TargetCheckpoint.without_weights(settings, folder, raw_config, config)
        algorithm = choose_algorithm(settings, target)

        def profile(shard: Shard) -> MemoryProfile:
            draft = find_draft_checkpoint(algorithm, settings, target, shard)
            return memory_plan.profile_model(settings, _GPU, *model, shard, draft=draft)

        try:
            profiles = {shard: profile(shard) for shard in set(shards)}
        except StartupError:
            if settings.names_a_drafter or algorithm == "NGRAM":
                raise
            algorithm = "NGRAM"  # as a worker does if it cannot use the checkpoint's MTP layer
            profiles = {shard: profile(shard) for shard in set(shards)}
        without_mtp = None
        if algorithm == "NEXTN" and not settings.names_a_drafter:
            plain = settings.model_copy(update={"speculative_algorithm": "NGRAM"})
            estimate = partial(cls.from_config, working_bytes=working_bytes, first_only=first_only)
            without_mtp = cache(partial(estimate, plain, raw_config))
        if working_bytes is None:
            working_bytes = estimate_working_bytes(config, profiles[shards[0]])
        by_rank = [profiles[shard] for shard in shards]
        return cls(settings, config, by_rank, working_bytes, algorithm, without_mtp)

    def as_started_on(self, gpu_bytes: int) -> "WorkerEstimate":
        """Leaves out an MTP layer for which such GPUs have too little room, as a worker does."""
        if self.without_mtp:
            try:
                self.capacity_on(gpu_bytes)
                memory_plan.check_room_for_mtp(*self._largest_rank_on(gpu_bytes))
            except StartupError:
                return self.without_mtp()
        return self

    def capacity_on(self, gpu_bytes: int) -> CapacityEstimate:
        """Returns the capacity on GPUs of this size, or raises the worker's own `StartupError`."""
        settings, ranks_per_node = self.settings, self.settings.parallel_config.ranks_per_node
        largest, plan = self._largest_rank_on(gpu_bytes)
        pools = plan.pool_sizes(plan.max_total_tokens())
        host_bytes = pools.offloaded_bytes * ranks_per_node
        if settings.enable_hierarchical_cache:
            groups = largest.kv_groups
            pages = memory_plan.host_tier_pages(settings, groups, pools, plan.host_free_bytes)
            host_bytes += sizing.pool_bytes(groups, pages) * (ranks_per_node // settings.tp_size)
        return CapacityEstimate(pools, host_bytes)

    def _largest_rank_on(self, gpu_bytes: int) -> tuple[MemoryProfile, MemoryPlan]:
        """All ranks have pools of the same size, so the rank with the most weights decides."""
        rank = max(self.profiles, key=lambda profile: profile.weight_bytes)
        free_bytes = max(0, gpu_bytes - DRIVER_BYTES)
        return rank, replace(rank.plan, free_bytes=free_bytes, working_bytes=self.working_bytes)


def estimate_working_bytes(config: ModelConfig, profile: MemoryProfile) -> int:
    """Estimates the memory for the largest step, graphs and workspaces, which a worker measures.

    The activations of attention, MLP and experts are added up, because torch's allocator may not be
    able to reuse the memory of one for the next.
    """
    plan, limits, parallel = profile.plan, profile.limits, profile.plan.settings.parallel_config
    hidden, fields = config.hidden_size, dict(config)
    head_width = max((spec.width for spec in config.kv_group_specs() if spec.is_kv), default=0)
    attention = _QUERY_COPIES * config.num_attention_heads * head_width // parallel.tp_size
    mlp = 3 * max(config.mlp_widths(), default=0) // parallel.tp_size
    expert_width: int = fields.get("moe_intermediate_size") or config.intermediate_size
    experts: int = fields.get("num_experts_per_tok", 0) * (hidden + expert_width)
    if parallel.needs_dp_sync:  # the tokens of all DP groups may be routed to this rank
        experts = parallel.dp_size * (experts + _DISPATCH_COPIES * hidden)
    token_bytes = (_HIDDEN_COPIES * hidden + attention + mlp + experts) * FLOAT_BYTES[plan.dtype]
    logit_bytes = _LOGIT_COPIES * limits.max_num_spans * config.vocab_size * FLOAT_BYTES["float32"]
    count_bytes = plan.settings.max_running_requests * config.vocab_size * _COUNT_BYTES
    fixed_bytes = _WORKSPACE_BYTES + count_bytes + plan.scratch_bytes
    # The prefill graphs keep the activations of their largest size in a memory pool of their own.
    # DP groups that share experts run no step eagerly that fits a graph.
    graph_tokens = _largest_prefill_graph(plan.settings, limits)
    is_never_eager = parallel.needs_dp_sync and graph_tokens == limits.max_num_tokens
    num_tokens = graph_tokens + (0 if is_never_eager else limits.max_num_tokens)
    comm_bytes = _comm_buffer_rows(parallel, limits) * hidden * FLOAT_BYTES[plan.dtype]
    return fixed_bytes + num_tokens * token_bytes + logit_bytes + comm_bytes


def _largest_prefill_graph(settings: WorkerSettings, limits: BatchLimits) -> int:
    is_disabled = settings.disable_decode_cuda_graph or settings.disable_prefill_cuda_graph
    if is_disabled or settings.enable_hisparse:
        return 0
    return min(settings.cuda_graph_max_bs_prefill, limits.max_num_tokens)


def _comm_buffer_rows(parallel: ParallelConfig, limits: BatchLimits) -> int:
    """Returns the hidden states that the collectives' libraries hold, if they are installed."""
    rows = _ALL_REDUCE_ROWS * parallel.tp_size if 1 < parallel.tp_size <= _GPUS_PER_NODE else 0
    if parallel.needs_dp_sync and parallel.nnodes > 1:  # DeepEP has room for all groups' tokens
        rows += parallel.dp_size * limits.max_num_tokens
    return rows


@dataclass(frozen=True)
class Suggestion:
    """Settings and a GPU size with which the model fits."""

    settings: WorkerSettings
    gpu_bytes: int
    tokens: int  # the KV capacity of one DP group


def find_suggestions(
    estimate: WorkerEstimate, raw_config: Json, gpu_bytes: int, working_bytes: int | None
) -> list[Suggestion]:
    """Returns at most one each of: a higher memory fraction, more ranks, and larger GPUs.

    Each suggestion has room for `--max-total-tokens` if that is set, or else for one full context.
    """
    settings = estimate.settings

    def first_fitting(changes: Iterable[dict[str, Any]]) -> Suggestion | None:
        for change in changes:
            try:
                changed = WorkerSettings.model_validate(dict(settings) | change)
                other = WorkerEstimate.from_config(
                    changed, raw_config, working_bytes=working_bytes, first_only=True
                )
            except (StartupError, ValidationError):  # the model cannot be sharded like that
                continue
            if suggestion := _try_fit(other, gpu_bytes):
                return suggestion
        return None

    fractions = [each for each in _MEM_FRACTIONS if each > settings.mem_fraction_static]
    layouts = _larger_layouts(settings.parallel_config, bool(estimate.profiles[0].local_experts))
    index = bisect_left(_GPU_SIZES, True, key=lambda size: bool(_try_fit(estimate, size)))
    suggestions = [
        first_fitting({"mem_fraction_static": fraction} for fraction in fractions),
        first_fitting(layout.as_settings() for layout in layouts),
        _try_fit(estimate, _GPU_SIZES[index]) if index < len(_GPU_SIZES) else None,
    ]
    return [suggestion for suggestion in suggestions if suggestion]


def _try_fit(estimate: WorkerEstimate, gpu_bytes: int) -> Suggestion | None:
    try:
        tokens = estimate.as_started_on(gpu_bytes).capacity_on(gpu_bytes).pools.tokens
    except StartupError:
        return None
    context_length = estimate.profiles[0].limits.context_length
    is_enough = estimate.settings.max_total_tokens or tokens >= context_length
    return Suggestion(estimate.settings, gpu_bytes, tokens) if is_enough else None


def _larger_layouts(layout: ParallelConfig, has_experts: bool) -> Iterator[ParallelConfig]:
    """Yields parallel configurations with less on each rank, those with the fewest ranks first.

    More DP groups reduce a rank's weights only if the experts are divided among them.
    """
    use_ep = has_experts and (layout.dp_size > 1 or layout.ep_size > 1)
    if use_ep and layout.ep_size == 1:
        yield replace(layout, ep_size=layout.world_size)
    factor = 2
    while (world_size := layout.world_size * factor) <= MAX_RANKS:
        nnodes = max(layout.nnodes, -(-world_size // _GPUS_PER_NODE))
        ep_size = world_size if use_ep else 1
        if use_ep and layout.dp_size > 1:
            yield ParallelConfig(layout.tp_size, layout.dp_size * factor, ep_size, nnodes)
        yield ParallelConfig(layout.tp_size * factor, layout.dp_size, ep_size, nnodes)
        factor *= 2
