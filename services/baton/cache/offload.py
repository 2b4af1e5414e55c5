"""HiSparse's sizes. One group's pages are on the host, and a request has a few of its rows hot.

A hot buffer holds *items*, for each layer and KV head apart: rows where an indexer chooses them,
and otherwise whole pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.cache.groups import DTYPE_BYTES, StateGroup

_RECENT_SHARE = 8  # one in so many of the wanted pages are simply the latest
_ORDER_BYTES = 8  # for each item of a buffer: which it is, and where


@dataclass(frozen=True)
class Offload:
    group: int  # the cold one
    is_exact: bool  # an indexer chooses, and not summaries of the pages
    item_rows: int
    wanted: int  # the most items that a position attends to
    capacity: int  # the items in a buffer
    ratio: float  # of the pools' tokens to `--max-total-tokens`
    # Spans that use no buffer have their contexts brought to the device, a layer at a time.
    # Together, those of a step have at most so many tokens.
    mirror_tokens: int
    buffers: int = 1

    @property
    def recent(self) -> int:
        """The latest pages, which like the first are wanted whatever their summaries say."""
        return min(max(2, self.wanted // _RECENT_SHARE), self.wanted - 1)

    def sized(self, group: StateGroup, tokens: int, running: int) -> "Offload":
        """With as many buffers as have the rows of `tokens`."""
        fitting = tokens // (self.capacity * self.item_rows * group.stride)
        return replace(self, buffers=max(1, min(fitting, running)))

    def row_bytes(self, groups: Sequence[StateGroup]) -> int:
        """Of a row as hits and misses count it: in one layer and one head."""
        cold = groups[self.group]
        return cold.row_bytes // (cold.heads * cold.layers)

    def pool_tokens(self, tokens: int, page_size: int) -> int:
        return int(tokens * self.ratio) // page_size * page_size

    def host_bytes(self, groups: Sequence[StateGroup], pages: Sequence[int]) -> int:
        return pages[self.group] * groups[self.group].page_bytes

    def device_bytes(self, groups: Sequence[StateGroup], pages: Sequence[int], dtype: str) -> int:
        """The other groups' pools, the buffers and the summaries."""
        cold = groups[self.group]
        lanes = cold.layers * cold.heads
        pools = sum(count * group.page_bytes for group, count in zip(groups, pages, strict=True))
        item = self.item_rows * cold.row_bytes + lanes * _ORDER_BYTES
        summary = 0 if self.is_exact else lanes * 2 * cold.features * DTYPE_BYTES[dtype]
        hot = self.buffers * self.capacity * item + pages[self.group] * summary
        return pools - self.host_bytes(groups, pages) + hot
