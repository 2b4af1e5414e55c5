"""`baton.kernels.checksum` in one pass over the memory."""

import operator

from llvmlite import ir

from baton.kernels.cpu.native.bridge import as_ints, as_words, emitted
from baton.kernels.cpu.native.target import LANES
from baton.kernels.cpu.native.vector import I32, I64, INTS, Code, Pointer, Value, Variable

_LONGS = ir.VectorType(I64, LANES)
_AHEAD = 1024  # words to prefetch


def checksums(rows: int, heads: int, words: int, scramble: int, mask: int, out: int) -> None:
    whole = words - words % LANES
    for head in range(heads):
        row = as_ints(rows) + head * words
        total = _sum_vectors(row, whole, scramble, mask)
        for place in range(whole, words):
            total += row[place] * (place * scramble & mask | 1)
        as_words(out)[head] = total


@emitted
def _sum_vectors(code: Code, row: Pointer, words: Value, scramble: Value, mask: Value) -> Value:
    scramble, mask = scramble.cast("trunc", I32), mask.cast("trunc", I32)
    scrambled = Variable(code.constant(list(range(LANES)), INTS) * scramble)
    total = Variable(code.constant(0, _LONGS))
    for place in code.range(words, LANES):
        (row + place + _AHEAD).prefetch()
        weights = (scrambled.value & mask | 1).cast("sext", _LONGS)
        total.value += (row + place).read(INTS).cast("sext", _LONGS) * weights
        scrambled.value += scramble * LANES
    return total.value.across(operator.add).scalar()
