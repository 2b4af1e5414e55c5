"""Derives each process's settings, including its GPUs, from the settings of `baton serve`."""

import logging
import secrets
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.cluster import ports
from baton.kernels import driver
from baton.startup import free_memory
from baton.weight_cache import memfd, protocol
from baton_common import discovery
from baton_common.errors import StartupError
from baton_common.parallel_config import ParallelConfig
from baton_common.settings import (
    EngineSettings,
    FrontendSettings,
    Role,
    RouterSettings,
    ServeSettings,
    WorkerSettings,
)

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
# Stands in for `--dist-init-addr` until Ray has chosen a worker's nodes.
_PLACEHOLDER_ADDRESS = f"{_LOOPBACK}:1"


@dataclass(frozen=True)
class GpuAssignment:
    """The devices of one worker. Its ranks use consecutive GPUs from `base_gpu_id` on."""

    base_gpu_id: int
    num_ranks_on_device: int  # how many ranks share its device's memory, including its own


def count_gpus(settings: EngineSettings) -> int:
    """Returns how many GPUs workers can use. Raises if there are some that torch cannot use."""
    if not driver.wants_gpu(settings) or not (found := driver.find_driver()):
        return 0
    if driver.why_unusable(found, torch := driver.installed_torch()):
        raise driver.unusable_gpu_error(found, torch)
    return found.num_gpus


def with_default_workers(settings: ServeSettings, gpus: int) -> ServeSettings:
    """Chooses one unified worker if no role was asked for, and the GPUs suffice only for one.

    `--tp-size 8` on a machine of 8 GPUs then means what it means to SGLang and vLLM.
    """
    role_flags = ServeSettings.model_fields.keys() - EngineSettings.model_fields.keys()
    given = role_flags & settings.model_fields_set
    has_roles = any(name.startswith(("prefill", "decode", "unified")) for name in given)
    ranks, available = settings.parallel_config.world_size, gpus - settings.base_gpu_id
    if has_roles or ranks == 1 or not 0 < available < 2 * ranks:
        return settings
    log.info(
        "%d GPUs cannot hold two workers of %d ranks, so one does both roles", available, ranks
    )
    return settings.model_copy(update={"unified": 1})


def assign_gpus(world_sizes: Sequence[int], gpus: int, first: int = 0) -> list[GpuAssignment]:
    """Gives each rank of a multi-rank worker its own GPU. Single-rank workers share the rest.

    `world_sizes` has the number of ranks of each worker, and `first` is `--base-gpu-id`. Without
    GPUs, all ranks share the host's memory.
    """
    if not gpus:
        return [GpuAssignment(first, sum(world_sizes))] * len(world_sizes)
    num_single = world_sizes.count(1)
    num_dedicated = sum(world_sizes) - num_single
    num_shared = gpus - first - num_dedicated
    if num_shared < min(num_single, 1):
        needed = num_dedicated + min(num_single, 1)
        raise StartupError(
            f"workers of {', '.join(map(str, world_sizes))} ranks need {needed} "
            f"GPUs from --base-gpu-id {first} on, but there are {gpus}. Only workers of one rank "
            "can share a GPU; --device cpu needs none"
        )
    assignments, next_gpu, next_single = [], first, 0
    for size in world_sizes:
        if size > 1:
            assignments.append(GpuAssignment(next_gpu, 1))
            next_gpu += size
        else:
            offset = next_single % num_shared
            num_sharing = len(range(offset, num_single, num_shared))
            assignments.append(GpuAssignment(first + num_dedicated + offset, num_sharing))
            next_single += 1
    return assignments


def local_process_settings(
    settings: ServeSettings, stack: ExitStack
) -> dict[str, RouterSettings | WorkerSettings]:
    """Returns the settings of the router and of each worker on this machine, by process name.

    Their ports stay reserved, and the file of busy flags stays open, until `stack` closes. CPU
    workers mark themselves busy in that shared file, so that they can divide the cores.
    """
    busy_flags = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    names = [(role, n) for role, count in settings.worker_counts.items() for n in range(count)]
    configs = [settings.parallel_config_for(role) for role, _ in names]
    sizes = [parallel.world_size for parallel in configs]
    gpus = count_gpus(settings)
    assignments = assign_gpus(sizes, gpus, settings.base_gpu_id)
    cache_fields = _weight_cache_fields(settings, configs, assignments, gpus)
    memory = free_memory.available_host_bytes()
    registers = discovery.accepts_registrations(settings.discovery)
    host, advertise = (settings.host, settings.advertise_host) if registers else (_LOOPBACK, None)
    workers = {
        f"{role}-{n}": WorkerSettings.model_validate(
            _inherited_fields(settings, EngineSettings)
            | cache_fields[index]
            | configs[index].as_settings()
            | {
                "role": role,
                "host": host,
                "port": ports.reserve(stack, host),
                "grpc_port": ports.reserve(stack, host),
                "discovery": settings.discovery,
                "advertise_host": advertise,
                "base_gpu_id": assignments[index].base_gpu_id,
                "local_workers": assignments[index].num_ranks_on_device,
                "host_memory": memory,
                "busy_flags_fd": busy_flags.fileno(),
                "busy_flags_index": sum(sizes[:index]),
            }
        )
        for index, (role, n) in enumerate(names)
    }
    grpc_ports = (worker.grpc_listen_port for worker in workers.values())
    addresses = [discovery.advertised_address(host, advertise, port) for port in grpc_ports]
    router = RouterSettings(
        **_inherited_fields(settings, FrontendSettings),
        discovery=settings.discovery or f"static://{','.join(addresses)}",
        own_workers=tuple(addresses),
        expected_workers=len(workers),
    )
    return {"router": router, **workers}


def ray_process_settings(
    settings: ServeSettings, address_file: Path, *, has_gpus: bool
) -> tuple[RouterSettings, dict[Role, WorkerSettings]]:
    """Returns the router's settings, and the settings of each role's workers without addresses.

    The router discovers its workers by reading `address_file`.
    """
    uses_gpus = has_gpus and settings.device == "auto" and settings.kernel_backend != "cpu"
    device = "cuda" if uses_gpus or settings.device == "cuda" else "cpu"
    common = _inherited_fields(settings, EngineSettings) | {
        "model_path": _path_on_ray(settings.model_name, settings.model_path),
        "speculative_draft_model_path": _path_on_ray(
            settings.draft_model_name, settings.speculative_draft_model_path
        ),
        "device": device,
        "discovery": settings.discovery,
    }
    by_role = {}
    for role in filter(settings.worker_counts.get, settings.worker_counts):
        parallel = settings.parallel_config_for(role)
        threads = settings.cpu_threads or (parallel.ranks_per_node if device == "cpu" else None)
        own = {"role": role, "cpu_threads": threads, "dist_init_addr": _PLACEHOLDER_ADDRESS}
        by_role[role] = WorkerSettings.model_validate(common | parallel.as_settings() | own)
    router = RouterSettings(
        **_inherited_fields(settings, FrontendSettings),
        discovery=settings.discovery or f"file://{address_file}",
        expected_workers=sum(settings.worker_counts.values()),
    )
    return router, by_role


def _path_on_ray(name: str | None, folder: str | None) -> str | None:
    """Passes a model on the hub by its name, so that each node downloads it into its own cache."""
    return folder if name and Path(name).expanduser().is_dir() else name


def _weight_cache_fields(
    settings: ServeSettings,
    configs: Sequence[ParallelConfig],
    assignments: Sequence[GpuAssignment],
    gpus: int,
) -> list[dict[str, Any]]:
    """Returns each worker's settings for the weight cache."""
    mode, name = settings.weight_cache_mode, settings.weight_cache_socket
    if mode == "auto":
        mode = "daemon" if sys.platform == "linux" and not gpus else "off"
        if mode == "daemon" and not memfd.supports_huge_pages():
            mode = "off"
            log.warning(
                "each worker loads its own weights: shared memory gets no huge pages here, which "
                "slows decoding. --weight-cache-mode daemon shares them anyway"
            )
    if mode == "daemon":
        name = name or f"{protocol.default_socket_name()}-{secrets.token_hex(8)}"
    # Workers can share weights if they have the same parallel config and the same devices.
    kinds = list(zip(configs, assignments, strict=True))
    common = {"weight_cache_mode": mode, "weight_cache_socket": name}
    # On a CPU, DP groups that each hold all experts also map the same copy of the weights.
    copies = [parallel.dp_size if parallel.ep_size == 1 and not gpus else 1 for parallel in configs]
    num_sharers = (kinds.count(kind) * each for kind, each in zip(kinds, copies, strict=True))
    return [common | {"weight_sharers": count} for count in num_sharers]


def _inherited_fields(
    settings: ServeSettings, part: type[EngineSettings | FrontendSettings]
) -> dict[str, Any]:
    """Returns the fields of `part` that a router or a worker inherits from `baton serve`.

    `drain_timeout` is left out unless it was set, because routers and workers have different
    defaults.
    """
    unset = {"drain_timeout"} - settings.model_fields_set
    return {name: getattr(settings, name) for name in part.model_fields if name not in unset}
