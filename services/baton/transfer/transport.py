"""What a transport must do: read spans of bytes from another rank's staging buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

ByteSpan = tuple[int, int, int]  # the offset there, the offset here, and the size


@dataclass(frozen=True)
class Remote:
    """One rank of another worker."""

    name: str
    host: str
    metadata: bytes


def rank_name(worker_id: str, rank: int) -> str:
    return f"{worker_id}/{rank}"


class Transport(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def metadata(self) -> bytes:
        """What a reader needs to reach this rank's buffer. Only authenticated peers get it."""

    async def read(self, remote: Remote, spans: Sequence[ByteSpan]) -> str:
        """Copies the spans in one transfer, and names the lane that it took.

        It raises `ConnectionError` on failure, and may never return if the peer is frozen. Once
        it has returned or raised, no more bytes land. It is therefore never cancelled.
        """

    def close(self) -> None: ...
