"""KV over plain TCP, on blocking sockets in threads so that the copying is off the GIL.

A reader opens with a digest of the cluster's token. It then sends (offset, size) and gets bytes.
"""

import asyncio
import hashlib
import hmac
import selectors
import socket
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from baton.engine.plan import Staging
from baton.transfer.staging import SLOTS
from baton.transfer.transport import ByteSpan, Remote

_SPAN = struct.Struct("<QQ")
_PORT = struct.Struct("<H")


class TcpTransport:
    name = "tcp"

    def __init__(self, staging: Staging, host: str, token: str, timeout: float) -> None:
        self._staging = staging
        self._bytes = staging.host.data
        self._digest = hashlib.sha256(token.encode()).digest()
        self._timeout = timeout
        self._readers = ThreadPoolExecutor(SLOTS, "tcp-read")
        self._idle: dict[tuple[str, int], list[socket.socket]] = {}
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self.metadata = _PORT.pack(self._listener.getsockname()[1])
        threading.Thread(target=self._accept, name="tcp-accept", daemon=True).start()

    async def read(self, remote: Remote, spans: Sequence[ByteSpan]) -> str:
        address = remote.host, _PORT.unpack(remote.metadata)[0]

        def fetch() -> None:
            for source, target, size in spans:
                self._fetch(address, source, self._bytes[target : target + size])
                self._staging.upload(target, size)

        try:
            await asyncio.get_running_loop().run_in_executor(self._readers, fetch)
        except OSError as error:
            raise ConnectionError(f"TCP read from {remote.name} failed: {error}") from error
        return "tcp"

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread in accept()
        self._listener.close()
        for connections in self._idle.values():
            for connection in connections:
                connection.close()

    def _fetch(self, address: tuple[str, int], source: int, into: memoryview) -> None:
        idle = self._idle.setdefault(address, [])
        request = _SPAN.pack(source, len(into))
        # There may be no idle connection, or the other side may have closed it meanwhile.
        with suppress(IndexError, ConnectionError):
            idle.append(_exchange(idle.pop(), request, into))
            return
        self._close_stale()
        connection = socket.create_connection(address, self._timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        idle.append(_exchange(connection, self._digest + request, into))

    def _close_stale(self) -> None:
        """A peer that restarts has a new port, so nothing else would touch its old connections."""
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                for _ in range(len(idle)):
                    connection = idle.pop(0)
                    if _is_open(connection):
                        idle.append(connection)
                    else:
                        connection.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        digest, span = bytearray(len(self._digest)), bytearray(_SPAN.size)
        with connection, suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.settimeout(self._timeout)
            _fill(connection, memoryview(digest))
            if not hmac.compare_digest(digest, self._digest):
                return
            connection.settimeout(None)
            while True:
                _fill(connection, memoryview(span))
                offset, size = _SPAN.unpack(span)
                if offset + size > len(self._bytes):
                    return
                self._staging.download(offset, size)
                connection.sendall(self._bytes[offset : offset + size])


def _exchange(connection: socket.socket, request: bytes, into: memoryview) -> socket.socket:
    try:
        connection.sendall(request)
        _fill(connection, into)
    except OSError:
        connection.close()
        raise
    return connection


def _is_open(idle: socket.socket) -> bool:
    """Nothing arrives on an idle connection but its end."""
    with selectors.DefaultSelector() as selector:
        selector.register(idle, selectors.EVENT_READ)
        return not selector.select(0)


def _fill(connection: socket.socket, into: memoryview) -> None:
    while into:
        received = connection.recv_into(into)
        if not received:
            raise ConnectionError("the peer closed the connection")
        into = into[received:]
