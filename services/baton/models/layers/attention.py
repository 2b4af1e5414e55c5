"""Grouped-query attention (GQA), over the full context or a sliding window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from baton.kernels.interface import KVPool, Ops, PackedWeight
from baton.kernels.params import AttentionParams, NormParams, RopeParams
from baton.models.config import SLIDING_ATTENTION, ModelConfig
from baton.models.layers.decoder import keep_logits_rows
from baton.models.layers.norms import load_block_norm, load_rms_norm, rms_norm_over_ranks
from baton.models.layers.projection import FusedProjection
from baton.models.layers.rope import RopeConfig
from baton.models.loading.weights import Weights
from baton.models.quantization.kv_scales import KVScaleLoader, QKNorm
from baton.models.shard import OutAxis, Shard, ShardRange, split_head_ranges

# Turns the output of the QKV projection into the input of `Ops.attention`.
QKVTransform = Callable[[Ops, Tensor], Tensor]


@dataclass(frozen=True)
class SelfAttention:
    """A GQA block: input norm, QKV projection, attention, output projection and residual."""

    qkv_proj: FusedProjection  # with gated attention, its first output is the gate
    attention: AttentionParams
    o_proj: PackedWeight
    shard: Shard
    post_norm: NormParams | None = None  # applied to the output, before the residual addition
    transforms: Sequence[QKVTransform] = ()

    def __call__(self, ops: Ops, x: Tensor, pools: Sequence[KVPool], *, is_last: bool) -> Tensor:
        return self.forward(ops, x, x, pools, is_last=is_last)

    def forward(
        self, ops: Ops, x: Tensor, residual: Tensor, pools: Sequence[KVPool], *, is_last: bool
    ) -> Tensor:
        *gates, qkv = self.qkv_proj(ops, x)
        for transform in self.transforms:
            qkv = transform(ops, qkv)
        y = ops.attention(qkv, self.attention, pools[self.attention.kv_group])
        for gate in gates:
            y = ops.gate(y, gate, "sigmoid")
        y, x = keep_logits_rows(ops, is_last, y, residual)
        return self.shard.row_parallel_linear(ops, y, self.o_proj, x, post_norm=self.post_norm)


def build_attention(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    *,
    qkv_bias: bool,
    out_bias: bool,
    qk_norm: QKNorm = False,
    scale: float | None = None,
    window_rope: RopeConfig | None = None,
    gated: bool = False,
    post_norm: str | None = None,
    sinks: bool = False,
    k_eq_v: bool = False,
    v_norm: bool = False,
    query_scaling: RopeParams | None = None,
    input_norms: Sequence[str] = (),
) -> SelfAttention:
    """Loads one layer's attention block.

    - `qk_norm` normalizes each head of the queries and keys, or with "all_heads" all together.
    - `scale` is the softmax scale, by default `head_dim ** -0.5`.
    - `window_rope` replaces the config's RoPE in sliding-window layers.
    - With `gated`, each head of `q_proj` holds a query followed by an output gate.
    - `post_norm` names the layer's norm for the block's output, if it has one.
    - With `sinks`, each head has a learned attention sink.
    - With `k_eq_v`, the checkpoint has no `v_proj`, and the output of `k_proj` is also the value.
    - `v_norm` normalizes each head of the values, with no learned weight.
    - `query_scaling` comes from `build_query_scaling`.
    - `input_norms` names norms of the layer that the caller applies, in place of the block's own.
      The block's input is their concatenated outputs.
    """
    name = f"{config.layer_name(layer)}.self_attn"
    num_heads, head_dim, shard = config.num_attention_heads, config.head_dim, weights.shard
    q = shard.split_heads(num_heads, head_dim)
    kv = shard.split_heads(config.num_key_value_heads, head_dim)
    q_width, kv_width = len(q.local), len(kv.local)
    rows: dict[str, OutAxis] = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
    widths = [q_width + 2 * kv_width]
    transforms: list[QKVTransform] = []
    if gated:
        both = shard.split_heads(num_heads, 2 * head_dim)
        queries, gates = split_head_ranges(both, [head_dim, head_dim])
        rows[f"{name}.q_proj"] = gates + queries
        widths.insert(0, q_width)
    if k_eq_v:
        del rows[f"{name}.v_proj"]
        widths[-1] -= kv_width
        transforms.append(partial(_repeat_keys, [q_width, kv_width]))
    if qk_norm == "all_heads":
        q_norm = _load_all_heads_norm(config, weights, f"{name}.q_norm", q)
        k_norm = _load_all_heads_norm(config, weights, f"{name}.k_norm", kv)
        transforms.append(partial(_normalize_all_heads, shard, q_norm, k_norm, q_width, kv_width))
    if query_scaling:
        transforms.append(partial(_scale_queries, query_scaling, [q_width, 2 * kv_width]))

    sliding = layer in config.layers_of_type(SLIDING_ATTENTION)
    cache_layer = config.cache_layer("window" if sliding else "full", layer)
    rope = window_rope if sliding else None
    rotary_dim = (rope or config.rope_parameters).rotary_dim(head_dim)
    per_head = qk_norm is True
    norm_names = input_norms or ["input_layernorm"]
    kv_scales = KVScaleLoader(config, layer, qkv_bias, qk_norm, gated, rotary_dim, norm_names)
    cos_sin_cache = weights.rope(rope, head_dim)
    ones = cos_sin_cache.new_ones(head_dim)
    heads = shard.split_heads(num_heads, 1)
    return SelfAttention(
        qkv_proj=FusedProjection(
            None if input_norms else load_block_norm(config, weights, layer),
            weights.linear(rows, len(norm_names) * config.hidden_size, bias=qkv_bias),
            widths,
        ),
        attention=AttentionParams(
            kv_group=cache_layer.kv_group,
            layer_index=cache_layer.layer_index,
            num_heads=q_width // head_dim,
            num_kv_heads=kv_width // head_dim,
            head_dim=head_dim,
            scale=head_dim**-0.5 if scale is None else scale,
            cos_sin_cache=cos_sin_cache,
            q_norm=load_rms_norm(config, weights, f"{name}.q_norm", head_dim) if per_head else None,
            k_norm=load_rms_norm(config, weights, f"{name}.k_norm", head_dim) if per_head else None,
            sliding_window=config.sliding_window if sliding else None,
            kv_scales=kv_scales.load(weights),
            v_norm=NormParams(ones, config.rms_norm_eps) if v_norm else None,
            sinks=weights.parameter(f"{name}.sinks", heads) if sinks else None,
        ),
        o_proj=weights.linear({f"{name}.o_proj": config.hidden_size}, q, bias=out_bias),
        shard=shard,
        post_norm=load_block_norm(config, weights, layer, post_norm) if post_norm else None,
        transforms=transforms,
    )


def build_shared_kv_attention(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    source: SelfAttention,
    *,
    bias: bool,
    post_norm: str,
) -> SelfAttention:
    """Loads a block that has only normalized queries, and attends to an earlier block's KV."""
    name, head_dim = f"{config.layer_name(layer)}.self_attn", source.attention.head_dim
    q = weights.shard.split_heads(config.num_attention_heads, head_dim)
    q_norm = load_rms_norm(config, weights, f"{name}.q_norm", head_dim)
    return SelfAttention(
        qkv_proj=FusedProjection(
            load_block_norm(config, weights, layer),
            weights.linear({f"{name}.q_proj": q}, config.hidden_size, bias=bias),
            [len(q.local)],
        ),
        attention=replace(
            source.attention, q_norm=q_norm, k_norm=None, v_norm=None, writes_kv=False
        ),
        o_proj=weights.linear({f"{name}.o_proj": config.hidden_size}, q, bias=bias),
        shard=weights.shard,
        post_norm=load_block_norm(config, weights, layer, post_norm),
    )


def build_query_scaling(weights: Weights, beta: float, period: int) -> RopeParams | None:
    """Returns Llama 4's query scale, `1 + beta * log(1 + position // period)`, for all layers.

    The scale takes the form of a rotary embedding whose cosines are the scale and whose sines are
    zero. The result is None if the scale is 1 throughout the worker's context.
    """
    table = weights.rope()
    if not beta or len(table) <= period:
        return None
    scales = 1 + beta * torch.log1p((torch.arange(len(table)) // period).float())
    return RopeParams(torch.stack([scales, torch.zeros_like(scales)], 1).to(table.device), 2)


def _load_all_heads_norm(
    config: ModelConfig, weights: Weights, name: str, rows: ShardRange
) -> NormParams:
    """Loads this rank's part of a norm over all heads, for `rms_norm_over_ranks`."""
    norm = load_rms_norm(config, weights, name, rows.full_size)
    local = norm.weight[rows.local.start : rows.local.stop]
    return replace(norm, weight=local.repeat(weights.shard.tp_size))


def _normalize_all_heads(
    shard: Shard,
    q_norm: NormParams,
    k_norm: NormParams,
    q_width: int,
    kv_width: int,
    ops: Ops,
    qkv: Tensor,
) -> Tensor:
    # Replicated KV heads all have the same number of copies, which leaves the mean square as it is.
    q, k, v = ops.split(qkv, [q_width, kv_width, kv_width])
    q, k = rms_norm_over_ranks(ops, shard, q, q_norm), rms_norm_over_ranks(ops, shard, k, k_norm)
    return ops.concat([q, k, v])


def _repeat_keys(widths: Sequence[int], ops: Ops, qk: Tensor) -> Tensor:
    q, k = ops.split(qk, widths)
    return ops.concat([q, k, k])


def _scale_queries(scaling: RopeParams, widths: Sequence[int], ops: Ops, qkv: Tensor) -> Tensor:
    q, kv = ops.split(qkv, widths)
    return ops.concat([ops.apply_rope(q, scaling), kv])
