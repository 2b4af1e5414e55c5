"""What a rank's part of a model takes, and whether it fits, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil
import torch

from baton.cache.groups import DTYPE_BYTES, FLOAT_BYTES, StateGroup
from baton.cache.offload import Offload
from baton.engine import host_memory, memory
from baton.engine.offload import plan_offload
from baton.kernels.interface import Limits
from baton.models.config import ModelConfig
from baton.models.families import Family
from baton.models.shard import Shard
from baton.models.survey import Survey
from baton.models.tensors import Tensors
from baton_proto.errors import StartupError
from baton_proto.settings import WorkerSettings


@dataclass(frozen=True)
class Footprint:
    dtype: str
    parameters: int
    packed_bytes: int  # which workers can share
    rope_bytes: int
    free: int  # of the device's memory, before any weight was read
    step_bytes: int
    groups: tuple[StateGroup, ...]
    limits: Limits
    offload: Offload | None
    has_experts: bool
    experts: range | None  # its own, under expert parallelism
    pool_tokens: Callable[..., int]  # `memory.pool_tokens`, short of the bytes that there are

    @property
    def weight_bytes(self) -> int:
        return self.packed_bytes + self.rope_bytes


def uses_cache(settings: WorkerSettings) -> bool:
    return settings.weight_cache_mode in ("daemon", "client")


def fit(
    settings: WorkerSettings,
    device: torch.device,
    footprint: Footprint,
    *,
    shared: bool,
    resident: bool = False,
) -> Callable[..., int]:
    """Refuses a model that does not fit. Returns `memory.pool_tokens`, short of `working_bytes`.

    Workers divide the cost of `shared` weights. `resident` ones have left the free memory already.
    """
    free, packed = footprint.free, footprint.packed_bytes
    # A launcher that starts the daemon has measured the host's memory before any was taken.
    is_known = (
        device.type == "cpu" and settings.host_memory and settings.weight_cache_mode != "client"
    )
    if uses_cache(settings) and not is_known:  # the daemon may also have made room since
        if device.type == "cpu":
            now, total = host_memory.available(), psutil.virtual_memory().total
            now += resident * packed * settings.layout.ranks_per_node
        else:
            now, total = torch.cuda.mem_get_info(device)
            now += resident * packed
        free = max(free, min(now, total))
    own = packed // (settings.weight_sharers if shared else 1) + footprint.rope_bytes
    pool_tokens = partial(footprint.pool_tokens, free=free, weight_bytes=own)
    pool_tokens()
    return pool_tokens


def context_length_of(settings: WorkerSettings, config: ModelConfig) -> int:
    length = settings.context_length or config.context_length
    if length > config.context_length:
        raise StartupError(
            f"--context-length {length} is more than the model's {config.context_length}"
        )
    return length


def measure(
    settings: WorkerSettings,
    device: torch.device,
    family: Family,
    config: ModelConfig,
    tensors: Tensors,
    shard: Shard,
) -> Footprint:
    """Checks every tensor's name, type and shape, and that the model and its pool fit."""
    free = memory.free_bytes(settings, device)
    footprint = outline(settings, device, family, config, tensors, shard, free=free)
    hopeful = uses_cache(settings)  # until the daemon has been asked
    fit(settings, device, footprint, shared=hopeful, resident=hopeful)
    return footprint


def outline(
    settings: WorkerSettings,
    device: torch.device,
    family: Family,
    config: ModelConfig,
    tensors: Tensors,
    shard: Shard,
    *,
    free: int,
    surveyor: type[Survey] = Survey,
) -> Footprint:
    """`measure`, without asking the device anything, and whether or not the model fits."""
    dtype = (config.dtype or tensors.dtype) if settings.dtype == "auto" else settings.dtype
    if dtype not in FLOAT_BYTES:
        raise StartupError(
            f"the checkpoint's dtype is {dtype!r}; set --dtype to one of {', '.join(FLOAT_BYTES)}"
        )
    survey = surveyor(tensors, shard, config.quantisation)
    model = family.build(config, survey)
    if shard.holders > 1 and not survey.held:
        raise StartupError(f"an EP size of {shard.holders} needs experts, and this model has none")
    groups = model.state_groups(dtype, settings.page_size)
    context_length = context_length_of(settings, config)
    ropes = {rope or config.rope_parameters for rope in survey.ropes}
    rope_values = context_length * sum(rope.width(config.head_dim) for rope in ropes)
    spans = settings.max_running_requests
    limits = Limits(
        settings.chunk_tokens(on_gpu=device.type != "cpu") + spans, spans, context_length
    )
    offload = plan_offload(config, groups, settings, limits)
    pool_tokens = partial(
        memory.pool_tokens,
        settings,
        device,
        groups=[group.on_one_of(shard.size) for group in groups],
        context_length=context_length,
        offload=offload,
        dtype=dtype,
        host_free=settings.host_memory or host_memory.available(),
    )
    return Footprint(
        dtype=dtype,
        parameters=survey.parameters,
        packed_bytes=survey.packed_bytes(dtype),
        rope_bytes=rope_values * DTYPE_BYTES["float32"],
        free=free,
        step_bytes=survey.step_bytes(dtype, model.lookup_parameters),
        groups=groups,
        limits=limits,
        offload=offload,
        has_experts=bool(survey.held),
        experts=survey.held if shard.holders > 1 else None,
        pool_tokens=pool_tokens,
    )
