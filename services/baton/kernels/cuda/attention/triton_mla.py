"""Latent attention in Triton: dense MLA, sparse attention, and DeepSeek-V4's two sources.

All heads share each cache row, so a program takes a tile of one token's heads and one split of that
token's keys. The kernel finds the pages and the number of splits on the GPU, and needs no plan.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.device_math import LOG2_E, dot
from baton.kernels.cuda.kv_cache.paged import PagedLayer, find_slots
from baton.kernels.cuda.kv_cache.quantization import codec_constants, load_tile
from baton.kernels.cuda.launch import (
    cdiv,
    compute_capability,
    dot_block,
    launch,
    max_shared_memory,
    num_sms,
)
from baton.kernels.params import LatentAttentionParams

logger = logging.getLogger(__name__)

# A split of this many keys is worth the cost of merging it, however busy the GPU is.
_LONG_SPLIT = tl.constexpr(4096)
# Steps of this many tokens or more may take another library's kernel than smaller ones. The warm-up
# has prompts of this length and of one token less, so it loads the kernels of both kinds.
MANY_TOKENS = 32


@dataclass(frozen=True)
class PagedLatentSource:
    """A `LatentSource`, resolved to the tensors that the kernel reads."""

    paged: PagedLayer
    sliding_window: int | None = None
    selection: Tensor | None = None  # [num_tokens, top_k] row indices, from `indexer_topk`

    @property
    def max_keys(self) -> int:
        """The largest number of cache rows that one token attends to."""
        return (self.sliding_window or 2**30) if self.selection is None else self.selection.shape[1]


@dataclass(frozen=True)
class LatentTiling:
    """The heads and keys in one tile of the attention kernel, and how it runs."""

    heads: int
    keys: int
    warps: int
    buffers: int  # the tiles of keys that are in shared memory at once


def choose_tilings(
    heads: int, key_bytes: int, shared_bytes: int, capability: int, *, is_small: bool
) -> list[LatentTiling]:
    """Returns the tilings that should fit in `shared_bytes`, with the largest first.

    A small batch takes few heads in each program, so that it spreads over more SMs. On Blackwell,
    64 heads would use tensor memory, for which Triton keeps further copies of the keys.
    """
    tile = min(dot_block(heads), 16 if is_small else 32 if capability >= 100 else 64)
    max_rows = (shared_bytes - 8192) / key_bytes
    choices = [(tile, 64, 2), (tile, 32, 2), (min(tile, 32), 16, 2)]
    fitting = [each for each in choices if each[0] + each[1] * each[2] < max_rows]
    warps = 8 if key_bytes >= 1024 else 4
    return [LatentTiling(h, keys, warps, buffers) for h, keys, buffers in [*fitting, (16, 16, 1)]]


def workspace_words(layer: LatentAttentionParams, spans: int, sm_count: int) -> int:
    """Returns the float32 elements of workspace that `latent_attention` should get.

    With less, it makes fewer splits.
    """
    return 2 * max(spans, sm_count) * layer.num_heads * (layer.value_dim + 1)


def latent_attention(
    q: Tensor,
    tokens: TokenMetadata,
    layer: LatentAttentionParams,
    sources: Sequence[PagedLatentSource],
    workspace: Tensor,
    tiles: LatentTiling | None = None,
) -> Tensor:
    """Implements `Ops.latent_attention`. `tiles` overrides the tiling, for benchmarks."""
    key_bytes = sum(_column_blocks(layer, sources[0].paged.width)) * q.itemsize
    is_small = len(q) * cdiv(layer.num_heads, 16) <= num_sms(q.device) // 4
    # The budget is halved for float32, which is multiplied in registers.
    gpu = max_shared_memory(q.device) // (q.itemsize // 2), compute_capability(q.device)
    choices = choose_tilings(layer.num_heads, key_bytes, *gpu, is_small=is_small)
    if (codec := sources[0].paged.codec) and codec.levels:
        # Decoding 64 rows of 4-bit codes at once can take over a megabyte of instructions.
        choices = [each for each in choices if each.keys <= 32]
    *larger, smallest = [tiles] if tiles else choices
    for each in larger:
        try:
            return _launch(q, tokens, layer, sources, workspace, each)
        except triton.OutOfResources as error:  # Triton remembers this, and launches nothing
            _warn_once(f"latent attention takes a smaller tile than {each}: {error}")
    return _launch(q, tokens, layer, sources, workspace, smallest)


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _column_blocks(layer: LatentAttentionParams, width: int) -> tuple[int, int]:
    """Returns the columns of the tiles that hold a row's value and the rest of it."""
    rest = width - layer.value_dim
    return dot_block(layer.value_dim), dot_block(rest) if rest else 0


def _launch(
    q: Tensor,
    tokens: TokenMetadata,
    layer: LatentAttentionParams,
    sources: Sequence[PagedLatentSource],
    workspace: Tensor,
    tiles: LatentTiling,
) -> Tensor:
    num_tokens, width, sm_count = len(q), sources[0].paged.width, num_sms(q.device)
    value_block, rope_block = _column_blocks(layer, width)
    max_keys = [min(s.max_keys, tokens.max_seq_len // s.paged.tokens_per_row) for s in sources]
    head_tiles, vectors = cdiv(layer.num_heads, tiles.heads), num_tokens * layer.num_heads
    min_splits = max(1, sm_count // (num_tokens * head_tiles))
    splits = min(
        max(min_splits, sum(max_keys) // _LONG_SPLIT.value),
        sum(cdiv(each, tiles.keys) for each in max_keys),
        len(workspace) // (vectors * (layer.value_dim + 1)),
    )
    out = q.new_empty(num_tokens, layer.num_heads * layer.value_dim)
    num_splits = q.new_empty(num_tokens, dtype=torch.int32)
    a, b = sources[0], sources[-1]
    assert a.paged.codec == b.paged.codec
    launch(
        _attend,
        (num_tokens * head_tiles, max(splits, 1)),
        *(q, out, workspace, num_splits, layer.sinks, tokens.positions, tokens.span_indices),
        *(*a.paged.kernel_args, a.selection, *b.paged.kernel_args, b.selection),
        *(vectors, min_splits, layer.scale * LOG2_E.value),
        *(a.paged.page_rows, a.paged.tokens_per_row, a.max_keys),
        *(b.paged.page_rows, b.paged.tokens_per_row, b.max_keys if len(sources) > 1 else 0),
        *(layer.num_heads, width, layer.value_dim),
        *(tiles.heads, tiles.keys, value_block, rope_block, tiles.buffers),
        PITCH=a.paged.pitch,
        **codec_constants(a.paged.codec),
        num_warps=tiles.warps,
    )
    # The warm-up's contexts are too short to be split, and its steps must compile the merge too.
    if splits > 1 or num_tokens <= MANY_TOKENS:
        shape = layer.num_heads, layer.value_dim, value_block, max(1, 4096 // value_block)
        launch(_merge, (vectors,), workspace, num_splits, out, vectors, max(splits, 1), *shape)
    return out


@triton.jit(do_not_specialize=["vectors", "min_splits"])
def _attend(
    q: tl.tensor, out: tl.tensor, workspace: tl.tensor, num_splits: tl.tensor, sinks: tl.tensor,
    positions: tl.tensor, spans: tl.tensor, cache_a: tl.tensor, offsets_a: tl.tensor,
    pages_a: tl.tensor, selection_a: tl.tensor, cache_b: tl.tensor, offsets_b: tl.tensor,
    pages_b: tl.tensor, selection_b: tl.tensor, vectors: tl.tensor, min_splits: tl.tensor,
    scale: tl.tensor,
    PAGE_A: tl.constexpr, RATIO_A: tl.constexpr, MAX_KEYS_A: tl.constexpr, PAGE_B: tl.constexpr,
    RATIO_B: tl.constexpr, MAX_KEYS_B: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    V_DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_R: tl.constexpr, BUFFERS: tl.constexpr, PITCH: tl.constexpr, CODEC: tl.constexpr,
    HADAMARD: tl.constexpr,
) -> None:  # fmt: skip
    """Attends from a tile of one token's heads to one split of its keys.

    The tiles of keys run through source A and then source B, whose `tokens_per_row` are `RATIO_A`
    and `RATIO_B`. A query has a `nope` part, which matches the features that are also the value,
    and a `rope` part, which matches the rest of the row.

    A token with one split writes `out` directly. Otherwise, its partial results and their
    log-sum-exps go to `workspace`, for `_merge`.
    """
    row = tl.program_id(0) // tl.cdiv(HEADS, BLOCK_H)
    split = tl.program_id(1)
    end = tl.load(positions + row) + 1
    tiles_a = tl.cdiv(tl.minimum(end // RATIO_A, MAX_KEYS_A), BLOCK_N)
    tiles = tiles_a + tl.cdiv(tl.minimum(end // RATIO_B, MAX_KEYS_B), BLOCK_N)
    splits = tl.minimum(tl.maximum(min_splits, tiles * BLOCK_N // _LONG_SPLIT), tl.num_programs(1))
    split_tiles = tl.maximum(tl.cdiv(tiles, splits), 1)
    splits = tl.maximum(tl.cdiv(tiles, split_tiles), 1)
    if split >= splits:
        return

    head = tl.program_id(0) % tl.cdiv(HEADS, BLOCK_H) * BLOCK_H + tl.arange(0, BLOCK_H)
    vector = row.to(tl.int64) * HEADS + head
    column = tl.arange(0, BLOCK_V)[None, :]
    mask = (head < HEADS)[:, None] & (column < V_DIM)
    q_nope = tl.load(q + vector[:, None] * WIDTH + column, mask, other=0.0)
    q_rope = q_nope
    if BLOCK_R:
        rope_column = V_DIM + tl.arange(0, BLOCK_R)[None, :]
        rope_mask = (head < HEADS)[:, None] & (rope_column < WIDTH)
        q_rope = tl.load(q + vector[:, None] * WIDTH + rope_column, rope_mask, other=0.0)
    running_max = tl.full([BLOCK_H], -1e30, tl.float32)  # finite, so an empty split gives no NaN
    exp_sum = tl.zeros([BLOCK_H], tl.float32)
    if sinks is not None:
        running_max = tl.load(sinks + head, (head < HEADS) & (split == 0), other=-1e30) * LOG2_E
        running_max = tl.maximum(running_max, -1e30)
        exp_sum += split == 0
    acc = tl.zeros([BLOCK_H, BLOCK_V], tl.float32)

    span = tl.load(spans + row)
    first, stop = split * split_tiles, tl.minimum((split + 1) * split_tiles, tiles)
    running_max, exp_sum, acc = _attend_source(
        q_nope, q_rope, scale, running_max, exp_sum, acc,
        cache_a, pages_a + tl.load(offsets_a + span), selection_a, row, end // RATIO_A,
        first, tl.minimum(stop, tiles_a),
        PAGE_A, MAX_KEYS_A, WIDTH, V_DIM, BLOCK_N, BUFFERS, PITCH, CODEC, HADAMARD,
    )  # fmt: skip
    if MAX_KEYS_B:
        running_max, exp_sum, acc = _attend_source(
            q_nope, q_rope, scale, running_max, exp_sum, acc,
            cache_b, pages_b + tl.load(offsets_b + span), selection_b, row, end // RATIO_B,
            tl.maximum(first - tiles_a, 0), stop - tiles_a,
            PAGE_B, MAX_KEYS_B, WIDTH, V_DIM, BLOCK_N, BUFFERS, PITCH, CODEC, HADAMARD,
        )  # fmt: skip

    exp_sum = tl.where(exp_sum == 0, 1.0, exp_sum)
    acc /= exp_sum[:, None]
    tl.store(num_splits + row, splits)
    if splits == 1:
        tl.store(out + vector[:, None] * V_DIM + column, acc.to(out.dtype.element_ty), mask)
    else:
        vector = vector * tl.num_programs(1) + split
        tl.store(workspace + vector[:, None] * V_DIM + column, acc, mask)
        lse = workspace + vectors * tl.num_programs(1) * V_DIM
        tl.store(lse + vector, running_max + tl.log2(exp_sum), head < HEADS)


@triton.jit
def _attend_source(
    q_nope: tl.tensor, q_rope: tl.tensor, scale: tl.tensor, running_max: tl.tensor,
    exp_sum: tl.tensor, acc: tl.tensor, cache: tl.tensor, table: tl.tensor, selection: tl.tensor,
    row: tl.tensor, num_rows: tl.tensor, first: tl.tensor, stop: tl.tensor,
    PAGE_ROWS: tl.constexpr, MAX_KEYS: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr, BUFFERS: tl.constexpr, PITCH: tl.constexpr, CODEC: tl.constexpr,
    HADAMARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the tiles from `first` to `stop` of one source to the online softmax."""
    num_keys = tl.minimum(num_rows, MAX_KEYS)
    # Triton divides a loop's pipeline stages among the loads that depend on one another.
    LOADS: tl.constexpr = 2 if selection is None else 3
    for tile in tl.range(first, stop, num_stages=1 + (BUFFERS - 1) * LOADS):
        key = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        if selection is None:
            index = num_rows - num_keys + key
        else:
            index = tl.load(selection + row.to(tl.int64) * MAX_KEYS + key, key < num_keys, other=0)
        row_ptrs = cache + find_slots(table, index, key < num_keys, PAGE_ROWS)[:, None] * PITCH
        exists = (key < num_keys)[:, None]
        values = load_tile(row_ptrs, exists, q_nope, 0, V_DIM, WIDTH, CODEC, HADAMARD)
        scores = dot(q_nope, tl.trans(values), None) * scale
        if WIDTH > V_DIM:
            rope_keys = load_tile(row_ptrs, exists, q_rope, V_DIM, WIDTH, WIDTH, CODEC, HADAMARD)
            scores += dot(q_rope, tl.trans(rope_keys), None) * scale
        # Triton lays all warps along the heads if it sees that one dot feeds another, and two warp
        # groups then compute the same scores. The separate scaling and this branch hide that.
        if (tile + 1) * BLOCK_N > num_keys:
            scores = tl.where((key < num_keys)[None, :], scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        acc = dot(weights, values, acc * rescale[:, None])
        running_max = new_max
    return running_max, exp_sum, acc


@triton.jit(do_not_specialize=["vectors", "max_splits"])
def _merge(
    workspace: tl.tensor,
    num_splits: tl.tensor,
    out: tl.tensor,
    vectors: tl.tensor,
    max_splits: tl.tensor,
    HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """Merges the splits of one token's head, if it has more than one."""
    vector = tl.program_id(0)
    splits = tl.load(num_splits + vector // HEADS)
    if splits == 1:
        return
    column = tl.arange(0, BLOCK_V)
    lse = workspace + vectors * max_splits * V_DIM + vector * max_splits
    running_max, exp_sum, acc = -1e30, 0.0, tl.zeros([BLOCK_V], tl.float32)
    for start in range(0, splits, BLOCK_SPLITS):
        split = start + tl.arange(0, BLOCK_SPLITS)
        split_lse = tl.load(lse + split, split < splits, other=float("-inf"))
        stored = workspace + (vector * max_splits + split)[:, None] * V_DIM + column[None, :]
        values = tl.load(stored, (split < splits)[:, None] & (column < V_DIM)[None, :], other=0.0)
        new_max = tl.maximum(running_max, tl.max(split_lse, 0))
        weights, rescale = tl.exp2(split_lse - new_max), tl.exp2(running_max - new_max)
        exp_sum = exp_sum * rescale + tl.sum(weights, 0)
        acc = acc * rescale + tl.sum(values * weights[:, None], 0)
        running_max = new_max
    result = (acc / exp_sum).to(out.dtype.element_ty)
    tl.store(out + vector.to(tl.int64) * V_DIM + column, result, column < V_DIM)
