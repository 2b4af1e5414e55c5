"""Runs the two processes that make a restart quick: the weight cache and the fork server.

A cluster serves without either, so their deaths never stop it.
"""

import asyncio
import ctypes
import json
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

import psutil

from baton.cluster.placement import Place
from baton.engine import host_memory
from baton.weight_cache import daemon, memfd, protocol
from baton_proto import children
from baton_proto.layout import Layout
from baton_proto.settings import ServeSettings, WorkerSettings

log = logging.getLogger(__name__)

_PR_SET_CHILD_SUBREAPER = 36
_PROBE_SECONDS, _FROZEN_PROBES = 1.0, 3
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0


def cache_fields(
    settings: ServeSettings, layouts: Sequence[Layout], places: Sequence[Place], gpus: int
) -> list[dict[str, Any]]:
    """Each worker's settings for the weight cache."""
    mode, name = settings.weight_cache_mode, settings.weight_cache_socket
    if mode == "auto":
        mode = "daemon" if sys.platform == "linux" and not gpus else "off"
        if mode == "daemon" and not memfd.gets_huge_pages():
            mode = "off"
            log.warning(
                "each worker loads its own weights: shared memory gets no huge pages here, which "
                "slows decoding. --weight-cache-mode daemon shares them anyway"
            )
    if mode == "daemon":
        name = name or f"{protocol.default_name()}-{secrets.token_hex(8)}"
    kinds = list(zip(layouts, places, strict=True))
    common = {"weight_cache_mode": mode, "weight_cache_socket": name}
    # On a CPU, groups that each have all the experts map one copy too.
    copies = [layout.dp if layout.ep == 1 and not gpus else 1 for layout in layouts]
    sharers = (kinds.count(kind) * each for kind, each in zip(kinds, copies, strict=True))
    return [common | {"weight_sharers": count} for count in sharers]


class Forked:
    """A worker that this process has adopted, with what it needs of asyncio's `Process`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._ended = asyncio.Event()
        threading.Thread(target=self._reap, args=(asyncio.get_running_loop(),), daemon=True).start()

    async def wait(self) -> int:
        await self._ended.wait()
        assert self.returncode is not None
        return self.returncode

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._ended.set)


class Forks:
    """The launcher's side of `baton.cluster.fork_server`."""

    def __init__(self, inherited: Iterable[int]) -> None:
        self._inherited = tuple(inherited)
        self._control = socket.socket(socket.AF_UNIX)
        self._is_ready = False
        self._turn = asyncio.Lock()

    async def start(self) -> asyncio.subprocess.Process:
        async with self._turn:
            self.close()
            self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._control.setblocking(False)
            self._is_ready = False
            return await children.spawn(
                "baton.cluster.fork_server",
                *("for", "each", "worker", "of", "baton", "serve"),  # and room for a worker's name
                link=theirs,
                quiet=False,
                pass_fds=self._inherited,
                process_group=0,
            )

    async def fork(self, name: str, link: socket.socket, *, quiet: bool) -> Forked | None:
        """Closes `link`. None if the server has gone."""
        adopt = ctypes.CDLL(None).prctl
        with link:
            async with self._turn:
                try:
                    if not self._is_ready:
                        await self._reply()
                        self._is_ready = True
                    adopt(_PR_SET_CHILD_SUBREAPER, 1)  # only now, or other orphans would come too
                    request = json.dumps([name, quiet]).encode()
                    socket.send_fds(self._control, [request], [link.fileno()])
                    return Forked(int(await self._reply()))
                except OSError:
                    log.warning("%s starts without the fork server, which is slower", name)
                    return None
                finally:
                    adopt(_PR_SET_CHILD_SUBREAPER, 0)

    def close(self) -> None:
        self._control.close()

    async def _reply(self) -> bytes:
        if reply := await asyncio.get_running_loop().sock_recv(self._control, 64):
            return reply
        raise ConnectionError


@asynccontextmanager
async def running(settings: ServeSettings, worker: WorkerSettings) -> AsyncIterator[Forks | None]:
    """Keeps those running that the settings, and any one of the workers, call for."""
    starts: dict[str, Callable[[], Awaitable[asyncio.subprocess.Process]]] = {}
    forks = None
    with ExitStack() as held:
        if sys.platform == "linux" and not settings.disable_fork_server:
            forks = Forks([] if worker.core_board_fd is None else [worker.core_board_fd])
            held.callback(forks.close)
            starts["the fork server"] = forks.start
        if worker.weight_cache_mode == "daemon" and (name := worker.weight_cache_socket):
            listener = held.enter_context(daemon.listening(name))
            limit = worker.host_memory or host_memory.available()
            logging_as = settings.log_level, settings.log_format
            arguments = ("baton.weight_cache.daemon", str(limit), *logging_as)
            starts["the weight cache"] = lambda: children.spawn(
                *arguments, link=listener.dup(), quiet=True, process_group=0
            )
        keepers = [asyncio.create_task(_keep(*each)) for each in starts.items()]
        await asyncio.sleep(0)  # so that the fork server's start has the first turn
        try:
            yield forks
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.gather(*keepers, return_exceptions=True)


async def _keep(name: str, start: Callable[[], Awaitable[asyncio.subprocess.Process]]) -> None:
    delay, clock = _FIRST_DELAY, asyncio.get_running_loop().time
    while True:
        began = clock()
        try:
            reason = await _end_of(await start())
        except OSError as error:
            reason = f"could not start: {error}"
        if clock() - began > _LONGEST_DELAY:
            delay = _FIRST_DELAY
        log.warning("%s %s; starting another in %g s", name, reason, delay)
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LONGEST_DELAY)


async def _end_of(process: asyncio.subprocess.Process) -> str:
    """Kills it if it is frozen, or if this is cancelled."""
    stops = 0
    try:
        while stops < _FROZEN_PROBES:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_SECONDS):
                    return f"ended with status {await process.wait()}"
            with suppress(psutil.Error):
                is_stopped = psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
                stops = stops + 1 if is_stopped else 0
        return "was frozen, and was killed"
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
