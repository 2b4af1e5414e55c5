"""The process of the first rank of a group other than rank 0's. Routers talk to it directly."""

import asyncio
import logging
import os
import sys
from contextlib import AsyncExitStack

from baton.worker import metrics
from baton.worker.group import Group, Others
from baton.worker.ranks import berth, local
from baton.worker.ranks.channel import Channel
from baton.worker.ranks.messages import Asked, Count, Drain, Reply, RollCall, Round, Start, State
from baton_proto import rpc
from baton_proto.errors import StartupError

log = logging.getLogger("baton.worker.ranks.head")


class _Servant:
    def __init__(self, name: str, first: Channel) -> None:
        self._name = name
        self._others = Others(lambda: first.call(RollCall()), lambda n: first.tell(Round(n)))
        self._stack = AsyncExitStack()  # what it holds ends with the process
        self._group: Group

    async def answer(self, message: Asked) -> Reply | None:
        match message:
            case Start():
                try:
                    return await self._start(message)
                except StartupError as error:
                    return Reply(error=str(error))
            case Round():
                self._group.node.engine.keep_up(message.number)
            case State():
                return Reply(text=self._group.node.state)
            case RollCall():
                await self._group.roll_call()
            case Drain():
                await self._group.node.drain()
            case Count():
                return Reply(text=metrics.to_text(await self._group.metrics()))
        return None

    async def _start(self, start: Start) -> Reply:
        settings, seat = berth.adopt(start, self._name), local.seat_of(start)
        server = rpc.new_server(rpc.INTERNAL_MESSAGE_BYTES)
        port = rpc.bind(server, settings.host, 0)
        self._group = await Group.start(start.worker_id, settings, self._stack, seat, self._others)
        await self._group.serve(server, self._stack)
        self._running = asyncio.create_task(self._run())
        return Reply(text=str(port), metadata=self._group.node.info.SerializeToString())

    async def _run(self) -> None:
        try:
            await self._group.node.run()
        except Exception:
            log.exception("this group cannot go on")
            os._exit(1)


if __name__ == "__main__":
    berth.occupy(lambda first: _Servant(sys.argv[1], first).answer)
