"""Paged attention in Triton, for any head size, GQA ratio, page size and sliding window.

It is the portable alternative to FlashInfer, and the only one for HiSparse and 4-bit KV.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.cache.quantization import KVCodec
from baton.kernels.cuda.attention.metadata import AttentionFn, AttentionMetadata
from baton.kernels.cuda.device_math import LOG2_E, dot
from baton.kernels.cuda.kv_cache.quantization import codec_constants, load_tile
from baton.kernels.cuda.launch import cdiv, dot_block, launch, next_pow2, num_sms
from baton.kernels.params import AttentionParams
from baton.kernels.streams import ALIGNMENT, upload

_MAX_SPLITS = 32


class TritonAttentionBackend:
    """An `AttentionBackend` that runs FlashAttention's algorithm in Triton.

    A program takes a tile of the queries that share one KV head within one span. Decode batches
    and graphs also split each context among several programs (split-KV), and merge the results.
    """

    can_cascade = False

    def __init__(
        self,
        layer: AttentionParams,
        cache: Tensor,
        max_graph_size: int,
        max_pages: int,
        codec: KVCodec | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Prepares for layers shaped like `layer`, and for pool layers shaped like `cache`.

        Graphs may have up to `max_graph_size` spans of `max_pages` pages each. With a `codec`, the
        cache is dequantized to `dtype`.
        """
        self._codec = codec
        self._layer = layer
        self._device = cache.device
        self._gqa_ratio = layer.num_heads // layer.num_kv_heads
        self._block_d = dot_block(layer.head_dim)
        # The tiles of q, k and v must fit in the 99 KiB of shared memory that small GPUs have.
        vector_bytes = self._block_d * (dtype or cache.dtype).itemsize
        self._block_n = min(max(16_384 // vector_bytes, 16), 64)
        self._target_programs = 4 * num_sms(cache.device)
        words = max_graph_size * (max_pages + 3 + 2 * self._gqa_ratio)
        self._graph_buffer = cache.new_empty(4 * words + 8 * ALIGNMENT, dtype=torch.uint8)

    def plan(
        self,
        metadata: AttentionMetadata,
        prefix: AttentionMetadata | None,
        *,
        for_graph: bool,
        hisparse: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    ) -> AttentionFn:
        """Implements `AttentionBackend.plan`.

        `hisparse` holds each span's hot buffer, and the `[num_spans, num_kv_heads, top_k]` pages
        that a buffered span attends to in place of its block table.
        """
        assert prefix is None
        layer, split_kv = self._layer, for_graph or metadata.is_decode
        block_m = 16 if split_kv else self._block_n
        starts, seq_lens = metadata.query_start_loc, metadata.seq_lens
        num_tiles = -(-np.diff(starts) * self._gqa_ratio // block_m)
        if for_graph:
            # A graph's grid is that of one token for each span. If tokens share tiles, the last
            # span is empty, and takes the programs that are left over.
            num_tiles[-1] += len(seq_lens) * cdiv(self._gqa_ratio, block_m) - num_tiles.sum()
        tile_spans = np.repeat(np.arange(len(num_tiles), dtype=np.int32), num_tiles)
        index_in_span = np.arange(len(tile_spans)) - (num_tiles.cumsum() - num_tiles)[tile_spans]
        tile_starts = (index_in_span * block_m).astype(np.int32)
        arrays = tile_spans, tile_starts, starts, seq_lens, *metadata.page_lists()
        device_arrays = upload(arrays, self._device, self._graph_buffer if for_graph else None)
        # A small decode batch has too few tiles to fill the GPU, so its contexts are split.
        filling_splits = cdiv(self._target_programs, len(tile_spans) * layer.num_kv_heads)
        num_splits = min(filling_splits, _MAX_SPLITS) if split_kv else 1

        def attend(
            q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            out = q.new_empty(q.shape) if out is None else out
            partials = q.new_empty(num_splits, *q.shape, dtype=torch.float32) if split_kv else out
            lse = partials.new_empty(partials.shape[:-1]) if split_kv else None
            launch(
                _attend,
                (len(tile_spans), layer.num_kv_heads, num_splits),
                *(q, cache, sinks, partials, lse, *device_arrays, *hisparse),
                *(len(q), layer.scale * LOG2_E.value),
                KV_HEADS=layer.num_kv_heads,
                GQA_RATIO=self._gqa_ratio,
                HEAD_DIM=layer.head_dim,
                PAGE_ROWS=metadata.page_size,
                WINDOW=layer.sliding_window,
                HOT_PAGES=0 if hisparse[1] is None else hisparse[1].shape[2],
                BLOCK_M=block_m,
                BLOCK_N=self._block_n,
                BLOCK_D=self._block_d,
                PITCH=cache.shape[-1],
                **codec_constants(self._codec),
                num_stages=2,
            )
            return out if lse is None else merge_attention_states(partials, lse, out)

        return attend


def merge_attention_states(
    partials: Tensor, lse: Tensor, out: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """Merges partial attention results, `[num_splits, num_tokens, num_heads, head_dim]`, in `out`.

    `lse` is the log-sum-exp of each partial result's scores, in base 2, as FlashInfer returns it.
    `sinks` are for partial results that do not include them.
    """
    num_vectors, width = lse[0].numel(), partials.shape[-1]
    vectors = max(1, 512 // next_pow2(width))
    args = partials, lse, sinks, out, len(partials), num_vectors, partials.shape[2], width
    launch(_merge, (cdiv(num_vectors, vectors),), *args, vectors, next_pow2(width))
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _attend(
    q: tl.tensor, cache: tl.tensor, sinks: tl.tensor, out: tl.tensor, lse: tl.tensor,
    tile_spans: tl.tensor, tile_starts: tl.tensor, query_start_loc: tl.tensor, seq_lens: tl.tensor,
    page_starts: tl.tensor, pages: tl.tensor, buffers: tl.tensor, hot_pages: tl.tensor,
    num_tokens: tl.tensor, scale: tl.tensor, KV_HEADS: tl.constexpr,
    GQA_RATIO: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_ROWS: tl.constexpr,
    WINDOW: tl.constexpr, HOT_PAGES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, PITCH: tl.constexpr, CODEC: tl.constexpr, HADAMARD: tl.constexpr,
) -> None:  # fmt: skip
    """Attends from one tile of queries to one split of their context.

    A query is one token's head. The `GQA_RATIO` heads that share the KV head are adjacent in a
    tile. `PITCH` is the stride between cache rows. `buffers` (each span's hot buffer index, or
    negative) and `hot_pages` are HiSparse's, and are unused if `HOT_PAGES` is 0.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # start the longest tiles first
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    span = tl.load(tile_spans + tile)
    first = tl.load(tile_starts + tile)
    query_start = tl.load(query_start_loc + span)
    query_len = tl.load(query_start_loc + span + 1) - query_start
    if query_len == 0:
        return
    seq_len = tl.load(seq_lens + span)
    table = pages + tl.load(page_starts + span)
    if HOT_PAGES:  # noqa: SIM102 - `buffers` is None otherwise, and would not compile
        if tl.load(buffers + span) >= 0:
            table = hot_pages + (span * KV_HEADS + kv_head) * HOT_PAGES

    q_id = first + tl.arange(0, BLOCK_M)
    row = q_id // GQA_RATIO  # each query's token, as an index in the span
    position = seq_len - query_len + row
    # Each query's index in `q`, viewed as `[num_tokens * num_heads, HEAD_DIM]`.
    index = ((query_start + row).to(tl.int64) * KV_HEADS + kv_head) * GQA_RATIO + q_id % GQA_RATIO
    column = tl.arange(0, BLOCK_D)[None, :]
    mask = (row < query_len)[:, None] & (column < HEAD_DIM)
    queries = tl.load(q + index[:, None] * HEAD_DIM + column, mask, other=0.0)

    end = tl.minimum(seq_len, seq_len - query_len + (first + BLOCK_M - 1) // GQA_RATIO + 1)
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(seq_len - query_len + first // GQA_RATIO + 1 - WINDOW, 0)
    split_len = tl.cdiv(end - oldest, tl.num_programs(2) * BLOCK_N) * BLOCK_N
    stop = tl.minimum(end, oldest + (split + 1) * split_len)
    running_max = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, so an empty split gives no NaN
    exp_sum = tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:  # the first split starts as if it had seen a key whose value is zero
        sink = tl.load(sinks + kv_head * GQA_RATIO + q_id % GQA_RATIO) * LOG2_E
        running_max = tl.where(split == 0, tl.maximum(sink, running_max), running_max)
        exp_sum += (split == 0).to(tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(oldest + split * split_len, stop, BLOCK_N):
        key_pos = start + tl.arange(0, BLOCK_N)
        page = tl.load(table + key_pos // PAGE_ROWS, key_pos < stop, other=0).to(tl.int64)
        vector = (page * (2 * KV_HEADS) + kv_head) * PAGE_ROWS + key_pos % PAGE_ROWS
        kv_ptrs, kv_mask = cache + vector[:, None] * PITCH, (key_pos < stop)[:, None]
        keys = load_tile(kv_ptrs, kv_mask, queries, 0, HEAD_DIM, HEAD_DIM, CODEC, HADAMARD)
        kv_ptrs += KV_HEADS * PAGE_ROWS * PITCH
        values = load_tile(kv_ptrs, kv_mask, queries, 0, HEAD_DIM, HEAD_DIM, CODEC, HADAMARD)

        visible = key_pos[None, :] <= position[:, None]
        if WINDOW is not None:
            visible &= key_pos[None, :] > position[:, None] - WINDOW
        scores = tl.where(visible, dot(queries, tl.trans(keys), None) * scale, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        acc = dot(weights, values, acc * rescale[:, None])
        running_max = new_max

    exp_sum = tl.where(exp_sum == 0, 1.0, exp_sum)
    index += split.to(tl.int64) * num_tokens * (KV_HEADS * GQA_RATIO)
    attended = (acc / exp_sum[:, None]).to(out.dtype.element_ty)
    tl.store(out + index[:, None] * HEAD_DIM + column, attended, mask)
    if lse is not None:
        tl.store(lse + index, running_max + tl.log2(exp_sum), row < query_len)


@triton.jit(do_not_specialize=["num_splits", "num_vectors"])
def _merge(
    partials: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    num_vectors: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    mask = (vector < num_vectors) & (column < WIDTH)
    running_max = tl.full([BLOCK_M, 1], -1e30, tl.float32)
    exp_sum = tl.zeros([BLOCK_M, 1], tl.float32)
    if sinks is not None:
        running_max = tl.maximum(tl.load(sinks + vector % HEADS) * LOG2_E, running_max)
        exp_sum += 1
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for split in range(num_splits):
        source = vector + split * num_vectors
        split_lse = tl.load(lse + source, vector < num_vectors, other=0.0)
        values = tl.load(partials + source * WIDTH + column, mask, other=0.0).to(tl.float32)
        new_max = tl.maximum(running_max, split_lse)
        weight = tl.exp2(split_lse - new_max)
        rescale = tl.exp2(running_max - new_max)
        exp_sum = exp_sum * rescale + weight
        acc = acc * rescale + values * weight
        running_max = new_max
    tl.store(out + vector * WIDTH + column, (acc / exp_sum).to(out.dtype.element_ty), mask)
