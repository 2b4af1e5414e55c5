"""The interface of the attention backends, and the host-side metadata from which they plan a step.

In *cascade attention*, all spans of a batch share a prefix. The prefix is read once for the whole
batch, each span attends to its own suffix, and the two results are merged.
"""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.interface import ForwardBatch, Ints

# A cascade adds kernel launches to every layer, so it is used only if it saves enough KV reads.
CASCADE_MIN_SPANS = 4
CASCADE_MIN_PREFIX_TOKENS = 256
CASCADE_MIN_SAVED_TOKENS = 16_384
# A span of up to this many tokens, such as a token with its drafts, is bound by reading its
# context. It counts as a decode.
MAX_DECODE_TOKENS = 16
# `page_lists` selects each span's pages from the block table. Above this size, slicing the table
# span by span is faster than one boolean index.
_MAX_BOOLEAN_INDEX_PAGES = 512


@dataclass(frozen=True)
class AttentionMetadata:
    """What the spans of a batch attend to in one KV group. The arrays are on the host."""

    query_start_loc: Ints  # [num_spans + 1]
    seq_lens: Ints  # [num_spans], counted from the block table's first page
    block_table: Ints  # [num_spans, max_num_pages]
    page_size: int
    skipped_rows: Ints | int = 0  # [num_spans]: the tokens before the block table's first page

    @classmethod
    def from_batch(cls, batch: ForwardBatch, index: int, group: KVCacheGroup) -> Self:
        """Extracts group `index`, dropping the pages that have slid out of each span's window."""
        table, size, lookback = batch.block_tables[index], group.page_size, group.spec.lookback
        if lookback is None:
            return cls(batch.query_start_loc, batch.seq_lens, table, size)
        oldest_position = batch.seq_lens - np.diff(batch.query_start_loc) - lookback
        stale = np.maximum(oldest_position - batch.skipped_rows(index), 0) // size
        if stale.any():
            columns = np.minimum(stale[:, None] + np.arange(table.shape[1]), table.shape[1] - 1)
            table = np.take_along_axis(table, columns, axis=1)
        skipped = batch.skipped_rows(index) + stale * size
        return cls(batch.query_start_loc, batch.seq_lens - skipped, table, size, skipped)

    @property
    def num_tokens(self) -> int:
        return int(self.query_start_loc[-1])

    @property
    def is_decode(self) -> bool:
        """Whether every span has a single token, be it a decode or a prefill of one token."""
        return self.num_tokens == len(self.seq_lens)

    @property
    def has_prompts(self) -> bool:
        """Whether any span has more than `MAX_DECODE_TOKENS`."""
        return self.num_leading_decodes < len(self.seq_lens)

    @property
    def num_leading_decodes(self) -> int:
        """The number of spans before the first prompt. The scheduler puts the decodes first."""
        is_prompt = np.diff(self.query_start_loc) > MAX_DECODE_TOKENS
        return int(is_prompt.argmax()) if is_prompt.any() else len(is_prompt)

    def spans(self, start: int, stop: int) -> Self:
        """Returns a batch of only these spans."""
        starts = self.query_start_loc[start : stop + 1] - self.query_start_loc[start]
        seq_lens = self.seq_lens[start:stop]
        table = self.block_table[start:stop, : -(-seq_lens.max() // self.page_size)]
        return type(self)(starts, seq_lens, table, self.page_size)

    def slot_mapping(self, spans: Ints, positions: Ints) -> Ints:
        """Returns each token's slot, `page * page_size + offset`, from its span and position."""
        base = self.skipped_rows if isinstance(self.skipped_rows, int) else self.skipped_rows[spans]
        column, offset = np.divmod(positions - base, self.page_size)
        slots: Ints = self.block_table[spans, column] * self.page_size + offset
        return slots

    def page_lists(self) -> tuple[Ints, Ints]:
        """Returns the block table in CSR form, as FlashInfer's `kv_indptr` and `kv_indices`."""
        table, counts = self.block_table, -(-self.seq_lens // self.page_size)
        starts = np.zeros(len(counts) + 1, np.int32)
        np.cumsum(counts, out=starts[1:])
        if table.shape[1] > _MAX_BOOLEAN_INDEX_PAGES:
            lists = [row[:count] for row, count in zip(table, counts.tolist(), strict=True)]
            return starts, np.concatenate(lists)
        return starts, table[np.arange(table.shape[1], dtype=np.int32) < counts[:, None]]

    def num_cascade_pages(self) -> int:
        """Returns how many leading pages all spans share, or 0 if a cascade would not pay off."""
        table, num_spans = self.block_table, len(self.seq_lens)
        if num_spans < CASCADE_MIN_SPANS or (table[:, 0] != table[0, 0]).any():
            return 0
        # The prefix gets no causal mask, so it must end before the first token of every span.
        max_pages = int((self.seq_lens - np.diff(self.query_start_loc)).min()) // self.page_size
        is_shared = (table[:, :max_pages] == table[0, :max_pages]).all(axis=0)
        num_pages = max_pages if is_shared.all() else int(is_shared.argmin())
        prefix_len = num_pages * self.page_size
        saves_enough = prefix_len * (num_spans - 1) >= CASCADE_MIN_SAVED_TOKENS
        return num_pages if prefix_len >= CASCADE_MIN_PREFIX_TOKENS and saves_enough else 0

    def prefix(self, num_pages: int, num_tokens: int) -> Self:
        """Returns a cascade's shared pages, as the context of one span that has all the tokens."""
        seq_lens = np.array([num_pages * self.page_size], np.int32)
        table = self.block_table[:1, :num_pages]
        if not len(table):  # the batch is empty while a graph is captured
            table = np.zeros((1, num_pages), np.int32)
        return type(self)(np.array([0, num_tokens], np.int32), seq_lens, table, self.page_size)

    def suffix(self, num_pages: int) -> Self:
        """Returns the contexts without their first `num_pages` pages."""
        seq_lens = self.seq_lens - num_pages * self.page_size
        table = self.block_table[:, num_pages:]
        return type(self)(self.query_start_loc, seq_lens, table, self.page_size)

    def with_prefix(self, prefix: "AttentionMetadata") -> Self:
        """Returns the whole contexts of a cascade whose suffixes these are."""
        shared = prefix.block_table.repeat(len(self.seq_lens), axis=0)
        table = np.concatenate([shared, self.block_table], axis=1)
        seq_lens = self.seq_lens + prefix.seq_lens
        return type(self)(self.query_start_loc, seq_lens, table, self.page_size)

    def merged(self) -> Self:
        """Joins each run of spans that continue one another, so that their context is read once.

        A recurrent model has such runs, because each of its drafts is a span.
        """
        starts, seq_lens, table = self.query_start_loc, self.seq_lens, self.block_table
        earlier = np.flatnonzero(seq_lens[:-1] == (seq_lens - np.diff(starts))[1:])
        if not (len(earlier) and isinstance(self.skipped_rows, int)):
            return self
        # Two spans have the same context if the later one reads the page that the earlier writes.
        column = (seq_lens[earlier] - 1) // self.page_size
        continued = earlier[table[earlier, column] == table[earlier + 1, column]]
        last = np.delete(np.arange(len(seq_lens)), continued)
        starts = np.delete(starts, continued + 1)
        return type(self)(starts, seq_lens[last], table[last], self.page_size)

    def padded(self, size: int) -> Self:
        """Pads a batch to a graph's size, which is its number of both tokens and spans.

        Each missing token gets a span that reads the first row of page 0. If there are then still
        too few spans, because some have several tokens, empty ones follow.
        """
        num_spans, num_tokens = len(self.seq_lens), self.num_tokens
        if size == num_spans:
            return self
        num_filled = num_spans + size - num_tokens
        starts = np.minimum(np.arange(size + 1, dtype=np.int32) + (num_tokens - num_spans), size)
        starts[:num_spans] = self.query_start_loc[:-1]
        seq_lens = np.zeros(size, np.int32)
        seq_lens[:num_spans], seq_lens[num_spans:num_filled] = self.seq_lens, 1
        table = np.zeros((size, self.block_table.shape[1]), np.int32)
        table[:num_spans] = self.block_table
        return type(self)(starts, seq_lens, table, self.page_size)


def max_decode_pages(group: KVCacheGroup, context_length: int) -> int:
    """Returns the most pages that a span has in its `AttentionMetadata`, for each of its tokens."""
    lookback, all_pages = group.spec.lookback, group.pages_for(context_length)
    return all_pages if lookback is None else min(all_pages, group.pages_for(lookback) + 1)


class AttentionFn(Protocol):
    """One step's planned attention, which each layer of the KV group calls."""

    def __call__(
        self, q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        """Attends to `cache`, the layer's part of the pool, and returns the result in `out`.

        `q` and the result are `[num_tokens, num_heads, head_dim]`. By default, `out` is allocated.
        """


class AttentionBackend(Protocol):
    """Attention for one KV group, which is planned once for each step and run by each layer."""

    @property
    def can_cascade(self) -> bool:
        """Whether `plan` accepts a prefix."""

    def plan(
        self, metadata: AttentionMetadata, prefix: AttentionMetadata | None, *, for_graph: bool
    ) -> AttentionFn:
        """Queues the upload of a step's metadata, and returns the function that layers call.

        In a cascade, every token attends to all of `prefix`, and `metadata` holds the suffixes.

        With `for_graph`, `metadata` is `padded`, and goes to the same addresses for every batch of
        this size. A graph that was captured with an earlier plan's function then follows this plan
        when it is replayed, however the tokens are divided among the spans.
        """
