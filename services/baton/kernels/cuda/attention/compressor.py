"""The kernel of DeepSeek-V4's KV compressor, which `CompressorParams` describes."""

import triton
import triton.language as tl

from baton.kernels.cuda.attention.rope import pair_partners, rope_constants, rotate_pairs
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.indexer_keys import store_keys
from baton.kernels.cuda.kv_cache.paged import PagedLayer, find_slots
from baton.kernels.cuda.kv_cache.quantization import codec_constants, quantize_runs, run_length
from baton.kernels.cuda.launch import launch, next_pow2
from baton.kernels.params import CompressorParams

_BLOCK = 8192  # the values that one program reads at a time


def compress_kv(
    tokens: TokenMetadata, layer: CompressorParams, source: PagedLayer, target: PagedLayer
) -> None:
    """Implements `Ops.compress_kv`.

    Every token gets a program, which exits unless the token ends a block. A graph therefore needs
    no list of the blocks.
    """
    columns = next_pow2(target.width)
    num_inputs = target.tokens_per_row * (1 + layer.overlap)
    launch(
        _compress,
        (len(tokens.positions),),
        *(tokens.positions, tokens.span_indices, *source.kernel_args, *target.kernel_args),
        *(layer.bias, layer.norm.weight, layer.norm.eps, layer.rotary.cos_sin_cache),
        SOURCE_PAGE=source.page_rows,
        TARGET_PAGE=target.page_rows,
        TOKENS_PER_ROW=target.tokens_per_row,
        BLOCKS=1 + layer.overlap,
        WIDTH=target.width,
        HEAD_DIM=layer.rotary.head_dim,
        BLOCK_M=min(next_pow2(num_inputs), max(1, _BLOCK // columns)),
        BLOCK_N=columns,
        PITCH=target.pitch,
        RUN=run_length(target.codec) if target.codec else 0,
        INDEXER_CODEC=target.indexer_codec,
        **rope_constants(layer.rotary) | codec_constants(target.codec),
        num_warps=8,
    )


@triton.jit
def _compress(
    positions: tl.tensor, spans: tl.tensor, source: tl.tensor, source_offsets: tl.tensor,
    source_pages: tl.tensor, target: tl.tensor, target_offsets: tl.tensor, target_pages: tl.tensor,
    bias: tl.tensor, norm: tl.tensor, eps: tl.tensor, cos_sin: tl.tensor,
    SOURCE_PAGE: tl.constexpr, TARGET_PAGE: tl.constexpr, TOKENS_PER_ROW: tl.constexpr,
    BLOCKS: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, OFFSET: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    SIGN: tl.constexpr, PITCH: tl.constexpr, RUN: tl.constexpr, CODEC: tl.constexpr,
    HADAMARD: tl.constexpr, INDEXER_CODEC: tl.constexpr,
) -> None:  # fmt: skip
    end = tl.load(positions + tl.program_id(0)) + 1
    if (end <= 0) | (end % TOKENS_PER_ROW != 0):
        return
    span = tl.load(spans + tl.program_id(0))
    table = source_pages + tl.load(source_offsets + span)
    column = tl.arange(0, BLOCK_N)

    # Each element of the tile runs its own online softmax, so that the loop needs no reduction.
    running_max = tl.full([BLOCK_M, BLOCK_N], -1e30, tl.float32)
    exp_sum = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, BLOCKS * TOKENS_PER_ROW, BLOCK_M):
        index = start + tl.arange(0, BLOCK_M)[:, None]
        position = end - BLOCKS * TOKENS_PER_ROW + index
        exists = (position >= 0) & (position < end)
        mask = exists & (column < WIDTH)[None, :]
        # With overlap, the previous block gives its first halves, and this block its second halves.
        feature = index // TOKENS_PER_ROW * WIDTH + column[None, :]
        row = source + find_slots(table, position, exists, SOURCE_PAGE) * (2 * BLOCKS * WIDTH)
        values = tl.load(row + feature, mask, other=0.0).to(tl.float32)
        gates = tl.load(row + BLOCKS * WIDTH + feature, mask, other=float("-inf")).to(tl.float32)
        gates += tl.load(bias + index % TOKENS_PER_ROW * (BLOCKS * WIDTH) + feature, mask, 0.0)
        new_max = tl.maximum(running_max, gates)
        weights, rescale = tl.exp(gates - new_max), tl.exp(running_max - new_max)
        exp_sum = exp_sum * rescale + weights
        acc = acc * rescale + weights * values
        running_max = new_max
    rescale = tl.exp(running_max - tl.max(running_max, 0)[None, :])
    pooled = tl.where(column < WIDTH, tl.sum(acc * rescale, 0) / tl.sum(exp_sum * rescale, 0), 0.0)

    pooled *= tl.rsqrt(tl.sum(pooled * pooled, 0) / WIDTH + eps)
    pooled *= tl.load(norm + column, column < WIDTH, other=0.0)
    dim = column % HEAD_DIM
    partner = pair_partners(dim, OFFSET, PAIRS, INTERLEAVED)
    paired = tl.gather(pooled, tl.minimum(column - dim + partner, BLOCK_N - 1), 0)
    cos_sin += (end - TOKENS_PER_ROW).to(tl.int64) * (2 * PAIRS)
    pooled = rotate_pairs(pooled, paired, dim, partner, cos_sin, OFFSET, PAIRS, INTERLEAVED, SIGN)
    table = target_pages + tl.load(target_offsets + span)
    slot = find_slots(table, end // TOKENS_PER_ROW - 1, end > 0, TARGET_PAGE)
    if INDEXER_CODEC is not None:
        slots = tl.broadcast_to(slot, [1])
        store_keys(pooled[None, :], target, slots, slots >= 0, TARGET_PAGE, INDEXER_CODEC)
    elif CODEC is None:
        tl.store(target + slot * PITCH + column, pooled.to(target.dtype.element_ty), column < WIDTH)
    else:
        first = tl.arange(0, BLOCK_N // RUN)[:, None] * RUN
        runs = tl.reshape(pooled, [BLOCK_N // RUN, RUN])
        quantize_runs(runs, target + slot * PITCH, first, first < WIDTH, WIDTH, CODEC, HADAMARD)
