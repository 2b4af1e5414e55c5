"""Starts Triton kernels: on a GPU or, with TRITON_INTERPRET=1, in Triton's interpreter on a CPU.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. So what the
model fixes is a `tl.constexpr`, and every integer that a request can change is `do_not_specialize`.
"""

import threading
from typing import Any

import numpy as np
import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
_INTERPRETER = threading.Lock()  # it keeps the running program's index in a global


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    if 0 in grid:
        return
    if not INTERPRETED:
        kernel[grid](*arguments, **constants)
        return
    with _INTERPRETER, np.errstate(all="ignore"):
        kernel[grid](*arguments, **constants)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int) -> int:
    """Up to a power of two, which each side of a Triton block must be."""
    return 1 << (count - 1).bit_length()


def processors(device: torch.device) -> int:
    """How many programs run side by side. The interpreter passes for a very small GPU."""
    if device.type != "cuda":
        return 4
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count
