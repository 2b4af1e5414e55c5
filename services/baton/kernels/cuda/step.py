"""The operations of a forward pass. They only queue work, so a graph can hold them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.collectives import Collectives
from baton.kernels.cuda import rows
from baton.kernels.cuda.contexts import Attend
from baton.kernels.cuda.pool import CudaPool
from baton.kernels.cuda.rope import rotate_and_store
from baton.kernels.interface import Attention, KvPool, Norm


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


@dataclass(frozen=True)
class GroupInputs:
    positions: Tensor  # [rows]
    slots: Tensor  # [rows], negative for padding
    attend: Attend


@dataclass(frozen=True)
class CudaStep:
    """Activations are contiguous, and of the weights' type."""

    tokens: Tensor
    groups: Mapping[int, GroupInputs]
    outputs: Tensor | None  # the rows whose logits are wanted, unless that is all of them
    ranks: Collectives | None

    def embed(self, table: Matrix, *, first: int | None = None) -> Tensor:
        return rows.embed(self.tokens, table.weight, first or 0)

    def linear(
        self, x: Tensor, weight: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = rows.normalise(x, norm)
        if residual is None:
            return functional.linear(x, weight.weight, weight.bias)
        residual.addmm_(x, weight.weight.T)
        return residual if weight.bias is None else residual.add_(weight.bias)

    def swiglu(self, x: Tensor, weight: Matrix, *, norm: Norm | None = None) -> Tensor:
        return rows.swiglu(self.linear(x, weight, norm=norm))

    def attention(self, qkv: Tensor, layer: Attention, pool: KvPool) -> Tensor:
        assert isinstance(pool, CudaPool)
        group, cache = self.groups[layer.group], pool.layers[layer.layer]
        q = rotate_and_store(qkv, group.positions, group.slots, layer, cache)
        return group.attend(q, cache).flatten(1)

    def output_rows(self, x: Tensor) -> Tensor:
        return x if self.outputs is None else x.index_select(0, self.outputs)

    def logits(self, x: Tensor, weight: Matrix, *, norm: Norm) -> Tensor:
        x = rows.normalise(x, norm)
        if not len(x):
            return x.new_empty(0, len(weight.weight), dtype=torch.float32)
        if not x.is_cpu and x.dtype != torch.float32:  # a CPU lacks this product
            logits = torch.mm(x, weight.weight.T, out_dtype=torch.float32)
        else:
            logits = torch.mm(x.float(), weight.weight.T.float())
        return logits if weight.bias is None else logits.add_(weight.bias)

    def all_reduce(self, x: Tensor) -> Tensor:
        assert self.ranks
        return self.ranks.all_reduce(x)

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        assert self.ranks
        return self.ranks.all_gather(x, features)
