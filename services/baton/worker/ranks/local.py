"""Loads the rank that this process is."""

import asyncio
import gc
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from baton.engine.loading import Loaded, Seat, load
from baton.engine.threads import ThreadedDevice
from baton.transfer import select
from baton.transfer.transport import Transport, rank_name
from baton_proto.settings import WorkerSettings


@dataclass(frozen=True)
class LocalRank:
    loaded: Loaded
    device: ThreadedDevice
    transport: Transport

    async def close(self) -> None:
        await asyncio.to_thread(self.device.close)  # other ranks may need the loop to end a step
        self.transport.close()


async def start(settings: WorkerSettings, worker_id: str, seat: Seat) -> LocalRank:
    assert settings.cluster_token
    loaded = await _load_in_background(settings, seat)
    name, token = rank_name(worker_id, seat.rank), settings.cluster_token.get_secret_value()
    transport = select.open_transport(settings, loaded.staging, name, token)
    gc.freeze()  # a full collection would otherwise walk all of torch, in mid-stream
    device = ThreadedDevice(loaded.executor, launch_waits=loaded.staging.gpu is None)
    return LocalRank(loaded, device, transport)


def _load_in_background(settings: WorkerSettings, seat: Seat) -> asyncio.Future[Loaded]:
    """On a daemon thread, unlike an executor's, so that a signal need not wait for the weights."""
    result: Future[Loaded] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(load(settings, seat))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="load", daemon=True).start()
    return asyncio.wrap_future(result)
