"""A register tile over a panel of FP8 weights, as `weights.Matrix` lays it out.

Codes are widened exactly, in registers. Scales multiply each block's sums, and not its weights.
"""

import struct
from collections.abc import Sequence

from llvmlite import ir

from baton.kernels.cpu.native.bridge import Fields
from baton.kernels.cpu.native.codec import float8s
from baton.kernels.cpu.native.target import BF16_DOT, LANES, PANEL
from baton.kernels.cpu.native.tile import Tile
from baton.kernels.cpu.native.vector import (
    FLOATS,
    FOREIGN,
    I8,
    I16,
    INTS,
    Code,
    Pointer,
    Value,
    Variable,
)
from baton.kernels.cpu.records import FP8_BLOCK

STEP_BYTES = 2 * PANEL  # two terms of each sum
DISTANCE = 2048  # how many bytes ahead a lone tile fetches
_BYTES = ir.VectorType(I8, STEP_BYTES)


def multiply(
    code: Code, op: Fields, rows: Sequence[Pointer], panel: Pointer, ahead: Pointer, pace: Value
) -> list[list[Value]]:
    """Two vectors for each row. Each step also fetches a line, `pace` bytes after the last."""
    totals = [[Variable(code.constant(0.0)) for _ in range(2)] for _ in rows]
    read, fetched = Variable(pace * 0), Variable(pace * 0)
    early, late = (op.offset + (LANES - 1)) & -LANES, op.offset & -LANES
    for block in code.range(op.blocks):
        start = (block * FP8_BLOCK - early).at_least(0)
        stop = op.depth.where((block + 1).equals(op.blocks), (block + 1) * FP8_BLOCK - late)
        scales = panel + read.value
        codes, tile = scales + 4 * PANEL, Tile(code, len(rows), pair=2)
        for k in tile.steps(stop - start):
            (ahead + fetched.value).prefetch()
            fetched.value += pace
            tile.step_terms([row + start + k for row in rows], _terms(code, codes + k * PANEL))
        for vector in range(2):
            scale = (scales + 4 * LANES * vector).read(FLOATS)
            for row, sums in enumerate(totals):
                sums[vector].value = tile.sum(row, vector).fma(scale, sums[vector].value)
        read.value += (stop - start + 4) * PANEL
    return [[total.value for total in sums] for sums in totals]


def _terms(code: Code, codes: Pointer) -> list[Sequence[Value]]:
    if not BF16_DOT:  # in units of `float8_unit`, which the scales make up for
        words = codes.read(ir.VectorType(I16, PANEL))
        return [float8s(words << 8, 3), float8s(words, 3)]
    # Subnormal codes rule out mere shifts, so both bytes of a bfloat16 are looked up.
    both = codes.read(_BYTES)
    low, high = (_look_up(code, both, [_bfloat16(c)[byte] for c in range(128)]) for byte in (0, 1))
    high |= both & -0x80
    halves = (
        [
            start + byte + plane
            for start in range(first, 64, 16)
            for byte in range(8)
            for plane in (0, 64)
        ]
        for first in (0, 8)
    )
    return [[low.shuffle(high, lanes).bits(INTS) for lanes in halves]]


def _look_up(code: Code, indices: Value, table: list[int]) -> Value:
    """By the lower seven bits of each byte."""
    first, second = (code.constant(table[start : start + 64], _BYTES) for start in (0, 64))
    return code.call(f"{FOREIGN}llvm.x86.avx512.vpermi2var.qi.512", _BYTES, first, indices, second)


def _bfloat16(magnitude: int) -> tuple[int, ...]:
    """The lower and the upper byte."""
    exponent, mantissa = divmod(magnitude, 8)
    value = (mantissa + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 10)
    return struct.unpack("2b", struct.pack("<f", value)[2:])
