"""The host side of sampling: builds the sampler's input, and reads back tokens and logprobs."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from baton.cache.pool import Ints
from baton.kernels.constants import LOGIT_LIMIT
from baton.kernels.sampling import (
    SAMPLING_PARAMS,
    SamplerOutput,
    SamplingMetadata,
    compute_logprobs,
)
from baton.kernels.streams import upload
from baton.runner.request_states import InputSpan
from baton.runner.token_counts import TokenCounts, stack_drafts
from baton.scheduler.plan import StepResult
from baton_proto.v1.worker_pb2 import Logprobs, Sampling

# A temperature beyond these bounds would sample no differently, but scaling by it would overflow
# float32 or undo the masking of logits.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-30, 1e6

_NO_TOKENS = np.empty(0, np.int32)
_NO_VALUES = np.empty(0, np.float32)

PendingLogprobs = Callable[[], list[Logprobs]]  # to be called once the step has finished
_LogitBias = tuple[Ints, NDArray[np.float32]]  # token ids, and what is added to their logits


@dataclass(frozen=True, slots=True)
class _LogitProcessors:
    """The changes that one request makes to its logits before sampling."""

    bias: _LogitBias | None
    early_bias: _LogitBias | None  # before `min_tokens`: `bias`, with the stop tokens masked too
    min_tokens: int
    has_penalties: bool


class SamplingState:
    """The sampling parameters of each running request, by `req_index`.

    They are converted once per request, because reading protobuf messages in every step is slow.
    """

    def __init__(self, max_num_requests: int, vocab_size: int, counts: TokenCounts) -> None:
        self._vocab_size = vocab_size
        self._params = np.zeros(max_num_requests, SAMPLING_PARAMS)
        self._processors: list[_LogitProcessors | None] = [None] * max_num_requests
        self._counts = counts

    def add_request(self, req_index: int, sampling: Sampling) -> None:
        self._params[req_index] = _pack_params(sampling, self._vocab_size)
        self._processors[req_index] = processors = _logit_processors(sampling, self._vocab_size)
        if processors and processors.has_penalties:
            self._counts.forget(req_index)

    def build_metadata(
        self,
        spans: Sequence[InputSpan],
        last_tokens: Callable[[], Tensor],
        num_drafts: Sequence[int] = (),
    ) -> SamplingMetadata:
        """Returns the sampler's input for spans that all sample, and counts their new tokens.

        `last_tokens` returns each span's last token on the device, and is called only if there are
        penalties. `num_drafts` says how many of each span's last tokens are drafts. The span that
        ends before those drafts must come in this call or in an earlier one.
        """
        req_indices = [span.req_index for span in spans]
        bias_lengths, bias_tokens, bias_values, penalized_rows = [0] * len(spans), [], [], []
        for row, span in enumerate(spans):
            if processors := self._processors[span.req_index]:
                is_early = span.end - span.output_start < processors.min_tokens
                if bias := processors.early_bias if is_early else processors.bias:
                    bias_lengths[row] = len(bias[0])
                    bias_tokens.append(bias[0])
                    bias_values.append(bias[1])
                if processors.has_penalties:
                    penalized_rows.append(row)
        drafts = None
        if penalized_rows:
            drafts = self._count_tokens(spans, penalized_rows, last_tokens(), num_drafts)
        # Keep the number of different NumPy calls small: after a forward pass on a CPU, each one
        # misses the instruction cache.
        indices = np.array(req_indices, np.int32)
        return SamplingMetadata(
            params=self._params.take(indices),
            positions=np.array([span.end for span in spans], np.int32),
            req_indices=indices,
            bias_starts=np.array([0, *accumulate(bias_lengths)], np.int32),
            bias_tokens=np.concatenate(bias_tokens) if bias_tokens else _NO_TOKENS,
            bias_values=np.concatenate(bias_values) if bias_values else _NO_VALUES,
            token_counts=self._counts.table,
            drafts=drafts,
        )

    def _count_tokens(
        self,
        spans: Sequence[InputSpan],
        rows: Sequence[int],
        last_tokens: Tensor,
        num_drafts: Sequence[int],
    ) -> Tensor | None:
        """Counts the final tokens of the spans at `rows`, and returns the drafts after them."""
        final_rows = [row for row in rows if not num_drafts[row]] if num_drafts else rows
        self._counts.update(spans, final_rows, last_tokens)
        return stack_drafts(spans, num_drafts, last_tokens) if len(final_rows) < len(rows) else None


def download(metadata: SamplingMetadata, output: SamplerOutput) -> SamplerOutput:
    """Queues copies to the host of what `to_step_result` reads. They are valid after the step."""
    if output.tokens.is_cpu:
        return output
    if metadata.params["top_logprobs"].max() < 0:
        return replace(output, tokens=_to_host(output.tokens))
    tensors = output.tokens, output.logprobs, output.top_tokens, output.top_logprobs
    return SamplerOutput(*map(_to_host, tensors))


def to_step_result(metadata: SamplingMetadata, output: SamplerOutput) -> StepResult:
    """Reads the sampled tokens, and the logprobs of the requests that asked for them."""
    tokens = output.tokens.tolist()
    nums_top = metadata.params["top_logprobs"].tolist()  # -1 where no logprobs are wanted
    if max(nums_top) < 0:
        return StepResult(tokens, [None] * len(tokens))
    columns = output.logprobs, output.top_tokens, output.top_logprobs
    return StepResult(tokens, _read_logprobs(nums_top, columns))


def queue_prompt_logprobs(logits: Tensor, spans: Sequence[InputSpan]) -> PendingLogprobs:
    """Queues the computation of each prompt token's logprob, given the tokens before it.

    `logits` has one row for each of the spans' `prompt_logprob_positions`.
    """
    next_tokens, nums_top = [], []
    for span in spans:
        if positions := span.prompt_logprob_positions:
            next_tokens.append(span.tokens[positions.start + 1 : positions.stop + 1])
            nums_top += [min(span.num_top_logprobs, logits.shape[1])] * len(positions)
    (tokens,) = upload([np.concatenate(next_tokens)], logits.device)
    columns = [_to_host(column) for column in compute_logprobs(logits, tokens, max(nums_top))]
    return lambda: [each for each in _read_logprobs(nums_top, columns) if each is not None]


def _to_host(values: Tensor) -> Tensor:
    return values.to("cpu", non_blocking=True)


def _read_logprobs(nums_top: Sequence[int], columns: Sequence[Tensor]) -> list[Logprobs | None]:
    """Converts each row's logprob, top tokens and top logprobs. A negative count gives None."""
    rows = zip(nums_top, *map(Tensor.tolist, columns), strict=True)
    return [
        Logprobs(logprob=logprob, top_tokens=ids[:num_top], top_logprobs=values[:num_top])
        if num_top >= 0
        else None
        for num_top, logprob, ids, values in rows
    ]


def _pack_params(sampling: Sampling, vocab_size: int) -> tuple[float, ...]:
    """Returns one row of `SAMPLING_PARAMS`, in the order of its fields."""
    rng_key = xxhash.xxh3_64_digest(struct.pack("<QI", sampling.seed, sampling.sample_index))
    temperature = min(max(sampling.temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE)
    penalties = _repetition_penalty(sampling), sampling.frequency_penalty, sampling.presence_penalty
    return (
        int.from_bytes(rng_key, signed=True),
        1 / temperature if sampling.temperature > 0 else 0,
        min(sampling.top_k or vocab_size, vocab_size),
        sampling.top_p or 1,
        sampling.min_p,
        *(min(max(penalty, -LOGIT_LIMIT), LOGIT_LIMIT) for penalty in penalties),
        min(sampling.top_logprobs, vocab_size) if sampling.HasField("top_logprobs") else -1,
    )


def _logit_processors(sampling: Sampling, vocab_size: int) -> _LogitProcessors | None:
    has_additive_penalty = bool(sampling.frequency_penalty or sampling.presence_penalty)
    has_penalties = has_additive_penalty or _repetition_penalty(sampling) != 1
    if not (has_penalties or sampling.logit_bias or sampling.min_tokens):
        return None
    bias = dict(sampling.logit_bias)
    return _LogitProcessors(
        bias=_bias_arrays(bias, vocab_size),
        early_bias=_bias_arrays(bias | dict.fromkeys(sampling.stop_tokens, -np.inf), vocab_size),
        min_tokens=sampling.min_tokens,
        has_penalties=has_penalties,
    )


def _repetition_penalty(sampling: Sampling) -> float:
    """Reads an unset field, which protobuf gives as 0, as no penalty."""
    return sampling.repetition_penalty or 1


def _bias_arrays(bias: dict[int, float], vocab_size: int) -> _LogitBias | None:
    tokens = sorted(token for token in bias if 0 <= token < vocab_size)  # kernels check no bounds
    if not tokens:
        return None
    return np.array(tokens, np.int32), np.array([bias[token] for token in tokens], np.float32)
