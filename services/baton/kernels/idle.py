"""The forward pass of an idle DP group, which has no tokens but must run its experts for others."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from baton.kernels.interface import Ops, PackedWeight
from baton.kernels.params import SWIGLU, GluParams, MoERouting

# The ops that an idle group can skip, because no other DP group takes part in them. The TP ranks of
# a group are idle together, so this includes their collectives. A new op must be added either here
# or to `_IdleOps`.
_SKIPPED_OPS = (
    *("embed", "linear", "linear_float32", "per_head_linear", "gate_up_glu", "concat", "rms_norm"),
    *("layer_norm", "scale", "gate", "soft_cap", "apply_rope", "attention", "latent_attention"),
    *("write_cache", "compress_kv", "indexer_topk", "causal_conv1d", "mamba", "gated_delta"),
    *("hyper_read", "hyper_write", "activate", "keep_logits_rows", "all_reduce", "all_gather"),
    *("write_rows", "read_rows", "mla"),
)


def run_idle_forward(
    forward: Callable[[Ops], Tensor], moe: Callable[..., Tensor], empty: Tensor
) -> Tensor:
    """Runs only the MoE layers of `forward`, through a backend's `Ops.moe`, and returns `empty`.

    `empty` has no rows, and has the dtype and the device of the backend's activations.
    """
    forward(cast(Ops, _IdleOps(moe, empty)))
    return empty


class _IdleOps:
    def __init__(self, moe: Callable[..., Tensor], empty: Tensor) -> None:
        self._moe, self._empty = moe, empty
        vars(self).update(dict.fromkeys(_SKIPPED_OPS, lambda *args, **kwargs: empty))

    def moe(
        self,
        x: Tensor,
        logits: Tensor,
        router: MoERouting,
        weight: PackedWeight,
        *,
        glu: GluParams = SWIGLU,
        residual: Tensor | None = None,
    ) -> Tensor:
        assert router.local_experts
        x = self._empty.new_empty(0, router.local_experts.hidden_size)
        logits = self._empty.new_empty(0, router.num_experts, dtype=torch.float32)
        return self._moe(x, logits, router, weight, glu=glu)

    def split(self, x: Tensor, widths: Sequence[int], *, heads: int = 1) -> list[Tensor]:
        return [self._empty] * len(widths)
