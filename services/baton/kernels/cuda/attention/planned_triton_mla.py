"""Lets Triton's latent kernel, which needs no plan, take part in the trial of dense MLA."""

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention import split_kv, triton_mla
from baton.kernels.cuda.attention.metadata import AttentionFn, AttentionMetadata
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.cuda.launch import num_sms
from baton.kernels.interface import BatchLimits
from baton.kernels.params import LatentAttentionParams
from baton.kernels.streams import ALIGNMENT, upload


class PlannedTritonMLA:
    """An `AttentionBackend` that calls the kernel as `CudaOps` does."""

    can_cascade = False

    def __init__(
        self,
        layer: LatentAttentionParams,
        group: KVCacheGroup,
        limits: BatchLimits,
        cache: Tensor,
        max_graph_size: int,
        max_pages: int,
    ) -> None:
        self._layer, self._codec, self._limits = layer, group.kv_codec, limits
        words = triton_mla.workspace_words(layer, limits.max_num_spans, num_sms(cache.device))
        self._workspace = cache.new_empty(words, dtype=torch.float32)
        size = 4 * max_graph_size * (max_pages + 4) + 8 * ALIGNMENT
        self._graph_buffer = cache.new_empty(size, dtype=torch.uint8)

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        query_lens = np.diff(metadata.query_start_loc)
        spans, index = split_kv.enumerate_runs(query_lens)
        positions = (metadata.seq_lens - query_lens)[spans] + index
        arrays = positions, spans, metadata.query_start_loc, *metadata.page_lists()
        buffer = self._graph_buffer if for_graph else None
        sent = upload(arrays, self._workspace.device, buffer)
        max_seq_len = self._limits.context_length if for_graph else int(metadata.seq_lens.max())
        max_query_len = 1 if for_graph else int(query_lens.max())
        tokens = TokenMetadata(sent[0], sent[1], sent[2], max_query_len, max_seq_len, for_graph)

        def attend(
            q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            assert out is None
            paged = PagedLayer(cache, sent[3], sent[4], codec=self._codec)
            sources, layer = [triton_mla.PagedLatentSource(paged)], self._layer
            found = triton_mla.latent_attention(
                q.flatten(1), tokens, layer, sources, self._workspace
            )
            return found.view(len(q), layer.num_heads, -1)

        return attend
