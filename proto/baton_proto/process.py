"""What the router and the workers do alike: run until told to stop, drain, and listen for HTTP."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from baton_proto.errors import StartupError

log = logging.getLogger(__name__)


def run(main: Callable[[], Awaitable[None]]) -> None:
    """Runs `main` on uvloop. SIGTERM and SIGINT cancel it, and are no error."""

    async def until_signalled() -> None:
        task = asyncio.ensure_future(main())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(until_signalled())


async def until_drained(
    serving: asyncio.Future[None],
    drain: Callable[[], Awaitable[None]],
    seconds: float,
    wanted: asyncio.Event | None = None,
) -> None:
    """For `run`'s `main`, once it serves: SIGTERM then begins `drain`, which gets `seconds`.

    A second signal, or SIGINT, ends the wait at once. So does an error in `serving`, which is
    otherwise left running, so that the caller can close its ports first. Setting `wanted` begins
    the drain too, and does not count as a signal.
    """
    terminated, signals = wanted or asyncio.Event(), count()

    async def draining() -> None:
        await terminated.wait()
        log.info("draining, for up to %g s", seconds)
        try:
            async with asyncio.timeout(seconds):
                await drain()
        except TimeoutError:
            log.warning("requests are left after --drain-timeout %g", seconds)

    task = asyncio.create_task(draining())
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, lambda: task.cancel() if next(signals) else terminated.set()
    )
    try:
        done, _ = await asyncio.wait([serving, task], return_when=asyncio.FIRST_COMPLETED)
        for each in done:
            if not each.cancelled():
                each.result()
    finally:
        task.cancel()


@asynccontextmanager
async def serve_http(app: web.Application, host: str, port: int) -> AsyncIterator[int]:
    """Yields the bound port. A handler is cancelled when its client hangs up."""
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except OSError as error:
            raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from error
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Malformed HTTP gets its 400. Its traceback would let any client write to the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
