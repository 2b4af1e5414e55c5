"""Launches the Triton kernels that run only beside MLA's libraries, so that they get compiled."""

import sys
from types import SimpleNamespace

import numpy as np
import torch

from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.attention.sparse_mla import FlashMlaSparse
from baton.kernels.cuda.attention.triton_mla import PagedLatentSource
from baton.kernels.cuda.attention.unabsorbed_mla import MLADims, UnabsorbedMLA
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.cuda.linear import CudaLinearWeight
from baton.kernels.interface import BatchLimits, MLAParams
from baton.kernels.params import LatentAttentionParams


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def meta_pool(width, codec=None, tokens_per_row=1):
    pitch, dtype = (codec.width, torch.uint8) if codec else (width, torch.bfloat16)
    memory = empty(9, 1, 1, 16, pitch, dtype=dtype)
    return PagedLayer(memory, ints(1), ints(9), tokens_per_row, codec)


def launch_beside_libraries(patch, count=3, length=300, codec=None):
    """Launches them for DeepSeek's shapes, on `count` tokens at the end of a context."""

    def attend(q, *arguments, **options):
        return empty(*q.shape[:2], 512), None, empty(*q.shape[:2], dtype=torch.float32)

    patch.setitem(sys.modules, "flash_mla", SimpleNamespace(flash_mla_sparse_fwd=attend))
    tokens = TokenMetadata(ints(count), ints(count), ints(2), count, length)
    window, blocks = PagedLatentSource(meta_pool(512), 128), meta_pool(512, tokens_per_row=4)
    layer = LatentAttentionParams(16, 512, 0.1, empty(16, dtype=torch.float32))
    for more in (
        [],
        [PagedLatentSource(blocks)],
        [PagedLatentSource(blocks, None, ints(count, 512))],
    ):
        FlashMlaSparse(2**15)(empty(count, 16 * 512), tokens, layer, [window, *more], None)

    prefill, dims = SimpleNamespace(plan=lambda *_, causal: None), MLADims(16, 512, 64, 128, 128)
    sizes = BatchLimits(2048, 8, 2**17), torch.bfloat16, torch.device("meta")
    planner = UnabsorbedMLA(lambda layer: prefill, dims, 0.1, *sizes)
    starts, span = np.array([0, count], np.int32), np.zeros(1, np.int32)
    step = planner.plan_spans(AttentionMetadata(starts, span + length, span[None], 16), span)
    weights = (CudaLinearWeight(empty(16, *shape), None) for shape in ((512, 128), (128, 512)))
    mla = MLAParams(layer, *weights)
    for chunk in step.chunks:
        step.expand(chunk, mla, meta_pool(576, codec))
