"""Quantizes activations to FP8 or FP4, in the layouts that the libraries' matmuls read.

`reference.activation_quantization` defines the values. The libraries' own quantizers cannot order
the columns as `quantized_weight` does, which is what lets a matmul read FP8 weights in place.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.cuda.launch import cdiv, launch, next_pow2
from baton.kernels.cuda.quantized_weight import decode_high_byte
from baton.kernels.reference.activation_quantization import FP8_MAX, MIN_AMAX, ActivationFormat

# Scales of one byte are swizzled in tiles of this many rows and groups.
SWIZZLE_ROWS, SWIZZLE_GROUPS = 128, 4
_STRIPE = tl.constexpr(64)  # `WordLayout.stripe_width` of FP8 weights with float32 scales
_FP8_MAX, _MIN_AMAX = tl.constexpr(FP8_MAX), tl.constexpr(MIN_AMAX)
_BLOCK = 2048
# A program reads its whole row to find a token's scale, so a row is then cut into fewer blocks.
_TOKEN_BLOCK = 16384


@dataclass(frozen=True)
class CudaActivations:
    """Quantized activations, padded with columns of zeros and with rows that are left unwritten.

    With float32 scales, the columns are in the order of a weight's words. With scales of one byte,
    they are in their own order, and the scales are as `swizzle_scales` arranges them.
    """

    codes: Tensor  # [rows, width] in FP8, or [rows, width / 2] in pairs of FP4
    group_scales: Tensor | None  # [groups, rows] if they are float32
    token_scales: Tensor | None  # [rows] float32


def quantize_activations(
    x: Tensor, fmt: ActivationFormat, rows: int, width: int
) -> CudaActivations:
    """Quantizes `x`, and pads it to `[rows, width]`, which must be whole stripes or tiles."""
    is_fp4, is_swizzled = fmt.element == "fp4", fmt.scale_dtype != torch.float32
    codes = x.new_empty(rows, width // 2 if is_fp4 else width, dtype=torch.uint8)
    group_scales = token_scales = None
    if fmt.group_size:
        dtype = torch.uint8 if is_swizzled else torch.float32
        group_scales = x.new_empty(width // fmt.group_size, rows, dtype=dtype)
    if not fmt.group_size or fmt.scale_dtype == torch.float8_e4m3fn:
        token_scales = x.new_empty(rows, dtype=torch.float32)
    block = min(next_pow2(width), _BLOCK if token_scales is None else _TOKEN_BLOCK)
    launch(
        _quantize,
        (len(x), cdiv(width, block)),
        *(x, codes, group_scales, token_scales, rows),
        INPUTS=x.shape[1],
        WIDTH=width,
        IS_FP4=is_fp4,
        IS_SWIZZLED=is_swizzled,
        MAX=fmt.max_value,
        GROUP=fmt.group_size or block,
        BLOCK=block,
        num_warps=max(4, block // 1024),
    )
    if group_scales is not None and is_swizzled:
        group_scales = group_scales.flatten().view(fmt.scale_dtype)
    return CudaActivations(codes.view(code_dtype(fmt)), group_scales, token_scales)


def code_dtype(fmt: ActivationFormat) -> torch.dtype:
    """Returns the dtype in which torch takes the codes of a format."""
    return torch.float4_e2m1fn_x2 if fmt.element == "fp4" else torch.float8_e4m3fn


def swizzle_scales(scales: Tensor) -> Tensor:
    """Flattens `[rows, groups]` scales of one byte into the tiles that Blackwell's matmuls read."""
    num_rows, groups = scales.shape
    padded = pad(scales.view(torch.uint8), (0, 0, 0, -num_rows % SWIZZLE_ROWS))
    tiles = padded.view(-1, 4, 32, groups // SWIZZLE_GROUPS, SWIZZLE_GROUPS)
    return tiles.transpose(1, 3).flatten().view(scales.dtype)


@triton.jit
def encode(numbers: tl.tensor, MAX: tl.constexpr, IS_FP4: tl.constexpr) -> tl.tensor:
    """Returns the nearest E2M1 or E4M3 codes as int32. A tie goes to the even code.

    A magnitude is added to a power of two whose last bit is worth one step of the codes, so that
    the addition does the rounding. Unlike a conversion, this is the same in Triton's interpreter.
    """
    MANTISSA: tl.constexpr = 1 if IS_FP4 else 3
    MIN_EXPONENT: tl.constexpr = 127 if IS_FP4 else 121  # as a float32 stores it
    magnitude = tl.minimum(tl.abs(numbers), MAX)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, MIN_EXPONENT)
    power = exponent + (23 - MANTISSA) << 23
    steps = (magnitude + power.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - power
    sign = numbers.to(tl.int32, bitcast=True) >> 31 & (8 if IS_FP4 else 128)
    return (exponent - MIN_EXPONENT << MANTISSA) + steps | sign


@triton.jit
def scale_for(amax: tl.tensor, MAX: tl.constexpr) -> tl.tensor:
    """Divides exactly, because a scale that is rounded up to a power of two must not overshoot."""
    return tl.div_rn(tl.maximum(amax, _MIN_AMAX), MAX)


@triton.jit(do_not_specialize=["padded_rows"])
def _quantize(
    x: tl.tensor, codes: tl.tensor, group_scales: tl.tensor, token_scales: tl.tensor,
    padded_rows: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, IS_FP4: tl.constexpr, IS_SWIZZLED: tl.constexpr,
    MAX: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Quantizes one block of one row, as a tile of `[groups, columns of a group]`."""
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    inputs = x + row * INPUTS
    index = tl.arange(0, BLOCK // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(inputs + start + index, start + index < INPUTS, 0).to(tl.float32)

    if token_scales is not None:
        NUM_BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        magnitudes = tl.abs(values)
        for other in tl.static_range(1, NUM_BLOCKS):
            column = (tl.program_id(1) + other) % NUM_BLOCKS * BLOCK + index
            more = tl.load(inputs + column, column < INPUTS, 0).to(tl.float32)
            magnitudes = tl.maximum(magnitudes, tl.abs(more))
        token_scale = scale_for(tl.max(magnitudes), MAX)
        if group_scales is not None:
            token_scale = tl.div_rn(token_scale, _FP8_MAX)
        tl.store(token_scales + row, token_scale, start == 0)

    if group_scales is None:
        numbers = values / token_scale
    else:
        scales = scale_for(tl.max(tl.abs(values), 1), MAX)
        if token_scales is not None:
            stored = encode(scales / token_scale, _FP8_MAX, False)
            scales = decode_high_byte(stored.to(tl.int16) << 8) * token_scale
        elif IS_SWIZZLED:
            stored = scales.to(tl.int32, bitcast=True) + 0x7FFFFF >> 23
            scales = (stored << 23).to(tl.float32, bitcast=True)
        else:
            stored = scales
        numbers = values / tl.where(scales > 0, scales, float("inf"))[:, None]
        group = start // GROUP + tl.arange(0, BLOCK // GROUP)
        if IS_SWIZZLED:
            tile = row // 128 * (WIDTH // GROUP // 4) + group // 4
            place = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
        else:
            place = group * padded_rows + row
        stored = stored.to(group_scales.dtype.element_ty)
        tl.store(group_scales + place, stored, group < WIDTH // GROUP)

    found = encode(numbers, MAX, IS_FP4).to(tl.uint8)
    PER_BYTE: tl.constexpr = 2 if IS_FP4 else 1
    if IS_FP4:
        even, odd = tl.split(tl.reshape(found, [BLOCK // 2, 2]))
        found = even | odd << 4
    elif not IS_SWIZZLED:
        found = tl.permute(tl.reshape(found, [BLOCK // _STRIPE, 2, _STRIPE // 2]), [0, 2, 1])
    byte = start // PER_BYTE + tl.arange(0, BLOCK // PER_BYTE)
    found = tl.reshape(found, [BLOCK // PER_BYTE])
    tl.store(codes + row * (WIDTH // PER_BYTE) + byte, found, byte < WIDTH // PER_BYTE)
