"""DeepSeek V4's attention, over a sliding window and over compressed blocks of earlier tokens.

Every layer attends to a short window. Most layers also compress each block of tokens into one
cache row. In compressed sparse attention (CSA) an indexer selects the top-k of those rows, and in
heavily compressed attention (HCA) the blocks are much longer and all rows are read. A cache row
serves as both key and value for all heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from baton.cache.spec import FullAttentionSpec, OpenBlockSpec, SlidingWindowSpec
from baton.kernels import params
from baton.kernels.interface import KVPool, LatentSource, Ops, PackedWeight
from baton.kernels.params import CacheLayer, NormParams, RopeParams
from baton.models.config import ModelConfig
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.norms import load_block_norm, scale_norm
from baton.models.layers.projection import FusedProjection
from baton.models.layers.rope import RopeConfig
from baton.models.loading.weights import Weights
from baton.models.quantization.kv_scales import latent_kv_scale, maybe_scale
from baton.models.shard import OutAxis, Shard, ShardRange, local_size


@dataclass(frozen=True)
class CompressionShape:
    """A compressor, which turns every `ratio` tokens into one cache row of `width` features."""

    name: str  # of the KV cache group that holds the compressed rows
    layers: Sequence[int]
    ratio: int
    width: int
    overlap: bool  # a row also draws on the previous block
    is_kv: bool = True  # False for the indexer's keys

    @property
    def gate_width(self) -> int:
        return (1 + self.overlap) * self.width

    def kv_groups(self) -> list[KVGroupSpec]:
        """Returns the groups for the compressed rows and for the inputs of the unfinished block."""
        name, layers = self.name, self.layers
        blocks = KVGroupSpec(name, FullAttentionSpec(), layers, 1, self.width, ("latent",))
        open_block = OpenBlockSpec(self.ratio, int(self.overlap))
        return [
            replace(blocks, tokens_per_row=self.ratio, is_kv=self.is_kv, is_indexer=not self.is_kv),
            KVGroupSpec(f"{name}_open", open_block, layers, 1, 2 * self.gate_width, ("raw",)),
        ]


@dataclass(frozen=True)
class CompressedAttentionShape:
    """The sizes of a model's compressed attention, over all ranks."""

    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    sparse: CompressionShape  # the KV of CSA layers
    index: CompressionShape  # the indexer's keys in CSA layers
    heavy: CompressionShape  # the KV of HCA layers
    num_index_heads: int
    top_k: int
    window_rope: RopeConfig  # for the layers that have only a sliding window

    def kv_groups(self, config: ModelConfig) -> list[KVGroupSpec]:
        spec = SlidingWindowSpec(config.sliding_window or 1)
        layers = range(config.num_hidden_layers)
        window = KVGroupSpec("window", spec, layers, 1, config.head_dim, ("latent",), is_kv=True)
        blocks, open_block = self.sparse.kv_groups()
        sparse = replace(blocks, top_k=self.top_k)
        return [window, sparse, open_block, *self.index.kv_groups(), *self.heavy.kv_groups()]


@dataclass(frozen=True)
class CompressedAttention:
    """One layer's attention, in two calls so that hyper-connections can drop rows between them."""

    # Its outputs are the low-rank query, the window's KV, each compressor's input, and the
    # indexer's head weights.
    down_proj: FusedProjection
    q_up_proj: FusedProjection  # its outputs are the attention's queries and the indexer's
    q_norm: NormParams
    kv_norm: NormParams
    rope: RopeParams
    window_cache: CacheLayer
    sliding_window: int | None
    compressors: Sequence[params.CompressorParams]  # for the KV, and then for the indexer's keys
    indexer: params.IndexerParams | None
    attention: params.LatentAttentionParams
    o_a_proj: PackedWeight
    o_b_proj: PackedWeight
    shard: Shard
    # Cached rows are divided by this and queries multiplied by it, through their norms' weights.
    kv_scale: float

    def attend(self, ops: Ops, x: Tensor, pools: Sequence[KVPool]) -> Tensor:
        """Writes the batch's KV, and returns the attention output of this rank's heads."""
        q_low_rank, kv, *rest = self.down_proj(ops, x)
        q, *index_q = self.q_up_proj(ops, q_low_rank)
        pool = pools[self.window_cache.kv_group]
        kv = ops.apply_rope(ops.rms_norm(kv, self.kv_norm), self.rope)
        ops.write_cache(kv, self.window_cache, pool)
        for compressor, inputs in zip(self.compressors, rest, strict=False):
            open_block_pool = pools[compressor.source.kv_group]
            ops.write_cache(inputs, compressor.source, open_block_pool)
            ops.compress_kv(compressor, open_block_pool, pools[compressor.target.kv_group])
        sources = [LatentSource(self.window_cache, pool, sliding_window=self.sliding_window)]
        top_k = None
        if indexer := self.indexer:
            query = ops.apply_rope(index_q[0], self.compressors[1].rotary)
            top_k = ops.indexer_topk(query, rest[-1], indexer, pools[indexer.key_cache.kv_group])
        if self.compressors:
            blocks = self.compressors[0].target
            sources.append(LatentSource(blocks, pools[blocks.kv_group], selection=top_k))
        q = ops.apply_rope(ops.rms_norm(q, self.q_norm, heads=self.attention.num_heads), self.rope)
        y = maybe_scale(ops, ops.latent_attention(q, self.attention, sources), self.kv_scale)
        # The values are the rotated keys. Undoing the query's rotation leaves relative positions.
        return ops.apply_rope(y, replace(self.rope, inverse=True))

    def project_output(self, ops: Ops, y: Tensor) -> Tensor:
        """Applies the low-rank output projection to the result of `attend`."""
        low_rank = ops.per_head_linear(y, self.o_a_proj)
        return self.shard.row_parallel_linear(ops, low_rank, self.o_b_proj, None)


def build_compressed_attention(
    config: ModelConfig, weights: Weights, layer: int, shape: CompressedAttentionShape
) -> CompressedAttention:
    """Loads one layer's attention block, with the compressors and the indexer that it has."""
    name, shard = f"{config.layer_name(layer)}.self_attn", weights.shard
    num_heads, head_dim = config.num_attention_heads, config.head_dim
    modules = f"{name}.compressor", f"{name}.compressor.indexer", f"{name}.compressor"
    candidates = zip(modules, [shape.sparse, shape.index, shape.heavy], strict=True)
    compressions = {module: kind for module, kind in candidates if layer in kind.layers}
    rope = config.rope_parameters if compressions else shape.window_rope
    kv_scale = latent_kv_scale(config, weights, layer)

    def rope_params(width: int) -> RopeParams:
        """RoPE applies to the last features of a head of this width."""
        offset = width - rope.rotary_dim(head_dim)
        return RopeParams(weights.rope(rope), width, offset, interleaved=True)

    rows = {f"{name}.q_a_proj": shape.q_lora_rank, f"{name}.kv_proj": head_dim}
    widths, compressors, indexer = [shape.q_lora_rank, head_dim], [], None
    q_rows: dict[str, OutAxis] = {f"{name}.q_b_proj": shard.split_heads(num_heads, head_dim)}
    for module, kind in compressions.items():
        rows |= {f"{module}.kv_proj": kind.gate_width, f"{module}.gate_proj": kind.gate_width}
        widths.append(2 * kind.gate_width)
        norm = weights.norm(f"{module}.kv_norm", kind.width)
        compressor = params.CompressorParams(
            source=config.cache_layer(f"{kind.name}_open", layer),
            target=config.cache_layer(kind.name, layer),
            overlap=kind.overlap,
            bias=weights.parameter(f"{module}.position_bias", kind.ratio, kind.gate_width),
            norm=scale_norm(norm, 1 / kv_scale) if kind.is_kv else norm,
            rotary=rope_params(kind.width),
        )
        compressors.append(compressor)
        if kind is shape.index:
            rows[f"{module}.scorer.weights_proj"] = shape.num_index_heads
            widths.append(shape.num_index_heads)
            q_rows[f"{module}.q_b_proj"] = shape.num_index_heads * kind.width
            indexer = params.IndexerParams(compressor.target, shape.num_index_heads, shape.top_k)
    norm, local_heads = load_block_norm(config, weights, layer), num_heads // shard.tp_size
    q_norm = replace(norm, weight=norm.weight.new_ones(local_heads * head_dim))  # has no weight
    o_a_proj, o_b_proj = _load_output_projection(config, weights, name, shape)
    sinks = weights.parameter(f"{name}.sinks", shard.split_heads(num_heads, 1))
    return CompressedAttention(
        down_proj=FusedProjection(norm, weights.linear(rows, config.hidden_size), widths),
        q_up_proj=FusedProjection(
            weights.norm(f"{name}.q_a_norm", shape.q_lora_rank),
            weights.linear(q_rows, shape.q_lora_rank),
            [local_size(each) for each in q_rows.values()],
        ),
        q_norm=scale_norm(q_norm, kv_scale),
        kv_norm=scale_norm(weights.norm(f"{name}.kv_norm", head_dim), 1 / kv_scale),
        rope=rope_params(head_dim),
        window_cache=config.cache_layer("window", layer),
        sliding_window=config.sliding_window,
        compressors=compressors,
        indexer=indexer,
        attention=params.LatentAttentionParams(local_heads, head_dim, head_dim**-0.5, sinks),
        o_a_proj=o_a_proj,
        o_b_proj=o_b_proj,
        shard=shard,
        kv_scale=kv_scale,
    )


def _load_output_projection(
    config: ModelConfig, weights: Weights, name: str, shape: CompressedAttentionShape
) -> tuple[PackedWeight, PackedWeight]:
    """Loads `o_a_proj`, which has a low-rank matrix for each group of heads, and `o_b_proj`.

    If several ranks share a group of heads, they shard the inputs of its matrix.
    """
    shard, num_groups = weights.shard, shape.o_groups
    low_rank = shard.split_heads(num_groups, shape.o_lora_rank)
    ranks_per_group = max(1, shard.tp_size // num_groups)
    group_width = config.num_attention_heads * config.head_dim // num_groups
    (o_a_proj,) = weights.per_head(
        f"{name}.o_a_proj",
        ShardRange(low_rank.full_size, low_rank.local),  # no two ranks hold the same slice
        Shard(shard.tp_rank % ranks_per_group, ranks_per_group).split(group_width),
        lambda matrix: matrix.reshape(-1, shape.o_lora_rank, matrix.shape[1]),
    )
    return o_a_proj, weights.linear({f"{name}.o_b_proj": config.hidden_size}, low_rank)
