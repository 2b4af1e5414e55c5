"""One TP rank as its worker sees it: a device, and the transport of its staging buffer."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from baton.engine.plan import Checksums, Extent
from baton.transfer.transport import ByteSpan, Remote

T = TypeVar("T")


class Copier(Protocol):
    """The copies of an `Executor`, which are never cancelled."""

    def gather(self, extents: Sequence[Extent]) -> Awaitable[Checksums]: ...

    def scatter(self, extents: Sequence[Extent]) -> Awaitable[Checksums]: ...


class Reader(Protocol):
    """The part of a `Transport` that a mover uses."""

    @property
    def name(self) -> str: ...

    @property
    def metadata(self) -> bytes: ...

    def read(self, remote: Remote, spans: Sequence[ByteSpan]) -> Awaitable[str]: ...


@dataclass(frozen=True)
class Rank:
    device: Copier
    transport: Reader
    host: str = ""  # if it is on another machine than its group's first rank


async def all_ended(copies: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but raises only once none of them can write any more."""
    futures = [asyncio.ensure_future(copy) for copy in copies]
    await asyncio.gather(*futures, return_exceptions=True)
    return [future.result() for future in futures]
