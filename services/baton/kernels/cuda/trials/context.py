"""The facts about a model and its GPU from which each operation sets up its trials."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from baton.distributed.collectives import Collectives
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.cuda.trials.trial import K, Trial
from baton.kernels.interface import BatchLimits

if TYPE_CHECKING:  # the tracer imports the modules of some operations
    from baton.kernels.cuda.op_tracer import OpTracer


@dataclass(frozen=True)
class TrialContext:
    """What an operation needs to set up its trials for one model."""

    selector: KernelSelector
    trace: "OpTracer"
    limits: BatchLimits
    dtype: torch.dtype
    collectives: Collectives | None = None
    max_decode_graph_size: int = 0  # in tokens, or 0 without graphs
    # Other workers use the same weights through the weight cache, so their layout must not change.
    has_shared_weights: bool = False
    attention_backend: str = "auto"  # or the only library that planned attention may use

    @property
    def device(self) -> torch.device:
        return self.selector.device

    @property
    def capability(self) -> int:
        """The GPU's compute capability, such as 90, or 0 in Triton's interpreter."""
        return self.selector.gpu.capability

    def choose(self, trial: Trial[K]) -> K:
        """Returns the kernel that `KernelSelector.choose` picks."""
        return self.selector.choose(trial, self.collectives).kernel
