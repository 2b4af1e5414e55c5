"""The operations of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels import operands
from baton.kernels.collectives import Collectives, dispatch_of
from baton.kernels.dispatch import Routed
from baton.kernels.fp8 import Weight, widened
from baton.kernels.interface import Batch, Ints, KvPool, Source
from baton.kernels.operands import SWIGLU, Attention, Glu, Norm, Place, Recurrence, Rotary
from baton.kernels.reference import latent, recurrent, rows
from baton.kernels.reference.pool import contexts


@dataclass(frozen=True)
class Matrix:
    weight: Weight  # [outputs, inputs], in the backend's dtype or FP8
    bias: Tensor | None  # float32


Expert = tuple[tuple[Matrix, Matrix], Matrix]  # its gate and up, and its down


class ReferenceStep:
    """Activations are float32. Only the operands of large products are in `product_dtype`."""

    def __init__(self, batch: Batch, product_dtype: torch.dtype, ranks: Collectives | None) -> None:
        self._ranks = ranks
        self._batch = batch
        self._product_dtype = product_dtype
        # A span ends where its context does, so its rows lie this far from their positions.
        shifts = np.repeat(batch.lengths - batch.row_starts[1:], np.diff(batch.row_starts))
        self._positions = self._to_device(np.arange(len(shifts), dtype=np.int32) + shifts)

    def embed(self, table: Matrix, *, first: int | None = None) -> Tensor:
        assert isinstance(table.weight, Tensor)
        if first is None:
            return table.weight.index_select(0, self._batch.tokens).float()
        wanted = self._batch.tokens - first
        held = wanted.clamp(0, len(table.weight) - 1)
        return table.weight.index_select(0, held).float() * (held == wanted).unsqueeze(1)

    def linear(
        self, x: Tensor, weight: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = rows.normalise(x, norm).to(self._product_dtype)
        y = functional.linear(x, widened(weight.weight).to(self._product_dtype)).float()
        if weight.bias is not None:
            y = y + weight.bias
        return y if residual is None else y + residual

    def swiglu(
        self,
        x: Tensor,
        weight: tuple[Matrix, Matrix],
        *,
        norm: Norm | None = None,
        glu: Glu = SWIGLU,
    ) -> Tensor:
        x = rows.normalise(x, norm)
        gate, up = weight
        return rows.gated(self.linear(x, gate), self.linear(x, up), glu)

    def headwise(self, x: Tensor, weight: Matrix) -> Tensor:
        matrices = widened(weight.weight).to(self._product_dtype)
        heads = torch.unflatten(x, 1, (len(matrices), -1)).to(self._product_dtype)
        return torch.einsum("rhi,hoi->rho", heads, matrices).flatten(1).float()

    def split(self, x: Tensor, widths: Sequence[int], *, heads: int = 1) -> Sequence[Tensor]:
        parts = torch.split(torch.unflatten(x, 1, (heads, -1)), list(widths), dim=2)
        return [part.flatten(1).clone() for part in parts]

    def join(self, parts: Sequence[Tensor], *, heads: int = 1) -> Tensor:
        by_head = [torch.unflatten(part, 1, (heads, -1)) for part in parts]
        return torch.cat(by_head, dim=2).flatten(1)

    def normalise(
        self, x: Tensor, norm: Norm, *, heads: int = 1, residual: Tensor | None = None
    ) -> Tensor:
        return self.scale(rows.normalise(x, norm, heads), 1, residual=residual)

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        return rows.normalise(x - x.mean(-1, keepdim=True), norm) + bias

    def scale(self, x: Tensor, factor: float, *, residual: Tensor | None = None) -> Tensor:
        return factor * x if residual is None else residual + factor * x

    def gate(self, x: Tensor, gate: Tensor, activation: operands.Activation) -> Tensor:
        return x * rows.ACTIVATIONS[activation](gate)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(logits / cap)

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        return rows.rotate(x, self._positions, rotary)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        router: operands.Router,
        weight: Sequence[Expert],
        *,
        glu: Glu = SWIGLU,
        residual: Tensor | None = None,
    ) -> Tensor:
        chosen, weights = rows.route(logits, self._batch.tokens, router)
        if not router.held:
            return self._mixture(Routed(x, chosen, weights), weight, glu, residual)
        dispatch = dispatch_of(self._ranks)
        guests = dispatch.send(Routed(x, chosen, weights), router.held)
        results = self._mixture(guests._replace(chosen=dispatch.claim(guests.chosen)), weight, glu)
        return dispatch.collect(results, router.held, residual)

    def attention(self, qkv: Tensor, layer: Attention, pool: KvPool) -> Tensor:
        def prepare(x: Tensor, norm: Norm | None) -> Tensor:
            x = self.rotate(rows.normalise(x, norm).flatten(1), Rotary(layer.rope, layer.head_dim))
            return torch.unflatten(x, 1, (-1, layer.head_dim)).transpose(0, 1)

        sizes = [layer.heads, layer.kv_heads, layer.kv_heads]
        q, k, v = torch.split(torch.unflatten(qkv, 1, (-1, layer.head_dim)), sizes, dim=1)
        q = prepare(q, layer.q_norm).to(self._product_dtype)  # [heads, rows, head_dim]
        fresh = torch.stack([prepare(k, layer.k_norm), v.transpose(0, 1)], dim=1)
        scales = fresh.new_ones(())
        if layer.scales:
            scales = torch.stack([layer.scales.keys, layer.scales.values], dim=1)[:, :, None]

        # All writes come first: a span may read pages that another span of this batch fills.
        spans = list(contexts(self._batch, Place(layer.group, layer.layer), pool))
        for span in spans:
            span.write(span.positions, fresh[:, :, span.rows] / scales)
        outputs = []
        for span in spans:
            seen, visible = span.visible(layer.window)
            keys, values = (span.read(seen) * scales).to(self._product_dtype).unbind(1)
            attended = functional.scaled_dot_product_attention(
                q[None, :, span.rows],
                keys[None],
                values[None],
                attn_mask=visible,
                scale=layer.scale,
                enable_gqa=True,
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs).float()

    def convolve(self, x: Tensor, layer: operands.Convolution, pool: KvPool) -> Tensor:
        return recurrent.convolve(x, layer, contexts(self._batch, layer.state, pool))

    def mamba(
        self, kq: Tensor, x: Tensor, dt: Tensor, layer: Recurrence, skip: Tensor, pool: KvPool
    ) -> Tensor:
        return recurrent.mamba(kq, x, dt, layer, skip, contexts(self._batch, layer.state, pool))

    def gated_delta(
        self, qk: Tensor, v: Tensor, ba: Tensor, layer: Recurrence, pool: KvPool
    ) -> Tensor:
        return recurrent.gated_delta(qk, v, ba, layer, contexts(self._batch, layer.state, pool))

    def store(self, x: Tensor, place: Place, pool: KvPool) -> None:
        for span in contexts(self._batch, place, pool):
            span.write(span.positions, x[None, None, span.rows])

    def compress(self, layer: operands.Compressor, source: KvPool, target: KvPool) -> None:
        latent.compress(self._batch, layer, source, target)

    def select(
        self, q: Tensor, weights: Tensor, layer: operands.Indexer, pool: KvPool
    ) -> list[Tensor]:
        return latent.select(self._batch, q, weights, layer, pool)

    def attend_latent(
        self, q: Tensor, layer: operands.LatentAttention, sources: Sequence[Source]
    ) -> Tensor:
        return latent.attend(self._batch, q, layer, sources)

    def hyper_read(self, streams: Tensor, mix: Tensor, layer: operands.Hyper) -> Tensor:
        return rows.hyper_read(streams, mix, layer)

    def hyper_write(self, streams: Tensor, mix: Tensor, x: Tensor, layer: operands.Hyper) -> Tensor:
        return rows.hyper_write(streams, mix, x, layer)

    def output_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._to_device(self._batch.output_rows))

    def logits(self, x: Tensor, weight: Matrix, *, norm: Norm | None = None) -> Tensor:
        return self.linear(x, weight, norm=norm)

    def all_reduce(self, x: Tensor) -> Tensor:
        assert self._ranks
        return self._ranks.all_reduce(x)

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        assert self._ranks
        return self._ranks.all_gather(x, features)

    def _mixture(
        self, routed: Routed, weight: Sequence[Expert], glu: Glu, residual: Tensor | None = None
    ) -> Tensor:
        x, chosen, weights = routed
        out = torch.zeros_like(x) if residual is None else residual
        for expert, (gate_up, down) in enumerate(weight):
            row, turn = torch.where(chosen == expert)
            if len(row):
                y = self.linear(self.swiglu(x[row], gate_up, glu=glu), down)
                out = out.index_add(0, row, y * weights[row, turn, None])
        return out

    def _to_device(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self._batch.tokens.device)
