"""The cost model of a worker's steps, and the time that a step may spend on prompts.

Each worker fits a `StepCost` to its own steps. Its scheduler sizes prompt chunks with it, and
routers and the planner predict that scheduler with the same functions.
"""

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple, Protocol

# While requests are decoding, prompts get at least this share of a step, even if the step then
# exceeds the gap target.
MIN_PREFILL_SHARE = 1 / 4
# Prompts get at least this share if even an empty step exceeds the gap target, or if the TTFT
# target is what limits the step. Smaller chunks would lose throughput, and still meet no target.
EFFICIENT_PREFILL_SHARE = 2 / 3
# A step takes at most this share of the TTFT target. A new request waits for one such step, and has
# the rest of the target for its own prompt.
STEP_SHARE_OF_TTFT = 1 / 2
# The oldest prompt gets at least this share of the prompt tokens, however many pass it.
OLDEST_SHARE = 1 / 4


class HasLatencyTargets(Protocol):
    """Anything with the two latency targets, in seconds, such as a process's settings."""

    @property
    def ttft_target(self) -> float: ...

    @property
    def itl_target(self) -> float: ...


class StepSize(NamedTuple):
    """The amounts of work in a step, in the order of the coefficients of `StepCost`."""

    steps: float
    spans: float
    tokens: float
    context_tokens: float  # the sum of the positions at which the spans end
    attention_pairs: float  # the sum over the tokens of the context that each attends to


@dataclass(frozen=True, slots=True)
class StepCost:
    """A linear model of a step's duration. All coefficients are in seconds."""

    per_step: float  # reading the weights, and launching the kernels
    per_span: float  # one request's logits and sampling
    per_token: float  # the matrix products
    per_context_token: float  # reading a request's KV once
    per_attention_pair: float  # attending from one token to one token of its context

    def __mul__(self, factor: float) -> "StepCost":
        return StepCost(*(factor * each for each in self.coefficients))

    @property
    def coefficients(self) -> tuple[float, ...]:
        per_context = self.per_context_token, self.per_attention_pair
        return self.per_step, self.per_span, self.per_token, *per_context

    def seconds(self, size: StepSize) -> float:
        """Returns the duration of the steps that `size` describes."""
        return sum([cost * amount for cost, amount in zip(self.coefficients, size, strict=True)])

    def decode_seconds(self, batch_size: float, context_tokens: float) -> float:
        """Returns the duration of a decode step, whose contexts add up to `context_tokens`."""
        return self.seconds(StepSize(1, batch_size, batch_size, context_tokens, context_tokens))

    def span_seconds(self, start: float, end: float) -> float:
        """Returns the time that computing the positions from `start` to `end` adds to a step."""
        per_token = self.per_token + self.per_attention_pair * (start + end) / 2
        return self.per_span + self.per_context_token * end + per_token * (end - start)

    def max_span_tokens(self, start: int, seconds: float) -> float:
        """Returns the length of the span from `start` that adds `seconds` to a step, or 0."""
        if (left := seconds - self.span_seconds(start, start)) <= 0:
            return 0
        # This solves `linear * n + per_attention_pair * n**2 / 2 = left` for n.
        linear = self.per_token + self.per_context_token + self.per_attention_pair * start
        return 2 * left / (linear + sqrt(linear**2 + 2 * self.per_attention_pair * left))


# The proportions of a typical model's costs, in units of `per_token`. They stand in for whatever a
# worker's steps have not yet shown.
TYPICAL_PROPORTIONS = StepCost(32, 1 / 2, 1, 1 / 1000, 1 / 8000)


def prefill_budget(
    cost: StepCost,
    targets: HasLatencyTargets,
    decode_seconds: float,
    *,
    has_streams: bool,
    tokens_per_step: float = 1,
) -> float:
    """Returns the seconds that prompts may add to a step that takes `decode_seconds` without them.

    `has_streams` says whether any client is waiting for this step's tokens in mid-output. The gap
    target is for each token, so a step that gives every stream `tokens_per_step` may take longer.
    """

    def budget(limit: float, min_share: float) -> float:
        return max(limit - decode_seconds, decode_seconds * min_share / (1 - min_share))

    for_ttft = budget(STEP_SHARE_OF_TTFT * targets.ttft_target, EFFICIENT_PREFILL_SHARE)
    if not has_streams:
        return for_ttft
    max_seconds = targets.itl_target * tokens_per_step
    share = MIN_PREFILL_SHARE if cost.per_step < max_seconds else EFFICIENT_PREFILL_SHARE
    return min(for_ttft, budget(max_seconds, share))
