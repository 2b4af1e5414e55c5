"""Baton's own TCP transport. It uses blocking sockets on threads, so copies release the GIL.

A reader begins a connection with a digest of the cluster's token. For each range, it then sends an
offset and a size, and the source responds with those bytes of its staging memory.
"""

import asyncio
import hashlib
import hmac
import socket
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from baton.engine.executor import StagingMemory
from baton.transfer.staging import NUM_BUFFERS
from baton.transfer.transport import TCP, ByteRange, RemoteRank

# A reader closes a connection that has been idle for this long, and a source after twice as long.
# Nothing else would close a connection to a node that has vanished.
IDLE_SECONDS = 30
MAX_UNAUTHENTICATED = 256  # connections that have not sent the token; more are closed at once
# Each buffer may be filled from 8 ranks at once, and a stalled peer must not block other reads.
_MAX_READS = 8 * NUM_BUFFERS

_RANGE = struct.Struct("<QQ")
_PORT = struct.Struct("<H")

Address = tuple[str, int]


class TcpTransport:
    """A `Transport` over TCP. It reaches staging memory on a GPU through a pinned host copy."""

    name = TCP

    def __init__(self, staging: StagingMemory, host: str, token: str, timeout: float) -> None:
        self._staging = staging
        self._bytes = staging.host.data
        self._digest = hashlib.sha256(token.encode()).digest()
        self._timeout = timeout
        self._readers = ThreadPoolExecutor(_MAX_READS, "tcp-read")
        self._idle = _IdleConnections()
        self._unauthenticated = threading.Semaphore(MAX_UNAUTHENTICATED)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self._listener.settimeout(IDLE_SECONDS / 4)
        self.metadata = _PORT.pack(self._listener.getsockname()[1])
        self._is_closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="tcp-accept", daemon=True)
        self._acceptor.start()

    async def read(self, remote: RemoteRank, ranges: Sequence[ByteRange]) -> str:
        address = remote.host, _PORT.unpack(remote.metadata)[0]

        def read_ranges() -> None:
            for source, target, size in ranges:
                self._read_range(address, source, self._bytes[target : target + size])
                self._staging.upload(target, size)

        try:
            await asyncio.get_running_loop().run_in_executor(self._readers, read_ranges)
        except OSError as error:
            raise ConnectionError(f"TCP read from {remote.name} failed: {error}") from error
        return TCP

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._is_closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread in accept()
        self._listener.close()
        self._idle.close_older_than(0)
        # A daemon thread that frees the staging tensor while Python exits aborts the process.
        self._acceptor.join(1)

    def _read_range(self, address: Address, source: int, into: memoryview) -> None:
        request = _RANGE.pack(source, len(into))
        if connection := self._idle.take(address):
            try:
                self._idle.put(address, _round_trip(connection, request, into))
                return
            except OSError as error:
                # Whatever broke or silenced this connection probably affects the others too.
                self._idle.close_to(address)
                if isinstance(error, TimeoutError):  # the chunk has no time left for another try
                    raise
        connection = socket.create_connection(address, self._timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._idle.put(address, _round_trip(connection, self._digest + request, into))

    def _accept(self) -> None:
        """Accepts readers' connections, and periodically closes this rank's idle outgoing ones."""
        while not self._is_closed.is_set():
            self._idle.close_older_than(IDLE_SECONDS)
            try:
                connection, _ = self._listener.accept()
            except TimeoutError:
                continue
            except OSError:  # the listener has been closed, or no descriptor is free
                self._is_closed.wait(0.1)
                continue
            if self._unauthenticated.acquire(blocking=False):
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        request = bytearray(_RANGE.size)
        with connection, suppress(OSError):
            if not self._authenticate(connection):
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(max(2 * IDLE_SECONDS, self._timeout))
            while True:
                _receive_exactly(connection, memoryview(request))
                offset, size = _RANGE.unpack(request)
                if offset + size > len(self._bytes):
                    return
                self._staging.download(offset, size)
                connection.sendall(self._bytes[offset : offset + size])

    def _authenticate(self, connection: socket.socket) -> bool:
        digest = bytearray(len(self._digest))
        try:
            connection.settimeout(self._timeout)
            _receive_exactly(connection, memoryview(digest))
        finally:
            self._unauthenticated.release()
        return hmac.compare_digest(digest, self._digest)


class _IdleConnections:
    """A thread-safe pool of open connections on which no read is running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_address: dict[Address, list[tuple[socket.socket, float]]] = {}  # oldest first

    def take(self, address: Address) -> socket.socket | None:
        with self._lock:
            idle = self._by_address.get(address)
            return idle.pop()[0] if idle else None

    def put(self, address: Address, connection: socket.socket) -> None:
        with self._lock:
            self._by_address.setdefault(address, []).append((connection, time.monotonic()))

    def close_to(self, address: Address) -> None:
        with self._lock:
            for connection, _ in self._by_address.pop(address, ()):
                connection.close()

    def close_older_than(self, seconds: float) -> None:
        with self._lock:
            cutoff = time.monotonic() - seconds
            for address, idle in list(self._by_address.items()):
                while idle and idle[0][1] <= cutoff:
                    idle.pop(0)[0].close()
                if not idle:
                    del self._by_address[address]


def _round_trip(connection: socket.socket, request: bytes, into: memoryview) -> socket.socket:
    try:
        connection.sendall(request)
        _receive_exactly(connection, into)
    except OSError:
        connection.close()
        raise
    return connection


def _receive_exactly(connection: socket.socket, into: memoryview) -> None:
    while into:
        received = connection.recv_into(into)
        if not received:
            raise ConnectionError("the peer closed the connection")
        into = into[received:]
