"""Maintains HiSparse's hot buffers and page summaries between steps, on any backend."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.cache.pool import Ints
from baton.cache.spec import KVCacheGroup
from baton.hisparse.config import HiSparseConfig
from baton.kernels.hisparse import UNBUFFERED_FIRST_SPAN, UNBUFFERED_LATER_SPAN
from baton.kernels.interface import ForwardBatch, HiSparsePool, KernelBackend
from baton.kernels.reference.kv_quantization import dequantize_kv
from baton.kernels.streams import upload
from baton.runner.hooks import PendingStats
from baton.runner.request_states import InputSpan
from baton.runner.verification import ChainLayout

# A page's summary is the midpoint of each key feature, and this fraction of its half range. With 1,
# a page's score would be Quest's upper bound on its attention logits.
SUMMARY_SPREAD = 0.5
_MAX_GATHER_BYTES = 2**23  # the most that is copied from the host pool at once

# The stats that each step reports, with their descriptions. The router knows them by these names.
STATS = {
    "hisparse_hits": "Rows that were found in a hot buffer.",
    "hisparse_misses": "Rows that were swapped in from the host pool.",
    "hisparse_swapped_bytes": "Bytes that were swapped in from the host pool.",
}


class HotBufferManager:
    """The `RunnerHook` that assigns and preloads hot buffers, and keeps page summaries current.

    A request's hot buffer is the one numbered by its `req_index`. Only decode spans, which compute
    a single output token, and their drafts use it.
    """

    def __init__(self, config: HiSparseConfig, max_num_spans: int) -> None:
        self._config, self._max_num_spans = config, max_num_spans
        # By `req_index`: the end of the last span that used the buffer, or 0 if none has. If that
        # span was a draft and was rejected, the request's next span starts before this end.
        self._buffered_ends = [0] * max_num_spans

    def create_pool(
        self, backend: KernelBackend, index: int, kv_group: KVCacheGroup, num_pages: int
    ) -> HiSparsePool | None:
        """Creates the host-resident pool. The model runner calls it before any other method."""
        if index != self._config.group_index:
            return None
        pool = backend.create_hisparse_pool(kv_group, num_pages, self._config, self._max_num_spans)
        self._pool, self._state, self._group = pool, pool.state, kv_group
        self._device = backend.device
        self._has_summary = np.zeros(pool.state.summaries.shape[1], np.bool_)
        self._pages_per_gather = max(1, _MAX_GATHER_BYTES // kv_group.page_bytes)
        return pool

    def chain_layout(self) -> ChainLayout:
        """Gives each draft a selection of its own, and ends a chain with its page if it is lossy.

        A token after that page would be scored against the page's summary, which is made only
        between steps.
        """
        block_size = 0 if self._config.is_exact else self._group.page_size
        return ChainLayout(has_span_per_draft=True, block_size=block_size)

    def on_pages_written(self, index: int, pages: Ints) -> None:
        """Marks the summaries of overwritten pages as stale. Any thread may call it."""
        if index == self._config.group_index and not self._config.is_exact:
            self._has_summary[pages] = False

    def before_forward(self, batch: ForwardBatch, spans: Sequence[InputSpan]) -> ForwardBatch:
        """Readies the buffers and summaries for a step, and tells the batch each span's buffer."""
        buffers, candidate_pages = [], []
        group_index, page_size = self._config.group_index, self._group.page_size
        req_indices = [-1, *(span.req_index for span in spans), -1]
        for before, span, after in zip(req_indices, spans, req_indices[2:], strict=False):
            index, start, pages = span.req_index, span.start, span.pages[group_index]
            num_full_pages = start // page_size
            if span.is_first:
                self._buffered_ends[index] = 0
            if span.end // page_size > num_full_pages:
                self.on_pages_written(group_index, pages[num_full_pages : span.end // page_size])
            is_alone = span.drafts or index not in (before, after)  # apart from its drafts
            if span.end - start > 1 or start < span.output_start or not is_alone:
                buffers.append(UNBUFFERED_LATER_SPAN if index == before else UNBUFFERED_FIRST_SPAN)
                # It replaces the rows of rejected drafts on the host, but not in the buffer.
                self._buffered_ends[index] = min(self._buffered_ends[index], start)
                continue
            buffers.append(index)
            buffered_end, self._buffered_ends[index] = self._buffered_ends[index], span.end
            if buffered_end < start:
                self._catch_up(span, buffered_end)
            # Summaries are needed only once the context has more pages than a token attends to.
            has_new_pages = buffered_end < start or not start % page_size
            if has_new_pages and num_full_pages >= self._config.top_k_items:
                candidate_pages.append(pages[:num_full_pages])
        if candidate_pages and not self._config.is_exact:
            pages = np.concatenate(candidate_pages)
            self._summarize(np.unique(pages[~self._has_summary[pages]]))
        self._state.hit_miss_counts.zero_()
        return replace(batch, hisparse_buffers=np.array(buffers, np.int32))

    def after_forward(self, spans: Sequence[InputSpan]) -> PendingStats:
        """Queues a download of each span's hits and misses, in rows of one layer and KV head."""
        rows = self._state.hit_miss_counts[: len(spans)].sum(1) * self._config.item_rows
        on_host = rows.to("cpu", non_blocking=True)
        row_bytes = self._group.row_bytes // (self._group.num_heads * self._group.num_layers)

        def read() -> dict[str, list[int]]:
            hits, misses = on_host.T.tolist()
            return dict(zip(STATS, (hits, misses, [n * row_bytes for n in misses]), strict=True))

        return read

    def _catch_up(self, span: InputSpan, buffered_end: int) -> None:
        """Updates a buffer whose request has advanced without it, by prefill or by jump-forward."""
        if not buffered_end:
            self._preload(span)
        elif not self._config.is_exact:
            # The page that was unfinished has gained rows on the host, so drop the buffer's copy.
            items = self._state.items[:, span.req_index]
            items.masked_fill_(items == buffered_end // self._group.page_size, -1)

    def _preload(self, span: InputSpan) -> None:
        """Fills a new buffer with the latest items, which are the likeliest to be selected.

        A context that fits in the buffer then never misses.
        """
        capacity, item_rows = self._config.buffer_items, self._config.item_rows
        num_rows = span.start // self._group.tokens_per_row
        items = range(-(-num_rows // item_rows))[-capacity:]
        per_gather = self._pages_per_gather * self._group.page_rows // item_rows
        for offset in range(0, len(items), per_gather):
            first = items[offset]
            rows = range(first * item_rows, min((first + per_gather) * item_rows, num_rows))
            gathered = self._gather(span.pages[self._config.group_index], rows)
            self._state.fill(span.req_index * capacity + offset, gathered)
        # Both arrays are in LRU order, so the empty places come first.
        item_ids = np.full(capacity, -1, np.int32)
        item_ids[capacity - len(items) :] = np.arange(items.start, items.stop)
        locations = np.roll(np.arange(capacity, dtype=np.int32), -len(items))
        uploaded = upload([item_ids, locations], self._device)
        self._state.items[:, span.req_index], self._state.locations[:, span.req_index] = uploaded

    def _summarize(self, pages: Ints) -> None:
        group, summaries = self._group, self._state.summaries
        for offset in range(0, len(pages), self._pages_per_gather):
            batch = pages[offset : offset + self._pages_per_gather]
            keys = self._gather(batch, range(len(batch) * group.page_rows))[:, :, 0]
            keys = dequantize_kv(keys, group.kv_codec) if group.kv_codec else keys.float()
            by_page = torch.unflatten(keys, 2, (len(batch), -1))  # [heads, layers, pages, rows, d]
            low, high = by_page.amin(3), by_page.amax(3)
            summary = torch.cat([high + low, (high - low) * SUMMARY_SPREAD], dim=-1) / 2
            (index,) = upload([batch.astype(np.int64)], self._device)
            summaries.index_copy_(1, index, summary.permute(1, 2, 0, 3).to(summaries.dtype))
        self._has_summary[pages] = True

    def _gather(self, pages: Ints, rows: range) -> Tensor:
        group = self._group
        shape = group.num_heads, group.num_layers, len(group.parts), len(rows), group.width
        out = torch.empty(shape, dtype=getattr(torch, group.dtype), device=self._device)
        self._pool.gather(pages, rows, out)
        return out
