"""The staging ring: the only memory that a remote copy ever touches."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

SLOTS = 8
SLOTS_PER_PEER = 4  # so that one stalled peer leaves room for the others
ALIGNMENT = 256


@dataclass
class Slot:
    offset: int
    generation: int  # never used twice
    copy: asyncio.Future[Any] | None = None

    async def during(self, copy: Awaitable[T]) -> T:
        """Waits for a copy to or from this slot. Giving up on it does not stop it."""
        self.copy = future = asyncio.ensure_future(copy)
        return await asyncio.shield(future)


class StagingRing:
    """Equal slots, which are handed out in turn and come back in any order."""

    def __init__(self, size: int) -> None:
        self.slot_bytes = size // SLOTS // ALIGNMENT * ALIGNMENT
        self.quarantined = 0  # slots that were abandoned while a copy still had them
        self._free = deque(index * self.slot_bytes for index in range(SLOTS))
        self._room = asyncio.Semaphore(SLOTS)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._generations = count(1)

    @property
    def in_use(self) -> int:
        return SLOTS - len(self._free)

    @asynccontextmanager
    async def slot(self, peer: str) -> AsyncIterator[Slot]:
        share = self._shares.setdefault(peer, asyncio.Semaphore(SLOTS_PER_PEER))
        await share.acquire()
        try:
            await self._room.acquire()
        except asyncio.CancelledError:
            share.release()
            raise
        slot = Slot(self._free.popleft(), next(self._generations))

        def give_back() -> None:
            self._free.append(slot.offset)
            self._room.release()
            share.release()

        def end_quarantine(copy: asyncio.Future[Any]) -> None:
            if not copy.cancelled():
                copy.exception()  # nobody is waiting for it any more
            self.quarantined -= 1
            give_back()

        try:
            yield slot
        finally:
            if slot.copy is None or slot.copy.done():
                give_back()
            else:
                self.quarantined += 1
                slot.copy.add_done_callback(end_quarantine)
