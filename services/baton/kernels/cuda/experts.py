"""A mixture of experts as two grouped products and a sum. The host never learns the routes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.collectives import Collectives, dispatch_of
from baton.kernels.cuda.formulas import gated, multiply
from baton.kernels.cuda.fp8 import RUN, Paired, layout, row_words, sums
from baton.kernels.cuda.fp8 import pack as pack_fp8
from baton.kernels.cuda.launch import blocks, launch, padded
from baton.kernels.cuda.routing import Routes, enqueue, route
from baton.kernels.cuda.tiles import Tile, stages_that_fit
from baton.kernels.dispatch import Routed
from baton.kernels.fp8 import Fp8, Weight
from baton.kernels.operands import SWIGLU, Glu, Router

# There are only two sizes for a type, so that a warm-up's least and largest steps compile all.
_FEW = Tile(16, 64, warps=4, stages=4, depth=128)
_MANY = Tile(128, 256, warps=8, stages=3, depth=64)
_MANY_FP8 = Tile(128, 128, warps=8, stages=3, depth=128)  # a block's sums take registers too
_FLOAT32 = Tile(16, 64, warps=4, stages=3, depth=32)
_FEW_ROWS = 16  # for the average expert
_SUM_COLUMNS = 1024

Stored = Tensor | Paired


@dataclass(frozen=True)
class Experts:
    """The scales of FP8 lie as the codes do."""

    gate_up: Stored  # [experts, 2 * inner, hidden]: a gate, then its up, so one thread has both
    down: Stored  # [experts, hidden, inner]


def pack(
    count: int,
    experts: Iterable[tuple[Weight, Weight, Weight]],
    dtype: torch.dtype,
    device: torch.device,
) -> Experts:
    def room(like: Stored, sharers: int) -> Stored:
        def empty(one: Tensor, kind: torch.dtype) -> Tensor:
            return torch.empty(count, sharers * len(one), one.shape[1], dtype=kind, device=device)

        if isinstance(like, Paired):
            words, scales = (empty(each, each.dtype) for each in _tensors(like))
            return replace(like, words=words, scales=scales)
        return empty(like, dtype)

    def put(target: Stored, index: int, *sharers: Stored) -> None:
        for turn, matrix in enumerate(sharers):
            for whole, part in zip(_tensors(target), _tensors(matrix), strict=True):
                whole[index, turn :: len(sharers)] = part.to(device)

    packed = None
    for index, matrices in zip(range(count), experts, strict=True):
        gate, up, down = (pack_fp8(m, device) if isinstance(m, Fp8) else m for m in matrices)
        packed = packed or Experts(room(gate, 2), room(down, 1))
        put(packed.gate_up, index, gate, up)
        put(packed.down, index, down)
    assert packed
    return packed


def _tensors(weight: Stored) -> tuple[Tensor, ...]:
    return (weight.words, weight.scales) if isinstance(weight, Paired) else (weight,)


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
    tile = _tile(x, weight.down, routes, router.experts)
    inner = product(x, weight.gate_up, routes, glu, tile)
    results = product(inner, weight.down, routes, tile=tile)
    out, (count, width) = torch.empty_like(x), x.shape
    columns = min(padded(width), _SUM_COLUMNS)
    arguments = results, routes.chosen, routes.weights, residual, out, router.top_k, width, columns
    launch(_sum_choices, (count, blocks(width, columns)), *arguments)
    return out


def _tile(x: Tensor, weight: Stored, routes: Routes, experts: int) -> Tile:
    """The choices are spread over so many `experts`, on all ranks."""
    is_few = routes.weights.numel() <= _FEW_ROWS * experts
    many = _MANY_FP8 if isinstance(weight, Paired) else _MANY
    return _FLOAT32 if x.dtype == torch.float32 else _FEW if is_few else many


def product(
    x: Tensor, weight: Stored, routes: Routes, glu: Glu | None = None, tile: Tile | None = None
) -> Tensor:
    """A row for each choice. With `glu`, a row of `x` serves all the choices of a batch's row."""
    experts, outputs, inputs = weight.shape
    choices, top_k = routes.weights.numel(), routes.weights.shape[1]
    out = x.new_empty(choices, outputs // 2 if glu else outputs)
    tile = tile or _tile(x, weight, routes, experts)
    columns = min(tile.columns, max(16, padded(outputs)))
    depth = min(tile.depth, max(16, padded(inputs)))
    # Each expert that is chosen at all may leave its last tile nearly empty.
    most_tiles = (choices + min(experts, choices) * (tile.rows - 1)) // tile.rows
    if isinstance(weight, Paired):
        values, scales, depth = weight.words, weight.scales, max(depth, RUN)
        weight_bytes = columns * (depth + scales.itemsize)
    else:
        values, scales, weight_bytes = weight, None, columns * depth * x.itemsize
    stages = stages_that_fit(tile, tile.rows * depth * x.itemsize + weight_bytes, x.device)
    launch(
        _grouped_product,
        (most_tiles * blocks(outputs, columns),),
        *(x, values, scales, out, routes.counts, routes.queues, routes.queues.shape[1]),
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
        STAGES=stages,
        **layout(weight),
        num_warps=tile.warps,
        num_stages=stages,
    )
    return out


@triton.jit(do_not_specialize=["room"])
def _grouped_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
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
    STAGES: tl.constexpr,
    HEIGHT: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCKS: tl.constexpr,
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
    inputs = x + (choice // SHARERS).to(tl.int64) * INPUTS
    PAIR: tl.constexpr = 1 if ACTIVATION is None else 2
    if scales is None:
        weights = weight + (expert * OUTPUTS + output) * INPUTS
        feature = tl.arange(0, DEPTH)
        lefts, rights = inputs[:, None] + feature[None, :], weights[None, :] + feature[:, None]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            exists = (feature < INPUTS - start) | (INPUTS % DEPTH == 0)
            left = tl.load(lefts + start, is_taken[:, None] & exists[None, :], other=0.0)
            total = multiply(left, tl.load(rights + start, exists[:, None], other=0.0), total)
    else:
        weights = weight + (expert * OUTPUTS + output) * row_words(INPUTS, OFFSET)
        band = expert * (OUTPUTS // HEIGHT) + output // (PAIR * HEIGHT) * PAIR + output % PAIR
        TURNS: tl.constexpr = (OFFSET % DEPTH + INPUTS + DEPTH - 1) // DEPTH
        own = scales + band * BLOCKS
        total = sums(
            inputs, is_taken, weights, own, 0, TURNS, INPUTS, OFFSET, BLOCKS, DEPTH, STAGES
        )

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
