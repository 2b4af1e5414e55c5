"""Cuts a prompt that will be handed off into chunks, so that its transfer overlaps its prefill.

A chunk's KV can travel only once its step has ended, so a prompt that takes one step is transferred
entirely afterwards. The handoff ends soonest if each chunk's transfer takes as long as the next
chunk's step. On a fast link the chunks therefore shrink, and on a slow link they grow.
"""

from collections.abc import Iterator

from baton_common.step_cost import StepCost

MAX_CHUNKS = 8  # into which the rest of a prompt is cut
# An extra step delays the end of the handoff, and also the first token, which does not wait for the
# transfer. So it must hide this many times its own cost.
MIN_HIDDEN_PER_STEP_COST = 2


class HandoffChunkSizer:
    """The `ChunkSizer` of one prompt, whose KV takes `transfer_per_token` seconds for a token."""

    def __init__(self, transfer_per_token: float) -> None:
        self._transfer_per_token = transfer_per_token
        self._position: int | None = None  # where the previous chunk began
        self._backlog_seconds = 0.0  # of transfer that is still to do when the next step begins

    def max_tokens(self, cost: StepCost, start: int, end: int) -> int:
        """Implements `ChunkSizer.max_tokens`."""
        self._advance(cost, start)
        empty_span = cost.span_seconds(end, end)
        per_step = cost.per_step + empty_span
        per_token = (cost.span_seconds(start, end) - empty_span) / (end - start)

        def penalty(option: tuple[int, float]) -> float:
            # The link is busy from the first chunk's end to the handoff's, whatever the option.
            num_chunks, first_tokens = option
            link_start = max(self._backlog_seconds, per_step + per_token * first_tokens)
            return link_start + (MIN_HIDDEN_PER_STEP_COST - 1) * num_chunks * per_step

        return round(min(self._options(end - start, per_step, per_token), key=penalty)[1])

    def _advance(self, cost: StepCost, position: int) -> None:
        """Adds the tokens that were computed since the last call to the backlog."""
        if self._position is not None and self._position < position:
            step_seconds = cost.per_step + cost.span_seconds(self._position, position)
            added = self._transfer_per_token * (position - self._position)
            self._backlog_seconds = max(0, self._backlog_seconds - step_seconds) + added
        self._position = position

    def _options(
        self, num_tokens: int, per_step: float, per_token: float
    ) -> Iterator[tuple[int, float]]:
        """Yields each possible number of chunks, with the length of the first chunk.

        A chunk of n tokens is followed by one of `(transfer_per_token * n - per_step) / per_token`.
        Each length is thus `slope * first + offset`, and their sum gives `first`.
        """
        ratio = self._transfer_per_token / per_token
        slope, offset, sum_of_slopes, sum_of_offsets = 1.0, 0.0, 0.0, 0.0
        for num_chunks in range(1, MAX_CHUNKS + 1):
            sum_of_slopes, sum_of_offsets = sum_of_slopes + slope, sum_of_offsets + offset
            first = (num_tokens - sum_of_offsets) / sum_of_slopes
            if min(first, slope * first + offset) < 1:
                return
            yield num_chunks, first
            slope, offset = ratio * slope, ratio * offset - per_step / per_token
