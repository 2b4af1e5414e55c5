"""Multi-head latent attention (MLA), and DeepSeek sparse attention (DSA), which adds an indexer.

The cache holds only the latent and one RoPE key for each token. `Ops.mla` gets the matrices
that expand a latent into each head's keys and values. It usually applies them to the queries and to
the attention output instead, which is the absorbed form.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from baton.cache.spec import FullAttentionSpec
from baton.kernels import params
from baton.kernels.interface import IndexerSelection, LatentSource, MLAParams, Ops, PackedWeight
from baton.kernels.params import CacheLayer, IndexerParams, NormParams, RopeParams
from baton.models.config import ModelConfig
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.decoder import ForwardState, keep_logits_rows
from baton.models.layers.norms import load_block_norm
from baton.models.layers.projection import FusedProjection
from baton.models.layers.rope import YarnRope
from baton.models.loading.weights import Weights
from baton.models.quantization.kv_scales import latent_kv_scale, maybe_scale
from baton.models.shard import OutAxis, Shard, local_size, split_head_ranges

_INDEXER_EPS = 1e-6  # of the indexer's key norm, whatever `rms_norm_eps` is


@dataclass(frozen=True)
class MLAShape:
    """The sizes of MLA. The config's `head_dim` is the RoPE part of a query or a key."""

    q_lora_rank: int | None  # None if the queries are projected in one step
    kv_lora_rank: int
    nope_dim: int  # the part of a query or a key without RoPE
    value_dim: int
    interleaved: bool  # RoPE pairs adjacent features
    norm_eps: float  # of the norms of the latent and of the low-rank query

    def kv_group(self, config: ModelConfig) -> KVGroupSpec:
        layers, width = range(config.num_hidden_layers), self.kv_lora_rank + config.head_dim
        spec = KVGroupSpec("latent", FullAttentionSpec(), layers, 1, width, ("latent",), is_kv=True)
        return replace(spec, value_dim=self.kv_lora_rank)


@dataclass(frozen=True)
class IndexerShape:
    """The sizes of DSA's indexer, which selects the `top_k` tokens that each query attends to."""

    layers: Sequence[int]  # the layers with an indexer; the others reuse the latest selection
    num_heads: int
    head_dim: int
    top_k: int
    interleaved: bool  # RoPE pairs adjacent features

    def kv_group(self) -> KVGroupSpec:
        shape = self.layers, 1, self.head_dim, ("key",)
        return KVGroupSpec("index", FullAttentionSpec(), *shape, is_indexer=True)


@dataclass(frozen=True)
class _Indexer:
    """One layer's indexer. It is replicated, so that every rank selects the same tokens."""

    config: IndexerParams
    k_norm: NormParams
    k_norm_bias: Tensor
    rope: RopeParams

    def __call__(
        self, ops: Ops, k: Tensor, head_weights: Tensor, q: Tensor, pools: ForwardState
    ) -> IndexerSelection:
        pool = pools[self.config.key_cache.kv_group]
        k = ops.apply_rope(ops.layer_norm(k, self.k_norm, self.k_norm_bias), self.rope)
        ops.write_cache(k, self.config.key_cache, pool)
        return ops.indexer_topk(ops.apply_rope(q, self.rope), head_weights, self.config, pool)


@dataclass(frozen=True)
class MLAAttention:
    """An MLA block, from the input norm to the residual addition."""

    # Its outputs are the latent, the RoPE key, the indexer's key and head weights if it has one,
    # and then either the low-rank query or the queries' NoPE and RoPE parts.
    down_proj: FusedProjection
    # Expands a low-rank query into the NoPE part, the RoPE part and the indexer's queries.
    q_up_proj: FusedProjection | None
    latent_norm: NormParams
    rope: RopeParams
    indexer: _Indexer | None
    cache_layer: CacheLayer
    mla: MLAParams
    o_proj: PackedWeight
    shard: Shard

    def __call__(self, ops: Ops, x: Tensor, pools: ForwardState, *, is_last: bool) -> Tensor:
        latent, k_rope, *rest = self.down_proj(ops, x)
        if self.q_up_proj:
            rest[-1:] = self.q_up_proj(ops, rest[-1])
        if self.indexer:
            index_k, index_weights, *rest, index_q = rest
            pools.selection = self.indexer(ops, index_k, index_weights, index_q, pools)
        q_nope, q_rope = rest
        pool = pools[self.cache_layer.kv_group]
        kv = ops.concat([ops.rms_norm(latent, self.latent_norm), ops.apply_rope(k_rope, self.rope)])
        ops.write_cache(maybe_scale(ops, kv, 1 / self.mla.kv_scale), self.cache_layer, pool)
        source = LatentSource(self.cache_layer, pool, selection=pools.selection)
        q_rope = ops.apply_rope(q_rope, self.rope)
        y = ops.mla(q_nope, q_rope, self.mla, source, only_logits_rows=is_last)
        (x,) = keep_logits_rows(ops, is_last, x)
        return self.shard.row_parallel_linear(ops, y, self.o_proj, x)


def build_mla(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    shape: MLAShape,
    index: IndexerShape | None = None,
) -> MLAAttention:
    """Loads one layer's MLA block. With `index`, it attends only to the selected tokens."""
    name, shard = f"{config.layer_name(layer)}.self_attn", weights.shard
    num_heads, nope_dim, rope_dim = config.num_attention_heads, shape.nope_dim, config.head_dim
    local_heads = num_heads // shard.tp_size
    index = index if index and layer in index.layers else None
    down_proj, q_up_proj = _load_projections(config, weights, layer, shape, index)
    w_uk, w_uv = weights.per_head(
        f"{name}.kv_b_proj",
        shard.split_heads(num_heads, nope_dim + shape.value_dim),
        shape.kv_lora_rank,
        lambda matrix: matrix.reshape(local_heads, -1, shape.kv_lora_rank)[:, :nope_dim].mT,
        lambda matrix: matrix.reshape(local_heads, -1, shape.kv_lora_rank)[:, nope_dim:],
    )
    scale = (nope_dim + rope_dim) ** -0.5
    if isinstance(rope := config.rope_parameters, YarnRope):
        scale *= rope.get_mscale(rope.mscale_all_dim) ** 2
    o_rows = {f"{name}.o_proj": config.hidden_size}
    values = shard.split_heads(num_heads, shape.value_dim)
    attention = params.LatentAttentionParams(local_heads, shape.kv_lora_rank, scale)
    return MLAAttention(
        down_proj=down_proj,
        q_up_proj=q_up_proj,
        latent_norm=_load_norm(
            weights, f"{name}.kv_a_layernorm", shape.kv_lora_rank, shape.norm_eps
        ),
        rope=RopeParams(weights.rope(), rope_dim, interleaved=shape.interleaved),
        indexer=_load_indexer(config, weights, layer, index) if index else None,
        cache_layer=config.cache_layer("latent", layer),
        mla=MLAParams(attention, w_uk, w_uv, latent_kv_scale(config, weights, layer)),
        o_proj=weights.linear(o_rows, values, bias=config.attention_bias),
        shard=shard,
    )


def _load_projections(
    config: ModelConfig, weights: Weights, layer: int, shape: MLAShape, index: IndexerShape | None
) -> tuple[FusedProjection, FusedProjection | None]:
    """Loads `MLAAttention.down_proj` and `MLAAttention.q_up_proj`."""
    name, parts = f"{config.layer_name(layer)}.self_attn", [shape.nope_dim, config.head_dim]
    queries = weights.shard.split_heads(config.num_attention_heads, sum(parts))
    q_nope, q_rope = split_head_ranges(queries, parts)
    q_widths = [local_size(q_nope), local_size(q_rope)]
    rows: dict[str, OutAxis] = {f"{name}.kv_a_proj_with_mqa": shape.kv_lora_rank + config.head_dim}
    widths, biased = [shape.kv_lora_rank, config.head_dim], [*rows, f"{name}.q_a_proj"]
    q_rows: dict[str, OutAxis] = {f"{name}.q_b_proj": q_nope + q_rope}
    q_up_proj = None
    if index:
        rows[f"{name}.indexer.wk"] = index.head_dim
        rows[f"{name}.indexer.weights_proj"] = index.num_heads
        widths += [index.head_dim, index.num_heads]
        q_rows[f"{name}.indexer.wq_b"] = index.num_heads * index.head_dim
        q_widths.append(index.num_heads * index.head_dim)
    if shape.q_lora_rank:
        rows[f"{name}.q_a_proj"] = shape.q_lora_rank
        widths.append(shape.q_lora_rank)
        q_norm = _load_norm(weights, f"{name}.q_a_layernorm", shape.q_lora_rank, shape.norm_eps)
        q_up_proj = FusedProjection(q_norm, weights.linear(q_rows, shape.q_lora_rank), q_widths)
    else:
        rows[f"{name}.q_proj"] = q_nope + q_rope
        widths += q_widths
    matrix = weights.linear(rows, config.hidden_size, bias=config.attention_bias and biased)
    return FusedProjection(load_block_norm(config, weights, layer), matrix, widths), q_up_proj


def _load_indexer(
    config: ModelConfig, weights: Weights, layer: int, shape: IndexerShape
) -> _Indexer:
    # transformers also scales the scores by positive constants, which cannot change the top-k.
    name = f"{config.layer_name(layer)}.self_attn.indexer.k_norm"
    return _Indexer(
        config=IndexerParams(config.cache_layer("index", layer), shape.num_heads, shape.top_k),
        k_norm=_load_norm(weights, name, shape.head_dim, _INDEXER_EPS),
        k_norm_bias=weights.parameter(f"{name}.bias", shape.head_dim),
        rope=RopeParams(weights.rope(), shape.head_dim, interleaved=shape.interleaved),
    )


def _load_norm(weights: Weights, name: str, size: int, eps: float) -> NormParams:
    return replace(weights.norm(name, size), eps=eps)
