"""Operations that only read or only multiply, for the roofline."""

import functools
import operator

from baton.kernels.cpu.native import amx
from baton.kernels.cpu.native.bridge import emitted, kernel
from baton.kernels.cpu.native.target import BF16_DOT, HAS_AMX, LANES, TILE_ROWS
from baton.kernels.cpu.native.vector import INTS, Code, Pointer, Value, Variable
from baton.kernels.cpu.records import Multiply, Stream

_LINE_FLOATS = 16


@kernel
def stream(op: Stream, task: int) -> None:
    memory = op.memory + task * op.task_floats
    _read(memory, op.task_floats // op.streams, op.streams, op.prefetch, op.out + task * LANES)


@kernel
def multiply(op: Multiply, task: int) -> None:
    _multiply(op.steps, op.out + task * LANES)


@emitted
def _read(
    code: Code, memory: Pointer, size: Value, stream_count: Value, ahead: Value, out: Pointer
) -> None:
    total = Variable(code.constant(0, INTS))
    for streams in code.cases(stream_count, 4):
        for offset in code.range(size, _LINE_FLOATS):
            for stream in range(streams):
                line = memory + size * stream + offset
                with code.when(ahead > 0):
                    (line + ahead).prefetch()
                for lane in range(0, _LINE_FLOATS, LANES):
                    total.value += (line + lane).read(INTS)
    out.write(total.value)


@emitted
def _multiply(code: Code, steps: Value, out: Pointer) -> None:
    if HAS_AMX:
        tiles = amx.Tiles(code)
        tiles.shape([amx.ROWS] * 8)
        for _ in code.range(steps):
            for register in range(4):
                tiles.multiply(register, 4 + register // 2, 6 + register % 2)
        out.store(code.constant(0.0))
        return
    factor = out.load()
    sums = [Variable(factor + float(index)) for index in range(2 * TILE_ROWS)]  # all different
    for _ in code.range(steps):
        for total in sums:
            pairs = factor.bits(INTS)
            total.value = (
                total.value.dot(pairs, pairs) if BF16_DOT else total.value.fma(factor, factor)
            )
    out.store(functools.reduce(operator.add, (total.value for total in sums)) * 0.0)
