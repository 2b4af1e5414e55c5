"""Records attention over keys and values."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.kernels.cpu import records
from baton.kernels.cpu.cold import split
from baton.kernels.cpu.pool import CpuPool, PackedPool
from baton.kernels.cpu.recording import hot
from baton.kernels.cpu.recording.tape import Array, Tape, strided
from baton.kernels.cpu.records import BLOCK, CHUNK, PIECE, packed
from baton.kernels.cpu.tables import EVERYTHING
from baton.kernels.interface import KvPool
from baton.kernels.operands import Attention, Place


def attention(tape: Tape, qkv: Tensor, layer: Attention, any_pool: KvPool) -> Tensor:
    pool, cold = split(any_pool)
    assert isinstance(pool, CpuPool | PackedPool)
    inputs, group = tape.inputs, pool.group
    window = min(layer.window or EVERYTHING, EVERYTHING)
    if (
        (layer.kv_heads, layer.head_dim, 1) != (group.heads, group.features, group.stride)
        or not 0 <= layer.layer < group.layers
        or group.retention.in_place
        or window < 1
        or bool(layer.scales) != bool(group.codec)
    ):
        raise ValueError(f"attention layer {layer.layer} does not fit its pool")
    tape.expect(qkv, (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
    table = inputs.table(layer.group, pool)
    table.will_read(window - 1)
    out = tape.activation(inputs.row_count, layer.heads * layer.head_dim)
    fields = (
        inputs.piece_count,
        inputs.pieces.ctypes.data,
        table.address,
        pool.address,
        _workspaces(tape, PIECE * layer.heads // layer.kv_heads, pool),
        layer.layer,
        layer.heads,
        layer.kv_heads,
        layer.scale,
        window,
        tape.rope(layer.rope, layer.head_dim),
        layer.rope.shape[1],
        *tape.norm(layer.q_norm, layer.head_dim),
        *tape.norm(layer.k_norm, layer.head_dim),
        *strided(qkv),
        *strided(out),
        *(
            inputs.bundles_of(table)
            if window == EVERYTHING and not (cold or group.codec)
            else (0, 0)
        ),
    )
    write: records.Attend = records.WriteKv(*fields)
    attend, keys = records.Attend(*fields), 0
    if layer.scales:
        shape = layer.kv_heads, layer.head_dim
        keys, values = (tape.parameter(x, *shape) for x in (layer.scales.keys, layer.scales.values))
        write = packed.WritePacked(*fields, keys, values)
        attend = packed.AttendPacked(*fields, keys, values)
    tape.ops.append(write)
    if cold:
        place, turned = Place(layer.group, layer.layer), tape.record(attend)
        chosen = hot.choose(tape, place, cold, qkv, layer.heads, layer.scale, turned, keys)
        attend = replace(attend, page_table=hot.swap(tape, place, cold, chosen).address)
    tape.ops.append(attend)
    return out


def _workspaces(tape: Tape, queries: int, pool: CpuPool | PackedPool) -> int:
    tile, width = tape.target.query_rows * CHUNK, pool.padded_width
    listed = CHUNK // BLOCK + 3, torch.int64
    shared: dict[str, Array] = {"rotated": width, "sums": queries * width, "scores": tile}
    shared |= {"peaks": queries, "totals": queries, "blocks": listed, "upcoming": listed}
    if codec := pool.group.packing:
        return tape.workspaces(
            packed.Space,
            tape.threads,
            **shared,
            queries=queries * width,
            weights=tile,
            scales=2 * codec.features // codec.block * CHUNK,
            scaled=2 * tile,
            staged=(2 * CHUNK * codec.width, torch.uint8),
        )
    return tape.workspaces(
        records.Workspace,
        tape.threads,
        **shared,
        queries=(queries * width, tape.operand),
        weights=(tile, tape.operand),
        staged=(2 * CHUNK * width, getattr(torch, tape.target.dtype)),
        values=(CHUNK * width, getattr(torch, tape.target.dtype)),
    )
