"""Rank 0's side: starts the other ranks, and stands in for their devices and transports."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import NoReturn

from baton.engine.loop import Device
from baton.engine.plan import Checksums, Extent, Plan, StepResult
from baton.transfer.transport import ByteSpan, Remote
from baton.worker.ranks.messages import Call, Copy, Link, Read, Reply, Run, Start
from baton.worker.ranks.plans import PlanMirror
from baton_proto import children
from baton_proto.errors import StartupError
from baton_proto.settings import WorkerSettings

log = logging.getLogger(__name__)


def leave(reason: str) -> NoReturn:
    """Ends the worker and so its ranks, without waiting for a thread that is in a collective."""
    log.error("%s, so the whole worker leaves", reason)
    os._exit(1)


class Follower:
    """Another rank's `Copier` and `Reader`."""

    def __init__(self, rank: int, link: Link[Reply]) -> None:
        self.rank = rank
        self.name, self.metadata = "", b""  # of its transport, once it has started
        self._link = link
        self._ids = count()
        self._waiting: dict[int, asyncio.Future[Reply]] = {}

    async def start(self, settings: WorkerSettings, worker_id: str, port: int) -> None:
        reply = await self.call(Start(settings.to_json(), worker_id, self.rank, port))
        if reply.error:
            raise StartupError(f"rank {self.rank}: {reply.error}")
        self.name, self.metadata = reply.text, reply.metadata

    async def gather(self, extents: Sequence[Extent]) -> Checksums:
        return (await self.call(Copy.of(list(extents), inward=False))).checksums

    async def scatter(self, extents: Sequence[Extent]) -> Checksums:
        return (await self.call(Copy.of(list(extents), inward=True))).checksums

    async def read(self, remote: Remote, spans: Sequence[ByteSpan]) -> str:
        reply = await self.call(Read(remote, list(spans)))
        if reply.error:
            raise ConnectionError(reply.error)
        return reply.text

    def call(self, message: Start | Run | Copy | Read) -> asyncio.Future[Reply]:
        call = Call(next(self._ids), message)
        self._link.send(call)
        reply = self._waiting[call.id] = asyncio.get_running_loop().create_future()
        return reply

    async def listen(self) -> NoReturn:
        while reply := await self._link.receive():
            if not (waiting := self._waiting.pop(reply.id)).done():
                waiting.set_result(reply)
        leave(f"rank {self.rank} has ended")


class Lockstep:
    """The `Device` of all ranks. A step is done when every one of them has written its KV."""

    def __init__(self, own: Device, followers: Sequence[Follower]) -> None:
        self._own = own
        self._followers = followers
        self._mirror = PlanMirror()

    def run(self, plan: Plan) -> asyncio.Future[StepResult]:
        step, message = self._own.run(plan), self._mirror.encode(plan)
        replies = [follower.call(message) for follower in self._followers]
        return asyncio.ensure_future(self._wait(step, replies))

    async def _wait(
        self, step: asyncio.Future[StepResult], replies: Sequence[asyncio.Future[Reply]]
    ) -> StepResult:
        try:
            result = await step
        except Exception:  # the others are left in a collective that will never complete
            log.exception("a step failed")
            leave("rank 0 is out of step")
        # Each rank computes its own draw next, so a difference would be wrong KV that no
        # checksum could show.
        if any(reply.tokens != list(result.tokens) for reply in await asyncio.gather(*replies)):
            leave("the ranks drew different tokens")
        return result


@asynccontextmanager
async def spawn(rank: int, settings: WorkerSettings) -> AsyncIterator[Follower]:
    ours, theirs = socket.socketpair()
    board = () if settings.core_board_fd is None else (settings.core_board_fd,)
    process = await children.spawn(
        "baton.worker.ranks.follower",
        f"{settings.role}/{rank}",
        link=theirs,
        quiet=True,
        pass_fds=board,
        start_new_session=True,  # signals are for rank 0, which ends the others in order
    )
    follower = Follower(rank, Link(*await asyncio.open_unix_connection(sock=ours), Reply))
    listening = asyncio.create_task(follower.listen())
    try:
        yield follower
    finally:
        listening.cancel()
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
