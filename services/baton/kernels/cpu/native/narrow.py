"""A register tile over a panel of FP8 weights, as `weights.Matrix` lays it out.

Codes are widened exactly, in registers. Scales multiply each block's sums, and not its weights.
A panel that several tiles read is widened once instead, into a thread's scratch memory.
"""

import struct
from collections.abc import Iterator, Sequence

from llvmlite import ir

from baton.kernels.cpu.native.bridge import Address, Fields, as_bytes, emitted, kernel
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
_WIDTH = 2 if BF16_DOT else 4  # of a widened code
_BYTES = ir.VectorType(I8, STEP_BYTES)


@kernel
def source(op: Fields, panel: Address, tiles: int, thread: int) -> Address:
    """What so many tiles are to read."""
    if tiles == 1:
        return panel
    _widen(op, panel, as_bytes(op.widened[thread]))
    return as_bytes(op.widened[thread])


def multiply(
    code: Code,
    op: Fields,
    rows: Sequence[Pointer],
    panel: Pointer,
    tiles: Value,
    ahead: Pointer,
) -> list[list[Value]]:
    """Two vectors for each row, from a `source`. The tile also fetches its share of a panel."""
    totals = [[Variable(code.constant(0.0)) for _ in range(2)] for _ in rows]
    read, fetched = Variable(tiles * 0), Variable(tiles * 0)
    pace, is_wide = (tiles + (STEP_BYTES - 1)) // tiles, tiles > 1
    for start, depth in _blocks(code, op):
        scales = panel + read.value
        weights, tile = scales + 4 * PANEL, Tile(code, len(rows), pair=2)
        for width, terms in ((1, _terms), (_WIDTH, _widened_terms)):
            with code.when(is_wide.equals(int(width > 1))):
                for k in tile.steps(depth):
                    (ahead + fetched.value).prefetch()
                    fetched.value += pace
                    x = [row + start + k for row in rows]
                    tile.step_terms(x, terms(code, weights + k * (width * PANEL)))
                read.value += (depth * width + 4) * PANEL
        for vector in range(2):
            scale = (scales + 4 * LANES * vector).read(FLOATS)
            for row, sums in enumerate(totals):
                sums[vector].value = tile.sum(row, vector).fma(scale, sums[vector].value)
    return [[total.value for total in sums] for sums in totals]


@emitted
def _widen(code: Code, op: Fields, panel: Pointer, out: Pointer) -> None:
    read, written = Variable(op.depth * 0), Variable(op.depth * 0)

    def append(vector: Value) -> None:
        (out + written.value).write(vector)
        written.value += 4 * LANES

    for _, depth in _blocks(code, op):
        for vector in range(2):
            append((panel + read.value + 4 * LANES * vector).read(FLOATS))
        for k in code.range(depth, 2):
            for term in _terms(code, panel + read.value + (k + 4) * PANEL):
                for values in term:
                    append(values)
        read.value += (depth + 4) * PANEL


def _blocks(code: Code, op: Fields) -> Iterator[tuple[Value, Value]]:
    """A loop that gives each block's first input and its number of them, in whole vectors."""
    early, late = (op.offset + (LANES - 1)) & -LANES, op.offset & -LANES
    for block in code.range(op.blocks):
        start = (block * FP8_BLOCK - early).at_least(0)
        stop = op.depth.where((block + 1).equals(op.blocks), (block + 1) * FP8_BLOCK - late)
        yield start, stop - start


def _widened_terms(code: Code, values: Pointer) -> list[Sequence[Value]]:
    kind = INTS if BF16_DOT else FLOATS
    vectors = [(values + 4 * LANES * index).read(kind) for index in range(_WIDTH)]
    return [vectors[first : first + 2] for first in range(0, _WIDTH, 2)]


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
