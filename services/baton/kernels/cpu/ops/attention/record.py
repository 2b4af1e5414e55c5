"""Records attention over keys and values, for an unquantized, quantized or HiSparse pool."""

from dataclasses import replace

from torch import Tensor

from baton.kernels.cpu.abi import Rows
from baton.kernels.cpu.ops.attention import args
from baton.kernels.cpu.ops.attention.args import CHUNK, SEGMENT_ROWS, SLAB
from baton.kernels.cpu.ops.attention.pool import AttentionPool
from baton.kernels.cpu.ops.attention.tasks import AttentionTasks
from baton.kernels.cpu.ops.hisparse import record as hisparse
from baton.kernels.cpu.ops.hisparse.pool import unwrap_pool
from baton.kernels.cpu.ops.quantized_attention import args as quantized
from baton.kernels.cpu.runtime.inputs import UNLIMITED
from baton.kernels.cpu.runtime.tape import Tape
from baton.kernels.interface import KVPool
from baton.kernels.params import AttentionParams, CacheLayer


def attention(tape: Tape, qkv: Tensor, layer: AttentionParams, any_pool: KVPool) -> Tensor:
    """Implements `Ops.attention` as two operations: writing any new KV, and then attending."""
    pool, hot = unwrap_pool(any_pool)  # `hot` is the HiSparse pool, or None without HiSparse
    assert isinstance(pool, AttentionPool)
    inputs, group, scales = tape.inputs, pool.group, layer.kv_scales
    window = min(layer.sliding_window or UNLIMITED, UNLIMITED)
    kv_shape = layer.num_kv_heads, layer.head_dim
    if (
        (*kv_shape, 1) != (group.num_heads, group.num_features, group.tokens_per_row)
        or not 0 <= layer.layer_index < group.num_layers
        or group.spec.is_recurrent
        or window < 1
        or bool(scales) != bool(group.kv_codec)
    ):
        raise ValueError(f"attention layer {layer.layer_index} does not match its KV cache group")
    num_written_heads = 2 * layer.num_kv_heads if layer.writes_kv else 0
    tape.check_shape(qkv, (layer.num_heads + num_written_heads) * layer.head_dim)
    table = inputs.block_table(layer.kv_group, pool)
    table.require_lookback(window - 1)
    tasks = tape.shared(AttentionTasks, lambda: AttentionTasks(inputs, tape.num_threads))
    out = tape.activation(inputs.num_rows, layer.num_heads * layer.head_dim)
    op = (quantized.QuantizedAttentionArgs if scales else args.AttentionArgs)(
        num_segments=tasks.num_segments.address,
        segments=tasks.segments.ctypes.data,
        block_table=table.address,
        pool=pool.address,
        workspaces=_workspaces(tape, SEGMENT_ROWS * layer.num_heads // layer.num_kv_heads, pool),
        layer=layer.layer_index,
        num_heads=layer.num_heads,
        num_kv_heads=layer.num_kv_heads,
        scale=layer.scale,
        window=window,
        cos_sin_cache=tape.rope_table(layer.cos_sin_cache, layer.head_dim),
        rotary_dim=layer.cos_sin_cache.shape[1],
        q_norm=tape.rms_norm_args(layer.q_norm, layer.head_dim),
        k_norm=tape.rms_norm_args(layer.k_norm, layer.head_dim),
        v_norm=tape.rms_norm_args(layer.v_norm, layer.head_dim),
        sinks=tape.parameter(layer.sinks, layer.num_heads),
        qkv=Rows.of(qkv),
        out=Rows.of(out),
        num_segment_groups=tasks.num_segment_groups.address,
        segment_groups=tasks.add_layer(table, cascade=window == UNLIMITED and not (hot or scales)),
        key_scales=tape.parameter(scales.keys, *kv_shape) if scales else 0,
        value_scales=tape.parameter(scales.values, *kv_shape) if scales else 0,
    )
    if layer.writes_kv:
        tape.append((quantized.QuantizedWriteKVArgs if scales else args.WriteKVArgs)(**vars(op)))
    if hot:
        cache, address = CacheLayer(layer.kv_group, layer.layer_index), tape.struct_address(op)
        pages = hisparse.select_pages(tape, cache, hot, qkv, layer.num_heads, layer.scale, address)
        op = replace(op, block_table=hisparse.swap_in(tape, cache, hot, pages).address)
    tape.append(op)
    return out


def _workspaces(tape: Tape, num_queries: int, pool: AttentionPool) -> int:
    num_scores, dim, num_listed = tape.target.query_rows * CHUNK, pool.padded_dim, CHUNK // SLAB + 3
    sizes = {"head_scratch": dim, "queries": num_queries * dim, "acc": num_queries * dim}
    sizes |= {
        "max_scores": num_queries,
        "denominators": num_queries,
        "scores": num_scores,
        "probs": num_scores,
    }
    sizes |= {"slabs": num_listed, "next_slabs": num_listed}
    if codec := pool.group.kv_codec:
        num_scales = 2 * codec.num_features // codec.block_size
        sizes |= {"scratch": 2 * CHUNK * codec.width, "scales": num_scales * CHUNK}
        return tape.workspaces(quantized.QuantizedWorkspace, **sizes, scaled_probs=2 * num_scores)
    sizes |= {"scratch": 2 * CHUNK * dim, "amx_values": CHUNK * dim}
    return tape.workspaces(args.PagedWorkspace, **sizes)
