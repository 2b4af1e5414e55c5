"""Quantizes an indexer's keys and queries in Triton, as `reference.indexer_quantization` defines.

A page has the codes of all its keys, and then their scales, which is the layout that DeepGEMM and
FlashInfer read. The scales of one key or one query head are handled as one int32, its *scale word*.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.cache.indexer_format import FP4_BLOCK, IndexerCodec
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.paged import PagedLayer, token_slots
from baton.kernels.cuda.kv_cache.quantization import plain_hadamard
from baton.kernels.cuda.launch import cdiv, launch

_BLOCK = 2048  # the features that one program handles
_FP4_BLOCK = tl.constexpr(FP4_BLOCK)


@dataclass(frozen=True)
class IndexerQueries:
    """The queries of a batch, in the format of the keys that they are multiplied with."""

    values: Tensor  # [num_tokens, heads * width], or the codes: [num_tokens, heads, code_bytes]
    # [num_tokens, heads]. For FP8, they have been multiplied by the queries' scales.
    weights: Tensor
    scale_words: Tensor | None = None  # [num_tokens, heads] int32, only for FP4


def write_keys(x: Tensor, tokens: TokenMetadata, target: PagedLayer) -> None:
    """Implements `Ops.write_cache` for an indexer's quantized keys."""
    rows = _BLOCK // target.width
    launch(
        _write_keys,
        (cdiv(len(x), rows),),
        *(x, tokens.positions, tokens.span_indices, *target.kernel_args, len(x)),
        PAGE_ROWS=target.page_rows,
        BLOCK_M=rows,
        CODEC=target.indexer_codec,
    )


def quantize_queries(q: Tensor, weights: Tensor, codec: IndexerCodec | None) -> IndexerQueries:
    """Rotates and quantizes `[num_tokens, heads * width]`, unless there is no `codec`."""
    if codec is None:
        return IndexerQueries(q, weights)
    out = IndexerQueries(
        values=q.new_empty(*weights.shape, codec.code_bytes, dtype=torch.uint8),
        weights=torch.empty_like(weights, dtype=torch.float32),
        scale_words=torch.empty_like(weights, dtype=torch.int32) if codec.is_fp4 else None,
    )
    rows = _BLOCK // codec.num_features
    args = q, weights, out.values, out.weights, out.scale_words, weights.numel()
    launch(_quantize_queries, (cdiv(weights.numel(), rows),), *args, BLOCK_M=rows, CODEC=codec)
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _write_keys(
    x: tl.tensor, positions: tl.tensor, spans: tl.tensor, memory: tl.tensor,
    page_offsets: tl.tensor, pages: tl.tensor, num_tokens: tl.tensor,
    PAGE_ROWS: tl.constexpr, BLOCK_M: tl.constexpr, CODEC: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = CODEC.num_features
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    slot, is_real = token_slots((positions, spans, page_offsets, pages, num_tokens), row, PAGE_ROWS)
    keys = tl.load(x + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], is_real[:, None], 0.0)
    store_keys(keys.to(tl.float32), memory, slot, is_real, PAGE_ROWS, CODEC)


@triton.jit(do_not_specialize=["num_heads"])
def _quantize_queries(
    q: tl.tensor, weights: tl.tensor, out: tl.tensor, out_weights: tl.tensor,
    scale_words: tl.tensor, num_heads: tl.tensor, BLOCK_M: tl.constexpr, CODEC: tl.constexpr,
) -> None:  # fmt: skip
    """`num_heads` counts the heads of all tokens."""
    WIDTH: tl.constexpr = CODEC.num_features
    CODE_BYTES: tl.constexpr = CODEC.code_bytes
    head = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    exists = head < num_heads
    x = tl.load(q + head[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], exists[:, None], 0.0)
    codes, words = _quantize(x.to(tl.float32), CODEC)
    column = tl.arange(0, CODE_BYTES)[None, :]
    tl.store(out + head[:, None] * CODE_BYTES + column, codes, exists[:, None])
    weight = tl.load(weights + head, exists).to(tl.float32)
    if CODEC.is_fp4:
        tl.store(scale_words + head, words, exists)
    else:
        weight *= words.to(tl.float32, bitcast=True)
    tl.store(out_weights + head, weight, exists)


@triton.jit
def store_keys(
    x: tl.tensor,
    memory: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    PAGE_ROWS: tl.constexpr,
    CODEC: tl.constexpr,
) -> None:
    """Quantizes `[keys, features]` float32 into the `[keys]` slots of one layer's `memory`."""
    codes, words = _quantize(x, CODEC)
    code_ptrs, word_ptrs = locate_keys(memory, slots, PAGE_ROWS, CODEC)
    tl.store(code_ptrs, codes, mask[:, None])
    tl.store(word_ptrs, words, mask)


@triton.jit
def locate_keys(
    memory: tl.tensor, slots: tl.tensor, PAGE_ROWS: tl.constexpr, CODEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Points to the `[keys, code_bytes]` codes and the `[keys]` scale words in `slots`."""
    CODE_BYTES: tl.constexpr = CODEC.code_bytes
    PAGE_BYTES: tl.constexpr = PAGE_ROWS * CODEC.width
    page, row = slots // PAGE_ROWS * PAGE_BYTES, slots % PAGE_ROWS
    codes = memory + (page + row * CODE_BYTES)[:, None] + tl.arange(0, CODE_BYTES)[None, :]
    words = memory.to(tl.pointer_type(tl.int32)) + (page + PAGE_ROWS * CODE_BYTES) // 4 + row
    return codes, words


@triton.jit
def decode_fp8(codes: tl.tensor) -> tl.tensor:
    """Converts E4M3 bytes to float16 values that are too small by 2 ** 8, without FP8 hardware."""
    return (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080).to(
        tl.float16, bitcast=True
    )


@triton.jit
def decode_fp4(pairs: tl.tensor, words: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Converts `[rows, code_bytes]` to the even and the odd features, and to `[rows]` scales.

    The features are float16, in units of the largest scale among their row's blocks.
    """
    ROWS: tl.constexpr = pairs.shape[0]
    BLOCKS: tl.constexpr = pairs.shape[1] * 2 // _FP4_BLOCK
    exponents = words[:, None] >> 8 * tl.arange(0, BLOCKS)[None, :] & 0xFF
    largest = words & 0xFF
    for block in tl.static_range(1, BLOCKS):
        largest = tl.maximum(largest, words >> 8 * block & 0xFF)
    # E2M1's bits, moved to their places in a float16, give a value that is too small by 2 ** 14.
    factors = tl.maximum(29 - (largest[:, None] - exponents), 0) << 10
    factors = factors.to(tl.int16).to(tl.float16, bitcast=True)[:, :, None]
    factors = tl.reshape(tl.broadcast_to(factors, [ROWS, BLOCKS, _FP4_BLOCK // 2]), pairs.shape)
    wide = pairs.to(tl.int16)
    even = (wide << 12 >> 3 & -0x7200).to(tl.float16, bitcast=True) * factors
    odd = (wide << 8 >> 3 & -0x7200).to(tl.float16, bitcast=True) * factors
    return even, odd, (largest << 23).to(tl.float32, bitcast=True)


@triton.jit
def _quantize(x: tl.tensor, CODEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the `[rows, code_bytes]` codes and the `[rows]` scale words of `[rows, features]`."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    BLOCKS: tl.constexpr = WIDTH // CODEC.block_size
    MANTISSA: tl.constexpr = CODEC.mantissa_bits
    blocks = tl.reshape(plain_hadamard(x), [ROWS, BLOCKS, WIDTH // BLOCKS])
    floor = tl.full([], CODEC.min_block_max, tl.float32)
    ratios = tl.maximum(tl.max(tl.abs(blocks), 2), floor) * (1 / CODEC.max_value)
    exponents = ratios.to(tl.int32, bitcast=True) + 0x7FFFFF >> 23  # rounds up to a power of two
    scaled = tl.abs(blocks) * (254 - exponents << 23).to(tl.float32, bitcast=True)[:, :, None]
    # Adding a float whose last bit is worth one step of the format rounds to such steps.
    min_normal = tl.full([], CODEC.min_normal, tl.float32)
    power = tl.maximum(scaled, min_normal).to(tl.int32, bitcast=True) >> 23
    shifter = power + (23 - MANTISSA) << 23
    steps = (scaled + shifter.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - shifter
    codes = steps + (power - (min_normal.to(tl.int32, bitcast=True) >> 23) << MANTISSA)
    signs = blocks.to(tl.int32, bitcast=True) >> 31
    if CODEC.is_fp4:
        even, odd = tl.split(tl.reshape(codes & 7 | signs & 8, [ROWS, WIDTH // 2, 2]))
        packed = even | odd << 4
        words = tl.sum(exponents << 8 * tl.arange(0, BLOCKS)[None, :], 1)
    else:
        packed = tl.reshape(codes | signs & 0x80, [ROWS, WIDTH])
        words = tl.reshape(exponents, [ROWS]) << 23
    return packed.to(tl.uint8), words
