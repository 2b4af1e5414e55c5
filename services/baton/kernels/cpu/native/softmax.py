"""The three stages of attention for a tile of queries and a chunk of the context.

Scoring prefetches the chunk's values, and mixing the next chunk's keys, so memory never rests.
"""

import math

from baton.kernels.cpu.native import amx
from baton.kernels.cpu.native.bridge import Fields, emitted, kernel
from baton.kernels.cpu.native.target import HAS_AMX, LANES, LINE, PAIR, PANEL, TILE_ROWS
from baton.kernels.cpu.native.tile import Tile
from baton.kernels.cpu.native.vector import F32, INTS, Code, Pointer, Value, Variable
from baton.kernels.cpu.records import BLOCK, CHUNK, Workspace


@kernel
def score(space: Workspace, first: int, rows: int, blocks: int, width: int, is_new: bool) -> None:
    """`scores = queries @ keys`. The chunk `is_new` to the first tile that reads it."""
    queries = space.queries + first * width
    if HAS_AMX:
        _score_tiles(space, rows, queries, width, blocks, is_new)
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
    """Turns a query's scores from `hidden` to `visible` into weights, and rescales its sums."""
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
            _join_values(space, width, blocks)
        _mix_tiles(space, rows, sums, width, blocks)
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
    old_peak = peak.read(F32).splat()
    highest = Variable(old_peak)
    for k in code.range(size, LANES):
        highest.value = highest.value.at_least((scores + k).load())
    new_peak = highest.value.across(Value.at_least)

    added, exact = Variable(code.constant(0.0)), weights.dtype == "float32"
    for k in code.range(size, LANES):
        power = ((scores + k).load() - new_peak) * scale
        weight = power.rough_exp2() if weights.dtype == "bfloat16" else power.exp2(exact=exact)
        (weights + k).store(weight)
        added.value += weight

    fade = ((old_peak - new_peak) * scale).exp2(exact=exact)
    peak.write(new_peak.scalar())
    total.write(fade.fma(total.read(F32), added.value.across(Value.__add__)).scalar())
    for d in code.range(width, LANES):
        (sums + d).store((sums + d).load() * fade)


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


@emitted
def _score_tiles(
    code: Code,
    space: Fields,
    rows: Value,
    queries: Pointer,
    width: Value,
    count: Value,
    is_new: Value,
) -> None:
    """Registers 0 to 3 have four blocks' scores, 4 the queries, and the rest keys in turn."""
    tiles = amx.Tiles(code, [(rows, 64)] * 5 + [(amx.ROWS, 64)] * 3)
    for index in code.range(count, 4):
        blocks = [(space.blocks + index + each).follow(space.staged) for each in range(4)]
        for each in range(4):
            tiles.zero(each)
        for d in code.range(width, amx.DEPTH):
            tiles.load(4, queries + d, width)
            for each, keys in enumerate(blocks):
                with code.when(is_new > 0):
                    for line in range(0, amx.DEPTH * BLOCK, LINE):
                        (keys + (width + d) * BLOCK + line).prefetch()
                tiles.load(5 + each % 3, keys + d * BLOCK, BLOCK * PAIR)
                tiles.multiply(each, 4, 5 + each % 3)
        for each in range(4):
            tiles.store(each, space.scores + (index + each) * BLOCK, CHUNK)


@emitted
def _join_values(code: Code, space: Fields, width: Value, count: Value) -> None:
    """Lays the blocks' values end to end, since a product on AMX takes two blocks' at once."""
    for index in code.range(count):
        values = (space.blocks + index).follow(space.staged) + width * BLOCK
        next_keys = (space.upcoming + index).follow(space.staged)
        for start in code.range(width * BLOCK, 4 * LINE):
            for offset in (start + line * LINE for line in range(4)):
                (next_keys + offset).prefetch()
                (space.values + index * width * BLOCK + offset).write((values + offset).read(INTS))


@emitted
def _mix_tiles(
    code: Code, space: Fields, rows: Value, sums: Pointer, width: Value, count: Value
) -> None:
    """Registers 0 to 3 have sums, 4 weights, and the rest values in turn."""
    tiles = amx.Tiles(code, [(rows, 64)] * 5 + [(amx.ROWS, 64)] * 3)
    for d in code.range(width, 2 * PANEL):
        for panels in code.cases(((width - d) // PANEL).at_most(2), 2):
            vectors = range(2 * panels)
            for each in vectors:
                tiles.load(each, sums + d + each * LANES, width)
            for slot in code.range(count * BLOCK, amx.DEPTH):
                values = space.values + slot * width + d * PAIR
                tiles.load(4, space.weights + slot, CHUNK)
                for each in vectors:
                    tiles.load(5 + each % 3, values + each * LANES * PAIR, width * PAIR)
                    tiles.multiply(each, 4, 5 + each % 3)
            for each in vectors:
                tiles.store(each, sums + d + each * LANES, width)
