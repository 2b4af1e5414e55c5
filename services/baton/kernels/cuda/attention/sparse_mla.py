"""Sparse latent attention on FlashMLA's and FlashInfer's kernels.

These kernels see a pool as one flat list of rows, and take the slots that each token attends to.
`_write_slots` lists them on the GPU, so a graph can capture every call. All of them need an
unquantized bfloat16 cache, because their FP8 formats differ from Baton's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda.attention import triton_mla
from baton.kernels.cuda.attention.triton_mla import PagedLatentSource
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.paged import find_slots
from baton.kernels.cuda.launch import cdiv, launch
from baton.kernels.params import LatentAttentionParams

VALUE_DIM, ROPE_DIM = 512, 64  # the only sizes that the kernels are built for
V4_WINDOW = 128  # the sliding window of FlashInfer's kernel for DeepSeek-V4
FLASH_MLA_HEADS = 64, 128
TRTLLM_HEADS = 8, 16, 32, 64, 128
MAX_KEYS = 8192  # for each token and source, which bounds the list of slots
_SLOT_BLOCK = tl.constexpr(128)  # FlashMLA needs a token's list to be a multiple of this
_TRTLLM_PAGE_ROWS = 32
_TRTLLM_WORKSPACE_BYTES = 2**27  # for split-KV results; this is FlashInfer's recommended size
_MERGE_HEADS = 8  # the heads that one program merges


@dataclass(frozen=True)
class FlashMlaSparse:
    """A `LatentKernel` on `flash_mla_sparse_fwd`, for sm_90 and sm_100.

    That kernel reads one pool, so two sources take two calls and a merge.
    """

    context_length: int

    def __call__(
        self,
        q: Tensor,
        tokens: TokenMetadata,
        layer: LatentAttentionParams,
        sources: Sequence[PagedLatentSource],
        workspace: Tensor,
    ) -> Tensor:
        from flash_mla import flash_mla_sparse_fwd

        heads = layer.num_heads
        results: list[Tensor] = []  # the output and the log-sum-exp of each source
        q = q.view(len(q), heads, -1)
        if padding := next(each for each in FLASH_MLA_HEADS if each >= heads) - heads:
            q = functional.pad(q, (0, 0, 0, padding))
        for source in sources:
            slots, counts = list_slots(tokens, [source], self.context_length)
            rows = source.paged.memory.view(-1, 1, source.paged.width)
            # Only the legacy build has Hopper's kernels, and rows with a RoPE part.
            out, _, lse = flash_mla_sparse_fwd(
                q, rows, slots[:, None], layer.scale, VALUE_DIM, topk_length=counts, use_legacy=True
            )
            results += out, lse
        if len(sources) == 1 and layer.sinks is None:
            return results[0][:, :heads].contiguous().flatten(1)
        merged = q.new_empty(len(q), heads * VALUE_DIM)
        first, second = results[:2], tuple(results[2:]) or (None, None)
        args = *first, *second, layer.sinks, merged, heads, q.shape[1], VALUE_DIM, _MERGE_HEADS
        launch(_merge_sources, (len(q), cdiv(heads, _MERGE_HEADS)), *args)
        return merged


@dataclass(frozen=True)
class TrtllmSparse:
    """A `LatentKernel` on FlashInfer's trtllm-gen kernels for DeepSeek-V3.2 and V4, for sm_100.

    These are decode kernels, so each token is a request to them.
    """

    context_length: int

    def __call__(
        self,
        q: Tensor,
        tokens: TokenMetadata,
        layer: LatentAttentionParams,
        sources: Sequence[PagedLatentSource],
        workspace: Tensor,
    ) -> Tensor:
        from flashinfer import mla

        first, last = sources[0].paged, sources[-1].paged
        rows = first.memory.view(-1, first.width)
        if first.width > VALUE_DIM and len(rows) < _TRTLLM_PAGE_ROWS:  # a pool of one small page
            return triton_mla.latent_attention(q, tokens, layer, sources, workspace)
        slots, counts = list_slots(tokens, sources, self.context_length)
        query = q.view(len(q), 1, layer.num_heads, -1)
        scratch = q.new_empty(_TRTLLM_WORKSPACE_BYTES, dtype=torch.uint8)
        out: Tensor
        if first.width == VALUE_DIM:
            out = mla.trtllm_batch_decode_sparse_mla_dsv4(
                query=query,
                swa_kv_cache=first.memory[:, 0],
                workspace_buffer=scratch,
                sparse_indices=slots,
                compressed_kv_cache=last.memory[:, 0],
                sparse_topk_lens=counts if len(sources) > 1 else torch.full_like(counts, V4_WINDOW),
                seq_lens=tokens.positions.clamp(min=0) + 1,
                bmm1_scale=layer.scale,
                sinks=layer.sinks,
                backend="trtllm-gen",
            )
            return out.flatten(1)
        # The wrapper insists on pages of this size. The kernel takes only the pool's address, so it
        # also reaches the rows after the last whole page.
        pages = rows[: len(rows) - len(rows) % _TRTLLM_PAGE_ROWS]
        out = mla.trtllm_batch_decode_with_kv_cache_mla(
            query=query,
            kv_cache=pages.view(-1, 1, _TRTLLM_PAGE_ROWS, first.width),
            workspace_buffer=scratch,
            qk_nope_head_dim=128,  # it has no effect on the absorbed form
            kv_lora_rank=VALUE_DIM,
            qk_rope_head_dim=ROPE_DIM,
            block_tables=slots[:, None],
            seq_lens=counts,
            max_seq_len=slots.shape[1],
            sparse_mla_top_k=slots.shape[1],
            bmm1_scale=layer.scale,
            backend="trtllm-gen",
        )
        return out.flatten(1)


def list_slots(
    tokens: TokenMetadata, sources: Sequence[PagedLatentSource], context_length: int
) -> tuple[Tensor, Tensor]:
    """Returns the slots that each token attends to, and the number of columns up to its last one.

    Each source has a multiple of 128 columns, in which -1 follows the slots. The number is at least
    1, because the kernels do not define a result for 0.
    """

    def blocks(source: PagedLatentSource, seq_len: int) -> int:
        num_keys = min(source.max_keys, seq_len // source.paged.tokens_per_row)
        return max(1, cdiv(num_keys, _SLOT_BLOCK.value))

    num_tokens, sizes = len(tokens.positions), [blocks(s, tokens.max_seq_len) for s in sources]
    # Every step allocates for the longest context, so that the measurement at start-up covers it.
    capacity = sum(blocks(source, context_length) for source in sources)
    slots = tokens.positions.new_empty(num_tokens * capacity, _SLOT_BLOCK.value)
    slots = slots[: num_tokens * sum(sizes)].view(num_tokens, -1)
    counts = torch.empty_like(tokens.positions)
    for index, (source, size) in enumerate(zip(sources, sizes, strict=True)):
        paged = source.paged
        launch(
            _write_slots,
            (num_tokens, size),
            *(slots, counts, tokens.positions, tokens.span_indices, paged.page_offsets),
            *(paged.pages, source.selection, sum(sizes[:index]), sum(sizes)),
            *(paged.page_rows, paged.tokens_per_row, source.max_keys),
            num_warps=1,
        )
    return slots, counts


@triton.jit(do_not_specialize=["first_block", "num_blocks"])
def _write_slots(
    slots: tl.tensor, counts: tl.tensor, positions: tl.tensor, spans: tl.tensor,
    page_offsets: tl.tensor, pages: tl.tensor, selection: tl.tensor, first_block: tl.tensor,
    num_blocks: tl.tensor,
    PAGE_ROWS: tl.constexpr, TOKENS_PER_ROW: tl.constexpr, MAX_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one block of one token's slots. The source's columns begin at `first_block`."""
    token = tl.program_id(0).to(tl.int64)
    num_rows = (tl.load(positions + token) + 1) // TOKENS_PER_ROW
    num_keys = tl.minimum(num_rows, MAX_KEYS)
    key = tl.program_id(1) * _SLOT_BLOCK + tl.arange(0, _SLOT_BLOCK)
    if selection is None:
        index = num_rows - num_keys + key
    else:
        index = tl.load(selection + token * MAX_KEYS + key, key < num_keys, other=0)
    table = pages + tl.load(page_offsets + tl.load(spans + token))
    slot = tl.where(key < num_keys, find_slots(table, index, key < num_keys, PAGE_ROWS), -1)
    tl.store(slots + (token * num_blocks + first_block) * _SLOT_BLOCK + key, slot.to(tl.int32))
    tl.store(counts + token, tl.maximum(first_block * _SLOT_BLOCK + num_keys, 1))


@triton.jit
def _merge_sources(
    out_a: tl.tensor, lse_a: tl.tensor, out_b: tl.tensor, lse_b: tl.tensor, sinks: tl.tensor,
    merged: tl.tensor,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, V_DIM: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    """Merges FlashMLA's results for one or two sources with the sinks, and drops the padded heads.

    Its log-sum-exp is a natural logarithm, and is positive infinity for a token without keys.
    """
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, V_DIM)[None, :]
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    vector, mask = token * PADDED_HEADS + head, head < HEADS
    a = tl.load(lse_a + vector)
    a = tl.where(tl.abs(a) < float("inf"), a, -1e30)
    b = tl.full(a.shape, float("-inf"), tl.float32)
    sink = b
    if lse_b is not None:
        b = tl.load(lse_b + vector)
        b = tl.where(tl.abs(b) < float("inf"), b, -1e30)
    if sinks is not None:
        sink = tl.load(sinks + head, mask, other=0.0)
    largest = tl.maximum(tl.maximum(a, b), sink)
    a, b, sink = tl.exp(a - largest), tl.exp(b - largest), tl.exp(sink - largest)
    result = a * tl.load(out_a + vector * V_DIM + column).to(tl.float32)
    if out_b is not None:
        result += b * tl.load(out_b + vector * V_DIM + column).to(tl.float32)
    result = (result / (a + b + sink)).to(merged.dtype.element_ty)
    tl.store(merged + (token * HEADS + head) * V_DIM + column, result, mask)
