"""The kernels of the dense matmul, the embedding lookup and the row gather.

A matmul task multiplies one block of rows by one panel of weights. The bias, the residual and
SwiGLU are fused into the matmul's epilogue.
"""

from baton.kernels.cpu.compiler import amx, jit
from baton.kernels.cpu.compiler.jit import Fields, ceil_div, emits_ir, jitted, not_null
from baton.kernels.cpu.compiler.target import BF16_DOT, HAS_AMX, LANES, LINE, PACK, PANEL, TILE_ROWS
from baton.kernels.cpu.compiler.vector import I64, CodeGen, Pointer, Value, Variable
from baton.kernels.cpu.ops.common.activations import LOG2_E
from baton.kernels.cpu.ops.common.rows import copy_vector, rms_norm, row_entry_point
from baton.kernels.cpu.ops.common.tile import RegisterTile
from baton.kernels.cpu.ops.linear import args

PREFETCHES = max(1, PACK * PANEL // LINE)  # the cache lines of weights that one k step consumes
_BLOCK_OPERANDS = 256 * 1024 // (2 if BF16_DOT else 4)  # a block of rows stays in the L2 cache
_MIN_BLOCK_ROWS = 2 * amx.ROWS if HAS_AMX else 4 * TILE_ROWS  # every block needs a whole tile
# These two make the extra rows of a verification step nearly free on Zen 4 and Zen 5, which are
# the processors that have bfloat16 dots but no AMX. A small batch is one tile that fills all 32
# registers, and it prefetches this many elements ahead of its reads.
_MAX_TILE_ROWS, _STREAM_LEAD = (14, 96 * LINE) if BF16_DOT and not HAS_AMX else (TILE_ROWS, 0)


@jitted
def embed(op: args.EmbedArgs, row: int, thread: int) -> None:
    token = op.input_ids[row] - op.vocab_start
    out = op.out.data + row * op.out.stride
    if not 0 <= token < op.vocab_size:
        for k in range(op.depth):
            out[k] = 0.0
        return
    column = op.table + (token // PANEL * PANEL * op.depth + token % PANEL * PACK)
    # The values are collected at the front of the row, then converted in place from the back.
    stored = jit.as_stored(out)
    for k in range(op.depth):
        stored[k] = column[k // PACK * PANEL * PACK + k % PACK]
    for k in range(op.depth - LANES, -1, -LANES):
        copy_vector(stored + k, out + k)


@jitted
def gather_row(op: args.GatherRowsArgs, row: int, thread: int) -> None:
    source, target = op.x.data + op.indices[row] * op.x.stride, op.out.data + row * op.out.stride
    for k in range(0, op.out.stride, LANES):
        copy_vector(source + k, target + k)


@jitted
def prepare_input(op: args.PrepareInputArgs, row: int, thread: int) -> None:
    x, out = op.x.data + row * op.x.stride, op.out.data + row * op.out.stride
    padded = ceil_div(op.width, LANES) * LANES
    for head in range(op.num_heads):
        rms_norm(x + head * op.width, op.width, op.norm.weight, op.norm.eps, out + head * padded)


@jitted
def count_row_blocks(op: args.MatmulArgs) -> int:
    return ceil_div(op.num_rows[0], max(_BLOCK_OPERANDS // op.depth, _MIN_BLOCK_ROWS))


@jitted
def count_tasks(op: args.MatmulArgs) -> int:
    return count_row_blocks(op) * op.num_panels


@jitted
def linear(op: args.LinearArgs, task: int, thread: int, num_threads: int) -> None:
    block, panel = divmod(task, op.num_panels)
    num_rows, num_blocks, panel_size = op.num_rows[0], count_row_blocks(op), op.depth * PANEL
    use_amx = HAS_AMX and op.depth % amx.DEPTH == 0
    num_tiles = ceil_div(num_rows, 2 * amx.ROWS if use_amx else TILE_ROWS)
    if num_rows <= _MAX_TILE_ROWS:
        num_tiles = 1
    first, end = num_tiles * block // num_blocks, num_tiles * (block + 1) // num_blocks
    weight = op.weight + panel * panel_size

    # `ahead` points to the panel that this thread will multiply next, and each tile prefetches a
    # share of it. The thread pool gives each thread a contiguous range of tasks, which ends at
    # `queue_end` (see `_start_op` in `runtime/threads/kernel.py`). After the last of those, the
    # next panel is the thread's first one of the next matmul.
    ahead = op.weight + (panel + 1) % op.num_panels * panel_size
    queue_end = num_blocks * op.num_panels * (thread + 1) // num_threads
    if task + 1 == queue_end and not_null(op.next_weight):
        ahead = op.next_weight + op.next_num_panels * thread // num_threads * op.next_depth * PANEL
    # The elements between two prefetches. A tile issues `PREFETCHES` of them in each k step, so
    # this task's `end - first` tiles together cover one panel.
    prefetch_step = ceil_div(PACK * PANEL // PREFETCHES, end - first)
    if num_tiles == 1 and not use_amx:
        # The weights are then one sequential stream. Prefetching a whole panel ahead would make it
        # two, which is slower. Without a lead, the stream is left to the hardware prefetcher.
        ahead, prefetch_step = weight + _STREAM_LEAD, prefetch_step if _STREAM_LEAD else 0

    x = op.x.data + panel // op.panels_per_head * op.depth
    bias = op.bias + (panel * PANEL if not_null(op.bias) else 0)
    out = op.out.data + panel * (LANES if op.is_gated else PANEL)
    if HAS_AMX and use_amx:  # the constant lets Numba drop this branch on other targets
        _matmul_amx(op, num_tiles, first, end, x, weight, ahead, bias, out)
        return
    for tile in range(first, end):
        row = num_rows * tile // num_tiles
        _matmul_tile(
            num_rows * (tile + 1) // num_tiles - row,
            x + row * op.x.stride,
            op.x.stride,
            weight,
            op.depth,
            ahead + panel_size * (tile - first) // (end - first),
            prefetch_step,
            bias,
            op.is_gated,
            op.accumulate,
            out + row * op.out.stride,
            op.out.stride,
        )


@emits_ir
def _matmul_tile(
    code: CodeGen,
    num_rows: Value,
    x: Pointer,
    x_stride: Value,
    panel: Pointer,
    depth: Value,
    ahead: Pointer,
    prefetch_step: Value,
    bias: Pointer,
    is_gated: Value,
    accumulate: Value,
    out: Pointer,
    out_stride: Value,
) -> None:
    """Multiplies a tile of rows by one panel, and prefetches from `ahead` meanwhile."""
    for rows in code.switch_on(num_rows, up_to=_MAX_TILE_ROWS):
        tile = RegisterTile(code, rows)
        prefetched = Variable(prefetch_step * 0)
        for k in tile.steps(depth):
            for _ in range(PREFETCHES):
                (ahead + prefetched.value).prefetch()
                prefetched.value += prefetch_step
            tile.step(x + k, x_stride, panel + k * PANEL, panel + k * PANEL + LANES * PACK)
        results = [[tile.result(row, vector) for vector in range(2)] for row in range(rows)]
        epilogue(code, results, bias, is_gated, accumulate, out, out_stride)


@emits_ir
def _matmul_amx(
    code: CodeGen,
    op: Fields,
    num_tiles: Value,
    first: Value,
    end: Value,
    x: Pointer,
    panel: Pointer,
    ahead: Pointer,
    bias: Pointer,
    out: Pointer,
) -> None:
    """Multiplies the tiles of rows from `first` to `end` by one panel, on AMX.

    A tile is split into an upper and a lower half. They may overlap, so that all halves have the
    same height. Registers 0 to 3 hold the accumulators, 4 and 5 the halves' rows of `x`, and 6 and
    7 the weights.
    """
    code.builder.function.attributes.add("noinline")
    num_rows = op.num_rows.read(I64)
    height = (num_rows + num_tiles * 2 - 1) // (num_tiles * 2)
    amx_regs = amx.AmxTiles(code)
    amx_regs.configure([height] * 6 + [amx.ROWS] * 2)
    results, prefetched = code.stack_buffer("float32", 2 * amx.ROWS * PANEL), Variable(first * 0)
    lines_per_step = (end - first + (amx.DEPTH * PANEL // LINE - 1)) // (end - first)
    for index in code.range(end - first):
        first_row = num_rows * (first + index) // num_tiles
        tile_rows = num_rows * (first + index + 1) // num_tiles - first_row
        half_starts = tile_rows * 0, tile_rows - height
        for register in range(4):
            amx_regs.zero(register)
        for k in code.range(op.depth, step=amx.DEPTH):
            for _ in code.range(lines_per_step):
                (ahead + prefetched.value).prefetch()
                prefetched.value += LINE
            for half, start in enumerate(half_starts):
                operands = x + (first_row + start) * op.x.stride + k
                amx_regs.load(4 + half, operands, op.x.stride, stream=True)
                for vector in range(2):
                    if not half:
                        weights = panel + k * PANEL + vector * LANES * PACK
                        amx_regs.load(6 + vector, weights, PANEL * PACK)
                    amx_regs.matmul(2 * half + vector, 4 + half, 6 + vector)
        for register in range(4):
            corner = results + half_starts[register // 2] * PANEL + register % 2 * LANES
            amx_regs.store(register, corner, PANEL)
        for row in code.range(tile_rows):
            amx_regs.keep_warm()
            vectors = [(results + row * PANEL + vector * LANES).load() for vector in range(2)]
            target = out + (first_row + row) * op.out.stride
            epilogue(code, [vectors], bias, op.is_gated, op.accumulate, target, op.out.stride)


def epilogue(
    code: CodeGen,
    results: list[list[Value]],
    bias: Pointer,
    is_gated: Value,
    accumulate: Value,
    out: Pointer,
    out_stride: Value,
) -> None:
    """Adds the bias to a tile's `[rows][2]` vectors, applies SwiGLU or the residual, and stores."""
    biases = [Variable(code.constant(0.0)) for _ in range(2)]
    with code.when(bias.not_null):
        for vector in range(2):
            biases[vector].value = (bias + vector * LANES).load()
    for row, vectors in enumerate(results):
        cols_lo, cols_hi = (vectors[vector] + biases[vector].value for vector in range(2))
        target = out + out_stride * row
        with code.when(is_gated > 0):  # SwiGLU: `cols_lo` is the gate, and `cols_hi` is up
            target.store(cols_lo * cols_hi / ((cols_lo * -LOG2_E).exp2() + 1.0))
        with code.when(accumulate > 0):
            target.store(target.load() + cols_lo)
            (target + LANES).store((target + LANES).load() + cols_hi)
        with code.when((is_gated + accumulate).equals(0)):
            target.store(cols_lo)
            (target + LANES).store(cols_hi)


ENTRY_POINTS = (
    row_entry_point(args.EmbedArgs, embed),
    row_entry_point(args.GatherRowsArgs, gather_row),
    row_entry_point(args.PrepareInputArgs, prepare_input),
    jit.entry_point(args.LinearArgs, count_tasks, linear, pass_num_threads=True),
)
