"""The grouped products: each chosen expert's weights times the rows that chose it.

Going up, a task is one panel of one block. Going down, a task owns some columns of the result, and
adds all blocks to them in order. So no two threads add to one sum, and timing cannot change it.
"""

from baton.kernels.cpu.native import activations, narrow
from baton.kernels.cpu.native.bridge import (
    Address,
    Fields,
    as_bytes,
    as_stored,
    ceil_div,
    emitted,
    kernel,
)
from baton.kernels.cpu.native.experts.routing import SCRATCH_WORDS, as_assignments, as_scratch
from baton.kernels.cpu.native.linear import PREFETCHES
from baton.kernels.cpu.native.target import LANES, PAIR, PANEL, TILE_ROWS
from baton.kernels.cpu.native.tile import Tile
from baton.kernels.cpu.native.vector import I64, Code, Pointer, Value, Variable
from baton.kernels.cpu.records.experts import Down, Experts, Scratch, Up


@kernel
def count_ups(op: Up) -> int:
    return int(as_assignments(op.assignments).block_count[0] * op.panels)


@kernel
def up(op: Up, task: int, thread: int) -> None:
    assignments = as_assignments(op.assignments)
    scratch = as_scratch(op.scratch + thread * SCRATCH_WORDS)
    block, panel = divmod(task, op.panels)
    weight = _panel(op, block, panel)
    ahead = _panel(op, block + (panel + 1) // op.panels, (panel + 1) % op.panels)
    start = assignments.block_starts[block]
    count = assignments.block_starts[block + 1] - start
    tiles = ceil_div(count, TILE_ROWS)
    if op.blocks:
        weight = narrow.source(op, weight, tiles, thread)
    for tile in range(tiles):
        first, end = start + count * tile // tiles, start + count * (tile + 1) // tiles
        for index in range(first, end):
            scratch.offsets[index - first] = assignments.order[index] // op.top_k * op.x_stride
        _multiply(op, scratch, end - first, op.x, weight, ahead, tile, tiles)
        inner = assignments.inner + (first * op.inner_stride + panel * LANES)
        _activate(op, scratch.sums, end - first, inner)


@kernel
def count_downs(op: Down) -> int:
    return ceil_div(op.panels, op.task_panels) if op.rows[0] else 0


@kernel
def down(op: Down, task: int, thread: int) -> None:
    assignments = as_assignments(op.assignments)
    scratch = as_scratch(op.scratch + thread * SCRATCH_WORDS)
    left, right = task * op.task_panels, min((task + 1) * op.task_panels, op.panels)
    for row in range(0 if op.accumulate else op.rows[0]):
        out = op.out + row * op.out_stride
        for column in range(left * PANEL, right * PANEL):
            out[column] = 0
    for block in range(assignments.block_count[0]):
        start = assignments.block_starts[block]
        count = assignments.block_starts[block + 1] - start
        tiles = ceil_div(count, TILE_ROWS)
        for panel in range(left, right):
            weight = _panel(op, block, panel)
            ahead = weight + op.panel_bytes if panel + 1 < right else _panel(op, block + 1, left)
            if op.blocks:
                weight = narrow.source(op, weight, tiles, thread)
            for tile in range(tiles):
                first, end = start + count * tile // tiles, start + count * (tile + 1) // tiles
                for index in range(first, end):
                    scratch.offsets[index - first] = index * op.inner_stride
                x = assignments.inner
                _multiply(op, scratch, end - first, x, weight, ahead, tile, tiles)
                for index in range(first, end):
                    choice = assignments.order[index]
                    out = op.out + (choice // op.top_k * op.out_stride + panel * PANEL)
                    _add(scratch.sums + (index - first) * PANEL, assignments.weights[choice], out)


@kernel
def _panel(op: Experts, block: int, panel: int) -> Address:
    """Past the last block, that one's."""
    assignments = as_assignments(op.assignments)
    expert = assignments.block_experts[min(block, assignments.block_count[0] - 1)]
    return as_bytes(op.weights[expert]) + panel * op.panel_bytes


@kernel
def _multiply(
    op: Experts,
    scratch: Scratch,
    rows: int,
    x: Address,
    panel: Address,
    ahead: Address,
    tile: int,
    tiles: int,
) -> None:
    """Each of a panel's tiles fetches a share of the next panel, as in `native.linear`."""
    if op.blocks:
        ahead = panel if tiles == 1 else ahead + op.panel_bytes * tile // tiles
        _narrow_tile(op, scratch, rows, x, panel, tiles, ahead)
        return
    pace = ceil_div(PAIR * PANEL // PREFETCHES, tiles)
    share = as_stored(ahead) + op.depth * PANEL * tile // tiles
    if tiles == 1:
        share, pace = as_stored(panel), 0
    _tile(scratch, rows, x, as_stored(panel), op.depth, share, pace)


@emitted
def _narrow_tile(
    code: Code,
    op: Fields,
    scratch: Fields,
    row_count: Value,
    x: Pointer,
    panel: Pointer,
    tiles: Value,
    ahead: Pointer,
) -> None:
    for rows in code.cases(row_count, TILE_ROWS):
        starts = [x + (scratch.offsets + row).read(I64) for row in range(rows)]
        for row, sums in enumerate(narrow.multiply(code, op, starts, panel, tiles, ahead)):
            for vector, total in enumerate(sums):
                (scratch.sums + (row * PANEL + vector * LANES)).store(total)


@emitted
def _tile(
    code: Code,
    scratch: Fields,
    row_count: Value,
    x: Pointer,
    panel: Pointer,
    depth: Value,
    ahead: Pointer,
    pace: Value,
) -> None:
    for rows in code.cases(row_count, TILE_ROWS):
        starts = [x + (scratch.offsets + row).read(I64) for row in range(rows)]
        tile, fetched = Tile(code, rows), Variable(pace * 0)
        for k in tile.steps(depth):
            for _ in range(PREFETCHES):
                (ahead + fetched.value).prefetch()
                fetched.value += pace
            left = panel + k * PANEL
            tile.step_rows([start + k for start in starts], left, left + LANES * PAIR)
        for row in range(rows):
            for vector in range(2):
                (scratch.sums + (row * PANEL + vector * LANES)).store(tile.sum(row, vector))


@emitted
def _activate(code: Code, op: Fields, sums: Pointer, rows: Value, inner: Pointer) -> None:
    for row in code.range(rows):
        gates, ups = (sums + row * PANEL).load(), (sums + row * PANEL + LANES).load()
        (inner + row * op.inner_stride).store(activations.glu(gates, ups, op.activation, op.limit))


@emitted
def _add(code: Code, sums: Pointer, weight: Value, out: Pointer) -> None:
    for k in (0, LANES):
        (out + k).store((sums + k).load().fma(weight, (out + k).load()))
