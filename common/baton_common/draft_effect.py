"""What speculative decoding does to a worker's decode steps, for routers and the planner."""

from dataclasses import dataclass
from typing import Protocol, Self

from baton_common.step_cost import StepCost


class HasDraftTotals(Protocol):
    """Sums over decode steps, with the names that `WorkTotals` in worker.proto defines."""

    @property
    def steps(self) -> float: ...

    @property
    def decode_tokens(self) -> float: ...

    @property
    def draft_tokens(self) -> float: ...

    @property
    def accepted_tokens(self) -> float: ...

    @property
    def evenly_accepted_tokens(self) -> float: ...

    @property
    def draft_model_seconds(self) -> float: ...


@dataclass(frozen=True, slots=True)
class DraftEffect:
    """The means of some decode steps, including those that had no drafts.

    A worker drafts only where that pays, and so less in a larger batch. A prediction for another
    batch size therefore takes the better of this effect and `NO_DRAFTS`.
    """

    accept_length: float = 1  # the output tokens of a decode span
    # The same for the gap target. A step counts as 1 if some of its streams had no drafts.
    even_accept_length: float = 1
    drafts_per_span: float = 0
    draft_model_seconds: float = 0  # in a step

    @classmethod
    def of(cls, totals: HasDraftTotals) -> Self:
        if not (totals.decode_tokens > 0 and totals.steps > 0):
            return cls()
        return cls(
            accept_length=1 + totals.accepted_tokens / totals.decode_tokens,
            even_accept_length=1 + totals.evenly_accepted_tokens / totals.decode_tokens,
            drafts_per_span=totals.draft_tokens / totals.decode_tokens,
            draft_model_seconds=totals.draft_model_seconds / totals.steps,
        )

    def apply(self, cost: StepCost) -> StepCost:
        """Returns the cost of decode steps with these drafts. It does not hold for prompts."""
        rows = 1 + self.drafts_per_span
        return StepCost(
            per_step=cost.per_step + self.draft_model_seconds,
            per_span=cost.per_span * rows,
            per_token=cost.per_token * rows,
            per_context_token=cost.per_context_token,  # a span and its drafts read the KV together
            per_attention_pair=cost.per_attention_pair * rows,
        )


NO_DRAFTS = DraftEffect()
