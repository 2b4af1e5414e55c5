"""The forward pass of a group that has no rows, while other groups need its experts."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from baton.kernels.interface import Packed, Step
from baton.kernels.operands import SWIGLU, Glu, Router


def serve_experts(
    forward: Callable[[Step], Tensor], experts: Callable[..., Tensor], nothing: Tensor
) -> Tensor:
    """Calls `experts`, a `Step`'s, for each layer. `nothing` has the type of activations."""
    forward(cast(Step, _OnlyExperts(experts, nothing)))
    return nothing


class _OnlyExperts:
    def __init__(self, experts: Callable[..., Tensor], nothing: Tensor) -> None:
        self._experts = experts
        self._nothing = nothing

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        router: Router,
        weight: Packed,
        *,
        glu: Glu = SWIGLU,
        residual: Tensor | None = None,
    ) -> Tensor:
        assert router.held
        x = self._nothing.new_empty(0, router.held.hidden)
        logits = self._nothing.new_empty(0, router.experts, dtype=torch.float32)
        return self._experts(x, logits, router, weight, glu=glu)

    def split(self, x: Tensor, widths: Sequence[int], *, heads: int = 1) -> list[Tensor]:
        return [self._nothing] * len(widths)

    def __getattr__(self, operation: str) -> Callable[..., Tensor]:
        return lambda *arguments, **options: self._nothing
