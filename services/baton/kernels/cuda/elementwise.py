"""The small kernels between matmuls: embedding, norms, activations, splitting and concatenation.

Each operation is one launch. Operands are contiguous, and the arithmetic is float32. `Ops`
documents the functions that have its names.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.device_math import activate, gated, sigmoid
from baton.kernels.cuda.launch import cdiv, launch, next_pow2, tile_shape
from baton.kernels.params import Activation, GluParams, NormParams

_BLOCK = 2048  # the elements that one program handles


def embed(tokens: Tensor, table: Tensor, first: int) -> Tensor:
    """Looks up `tokens` in a table that starts at token id `first`. Other ids get zeros."""
    vocab, width = table.shape
    out = table.new_empty(len(tokens), width)
    rows, columns = tile_shape(width, _BLOCK)
    grid = cdiv(len(out), rows), cdiv(width, columns)
    launch(_embed, grid, tokens, table, out, len(out), first, vocab, width, rows, columns)
    return out


def rms_norm(x: Tensor, norm: NormParams | None) -> Tensor:
    """Normalizes whole rows before a linear layer, or returns `x` if there is no `norm`."""
    return x if norm is None else rms_norm_per_head(x, norm)


def rms_norm_per_head(
    x: Tensor,
    norm: NormParams,
    heads: int = 1,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Implements `Ops.rms_norm` or, with a `bias`, `Ops.layer_norm`."""
    out, num_rows, width = torch.empty_like(x), len(x) * heads, x.shape[1] // heads
    columns = next_pow2(width)
    rows = max(1, _BLOCK // columns)
    launch(
        _norm_per_head,
        (cdiv(num_rows, rows),),
        *(x, norm.weight, bias, residual, out, num_rows, norm.eps, heads, width, rows, columns),
        num_warps=8 if columns > _BLOCK else 4,
    )
    return out


def layer_norm(x: Tensor, norm: NormParams, bias: Tensor) -> Tensor:
    return rms_norm_per_head(x, norm, bias=bias)


def scale(x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
    return x * factor if residual is None else torch.add(residual, x, alpha=factor)


def activation_of(x: Tensor, activation: Activation) -> Tensor:
    """Implements `Ops.activate`."""
    out = torch.empty_like(x)
    launch(_activate, (cdiv(x.numel(), _BLOCK),), x, out, len(x), x.shape[1], activation, _BLOCK)
    return out


def gate(x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    out, width = torch.empty_like(x), x.shape[1]
    args = x, gate, out, len(x), width, gate.shape[1], activation, _BLOCK
    launch(_gate, (cdiv(x.numel(), _BLOCK),), *args)
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    """Returns `silu(gate) * up` for the two halves of `[num_tokens, 2 * width]`."""
    num_rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    rows, columns = tile_shape(width, _BLOCK)
    grid = cdiv(num_rows, rows), cdiv(width, columns)
    launch(_swiglu, grid, gate_up, out, num_rows, width, rows, columns)
    return out


def glu(gate_up: Tensor, glu: GluParams) -> Tensor:
    """Combines the gate and the up halves of `[num_tokens, 2 * width]` as `glu` defines."""
    num_rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    launch(_glu, (cdiv(out.numel(), _BLOCK),), gate_up, out, num_rows, width, glu, _BLOCK)
    return out


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    out = torch.empty_like(logits)
    args = logits, out, len(out), float(cap), out.shape[1], _BLOCK
    launch(_soft_cap, (cdiv(out.numel(), _BLOCK),), *args)
    return out


def split(x: Tensor, widths: Sequence[int], heads: int = 1) -> Sequence[Tensor]:
    parts = tuple(x.new_empty(len(x), heads * width) for width in widths)
    edges = tuple(accumulate(widths, initial=0))
    (rows, columns), num_rows = tile_shape(sum(widths), _BLOCK), len(x) * heads
    grid = cdiv(num_rows, rows), cdiv(sum(widths), columns)
    launch(_split, grid, x, parts, num_rows, edges, rows, columns)
    return parts


def concat(parts: Sequence[Tensor], heads: int = 1) -> Tensor:
    return torch.cat([torch.unflatten(part, 1, (heads, -1)) for part in parts], dim=2).flatten(1)


@triton.jit(do_not_specialize=["num_rows", "first", "vocab"])
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    first: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    token = tl.load(tokens + row, row < num_rows, other=0).to(tl.int64) - first
    values = tl.load(table + token * WIDTH + column, mask & (token >= 0) & (token < vocab), 0.0)
    tl.store(out + row * WIDTH + column, values, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _norm_per_head(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Normalizes rows that are one head each. With a bias, it is a LayerNorm."""
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    element = row.to(tl.int64) * WIDTH + column
    values = tl.load(x + element, mask, other=0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + row % HEADS * WIDTH + column, mask)
    if bias is not None:
        values += tl.load(bias + column, column < WIDTH)
    if residual is not None:
        values += tl.load(residual + element, mask).to(tl.float32)
    tl.store(out + element, values.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = element < num_rows.to(tl.int64) * WIDTH
    values = activate(tl.load(x + element, mask).to(tl.float32), ACTIVATION)
    tl.store(out + element, values.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["num_rows"])
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = element < num_rows.to(tl.int64) * WIDTH
    gate_index = element if GATES == WIDTH else element // WIDTH
    factor = activate(tl.load(gates + gate_index, mask).to(tl.float32), ACTIVATION)
    values = tl.load(x + element, mask).to(tl.float32) * factor
    tl.store(out + element, values.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["num_rows"])
def _swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    gates = gate_up + row * (2 * WIDTH) + column
    gate = tl.load(gates, mask, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask, other=0.0).to(tl.float32)
    values = gate / (1 + tl.exp(-gate)) * up
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["num_rows"])
def _glu(
    gate_up: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    GLU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = element < num_rows.to(tl.int64) * WIDTH
    gates = gate_up + element + element // WIDTH * WIDTH
    gate = tl.load(gates, mask).to(tl.float32)
    up = tl.load(gates + WIDTH, mask).to(tl.float32)
    tl.store(out + element, gated(gate, up, GLU).to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["num_rows"])
def _soft_cap(
    logits: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = element < num_rows.to(tl.int64) * WIDTH
    tanh = 2 * sigmoid(2 * tl.load(logits + element, mask) / cap) - 1
    tl.store(out + element, cap * tanh, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _split(
    x: tl.tensor,
    parts: tl.tensor,
    num_rows: tl.tensor,
    EDGES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Splits rows that are one head each at `EDGES`, into the tuple of tensors `parts`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    values = tl.load(x + row * EDGES[-1] + column, (row < num_rows) & (column < EDGES[-1]))
    for part in tl.static_range(len(parts)):
        mask = (row < num_rows) & (column >= EDGES[part]) & (column < EDGES[part + 1])
        element = row * (EDGES[part + 1] - EDGES[part]) + column - EDGES[part]
        tl.store(parts[part] + element, values, mask)
