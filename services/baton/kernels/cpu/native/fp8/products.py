"""As in `native.linear`, a task is one panel of weights times one block of rows."""

from baton.kernels.cpu.native import linear, narrow
from baton.kernels.cpu.native.bridge import Fields, address_of, ceil_div, emitted, kernel
from baton.kernels.cpu.native.target import LANES, PANEL, TILE_ROWS
from baton.kernels.cpu.native.vector import Code, Pointer, Value
from baton.kernels.cpu.records.fp8 import NarrowLinear


@kernel
def count(op: NarrowLinear) -> int:
    return linear.row_blocks(op) * op.panels


@kernel
def run(op: NarrowLinear, task: int, thread: int) -> None:
    block, panel = divmod(task, op.panels)
    rows, blocks = op.rows[0], linear.row_blocks(op)
    tiles = ceil_div(rows, TILE_ROWS)
    first, last = tiles * block // blocks, tiles * (block + 1) // blocks
    weight = op.weight + panel * op.panel_bytes
    ahead = weight + (op.panel_bytes if tiles > 1 else 0)
    weight = narrow.source(op, weight, last - first, thread)
    for tile in range(first, last):
        row = rows * tile // tiles
        _multiply(
            op,
            rows * (tile + 1) // tiles - row,
            op.x + row * op.x_stride,
            weight,
            last - first,
            ahead + op.panel_bytes * (tile - first) // (last - first),
            op.bias + (panel * PANEL if address_of(op.bias) else 0),
            op.out + (row * op.out_stride + panel * (LANES if op.gated else PANEL)),
        )


@emitted
def _multiply(
    code: Code,
    op: Fields,
    row_count: Value,
    x: Pointer,
    panel: Pointer,
    tiles: Value,
    ahead: Pointer,
    bias: Pointer,
    out: Pointer,
) -> None:
    for rows in code.cases(row_count, TILE_ROWS):
        starts = [x + op.x_stride * row for row in range(rows)]
        sums = narrow.multiply(code, op, starts, panel, tiles, ahead)
        linear.finish(code, sums, bias, op.gated, op.accumulate, out, op.out_stride)
