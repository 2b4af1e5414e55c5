"""The matmul microkernel for FP8 weights, in the layout that `weights.PackedMatrix` describes.

Codes are converted to operands exactly, in registers. Each block's scales multiply its partial sums
and not its weights. If several tiles read the same panel, its codes are converted only once, into
the thread's workspace.

In this module `op` is any struct that has a `depth` and a `PanelFormat` named `format`.
"""

import struct
from collections.abc import Iterator, Sequence

from llvmlite import ir

from baton.kernels.cpu.compiler.jit import Address, Fields, emits_ir, jitted
from baton.kernels.cpu.compiler.target import BF16_DOT, LANES, PANEL
from baton.kernels.cpu.compiler.vector import (
    FLOATS,
    FOREIGN,
    I8,
    I16,
    INTS,
    CodeGen,
    Pointer,
    Value,
    Variable,
)
from baton.kernels.cpu.ops.common.codec import decode_fp8
from baton.kernels.cpu.ops.common.tile import RegisterTile, zero_accumulators

_STEP_BYTES = 2 * PANEL  # one step reads two codes for each column
_OPERAND_BYTES = 2 if BF16_DOT else 4
_STEP_CODES = ir.VectorType(I8, _STEP_BYTES)


@jitted
def prepare_panel(op: Fields, panel: Address, num_tiles: int, thread: int) -> Address:
    """Returns the panel for `matmul` to read: the original for one tile, or a converted copy."""
    if num_tiles == 1:
        return panel
    _convert_panel(op, panel, op.format.workspaces[thread].panel)
    return op.format.workspaces[thread].panel


def matmul(
    code: CodeGen,
    op: Fields,
    rows: Sequence[Pointer],
    panel: Pointer,
    num_tiles: Value,
    ahead: Pointer,
) -> list[list[Value]]:
    """Multiplies `rows` by a result of `prepare_panel`, and returns two vectors for each row.

    Meanwhile it prefetches `1 / num_tiles` of a panel, starting at `ahead`.
    """
    totals = zero_accumulators(code, len(rows))
    offset, prefetched = Variable(num_tiles * 0), Variable(num_tiles * 0)
    prefetch_step, is_converted = (num_tiles + (_STEP_BYTES - 1)) // num_tiles, num_tiles > 1
    for start, depth in _scale_blocks(code, op):
        scales = panel + offset.value
        weights, tile = scales + 4 * PANEL, RegisterTile(code, len(rows), pack=2)
        for weight_bytes, load_terms in ((1, _convert_terms), (_OPERAND_BYTES, _load_terms)):
            with code.when(is_converted.equals(int(weight_bytes > 1))):
                for k in tile.steps(depth):
                    (ahead + prefetched.value).prefetch()
                    prefetched.value += prefetch_step
                    x = [row + start + k for row in rows]
                    tile.step_terms(x, load_terms(code, weights + k * (weight_bytes * PANEL)))
                offset.value += (depth * weight_bytes + 4) * PANEL
        for vector in range(2):
            scale = (scales + 4 * LANES * vector).read(FLOATS)
            for row, total in enumerate(totals):
                total[vector].value = tile.result(row, vector).fma(scale, total[vector].value)
    return [[vector.value for vector in total] for total in totals]


@emits_ir
def _convert_panel(code: CodeGen, op: Fields, panel: Pointer, out: Pointer) -> None:
    """Copies a panel with its scales as they are and its codes converted to operands."""
    read, written = Variable(op.depth * 0), Variable(op.depth * 0)

    def append(vector: Value) -> None:
        (out + written.value).write(vector)
        written.value += 4 * LANES

    for _, depth in _scale_blocks(code, op):
        for vector in range(2):
            append((panel + read.value + 4 * LANES * vector).read(FLOATS))
        for k in code.range(depth, step=2):
            for term in _convert_terms(code, panel + read.value + (k + 4) * PANEL):
                for values in term:
                    append(values)
        read.value += (depth + 4) * PANEL


def _scale_blocks(code: CodeGen, op: Fields) -> Iterator[tuple[Value, Value]]:
    """Emits a loop that yields each block's first input and its depth, padded to whole vectors."""
    offset, num_blocks = op.format.fp8_offset, op.format.num_fp8_blocks
    size = op.format.fp8_block_size
    rounded_up, rounded_down = (offset + (LANES - 1)) & -LANES, offset & -LANES
    for block in code.range(num_blocks):
        start = (block * size - rounded_up).max(0)
        is_last = (block + 1).equals(num_blocks)
        yield start, op.depth.where(is_last, (block + 1) * size - rounded_down) - start


def _load_terms(code: CodeGen, operands: Pointer) -> list[Sequence[Value]]:
    """Loads one step of a converted panel, for `RegisterTile.step_terms`."""
    llvm_type = INTS if BF16_DOT else FLOATS
    vectors = [(operands + 4 * LANES * index).read(llvm_type) for index in range(_OPERAND_BYTES)]
    return [vectors[first : first + 2] for first in range(0, _OPERAND_BYTES, 2)]


def _convert_terms(code: CodeGen, codes: Pointer) -> list[Sequence[Value]]:
    """Loads one step of FP8 codes and converts them, for `RegisterTile.step_terms`."""
    if not BF16_DOT:  # the packed scales already include `fp8_decode_scale`
        words = codes.read(ir.VectorType(I16, PANEL))
        return [decode_fp8(words << 8, 3), decode_fp8(words, 3)]
    # Shifts alone cannot convert subnormal codes, so both bytes of each bfloat16 come from tables.
    step = codes.read(_STEP_CODES)
    low, high = (_look_up(code, step, [_bf16_bytes(c)[i] for c in range(128)]) for i in (0, 1))
    high |= step & -0x80  # the sign
    # This order interleaves the low and high bytes within each 16, as one instruction can.
    orders = (
        [
            start + byte + plane
            for start in range(half, 64, 16)
            for byte in range(8)
            for plane in (0, 64)
        ]
        for half in (0, 8)
    )
    return [[low.shuffle(high, order).bitcast(INTS) for order in orders]]


def _look_up(code: CodeGen, keys: Value, table: list[int]) -> Value:
    """Looks up the lower seven bits of each byte in a table of 128 bytes."""
    low, high = (code.constant(table[start : start + 64], _STEP_CODES) for start in (0, 64))
    return code.call(f"{FOREIGN}llvm.x86.avx512.vpermi2var.qi.512", _STEP_CODES, low, keys, high)


def _bf16_bytes(magnitude: int) -> tuple[int, ...]:
    """Returns the low and the high byte of the bfloat16 that equals a positive E4M3 code."""
    exponent, mantissa = divmod(magnitude, 8)
    value = (mantissa + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 10)
    return struct.unpack("2b", struct.pack("<f", value)[2:])
