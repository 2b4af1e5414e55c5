"""The trials that choose the kernels of `Ops.indexer_topk`."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention import indexer, mqa_logits
from baton.kernels.cuda.attention.indexer import IndexerKernels, ScoreKernel, TritonScores
from baton.kernels.cuda.kv_cache.scratch import PaddedBatch, ScratchLayer, describe_rows
from baton.kernels.cuda.launch import num_sms
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import Candidate, Case, Noise, Trial, why_not_importable
from baton.kernels.params import IndexerParams
from baton.kernels.reference.indexer_quantization import indexer_scores
from baton.kernels.reference.pool import decode_rows, encode_rows

# A row may be left out for one whose score is lower by this share of the token's largest score.
# Hopper's FP8 tensor cores keep only about 14 bits of a sum.
SCORE_TOLERANCE = 2**-8
_MAX_KEYS = 2**17 + 2**12  # enough for the top-k of 2,048 to use all its levels
_KEYS_AT_ONCE = 2**14  # bounds the memory of the reference
_MAX_JUDGED_TOKENS = 12  # of each span

Spans = Sequence[tuple[int, int]]  # each has a number of tokens and a sequence's length


def choose_indexers(context: TrialContext) -> dict[int, IndexerKernels]:
    """Returns the kernels for each KV group of an indexer's keys."""
    chosen = {}
    for call in context.trace.calls["indexer_topk"]:
        trials = (_trial(context, call.layer, call.pool.group, each) for each in (True, False))
        chosen[call.layer.key_cache.kv_group] = IndexerKernels(*map(context.choose, trials))
    return chosen


def selection_error(selected: Tensor, scores: Tensor, top_k: int) -> float:
    """Judges one token's selection by the reference's scores, as a multiple of the tolerance."""
    rows = selected[: min(top_k, len(scores))].long()
    if not len(rows):
        return 0
    if not ((rows.diff() > 0).all() and rows[0] >= 0 and rows[-1] < len(scores)):
        return float("inf")
    if not scores.any():  # all rows tie, so the first ones are due
        return 0 if rows[-1] == len(rows) - 1 else float("inf")
    best_left_out = scores.index_fill(0, rows, -torch.inf).max()
    shortfall = (best_left_out - scores[rows].min()).clamp(min=0)
    return float(shortfall / (SCORE_TOLERANCE * scores.abs().max()))


def _trial(
    context: TrialContext, layer: IndexerParams, group: KVCacheGroup, is_decode: bool
) -> Trial[ScoreKernel]:
    candidates = _library_candidates(context, layer, group) if is_decode else []
    if group.indexer_codec and not group.indexer_codec.is_fp4:
        why_not = "it needs sm_89 or later" if context.capability < 89 else None
        candidates.append(Candidate("triton.fp8", TritonScores(is_decode, True), why_not))
    candidates.append(Candidate("triton", TritonScores(is_decode)))
    shape = (
        f"{'decode' if is_decode else 'prefill'}, {layer.num_heads} heads in {context.dtype}, "
        f"top {layer.top_k} of {context.limits.context_length // group.tokens_per_row} keys, "
        f"{describe_rows(group)}"
    )
    cases = partial(_cases, context, layer, group, is_decode)
    return Trial("indexer_topk", shape.replace("torch.", ""), candidates, cases)


def _library_candidates(
    context: TrialContext, layer: IndexerParams, group: KVCacheGroup
) -> list[Candidate[ScoreKernel]]:
    if not (codec := group.indexer_codec):
        return []
    candidates: list[Candidate[ScoreKernel]] = []
    for name, extra, logits, why_unsupported in (
        (
            "deep_gemm",
            "deep-gemm",
            mqa_logits.deep_gemm_logits,
            mqa_logits.why_deep_gemm_unsupported,
        ),
        ("flashinfer", "cuda", mqa_logits.flashinfer_logits, mqa_logits.why_flashinfer_unsupported),
    ):
        why_not = why_unsupported(context.capability, layer.num_heads, codec)
        why_not = why_not or (None if context.max_decode_graph_size else "it needs decode graphs")
        why_missing = None if why_not else why_not_importable(name, extra)
        candidates.append(Candidate(name, mqa_logits.PagedMqaScores(logits), why_not, why_missing))
    return candidates


def _cases(
    context: TrialContext,
    layer: IndexerParams,
    group: KVCacheGroup,
    is_decode: bool,
    kernel: ScoreKernel,
) -> Iterator[Case]:
    limit, stride, top_k = context.limits.context_length, group.tokens_per_row, layer.top_k
    longest = min(limit, _MAX_KEYS * stride) - 1
    # These need no scores, the fewest scores, and both sides of the top-k's first change of level.
    key_counts = 0, top_k, top_k + 1, 8 * top_k, 8 * top_k + 67
    lengths = [max(1, min(count * stride + stride - 1, longest)) for count in key_counts]
    case = partial(_case, context, layer, group, kernel)
    if is_decode:
        yield case("decode", [(1, length) for length in (*lengths, longest)])
    else:
        chunk = min(2 * num_sms(context.device) + 1, lengths[-1])
        crossing = min(2 * stride + 1, lengths[2]), min(lengths[2] + 1, longest)
        yield case("prompts", [(1, longest), crossing, (chunk, lengths[-1]), (1, lengths[0])])


def _case(
    context: TrialContext,
    layer: IndexerParams,
    group: KVCacheGroup,
    kernel: ScoreKernel,
    name: str,
    spans: Spans,
) -> Case:
    limit, noise = context.limits.context_length, Noise(context.device, context.dtype)
    batch = PaddedBatch([(max(1, n), max(1, length)) for n, length in spans], limit, context.device)
    keys = batch.create_layer(group)
    q = noise(batch.num_tokens, layer.num_heads * group.num_features)
    weights = noise(batch.num_tokens, layer.num_heads)
    weights[len(batch.positions) // 2] = 0  # all rows tie for this token
    scores = _fill_and_score(batch, keys, q, weights, noise)
    max_keys = max(1, limit // group.tokens_per_row)
    # The workspace is too small for all tokens at once.
    words = indexer.workspace_words(batch.num_tokens * 2 // 3, max_keys)
    workspace = q.new_full([words], torch.nan, dtype=torch.float32)
    arguments = q, weights, batch.tokens, layer, keys.paged, limit, workspace

    num_keys = (batch.tokens.positions[:, None] + 1) // group.tokens_per_row
    is_undefined = torch.arange(min(layer.top_k, max_keys), device=q.device) >= num_keys

    def run() -> Tensor:
        found = indexer.indexer_topk(*arguments, IndexerKernels(kernel, kernel))
        return found.masked_fill_(is_undefined, 0)  # so that repeats have the same bits

    def error(found: Tensor) -> float:
        return max(selection_error(found[token], own, layer.top_k) for token, own in scores.items())

    return Case(name, run, error, in_graph=True, is_timed=True)


def _fill_and_score(
    batch: PaddedBatch, keys: ScratchLayer, q: Tensor, weights: Tensor, noise: Noise
) -> dict[int, Tensor]:
    """Writes random keys for each span, and returns the reference's scores of some tokens."""
    group, scores = keys.pool.group, {}
    for span, length in enumerate(batch.seq_lens.tolist()):
        (own,) = np.nonzero(batch.span_indices == span)
        sample = own[np.linspace(0, len(own) - 1, _MAX_JUDGED_TOKENS).astype(int)]
        tokens = sorted({*sample.tolist(), *own[own == len(batch.positions) // 2].tolist()})
        parts = [q.new_zeros(len(tokens), 0, dtype=torch.float32)]
        for first in range(0, length // group.tokens_per_row, _KEYS_AT_ONCE):
            count = min(_KEYS_AT_ONCE, length // group.tokens_per_row - first)
            # Keys of several sizes get several scales.
            sizes = 2 ** noise(count, 1, scale=0.5)
            stored = encode_rows(noise(count, group.num_features) * sizes, group)
            keys.write(span, first, stored)
            values = decode_rows(stored, group)
            parts.append(indexer_scores(q[tokens], weights[tokens], values, group.indexer_codec))
        for token, row in zip(tokens, torch.cat(parts, dim=1), strict=True):
            scores[token] = row[: (batch.positions[token] + 1) // group.tokens_per_row]
    return scores
