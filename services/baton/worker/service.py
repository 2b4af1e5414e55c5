"""A worker's gRPC service, and its client for other workers. Both use the cluster's token."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from time import monotonic
from typing import Any

import grpc
from cachetools import TTLCache

from baton.transfer.protocol import PullFailed, PullStream
from baton.worker.core import WorkerCore
from baton_proto import rpc
from baton_proto.v1.worker_pb2 import Peer
from baton_proto.v1.worker_pb2_grpc import WorkerStub

Context = grpc.aio.ServicerContext[Any, Any]

# A worker is not told when a peer has gone, so unused channels expire.
IDLE_CHANNEL_SECONDS = 600
_MAX_CHANNELS = 4096


class WorkerService:
    """Implements the `Worker` service of worker.proto on a `WorkerCore`."""

    def __init__(self, core: WorkerCore, token: str) -> None:
        self._core = core
        self._token = token

    async def Attach(self, _: object, context: Context) -> None:
        await self._serve(self._core.attach, context)

    async def Pull(self, _: object, context: Context) -> None:
        await self._serve(self._core.transfer_agent.serve, context)

    async def _serve(
        self, handler: Callable[[rpc.DuplexStream[Any, Any]], Awaitable[None]], context: Context
    ) -> None:
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        if not rpc.is_authorized(metadata.get("authorization"), self._token):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the cluster's token is required")
        try:
            await handler(rpc.GrpcStream(context))
        except PullFailed as error:
            await _abort(context, grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except TimeoutError:
            await _abort(context, grpc.StatusCode.DEADLINE_EXCEEDED, "a chunk was not read in time")
        except rpc.StreamClosed:
            pass


async def _abort(context: Context, code: grpc.StatusCode, reason: str) -> None:
    try:
        await context.abort(code, reason)
    except grpc.aio.InternalError:  # gRPC cannot send a status after a canceled first write
        raise asyncio.CancelledError from None


class PeerDialer:
    """A `PullDialer` that opens `Pull` streams over one cached gRPC channel for each peer."""

    def __init__(self, token: str, clock: Callable[[], float] = monotonic) -> None:
        self._token = token
        self._stubs: TTLCache[str, tuple[str, WorkerStub]]  # by address, with the peer's id
        self._stubs = TTLCache(_MAX_CHANNELS, IDLE_CHANNEL_SECONDS, clock)

    def __call__(self, peer: Peer) -> AbstractAsyncContextManager[PullStream]:
        peer_id, stub = self._stubs.get(peer.address, ("", None))
        # A new worker at an old address gets a new channel, as the old one would be backing off.
        if stub is None or peer_id != peer.id:
            stub = WorkerStub(rpc.channel(peer.address))
        self._stubs[peer.address] = peer.id, stub
        return self._pull(peer.address, stub)

    @asynccontextmanager
    async def _pull(self, address: str, stub: WorkerStub) -> AsyncIterator[PullStream]:
        try:
            async with rpc.open_stream(stub.Pull, self._token) as stream:
                yield stream
        except TimeoutError:
            # gRPC cannot detect a silent connection, and would keep using it. So forget the channel
            # unless it has already been replaced. It closes once its last pull has ended.
            if self._stubs.get(address, ("", None))[1] is stub:
                self._stubs.pop(address, None)
            raise
