"""The trial of the GPU sampler, against the torch sampler at the model's vocabulary size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.kernels import sampling
from baton.kernels.cuda.launch import cdiv
from baton.kernels.cuda.sampling import sample
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.cuda.trials.trial import Candidate, Case, Noise, Trial
from baton.kernels.sampling import SAMPLING_PARAMS, Sampler, SamplingMetadata

# The error allowed in a logprob or a noisy score, and relatively at the edge of top-p or min-p.
TOLERANCE = 1e-4

# Each row's 1 / temperature, top-k (0 for none), top-p and min-p.
_FILTERS = (
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (1.5, 0, 0.95, 0),
    (0.7, 0, 0.1, 0),
    (0.7, 0, 1, 0.2),
    (0.1, 3, 1, 0),
    (1, 20, 0.5, 0.05),
    (0.5, 10_000, 0.8, 0),
)
# The repetition, frequency and presence penalties of successive rows, each large enough to change
# the winner. Multiplying by them does not round, so all implementations get the same scores.
_PENALTIES = (0.5, 0, 0), (1, 0, 8), (2, -1, 0), (1, 0, 0)
_NUM_BIASES = 300


def try_sampler(selector: KernelSelector, vocab_size: int) -> None:
    """Raises `StartupError` unless the GPU sampler passes its trial."""
    candidates: list[Candidate[Sampler]] = [Candidate("triton", sample)]
    cases = partial(_cases, device=selector.device, vocab=vocab_size)
    selector.choose(Trial("sampling", f"{vocab_size} tokens", candidates, cases))


def token_errors(logits: Tensor, metadata: SamplingMetadata, tokens: Tensor) -> Tensor:
    """Returns how far each row's token is from a right one, as a multiple of `TOLERANCE`.

    Rounding decides a close race, and whether a token at the edge of a filter is kept. So a random
    token is right if slightly wider filters keep it, and slightly narrower ones keep no token that
    clearly beats it. A greedy token must be exactly the reference's.
    """
    scores = sampling.process_logits(logits, metadata)

    def noisy_scores(widening: float) -> Tensor:
        params = metadata.params.copy()
        params["top_p"] *= np.where(params["top_p"] < 1, 1 + widening, 1)
        params["min_p"] = np.minimum(params["min_p"] * (1 - widening), 1)
        return sampling.noisy_scores(scores, params, metadata.positions)

    index = tokens.long().clamp(0, logits.shape[1] - 1)
    own = noisy_scores(TOLERANCE).gather(1, index[:, None])[:, 0]
    errors = (noisy_scores(-TOLERANCE).amax(1) - own).clamp(min=0) / TOLERANCE
    is_greedy = torch.tensor(metadata.params["inv_temperature"] == 0, device=logits.device)
    errors = torch.where(is_greedy, torch.where(index == scores.argmax(1), 0, torch.inf), errors)
    return errors.masked_fill(index != tokens, torch.inf)


def _cases(sampler: Sampler, device: torch.device, vocab: int) -> Iterator[Case]:
    noise = Noise(device)
    plain = _plain_metadata(device, vocab)
    shape = len(_FILTERS), vocab
    yield _case("peaked logits", sampler, noise(*shape, scale=4), plain, is_timed=True)
    flat = noise(*shape).mul(2).round() / 2
    flat[:, 1::7], flat[:, 2::7] = torch.nan, -torch.inf
    yield _case("flat logits with ties and NaN", sampler, flat, plain)
    logits = noise(*shape, scale=3).bfloat16().float()
    yield _case("biases, penalties and masks", sampler, logits, _with_edits(plain, logits))


def _case(
    name: str,
    sampler: Sampler,
    logits: Tensor,
    metadata: SamplingMetadata,
    *,
    is_timed: bool = False,
) -> Case:
    def run() -> Tensor:
        output = sampler(logits, metadata)
        return torch.stack([output.tokens.float(), output.logprobs])

    def error(found: Tensor) -> float:
        tokens, logprobs = found
        errors = token_errors(logits, metadata, tokens)
        expected, _, _ = sampling.compute_logprobs(logits, tokens.clamp(0, logits.shape[1] - 1), 0)
        allowed = TOLERANCE * expected.abs().clamp(min=1)
        return float(torch.maximum(errors, (logprobs - expected).abs() / allowed).max())

    return Case(name, run, error, is_timed=is_timed)


def _plain_metadata(device: torch.device, vocab: int) -> SamplingMetadata:
    random, num_rows = np.random.default_rng(0), len(_FILTERS)
    records = [
        (random.integers(-(2**63), 2**63), inv_temp, min(top_k or vocab, vocab), *rest, 1, 0, 0, 0)
        for inv_temp, top_k, *rest in _FILTERS
    ]
    return SamplingMetadata(
        params=np.array(records, SAMPLING_PARAMS),
        positions=random.integers(2**20, size=num_rows, dtype=np.int32),
        req_indices=random.permutation(num_rows).astype(np.int32),
        bias_starts=np.zeros(num_rows + 1, np.int32),
        bias_tokens=np.empty(0, np.int32),
        bias_values=np.empty(0, np.float32),
        token_counts=torch.zeros(num_rows, vocab, dtype=torch.int32, device=device),
    )


def _with_edits(plain: SamplingMetadata, logits: Tensor) -> SamplingMetadata:
    """Adds biases, penalties and masks. Each row has the token that would win as a draft."""
    random, (num_rows, vocab) = np.random.default_rng(1), logits.shape
    params = plain.params.copy()
    penalties = params[["repetition_penalty", "frequency_penalty", "presence_penalty"]]
    penalties[:] = [_PENALTIES[row % len(_PENALTIES)] for row in range(num_rows)]
    counts = random.integers(-40, 40, logits.shape, np.int32).clip(min=0)
    num_biases = min(_NUM_BIASES, cdiv(vocab, 16))
    biased = [np.sort(random.choice(vocab, num_biases, replace=False)) for _ in range(num_rows)]
    masked_rows = [0, 2, 5, 6]
    masks = random.integers(-(2**31), 2**31, (len(masked_rows), cdiv(vocab, 32)), np.int32)
    masks[-1, 1:] = 0  # this allows fewer tokens than the row's top-k
    edited = replace(
        plain,
        params=params,
        bias_starts=np.arange(num_rows + 1, dtype=np.int32) * num_biases,
        bias_tokens=np.concatenate(biased, dtype=np.int32),
        bias_values=random.normal(0, 5, num_rows * num_biases).astype(np.float32),
        token_counts=torch.from_numpy(counts).to(logits.device),
        masked_rows=masked_rows,
        masks=masks,
    )
    drafts = torch.full((num_rows, 3), -1, dtype=torch.int32, device=logits.device)
    drafts[:, 1] = drafts[:, 2] = sampling.sample(logits, edited).tokens
    return replace(edited, drafts=drafts)
