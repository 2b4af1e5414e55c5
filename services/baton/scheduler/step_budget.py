"""The time and the tokens that one step may spend on prompts."""

from functools import partial

from baton_common.step_cost import MIN_PREFILL_SHARE, HasLatencyTargets, StepCost, prefill_budget


class StepBudget:
    """What is left for prompts in the step being planned, once its decode tokens are in it."""

    def __init__(
        self,
        cost: StepCost,
        targets: HasLatencyTargets,
        *,
        max_tokens: int,
        decode_seconds: float,
        has_streams: bool,
        tokens_per_step: float,
    ) -> None:
        """`decode_seconds` is the step's predicted duration without prompts.

        `tokens_per_step` is as in `prefill_budget`.
        """
        budget = partial(
            prefill_budget, cost, targets, decode_seconds, tokens_per_step=tokens_per_step
        )
        self.cost = cost
        self.target_seconds = targets.itl_target * tokens_per_step  # the gap target for this step
        self.has_streams = has_streams
        self.tokens = max_tokens
        self.seconds = budget(has_streams=has_streams)
        self.step_seconds = decode_seconds  # the predicted duration of the step so far
        # The share of the worker's time that prompts get, if every step is like this one.
        self.prefill_share = self.seconds / (self.seconds + decode_seconds)
        gap_budget = budget(has_streams=True)
        self._gap_seconds = decode_seconds + gap_budget
        self._has_chunk = self._has_first_token = False

    def max_tokens(self, start: int, end: int) -> int:
        """Returns how many of the positions from `start` to `end` fit into the step."""
        cost, seconds = self.cost, self.seconds
        if cost.span_seconds(start, end) <= seconds:
            return min(end - start, self.tokens)
        if not self._has_chunk:
            # Every chunk reads its whole context. So that a very long context still advances, the
            # step's first chunk computes for at least as long as it reads.
            seconds = max(seconds, 2 * cost.span_seconds(start, start))
        elif self._has_first_token:
            # A prompt that this step completes should not wait long for a part of another.
            seconds = min(seconds, self._gap_seconds - self.step_seconds)
        num_tokens = max(int(cost.max_span_tokens(start, seconds)), not self._has_chunk)
        return min(num_tokens, end - start, self.tokens)

    def end_within(self, seconds: float) -> None:
        """Keeps further spans from making the step longer than `seconds`, unless it already is."""
        if self.step_seconds <= seconds:
            self.seconds = min(self.seconds, seconds - self.step_seconds)

    def shrink_to_min_share(self) -> None:
        """Makes a step that has no prompts yet as short as their minimum share allows."""
        self.end_within(self.step_seconds / (1 - MIN_PREFILL_SHARE))

    def charge(
        self, start: int, end: int, *, num_tokens: int, is_prompt: bool, samples: bool
    ) -> None:
        """Deducts a span's time, and the `num_tokens` of it that count toward the token limit."""
        seconds = self.cost.span_seconds(start, end)
        self.seconds -= seconds
        self.step_seconds += seconds
        self.tokens -= num_tokens
        self._has_chunk |= is_prompt and num_tokens > 0
        self._has_first_token |= samples
