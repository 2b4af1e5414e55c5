"""The kernels of causal attention, which read keys and values straight from the pool's pages.

A *segment* is up to `SEGMENT_ROWS` consecutive tokens of one span. A `head_seg` is the index of a
pair of a KV head and a segment: `kv_head * num_segments + segment`.

A *task* is what a thread runs at a time. In `write_kv` it is one such pair. In `attention` it is a
KV head and a `SegmentGroup`, which is usually one segment. A task has a *query* for each token and
each query head of its KV head, so 8 tokens with 4 query heads per KV head make 32 queries. They go
through the context together, a chunk at a time, with an online softmax as in FlashAttention.

Positions count from one of four points:

- `segment.position`, which RoPE uses, counts from the start of the sequence.
- Most others count from the first page in the span's block table, which is later than the start of
  the sequence under a sliding window.
- Those named `rel_*` count from the segment's `origin`, where reading starts. That is the first
  position in the window, rounded down to a slab if pages consist of whole slabs.
- Those named `*_in_chunk` count from the start of the current chunk.
"""

import math

import numpy as np

from baton.kernels.cpu.compiler import amx, jit
from baton.kernels.cpu.compiler.jit import Address, ceil_div, emits_ir, jitted, not_null
from baton.kernels.cpu.compiler.target import HAS_AMX, LANES, PACK, QUERY_ROWS
from baton.kernels.cpu.compiler.vector import I32, INTS, SHORTS, CodeGen, Pointer, Value
from baton.kernels.cpu.ops.attention import args, inner_loops, layout
from baton.kernels.cpu.ops.attention.args import CHUNK, SLAB, AttentionArgs, PagedWorkspace
from baton.kernels.cpu.ops.common.activations import LOG2_E
from baton.kernels.cpu.ops.common.args import RmsNormArgs
from baton.kernels.cpu.ops.common.rows import copy_vector

_CHUNK_ALIGNMENT = amx.DEPTH if HAS_AMX else SLAB  # `probs @ values` reads this many at a time
_MAX_CHUNK = CHUNK // 2 if HAS_AMX else CHUNK  # AMX loads slowly from outside the L1 cache


@jitted
def count_head_segments(op: AttentionArgs) -> int:
    """Counts the pairs of a KV head and a segment."""
    return int(op.num_segments[0] * op.num_kv_heads)


@jitted
def locate(op: AttentionArgs, head_seg: int) -> tuple[int, args.QuerySegment, Address]:
    """Returns the pair's KV head, its segment, and the pages of the segment's span."""
    head, index = divmod(head_seg, op.num_segments[0])
    segment, table = op.segments[index], op.block_table
    return head, segment, table.pages + (segment.span * table.stride + head * table.head_stride)


@jitted
def context_bounds(op: AttentionArgs, segment: args.QuerySegment) -> tuple[int, int, int]:
    """Returns three positions: where reading starts, the first visible one, and the first query's.

    Reading starts at the beginning of a slab if pages consist of whole slabs.
    """
    first_query = segment.position - op.block_table.num_skipped_rows[segment.span]
    first_visible = max(first_query + 1 - op.window, 0)
    origin = first_visible if op.pool.page_size % SLAB else first_visible - first_visible % SLAB
    return origin, first_visible, first_query


@jitted
def norm_head(x: Address, norm: RmsNormArgs, head_dim: int, out: Address) -> Address:
    """Returns one head's RMS norm, which it writes to `out`, or returns `x` if there is no norm."""
    weight = norm.weight
    if not not_null(weight):
        return x
    squares = x[0] * x[0]
    for d in range(1, head_dim):
        squares += x[d] * x[d]
    scale = 1 / math.sqrt(squares / head_dim + norm.eps)
    for d in range(head_dim):
        out[d] = x[d] * scale * weight[d]
    return out


@jitted
def sink_weight(op: AttentionArgs, head: int, max_logit: float) -> np.float32:
    """Returns what a head's sink adds to a softmax denominator that is relative to `max_logit`.

    If that overflows, the output becomes zero, which is then correct to float32's precision.
    """
    return np.float32(math.exp(op.sinks[head] - max_logit) if not_null(op.sinks) else 0)


@jitted
def norm_and_rope(
    op: AttentionArgs, x: Address, norm: RmsNormArgs, position: int, out: Address
) -> None:
    """Applies the optional RMS norm and then RoPE to one query head or key head."""
    head_dim, rope = op.pool.head_dim, op.cos_sin_cache + position * op.rotary_dim
    x, half = norm_head(x, norm, head_dim, out), op.rotary_dim // 2
    for d in range(half):
        first, second, cos, sin = x[d], x[half + d], rope[d], rope[half + d]
        out[d] = first * cos - second * sin
        out[half + d] = second * cos + first * sin
    for d in range(2 * half, head_dim):
        out[d] = x[d]


@jitted
def write_kv(op: AttentionArgs, head_seg: int, thread: int) -> None:
    head, segment, pages = locate(op, head_seg)
    pool, work = op.pool, op.workspaces[thread]
    dim, first_query = pool.head_dim, context_bounds(op, segment)[2]
    key, value = work.scratch, work.scratch + pool.padded_dim
    for row in range(segment.num_rows):
        k = op.qkv.data + ((segment.first_row + row) * op.qkv.stride + (op.num_heads + head) * dim)
        norm_and_rope(op, k, op.k_norm, segment.position + row, work.head_scratch)
        for d in range(0, dim, LANES):
            copy_vector(work.head_scratch + d, key + d)
        # In `qkv`, this head's value lies `num_kv_heads` heads after its key.
        v = norm_head(k + op.num_kv_heads * dim, op.v_norm, dim, work.head_scratch)
        for d in range(dim):  # a vector load could run past the end of `qkv`
            work.head_scratch[d] = v[d]
        for d in range(0, dim, LANES):
            copy_vector(work.head_scratch + d, value + d)
        slot = layout.slot_of(pool, pages, first_query + row)
        layout.write_row(pool, layout.slab_of(pool, slot, op.layer, head), slot, key, value)


@jitted
def _count_tasks(op: AttentionArgs) -> int:
    if not_null(op.segment_groups):
        return int(op.num_segment_groups[0] * op.num_kv_heads)
    return count_head_segments(op)


@jitted
def attention(op: AttentionArgs, task: int, thread: int) -> None:
    """Takes all queries through the shared prefix, then each segment's through its own suffix."""
    head_seg, num_segments, prefix_len = task, 1, 0  # The task's segments start at `head_seg`.
    if not_null(op.segment_groups):
        head, index = divmod(task, op.num_segment_groups[0])
        group = op.segment_groups[index]
        head_seg = head * op.num_segments[0] + group.first_segment
        num_segments, prefix_len = group.num_segments, group.prefix_len
    segment, work = locate(op, head_seg)[1], op.workspaces[thread]
    num_q = segment.num_rows * (op.num_heads // op.num_kv_heads)  # the queries of each segment

    for n in range(num_segments):
        _load_queries(op, head_seg + n, work, n * num_q)
    if prefix_len:
        # All queries read positions 0 to `prefix_len`. The last two arguments say what to prefetch
        # at the end: the first segment's suffix, which starts at `prefix_len`.
        _attend_range(
            op, head_seg, thread, 0, num_segments * num_q, 0, prefix_len, head_seg, prefix_len
        )
    for n in range(num_segments):
        segment = locate(op, head_seg + n)[1]
        origin, _, first_query = context_bounds(op, segment)
        next_head_seg = min(head_seg + n + 1, count_head_segments(op) - 1)
        # Where to prefetch from: after the prefix if the next segment is in this group, else at 0.
        rel_next = prefix_len * (n + 1 < num_segments)
        rel_end = first_query + segment.num_rows - origin
        _attend_range(
            op, head_seg + n, thread, n * num_q, num_q, prefix_len, rel_end, next_head_seg, rel_next
        )
        _store_outputs(op, head_seg + n, work, n * num_q)


@jitted
def _load_queries(op: AttentionArgs, head_seg: int, work: PagedWorkspace, q_index: int) -> None:
    """Puts a segment's queries into the workspace from `q_index` on, and resets their state."""
    kv_head, segment, _ = locate(op, head_seg)
    dim, padded, gqa_ratio = op.pool.head_dim, op.pool.padded_dim, op.num_heads // op.num_kv_heads
    for row in range(segment.num_rows):
        for head in range(kv_head * gqa_ratio, (kv_head + 1) * gqa_ratio):
            q = op.qkv.data + ((segment.first_row + row) * op.qkv.stride + head * dim)
            _prefetch(op.out.data + ((segment.first_row + row) * op.out.stride + head * dim), dim)
            _prefetch(q + segment.num_rows * op.qkv.stride, dim)  # the next segment's query
            norm_and_rope(op, q, op.q_norm, segment.position + row, work.head_scratch)
            offset = q_index * padded
            _init_query(work.head_scratch, dim, padded, work.queries + offset, work.acc + offset)
            work.max_scores[q_index], work.denominators[q_index] = -math.inf, 0
            q_index += 1


@jitted
def _attend_range(
    op: AttentionArgs,
    head_seg: int,
    thread: int,
    q_index: int,
    num_queries: int,
    rel_start: int,
    rel_end: int,
    next_head_seg: int,
    rel_prefetch: int,
) -> None:
    """Takes the workspace's queries from `q_index` on through one range of the context.

    `rel_start` and `rel_end` count from the segment's origin (see `context_bounds`). During the
    last chunk, it prefetches the range of `next_head_seg` that starts at `rel_prefetch`.
    """
    segment, work, padded = locate(op, head_seg)[1], op.workspaces[thread], op.pool.padded_dim
    gqa_ratio, scale = op.num_heads // op.num_kv_heads, op.scale * LOG2_E
    origin, first_visible, first_query = context_bounds(op, segment)
    num_tiles, length = ceil_div(num_queries, QUERY_ROWS), rel_end - rel_start
    tile_height, configured_height = ceil_div(num_queries, num_tiles), 0
    # Split evenly, such as 300 positions into 160 + 140 and not 256 + 44. A chunk prefetches one
    # slab of the next chunk for each slab that it reads, so a short chunk would prefetch only part
    # of a long next chunk.
    num_units = ceil_div(ceil_div(length, _CHUNK_ALIGNMENT), ceil_div(length, _MAX_CHUNK))
    chunk_size = num_units * _CHUNK_ALIGNMENT
    for chunk in range(ceil_div(length, chunk_size)):
        start = origin + rel_start + chunk * chunk_size
        end = min(start + chunk_size, origin + rel_end)
        num_slabs = ceil_div(end - start, SLAB)
        _list_slabs(op, head_seg, start - origin, num_slabs + 3, work.slabs)
        if end - origin < rel_end:
            _list_slabs(op, head_seg, end - origin, num_slabs + 1, work.next_slabs)
        else:
            _list_slabs(op, next_head_seg, rel_prefetch, num_slabs + 1, work.next_slabs)
        _copy_to_scratch(op, head_seg, start, first_visible, end, work)
        num_slabs = ceil_div(end - start, _CHUNK_ALIGNMENT) * (_CHUNK_ALIGNMENT // SLAB)
        for tile in range(num_tiles):
            q_start = q_index + tile * tile_height
            height = min(tile_height, num_queries - tile * tile_height)
            if HAS_AMX and height != configured_height:
                inner_loops.configure_amx(height)
                configured_height = height
            inner_loops.compute_scores(work, q_start, height, num_slabs, padded, tile == 0)
            row, head = divmod(tile * tile_height, gqa_ratio)
            for i in range(height):
                if HAS_AMX:
                    inner_loops.keep_amx_warm()
                end_in_chunk = min(first_query + row + 1, end) - start
                start_in_chunk = first_query + row + 1 - op.window - start
                inner_loops.softmax_step(
                    work, q_start + i, i, start_in_chunk, end_in_chunk, num_slabs, padded, scale
                )
                row, head = (row + 1, 0) if head + 1 == gqa_ratio else (row, head + 1)
            inner_loops.accumulate_values(work, q_start, height, num_slabs, padded, tile == 0)


@jitted
def _store_outputs(op: AttentionArgs, head_seg: int, work: PagedWorkspace, q_index: int) -> None:
    """Divides a segment's accumulators by their softmax denominators, into the output."""
    kv_head, segment, _ = locate(op, head_seg)
    pool, gqa_ratio = op.pool, op.num_heads // op.num_kv_heads
    for row in range(segment.first_row, segment.first_row + segment.num_rows):
        for head in range(kv_head * gqa_ratio, (kv_head + 1) * gqa_ratio):
            out = op.out.data + (row * op.out.stride + head * pool.head_dim)
            acc = work.acc + q_index * pool.padded_dim
            sink = sink_weight(op, head, work.max_scores[q_index] * op.scale)
            _scale(acc, 1 / (work.denominators[q_index] + sink), pool.head_dim, out)
            q_index += 1


@jitted
def _list_slabs(op: AttentionArgs, head_seg: int, rel_start: int, count: int, out: Address) -> None:
    """Lists the addresses of `count` slabs, from `rel_start` positions after the segment's origin.

    Entries beyond the end of the context repeat its last slab.
    """
    head, segment, pages = locate(op, head_seg)
    origin, _, first_query = context_bounds(op, segment)
    pool, start, last = op.pool, origin + rel_start, first_query + segment.num_rows - 1
    for index in range(count):
        slot = layout.slot_of(pool, pages, min(start + index * SLAB, last))
        out[index] = jit.address_of(layout.slab_of(pool, slot, op.layer, head))


@jitted
def _copy_to_scratch(
    op: AttentionArgs, head_seg: int, start: int, first_visible: int, end: int, work: PagedWorkspace
) -> None:
    """Copies each listed slab that cannot be read in place, and lists the copy instead."""
    head, _, pages = locate(op, head_seg)
    pool, layer, slab_size = op.pool, op.layer, 2 * SLAB * op.pool.padded_dim
    for index in range(ceil_div(end - start, SLAB)):
        position = start + index * SLAB
        num_valid = min(end - position, SLAB)
        slab, scratch = jit.as_stored(work.slabs[index]), work.scratch + index * slab_size
        if pool.page_size % SLAB:  # consecutive positions may then lie in different slabs
            for d in range(slab_size):
                scratch[d] = 0
            for row in range(num_valid):
                slot = layout.slot_of(pool, pages, position + row)
                layout.copy_row(pool, layout.slab_of(pool, slot, layer, head), slot, scratch, row)
            work.slabs[index] = jit.address_of(scratch)
        elif num_valid < SLAB or position < first_visible:
            _copy_valid_slots(slab, scratch, first_visible - position, num_valid, pool.padded_dim)
            work.slabs[index] = jit.address_of(scratch)
    if (end - start - 1) % _CHUNK_ALIGNMENT < _CHUNK_ALIGNMENT - SLAB:
        # AMX reads one more slab than the chunk has, and that slab must not contain NaN.
        last = ceil_div(end - start, SLAB) - 1
        work.slabs[last + 1] = work.slabs[last]


@emits_ir
def _init_query(
    code: CodeGen, x: Pointer, dim: Value, padded: Value, query: Pointer, acc: Pointer
) -> None:
    for d in code.range(padded, step=LANES):
        (query + d).store((x + d).load().keep_first(dim - d, 0.0))
        (acc + d).store(code.constant(0.0))


@emits_ir
def _scale(code: CodeGen, x: Pointer, factor: Value, size: Value, out: Pointer) -> None:
    for d, remaining in code.vectors(size):
        (out + d).store((x + d).load() * factor, remaining)


@emits_ir
def _prefetch(code: CodeGen, floats: Pointer, size: Value) -> None:
    for d in code.range(size, step=16):
        (floats + d).prefetch()


@emits_ir
def _copy_valid_slots(
    code: CodeGen, slab: Pointer, out: Pointer, first: Value, end: Value, padded: Value
) -> None:
    """Copies a slab, and zeroes the values outside the slots from `first` to `end`.

    Those slots may hold NaN, which would survive multiplication by a probability of 0.
    """
    llvm_type = INTS if slab.dtype == "float32" else SHORTS
    for d in code.range(padded * SLAB, step=LANES):
        (out + d).write((slab + d).read(llvm_type))
    terms = code.constant([lane % PACK for lane in range(LANES)], INTS)
    for row in code.range(SLAB, step=PACK):
        is_before_end = terms < (end - row).cast("trunc", I32)
        is_valid = is_before_end & (terms > (first - row - 1).cast("trunc", I32))
        for d in code.range(padded * PACK, step=LANES):
            offset = (row + SLAB) * padded + d
            (out + offset).write((slab + offset).read(llvm_type).where(is_valid, 0))


ENTRY_POINTS = (
    jit.entry_point(args.WriteKVArgs, count_head_segments, write_kv),
    jit.entry_point(AttentionArgs, _count_tasks, attention),
    jit.entry_point(args.GatherScatterArgs, jit.single_task, layout.gather_scatter),
    jit.entry_point(args.CopyPageArgs, jit.single_task, layout.copy_page),
)
