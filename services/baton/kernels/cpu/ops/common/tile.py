"""The matmul microkernel: a tile of a few rows by two vectors, accumulated in registers."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence

from baton.kernels.cpu.compiler.target import BF16_DOT, PACK, TILE_ROWS
from baton.kernels.cpu.compiler.vector import (
    F32,
    FLOATS,
    I32,
    INTS,
    CodeGen,
    Pointer,
    Value,
    Variable,
)


class RegisterTile:
    """Emits the accumulators and the inner loop of one tile of `x @ matrix`.

    A caller loops over `steps`, calls one of the `step` methods in the body, and then reads each
    `result`. `pack` is the number of consecutive terms that the matrix stores side by side. With
    `num_vectors=1`, the tile has only its first vector of columns.
    """

    def __init__(self, code: CodeGen, rows: int, pack: int = PACK, num_vectors: int = 2) -> None:
        # With few rows, each multiply-add would wait for the previous one on the same accumulator.
        # So steps rotate through several copies of the accumulators, which `result` adds up.
        num_copies = max((n for n in (2, 4) if n * rows <= TILE_ROWS), default=1)
        self._code = code
        self._pack = pack
        self._copies = [zero_accumulators(code, rows, num_vectors) for _ in range(num_copies)]

    def steps(self, depth: Value | int) -> Iterator[Value]:
        """Emits the unrolled loop over the depth, and yields the first term of each step."""
        # If bfloat16 dots are unrolled further, LLVM hoists their loads and spills registers.
        unroll = len(self._copies) if BF16_DOT else 4
        for start in self._code.range(depth, step=unroll * self._pack):
            for step in range(unroll):
                yield start + step * self._pack

    def step(self, x: Pointer, stride: Value | int, cols_lo: Pointer, cols_hi: Pointer) -> None:
        """Accumulates `pack` terms: `x`'s rows times a panel's two `[LANES, pack]` halves."""
        self.step_rows([x + stride * row for row in range(len(self._copies[0]))], cols_lo, cols_hi)

    def step_rows(self, x: Sequence[Pointer], cols_lo: Pointer, cols_hi: Pointer) -> None:
        """Like `step`, but takes a separate pointer for each row of `x`."""
        if BF16_DOT:
            self.step_terms(x, [(cols_lo.read(INTS), cols_hi.read(INTS))])
        else:
            terms = ((_load_term(cols_lo, n), _load_term(cols_hi, n)) for n in range(self._pack))
            self.step_terms(x, terms)

    def step_terms(self, x: Sequence[Pointer], terms: Iterable[Sequence[Value]]) -> None:
        """Like `step_rows`, but takes the two column vectors of each term, already loaded.

        With bfloat16 dots there is a single entry in `terms`, whose lanes each hold a pair.
        """
        self._copies.append(self._copies.pop(0))
        rows = list(zip(x, self._copies[0], strict=True))
        for term, columns in enumerate(terms):
            for row, accumulators in rows:
                factor = row.read(I32).splat() if BF16_DOT else (row + term).read(F32)
                for acc, column in zip(accumulators, columns, strict=False):
                    if BF16_DOT:
                        acc.value = acc.value.add_bf16_dot(column, factor)
                    else:
                        acc.value = column.fma(factor, acc.value)

    def result(self, row: int, vector: int) -> Value:
        """Returns one vector of the finished tile."""
        return functools.reduce(operator.add, (copy[row][vector].value for copy in self._copies))


def zero_accumulators(code: CodeGen, rows: int, num_vectors: int = 2) -> list[list[Variable]]:
    """Makes `[rows][num_vectors]` vector variables that start at zero."""
    return [[Variable(code.constant(0.0)) for _ in range(num_vectors)] for _ in range(rows)]


def _load_term(columns: Pointer, term: int) -> Value:
    """Loads the first or the second term of each column's pair, as float32."""
    if columns.dtype != "bfloat16":
        return columns.load()
    pairs = columns.read(INTS)  # a bfloat16 is the upper half of a float32
    return (pairs & -0x10000 if term else pairs << 16).bitcast(FLOATS)
