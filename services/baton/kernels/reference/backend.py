"""The `KernelBackend` of the reference kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.cache.host.pool import HostPool
from baton.cache.spec import KVCacheGroup
from baton.distributed.collectives import Collectives
from baton.hisparse.config import HiSparseConfig
from baton.kernels import checksum
from baton.kernels.host_copier import GenericHostCopier
from baton.kernels.idle import run_idle_forward
from baton.kernels.interface import (
    BatchLimits,
    ExpertWeights,
    ForwardBatch,
    HiSparsePool,
    KVPool,
    Ops,
)
from baton.kernels.quantized import QuantizedWeight, Weight
from baton.kernels.reference.ops import ReferenceExpert, ReferenceLinearWeight, ReferenceOps
from baton.kernels.reference.pool import ReferencePool
from baton_common.errors import StartupError


@dataclass(frozen=True)
class ReferenceBackend:
    """A backend that keeps weights in their original layout, and runs each operation eagerly."""

    device: torch.device
    dtype: torch.dtype

    weight_layout = "reference"
    checksums = staticmethod(checksum.checksums)

    @property
    def kernel_outcomes(self) -> dict[tuple[str, str, str], int]:
        return {}

    @property
    def description(self) -> str:
        return f"reference (torch on {self.device})"

    def pack(self, weight: Weight, bias: Tensor | None = None) -> ReferenceLinearWeight:
        # The tensors are copied, so that nothing keeps a checkpoint's file mapped.
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        if isinstance(weight, QuantizedWeight):
            return ReferenceLinearWeight(weight.copy_to(self.device), bias)
        return ReferenceLinearWeight(weight.to(self.device, self.dtype, copy=True), bias)

    def pack_gated(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None
    ) -> tuple[ReferenceLinearWeight, ReferenceLinearWeight]:
        gate_bias, up_bias = biases or (None, None)
        return self.pack(gate, gate_bias), self.pack(up, up_bias)

    pack_heads = pack

    def pack_experts(
        self, num_experts: int, experts: Iterable[ExpertWeights]
    ) -> list[ReferenceExpert]:
        def pack(expert: ExpertWeights) -> ReferenceExpert:
            gate_bias, up_bias, down_bias = expert.biases or (None, None, None)
            gate = None if expert.gate is None else self.pack(expert.gate, gate_bias)
            return gate, self.pack(expert.up, up_bias), self.pack(expert.down, down_bias)

        return list(map(pack, experts))

    def create_pool(self, group: KVCacheGroup, num_pages: int) -> ReferencePool:
        return ReferencePool(group, num_pages, self.device)

    def create_row_buffer(self, num_rows: int, features: int) -> Tensor:
        return torch.zeros(num_rows, features, device=self.device)

    def create_hisparse_pool(
        self, group: KVCacheGroup, num_pages: int, config: HiSparseConfig, max_num_spans: int
    ) -> HiSparsePool:
        raise StartupError("--enable-hisparse needs --kernel-backend cpu or cuda, not reference")

    def create_host_copier(
        self, pools: Sequence[KVPool], host_pool: HostPool, heads: Sequence[range]
    ) -> GenericHostCopier:
        return GenericHostCopier(pools, host_pool, heads)

    def compile(
        self,
        forward: Callable[[Ops], Tensor],
        limits: BatchLimits,
        collectives: Collectives | None = None,
    ) -> Callable[[ForwardBatch], Tensor]:
        # On a CPU without native instructions, torch's 16-bit matmuls are ten times slower.
        matmul_dtype = torch.float32 if self.device.type == "cpu" else self.dtype

        def run(batch: ForwardBatch) -> Tensor:
            ops = ReferenceOps(batch, matmul_dtype, collectives)
            if len(batch.seq_lens):
                return forward(ops)
            return run_idle_forward(forward, ops.moe, batch.input_ids.float())

        return run
