"""Computes the indexer's scores, `sum(head_weight * relu(query . key))`, for a chunk of keys.

Only their order matters, so constant positive factors are left out.

FP4 is multiplied as 8-bit integers where the target has such dot products, which are twice as fast
as those of bfloat16. Twice an E2M1 value is an integer of at most 12. Eight times that still fits,
so the blocks of a key or a query share one scale without rounding if theirs are within a factor of
8 of each other (4 for queries without VNNI). After the Hadamard transform they nearly always are.
"""

import functools

import numpy as np
from llvmlite import ir

from baton.kernels.cpu.compiler.jit import Address, Fields, as_ints, emits_ir, jitted, not_null
from baton.kernels.cpu.compiler.target import LANES, PANEL, TARGET, TILE_ROWS
from baton.kernels.cpu.compiler.vector import (
    F32,
    FLOATS,
    FOREIGN,
    I8,
    I16,
    I32,
    I64,
    INTS,
    CodeGen,
    Pointer,
    Value,
    Variable,
    deinterleave,
)
from baton.kernels.cpu.ops.common import int_tile
from baton.kernels.cpu.ops.common.codec import TABLE, decode_fp8, look_up
from baton.kernels.cpu.ops.latent import context
from baton.kernels.cpu.ops.latent.args import (
    FP4_BLOCK,
    FP4_DOUBLED,
    FP4_KEY_OFFSET,
    FP4_TABLES,
    IndexerArgs,
    IndexerWorkspace,
    LatentReadWorkspace,
)

f32 = np.float32
i32 = np.int32
_HAS_INT_DOT = TARGET.has_int_dot
_HAS_VNNI = "avx512vnni" in TARGET.isa.features
# A query's largest feature becomes 1 or 1.5 times this. Without VNNI, two products share 16 bits.
_QUERY_UNITS = 64 if _HAS_VNNI else 32
_MAX_WIDTH = 4 * FP4_BLOCK  # also the stride of the rows in `IndexerWorkspace.key_bytes`
_WORDS = ir.VectorType(I16, 2 * LANES)


@jitted
def prepare_queries(
    op: IndexerArgs, work: LatentReadWorkspace, scan: IndexerWorkspace, row: int
) -> None:
    """Lays out one row's queries and head weights for `score_chunk`."""
    q, width = op.q.data + row * op.q.stride, op.caches[0].width
    for head in range(op.num_heads):
        scan.head_weights[head] = op.head_weights.data[row * op.head_weights.stride + head]
    if _uses_integers(op):
        for head in range(op.num_heads):
            _pack_integer_query(scan, head, q + head * width, width)
    else:
        context.pack_queries(op, work, q, width)


@jitted
def score_chunk(
    op: IndexerArgs, work: LatentReadWorkspace, scan: IndexerWorkspace, size: int
) -> None:
    """Scores the keys in `work.addresses` into `scan.ranks`, as integers that sort alike."""
    cache = op.caches[0]
    if _uses_integers(op):
        _sum_integer_tiles(op, work, scan, cache.indexer_codec, size)
    else:
        for first in range(0, size, TILE_ROWS):
            if not_null(cache.indexer_codec):
                _stage_quantized_keys(op, work, scan, cache.indexer_codec, first)
            else:
                _stage_keys(op, work, scan, cache, first)
            _sum_float_tile(op, work, scan, first)
    _rank(scan, size)


@jitted
def _uses_integers(op: IndexerArgs) -> bool:
    codec = op.caches[0].indexer_codec
    return _HAS_INT_DOT and not_null(codec) and codec.is_fp4 > 0


@jitted
def _pack_integer_query(scan: IndexerWorkspace, head: int, q: Address, width: int) -> None:
    """Converts one head's FP4 values to integers, and moves their scale to the head's weight."""
    bits, exponent = as_ints(q), i32(27 << 23)  # which keeps `factor` finite
    for k in range(width):
        exponent = max(exponent, i32(bits[k] & 0x7F800000))
    power = i32(exponent).view(f32)
    factor, total = f32(_QUERY_UNITS) / power, i32(0)
    scan.head_weights[head] *= power
    for first in range(0, width, FP4_BLOCK):
        for pair in range(FP4_BLOCK // 2):  # a block's even features come first, as in the keys
            even = i32(np.rint(q[first + 2 * pair] * factor))
            odd = i32(np.rint(q[first + 2 * pair + 1] * factor))
            scan.key_bytes[first + pair] = even
            scan.key_bytes[first + FP4_BLOCK // 2 + pair] = odd
            total = i32(total + even + odd)
    scan.dot_offsets[head] = -FP4_KEY_OFFSET * total
    column = scan.query_words + (head // PANEL * PANEL * (width // 4) + head % PANEL)
    for word in range(width // 4):
        column[word * PANEL] = as_ints(scan.key_bytes)[word]


@emits_ir
def _sum_integer_tiles(
    code: CodeGen, op: Fields, work: Fields, scan: Fields, codec: Fields, size: Value
) -> None:
    if not _HAS_INT_DOT:
        return
    rows, num_words = int_tile.ROWS, codec.rotation_size >> 2
    for first in code.range(size, step=rows):
        for index in code.range(rows):
            _stage_integer_key(code, work, scan, codec, first + index, index)
        for head, num_vectors in context.head_panels(code, op):
            columns = [head + vector * LANES for vector in range(num_vectors)]
            offsets = [(scan.dot_offsets + column).read(INTS) for column in columns]
            dots = [[Variable(offset) for offset in offsets] for _ in range(rows)]
            for word in code.range(num_words):
                panel = scan.query_words + head * num_words + word * PANEL
                queries = [(panel + vector * LANES).read(INTS) for vector in range(num_vectors)]
                for row, accumulators in enumerate(dots):
                    key = (scan.key_bytes + word * 4 + row * _MAX_WIDTH).read(I32).splat()
                    for acc, query in zip(accumulators, queries, strict=True):
                        acc.value = _add_byte_dots(acc.value, key, query)
            results = [[acc.value.max(0).cast("sitofp", FLOATS) for acc in row] for row in dots]
            _add_heads(op, scan, first, head, results)


def _stage_integer_key(
    code: CodeGen, work: Fields, scan: Fields, codec: Fields, entry: Value, tile_row: Value
) -> None:
    """Converts an FP4 key to unsigned bytes, in units of the largest scale of its blocks."""
    key = _listed_key(work, codec, entry)
    scales, out = key + codec.code_bytes, scan.key_bytes + tile_row * _MAX_WIDTH
    exponents = [(scales + block).read(I8).cast("zext", I64) for block in range(4)]
    largest = functools.reduce(Value.max, exponents)
    (scan.key_scales + entry).write(largest.cast("trunc", I32) << 23)
    for block, exponent in enumerate(exponents):
        with code.when(codec.rotation_size > block * FP4_BLOCK):
            table = codec.tables + (largest - exponent).min(FP4_TABLES - 1) * 16
            pairs = (key + block * FP4_BLOCK // 2).read(ir.VectorType(I32, 4))
            nibbles = pairs.shuffle(pairs >> 4, list(range(8))) & 0x0F0F0F0F
            values = look_up(table.read(TABLE), nibbles.bitcast(ir.VectorType(I8, FP4_BLOCK)))
            (out + block * FP4_BLOCK).write(values)


def _add_byte_dots(acc: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each lane the dot product of its four unsigned and four signed bytes."""
    code, prefix = acc.code, f"{FOREIGN}llvm.x86."
    if _HAS_VNNI:
        return code.call(f"{prefix}avx512.vpdpbusd.512", INTS, acc, unsigned, signed)
    multiply, widen = "avx2.pmadd.ub.sw", "avx2.pmadd.wd"
    if LANES == 16:
        multiply, widen = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
    operands = (each.bitcast(ir.VectorType(I8, 4 * LANES)) for each in (unsigned, signed))
    pairs = code.call(prefix + multiply, _WORDS, *operands)
    return acc + code.call(prefix + widen, INTS, pairs, pairs.like(1))


@emits_ir
def _stage_keys(
    code: CodeGen, op: Fields, work: Fields, scan: Fields, cache: Fields, first: Value
) -> None:
    context.stage_rows(code, op, work, cache, first, work.keys)
    for row in range(TILE_ROWS):
        (scan.key_scales + first + row).write(code.constant(1.0, F32))


@emits_ir
def _stage_quantized_keys(
    code: CodeGen, op: Fields, work: Fields, scan: Fields, codec: Fields, first: Value
) -> None:
    """Converts one tile of keys to operands, which represent them exactly."""
    table = code.constant([sign * each for sign in (1, -1) for each in FP4_DOUBLED], TABLE)
    for index in code.range(TILE_ROWS):
        key, out = _listed_key(work, codec, first + index), work.keys + index * op.pitch
        scales, key_scale = key + codec.code_bytes, scan.key_scales + first + index
        with code.when(codec.is_fp4.equals(0)):
            key_scale.write(scales.read(F32))
            for k in code.range(codec.rotation_size, step=32):
                words = (key + k).read(ir.VectorType(I8, 32)).cast("zext", ir.VectorType(I16, 32))
                for part, vector in enumerate(decode_fp8(words << 8, 3)):
                    (out + k + part * LANES).store(vector)
        with code.when(codec.is_fp4 > 0):
            key_scale.write(code.constant(1.0, F32))
            for k in code.range(codec.rotation_size, step=FP4_BLOCK):
                scale = ((scales + k // FP4_BLOCK).read(I8).cast("zext", I32) << 23).bitcast(F32)
                pairs = (key + (k >> 1)).read(TABLE)
                order = [lane // 2 + lane % 2 * 16 for lane in range(FP4_BLOCK)]
                values = look_up(table, (pairs & 15).shuffle(pairs >> 4, order))
                for lane in range(0, FP4_BLOCK, LANES):
                    lanes = values.shuffle(values, list(range(lane, lane + LANES)))
                    (out + k + lane).store(lanes.cast("sitofp", FLOATS) * scale)


def _listed_key(work: Fields, codec: Fields, entry: Value) -> Pointer:
    """Returns a pointer to the bytes of a listed key, and prefetches a later key."""
    listed = work.addresses + entry
    ahead = (listed + context.PREFETCH_ROWS).read_pointer(codec.tables)
    for offset in (0, codec.code_bytes >> 1, codec.code_bytes + 3):
        (ahead + offset).prefetch()
    key: Pointer = listed.read_pointer(codec.tables)
    return key


@emits_ir
def _sum_float_tile(code: CodeGen, op: Fields, work: Fields, scan: Fields, first: Value) -> None:
    for head, num_vectors in context.head_panels(code, op):
        tile = context.score_tile(code, op, work, work.keys, head, num_vectors)
        vectors = range(num_vectors)
        results = [
            [tile.result(row, each).max(0.0) for each in vectors] for row in range(TILE_ROWS)
        ]
        _add_heads(op, scan, first, head, results)


def _add_heads(
    op: Fields, scan: Fields, first: Value, head: Value, results: list[list[Value]]
) -> None:
    """Adds a tile's weighted results to each key's vector in `scan.sums`, or begins that vector."""
    columns = [head + vector * LANES for vector in range(len(results[0]))]
    weights = [(scan.head_weights + column).load() for column in columns]
    for row, vectors in enumerate(results):
        target = scan.sums + (first + row) * LANES
        total = target.load().where(head > 0, 0.0)
        for column, weight, vector in zip(columns, weights, vectors, strict=True):
            total = vector.fma(weight, total).keep_first(op.num_heads - column, total)
        target.store(total)


@emits_ir
def _rank(code: CodeGen, scan: Fields, size: Value) -> None:
    """Adds up the lanes of each key's vector, for a whole vector of keys at a time."""
    for first in code.range(size, step=LANES):
        sums = [(scan.sums + (first + row) * LANES).load() for row in range(LANES)]
        while len(sums) > 1:
            halves = map(deinterleave, sums[0::2], sums[1::2])
            sums = [even + odd for even, odd in halves]
        bits = (sums[0] * (scan.key_scales + first).load()).bitcast(INTS)
        (scan.ranks + first).write((bits.like(-(2**31)) - bits).where(bits < 0, bits))
