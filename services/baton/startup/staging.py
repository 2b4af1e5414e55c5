"""Allocates a rank's staging memory, through which KV passes on its way to or from a peer."""

import torch
from torch import Tensor

from baton.engine.executor import StagingMemory
from baton.kernels.cpu.runtime.memory import reserve_memory
from baton.kernels.streams import DeviceStream
from baton.weight_cache.cuda import ExportableMemory
from baton.weight_cache.protocol import WeightCacheError
from baton_common.errors import StartupError


def allocate_staging(
    size: int, device: torch.device, *, may_use_tcp: bool = True
) -> tuple[Tensor, StagingMemory]:
    """Allocates `size` bytes on `device`. Returns the model runner's and the transports' view.

    On a GPU the memory comes from the driver, so torch's statistics leave it out. Baton's TCP
    transport reaches it through a host copy, which takes memory only if `may_use_tcp`.
    """
    if device.type == "cpu":
        memory = reserve_memory(size)  # on huge pages, because a peer's read pins each page first
        return memory, StagingMemory(memory.numpy(), memory.data_ptr())

    memory = _exportable_memory(size, device)
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=may_use_tcp)
    stream = DeviceStream(device, for_copies=True)

    def copy(target: Tensor, source: Tensor, offset: int, count: int) -> None:
        with stream.current():
            target[offset : offset + count].copy_(source[offset : offset + count], True)
        stream.synchronize()

    return memory, StagingMemory(
        pinned.numpy(),
        memory.data_ptr(),
        device.index,
        download=lambda offset, count: copy(pinned, memory, offset, count),
        upload=lambda offset, count: copy(memory, pinned, offset, count),
    )


def _exportable_memory(size: int, device: torch.device) -> Tensor:
    try:
        return torch.as_tensor(ExportableMemory(device.index, size), device=device)
    except WeightCacheError as error:
        raise StartupError(
            f"The {size >> 20} MiB for KV transfers cannot be allocated on the GPU: {error}. "
            "Lower --staging-size-mb, or free some GPU memory."
        ) from error


def use_staging_device(staging: StagingMemory) -> None:
    """Makes the staging memory's GPU current in the calling thread, if it is on a GPU."""
    if staging.gpu is not None:
        torch.cuda.set_device(staging.gpu)
