"""The grouped matmuls, which multiply each chosen expert's weights by the rows that chose it.

In the gate and up projection, a task is one panel and one block of assignments. In the down
projection, a task owns some columns of the output, and adds every block to them in order. No two
threads add to the same element, so the result does not depend on timing.
"""

import numpy as np

from baton.kernels.cpu.compiler import jit
from baton.kernels.cpu.compiler.jit import Address, Fields, ceil_div, emits_ir, jitted, not_null
from baton.kernels.cpu.compiler.target import LANES, PACK, PANEL, TILE_ROWS
from baton.kernels.cpu.compiler.vector import I64, CodeGen, Pointer, Value, Variable
from baton.kernels.cpu.ops.common import activations, fp8_tile, int_tile
from baton.kernels.cpu.ops.common.rows import row_entry_point
from baton.kernels.cpu.ops.common.tile import RegisterTile
from baton.kernels.cpu.ops.linear.kernel import PREFETCHES
from baton.kernels.cpu.ops.moe import args, routing


@jitted
def count_gate_up_tasks(op: args.GateUpArgs) -> int:
    return int(op.buffers.num_blocks[0] * op.num_panels)


@jitted
def gate_up(op: args.GateUpArgs, task: int, thread: int) -> None:
    buffers, work = op.buffers, op.workspaces[thread]
    block, panel = divmod(task, op.num_panels)
    weight = _panel_of(op, block, panel)
    ahead = _panel_of(op, block + (panel + 1) // op.num_panels, (panel + 1) % op.num_panels)
    start = buffers.block_starts[block]
    count = buffers.block_starts[block + 1] - start
    num_tiles = _count_tiles(op, count)
    if op.format.num_fp8_blocks:
        weight = fp8_tile.prepare_panel(op, weight, num_tiles, thread)
    for tile in range(num_tiles):
        first, end = start + count * tile // num_tiles, start + count * (tile + 1) // num_tiles
        for index in range(first, end):
            work.row_offsets[index - first] = buffers.sorted_ids[index] // op.top_k * op.x.stride
        _matmul(op, work, end - first, weight, ahead, tile, num_tiles)
        _add_bias(op, work, end - first, block, panel)
        hidden = buffers.hidden + first * op.hidden_stride
        if op.is_gated:
            _store_glu(op, work.tile, end - first, hidden + panel * LANES)
        else:
            _store_activated(op, work.tile, end - first, hidden + panel * PANEL)


@jitted
def count_down_tasks(op: args.DownArgs) -> int:
    return ceil_div(op.num_panels, op.panels_per_task) if op.num_rows[0] else 0


@jitted
def down(op: args.DownArgs, task: int, thread: int) -> None:
    buffers, work = op.buffers, op.workspaces[thread]
    lo, hi = task * op.panels_per_task, min((task + 1) * op.panels_per_task, op.num_panels)
    for row in range(0 if op.accumulate else op.num_rows[0]):
        out = op.out.data + row * op.out.stride
        for column in range(lo * PANEL, hi * PANEL):
            out[column] = 0
    for block in range(buffers.num_blocks[0]):
        start = buffers.block_starts[block]
        count = buffers.block_starts[block + 1] - start
        num_tiles = _count_tiles(op, count)
        for panel in range(lo, hi):
            weight, is_last = _panel_of(op, block, panel), panel + 1 >= hi
            ahead = _panel_of(op, block + 1, lo) if is_last else weight + op.format.panel_bytes
            if op.format.num_fp8_blocks:
                weight = fp8_tile.prepare_panel(op, weight, num_tiles, thread)
            for tile in range(num_tiles):
                first = start + count * tile // num_tiles
                end = start + count * (tile + 1) // num_tiles
                for index in range(first, end):
                    work.row_offsets[index - first] = index * op.x.stride
                _matmul(op, work, end - first, weight, ahead, tile, num_tiles)
                _add_bias(op, work, end - first, block, panel)
                for index in range(first, end):
                    assignment = buffers.sorted_ids[index]
                    result = work.tile + (index - first) * PANEL
                    out = op.out.data + (assignment // op.top_k * op.out.stride + panel * PANEL)
                    _add_weighted(result, buffers.topk_weights[assignment], out)


@jitted
def _count_tiles(op: args.GroupedMatmulArgs, rows: int) -> int:
    return ceil_div(rows, int_tile.ROWS if not_null(op.format.integers) else TILE_ROWS)


@jitted
def _panel_of(op: args.GroupedMatmulArgs, block: int, panel: int) -> Address:
    """Returns a panel of a block's expert. Blocks beyond the last one stand for the last."""
    expert = op.buffers.block_experts[min(block, op.buffers.num_blocks[0] - 1)]
    return jit.as_bytes(op.weights[expert]) + panel * op.format.panel_bytes


@jitted
def _add_bias(
    op: args.GroupedMatmulArgs, work: args.MoEWorkspace, rows: int, block: int, panel: int
) -> None:
    """Adds a panel of the bias of a block's expert, if it has one, to the rows of `work.tile`."""
    if not_null(op.biases):
        bias = jit.as_floats(op.biases[op.buffers.block_experts[block]]) + panel * PANEL
        for row in range(rows):
            _add_weighted(bias, np.float32(1), work.tile + row * PANEL)


@jitted
def _matmul(
    op: args.GroupedMatmulArgs,
    work: args.MoEWorkspace,
    rows: int,
    panel: Address,
    ahead: Address,
    tile: int,
    num_tiles: int,
) -> None:
    """Multiplies the rows of `op.x` at `work.row_offsets` by a panel, into `work.tile`.

    As in the dense matmul, each of a panel's tiles prefetches a share of the next panel, `ahead`,
    and a single tile leaves prefetching to the hardware.
    """
    x = op.x.data
    if not_null(op.format.integers):
        int_tile.matmul(op.format, work, rows, jit.as_bytes(x), panel, ahead, tile, num_tiles)
        return
    if op.format.num_fp8_blocks:
        ahead = panel if num_tiles == 1 else ahead + op.format.panel_bytes * tile // num_tiles
        _matmul_fp8_tile(op, work, rows, x, panel, num_tiles, ahead)
        return
    prefetch_step = ceil_div(PACK * PANEL // PREFETCHES, num_tiles)
    share = jit.as_stored(ahead) + op.depth * PANEL * tile // num_tiles
    if num_tiles == 1:
        share, prefetch_step = jit.as_stored(panel), 0
    _matmul_tile(work, rows, x, jit.as_stored(panel), op.depth, share, prefetch_step)


@emits_ir
def _matmul_fp8_tile(
    code: CodeGen,
    op: Fields,
    work: Fields,
    num_rows: Value,
    x: Pointer,
    panel: Pointer,
    num_tiles: Value,
    ahead: Pointer,
) -> None:
    for rows in code.switch_on(num_rows, up_to=TILE_ROWS):
        starts = [x + (work.row_offsets + row).read(I64) for row in range(rows)]
        for row, vectors in enumerate(fp8_tile.matmul(code, op, starts, panel, num_tiles, ahead)):
            for vector, result in enumerate(vectors):
                (work.tile + (row * PANEL + vector * LANES)).store(result)


@emits_ir
def _matmul_tile(
    code: CodeGen,
    work: Fields,
    num_rows: Value,
    x: Pointer,
    panel: Pointer,
    depth: Value,
    ahead: Pointer,
    prefetch_step: Value,
) -> None:
    for rows in code.switch_on(num_rows, up_to=TILE_ROWS):
        starts = [x + (work.row_offsets + row).read(I64) for row in range(rows)]
        tile, prefetched = RegisterTile(code, rows), Variable(prefetch_step * 0)
        for k in tile.steps(depth):
            for _ in range(PREFETCHES):
                (ahead + prefetched.value).prefetch()
                prefetched.value += prefetch_step
            cols = panel + k * PANEL
            tile.step_rows([start + k for start in starts], cols, cols + LANES * PACK)
        for row in range(rows):
            for vector in range(2):
                (work.tile + (row * PANEL + vector * LANES)).store(tile.result(row, vector))


@emits_ir
def _store_glu(code: CodeGen, op: Fields, tile: Pointer, rows: Value, out: Pointer) -> None:
    for row in code.range(rows):
        gates, ups = (tile + row * PANEL).load(), (tile + row * PANEL + LANES).load()
        (out + row * op.hidden_stride).store(activations.glu(gates, ups, op.glu))


@emits_ir
def _store_activated(code: CodeGen, op: Fields, tile: Pointer, rows: Value, out: Pointer) -> None:
    for row in code.range(rows):
        for k in (0, LANES):
            activated = activations.activate((tile + row * PANEL + k).load(), op.glu.activation)
            (out + row * op.hidden_stride + k).store(activated)


@emits_ir
def _add_weighted(code: CodeGen, result: Pointer, weight: Value, out: Pointer) -> None:
    for k in (0, LANES):
        (out + k).store((result + k).load().fma(weight, (out + k).load()))


ENTRY_POINTS = (
    row_entry_point(args.RouteArgs, routing.route),
    jit.entry_point(args.SortAssignmentsArgs, jit.single_task, routing.sort_assignments),
    jit.entry_point(args.GateUpArgs, count_gate_up_tasks, gate_up),
    jit.entry_point(args.DownArgs, count_down_tasks, down),
)
