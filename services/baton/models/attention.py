"""Grouped-query attention, over the whole context or a window of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.kernels.interface import Attention, KvPool, Norm, Packed, Step
from baton.models.config import SLIDING, ModelConfig
from baton.models.decoder import wanted_rows
from baton.models.kv_scales import HeadScales
from baton.models.norms import block_norm, rms_norm
from baton.models.projection import Projection
from baton.models.rope import Rope
from baton.models.shard import Shard, unzipped
from baton.models.weights import Rows, Weights


@dataclass(frozen=True)
class SelfAttention:
    qkv: Projection  # perhaps after a gate for the attended values
    attention: Attention
    out: Packed
    shard: Shard
    post_norm: Norm | None = None

    def __call__(self, step: Step, x: Tensor, pools: Sequence[KvPool], *, last: bool) -> Tensor:
        *gates, qkv = self.qkv(step, x)
        attended = step.attention(qkv, self.attention, pools[self.attention.group])
        for gate in gates:
            attended = step.gate(attended, gate, "sigmoid")
        attended, x = wanted_rows(step, last, attended, x)
        return self.shard.add_product(step, attended, self.out, x, post_norm=self.post_norm)


def self_attention(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    *,
    qkv_bias: bool,
    out_bias: bool,
    qk_norm: bool = False,
    scale: float | None = None,
    window_rope: Rope | None = None,
    gated: bool = False,
    post_norm: str | None = None,
) -> SelfAttention:
    """With `gated`, each head of `q_proj` is a query and then a gate."""
    name = f"model.layers.{layer}.self_attn"
    width, shard = config.head_dim, weights.shard
    q = shard.heads(config.num_attention_heads, width)
    kv = shard.heads(config.num_key_value_heads, width)
    q_rows: Rows = q
    if gated:
        queries, gates = unzipped(shard.heads(config.num_attention_heads, 2 * width), [width] * 2)
        q_rows = gates + queries
    projections = {f"{name}.q_proj": q_rows, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
    sliding = layer in config.layers_of(SLIDING)
    place = config.place("window" if sliding else "full", layer)
    rope = window_rope if sliding and window_rope else None
    rotated = (rope or config.rope_parameters).width(width)
    scales = HeadScales(config, layer, qkv_bias, qk_norm, gated, rotated)
    return SelfAttention(
        qkv=Projection(
            block_norm(config, weights, layer),
            weights.linear(projections, config.hidden_size, bias=qkv_bias),
            [len(q.part)] * gated + [len(q.part) + 2 * len(kv.part)],
        ),
        attention=Attention(
            group=place.group,
            layer=place.layer,
            heads=len(q.part) // width,
            kv_heads=len(kv.part) // width,
            head_dim=width,
            scale=width**-0.5 if scale is None else scale,
            rope=weights.rope(rope) if rope else weights.rope(),
            q_norm=rms_norm(config, weights, f"{name}.q_norm", width) if qk_norm else None,
            k_norm=rms_norm(config, weights, f"{name}.k_norm", width) if qk_norm else None,
            window=config.sliding_window if sliding else None,
            scales=scales.load(weights),
        ),
        out=weights.linear({f"{name}.o_proj": config.hidden_size}, q, bias=out_bias),
        shard=shard,
        post_norm=block_norm(config, weights, layer, post_norm) if post_norm else None,
    )
