"""Split-KV: a long context is divided among several programs, whose results are then merged.

The splits follow the contexts' actual lengths. If each context got the same number, the programs of
one long context would keep running long after those of a batch of short ones had ended.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.device_math import LOG2_E
from baton.kernels.cuda.launch import cdiv, launch, next_pow2
from baton.kernels.interface import Ints

_MAX_SPLITS = 128  # a merge reads one context's splits in a loop
_MERGE_FEATURES = 512  # the features of the result that one program merges
_MERGE_SPLITS = 8  # the splits that it reads at once


def num_spare_tiles(num_kv_heads: int, sm_count: int) -> int:
    """Returns how many tiles the splits may add to a batch. A tile has a program for each KV head.

    No program then gets more than half of an even share, given that an SM runs two at a time.
    """
    return cdiv(4 * sm_count, num_kv_heads)


def split_length(lengths: Ints, num_tiles: Ints | int, num_spare: int, minimum: int) -> int:
    """Returns the length at which to split contexts, so that at most `num_spare` tiles are added.

    Each context is read by its `num_tiles` tiles of queries.
    """
    total = int((lengths.astype(np.int64) * num_tiles).sum())
    return max(cdiv(total, num_spare), cdiv(int(lengths.max()), _MAX_SPLITS), minimum)


def offsets(counts: Ints) -> Ints:
    """Returns where each of several consecutive runs starts, and where the last one ends."""
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return starts


def enumerate_runs(counts: Ints) -> tuple[Ints, Ints]:
    """Returns the run of each element of several consecutive runs, and its index within it."""
    runs = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return runs, np.arange(len(runs), dtype=np.int32) - offsets(counts)[runs]


def merge_attention_states(
    partials: Tensor,
    lse: Tensor,
    out: Tensor,
    sinks: Tensor | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    """Merges partial attention results in `out`, which is `[num_tokens, num_heads, head_dim]`.

    `partials` has such a result for each split. Alternatively, token i has the rows from
    `starts[i]` to `starts[i + 1]` of it, and is left as it is if it has none.

    `lse` is the log-sum-exp of each partial result's scores, in base 2, as FlashInfer returns it.
    `sinks` are for partial results that do not include them.
    """
    num_tokens, heads, width = out.shape
    vectors = max(1, _MERGE_FEATURES // next_pow2(width))
    launch(
        _merge,
        (cdiv(num_tokens * heads, vectors),),
        *(partials, lse, sinks, starts, out, len(partials), num_tokens),
        HEADS=heads,
        WIDTH=width,
        BLOCK_M=vectors,
        BLOCK_N=next_pow2(width),
        BLOCK_S=1 if starts is None else _MERGE_SPLITS,
    )
    return out


def compile_merge(like: Tensor, sinks: Tensor | None, *, has_starts: bool) -> None:
    """Compiles the merge for results like `like`, which the worker's warm-up may not launch."""
    partials = like.new_zeros(1, *like.shape)
    starts = like.new_zeros(len(like) + 1, dtype=torch.int32) if has_starts else None
    merge_attention_states(partials, partials[..., 0].float(), like, sinks, starts)


@triton.jit(do_not_specialize=["num_splits", "num_tokens"])
def _merge(
    partials: tl.tensor, lse: tl.tensor, sinks: tl.tensor, starts: tl.tensor, out: tl.tensor,
    num_splits: tl.tensor, num_tokens: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    token, head, column = vector // HEADS, vector % HEADS, tl.arange(0, BLOCK_N)[None, :]
    if starts is None:
        first, stride, counts = token, num_tokens, tl.where(token < num_tokens, num_splits, 0)
    else:
        first, stride = tl.load(starts + token, token < num_tokens, other=0), 1
        counts = tl.load(starts + token + 1, token < num_tokens, other=0) - first

    running_max = tl.full([BLOCK_M], -1e30, tl.float32)
    exp_sum = tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        running_max = tl.maximum(tl.load(sinks + head) * LOG2_E, running_max)
        exp_sum += 1
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, tl.max(counts), BLOCK_S):
        split = done + tl.arange(0, BLOCK_S)[:, None]
        source = (first[None, :] + split * stride).to(tl.int64) * HEADS + head[None, :]
        is_split = split < counts[None, :]
        split_lse = tl.load(lse + source, is_split, other=float("-inf"))
        mask = is_split[:, :, None] & (column < WIDTH)[None, :, :]
        values = tl.load(
            partials + source[:, :, None] * WIDTH + column[None, :, :], mask, other=0.0
        )
        new_max = tl.maximum(running_max, tl.max(split_lse, 0))
        weights = tl.exp2(split_lse - new_max[None, :])
        rescale = tl.exp2(running_max - new_max)
        exp_sum = exp_sum * rescale + tl.sum(weights, 0)
        acc = acc * rescale[:, None] + tl.sum(values.to(tl.float32) * weights[:, :, None], 0)
        running_max = new_max
    merged = (acc / tl.where(counts > 0, exp_sum, 1.0)[:, None]).to(out.dtype.element_ty)
    tl.store(
        out + vector[:, None] * WIDTH + column, merged, (counts > 0)[:, None] & (column < WIDTH)
    )
