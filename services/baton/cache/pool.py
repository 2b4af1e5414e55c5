"""Pages as plain integers, and the leases that keep them from being reused."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from baton.cache.groups import StateGroup

Ints = NDArray[np.int32]

NO_PAGES: Ints = np.empty(0, np.int32)


class PagePool:
    """One group's pages. Each is in use (leased), cached (only the tree has it) or free.

    No call may name a page twice.
    """

    def __init__(self, group: StateGroup, pages: int) -> None:
        self.group = group
        self.total = pages
        self.in_use = 0
        self._free = list(reversed(range(pages)))  # a stack, so that little memory is touched
        self._leases = np.zeros(pages, np.int32)
        self._nodes = np.zeros(pages, np.int32)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """Free or evictable."""
        return self.total - self.in_use

    def leases(self, pages: Ints) -> Ints:
        """How many each page has."""
        return self._leases[pages]

    def take(self, count: int) -> Ints:
        """Free pages, for the caller to lease at once."""
        return np.array([self._free.pop() for _ in range(count)], np.int32)

    def lease(self, pages: Ints) -> None:
        self.in_use += len(pages) - int(np.count_nonzero(self._leases[pages]))
        self._leases[pages] += 1

    def unlease(self, pages: Ints) -> None:
        self._drop(self._leases, pages)
        self.in_use -= len(pages) - int(np.count_nonzero(self._leases[pages]))

    def cache(self, pages: Ints) -> None:
        self._nodes[pages] += 1

    def uncache(self, pages: Ints) -> None:
        self._drop(self._nodes, pages)

    def _drop(self, owners: Ints, pages: Ints) -> None:
        assert np.count_nonzero(owners[pages]) == len(pages)
        owners[pages] -= 1
        unowned = pages[self._leases[pages] + self._nodes[pages] == 0]
        self._free += unowned[::-1].tolist()  # so that they are next taken in order


class Lease:
    """The pages of one sequence, in every group, from position 0.

    A request, each step in flight and each copy in flight is a holder. The pages go back after
    the last one has let go, so abort and preemption need not know about the others.
    """

    __slots__ = ("_holders", "_pools", "capacity", "pages")

    def __init__(self, pools: Sequence[PagePool], pages: Sequence[Ints]) -> None:
        self._pools = pools
        self._holders = 1
        self.pages = tuple(NO_PAGES for _ in pools)  # replaced, never changed: steps refer to it
        self.capacity = 0  # in tokens
        self.extend(pages)

    def extend(self, pages: Sequence[Ints]) -> None:
        for pool, more in zip(self._pools, pages, strict=True):
            pool.lease(more)
        self.pages = tuple(map(np.concatenate, zip(self.pages, pages, strict=True)))
        self.capacity = min(
            len(table) * pool.group.page_size
            for pool, table in zip(self._pools, self.pages, strict=True)
        )

    def shared_tokens(self) -> int:
        """How many of its positions are in pages that another lease has too."""
        return min(
            int(np.count_nonzero(pool.leases(table) > 1)) * pool.group.page_size
            for pool, table in zip(self._pools, self.pages, strict=True)
        )

    def hold(self) -> "Lease":
        assert self._holders > 0
        self._holders += 1
        return self

    def release(self) -> None:
        assert self._holders > 0
        self._holders -= 1
        if not self._holders:
            for pool, table in zip(self._pools, self.pages, strict=True):
                pool.unlease(table)
