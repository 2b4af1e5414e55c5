"""The matmul microkernel for int8, int4 and FP4 weights, in the layout that `IntFormat` describes.

FP4 counts as an integer format, because twice an E2M1 value is an integer.

`prepare_blocks` first cuts each row of activations into blocks. On a target with integer dot
products, it also quantizes each block: to int8 for 4-bit weights, and to int16 for 8-bit weights.
Those are the widths at which AVX2 multiplies without saturating. On any other target the
activations stay float32, and the codes are converted exactly, in registers.
"""

from collections.abc import Sequence

from llvmlite import ir

from baton.kernels.cpu.compiler.jit import Address, Fields, emits_ir, jitted
from baton.kernels.cpu.compiler.target import LANES, PANEL, TARGET, TILE_ROWS
from baton.kernels.cpu.compiler.vector import (
    F32,
    FLOATS,
    FOREIGN,
    I8,
    I16,
    I32,
    I64,
    INTS,
    SHORTS,
    CodeGen,
    Pointer,
    Value,
    Variable,
)
from baton.kernels.cpu.ops.common.args import (
    BLOCK_HEADER_BYTES,
    INT_ELEMENTS,
    SCALE_DTYPES,
    PanelFormat,
)
from baton.kernels.cpu.ops.common.codec import (
    TABLE,
    decode_fp8,
    decode_half,
    fp8_decode_scale,
    look_up,
)
from baton.kernels.cpu.ops.common.tile import zero_accumulators

# With 16 registers, unpacking the codes needs some of those that a plain tile accumulates in.
ROWS = TILE_ROWS if LANES == 16 else min(TILE_ROWS, 4)

_STREAM_DISTANCE = 2048  # how many bytes ahead of its reads a panel's only tile prefetches
_STEP_BYTES = 4 * PANEL  # one step reads a 32-bit word of codes for each column
_PREFETCHES = _STEP_BYTES // 64  # in each step
_BYTES, _WORDS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_LANE_BYTES = ir.VectorType(I8, LANES)
_HAS_VNNI = "avx512vnni" in TARGET.isa.features
_FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
_FP4_ZERO = 12  # added to a doubled FP4 value, so that it is unsigned as the integer codes are
_MAX_BLOCK_SIZE = 32


@emits_ir
def prepare_blocks(code: CodeGen, layout: Fields, x: Pointer, width: Value, out: Pointer) -> None:
    """Writes one row of `x` as the blocks that `matmul` reads."""
    values = code.stack_buffer("float32", _MAX_BLOCK_SIZE + LANES)
    for block in code.range(layout.num_blocks):
        start = block * layout.block_size - layout.padding
        first, end = start.max(0), (start + layout.block_size).min(width)
        for k in range(0, _MAX_BLOCK_SIZE, LANES):
            (values + k).store(code.constant(0.0))
        for offset, remaining in code.vectors(end - first):
            vector = (x + first + offset).load().keep_first(remaining, 0.0)
            (values + (first - start) + offset).store(vector)
        target = out + block * layout.block_bytes
        if TARGET.has_int_dot:
            is_int8 = layout.element.equals(INT_ELEMENTS.index("int8"))
            for bits, applies in ((16, is_int8), (8, is_int8.logical_not())):
                with code.when(applies):
                    _quantize_block(code, values, layout.block_size, bits, target)
        else:
            for offset in code.range(layout.block_size, step=LANES):
                (target + BLOCK_HEADER_BYTES + offset * 4).write((values + offset).load())


def _quantize_block(code: CodeGen, x: Pointer, size: Value, bits: int, out: Pointer) -> None:
    """Writes a block's scale, its negated sum and its integers. NaN survives in the sum."""
    largest, total = Variable(code.constant(1e-30)), Variable(code.constant(0.0))
    for k in code.range(size, step=LANES):
        vector = (x + k).load()
        largest.value = largest.value.max(vector).max(vector * -1.0)
    scale = largest.value.reduce_max() * (1 / (2 ** (bits - 1) - 1))
    # The low halves of a word of codes are its even terms, so those come first in each step.
    terms = 64 // bits
    order = sorted(range(LANES), key=lambda lane: (lane // terms, lane % 2))
    for k in code.range(size, step=LANES):
        rounded = code.call(f"llvm.rint.v{LANES}f32", FLOATS, (x + k).load() / scale)
        total.value -= rounded
        integers = (rounded + 1.5 * 2**23).bitcast(INTS)  # the low bits are now the integer
        narrow = integers.cast("trunc", ir.VectorType(ir.IntType(bits), LANES))
        (out + BLOCK_HEADER_BYTES + k * (bits // 8)).write(narrow.shuffle(narrow, order))
    out.write(scale.scalar())
    (out + 4).write(total.value.reduce_sum().scalar())


@jitted
def matmul(
    panels: PanelFormat,
    work: Fields,
    rows: int,
    x: Address,
    panel: Address,
    next_panel: Address,
    tile: int,
    num_tiles: int,
) -> None:
    """Multiplies the rows of blocks at `x + work.row_offsets` by a panel, into `work.tile`.

    If several tiles read the panel, each of them prefetches its share of `next_panel`.
    """
    ahead = next_panel + panels.panel_bytes * tile // num_tiles
    if num_tiles == 1:
        ahead = panel + _STREAM_DISTANCE
    _matmul(panels.integers, rows, x, work.row_offsets, panel, ahead, num_tiles, work.tile)


@emits_ir
def _matmul(
    code: CodeGen,
    layout: Fields,
    num_rows: Value,
    x: Pointer,
    row_offsets: Pointer,
    panel: Pointer,
    ahead: Pointer,
    num_tiles: Value,
    out: Pointer,
) -> None:
    for rows in code.switch_on(num_rows, up_to=ROWS):
        starts = [x + (row_offsets + row).read(I64) for row in range(rows)]
        totals = zero_accumulators(code, rows)
        for index, element in enumerate(INT_ELEMENTS):
            with code.when(layout.element.equals(index)):
                _accumulate(code, layout, element, starts, panel, ahead, num_tiles, totals)
        for vector in range(2):
            scale = (panel + 4 * LANES * vector).read(FLOATS)
            for row, pair in enumerate(totals):
                (out + (row * PANEL + vector * LANES)).store(pair[vector].value * scale)


def _accumulate(
    code: CodeGen,
    layout: Fields,
    element: str,
    starts: Sequence[Pointer],
    panel: Pointer,
    ahead: Pointer,
    num_tiles: Value,
    totals: Sequence[Sequence[Variable]],
) -> None:
    """Emits the loop over the blocks, each of which adds its scaled dot products to `totals`."""
    terms = 4 if element == "int8" else 8  # in each step
    operand_step = 8 if TARGET.has_int_dot else 4 * terms  # the bytes of activations in each step
    num_steps, zero = layout.block_size // terms, code.constant(0, I64)
    prefetch_step = (num_tiles + 71) // num_tiles  # 64 bytes of codes, and about 8 of scales
    read, prefetched, group_end = Variable(zero + 4 * PANEL), Variable(zero), Variable(zero)
    scales, zeros = zero_accumulators(code, 2)
    for block in code.range(layout.num_blocks):
        with code.when(block.equals(group_end.value)):
            _load_group(layout, element, panel + read.value, scales, zeros)
            read.value += layout.group_header_bytes
            group_end.value += layout.group_blocks - layout.skipped_blocks.where(block < 1, 0)
        blocks = [start + block * layout.block_bytes for start in starts]
        dots = (_IntegerDots if TARGET.has_int_dot else _FloatDots)(element, blocks, zeros)
        codes = panel + read.value
        for step in code.range(num_steps):
            for _ in range(_PREFETCHES):
                (ahead + prefetched.value).prefetch()
                prefetched.value += prefetch_step
            words = [(codes + step * _STEP_BYTES + 4 * half).read(INTS) for half in (0, LANES)]
            dots.step(words, step * operand_step + BLOCK_HEADER_BYTES)
        read.value += num_steps * _STEP_BYTES
        for row, pair in enumerate(totals):
            for total, result, scale in zip(pair, dots.results(row), scales, strict=True):
                total.value = result.fma(scale.value, total.value)


class _IntegerDots:
    """Emits one block's dot products of unsigned codes with quantized activations."""

    def __init__(self, element: str, blocks: Sequence[Pointer], zeros: Sequence[Variable]) -> None:
        self._element, self._blocks, self._zeros = element, blocks, zeros
        # A block's 16 products of int4 and int8 fit in 16 bits, so they are widened only once.
        self._is_narrow = element == "int4" and not _HAS_VNNI
        start = blocks[0].code.constant(0, _WORDS if self._is_narrow else INTS)
        self._sums = [[Variable(start) for _ in range(2)] for _ in blocks]

    def step(self, words: Sequence[Value], offset: Value) -> None:
        for half in range(2):
            columns = [self._unpack(each, half) for each in words]
            for block, sums in zip(self._blocks, self._sums, strict=True):
                x = (block + offset + 4 * half).read(I32).splat()
                for acc, column in zip(sums, columns, strict=True):
                    acc.value = _fence(self._add_dot(acc.value, column, x))

    def results(self, row: int) -> list[Value]:
        scale, negated_sum = ((self._blocks[row] + at).read(F32) for at in (0, 4))
        sums = [_widen(acc.value) if self._is_narrow else acc.value for acc in self._sums[row]]
        return [
            zero.value.fma(negated_sum, each.cast("sitofp", FLOATS)) * scale
            for each, zero in zip(sums, self._zeros, strict=True)
        ]

    def _unpack(self, words: Value, half: int) -> Value:
        """Returns the even or the odd terms of each word, widened to the activations' size."""
        if self._element == "int8":
            return words.bitcast(_WORDS) >> 8 if half else words.bitcast(_WORDS) & 0xFF
        nibbles = ((words >> 4 * half) & 0x0F0F0F0F).bitcast(_BYTES)
        if self._element == "int4":
            return nibbles
        table = [_FP4_ZERO + sign * each for sign in (1, -1) for each in _FP4_DOUBLED]
        return look_up(words.code.constant(table, TABLE), nibbles)

    def _add_dot(self, acc: Value, column: Value, x: Value) -> Value:
        if _HAS_VNNI:
            name = "vpdpwssd" if self._element == "int8" else "vpdpbusd"
            intrinsic = f"{FOREIGN}llvm.x86.avx512.{name}.512"
            return acc.code.call(intrinsic, INTS, acc, column.bitcast(INTS), x)
        if self._element == "int8":
            return acc + _multiply_pairs("pmadd.wd", "pmaddw.d", INTS, column, x)
        products = _multiply_pairs("pmadd.ub.sw", "pmaddubs.w", _WORDS, column, x)
        return acc + (products if self._is_narrow else _widen(products))


def _multiply_pairs(avx2: str, avx512: str, returns: ir.Type, left: Value, right: Value) -> Value:
    """Multiplies two vectors and adds neighboring products, with the named x86 instruction."""
    name = f"avx512.{avx512}.512" if LANES == 16 else f"avx2.{avx2}"
    return left.code.call(f"{FOREIGN}llvm.x86.{name}", returns, left, right.bitcast(left.ir.type))


def _fence(sums: Value) -> Value:
    """Keeps LLVM from regrouping a chain of additions, which would spill registers."""
    fenced = sums.code.call(
        f"{FOREIGN}llvm.arithmetic.fence.v{LANES}f32", FLOATS, sums.bitcast(FLOATS)
    )
    return fenced.bitcast(sums.ir.type)


def _widen(words: Value) -> Value:
    """Adds neighboring 16-bit integers into 32-bit ones."""
    return _multiply_pairs("pmadd.wd", "pmaddw.d", INTS, words, words.like(1))


class _FloatDots:
    """Emits one block's dot products of converted codes with float32 activations."""

    def __init__(self, element: str, blocks: Sequence[Pointer], zeros: Sequence[Variable]) -> None:
        self._element, self._blocks, self._zeros = element, blocks, zeros
        self._sums = zero_accumulators(blocks[0].code, len(blocks))

    def step(self, words: Sequence[Value], offset: Value) -> None:
        for term in range(4 if self._element == "int8" else 8):
            columns = [
                _to_float(self._element, each, term, zero.value)
                for each, zero in zip(words, self._zeros, strict=True)
            ]
            for block, sums in zip(self._blocks, self._sums, strict=True):
                x = (block + offset + 4 * term).read(F32)
                for acc, column in zip(sums, columns, strict=True):
                    acc.value = column.fma(x, acc.value)

    def results(self, row: int) -> list[Value]:
        return [acc.value for acc in self._sums[row]]


def _to_float(element: str, words: Value, term: int, zero: Value) -> Value:
    """Converts one term of each word of codes to the integer that it stands for."""
    bits = 8 if element == "int8" else 4
    codes = (words >> bits * term) & ((1 << bits) - 1)
    if element != "fp4":
        return codes.cast("sitofp", FLOATS) - zero
    low = (codes & 7).cast("sitofp", FLOATS)
    magnitude = low.max(low.fma(2.0, -4.0)).max(low.fma(4.0, -16.0))  # `_FP4_DOUBLED[low]`
    return (magnitude.bitcast(INTS) | (codes & 8) << 28).bitcast(FLOATS)


def _load_group(
    layout: Fields,
    element: str,
    header: Pointer,
    scales: Sequence[Variable],
    zeros: Sequence[Variable],
    first_column: Value | int = 0,
) -> None:
    """Loads a group's scales and zeros as float32, a vector of columns into each variable."""
    code = header.code
    columns = [code.constant(LANES * vector, I64) + first_column for vector in range(len(scales))]
    for index, name in enumerate(SCALE_DTYPES):
        with code.when(layout.scale_dtype.equals(index)):
            for scale, column in zip(scales, columns, strict=True):
                scale.value = _load_scales(name, header, column)
    for zero in zeros:
        zero.value = code.constant({"int8": 128.0, "int4": 8.0, "fp4": float(_FP4_ZERO)}[element])
    with code.when(layout.has_zeros > 0):
        for zero, column in zip(zeros, columns, strict=True):
            stored = (header + layout.group_header_bytes + (column - PANEL)).read(_LANE_BYTES)
            zero.value = stored.cast("zext", INTS).cast("sitofp", FLOATS)


def _load_scales(dtype: str, header: Pointer, column: Value) -> Value:
    if dtype == "float32":
        return (header + column * 4).read(FLOATS)
    if dtype == "float16":
        return decode_half((header + column * 2).read(SHORTS))
    if dtype == "bfloat16":
        return ((header + column * 2).read(SHORTS).cast("zext", INTS) << 16).bitcast(FLOATS)
    stored = (header + column).read(_LANE_BYTES)
    if dtype == "float8_e4m3fn":
        return decode_fp8(stored.cast("zext", SHORTS) << 8, 3)[0] * fp8_decode_scale(3)
    return (stored.cast("zext", INTS) << 23).bitcast(FLOATS)  # E8M0, whose 2^-127 becomes 0


@emits_ir
def dequantize_row(
    code: CodeGen, layout: Fields, panel: Pointer, column: Value, width: Value, out: Pointer
) -> None:
    """Writes the weights of one of an int8 panel's columns, padded to whole steps."""
    (scale,), (zero,) = zero_accumulators(code, 2, 1)
    group_size = layout.group_blocks * layout.block_size
    read, row_scale = Variable(width * 0 + 4 * PANEL), (panel + column * 4).read(F32)
    for group in code.range((width + group_size - 1) // group_size):
        _load_group(layout, "int8", panel + read.value, [scale], [zero], column)
        read.value += layout.group_header_bytes
        start = group * group_size
        for k in code.range(group_size.min(width - start), step=4):
            words = (panel + read.value + column * 4).read(I32).splat()
            read.value += _STEP_BYTES
            for term in range(4):
                value = _to_float("int8", words, term, zero.value) * scale.value * row_scale
                (out + start + k + term).write(value.scalar())
