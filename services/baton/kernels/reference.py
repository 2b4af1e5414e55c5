"""The backend in plain torch: it runs on any device, and faster kernels are tested against it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.cache.groups import StateGroup
from baton.kernels import checksum
from baton.kernels.collectives import Collectives
from baton.kernels.interface import Attention, Batch, Ints, KvPool, Limits, Norm, Step


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs], in the backend's dtype
    bias: Tensor | None  # float32


class ReferencePool:
    """Rows of all pages, end to end: `[heads, layers, parts, pages * page_size, width]`."""

    def __init__(self, group: StateGroup, pages: int, device: torch.device) -> None:
        self.page_size = group.page_size
        shape = (group.heads, group.layers, len(group.parts), pages * group.page_size, group.width)
        self.rows = torch.empty(shape, dtype=getattr(torch, group.dtype), device=device)

    def locate(self, pages: Ints, positions: range) -> Tensor:
        """The index in `rows` of each position."""
        page, row = np.divmod(np.arange(positions.start, positions.stop), self.page_size)
        index = pages[page].astype(np.int64) * self.page_size + row
        return torch.from_numpy(index).to(self.rows.device)

    def copy(self, source: int, target: int, rows: int) -> None:
        start = source * self.page_size
        copied = self.rows.narrow(3, start, rows).clone()
        self.rows.narrow(3, target * self.page_size, rows).copy_(copied)

    def gather(self, pages: Ints, positions: range, out: Tensor) -> None:
        out.copy_(self.rows.index_select(3, self.locate(pages, positions)))

    def scatter(self, pages: Ints, positions: range, rows: Tensor) -> None:
        self.rows.index_copy_(3, self.locate(pages, positions), rows.to(self.rows.device))


class ReferenceStep:
    """Activations are float32. Only the operands of products are in `product_dtype`."""

    def __init__(self, batch: Batch, product_dtype: torch.dtype, ranks: Collectives | None) -> None:
        self._ranks = ranks
        self._batch = batch
        self._product_dtype = product_dtype
        self._spans = list(pairwise(batch.row_starts.tolist()))
        # A span ends where its context does, so its rows lie this far from their positions.
        shifts = np.repeat(batch.lengths - batch.row_starts[1:], np.diff(batch.row_starts))
        self._positions = self._to_device(np.arange(len(shifts), dtype=np.int32) + shifts)
        self._contexts: dict[int, list[Tensor]] = {}  # per group and span, its rows in the pool

    def embed(self, table: Matrix, *, first: int | None = None) -> Tensor:
        if first is None:
            return table.weight.index_select(0, self._batch.tokens).float()
        wanted = self._batch.tokens - first
        held = wanted.clamp(0, len(table.weight) - 1)
        return table.weight.index_select(0, held).float() * (held == wanted).unsqueeze(1)

    def linear(
        self, x: Tensor, weight: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = _normalise(x, norm).to(self._product_dtype)
        y = functional.linear(x, weight.weight.to(self._product_dtype)).float()
        if weight.bias is not None:
            y = y + weight.bias
        return y if residual is None else y + residual

    def swiglu(
        self, x: Tensor, weight: tuple[Matrix, Matrix], *, norm: Norm | None = None
    ) -> Tensor:
        x = _normalise(x, norm)
        gate, up = weight
        return functional.silu(self.linear(x, gate)) * self.linear(x, up)

    def attention(self, qkv: Tensor, layer: Attention, pool: KvPool) -> Tensor:
        assert isinstance(pool, ReferencePool)
        heads = qkv.view(len(qkv), -1, layer.head_dim).transpose(0, 1)  # [heads, rows, head_dim]
        q, k, v = torch.split(heads, [layer.heads, layer.kv_heads, layer.kv_heads])
        angles = layer.rope.index_select(0, self._positions)
        q = _rotate(_normalise(q, layer.q_norm), angles).to(self._product_dtype)
        k = _rotate(_normalise(k, layer.k_norm), angles)
        fresh = torch.stack([k, v], dim=1).to(pool.rows.dtype)  # [kv_heads, 2, rows, head_dim]
        stored = pool.rows.select(1, layer.layer)

        # All writes come first: a span may read pages that another span of this batch fills.
        spans = list(zip(self._spans, self._context_rows(layer.group, pool), strict=True))
        for (start, end), context in spans:
            stored.index_copy_(2, context[start - end :], fresh[:, :, start:end])
        outputs = []
        for (start, end), context in spans:
            keys, values = stored.index_select(2, context).to(self._product_dtype).unbind(1)
            visible = (
                torch.arange(len(context), device=qkv.device) <= self._positions[start:end, None]
            )
            attended = functional.scaled_dot_product_attention(
                q[None, :, start:end],
                keys[None],
                values[None],
                attn_mask=visible,
                scale=layer.scale,
                enable_gqa=True,
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs).float()

    def output_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._to_device(self._batch.output_rows))

    def logits(self, x: Tensor, weight: Matrix, *, norm: Norm) -> Tensor:
        return self.linear(x, weight, norm=norm)

    def all_reduce(self, x: Tensor) -> Tensor:
        assert self._ranks
        return self._ranks.all_reduce(x)

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        assert self._ranks
        return self._ranks.all_gather(x, features)

    def _context_rows(self, group: int, pool: ReferencePool) -> list[Tensor]:
        if group not in self._contexts:
            tables = zip(self._batch.page_tables[group], self._batch.lengths, strict=True)
            self._contexts[group] = [pool.locate(pages, range(length)) for pages, length in tables]
        return self._contexts[group]

    def _to_device(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self._batch.tokens.device)


@dataclass(frozen=True)
class ReferenceBackend:
    device: torch.device
    dtype: torch.dtype

    @property
    def description(self) -> str:
        return f"reference (torch on {self.device})"

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        # Copied, so that nothing keeps a checkpoint's file mapped.
        return Matrix(
            weight.to(self.device, self.dtype, copy=True),
            None if bias is None else bias.to(self.device, torch.float32, copy=True),
        )

    def pack_gated(
        self, gate: Tensor, up: Tensor, biases: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Matrix, Matrix]:
        gate_bias, up_bias = biases or (None, None)
        return self.pack(gate, gate_bias), self.pack(up, up_bias)

    def pool(self, group: StateGroup, pages: int) -> ReferencePool:
        return ReferencePool(group, pages, self.device)

    def checksums(self, rows: Tensor) -> Tensor:
        return checksum.checksums(rows)

    def compile(
        self, forward: Callable[[Step], Tensor], limits: Limits, ranks: Collectives | None = None
    ) -> Callable[[Batch], Tensor]:
        # Without native instructions, torch's 16-bit products are ten times slower on a CPU.
        product_dtype = torch.float32 if self.device.type == "cpu" else self.dtype
        return lambda batch: forward(ReferenceStep(batch, product_dtype, ranks))


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
