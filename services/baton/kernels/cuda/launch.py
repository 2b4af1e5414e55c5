"""Launches Triton kernels, and sizes their grids and tiles.

With TRITON_INTERPRET=1, the kernels run in Triton's interpreter on a CPU, which is how they are
tested without a GPU.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. To keep
compilation out of serving, every integer that the model fixes is a `tl.constexpr`, and every
integer that a batch can change is listed in `do_not_specialize`.

Triton 3.6 cannot pass a string that is an attribute of a constexpr to another function. Make it a
`tl.constexpr` first.

In all kernels, `BLOCK_M` and `BLOCK_N` are the rows and columns of one program's tile, and
`BLOCK_K` is the step of a matmul's inner loop.
"""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
_INTERPRETER_LOCK = threading.Lock()  # the interpreter keeps the running program's id in a global


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **constants: object) -> None:
    """Calls `kernel[grid](*args, **constants)`, unless the grid is empty."""
    if 0 in grid:
        return
    if not INTERPRETED:
        kernel[grid](*args, **constants)
        return
    with _INTERPRETER_LOCK, np.errstate(all="ignore"):
        kernel[grid](*args, **constants)


def cdiv(count: int, size: int) -> int:
    """Divides, rounding up."""
    return -(-count // size)


def next_pow2(count: int) -> int:
    """Rounds up to a power of two, as Triton requires for each side of a block."""
    return 1 << (count - 1).bit_length()


def dot_block(count: int) -> int:
    """Rounds up to a valid side for an operand of `tl.dot`: a power of two, and at least 16."""
    return max(16, next_pow2(count))


def tile_shape(width: int, size: int) -> tuple[int, int]:
    """Returns the rows and columns of a tile of `size` elements, over rows of `width` elements."""
    columns = min(next_pow2(width), size)
    return size // columns, columns


class GpuProperties(NamedTuple):
    """The properties of a GPU that decide a kernel's grid and tiles."""

    capability: int  # 90 for sm_90
    num_sms: int
    shared_memory: int  # the bytes that one program may use


def gpu_properties(device: torch.device) -> GpuProperties:
    """The interpreter counts as a very small GPU, with the least shared memory that any has."""
    if device.type != "cuda":
        return GpuProperties(0, 4, 99 * 1024)
    found: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack a field
    capability = 10 * found.major + found.minor
    return GpuProperties(
        capability, found.multi_processor_count, found.shared_memory_per_block_optin
    )


def compute_capability(device: torch.device) -> int:
    """Returns the GPU's compute capability, such as 90, or 0 in the interpreter."""
    return gpu_properties(device).capability


def num_sms(device: torch.device) -> int:
    """Returns the GPU's number of SMs."""
    return gpu_properties(device).num_sms


@dataclass(frozen=True)
class TileConfig:
    """The tuning parameters of a kernel: the size of one program's tile, and how it runs.

    `rows` and `columns` are powers of two, and at least 16 in a matmul.
    """

    rows: int
    columns: int
    warps: int = 4
    stages: int = 1  # the pipeline depth: loop iterations whose operands are in shared memory
    block_k: int = 16  # the input features that one iteration of a matmul consumes


def stages_that_fit(tile: TileConfig, stage_bytes: int, device: torch.device) -> int:
    """Returns `tile.stages`, reduced until the pipeline fits in shared memory."""
    return max(1, min(tile.stages, max_shared_memory(device) // stage_bytes))


def max_shared_memory(device: torch.device) -> int:
    """Returns the bytes of shared memory that one program may use."""
    return gpu_properties(device).shared_memory
