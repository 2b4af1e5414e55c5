"""Copies between the device and the host tier, and the pages reserved to receive them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from baton.cache.draft_kv import DraftKVMap
from baton.cache.manager import KVCacheManager
from baton.cache.pool import Ints, Lease, PageRange
from baton.cache.tree_node import StateSnapshot


@dataclass(frozen=True, slots=True)
class HostCopy:
    """A copy of one KV cache group's rows, which begins at the first row of the first page."""

    group: int
    device_pages: Ints
    host_pages: Ints
    num_rows: int
    is_load: bool  # a load goes from the host to the device, and a store goes the other way


@dataclass
class HostCopyPlan:
    """All the copies between the device and the host that belong to one step."""

    # These finish in order before the step begins. They are the stores of evicted pages that the
    # step may overwrite, preceded by any loads that fill those pages.
    write_backs: list[HostCopy] = field(default_factory=list)
    # These may overlap the forward pass, but each layer waits for its own rows.
    loads: list[HostCopy] = field(default_factory=list)
    # These follow the loads, and overlap the forward pass.
    stores: list[HostCopy] = field(default_factory=list)
    num_loaded_tokens: int = 0

    def __bool__(self) -> bool:
        return bool(self.write_backs or self.loads or self.stores)

    def loads_into(self, page_ranges: Sequence[PageRange]) -> bool:
        """Returns whether a load writes to any of these device pages."""
        loads = (copy for copy in (*self.write_backs, *self.loads) if copy.is_load)
        return any(np.isin(page_ranges[c.group].pages, c.device_pages).any() for c in loads)

    def stores_into(self, page_ranges: Sequence[PageRange]) -> bool:
        """Returns whether a store writes to any of these host pages."""
        stores = (copy for copy in (*self.write_backs, *self.stores) if not copy.is_load)
        return any(np.isin(page_ranges[c.group].pages, c.host_pages).any() for c in stores)


class IncomingPrefix:
    """The pages that a tier has reserved for a prefix that another tier will copy in.

    Check `fits` first. If it is true, the caller must later call either `publish` or `cancel`.
    """

    def __init__(self, cache: KVCacheManager, tokens: Ints, salt: str, room: int = 0) -> None:
        """Reserves the pages, provided that `room` more tokens would still fit afterwards."""
        self._cache, self._tokens, self._salt = cache, tokens, salt
        n = len(tokens)
        reserved = cache.reserve(
            tokens, salt, n, 0, max_length=n, headroom_tokens=room, external_kv=True
        )
        self.fits = reserved is not None
        # Per group, the rows to copy in. A page that is only partly cached is copied again whole.
        self.missing: list[PageRange] = []
        if reserved:
            reserved.partial_pages.release()
            self._table, starts = reserved.block_table, reserved.first_missing
            for part, start in zip(self._table.page_ranges(n), starts, strict=True):
                self.missing.append(part.intersect(range(start - start % part.page_size, n)))

    def publish(self) -> Lease:
        """Inserts the prefix into the tree. Returns a lease on the pages needed to resume there."""
        cache, tree, n = self._cache, self._cache.tree, len(self._tokens)
        ranges = self._table.page_ranges(n)
        snapshot = StateSnapshot.capture(cache.groups, ranges, n) if tree.needs_snapshots else None
        tree.insert(self._tokens, self._salt, self._table.pages, snapshot)
        lease = Lease(cache.pools, [part.pages for part in ranges])
        self._table.release()
        return lease

    def cancel(self) -> None:
        self._table.release()

    def copies_from(
        self, source_flags: DraftKVMap, source: Sequence[PageRange], *, is_load: bool
    ) -> list[HostCopy]:
        """Plans the copies that bring the missing rows from a tier with the same page sizes."""
        self._cache.draft_kv.copy_from(source_flags, source, self.missing)
        copies = []
        for index, group in enumerate(self._cache.groups):
            missing = self.missing[index]
            aligned = range(missing.num_skipped_pages * group.page_size, missing.positions.stop)
            if missing.positions and (num_rows := len(group.rows_of(aligned))):
                pages = missing.pages, source[index].intersect(aligned).pages
                assert len(pages[0]) == len(pages[1])
                device_pages, host_pages = pages if is_load else pages[::-1]
                copies.append(HostCopy(index, device_pages, host_pages, num_rows, is_load))
        return copies
