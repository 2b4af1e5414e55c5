"""The UCX transport: one-sided reads, through NIXL, from staging memory that is registered once.

A connection on which a read has failed is replaced. The new one is opened only after every read on
the old one has ended, so that a late failure is never attributed to the new connection.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from baton.engine.executor import StagingMemory
from baton.transfer.polling_thread import PollingThread
from baton.transfer.transport import ByteRange, RemoteRank
from baton.transfer.ucx_agent import UcxAgent

log = logging.getLogger(__name__)

T = TypeVar("T")

CHECK_SECONDS = 2  # how often UCX's log is read, and idle connections are checked
_MAX_POLL_SECONDS = 0.05
PROGRESS_SECONDS = 0.005  # how often an idle agent without a progress thread answers its peers
_EMPTY_READ = [(0, 0, 0)]  # a health check: it fails only if its endpoint has failed


@dataclass
class _Connection:
    """The state of the UCX endpoint to one remote rank."""

    remote: RemoteRank
    opened: asyncio.Future[None]
    lanes: frozenset[str] | None = None  # its possible lanes, known after the first read is posted
    num_reads: int = 0  # in flight
    has_failed: bool = False
    dropped: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def lane(self) -> str:
        return min(self.lanes) if self.lanes and len(self.lanes) == 1 else "unknown"


def needs_polling(staging: StagingMemory) -> bool:
    """Whether Baton's thread must drive UCX, instead of NIXL's progress thread.

    That thread has no CUDA context. With GPU memory it queries CUDA events before it sleeps, which
    is reported to crash the process. Reads over RDMA and CUDA IPC do not involve their source, so
    polling delays only the set-up of a connection, and reads that UCX emulates over TCP.
    """
    return staging.gpu is not None


class UcxTransport:
    """A `Transport` over UCX. A read that fails is retried once, on a new connection."""

    name = "ucx"

    def __init__(
        self, staging: StagingMemory, name: str, timeout: float, select_device: Callable[[], None]
    ) -> None:
        self._timeout = timeout
        self._thread = PollingThread("ucx")  # a post may block for the whole copy
        polls = needs_polling(staging)
        create = partial(UcxAgent, staging, name, has_progress_thread=not polls)
        try:
            self._thread.submit(select_device).result()
            self._agent = self._thread.submit(create).result()
        except BaseException:
            self._thread.shutdown()
            raise
        if polls:
            self._thread.poll_when_idle(self._agent.progress, PROGRESS_SECONDS)
        self.metadata = self._agent.metadata
        self._connections: dict[str, _Connection] = {}
        self._checker = asyncio.create_task(self._check_periodically())

    async def read(self, remote: RemoteRank, ranges: Sequence[ByteRange]) -> str:
        connection = await self._connection_to(remote)
        try:
            await self._read(connection, ranges)
        except ConnectionError as error:
            if connection.opened.exception():
                raise
            log.warning("%s; connecting again", error)
            connection = await self._connection_to(remote)
            await self._read(connection, ranges)
        return connection.lane

    def possible_lanes(self, remote: RemoteRank) -> frozenset[str] | None:
        """Returns the lanes that UCX may use for a peer (usually one), or None before any read."""
        connection = self._connections.get(remote.name)
        return connection.lanes if connection else None

    def close(self) -> None:
        self._checker.get_loop().call_soon_threadsafe(self._checker.cancel)
        self._thread.shutdown()

    async def _connection_to(self, remote: RemoteRank) -> _Connection:
        while (connection := self._connections.get(remote.name)) and connection.has_failed:
            await connection.dropped.wait()
        if connection is None:
            connection = _Connection(remote, asyncio.create_task(self._open(remote)))
            self._connections[remote.name] = connection
        return connection

    async def _open(self, remote: RemoteRank) -> None:
        # UCX leaks a socket whenever it fails to create an endpoint, so first check that the
        # peer's gRPC port still accepts connections.
        if remote.worker_address:
            async with asyncio.timeout(self._timeout):
                _, writer = await asyncio.open_connection(*remote.worker_address)
            writer.close()
        await self._call(self._agent.connect, remote)

    async def _read(self, connection: _Connection, ranges: Sequence[ByteRange]) -> None:
        remote = connection.remote
        connection.num_reads += 1
        try:
            await connection.opened
            handle = await self._call(self._post, connection, ranges)
            delay = 0.0005
            while handle is not None:
                await asyncio.sleep(delay)
                delay = min(delay * 1.2, _MAX_POLL_SECONDS)
                handle = await self._call(self._agent.poll, handle)
        except Exception as error:  # NIXL's errors have no common base
            connection.has_failed = True
            reason = str(error) or "the peer does not respond"
            raise ConnectionError(f"UCX read from {remote.name} failed: {reason}") from error
        finally:
            connection.num_reads -= 1
            if connection.has_failed and not connection.num_reads:
                self._drop(connection)

    def _post(self, connection: _Connection, ranges: Sequence[ByteRange]) -> int | None:
        """Posts a read, and learns the lane if it is the first. Runs on the agent's thread."""
        if connection.lanes is not None:
            return self._agent.post(connection.remote, ranges)
        handle, connection.lanes = self._agent.post_first(connection.remote, ranges)
        log.info("connected to %s over UCX lane %s", connection.remote.name, connection.lane)
        return handle

    def _drop(self, connection: _Connection) -> None:
        del self._connections[connection.remote.name]
        # The thread runs calls in order, so this disconnect precedes the next connect.
        with suppress(RuntimeError):  # the transport has been closed
            self._thread.submit(self._agent.disconnect, connection.remote)
        connection.dropped.set()

    async def _check_periodically(self) -> None:
        """Drops the endpoints of dead peers, which no later read would detect.

        A healthy endpoint is kept however long it is idle, because UCX would not close its socket.
        """
        async with asyncio.TaskGroup() as checks:
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                with suppress(RuntimeError):  # the transport has just been closed
                    await self._call(self._agent.log.drain)
                for connection in self._connections.values():
                    checks.create_task(self._check(connection))

    async def _check(self, connection: _Connection) -> None:
        if connection.lanes is not None and not (connection.num_reads or connection.has_failed):
            try:
                await self._read(connection, _EMPTY_READ)
            except ConnectionError:
                log.info("the UCX connection to %s has ended", connection.remote.name)

    def _call(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
