"""`baton serve`, which starts a router and its workers on this machine or on Ray."""

import asyncio
import http.client
import json
import logging
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from pydantic import SecretStr

from baton.cluster import ports
from baton.cluster.on_ray import job
from baton.cluster.planner.loop import PlannerLoop, ScalingPlatform
from baton.cluster.planner.observation import POOL_ROLES
from baton.cluster.planner.policy import PlannerConfig
from baton.cluster.planner.router_client import RouterClient
from baton.cluster.process_settings import (
    count_gpus,
    local_process_settings,
    ray_process_settings,
    with_default_workers,
)
from baton.cluster.supervisor import Supervisor, run_helper_processes
from baton_common import checkpoint
from baton_common.child_process import parent_death_hook
from baton_common.errors import StartupError
from baton_common.settings import ServeSettings, WorkerSettings

log = logging.getLogger(__name__)

_SHOW_CURSOR = "\x1b[?25h"
_POLL_SECONDS = 0.05


def run(settings: ServeSettings) -> None:
    """Starts the cluster, and supervises it until SIGINT or SIGTERM."""
    started = time.monotonic()
    used = [settings.parallel_config_for(role) for role, n in settings.worker_counts.items() if n]
    if not settings.ray_address and any(parallel.nnodes > 1 for parallel in used):
        raise StartupError(
            "a worker on several machines needs --ray-address. Without Ray, run "
            "`baton worker --nnodes N --node-rank I --dist-init-addr HOST:PORT` on each"
        )
    with ExitStack() as stack:
        port = ports.reserve(stack, settings.host, settings.port)
        grpc_port = ports.reserve(stack, settings.host, settings.grpc_listen_port, "--grpc-port")
        if not settings.ray_address:
            settings = with_default_workers(settings, count_gpus(settings))
        log.info("starting %s on %s", settings.model_path, _worker_summary(settings))
        if settings.ray_address:
            stack.enter_context(job.connect(settings.ray_address))
        settings = _download_models(settings)
        settings = settings.model_copy(
            update={
                "port": port,
                "grpc_port": grpc_port,
                "served_model_name": settings.served_model_name or settings.model_name,
                "cluster_token": settings.cluster_token or SecretStr(secrets.token_urlsafe(32)),
            }
        )

        until_ready = partial(_wait_and_announce, settings, started)
        if sys.stderr.isatty():  # a worker that is killed during a progress bar hides the cursor
            stack.callback(print, _SHOW_CURSOR, end="", file=sys.stderr, flush=True)

        async def supervise() -> None:
            processes = local_process_settings(settings, stack)
            worker = next(each for each in processes.values() if isinstance(each, WorkerSettings))
            async with run_helper_processes(settings, worker) as forks:
                await Supervisor(processes, forks).run(until_ready)

        async def supervise_on_ray() -> None:
            from baton.cluster.on_ray.worker_pool import RayWorkerPool

            address_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "workers")
            router, by_role = ray_process_settings(settings, address_file, has_gpus=job.has_gpus())
            pool = RayWorkerPool(by_role, settings.worker_counts, address_file)
            planning = _make_planner(settings, pool).run if settings.max_gpus else None
            await Supervisor({"router": router}, remote=pool).run(until_ready, planning)

        asyncio.run(supervise_on_ray() if settings.ray_address else supervise())


def _download_models(settings: ServeSettings) -> ServeSettings:
    """Returns the settings with the folders and the commits of the model and any draft model.

    Weights are downloaded only if the small files of both are accepted.
    """
    model, revision = settings.model_path, settings.revision
    folder = checkpoint.locate_checkpoint(model, weights=False, revision=revision)
    pinned = _with_folders(settings, folder, draft_weights=False)
    if settings.load_format == "dummy" or settings.ray_address:
        return pinned
    model_is_missing = _lacks_weights(model, pinned.model_path)
    draft_is_missing = _lacks_weights(pinned.draft_model_name, pinned.speculative_draft_model_path)
    if not (model_is_missing or draft_is_missing):
        return pinned
    preflight = subprocess.run(
        [sys.executable, "-P", "-m", "baton.cluster.preflight"],
        input=pinned.to_json().encode(),
        stdout=subprocess.PIPE,
        preexec_fn=parent_death_hook(),
        check=False,
    )
    if preflight.returncode:
        reason = preflight.stdout.decode(errors="replace")
        raise StartupError(reason or f"checking {model} ended with status {preflight.returncode}")
    if model_is_missing:
        folder = checkpoint.locate_checkpoint(model, weights=True, revision=revision)
    return _with_folders(settings, folder, draft_weights=draft_is_missing)


def _with_folders(settings: ServeSettings, folder: Path, *, draft_weights: bool) -> ServeSettings:
    changes = {
        "model_path": str(folder.absolute()),
        "revision": checkpoint.revision_of(folder),  # for workers that download it on Ray
        "given_model_path": settings.model_path,
    }
    settings = settings.model_copy(update=changes)
    return checkpoint.pin_draft_model(settings, as_folder=True, weights=draft_weights)


def _lacks_weights(name: str | None, folder: str | None) -> bool:
    """Whether a model is on the hub, and its copy in `folder` has no weights yet."""
    if not (name and folder):
        return False
    return not (Path(name).expanduser().is_dir() or checkpoint.weight_files(Path(folder)))


def _make_planner(settings: ServeSettings, platform: ScalingPlatform) -> PlannerLoop:
    gpus = (settings.parallel_config_for(role).world_size for role in POOL_ROLES)
    config = PlannerConfig.from_settings(settings, *gpus)
    key = settings.api_key[0].get_secret_value() if settings.api_key else None
    url = f"http://{_url_host(settings)}:{settings.port}"
    return PlannerLoop(config, RouterClient([url], key, config.latency_targets), platform)


async def _wait_and_announce(settings: ServeSettings, started: float) -> None:
    """Waits until the cluster can serve, and prints how to reach it.

    `started` is a `time.monotonic()` value.
    """
    while not await asyncio.to_thread(_is_healthy, settings):
        await asyncio.sleep(_POLL_SECONDS)
    banner = _banner(settings, time.monotonic() - started)
    if settings.log_format == "json":
        log.info("%s", banner.strip().partition("\n")[0])
    else:
        print(banner, flush=True)


def _worker_summary(settings: ServeSettings) -> str:
    counts = settings.worker_counts
    roles = " + ".join(f"{count} {role}" for role, count in counts.items() if count)
    return f"{roles} worker{'s' if sum(counts.values()) > 1 else ''}"


def _url_host(settings: ServeSettings) -> str:
    host = ports.connect_host(settings.host)
    return f"[{host}]" if ":" in host else host


def _is_healthy(settings: ServeSettings) -> bool:
    """Whether the router can serve. Raises if all workers have joined but cannot work together."""
    workers = json.loads(_get(settings, "/workers") or "{}").get("workers", [])
    if len(workers) < sum(settings.worker_counts.values()):
        return False
    if _get(settings, "/health") is not None:
        return True
    for worker in workers:
        if worker["state"] == "mismatched" and not settings.discovery:
            raise StartupError(f"the model changed while {worker['id']} loaded: {worker['reason']}")
    if not settings.discovery and len({each["transport"] for each in workers}) > 1:
        found = ", ".join(f"{each['id']} has {each['transport']}" for each in workers)
        raise StartupError(f"the workers cannot exchange KV: {found}. Choose with --transport")
    return False


def _get(settings: ServeSettings, path: str) -> bytes | None:
    """Returns the body of the router's response, or None unless its status is 200."""
    router = http.client.HTTPConnection(ports.connect_host(settings.host), settings.port, timeout=1)
    key = settings.api_key[0].get_secret_value() if settings.api_key else "none"
    try:
        with closing(router):
            router.request("GET", path, headers={"Authorization": f"Bearer {key}"})
            response = router.getresponse()
            return response.read() if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None


def _banner(settings: ServeSettings, seconds: float) -> str:
    host = _url_host(settings)
    url = f"http://{host}:{settings.port}"
    chat = {"model": settings.served_model_name, "messages": [{"role": "user", "content": "Hi!"}]}
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_key else ""
    return (
        f"\nBaton is ready at {url} (gRPC: {host}:{settings.grpc_port})\n"
        f"{settings.served_model_name} on {_worker_summary(settings)}, started in {seconds:.1f} s. "
        f"Ctrl-C stops it.\nIts status page is {url}/status\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(chat))}\n"
    )
