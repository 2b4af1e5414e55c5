"""Paged attention in Triton, for any head size, GQA ratio, page size and sliding window.

It is the portable alternative to FlashInfer, and the only one for HiSparse and 4-bit KV.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.cache.quantization import KVCodec
from baton.kernels.cuda.attention import split_kv
from baton.kernels.cuda.attention.metadata import AttentionFn, AttentionMetadata
from baton.kernels.cuda.device_math import LOG2_E, dot
from baton.kernels.cuda.kv_cache.quantization import codec_constants, load_tile
from baton.kernels.cuda.launch import cdiv, dot_block, launch, num_sms
from baton.kernels.interface import Ints
from baton.kernels.params import AttentionParams
from baton.kernels.streams import ALIGNMENT, upload

_DECODE_TILE = 16  # in queries
# The fewest keys in a split. A prompt's partial results are larger, and so cost more to merge.
_MIN_DECODE_SPLIT, _MIN_PROMPT_SPLIT = 128, 1024


class TritonAttentionBackend:
    """An `AttentionBackend` that runs FlashAttention's algorithm in Triton.

    A program takes a tile of the queries that share one KV head within one span, and one split
    of that span's context.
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
        self._num_spare = split_kv.num_spare_tiles(layer.num_kv_heads, num_sms(cache.device))
        words = max_graph_size * (max_pages + 4) + 3 * self._graph_tiles(max_graph_size)
        self._graph_buffer = cache.new_empty(4 * words + 10 * ALIGNMENT, dtype=torch.uint8)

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
        layer, is_decode = self._layer, for_graph or not metadata.has_prompts
        block_m = _DECODE_TILE if is_decode else self._block_n
        tiles, partial_starts = self.schedule(metadata, block_m, is_decode=is_decode)
        num_partials = int(partial_starts[-1])
        # The warm-up's short decode step has no splits, but must compile the merge.
        has_merge = is_decode or num_partials > 0
        if for_graph:  # its grid and its memory must suffice for every batch
            size = len(metadata.seq_lens)
            num_unused = self._graph_tiles(size) - len(tiles[0])
            tiles = [np.append(each, np.full(num_unused, -1, np.int32)) for each in tiles]
            num_partials = size + self._num_spare * cdiv(block_m, self._gqa_ratio)
        arrays = partial_starts, *tiles, metadata.query_start_loc, metadata.seq_lens
        buffer = self._graph_buffer if for_graph else None
        device_arrays = upload([*arrays, *metadata.page_lists()], self._device, buffer)

        def attend(
            q: Tensor, cache: Tensor, sinks: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            out = q.new_empty(q.shape) if out is None else out
            partials = q.new_empty(max(num_partials, 1), *q.shape[1:], dtype=torch.float32)
            lse = partials.new_empty(partials.shape[:-1])
            launch(
                _attend,
                (len(tiles[0]), layer.num_kv_heads),
                *(q, cache, sinks, out, partials, lse, *device_arrays, *hisparse),
                layer.scale * LOG2_E.value,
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
            if has_merge:
                split_kv.merge_attention_states(partials, lse, out, starts=device_arrays[0])
            return out

        return attend

    def schedule(
        self, metadata: AttentionMetadata, block_m: int, *, is_decode: bool
    ) -> tuple[list[Ints], Ints]:
        """Returns each tile's span, first query and split, and where each token's partials start.

        A token whose context is not split has no partial results.
        """
        query_lens, lengths = np.diff(metadata.query_start_loc), metadata.seq_lens
        if window := self._layer.sliding_window:
            lengths = np.minimum(lengths, window + block_m)
        query_tiles = -(-query_lens * self._gqa_ratio // block_m)
        minimum = _MIN_DECODE_SPLIT if is_decode else _MIN_PROMPT_SPLIT
        splits = -(
            -lengths // split_kv.split_length(lengths, query_tiles, self._num_spare, minimum)
        )
        spans, index = split_kv.enumerate_runs(query_tiles * splits)
        query_tile, split = np.divmod(index, splits[spans])
        partial_starts = split_kv.offsets(np.repeat(splits * (splits > 1), query_lens))
        return [spans, query_tile * block_m, split], partial_starts

    def _graph_tiles(self, size: int) -> int:
        return size * cdiv(self._gqa_ratio, _DECODE_TILE) + self._num_spare


@triton.jit
def _attend(
    q: tl.tensor, cache: tl.tensor, sinks: tl.tensor, out: tl.tensor, partials: tl.tensor,
    lse: tl.tensor, partial_starts: tl.tensor, tile_spans: tl.tensor, tile_starts: tl.tensor,
    tile_splits: tl.tensor, query_start_loc: tl.tensor, seq_lens: tl.tensor,
    page_starts: tl.tensor, pages: tl.tensor, buffers: tl.tensor, hot_pages: tl.tensor,
    scale: tl.tensor, KV_HEADS: tl.constexpr,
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
    span = tl.load(tile_spans + tile)
    if span < 0:  # a graph has more programs than this batch needs
        return
    first = tl.load(tile_starts + tile)
    split = tl.load(tile_splits + tile)
    query_start = tl.load(query_start_loc + span)
    query_len = tl.load(query_start_loc + span + 1) - query_start
    partial_start = tl.load(partial_starts + query_start)
    num_splits = tl.maximum(tl.load(partial_starts + query_start + 1) - partial_start, 1)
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
    split_len = tl.cdiv(end - oldest, num_splits * BLOCK_N) * BLOCK_N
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
    attended = acc / exp_sum[:, None]
    if num_splits == 1:
        tl.store(out + index[:, None] * HEAD_DIM + column, attended.to(out.dtype.element_ty), mask)
    else:
        partial = (partial_start + row * num_splits + split).to(tl.int64)
        partial = (partial * KV_HEADS + kv_head) * GQA_RATIO + q_id % GQA_RATIO
        tl.store(partials + partial[:, None] * HEAD_DIM + column, attended, mask)
        tl.store(lse + partial, running_max + tl.log2(exp_sum), row < query_len)
