"""Quantizes and dequantizes KV in Triton, in the formats of `reference.kv_quantization`.

Only integer operations touch the codes, so the GPU needs no FP8 hardware.

A format scales and rotates a row before it quantizes it. Attention does not undo that for each
cached row. Instead, `change_basis` transforms the queries to match the cache, and transforms the
result back.

A *run* is a group of consecutive features that is quantized independently of all others. Programs
take a fixed number of runs, whichever tokens they belong to.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.cache import quantization as formats
from baton.cache.quantization import FEATURE_ALIGNMENT, KVCodec
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.paged import PagedLayer, token_slots
from baton.kernels.cuda.launch import cdiv, launch
from baton.kernels.params import KVScales

_BLOCK = 1024  # the features that one program handles

_FP4_BLOCK, _SCALE_OFFSET = tl.constexpr(FEATURE_ALIGNMENT), tl.constexpr(formats.FP4_SCALE_OFFSET)
_STEP_0, _STEP_1, _STEP_2, _STEP_3 = map(tl.constexpr, formats.FP4_SCALE_STEPS)
_FACTOR_0, _FACTOR_1, _FACTOR_2, _FACTOR_3 = map(tl.constexpr, formats.TURBO_SCALE_FACTORS)
_SIGNS_0, _SIGNS_1, _SIGNS_2, _SIGNS_3 = map(tl.constexpr, formats.SIGN_WORDS)
# Four levels are packed into the bytes of one constant, which saves a load for each code.
_FP4_LOW, _FP4_HIGH, _TURBO_LOW, _TURBO_HIGH = (
    tl.constexpr(int.from_bytes(KVCodec(name, 0, 0).levels[first : first + 4], "little"))
    for name in ("fp4_e2m1", "turboquant")
    for first in (0, 4)
)


def write_quantized_kv(
    kv: Tensor, slots: Tensor, scales: KVScales, cache: Tensor, codec: KVCodec
) -> None:
    """Scales and quantizes `kv`, `[num_tokens, 2, num_kv_heads, head_dim]`, into its `slots`."""
    grid, tile = _run_tiling(kv, codec)
    launch(
        _write_quantized_kv,
        grid,
        *(kv, slots, scales.keys, scales.values, cache, len(kv)),
        KV_HEADS=cache.shape[2],
        PAGE_ROWS=cache.shape[3],
        PITCH=codec.width,
        FEATURES=codec.num_features,
        **tile | codec_constants(codec),
    )


def write_quantized_rows(x: Tensor, tokens: TokenMetadata, target: PagedLayer) -> None:
    """Implements `Ops.write_cache` for a quantized group."""
    assert target.codec
    grid, tile = _run_tiling(x, target.codec)
    launch(
        _write_quantized_rows,
        grid,
        *(x, tokens.positions, tokens.span_indices, *target.kernel_args, len(x)),
        PAGE_ROWS=target.page_rows,
        PITCH=target.pitch,
        FEATURES=target.width,
        **tile | codec_constants(target.codec),
    )


def change_basis(
    x: Tensor, codec: KVCodec, scales: Tensor | None = None, *, inverse: bool
) -> Tensor:
    """Transforms queries into the cache's basis or, with `inverse`, an attention output out of it.

    `scales` are the `KVScales` of the keys for queries, and those of the values for an output.
    """
    if scales is None and not codec.rotation_size:
        return x
    out = torch.empty_like(x)
    grid, tile = _run_tiling(x, codec)
    kv_heads = 1 if scales is None else len(scales)
    launch(
        _change_basis,
        grid,
        *(x, out, scales, x.numel() // run_length(codec)),
        KV_HEADS=kv_heads,
        GQA_RATIO=1 if scales is None else x.shape[1] // kv_heads,
        FEATURES=codec.num_features,
        HADAMARD=codec.rotation_size,
        INVERSE=inverse,
        **tile,
    )
    return out


def codec_constants(codec: KVCodec | None) -> dict[str, object]:
    """Returns the constexpr arguments that describe a cache's format to a kernel."""
    return {"CODEC": codec.name if codec else None, "HADAMARD": codec.rotation_size if codec else 0}


def run_length(codec: KVCodec) -> int:
    """Returns the number of features in a run."""
    return codec.rotation_size or FEATURE_ALIGNMENT


def _run_tiling(x: Tensor, codec: KVCodec) -> tuple[tuple[int], dict[str, object]]:
    run = run_length(codec)
    return (cdiv(x.numel(), _BLOCK),), {"RUNS": _BLOCK // run, "RUN": run}


@triton.jit(do_not_specialize=["num_tokens"])
def _write_quantized_kv(
    kv: tl.tensor, slots: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    cache: tl.tensor, num_tokens: tl.tensor,
    KV_HEADS: tl.constexpr, PAGE_ROWS: tl.constexpr, PITCH: tl.constexpr, FEATURES: tl.constexpr,
    RUNS: tl.constexpr, RUN: tl.constexpr, CODEC: tl.constexpr, HADAMARD: tl.constexpr,
) -> None:  # fmt: skip
    start = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]) * RUN
    column, first = tl.arange(0, RUN)[None, :], start % FEATURES
    row, head = start // (2 * KV_HEADS * FEATURES), start // FEATURES % (2 * KV_HEADS)
    slot = tl.load(slots + row, row < num_tokens, other=-1)
    x = tl.load(kv + start + column, slot >= 0, other=0.0).to(tl.float32)
    feature = head % KV_HEADS * FEATURES + first + column
    x /= tl.where(head < KV_HEADS, tl.load(key_scales + feature), tl.load(value_scales + feature))
    plane = (slot // PAGE_ROWS).to(tl.int64) * (2 * KV_HEADS) + head
    target = cache + (plane * PAGE_ROWS + slot % PAGE_ROWS) * PITCH
    quantize_runs(x, target, first, slot >= 0, FEATURES, CODEC, HADAMARD)


@triton.jit(do_not_specialize=["num_tokens"])
def _write_quantized_rows(
    x: tl.tensor, positions: tl.tensor, spans: tl.tensor, memory: tl.tensor,
    page_offsets: tl.tensor, pages: tl.tensor, num_tokens: tl.tensor,
    PAGE_ROWS: tl.constexpr, PITCH: tl.constexpr, FEATURES: tl.constexpr, RUNS: tl.constexpr,
    RUN: tl.constexpr, CODEC: tl.constexpr, HADAMARD: tl.constexpr,
) -> None:  # fmt: skip
    start = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]) * RUN
    batch = positions, spans, page_offsets, pages, num_tokens
    slot, is_real = token_slots(batch, start // FEATURES, PAGE_ROWS)
    runs = tl.load(x + start + tl.arange(0, RUN)[None, :], is_real, other=0.0).to(tl.float32)
    quantize_runs(runs, memory + slot * PITCH, start % FEATURES, is_real, FEATURES, CODEC, HADAMARD)


@triton.jit(do_not_specialize=["num_runs"])
def _change_basis(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    num_runs: tl.tensor,
    KV_HEADS: tl.constexpr,
    GQA_RATIO: tl.constexpr,
    FEATURES: tl.constexpr,
    HADAMARD: tl.constexpr,
    INVERSE: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    start, column = run * RUN, tl.arange(0, RUN)[None, :]
    runs = tl.load(x + start + column, run < num_runs, other=0.0).to(tl.float32)
    if INVERSE:
        runs = hadamard(runs, HADAMARD, True)
    if scales is not None:
        head = start // (GQA_RATIO * FEATURES) % KV_HEADS
        runs *= tl.load(scales + head * FEATURES + start % FEATURES + column)
    if not INVERSE:
        runs = hadamard(runs, HADAMARD, False)
    tl.store(out + start + column, runs.to(out.dtype.element_ty), run < num_runs)


@triton.jit
def hadamard(x: tl.tensor, HADAMARD: tl.constexpr, INVERSE: tl.constexpr) -> tl.tensor:
    """Applies the randomized Hadamard transform, or its inverse, to `[runs, HADAMARD]` floats."""
    if HADAMARD:
        index = tl.arange(0, HADAMARD)[None, :]
        sign_words = _one_of(index // 32, _SIGNS_0, _SIGNS_1, _SIGNS_2, _SIGNS_3)
        signs = 1 - 2 * (sign_words >> index % 32 & 1)
        if not INVERSE:
            x *= signs
        x = plain_hadamard(x)
        if INVERSE:
            x *= signs
    return x


@triton.jit
def plain_hadamard(x: tl.tensor) -> tl.tensor:
    """Applies the orthonormal Hadamard transform to each row, of at most 128 floats."""
    ROWS: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1]
    for level in tl.static_range(7):
        if 1 << level < SIZE:  # each level moves the index's lowest bit to the top
            first, second = tl.split(tl.reshape(x, [ROWS, SIZE // 2, 2]))
            both = tl.permute(tl.join(first + second, first - second), [0, 2, 1])
            x = tl.reshape(both, [ROWS, SIZE])
    return x * SIZE**-0.5


@triton.jit
def quantize_runs(
    x: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    mask: tl.tensor,
    FEATURES: tl.constexpr,
    CODEC: tl.constexpr,
    HADAMARD: tl.constexpr,
) -> None:
    """Quantizes `[runs, run_length]` floats, and stores their codes and scales.

    The other arguments are `[runs, 1]`: a pointer to each run's cache row, the run's first feature
    within that row, and a mask.
    """
    RUNS: tl.constexpr = x.shape[0]
    RUN: tl.constexpr = x.shape[1]
    x = hadamard(x, HADAMARD, False)
    if CODEC == "fp8_e4m3":
        tl.store(row + first + tl.arange(0, RUN)[None, :], _float8(x, 3, 7, 448.0), mask)
    elif CODEC == "fp8_e5m2":
        tl.store(row + first + tl.arange(0, RUN)[None, :], _float8(x, 2, 15, 57344.0), mask)
    else:
        scales = row + FEATURES // 2
        if CODEC == "fp4_e2m1":
            level_ids, byte = _fit_fp4(tl.reshape(tl.abs(x), [RUNS, RUN // _FP4_BLOCK, _FP4_BLOCK]))
            level_ids = tl.reshape(level_ids, [RUNS, RUN])
            block = tl.arange(0, RUN // _FP4_BLOCK)[None, :]
            tl.store(scales + first // _FP4_BLOCK + block, byte, mask)
        else:
            level_ids, word = _fit_turbo(tl.abs(x))
            tl.store(scales.to(tl.pointer_type(tl.uint16)) + first // RUN, word, mask)
        even, odd = tl.split(tl.reshape(level_ids + tl.where(x < 0, 8, 0), [RUNS, RUN // 2, 2]))
        pair = first // 2 + tl.arange(0, RUN // 2)[None, :]
        tl.store(row + pair, (even | odd << 4).to(tl.uint8), mask)


@triton.jit
def load_tile(
    row: tl.tensor,
    mask: tl.tensor,
    like: tl.tensor,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    FEATURES: tl.constexpr,
    CODEC: tl.constexpr,
    HADAMARD: tl.constexpr,
) -> tl.tensor:
    """Loads the features from `FIRST` to `STOP` of the cache rows that `row` points to.

    Quantized rows are dequantized, but stay in the cache's basis. The result has the dtype and the
    number of columns of `like`, and is zero wherever it is masked or beyond `STOP`.
    """
    BLOCK_M: tl.constexpr = row.shape[0]
    BLOCK_N: tl.constexpr = like.shape[1]
    column = FIRST + tl.arange(0, BLOCK_N)[None, :]
    if CODEC is None:
        tile = tl.load(row + column, mask & (column < STOP), other=0.0)
    elif CODEC == "fp8_e4m3" or CODEC == "fp8_e5m2":
        bits = tl.load(row + column, mask & (column < STOP), other=0).to(tl.int8, bitcast=True)
        if CODEC == "fp8_e5m2":
            tile = (bits.to(tl.int16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
        else:  # read as float16, E4M3 is too small by 2 ** 8, because the biases differ
            halves = (bits.to(tl.int16) << 7 & -0x4080).to(tl.float16, bitcast=True)
            tile = halves.to(tl.float32) * 256.0
    else:
        pair = FIRST // 2 + tl.arange(0, BLOCK_N // 2)[None, :]
        pairs = tl.load(row + pair, mask & (pair < STOP // 2), other=0).to(tl.int32)
        BLOCK: tl.constexpr = _FP4_BLOCK if CODEC == "fp4_e2m1" else HADAMARD
        codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), [BLOCK_M, BLOCK_N // BLOCK, BLOCK])
        block = FIRST // BLOCK + tl.arange(0, BLOCK_N // BLOCK)[None, :]
        scales, has_scale = row + FEATURES // 2, mask & (block < STOP // BLOCK)
        if CODEC == "fp4_e2m1":
            bits = tl.load(scales + block, has_scale, other=0).to(tl.int32) + _SCALE_OFFSET << 20
            levels = _level(codes, _FP4_LOW, _FP4_HIGH)
        else:
            words = scales.to(tl.pointer_type(tl.uint16)) + block
            bits = tl.load(words, has_scale, other=0).to(tl.int32) << 16
            levels = _level(codes, _TURBO_LOW, _TURBO_HIGH)
        magnitudes = levels * bits.to(tl.float32, bitcast=True)[:, :, None]
        tile = tl.reshape(tl.where(codes < 8, magnitudes, -magnitudes), [BLOCK_M, BLOCK_N])
    return tile.to(like.dtype)


@triton.jit
def _fit_fp4(magnitudes: tl.tensor) -> tl.tensor:
    """Quantizes `[runs, blocks, 16]` magnitudes. Returns their level ids and the scale bytes."""
    bits = (tl.max(magnitudes, 2) * (1 / (_FP4_HIGH >> 24))).to(tl.int32, bitcast=True)
    default = (bits + (1 << 19) >> 20) - _SCALE_OFFSET
    best_error, byte = tl.zeros(default.shape, tl.float32), default
    level_ids = tl.zeros(magnitudes.shape, tl.int32)
    for attempt in range(4):
        candidate = default + _one_of(attempt, _STEP_0, _STEP_1, _STEP_2, _STEP_3)
        candidate = tl.minimum(tl.maximum(candidate, 0), 255)
        scale = (candidate + _SCALE_OFFSET << 20).to(tl.float32, bitcast=True)[:, :, None]
        codes = _nearest(magnitudes, scale, _FP4_LOW, _FP4_HIGH)
        difference = magnitudes - _level(codes, _FP4_LOW, _FP4_HIGH) * scale
        error = tl.sum(difference * difference, 2)
        is_best = (error < best_error) | (attempt == 0)
        best_error, byte = tl.where(is_best, error, best_error), tl.where(is_best, candidate, byte)
        level_ids = tl.where(is_best[:, :, None], codes, level_ids)
    return level_ids, byte.to(tl.uint8)


@triton.jit
def _fit_turbo(magnitudes: tl.tensor) -> tl.tensor:
    """Quantizes `[runs, features]` magnitudes. Returns their level ids and bfloat16 scales."""
    squares = tl.sum(magnitudes * magnitudes, 1)[:, None]
    best_error, best_squares, level_ids = squares, squares, tl.zeros(magnitudes.shape, tl.int32)
    for attempt in range(4):
        factor = _one_of(attempt, _FACTOR_0, _FACTOR_1, _FACTOR_2, _FACTOR_3)
        scale = tl.sqrt(squares / magnitudes.shape[1]) * factor
        codes = _nearest(magnitudes, scale, _TURBO_LOW, _TURBO_HIGH)
        levels = _level(codes, _TURBO_LOW, _TURBO_HIGH)
        correlation = tl.sum(magnitudes * levels, 1)[:, None]
        level_squares = tl.sum(levels * levels, 1)[:, None]
        error = -correlation * correlation / level_squares
        is_best = (error < best_error) | (attempt == 0)
        best_error = tl.where(is_best, error, best_error)
        best_squares = tl.where(is_best, level_squares, best_squares)
        level_ids = tl.where(is_best, codes, level_ids)
    bits = tl.sqrt(squares / best_squares).to(tl.int32, bitcast=True)
    return level_ids, (bits + (bits >> 16 & 1) + 0x7FFF >> 16).to(tl.uint16)


@triton.jit
def _one_of(
    index: tl.tensor, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    return tl.where(index < 2, tl.where(index == 0, A, B), tl.where(index == 2, C, D))


@triton.jit
def _level(code: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """Returns the magnitude that a 4-bit code stands for, before its scale."""
    return (tl.where(code & 4 == 0, LOW, HIGH) >> (code & 3) * 8 & 0xFF).to(tl.float32)


@triton.jit
def _nearest(
    magnitude: tl.tensor, scale: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr
) -> tl.tensor:
    """Returns the id of the level that is nearest to `magnitude / scale`."""
    LEVELS: tl.constexpr = LOW | HIGH << 32
    level_ids = tl.zeros(magnitude.shape, tl.int32)
    for i in tl.static_range(7):
        middle = ((LEVELS >> 8 * i & 0xFF) + (LEVELS >> 8 * i + 8 & 0xFF)) / 2
        level_ids += (magnitude > scale * middle).to(tl.int32)
    return level_ids


@triton.jit
def _float8(
    x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    """Converts float32 to the bits of an 8-bit float, rounding to nearest even and saturating."""
    DROPPED: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(tl.abs(x), LARGEST)
    bits = magnitude.to(tl.int32, bitcast=True)
    rounded = bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1) >> DROPPED
    # Adding a float whose last bit equals the subnormal step rounds to a multiple of that step.
    small = (magnitude + 2.0 ** (1 - BIAS + DROPPED)).to(tl.int32, bitcast=True) & 0xFF
    byte = tl.where(magnitude < 2.0 ** (1 - BIAS), small, rounded - (127 - BIAS << MANTISSA))
    return (byte | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
