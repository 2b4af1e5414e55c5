"""The indexer of sparse attention: scores a token's cached keys, and selects the top k."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.cache.indexer_format import IndexerCodec
from baton.kernels.cuda.attention.topk import select_topk, store_scores, words_per_row
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.device_math import dot
from baton.kernels.cuda.kv_cache.indexer_keys import (
    IndexerQueries,
    decode_fp4,
    decode_fp8,
    locate_keys,
    quantize_queries,
)
from baton.kernels.cuda.kv_cache.paged import PagedLayer, find_slots
from baton.kernels.cuda.launch import (
    cdiv,
    compute_capability,
    dot_block,
    launch,
    next_pow2,
    num_sms,
)
from baton.kernels.params import IndexerParams

_MAX_SCORES = 2**26  # the most scores to hold at once: those of 256 tokens over 256K keys
# Even if the batch fills the GPU, a context gets a program for each `_SPLIT_KEYS` of its keys, up
# to `_MAX_LONG_SPLITS`. One long context in a large batch can then use much of the bandwidth.
_SPLIT_KEYS, _MAX_LONG_SPLITS = tl.constexpr(4096), 32


@dataclass(frozen=True)
class IndexerTiling:
    """The tokens and keys in one tile of the scoring kernel, and how it runs."""

    rows: int  # the query tokens that share each tile of keys
    keys: int = 64
    warps: int = 4
    stages: int = 5
    waves: int = 3  # the programs to aim for on each SM


class ScoreKernel(Protocol):
    """Scores the keys of the tokens in `subset`, and stores them in `ranks` for `select_topk`."""

    @property
    def needs_graph(self) -> bool:
        """Whether it compiles again for other batch sizes, so that only graphs may use it."""

    def __call__(
        self,
        queries: IndexerQueries,
        tokens: TokenMetadata,
        subset: range,
        layer: IndexerParams,
        keys: PagedLayer,
        ranks: Tensor,
    ) -> None: ...


@dataclass(frozen=True)
class TritonScores:
    """The portable `ScoreKernel`.

    Each context is split among the programs by its actual length, so that a graph fits any length.
    """

    is_decode: bool
    has_fp8_dot: bool = False  # multiplies FP8 keys as they are, which needs sm_89 or later
    tiling: IndexerTiling | None = None  # replaces the default, for tuning
    needs_graph: ClassVar[bool] = False

    def default_tiling(self, heads: int, keys: PagedLayer) -> IndexerTiling:
        itemsize = keys.memory.itemsize
        if dot_block(keys.width) * itemsize > 256 or itemsize > 2:
            return IndexerTiling(rows=1, keys=64, warps=8, stages=1)
        if self.is_decode:
            return IndexerTiling(rows=1)
        rows = min(max(128 // next_pow2(heads), 1), 4)
        if keys.indexer_codec and not self.has_fp8_dot:  # more tokens share each key's conversion
            return IndexerTiling(min(2 * rows, 4), keys=64, warps=8, stages=3, waves=2)
        # Only on Hopper do the scores of such a tile fit in the registers of four warps.
        warps = 4 if compute_capability(keys.memory.device) == 90 else 8
        return IndexerTiling(rows, keys=128, warps=warps, stages=3, waves=2)

    def __call__(
        self,
        queries: IndexerQueries,
        tokens: TokenMetadata,
        subset: range,
        layer: IndexerParams,
        keys: PagedLayer,
        ranks: Tensor,
    ) -> None:
        tiles = self.tiling or self.default_tiling(layer.num_heads, keys)
        token_tiles = cdiv(len(subset), tiles.rows)
        fill_splits = max(tiles.waves * num_sms(ranks.device) // token_tiles, 1)
        longest = max(tokens.max_seq_len // keys.tokens_per_row, 1)
        splits = max(fill_splits, min(_MAX_LONG_SPLITS, cdiv(longest, _SPLIT_KEYS.value)))
        launch(
            _score,
            (token_tiles, min(splits, cdiv(longest, tiles.keys))),
            *(queries.values, queries.scale_words, queries.weights),
            *(tokens.positions, tokens.span_indices, *keys.kernel_args, ranks),
            *(ranks.stride(0) // words_per_row(1), subset.start, subset.stop, fill_splits),
            HEADS=layer.num_heads,
            WIDTH=keys.width,
            PAGE_ROWS=keys.page_rows,
            TOKENS_PER_ROW=keys.tokens_per_row,
            TOP_K=layer.top_k,
            CODEC=keys.indexer_codec,
            FP8_DOT=self.has_fp8_dot,
            BLOCK_M=tiles.rows,
            BLOCK_H=dot_block(layer.num_heads),
            BLOCK_N=tiles.keys,
            BLOCK_D=_columns(keys.width, keys.indexer_codec),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )


@dataclass(frozen=True)
class IndexerKernels:
    """The kernels that score an indexer's keys."""

    decode: ScoreKernel = TritonScores(is_decode=True)  # for steps with one token in each span
    prefill: ScoreKernel = TritonScores(is_decode=False)  # for any step

    def for_step(self, tokens: TokenMetadata) -> ScoreKernel:
        is_decode = tokens.max_query_len == 1 and (tokens.in_graph or not self.decode.needs_graph)
        return self.decode if is_decode else self.prefill


TRITON_KERNELS = IndexerKernels()


def workspace_words(num_tokens: int, max_keys: int) -> int:
    """Returns the 32-bit elements of workspace that `indexer_topk` should get.

    With less, it scores fewer tokens at a time.
    """
    return words_per_row(max_keys) * min(num_tokens, max(1, _MAX_SCORES // max(max_keys, 1)))


def indexer_topk(
    q: Tensor,
    weights: Tensor,
    tokens: TokenMetadata,
    layer: IndexerParams,
    keys: PagedLayer,
    context_length: int,
    workspace: Tensor,
    kernels: IndexerKernels = TRITON_KERNELS,
) -> Tensor:
    """Implements `Ops.indexer_topk`, and returns `[num_tokens, top_k]` ascending row indices.

    If a token has fewer than `top_k` keys, its remaining entries are undefined.
    """
    key_limit = max(1, context_length // keys.tokens_per_row)
    out = q.new_empty(len(q), min(layer.top_k, key_limit), dtype=torch.int32)
    words = words_per_row(max(1, tokens.max_seq_len // keys.tokens_per_row))
    at_once = min(len(q), len(workspace) // words)
    ranks = workspace.view(torch.int32)[: at_once * words].view(at_once, words)
    queries, score = quantize_queries(q, weights, keys.indexer_codec), kernels.for_step(tokens)
    for first in range(0, len(q), at_once):
        subset = range(first, min(first + at_once, len(q)))
        score(queries, tokens, subset, layer, keys, ranks)
        part = slice(subset.start, subset.stop)
        select_topk(ranks, tokens.positions[part], keys.tokens_per_row, key_limit, out[part])
    return out


def _columns(width: int, codec: IndexerCodec | None) -> int:
    """Returns the elements of one key or query head that a tile loads."""
    return codec.code_bytes if codec else dot_block(width)


@triton.jit(do_not_specialize=["units", "first_row", "end_row", "fill_splits"])
def _score(
    q: tl.tensor, scale_words: tl.tensor, weights: tl.tensor, positions: tl.tensor,
    spans: tl.tensor, cache: tl.tensor, page_offsets: tl.tensor, pages: tl.tensor, ranks: tl.tensor,
    units: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, fill_splits: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE_ROWS: tl.constexpr, TOKENS_PER_ROW: tl.constexpr,
    TOP_K: tl.constexpr, CODEC: tl.constexpr, FP8_DOT: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Only the order of a token's scores matters, so constant positive factors are left out."""
    first = first_row + tl.program_id(0) * BLOCK_M
    row = first + tl.arange(0, BLOCK_M)
    num_keys = (tl.load(positions + row, row < end_row, other=-1) + 1) // TOKENS_PER_ROW
    num_keys = tl.where(num_keys > TOP_K, num_keys, 0)  # a shorter context is selected whole
    # A graph's grid is for the longest possible context. A shorter one uses fewer of the programs,
    # since each of them has to load the queries.
    longest = tl.max(num_keys, 0)
    splits = tl.minimum(tl.maximum(fill_splits, tl.cdiv(longest, _SPLIT_KEYS)), tl.num_programs(1))
    if (tl.program_id(1) >= splits) | (tl.program_id(1) * BLOCK_N >= longest):
        return
    token_spans = tl.load(spans + row, row < end_row, other=-1)

    query = tl.arange(0, BLOCK_M * BLOCK_H)
    vector = (first + query // BLOCK_H).to(tl.int64) * HEADS + query % BLOCK_H
    is_query = (first + query // BLOCK_H < end_row) & (query % BLOCK_H < HEADS)
    head_weights = tl.load(weights + vector, is_query, other=0.0).to(tl.float32)
    column = tl.arange(0, BLOCK_D)[None, :]
    if CODEC is None:
        queries = tl.load(
            q + vector[:, None] * WIDTH + column, is_query[:, None] & (column < WIDTH), 0
        )
        queries = queries.to(cache.dtype.element_ty)
    else:
        queries = tl.load(q + vector[:, None] * BLOCK_D + column, is_query[:, None], other=0)
        if CODEC.is_fp4:
            words = tl.load(scale_words + vector, is_query, other=0)
            queries, odd_queries, query_scales = decode_fp4(queries, words)
            head_weights *= query_scales
            odd_queries = tl.trans(odd_queries)
        elif FP8_DOT:
            queries = queries.to(tl.float8e4nv, bitcast=True)
        else:
            queries = decode_fp8(queries)
    queries = tl.trans(queries)

    for span in range(tl.load(spans + first), tl.max(token_spans, 0) + 1):
        table = pages + tl.load(page_offsets + span)
        counts = tl.where(token_spans == span, num_keys, 0)
        count = tl.max(counts, 0)
        for start in range(tl.program_id(1) * BLOCK_N, count, splits * BLOCK_N):
            index = start + tl.arange(0, BLOCK_N)
            slots = find_slots(table, index, index < count, PAGE_ROWS)
            if CODEC is None:
                key_ptrs = cache + slots[:, None] * WIDTH + column
                keys = tl.load(key_ptrs, (index < count)[:, None] & (column < WIDTH), other=0.0)
                dots = dot(keys, queries, None)
            else:  # slots beyond the context are in page 0, and their scores are not stored
                key_ptrs, word_ptrs = locate_keys(cache, slots, PAGE_ROWS, CODEC)
                key_words = tl.load(word_ptrs)
                key_scales = key_words.to(tl.float32, bitcast=True)
                if CODEC.is_fp4:
                    even_keys, odd_keys, key_scales = decode_fp4(tl.load(key_ptrs), key_words)
                    dots = tl.dot(odd_keys, odd_queries, tl.dot(even_keys, queries))
                elif FP8_DOT:
                    dots = tl.dot(tl.load(key_ptrs).to(tl.float8e4nv, bitcast=True), queries)
                else:
                    dots = tl.dot(decode_fp8(tl.load(key_ptrs)), queries)
            terms = tl.maximum(dots, 0.0) * head_weights[None, :]
            scores = tl.sum(tl.reshape(terms, [BLOCK_N, BLOCK_M, BLOCK_H]), 2)
            if CODEC is not None:
                scores *= key_scales[:, None]
            store_scores(ranks, units, (row - first_row)[None, :], start, scores, counts[None, :])
