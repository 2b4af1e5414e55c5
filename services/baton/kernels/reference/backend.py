"""The `Backend` that keeps weights as they come, and runs each operation when it is called."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.cache.groups import StateGroup
from baton.cache.host_pool import HostPool
from baton.cache.offload import Offload
from baton.kernels import checksum
from baton.kernels.collectives import Collectives
from baton.kernels.fp8 import Fp8, Weight
from baton.kernels.host_copies import PlainCopies
from baton.kernels.idle import serve_experts
from baton.kernels.interface import Batch, ColdPool, KvPool, Limits, Step
from baton.kernels.reference.pool import ReferencePool
from baton.kernels.reference.step import Expert, Matrix, ReferenceStep
from baton_proto.errors import StartupError


@dataclass(frozen=True)
class ReferenceBackend:
    device: torch.device
    dtype: torch.dtype

    @property
    def description(self) -> str:
        return f"reference (torch on {self.device})"

    @property
    def weight_layout(self) -> str:
        return "reference"

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        # Copied, so that nothing keeps a checkpoint's file mapped.
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        if isinstance(weight, Fp8):
            return Matrix(weight.copy_to(self.device), bias)
        return Matrix(weight.to(self.device, self.dtype, copy=True), bias)

    def pack_gated(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Matrix, Matrix]:
        gate_bias, up_bias = biases or (None, None)
        return self.pack(gate, gate_bias), self.pack(up, up_bias)

    def pack_heads(self, weight: Tensor) -> Matrix:
        return self.pack(weight)

    def pack_experts(
        self, count: int, experts: Iterable[tuple[Weight, Weight, Weight]]
    ) -> list[Expert]:
        return [(self.pack_gated(gate, up), self.pack(down)) for gate, up, down in experts]

    def pool(self, group: StateGroup, pages: int) -> ReferencePool:
        return ReferencePool(group, pages, self.device)

    def cold_pool(self, group: StateGroup, pages: int, offload: Offload, spans: int) -> ColdPool:
        raise StartupError("--enable-hisparse needs the cpu or cuda kernels, not the reference")

    def host_copies(
        self, pools: Sequence[KvPool], host: HostPool, heads: Sequence[range]
    ) -> PlainCopies:
        return PlainCopies(pools, host, heads)

    def checksums(self, rows: Tensor) -> Tensor:
        return checksum.checksums(rows)

    def compile(
        self, forward: Callable[[Step], Tensor], limits: Limits, ranks: Collectives | None = None
    ) -> Callable[[Batch], Tensor]:
        # Without native instructions, torch's 16-bit products are ten times slower on a CPU.
        product_dtype = torch.float32 if self.device.type == "cpu" else self.dtype

        def run(batch: Batch) -> Tensor:
            step = ReferenceStep(batch, product_dtype, ranks)
            if len(batch.lengths):
                return forward(step)
            return serve_experts(forward, step.experts, batch.tokens.float())

        return run
