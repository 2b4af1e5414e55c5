"""A worker's start-up arithmetic, from config.json alone, for GPUs that are not there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from baton.cache import sizing
from baton.cache.groups import StateGroup
from baton.engine import memory, working
from baton.engine.footprint import Footprint, outline
from baton.engine.offload import with_cold_layers
from baton.models.config import Json, ModelConfig, parse_config
from baton.models.families import find_family
from baton.models.shard import Cut, Shard
from baton.models.survey import Survey
from baton.models.tensors import RandomTensors
from baton_proto.settings import WorkerSettings

DRIVER_BYTES = 3 * 2**29  # what the driver and CUDA's context take of a GPU's nominal memory
_GPU = torch.device("cuda")
_PLENTY = 2**60


class _QuickSurvey(Survey):
    """With no files to check, one expert stands for a layer's. `step_bytes` counts them all."""

    def experts(self, name: str, count: int, inner: Cut, hidden: int, *, active: int) -> None:
        one = Survey(self._tensors, Shard(), self._storage.scheme)
        one.experts(name, 1, inner, hidden, active=1)
        self.held = self.shard.experts(count)
        self.parameters += len(self.held) * one.parameters
        self.fp8_parameters += len(self.held) * one.fp8_parameters
        self.fp8_bytes += len(self.held) * one.fp8_bytes


@dataclass(frozen=True)
class Capacity:
    """Of each rank, unless it says otherwise."""

    max_total_tokens: int  # as the flag counts them
    pools: memory.Pools
    device_bytes: int  # of the pools
    host_bytes: int  # of each machine: HiSparse's pools and the host tiers


@dataclass(frozen=True)
class Forecast:
    settings: WorkerSettings
    config: ModelConfig
    footprints: Sequence[Footprint]  # by rank
    working_bytes: int

    @classmethod
    def of(
        cls,
        settings: WorkerSettings,
        written: Json,
        *,
        working_bytes: int | None = None,
        first_only: bool = False,
    ) -> "Forecast":
        """Each rank has a GPU to itself. The first has the biases, and the widest of every cut."""
        settings = settings.model_copy(update={"host_memory": settings.host_memory or _PLENTY})
        family, layout = find_family(written), settings.layout
        config = parse_config(written, family.DEFAULTS, settings.kv_cache_dtype)
        config = with_cold_layers(config, settings)
        shards = [Shard.of(layout, rank) for rank in range(1 if first_only else layout.ranks)]
        shards[0].check(config)
        of_shard = partial(outline, settings, _GPU, family, config, RandomTensors())
        found = {shard: of_shard(shard, free=0, surveyor=_QuickSurvey) for shard in set(shards)}
        if working_bytes is None:
            working_bytes = working.estimate(config, layout, found[shards[0]])
        return cls(settings, config, [found[shard] for shard in shards], working_bytes)

    @property
    def groups(self) -> list[StateGroup]:
        """With one rank's heads."""
        return [group.on_one_of(self.settings.tp_size) for group in self.footprints[0].groups]

    @property
    def staging_bytes(self) -> int:
        row_bytes = sum(group.row_bytes for group in self.groups)
        return self.settings.staging_bytes(on_gpu=True, row_bytes=row_bytes)

    def on(self, gpu_bytes: int) -> Capacity:
        """Raises the `StartupError` with which a worker would refuse such GPUs."""
        settings, groups, first = self.settings, self.groups, self.footprints[0]
        free, layout = max(0, gpu_bytes - DRIVER_BYTES), settings.layout
        largest = max(self.footprints, key=lambda each: each.weight_bytes)  # all take its pools
        tokens = largest.pool_tokens(
            free=free, weight_bytes=largest.weight_bytes, working_bytes=self.working_bytes
        )
        pools = memory.pools(settings, _GPU, groups, tokens, first.offload)
        near, cold = sizing.pool_bytes(groups, pools.pages), 0
        if pools.offload:
            near = pools.offload.device_bytes(groups, pools.pages, first.dtype)
            cold = pools.offload.host_bytes(groups, pools.pages)
        host = cold * layout.ranks_per_node
        if settings.enable_hierarchical_cache:
            available = settings.host_memory or _PLENTY
            pages = memory.tier_pages(
                settings, first.groups, pools.pages, cold * layout.tp, available
            )
            host += sizing.pool_bytes(first.groups, pages) * (layout.ranks_per_node // layout.tp)
        return Capacity(tokens, pools, near, host)
