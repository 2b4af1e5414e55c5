"""What all draft models share: their forward passes, and the sampling of chains of drafts."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import exp

import numpy as np
import torch
from torch import Tensor

from baton.kernels.interface import ForwardBatch, Ops
from baton.kernels.streams import DeviceStream, upload
from baton.runner.draft_model import DraftContext, SampledDrafts
from baton.runner.forward_batch import build_forward_batch
from baton.runner.request_states import InputSpan
from baton.runner.sampling import download

_CONFIDENCE_CLASSES = 10
_CALIBRATION_DECAY = 0.99  # for each draft of the same class
_MAX_ZERO_BYTES = 2**22  # in one write to a pool


@dataclass(slots=True)
class Chain:
    """The drafts of one request in one step."""

    span: InputSpan  # the target model's, which has `drafts`
    tokens: list[int] = field(default_factory=list)  # 0 for a draft that is still on the device
    confidences: list[float] = field(default_factory=list)  # the draft model's own probabilities
    chance: float = 1  # that all the drafts that the host has read are accepted
    start: int = 0  # the position of the first draft

    @property
    def end(self) -> int:
        """The position of the next draft."""
        return self.start + len(self.tokens)


# Runs the draft model so far that it has logits for the next draft of each chain.
ExtendChains = Callable[[Sequence[Chain]], Tensor]


class DraftRunner:
    """Runs a draft model on its own KV cache groups, and samples from it as the target model does.

    The two use the same noise, so they agree more often than two independent samples would.

    On a GPU, the host reads each pass's drafts only after it has queued the next pass, which takes
    them from `last_sampled`. The device then has work while the host prepares a pass.
    """

    def __init__(
        self,
        forward: Callable[[Ops], Tensor],
        context: DraftContext,
        *,
        vocab_size: int,
        target_ids: Tensor | None = None,
    ) -> None:
        """`vocab_size` is that of the draft model's embedding.

        If its logits are for a reduced vocabulary, `target_ids` has the token of each column.
        """
        self._context = context
        self._forward = context.backend.compile(forward, context.limits, context.collectives)
        self._vocab_size, self._target_ids = vocab_size, target_ids
        self._calibration = _Calibration()
        self._chains: Sequence[Chain] = ()  # of the step that is running
        self._stream = DeviceStream(context.backend.device)
        self._max_unread = 0 if context.last_sampled.is_cpu else 1
        self._unread: deque[Callable[[], None]] = deque()  # each reads the drafts of one pass

    def run(self, spans: Sequence[InputSpan]) -> Tensor:
        """Queues a forward pass over spans from `own_span`. Returns the samples' logits."""
        context = self._context
        for span in spans if self._unread else ():
            span.input_in_flight = True
        batch = build_forward_batch(spans, context.groups, context.last_sampled)
        if self._vocab_size < context.vocab_size:
            batch = replace(batch, input_ids=batch.input_ids.clamp(max=self._vocab_size - 1))
        if context.collectives and (dispatcher := context.collectives.moe_dispatcher):
            sizes = len(batch.input_ids), len(batch.logits_indices)
            dispatcher.sync_draft_shape(*sizes, batch.is_decode)
        return self._forward(batch)

    def run_idle(self) -> None:
        """Queues a forward pass without spans. See `DraftModel.run_idle`."""
        self._forward(ForwardBatch.empty(self._context.backend.device, len(self._context.groups)))

    def own_span(self, span: InputSpan, start: int, end: int, *, samples: bool) -> InputSpan:
        """Returns a span of the same request over the draft model's KV cache groups."""
        return InputSpan(
            req_index=span.req_index,
            start=start,
            end=end,
            tokens=span.tokens,
            input_in_flight=False,
            output_start=span.output_start,
            pages=span.pages[-len(self._context.groups) :],
            sampling=span.sampling if samples else None,
        )

    def zero_missing_kv(self, span: InputSpan) -> None:
        """Writes zeros over the rows that a request's first span has found to be missing."""
        context = self._context
        tables = span.pages[-len(context.groups) :]
        for group, pool, pages in zip(context.groups, context.pools, tables, strict=True):
            dtype, device = getattr(torch, group.dtype), context.backend.device
            max_rows = max(1, _MAX_ZERO_BYTES // group.row_bytes)
            for missing in map(group.rows_of, span.missing_draft_kv):
                for first in range(0, len(missing), max_rows):
                    rows = missing[first : first + max_rows]
                    shape = (
                        group.num_heads,
                        group.num_layers,
                        len(group.parts),
                        len(rows),
                        group.width,
                    )
                    pool.scatter(pages, rows, torch.zeros(shape, dtype=dtype, device=device))

    def sample_chains(self, spans: Sequence[InputSpan], extend: ExtendChains) -> SampledDrafts:
        """Samples drafts after each of the spans, until a chain is full or unlikely to grow."""
        self._chains = chains = [Chain(span, start=span.end) for span in spans]
        num_passes, unread = 0, self._unread
        try:
            while chains:
                unread.append(self._sample(chains, self._to_target_vocabulary(extend(chains))))
                if len(unread) > self._max_unread:
                    unread.popleft()()
                rate, num_passes = self._calibration.mean_rate ** (1 + len(unread)), num_passes + 1
                chains = [
                    chain
                    for chain in chains
                    if (drafts := chain.span.drafts)
                    and num_passes < drafts.max_tokens
                    and chain.chance * rate >= drafts.min_chance
                ]
            for read_drafts in unread:
                read_drafts()
        finally:
            unread.clear()
        tokens = {chain.span.req_index: chain.tokens for chain in self._chains}
        return SampledDrafts(tokens, num_passes)

    def after_step(self) -> None:
        """Learns from the step's chains, whose spans now end after their accepted drafts."""
        for chain in self._chains:
            self._calibration.add(chain.confidences, chain.span.end - chain.start)
        self._chains = ()

    def _sample(self, chains: Sequence[Chain], logits: Tensor) -> Callable[[], None]:
        """Queues the sampling of one more draft for each chain.

        Returns a function that waits for those drafts, and writes them to the requests' tokens.
        """
        context, depth, device = self._context, len(chains[0].tokens), logits.device
        rows = [self.own_span(each.span, each.end - 1, each.end, samples=True) for each in chains]
        req_indices = None
        if self._max_unread:
            (req_indices,) = upload([np.array([r.req_index for r in rows], np.int64)], device)

        def last_tokens() -> Tensor:
            if req_indices is not None and self._unread:
                return context.last_sampled.index_select(0, req_indices)
            return upload([np.array([row.tokens[row.start] for row in rows], np.int32)], device)[0]

        metadata = context.sampling_state.build_metadata(rows, last_tokens, [depth] * len(rows))
        metadata.params["top_logprobs"] = 0
        output = context.sampler(logits, metadata)
        if req_indices is not None:
            context.last_sampled.index_copy_(0, req_indices, output.tokens)
        output, wait = download(metadata, output), self._stream.record_for_host()
        for chain in chains:
            chain.tokens.append(0)

        def read_drafts() -> None:
            wait()
            samples = zip(chains, output.tokens.tolist(), output.logprobs.tolist(), strict=True)
            for chain, token, logprob in samples:
                chain.span.tokens[chain.start + depth] = chain.tokens[depth] = token
                chain.confidences.append(confidence := exp(logprob))
                chain.chance *= self._calibration.rate(confidence)

        return read_drafts

    def _to_target_vocabulary(self, logits: Tensor) -> Tensor:
        """Puts each logit in its token's column, because the noise depends on the token's id."""
        shape = len(logits), self._context.vocab_size
        if self._target_ids is not None:
            return logits.new_full(shape, -torch.inf).index_copy_(1, self._target_ids, logits)
        if padding := shape[1] - logits.shape[1]:  # a negative padding removes columns
            return torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
        return logits


class _Calibration:
    """How often a draft is accepted, given the probability that the draft model gave it."""

    def __init__(self) -> None:
        self._counts = [2.0] * _CONFIDENCE_CLASSES
        self._accepted = [(2 * i + 1) / _CONFIDENCE_CLASSES for i in range(_CONFIDENCE_CLASSES)]
        self.mean_rate = 0.75

    def rate(self, confidence: float) -> float:
        index = _confidence_class(confidence)
        return self._accepted[index] / self._counts[index]

    def add(self, confidences: Sequence[float], num_accepted: int) -> None:
        for depth, confidence in enumerate(confidences[: num_accepted + 1]):
            index, is_accepted = _confidence_class(confidence), depth < num_accepted
            self._counts[index] = _CALIBRATION_DECAY * self._counts[index] + 1
            self._accepted[index] = _CALIBRATION_DECAY * self._accepted[index] + is_accepted
            self.mean_rate += (1 - _CALIBRATION_DECAY) * (is_accepted - self.mean_rate)


def _confidence_class(confidence: float) -> int:
    return min(int(confidence * _CONFIDENCE_CLASSES), _CONFIDENCE_CLASSES - 1)
