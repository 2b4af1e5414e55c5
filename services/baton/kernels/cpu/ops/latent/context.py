"""What the indexer and latent attention share: finding a context's rows, and scoring them.

A task is one row of the batch and one split of its context. The rows of a tile are cached rows and
its columns are heads, so each cached row is read once for all heads, wherever it lies.
"""

import math
from collections.abc import Iterator

from baton.kernels.cpu.compiler.jit import Address, Fields, emits_ir, jitted, not_null
from baton.kernels.cpu.compiler.target import LANES, OPERAND_PACK, PANEL, TARGET, TILE_ROWS
from baton.kernels.cpu.compiler.vector import (
    F32,
    I16,
    I64,
    INTS,
    CodeGen,
    Pointer,
    Value,
    transpose,
)
from baton.kernels.cpu.ops.common.codec import dequantize_row
from baton.kernels.cpu.ops.common.rows import locate_row
from baton.kernels.cpu.ops.common.tile import RegisterTile
from baton.kernels.cpu.ops.latent.args import CHUNK, LatentCacheArgs, LatentReadArgs

# A chunk is padded to whole tiles for the scores, and to whole unrolled steps for the values.
CHUNK_ALIGNMENT = math.lcm(TILE_ROWS, 4)
PREFETCH_ROWS = 2 * TILE_ROWS


@jitted
def row_address(cache: LatentCacheArgs, span: int, index: int) -> int:
    """Returns the address of the cached row with this index in a span's context."""
    table = cache.block_table
    page, row = divmod(index - table.num_skipped_rows[span], cache.page_rows)
    start = cache.memory + table.pages[span * table.stride + page] * cache.page_bytes
    return int(start + row * cache.vector_bytes)


@jitted
def count_visible(cache: LatentCacheArgs, span: int, position: int) -> int:
    """Counts the cached rows that the query at `position` sees."""
    num_listed = (position + 1) // cache.tokens_per_row - cache.block_table.num_skipped_rows[span]
    return int(min(num_listed, cache.max_visible))


def specialize_dtype(code: CodeGen, cache: Fields) -> Iterator[str]:
    """Emits the body once for each dtype that unquantized rows may have, and yields its name."""
    for dtype in dict.fromkeys(["float32", TARGET.dtype]):
        with code.when(cache.is_float32.equals(int(dtype == "float32"))):
            yield dtype


def row_pointer(address: Value, dtype: str) -> Pointer:
    """Casts a row's address to a pointer to `dtype`."""
    element = F32 if dtype == "float32" else I16
    return Pointer(address.code, address.cast("inttoptr", element.as_pointer()).ir, dtype)


@jitted
def tasks_per_row(op: LatentReadArgs) -> int:
    """Returns the most splits that a row can have in this batch. Each has a task and a partial."""
    return int(max(1, min(op.max_splits, op.num_partials // max(1, op.num_rows[0]))))


@jitted
def count_tasks(op: LatentReadArgs) -> int:
    return int(op.num_rows[0] * tasks_per_row(op))


@jitted
def count_merge_tasks(op: LatentReadArgs) -> int:
    return int(op.num_rows[0] if tasks_per_row(op) > 1 else 0)


@jitted
def split_context(op: LatentReadArgs, row: int) -> tuple[int, int, int, int]:
    """Returns a row's span, its position, its number of visible rows and its number of splits."""
    span, position = locate_row(op.spans, row)
    total = 0
    for index in range(op.num_caches):
        total += count_visible(op.caches[index], span, position)
    return span, position, total, max(1, min(tasks_per_row(op), total // op.min_split_rows))


@jitted
def list_chunk(
    cache: LatentCacheArgs, row: int, span: int, position: int, start: int, end: int, out: Address
) -> None:
    """Lists the addresses of a chunk of visible rows from `start` on, and of some to prefetch.

    Entries from `end` on repeat the last address.
    """
    capacity = CHUNK + PREFETCH_ROWS
    count = min(end - start, capacity)
    if not_null(cache.hot_buffers) and cache.hot_buffers[span] >= 0:
        hot_rows = cache.hot_table.pages + (span * cache.max_visible + start)
        selected = cache.selection.data + (row * cache.selection.stride + start)
        for index in range(count):
            if hot_rows[index] >= 0:
                out[index] = cache.hot_memory + hot_rows[index] * cache.vector_bytes
            else:
                out[index] = row_address(cache, span, selected[index])
    elif not_null(cache.selection.data):
        selected = cache.selection.data + (row * cache.selection.stride + start)
        for index in range(count):
            out[index] = row_address(cache, span, selected[index])
    else:
        num_rows = (position + 1) // cache.tokens_per_row
        first, num_done = start + num_rows - count_visible(cache, span, position), 0
        while num_done < count:  # a page at a time
            run = min(count - num_done, cache.page_rows - (first + num_done) % cache.page_rows)
            address, vector_bytes = row_address(cache, span, first + num_done), cache.vector_bytes
            for index in range(run):
                out[num_done + index] = address + index * vector_bytes
            num_done += run
    for index in range(count, min(count + CHUNK_ALIGNMENT + PREFETCH_ROWS, capacity)):
        out[index] = out[count - 1]


@emits_ir
def pack_queries(code: CodeGen, op: Fields, work: Fields, q: Pointer, width: Value) -> None:
    """Transposes the heads' queries into panels. Columns past the last head may hold anything."""
    for first in code.range(op.num_heads, step=LANES):
        for index in code.range((op.num_heads - first).min(LANES)):
            for k in code.range(op.depth, step=LANES):
                vector = (q + (first + index) * width + k).load().keep_first(width - k, 0.0)
                (work.keys + index * op.pitch + k).store(vector)
        columns = work.queries + first // PANEL * PANEL * op.depth + (first & LANES) * OPERAND_PACK
        for k in code.range(op.depth, step=LANES * OPERAND_PACK):
            heads = [(work.keys + op.pitch * index + k).read(INTS) for index in range(LANES)]
            for term, vector in enumerate(transpose(heads)):
                (columns + (k + term * OPERAND_PACK) * PANEL).write(vector)


def head_panels(code: CodeGen, op: Fields) -> Iterator[tuple[Value, int]]:
    """Emits a loop over the panels of heads, and yields each one's first head and vector count.

    A last panel whose heads fit in one vector has only one.
    """
    in_full_panels = (op.num_heads + (LANES - 1)) // PANEL * PANEL
    for head in code.range(in_full_panels, step=PANEL):
        yield head, 2
    with code.when(in_full_panels < op.num_heads):
        yield in_full_panels, 1


def stage_rows(
    code: CodeGen, op: Fields, work: Fields, cache: Fields, first: Value, out: Pointer
) -> None:
    """Copies one tile of listed rows to `out` as operands, and prefetches a later tile's rows."""
    for dtype in specialize_dtype(code, cache):
        for index in code.range(TILE_ROWS):
            row, ahead = (
                row_pointer((work.addresses + first + index + shift).read(I64), dtype)
                for shift in (0, PREFETCH_ROWS)
            )
            target, step = out + index * op.pitch, LANES * OPERAND_PACK
            # Whole vectors that already have the operands' dtype are copied without conversion.
            copied = cache.width // step * step if dtype == out.dtype else index * 0
            for k in code.range(copied, step=step):
                (ahead + k).prefetch()
                (target + k).write((row + k).read(INTS))
            for k in code.range(op.depth - copied, step=LANES):
                (ahead + copied + k).prefetch()
                vector = (row + copied + k).load().keep_first(cache.width - copied - k, 0.0)
                (target + copied + k).store(vector)


@emits_ir
def stage_quantized_rows(
    code: CodeGen, op: Fields, work: Fields, codec: Fields, first: Value
) -> None:
    """Dequantizes one tile of listed rows into `work.keys`, and prefetches a later tile's rows."""
    for index in code.range(TILE_ROWS):
        entry, target = work.addresses + first + index, work.keys + (first + index) * op.pitch
        row, ahead = ((entry + shift).read_pointer(codec.levels) for shift in (0, PREFETCH_ROWS))
        dequantize_row(code, codec, row, ahead, target)
        for k in code.range(op.depth - codec.num_features, step=LANES):
            (target + codec.num_features + k).store(code.constant(0.0))


def score_tile(
    code: CodeGen, op: Fields, work: Fields, keys: Pointer, head: Value, num_vectors: int
) -> RegisterTile:
    """Multiplies one tile of staged rows by the panel of queries that begins at `head`."""
    tile = RegisterTile(code, TILE_ROWS, OPERAND_PACK, num_vectors)
    for k in tile.steps(op.depth):
        cols_lo = work.queries + head * op.depth + k * PANEL
        tile.step(keys + k, op.pitch, cols_lo, cols_lo + LANES * OPERAND_PACK)
    return tile
