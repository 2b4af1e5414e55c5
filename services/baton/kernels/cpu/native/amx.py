"""AMX's eight tile registers, of up to 16 rows of 64 bytes, and their products of bfloat16.

The right side of a product has pairs of terms side by side, as weights, keys and values are stored.
"""

from collections.abc import Sequence

from llvmlite import ir

from baton.kernels.cpu.native.vector import FOREIGN, I8, I16, I64, Code, Pointer, Value

ROWS = 16
DEPTH = 32  # the terms of a row's 64 bytes
_BYTES = {"float32": 4, "bfloat16": 2}


class Tiles:
    def __init__(self, code: Code) -> None:
        self._code = code

    def shape(self, heights: Sequence[Value | int]) -> None:
        """Gives each register its rows, until this thread next does. Slow, and zeroes them."""
        code = self._code
        config = code.scratch("uint8", 64)
        config.write(code.constant([1] + [0] * 63, ir.VectorType(I8, 64)))
        for register, rows in enumerate(heights):
            (config + 16 + 2 * register).write(code.constant(64, I16))
            (config + 48 + register).write(code.constant(0, I64).like(rows).cast("trunc", I8))
        self._call("ldtilecfg", (), Value(code, config.ir))

    def zero(self, register: int) -> None:
        self._call("tilezero", [register])

    def load(
        self, register: int, rows: Pointer, stride: Value | int, *, once: bool = False
    ) -> None:
        """With `once`, the rows push nothing else out of the L1 cache."""
        self._move("tileloaddt164" if once else "tileloadd64", register, rows, stride)

    def store(self, register: int, rows: Pointer, stride: Value | int) -> None:
        self._move("tilestored64", register, rows, stride)

    def multiply(self, sums: int, left: int, right: int) -> None:
        self._call("tdpbf16ps", [sums, left, right])

    def stay_awake(self) -> None:
        """The multiplier dozes off within a microsecond, and is slow to wake. Spoils register 0."""
        self.multiply(0, 4, 7)

    def _move(self, name: str, register: int, rows: Pointer, stride: Value | int) -> None:
        address = Value(self._code, rows.ir).bits(I8.as_pointer())
        self._call(name, [register], address, self._code.constant(_BYTES[rows.dtype], I64) * stride)

    def _call(self, name: str, registers: Sequence[int], *others: Value) -> None:
        numbers = [self._code.constant(register, I8) for register in registers]
        self._code.call(f"{FOREIGN}llvm.x86.{name}", ir.VoidType(), *numbers, *others)
