"""Dense MLA for prompts in its unabsorbed form, which expands the latents into plain heads.

For DeepSeek-V3, a query and a key then take 320 multiplications for each head, and not 1,088. But
each step has to expand a span's whole context, so decodes and short spans stay absorbed.

The contexts are expanded in *chunks* of bounded size. The first chunk has the step's own tokens and
the end of each prefix, under a causal mask. Each later one has an earlier piece of every prefix
that is left, and its result is merged in by the log-sum-exp.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention import ragged_prefill
from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.attention.ragged_prefill import RaggedFn, RaggedLayer, RaggedPrefill
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.elementwise import concat
from baton.kernels.cuda.kv_cache.paged import PagedLayer, find_slots
from baton.kernels.cuda.kv_cache.quantization import change_basis, codec_constants, load_tile
from baton.kernels.cuda.launch import cdiv, dot_block, launch
from baton.kernels.interface import BatchLimits, ForwardBatch, Ints, MLAParams
from baton.kernels.streams import upload

CHUNK_BYTES = 2**28  # of keys and values, unless a step's own tokens need more
# Expanding counts this many times its arithmetic, because it also writes the heads to memory.
_EXPANSION_WEIGHT = 1.5
# The FLOPs that a layer must save. At 450 TFLOP/s, these are the 45 us of two more launches, and
# the 450 us by which launching a whole layer from Python can fall behind the GPU.
MIN_SAVED_FLOPS, MIN_SAVED_FLOPS_OVER_GRAPH = 2e10, 2e11
# An H100 has 132 SMs, and each takes 128 queries of one head. All ranks must use the same figure.
_FILLING_QUERIES = 132 * 128
_GATHER_ROWS = 8


@dataclass(frozen=True)
class MLADims:
    """The sizes of one rank's MLA layer, from which the cost of each form follows."""

    num_heads: int
    kv_lora_rank: int
    rope_dim: int
    nope_dim: int
    value_dim: int

    @classmethod
    def of(cls, layer: MLAParams, width: int) -> Self:
        """`width` is that of a cache row."""
        heads, rank, nope_dim = layer.w_uk.shape
        return cls(heads, rank, width - rank, nope_dim, layer.w_uv.shape[1])

    @property
    def key_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    @property
    def saving_per_pair(self) -> int:
        """The multiplications that a plain head saves for one query and one key."""
        return 2 * self.kv_lora_rank - self.nope_dim - self.value_dim

    @property
    def cost_per_row(self) -> float:
        """The weighted multiplications that expand a cache row for one head."""
        return _EXPANSION_WEIGHT * self.kv_lora_rank * (self.nope_dim + self.value_dim)

    @property
    def min_query_len(self) -> int:
        """The tokens from which a span pays for expanding its prefix.

        For DeepSeek-V3 that is 256 with 128 heads. With 16 heads it is 492, because such a span
        leaves SMs idle, and takes as long as one that fills the GPU.
        """
        plain, filling = self.key_dim + self.value_dim, _FILLING_QUERIES / self.num_heads
        if_idle = (self.cost_per_row + plain * filling) / (plain + self.saving_per_pair)
        return math.ceil(max(self.cost_per_row / self.saving_per_pair, if_idle))

    def choose_spans(self, query_lens: Ints, prefix_lens: Ints) -> tuple[Ints, float]:
        """Returns the spans that gain, with the longest prefix first, and a layer's saved FLOPs.

        A span's own tokens cost nothing extra, since the absorbed form projects them just as often.
        """
        gains = query_lens >= np.where(prefix_lens > 0, self.min_query_len, 2)
        spans = np.flatnonzero(gains).astype(np.int32)
        spans = spans[np.argsort(-prefix_lens[spans], kind="stable")]
        queries, prefixes = query_lens[spans].astype(float), prefix_lens[spans].astype(float)
        pairs = float(queries @ (prefixes + queries / 2))
        saved = pairs * self.saving_per_pair - float(prefixes.sum()) * self.cost_per_row
        return spans, 2 * self.num_heads * saved


@dataclass(frozen=True)
class _Chunk:
    first_piece: int  # in `UnabsorbedStep.pieces`
    piece_lens: Ints  # one piece for each of the step's first spans
    num_queries: int
    attend: RaggedFn


@dataclass(frozen=True)
class UnabsorbedStep:
    """One step's plan, which each layer runs."""

    dims: MLADims
    buffers: Sequence[Tensor]  # for a chunk's latents, keys and values
    chunks: Sequence[_Chunk]
    pieces: Tensor  # for each: its span, its first cache row, its first row in the chunk, its rows
    indices: Tensor | None  # the tokens of the unabsorbed spans, or None for all in their order
    # The other spans, if there are any, as a batch of their own.
    absorbed_indices: Tensor
    absorbed_tokens: TokenMetadata | None
    absorbed_metadata: AttentionMetadata | None

    def attend(
        self,
        q_nope: Tensor,
        q_rope: Tensor,
        layer: MLAParams,
        cache: PagedLayer,
        absorbed: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Implements `Ops.mla`. `absorbed` gets the two parts of the other spans' queries."""
        dims, num_tokens = self.dims, len(q_nope)
        # The step that measures the working memory at start-up takes only one of the two forms.
        # Borrowing what the absorbed form needs makes that measurement hold for both.
        widths = dims.kv_lora_rank, dims.kv_lora_rank + dims.rope_dim, dims.kv_lora_rank
        borrowed = [q_nope.new_empty(num_tokens, dims.num_heads, width) for width in widths]
        del borrowed
        if self.indices is None:
            return self._attend_chunks(q_nope, q_rope, layer, cache)
        # The absorbed spans run first, so that no other result adds to their memory.
        unabsorbed = partial(self._attend_chunks, layer=layer, cache=cache)
        results = [
            (indices, run(q_nope.index_select(0, indices), q_rope.index_select(0, indices)))
            for indices, run in ((self.absorbed_indices, absorbed), (self.indices, unabsorbed))
            if len(indices)
        ]
        out = q_nope.new_empty(num_tokens, dims.num_heads * dims.value_dim)
        for indices, result in results:
            out.index_copy_(0, indices, result)
        return out

    def _attend_chunks(
        self, q_nope: Tensor, q_rope: Tensor, layer: MLAParams, cache: PagedLayer
    ) -> Tensor:
        heads = self.dims.num_heads
        q = concat([q_nope, q_rope], heads).view(len(q_nope), heads, -1)
        first, *later = self.chunks
        out, lse = first.attend(q, *self.expand(first, layer, cache))
        for chunk in later:
            result = chunk.attend(q[: chunk.num_queries], *self.expand(chunk, layer, cache))
            ragged_prefill.merge_into(out, lse, *result)
        return out.flatten(1)

    def expand(self, chunk: _Chunk, layer: MLAParams, cache: PagedLayer) -> tuple[Tensor, Tensor]:
        """Returns a chunk's keys and values, as `[rows, num_heads, dim]`."""
        dims, num_rows = self.dims, int(chunk.piece_lens.sum())
        rows, keys, values = (each[:num_rows] for each in self.buffers)
        launch(
            _gather_rows,
            (cdiv(int(chunk.piece_lens.max()), _GATHER_ROWS), len(chunk.piece_lens)),
            *(rows, *cache.kernel_args, self.pieces, chunk.first_piece, float(layer.kv_scale)),
            *(cache.page_rows, cache.pitch, cache.width, _GATHER_ROWS, dot_block(cache.width)),
            **codec_constants(cache.codec),
        )
        rows = change_basis(rows, cache.codec, inverse=True) if cache.codec else rows
        latents, rope_keys = torch.split(rows, [dims.kv_lora_rank, dims.rope_dim], dim=1)
        # cuBLAS follows the strides of these views, so nothing is copied.
        nope_keys = keys[..., : dims.nope_dim].transpose(0, 1)
        torch.bmm(latents.expand(dims.num_heads, -1, -1), layer.w_uk.weight, out=nope_keys)
        keys[..., dims.nope_dim :] = rope_keys[:, None]
        torch.mm(latents, layer.w_uv.weight.flatten(0, 1).T, out=values.flatten(1))
        return keys, values


class UnabsorbedMLA:
    """Plans the unabsorbed form for the layers of one KV group, and holds a chunk's memory."""

    def __init__(
        self,
        create_prefill: Callable[[RaggedLayer], RaggedPrefill],
        dims: MLADims,
        scale: float,
        limits: BatchLimits,
        dtype: torch.dtype,
        device: torch.device,
        chunk_rows: int | None = None,
    ) -> None:
        """`chunk_rows` overrides the size of a chunk, which must hold a step's own tokens."""
        self._dims, self._device = dims, device
        heads, num_tokens = dims.num_heads, limits.max_num_tokens
        row_bytes = heads * (dims.key_dim + dims.value_dim) * dtype.itemsize
        all_rows = limits.max_num_spans * limits.context_length
        self._capacity = chunk_rows or max(num_tokens, min(CHUNK_BYTES // row_bytes, all_rows))
        rows = [dims.kv_lora_rank + dims.rope_dim], [heads, dims.key_dim], [heads, dims.value_dim]
        self._buffers = [
            torch.empty(self._capacity, *each, dtype=dtype, device=device) for each in rows
        ]
        # Chunks of the same lengths share a plan, and each prefix that ends adds at most two.
        num_prefixes = max(1, num_tokens // dims.min_query_len)
        max_spans = [limits.max_num_spans, *[num_prefixes] * 2 * num_prefixes]
        self._prefill = create_prefill(
            RaggedLayer(heads, scale, dtype, device, num_tokens, max_spans)
        )

    def prefers_eager(self, batch: ForwardBatch) -> bool:
        """Whether a batch gains more from this form than from a graph, which is always absorbed."""
        if batch.is_decode:
            return False
        query_lens = np.diff(batch.query_start_loc)
        _, saved = self._dims.choose_spans(query_lens, batch.seq_lens - query_lens)
        return saved >= MIN_SAVED_FLOPS_OVER_GRAPH

    def plan(self, metadata: AttentionMetadata) -> UnabsorbedStep | None:
        """Plans an eager step, or returns None if all of it should stay absorbed."""
        query_lens = np.diff(metadata.query_start_loc)
        spans, saved = self._dims.choose_spans(query_lens, metadata.seq_lens - query_lens)
        return self.plan_spans(metadata, spans) if len(spans) and saved >= MIN_SAVED_FLOPS else None

    def plan_spans(self, metadata: AttentionMetadata, spans: Ints) -> UnabsorbedStep:
        """Plans a step in which `spans` are unabsorbed. They have the longest prefix first."""
        query_lens = np.diff(metadata.query_start_loc)
        qo_indptr = _offsets(query_lens[spans])
        chunks: list[_Chunk] = []
        pieces, num_pieces = [], 0
        plans: dict[tuple[bool, bytes], RaggedFn] = {}
        for firsts, lens in self._divide(query_lens[spans], metadata.seq_lens[spans]):
            causal, count, kv_indptr = not chunks, len(lens), _offsets(lens)
            if (key := (causal, lens.tobytes())) not in plans:
                arrays = qo_indptr[: count + 1], kv_indptr
                plans[key] = self._prefill.plan(len(plans), *arrays, causal=causal)
            chunks.append(_Chunk(num_pieces, lens, int(qo_indptr[count]), plans[key]))
            pieces.append(np.stack([spans[:count], firsts, kv_indptr[:-1], lens], axis=1))
            num_pieces += count

        others = np.setdiff1d(np.arange(len(query_lens), dtype=np.int32), spans)
        own_tokens, other_tokens = (_tokens_of(metadata, each) for each in (spans, others))
        other_spans, other_starts = (
            np.repeat(others, query_lens[others]),
            _offsets(query_lens[others]),
        )
        positions = other_tokens + (metadata.seq_lens - metadata.query_start_loc[1:])[other_spans]
        arrays_of_others = positions.astype(np.int32), other_spans, other_starts
        table = np.concatenate(pieces, dtype=np.int32).ravel()
        sent = upload([table, own_tokens, other_tokens, *arrays_of_others], self._device)
        tokens = absorbed = None
        if len(others):
            seq_lens, block_table = metadata.seq_lens[others], metadata.block_table[others]
            bounds = int(query_lens[others].max()), int(seq_lens.max())
            tokens = TokenMetadata(sent[3], sent[4], sent[5], *bounds)
            absorbed = AttentionMetadata(other_starts, seq_lens, block_table, metadata.page_size)
        indices = None if np.array_equal(spans, np.arange(len(query_lens))) else sent[1]
        return UnabsorbedStep(
            self._dims, self._buffers, chunks, sent[0], indices, sent[2], tokens, absorbed
        )

    def warm_up(self, layer: MLAParams, cache: PagedLayer) -> None:
        """Loads all the kernels, by attending to the first rows of `cache`'s first span."""
        dims, span = self._dims, np.zeros(1, np.int32)
        step = self.plan_spans(AttentionMetadata(_offsets(span + 1), span + 1, span[None], 1), span)
        q = self._buffers[0].new_zeros(1, dims.num_heads, dims.key_dim)
        chunk = step.chunks[0]
        results = [chunk.attend(q, *step.expand(chunk, layer, cache)) for _ in range(2)]
        ragged_prefill.merge_into(*results[0], *results[1])

    def _divide(self, query_lens: Ints, seq_lens: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Yields each chunk's pieces, as the first cache row and the number of rows of each span.

        The prefixes get equal shares of a chunk, so those that are left are always the first ones.
        """
        left, own = seq_lens - query_lens, query_lens
        while len(left):
            share = (self._capacity - int(own.sum())) // max(1, int(np.count_nonzero(left)))
            taken = np.minimum(left, share)
            left = left - taken
            yield left, taken + own
            left = left[left > 0]
            own = np.zeros_like(left)


def _offsets(lengths: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def _tokens_of(metadata: AttentionMetadata, spans: Ints) -> np.ndarray:
    """Returns the indices of these spans' tokens in the batch, as int64."""
    lengths = np.diff(metadata.query_start_loc)[spans]
    shifts = metadata.query_start_loc[spans] - _offsets(lengths)[:-1]
    return np.arange(lengths.sum(), dtype=np.int64) + np.repeat(shifts, lengths)


@triton.jit(do_not_specialize=["first_piece"])
def _gather_rows(
    out: tl.tensor, cache: tl.tensor, page_offsets: tl.tensor, pages: tl.tensor, pieces: tl.tensor,
    first_piece: tl.tensor, kv_scale: tl.tensor,
    PAGE_ROWS: tl.constexpr, PITCH: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, CODEC: tl.constexpr, HADAMARD: tl.constexpr,
) -> None:  # fmt: skip
    """Copies a tile of one piece's cache rows to `out`, dequantized but in the cache's basis."""
    piece = pieces + 4 * (first_piece + tl.program_id(1))
    if tl.program_id(0) * BLOCK_M >= tl.load(piece + 3):
        return
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column, exists = tl.arange(0, BLOCK_N)[None, :], row < tl.load(piece + 3)
    table = pages + tl.load(page_offsets + tl.load(piece))
    row_ptrs = cache + find_slots(table, tl.load(piece + 1) + row, exists, PAGE_ROWS) * PITCH
    like = tl.zeros([1, BLOCK_N], tl.float32)
    tile = load_tile(row_ptrs, exists, like, 0, WIDTH, WIDTH, CODEC, HADAMARD) * kv_scale
    target = out + (tl.load(piece + 2) + row).to(tl.int64) * WIDTH + column
    tl.store(target, tile.to(out.dtype.element_ty), exists & (column < WIDTH))
