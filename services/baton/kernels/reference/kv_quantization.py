"""Quantizes KV to the bytes of a `KVCodec` and back. This code defines the stored formats.

In every function, the last axis holds the features or the bytes of one head.
"""

import torch
from torch import Tensor

from baton.cache.quantization import FP4_SCALE_OFFSET, FP4_SCALE_STEPS, TURBO_SCALE_FACTORS, KVCodec

FP8_DTYPES = {3: torch.float8_e4m3fn, 2: torch.float8_e5m2}


def quantize_kv(x: Tensor, codec: KVCodec) -> Tensor:
    """Quantizes `[..., num_features]` to `[..., codec.width]` uint8.

    A 4-bit format tries several scales for each block of features, and keeps the one with the least
    error.
    """
    x = hadamard_rotate(x.float(), codec)
    if codec.mantissa_bits:
        x = x.clamp(-codec.max_value, codec.max_value)
        return x.to(FP8_DTYPES[codec.mantissa_bits]).view(torch.uint8)
    blocks, levels = torch.unflatten(x, -1, (-1, codec.block_size)), x.new_tensor(codec.levels)
    magnitudes = blocks.abs()[..., None, :]  # the new axis is for the candidate scales

    def nearest(scales: Tensor) -> Tensor:
        midpoints = (levels[1:] + levels[:-1]) / 2 * scales[..., None, None]
        return (magnitudes[..., None] > midpoints).sum(-1)

    if codec.name == "fp4_e2m1":
        bits = (magnitudes.amax(-1) * (1 / codec.levels[-1])).view(torch.int32)
        default = ((bits + (1 << 19)) >> 20) - FP4_SCALE_OFFSET
        candidates = (default + bits.new_tensor(FP4_SCALE_STEPS)).clamp(0, 255)
        level_ids = nearest(scales := _decode_scales(candidates, codec))
        errors = (magnitudes - levels[level_ids] * scales[..., None]).square().sum(-1)
        candidates = candidates.to(torch.uint8)
    else:
        squares = magnitudes.square().sum(-1)
        level_ids = nearest((squares / codec.block_size).sqrt() * x.new_tensor(TURBO_SCALE_FACTORS))
        level_squares = levels[level_ids].square().sum(-1)
        errors = -(magnitudes * levels[level_ids]).sum(-1).square() / level_squares
        # This scale preserves the norm of the block. The scale with the least squared error would
        # shrink it, and with it every attention score.
        candidates = (squares / level_squares).sqrt().bfloat16()
    best = errors.argmin(-1, keepdim=True)
    scales = candidates.take_along_dim(best, -1).squeeze(-1).view(torch.uint8)
    level_ids = level_ids.take_along_dim(best[..., None], -2).squeeze(-2)
    codes = (level_ids + 8 * (blocks < 0)).flatten(-2).to(torch.uint8)
    return torch.cat([codes[..., 0::2] | codes[..., 1::2] << 4, scales], dim=-1)


def dequantize_kv(packed: Tensor, codec: KVCodec) -> Tensor:
    """Dequantizes `[..., codec.width]` uint8 to `[..., num_features]` float32."""
    if codec.mantissa_bits:
        x = packed.view(FP8_DTYPES[codec.mantissa_bits]).float()
        return hadamard_rotate(x, codec, inverse=True)
    pairs, scales = packed.tensor_split([codec.code_bytes], dim=-1)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2).long()
    levels = torch.tensor(codec.levels, dtype=torch.float32, device=packed.device)
    blocks = torch.unflatten(torch.cat([levels, -levels])[codes], -1, (-1, codec.block_size))
    x = (blocks * _decode_scales(scales, codec)[..., None]).flatten(-2)
    return hadamard_rotate(x, codec, inverse=True)


def hadamard_rotate(x: Tensor, codec: KVCodec, *, inverse: bool = False) -> Tensor:
    """Applies the codec's randomized Hadamard transform, if it has one, or its inverse."""
    if not codec.rotation_size:
        return x
    signs = x.new_tensor(codec.signs * (x.shape[-1] // codec.rotation_size))
    x = hadamard(x if inverse else x * signs, codec.rotation_size)
    return x * signs if inverse else x


def hadamard(x: Tensor, size: int) -> Tensor:
    """Applies the orthonormal Hadamard transform, its own inverse, to each run of `size` values."""
    for level in range(size.bit_length() - 1):
        first, second = torch.unflatten(x, -1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return x * float(size**-0.5)


def _decode_scales(scales: Tensor, codec: KVCodec) -> Tensor:
    """Converts stored scales, which are one byte or a bfloat16 each, to float32."""
    if codec.scale_bytes == 1:
        return ((scales.int() + FP4_SCALE_OFFSET) << 20).view(torch.float32)
    return (scales[..., 0::2].int() << 16 | scales[..., 1::2].int() << 24).view(torch.float32)
