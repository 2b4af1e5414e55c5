"""The KV cache manager, which allocates a request's pages and reuses cached prefixes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import add, le

from baton.cache.block_table import BlockTable
from baton.cache.draft_kv import DraftKVMap
from baton.cache.eviction import EvictionPolicy
from baton.cache.pool import Ints, Lease, PagePool, PageRange
from baton.cache.radix_tree import EvictionListener, PrefixMatch, RadixTree
from baton.cache.sizing import chunk_headroom, request_quota
from baton.cache.spec import KVCacheGroup


@dataclass(frozen=True)
class Reservation:
    """The pages allocated for a new sequence, and how much of it the prefix cache provides.

    A sequence writes only to pages that it allocated. So if the match ends inside a page, the block
    table has a fresh page in its place, and the caller must copy the matched rows there from
    `partial_pages`. With pages of 16 tokens and a match of 40, `num_hit_tokens` is 40,
    `num_shared_page_tokens` is 32, and 8 rows are to be copied.
    """

    block_table: BlockTable
    num_hit_tokens: int  # the positions that need no computing
    num_shared_page_tokens: int  # the part of the hit in whole pages, which need no copying
    partial_pages: Lease  # per group, the page to copy from, if any. The caller releases it
    first_missing: Sequence[int]  # per group, the first position that is needed and not cached
    match: PrefixMatch


class KVCacheManager:
    """The page pools and the prefix cache of one tier, either the device or the host.

    A sequence's pages are extended in all the KV cache groups that need them, or in none.
    """

    def __init__(
        self,
        groups: Sequence[KVCacheGroup],
        capacity: int,
        pool_pages: Sequence[int] = (),
        policy: EvictionPolicy | None = None,
        on_evict: EvictionListener | None = None,
    ) -> None:
        """Creates pools for `capacity` tokens, unless `pool_pages` gives each one's size."""
        self.groups = groups
        self.capacity = capacity
        sizes = pool_pages or [group.pages_for(capacity) for group in groups]
        self.pools = [PagePool(group, count) for group, count in zip(groups, sizes, strict=True)]
        self.tree = RadixTree(self.pools, policy, on_evict)
        self._alignment = math.lcm(*(group.page_size for group in groups))
        self._is_recurrent = [group.spec.is_recurrent for group in groups]

    @property
    def draft_kv(self) -> DraftKVMap:
        return self.tree.draft_kv

    def reserve(
        self,
        prefix: Ints,
        salt: str,
        num_tokens: int,
        spare_pages: int,
        *,
        max_length: int = 0,
        max_prefill_tokens: int = 0,
        headroom_tokens: int = 0,
        external_kv: bool = False,
    ) -> Reservation | None:
        """Allocates pages for a new sequence, or returns None if there is not enough room.

        Args:
            prefix: The tokens to look up in the prefix cache, under `salt`.
            num_tokens: The number of positions to allocate, including the cached ones.
            spare_pages: The pages that must stay available in each full-attention group.
            max_length: The length that the sequence may reach, by default the cache's capacity.
            max_prefill_tokens: The most tokens of the sequence that one step may compute.
            headroom_tokens: The tokens that must stay available in addition to those pages.
            external_kv: Whether the uncached part of `prefix` comes from a peer or a cache
                tier. Each group then reuses all that it has, even if another group has less.
        """
        external_end = len(prefix) if external_kv else None
        max_length, chunk = max_length or self.capacity, min(max_prefill_tokens, self.capacity)
        # A sliding-window or recurrent (*bounded*) group allocates and frees pages step by step, so
        # its free pages do not show whether another sequence fits. Instead each sequence counts for
        # its *quota*, the most pages that it may hold between steps. The pool must have room for
        # all quotas, and for the pages of one prefill chunk on top.
        for pool in self.pools:
            if pool.num_quota_pages:
                chunk_pages = chunk_headroom(pool.group, chunk) if chunk else 1
                num_needed = request_quota(pool.group, max_length) + chunk_pages
                if pool.num_quota_pages + num_needed > pool.num_pages:
                    return None
        spares = [spare_pages + headroom_tokens // group.page_size for group in self.groups]
        match = self.tree.match(prefix, salt, ignore_snapshots=external_kv)
        reservation = self._reserve(match, num_tokens, spares, max_length, external_end)
        # A sequence that needs the whole pool has no room for both a partial page and its copy. So
        # if nothing else is running, retry with a page-aligned match, and then with no match.
        for length in match.common_length - match.common_length % self._alignment, 0:
            if reservation is None and not any(pool.num_in_use for pool in self.pools):
                shorter = self.tree.match(prefix[:length], salt, ignore_snapshots=external_kv)
                reservation = self._reserve(shorter, num_tokens, (), max_length, external_end)
        return reservation

    def allocate_full_attn(self, table: BlockTable, num_tokens: int) -> bool:
        """Extends `table` to `num_tokens` positions in the full-attention groups.

        Returns False, and allocates nothing, if a group does not have enough pages.
        """
        return self._extend(table, 0, [num_tokens * g.is_full_attn for g in self.groups], ())

    def allocate_for_span(self, table: BlockTable, start: int, end: int) -> int:
        """Allocates pages in all groups for the span from `start` to `end`.

        Returns the position up to which the span has pages, which is below `end` if they ran out.
        """
        end = min(end, table.max_span_end())
        if end > start:
            self._extend(table, start, [end] * len(self.groups), ())
        return end

    def allocate_for_drafts(
        self, table: BlockTable, start: int, end: int, spare_pages: Sequence[int]
    ) -> tuple[int, Lease | None]:
        """Makes room for drafts from `start` to `end`, and returns for how many there is room.

        `spare_pages` stay available in each group. A recurrent group needs a page for the state
        after each draft. Those are not added to `table`, but returned as a lease for one step.
        """
        if end <= table.capacity and not any(self._is_recurrent):
            return end - start, None
        room = [max(0, p.num_available - n) for p, n in zip(self.pools, spare_pages, strict=True)]
        for count in range(end - start, 0, -1):
            ends = [0 if is_recurrent else start + count for is_recurrent in self._is_recurrent]
            num_states = [count * is_recurrent for is_recurrent in self._is_recurrent]
            num_missing = table.num_missing_pages(ends)
            if all(map(le, map(add, num_missing, num_states), room)):
                break
        else:
            return 0, None
        if any(num_missing):
            self._extend(table, 0, ends, ())
        if not any(num_states):
            return count, None
        return count, Lease(self.pools, self._allocate(num_states))

    def usage(self) -> tuple[int, int, int]:
        """Returns the free, cached and in-use tokens of the fullest pool, scaled to `capacity`."""
        pool = max(self.pools, key=lambda p: (p.num_in_use / p.num_pages, p.group.is_full_attn))
        in_use = -(-pool.num_in_use * self.capacity // pool.num_pages)
        free = pool.num_free * self.capacity // pool.num_pages
        return free, self.capacity - free - in_use, in_use

    def _reserve(
        self,
        match: PrefixMatch,
        num_tokens: int,
        spares: Sequence[int],
        max_length: int,
        external_end: int | None,
    ) -> Reservation | None:
        reused: Sequence[PageRange] = match.page_ranges
        if external_end is not None:
            needs = (group.spec.needed(external_end) for group in self.groups)
            reused = [part.intersect(needed) for part, needed in zip(reused, needs, strict=True)]
        first_missing = [part.positions.stop for part in reused]
        # Lease the match before allocating, or the eviction that makes room could remove it.
        table = BlockTable(self.pools, reused, max_length)
        partial = [r.pages[r.positions.stop // r.page_size - r.num_skipped_pages :] for r in reused]
        partial_pages = Lease(self.pools, partial)
        # Bounded groups get their pages step by step, unless their state is external.
        ends = [
            num_tokens if group.is_full_attn else external_end or start
            for group, start in zip(self.groups, first_missing, strict=True)
        ]
        if not self._extend(table, 0, ends, spares):
            table.release()
            partial_pages.release()
            return None
        num_hit = match.length if external_end is None else match.common_length
        if external_end is not None:
            table.freeze_state(external_end)
        per_group = zip(first_missing, self.groups, partial, strict=True)
        copy_starts = [n - n % group.page_size for n, group, pages in per_group if len(pages)]
        num_shared_page_tokens = min([num_hit, *copy_starts])
        return Reservation(
            table, num_hit, num_shared_page_tokens, partial_pages, first_missing, match
        )

    def _extend(
        self, table: BlockTable, start: int, ends: Sequence[int], spares: Sequence[int]
    ) -> bool:
        """Extends each group of `table` to its position in `ends`, evicting as needed."""
        missing = list(zip(self.pools, table.num_missing_pages(ends), strict=True))
        for (pool, count), spare in zip(missing, spares or repeat(0), strict=False):
            if count + spare * pool.group.is_full_attn > pool.num_available:
                return False
        table.extend(start, ends, self._allocate([count for _, count in missing]))
        return True

    def _allocate(self, counts: Sequence[int]) -> list[Ints]:
        """Takes so many pages from each group's pool, evicting as needed."""
        for index, count in enumerate(counts):
            self.tree.evict(index, count)
        pages = [pool.allocate(count) for pool, count in zip(self.pools, counts, strict=True)]
        self.draft_kv.on_allocated(pages)
        return pages
