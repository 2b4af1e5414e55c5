"""Products with packed weights, with the bias, the residual and SwiGLU applied in registers.

A task is one panel of weights times one block of rows.
"""

import math

from baton.kernels.cpu.native.bridge import Fields, address_of, ceil_div, emitted, kernel
from baton.kernels.cpu.native.target import BF16_DOT, LANES, LINE, PAIR, PANEL, TILE_ROWS
from baton.kernels.cpu.native.tile import Tile
from baton.kernels.cpu.native.vector import Code, Pointer, Value, Variable
from baton.kernels.cpu.records import Linear

BLOCK_OPERANDS = 256 * 1024 // (2 if BF16_DOT else 4)  # a block of rows stays in the L2 cache
PREFETCHES = max(1, PAIR * PANEL // LINE)  # in each step


@kernel
def row_blocks(op: Fields) -> int:
    return ceil_div(op.rows[0], max(BLOCK_OPERANDS // op.depth, 4 * TILE_ROWS))


@kernel
def count(op: Linear) -> int:
    return row_blocks(op) * op.panels


@kernel
def run(op: Linear, task: int, thread: int, threads: int) -> None:
    block, panel = divmod(task, op.panels)
    rows, blocks, size = op.rows[0], row_blocks(op), op.depth * PANEL
    tiles = ceil_div(rows, TILE_ROWS)
    first, last = tiles * block // blocks, tiles * (block + 1) // blocks

    # While this panel is multiplied, the thread's next one is fetched, a share with each tile.
    ahead = op.weight + (panel + 1) % op.panels * size
    if task + 1 == blocks * op.panels * (thread + 1) // threads and address_of(op.next_weight):
        ahead = op.next_weight + op.next_panels * thread // threads * op.next_depth * PANEL
    pace = ceil_div(PAIR * PANEL // PREFETCHES, last - first)
    if tiles == 1:  # one plain stream, which the processor's own prefetcher reads a third faster
        ahead, pace = op.weight + panel * size, 0

    x = op.x + panel // op.head_panels * op.depth
    for tile in range(first, last):
        row = rows * tile // tiles
        _multiply(
            rows * (tile + 1) // tiles - row,
            x + row * op.x_stride,
            op.x_stride,
            op.weight + panel * size,
            op.depth,
            ahead + size * (tile - first) // (last - first),
            pace,
            op.bias + (panel * PANEL if address_of(op.bias) else 0),
            op.gated,
            op.accumulate,
            op.out + (row * op.out_stride + panel * (LANES if op.gated else PANEL)),
            op.out_stride,
        )


@emitted
def _multiply(
    code: Code,
    row_count: Value,
    x: Pointer,
    x_stride: Value,
    panel: Pointer,
    depth: Value,
    ahead: Pointer,
    pace: Value,
    bias: Pointer,
    gated: Value,
    accumulate: Value,
    out: Pointer,
    out_stride: Value,
) -> None:
    for rows in code.cases(row_count, TILE_ROWS):
        tile = Tile(code, rows)
        fetched = Variable(pace * 0)
        for k in tile.steps(depth):
            for _ in range(PREFETCHES):
                (ahead + fetched.value).prefetch()
                fetched.value += pace
            tile.step(x + k, x_stride, panel + k * PANEL, panel + k * PANEL + LANES * PAIR)
        sums = [[tile.sum(row, vector) for vector in range(2)] for row in range(rows)]
        finish(code, sums, bias, gated, accumulate, out, out_stride)


def finish(
    code: Code,
    sums: list[list[Value]],
    bias: Pointer,
    gated: Value,
    accumulate: Value,
    out: Pointer,
    out_stride: Value,
) -> None:
    biases = [Variable(code.constant(0.0)) for _ in range(2)]
    with code.when(bias.present):
        for vector in range(2):
            biases[vector].value = (bias + vector * LANES).load()
    for row, own in enumerate(sums):
        left, right = (own[vector] + biases[vector].value for vector in range(2))
        target = out + out_stride * row
        with code.when(gated > 0):
            target.store(left * right / ((left * -math.log2(math.e)).exp2() + 1.0))
        with code.when(accumulate > 0):
            target.store(target.load() + left)
            (target + LANES).store((target + LANES).load() + right)
        with code.when((gated + accumulate).equals(0)):
            target.store(left)
            (target + LANES).store(right)
