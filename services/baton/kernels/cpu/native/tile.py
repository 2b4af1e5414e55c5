"""The register tile behind every matrix product: a few rows by two vectors of sums."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence

from baton.kernels.cpu.native.target import BF16_DOT, PAIR, TILE_ROWS
from baton.kernels.cpu.native.vector import F32, FLOATS, I32, INTS, Code, Pointer, Value, Variable


class Tile:
    def __init__(self, code: Code, rows: int, pair: int = PAIR, vectors: int = 2) -> None:
        """`pair` is that of the right side: by default, of weights and KV. One vector is `left`."""
        # With few rows, each sum would wait for its own last step. So steps alternate between
        # copies of the sums, which are added at the end.
        copies = max(n for n in (1, 2, 4) if n * rows <= TILE_ROWS)
        self._code = code
        self._pair = pair
        self._sums = [
            [[Variable(code.constant(0.0)) for _ in range(vectors)] for _ in range(rows)]
            for _ in range(copies)
        ]

    def steps(self, depth: Value | int) -> Iterator[Value]:
        """The loop over the depth."""
        unroll = len(self._sums) if BF16_DOT else 4  # with more dots, LLVM hoists loads and spills
        for start in self._code.range(depth, unroll * self._pair):
            for step in range(unroll):
                yield start + step * self._pair

    def step(self, x: Pointer, stride: Value | int, left: Pointer, right: Pointer) -> None:
        """Adds `PAIR` terms to each sum: rows of `x` times the `[lanes, PAIR]` vectors."""
        self.step_rows([x + stride * row for row in range(len(self._sums[0]))], left, right)

    def step_rows(self, x: Sequence[Pointer], left: Pointer, right: Pointer) -> None:
        """The same, for rows that lie anywhere."""
        if BF16_DOT:
            self.step_terms(x, [(left.read(INTS), right.read(INTS))])
        else:
            self.step_terms(x, ((_widen(left, n), _widen(right, n)) for n in range(self._pair)))

    def step_terms(self, x: Sequence[Pointer], terms: Iterable[Sequence[Value]]) -> None:
        """The same, with the two vectors of each term or, for bfloat16 dots, of the pair."""
        self._sums.append(self._sums.pop(0))
        rows = list(zip(x, self._sums[0], strict=True))
        for term, columns in enumerate(terms):
            for row, sums in rows:
                factor = row.read(I32).splat() if BF16_DOT else (row + term).read(F32)
                for total, column in zip(sums, columns, strict=False):
                    before = total.value
                    total.value = (
                        before.dot(column, factor) if BF16_DOT else column.fma(factor, before)
                    )

    def sum(self, row: int, vector: int) -> Value:
        return functools.reduce(operator.add, (copy[row][vector].value for copy in self._sums))


def _widen(vector: Pointer, term: int) -> Value:
    if vector.dtype != "bfloat16":
        return vector.load()
    pairs = vector.read(INTS)  # a bfloat16 is the upper half of a float32
    return (pairs & -0x10000 if term else pairs << 16).bits(FLOATS)
