"""The kernels for int8, int4 and FP4 weights. The matmul's epilogue is that of the plain matmul."""

from baton.kernels.cpu.compiler import jit
from baton.kernels.cpu.compiler.jit import Fields, ceil_div, emits_ir, jitted
from baton.kernels.cpu.compiler.target import LANES, PANEL
from baton.kernels.cpu.compiler.vector import CodeGen, Pointer, Value
from baton.kernels.cpu.ops.common import int_tile
from baton.kernels.cpu.ops.common.rows import row_entry_point
from baton.kernels.cpu.ops.int_linear import args
from baton.kernels.cpu.ops.linear.kernel import epilogue

_BLOCK_BYTES = 256 * 1024  # a block of rows stays in the L2 cache
_MIN_BLOCK_ROWS = 32


@jitted
def prepare_blocks(op: args.PrepareBlocksArgs, batch_row: int, thread: int) -> None:
    for row in range(batch_row * op.repeats, (batch_row + 1) * op.repeats):
        x, out = op.x.data + row * op.x.stride, op.out.data + row * op.out.stride
        int_tile.prepare_blocks(op.layout, x, op.width, out)


@jitted
def embed(op: args.IntEmbedArgs, row: int, thread: int) -> None:
    token, out = op.input_ids[row] - op.vocab_start, op.out.data + row * op.out.stride
    if 0 <= token < op.vocab_size:
        panel = op.table + token // PANEL * op.format.panel_bytes
        int_tile.dequantize_row(op.format.integers, panel, token % PANEL, op.depth, out)
        return
    for k in range(op.depth):
        out[k] = 0.0


@jitted
def _count_row_blocks(op: args.IntLinearArgs) -> int:
    return ceil_div(op.num_rows[0], max(_BLOCK_BYTES // op.x.stride, _MIN_BLOCK_ROWS))


@jitted
def count_tasks(op: args.IntLinearArgs) -> int:
    return _count_row_blocks(op) * op.num_panels


@jitted
def int_linear(op: args.IntLinearArgs, task: int, thread: int) -> None:
    block, panel = divmod(task, op.num_panels)
    num_rows, num_blocks, work = op.num_rows[0], _count_row_blocks(op), op.workspaces[thread]
    num_tiles, panel_bytes = ceil_div(num_rows, int_tile.ROWS), op.format.panel_bytes
    first, end = num_tiles * block // num_blocks, num_tiles * (block + 1) // num_blocks
    weight = op.weight + panel * panel_bytes
    ahead = op.weight + (panel + 1) % op.num_panels * panel_bytes
    bias = op.bias + (panel * PANEL if jit.not_null(op.bias) else 0)
    out = op.out.data + panel * (LANES if op.is_gated else PANEL)
    for tile in range(first, end):
        row = num_rows * tile // num_tiles
        rows = num_rows * (tile + 1) // num_tiles - row
        for index in range(rows):
            work.row_offsets[index] = (row + index) * op.x.stride
        int_tile.matmul(op.format, work, rows, op.x.data, weight, ahead, tile - first, end - first)
        _store(op, work.tile, rows, bias, out + row * op.out.stride)


@emits_ir
def _store(
    code: CodeGen, op: Fields, tile: Pointer, rows: Value, bias: Pointer, out: Pointer
) -> None:
    for row in code.range(rows):
        vectors = [(tile + row * PANEL + half).load() for half in (0, LANES)]
        target = out + row * op.out.stride
        epilogue(code, [vectors], bias, op.is_gated, op.accumulate, target, op.out.stride)


ENTRY_POINTS = (
    row_entry_point(args.PrepareBlocksArgs, prepare_blocks),
    row_entry_point(args.IntEmbedArgs, embed),
    jit.entry_point(args.IntLinearArgs, count_tasks, int_linear),
)
