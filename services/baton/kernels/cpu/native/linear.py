"""Products with packed weights, with the bias, the residual and SwiGLU applied in registers.

A task is one panel of weights times one block of rows.
"""

import math

from baton.kernels.cpu.native import amx
from baton.kernels.cpu.native.bridge import Fields, address_of, ceil_div, emitted, kernel
from baton.kernels.cpu.native.target import BF16_DOT, HAS_AMX, LANES, LINE, PAIR, PANEL, TILE_ROWS
from baton.kernels.cpu.native.tile import Tile
from baton.kernels.cpu.native.vector import I64, Code, Pointer, Value, Variable
from baton.kernels.cpu.records import Linear

BLOCK_OPERANDS = 256 * 1024 // (2 if BF16_DOT else 4)  # a block of rows stays in the L2 cache
PREFETCHES = max(1, PAIR * PANEL // LINE)  # in each step
_FEWEST_ROWS = 2 * amx.ROWS if HAS_AMX else 4 * TILE_ROWS  # of a block, which needs a whole tile


@kernel
def row_blocks(op: Fields) -> int:
    return ceil_div(op.rows[0], max(BLOCK_OPERANDS // op.depth, _FEWEST_ROWS))


@kernel
def count(op: Linear) -> int:
    return row_blocks(op) * op.panels


@kernel
def run(op: Linear, task: int, thread: int, threads: int) -> None:
    block, panel = divmod(task, op.panels)
    rows, blocks, size = op.rows[0], row_blocks(op), op.depth * PANEL
    on_amx = HAS_AMX and op.depth % amx.DEPTH == 0
    tiles = ceil_div(rows, 2 * amx.ROWS if on_amx else TILE_ROWS)
    first, last = tiles * block // blocks, tiles * (block + 1) // blocks

    # While this panel is multiplied, the thread's next one is fetched, a share with each tile.
    ahead = op.weight + (panel + 1) % op.panels * size
    if task + 1 == blocks * op.panels * (thread + 1) // threads and address_of(op.next_weight):
        ahead = op.next_weight + op.next_panels * thread // threads * op.next_depth * PANEL
    pace = ceil_div(PAIR * PANEL // PREFETCHES, last - first)
    if tiles == 1 and not on_amx:
        # One plain stream, which the processor's own prefetcher reads a third faster.
        ahead, pace = op.weight + panel * size, 0

    x = op.x + panel // op.head_panels * op.depth
    bias = op.bias + (panel * PANEL if address_of(op.bias) else 0)
    out = op.out + panel * (LANES if op.gated else PANEL)
    if HAS_AMX and on_amx:
        _multiply_tiles(op, tiles, first, last, x, op.weight + panel * size, ahead, bias, out)
        return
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
            bias,
            op.gated,
            op.accumulate,
            out + row * op.out_stride,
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


@emitted
def _multiply_tiles(
    code: Code,
    op: Fields,
    count: Value,
    first: Value,
    last: Value,
    x: Pointer,
    panel: Pointer,
    ahead: Pointer,
    bias: Pointer,
    out: Pointer,
) -> None:
    """A tile has an upper and a lower half, which overlap so that all have the same height.

    Registers 0 to 3 have the sums, 4 and 5 the halves' operands, and 6 and 7 the weights.
    """
    code.builder.function.attributes.add("noinline")
    all_rows = op.rows.read(I64)
    height = (all_rows + count * 2 - 1) // (count * 2)
    tiles = amx.Tiles(code)
    tiles.shape([height] * 6 + [amx.ROWS] * 2)
    sums, fetched = code.scratch("float32", 2 * amx.ROWS * PANEL), Variable(first * 0)
    lines = (last - first + (amx.DEPTH * PANEL // LINE - 1)) // (last - first)
    for index in code.range(last - first):
        row = all_rows * (first + index) // count
        rows = all_rows * (first + index + 1) // count - row
        halves = rows * 0, rows - height
        for register in range(4):
            tiles.zero(register)
        for k in code.range(op.depth, amx.DEPTH):
            for _ in code.range(lines):
                (ahead + fetched.value).prefetch()
                fetched.value += LINE
            for half, start in enumerate(halves):
                tiles.load(4 + half, x + (row + start) * op.x_stride + k, op.x_stride, once=True)
                for vector in range(2):
                    if not half:
                        weights = panel + k * PANEL + vector * LANES * PAIR
                        tiles.load(6 + vector, weights, PANEL * PAIR)
                    tiles.multiply(2 * half + vector, 4 + half, 6 + vector)
        for register in range(4):
            tiles.store(
                register, sums + halves[register // 2] * PANEL + register % 2 * LANES, PANEL
            )
        for each in code.range(rows):
            tiles.stay_awake()
            own = [(sums + each * PANEL + vector * LANES).load() for vector in range(2)]
            target = out + (row + each) * op.out_stride
            finish(code, [own], bias, op.gated, op.accumulate, target, op.out_stride)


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
