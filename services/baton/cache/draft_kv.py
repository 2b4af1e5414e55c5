"""Records which positions of a drafter's pages hold valid KV.

A drafter's pages are allocated, cached and copied along with the target model's, but some of their
rows may never have been written. The draft model may have skipped them, or the prefix may have come
from a worker or a store that lacked them. Such a row holds anything, including NaN or the KV of
another tenant, so it must never be read, stored or served.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from baton.cache.pool import Ints, PagePool, PageRange

Bools = NDArray[np.bool_]


class DraftKVMap:
    """One tier's flag for each token slot in the drafter's pools. Without a drafter it is empty.

    A flag is cleared when its page is allocated, and at no other time. Like the radix tree, it is
    set as soon as a copy into its slot is planned, because steps run in order.

    The methods take one sequence's pages in every KV cache group, which must cover `positions`.
    """

    def __init__(self, pools: Sequence[PagePool]) -> None:
        self._flags = {  # by the group's index: [pages, page_size]
            index: np.zeros((pool.num_pages, pool.group.page_size), np.bool_)
            for index, pool in enumerate(pools)
            if pool.group.drafter_id
        }

    def __bool__(self) -> bool:
        return bool(self._flags)

    def on_allocated(self, pages: Sequence[Ints]) -> None:
        for index, flags in self._flags.items():
            flags[pages[index]] = False

    def mark_valid(self, page_ranges: Sequence[PageRange], positions: range) -> None:
        """Marks those of `positions` that `page_ranges` cover."""
        for index in self._flags:
            self._write(index, page_ranges[index].intersect(positions), True)

    def copy_from(
        self, tier: "DraftKVMap", source: Sequence[PageRange], target: Sequence[PageRange]
    ) -> None:
        """Gives the positions of `target` the flags that they have in the `source` pages."""
        for index in self._flags:
            flags = tier._read(index, source[index].intersect(target[index].positions))
            self._write(index, target[index], flags)

    def valid(self, page_ranges: Sequence[PageRange], positions: range) -> list[range]:
        """Returns the runs of `positions` that have KV in all of the drafter's groups."""
        return _runs(self._in_all(page_ranges, positions), positions.start) if self._flags else []

    def missing(self, page_ranges: Sequence[PageRange], positions: range) -> list[range]:
        """Returns the runs of `positions` that lack KV in any of the drafter's groups."""
        return _runs(~self._in_all(page_ranges, positions), positions.start) if self._flags else []

    def _in_all(self, page_ranges: Sequence[PageRange], positions: range) -> Bools:
        in_all = np.ones(len(positions), np.bool_)
        for index in self._flags:
            in_all &= self._read(index, page_ranges[index].intersect(positions))
        return in_all

    def _read(self, index: int, part: PageRange) -> Bools:
        return self._flags[index][part.pages].reshape(-1)[_slots(part)]

    def _write(self, index: int, part: PageRange, values: Bools | bool) -> None:
        flags = self._flags[index][part.pages]
        flags.reshape(-1)[_slots(part)] = values
        self._flags[index][part.pages] = flags


def _slots(part: PageRange) -> slice:
    """Returns where a range's positions are, if its pages are laid end to end."""
    first = part.positions.start % part.page_size
    return slice(first, first + len(part.positions))


def _runs(flags: Bools, origin: int) -> list[range]:
    """Returns the runs of set flags, given the position of the first flag."""
    edges = origin + np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
