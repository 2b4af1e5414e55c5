"""Matmuls of 16-bit or 32-bit activations with quantized weights, which are decoded in registers.

No weight is rounded: the tensor cores multiply the codes, which every dtype holds exactly, and the
scales apply to the float32 sums. `quantized_weight` describes the weights' layout.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.device_math import dot
from baton.kernels.cuda.launch import TileConfig, cdiv, dot_block, launch, num_sms, stages_that_fit
from baton.kernels.cuda.quantized_weight import (
    MAX_BLOCK_K,
    CudaQuantizedWeight,
    WordLayout,
    decode_scales,
    decode_slice,
    find_group,
    load_prefetched,
    load_zero_offsets,
)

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


def matmul(
    x: Tensor,
    weight: CudaQuantizedWeight,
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
    num_rows, outputs, layout = len(x), weight.shape[0], weight.layout
    out = x.new_empty(num_rows, outputs, dtype=dtype) if residual is None else residual
    if not num_rows:
        return out
    by_size = _SMALL_TILE if num_rows <= _SMALL_TILE.rows else _MEDIUM_TILE
    tile = tile or (_FLOAT32_TILE if x.dtype == torch.float32 else by_size)
    columns = min(tile.columns, dot_block(outputs))
    block_k = layout.block_k(tile.block_k)
    k_steps = layout.num_steps(block_k)
    grid = cdiv(num_rows, tile.rows), cdiv(outputs, columns)

    # A matrix with few outputs would leave SMs idle, so it uses split-K. That decision depends only
    # on the matrix's shape, so that no batch needs a kernel that the warm-up has not compiled.
    max_splits = min(int(waves * num_sms(x.device)) // grid[1], k_steps // _MIN_SPLIT_STEPS)
    split_steps = cdiv(k_steps, max(1, max_splits // grid[0]))
    splits = cdiv(k_steps, split_steps)
    targets = out, bias, residual
    if max_splits > 1:
        targets = x.new_empty(splits, num_rows, outputs, dtype=torch.float32), None, None
    stage_bytes = tile.rows * block_k * x.itemsize + columns * step_bytes(layout, block_k)
    launch(
        _matmul,
        (*grid, splits),
        *(x, *weight.kernel_args, *targets, num_rows, split_steps),
        OUTPUTS=outputs,
        LAYOUT=layout,
        K_STEPS=k_steps,
        BLOCK_M=tile.rows,
        BLOCK_N=columns,
        BLOCK_K=block_k,
        STAGES=stages_that_fit(tile, stage_bytes, x.device),
        num_warps=tile.warps,
    )
    if max_splits > 1:
        args = targets[0], out, bias, residual, num_rows, splits, outputs, _SUM_COLUMNS
        launch(_sum_splits, (num_rows, cdiv(outputs, _SUM_COLUMNS)), *args, num_warps=2)
    return out


def dequantize(weight: CudaQuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Returns the whole `[out_features, in_features]` matrix in `dtype`."""
    return embed(None, weight, 0, dtype)


def embed(
    tokens: Tensor | None, table: CudaQuantizedWeight, first: int, dtype: torch.dtype
) -> Tensor:
    """Looks up `tokens` in a table that starts at token id `first`. Other ids get zeros.

    Without `tokens`, it returns every row.
    """
    vocab, width = table.shape
    out = table.words.new_empty(vocab if tokens is None else len(tokens), width, dtype=dtype)
    grid = table.layout.num_steps(MAX_BLOCK_K), cdiv(len(out), _DEQUANTIZE_ROWS)
    args = *table.kernel_args, tokens, out, len(out), first, vocab
    launch(_dequantize, grid, *args, table.layout, _DEQUANTIZE_ROWS, MAX_BLOCK_K)
    return out


def step_bytes(layout: WordLayout, block_k: int) -> int:
    """Returns the most bytes of codes and scales that a row loads in one K step."""
    return block_k * layout.bits // 8 + 4 * cdiv(block_k, layout.scale_run)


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
    inputs: tl.tensor, row_mask: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    row_scales: tl.tensor, weight_row: tl.tensor, scale_row: tl.tensor, first: tl.tensor,
    last: tl.tensor,
    LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Computes a `[rows, columns]` tile of the product, over the K steps from `first` to `last`.

    `inputs` points to the start of each row. For each column, `weight_row` and `scale_row` are the
    int64 indices of its rows of `words` and `scales`. The weights are the left operand of the dot,
    because Hopper can take that operand from registers.
    """
    INPUTS: tl.constexpr = LAYOUT.in_features
    SLICE: tl.constexpr = LAYOUT.slice_width
    STRIPE: tl.constexpr = LAYOUT.stripe_width
    NUM_SLICES: tl.constexpr = LAYOUT.num_slices
    STEP_WORDS: tl.constexpr = BLOCK_K // NUM_SLICES
    # An FP4 code times a scale of one byte is exact in bfloat16. In a tile of many tokens, scaling
    # those codes is much less work than scaling the sums.
    IS_EXACT: tl.constexpr = LAYOUT.element == "fp4" and LAYOUT.byte_scales is not None
    IS_BFLOAT16: tl.constexpr = inputs.dtype.element_ty.is_bf16()
    SCALES_CODES: tl.constexpr = IS_EXACT and IS_BFLOAT16 and inputs.shape[0] > 16
    # Each dot takes the same slice of all the step's stripes. A run of this many shares one sum.
    DOTS: tl.constexpr = NUM_SLICES if SCALES_CODES else min(LAYOUT.scale_run, STRIPE) // SLICE
    tl.static_assert(BLOCK_K == STRIPE or LAYOUT.scale_run % BLOCK_K == 0)
    # The K steps start this many columns early, so that they are aligned with the scale groups.
    EARLY: tl.constexpr = LAYOUT.column_offset % BLOCK_K
    EVEN_K: tl.constexpr = EARLY == 0 and INPUTS % BLOCK_K == 0
    weights = words + weight_row * LAYOUT.row_words
    acc = tl.zeros([weights.shape[0], inputs.shape[0]], tl.float32)
    index = tl.arange(0, STEP_WORDS)
    for step in tl.range(first, last, num_stages=STAGES):
        word = step * STEP_WORDS - EARLY // STRIPE * SLICE + index[None, :]
        if EVEN_K:
            codes = tl.load(weights[:, None] + word)
        else:
            codes = tl.load(weights[:, None] + word, (word >= 0) & (word < LAYOUT.row_words), 0)
        start = step * BLOCK_K - EARLY
        feature = start + (index // SLICE * STRIPE + index % SLICE)[:, None]
        for run in tl.static_range(0, NUM_SLICES, DOTS):
            column = LAYOUT.column_offset + start + run * SLICE
            group = find_group(scale_row, column, LAYOUT)
            # Each run starts from a fresh accumulator, so that the addition waits for its dots. If
            # they accumulated into `acc`, Triton would leave the last in flight on Hopper, while
            # the next step overwrites the registers from which it reads the weights.
            product = tl.zeros_like(acc)
            for each in tl.static_range(run, run + DOTS):
                x = _load_inputs(inputs, row_mask, feature + each * SLICE, INPUTS, EVEN_K)
                values = decode_slice(codes, each, tl.constexpr(LAYOUT.element), x.dtype)
                if zeros is not None:
                    values -= load_zero_offsets(zeros + group, LAYOUT).to(values.dtype)[:, None]
                if SCALES_CODES:
                    stored = tl.load(scales + find_group(scale_row, column + each * SLICE, LAYOUT))
                    values *= decode_scales(stored, LAYOUT).to(values.dtype)[:, None]
                product = dot(values, x, product)
            if LAYOUT.num_groups > 1 and not SCALES_CODES:
                product *= decode_scales(load_prefetched(scales, group), LAYOUT)[:, None]
            acc += product
    if LAYOUT.num_groups == 1 and not SCALES_CODES:
        acc *= decode_scales(tl.load(scales + scale_row), LAYOUT)[:, None]
    if row_scales is not None:
        acc *= tl.load(row_scales + weight_row)[:, None]
    return tl.trans(acc)


@triton.jit(do_not_specialize=["num_rows", "split_steps"])
def _matmul(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor,
    out: tl.tensor, bias: tl.tensor, residual: tl.tensor, num_rows: tl.tensor,
    split_steps: tl.tensor,
    OUTPUTS: tl.constexpr, LAYOUT: tl.constexpr, K_STEPS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    output = tl.minimum(column, OUTPUTS - 1).to(tl.int64)
    first = tl.program_id(2) * split_steps
    last = tl.minimum(first + split_steps, K_STEPS)
    acc = matmul_tile(
        x + row * LAYOUT.in_features, row < num_rows, words, scales, zeros, row_scales,
        output, output // LAYOUT.block_rows, first, last, LAYOUT, BLOCK_K, STAGES,
    )  # fmt: skip
    element = (tl.program_id(2) * num_rows + row)[:, None] * OUTPUTS + column[None, :]
    mask = (row < num_rows)[:, None] & (column < OUTPUTS)[None, :]
    epilogue(acc, out, bias, residual, element, output[None, :], mask)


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
    epilogue(acc, out, bias, residual, row * OUTPUTS + column, output, column < OUTPUTS)


@triton.jit
def epilogue(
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


@triton.jit(do_not_specialize=["num_rows", "first", "vocab"])
def _dequantize(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor, tokens: tl.tensor,
    out: tl.tensor, num_rows: tl.tensor, first: tl.tensor, vocab: tl.tensor,
    LAYOUT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantizes a tile of `[rows, stripes, columns of a slice]`, once for each slice."""
    SLICE: tl.constexpr = LAYOUT.slice_width
    STRIPE: tl.constexpr = LAYOUT.stripe_width
    OFFSET: tl.constexpr = LAYOUT.column_offset
    row = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None, None]
    source = row
    if tokens is not None:
        source = tl.load(tokens + row, row < num_rows, other=0).to(tl.int64) - first
    exists = (source >= 0) & (source < vocab)
    source = tl.where(exists, source, 0)
    block = OFFSET // BLOCK_K + tl.program_id(0)
    stripe = block * (BLOCK_K // STRIPE) + tl.arange(0, BLOCK_K // STRIPE)[None, :, None]
    index = tl.arange(0, SLICE)[None, None, :]
    word = (stripe - OFFSET // STRIPE) * SLICE + index
    is_stored = (word >= 0) & (word < LAYOUT.row_words)
    codes = tl.load(words + source * LAYOUT.row_words + word, is_stored, other=0)
    for each in tl.static_range(STRIPE // SLICE):
        start = stripe * STRIPE + each * SLICE
        group = find_group(source // LAYOUT.block_rows, start, LAYOUT)
        values = decode_slice(codes, each, tl.constexpr(LAYOUT.element), tl.float32)
        if zeros is not None:
            values -= load_zero_offsets(zeros + group, LAYOUT)
        values *= decode_scales(tl.load(scales + group), LAYOUT)
        if row_scales is not None:
            values *= tl.load(row_scales + source)
        column = start - OFFSET + index
        mask = (row < num_rows) & (column >= 0) & (column < LAYOUT.in_features)
        values = tl.where(exists, values, 0.0)
        tl.store(out + row * LAYOUT.in_features + column, values.to(out.dtype.element_ty), mask)
