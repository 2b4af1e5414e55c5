"""The sizes of HiSparse's hot buffers and host pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.cache.sizing import pool_bytes
from baton.cache.spec import DTYPE_BYTES, KVCacheGroup

# One in this many of the selected pages is reserved for the latest pages, whatever their scores.
_RECENT_DIVISOR = 8
_ITEM_INDEX_BYTES = 8  # each item in a hot buffer has an int32 id and an int32 location


@dataclass(frozen=True)
class HiSparseConfig:
    """HiSparse's sizes for one model on one rank.

    An *item* is the unit that is selected and swapped in: one row if the model has an indexer, and
    otherwise one page. A hot buffer holds separate items for each layer and KV head.
    """

    group_index: int  # the host-resident KV cache group
    is_exact: bool  # the model's indexer selects the items, and page summaries are not used
    item_rows: int
    top_k_items: int  # the most items that one token attends to
    buffer_items: int  # the capacity of a hot buffer
    host_to_device_ratio: float  # the pools hold this many times `--max-total-tokens`
    # The limit on the total context length of a step's spans that use no hot buffer.
    prefill_scratch_tokens: int
    num_buffers: int = 1
    max_drafts: int = 0  # in one step. The draft scratch has room for the selection of each.

    @property
    def num_recent_items(self) -> int:
        """The number of latest pages that are always selected, in addition to the first page."""
        return min(max(2, self.top_k_items // _RECENT_DIVISOR), self.top_k_items - 1)

    @property
    def buffer_rows(self) -> int:
        return self.buffer_items * self.item_rows

    def with_buffers_for(self, group: KVCacheGroup, tokens: int, limit: int) -> "HiSparseConfig":
        """Returns a config with as many hot buffers as `tokens` would fill, from 1 to `limit`."""
        num_fitting = tokens // (self.buffer_rows * group.tokens_per_row)
        return replace(self, num_buffers=max(1, min(num_fitting, limit)))

    def host_bytes(self, groups: Sequence[KVCacheGroup], pages: Sequence[int]) -> int:
        """Returns the size of the host-resident pool, given the page count of every pool."""
        return pages[self.group_index] * groups[self.group_index].page_bytes

    def device_bytes(self, groups: Sequence[KVCacheGroup], pages: Sequence[int], dtype: str) -> int:
        """Returns the size of the other groups' pools, the hot buffers and the page summaries."""
        group = groups[self.group_index]
        layer_heads = group.num_layers * group.num_heads
        item_bytes = self.item_rows * group.row_bytes + layer_heads * _ITEM_INDEX_BYTES
        buffers = self.num_buffers * self.buffer_items * item_bytes
        summary_bytes = layer_heads * 2 * group.num_features * DTYPE_BYTES[dtype]
        summaries = 0 if self.is_exact else pages[self.group_index] * summary_bytes
        return pool_bytes(groups, pages) - self.host_bytes(groups, pages) + buffers + summaries

    def scratch_bytes(self, groups: Sequence[KVCacheGroup]) -> int:
        """Returns the size of the prefill scratch and the draft scratch. Both hold one layer."""
        group = groups[self.group_index]
        draft_bytes = self.max_drafts * self.top_k_items * self.item_rows * group.row_bytes
        return (self.prefill_scratch_tokens * group.token_bytes + draft_bytes) // group.num_layers
