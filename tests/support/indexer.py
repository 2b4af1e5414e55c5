"""Formats and inputs for the tests of an indexer's quantized keys."""

import torch

from baton.cache.indexer_format import IndexerCodec
from baton.kernels.reference.kv_quantization import hadamard

CODECS = [IndexerCodec(name, width) for name in ("fp8", "fp4") for width in (32, 128)]
CODECS.append(IndexerCodec("fp4", 64))


def awkward_keys(rows, width):
    """Returns bfloat16 values as float32: keys of many sizes, zeros, outliers and exact ties."""
    generator = torch.Generator().manual_seed(width)
    keys = torch.randn(rows, width, generator=generator)
    keys *= 8 ** torch.randn(rows, 1, generator=generator)
    keys[0], keys[1], keys[2], keys[3, 5] = 0, 1, 1e-7 * keys[2], 3000
    # With a width of 64 the transform is exact, and these then lie halfway between two codes.
    keys[4] = hadamard((torch.arange(width) % 32 - 8) / 4, width)
    return keys.bfloat16().float()
