"""Finds how much memory a worker may take, and how many tokens of KV fit in it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from baton_proto.errors import StartupError
from baton_proto.settings import WorkerSettings

# A CPU shares its memory with everything else, and is too slow to make use of more.
CPU_POOL_TOKENS = 65_536

# For cgroups v2 and v1: the mount, the limit, the usage, and the statistics' prefix.
_UNIFIED = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_LEGACY = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def free_bytes(device: torch.device, root: Path = Path("/"), *, shared: bool = False) -> int:
    """On a `shared` GPU, all of it: what is free depends on how far the other workers have come."""
    if device.type != "cpu":
        free, total = torch.cuda.mem_get_info(device)
        return total if shared else free
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def held_bytes(device: torch.device) -> int:
    """What this process's tensors take of a GPU, once it has given back all that it can."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """The most that `held_bytes` would have been during `work`. Other processes do not count."""
    held_bytes(device)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    peak = torch.cuda.max_memory_reserved(device)
    held_bytes(device)
    return peak


def pool_tokens(
    settings: WorkerSettings,
    device: torch.device,
    *,
    free: int,
    weight_bytes: int,
    token_bytes: int,
    context_length: int,
    working_bytes: int = 0,
) -> int:
    """The pool's size, in whole pages. Refuses a model or a pool that does not fit."""
    page, wanted = settings.page_size, settings.max_total_tokens
    budget = int(free / settings.local_workers * settings.mem_fraction_static)
    share = (
        f"this worker may take {_size(budget)} ({_size(free)} free on {device}, divided by "
        f"{settings.local_workers} worker(s), times --mem-fraction-static "
        f"{settings.mem_fraction_static})"
    )
    staging = settings.staging_bytes(on_gpu=device.type != "cpu")
    held = f"the weights need {_size(weight_bytes)} and staging {_size(staging)}"
    if working_bytes:
        held += f", and the largest step with its graphs and workspaces {_size(working_bytes)}"
    fitting = (budget - weight_bytes - staging - working_bytes) // (token_bytes * page) * page
    if fitting < page:
        raise StartupError(
            f"the model does not fit: {held}, with {_size(token_bytes * page)} for each page "
            f"of KV, but {share}"
        )
    if wanted is None:
        modest = -(-max(CPU_POOL_TOKENS, context_length) // page) * page
        return min(fitting, modest) if device.type == "cpu" else fitting
    if wanted // page * page > fitting:
        raise StartupError(
            f"--max-total-tokens {wanted} needs {_size(wanted * token_bytes)}, but only {fitting} "
            f"tokens fit: {held}, and {share}"
        )
    return wanted // page * page


def _cgroup_room(root: Path) -> Iterator[int]:
    """What is left under each limit on this process's cgroup and on its ancestors."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, prefix = _LEGACY if controllers else _UNIFIED
        own = Path(path.lstrip("/"))
        for folder in (root / mount / level for level in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not visible from here, or "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # Cached files, such as a checkpoint just downloaded, give way when asked.
                cached = (stats.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield room + sum(map(int, cached))


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
