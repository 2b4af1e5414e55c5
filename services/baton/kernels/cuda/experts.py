"""A mixture of experts as two grouped products and a sum. The host never learns the routes."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.collectives import Collectives, dispatch_of
from baton.kernels.cuda.formulas import gated, multiply
from baton.kernels.cuda.launch import blocks, launch, padded
from baton.kernels.cuda.routing import Routes, enqueue, route
from baton.kernels.cuda.tiles import Tile, stages_that_fit
from baton.kernels.dispatch import Routed
from baton.kernels.operands import SWIGLU, Glu, Router

# There are only two sizes for a type, so that a warm-up's least and largest steps compile all.
_FEW = Tile(16, 64, warps=4, stages=4, depth=128)
_MANY = Tile(128, 256, warps=8, stages=3, depth=64)
_FLOAT32 = Tile(16, 64, warps=4, stages=3, depth=32)
_FEW_ROWS = 16  # for the average expert
_SUM_COLUMNS = 1024


@dataclass(frozen=True)
class Experts:
    gate_up: Tensor  # [experts, 2 * inner, hidden]: a gate, then its up, so one thread has both
    down: Tensor  # [experts, hidden, inner]


def pack(
    count: int,
    experts: Iterable[tuple[Tensor, Tensor, Tensor]],
    dtype: torch.dtype,
    device: torch.device,
) -> Experts:
    packed = None
    for index, (gate, up, down) in zip(range(count), experts, strict=True):
        packed = packed or Experts(
            torch.empty(count, 2 * len(gate), len(down), dtype=dtype, device=device),
            torch.empty(count, *down.shape, dtype=dtype, device=device),
        )
        packed.gate_up[index, 0::2] = gate.to(device)
        packed.gate_up[index, 1::2] = up.to(device)
        packed.down[index] = down.to(device)
    assert packed
    return packed


def apply(
    x: Tensor,
    logits: Tensor,
    tokens: Tensor,
    router: Router,
    weight: Experts,
    glu: Glu = SWIGLU,
    residual: Tensor | None = None,
    positions: Tensor | None = None,
    ranks: Collectives | None = None,
) -> Tensor:
    """A row's result depends on no other row's values, and is the same in every run."""
    routes = route(logits, tokens, router, positions)
    if not router.held:
        return _mixture(x, routes, router, weight, glu, residual)
    dispatch = dispatch_of(ranks)
    guests = dispatch.send(Routed(x, routes.chosen, routes.weights), router.held)
    results = _mixture(guests.x, enqueue(guests, router, dispatch.load), router, weight, glu)
    return dispatch.collect(results, router.held, residual)


def _mixture(
    x: Tensor,
    routes: Routes,
    router: Router,
    weight: Experts,
    glu: Glu,
    residual: Tensor | None = None,
) -> Tensor:
    tile = _tile(x, routes, router.experts)
    inner = product(x, weight.gate_up, routes, glu, tile)
    results = product(inner, weight.down, routes, tile=tile)
    out, (count, width) = torch.empty_like(x), x.shape
    columns = min(padded(width), _SUM_COLUMNS)
    arguments = results, routes.chosen, routes.weights, residual, out, router.top_k, width, columns
    launch(_sum_choices, (count, blocks(width, columns)), *arguments)
    return out


def _tile(x: Tensor, routes: Routes, experts: int) -> Tile:
    """The choices are spread over so many `experts`, on all ranks."""
    is_few = routes.weights.numel() <= _FEW_ROWS * experts
    return _FLOAT32 if x.dtype == torch.float32 else _FEW if is_few else _MANY


def product(
    x: Tensor, weight: Tensor, routes: Routes, glu: Glu | None = None, tile: Tile | None = None
) -> Tensor:
    """A row for each choice. With `glu`, a row of `x` serves all the choices of a batch's row."""
    experts, outputs, inputs = weight.shape
    choices, top_k = routes.weights.numel(), routes.weights.shape[1]
    out = x.new_empty(choices, outputs // 2 if glu else outputs)
    tile = tile or _tile(x, routes, experts)
    columns = min(tile.columns, max(16, padded(outputs)))
    depth = min(tile.depth, max(16, padded(inputs)))
    # Each expert that is chosen at all may leave its last tile nearly empty.
    most_tiles = (choices + min(experts, choices) * (tile.rows - 1)) // tile.rows
    launch(
        _grouped_product,
        (most_tiles * blocks(outputs, columns),),
        *(x, weight, out, routes.counts, routes.queues, routes.queues.shape[1]),
        float(glu.limit) if glu else 0.0,
        ACTIVATION=glu.activation if glu else None,
        SHARERS=top_k if glu else 1,
        EXPERTS=experts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        LANES=padded(experts),
        ROWS=tile.rows,
        COLUMNS=columns,
        DEPTH=depth,
        num_warps=tile.warps,
        num_stages=stages_that_fit(tile, (tile.rows + columns) * depth * x.itemsize, x.device),
    )
    return out


@triton.jit(do_not_specialize=["room"])
def _grouped_product(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    room: tl.tensor,
    limit: tl.tensor,
    ACTIVATION: tl.constexpr,
    SHARERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Programs that run together share rows and an expert, which they then find in the L2 cache.
    tile = tl.program_id(0) // ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    block = tl.program_id(0) % ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    lane = tl.arange(0, LANES)
    tiles = (tl.load(counts + lane, lane < EXPERTS, other=0) + ROWS - 1) // ROWS
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
    if expert >= EXPERTS:
        return
    place = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    is_taken = place < tl.load(counts + expert)
    choice = tl.load(queues + expert * room + place, is_taken, other=0)

    output = tl.minimum(block * COLUMNS + tl.arange(0, COLUMNS), OUTPUTS - 1)
    feature = tl.arange(0, DEPTH)
    lefts = x + (choice // SHARERS).to(tl.int64)[:, None] * INPUTS + feature[None, :]
    rights = weight + (expert * OUTPUTS + output)[None, :] * INPUTS + feature[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        exists = (feature < INPUTS - start) | (INPUTS % DEPTH == 0)
        left = tl.load(lefts + start, is_taken[:, None] & exists[None, :], other=0.0)
        total = multiply(left, tl.load(rights + start, exists[:, None], other=0.0), total)

    PAIR: tl.constexpr = 1 if ACTIVATION is None else 2
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(total, [ROWS, COLUMNS // 2, 2]))
        total = gated(gate, up, limit, ACTIVATION)
    column = block * (COLUMNS // PAIR) + tl.arange(0, COLUMNS // PAIR)[None, :]
    element = choice.to(tl.int64)[:, None] * (OUTPUTS // PAIR) + column
    inside = is_taken[:, None] & (column < OUTPUTS // PAIR)
    tl.store(out + element, total.to(out.dtype.element_ty), inside)


@triton.jit
def _sum_choices(
    results: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for turn in tl.static_range(TOP_K):
        choice = row * TOP_K + turn
        is_here = tl.load(chosen + choice) >= 0
        values = tl.load(results + choice * WIDTH + column, is_here & (column < WIDTH), other=0.0)
        total += tl.load(weights + choice, is_here, other=0.0) * values.to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), column < WIDTH)
