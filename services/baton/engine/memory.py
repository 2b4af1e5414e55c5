"""Finds how much memory a worker may take, and how many tokens of KV fit in it."""

from collections.abc import Iterator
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


def free_bytes(device: torch.device, root: Path = Path("/")) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def pool_tokens(
    settings: WorkerSettings,
    device: torch.device,
    *,
    free: int,
    weight_bytes: int,
    token_bytes: int,
    context_length: int,
) -> int:
    """The pool's size, in whole pages. Refuses a model or a pool that does not fit."""
    page, wanted = settings.page_size, settings.max_total_tokens
    budget = int(free / settings.local_workers * settings.mem_fraction_static)
    share = (
        f"this worker may take {_size(budget)} ({_size(free)} free on {device}, divided by "
        f"{settings.local_workers} worker(s), times --mem-fraction-static "
        f"{settings.mem_fraction_static})"
    )
    staging = staging_bytes(settings) if device.type == "cpu" else 0
    held = f"the weights need {_size(weight_bytes)}"
    if staging:
        held += f" and staging {_size(staging)}"
    fitting = (budget - weight_bytes - staging) // (token_bytes * page) * page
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


def staging_bytes(settings: WorkerSettings) -> int:
    return int(settings.staging_size_mb * 2**20)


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
