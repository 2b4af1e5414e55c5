"""`baton.kernels.sampling.sample` for the CPU: a few vectorised passes over a row, and no sort.

The greatest sum of score and Gumbel noise is also the greatest `weight / wait`, where a weight is
an unnormalised probability and the waits are exponential. That race needs hardly any logarithms.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.interface import Ints
from baton.kernels.sampling import BELOW_ONE, LOGIT_LIMIT, MULTIPLIERS, STRIDE, Drawn, Draws

Floats = NDArray[np.float32]
Rule = Any  # one record of RULE

f32 = np.float32
i32 = np.int32
u64 = np.uint64

# Of fast maths, only what lets sums use vectors: NaN and infinity keep their meaning.
_kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"})

_BLOCK = 128  # a rare token is sought with vectors, and only a block that has one is walked
_LIMIT = f32(LOGIT_LIMIT)
_STRIDE, _FIRST, _SECOND = (u64(constant % 2**64) for constant in (STRIDE, *MULTIPLIERS))
_EXP2_SERIES = tuple(f32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


def sample(logits: Tensor, draws: Draws) -> Drawn:
    outputs = _sample(
        logits.numpy(),
        draws.rules,
        draws.positions,
        draws.prompt_lengths,
        draws.bias_starts,
        draws.bias_tokens,
        draws.bias_values,
        draws.history_starts,
        draws.history,
        draws.latest.numpy(),
    )
    return Drawn(*map(torch.from_numpy, outputs))


@_kernel
def _sample(
    logits: Floats,
    rules: Any,
    positions: Ints,
    prompt_lengths: Ints,
    bias_starts: Ints,
    bias_tokens: Ints,
    bias_values: Floats,
    history_starts: Ints,
    history: Ints,
    latest: Ints,
) -> tuple[Ints, Floats, Ints, Floats]:
    rows, vocab = logits.shape
    width = 0
    for row in range(rows):
        width = max(width, rules[row].top_logprobs)
    tokens, logprobs = np.empty(rows, i32), np.zeros(rows, f32)
    top_tokens, top_logprobs = np.zeros((rows, width), i32), np.zeros((rows, width), f32)
    scores, weights, uniforms = np.empty(vocab, f32), np.empty(vocab, f32), np.empty(vocab, f32)

    for row in range(rows):
        rule = rules[row]
        best = _tame(logits[row], scores)
        log_total = 0.0
        if rule.top_logprobs >= 0:
            _weigh(scores, best, f32(1), weights)
            log_total = math.log(_mass_from(scores, weights, -_LIMIT))
            _rank(scores, top_tokens[row, : rule.top_logprobs])
        raw_best = best

        biased = range(bias_starts[row], bias_starts[row + 1])
        for entry in biased:
            scores[bias_tokens[entry]] += bias_values[entry]
        penalised = rule.repetition != 1 or rule.frequency != 0 or rule.presence != 0
        if penalised:
            earlier = history[history_starts[row] : history_starts[row + 1]]
            _penalise(scores, rule, earlier, latest[row], prompt_lengths[row], weights)
        if penalised or len(biased):
            best = _tame(scores, uniforms)
            scores, uniforms = uniforms, scores

        if rule.sharpness == 0:
            tokens[row] = _first(scores, best)
        else:
            _weigh(scores, best, rule.sharpness, weights)
            _fill_uniforms(rule.stream, positions[row], uniforms)
            tokens[row] = _draw(scores, best, weights, uniforms, rule)

        if rule.top_logprobs >= 0:
            logprobs[row] = np.float64(_held(logits[row, tokens[row]]) - raw_best) - log_total
            for rank in range(rule.top_logprobs):
                logit = _held(logits[row, top_tokens[row, rank]])
                top_logprobs[row, rank] = np.float64(logit - raw_best) - log_total
    return tokens, logprobs, top_tokens, top_logprobs


@_kernel
def _penalise(
    scores: Floats, rule: Rule, earlier: Ints, latest: int, prompt_length: int, counts: Floats
) -> None:
    """`counts` is scratch space, of which only the entries of the row's tokens are touched."""
    tokens = np.empty(len(earlier) + 1, i32)
    for position in range(len(tokens)):
        tokens[position] = earlier[position] if position < len(earlier) else latest
        counts[tokens[position]] = 0
    for token in tokens[prompt_length:]:
        counts[token] += 1
    for token in tokens:
        score, count = scores[token], counts[token]
        if count >= 0:
            score = score / rule.repetition if score > 0 else score * rule.repetition
            scores[token] = score - (rule.frequency * count + rule.presence * f32(count > 0))
            counts[token] = -1  # done


@_kernel
def _draw(scores: Floats, best: f32, weights: Floats, uniforms: Floats, rule: Rule) -> int:
    floor = -_LIMIT if rule.top_k >= len(scores) else _top_k_floor(scores, best, rule.top_k)
    token = _race(scores, weights, uniforms, floor, rule.min_p)
    if rule.top_p < 1:
        # A winner inside the nucleus also wins among the nucleus alone, so its edge is never
        # sought. One outside rules out all that score no more. The best token weighs 1.
        nucleus = max(rule.top_p * _mass_from(scores, weights, floor), f32(0.5))
        while True:
            floor = np.nextafter(scores[token], f32(np.inf))
            if _mass_from(scores, weights, floor) < nucleus:
                break
            token = _race(scores, weights, uniforms, floor, rule.min_p)
    return token


@_kernel
def _race(scores: Floats, weights: Floats, uniforms: Floats, floor: f32, min_p: f32) -> int:
    """The token with the greatest weight / wait, of those that reach `floor` and `min_p`."""
    winner, lead = 0, f32(0)
    min_p = min_p if min_p < 1 else f32(1)  # the best token must always qualify
    for start in range(0, len(scores), _BLOCK):
        block = slice(start, start + _BLOCK)
        score, weight, uniform = scores[block], weights[block], uniforms[block]
        # A wait is at least its uniform, so few tokens can take the lead.
        contenders = i32(0)
        for i in range(len(score)):
            contenders |= (weight[i] > lead * uniform[i]) & (score[i] >= floor)
        for i in range(len(score) if contenders else 0):
            if weight[i] > lead * uniform[i] and score[i] >= floor and weight[i] >= min_p:
                pace = weight[i] / -math.log1p(-uniform[i])
                if pace > lead:
                    winner, lead = start + i, f32(pace)
    return winner


@_kernel
def _top_k_floor(scores: Floats, best: f32, k: int) -> f32:
    """A score that just the best `k` and their ties reach, by bisection over all floats."""
    low, high = np.int64(_ordinal(-_LIMIT)), np.int64(_ordinal(best)) + 1
    while high - low > 1:
        middle = (low + high) // 2
        floor, count = _from_ordinal(i32(middle)), i32(0)
        for token in range(len(scores)):
            count = i32(count + (scores[token] >= floor))
        if count == k:
            return floor
        low, high = (middle, high) if count > k else (low, middle)
    return _from_ordinal(i32(low))


@_kernel
def _rank(scores: Floats, top: Ints) -> None:
    """Fills `top` with the best tokens, in order."""
    filled, floor = 0, f32(-np.inf)
    for start in range(0, len(scores) if len(top) else 0, _BLOCK):
        score = scores[start : start + _BLOCK]
        contenders = i32(0)
        for i in range(len(score)):
            contenders |= score[i] > floor
        for i in range(len(score) if contenders else 0):
            if score[i] > floor:
                filled = min(filled + 1, len(top))
                place = filled - 1
                while place and scores[top[place - 1]] < score[i]:
                    top[place] = top[place - 1]
                    place -= 1
                top[place] = start + i
                if filled == len(top):
                    floor = scores[top[-1]]


@_kernel
def _tame(logits: Floats, out: Floats) -> f32:
    """Holds the logits within the limit, and returns the greatest."""
    best = _ordinal(-_LIMIT)  # a maximum of floats would not be vectorised
    for token in range(len(logits)):
        held = _held(logits[token])
        out[token] = held
        best = max(best, _ordinal(held))
    return _from_ordinal(best)


@_kernel
def _first(scores: Floats, value: f32) -> int:
    first = i32(len(scores) - 1)
    for token in range(len(scores)):
        first = min(first, i32(token) if scores[token] == value else i32(2**31 - 1))
    return int(first)


@_kernel
def _weigh(scores: Floats, best: f32, sharpness: f32, out: Floats) -> None:
    """`exp((score - best) * sharpness)`, as a power of two times a series in what is left."""
    for token in range(len(scores)):
        # Far below what noise can make up for, and far above the slow denormal floats.
        exponent = max((scores[token] - best) * sharpness * f32(math.log2(math.e)), f32(-64))
        whole = np.rint(exponent)
        series = f32(0)
        for coefficient in _EXP2_SERIES:
            series = series * (exponent - whole) + coefficient
        out[token] = series * i32((i32(whole) + 127) << 23).view(f32)


@_kernel
def _mass_from(scores: Floats, weights: Floats, floor: f32) -> f32:
    mass = f32(0)
    for token in range(len(scores)):
        weight = weights[token]
        mass += weight if scores[token] >= floor else f32(0)
    return mass


@_kernel
def _fill_uniforms(stream: int, position: int, out: Floats) -> None:
    key = _mix(u64(stream) + u64(position) * _STRIDE)
    for token in range(len(out)):
        bits = i32(_mix(key + u64(token) * _STRIDE) >> u64(33))
        out[token] = min((f32(bits) + f32(0.5)) * f32(2**-31), f32(BELOW_ONE))


@_kernel
def _mix(bits: u64) -> u64:
    bits = (bits ^ (bits >> u64(30))) * _FIRST
    bits = (bits ^ (bits >> u64(27))) * _SECOND
    return bits ^ (bits >> u64(31))


@_kernel
def _held(logit: f32) -> f32:
    raised = logit if logit > -_LIMIT else -_LIMIT  # NaN too
    return raised if raised < _LIMIT else _LIMIT


@_kernel
def _ordinal(value: f32) -> i32:
    """An integer that sorts as the float does."""
    bits = f32(value).view(i32)
    return i32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@_kernel
def _from_ordinal(ordinal: i32) -> f32:
    return i32(ordinal ^ ((ordinal >> 31) & 0x7FFFFFFF)).view(f32)
