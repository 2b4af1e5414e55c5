"""Kernels that treat each row by itself. Operands are contiguous, and arithmetic is float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import blocks, launch, padded
from baton.kernels.interface import Norm

_BLOCK = 2048  # elements for one program


def embed(tokens: Tensor, table: Tensor, first: int) -> Tensor:
    """`table` has the tokens from `first` on. All others get zeros."""
    held, width = table.shape
    out = table.new_empty(len(tokens), width)
    rows, columns = _tile(width)
    grid = blocks(len(out), rows), blocks(width, columns)
    launch(_embed, grid, tokens, table, out, len(out), first, held, width, rows, columns)
    return out


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    count, width = x.shape
    out = torch.empty_like(x)
    columns = padded(width)
    rows = max(1, _BLOCK // columns)
    arguments = x, norm.weight, out, count, norm.eps, width, rows, columns
    launch(_normalise, (blocks(count, rows),), *arguments, num_warps=8 if columns > _BLOCK else 4)
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up` of `[gate | up]`."""
    count, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(count, width)
    rows, columns = _tile(width)
    grid = blocks(count, rows), blocks(width, columns)
    launch(_swiglu, grid, gate_up, out, count, width, rows, columns)
    return out


def _tile(width: int) -> tuple[int, int]:
    columns = min(padded(width), _BLOCK)
    return _BLOCK // columns, columns


@triton.jit(do_not_specialize=["count", "first", "held"])
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    token = tl.load(tokens + row, row < count, other=0).to(tl.int64) - first
    values = tl.load(table + token * WIDTH + column, inside & (token >= 0) & (token < held), 0.0)
    tl.store(out + row * WIDTH + column, values, inside)


@triton.jit(do_not_specialize=["count"])
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, inside, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + column, column < WIDTH, other=0.0)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def _swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    gates = gate_up + row * (2 * WIDTH) + column
    gate = tl.load(gates, inside, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, other=0.0).to(tl.float32)
    values = gate / (1 + tl.exp(-gate)) * up
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), inside)
