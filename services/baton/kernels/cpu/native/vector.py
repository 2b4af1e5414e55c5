"""Vector code written as Python expressions: running them emits LLVM instructions.

Python's own loops and conditions act while compiling, so they unroll and specialise. Those of
`Code` act when the kernel runs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.polynomial import Chebyshev, Polynomial

from baton.kernels.cpu.native.target import BF16_DOT, LANES

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, INTS, SHORTS = (ir.VectorType(element, LANES) for element in (F32, I32, I16))

# Numba also compiles for the host, which may lack a target's instructions. Until the build strips
# this prefix from their names, they pass for calls to a library.
FOREIGN = "foreign."

# A cubic that is within 1.2e-4 of 2^x from 0 to 1.
_EXP2_FIT = [float(c) for c in Chebyshev.interpolate(np.exp2, 3, (0, 1)).convert(kind=Polynomial)]


@dataclass(frozen=True)
class Code:
    """The place where instructions go."""

    builder: Any

    def constant(self, value: float | list[int], kind: Any = FLOATS) -> "Value":
        return Value(self, ir.Constant(kind, value))

    def call(self, name: str, returns: Any, *arguments: "Value") -> "Value":
        if name.startswith(FOREIGN):
            llvm.add_symbol(name, 1)
        signature = ir.FunctionType(returns, [argument.ir.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, [argument.ir for argument in arguments]))

    def scratch(self, dtype: str, size: int) -> "Pointer":
        """Memory on the stack, from the start of a cache line."""
        memory = cgutils.alloca_once(self.builder, {"uint8": I8, "float32": F32}[dtype], size)
        memory.align = 64
        return Pointer(self, memory, dtype)

    def range(self, stop: "Value | int", step: int = 1) -> Iterator["Value"]:
        """A loop. Its body is emitted once."""
        zero = self.constant(0, I64)
        bounds = zero.ir, zero.like(stop).ir, zero.like(step).ir
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Value(self, index)

    def vectors(self, size: "Value") -> Iterator[tuple["Value", "Value"]]:
        """A loop that gives each vector's offset, and how many elements there are from it on."""
        for offset in self.range(size, LANES):
            yield offset, size - offset

    def when(self, condition: "Value") -> Any:
        """An `if`, as a context manager."""
        return self.builder.if_then(condition.ir)

    def cases(self, value: "Value", most: int) -> Iterator[int]:
        """Emits the body for each value from 1 to `most`, with that value as a constant."""
        self.builder.function.attributes.add("noinline")  # big, and wants every register
        for case in range(1, most + 1):
            with self.when(value.equals(case)):
                yield case


@dataclass(frozen=True)
class Value:
    """A number or a vector. In arithmetic, the right side takes the type of the left."""

    code: Code
    ir: Any

    def like(self, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            return self.code.constant(other, self.ir.type)
        if isinstance(self.ir.type, ir.VectorType) and not isinstance(other.ir.type, ir.VectorType):
            return other.splat()
        return other

    def _emit(self, instruction: str, *arguments: Any) -> "Value":
        return Value(self.code, getattr(self.code.builder, instruction)(*arguments))

    def _binary(self, instruction: str, other: "Value | float") -> "Value":
        return self._emit("f" * self._real + instruction, self.ir, self.like(other).ir)

    def _compare(self, relation: str, other: "Value | float") -> "Value":
        instruction = "fcmp_ordered" if self._real else "icmp_signed"
        return self._emit(instruction, relation, self.ir, self.like(other).ir)

    @property
    def _real(self) -> bool:
        return self.ir.type in (F32, FLOATS)

    def __add__(self, other: "Value | float") -> "Value":
        return self._binary("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._binary("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._binary("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._binary("div", other)

    def __floordiv__(self, other: "Value | int") -> "Value":
        return self._binary("sdiv", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._binary("and_", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._binary("or_", other)

    def __lshift__(self, bits: int) -> "Value":
        return self._binary("shl", bits)

    def __rshift__(self, bits: int) -> "Value":
        return self._binary("lshr", bits)

    def signed_shift(self, bits: int) -> "Value":
        """To the right."""
        return self._binary("ashr", bits)

    def __lt__(self, other: "Value | float") -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self._compare(">", other)

    def equals(self, other: "Value | float") -> "Value":
        return self._compare("==", other)

    def negated(self) -> "Value":
        """Of a condition."""
        return self._emit("not_", self.ir)

    def cast(self, instruction: str, kind: Any) -> "Value":
        return self._emit(instruction, self.ir, kind)

    def bits(self, kind: Any) -> "Value":
        return self.cast("bitcast", kind)

    def splat(self) -> "Value":
        empty = ir.Constant(ir.VectorType(self.ir.type, LANES), ir.Undefined)
        first = self._emit("insert_element", empty, self.ir, I32(0))
        return self._emit("shuffle_vector", first.ir, empty, ir.Constant(INTS, 0))

    def shuffle(self, other: "Value", lanes: list[int]) -> "Value":
        """Picks from this vector's lanes, followed by those of `other`."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return self._emit("shuffle_vector", self.ir, other.ir, mask)

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        return self._emit("select", condition.ir, self.ir, self.like(otherwise).ir)

    def first(self, count: "Value", otherwise: "Value | float") -> "Value":
        """Keeps the first `count` lanes."""
        lanes = self.code.constant(list(range(LANES)), INTS)
        return self.where(lanes < count.cast("trunc", I32), otherwise)

    def after(self, count: "Value", otherwise: float) -> "Value":
        """Keeps all but the first `count` lanes."""
        lanes = self.code.constant(list(range(1, LANES + 1)), INTS)
        return self.where(lanes > count.cast("trunc", I32), otherwise)

    def at_least(self, floor: "Value | float") -> "Value":
        return self.like(floor).where(self < floor, self)

    def at_most(self, ceiling: "Value | float") -> "Value":
        return self.like(ceiling).where(self > ceiling, self)

    def fma(self, factor: "Value | float", term: "Value | float") -> "Value":
        name = f"llvm.fmuladd.v{LANES}f32"
        return self.code.call(name, FLOATS, self, self.like(factor), self.like(term))

    def sqrt(self) -> "Value":
        return self.code.call(f"llvm.sqrt.v{LANES}f32", FLOATS, self)

    def dot(self, left: "Value", right: "Value") -> "Value":
        """Adds the products of two vectors of bfloat16 pairs."""
        name = f"{FOREIGN}llvm.x86.avx512bf16.dpbf16ps.512"
        return self.code.call(name, FLOATS, self, left, right)

    def across(self, combine: Any) -> "Value":
        """Combines all lanes, and leaves the result in each."""
        value = self
        for level in range(LANES.bit_length() - 1):
            partners = [lane ^ (1 << level) for lane in range(LANES)]
            value = combine(value, value.shuffle(value, partners))
        return value

    def scalar(self) -> "Value":
        return self._emit("extract_element", self.ir, I32(0))

    def exp2(self, *, exact: bool = not BF16_DOT) -> "Value":
        """By default as exact as an operand. Below 2^-100 it is 0, so nothing turns subnormal."""
        power = self.at_most(126.0)
        shifter = 1.5 * 2**23 + 127  # adding it rounds, and leaves the biased exponent in low bits
        shifted = power + shifter
        fraction = power - (shifted - shifter)
        terms = [math.log(2) ** n / math.factorial(n) for n in range(7 if exact else 5)]
        series = self.like(terms.pop())
        for term in reversed(terms):
            series = series.fma(fraction, term)
        result = series * (shifted.bits(INTS) << 23).bits(FLOATS)
        return self.like(0.0).where(self < -100.0, result)

    def rough_exp2(self) -> "Value":
        """In half the instructions, on AVX-512, for what is then rounded to bfloat16."""
        code, zero, as_set = self.code, self.like(0.0), self.code.constant(4, I32)
        floor, all_lanes = code.constant(9, I32), code.constant(-1, I16)
        name = f"{FOREIGN}llvm.x86.avx512.mask.{{}}.ps.512"
        fraction = code.call(name.format("reduce"), FLOATS, self, floor, zero, all_lanes, as_set)
        series = self.like(_EXP2_FIT[-1])
        for term in reversed(_EXP2_FIT[:-1]):
            series = series.fma(fraction, term)
        counts = self._emit("fcmp_unordered", ">=", self.ir, self.like(-100.0).ir).bits(I16)
        return code.call(name.format("scalef"), FLOATS, series, self, zero, counts, as_set)


class Variable:
    """A value that loops and branches may change. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._slot = cgutils.alloca_once(initial.code.builder, initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.ir, self._slot)


@dataclass(frozen=True)
class Pointer:
    code: Code
    ir: Any
    dtype: str

    def __add__(self, offset: Value | int) -> "Pointer":
        index = offset.ir if isinstance(offset, Value) else I64(offset)
        return Pointer(self.code, self.code.builder.gep(self.ir, [index]), self.dtype)

    @property
    def present(self) -> Value:
        return Value(self.code, cgutils.is_not_null(self.code.builder, self.ir))

    def where(self, condition: Value, otherwise: "Pointer") -> "Pointer":
        chosen = self.code.builder.select(condition.ir, self.ir, otherwise.ir)
        return Pointer(self.code, chosen, self.dtype)

    def read(self, kind: Any) -> Value:
        builder = self.code.builder
        return Value(self.code, builder.load(builder.bitcast(self.ir, kind.as_pointer()), align=1))

    def write(self, value: Value) -> None:
        builder = self.code.builder
        builder.store(value.ir, builder.bitcast(self.ir, value.ir.type.as_pointer()), align=1)

    def follow(self, like: "Pointer") -> "Pointer":
        """The pointer that is stored here."""
        return Pointer(self.code, self.read(I64).cast("inttoptr", like.ir.type).ir, like.dtype)

    def load(self) -> Value:
        """A vector, widened to float32."""
        if self.dtype == "float16":
            return self.read(ir.VectorType(ir.HalfType(), LANES)).cast("fpext", FLOATS)
        if self.dtype == "bfloat16":
            return (self.read(SHORTS).cast("zext", INTS) << 16).bits(FLOATS)
        return self.read(FLOATS)

    def store(self, value: Value, count: Value | None = None) -> None:
        """Rounds a vector to the nearest values of this type, and writes at most `count`."""
        if self.dtype == "float16":
            value = value.cast("fptrunc", ir.VectorType(ir.HalfType(), LANES))
        elif self.dtype == "bfloat16" and BF16_DOT:
            value = self.code.call(f"{FOREIGN}llvm.x86.avx512bf16.cvtneps2bf16.512", SHORTS, value)
        elif self.dtype == "bfloat16":
            bits = value.bits(INTS)
            rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
            value = rounded.where(value.equals(value), 0x7FC0).cast("trunc", SHORTS)
        if count is None:
            self.write(value)
            return
        builder = self.code.builder
        with builder.if_else((count < LANES).ir, likely=False) as (part, whole):
            with part:
                for lane in self.code.range(count):
                    (self + lane).write(
                        Value(self.code, builder.extract_element(value.ir, lane.ir))
                    )
            with whole:
                self.write(value)

    def prefetch(self) -> None:
        """A hint, so the address need not be valid."""
        address = Value(self.code, self.ir).bits(ir.IntType(8).as_pointer())
        flags = [self.code.constant(flag, I32) for flag in (0, 2, 1)]  # to read, into L2, as data
        self.code.call("llvm.prefetch.p0", ir.VoidType(), address, *flags)
