"""The `Backend` that runs on compiled CPU kernels."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from baton.cache.groups import FLOAT_BYTES, StateGroup
from baton.cache.host_pool import HostPool
from baton.cache.offload import Offload
from baton.kernels.collectives import Collectives
from baton.kernels.cpu import weights
from baton.kernels.cpu.checksum import checksums
from baton.kernels.cpu.cold import CpuColdPool
from baton.kernels.cpu.cores import CoreBoard, usable_cores
from baton.kernels.cpu.isa import SSE2, Isa, Target, host_machine, supported, unused_instructions
from baton.kernels.cpu.library import Library
from baton.kernels.cpu.memory import Arena
from baton.kernels.cpu.pool import CpuPool, PackedPool, Pools, RowPool
from baton.kernels.cpu.program import Program, Recorder
from baton.kernels.cpu.team import Team
from baton.kernels.fp8 import Weight
from baton.kernels.host_copies import PlainCopies
from baton.kernels.interface import Batch, KvPool, Limits, Step
from baton_proto.errors import StartupError

log = logging.getLogger(__name__)


def choose_target(dtype: torch.dtype, isa: Isa | str | None = None) -> Target:
    """The named instruction set, or else the fastest that this processor has."""
    choices = {choice.name: choice for choice in supported()}
    if not choices:
        raise StartupError(f"There are no CPU kernels for {host_machine()} processors.")
    name = isa.name if isinstance(isa, Isa) else isa or next(iter(choices))
    if name not in choices:
        raise StartupError(f"This processor cannot run {name}. It has {', '.join(choices)}.")
    target = Target(choices[name], str(dtype).removeprefix("torch."))
    if target.dtype not in FLOAT_BYTES or target == Target(SSE2, "float16"):
        raise StartupError(
            f"The {name} kernels cannot use {target.dtype}. Use bfloat16 or float32."
        )
    return target


class CpuBackend:
    """Compiles nothing and starts no thread until a pool or a program needs it."""

    def __init__(
        self,
        dtype: torch.dtype,
        *,
        threads: int | None = None,
        board: CoreBoard | None = None,
        isa: Isa | str | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise StartupError(f"The CPU kernels need at least one thread, not {threads}.")
        self.dtype = dtype
        self.device = torch.device("cpu")
        self.threads = threads or usable_cores()
        self._target = choose_target(dtype, isa)
        self._board = board
        self._arena = Arena()
        if self._target.isa == SSE2 and isa is None:
            log.warning("This processor has no AVX2, so the CPU kernels will be slow")
        if isa is None and dtype == torch.bfloat16 and (reason := unused_instructions()):
            log.warning(reason)

    @property
    def description(self) -> str:
        return f"cpu ({self._target.isa.name}, {self.threads} thread{'s' * (self.threads > 1)})"

    @property
    def weight_layout(self) -> str:
        return f"cpu {self._target.isa.name}"

    def pack(self, weight: Weight, bias: Tensor | None = None) -> weights.Matrix:
        return weights.pack(self._target, self._arena, (weight,), None if bias is None else (bias,))

    def pack_gated(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None
    ) -> weights.Matrix:
        return weights.pack(self._target, self._arena, (gate, up), biases)

    def pack_heads(self, weight: Tensor) -> weights.Heads:
        return weights.pack_heads(self._target, self._arena, weight)

    def pack_experts(
        self, count: int, experts: Iterable[tuple[Weight, Weight, Weight]]
    ) -> list[weights.Expert]:
        return weights.pack_experts(self._target, self._arena, experts)

    def pool(self, group: StateGroup, pages: int) -> Pools:
        if group.parts != ("k", "v"):
            return RowPool(group, pages)
        return (PackedPool if group.codec else CpuPool)(self._target, self._library, group, pages)

    def cold_pool(self, group: StateGroup, pages: int, offload: Offload, spans: int) -> CpuColdPool:
        return CpuColdPool(self.pool, group, pages, offload, spans, self.dtype)

    def host_copies(
        self, pools: Sequence[KvPool], host: HostPool, heads: Sequence[range]
    ) -> PlainCopies:
        return PlainCopies(pools, host, heads)

    def checksums(self, rows: Tensor) -> Tensor:
        return checksums(self._library, rows)

    def compile(
        self, forward: Callable[[Step], Tensor], limits: Limits, ranks: Collectives | None = None
    ) -> Callable[[Batch], Tensor]:
        return Program(self._team, Recorder(self._target, self.threads, limits, ranks), forward)

    @cached_property
    def _library(self) -> Library:
        return Library(self._target)

    @cached_property
    def _team(self) -> Team:
        return Team(self._library, self.threads, self._board)
