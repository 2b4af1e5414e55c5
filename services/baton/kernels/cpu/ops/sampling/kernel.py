"""Samples a token from each row of logits, in a few vectorized passes and without sorting.

`baton.kernels.sampling` defines the result by the Gumbel-max trick. This kernel uses the equivalent
exponential race: the winner has the largest `weight / e`, where a weight is an unnormalized
probability and `e = -log(1 - uniform)` is exponential noise. That needs hardly any logarithms.

The passes over the vocabulary are scalar loops, written so that LLVM vectorizes them.
"""

import math
from typing import NamedTuple

import numpy as np

from baton.kernels.constants import BELOW_ONE, LOGIT_LIMIT, SPLITMIX_GAMMA, SPLITMIX_MULTIPLIERS
from baton.kernels.cpu.compiler import jit
from baton.kernels.cpu.compiler.jit import Address, as_floats, as_int64s, as_ints, jitted
from baton.kernels.cpu.ops.sampling.args import SamplerArgs

f32 = np.float32
i32 = np.int32
u64 = np.uint64

_LIMIT = f32(LOGIT_LIMIT)
_PARAMS_BYTES, _PER_OUTPUT = 40, 2  # as in `baton.kernels.sampling`, which imports torch
# Some passes test a run of tokens with vector code, and visit its tokens only if one qualifies.
_RUN, _ARGMAX_RUN = 128, 512
_GAMMA, _MULTIPLIER_1, _MULTIPLIER_2 = map(u64, (SPLITMIX_GAMMA, *SPLITMIX_MULTIPLIERS))
_EXP2 = tuple(f32(math.log(2) ** n / math.factorial(n)) for n in range(7))  # the series of 2^x
_as_sampler_args = jit.struct_cast(SamplerArgs)


class _Params(NamedTuple):
    """One record of `baton.kernels.sampling.SAMPLING_PARAMS`."""

    rng_key: int
    inv_temperature: f32
    top_k: int
    top_p: f32
    min_p: f32
    repetition: f32
    frequency: f32
    presence: f32
    top_logprobs: int


def sample(args: int, all_logits: int, token_counts: int, metadata: int) -> None:
    """Samples every row. `metadata` has the arrays of `SamplingMetadata`, packed end to end."""
    op = _as_sampler_args(args)
    num_rows, vocab = op.num_rows, op.vocab_size
    masks = as_int64s(metadata + num_rows * _PARAMS_BYTES)  # each row's grammar mask, or null
    positions = as_ints(masks + num_rows)
    req_indices = positions + num_rows
    bias_starts = req_indices + num_rows
    bias_tokens = bias_starts + (num_rows + 1)
    bias_values = as_floats(bias_tokens + bias_starts[num_rows])
    all_drafts = as_ints(bias_values + bias_starts[num_rows])
    scores, weights, uniforms = op.scratch, op.scratch + vocab, op.scratch + 2 * vocab

    for row in range(num_rows):
        params = _read_params(metadata + row * _PARAMS_BYTES)
        logits = as_floats(all_logits) + row * vocab
        has_penalties = params.repetition != 1 or params.frequency != 0 or params.presence != 0
        is_edited = has_penalties or bias_starts[row] < bias_starts[row + 1]
        if params.inv_temperature == 0 and params.top_logprobs < 0 and not is_edited:
            # Plain greedy sampling does not touch the scratch memory, which is not in the cache.
            op.tokens[row] = token = _argmax(logits, vocab)
            if masks[row] == 0 or as_ints(masks[row])[token >> 5] >> (token & 31) & 1:
                continue

        top_tokens = op.top_tokens + row * op.max_top_logprobs
        max_score = max_logit = _sanitize(logits, vocab, scores)
        log_total = 0.0
        if params.top_logprobs >= 0:
            _exponentiate(scores, vocab, max_score, f32(1), weights)
            log_total = math.log(_mass_from(scores, weights, vocab, -_LIMIT))
            _find_top_tokens(scores, vocab, top_tokens, params.top_logprobs)

        for entry in range(bias_starts[row], bias_starts[row + 1]):
            scores[bias_tokens[entry]] += bias_values[entry]
        if has_penalties:
            counts = as_ints(token_counts) + np.int64(req_indices[row]) * vocab
            drafts = all_drafts + row * op.max_drafts
            _count_drafts(counts, drafts, op.max_drafts, _PER_OUTPUT)
            _apply_penalties(scores, vocab, params, counts)
            _count_drafts(counts, drafts, op.max_drafts, -_PER_OUTPUT)  # this restores the counts
        if masks[row]:
            _apply_mask(scores, vocab, as_ints(masks[row]))
        if is_edited or masks[row]:
            max_score = _sanitize(scores, vocab, uniforms)
            scores, uniforms = uniforms, scores

        if params.inv_temperature == 0:
            token = _argmax(scores, vocab)
        else:
            _exponentiate(scores, vocab, max_score, params.inv_temperature, weights)
            _fill_uniforms(params.rng_key, positions[row], vocab, uniforms)
            token = _sample_filtered(scores, weights, uniforms, vocab, max_score, params)
        op.tokens[row] = token

        if params.top_logprobs >= 0:
            op.logprobs[row] = np.float64(_clamp(logits[token]) - max_logit) - log_total
            for rank in range(params.top_logprobs):
                gap = np.float64(_clamp(logits[top_tokens[rank]]) - max_logit)
                op.top_logprobs[row * op.max_top_logprobs + rank] = gap - log_total


@jitted
def _read_params(address: int) -> _Params:
    rng_key, i, f = as_int64s(address)[0], as_ints(address), as_floats(address)
    return _Params(rng_key, f[2], i[3], f[4], f[5], f[6], f[7], f[8], i[9])


@jitted
def _count_drafts(counts: Address, drafts: Address, max_drafts: int, increment: int) -> None:
    for column in range(max_drafts):
        if drafts[column] >= 0:
            counts[drafts[column]] += increment


@jitted
def _apply_penalties(scores: Address, vocab: int, params: _Params, counts: Address) -> None:
    """Penalizes the tokens that a row of `SamplingMetadata.token_counts` has."""
    for start in range(0, vocab, _RUN):
        run, entries, length, found = (
            scores + start,
            counts + start,
            min(_RUN, vocab - start),
            i32(0),
        )
        for i in range(length):
            found = i32(found | entries[i])
        for i in range(length if found else 0):
            score, count = run[i], f32(i32(entries[i] // _PER_OUTPUT))
            penalized = score / params.repetition if score > 0 else score * params.repetition
            penalized -= params.frequency * count + (params.presence if count > 0 else f32(0))
            run[i] = penalized if entries[i] else score


@jitted
def _sample_filtered(
    scores: Address, weights: Address, uniforms: Address, vocab: int, best: f32, params: _Params
) -> int:
    """Samples with top-k, top-p and min-p. `best` is the largest score."""
    floor = -_LIMIT if params.top_k >= vocab else _top_k_floor(scores, vocab, best, params.top_k)
    token = _race(scores, weights, uniforms, vocab, floor, params.min_p)
    if params.top_p < 1:
        # Top-p works by rejection, so the edge of the nucleus is never computed. A winner inside
        # the nucleus would also win among the nucleus alone. A winner outside it rules out every
        # token that scores no higher. The best token weighs 1, so the lower bound keeps it inside.
        nucleus = max(params.top_p * _mass_from(scores, weights, vocab, floor), f32(0.5))
        while True:
            floor = _next_float(scores[token])
            if _mass_from(scores, weights, vocab, floor) < nucleus:
                break
            token = _race(scores, weights, uniforms, vocab, floor, params.min_p)
    return token


@jitted
def _sanitize(logits: Address, vocab: int, out: Address) -> f32:
    """Writes the clamped logits to `out`, and returns the largest."""
    best = _to_ordinal(-_LIMIT)  # LLVM would not vectorize a maximum of floats
    for token in range(vocab):
        score = _clamp(logits[token])
        out[token] = score
        best = max(best, _to_ordinal(score))
    return _from_ordinal(best)


@jitted
def _argmax(logits: Address, vocab: int) -> int:
    """Returns the first token with the largest clamped logit. It writes no memory."""
    best, token = _to_ordinal(-_LIMIT), 0
    for start in range(0, vocab, _ARGMAX_RUN):
        run, run_best = logits + start, best
        for i in range(min(_ARGMAX_RUN, vocab - start)):
            run_best = max(run_best, _to_ordinal(_clamp(run[i])))
        if _from_ordinal(run_best) > _from_ordinal(best):  # as floats, so that 0 ties with -0
            best, token = run_best, start
    while _clamp(logits[token]) != _from_ordinal(best):
        token += 1
    return token


@jitted
def _apply_mask(scores: Address, vocab: int, mask: Address) -> None:
    """Gives the lowest score to every token whose bit in the grammar mask is 0."""
    for start in range(0, vocab, 32):
        run, word = scores + start, mask[start >> 5]
        if word != -1:
            for i in range(min(32, vocab - start)):
                run[i] = run[i] if i32(word >> i32(i)) & 1 else -_LIMIT


@jitted
def _exponentiate(scores: Address, vocab: int, best: f32, factor: f32, out: Address) -> None:
    """Computes `exp((score - best) * factor)`, as a power of two times a series in the rest."""
    for token in range(vocab):
        # No noise can make a weight of 2^-64 win, and it is far above the slow subnormal floats.
        exponent = max((scores[token] - best) * factor * f32(math.log2(math.e)), f32(-64))
        whole = np.rint(exponent)
        x = exponent - whole
        series = ((_EXP2[6] * x + _EXP2[5]) * x + _EXP2[4]) * x + _EXP2[3]
        series = ((series * x + _EXP2[2]) * x + _EXP2[1]) * x + _EXP2[0]
        out[token] = series * i32((i32(whole) + 127) << 23).view(f32)


@jitted
def _mass_from(scores: Address, weights: Address, vocab: int, floor: f32) -> f32:
    """Returns the total weight of the tokens that score at least `floor`."""
    mass = f32(0)
    for token in range(vocab):
        weight = weights[token]
        mass += weight if scores[token] >= floor else f32(0)
    return mass


@jitted
def _race(
    scores: Address, weights: Address, uniforms: Address, vocab: int, floor: f32, min_p: f32
) -> int:
    """Runs the exponential race among the tokens that reach both `floor` and `min_p`."""
    winner, best_ratio = 0, f32(0)
    min_p = min_p if min_p < 1 else f32(1)  # the best token must always qualify
    for start in range(0, vocab, _RUN):
        score, weight, uniform = scores + start, weights + start, uniforms + start
        # The noise is at least its uniform, so this cheap test excludes nearly every token.
        count, found = min(_RUN, vocab - start), i32(0)
        for i in range(count):
            found = i32(found | (weight[i] > best_ratio * uniform[i]) & (score[i] >= floor))
        for i in range(count if found else 0):
            if weight[i] > best_ratio * uniform[i] and score[i] >= floor and weight[i] >= min_p:
                ratio = weight[i] / -math.log1p(-uniform[i])
                if ratio > best_ratio:
                    winner, best_ratio = start + i, f32(ratio)
    return winner


@jitted
def _top_k_floor(scores: Address, vocab: int, best: f32, k: int) -> f32:
    """Finds by bisection a score that only the best `k` tokens, and any tied with them, reach."""
    low, high = np.int64(_to_ordinal(-_LIMIT)), np.int64(_to_ordinal(best)) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        floor, count = _from_ordinal(i32(middle)), i32(0)
        for token in range(vocab):
            count = i32(count + (scores[token] >= floor))
        if count == k:
            return floor
        low, high = (middle, high) if count > k else (low, middle)
    return _from_ordinal(i32(low))


@jitted
def _find_top_tokens(scores: Address, vocab: int, top: Address, k: int) -> None:
    """Fills `top` with the `k` best tokens in descending order, by insertion."""
    filled, floor = 0, f32(-np.inf)
    for start in range(0, vocab if k else 0, _RUN):
        score, count, found = scores + start, min(_RUN, vocab - start), i32(0)
        for i in range(count):
            found = i32(found | (score[i] > floor))
        for i in range(count if found else 0):
            if score[i] > floor:
                filled = min(filled + 1, k)
                rank = filled - 1
                while rank and scores[top[rank - 1]] < score[i]:
                    top[rank] = top[rank - 1]
                    rank -= 1
                top[rank] = start + i
                if filled == k:
                    floor = scores[top[k - 1]]


@jitted
def _fill_uniforms(rng_key: int, position: int, vocab: int, out: Address) -> None:
    """Writes each token's uniform in (0, 1), a function of only the key, position and token."""
    key = _splitmix64(u64(rng_key) + u64(position) * _GAMMA)
    for token in range(vocab):
        bits = i32(_splitmix64(key + u64(token) * _GAMMA) >> u64(33))
        out[token] = min((f32(bits) + f32(0.5)) * f32(2**-31), f32(BELOW_ONE))


@jitted
def _clamp(logit: f32) -> f32:
    """Clamps a logit to the limit. NaN becomes the lowest value."""
    raised = logit if logit > -_LIMIT else -_LIMIT
    return raised if raised < _LIMIT else _LIMIT


@jitted
def _next_float(score: f32) -> f32:
    """Returns the smallest float that is greater than `score`. It treats -0 as 0."""
    return _from_ordinal(i32(_to_ordinal(score if score else f32(0)) + 1))


@jitted
def _splitmix64(bits: u64) -> u64:
    bits = (bits ^ (bits >> u64(30))) * _MULTIPLIER_1
    bits = (bits ^ (bits >> u64(27))) * _MULTIPLIER_2
    return bits ^ (bits >> u64(31))


@jitted
def _to_ordinal(value: f32) -> i32:
    """Maps a float to an integer, such that the integers sort in the same order as the floats."""
    bits = f32(value).view(i32)
    return i32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@jitted
def _from_ordinal(ordinal: i32) -> f32:
    return i32(ordinal ^ ((ordinal >> 31) & 0x7FFFFFFF)).view(f32)


ENTRY_POINTS = (sample,)
