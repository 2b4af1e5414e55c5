"""Allocates a rank's staging buffer, on the device that has its pages."""

import torch
from torch import Tensor

from baton.engine.plan import Staging
from baton.kernels.streams import Stream


def allocate(size: int, device: torch.device) -> tuple[Tensor, Staging]:
    """The executor's view of the bytes, and the transports'."""
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        return memory, Staging(memory.numpy(), memory.data_ptr())

    mirror = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    stream = Stream(device, for_copies=True)

    def copy(target: Tensor, source: Tensor, offset: int, count: int) -> None:
        with stream.current():
            target[offset : offset + count].copy_(source[offset : offset + count], True)
        stream.mark()()

    return memory, Staging(
        mirror.numpy(),
        memory.data_ptr(),
        device.index,
        download=lambda offset, count: copy(mirror, memory, offset, count),
        upload=lambda offset, count: copy(memory, mirror, offset, count),
    )
