"""One worker's KV cache: reserves pages in every group at once, reusing what the tree has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from baton.cache.groups import StateGroup
from baton.cache.pool import Ints, Lease, PagePool
from baton.cache.tree import Match, RadixTree


@dataclass(frozen=True)
class Reservation:
    """Pages for a sequence, whose first `cached` positions need no computing."""

    lease: Lease
    cached: int
    shared: int  # the part of `cached` that is in place already; the rest is still to be copied
    source: Lease  # per group, the page in which the match ends, if it ends inside one


class KvCache:
    def __init__(self, groups: Sequence[StateGroup], tokens: int) -> None:
        self.groups = groups
        self.tokens = tokens
        self.pools = [PagePool(group, tokens // group.page_size) for group in groups]
        self.tree = RadixTree(self.pools)
        self._alignment = math.lcm(*(group.page_size for group in groups))

    def reserve(self, prefix: Ints, salt: str, capacity: int, spare: int) -> Reservation | None:
        """Room for `capacity` positions, or None unless `spare` more pages would be left.

        Shared pages are never written, so a match that ends inside a page gets a copy of it.
        """
        match = self.tree.match(prefix, salt)
        reservation = self._reserve(match, capacity, spare)
        if reservation is None and not any(pool.in_use for pool in self.pools):
            # A sequence that needs the whole pool has no room for a page and its copy.
            aligned = self.tree.match(prefix[: self._aligned(match.length)], salt)
            reservation = self._reserve(aligned, capacity, 0)
        return reservation

    def grow(self, lease: Lease, capacity: int, spare: int = 0) -> bool:
        """Extends `lease` in every group, or in none."""
        missing = [
            max(0, group.pages_for(group.retention.needed(capacity).stop) - len(table))
            for group, table in zip(self.groups, lease.pages, strict=True)
        ]
        wanted = list(zip(self.pools, missing, strict=True))
        if any(pages + spare > pool.available for pool, pages in wanted):
            return False
        for group, pages in enumerate(missing):
            self.tree.evict(group, pages)
        lease.extend([pool.take(pages) for pool, pages in wanted])
        return True

    def usage(self) -> tuple[int, int, int]:
        """Free, cached and in-use tokens, in the fullest group."""
        pool = max(self.pools, key=lambda pool: pool.in_use / pool.total)
        size = pool.group.page_size
        return pool.free * size, (pool.available - pool.free) * size, pool.in_use * size

    def _reserve(self, match: Match, capacity: int, spare: int) -> Reservation | None:
        whole = [match.length // group.page_size for group in self.groups]
        tables = list(zip(match.pages, whole, strict=True))
        # Leased before growing, or the eviction that makes room could take the match itself.
        lease = Lease(self.pools, [table[:n] for table, n in tables])
        source = Lease(self.pools, [table[n:] for table, n in tables])
        if self.grow(lease, capacity, spare):
            return Reservation(lease, match.length, self._aligned(match.length), source)
        lease.release()
        source.release()
        return None

    def _aligned(self, length: int) -> int:
        return length - length % self._alignment
