"""The kernels that write latent rows to the cache, either as they are or compressed."""

import math

from baton.kernels.cpu.compiler import jit
from baton.kernels.cpu.compiler.jit import Address, Fields, emits_ir, jitted
from baton.kernels.cpu.compiler.target import LANES
from baton.kernels.cpu.compiler.vector import I64, CodeGen, Pointer, Value, Variable
from baton.kernels.cpu.ops.common import activations
from baton.kernels.cpu.ops.common.codec import quantize_row
from baton.kernels.cpu.ops.common.rows import apply_rope, locate_row, rms_norm, row_entry_point
from baton.kernels.cpu.ops.latent import args, attention, context, indexer
from baton.kernels.cpu.ops.latent.indexer_codec import quantize_key


@jitted
def write_latent(op: args.WriteLatentArgs, row: int, thread: int) -> None:
    span, position = locate_row(op.spans, row)
    x, address = op.x.data + row * op.x.stride, context.row_address(op.caches[0], span, position)
    _write_row(op.caches[0], x, address, op.workspaces[thread].row)


@jitted
def compress(op: args.CompressArgs, row: int, thread: int) -> None:
    source, target, work = op.caches[0], op.target, op.workspaces[thread]
    span, position = locate_row(op.spans, row)
    block_size = target.tokens_per_row
    if (position + 1) % block_size:  # only the last position of a block has work to do
        return
    start = position + 1 - block_size
    num_earlier = block_size if op.overlap and start else 0
    for index in range(num_earlier + block_size):
        work.addresses[index] = context.row_address(source, span, start - num_earlier + index)
    _softmax_pool(op, source, target, work, num_earlier)
    rms_norm(work.row, target.width, op.norm.weight, op.norm.eps, work.row)
    apply_rope(op.rope, work.row, target.width, start)
    _write_row(
        target, work.row, context.row_address(target, span, position // block_size), work.row
    )


@jitted
def _write_row(cache: args.LatentCacheArgs, x: Address, address: int, scratch: Address) -> None:
    if not (jit.not_null(cache.codec) or jit.not_null(cache.indexer_codec)):
        _write_unquantized(cache, x, address)
        return
    for k in range(cache.width):  # quantizing overwrites its input
        scratch[k] = x[k]
    if jit.not_null(cache.codec):
        quantize_row(cache.codec, scratch, jit.as_bytes(address))
    else:
        quantize_key(cache.indexer_codec, scratch, jit.as_bytes(address))


@emits_ir
def _write_unquantized(code: CodeGen, cache: Fields, x: Pointer, address: Value) -> None:
    for dtype in context.specialize_dtype(code, cache):
        for k, remaining in code.vectors(cache.width):
            (context.row_pointer(address, dtype) + k).store((x + k).load(), remaining)


@emits_ir
def _softmax_pool(
    code: CodeGen, op: Fields, source: Fields, target: Fields, work: Fields, num_earlier: Value
) -> None:
    """Computes each feature's softmax-weighted sum over the listed rows, into `work.row`.

    A source row is `[values | gates]`. The first `num_earlier` rows belong to the previous block,
    and contribute the first half of their values and gates. With overlap, this block's rows
    contribute the second half.
    """
    gate_offset, num_rows = source.width // 2, num_earlier + target.tokens_per_row

    def value_and_gate(index: Value, k: Value, dtype: str) -> tuple[Value, Value]:
        is_earlier = index < num_earlier
        column = k.where(is_earlier, k + op.overlap * target.width)
        bias = op.bias + index.where(is_earlier, index - num_earlier) * gate_offset + column
        row = context.row_pointer((work.addresses + index).read(I64), dtype) + column
        return row.load(), (row + gate_offset).load() + bias.load()

    for dtype in context.specialize_dtype(code, source):
        for k in code.range(target.width, step=LANES):
            max_gate = Variable(code.constant(-math.inf))
            denominator, acc = Variable(code.constant(0.0)), Variable(code.constant(0.0))
            for index in code.range(num_rows):
                max_gate.value = max_gate.value.max(value_and_gate(index, k, dtype)[1])
            for index in code.range(num_rows):
                value, gate = value_and_gate(index, k, dtype)
                weight = activations.exp(gate - max_gate.value)
                denominator.value += weight
                acc.value = value.fma(weight, acc.value)
            (work.row + k).store(acc.value / denominator.value)


ENTRY_POINTS = (
    row_entry_point(args.WriteLatentArgs, write_latent),
    row_entry_point(args.CompressArgs, compress),
    row_entry_point(args.QuantizeQueriesArgs, indexer.quantize_queries),
    jit.entry_point(args.IndexerArgs, context.count_tasks, indexer.select_rows),
    jit.entry_point(args.MergeIndexerArgs, context.count_merge_tasks, indexer.merge),
    jit.entry_point(args.LatentAttentionArgs, context.count_tasks, attention.attention),
    jit.entry_point(args.MergeLatentAttentionArgs, context.count_merge_tasks, attention.merge),
)
