"""Rotary embeddings, alone or fused with the norms of Q, K and V and the KV cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import cdiv, launch, next_pow2, tile_shape
from baton.kernels.params import AttentionParams, RopeParams

_BLOCK = 1024  # the elements that one program handles


def rope_and_write_kv(
    qkv: Tensor, positions: Tensor, slots: Tensor | None, layer: AttentionParams, cache: Tensor
) -> Tensor:
    """Applies the norms and RoPE, writes K and V to the cache, and returns Q, in one kernel.

    Q is `[num_tokens, num_heads, head_dim]`, and `cache` is one layer of a `CudaPool`. `slots` has
    each token's slot, or a negative value to skip the write. If it is None, token i goes to slot i.
    If the layer writes no KV, `qkv` is only Q.
    """
    q = qkv.new_empty(len(qkv), layer.num_heads, layer.head_dim)
    columns = next_pow2(cdiv(layer.head_dim, 2))
    vectors = max(1, 1024 // columns)
    norms = layer.q_norm, layer.k_norm, layer.v_norm
    weights = [norm.weight if norm else None for norm in norms]
    epsilons = [norm.eps if norm else 0.0 for norm in norms]
    launch(
        _rope_and_write_kv,
        (cdiv(qkv.numel() // layer.head_dim, vectors),),
        *(qkv, q, cache, positions, slots, layer.cos_sin_cache, *weights, *epsilons, len(qkv)),
        HEADS=layer.num_heads,
        KV_HEADS=layer.num_kv_heads if layer.writes_kv else 0,
        HEAD_DIM=layer.head_dim,
        PAIRS=layer.cos_sin_cache.shape[1] // 2,
        PAGE_ROWS=cache.shape[3],
        BLOCK_M=vectors,
        BLOCK_N=columns,
    )
    return q


def apply_rope(x: Tensor, positions: Tensor, rope: RopeParams) -> Tensor:
    """Implements `Ops.apply_rope` for the given positions."""
    out, width = torch.empty_like(x), rope.head_dim
    count, (vectors, columns) = x.numel() // width, tile_shape(width, _BLOCK)
    launch(
        _apply_rope,
        (cdiv(count, vectors), cdiv(width, columns)),
        *(x, out, positions, rope.cos_sin_cache, count),
        HEADS=x.shape[1] // width,
        HEAD_DIM=width,
        BLOCK_M=vectors,
        BLOCK_N=columns,
        **rope_constants(rope),
    )
    return out


def rope_constants(rope: RopeParams) -> dict[str, int]:
    """Returns the constexpr arguments of `pair_partners` and `rotate_pairs`."""
    return {
        "OFFSET": rope.offset,
        "PAIRS": rope.cos_sin_cache.shape[1] // 2,
        "INTERLEAVED": rope.interleaved,
        "SIGN": -1 if rope.inverse else 1,
    }


@triton.jit(do_not_specialize=["num_tokens"])
def _rope_and_write_kv(
    qkv: tl.tensor, q: tl.tensor, cache: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    cos_sin_cache: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, v_weight: tl.tensor,
    q_eps: tl.tensor, k_eps: tl.tensor, v_eps: tl.tensor, num_tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    PAGE_ROWS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    vector = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]  # one head of one token
    column = tl.arange(0, BLOCK_N)[None, :]
    row = vector // (HEADS + 2 * KV_HEADS)
    head = vector % (HEADS + 2 * KV_HEADS)
    is_q = head < HEADS
    is_rotated = head < HEADS + KV_HEADS

    # Each column handles a pair of features. Features that are not rotated are paired too, and get
    # an angle of 0.
    HALF: tl.constexpr = (HEAD_DIM + 1) // 2
    col1, col2 = column, column + HALF
    if 2 * PAIRS < HEAD_DIM:
        col1 = tl.where(column < PAIRS, column, column + PAIRS)
        col2 = tl.where(column < PAIRS, column + PAIRS, col2)
    has1 = (row < num_tokens) & (column < HALF)
    has2 = has1 & (col2 < HEAD_DIM)

    source = qkv + vector.to(tl.int64) * HEAD_DIM
    x1 = tl.load(source + col1, has1, other=0.0).to(tl.float32)
    x2 = tl.load(source + col2, has2, other=0.0).to(tl.float32)
    if q_weight is not None:
        x1, x2 = _norm_heads(x1, x2, is_q, q_weight, q_eps, col1, col2, HEAD_DIM)
    if k_weight is not None:
        is_k = is_rotated & (head >= HEADS)
        x1, x2 = _norm_heads(x1, x2, is_k, k_weight, k_eps, col1, col2, HEAD_DIM)
    if v_weight is not None:
        x1, x2 = _norm_heads(x1, x2, ~is_rotated, v_weight, v_eps, col1, col2, HEAD_DIM)
    if PAIRS:
        position = tl.load(positions + row, row < num_tokens, other=-1).to(tl.int64)
        cos_sin = cos_sin_cache + position * (2 * PAIRS) + column
        has_angle = is_rotated & (position >= 0) & (column < PAIRS)
        cos = tl.load(cos_sin, has_angle, other=1.0)
        sin = tl.load(cos_sin + PAIRS, has_angle, other=0.0)
        x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin
    out1, out2 = x1.to(q.dtype.element_ty), x2.to(q.dtype.element_ty)

    q_ptrs = q + (row.to(tl.int64) * HEADS + head) * HEAD_DIM
    tl.store(q_ptrs + col1, out1, has1 & is_q)
    tl.store(q_ptrs + col2, out2, has2 & is_q)

    # A page holds its K heads and then its V heads, in the same order as `qkv`. A *plane* is one
    # such head of one page.
    slot = row if slots is None else tl.load(slots + row, row < num_tokens, other=-1)
    plane = (slot // PAGE_ROWS).to(tl.int64) * (2 * KV_HEADS) + (head - HEADS)
    cache_ptrs = cache + (plane * PAGE_ROWS + slot % PAGE_ROWS) * HEAD_DIM
    is_stored = (head >= HEADS) & (slot >= 0)
    tl.store(cache_ptrs + col1, out1, has1 & is_stored)
    tl.store(cache_ptrs + col2, out2, has2 & is_stored)


@triton.jit
def _norm_heads(
    x1: tl.tensor,
    x2: tl.tensor,
    selected: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    col1: tl.tensor,
    col2: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Applies RMSNorm to the `selected` heads, each of which is split into `x1` and `x2`."""
    scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / HEAD_DIM + eps)[:, None]
    new_x1 = x1 * scale * tl.load(weight + col1, col1 < HEAD_DIM, other=0.0)
    new_x2 = x2 * scale * tl.load(weight + col2, col2 < HEAD_DIM, other=0.0)
    return tl.where(selected, new_x1, x1), tl.where(selected, new_x2, x2)


@triton.jit(do_not_specialize=["num_vectors"])
def _apply_rope(
    x: tl.tensor, out: tl.tensor, positions: tl.tensor, cos_sin_cache: tl.tensor,
    num_vectors: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    OFFSET: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, SIGN: tl.constexpr,
) -> None:  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (vector < num_vectors) & (column < HEAD_DIM)
    position = tl.maximum(tl.load(positions + vector // HEADS, vector < num_vectors, other=0), 0)
    partner = pair_partners(column, OFFSET, PAIRS, INTERLEAVED)
    values = tl.load(x + vector * HEAD_DIM + column, mask, other=0.0).to(tl.float32)
    paired = tl.load(x + vector * HEAD_DIM + partner, mask & (partner != column), other=0.0)
    cos_sin = cos_sin_cache + position.to(tl.int64) * (2 * PAIRS)
    values = rotate_pairs(
        values, paired, column, partner, cos_sin, OFFSET, PAIRS, INTERLEAVED, SIGN
    )
    tl.store(out + vector * HEAD_DIM + column, values.to(out.dtype.element_ty), mask)


@triton.jit
def pair_partners(
    column: tl.tensor, OFFSET: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """Returns the other column of each column's pair, or the column itself if it is not rotated."""
    offset = column - OFFSET
    other = offset ^ 1 if INTERLEAVED else tl.where(offset < PAIRS, offset + PAIRS, offset - PAIRS)
    return tl.where((offset >= 0) & (offset < 2 * PAIRS), OFFSET + other, column)


@triton.jit
def rotate_pairs(
    values: tl.tensor,
    paired: tl.tensor,
    column: tl.tensor,
    partner: tl.tensor,
    cos_sin: tl.tensor,
    OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SIGN: tl.constexpr,
) -> tl.tensor:
    """Rotates `values`, given their partners' values and the position's row of cos and sin."""
    pair = (tl.minimum(column, partner) - OFFSET) // (2 if INTERLEAVED else 1)
    cos = tl.load(cos_sin + pair, partner != column, other=1.0)
    sin = tl.load(cos_sin + PAIRS + pair, partner != column, other=0.0) * SIGN
    return values * cos + paired * tl.where(column < partner, -sin, sin)
