"""Runs a *draft head*: a small model that drafts from the target model's hidden states.

A head's row at position i takes the target model's state at i and the token at i + 1, and predicts
the token at i + 2. For further drafts, the head's own output state stands in for the target's.

The last row of a cached prefix was computed with the token that followed it then, which may differ
from the present one. That can only lower the acceptance a little.

A head cannot compute the rows that a prefix lacks, because the target's states are gone. It zeroes
them, and they remain missing for the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from baton.kernels.interface import KVPool, Ops
from baton.kernels.streams import upload
from baton.models.layers.decoder import HiddenStateTap
from baton.runner.draft_model import DraftContext, SampledDrafts
from baton.runner.request_states import InputSpan
from baton.speculative.draft_runner import Chain, DraftRunner

# Makes a head's input state from the target model's states, within the target's forward pass.
Combine = Callable[[Ops, Sequence[Tensor]], Tensor]


@dataclass(frozen=True, kw_only=True)
class DraftHead:
    """One rank's part of a loaded head."""

    target_layers: Sequence[int]  # as in `HiddenStateTap`
    combine: Combine
    state_size: int
    # Takes the input states, and returns the output states and the logits of the logits rows.
    forward: Callable[[Ops, Sequence[KVPool], Tensor], tuple[Tensor, Tensor]]
    vocab_size: int  # of its embedding
    target_ids: Tensor | None = None  # int64: the token of each logit, if its vocabulary is reduced
    num_lookup_parameters: int = 0  # as in `DecoderModel`, without what it shares with the target


class HeadDraftModel:
    """The `DraftModel` of a head. It writes its KV after every step, with or without drafts."""

    def __init__(self, head: DraftHead, context: DraftContext) -> None:
        create, limits = context.backend.create_row_buffer, context.limits
        # The target's states of a step, then the head's input states, share one buffer.
        self._states = states = create(limits.max_num_tokens, head.state_size)
        self._output_states = outputs = create(limits.max_num_spans, head.state_size)
        # By `req_index`: the target's state at the request's last computed position, and the
        # position after that one.
        self._last_states = create(limits.max_num_spans, head.state_size)
        self._ends = [0] * limits.max_num_spans
        self._starts = [0] * limits.max_num_spans  # by `req_index`: where its first span began
        self._output_rows: dict[int, int] = {}  # of the latest pass, by `req_index`

        def receive(ops: Ops, target_states: Sequence[Tensor]) -> None:
            ops.write_rows(head.combine(ops, target_states), states)

        def forward(ops: Ops) -> Tensor:
            output_states, logits = head.forward(ops, context.pools, ops.read_rows(states))
            ops.write_rows(output_states, outputs)
            return logits

        self.tap = HiddenStateTap(head.target_layers, receive)
        self._runner = DraftRunner(
            forward, context, vocab_size=head.vocab_size, target_ids=head.target_ids
        )

    def sample_drafts(self, spans: Sequence[InputSpan]) -> SampledDrafts:
        """A request has no drafts in its first step here, because the target's state is missing."""
        ready = [
            span
            for span in spans
            if span.drafts and not span.is_first and self._ends[span.req_index] == span.start
        ]
        return self._runner.sample_chains(ready, self._extend)

    def run_idle(self) -> None:
        self._runner.run_idle()

    def after_step(self, spans: Sequence[InputSpan], first_rows: Sequence[int]) -> list[range]:
        self._runner.after_step()
        rows: list[int] = []
        last_rows, own_spans = {}, []
        for span, first_row in zip(spans, first_rows, strict=True):
            if span.is_first:
                self._starts[span.req_index] = span.start
                self._runner.zero_missing_kv(span)
            rows += range(first_row, first_row + span.end - span.start)
            last_rows[span.req_index], self._ends[span.req_index] = rows[-1], span.end
            own_spans.append(own := self._own_span(span, span.start, span.end, samples=False))
            own.input_in_flight = span.sampling is not None
        last_states = self._select(self._states, list(last_rows.values()))
        self._last_states.index_copy_(0, self._indices(list(last_rows)), last_states)
        if rows[-1] >= len(rows):  # the rows of rejected drafts lie between them
            self._states[: len(rows)] = self._select(self._states, rows)
        self._runner.run(own_spans)
        return [range(self._starts[span.req_index], span.end) for span in spans]

    def _extend(self, chains: Sequence[Chain]) -> Tensor:
        """The first pass repeats each request's last row, whose logits `after_step` left out."""
        req_indices = [chain.span.req_index for chain in chains]
        if chains[0].tokens:
            states = self._select(self._output_states, [self._output_rows[i] for i in req_indices])
        else:
            states = self._select(self._last_states, req_indices)
        self._states[: len(chains)] = states
        self._output_rows = {req_index: row for row, req_index in enumerate(req_indices)}
        spans = [self._own_span(c.span, c.end - 2, c.end - 1, samples=True) for c in chains]
        return self._runner.run(spans)

    def _own_span(self, span: InputSpan, start: int, end: int, *, samples: bool) -> InputSpan:
        own = self._runner.own_span(span, start, end, samples=samples)
        own.tokens = span.tokens[1:]
        return own

    def _select(self, states: Tensor, rows: Sequence[int]) -> Tensor:
        return states.index_select(0, self._indices(rows))

    def _indices(self, values: Sequence[int]) -> Tensor:
        return upload([np.array(values, np.int64)], self._states.device)[0]
