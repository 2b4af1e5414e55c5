"""Starts one rank: from its settings to a warmed-up model runner with KV pools.

A configuration that cannot work is refused before any weight is read, and where possible before the
checkpoint is downloaded.
"""

import gc
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch

from baton.cache.host.pool import HostPool
from baton.cache.spec import KVCacheGroup
from baton.distributed.collectives import Collectives
from baton.distributed.dist_init import SINGLE_RANK, DistInitInfo
from baton.engine.executor import StagingMemory
from baton.extension import Extension
from baton.kernels.select import (
    check_sampler,
    select_backend,
    select_device,
    select_sampler,
    torch_threads,
)
from baton.kernels.streams import DeviceStream
from baton.models.config import read_model_config
from baton.models.loading import hashing
from baton.models.loading.eos import read_eos_token_ids
from baton.models.loading.tensors import RandomTensorSource, SafetensorsSource, TensorSource
from baton.models.shard import Shard
from baton.runner import warmup
from baton.runner.model_runner import ModelRunner
from baton.scheduler.proposer import Proposer
from baton.speculative.drafters import TargetCheckpoint, find_drafter
from baton.startup import free_memory, memory_plan
from baton.startup.capacity import estimate_working_bytes
from baton.startup.drafter import (
    DraftCheckpoint,
    MtpTrial,
    MtpUnusableError,
    choose_algorithm,
    find_draft_checkpoint,
)
from baton.startup.memory_plan import MemoryProfile, PoolSizes
from baton.startup.staging import allocate_staging
from baton.startup.weights import check_fits, load_weights
from baton_common.checkpoint import locate_checkpoint, revision_of
from baton_common.errors import StartupError
from baton_common.model_identity import identify_model
from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import ModelIdentity

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A rank's model runner, and what the rest of the worker needs to know about the model."""

    runner: ModelRunner
    kv_groups: tuple[KVCacheGroup, ...]  # with the heads of all ranks
    pool_tokens: int  # the capacity of the full-attention KV cache groups
    pool_pages: tuple[int, ...]  # per KV cache group
    host_pool: HostPool | None
    staging: StagingMemory
    extension: Extension
    max_prefill_tokens: int  # the most prompt tokens in one step
    context_length: int
    vocab_size: int
    eos_tokens: tuple[int, ...]
    weights_id: str  # a hash of the weights, and of the config fields that affect the arithmetic
    model_identity: ModelIdentity  # routers compare this with their own model
    backend: str  # a description for logs and for the status page
    kernel_outcomes: Mapping[tuple[str, str, str], int]  # as in `KernelBackend`
    dtype: str
    step_bytes: int  # the weights that this rank reads in one decode step
    folder: Path  # has the config and the tokenizer
    speculative_algorithm: str  # never `auto`
    draft_model_share: float  # as in `DraftProfile`, or 0 without a draft model

    def create_proposer(self, settings: WorkerSettings) -> Proposer | None:
        """Returns the scheduler's part of the drafter, if there is one."""
        if self.speculative_algorithm == "none":
            return None
        drafter = find_drafter(self.speculative_algorithm)
        return drafter.create_proposer(settings, self.draft_model_share)


def load_model(settings: WorkerSettings, dist_init: DistInitInfo = SINGLE_RANK) -> LoadedModel:
    """Loads one rank's part of the model. All ranks of a worker must call it together."""
    device = select_device(settings, dist_init.rank)
    # The ranks join once, even if they load the model a second time.
    join = cache(partial(Collectives.join, dist_init, settings.parallel_config, device))
    trial = MtpTrial()
    try:
        with DeviceStream(device).current():
            try:
                return _load(settings, dist_init, device, join, trial)
            except (MtpUnusableError, torch.OutOfMemoryError) as error:
                # Other ranks may be waiting in a step's collective, where no word can reach them.
                may_retry = trial.is_trying and settings.parallel_config.world_size == 1
                if not (may_retry or isinstance(error, MtpUnusableError)):
                    raise
                logger.warning("drafting with NGRAM instead of the MTP layer: %s", str(error))
            gc.collect()
            torch.cuda.empty_cache()
            settings = settings.model_copy(update={"speculative_algorithm": "NGRAM"})
            return _load(settings, dist_init, device, join, trial)
    except torch.OutOfMemoryError as error:
        also = ", or leave out the MTP layer with --speculative-algorithm NGRAM" * trial.is_trying
        raise StartupError(
            f"{device} ran out of memory. If another program uses it, lower --mem-fraction-static. "
            f"Otherwise lower --chunked-prefill-size or --max-running-requests{also}. {error}"
        ) from error


def _load(
    settings: WorkerSettings,
    dist_init: DistInitInfo,
    device: torch.device,
    join: Callable[[range | None], Collectives],
    trial: MtpTrial,
) -> LoadedModel:
    # Read the config, and check that the model fits.
    started = time.monotonic()
    on_gpu, parallel = device.type != "cpu", settings.parallel_config
    shard = Shard.for_rank(parallel, dist_init.rank)
    folder = locate_checkpoint(settings.model_path, weights=False, revision=settings.revision)
    family, config = memory_plan.resolve_model(settings, raw_config := read_model_config(folder))
    shard.check_tp_size(config)
    overrides = settings.json_model_override_args
    eos_tokens = read_eos_token_ids(folder, family.DEFAULTS, config.vocab_size, overrides)
    reserved_before = _reserved_gpu_bytes(device) if on_gpu else 0

    def profile_and_check(
        tensors: TensorSource, draft: DraftCheckpoint | None = None
    ) -> MemoryProfile:
        free_bytes = trial.free_bytes or free_device_bytes(settings, device)
        profile = memory_plan.profile_model(
            settings, device, family, config, tensors, shard, free_bytes=free_bytes, draft=draft
        )
        # Until the weight cache has been asked, assume the best case: that it has the weights.
        plan = check_fits(profile, shared=settings.uses_weight_cache, resident=True)
        if trial.is_trying and draft:
            # With the estimate, a layer that leaves no room for a step is not loaded at all.
            working_bytes = estimate_working_bytes(config, profile) if on_gpu else 0
            memory_plan.check_room_for_mtp(profile, replace(plan, working_bytes=working_bytes))
        return profile

    # The first check uses the config alone, so that a model that is too large is not downloaded.
    tensors: TensorSource = RandomTensorSource()
    profile, checkpoint = profile_and_check(tensors), None
    target = TargetCheckpoint.without_weights(settings, folder, raw_config, config)
    if settings.names_a_drafter:  # A wrong drafter is refused before the download too.
        find_draft_checkpoint(choose_algorithm(settings, target), settings, target, shard)
    if settings.load_format != "dummy":
        revision = revision_of(folder)
        checkpoint = locate_checkpoint(settings.model_path, weights=True, revision=revision)
        target = replace(target, tensors=SafetensorsSource(checkpoint, config.tensor_renames))
    algorithm = choose_algorithm(settings, target)
    trial.begin(settings, algorithm)
    with trial.catching():
        draft = find_draft_checkpoint(algorithm, settings, target, shard)
        if checkpoint or draft:
            profile = profile_and_check(target.tensors, draft)
    if not settings.uses_weight_cache:  # A daemon would keep the layer's weights.
        trial.free_bytes = profile.plan.free_bytes
    identity = identify_model(
        settings.model_name, folder, is_random=checkpoint is None, overrides=overrides
    )

    # Join the other ranks, and load the weights.
    collectives = None
    if parallel.world_size > 1:
        collectives = join(profile.local_experts if shard.ep_size > 1 else None)
    all_gather = collectives.all_gather_int if collectives else lambda value: [value]
    trial.check(all_gather)
    dtype, limits = profile.plan.dtype, profile.limits
    backend = select_backend(settings, getattr(torch, dtype), dist_init.rank)
    check_sampler(settings, backend, config.vocab_size)
    origin = settings.model_path if checkpoint else "random weights"
    held_as = " and ".join(filter(None, (config.online_quantization, dtype)))
    logger.info(
        "loading %.1fM parameters of %s as %s", profile.num_parameters / 1e6, origin, held_as
    )
    with trial.catching():
        weights = load_weights(settings, family, target, checkpoint, draft, shard, backend, profile)
    trial.check(all_gather)
    logger.info("had its weights after %.2f s", time.monotonic() - started)
    torch.set_num_threads(torch_threads(settings))

    # Size the KV pools, and allocate them in the model runner.
    plan, kv_groups, create_draft_model = weights.plan, profile.kv_groups, None
    if draft and (loaded := weights.draft):
        create_draft_model = partial(draft.create, loaded.model)
        draft_hash = _combine_hashes(draft.shard, all_gather(loaded.partial_hash))
        id = hashing.weights_id(draft.spec.config, draft_hash)
        kv_groups = tuple(replace(g, drafter_id=id) if g.drafter_id else g for g in kv_groups)
    may_use_tcp = settings.transport in ("auto", "tcp")
    staging_tensor, staging = allocate_staging(plan.staging_bytes, device, may_use_tcp=may_use_tcp)
    make_runner = partial(
        ModelRunner,
        weights.target.model.forward,
        backend,
        select_sampler(settings),
        groups=plan.kv_groups,
        staging=staging_tensor,
        collectives=collectives,
        limits=limits,
        vocab_size=config.vocab_size,
        create_draft_model=create_draft_model,
        num_layers=config.num_hidden_layers,
        max_running_requests=settings.max_running_requests,
    )
    if on_gpu:
        # Measure the working memory with a separate runner whose pools have one page each. It
        # cannot be reused, because CUDA graphs capture the addresses of the pools.
        def run_largest_step() -> None:
            hooks = plan.pool_sizes(1).extension.runner_hooks(limits)
            largest = warmup.largest_plan(limits, plan.kv_groups)
            make_runner(pool_tokens=1, hooks=hooks).launch(largest)()

        accounted = reserved_before + weights.private_bytes  # torch does not count staging
        working_bytes = max(0, _peak_gpu_bytes(device, run_largest_step) - accounted)
        working_bytes += collectives.comm_buffer_bytes if collectives else 0
        plan = replace(plan, working_bytes=working_bytes)
        logger.info("steps, graphs and workspaces take %.2f GiB", working_bytes / 2**30)
    with trial.catching():
        max_total_tokens = plan.max_total_tokens()
        if trial.is_trying:
            memory_plan.check_room_for_mtp(profile, plan)
    trial.check(all_gather)
    # A page has the same number on every rank, so all ranks take the smallest size.
    pools = plan.pool_sizes(min(all_gather(max_total_tokens)))
    with trial.catching():
        host = create_host_pool(settings, kv_groups, pools)
    trial.check(all_gather)
    all_gather(0)  # a barrier: no rank commits host memory before all have measured what is free
    hooks = pools.extension.runner_hooks(limits)
    runner = make_runner(pool_tokens=pools.tokens, num_pages=pools.pages, host=host, hooks=hooks)

    # Identify the weights, and warm up.
    weights_hash = _combine_hashes(shard, all_gather(weights.target.partial_hash))
    kv_scales_hash = _combine_hashes(shard, all_gather(weights.target.kv_scales_hash))
    identity.weights = f"{(weights_hash - kv_scales_hash) % 2**64:016x}"
    max_prefill_tokens = settings.max_prefill_tokens(on_gpu=on_gpu)
    longest_span = min(max_prefill_tokens, limits.context_length)
    max_drafts = 0 if algorithm == "none" else limits.max_num_spans - 1
    sizes = pools.tokens, longest_span, len(staging_tensor), max_drafts
    warmup.warm_up(runner, plan.kv_groups, *sizes, on_gpu=on_gpu)
    if collectives and collectives.moe_dispatcher:
        collectives.moe_dispatcher.expert_load.zero_()  # the metrics must not count the warm-up
    logger.info(
        "loaded in %.1f s on %s, with KV for %d tokens and a context of %d",
        *(time.monotonic() - started, backend.description, pools.tokens, limits.context_length),
    )
    return LoadedModel(
        runner=runner,
        kv_groups=kv_groups,
        pool_tokens=pools.tokens,
        pool_pages=pools.pages,
        host_pool=host,
        staging=staging,
        extension=pools.extension,
        max_prefill_tokens=max_prefill_tokens,
        context_length=limits.context_length,
        vocab_size=config.vocab_size,
        eos_tokens=eos_tokens,
        weights_id=hashing.weights_id(config, weights_hash),
        model_identity=identity,
        backend=backend.description,
        kernel_outcomes=backend.kernel_outcomes,
        dtype=dtype,
        step_bytes=profile.step_bytes,
        folder=folder,
        speculative_algorithm=algorithm,
        draft_model_share=profile.draft.model_share if profile.draft else 0,
    )


def free_device_bytes(settings: WorkerSettings, device: torch.device) -> int:
    """Returns the device memory that the local workers divide among themselves.

    If there are several, it does not depend on how much the others have allocated so far.
    """
    if device.type == "cpu":
        return settings.host_memory or free_memory.available_host_bytes()
    free, total = torch.cuda.mem_get_info(device)
    return total if settings.local_workers > 1 else free


def create_host_pool(
    settings: WorkerSettings, kv_groups: Sequence[KVCacheGroup], pools: PoolSizes
) -> HostPool | None:
    """Maps the host tier's memory, if the hierarchical cache is enabled."""
    if not settings.enable_hierarchical_cache:
        return None
    # Another rank may already have pinned the shared file. Those bytes are not needed twice.
    file = settings.host_pool_fd
    committed = 0 if file is None else 512 * os.fstat(file).st_blocks
    free = free_memory.available_host_bytes()
    pages = memory_plan.host_tier_pages(settings, kv_groups, pools, free, committed)
    return HostPool(kv_groups, pages, file)


def _reserved_gpu_bytes(device: torch.device) -> int:
    """Returns the GPU memory that torch holds in this process, after it has freed what it can."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def _peak_gpu_bytes(device: torch.device, work: Callable[[], None]) -> int:
    """Returns the most GPU memory that torch holds during `work`, and frees the rest afterwards."""
    _reserved_gpu_bytes(device)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    peak = torch.cuda.max_memory_reserved(device)
    _reserved_gpu_bytes(device)
    return peak


def _combine_hashes(shard: Shard, partial_hashes: list[int]) -> int:
    """Adds up the ranks' partial hashes into the hash of one whole model.

    Without expert parallelism, each DP group has a whole replica, and all replicas must be equal.
    """
    size = max(shard.tp_size, shard.ep_size)
    replicas = (partial_hashes[rank : rank + size] for rank in range(0, len(partial_hashes), size))
    total, *others = {hashing.wrap_int64(sum(replica)) for replica in replicas}
    if others:
        raise StartupError(
            "the worker's DP groups have read different weights: check that every node has the "
            "same checkpoint"
        )
    return total
