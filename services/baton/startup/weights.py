"""Builds a rank's models on weights from the weight cache, or else on a private copy."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil
import torch

from baton.kernels.interface import KernelBackend
from baton.models.config import ModelConfig
from baton.models.families import ModelFamily
from baton.models.layers.decoder import DecoderModel
from baton.models.loading.loader import WeightLoader
from baton.models.loading.tensors import TensorSource
from baton.models.loading.weights import Weights
from baton.models.shard import Shard
from baton.speculative.drafters import TargetCheckpoint
from baton.startup import free_memory
from baton.startup.drafter import DraftCheckpoint
from baton.startup.memory_plan import MemoryPlan, MemoryProfile
from baton.startup.progress import progress
from baton.weight_cache import client, manifest, protocol
from baton.weight_cache.key import gpu_uuid, weights_key
from baton.weight_cache.protocol import GetWeights, WeightCacheError
from baton_common.settings import WorkerSettings

logger = logging.getLogger(__name__)

M = TypeVar("M")


@dataclass(frozen=True)
class BuiltModel(Generic[M]):
    """A model with its weights."""

    model: M
    partial_hash: int  # this rank's term of the sum that identifies the weights
    kv_scales_hash: int  # the part of that term for KV scales, which only an FP8 cache reads


@dataclass(frozen=True)
class LoadedWeights:
    """A rank's models, and the memory plan that accounts for how they were loaded."""

    target: BuiltModel[DecoderModel]
    draft: BuiltModel[Any] | None
    private_bytes: int  # the weights that this process allocated itself
    plan: MemoryPlan


def load_weights(
    settings: WorkerSettings,
    family: ModelFamily,
    target: TargetCheckpoint,
    checkpoint: Path | None,
    draft: DraftCheckpoint | None,
    shard: Shard,
    backend: KernelBackend,
    profile: MemoryProfile,
) -> LoadedWeights:
    """Builds the target model and the draft model. `checkpoint` is None for random weights.

    The two are separate entries of the weight cache, so workers with any drafter share the first.
    """
    source = partial(_WeightSource, settings, shard, backend, profile)
    target_bytes = profile.packed_bytes - (profile.draft.packed_bytes if profile.draft else 0)
    sizes = profile.num_parameters, target_bytes
    target_source = source(settings.model_path, target.config, checkpoint, target.tensors, *sizes)

    def load(*, shared: bool) -> tuple[BuiltModel[DecoderModel], BuiltModel[Any] | None]:
        built = target_source.load(partial(family.build, target.config), shared=shared)
        if not (draft and profile.draft):
            return built, None
        spec, sizes = draft.spec, (profile.draft.num_parameters, profile.draft.packed_bytes)
        name = f"the draft model {spec.model_path}"
        draft_source = source(name, spec.config, draft.folder, draft.tensors, *sizes, is_draft=True)
        draft_source = replace(draft_source, shard=draft.shard)
        return built, draft_source.load(lambda w: spec.build(w, built.model), shared=shared)

    if settings.uses_weight_cache:
        try:
            models = load(shared=True)
            plan = check_fits(profile, shared=True, resident=True)
            return LoadedWeights(*models, profile.rope_bytes, plan)
        except WeightCacheError as error:
            logger.warning("loading a private copy, without the weight cache: %s", error)
    plan = check_fits(profile, shared=False)
    return LoadedWeights(*load(shared=False), profile.weight_bytes, plan)


def check_fits(profile: MemoryProfile, *, shared: bool, resident: bool = False) -> MemoryPlan:
    """Returns the memory plan for private or shared weights, or raises if the model does not fit.

    Workers divide the cost of `shared` weights. `resident` says that the weights are in memory
    already, so that the free memory as measured now excludes them.
    """
    plan, settings = profile.plan, profile.plan.settings
    free_bytes, resident_bytes = plan.free_bytes, resident * profile.packed_bytes
    # A launcher that starts the daemon itself has measured the host's memory before any was taken.
    # Otherwise measure again, since the daemon may hold these weights or may have evicted others.
    is_known = not plan.on_gpu and settings.host_memory and settings.weight_cache_mode != "client"
    if settings.uses_weight_cache and not is_known:
        if plan.on_gpu:
            free_now, total = torch.cuda.mem_get_info(plan.device)
        else:
            free_now, total = free_memory.available_host_bytes(), psutil.virtual_memory().total
            resident_bytes *= settings.parallel_config.ranks_per_node
        free_bytes = max(free_bytes, min(free_now + resident_bytes, total))
    packed_bytes = profile.packed_bytes // (settings.weight_sharers if shared else 1)
    plan = replace(plan, free_bytes=free_bytes, weight_bytes=packed_bytes + profile.rope_bytes)
    plan.max_total_tokens()
    return plan


@dataclass(frozen=True)
class _WeightSource:
    """Everything that determines one rank's weights of one model."""

    settings: WorkerSettings
    shard: Shard
    backend: KernelBackend
    profile: MemoryProfile
    name: str
    config: ModelConfig
    checkpoint: Path | None  # None for random weights
    tensors: TensorSource
    num_parameters: int
    packed_bytes: int
    is_draft: bool = False

    def load(self, build: Callable[[Weights], M], *, shared: bool) -> BuiltModel[M]:
        if shared:
            return self._load_shared(build)
        with progress("loading weights", self.num_parameters) as advance:
            model = build(loader := self._make_loader(advance))
        return BuiltModel(model, loader.partial_hash, loader.kv_scales_hash)

    def _load_shared(self, build: Callable[[Weights], M]) -> BuiltModel[M]:
        settings, backend, shard = self.settings, self.backend, self.shard
        overrides = settings.json_model_override_args
        weights = self.checkpoint, self.config, shard, backend, overrides
        current_key = partial(weights_key, *weights, is_draft=self.is_draft)
        label = f"{self.name}, rank {shard.tp_rank} of {shard.tp_size}"
        if shard.ep_size > 1:
            label += f", experts {shard.ep_rank} of {shard.ep_size}"
        request = GetWeights(current_key(), label, self.packed_bytes, gpu_uuid(backend))

        def fill_cache(store: Callable[[memoryview], int]) -> bytes:
            check_fits(self.profile, shared=True, resident=self.is_draft)
            with progress("loading weights", self.num_parameters) as advance:
                recorded = manifest.record(build, self._make_loader(advance), backend, store)
            if current_key() != request.key:
                raise WeightCacheError("the checkpoint changed while it was read")
            return recorded

        socket_name = settings.weight_cache_socket or protocol.default_socket_name()
        shared = client.get_or_load(socket_name, request, fill_cache, backend.device)
        loader = self._make_loader(lambda _: None)
        model = manifest.replay(build, loader, backend, shared.manifest, shared.memory)
        filled, mapped = "put %d MiB into the weight cache", "mapped %d MiB from the weight cache"
        logger.info(filled if shared.packed_here else mapped, len(shared.memory) >> 20)
        return BuiltModel(model, loader.partial_hash, loader.kv_scales_hash)

    def _make_loader(self, advance: Callable[[int], None]) -> WeightLoader:
        length = self.profile.limits.context_length
        return WeightLoader(self.tensors, self.config, self.shard, self.backend, length, advance)
