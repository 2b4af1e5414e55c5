"""The router's entry point: it builds the pipeline, opens both ports and connects to workers."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from baton_common import process
from baton_common.checkpoint import locate_checkpoint
from baton_common.errors import StartupError
from baton_common.grpc_server import bind_grpc_port
from baton_common.http_server import ConnectionLimits, serve_http
from baton_common.model_identity import identify_model
from baton_common.settings import RouterSettings
from baton_router.api.app import make_app
from baton_router.api.grpc.service import make_grpc_server
from baton_router.api.state import ApiState, version
from baton_router.health import RouterHealth
from baton_router.input.grammar.compile_worker import check_whitespace_pattern
from baton_router.input.grammar.compiler import GrammarCompiler
from baton_router.input.input_processor import InputProcessor
from baton_router.input.sampling_defaults import SamplingDefaults
from baton_router.input.template_adapter import ChatTemplateAdapter
from baton_router.input.tokenizer import ModelTokenizer
from baton_router.metrics.requests import RouterMetrics
from baton_router.metrics.trace_recorder import TraceRecorder
from baton_router.metrics.workers import WorkerMetricsCollector
from baton_router.pipeline import RequestPipeline
from baton_router.routing.connection import connect_to_workers
from baton_router.routing.worker_pool import WorkerPool

log = logging.getLogger(__name__)

_GRPC_GRACE_SECONDS = 0.5  # gRPC sends a call's status only after its handler has returned.
_M_MMAP_THRESHOLD = -3  # the parameter's number in glibc's <malloc.h>


def run(settings: RouterSettings) -> None:
    """Runs the router until SIGINT, or until it has drained after SIGTERM."""
    if not settings.cluster_token:
        raise StartupError("the router needs the cluster's token: set BATON_CLUSTER_TOKEN")
    token = settings.cluster_token.get_secret_value()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The `TextThreadPool` has its own threads.
    sys.setswitchinterval(0.0005)  # This bounds how long those threads keep the GIL from the loop.
    _pin_mmap_threshold()
    folder = locate_checkpoint(settings.model_path, weights=False, revision=settings.revision)
    is_random, overrides = settings.load_format == "dummy", settings.json_model_override_args
    model = identify_model(settings.model_name, folder, is_random=is_random, overrides=overrides)

    async def main() -> None:
        pool = WorkerPool(settings, model=model)
        health = RouterHealth(pool, settings.expected_workers, settings.own_workers)
        async with serve_api(settings, folder, pool, health):
            gc.freeze()  # Otherwise each full collection would walk every imported module.
            connecting = connect_to_workers(pool, settings.discovery, token, settings.own_workers)
            task = asyncio.create_task(connecting)
            await process.serve_until_drained(task, health.drain, settings.drain_timeout)

    process.run(main)


@asynccontextmanager
async def serve_api(
    settings: RouterSettings, folder: Path, worker_pool: WorkerPool, health: RouterHealth
) -> AsyncIterator[tuple[int, int]]:
    """Serves the HTTP and gRPC APIs for the checkpoint in `folder`, and yields their two ports."""
    name = settings.served_model_name or settings.model_path
    metrics = RouterMetrics(settings.ttft_target, settings.itl_target)
    metrics.registry.register(WorkerMetricsCollector(worker_pool, name, version() or "unknown"))
    inputs = _make_input_processor(settings, folder)
    recorder = TraceRecorder(Path(settings.record_trace)) if settings.record_trace else None
    pipeline = RequestPipeline(name, inputs, worker_pool, metrics, settings, recorder)
    state = ApiState(settings, folder, pipeline, health)
    server, health_service = make_grpc_server(state)
    state.grpc_port = grpc_port = bind_grpc_port(server, settings.host, settings.grpc_listen_port)
    limits = ConnectionLimits(write_seconds=state.budget.limits.write_seconds)
    await server.start()
    health_task = asyncio.create_task(health_service.keep_current())
    try:
        async with serve_http(make_app(state), settings.host, settings.port, limits) as port:
            log.info("HTTP on port %d, gRPC on port %d", port, grpc_port)
            yield port, grpc_port
    finally:
        health_task.cancel()
        await server.stop(_GRPC_GRACE_SECONDS)
        await pipeline.close()


def _make_input_processor(settings: RouterSettings, folder: Path) -> InputProcessor:
    adapter = ChatTemplateAdapter.load(folder, settings)
    adapter.log_findings()
    whitespace = check_whitespace_pattern(settings.constrained_json_whitespace_pattern)
    defaults = SamplingDefaults()
    if settings.sampling_defaults == "model":
        defaults = SamplingDefaults.from_checkpoint(folder)
    return InputProcessor(
        tokenizer=ModelTokenizer.load(folder),
        template_adapter=adapter,
        grammar_compiler=GrammarCompiler(folder, whitespace, settings.grammar_timeout),
        sampling_defaults=defaults,
        jump_forward=not settings.disable_jump_forward,
    )


def _pin_mmap_threshold() -> None:
    """Makes glibc return large buffers to the system as soon as they are freed.

    glibc gives a buffer above its mmap threshold a mapping of its own. By default it raises the
    threshold to the size of the largest buffer that was freed, and each thread's heap then stays at
    its peak. Those peaks add up to far more than the memory budget, so keep the initial 128 KiB.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)
