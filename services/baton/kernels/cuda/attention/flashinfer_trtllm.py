"""Paged attention with trtllm-gen, the kernels for Blackwell that FlashInfer loads as binaries.

They load whole pages, and weight the rows after a context's end by 0. That is safe only if those
rows are finite, so `clean_page_tails` must run before each step.
"""

from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention import split_kv
from baton.kernels.cuda.attention.metadata import AttentionFn, AttentionMetadata
from baton.kernels.cuda.launch import cdiv, num_sms
from baton.kernels.interface import Ints
from baton.kernels.params import AttentionParams
from baton.kernels.streams import ALIGNMENT, upload

_PAGE_SIZES = 16, 32, 64
_MIN_SPLIT = 512  # in tokens
_MAX_TILE = 256  # the most keys that a kernel loads at once
# The kernels' own splits take under a third of this, and they do not check that they fit.
_SCRATCH_BYTES = 64 * 2**20
_LSE_BYTES = 2048  # what a log-sum-exp takes in the workspace, for each head of each sequence


def why_no_kernel(capability: int, group: KVCacheGroup, dtype: torch.dtype) -> str | None:
    """Returns why trtllm-gen cannot run a layer that FlashInfer's other kernels can."""
    if capability not in (100, 103):
        return "trtllm-gen needs sm_100 or sm_103"
    if codec := group.kv_codec:
        return f"trtllm-gen is not used with a KV cache in {codec.name}"
    if dtype != torch.bfloat16:
        return "trtllm-gen needs bfloat16, in which the cache cannot overflow"
    if group.page_size not in _PAGE_SIZES:
        return "trtllm-gen needs a --page-size of 16, 32 or 64"
    return None


def why_no_binaries() -> str | None:
    """Without this package, FlashInfer would download each kernel when a request first needs it."""
    if find_spec("flashinfer_cubin"):
        return None
    return "trtllm-gen needs the package flashinfer-cubin; run `flashinfer install-cubin-wheel`"


class TrtllmPromptBackend:
    """An `AttentionBackend` for eager steps with prompts. It never splits a context."""

    can_cascade = False

    def __init__(
        self, layer: AttentionParams, cache: Tensor, max_graph_size: int, max_pages: int
    ) -> None:
        self._layer, self._device = layer, cache.device
        self._workspace = cache.new_zeros(_SCRATCH_BYTES, dtype=torch.uint8)

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        from flashinfer.prefill import trtllm_batch_context_with_kv_cache

        assert prefix is None
        assert not for_graph
        layer, lengths, starts = self._layer, metadata.seq_lens, metadata.query_start_loc
        spans, max_query_len = np.arange(len(lengths), dtype=np.int32), int(np.diff(starts).max())
        table = _page_table(metadata, spans, np.zeros_like(lengths), lengths)
        arrays = table.ravel(), lengths, starts, split_kv.offsets(lengths)
        pages, seq_lens, query_starts, kv_starts = upload(arrays, self._device)
        counters = _counters(self._workspace, len(lengths) * layer.num_heads)

        def attend(
            q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            out = torch.empty_like(q) if out is None else out
            trtllm_batch_context_with_kv_cache(
                query=q,
                kv_cache=cache,
                workspace_buffer=self._workspace,
                block_tables=pages.view(table.shape),
                seq_lens=seq_lens,
                max_q_len=max_query_len,
                max_kv_len=int(lengths.max()),
                bmm1_scale=layer.scale,
                bmm2_scale=1.0,
                batch_size=len(lengths),
                cum_seq_lens_q=query_starts,
                cum_seq_lens_kv=kv_starts,
                window_left=(layer.sliding_window or 0) - 1,
                out=out,
                sinks=sinks,
                multi_ctas_kv_counter_buffer=counters,
            )
            return out

        return attend


class _Sequences(NamedTuple):
    """What the decode kernel takes as a batch: for each token, its context or each split of it."""

    tokens: Ints
    lengths: Ints
    table: Ints
    starts: Ints  # [num_tokens + 1]: where each token's sequences start


class TrtllmDecodeBackend:
    """An `AttentionBackend` for decode.

    Each token is a sequence of its own, so that one graph serves any drafts. The kernel gives all
    sequences equally many programs, so a long context is planned as several sequences, and merged.
    """

    can_cascade = False

    def __init__(
        self,
        layer: AttentionParams,
        cache: Tensor,
        max_graph_size: int,
        max_pages: int,
    ) -> None:
        self._layer, self._device, self._max_pages = layer, cache.device, max_pages
        self._num_spare = split_kv.num_spare_tiles(layer.num_kv_heads, num_sms(cache.device))
        rows = self._max_sequences = max_graph_size + self._num_spare
        size = _SCRATCH_BYTES + rows * layer.num_heads * _LSE_BYTES
        self._workspace = cache.new_zeros(size, dtype=torch.uint8)
        self._counters = _counters(cache, rows * layer.num_heads)
        self._graph_table = cache.new_zeros(rows, max_pages, dtype=torch.int32)
        self._graph_buffer = cache.new_empty(12 * rows + 4 * ALIGNMENT, dtype=torch.uint8)
        result = cache.new_empty(1, layer.num_heads, layer.head_dim)
        split_kv.compile_merge(result, layer.sinks, has_starts=True)

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        from flashinfer.decode import trtllm_batch_decode_with_kv_cache

        assert prefix is None
        layer, found = self._layer, self.sequences(metadata, for_graph=for_graph)
        count, max_seq_len = len(found.tokens), int(found.lengths.max())
        arrays = found.tokens, found.lengths, found.starts
        tokens, lengths, starts = upload(
            arrays, self._device, self._graph_buffer if for_graph else None
        )
        table = upload([found.table.ravel()], self._device)[0].view(found.table.shape)
        if for_graph:
            self._graph_table[:count, : table.shape[1]].copy_(table[:, : self._max_pages])
            table, max_seq_len = self._graph_table[:count], self._max_pages * metadata.page_size
        fits = count <= self._max_sequences
        counters = self._counters if fits else _counters(table, count * layer.num_heads)

        def run(q: Tensor, cache: Tensor, out: Tensor, **options: Tensor | None) -> None:
            trtllm_batch_decode_with_kv_cache(
                query=q,
                kv_cache=cache,
                workspace_buffer=self._workspace,
                block_tables=table,
                seq_lens=lengths,
                max_seq_len=max_seq_len,
                bmm1_scale=layer.scale,
                window_left=(layer.sliding_window or 0) - 1,
                out=out,
                backend="trtllm-gen",
                multi_ctas_kv_counter_buffer=counters,
                **options,
            )

        def attend(
            q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            out = torch.empty_like(q) if out is None else out
            if count == len(q):
                run(q, cache, out, sinks=sinks)
                return out
            partials = q.new_empty(count, *q.shape[1:])
            lse = q.new_empty(partials.shape[:-1], dtype=torch.float32)
            run(q.index_select(0, tokens), cache, partials, lse=lse)
            return split_kv.merge_attention_states(partials, lse, out, sinks, starts)

        return attend

    def sequences(self, metadata: AttentionMetadata, *, for_graph: bool) -> _Sequences:
        """Divides a batch into sequences. Their number in a graph depends only on its size."""
        query_lens, page_size = np.diff(metadata.query_start_loc), metadata.page_size
        spans, index = split_kv.enumerate_runs(query_lens)
        ends = (metadata.seq_lens - query_lens)[spans] + index + 1
        window, num_tokens = self._layer.sliding_window, len(ends)
        is_skewed = int(ends.max()) * num_tokens > 2 * int(ends.sum())
        fits = num_tokens + self._num_spare <= self._max_sequences
        if window or not (num_tokens > 1 if for_graph else is_skewed and fits):
            firsts = np.maximum(ends - window, 0) // page_size if window else np.zeros_like(ends)
            lengths = ends - firsts * page_size
            table, starts = _page_table(metadata, spans, firsts, lengths), np.arange(num_tokens + 1)
            return _Sequences(starts[:-1].astype(np.int32), lengths, table, starts.astype(np.int32))

        pages = -(-ends // page_size)
        split_pages = split_kv.split_length(pages, 1, self._num_spare, cdiv(_MIN_SPLIT, page_size))
        splits = -(-pages // split_pages)
        tokens, index = split_kv.enumerate_runs(splits)
        firsts = index * split_pages
        lengths = np.minimum(ends[tokens] - firsts * page_size, split_pages * page_size)
        if for_graph:  # the unused sequences read the first token's first key
            unused = 0, num_tokens + self._num_spare - len(tokens)
            tokens, firsts = np.pad(tokens, unused), np.pad(firsts, unused)
            lengths = np.pad(lengths, unused, constant_values=1)
        table = _page_table(metadata, spans[tokens], firsts, lengths)
        return _Sequences(tokens, lengths, table, split_kv.offsets(splits))


def _page_table(metadata: AttentionMetadata, spans: Ints, firsts: Ints, lengths: Ints) -> Ints:
    """Returns the pages of `lengths` tokens of these spans, from their pages `firsts` on.

    A row is filled up with its last page, so that no tile of keys has a page of another request.
    """
    last = (lengths[:, None] - 1) // metadata.page_size
    width = cdiv(int(lengths.max()), _MAX_TILE) * _MAX_TILE // metadata.page_size
    columns = firsts[:, None] + np.minimum(np.arange(width), last)
    table: Ints = metadata.block_table[spans[:, None], columns]
    return table


def _counters(like: Tensor, num_vectors: int) -> Tensor:
    """Allocates the semaphores of the kernels' own splits, which they leave at zero."""
    return like.new_zeros(4 * (num_vectors + num_sms(like.device) + 8), dtype=torch.uint8)
