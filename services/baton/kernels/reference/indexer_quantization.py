"""Quantizes an indexer's keys and queries. This code defines the formats of `IndexerCodec`.

In every function, the last axis holds the features or the bytes of one key or one query head.
"""

import torch
from torch import Tensor
from torch.nn import functional

from baton.cache.indexer_format import SCALE_BYTES, IndexerCodec
from baton.kernels.reference.kv_quantization import hadamard

_E2M1_VALUES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def quantize_keys(x: Tensor, codec: IndexerCodec) -> Tensor:
    """Rotates and quantizes `[..., num_features]` to `[..., codec.width]` uint8."""
    blocks = torch.unflatten(hadamard(x.float(), codec.num_features), -1, (-1, codec.block_size))
    ratios = blocks.abs().amax(-1).clamp(min=codec.min_block_max) * (1 / codec.max_value)
    exponents = (ratios.view(torch.int32) + 0x7FFFFF) >> 23  # rounds up to a power of two
    scales = (exponents << 23).view(torch.float32)
    scaled = (blocks / scales[..., None]).flatten(-2)
    if not codec.is_fp4:
        codes = scaled.to(torch.float8_e4m3fn).view(torch.uint8)
        return torch.cat([codes, scales.view(torch.uint8)], dim=-1)
    values, magnitudes = scaled.new_tensor(_E2M1_VALUES), scaled.abs()
    midpoints = (values[1:] + values[:-1]) / 2
    # These differ only at a tie, where the even one is taken.
    down, up = (torch.bucketize(magnitudes, midpoints, right=right) for right in (False, True))
    codes = (torch.where(down % 2 == 0, down, up) + 8 * scaled.signbit()).to(torch.uint8)
    padded = functional.pad(exponents.to(torch.uint8), (0, SCALE_BYTES - exponents.shape[-1]))
    return torch.cat([codes[..., 0::2] | codes[..., 1::2] << 4, padded], dim=-1)


def dequantize_keys(packed: Tensor, codec: IndexerCodec) -> Tensor:
    """Dequantizes `[..., codec.width]` uint8 to float32, without undoing the rotation."""
    codes, scales = packed.tensor_split([codec.code_bytes], dim=-1)
    if not codec.is_fp4:
        scales = scales.clone(memory_format=torch.contiguous_format).view(torch.float32)
        return codes.view(torch.float8_e4m3fn).float() * scales
    values = torch.tensor(_E2M1_VALUES, device=packed.device)
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).long()
    blocks = torch.unflatten(torch.cat([values, -values])[nibbles], -1, (-1, codec.block_size))
    exponents = scales[..., : blocks.shape[-2], None].int()
    return (blocks * (exponents << 23).view(torch.float32)).flatten(-2)


def indexer_scores(q: Tensor, weights: Tensor, keys: Tensor, codec: IndexerCodec | None) -> Tensor:
    """Returns the `[tokens, rows]` scores that `IndexerParams` defines.

    `q` is `[tokens, heads * features]`, and `keys` is `[rows, features]` in float32. With a
    `codec`, the keys come from `dequantize_keys`, and the queries are quantized to match them.
    """
    heads = torch.unflatten(q.float(), 1, (weights.shape[1], -1))
    if codec:
        heads = dequantize_keys(quantize_keys(heads, codec), codec)
    return (weights[:, :, None].float() * (heads @ keys.T).relu()).sum(1)
