"""`baton serve`: lays out a cluster on this machine or on Ray, starts it and announces it."""

import asyncio
import http.client
import json
import logging
import secrets
import shlex
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from baton.cluster import placement, ports, restarts
from baton.cluster.on_ray import session
from baton.cluster.planner.loop import Loop, Platform
from baton.cluster.planner.policy import Rules
from baton.cluster.planner.routers import Routers
from baton.cluster.supervisor import Supervisor
from baton.engine import host_memory
from baton_proto import checkpoint, discovery
from baton_proto.errors import StartupError
from baton_proto.settings import (
    EngineSettings,
    FrontSettings,
    Role,
    RouterSettings,
    ServeSettings,
    WorkerSettings,
)

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_UNPLACED = f"{_LOOPBACK}:1"  # where a worker's machines meet, until Ray has chosen them
_BOARD_BYTES = 4096
_POLL_SECONDS = 0.05
_SHOW_CURSOR = "\x1b[?25h"


def run(settings: ServeSettings) -> None:
    """Serves until SIGINT or SIGTERM."""
    started = time.monotonic()
    roles = [role for role, count in settings.worker_counts.items() if count]
    if not settings.ray_address and any(settings.layout_of(role).nodes > 1 for role in roles):
        raise StartupError(
            "a worker on several machines needs --ray-address. Without Ray, run "
            "`baton worker --nnodes N --node-rank I --dist-init-addr HOST:PORT` on each"
        )
    with ExitStack() as held:
        port = ports.reserve(held, settings.host, settings.port)
        grpc_port = ports.reserve(held, settings.host, settings.grpc_listen_port, "--grpc-port")
        log.info("starting %s on %s", settings.model_path, _roles(settings))
        if settings.ray_address:
            held.enter_context(session.joined(settings.ray_address))
        needs_weights = settings.load_format != "dummy" and not settings.ray_address
        folder = checkpoint.locate(settings.model_path, weights=needs_weights)
        settings = settings.model_copy(
            update={
                "port": port,
                "grpc_port": grpc_port,
                "model_path": str(folder.absolute()),
                "given_model_path": settings.model_path,
                "served_model_name": settings.served_model_name or settings.model_path,
                "cluster_token": settings.cluster_token or SecretStr(secrets.token_urlsafe(32)),
            }
        )

        async def until_ready() -> None:
            while not await asyncio.to_thread(_is_healthy, settings):
                await asyncio.sleep(_POLL_SECONDS)
            banner = _banner(settings, time.monotonic() - started)
            if settings.log_format == "json":
                log.info("%s", banner.strip().partition("\n")[0])
            else:
                print(banner, flush=True)

        if sys.stderr.isatty():  # a worker killed during its progress bar leaves no cursor
            held.callback(print, _SHOW_CURSOR, end="", file=sys.stderr, flush=True)

        async def supervise() -> None:
            processes = plan(settings, held)
            worker = next(each for each in processes.values() if isinstance(each, WorkerSettings))
            async with restarts.running(settings, worker) as forks:
                await Supervisor(processes, forks).run(until_ready)

        async def supervise_on_ray() -> None:
            from baton.cluster.on_ray.crew import Crew

            roster = Path(held.enter_context(tempfile.TemporaryDirectory()), "workers")
            router, kinds = plan_for_ray(settings, roster, has_gpus=session.has_gpus())
            crew = Crew(kinds, settings.worker_counts, roster)
            planning = _planner(settings, crew).run if settings.max_gpus else None
            await Supervisor({"router": router}, remote=crew).run(until_ready, planning)

        asyncio.run(supervise_on_ray() if settings.ray_address else supervise())


def plan(settings: ServeSettings, held: ExitStack) -> dict[str, RouterSettings | WorkerSettings]:
    """The settings of each process, by name. Their ports and core board last as long as `held`."""
    board = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    board.truncate(_BOARD_BYTES)
    seats = [(role, n) for role, count in settings.worker_counts.items() for n in range(count)]
    layouts = [settings.layout_of(role) for role, _ in seats]
    sizes = [layout.ranks for layout in layouts]
    gpus = placement.count_gpus(settings)
    places = placement.place(sizes, gpus, settings.base_gpu_id)
    caching = restarts.cache_fields(settings, layouts, places, gpus)
    memory = host_memory.available()
    is_shared = discovery.takes_registrations(settings.discovery)
    host, advertise = (settings.host, settings.advertise_host) if is_shared else (_LOOPBACK, None)
    workers = {
        f"{role}-{n}": WorkerSettings.model_validate(
            _fields(settings, EngineSettings)
            | caching[seat]
            | layouts[seat].fields()
            | {
                "role": role,
                "host": host,
                "port": ports.reserve(held, host),
                "grpc_port": ports.reserve(held, host),
                "discovery": settings.discovery,
                "advertise_host": advertise,
                "base_gpu_id": places[seat].base_gpu_id,
                "local_workers": places[seat].sharers,
                "host_memory": memory,
                "core_board_fd": board.fileno(),
                "core_board_seat": sum(sizes[:seat]),
            }
        )
        for seat, (role, n) in enumerate(seats)
    }
    own = [discovery.advertised(host, advertise, w.grpc_listen_port) for w in workers.values()]
    router = RouterSettings(
        **_fields(settings, FrontSettings),
        discovery=settings.discovery or f"static://{','.join(own)}",
        own_workers=tuple(own),
        expected_workers=len(workers),
    )
    return {"router": router, **workers}


def plan_for_ray(
    settings: ServeSettings, roster: Path, *, has_gpus: bool
) -> tuple[RouterSettings, dict[Role, WorkerSettings]]:
    """The router, which reads `roster`, and a worker of each role, still without addresses."""
    takes_gpus = has_gpus and settings.device == "auto" and settings.kernel_backend != "cpu"
    device = "cuda" if takes_gpus or settings.device == "cuda" else "cpu"
    given = settings.given_model_path or settings.model_path
    common = _fields(settings, EngineSettings) | {
        # Each node fetches a hub's model into its own cache.
        "model_path": settings.model_path if Path(given).expanduser().is_dir() else given,
        "device": device,
        "discovery": settings.discovery,
    }
    kinds = {}
    for role in filter(settings.worker_counts.get, settings.worker_counts):
        layout = settings.layout_of(role)
        threads = settings.cpu_threads or (layout.ranks_per_node if device == "cpu" else None)
        own = {"role": role, "cpu_threads": threads, "dist_init_addr": _UNPLACED}
        kinds[role] = WorkerSettings.model_validate(common | layout.fields() | own)
    router = RouterSettings(
        **_fields(settings, FrontSettings),
        discovery=settings.discovery or f"file://{roster}",
        expected_workers=sum(settings.worker_counts.values()),
    )
    return router, kinds


def _planner(settings: ServeSettings, platform: Platform) -> Loop:
    rules = Rules.of(
        settings, settings.layout_of("prefill").ranks, settings.layout_of("decode").ranks
    )
    key = settings.api_key.get_secret_value() if settings.api_key else None
    url = f"http://{_url_host(settings)}:{settings.port}"
    return Loop(rules, Routers([url], key, rules.targets), platform)


def _fields(settings: ServeSettings, part: type[EngineSettings | FrontSettings]) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in part.model_fields}


def _is_healthy(settings: ServeSettings) -> bool:
    """Raises if every worker is there, and waiting longer therefore cannot help."""
    workers = json.loads(_get(settings, "/workers") or "{}").get("workers", [])
    if len(workers) < sum(settings.worker_counts.values()):
        return False
    if _get(settings, "/health") is not None:
        return True
    if not settings.discovery and len({each["transport"] for each in workers}) > 1:
        found = ", ".join(f"{each['id']} has {each['transport']}" for each in workers)
        raise StartupError(f"the workers cannot exchange KV: {found}. Choose with --transport")
    return False


def _get(settings: ServeSettings, path: str) -> bytes | None:
    router = http.client.HTTPConnection(ports.reachable(settings.host), settings.port, timeout=1)
    key = settings.api_key.get_secret_value() if settings.api_key else "none"
    try:
        with closing(router):
            router.request("GET", path, headers={"Authorization": f"Bearer {key}"})
            reply = router.getresponse()
            return reply.read() if reply.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None


def _roles(settings: ServeSettings) -> str:
    counts = settings.worker_counts
    roles = " + ".join(f"{count} {role}" for role, count in counts.items() if count)
    return f"{roles} worker{'s' if sum(counts.values()) > 1 else ''}"


def _url_host(settings: ServeSettings) -> str:
    host = ports.reachable(settings.host)
    return f"[{host}]" if ":" in host else host


def _banner(settings: ServeSettings, seconds: float) -> str:
    host = _url_host(settings)
    url = f"http://{host}:{settings.port}"
    chat = {"model": settings.served_model_name, "messages": [{"role": "user", "content": "Hi!"}]}
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_key else ""
    return (
        f"\nBaton is ready at {url} (gRPC: {host}:{settings.grpc_port})\n"
        f"{settings.served_model_name} on {_roles(settings)}, started in {seconds:.1f} s. "
        f"Ctrl-C stops it.\nIts status page is {url}/status\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(chat))}\n"
    )
