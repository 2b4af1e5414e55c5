"""Finds how much memory a worker may take, and how many tokens of KV fit in it."""

import gc
from collections.abc import Callable

import torch

from baton.engine import host_memory
from baton_proto.errors import StartupError
from baton_proto.settings import WorkerSettings

# A CPU shares its memory with everything else, and is too slow to make use of more.
CPU_POOL_TOKENS = 65_536


def free_bytes(settings: WorkerSettings, device: torch.device) -> int:
    """For local workers to divide, so it must not depend on how far the others have come."""
    if device.type == "cpu":
        return settings.host_memory or host_memory.available()
    free, total = torch.cuda.mem_get_info(device)
    return total if settings.local_workers > 1 else free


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
    sharers = max(settings.local_workers, settings.tp_size if device.type == "cpu" else 1)
    budget = int(free / sharers * settings.mem_fraction_static)
    share = (
        f"this worker may take {_size(budget)} ({_size(free)} free on {device}, divided by "
        f"{sharers} worker(s), times --mem-fraction-static "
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


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
