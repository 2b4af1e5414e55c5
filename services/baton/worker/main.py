"""`baton worker`: binds its ports, loads the model, and puts the parts together."""

import asyncio
import gc
import logging
import os
import secrets
import threading
from concurrent.futures import Future
from contextlib import AsyncExitStack

from baton.cache.kv import KvCache
from baton.engine.loading import Loaded, load
from baton.engine.loop import Device, Engine
from baton.engine.scheduler import Scheduler
from baton.engine.threads import ThreadedDevice
from baton.transfer import select, wire
from baton.transfer.mover import Dial, Mover
from baton.transfer.staging import ALIGNMENT, SLOTS, StagingRing
from baton.transfer.transport import Transport
from baton.worker.node import Node
from baton.worker.probes import Probes
from baton.worker.service import Dialer, WorkerService
from baton_proto import process, rpc
from baton_proto.errors import StartupError
from baton_proto.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import WorkerInfo
from baton_proto.v1.worker_pb2_grpc import add_WorkerServicer_to_server

log = logging.getLogger(__name__)


def run(settings: WorkerSettings) -> None:
    """Serves until SIGTERM or SIGINT."""
    if not settings.cluster_token:
        raise StartupError("a worker needs the cluster's token: set BATON_CLUSTER_TOKEN")
    select.choose(settings)
    token = settings.cluster_token.get_secret_value()
    process.run(lambda: _serve(settings, token))


def assemble(
    id: str,
    settings: WorkerSettings,
    loaded: Loaded,
    device: Device,
    transport: Transport,
    dial: Dial,
) -> Node:
    ring = StagingRing(loaded.staging.nbytes)
    token_bytes = wire.token_bytes(loaded.groups)
    if ring.slot_bytes < token_bytes:
        least = SLOTS * (token_bytes + ALIGNMENT) / 2**20
        raise StartupError(
            f"--staging-size-mb {settings.staging_size_mb:g} is too small: each of the {SLOTS} "
            f"slots must hold a token's {token_bytes} bytes, which takes {least:.3g} MiB"
        )
    info = WorkerInfo(
        id=id,
        role=settings.role,
        host=settings.host,
        pid=os.getpid(),
        tp=1,
        fingerprint=wire.fingerprint(loaded.weights_id, loaded.groups, transport.name),
        context_length=loaded.context_length,
        vocab_size=loaded.vocab_size,
        eos_tokens=loaded.eos_tokens,
        pool_tokens=loaded.pool_tokens,
        max_queued_requests=settings.max_queued_requests,
        backend=loaded.backend,
        transport=transport.name,
        dtype=loaded.dtype,
        step_bytes=loaded.step_bytes,
    )
    engine = Engine(Scheduler(KvCache(loaded.groups, loaded.pool_tokens), settings), device)
    mover = Mover(id, info.fingerprint, engine, ring, transport, dial, settings.transfer_timeout)
    return Node(info, engine, mover, settings.handoff_lease)


async def _serve(settings: WorkerSettings, token: str) -> None:
    id = f"{settings.role}-{secrets.token_hex(4)}"
    async with AsyncExitStack() as stack:
        probes = Probes()
        http = process.serve_http(probes.app, settings.host, settings.port)
        http_port = await stack.enter_async_context(http)
        server = rpc.new_server(rpc.INTERNAL_MESSAGE_BYTES)
        grpc_port = rpc.bind(server, settings.host, settings.grpc_listen_port)

        loaded = await _load_in_background(settings)
        device = ThreadedDevice(loaded.executor)
        stack.callback(device.close)
        transport = select.open_transport(settings, loaded.staging, id, token)
        stack.callback(transport.close)
        node = assemble(id, settings, loaded, device, transport, Dialer(token))
        node.info.http_port = http_port
        gc.freeze()  # a full collection would otherwise walk all of torch, in mid-stream

        add_WorkerServicer_to_server(WorkerService(node, token), server)
        await server.start()
        stack.push_async_callback(server.stop, None)
        probes.node = node
        log.info(
            "%s is ready on gRPC port %d: %s, %s, %d tokens of KV, transport %s",
            *(id, grpc_port, loaded.backend, loaded.dtype, loaded.pool_tokens, transport.name),
        )
        await node.run()


def _load_in_background(settings: WorkerSettings) -> asyncio.Future[Loaded]:
    """On a daemon thread, unlike an executor's, so that a signal need not wait for the weights."""
    result: Future[Loaded] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(load(settings))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="load", daemon=True).start()
    return asyncio.wrap_future(result)
