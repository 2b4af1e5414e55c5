"""The sampler's input and output, and a sampler in plain torch that runs on any device.

All samplers follow the same definition:

1. The logit bias, the penalties and the grammar mask are applied to a row's logits.
2. Temperature, top-k, top-p and min-p follow in that order. Each filter keeps all the tokens that
   tie at its threshold.
3. The sampled token has the greatest sum of score and Gumbel noise (the Gumbel-max trick).

The noise is a hash of (RNG key, position, token id) and of nothing else. Given the same logits,
a request therefore samples the same token in any batch, on any worker, and after a failover. The
logits themselves can differ in their last bits, because the order of their sums depends on the
batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.constants import BELOW_ONE, LOGIT_LIMIT, SPLITMIX_GAMMA, SPLITMIX_MULTIPLIERS
from baton.kernels.interface import Ints
from baton.kernels.streams import upload

# One request's sampling parameters. The CPU and CUDA samplers read these records in place, so they
# depend on the order and the types of the fields.
SAMPLING_PARAMS = np.dtype(
    [
        ("rng_key", np.int64),  # a hash of the request's seed and sample index
        ("inv_temperature", np.float32),  # 1 / temperature, or 0 for greedy sampling
        ("top_k", np.int32),  # from 1 to the vocabulary size
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("top_logprobs", np.int32),  # -1 if not even the sampled token's logprob is wanted
    ],
    align=True,
)
_NEUTRAL_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}

# An entry of the token counts is the sum of these: the first if the token is in the request's
# prompt, and the second for each time that it is in the output.
IN_PROMPT, PER_OUTPUT = 1, 2

# torch has no arithmetic on uint64, so it gets the same bits as signed integers.
_GAMMA, *_MULTIPLIERS = (value - 2**64 for value in (SPLITMIX_GAMMA, *SPLITMIX_MULTIPLIERS))


@dataclass(slots=True)
class SamplingMetadata:
    """Says how to sample from each row of logits. The tensors are on the device.

    The biases are a ragged list: row i owns the entries from `bias_starts[i]` to
    `bias_starts[i + 1]`, in ascending order of their tokens.
    """

    params: NDArray[np.void]  # [num_rows] of SAMPLING_PARAMS
    positions: Ints  # [num_rows]: the position of the token to be sampled
    req_indices: Ints  # [num_rows]: the row of `token_counts`, which is read only for penalties
    bias_starts: Ints  # [num_rows + 1]
    bias_tokens: Ints
    bias_values: NDArray[np.float32]
    # [requests, vocab_size] int32: each request's tokens so far, as `PER_OUTPUT` describes.
    # The repetition penalty applies to all of them, and the other two to those of the output.
    token_counts: Tensor
    # [num_rows, any number] int32, padded with -1: the drafts before each row's position, which
    # count as output too but are not in `token_counts`.
    drafts: Tensor | None = None
    masked_rows: Sequence[int] = ()  # the rows that have a grammar mask
    masks: Ints | None = None  # one bitmask for each of `masked_rows`; a set bit allows a token


@dataclass(slots=True)
class SamplerOutput:
    """The sampled tokens and their logprobs, on the device.

    Logprobs come from the raw logits. They are undefined in rows that did not ask for them.
    """

    tokens: Tensor  # [num_rows] int32
    logprobs: Tensor  # [num_rows]
    top_tokens: Tensor  # [num_rows, the largest `top_logprobs` of any row], most likely first
    top_logprobs: Tensor  # the same shape


# Samples from `[num_rows, vocab_size]` logits, and does not modify them. The output stays valid
# during the next call, but the call after that may overwrite it.
Sampler = Callable[[Tensor, SamplingMetadata], SamplerOutput]


def sample(logits: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
    """Samples in plain torch. It branches only on host data, so it never waits for the device."""
    scores = process_logits(logits, metadata)
    tokens = scores.argmax(dim=1)
    if len(random_rows := np.flatnonzero(metadata.params["inv_temperature"])):
        index = _upload(random_rows, logits)
        params, positions = metadata.params[random_rows], metadata.positions[random_rows]
        tokens[index] = noisy_scores(scores[index], params, positions).argmax(dim=1)
    return with_logprobs(logits, tokens.int(), metadata)


def process_logits(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """Returns finite logits with the biases, penalties and grammar masks applied."""
    params = metadata.params
    is_penalized = np.any([params[name] != off for name, off in _NEUTRAL_PENALTIES.items()], axis=0)
    logits = _apply_bias(_sanitize_logits(logits), metadata)
    if is_penalized.any():
        logits = _apply_penalties(logits, metadata, np.flatnonzero(is_penalized))
    return _sanitize_logits(_apply_masks(logits, metadata) if metadata.masked_rows else logits)


def noisy_scores(logits: Tensor, params: NDArray[np.void], positions: Ints) -> Tensor:
    """Returns each token's score plus its noise, or -inf if a filter drops it.

    It takes the processed logits of rows whose temperature is not 0.
    """
    vocab_size, names = logits.shape[1], ("inv_temperature", "top_k", "top_p", "min_p")
    inv_temperature, top_k, top_p, min_p = (_upload(params[n], logits)[:, None] for n in names)
    max_logit = logits.amax(dim=1, keepdim=True)
    scores = (logits - max_logit) * inv_temperature
    dropped = scores.exp() < min_p
    if np.any((params["top_k"] < vocab_size) | (params["top_p"] < 1)):
        ranked = logits.sort(dim=1, descending=True).values
        in_top_k = ranked >= ranked.gather(1, top_k.long() - 1)
        weights = ((ranked - max_logit) * inv_temperature).exp() * in_top_k
        cumulative = weights.cumsum(dim=1)
        in_top_p = (cumulative - weights < top_p * cumulative[:, -1:]) | (top_p >= 1)
        num_kept = (in_top_k & in_top_p).sum(dim=1, keepdim=True).clamp(min=1)
        dropped |= logits < ranked.gather(1, num_kept - 1)
    rng_keys = _upload(params["rng_key"], logits)
    noise = gumbel_noise(rng_keys, _upload(positions, logits).long(), vocab_size)
    return (scores + noise).masked_fill(dropped, -torch.inf)


def with_logprobs(logits: Tensor, tokens: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
    """Builds the output for the sampled `tokens`, and computes logprobs if any row wants them."""
    num_top = int(metadata.params["top_logprobs"].max())
    if num_top < 0:
        empty = logits[:, :0]
        return SamplerOutput(tokens, logits[:, 0], empty.int(), empty)
    return SamplerOutput(tokens, *compute_logprobs(logits, tokens, num_top))


def compute_logprobs(logits: Tensor, tokens: Tensor, num_top: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logprobs of `tokens`, each row's `num_top` best tokens, and their logprobs."""
    logprobs = _sanitize_logits(logits).log_softmax(dim=1)
    top = logprobs.topk(num_top, dim=1)
    return logprobs.gather(1, tokens.long()[:, None])[:, 0], top.indices.int(), top.values


def gumbel_noise(rng_keys: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """Returns `[num_rows, vocab_size]` Gumbel noise for `[num_rows]` int64 keys and positions."""
    keys = _splitmix(rng_keys + positions * _GAMMA)
    bits = _splitmix(keys[:, None] + torch.arange(vocab_size, device=keys.device) * _GAMMA)
    uniform = ((_logical_shift_right(bits, 33).float() + 0.5) * 2**-31).clamp(max=BELOW_ONE)
    # Using `1 - uniform` puts the largest noise where `uniform` is near 0, and so most precise.
    return -(-torch.log1p(-uniform)).log()


def _apply_bias(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    if not len(metadata.bias_tokens):
        return logits
    flat_indices = _row_indices(metadata.bias_starts) * logits.shape[1] + metadata.bias_tokens
    index, values = upload([flat_indices, metadata.bias_values], logits.device)
    return logits.flatten().index_add(0, index, values).view_as(logits)


def _apply_masks(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    assert metadata.masks is not None
    masked_rows = np.array(metadata.masked_rows, np.int64)
    rows, masks = upload([masked_rows, metadata.masks.view(np.uint8).ravel()], logits.device)
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (masks.view(len(rows), -1, 1) >> shifts & 1).flatten(1)[:, : logits.shape[1]]
    return logits.index_copy(0, rows, logits[rows].masked_fill(bits == 0, -torch.inf))


def _apply_penalties(logits: Tensor, metadata: SamplingMetadata, rows: NDArray[np.int64]) -> Tensor:
    index = _upload(rows, logits)
    entries = metadata.token_counts.index_select(0, _upload(metadata.req_indices[rows], logits))
    if metadata.drafts is not None:
        drafts = metadata.drafts[index].long()
        entries.scatter_add_(1, drafts.clamp(min=0), PER_OUTPUT * (drafts >= 0).int())
    repetition, frequency, presence = (
        _upload(metadata.params[name][rows], logits)[:, None] for name in _NEUTRAL_PENALTIES
    )
    own, counts = logits[index], entries // PER_OUTPUT
    penalized = torch.where(own > 0, own / repetition, own * repetition)
    penalized -= frequency * counts + presence * (counts > 0)
    return logits.index_copy(0, index, torch.where(entries > 0, penalized, own))


def _sanitize_logits(logits: Tensor) -> Tensor:
    return logits.nan_to_num(nan=-LOGIT_LIMIT).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)


def _splitmix(bits: Tensor) -> Tensor:
    bits = (bits ^ _logical_shift_right(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _logical_shift_right(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _logical_shift_right(bits, 31)


def _logical_shift_right(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift) & ((1 << (64 - shift)) - 1)


def _row_indices(starts: Ints) -> NDArray[np.int64]:
    """Returns the row that owns each entry of a ragged list."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _upload(values: NDArray[Any], like: Tensor) -> Tensor:
    return upload([values.copy()], like.device)[0]
