"""Quantizes and dequantizes one KV row, in the formats that the reference backend defines."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from llvmlite import ir

from baton.kernels.cpu.compiler.jit import Address, Fields, emits_ir, jitted
from baton.kernels.cpu.compiler.target import LANES, TARGET
from baton.kernels.cpu.compiler.vector import (
    F32,
    FLOATS,
    FOREIGN,
    I8,
    I16,
    I32,
    INTS,
    CodeGen,
    Pointer,
    Value,
    Variable,
)
from baton.kernels.cpu.ops.common.args import CodecArgs

f32 = np.float32
i32 = np.int32
TABLE = ir.VectorType(I8, 16)  # the type of `CodecArgs.levels`
_HAS_FLOAT16 = TARGET.isa.name != "SSE2"


@emits_ir
def hadamard(code: CodeGen, codec: Fields, x: Pointer, size: Value, inverse: Value) -> None:
    """Applies the codec's randomized Hadamard transform or its inverse in place, if it has one."""
    with code.when(codec.rotation_size > 0):
        norm = code.constant(1.0) / codec.rotation_size.cast("sitofp", F32).splat().sqrt()
        for k in code.range(size, step=LANES):  # the butterflies within a vector
            signs = (codec.signs + (k & codec.rotation_size - 1)).load()
            vector = (x + k).load() * signs.where(inverse.equals(0), 1.0)
            for level in range(LANES.bit_length() - 1):
                partners = vector.shuffle(vector, [lane ^ 1 << level for lane in range(LANES)])
                sides = code.constant([1 - 2 * (lane >> level & 1) for lane in range(LANES)])
                vector = vector.fma(sides, partners)
            (x + k).store(vector)
        for gap in (gap for gap in (8, 16, 32, 64) if gap >= LANES):  # and those between vectors
            for start in code.range(size.where(codec.rotation_size > gap, 0), step=2 * gap):
                for k in code.range(gap, step=LANES):
                    first, second = x + start + k, x + start + k + gap
                    a, b = first.load(), second.load()
                    first.store(a + b)
                    second.store(a - b)
        for k in code.range(size, step=LANES):
            signs = (codec.signs + (k & codec.rotation_size - 1)).load()
            (x + k).store((x + k).load() * norm * signs.where(inverse > 0, 1.0))


@jitted
def quantize_row(codec: CodecArgs, x: Address, out: Address) -> None:
    """Writes the codes and scales of a float32 row to `out`. It overwrites `x`."""
    hadamard(codec, x, codec.num_features, 0)
    if codec.mantissa_bits:
        for k in range(codec.num_features):
            out[k] = _encode_fp8(x[k], codec.mantissa_bits, f32(codec.max_value))
        return
    for index in range(codec.num_features // codec.block_size):
        block, codes = x + index * codec.block_size, out + index * codec.block_size // 2
        scale = out + (codec.code_bytes + index * codec.scale_bytes)
        _quantize_block(codec, block, codes, scale)


@jitted
def _encode_fp8(value: f32, mantissa_bits: int, max_value: f32) -> int:
    """Rounds to the nearest FP8 code, with ties to even, and saturates at `max_value`."""
    magnitude, bias = min(abs(value), max_value), (64 >> mantissa_bits) - 1
    bits, dropped = f32(magnitude).view(i32), 23 - mantissa_bits
    rounded = bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1) >> dropped
    byte = rounded - (127 - bias << mantissa_bits)
    if bits < 128 - bias << 23:
        # The code is subnormal. Adding a float whose last bit is worth one code rounds it.
        byte = f32(magnitude + i32(128 - bias + dropped << 23).view(f32)).view(i32) & 0xFF
    return int(byte | f32(value).view(i32) >> 24 & 0x80)


@emits_ir
def _quantize_block(code: CodeGen, codec: Fields, x: Pointer, out: Pointer, scale: Pointer) -> None:
    """Quantizes one block to 4 bits, with the first of the candidate scales that fits it best.

    Quantities that describe the whole block are kept as vectors with the same value in each lane.
    """
    levels = [(codec.levels + i).read(I8).cast("sitofp", F32).splat() for i in range(8)]
    is_fp4, offset = codec.scale_bytes.equals(1), codec.scale_offset.cast("trunc", I32)
    abs_max, squares = Variable(code.constant(0.0)), Variable(code.constant(0.0))
    for k in code.range(codec.block_size, step=LANES):
        size = _load_abs(x + k)
        abs_max.value, squares.value = abs_max.value.max(size), size.fma(size, squares.value)
    sum_of_squares = squares.value.reduce_sum()
    rms = (sum_of_squares / codec.block_size.cast("sitofp", F32)).sqrt()
    # FP4's candidates are steps from the scale that maps the largest feature to the top level.
    max_scale = abs_max.value.reduce_max() * (code.constant(1.0) / levels[-1])
    base_byte = (max_scale.bitcast(INTS) + (1 << 19) >> 20) - offset

    best_loss, best_scale, stored = (Variable(code.constant(0.0)) for _ in range(3))
    for attempt in code.range(codec.num_candidates):
        candidate = (codec.candidates + attempt).read(F32).splat()
        byte = (base_byte + candidate.cast("fptosi", INTS)).max(0).min(255)
        trial_scale = (byte + offset << 20).bitcast(FLOATS).where(is_fp4, rms * candidate)
        sums = [Variable(code.constant(0.0)) for _ in range(3)]
        for k in code.range(codec.block_size, step=LANES):
            size = _load_abs(x + k)
            level = _nearest_level(size, levels, trial_scale, levels)
            off = size - level * trial_scale
            for each, (a, b) in zip(sums, [(off, off), (size, level), (level, level)], strict=True):
                each.value = a.fma(b, each.value)
        squared_error, dot, level_squares = (each.value.reduce_sum() for each in sums)
        # TurboQuant rescales the levels to the block's norm, so only their direction matters.
        loss = squared_error.where(is_fp4, dot * dot * -1.0 / level_squares)
        with code.when(attempt.equals(0) | (loss.scalar() < best_loss.value.scalar())):
            best_loss.value, best_scale.value = loss, trial_scale
            stored.value = byte.bitcast(FLOATS).where(
                is_fp4, (sum_of_squares / level_squares).sqrt()
            )

    bits = stored.value.bitcast(INTS).scalar()
    with code.when(is_fp4):
        scale.write(bits.cast("trunc", I8))
    with code.when(is_fp4.equals(0)):
        scale.write((bits + (bits >> 16 & 1) + 0x7FFF >> 16).cast("trunc", I16))  # as a bfloat16
    indexes = [base_byte.like(i) for i in range(8)]
    for k in code.range(codec.block_size, step=LANES):
        codes = _nearest_level(_load_abs(x + k), levels, best_scale.value, indexes)
        codes = (codes + 8).where((x + k).load() < 0.0, codes)
        even, odd = (codes.shuffle(codes, list(range(i, LANES, 2))) for i in (0, 1))
        (out + k // 2).write((even | odd << 4).cast("trunc", ir.VectorType(I8, LANES // 2)))


def _load_abs(x: Pointer) -> Value:
    return (x.read(INTS) & 0x7FFFFFFF).bitcast(FLOATS)


def _nearest_level(size: Value, levels: list[Value], scale: Value, results: list[Value]) -> Value:
    """Returns `results[i]` in each lane, where `levels[i] * scale` is nearest to `size`."""
    found = results[0]
    for (lower, upper), result in zip(pairwise(levels), results[1:], strict=True):
        found = result.where(size > (lower + upper) * 0.5 * scale, found)
    return found


def specialize_format(code: CodeGen, codec: Fields) -> Iterator[int]:
    """Emits the body once for each possible `codec.mantissa_bits`, and yields it as a constant."""
    for mantissa_bits in (0, 2, 3):
        with code.when(codec.mantissa_bits.equals(mantissa_bits)):
            yield mantissa_bits


def dequantize_row(
    code: CodeGen, codec: Fields, row: Pointer, ahead: Pointer, out: Pointer
) -> None:
    """Dequantizes a row without undoing its Hadamard transform, and prefetches the row `ahead`."""
    for k in code.range(codec.vector_bytes + 63, step=64):
        (ahead + k).prefetch()
    for mantissa_bits in specialize_format(code, codec):
        if mantissa_bits:
            for k in code.range(codec.num_features, step=16):
                words = (row + k).read(TABLE).cast("zext", ir.VectorType(I16, 16)) << 8
                for index, vector in enumerate(decode_fp8(words, mantissa_bits)):
                    (out + k + index * LANES).store(vector * fp8_decode_scale(mantissa_bits))
            continue
        table = codec.levels.read(TABLE)
        for block in code.range(codec.num_features // codec.block_size):
            scale = load_scales(codec, row + codec.code_bytes + block * codec.scale_bytes, 1)
            for k in code.range(codec.block_size, step=16):
                first = block * codec.block_size + k
                pairs = (row + (first >> 1)).read(ir.VectorType(I8, 8))
                order = [lane // 2 + lane % 2 * 8 for lane in range(16)]
                levels = look_up(table, (pairs & 15).shuffle(pairs >> 4, order))
                for lane in range(0, 16, LANES):
                    part = levels.shuffle(levels, list(range(lane, lane + LANES)))
                    (out + first + lane).store(part.cast("sitofp", FLOATS) * scale)


def load_scales(codec: Fields, scales: Pointer, count: int) -> Value:
    """Loads one block scale or a vector of them, as float32.

    It decodes both the 1-byte and the 2-byte format and selects, which is cheaper than a branch.
    """
    ints, floats = (I32, F32) if count == 1 else (INTS, FLOATS)
    one_byte, two_bytes = (
        scales.read(element if count == 1 else ir.VectorType(element, count)).cast("zext", ints)
        for element in (I8, I16)
    )
    fp4_scale: Value = one_byte + codec.scale_offset.cast("trunc", I32) << 20
    return fp4_scale.where(codec.scale_bytes.equals(1), two_bytes << 16).bitcast(floats)


def decode_fp8(words: Value, mantissa_bits: int) -> list[Value]:
    """Converts the FP8 codes in the upper bytes of 16-bit words into float32 vectors.

    The results must still be multiplied by `fp8_decode_scale`. The conversion goes through
    float16, because that instruction is as fast for subnormal numbers as for any other.
    """
    halves = words & -0x100 if mantissa_bits == 2 else words.signed_shift_right(1) & -0x4080
    starts = range(0, words.ir.type.count, LANES)
    return [decode_half(halves.shuffle(halves, list(range(at, at + LANES)))) for at in starts]


def decode_half(bits: Value) -> Value:
    """Converts a vector of 16-bit words, which hold finite float16 values, into float32."""
    if _HAS_FLOAT16:
        return bits.bitcast(ir.VectorType(ir.HalfType(), LANES)).cast("fpext", FLOATS)
    return (bits.cast("sext", INTS) << 13 & -0x70000001).bitcast(FLOATS) * 2.0**112


def fp8_decode_scale(mantissa_bits: int) -> float:
    """Returns the factor that makes up for the different exponent biases of FP8 and float16."""
    return 256.0 if mantissa_bits == 3 else 1.0


def look_up(table: Value, codes: Value) -> Value:
    """Replaces each byte of `codes`, which is below 16, with that entry of a 16-byte table."""
    code, count, isa = codes.code, codes.ir.type.count, TARGET.isa
    if count > (64 if "avx512bw" in isa.features else 32 if "avx2" in isa.features else 16):
        halves = (codes.shuffle(codes, list(range(i, i + count // 2))) for i in (0, count // 2))
        first, second = (look_up(table, half) for half in halves)
        return first.shuffle(second, list(range(count)))
    if "avx2" in isa.features:
        name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[count]
        tables = table.shuffle(table, [lane % 16 for lane in range(count)])
        return code.call(f"{FOREIGN}llvm.x86.{name}", codes.ir.type, tables, codes)
    if isa.machine == "aarch64":
        return code.call(f"{FOREIGN}llvm.aarch64.neon.tbl1.v16i8", TABLE, table, codes)
    found = codes
    for entry in range(16):
        found = table.shuffle(table, [entry] * 16).where(codes.equals(entry), found)
    return found
