"""Keeps proxies from closing a stream of server-sent events while it has nothing to send."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from aiohttp import web

KEEP_ALIVE_SECONDS = 15.0  # the longest that a stream stays silent


class KeepAliveTimer:
    """Writes an event to a response whenever that has been silent, for the length of a `with`.

    A timer compares the number of bytes written twice in each interval, so a token costs nothing.
    """

    def __init__(
        self, request: web.Request, response: web.StreamResponse, make_event: Callable[[], bytes]
    ) -> None:
        self._request, self._response, self._make_event = request, response, make_event
        self._is_paused = False
        self._sending: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        self._schedule_check()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._sending:
            self._sending.cancel()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Holds keep-alives back while an event is written in chunks, which they would split."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _schedule_check(self) -> None:
        loop, size = asyncio.get_running_loop(), self._request.writer.output_size
        self._timer = loop.call_later(KEEP_ALIVE_SECONDS / 2, self._check, size)

    def _check(self, previous_size: int) -> None:
        self._schedule_check()
        if self._request.writer.output_size == previous_size:
            self._sending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        transport = self._request.transport
        # Bytes that the client has yet to read make a keep-alive pointless.
        if transport and not (self._is_paused or transport.get_write_buffer_size()):
            with suppress(ConnectionError):  # The request's own task handles a lost client.
                await self._response.write(self._make_event())
