"""The operations of a forward pass. They only queue work, so a graph can hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels import operands
from baton.kernels.collectives import Collectives
from baton.kernels.cuda import (
    compressor,
    convolution,
    elementwise,
    experts,
    fp8,
    hyper,
    indexer,
    latent,
    packing,
    paged,
    recurrent,
    rows,
)
from baton.kernels.cuda.contexts import Attend
from baton.kernels.cuda.hot.pool import CudaColdPool
from baton.kernels.cuda.hot.step import ColdStep
from baton.kernels.cuda.inputs import Inputs
from baton.kernels.cuda.places import Rows, Table
from baton.kernels.cuda.pool import CudaPool
from baton.kernels.cuda.rope import rotate_and_store
from baton.kernels.cuda.rotary import rotate
from baton.kernels.cuda.survey import is_dense
from baton.kernels.interface import KvPool, Source
from baton.kernels.operands import SWIGLU, Attention, Glu, Norm, Place, Recurrence


@dataclass(frozen=True)
class Matrix:
    weight: Tensor | fp8.Paired  # [outputs, inputs]
    bias: Tensor | None


@dataclass(frozen=True)
class Workspace:
    """For an indexer's scores and the parts of split contexts. Operations take turns with it."""

    memory: Tensor  # float32
    context_length: int  # the longest for which it has room


@dataclass(frozen=True)
class CudaStep:
    """Activations are contiguous, and of the weights' type unless `logits` made them."""

    tokens: Tensor
    inputs: Inputs
    attends: Mapping[int, Attend]  # by group
    workspace: Workspace
    ranks: Collectives | None
    cold: ColdStep | None = None

    def embed(self, table: Matrix, *, first: int | None = None) -> Tensor:
        assert isinstance(table.weight, Tensor)
        return rows.embed(self.tokens, table.weight, first or 0)

    def linear(
        self, x: Tensor, weight: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = rows.normalise(x, norm)
        matrix = weight.weight
        if isinstance(matrix, fp8.Paired):
            if len(x) <= fp8.MOST_ROWS:
                return fp8.product(x, matrix, weight.bias, residual)
            matrix = fp8.widen(matrix, x.dtype)
        if residual is None:
            return functional.linear(x, matrix, weight.bias)
        residual.addmm_(x, matrix.T)
        return residual if weight.bias is None else residual.add_(weight.bias)

    def swiglu(
        self, x: Tensor, weight: Matrix, *, norm: Norm | None = None, glu: Glu = SWIGLU
    ) -> Tensor:
        if glu != SWIGLU:
            return elementwise.glu(self.linear(x, weight, norm=norm), glu)
        return rows.swiglu(self.linear(x, weight, norm=norm))

    def headwise(self, x: Tensor, weight: Matrix) -> Tensor:
        assert isinstance(weight.weight, Tensor)
        heads, outputs, inputs = weight.weight.shape
        out = x.new_empty(len(x), heads, outputs)
        # cuBLAS takes both layouts by their strides, so nothing is copied.
        by_head = x.view(len(x), heads, inputs).transpose(0, 1)
        torch.bmm(by_head, weight.weight.mT, out=out.transpose(0, 1))
        return out.flatten(1)

    def split(self, x: Tensor, widths: Sequence[int], *, heads: int = 1) -> Sequence[Tensor]:
        return elementwise.split(x, widths, heads)

    def join(self, parts: Sequence[Tensor], *, heads: int = 1) -> Tensor:
        return elementwise.join(parts, heads)

    def normalise(
        self, x: Tensor, norm: Norm, *, heads: int = 1, residual: Tensor | None = None
    ) -> Tensor:
        return elementwise.normalise(x, norm, heads, residual)

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        return elementwise.layer_norm(x, norm, bias)

    def scale(self, x: Tensor, factor: float, *, residual: Tensor | None = None) -> Tensor:
        return elementwise.scale(x, factor, residual)

    def gate(self, x: Tensor, gate: Tensor, activation: operands.Activation) -> Tensor:
        return elementwise.gate(x, gate, activation)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return elementwise.soft_cap(logits, cap)

    def rotate(self, x: Tensor, rotary: operands.Rotary) -> Tensor:
        return rotate(x, self.inputs.rows.positions, rotary)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        router: operands.Router,
        weight: experts.Experts,
        *,
        glu: Glu = SWIGLU,
        residual: Tensor | None = None,
    ) -> Tensor:
        where = self.inputs.rows.positions, self.ranks
        return experts.apply(x, logits, self.tokens, router, weight, glu, residual, *where)

    def attention(self, qkv: Tensor, layer: Attention, pool: KvPool) -> Tensor:
        positions, cold = self.inputs.rows.positions, self._cold(pool)
        if cold:
            cache, slots = cold.slots_to_write(layer.layer)
        else:
            cache, slots = _ours(pool).layers[layer.layer], self.inputs.slots[layer.group]

        def attend(q: Tensor, stored: Tensor) -> Tensor:
            return (
                cold.attend(layer, q, stored) if cold else self.attends[layer.group](stored, cache)
            )

        if not (codec := _ours(pool).group.packing):
            q = rotate_and_store(qkv, positions, slots, layer, cache)
            return attend(q, q).flatten(1)
        assert layer.scales
        kv = qkv.new_empty(len(qkv), 2, layer.kv_heads, 1, layer.head_dim)  # a page for each row
        q = rotate_and_store(qkv, positions, None, layer, kv)
        packing.store_heads(kv, slots, layer.scales, cache, codec)
        attended = attend(q, packing.transform(q, codec, layer.scales.keys, inverse=False))
        return packing.transform(attended, codec, layer.scales.values, inverse=True).flatten(1)

    def convolve(self, x: Tensor, layer: operands.Convolution, pool: KvPool) -> Tensor:
        return convolution.convolve(x, layer, *self._state(layer.state, pool))

    def mamba(
        self, kq: Tensor, x: Tensor, dt: Tensor, layer: Recurrence, skip: Tensor, pool: KvPool
    ) -> Tensor:
        return recurrent.mamba(kq, x, dt, layer, skip, *self._state(layer.state, pool))

    def gated_delta(
        self, qk: Tensor, v: Tensor, ba: Tensor, layer: Recurrence, pool: KvPool
    ) -> Tensor:
        return recurrent.gated_delta(qk, v, ba, layer, *self._state(layer.state, pool))

    def store(self, x: Tensor, place: Place, pool: KvPool) -> None:
        target = self._target(place, pool)
        (packing.store_rows if target.codec else paged.store)(x, self.inputs.rows, target)

    def compress(self, layer: operands.Compressor, source: KvPool, target: KvPool) -> None:
        sides = self._paged(layer.source, source), self._target(layer.target, target)
        compressor.compress(self.inputs.rows, layer, *sides)

    def select(self, q: Tensor, weights: Tensor, layer: operands.Indexer, pool: KvPool) -> Tensor:
        keys, room = self._paged(layer.keys, pool), self.workspace
        return indexer.select(
            q, weights, self.inputs.rows, layer, keys, room.context_length, room.memory
        )

    def attend_latent(
        self, q: Tensor, layer: operands.LatentAttention, sources: Sequence[Source]
    ) -> Tensor:
        keys, where = [], self.inputs.rows
        for each in sources:
            if not (cold := self._cold(each.pool)):
                own = latent.Keys(self._paged(each.place, each.pool), each.window, each.selection)
            elif each.selection is None:
                own, where = cold.latent_pages(each.place.layer, q, layer.scale, where)
            else:
                own = cold.latent_rows(each.place.layer, each.selection, where)
            keys.append(own)
        planned = self.attends.get(sources[0].place.group)
        if planned and is_dense(layer, sources):
            return planned(q.view(len(q), layer.heads, -1), keys[0].paged.memory).flatten(1)
        if codec := keys[0].paged.codec:
            q = packing.transform(q, codec, inverse=False)
        attended = latent.attend(q, where, layer, keys, self.workspace.memory)
        return packing.transform(attended, codec, inverse=True) if codec else attended

    def hyper_read(self, streams: Tensor, mix: Tensor, layer: operands.Hyper) -> Tensor:
        return hyper.read(streams, mix, layer)

    def hyper_write(self, streams: Tensor, mix: Tensor, x: Tensor, layer: operands.Hyper) -> Tensor:
        return hyper.write(streams, mix, x, layer)

    def output_rows(self, x: Tensor) -> Tensor:
        return x if self.inputs.outputs is None else x.index_select(0, self.inputs.outputs)

    def logits(self, x: Tensor, weight: Matrix, *, norm: Norm | None = None) -> Tensor:
        x = rows.normalise(x, norm)
        if isinstance(weight.weight, fp8.Paired):
            return fp8.product(x, weight.weight, weight.bias, dtype=torch.float32)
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

    def _state(self, place: Place, pool: KvPool) -> tuple[Rows, Table, Tensor]:
        return self.inputs.rows, self.inputs.states[place.group], _ours(pool).layers[place.layer]

    def _cold(self, pool: KvPool) -> ColdStep | None:
        return self.cold if isinstance(pool, CudaColdPool) else None

    def _target(self, place: Place, pool: KvPool) -> paged.Paged:
        cold = self._cold(pool)
        return cold.rows_to_write(place.layer) if cold else self._paged(place, pool)

    def _paged(self, place: Place, pool: KvPool) -> paged.Paged:
        ours, origins = _ours(pool), self.inputs.origins[place.group]
        layout = ours.group.stride, ours.group.packing
        return paged.Paged(ours.layers[place.layer], origins, self.inputs.pages, *layout)


def _ours(pool: KvPool) -> CudaPool:
    assert isinstance(pool, CudaPool)
    return pool
