"""What an operation gives to the `KernelSelector`: its candidates, and cases to check them on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Generic, TypeVar

import torch
from torch import Tensor

K = TypeVar("K")

# Returns a result's error as a multiple of the tolerance, so that up to 1 is correct.
ErrorFn = Callable[[Tensor], float]


@dataclass(frozen=True)
class Candidate(Generic[K]):
    """One implementation of an operation. Creating this must not build or import anything."""

    name: str  # its library, and optionally a dot and its kernel: `triton`, `flashinfer.fa3`
    kernel: K
    why_unsupported: str | None = None  # why it is not meant for this GPU, dtype or shape
    why_missing: str | None = None  # what the user would have to install
    is_deterministic: bool = True  # if so, all repeats of a case must give the same bits
    quantizes_activations: bool = False  # for a matmul; a setting can exclude all such kernels


@dataclass(frozen=True)
class Case:
    """One call of a candidate, with the means to judge its result."""

    name: str
    # Queues the kernels and returns their result, which the trial overwrites after checking it.
    run: Callable[[], Tensor]
    error: ErrorFn
    # Called before each repeat, outside the graph and the timing. It restores what `run` changes,
    # or uploads the metadata that a graph must follow.
    reset: Callable[[], object] | None = None
    in_graph: bool = False  # whether to capture `run` in a CUDA graph, as serving will
    is_timed: bool = False  # a candidate's time is the geometric mean of its timed cases


@dataclass(frozen=True)
class Trial(Generic[K]):
    """The choice of a kernel for one operation and shape.

    Every rank must list the same candidates, though a rank's shape and their reasons may differ.
    """

    operation: str
    # Everything that the result depends on apart from the GPU and the versions, in readable form.
    shape: str
    candidates: Sequence[Candidate[K]]  # in order of preference, which decides near ties
    # Builds a candidate's cases, which must be the same work for all. It is not called if the
    # candidate's result is cached.
    cases: Callable[[K], Iterable[Case]]
    is_collective: bool = False  # if so, all ranks run each candidate together or not at all


@cache
def why_not_importable(module: str, extra: str) -> str | None:
    """Returns a `Candidate.why_missing` for a library that comes with Baton's `extra`."""
    try:
        import_module(module)
    except Exception as error:  # an import also fails on mismatched versions of compiled packages
        return f"{module} cannot be imported ({error}); it comes with the extra `{extra}`"
    return None


def within(expected: Tensor, *, atol: float | Tensor, rtol: float = 0) -> ErrorFn:
    """Allows each element an error of `atol + rtol * abs(expected)`."""
    expected = expected.float()

    def error(found: Tensor) -> float:
        target = expected.to(found.device)
        if found.shape != target.shape:
            return float("inf")
        difference = (found.float() - target).abs()
        allowed = torch.as_tensor(atol, device=found.device) + rtol * target.abs()
        return float(torch.where(difference == 0, 0, difference / allowed).max())

    return error


def rounding_tolerance(dtype: torch.dtype) -> dict[str, float]:
    """Returns the `rtol` and `atol` of a result that is rounded to `dtype` only once.

    It allows one ULP, because Triton's interpreter does not always round to nearest.
    """
    return {"rtol": max(torch.finfo(dtype).eps, 1e-5), "atol": 1e-5}


def matmul_tolerance(dtype: torch.dtype) -> float:
    """Returns the error allowed to a matmul in `dtype`, relative to the largest value in a row."""
    return max(4 * torch.finfo(dtype).eps, 2e-5)


def within_row_max(expected: Tensor, tolerance: float) -> ErrorFn:
    """Allows each element an error of `tolerance` times the largest magnitude in its row."""
    return within(expected, atol=tolerance * expected.float().abs().amax(-1, keepdim=True))


class Noise:
    """Returns new normal values on `device` at each call, and the same sequence in every run."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._generator = torch.Generator(device).manual_seed(0)
        self._dtype = dtype

    def __call__(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1) -> Tensor:
        out = torch.empty(shape, dtype=dtype or self._dtype, device=self._generator.device)
        return out.normal_(0, scale, generator=self._generator)
