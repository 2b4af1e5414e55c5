"""Exact top-k over long rows of scores, by way of their maxima over runs of 8 and of 64.

The best k scores lie within the k runs that have the best maxima, provided that ties always go to
the lower index. One program therefore selects k runs of 64, then k runs of 8 within those, and then
k scores. It reads only a small multiple of k values, however long the row is. The maxima are
computed by the kernel that produces the scores, which runs on the whole GPU.

Scores are stored as *ranks*: int32 values that are ordered like the floats. A row is allocated in
*units*, each of which has room for 1,024 ranks and their maxima.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import cdiv, launch, next_pow2, num_sms

FANOUT = tl.constexpr(8)
ABSENT = tl.constexpr(-(2**31))  # lower than the rank of any score
_UNIT_SCORES = 1024  # the scores in a unit, which also keeps the maxima aligned for vector loads
_MIN_SPLITS = 16  # the programs that share one row of a library's logits


def words_per_row(max_scores: int) -> int:
    """Returns the int32 elements that `store_scores` needs for a row of `max_scores` scores."""
    return cdiv(max_scores, _UNIT_SCORES) * (_UNIT_SCORES + _UNIT_SCORES // 8 + _UNIT_SCORES // 64)


def select_topk(ranks: Tensor, positions: Tensor, stride: int, limit: int, out: Tensor) -> None:
    """Fills each row of `out` with the indices of its best scores, in ascending order.

    `ranks` is `[num_tokens, words_per_row]`. A token has `(position + 1) // stride` scores, and
    never more than `limit`. If `out` has room for all of them, they need not have been stored.
    """
    assert ranks.dtype == torch.int32
    top_k = out.shape[1]
    block = next_pow2(max(8 * top_k, cdiv(limit, 64)))
    args = ranks, positions, out, ranks.stride(0) // words_per_row(1), stride, top_k, block
    launch(_select_topk, (len(out),), *args, num_warps=min(max(block // 256, 1), 16))


def store_logits(logits: Tensor, lengths: Tensor, ranks: Tensor) -> None:
    """Stores the first `lengths` scores of each row of `logits` in `ranks`, for `select_topk`."""
    splits = max(_MIN_SPLITS, 4 * num_sms(ranks.device) // len(logits))
    grid = len(logits), min(splits, cdiv(logits.shape[1], _UNIT_SCORES))
    units = ranks.stride(0) // words_per_row(1)
    launch(_store_logits, grid, logits, lengths, ranks, logits.stride(0), units, _UNIT_SCORES)


@triton.jit(do_not_specialize=["units"])
def _store_logits(
    logits: tl.tensor,
    lengths: tl.tensor,
    ranks: tl.tensor,
    stride: tl.tensor,
    units: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    count = tl.load(lengths + row)
    for start in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
        index = start + tl.arange(0, BLOCK)[:, None]
        scores = tl.load(logits + row.to(tl.int64) * stride + index, index < count, other=0.0)
        store_scores(ranks, units, row, start, scores.to(tl.float32), count)


@triton.jit
def store_scores(
    ranks: tl.tensor,
    units: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    scores: tl.tensor,
    counts: tl.tensor,
) -> None:
    """Stores a `[keys, rows]` tile of scores as ranks, along with their maxima.

    The tile begins at key `start`, which is a multiple of 64. `counts` is each row's number of
    scores.
    """
    BLOCK_N: tl.constexpr = scores.shape[0]
    BLOCK_M: tl.constexpr = scores.shape[1]
    # This maps floats to integers of the same order, with both zeros mapping to 0.
    bits = scores.to(tl.int32, bitcast=True)
    index = start + tl.arange(0, BLOCK_N)[:, None]
    tile_ranks = tl.where(index < counts, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), ABSENT)
    tl.store(_level(ranks, units, row, 0) + index, tile_ranks, index < counts)
    tile_ranks = tl.max(tl.reshape(tile_ranks, [BLOCK_N // FANOUT, FANOUT, BLOCK_M]), 1)
    index = start // FANOUT + tl.arange(0, BLOCK_N // FANOUT)[:, None]
    tl.store(_level(ranks, units, row, 1) + index, tile_ranks, index * FANOUT < counts)
    tile_ranks = tl.max(tl.reshape(tile_ranks, [BLOCK_N // 64, FANOUT, BLOCK_M]), 1)
    index = start // 64 + tl.arange(0, BLOCK_N // 64)[:, None]
    tl.store(_level(ranks, units, row, 2) + index, tile_ranks, index * 64 < counts)


@triton.jit
def _level(ranks: tl.tensor, units: tl.tensor, row: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Points to a row's ranks (level 0), its maxima of 8 (level 1) or of 64 (level 2)."""
    before = tl.where(level > 0, 1024, 0) + tl.where(level > 1, 128, 0)
    return ranks + (row.to(tl.int64) * (1024 + 128 + 16) + before) * units


@triton.jit(do_not_specialize=["units"], do_not_specialize_on_alignment=["positions", "out"])
def _select_topk(
    ranks: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    units: tl.tensor,
    TOKENS_PER_ROW: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Selects one row's top k, from the coarsest level that is needed down to the scores."""
    row = tl.program_id(0)
    count = (tl.load(positions + row) + 1) // TOKENS_PER_ROW
    out += row.to(tl.int64) * TOP_K
    offset = tl.arange(0, BLOCK)
    if count <= TOP_K:
        tl.store(out + offset, offset, offset < count)
        return
    top_level = (count > BLOCK).to(tl.int32) + (count > FANOUT * BLOCK).to(tl.int32)
    for step in range(top_level + 1):
        level = top_level - step
        length = tl.cdiv(count, 1 << 3 * level)
        run = tl.arange(0, BLOCK // FANOUT)
        chosen = tl.load(out + run, (step > 0) & (run < TOP_K), other=length)
        # Indices are computed from their runs when they are needed, which saves registers.
        first = tl.where(step > 0, chosen, run)[:, None] * FANOUT
        within = tl.arange(0, FANOUT)[None, :]
        pointers = _level(ranks, units, row, level) + first + within
        values = tl.load(pointers, first < length)  # a row has room for whole runs
        values = tl.where(within < length - first, values, ABSENT)
        selected = topk_mask(tl.reshape(values, [BLOCK]), TOP_K)
        out_index = tl.reshape(tl.cumsum(selected.to(tl.int32), 0) - 1, values.shape)
        tl.debug_barrier()  # the threads pass the selected runs to each other through `out`
        tl.store(out + out_index, first + within, tl.reshape(selected, values.shape))
        tl.debug_barrier()


@triton.jit
def topk_mask(ranks: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """Returns a mask of the `TOP_K` highest ranks. Ties go to the lower index.

    It bisects for a threshold that exactly `TOP_K` ranks reach, or else for the rank of the tie.
    """
    high = tl.max(ranks, 0)
    low = tl.min(tl.where(ranks == ABSENT, high, ranks), 0)
    while low < high:
        pivot = _middle(low, high)
        low, high = _narrow(low, high, pivot, tl.sum((ranks >= pivot).to(tl.int32), 0), TOP_K)
    ties_left = TOP_K - tl.sum((ranks > low).to(tl.int32), 0)
    is_tie = ranks == low
    return (ranks > low) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= ties_left))


@triton.jit
def topk_from_memory(
    ranks: tl.tensor,
    count: tl.tensor,
    HIGHEST: tl.constexpr,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stores the indices that `topk_mask` would select, reading `BLOCK` ranks at a time.

    This is for more ranks than a program can hold. A kernel's code size and compile time grow with
    its widest tensor. No rank may exceed `HIGHEST`.
    """
    low, high = tl.full([], ABSENT + 1, tl.int32), tl.full([], HIGHEST, tl.int32)
    while low < high:
        pivot = _middle(low, high)
        low, high = _narrow(low, high, pivot, _count_above(ranks, count, pivot - 1, BLOCK), TOP_K)
    ties_left = TOP_K - _count_above(ranks, count, low, BLOCK)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = tl.load(ranks + index, index < count, other=ABSENT)
        ties = (values == low).to(tl.int32)
        selected = (values > low) | ((values == low) & (tl.cumsum(ties, 0) <= ties_left))
        tl.store(out + tl.cumsum(selected.to(tl.int32), 0) - 1, index, selected)
        out += tl.sum(selected.to(tl.int32), 0)
        ties_left -= tl.sum(ties, 0)


@triton.jit
def _count_above(
    ranks: tl.tensor, count: tl.tensor, pivot: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    above = tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        above += (tl.load(ranks + index, index < count, other=ABSENT) > pivot).to(tl.int32)
    return tl.sum(above, 0)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Returns the midpoint, rounded up, without overflowing."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def _narrow(
    low: tl.tensor, high: tl.tensor, pivot: tl.tensor, reached: tl.tensor, TOP_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the bisection's next bounds, given how many ranks `reached` the pivot."""
    return (
        tl.where(reached >= TOP_K, pivot, low),
        tl.where(reached > TOP_K, high, tl.where(reached == TOP_K, pivot, pivot - 1)),
    )
