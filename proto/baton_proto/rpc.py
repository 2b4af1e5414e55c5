"""How Baton's processes open gRPC servers and channels, and prove that they belong."""

import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Generic, Protocol, TypeVar

import grpc

from baton_proto.errors import StartupError

Sent = TypeVar("Sent", contravariant=True)
Received = TypeVar("Received", covariant=True)

INTERNAL_MESSAGE_BYTES = 256 << 20  # a tree's snapshot, or a batch of long prompts

# Workers restart within seconds, whereas gRPC's own back-off grows to two minutes.
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", INTERNAL_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


class StreamClosed(ConnectionError):
    """The other side has ended the stream, or is gone."""


class Stream(Protocol[Sent, Received]):
    """One end of a two-way stream. Both calls raise `StreamClosed`; neither is re-entrant."""

    async def send(self, message: Sent) -> None: ...

    async def receive(self) -> Received: ...


class GrpcStream(Generic[Sent, Received]):
    """A `Stream` over a client's call or a servicer's context."""

    def __init__(self, call: Any) -> None:
        self._call = call

    async def send(self, message: Sent) -> None:
        try:
            await self._call.write(message)
        except Exception as error:  # a dead call raises several kinds, some of them private
            raise StreamClosed(_reason(error)) from error

    async def receive(self) -> Received:
        try:
            message: Received = await self._call.read()
        except (grpc.RpcError, grpc.aio.BaseError) as error:
            raise StreamClosed(_reason(error)) from error
        if message is grpc.aio.EOF:
            raise StreamClosed("the stream has ended")
        return message


@asynccontextmanager
async def open_stream(method: Any, token: str) -> AsyncIterator[Stream[Any, Any]]:
    """Calls a stub's two-way `method` with the cluster's token, and hangs up on leaving."""
    call = method(metadata=[("authorization", f"Bearer {token}")])
    try:
        yield GrpcStream(call)
    finally:
        call.cancel()


def channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)


def new_server(max_message_bytes: int) -> grpc.aio.Server:
    return grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.so_reuseport", 0),  # or two servers would silently share a port
        ]
    )


def bind(server: grpc.aio.Server, host: str, port: int) -> int:
    """Returns the port that was bound, which is a free one for 0."""
    try:
        return server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except RuntimeError as error:
        raise StartupError(
            f"cannot listen for gRPC on {host} port {port}: it is in use, or not this machine's"
        ) from error


def authorised(header: str | None, secret: str) -> bool:
    """Whether an `authorization` header carries `secret` as its bearer token."""
    scheme, _, given = (header or "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(
        given.encode(errors="replace"), secret.encode()
    )


def _reason(error: Exception) -> str:
    details = error.details() if isinstance(error, grpc.aio.AioRpcError) else None
    return details or str(error) or type(error).__name__
