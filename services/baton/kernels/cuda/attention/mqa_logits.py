"""Scores an indexer's quantized keys in decode graphs, with DeepGEMM's or FlashInfer's kernel.

Both libraries call these scores *paged MQA logits*. Baton's own top-k then selects from them, so
that ties go to the earlier row whichever kernel runs.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.cache.indexer_format import IndexerCodec
from baton.kernels.cuda.attention.topk import store_logits
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.indexer_keys import IndexerQueries
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.cuda.launch import cdiv, launch
from baton.kernels.params import IndexerParams

_SPLIT_KEYS = 256  # the libraries take keys in runs of this many, and may read all their pages
_TABLE_BLOCK = 1024


@dataclass(frozen=True)
class PagedMqaInputs:
    """The arguments that both libraries take. Each token is a request with one query."""

    codes: Tensor  # [tokens, 1, heads, code_bytes] uint8
    scale_words: Tensor | None  # [tokens, 1, heads] int32, only for FP4
    weights: Tensor  # [tokens, heads] float32
    cache: Tensor  # [num_pages, page_rows, 1, row_bytes] uint8
    block_table: Tensor  # [tokens, max_keys / page_rows] int32
    lengths: Tensor  # [tokens] int32, each at least 1
    max_keys: int


@dataclass(frozen=True)
class PagedMqaScores:
    """A `ScoreKernel` around a library's function, which returns `[tokens, max_keys]` logits."""

    logits: Callable[[PagedMqaInputs], Tensor]
    needs_graph: ClassVar[bool] = True  # both compile their scheduler for every 32 batch sizes

    def __call__(
        self,
        queries: IndexerQueries,
        tokens: TokenMetadata,
        subset: range,
        layer: IndexerParams,
        keys: PagedLayer,
        ranks: Tensor,
    ) -> None:
        part = slice(subset.start, subset.stop)
        max_keys = (
            cdiv(max(1, tokens.max_seq_len // keys.tokens_per_row), _SPLIT_KEYS) * _SPLIT_KEYS
        )
        table, lengths = (
            ranks.new_empty(len(subset), max_keys // keys.page_rows),
            ranks.new_empty(len(subset)),
        )
        launch(
            _list_pages,
            (len(subset),),
            *(tokens.positions, tokens.span_indices, keys.page_offsets, keys.pages),
            *(table, lengths, subset.start, table.shape[1]),
            PAGE_ROWS=keys.page_rows,
            TOKENS_PER_ROW=keys.tokens_per_row,
            TOP_K=layer.top_k,
            SPLIT_KEYS=_SPLIT_KEYS,
            BLOCK=_TABLE_BLOCK,
        )
        inputs = PagedMqaInputs(
            codes=queries.values[part, None],
            scale_words=None if queries.scale_words is None else queries.scale_words[part, None],
            weights=queries.weights[part],
            cache=keys.memory.view(-1, keys.page_rows, 1, keys.pitch),
            block_table=table,
            lengths=lengths,
            max_keys=max_keys,
        )
        store_logits(self.logits(inputs), lengths, ranks)


def deep_gemm_logits(inputs: PagedMqaInputs) -> Tensor:
    deep_gemm = import_module("deep_gemm")
    lengths, page_rows = inputs.lengths[:, None], inputs.cache.shape[1]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, page_rows, deep_gemm.get_num_sms())
    # DeepGEMM takes int8 for pairs of FP4.
    codes = inputs.codes.view(torch.float8_e4m3fn if inputs.scale_words is None else torch.int8)
    logits: Tensor = deep_gemm.fp8_fp4_paged_mqa_logits(
        *((codes, inputs.scale_words), inputs.cache, inputs.weights),
        *(lengths, inputs.block_table, schedule, inputs.max_keys),
    )
    return logits


def why_deep_gemm_unsupported(capability: int, heads: int, codec: IndexerCodec) -> str | None:
    if capability // 10 == 10:
        return "on this GPU it rounds the heads' weights to bfloat16"
    if capability // 10 != 12 and (capability // 10 != 9 or codec.is_fp4):
        return "it needs sm_120" if codec.is_fp4 else "it needs sm_90 or sm_120"
    if heads not in (32, 64) or codec.num_features != 128:
        return "it needs 32 or 64 heads of 128 features"
    return None


def flashinfer_logits(inputs: PagedMqaInputs) -> Tensor:
    flashinfer = import_module("flashinfer")
    queries: tuple[Tensor, ...]
    if inputs.scale_words is None:
        function, queries = (
            flashinfer.fp8_paged_mqa_logits,
            (inputs.codes.view(torch.float8_e4m3fn),),
        )
    else:
        function, queries = flashinfer.fp4_paged_mqa_logits, (inputs.codes, inputs.scale_words)
    paging = inputs.block_table, inputs.lengths
    if "context_lens" in inspect.signature(function).parameters:  # as in FlashInfer 0.7.0
        paging = inputs.lengths, inputs.block_table
    logits: Tensor = function(
        *queries, inputs.cache, inputs.weights, *paging, inputs.max_keys, output_dtype=torch.float32
    )
    return logits


def why_flashinfer_unsupported(capability: int, heads: int, codec: IndexerCodec) -> str | None:
    if capability not in (100, 103):
        return "it needs sm_100 or sm_103"
    if codec.is_fp4 and (heads, codec.num_features) != (64, 128):
        return "for FP4 it needs 64 heads of 128 features"
    if heads not in (32, 64) or codec.num_features != 128:
        return "it needs 32 or 64 heads of 128 features"
    return None


@triton.jit(do_not_specialize=["first_row", "num_columns"])
def _list_pages(
    positions: tl.tensor, spans: tl.tensor, page_offsets: tl.tensor, pages: tl.tensor,
    table: tl.tensor, lengths: tl.tensor, first_row: tl.tensor, num_columns: tl.tensor,
    PAGE_ROWS: tl.constexpr, TOKENS_PER_ROW: tl.constexpr, TOP_K: tl.constexpr,
    SPLIT_KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a token's length and block table, which page 0 extends to a whole run of keys.

    A token that needs no scores gets one key, because the libraries' schedulers expect some.
    """
    row = tl.program_id(0)
    count = (tl.load(positions + first_row + row) + 1) // TOKENS_PER_ROW
    count = tl.where(count > TOP_K, count, 0)
    tl.store(lengths + row, tl.maximum(count, 1))
    pages += tl.load(page_offsets + tl.load(spans + first_row + row))
    end = tl.cdiv(tl.maximum(count, 1), SPLIT_KEYS) * (SPLIT_KEYS // PAGE_ROWS)
    for start in range(0, end, BLOCK):
        column = start + tl.arange(0, BLOCK)
        page = tl.load(pages + column, column * PAGE_ROWS < count, other=0)
        tl.store(table + row.to(tl.int64) * num_columns + column, page, column < end)
