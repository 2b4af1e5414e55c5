"""The `KernelBackend` that runs a model on compiled CPU kernels."""

import logging
import platform
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from baton.cache.host.pool import HostPool
from baton.cache.spec import FLOAT_BYTES, KVCacheGroup
from baton.distributed.collectives import Collectives
from baton.hisparse.config import HiSparseConfig
from baton.kernels.checksum import WEIGHT_MASK, WEIGHT_MULTIPLIER, as_words
from baton.kernels.cpu.cores import BusyWorkers, usable_cores
from baton.kernels.cpu.isa import SSE2, CompileTarget, Isa, bf16_slowdown_warning, supported_isas
from baton.kernels.cpu.ops.attention.pool import AttentionPool
from baton.kernels.cpu.ops.checksum.args import ChecksumArgs
from baton.kernels.cpu.ops.hisparse.pool import CpuHiSparsePool
from baton.kernels.cpu.runtime.library import KernelLibrary
from baton.kernels.cpu.runtime.memory import Arena
from baton.kernels.cpu.runtime.pool import CpuPool, RowPool
from baton.kernels.cpu.runtime.program import CpuOps, Program
from baton.kernels.cpu.runtime.threads.pool import CpuThreadPool
from baton.kernels.cpu.weights import PackedExpert, PackedHeads, PackedMatrix, pack_matrix
from baton.kernels.host_copier import GenericHostCopier
from baton.kernels.interface import BatchLimits, ExpertWeights, ForwardBatch, KVPool, Ops
from baton.kernels.quantized import Weight
from baton_common.errors import StartupError

log = logging.getLogger(__name__)


def choose_target(dtype: torch.dtype, isa: Isa | str | None = None) -> CompileTarget:
    """Returns the target for the given instruction set, or else for this processor's fastest."""
    choices = {choice.name: choice for choice in supported_isas()}
    if not choices:
        raise StartupError(f"There are no CPU kernels for {platform.machine()} processors.")
    name = isa.name if isinstance(isa, Isa) else isa or next(iter(choices))
    if name not in choices:
        raise StartupError(f"This processor cannot run {name}. It has {', '.join(choices)}.")
    target = CompileTarget(choices[name], str(dtype).removeprefix("torch."))
    if target.dtype not in FLOAT_BYTES or target == CompileTarget(SSE2, "float16"):
        raise StartupError(
            f"The {name} kernels cannot use {target.dtype}. Use bfloat16 or float32."
        )
    return target


class CpuBackend:
    """The CPU's `KernelBackend`, which documents the methods.

    It compiles nothing and starts no thread until a pool or a program needs it.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        *,
        threads: int | None = None,
        busy_workers: BusyWorkers | None = None,
        isa: Isa | str | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise StartupError(f"The CPU kernels need at least one thread, not {threads}.")
        self.dtype = dtype
        self.device = torch.device("cpu")
        self.threads = threads or usable_cores()
        self._target = choose_target(dtype, isa)
        self._busy_workers = busy_workers
        self._arena = Arena()
        if self._target.isa == SSE2 and isa is None:
            log.warning("This processor has no AVX2, so the CPU kernels will be slow")
        if isa is None and dtype == torch.bfloat16 and (warning := bf16_slowdown_warning()):
            log.warning(warning)

    @property
    def kernel_outcomes(self) -> dict[tuple[str, str, str], int]:
        return {}

    @property
    def description(self) -> str:
        return f"cpu ({self._target.isa.name}, {self.threads} thread{'s' * (self.threads > 1)})"

    @property
    def weight_layout(self) -> str:
        return f"cpu {self._target.isa.name}"

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PackedMatrix:
        return pack_matrix(self._target, self._arena, (weight,), None if bias is None else (bias,))

    def pack_gated(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None
    ) -> PackedMatrix:
        return pack_matrix(self._target, self._arena, (gate, up), biases)

    def pack_heads(self, weight: Tensor) -> PackedHeads:
        num_heads, out_features, _ = weight.shape
        padding = 0, 0, 0, -out_features % self._target.panel_width
        stacked = torch.nn.functional.pad(weight, padding).flatten(0, 1)
        return PackedHeads(self.pack(stacked), num_heads, out_features)

    def pack_experts(
        self, num_experts: int, experts: Iterable[ExpertWeights]
    ) -> list[PackedExpert]:
        def pack(expert: ExpertWeights) -> PackedExpert:
            gate_bias, up_bias, down_bias = expert.biases or (None, None, None)
            if expert.gate is None:
                return self.pack(expert.up, up_bias), self.pack(expert.down, down_bias)
            biases = None if gate_bias is None or up_bias is None else (gate_bias, up_bias)
            return self.pack_gated(expert.gate, expert.up, biases), self.pack(
                expert.down, down_bias
            )

        return list(map(pack, experts))

    def create_pool(self, group: KVCacheGroup, num_pages: int) -> CpuPool:
        if group.parts == ("k", "v"):
            return AttentionPool(self._library, group, num_pages)
        return RowPool(group, num_pages)

    def create_row_buffer(self, num_rows: int, features: int) -> Tensor:
        return self._arena.zeros(num_rows, features)

    def create_hisparse_pool(
        self, group: KVCacheGroup, num_pages: int, config: HiSparseConfig, max_num_spans: int
    ) -> CpuHiSparsePool:
        return CpuHiSparsePool(
            self.create_pool, group, num_pages, config, max_num_spans, self.dtype
        )

    def create_host_copier(
        self, pools: Sequence[KVPool], host_pool: HostPool, heads: Sequence[range]
    ) -> GenericHostCopier:
        return GenericHostCopier(pools, host_pool, heads)

    def checksums(self, rows: Tensor) -> Tensor:
        words, out = as_words(rows).contiguous(), torch.empty(len(rows), dtype=torch.int64)
        op = ChecksumArgs(
            words=words.data_ptr(),
            num_heads=len(out),
            num_words=words.shape[1],
            multiplier=WEIGHT_MULTIPLIER,
            mask=WEIGHT_MASK,
            out=out.data_ptr(),
        )
        self._library.run(op)
        return out

    def compile(
        self,
        forward: Callable[[Ops], Tensor],
        limits: BatchLimits,
        collectives: Collectives | None = None,
    ) -> Callable[[ForwardBatch], Tensor]:
        tape = CpuOps(self._target, self.threads, limits, collectives)
        return Program(self._thread_pool, tape, forward)

    @cached_property
    def _library(self) -> KernelLibrary:
        return KernelLibrary(self._target)

    @cached_property
    def _thread_pool(self) -> CpuThreadPool:
        return CpuThreadPool(self._library, self.threads, self._busy_workers)
