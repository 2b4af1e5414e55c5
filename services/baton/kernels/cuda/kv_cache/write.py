"""Writes a batch's rows to a latent group, with the kernel for the group's format."""

from torch import Tensor

from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.indexer_keys import write_keys
from baton.kernels.cuda.kv_cache.paged import PagedLayer, write_rows
from baton.kernels.cuda.kv_cache.quantization import write_quantized_rows


def write_cache(x: Tensor, tokens: TokenMetadata, target: PagedLayer) -> None:
    """Implements `Ops.write_cache`."""
    if target.indexer_codec:
        write_keys(x, tokens, target)
    elif target.codec:
        write_quantized_rows(x, tokens, target)
    else:
        write_rows(x, tokens, target)
