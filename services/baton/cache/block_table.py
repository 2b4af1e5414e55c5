"""The block table of a running request: its pages in every KV cache group."""

import sys
from collections.abc import Sequence

import numpy as np

from baton.cache.pool import NO_PAGES, Ints, Lease, PagePool, PageRange
from baton.cache.sizing import SNAPSHOT_MARGIN, request_quota

_UNLIMITED = sys.maxsize


class BlockTable(Lease):
    """The pages of one running sequence, which is also the sequence's lease on them.

    The name is vLLM's. Its "block" is a page everywhere else in this package.

    The next span can use `pages` and `num_skipped_pages` as they are, if it ends within `capacity`.
    Otherwise `KVCacheManager.allocate_for_span` must extend the table first.

    A bounded (sliding-window or recurrent) group returns pages as the sequence moves past them, and
    holds at most its quota between steps. The pool sets the quota aside from the start, so a
    running sequence never has to wait for another one to finish in order to get such pages.
    """

    def __init__(
        self, pools: Sequence[PagePool], cached: Sequence[PageRange], max_length: int
    ) -> None:
        """Starts with the `cached` pages of each group, for a sequence of up to `max_length`."""
        super().__init__(pools, [NO_PAGES] * len(pools))
        self._tables = [
            (_RecurrentTable if pool.group.spec.is_recurrent else _PagedTable)(pool, part)
            for pool, part in zip(pools, cached, strict=True)
        ]
        self._full_attn = [table for table in self._tables if table.pool.group.is_full_attn]
        self._bounded = [table for table in self._tables if table not in self._full_attn]
        self._quotas = [(t.pool, request_quota(t.pool.group, max_length)) for t in self._bounded]
        for pool, quota in self._quotas:
            pool.num_quota_pages += quota
        self.version = 0  # increases whenever `pages` or `num_skipped_pages` may have changed
        self.last_bounded_end = 0  # where the latest span that took pages in a bounded group ends
        self._refresh()

    def num_missing_pages(self, ends: Sequence[int]) -> list[int]:
        """Returns how many more pages each group needs in order to reach its position in `ends`."""
        return [table.num_missing(end) for table, end in zip(self._tables, ends, strict=True)]

    def max_span_end(self) -> int:
        """Returns the position that the next span could reach if it took every available page."""
        return min(table.max_end() for table in self._tables)

    def extend(self, start: int, ends: Sequence[int], new_pages: Sequence[Ints]) -> None:
        """Adds newly allocated pages to each group, for a span from `start` to its end there."""
        for table, end, pages in zip(self._tables, ends, new_pages, strict=True):
            table.pool.lease(pages)
            table.extend(start, end, pages)
            if not table.pool.group.is_full_attn:
                self.last_bounded_end = max(self.last_bounded_end, end)
        self._refresh()

    def freeze_state(self, n: int) -> None:
        """Protects the recurrent state at position `n` from later spans, so that it can be saved.

        The last span that was planned must end at `n`.
        """
        for table in self._bounded:
            table.freeze(n)
        self._refresh()

    def trim(self, n: int) -> None:
        """Frees the pages that are not needed once all steps up to position `n` are done."""
        for table in self._bounded:
            table.trim(n)
        self._refresh()

    def truncate(self, n: int) -> None:
        """Frees the bounded groups' pages beyond position `n`, which rejected drafts had taken."""
        if self._bounded:  # Accepted drafts may have moved past the span that last took pages.
            self.last_bounded_end = max(self.last_bounded_end, n)
        if sum([table.truncate(n) for table in self._bounded]):
            self._refresh()

    def page_ranges(self, n: int) -> list[PageRange]:
        """Returns what each group still holds for resuming at `n`, or up to a margin before it."""
        return [table.page_range(n) for table in self._tables]

    def num_shared_tokens(self) -> int:
        """Returns the number of positions whose pages another lease also holds at present.

        This differs from `Reservation.num_shared_page_tokens`, which is about the prefix cache.
        """
        shared = [
            int(np.count_nonzero(table.pool.lease_counts[table.pages] > 1)) * table.page_size
            for table in self._full_attn
        ]
        return min(shared, default=0)

    def _refresh(self) -> None:
        self.version += 1
        self.pages = tuple(table.pages for table in self._tables)
        self.num_skipped_pages = tuple(table.first_page for table in self._tables)
        self.capacity = min(table.capacity for table in self._tables)
        # Up to this position, the sequence needs no pages beyond those that are reserved for it.
        self.full_attn_capacity = min((t.capacity for t in self._full_attn), default=_UNLIMITED)

    def _return_pages(self) -> None:
        for table in self._tables:
            table.pool.unlease(table.leased_pages)
        for pool, quota in self._quotas:
            pool.num_quota_pages -= quota


class _PagedTable:
    """One group's pages under full or sliding-window attention, with a row for every position."""

    def __init__(self, pool: PagePool, cached: PageRange) -> None:
        self.pool, self.page_size = pool, pool.group.page_size
        self._start = cached.positions.start  # earlier rows of the first page were never written
        self.first_page = cached.num_skipped_pages
        # A sequence writes only to pages that it allocated, so a partly matched page is left out.
        self.pages = cached.pages[: cached.positions.stop // self.page_size - self.first_page]
        pool.lease(self.pages)

    @property
    def leased_pages(self) -> Ints:
        return self.pages

    @property
    def capacity(self) -> int:
        return (self.first_page + len(self.pages)) * self.page_size

    def num_missing(self, end: int) -> int:
        return max(0, -((self.capacity - end) // self.page_size))

    def max_end(self) -> int:
        return self.capacity + self.pool.num_available * self.page_size

    def extend(self, start: int, end: int, new_pages: Ints) -> None:
        if len(new_pages):
            self.pages = np.concatenate([self.pages, new_pages])

    def freeze(self, n: int) -> None:
        """Does nothing, because these rows are never overwritten."""

    def trim(self, n: int) -> None:
        first = self._first_needed_page(n)
        if first > self.first_page:
            self.pool.unlease(self.pages[: first - self.first_page])
            self.pages, self.first_page = self.pages[first - self.first_page :], first
            self._start = max(self._start, first * self.page_size)

    def truncate(self, n: int) -> int:
        """Returns the number of pages that it has freed."""
        num_kept = self.pool.group.pages_for(n) - self.first_page
        self.pages, unused = self.pages[:num_kept], self.pages[num_kept:]
        if len(unused):
            self.pool.unlease(unused)
        return len(unused)

    def page_range(self, n: int) -> PageRange:
        everything = PageRange(range(self._start, self.capacity), self.pages, self.page_size)
        return everything.intersect(range(self._first_needed_page(n) * self.page_size, n))

    def _first_needed_page(self, n: int) -> int:
        return self.pool.group.spec.needed(max(0, n - SNAPSHOT_MARGIN)).start // self.page_size


class _RecurrentTable:
    """One group's recurrent state: a live page that each step overwrites, and any frozen pages.

    `pages` is `[page to read, page to write]`. The page to read is -1 at the start of a sequence.
    """

    first_page, page_size = 0, 1

    def __init__(self, pool: PagePool, cached: PageRange) -> None:
        self.pool = pool
        # The frozen pages, by the position whose state each one holds.
        self._frozen = {cached.positions.stop: cached.pages} if cached.positions else {}
        self._live = NO_PAGES
        self.capacity = cached.positions.stop
        self.pages = NO_PAGES
        pool.lease(cached.pages)

    @property
    def leased_pages(self) -> Ints:
        return np.concatenate([self._live, *self._frozen.values()])

    def num_missing(self, end: int) -> int:
        return int(end > self.capacity and not len(self._live))

    def max_end(self) -> int:
        return _UNLIMITED if self.pool.num_available or len(self._live) else self.capacity

    def extend(self, start: int, end: int, new_pages: Ints) -> None:
        if len(new_pages):  # the span reads the frozen page and writes the new one, without a copy
            source = self._frozen[start][0] if start in self._frozen else -1
            self._live, self.capacity = new_pages, end
            self.pages = np.array([source, new_pages[0]], np.int32)
        elif end > self.capacity:  # all later spans update the live page in place
            self.pages, self.capacity = self._live.repeat(2), _UNLIMITED

    def freeze(self, n: int) -> None:
        if len(self._live):
            self._frozen[n], self._live, self.capacity = self._live, NO_PAGES, n

    def trim(self, n: int) -> None:
        for old in [position for position in self._frozen if position < n]:
            self.pool.unlease(self._frozen.pop(old))

    def truncate(self, n: int) -> int:
        """Frees nothing, because the states after drafts are never in the table."""
        return 0

    def page_range(self, n: int) -> PageRange:
        if n in self._frozen:
            return PageRange(range(n - 1, n), self._frozen[n], 1)
        return PageRange(range(0), NO_PAGES, 1)
