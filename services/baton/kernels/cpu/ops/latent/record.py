"""Records the operations on latent rows. `Ops` documents what each one computes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from baton.cache.indexer_format import IndexerCodec
from baton.cache.spec import DTYPE_BYTES
from baton.kernels.cpu.abi import Rows
from baton.kernels.cpu.ops.hisparse import record as hisparse
from baton.kernels.cpu.ops.hisparse.pool import unwrap_pool
from baton.kernels.cpu.ops.latent import args
from baton.kernels.cpu.ops.latent.args import CHUNK, LatentCacheArgs
from baton.kernels.cpu.ops.rowwise.record import rope_args
from baton.kernels.cpu.runtime.inputs import UNLIMITED
from baton.kernels.cpu.runtime.memory import round_up
from baton.kernels.cpu.runtime.pool import RowPool
from baton.kernels.cpu.runtime.tape import Tape
from baton.kernels.interface import KVPool, LatentSource
from baton.kernels.params import CacheLayer, CompressorParams, IndexerParams, LatentAttentionParams

_LOG2_E = math.log2(math.e)
_PARTIALS_PER_THREAD = 8


@dataclass(frozen=True)
class CpuSelection:
    """The cached rows that an indexer selected for each row of the batch."""

    rows: Tensor  # [rows, top_k] int32, ascending; a shorter context fills only the front
    tokens_per_row: int  # of the KV cache group in which they were selected


def write_cache(tape: Tape, x: Tensor, cache_layer: CacheLayer, pool: KVPool) -> None:
    cache = _cache_args(tape, cache_layer, pool, lookback=0)
    tape.check_shape(x, cache.width)
    if cache.tokens_per_row != 1:
        raise ValueError(f"cannot write a row per token to {cache_layer}, which is compressed")
    workspaces = tape.workspaces(args.LatentWriteWorkspace, addresses=1, row=cache.width)
    tape.append(args.WriteLatentArgs(**_base(tape, cache), x=Rows.of(x), workspaces=workspaces))


def compress_kv(tape: Tape, layer: CompressorParams, source: KVPool, target: KVPool) -> None:
    compressed = _cache_args(tape, layer.target, target)
    size, num_gates = compressed.tokens_per_row, compressed.width * (1 + layer.overlap)
    raw = _cache_args(tape, layer.source, source, lookback=size * layer.overlap, alignment=size)
    if (raw.width, raw.tokens_per_row) != (2 * num_gates, 1) or raw.codec or raw.indexer_codec:
        raise ValueError(f"cannot compress rows of {raw.width} into rows of {compressed.width}")
    row_size = num_gates + tape.target.panel_width
    op = args.CompressArgs(
        **_base(tape, raw),
        target=tape.struct_address(compressed),
        overlap=layer.overlap,
        bias=tape.parameter(layer.bias, size, num_gates),
        norm=tape.rms_norm_args(layer.norm, compressed.width),
        rope=rope_args(tape, layer.rotary, compressed.width),
        workspaces=tape.workspaces(args.LatentWriteWorkspace, addresses=2 * size, row=row_size),
    )
    tape.append(op)


def indexer_topk(
    tape: Tape, q: Tensor, weights: Tensor, layer: IndexerParams, pool: KVPool
) -> CpuSelection:
    keys = _cache_args(tape, layer.key_cache, pool)
    tape.check_shape(weights, layer.num_heads)
    if keys.codec:
        raise ValueError("an indexer's keys cannot have a format of KV")
    if layer.top_k < 1:
        raise ValueError(f"an indexer must select at least one row, not {layer.top_k}")
    top_k = min(layer.top_k, max(1, tape.inputs.context_length // keys.tokens_per_row))
    out, capacity = tape.activation(tape.inputs.num_rows, top_k, torch.int32), 2 * top_k + CHUNK
    max_splits, min_rows = 4 * tape.num_threads, max(top_k, 2 * CHUNK)
    if keys.indexer_codec:
        q = _quantize_queries(tape, q, layer.num_heads, top_k, keys)
    read = _read_args(tape, q, layer.num_heads, [keys], max_splits, min_rows)
    partials = tape.workspaces(
        args.TopKCandidates, count=read.num_partials, size=1, scores=capacity, rows=capacity
    )
    columns = round_up(layer.num_heads, tape.target.panel_width)
    scans = tape.workspaces(
        args.IndexerWorkspace,
        head_weights=columns,
        sums=CHUNK * tape.target.isa.lanes,
        key_scales=CHUNK,
        ranks=CHUNK,
        query_words=columns * read.depth // 4,
        dot_offsets=columns,
        key_bytes=tape.target.isa.tile_rows * 4 * args.FP4_BLOCK,
    )
    op = args.IndexerArgs(
        **vars(read),
        partials=partials,
        scans=scans,
        head_weights=Rows.of(weights),
        top_k=top_k,
        out=Rows.of(out),
    )
    tape.append(op, args.MergeIndexerArgs(**vars(op)))
    return CpuSelection(out, keys.tokens_per_row)


def latent_attention(
    tape: Tape, q: Tensor, layer: LatentAttentionParams, sources: Sequence[LatentSource]
) -> Tensor:
    caches, heads = [_source_args(tape, q, layer, source) for source in sources], layer.num_heads
    if any(not layer.value_dim <= cache.width == caches[0].width for cache in caches):
        raise ValueError(f"all sources must have the same width, of at least {layer.value_dim}")
    if any(cache.indexer_codec for cache in caches):
        raise ValueError("attention cannot read an indexer's quantized keys")
    codec, *others = {unwrap_pool(source.pool)[0].group.kv_codec for source in sources}
    if others or (codec and layer.value_dim % (codec.rotation_size or 1)):
        raise ValueError("all sources must have one codec, whose rotation size divides value_dim")
    out = tape.activation(tape.inputs.num_rows, heads * layer.value_dim)
    read = _read_args(tape, q, heads, caches, max_splits=tape.num_threads, min_rows=CHUNK // 2)
    sizes = {"out": out.shape[1], "max_scores": heads, "denominators": heads}
    op = args.LatentAttentionArgs(
        **vars(read),
        partials=tape.workspaces(args.PartialAttention, count=read.num_partials, **sizes),
        value_dim=layer.value_dim,
        scale=layer.scale * _LOG2_E,
        sinks=tape.parameter(None if layer.sinks is None else layer.sinks * _LOG2_E, heads),
        out=Rows.of(out),
    )
    tape.append(op, args.MergeLatentAttentionArgs(**vars(op)))
    return out


def _quantize_queries(
    tape: Tape, q: Tensor, num_heads: int, top_k: int, keys: LatentCacheArgs
) -> Tensor:
    tape.check_shape(q, num_heads * keys.width)
    out = tape.activation_like(q)
    op = args.QuantizeQueriesArgs(
        **_base(tape, keys),
        q=Rows.of(q),
        num_heads=num_heads,
        top_k=top_k,
        out=Rows.of(out),
        workspaces=tape.workspaces(args.LatentWriteWorkspace, addresses=1, row=keys.width),
    )
    tape.append(op)
    return out


def _indexer_codec_address(tape: Tape, codec: IndexerCodec) -> int:
    def pack() -> int:
        doubled = torch.tensor(args.FP4_DOUBLED)
        factors = 8 / 2 ** torch.arange(args.FP4_TABLES)[:, None]
        tables = (torch.cat([doubled, -doubled]) * factors).round() + args.FP4_KEY_OFFSET
        fields = args.IndexerCodecArgs(
            rotation_size=codec.num_features,
            signs=tape.address(torch.ones(codec.num_features)),
            is_fp4=codec.is_fp4,
            mantissa_bits=codec.mantissa_bits,
            min_normal=codec.min_normal,
            inverse_max_value=1 / codec.max_value,
            min_block_max=codec.min_block_max,
            block_size=codec.block_size,
            code_bytes=codec.code_bytes,
            tables=tape.address(tables.to(torch.uint8)),
        )
        return tape.struct_address(fields)

    return tape.shared(codec, pack)


def _source_args(
    tape: Tape, q: Tensor, layer: LatentAttentionParams, source: LatentSource
) -> LatentCacheArgs:
    """Describes the rows of one source. For a HiSparse pool, it first records the swap-in."""
    cache_layer, selection, hot = source.cache_layer, source.selection, unwrap_pool(source.pool)[1]
    if selection is None:
        window = min(source.sliding_window or UNLIMITED, UNLIMITED)
        if window < 1:
            raise ValueError(f"a sliding window must have at least one row, not {window}")
        cache = _cache_args(tape, cache_layer, source.pool, lookback=window - 1)
        if hot:
            pages = hisparse.select_pages(tape, cache_layer, hot, q, layer.num_heads, layer.scale)
            cache = replace(
                cache, block_table=hisparse.swap_in(tape, cache_layer, hot, pages).address
            )
        return replace(cache, max_visible=window)
    cache = _cache_args(tape, cache_layer, source.pool)
    if selection.tokens_per_row != cache.tokens_per_row:
        raise ValueError(f"the selection and {cache_layer} have different compression ratios")
    if hot:
        table = hisparse.swap_in(tape, cache_layer, hot, selection.rows)
        cache = replace(cache, hot_buffers=table.buffers.ctypes.data, hot_table=table.address)
        cache = replace(cache, hot_memory=hot.item_layout(cache_layer.layer_index).hot_memory)
    return replace(cache, max_visible=selection.rows.shape[1], selection=Rows.of(selection.rows))


def _cache_args(
    tape: Tape, layer: CacheLayer, any_pool: KVPool, lookback: int = UNLIMITED, alignment: int = 1
) -> LatentCacheArgs:
    """Describes all rows of one layer. `BlockTableInput.require_lookback` explains the last two."""
    pool = unwrap_pool(any_pool)[0]
    assert isinstance(pool, RowPool)
    group = pool.group
    if (
        (group.num_heads, len(group.parts)) != (1, 1)
        or group.dtype not in ("float32", "uint8", tape.target.dtype)
        or group.spec.is_recurrent
        or not 0 <= layer.layer_index < group.num_layers
    ):
        raise ValueError(f"KV cache group {group.name} has no latent rows for {layer}")
    table = tape.inputs.block_table(layer.kv_group, pool)
    table.require_lookback(lookback if group.tokens_per_row == 1 else UNLIMITED, alignment)
    return LatentCacheArgs(
        block_table=table.address,
        memory=pool.page_layout(layer.layer_index).start,
        page_bytes=group.page_bytes,
        page_rows=group.page_rows,
        vector_bytes=group.width * DTYPE_BYTES[group.dtype],
        width=group.num_features,
        is_float32=group.dtype == "float32",
        codec=pool.codec_address,
        indexer_codec=_indexer_codec_address(tape, codec) if (codec := group.indexer_codec) else 0,
        tokens_per_row=group.tokens_per_row,
        max_visible=UNLIMITED,
    )


def _base(tape: Tape, *caches: LatentCacheArgs) -> dict[str, Any]:
    """Returns the fields of `LatentArgs`, by name."""
    count, spans = tape.inputs.num_rows.address, tape.inputs.spans()
    return vars(args.LatentArgs(num_rows=count, spans=spans, caches=tape.struct_address(*caches)))


def _read_args(
    tape: Tape, q: Tensor, heads: int, caches: list[LatentCacheArgs], max_splits: int, min_rows: int
) -> args.LatentReadArgs:
    tape.check_shape(q, heads * caches[0].width)
    depth = round_up(caches[0].width, tape.target.isa.lanes * 4 // tape.operand_dtype.itemsize)
    columns = round_up(heads, tape.target.panel_width)
    # An odd number of cache lines spreads rows over the cache sets. It leaves room for a last tile.
    pitch = (depth // 16 + 1 | 1) * 16
    workspaces = tape.workspaces(
        args.LatentReadWorkspace,
        addresses=2 * CHUNK,
        queries=columns * depth,
        keys=CHUNK * pitch,
        scores=columns * CHUNK,
        rotated_queries=heads * depth,
        values=CHUNK * pitch,
        probs=columns * CHUNK,
        max_scores=columns,
        denominators=columns,
        rescales=columns,
        acc=columns * pitch,
    )
    return args.LatentReadArgs(
        **_base(tape, *caches),
        num_caches=len(caches),
        num_partials=_PARTIALS_PER_THREAD * tape.num_threads,
        max_splits=max_splits,
        min_split_rows=min_rows,
        workspaces=workspaces,
        num_heads=heads,
        depth=depth,
        pitch=pitch,
        q=Rows.of(q),
    )
