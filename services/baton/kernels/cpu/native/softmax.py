"""The three stages of attention for a tile of queries and a chunk of the context.

Scoring prefetches the chunk's values, and mixing the next chunk's keys, so memory never rests.
"""

import math

from baton.kernels.cpu.native import tiled
from baton.kernels.cpu.native.bridge import emitted, kernel
from baton.kernels.cpu.native.target import HAS_AMX, LANES, LINE, PAIR, PANEL, TILE_ROWS
from baton.kernels.cpu.native.tile import Tile
from baton.kernels.cpu.native.vector import F32, Code, Pointer, Value, Variable
from baton.kernels.cpu.records import BLOCK, CHUNK, Workspace

_MOST_WEIGHT = 2.0**20  # of a chunk, where the peak's is 1


@kernel
def score(space: Workspace, first: int, rows: int, blocks: int, width: int, is_new: bool) -> None:
    """`scores = queries @ keys`. The chunk `is_new` to the first tile that reads it."""
    queries = space.queries + first * width
    if HAS_AMX:
        tiled.score(space, queries, width, blocks, is_new)
    else:
        _score(rows, queries, width, space.blocks, blocks, space.staged, space.scores)


@kernel
def weigh(
    space: Workspace,
    query: int,
    row: int,
    hidden: int,
    visible: int,
    blocks: int,
    width: int,
    scale: float,
) -> None:
    """Turns a query's scores from `hidden` to `visible` into weights, relative to its peak."""
    _weigh(
        space.scores + row * CHUNK,
        space.weights + row * CHUNK,
        hidden,
        visible,
        blocks * BLOCK,
        scale,
        space.peaks + query,
        space.totals + query,
        space.sums + query * width,
        width,
    )


@kernel
def mix(space: Workspace, first: int, rows: int, blocks: int, width: int, is_new: bool) -> None:
    """`sums += weights @ values`."""
    sums = space.sums + first * width
    if HAS_AMX:
        if is_new:
            tiled.join_values(space, width, blocks)
        tiled.mix(space, sums, width, blocks)
    else:
        _mix(rows, space.weights, width, space.blocks, space.upcoming, blocks, space.staged, sums)


@emitted
def _score(
    code: Code,
    row_count: Value,
    queries: Pointer,
    width: Value,
    blocks: Pointer,
    block_count: Value,
    stored: Pointer,
    scores: Pointer,
) -> None:
    for rows in code.cases(row_count, TILE_ROWS):
        for index in code.range(block_count, PANEL // BLOCK):
            left = (blocks + index).follow(stored)
            right = left + LANES * PAIR if PANEL == BLOCK else (blocks + index + 1).follow(stored)
            tile = Tile(code, rows)
            for d in tile.steps(width):
                for keys in (left,) if PANEL == BLOCK else (left, right):
                    (keys + (width + d) * BLOCK).prefetch()
                tile.step(queries + d, width, left + d * BLOCK, right + d * BLOCK)
            for row in range(rows):
                for vector in range(2):
                    offset = index * BLOCK + row * CHUNK + vector * LANES
                    (scores + offset).store(tile.sum(row, vector))


@emitted
def _weigh(
    code: Code,
    scores: Pointer,
    weights: Pointer,
    hidden: Value,
    visible: Value,
    size: Value,
    scale: Value,
    peak: Pointer,
    total: Pointer,
    sums: Pointer,
    width: Value,
) -> None:
    for k in code.range(hidden, LANES):
        (scores + k).store((scores + k).load().after(hidden - k, -math.inf))
    whole = visible.at_least(0) & -LANES
    for after in code.range(size - whole, LANES):
        k = whole + after
        (scores + k).store((scores + k).load().first(visible - k, -math.inf))
    exact, added = weights.dtype == "float32", Variable(code.constant(0.0))

    def weigh_from(base: Value) -> None:
        added.value = code.constant(0.0)
        for k in code.range(size, LANES):
            power = ((scores + k).load() - base) * scale
            weight = power.exp2(exact=True) if exact else power.rough_exp2()
            (weights + k).store(weight)
            added.value += weight
        added.value = added.value.across(Value.__add__)

    # Any score will do for a peak while no weight grows too large, which spares a pass.
    old_peak = peak.read(F32)
    old_peak = old_peak.where(old_peak > -math.inf, scores.read(F32))
    peak.write(old_peak)
    weigh_from(old_peak.splat())
    with code.when((added.value.scalar() < _MOST_WEIGHT).negated()):  # NaN too
        highest = Variable(old_peak.splat())
        for k in code.range(size, LANES):
            highest.value = highest.value.at_least((scores + k).load())
        new_peak = highest.value.across(Value.at_least)
        fade = ((old_peak.splat() - new_peak) * scale).exp2(exact=exact)
        peak.write(new_peak.scalar())
        total.write((fade * total.read(F32)).scalar())
        for d in code.range(width, LANES):
            (sums + d).store((sums + d).load() * fade)
        weigh_from(new_peak)
    total.write(added.value.scalar() + total.read(F32))


@emitted
def _mix(
    code: Code,
    row_count: Value,
    weights: Pointer,
    width: Value,
    blocks: Pointer,
    upcoming: Pointer,
    block_count: Value,
    stored: Pointer,
    sums: Pointer,
) -> None:
    for rows in code.cases(row_count, TILE_ROWS):
        for d in code.range(width, PANEL):
            tile = Tile(code, rows)
            for index in code.range(block_count):
                values = (blocks + index).follow(stored) + width * BLOCK + d * PAIR
                next_keys = (upcoming + index).follow(stored) + d * BLOCK
                for slot in tile.steps(BLOCK):
                    for line in range(0, PAIR * PANEL, LINE):
                        (next_keys + slot * PANEL + line).prefetch()
                    left = values + slot * width
                    tile.step(weights + index * BLOCK + slot, CHUNK, left, left + LANES * PAIR)
            for row in range(rows):
                for vector in range(2):
                    target = sums + width * row + d + vector * LANES
                    target.store(target.load() + tile.sum(row, vector))
