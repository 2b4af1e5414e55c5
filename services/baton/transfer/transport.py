"""What a transport must do: read a span of bytes from another worker's staging buffer."""

from typing import Protocol

from baton_proto.v1.worker_pb2 import Peer


class Transport(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def metadata(self) -> bytes:
        """What a reader needs to reach this worker's buffer. Only authenticated peers get it."""

    async def read(self, peer: Peer, metadata: bytes, source: int, target: int, size: int) -> str:
        """Copies from offset `source` there to offset `target` here, and names the lane taken.

        It raises `ConnectionError` on failure, and may never return if the peer is frozen. Once
        it has returned or raised, no more bytes land. It is therefore never cancelled.
        """

    def close(self) -> None: ...
