"""The GPU sampler, which samples the same tokens as `baton.kernels.sampling` in two launches.

`_scan_tiles` spreads each row over the GPU. For each tile of a row it applies the biases, penalties
and masks, and finds the tile's winner. `_sample` then picks the winner of the row.

Nothing is sorted. If a row has top-k, top-p or min-p, the first kernel also writes the maximum of
each *group* of 32 tokens, and the second reads only the groups whose maximum matters:

- The top k tokens lie in the k groups with the greatest maxima. Bisection finds those groups, and
  then the threshold within them.
- Top-p and min-p use rejection. If they drop the winner, they also drop every token that is no more
  likely, so sampling is repeated among the more likely ones. Those are usually few.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels import constants, sampling
from baton.kernels.cuda.launch import cdiv, launch, next_pow2
from baton.kernels.sampling import SAMPLING_PARAMS, SamplerOutput, SamplingMetadata
from baton.kernels.streams import upload

TILE_SIZE = 2048  # a vocabulary of 128K then has a tile for every second SM of an H100
_GROUP_SIZE = 32  # the tokens of one word of a grammar mask
# Fusing a product into a sum would round unlike torch. In a reduction it could also leave the
# threads of one program with different sums, on which they branch.
_EXACT = {"enable_fp_fusion": False}

_GROUP = tl.constexpr(_GROUP_SIZE)
_LOGIT_LIMIT = tl.constexpr(constants.LOGIT_LIMIT)
_GAMMA = tl.constexpr(constants.SPLITMIX_GAMMA)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, constants.SPLITMIX_MULTIPLIERS)
_BELOW_ONE = tl.constexpr(constants.BELOW_ONE)
_PER_OUTPUT = tl.constexpr(sampling.PER_OUTPUT)

# The kernels read a row's inputs as 32-bit words: its record of `SAMPLING_PARAMS`, and then more.
_NUM_PARAMS = SAMPLING_PARAMS.itemsize // 4
_RNG_KEY, _INV_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P = map(tl.constexpr, (0, 2, 3, 4, 5))
_REPETITION, _FREQUENCY, _PRESENCE, _TOP_LOGPROBS = map(tl.constexpr, range(6, _NUM_PARAMS))
_POSITION, _REQ_INDEX, _BIAS_START, _BIAS_END, _MASK, _ROW_WORDS = map(
    tl.constexpr, range(_NUM_PARAMS, _NUM_PARAMS + 6)
)
# The floats that summarize a tile. A mass is a sum of probabilities, relative to the maximum's.
_MAX, _MASS, _WINNER, _WINNER_LOGIT, _RAW_MAX, _RAW_MASS, _SUMMARY_WORDS = map(
    tl.constexpr, range(7)
)


@dataclass(frozen=True)
class _Layout:
    """How a row of logits is divided, and where each part lies in the row's scratch memory.

    That memory is all float32, which holds token ids exactly. It starts with the processed logits.
    """

    vocab: int
    tile: int
    num_tiles: int
    num_groups: int  # in whole tiles, so the last may be padding
    maxima: int  # the offset of each group's maximum
    listed: int  # of the groups that `_list_groups` has found
    summaries: int
    size: int


@cache
def _layout(vocab: int) -> _Layout:
    tile = min(TILE_SIZE, max(2 * _GROUP_SIZE, next_pow2(vocab)))
    num_tiles = cdiv(vocab, tile)
    maxima, num_groups = num_tiles * tile, num_tiles * tile // _GROUP_SIZE
    listed, summaries = maxima + num_groups, maxima + 2 * num_groups
    size = cdiv(summaries + num_tiles * _SUMMARY_WORDS.value, _GROUP_SIZE) * _GROUP_SIZE
    return _Layout(vocab, tile, num_tiles, num_groups, maxima, listed, summaries, size)


def sample(logits: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
    """Implements `Sampler`. Only the top logprobs are computed in torch."""
    logits, (num_rows, vocab) = logits.contiguous(), logits.shape
    layout = _layout(vocab)
    inputs, *biases_and_masks = upload(_pack(metadata, vocab), logits.device)
    scratch = logits.new_empty(num_rows, layout.size, dtype=torch.float32)
    tokens, logprobs = inputs.new_empty(num_rows), scratch.new_empty(num_rows)
    drafts, max_drafts = inputs, 0  # without drafts, any pointer to integers will do
    if metadata.drafts is not None:
        drafts, max_drafts = metadata.drafts, metadata.drafts.shape[1]
    rows, edits = (logits, inputs, scratch), (*biases_and_masks, metadata.token_counts, drafts)
    launch(_scan_tiles, (num_rows, layout.num_tiles), *rows, *edits, max_drafts, layout, **_EXACT)
    tiles = next_pow2(layout.num_tiles)
    launch(_sample, (num_rows,), *rows, tokens, logprobs, layout, tiles, num_warps=8, **_EXACT)
    if metadata.params["top_logprobs"].max() > 0:
        return sampling.with_logprobs(logits, tokens, metadata)
    return SamplerOutput(tokens, logprobs, *(x.new_empty(num_rows, 0) for x in (tokens, logprobs)))


def _pack(metadata: SamplingMetadata, vocab: int) -> list[NDArray[Any]]:
    """Returns the rows' inputs, the biases' tokens and values, and the masks, as flat arrays."""
    inputs = np.empty((len(metadata.params), _ROW_WORDS.value), np.int32)
    inputs[:, :_NUM_PARAMS] = metadata.params.view(np.int32).reshape(-1, _NUM_PARAMS)
    inputs[:, _POSITION.value] = metadata.positions
    inputs[:, _REQ_INDEX.value] = metadata.req_indices
    inputs[:, _BIAS_START.value] = metadata.bias_starts[:-1]
    inputs[:, _BIAS_END.value] = metadata.bias_starts[1:]
    inputs[:, _MASK.value] = -1
    masks = np.empty(0, np.int32)
    if metadata.masked_rows:
        assert metadata.masks is not None
        (count, num_words), masks = metadata.masks.shape, metadata.masks.ravel()
        if count != len(metadata.masked_rows) or num_words * _GROUP_SIZE < vocab:
            raise ValueError(f"expected {len(metadata.masked_rows)} masks of {vocab} bits")
        inputs[metadata.masked_rows, _MASK.value] = np.arange(count) * num_words
    return [inputs.ravel(), metadata.bias_tokens, metadata.bias_values, masks]


@triton.jit(do_not_specialize=["max_drafts"])
def _scan_tiles(
    all_logits: tl.tensor,
    all_inputs: tl.tensor,
    all_scratch: tl.tensor,
    bias_tokens: tl.tensor,
    bias_values: tl.tensor,
    masks: tl.tensor,
    token_counts: tl.tensor,
    drafts: tl.tensor,
    max_drafts: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Processes one tile of one row of logits, and writes its summary."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    inputs, scratch = all_inputs + row * _ROW_WORDS, all_scratch + row * L.size
    summary = scratch + L.summaries + tile * _SUMMARY_WORDS
    group = tile * (L.tile // _GROUP) + tl.arange(0, L.tile // _GROUP)
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    exists = token < L.vocab
    logit = _sanitize(tl.load(all_logits + row * L.vocab + token, exists, other=float("-inf")))
    if tl.load(inputs + _TOP_LOGPROBS) == 0:
        raw_max = tl.max(logit)
        tl.store(summary + _RAW_MAX, raw_max)
        tl.store(summary + _RAW_MASS, tl.sum(tl.where(exists, tl.exp(logit - raw_max), 0.0)))

    logit = _add_biases(logit, token, tile * L.tile, inputs, bias_tokens, bias_values, L.tile)
    logit = _penalize(
        logit, token, inputs, token_counts, drafts + row * max_drafts, max_drafts, L.vocab
    )
    mask = tl.load(inputs + _MASK)
    if mask >= 0:
        words = tl.load(masks + mask + group, group * _GROUP < L.vocab, other=0)
        logit = tl.where((words[:, None] >> (token % _GROUP)) & 1 != 0, logit, -_LOGIT_LIMIT)
    logit = tl.where(exists, _sanitize(logit), float("-inf"))

    maxima = tl.max(logit, 1)
    max_logit, merit = tl.max(maxima), logit
    inv_temp, has_top_k = _load_float(inputs + _INV_TEMPERATURE), tl.load(inputs + _TOP_K) < L.vocab
    if inv_temp != 0:
        if has_top_k | _may_reject(inputs):
            tl.store(scratch + token, logit)
            tl.store(scratch + L.maxima + group, maxima)
        if has_top_k == 0:  # with top-k, only a few tokens need their noise
            score = (logit - max_logit) * inv_temp
            tl.store(summary + _MASS, tl.sum(tl.exp(score)))
            merit = score + _gumbel_noise(_noise_key(inputs), token)
    winner = _first_max(merit, token, L.vocab)
    tl.store(summary + _MAX, max_logit)
    tl.store(summary + _WINNER, winner.to(tl.float32))
    tl.store(summary + _WINNER_LOGIT + 0 * token, logit, token == winner)


@triton.jit
def _add_biases(
    logit: tl.tensor,
    token: tl.tensor,
    first_token: tl.tensor,
    inputs: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Adds the row's biases that fall in the tile. They are adjacent, since they are sorted."""
    row_start, row_end = tl.load(inputs + _BIAS_START), tl.load(inputs + _BIAS_END)
    start, end = row_start, row_start
    for first in range(row_start, row_end, 256):
        entries = first + tl.arange(0, 256)
        biased = tl.load(tokens + entries, entries < row_end, other=first_token + TILE)
        start += tl.sum((biased < first_token).to(tl.int32))
        end += tl.sum((biased < first_token + TILE).to(tl.int32))
    for entry in range(start, end):
        logit = tl.where(token == tl.load(tokens + entry), logit + tl.load(values + entry), logit)
    return logit


@triton.jit
def _penalize(
    logit: tl.tensor,
    token: tl.tensor,
    inputs: tl.tensor,
    token_counts: tl.tensor,
    drafts: tl.tensor,
    max_drafts: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Applies the row's penalties. A row without any does not read its counts."""
    repetition = _load_float(inputs + _REPETITION)
    frequency, presence = _load_float(inputs + _FREQUENCY), _load_float(inputs + _PRESENCE)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        own_counts = token_counts + tl.load(inputs + _REQ_INDEX).to(tl.int64) * VOCAB
        entry = tl.load(own_counts + token, token < VOCAB, other=0)
        for column in range(max_drafts):
            entry += tl.where(token == tl.load(drafts + column), _PER_OUTPUT, 0)
        count = (entry // _PER_OUTPUT).to(tl.float32)
        penalized = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
        penalized -= frequency * count + tl.where(count > 0, presence, 0.0)
        logit = tl.where(entry > 0, penalized, logit)
    return logit


@triton.jit
def _sample(
    all_logits: tl.tensor,
    all_inputs: tl.tensor,
    all_scratch: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    L: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Samples the token of one row, from what `_scan_tiles` has written."""
    row = tl.program_id(0).to(tl.int64)
    inputs, scratch = all_inputs + row * _ROW_WORDS, all_scratch + row * L.size
    tile = tl.arange(0, TILES)
    summaries, exists = scratch + L.summaries + tile * _SUMMARY_WORDS, tile < L.num_tiles
    maxima = tl.load(summaries + _MAX, exists, other=float("-inf"))
    winners = tl.load(summaries + _WINNER, exists, other=0.0).to(tl.int32)
    max_logit, inv_temp = tl.max(maxima), _load_float(inputs + _INV_TEMPERATURE)
    if inv_temp == 0:
        token = _first_max(maxima, winners, L.vocab)
    else:
        key, top_k = _noise_key(inputs), tl.load(inputs + _TOP_K)
        if top_k < L.vocab:
            # Masked tokens are left out from the start, unless there are no others.
            threshold = tl.where(max_logit > -_LOGIT_LIMIT, -_LOGIT_LIMIT, float("-inf"))
            threshold = _top_k_threshold(
                scratch, L.num_groups, threshold, max_logit, top_k, L, True
            )
            count = _list_groups(scratch, threshold, L)
            threshold = _top_k_threshold(scratch, count, threshold, max_logit, top_k, L, False)
            mass = _mass_above(scratch, count, threshold, max_logit, inv_temp, L)
            token = _gumbel_max(scratch, count, threshold, max_logit, inv_temp, key, L)
        else:
            masses = tl.load(summaries + _MASS, exists, other=0.0)
            mass = tl.sum(masses * tl.exp((maxima - max_logit) * inv_temp))
            logit = tl.load(summaries + _WINNER_LOGIT, exists, other=float("-inf"))
            noisy = (logit - max_logit) * inv_temp + _gumbel_noise(key, winners)
            token = _first_max(noisy, winners, L.vocab)
        if _may_reject(inputs):
            token = _reject_until_kept(token, scratch, inputs, mass, max_logit, inv_temp, key, L)
    tl.store(tokens + row, token)

    if tl.load(inputs + _TOP_LOGPROBS) == 0:
        raw_maxima = tl.load(summaries + _RAW_MAX, exists, other=float("-inf"))
        raw_masses, raw_max = tl.load(summaries + _RAW_MASS, exists, other=0.0), tl.max(raw_maxima)
        raw_mass = tl.sum(raw_masses * tl.exp(raw_maxima - raw_max))
        raw_logit = _sanitize(tl.load(all_logits + row * L.vocab + token))
        tl.store(logprobs + row, raw_logit - raw_max - tl.log(raw_mass))


@triton.jit
def _reject_until_kept(
    token: tl.tensor,
    scratch: tl.tensor,
    inputs: tl.tensor,
    mass: tl.tensor,
    max_logit: tl.tensor,
    inv_temp: tl.tensor,
    key: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    """Returns the winner among the tokens that top-p and min-p keep, given the winner among all.

    Each round ends at a greater logit, and the greatest is always kept.
    """
    top_p, min_p = _load_float(inputs + _TOP_P), _load_float(inputs + _MIN_P)
    threshold = tl.load(scratch + token)
    while threshold < max_logit:
        count = _list_groups(scratch, threshold, L)
        is_dropped = tl.exp((threshold - max_logit) * inv_temp) < min_p
        if top_p < 1:
            above = _mass_above(scratch, count, threshold, max_logit, inv_temp, L)
            is_dropped |= above >= top_p * mass
        if is_dropped:
            token = _gumbel_max(scratch, count, threshold, max_logit, inv_temp, key, L)
            threshold = tl.load(scratch + token)
        else:
            threshold = max_logit
    return token


@triton.jit
def _list_groups(scratch: tl.tensor, threshold: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Lists the groups that have a logit above `threshold`, and returns their number."""
    tl.debug_barrier()  # no thread still reads the previous list
    count = tl.zeros([], tl.int32)
    for start in range(0, L.num_groups, L.tile):
        group = start + tl.arange(0, L.tile)
        maxima = tl.load(scratch + L.maxima + group, group < L.num_groups, other=float("-inf"))
        is_listed = (maxima > threshold).to(tl.int32)
        place = count + tl.cumsum(is_listed, 0) - 1
        tl.store(scratch + L.listed + place, group.to(tl.float32), is_listed != 0)
        count += tl.sum(is_listed)
    tl.debug_barrier()
    return count


@triton.jit
def _load_listed(
    scratch: tl.tensor, first: tl.tensor, count: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Returns the logits and tokens of a tile of listed groups. Beyond `count` they are -inf."""
    place = first + tl.arange(0, L.tile // _GROUP)
    group = tl.load(scratch + L.listed + place, place < count, other=0.0).to(tl.int32)
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    return tl.load(scratch + token, (place < count)[:, None], other=float("-inf")), token


@triton.jit
def _top_k_threshold(
    scratch: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    max_logit: tl.tensor,
    top_k: tl.tensor,
    L: tl.constexpr,
    OF_MAXIMA: tl.constexpr,
) -> tl.tensor:
    """Raises `threshold` until only the top k values and their ties exceed it.

    The values are the maxima of all `count` groups, or else the logits of the listed ones.
    """
    ROWS: tl.constexpr = L.tile // _GROUP
    low, high = tl.maximum(threshold, -_LOGIT_LIMIT), max_logit  # they bound the k-th greatest
    while low < high:
        middle = (low + high) * 0.5
        middle = tl.where(middle < high, middle, low)
        counts = tl.zeros([ROWS, _GROUP], tl.int32)
        over = tl.full([ROWS, _GROUP], float("inf"), tl.float32)
        under = tl.full([ROWS, _GROUP], float("-inf"), tl.float32)
        for first in range(0, count, L.tile if OF_MAXIMA else ROWS):
            if OF_MAXIMA:
                group = first + tl.arange(0, ROWS)[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
                value = tl.load(scratch + L.maxima + group, group < count, other=float("-inf"))
            else:
                value, _ = _load_listed(scratch, first, count, L)
            counts += (value > middle).to(tl.int32)
            over = tl.where(value > middle, tl.minimum(over, value), over)
            under = tl.where(value > middle, under, tl.maximum(under, value))
        # The bounds snap to actual values, which takes far fewer rounds than plain halving.
        num_over = tl.sum(counts)
        threshold = tl.where(num_over >= top_k, middle, threshold)
        low = tl.where(num_over >= top_k, tl.min(over), low)
        high = tl.where(num_over > top_k, high, tl.max(under))  # exactly k end the search
    return threshold


@triton.jit
def _mass_above(
    scratch: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    max_logit: tl.tensor,
    inv_temp: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    """Returns the mass of the listed logits above `threshold`."""
    masses = tl.zeros([L.tile // _GROUP, _GROUP], tl.float32)
    for first in range(0, count, L.tile // _GROUP):
        logit, _ = _load_listed(scratch, first, count, L)
        masses += tl.where(logit > threshold, tl.exp((logit - max_logit) * inv_temp), 0.0)
    return tl.sum(masses)


@triton.jit
def _gumbel_max(
    scratch: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    max_logit: tl.tensor,
    inv_temp: tl.tensor,
    key: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    """Returns the winner among the listed tokens above `threshold`."""
    best = tl.full([L.tile // _GROUP, _GROUP], float("-inf"), tl.float32)
    tokens = tl.zeros([L.tile // _GROUP, _GROUP], tl.int32)
    for first in range(0, count, L.tile // _GROUP):
        logit, token = _load_listed(scratch, first, count, L)
        noisy = (logit - max_logit) * inv_temp + _gumbel_noise(key, token)
        is_better = (logit > threshold) & (noisy > best)
        best, tokens = tl.where(is_better, noisy, best), tl.where(is_better, token, tokens)
    return _first_max(best, tokens, L.vocab)


@triton.jit
def _may_reject(inputs: tl.tensor) -> tl.tensor:
    return (_load_float(inputs + _TOP_P) < 1) | (_load_float(inputs + _MIN_P) > 0)


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _sanitize(logit: tl.tensor) -> tl.tensor:
    return tl.where(logit > -_LOGIT_LIMIT, tl.minimum(logit, _LOGIT_LIMIT), -_LOGIT_LIMIT)


@triton.jit
def _first_max(values: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Returns the lowest of the `tokens` that have the greatest of `values`."""
    return tl.min(tl.where(values == tl.max(values), tokens, VOCAB - 1))


@triton.jit
def _noise_key(inputs: tl.tensor) -> tl.tensor:
    """Returns the hash of a row's RNG key and position."""
    low = tl.load(inputs + _RNG_KEY).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(inputs + _RNG_KEY + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    return _splitmix((high << 32 | low) + tl.load(inputs + _POSITION).to(tl.uint64) * _GAMMA)


@triton.jit
def _gumbel_noise(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = (_splitmix(key + token.to(tl.uint64) * _GAMMA) >> 33).to(tl.int32)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2**-31, _BELOW_ONE)
    # The inner term is -log1p(-uniform). The quotient corrects for the rounding of `rest`.
    rest = 1 - uniform
    return -tl.log(tl.where(rest == 1, uniform, tl.log(rest) * (uniform / (rest - 1))))


@triton.jit
def _splitmix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 31)
