"""Quantizes an indexer's keys and queries, in the formats that the reference backend defines."""

from llvmlite import ir

from baton.kernels.cpu.compiler.jit import Address, Fields, emits_ir, jitted
from baton.kernels.cpu.compiler.target import LANES
from baton.kernels.cpu.compiler.vector import FLOATS, I8, I32, INTS, CodeGen, Pointer, Variable
from baton.kernels.cpu.ops.common.codec import hadamard
from baton.kernels.cpu.ops.latent.args import IndexerCodecArgs

_EXPONENT, _MAGNITUDE, _SIGN = 0x7F800000, 0x7FFFFFFF, -(2**31)  # masks of a float32's bits


@jitted
def quantize_key(codec: IndexerCodecArgs, x: Address, out: Address) -> None:
    """Writes the codes and scales of a float32 row to `out`, and leaves their values in `x`."""
    hadamard(codec, x, codec.rotation_size, 0)
    _round_blocks(codec, x, out)


@emits_ir
def _round_blocks(code: CodeGen, codec: Fields, x: Pointer, out: Pointer) -> None:
    scales = out + codec.code_bytes
    scales.write(code.constant(0, I32))
    mantissa_bits = codec.mantissa_bits.cast("trunc", I32).splat()
    dropped_bits = mantissa_bits.like(23) - mantissa_bits
    min_normal = codec.min_normal.splat()
    for block in code.range(codec.rotation_size // codec.block_size):
        first, largest = block * codec.block_size, Variable(codec.min_block_max.splat())
        for k in code.range(codec.block_size, step=LANES):
            magnitudes = ((x + first + k).read(INTS) & _MAGNITUDE).bitcast(FLOATS)
            largest.value = largest.value.max(magnitudes)
        ratio = largest.value.reduce_max() * codec.inverse_max_value
        scale = ratio.bitcast(INTS) + 0x7FFFFF & _EXPONENT  # rounds up to a power of two
        inverse = (scale.like(254 << 23) - scale).bitcast(FLOATS)
        for k in code.range(codec.block_size, step=LANES):
            bits = (x + first + k).read(INTS)
            scaled = (bits & _MAGNITUDE).bitcast(FLOATS) * inverse
            # Adding a float whose last bit is worth one step of the format rounds to such steps.
            power = scaled.max(min_normal).bitcast(INTS) & _EXPONENT
            shifter = power + (dropped_bits << 23)
            steps = (scaled + shifter.bitcast(FLOATS)).bitcast(INTS) - shifter
            rounded = steps.cast("sitofp", FLOATS) * (power - (mantissa_bits << 23)).bitcast(FLOATS)
            (x + first + k).write((rounded * scale.bitcast(FLOATS)).bitcast(INTS) | bits & _SIGN)
            above_normal = power - min_normal.bitcast(INTS) >> 23
            with code.when(codec.is_fp4.equals(0)):
                codes = (steps + (above_normal << 3)) | (bits >> 31 << 7)
                (out + first + k).write(codes.cast("trunc", ir.VectorType(I8, LANES)))
            with code.when(codec.is_fp4 > 0):
                codes = (steps + (above_normal << 1) & 7) | (bits >> 31 << 3)
                even, odd = (codes.shuffle(codes, list(range(i, LANES, 2))) for i in (0, 1))
                pairs = (even | odd << 4).cast("trunc", ir.VectorType(I8, LANES // 2))
                (out + (first + k >> 1)).write(pairs)
        with code.when(codec.is_fp4.equals(0)):
            scales.write(scale.scalar())
        with code.when(codec.is_fp4 > 0):
            (scales + block).write((scale.scalar() >> 23).cast("trunc", I8))
