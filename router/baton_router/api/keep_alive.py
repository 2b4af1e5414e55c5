"""Keeps proxies from closing a stream of server-sent events while it has nothing to send."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from aiohttp import web

KEEP_ALIVE_SECONDS = 15.0  # the longest that a stream stays silent


class KeepAlive:
    """Writes an event to a response whenever that has been silent, for the length of a `with`.

    A task compares the number of bytes written twice in each interval, so a token costs nothing.
    """

    def __init__(
        self, request: web.Request, response: web.StreamResponse, make_event: Callable[[], bytes]
    ) -> None:
        self._request, self._response, self._make_event = request, response, make_event
        self._is_paused = False

    def __enter__(self) -> Self:
        self._task = asyncio.create_task(self._run())
        return self

    def __exit__(self, *_: object) -> None:
        self._task.cancel()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Holds keep-alives back while an event is written in chunks, which they would split."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    async def _run(self) -> None:
        writer, previous_size = self._request.writer, -1
        with suppress(ConnectionError):  # The request's own task handles a lost client.
            while transport := self._request.transport:
                is_silent, previous_size = writer.output_size == previous_size, writer.output_size
                # Bytes that the client has yet to read make a keep-alive pointless.
                if is_silent and not (self._is_paused or transport.get_write_buffer_size()):
                    await self._response.write(self._make_event())
                await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
