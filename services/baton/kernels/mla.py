"""`Ops.mla` in its absorbed form, which every backend builds from its other operations."""

from typing import Any

from torch import Tensor

from baton.kernels.interface import LatentSource, MLAParams


def absorbed_mla(
    ops: Any,
    q_nope: Tensor,
    q_rope: Tensor,
    layer: MLAParams,
    source: LatentSource,
    *,
    only_logits_rows: bool = False,
) -> Tensor:
    """Applies `w_uk` to the queries and `w_uv` to the result, so that no cache row is expanded."""

    def rescale(x: Tensor) -> Tensor:
        return x if layer.kv_scale == 1 else ops.scale(x, layer.kv_scale)

    q_parts = [ops.per_head_linear(q_nope, layer.w_uk), q_rope]
    q = rescale(ops.concat(q_parts, heads=layer.attention.num_heads))
    y = ops.latent_attention(q, layer.attention, [source])
    y = ops.keep_logits_rows(y) if only_logits_rows else y
    return rescale(ops.per_head_linear(y, layer.w_uv))
