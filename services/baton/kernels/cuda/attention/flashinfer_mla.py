"""Dense MLA with FlashInfer, whose planner balances uneven contexts by itself."""

from typing import Any, Literal

import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention.metadata import AttentionFn, AttentionMetadata
from baton.kernels.cuda.launch import cdiv, num_sms
from baton.kernels.interface import BatchLimits
from baton.kernels.params import LatentAttentionParams
from baton.kernels.streams import to_pinned

KV_LORA_RANK, ROPE_HEAD_DIM = 512, 64  # the only latent that FlashInfer's MLA kernel takes
# The most query tiles that FlashInfer's MLA planner has room for. It does not check for overflow.
_MAX_MLA_TILES = 16_384
_MLA_TILE_QUERIES = 64  # or twice as many, if there are more heads than this


def why_no_kernel(
    layer: LatentAttentionParams, group: KVCacheGroup, limits: BatchLimits, sm_count: int
) -> str | None:
    """Returns why FlashInfer cannot run this MLA layer, or None if it can."""
    if codec := group.kv_codec:
        return f"only Triton's MLA kernel can read a KV cache in {codec.name}"
    shape = layer.value_dim, group.width - layer.value_dim
    if shape != (KV_LORA_RANK, ROPE_HEAD_DIM):
        return f"FlashInfer has no MLA kernel for a latent of {shape[0]} + {shape[1]}"
    tokens, heads = limits.max_num_tokens, layer.num_heads
    if _MLA_TILE_QUERIES % heads and heads % (2 * _MLA_TILE_QUERIES):
        # Where a tile ends within a token's heads, the kernel can miss the token's last key.
        return f"FlashInfer's causal MLA kernel is not exact for {heads} heads"
    if cdiv(tokens * heads, 128) + 2 * limits.max_num_spans + sm_count > _MAX_MLA_TILES:
        return (
            f"FlashInfer cannot plan MLA for {tokens} tokens with {heads} heads; "
            "lower --chunked-prefill-size"
        )
    return None


class FlashInferMLABackend:
    """An `AttentionBackend` for dense MLA layers, on FlashInfer's MLA kernel."""

    can_cascade = False

    def __init__(
        self,
        layer: LatentAttentionParams,
        cache: Tensor,
        max_graph_size: int,
        max_pages: int,
        *,
        kernel: Literal["fa2", "fa3"] = "fa2",
    ) -> None:
        """Prepares for graphs of up to `max_graph_size` spans with `max_pages` pages each."""
        self._layer, self._kernel = layer, kernel
        self._device, self._dtype = cache.device, cache.dtype
        # The workspace holds split-KV results: two tiles of 64 queries for each SM.
        size = 2 * num_sms(cache.device) * 64 * (2 * KV_LORA_RANK + 4) + 2**20
        self._workspace = cache.new_zeros(size, dtype=torch.uint8)
        sizes = [max_graph_size * max_pages, *[max_graph_size + 1] * 3]
        self._graph_buffers = torch.split(cache.new_zeros(sum(sizes), dtype=torch.int32), sizes)
        self._wrappers: dict[int | None, Any] = {}

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        from flashinfer.mla import MLAPlanMetadata

        assert prefix is None
        key = metadata.num_tokens if for_graph else None  # each graph needs its own wrapper
        if key not in self._wrappers:
            self._wrappers[key] = self._create_wrapper(metadata.num_tokens, for_graph)
        wrapper, layer = self._wrappers[key], self._layer
        # FlashInfer reads all of these on the host, and would wait if one were on the device.
        arrays = metadata.query_start_loc, *metadata.page_lists(), metadata.seq_lens
        wrapper.plan(
            metadata=MLAPlanMetadata.csr(*to_pinned(arrays, self._device)),
            num_heads=layer.num_heads,
            head_dim_ckv=KV_LORA_RANK,
            head_dim_kpe=ROPE_HEAD_DIM,
            page_size=metadata.page_size,
            causal=for_graph or not metadata.is_decode,
            sm_scale=layer.scale,
            q_data_type=self._dtype,
            kv_data_type=self._dtype,
        )
        # Each plan pins a new buffer and queues a copy from it, without torch's knowledge. Queuing
        # a read from it keeps torch from reusing it until the stream has passed this point.
        wrapper._pin_memory_int_workspace_buffer[:1].to(self._device, non_blocking=True)

        def attend(
            q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            assert sinks is None
            out = q.new_empty(len(q), layer.num_heads, KV_LORA_RANK) if out is None else out
            wrapper.run(query=q, kv_cache=cache[:, 0, 0], out=out)
            return out

        return attend

    def _create_wrapper(self, num_spans: int, for_graph: bool) -> Any:
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        pages, qo_indptr, kv_indptr, kv_lens = self._graph_buffers
        buffers = {
            "qo_indptr": qo_indptr[: num_spans + 1],
            "kv_indptr": kv_indptr[: num_spans + 1],
            "kv_indices": pages,
            "kv_len_arr": kv_lens[:num_spans],
        }
        return BatchMLAPagedAttentionWrapper(
            self._workspace,
            use_cuda_graph=for_graph,
            backend=self._kernel,  # "auto" would choose for each plan, among untried kernels
            **(buffers if for_graph else {}),
        )
