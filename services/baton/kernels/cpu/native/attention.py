"""Causal attention straight from the pages.

A task is one piece of a span and one KV head. All its queries (rows times grouped heads) go through
the context together, a chunk at a time, with a running softmax. The pieces of a bundle are one
task, which reads their common prefix once. Here positions count from the start of the span's page
table, which a window moves on.
"""

import math

from baton.kernels.cpu.native import amx, pages, softmax, tiled
from baton.kernels.cpu.native.bridge import (
    Address,
    address_of,
    as_stored,
    ceil_div,
    emitted,
    kernel,
    reader,
)
from baton.kernels.cpu.native.rows import convert
from baton.kernels.cpu.native.target import HAS_AMX, LANES, PAIR, QUERY_ROWS
from baton.kernels.cpu.native.vector import I32, INTS, SHORTS, Code, Pointer, Value
from baton.kernels.cpu.records import (
    BLOCK,
    CHUNK,
    Attend,
    Bundle,
    Piece,
    Pool,
    Table,
    Workspace,
    words_of,
)

_as_piece, _as_table, _as_workspace = reader(Piece), reader(Table), reader(Workspace)
_PIECE_WORDS, _WORKSPACE_WORDS = words_of(Piece), words_of(Workspace)
_as_bundle, _BUNDLE_WORDS = reader(Bundle), words_of(Bundle)
_GRAIN = amx.DEPTH if HAS_AMX else BLOCK  # of the positions that are mixed
_CHUNK = CHUNK // 2 if HAS_AMX else CHUNK  # tiles load slowly from beyond the L1 cache
_LOG2_E = math.log2(math.e)


@kernel
def count(op: Attend) -> int:
    return int(op.piece_count[0] * op.kv_heads)


@kernel
def find_piece(op: Attend, task: int) -> tuple[int, Piece, Address]:
    """A task's head, its piece, and that span's pages."""
    head, index = divmod(task, op.piece_count[0])
    piece = _as_piece(op.pieces + index * _PIECE_WORDS)
    table = _as_table(op.page_table)
    return head, piece, table.pages + (piece.span * table.stride + head * table.head_stride)


@kernel
def _unpack(op: Attend, task: int, thread: int) -> tuple[int, Piece, Address, Pool, Workspace]:
    head, piece, table = find_piece(op, task)
    space = _as_workspace(op.workspaces + thread * _WORKSPACE_WORDS)
    return head, piece, table, pages.as_pool(op.pool), space


@kernel
def extent(op: Attend, piece: Piece) -> tuple[int, int, int]:
    """Where the piece's first block starts, its first visible position, and its own first."""
    own = piece.position - _as_table(op.page_table).skipped[piece.span]
    seen = max(own + 1 - op.window, 0)
    return seen if pages.as_pool(op.pool).page_size % BLOCK else seen - seen % BLOCK, seen, own


@kernel
def rotate_head(
    op: Attend, x: Address, gain: Address, eps: float, position: int, out: Address
) -> None:
    """One head's optional norm, then RoPE."""
    width, rope = pages.as_pool(op.pool).width, op.rope + position * op.rope_width
    if address_of(gain):
        squares = x[0] * x[0]
        for d in range(1, width):
            squares += x[d] * x[d]
        scale = 1 / math.sqrt(squares / width + eps)
        for d in range(width):
            out[d] = x[d] * scale * gain[d]
        x = out
    half = op.rope_width // 2
    for d in range(half):
        first, second, cos, sin = x[d], x[half + d], rope[d], rope[half + d]
        out[d] = first * cos - second * sin
        out[half + d] = second * cos + first * sin
    for d in range(2 * half, width):
        out[d] = x[d]


@kernel
def write(op: Attend, task: int, thread: int) -> None:
    head, piece, table, pool, space = _unpack(op, task, thread)
    width, own = pool.width, extent(op, piece)[2]
    key, value = space.staged, space.staged + pool.padded_width
    for row in range(piece.rows):
        k = op.qkv + ((piece.row + row) * op.qkv_stride + (op.heads + head) * width)
        rotate_head(op, k, op.k_gain, op.k_eps, piece.position + row, space.rotated)
        for d in range(0, width, LANES):
            convert(space.rotated + d, key + d)
        for d in range(width):  # a vector could reach past the last row
            space.rotated[d] = k[op.kv_heads * width + d]
        for d in range(0, width, LANES):
            convert(space.rotated + d, value + d)
        slot = pages.slot_of(pool, table, own + row)
        pages.write_row(pool, pages.block_of(pool, slot, op.layer, head), slot, key, value)


@kernel
def count_bundles(op: Attend) -> int:
    return int(op.bundle_count[0] * op.kv_heads) if address_of(op.bundles) else count(op)


@kernel
def attend(op: Attend, bundle_task: int, thread: int) -> None:
    task, pieces, shared = bundle_task, 1, 0
    if address_of(op.bundles):
        head, index = divmod(bundle_task, op.bundle_count[0])
        bundle = _as_bundle(op.bundles + index * _BUNDLE_WORDS)
        task, pieces, shared = head * op.piece_count[0] + bundle.piece, bundle.pieces, bundle.shared
    _, piece, _, _, space = _unpack(op, task, thread)
    queries = piece.rows * (op.heads // op.kv_heads)  # all pieces of a bundle have as many

    for n in range(pieces):
        _begin(op, task + n, space, n * queries)
    if shared:
        _read(op, task, thread, 0, pieces * queries, 0, shared, task, shared)
    for n in range(pieces):
        piece = find_piece(op, task + n)[1]
        origin, _, own = extent(op, piece)
        following = min(task + n + 1, count(op) - 1), shared * (n + 1 < pieces)
        length = own + piece.rows - origin
        _read(op, task + n, thread, n * queries, queries, shared, length, *following)
        _end(op, task + n, space, n * queries)


@kernel
def _begin(op: Attend, task: int, space: Workspace, query: int) -> None:
    """Puts a piece's queries in the workspace, from `query` on."""
    head, piece, _, pool, _ = _unpack(op, task, 0)
    width, padded, group = pool.width, pool.padded_width, op.heads // op.kv_heads
    for row in range(piece.rows):
        for member in range(head * group, (head + 1) * group):
            q = op.qkv + ((piece.row + row) * op.qkv_stride + member * width)
            _prefetch(op.out + ((piece.row + row) * op.out_stride + member * width), width)
            _prefetch(q + piece.rows * op.qkv_stride, width)  # its counterpart in the next piece
            rotate_head(op, q, op.q_gain, op.q_eps, piece.position + row, space.rotated)
            _start(
                space.rotated,
                width,
                padded,
                space.queries + query * padded,
                space.sums + query * padded,
            )
            space.peaks[query], space.totals[query] = -math.inf, 0
            query += 1


@kernel
def _read(
    op: Attend,
    task: int,
    thread: int,
    query: int,
    queries: int,
    begin: int,
    stop: int,
    next_task: int,
    next_begin: int,
) -> None:
    """Takes queries from `query` on through a part of the context, which counts from its origin."""
    head, piece, table, pool, space = _unpack(op, task, thread)
    padded, group, scale = pool.padded_width, op.heads // op.kv_heads, op.scale * _LOG2_E
    origin, seen, own = extent(op, piece)
    tiles, length = ceil_div(queries, QUERY_ROWS), stop - begin
    height, shaped = ceil_div(queries, tiles), 0
    # Chunks are of equal size, since each has the time to prefetch only as much as it reads.
    chunk = ceil_div(ceil_div(length, _GRAIN), ceil_div(length, _CHUNK)) * _GRAIN
    for index in range(ceil_div(length, chunk)):
        start = origin + begin + index * chunk
        end = min(start + chunk, origin + stop)
        blocks = ceil_div(end - start, BLOCK)
        _list_blocks(op, task, start - origin, blocks + 3, space.blocks)
        if end - origin < stop:
            _list_blocks(op, task, end - origin, blocks + 1, space.upcoming)
        else:
            _list_blocks(op, next_task, next_begin, blocks + 1, space.upcoming)
        _stage(pool, table, op.layer, head, start, seen, end, space)
        blocks = ceil_div(end - start, _GRAIN) * (_GRAIN // BLOCK)
        for tile in range(tiles):
            first = tile * height
            rows = min(height, queries - first)
            if HAS_AMX and rows != shaped:
                tiled.shape(rows)
                shaped = rows
            softmax.score(space, query + first, rows, blocks, padded, tile == 0)
            piece_row, member = divmod(first, group)
            for row in range(rows):
                if HAS_AMX:
                    tiled.stay_awake()
                visible = min(own + piece_row + 1, end) - start
                hidden = own + piece_row + 1 - op.window - start
                softmax.weigh(
                    space, query + first + row, row, hidden, visible, blocks, padded, scale
                )
                piece_row, member = (
                    (piece_row + 1, 0) if member + 1 == group else (piece_row, member + 1)
                )
            softmax.mix(space, query + first, rows, blocks, padded, tile == 0)


@kernel
def _end(op: Attend, task: int, space: Workspace, query: int) -> None:
    head, piece, _, pool, _ = _unpack(op, task, 0)
    group = op.heads // op.kv_heads
    for row in range(piece.row, piece.row + piece.rows):
        for member in range(head * group, (head + 1) * group):
            out = op.out + (row * op.out_stride + member * pool.width)
            _scale(space.sums + query * pool.padded_width, 1 / space.totals[query], pool.width, out)
            query += 1


@kernel
def _list_blocks(op: Attend, task: int, offset: int, blocks: int, out: Address) -> None:
    """The addresses of a task's blocks after `offset` positions. At its end, the last repeats."""
    head, piece, table, pool, _ = _unpack(op, task, 0)
    origin, _, own = extent(op, piece)
    start, last = origin + offset, own + piece.rows - 1
    for index in range(blocks):
        slot = pages.slot_of(pool, table, min(start + index * BLOCK, last))
        out[index] = address_of(pages.block_of(pool, slot, op.layer, head))


@kernel
def _stage(
    pool: Pool,
    table: Address,
    layer: int,
    head: int,
    start: int,
    seen: int,
    end: int,
    space: Workspace,
) -> None:
    """Replaces each listed block that cannot be read where it lies with a copy."""
    size = 2 * BLOCK * pool.padded_width
    for index in range(ceil_div(end - start, BLOCK)):
        position = start + index * BLOCK
        valid = min(end - position, BLOCK)
        block, staged = as_stored(space.blocks[index]), space.staged + index * size
        if pool.page_size % BLOCK:  # the positions are not one block of the pool
            for d in range(size):
                staged[d] = 0
            for row in range(valid):
                slot = pages.slot_of(pool, table, position + row)
                pages.copy_row(pool, pages.block_of(pool, slot, layer, head), slot, staged, row)
            space.blocks[index] = address_of(staged)
        elif valid < BLOCK or position < seen:
            _copy_valid(block, staged, seen - position, valid, pool.padded_width)
            space.blocks[index] = address_of(staged)
    if (end - start - 1) % _GRAIN < _GRAIN - BLOCK:  # one more is read, and must hold no NaN
        last = ceil_div(end - start, BLOCK) - 1
        space.blocks[last + 1] = space.blocks[last]


@emitted
def _start(
    code: Code, x: Pointer, width: Value, padded: Value, query: Pointer, sums: Pointer
) -> None:
    for d in code.range(padded, LANES):
        (query + d).store((x + d).load().first(width - d, 0.0))
        (sums + d).store(code.constant(0.0))


@emitted
def _scale(code: Code, x: Pointer, factor: Value, width: Value, out: Pointer) -> None:
    for d, rest in code.vectors(width):
        (out + d).store((x + d).load() * factor, rest)


@emitted
def _prefetch(code: Code, floats: Pointer, size: Value) -> None:
    for d in code.range(size, 16):
        (floats + d).prefetch()


@emitted
def _copy_valid(
    code: Code, block: Pointer, out: Pointer, first: Value, end: Value, width: Value
) -> None:
    """Copies a block with zeros for the other slots' values: a weight of 0 does not stop a NaN."""
    kind = INTS if block.dtype == "float32" else SHORTS
    for d in code.range(width * BLOCK, LANES):
        (out + d).write((block + d).read(kind))
    terms = code.constant([lane % PAIR for lane in range(LANES)], INTS)
    for row in code.range(BLOCK, PAIR):
        keep = (terms < (end - row).cast("trunc", I32)) & (
            terms > (first - row - 1).cast("trunc", I32)
        )
        for d in code.range(width * PAIR, LANES):
            offset = (row + BLOCK) * width + d
            (out + offset).write((block + offset).read(kind).where(keep, 0))
