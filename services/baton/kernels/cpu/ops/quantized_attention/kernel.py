"""The kernels of causal attention over quantized pages.

Tasks and the online softmax are those of `attention/kernel.py`. Keys and values are stored divided
by their per-channel scales and Hadamard-transformed, and neither is undone here. The queries are
transformed to match the keys instead, and the output is transformed back at the end.
"""

import math

from baton.kernels.cpu.compiler import jit
from baton.kernels.cpu.compiler.jit import Address, ceil_div, jitted
from baton.kernels.cpu.ops.attention import inner_loops
from baton.kernels.cpu.ops.attention.args import CHUNK, SLAB
from baton.kernels.cpu.ops.attention.kernel import (
    context_bounds,
    count_head_segments,
    locate,
    norm_and_rope,
    norm_head,
    sink_weight,
)
from baton.kernels.cpu.ops.attention.layout import slot_of
from baton.kernels.cpu.ops.common.activations import LOG2_E
from baton.kernels.cpu.ops.common.codec import hadamard, quantize_row
from baton.kernels.cpu.ops.quantized_attention import args, layout, matmuls
from baton.kernels.cpu.ops.quantized_attention.args import QuantizedAttentionArgs


@jitted
def write_kv(op: QuantizedAttentionArgs, task: int, thread: int) -> None:
    head, segment, pages = locate(op, task)
    pool, work = op.pool, op.workspaces[thread]
    codec, dim, first_query = pool.codec, pool.head_dim, context_bounds(op, segment)[2]
    key, value, x = work.scratch, work.scratch + codec.vector_bytes, work.head_scratch
    for row in range(segment.num_rows):
        k = op.qkv.data + ((segment.first_row + row) * op.qkv.stride + (op.num_heads + head) * dim)
        norm_and_rope(op, k, op.k_norm, segment.position + row, x)
        for d in range(dim):
            x[d] /= op.key_scales[head * dim + d]
        quantize_row(codec, x, key)
        v = norm_head(k + op.num_kv_heads * dim, op.v_norm, dim, x)
        for d in range(dim):
            x[d] = v[d] / op.value_scales[head * dim + d]
        quantize_row(codec, x, value)
        slot = slot_of(pool, pages, first_query + row)
        layout.move_row(codec, layout.slab_of(pool, slot, op.layer, head), slot, key, value, 1)


@jitted
def attention(op: QuantizedAttentionArgs, task: int, thread: int) -> None:
    kv_head, segment, _ = locate(op, task)
    pool, work = op.pool, op.workspaces[thread]
    codec, dim, padded = pool.codec, pool.head_dim, pool.padded_dim
    origin, _, first_query = context_bounds(op, segment)
    gqa_ratio, code_scale = op.num_heads // op.num_kv_heads, matmuls.code_scale(codec)
    num_queries, length = segment.num_rows * gqa_ratio, first_query + segment.num_rows - origin

    for query in range(num_queries):
        row, head = query // gqa_ratio, kv_head * gqa_ratio + query % gqa_ratio
        q = op.qkv.data + ((segment.first_row + row) * op.qkv.stride + head * dim)
        x = work.queries + query * padded
        norm_and_rope(op, q, op.q_norm, segment.position + row, x)
        for d in range(dim):
            x[d] *= op.key_scales[kv_head * dim + d]
        hadamard(codec, x, dim, 0)
        for d in range(padded):
            work.acc[query * padded + d] = 0
        work.max_scores[query], work.denominators[query] = -math.inf, 0

    num_tiles, scale = ceil_div(num_queries, matmuls.ROWS), op.scale * LOG2_E * code_scale
    chunk_size = ceil_div(ceil_div(length, SLAB), ceil_div(length, CHUNK)) * SLAB
    for chunk in range(ceil_div(length, chunk_size)):
        start, end = origin + chunk * chunk_size, origin + min((chunk + 1) * chunk_size, length)
        num_slabs = ceil_div(end - start, SLAB)
        _list_slabs(op, task, start - origin, num_slabs + 1, work.slabs)
        if end - origin < length:
            _list_slabs(op, task, end - origin, num_slabs + 1, work.next_slabs)
        else:
            next_task = min(task + 1, count_head_segments(op) - 1)
            _list_slabs(op, next_task, 0, num_slabs + 1, work.next_slabs)
        _copy_to_scratch(op, task, start, end, work)
        matmuls.load_chunk_scales(codec, work, num_slabs)
        for tile in range(num_tiles):
            first = num_queries * tile // num_tiles
            height = num_queries * (tile + 1) // num_tiles - first
            matmuls.compute_scores(codec, work, first, height, num_slabs, padded)
            for i in range(height):
                stop = first_query + (first + i) // gqa_ratio + 1 - start
                inner_loops.softmax_step(
                    work, first + i, i, stop - op.window, stop, num_slabs, padded, scale
                )
            matmuls.accumulate_values(codec, work, first, height, num_slabs, padded)

    for query in range(num_queries):
        row, head = query // gqa_ratio, kv_head * gqa_ratio + query % gqa_ratio
        out = op.out.data + ((segment.first_row + row) * op.out.stride + head * dim)
        sink = sink_weight(op, head, work.max_scores[query] * op.scale * code_scale)
        acc, factor = work.acc + query * padded, code_scale / (work.denominators[query] + sink)
        hadamard(codec, acc, dim, 1)
        for d in range(dim):
            out[d] = acc[d] * factor * op.value_scales[kv_head * dim + d]


@jitted
def _list_slabs(
    op: QuantizedAttentionArgs, task: int, offset: int, count: int, out: Address
) -> None:
    """Lists the addresses of `count` slabs, from `offset` positions after the task's origin.

    Entries beyond the end of the context repeat its last slab.
    """
    head, segment, pages = locate(op, task)
    origin, _, first_query = context_bounds(op, segment)
    pool, start, last = op.pool, origin + offset, first_query + segment.num_rows - 1
    for index in range(count):
        slot = slot_of(pool, pages, min(start + index * SLAB, last))
        out[index] = jit.address_of(layout.slab_of(pool, slot, op.layer, head))


@jitted
def _copy_to_scratch(
    op: QuantizedAttentionArgs, task: int, start: int, end: int, work: args.QuantizedWorkspace
) -> None:
    """Copies each listed slab that cannot be read in place, and lists the copy instead.

    That is a slab with slots outside the visible context, which may hold NaN, or any slab if
    pages do not consist of whole slabs.
    """
    head, segment, pages = locate(op, task)
    pool, codec, first_visible = op.pool, op.pool.codec, context_bounds(op, segment)[1]
    slab_bytes = 2 * SLAB * codec.vector_bytes
    for index in range(ceil_div(end - start, SLAB)):
        position, scratch = start + index * SLAB, work.scratch + index * slab_bytes
        first, stop = max(first_visible - position, 0), min(end - position, SLAB)
        if pool.page_size % SLAB or stop - first < SLAB:
            for byte in range(slab_bytes):
                scratch[byte] = 0
            for row in range(first, stop):
                slot = slot_of(pool, pages, position + row)
                slab = layout.slab_of(pool, slot, op.layer, head)
                layout.copy_row(codec, slab, slot, scratch, row)
            work.slabs[index] = jit.address_of(scratch)


ENTRY_POINTS = (
    jit.entry_point(args.QuantizedWriteKVArgs, count_head_segments, write_kv),
    jit.entry_point(QuantizedAttentionArgs, count_head_segments, attention),
    jit.entry_point(args.QuantizedGatherScatterArgs, jit.single_task, layout.gather_scatter),
    jit.entry_point(args.QuantizedCopyPageArgs, jit.single_task, layout.copy_page),
)
