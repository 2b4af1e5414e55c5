"""Divides a rank's staging memory, the only memory that a remote copy touches, into buffers.

A remote copy cannot be canceled. Because it lands in a staging buffer and not in KV pages, an
aborted request can free its pages at once, and only the buffer has to wait for the copy to end.

A pull uses several buffers at once, but only spare ones. A pull that already has a buffer never
takes the last one under any limit, and a free buffer goes to the pull that has the fewest. A short
handoff therefore does not queue behind the chunks of a long one.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, TypeVar

T = TypeVar("T")

NUM_BUFFERS = 8
MAX_BUFFERS_PER_PULL = 4
MAX_BUFFERS_PER_PEER = 5  # for each purpose, so that one stalled peer leaves buffers for the others
# An offer holds its buffer until the reader has a buffer too. If offers could fill the rings of
# workers that pull from each other, those would deadlock. So offers never get every buffer.
MAX_OFFERS = 6
ALIGNMENT = 256  # of each buffer, in bytes


@dataclass
class StagingBuffer:
    """One use of a buffer. It is at the same `offset` in the staging memory of every TP rank."""

    offset: int
    id: int  # unique to this use; on the source it is also the id of the offer
    copy: asyncio.Future[Any] | None = None  # the latest copy to or from the buffer

    def track_copy(self, copy: Awaitable[T]) -> asyncio.Future[T]:
        """Starts a copy to or from the buffer. Canceling the result does not cancel the copy."""
        self.copy = future = asyncio.ensure_future(copy)
        return may_go_unawaited(asyncio.shield(may_go_unawaited(future)))


@dataclass(eq=False)
class PullBuffers:
    """The buffers that one side of one pull has in `ring`. It must be closed when the pull ends."""

    ring: "StagingRing"
    purpose: Literal["read", "offer"]
    peer: str
    limit: int = MAX_BUFFERS_PER_PULL
    held: list[StagingBuffer] = field(default_factory=list)

    def acquire(self) -> Awaitable[StagingBuffer]:
        """Waits for one more buffer. Only one such wait may be in progress at a time."""
        return self.ring.acquire(self)

    def release(self, buffer: StagingBuffer) -> None:
        self.held.remove(buffer)
        self.ring.release(buffer)

    def close(self) -> None:
        """Releases all its buffers, including any that a canceled wait was just given."""
        while self.held:
            self.release(self.held[0])


class StagingRing:
    """A pool of equal staging buffers, kept in a free list. They may be returned in any order.

    A buffer that is released while its copy is still running is quarantined until the copy ends.
    Until then it counts toward its peer's limit.
    """

    def __init__(self, size: int) -> None:
        self.buffer_bytes = size // NUM_BUFFERS // ALIGNMENT * ALIGNMENT
        self.num_quarantined = 0
        self._free_offsets = deque(index * self.buffer_bytes for index in range(NUM_BUFFERS))
        self._holders: dict[int, PullBuffers] = {}  # by offset
        self._waiters: dict[PullBuffers, asyncio.Future[StagingBuffer]] = {}  # oldest first
        self._ids = count(1)

    @property
    def num_in_use(self) -> int:
        return len(self._holders)

    async def acquire(self, pull: PullBuffers) -> StagingBuffer:
        """Waits for the pull's turn, and adds a buffer to those that it holds."""
        waiter = self._waiters[pull] = asyncio.Future[StagingBuffer]()
        self._grant_buffers()
        try:
            return await waiter
        finally:
            del self._waiters[pull]

    def release(self, buffer: StagingBuffer) -> None:
        """Frees a buffer as soon as no copy is using it."""

        def end_quarantine(_: object) -> None:
            self.num_quarantined -= 1
            self.release(buffer)

        if buffer.copy and not buffer.copy.done():
            self.num_quarantined += 1
            buffer.copy.add_done_callback(end_quarantine)
        else:
            del self._holders[buffer.offset]
            self._free_offsets.append(buffer.offset)
            self._grant_buffers()

    def _grant_buffers(self) -> None:
        while self._free_offsets and (pull := self._next_in_turn()):
            buffer = StagingBuffer(self._free_offsets.popleft(), next(self._ids))
            self._holders[buffer.offset] = pull
            pull.held.append(buffer)
            self._waiters[pull].set_result(buffer)

    def _next_in_turn(self) -> PullBuffers | None:
        """Returns the waiting pull that gets the next buffer, if the limits allow any to have it.

        That is the one with the fewest buffers, then the one whose peer has the fewest, and then
        the oldest. None starves, because the buffers that put it behind are soon released.
        """
        by_peer = Counter((each.purpose, each.peer) for each in self._holders.values())
        num_offers = sum(each.purpose == "offer" for each in self._holders.values())
        num_free = len(self._free_offsets)
        room = {"read": num_free, "offer": min(num_free, MAX_OFFERS - num_offers)}

        def is_allowed(pull: PullBuffers) -> bool:
            left = min(room[pull.purpose], MAX_BUFFERS_PER_PEER - by_peer[pull.purpose, pull.peer])
            return len(pull.held) < pull.limit and left > (1 if pull.held else 0)

        return min(
            (pull for pull, wait in self._waiters.items() if not wait.done() and is_allowed(pull)),
            key=lambda pull: (len(pull.held), by_peer[pull.purpose, pull.peer]),
            default=None,
        )


def may_go_unawaited(future: asyncio.Future[T]) -> asyncio.Future[T]:
    """Keeps asyncio from logging the future's error if its pull has ended for another reason."""
    future.add_done_callback(lambda _: future.cancelled() or future.exception())
    return future
