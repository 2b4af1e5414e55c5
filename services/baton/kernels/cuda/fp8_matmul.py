"""Matmuls of 16-bit or 32-bit activations with FP8 weights, which are dequantized in registers.

The codes are loaded in pairs and converted with integer instructions. This needs no FP8 hardware,
and on Hopper it is faster than the conversion instructions, which would not keep up with the memory
bandwidth.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.cuda.device_math import dot
from baton.kernels.cuda.launch import (
    INTERPRETED,
    TileConfig,
    cdiv,
    dot_block,
    launch,
    next_pow2,
    num_sms,
    stages_that_fit,
)
from baton.kernels.quantized import QuantizedWeight

# With more tokens than this, it is faster to `dequantize` the whole matrix and call cuBLAS.
MAX_FUSED_ROWS = 256
# The warm-up runs steps of 1 and of 32 tokens, and so compiles both of these.
_SMALL_TILE = TileConfig(16, 64, warps=4, stages=4, block_k=128)
_MEDIUM_TILE = TileConfig(64, 64, warps=4, stages=4, block_k=128)
_FLOAT32_TILE = TileConfig(16, 64, warps=4, stages=3, block_k=64)
_WAVES = 2  # the programs to aim for on each SM, to keep enough loads in flight
_MIN_SPLIT_STEPS = 4  # the fewest loop iterations that one split of split-K gets
_SUM_COLUMNS = 256
_DEQUANTIZE_ROWS = 32

PAIR_GROUP = 64  # the columns within which codes are paired, and so the smallest `BLOCK_K`

_BLOCK, _PAIR_GROUP, _HALF = map(tl.constexpr, (FP8_BLOCK_SIZE, PAIR_GROUP, PAIR_GROUP // 2))
_HAS_PTX = tl.constexpr(not INTERPRETED)


def _conversion_ptx(kind: str, shift: int, mask: int, unit: int) -> str:
    """Returns the PTX that converts four FP8 codes to 16-bit floats of type `kind`.

    Each byte is sign-extended, and shifted until its mantissa is at the top of the wider mantissa.
    Multiplying by `unit` then corrects the exponent bias, even for subnormal codes.
    """
    return f"""{{
        .reg .b32 a, b, unit, zero;
        mov.b32 unit, {unit * 0x10001:#x};
        mov.b32 zero, 0x80008000;
        prmt.b32 a, $2, 0, 0xa280;
        prmt.b32 b, $2, 0, 0xb391;
        shl.b32 a, a, {shift};
        shl.b32 b, b, {shift};
        and.b32 a, a, {mask * 0x10001:#x};
        and.b32 b, b, {mask * 0x10001:#x};
        fma.rn.{kind}x2 $0, a, unit, zero;
        fma.rn.{kind}x2 $1, b, unit, zero;
    }}"""


_TO_BFLOAT16 = tl.constexpr(_conversion_ptx("bf16", 4, 0x87F0, unit=0x7B80))  # 2 ** 120
_TO_FLOAT16 = tl.constexpr(_conversion_ptx("f16", 7, 0xBF80, unit=0x5C00))  # 2 ** 8


@dataclass(frozen=True)
class PackedFp8:
    """A `QuantizedWeight` in the kernels' layout, in which two codes share a 16-bit word.

    The columns are padded to whole groups of `PAIR_GROUP`, aligned with the scale blocks. A word's
    low byte comes from the first half of its group, and its high byte from the second half. Triton
    then moves the weights as it would move 16-bit operands.
    """

    words: Tensor  # int16 [out_features, padded in_features / 2], after any axis for the experts
    scales: Tensor
    block_rows: int
    column_offset: int
    in_features: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.in_features

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes


def pack(weight: QuantizedWeight, device: torch.device) -> PackedFp8:
    """Copies `weight` to the device, and pairs its codes."""
    weight, inputs, offset = weight.copy_to(device), weight.shape[-1], weight.column_offset
    codes = pad(weight.codes, (offset % PAIR_GROUP, -(offset + inputs) % PAIR_GROUP))
    words = torch.unflatten(codes, -1, (-1, 2, PAIR_GROUP // 2)).mT.flatten(-3).view(torch.int16)
    return PackedFp8(words, weight.scales, weight.block_rows, offset, inputs)


def scale_constants(weight: Tensor | PackedFp8) -> dict[str, int]:
    """Returns the constexpr arguments with which a kernel finds a weight's scales, if any.

    `SCALE_ROWS` rows of weights share a row of scales, which has `SCALE_COLS` columns. `OFFSET` is
    `QuantizedWeight.column_offset`.
    """
    if not isinstance(weight, PackedFp8):
        return {"SCALE_ROWS": 1, "OFFSET": 0, "SCALE_COLS": 1}
    rows, columns = weight.block_rows, weight.scales.shape[-1]
    return {"SCALE_ROWS": rows, "OFFSET": weight.column_offset, "SCALE_COLS": columns}


def matmul(
    x: Tensor,
    weight: PackedFp8,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    tile: TileConfig | None = None,
    waves: float = _WAVES,
) -> Tensor:
    """Returns `residual + x @ weight.T + bias`, overwriting `residual`. It is deterministic.

    `dtype` is that of the result. `tile` and `waves` override the defaults, for benchmarks.
    """
    num_rows, (outputs, inputs) = len(x), weight.shape
    out = x.new_empty(num_rows, outputs, dtype=dtype) if residual is None else residual
    if not num_rows:
        return out
    by_size = _SMALL_TILE if num_rows <= _SMALL_TILE.rows else _MEDIUM_TILE
    tile = tile or (_FLOAT32_TILE if x.dtype == torch.float32 else by_size)
    columns = min(tile.columns, dot_block(outputs))
    block_k = min(tile.block_k, max(PAIR_GROUP, next_pow2(inputs)))
    k_steps = cdiv(weight.column_offset % block_k + inputs, block_k)
    grid = cdiv(num_rows, tile.rows), cdiv(outputs, columns)

    # A matrix with few outputs would leave SMs idle, so it uses split-K. That decision depends only
    # on the matrix's shape, so that no batch needs a kernel that the warm-up has not compiled.
    max_splits = min(int(waves * num_sms(x.device)) // grid[1], k_steps // _MIN_SPLIT_STEPS)
    split_steps = cdiv(k_steps, max(1, max_splits // grid[0]))
    splits = cdiv(k_steps, split_steps)
    epilogue = out, bias, residual
    if max_splits > 1:
        epilogue = x.new_empty(splits, num_rows, outputs, dtype=torch.float32), None, None
    stage_bytes = (tile.rows * x.itemsize + columns) * block_k + 4 * columns
    launch(
        _matmul,
        (*grid, splits),
        *(x, weight.words, weight.scales, *epilogue, num_rows, split_steps),
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_M=tile.rows,
        BLOCK_N=columns,
        BLOCK_K=block_k,
        STAGES=stages_that_fit(tile, stage_bytes, x.device),
        **scale_constants(weight),
        num_warps=tile.warps,
    )
    if max_splits > 1:
        args = epilogue[0], out, bias, residual, num_rows, splits, outputs, _SUM_COLUMNS
        launch(_sum_splits, (num_rows, cdiv(outputs, _SUM_COLUMNS)), *args, num_warps=2)
    return out


def dequantize(weight: PackedFp8, dtype: torch.dtype) -> Tensor:
    """Returns the whole `[out_features, in_features]` matrix in `dtype`."""
    outputs, inputs = weight.shape
    out = weight.words.new_empty(outputs, inputs, dtype=dtype)
    grid = cdiv(weight.column_offset + inputs, FP8_BLOCK_SIZE), cdiv(outputs, _DEQUANTIZE_ROWS)
    args = weight.words, weight.scales, out, outputs, inputs, _DEQUANTIZE_ROWS
    launch(_dequantize, grid, *args, **scale_constants(weight))
    return out


@triton.constexpr_function
def row_words(inputs: int, offset: int) -> int:
    """Returns the number of 16-bit words in one packed row."""
    return (offset % PAIR_GROUP + inputs + PAIR_GROUP - 1) // PAIR_GROUP * (PAIR_GROUP // 2)


@triton.jit
def _decode_words(words: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Converts the low and the high code of each word. Every dtype holds every code exactly."""
    if _HAS_PTX and DTYPE.is_bf16():
        low, high = tl.inline_asm_elementwise(
            _TO_BFLOAT16, "=r,=r,r", [words], (tl.bfloat16, tl.bfloat16), True, 2
        )
    elif _HAS_PTX and DTYPE.is_fp16():
        low, high = tl.inline_asm_elementwise(
            _TO_FLOAT16, "=r,=r,r", [words], (tl.float16, tl.float16), True, 2
        )
    else:
        low, high = _decode_high_byte(words << 8), _decode_high_byte(words)
    return low, high


@triton.jit
def _decode_high_byte(words: tl.tensor) -> tl.tensor:
    return ((words >> 1) & -0x4080).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _load_inputs(
    inputs: tl.tensor,
    row_mask: tl.tensor,
    feature: tl.tensor,
    INPUTS: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    load_mask = row_mask[None, :]
    if not EVEN_K:
        load_mask = load_mask & (feature >= 0) & (feature < INPUTS)
    return tl.load(inputs[None, :] + feature, load_mask, other=0.0)


@triton.jit
def matmul_tile(
    inputs: tl.tensor,
    row_mask: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    INPUTS: tl.constexpr,
    OFFSET: tl.constexpr,
    SCALE_COLS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Computes a `[rows, columns]` tile of the product, over the K steps from `first` to `last`.

    `inputs`, `weights` and `scales` point to the start of each row. The weights are the left
    operand of the dot, because Hopper can take that operand from registers.
    """
    tl.static_assert(SCALE_COLS == 1 or _BLOCK % BLOCK_K == 0)
    # The K steps start this many columns early, so that none straddles two scale blocks.
    EARLY: tl.constexpr = OFFSET % BLOCK_K
    EVEN_K: tl.constexpr = EARLY == 0 and INPUTS % BLOCK_K == 0
    acc = tl.zeros([weights.shape[0], inputs.shape[0]], tl.float32)
    pair = tl.arange(0, BLOCK_K // 2)
    for step in tl.range(first, last, num_stages=STAGES):
        word = step * (BLOCK_K // 2) - EARLY // _PAIR_GROUP * _HALF + pair[None, :]
        feature = step * BLOCK_K - EARLY + (pair // _HALF * _PAIR_GROUP + pair % _HALF)[:, None]
        if EVEN_K:
            words = tl.load(weights[:, None] + word)
        else:
            is_stored = (word >= 0) & (word < row_words(INPUTS, OFFSET))
            words = tl.load(weights[:, None] + word, is_stored, other=0)
        x_low = _load_inputs(inputs, row_mask, feature, INPUTS, EVEN_K)
        x_high = _load_inputs(inputs, row_mask, feature + _HALF, INPUTS, EVEN_K)
        low, high = _decode_words(words, x_low.dtype)
        # Each step starts from a fresh accumulator, so that the addition waits for both dots. If
        # they accumulated into `acc`, Triton would leave the second in flight on Hopper, while the
        # next step overwrites the registers from which it reads the weights.
        if SCALE_COLS == 1:
            acc += dot(high, x_high, dot(low, x_low))
        else:
            scale = tl.load(scales + (OFFSET - EARLY + step * BLOCK_K) // _BLOCK)
            acc += dot(high, x_high, dot(low, x_low)) * scale[:, None]
    if SCALE_COLS == 1:
        acc *= tl.load(scales)[:, None]
    return tl.trans(acc)


@triton.jit(do_not_specialize=["num_rows", "split_steps"])
def _matmul(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, out: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, num_rows: tl.tensor, split_steps: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, STAGES: tl.constexpr, SCALE_ROWS: tl.constexpr, OFFSET: tl.constexpr,
    SCALE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    output = tl.minimum(column, OUTPUTS - 1).to(tl.int64)
    first = tl.program_id(2) * split_steps
    last = tl.minimum(first + split_steps, (OFFSET % BLOCK_K + INPUTS + BLOCK_K - 1) // BLOCK_K)
    inputs, weights = x + row * INPUTS, words + output * row_words(INPUTS, OFFSET)
    row_scales = scales + output // SCALE_ROWS * SCALE_COLS
    acc = matmul_tile(
        inputs, row < num_rows, weights, row_scales, first, last,
        INPUTS, OFFSET, SCALE_COLS, BLOCK_K, STAGES,
    )  # fmt: skip
    element = (tl.program_id(2) * num_rows + row)[:, None] * OUTPUTS + column[None, :]
    mask = (row < num_rows)[:, None] & (column < OUTPUTS)[None, :]
    _epilogue(acc, out, bias, residual, element, output[None, :], mask)


@triton.jit(do_not_specialize=["num_rows", "splits"])
def _sum_splits(
    partial: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    num_rows: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Adds up the partial results of split-K, in a fixed order."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_N], tl.float32)
    for first in range(0, splits, 8):  # keeps eight loads in flight
        for step in tl.static_range(8):
            mask = (column < OUTPUTS) & (first + step < splits)
            acc += tl.load(partial + ((first + step) * num_rows + row) * OUTPUTS + column, mask, 0)
    output = tl.minimum(column, OUTPUTS - 1)
    _epilogue(acc, out, bias, residual, row * OUTPUTS + column, output, column < OUTPUTS)


@triton.jit
def _epilogue(
    acc: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    element: tl.tensor,
    output: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Adds the bias and the residual, and stores the tile."""
    if bias is not None:
        acc += tl.load(bias + output).to(tl.float32)
    if residual is not None:
        acc += tl.load(residual + element, mask).to(tl.float32)
    tl.store(out + element, acc.to(out.dtype.element_ty), mask)


@triton.jit
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    OFFSET: tl.constexpr,
    SCALE_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    pair = tl.arange(0, _BLOCK // 2)[None, :]
    word = tl.program_id(0) * (_BLOCK // 2) - OFFSET // _PAIR_GROUP * _HALF + pair
    is_stored = (row < OUTPUTS) & (word >= 0) & (word < row_words(INPUTS, OFFSET))
    block = tl.minimum(tl.program_id(0), SCALE_COLS - 1)
    scale = tl.load(scales + row // SCALE_ROWS * SCALE_COLS + block, row < OUTPUTS)
    packed = tl.load(words + row * row_words(INPUTS, OFFSET) + word, is_stored, other=0)
    values = _decode_words(packed, tl.float32)
    for half in tl.static_range(2):
        column = tl.program_id(0) * _BLOCK - OFFSET + (pair // _HALF * 2 + half) * _HALF
        column += pair % _HALF
        mask = (row < OUTPUTS) & (column >= 0) & (column < INPUTS)
        scaled = (values[half] * scale).to(out.dtype.element_ty)
        tl.store(out + row * INPUTS + column, scaled, mask)
