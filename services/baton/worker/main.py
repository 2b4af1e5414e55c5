"""`baton worker`: binds the worker's ports, starts its ranks, and serves until it is stopped."""

import asyncio
import logging
import os
import secrets
from contextlib import AsyncExitStack

from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from baton.startup.load import LoadedModel
from baton.transfer import select
from baton.worker.probes import WorkerProbes
from baton.worker.ranks import headless_node
from baton.worker.ranks.dp_coordinator import DPCoordinator
from baton_common import checkpoint, discovery, logs, process
from baton_common.errors import StartupError
from baton_common.grpc_server import bind_grpc_port, new_grpc_server
from baton_common.http_server import serve_http
from baton_common.settings import WorkerSettings
from baton_proto import rpc

log = logging.getLogger(__name__)


def run(settings: WorkerSettings) -> None:
    """Serves until SIGINT, or until it has drained after SIGTERM, and then ends the process."""
    if not settings.cluster_token:
        raise StartupError("a worker needs the cluster's token: set BATON_CLUSTER_TOKEN")
    select.choose_transport(settings)  # fails early if `--transport` cannot be used
    # Pin the revision, so that all ranks and nodes load one commit even if the branch moves.
    commit = checkpoint.resolve_revision(settings.model_path, settings.revision)
    settings = checkpoint.pin_draft_model(settings.model_copy(update={"revision": commit}))
    # A normal exit would wait for a hung step, or finalize Python while a thread is loading.
    try:
        process.run(lambda: (headless_node.serve if settings.node_rank else _serve)(settings))
    except StartupError:
        raise
    except Exception:
        log.exception("the worker has failed, and exits")
        os._exit(1)
    os._exit(0)


async def _serve(settings: WorkerSettings) -> None:
    """Runs rank 0, which has the worker's HTTP and gRPC ports."""
    id = f"{settings.role}-{secrets.token_hex(4)}"
    logs.set_worker_id(id)
    async with AsyncExitStack() as stack:
        probes = WorkerProbes(settings.role)
        http = serve_http(probes.app, settings.host, settings.port)
        http_port = await stack.enter_async_context(http)
        server = new_grpc_server(rpc.INTERNAL_MESSAGE_BYTES)
        grpc_port = bind_grpc_port(server, settings.host, settings.grpc_listen_port)

        coordinator = await DPCoordinator.start(id, settings, stack)
        dp_group, loaded = coordinator.group, coordinator.group.local_rank.loaded
        dp_group.core.info.http_port = http_port

        add_HealthServicer_to_server(probes.grpc, server)
        stack.callback(asyncio.create_task(probes.grpc.keep_current()).cancel)
        await dp_group.serve(server, stack)
        probes.worker = coordinator
        address = settings.host, settings.advertise_host, grpc_port
        registration = discovery.register(settings.discovery, dp_group.token, *address)
        await stack.enter_async_context(registration)
        log.info(
            "%s is ready on gRPC port %d: %s, %s, %s, %d tokens of KV, transport %s",
            *(id, grpc_port, loaded.backend, loaded.dtype, settings.parallel_config),
            *(loaded.pool_tokens, dp_group.core.info.transport),
        )
        log.info("KV cache pools: %s", _describe_pools(loaded))
        log.info("speculative decoding: %s", _describe_drafter(settings, loaded))
        loaded.extension.log_summary()
        # Requests that outlast the drain fail over when the server closes the routers' streams.
        serving = asyncio.create_task(dp_group.core.run())
        await process.serve_until_drained(
            serving, coordinator.drain, settings.drain_timeout, coordinator.drain_requested
        )
        coordinator.announce_stop()


def _describe_drafter(settings: WorkerSettings, loaded: LoadedModel) -> str:
    if loaded.speculative_algorithm == "none":
        return "off"
    drafter = " with ".join(filter(None, (loaded.speculative_algorithm, settings.draft_model_name)))
    when = "always" if settings.disable_adaptive_speculation else "where that is faster"
    return f"{drafter}, up to {settings.speculative_num_draft_tokens} drafts a step, {when}"


def _describe_pools(loaded: LoadedModel) -> str:
    pools = []
    for kv_group, num_pages in zip(loaded.kv_groups, loaded.pool_pages, strict=True):
        unit = "states" if kv_group.spec.is_recurrent else "tokens"
        size = num_pages * kv_group.page_bytes / 2**20
        pools.append(f"{kv_group.name}, {num_pages * kv_group.page_size} {unit} in {size:.1f} MiB")
    return "; ".join(pools)
