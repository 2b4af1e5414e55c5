"""Works out what a rank's part of a model takes, and how many tokens of KV fit beside it.

`profile_model` builds the model without reading any weight. Its result includes a `MemoryPlan`,
which sizes the KV pools or explains why the model does not fit. A starting worker and
`baton doctor` both use this code, so they arrive at the same sizes.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from baton.cache import sizing
from baton.cache.host.pool import host_pool_pages
from baton.cache.spec import FLOAT_BYTES, KVCacheGroup, target_groups
from baton.extension import Extension
from baton.hisparse.config import HiSparseConfig
from baton.hisparse.extension import HiSparseExtension, adapt_model_config, make_config
from baton.kernels.interface import BatchLimits
from baton.models.config import (
    Json,
    ModelConfig,
    parse_config,
    with_indexer_format,
    with_quantization,
)
from baton.models.families import ModelFamily, find_family
from baton.models.loading.dry_run import DryRunLoader
from baton.models.loading.tensors import TensorSource
from baton.models.shard import Shard
from baton.startup import free_memory
from baton.startup.drafter import DraftCheckpoint
from baton_common.checkpoint import naming_the_drafter
from baton_common.config_overrides import apply_overrides
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings

# The default pool on a CPU is small, because other programs need the same memory, and a CPU is too
# slow to use more.
CPU_POOL_TOKENS = 65_536
MAX_POOL_TOKENS = 2**30  # kernels index a pool's rows with 32-bit integers
_MAX_MTP_SHARE = 0.25  # of the KV pool's tokens, which `auto` may give up for an MTP layer

_NO_EXTENSION = Extension()


@dataclass(frozen=True)
class PoolSizes:
    """The sizes of one rank's KV pools."""

    max_total_tokens: int  # the value of `--max-total-tokens` that gives these sizes
    tokens: int  # the capacity of the full-attention groups; larger if KV is offloaded
    pages: tuple[int, ...]  # per group
    device_bytes: int
    offloaded_bytes: int = 0  # the pools that are in host memory, not counting the host tier
    extension: Extension = _NO_EXTENSION


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """The memory that one rank has and must spend, from which the size of its KV pools follows.

    During startup, better measurements become available. Apply them with `dataclasses.replace`.
    """

    settings: WorkerSettings
    device: torch.device
    kv_groups: Sequence[KVCacheGroup]  # with this rank's heads only
    context_length: int
    dtype: str = "bfloat16"
    hisparse: HiSparseConfig | None = None
    # The device's free memory before any weights are loaded. All workers on the device share it.
    free_bytes: int = 0
    host_free_bytes: int = 0
    weight_bytes: int = 0  # if workers share the weights, only this worker's part of the cost
    working_bytes: int = 0  # the activations of the largest step, CUDA graphs and workspaces

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    @property
    def staging_bytes(self) -> int:
        row_bytes = sum(group.row_bytes for group in self.kv_groups)
        return self.settings.staging_bytes(on_gpu=self.on_gpu, row_bytes=row_bytes)

    @property
    def scratch_bytes(self) -> int:
        """The part of the working memory that holds offloaded KV for prefills and drafts."""
        return self.hisparse.scratch_bytes(self.kv_groups) if self.hisparse else 0

    def max_total_tokens(self) -> int:
        """Returns `--max-total-tokens` in whole pages, or by default the most that fits.

        Raises `StartupError` if the model, or the pool that was asked for, does not fit.
        """
        settings, staging_bytes = self.settings, self.staging_bytes
        page_size = settings.page_size
        ranks_on_device = 1 if self.on_gpu else settings.parallel_config.ranks_per_node
        num_sharers = max(settings.local_workers, ranks_on_device)
        budget = int(self.free_bytes / num_sharers * settings.mem_fraction_static)
        room = budget - self.weight_bytes - staging_bytes - self.working_bytes
        max_fitting = page_size * bisect_right(self._candidates(), room, key=self._required_bytes)

        needs = f"the weights need {_size(self.weight_bytes)} and staging {_size(staging_bytes)}"
        if working := self.working_bytes:
            needs += f", and the largest step with its graphs and workspaces {_size(working)}"
        allowance = (
            f"this worker may take {_size(budget)} ({_size(self.free_bytes)} free on "
            f"{self.device}, divided by {num_sharers} worker(s), times --mem-fraction-static "
            f"{settings.mem_fraction_static})"
        )
        if max_fitting < page_size:
            raise StartupError(
                f"the model does not fit: {needs}, with {_size(self._required_bytes(page_size))} "
                f"for a first page of KV, but {allowance}"
            )
        if (requested := settings.max_total_tokens) is None:
            cpu_default = -(-max(CPU_POOL_TOKENS, self.context_length) // page_size) * page_size
            return max_fitting if self.on_gpu else min(max_fitting, cpu_default)
        if requested // page_size * page_size > max_fitting:
            raise StartupError(
                f"--max-total-tokens {requested} needs {_size(self._required_bytes(requested))}, "
                f"but only {max_fitting} tokens fit: {needs}, and {allowance}"
            )
        return requested // page_size * page_size

    def pool_sizes(self, max_total_tokens: int) -> PoolSizes:
        """Returns the pools for a given `--max-total-tokens`, whether or not they fit."""
        settings, groups, page_size = self.settings, self.kv_groups, self.settings.page_size
        tokens, running, config = max_total_tokens, settings.max_running_requests, self.hisparse
        if config:  # the flag then sizes the hot buffers, and the pools are a multiple of it
            config = config.with_buffers_for(groups[config.group_index], tokens, running)
            tokens = int(tokens * config.host_to_device_ratio) // page_size * page_size
            running = config.num_buffers
        chunk, ratio = settings.max_prefill_tokens(on_gpu=self.on_gpu), settings.state_memory_ratio
        pages = sizing.pool_pages(groups, tokens, running=running, chunk=chunk, ratio=ratio)
        if not config:
            return PoolSizes(max_total_tokens, tokens, pages, sizing.pool_bytes(groups, pages))
        extension = HiSparseExtension(config, groups[config.group_index])
        sizes = config.device_bytes(groups, pages, self.dtype), config.host_bytes(groups, pages)
        return PoolSizes(max_total_tokens, tokens, pages, *sizes, extension)

    @property
    def _host_tier_ratio(self) -> float:
        return self.settings.hicache_ratio * self.settings.enable_hierarchical_cache

    def _required_bytes(self, max_total_tokens: int) -> int:
        """Returns the device memory that the pools take. On a CPU, host memory counts too."""
        pools = self.pool_sizes(max_total_tokens)
        if self.on_gpu:
            return pools.device_bytes
        host_tier = int(self._host_tier_ratio * sizing.pool_bytes(self.kv_groups, pools.pages))
        return pools.device_bytes + pools.offloaded_bytes + host_tier

    def _candidates(self) -> range:
        """Returns the values of `--max-total-tokens` that host memory and 32-bit indices allow."""
        settings, requested = self.settings, self.settings.max_total_tokens
        candidates = range(settings.page_size, MAX_POOL_TOKENS + 1, settings.page_size)
        if not self.hisparse:
            return candidates

        def host_bytes(max_total_tokens: int) -> int:
            return self.pool_sizes(max_total_tokens).offloaded_bytes

        num_ranks = max(settings.local_workers, settings.parallel_config.ranks_per_node)
        budget = int(self.host_free_bytes / num_ranks * settings.mem_fraction_static)
        least, ratio = requested or self.hisparse.buffer_rows, self.hisparse.host_to_device_ratio
        if host_bytes(least) > budget or least * ratio > MAX_POOL_TOKENS:
            raise StartupError(
                f"HiSparse's host pool of {least * ratio:,.0f} tokens needs "
                f"{_size(host_bytes(least))}, but each of {num_ranks} process(es) may take "
                f"{_size(budget)} of the machine's memory, for at most {MAX_POOL_TOKENS:,} tokens: "
                f"lower host_to_device_ratio = {ratio:g} in --hisparse-config, "
                "or --max-total-tokens"
            )
        candidates = candidates[: int(len(candidates) / ratio)]
        if requested:
            return candidates
        pool_budget = budget / (1 + self._host_tier_ratio)
        return candidates[: bisect_right(candidates, pool_budget, key=host_bytes)]


@dataclass(frozen=True)
class DraftProfile:
    """The sizes of one rank's part of a draft model."""

    num_parameters: int
    packed_bytes: int
    rope_bytes: int
    model_share: float  # the weights that one pass reads, relative to the target model's step


@dataclass(frozen=True, kw_only=True)
class MemoryProfile:
    """The sizes of one rank's part of a model, found without reading any weight."""

    num_parameters: int
    packed_bytes: int  # the weights in the backend's layout, with the draft model's
    rope_bytes: int  # the RoPE tables, which each worker has for itself
    step_bytes: int  # the weights that one decode step reads
    kv_groups: tuple[KVCacheGroup, ...]  # with the heads of all ranks
    limits: BatchLimits
    local_experts: range | None  # this rank's experts, if the model has any
    plan: MemoryPlan  # for a private copy of the weights
    draft: DraftProfile | None = None

    @property
    def weight_bytes(self) -> int:
        return self.packed_bytes + self.rope_bytes


def resolve_model(settings: WorkerSettings, raw_config: Json) -> tuple[ModelFamily, ModelConfig]:
    """Parses a config.json, and applies the settings that change what the model computes."""
    raw_config = apply_overrides(raw_config, settings.json_model_override_args)
    family = find_family(raw_config)
    config = parse_config(
        raw_config, family.DEFAULTS, settings.kv_cache_dtype, context_length=settings.context_length
    )
    config = with_quantization(config, settings.quantization, "--quantization")
    config = with_indexer_format(config, settings.indexer_cache_dtype)
    return family, adapt_model_config(config, settings)


def profile_model(
    settings: WorkerSettings,
    device: torch.device,
    family: ModelFamily,
    config: ModelConfig,
    tensors: TensorSource,
    shard: Shard,
    *,
    free_bytes: int = 0,
    draft: DraftCheckpoint | None = None,
) -> MemoryProfile:
    """Checks the name, type and shape of every tensor, and adds up their sizes.

    It does not query the device, and does not check that the model fits.
    """
    dtype = (config.dtype or tensors.dtype) if settings.dtype == "auto" else settings.dtype
    if dtype not in FLOAT_BYTES:
        raise StartupError(
            f"the checkpoint's dtype is {dtype!r}; set --dtype to one of {', '.join(FLOAT_BYTES)}"
        )
    context_length = settings.context_length or config.context_length
    if context_length > config.context_length:
        raise StartupError(
            f"--context-length {context_length} is more than the model's {config.context_length}"
        )
    dry_run = DryRunLoader(tensors, config, shard)
    model = family.build(config, dry_run)
    if shard.ep_size > 1 and not dry_run.local_experts:
        raise StartupError(f"an EP size of {shard.ep_size} needs experts, and this model has none")
    kv_groups = model.kv_groups(dtype, settings.page_size)
    step_bytes = dry_run.decode_step_bytes(dtype, model.num_lookup_parameters)
    packed_bytes, rope_bytes = dry_run.packed_bytes(dtype), dry_run.rope_bytes(context_length)
    draft_profile = None
    if draft:
        draft_run = DryRunLoader(draft.tensors, draft.spec.config, draft.shard)
        with naming_the_drafter(settings):
            lookups = draft.spec.build(draft_run, model).num_lookup_parameters
            kv_groups += tuple(draft.kv_groups(dtype, settings.page_size))
        head_bytes = dry_run.lm_head_bytes(dtype) if draft.spec.shares_lm_head else 0
        pass_bytes = draft_run.decode_step_bytes(dtype, lookups) + head_bytes
        draft_profile = DraftProfile(
            num_parameters=draft_run.num_parameters,
            packed_bytes=draft_run.packed_bytes(dtype),
            rope_bytes=draft_run.rope_bytes(context_length),
            model_share=pass_bytes / step_bytes,
        )
        packed_bytes += draft_profile.packed_bytes
        rope_bytes += draft_profile.rope_bytes
    max_num_spans = settings.max_logits_rows
    max_num_tokens = settings.max_prefill_tokens(on_gpu=device.type != "cpu") + max_num_spans
    limits = BatchLimits(max_num_tokens, max_num_spans, context_length)
    plan = MemoryPlan(
        settings=settings,
        device=device,
        kv_groups=[group.per_rank(shard.tp_size) for group in kv_groups],
        context_length=context_length,
        dtype=dtype,
        hisparse=make_config(config, kv_groups, settings, limits),
        free_bytes=free_bytes,
        host_free_bytes=settings.host_memory or free_memory.available_host_bytes(),
        weight_bytes=packed_bytes + rope_bytes,
    )
    return MemoryProfile(
        num_parameters=dry_run.num_parameters,
        packed_bytes=packed_bytes,
        rope_bytes=rope_bytes,
        step_bytes=step_bytes,
        kv_groups=kv_groups,
        limits=limits,
        local_experts=dry_run.local_experts,
        plan=plan,
        draft=draft_profile,
    )


def check_room_for_mtp(profile: MemoryProfile, plan: MemoryPlan) -> None:
    """Raises `StartupError` if the profile's MTP layer leaves too little KV for `auto` to use it.

    `plan` is the profile's, with better measurements.
    """
    assert profile.draft
    target_share = (
        1 - (profile.draft.packed_bytes + profile.draft.rope_bytes) / profile.weight_bytes
    )
    target_bytes = int(target_share * plan.weight_bytes)
    plain = replace(plan, kv_groups=target_groups(plan.kv_groups), weight_bytes=target_bytes)
    tokens, without = (each.pool_sizes(each.max_total_tokens()).tokens for each in (plan, plain))
    loses_context = tokens < plan.context_length <= without
    if loses_context or tokens < (1 - _MAX_MTP_SHARE) * without:
        detail = f", which is less than one context of {plan.context_length:,}" * loses_context
        raise StartupError(
            f"it would shrink the KV pool from about {without:,} tokens to {tokens:,}{detail}. "
            "To use it anyway, pass --speculative-algorithm NEXTN"
        )


def host_tier_pages(
    settings: WorkerSettings,
    kv_groups: Sequence[KVCacheGroup],
    pools: PoolSizes,
    node_free_bytes: int,
    committed_bytes: int = 0,
) -> Sequence[int]:
    """Returns the page counts of a DP group's host tier, or raises `StartupError` if it is too big.

    `kv_groups` have the heads of all ranks. The DP groups of a node divide `node_free_bytes`
    evenly. `committed_bytes` of this tier are already allocated, and so no longer count as free.
    """
    pages = host_pool_pages(pools.pages, settings.hicache_ratio)
    groups_per_node = max(1, settings.parallel_config.ranks_per_node // settings.tp_size)
    offloaded_bytes = pools.offloaded_bytes * settings.tp_size
    free = max(0, node_free_bytes // groups_per_node - offloaded_bytes) + committed_bytes
    if (needed := sizing.pool_bytes(kv_groups, pages)) > free:
        raise StartupError(
            f"the host tier needs {_size(needed)}, but {_size(free)} are free: "
            f"lower --hicache-ratio {settings.hicache_ratio:g} or --max-total-tokens"
        )
    return pages


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.2f} MiB"
