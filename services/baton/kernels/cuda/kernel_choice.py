"""Runs the trials of all operations that a model uses, and holds the kernels that won them."""

from dataclasses import dataclass

from baton.kernels.cuda.rowwise_trials import check_rowwise_kernels
from baton.kernels.cuda.trials.context import TrialContext


@dataclass(frozen=True)
class ChosenKernels:
    """The kernels that `CudaOps` calls. A matmul's kernel is kept with its weight instead."""


def choose_kernels(context: TrialContext) -> ChosenKernels:
    """Runs the trials in a fixed order. All ranks of a worker must call it together."""
    check_rowwise_kernels(context)
    return ChosenKernels()
