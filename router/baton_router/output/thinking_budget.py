"""`ThinkingBudget`, which closes a model's reasoning after a given number of tokens."""

from collections.abc import Mapping, Sequence

from baton_router.output.output_format import OutputLayout
from baton_router.output.reasoning import ReasoningState
from baton_router.routing.interface import ForcedTokens


class ThinkingBudget:
    """The `OutputForcer` that puts `closing` in place of the first token beyond the budget.

    A character that spans several tokens is finished first.
    """

    def __init__(
        self,
        layout: OutputLayout,
        token_bytes: Mapping[int, bytes],
        budget: int,
        closing: Sequence[int],
    ) -> None:
        self._tracker = layout.make_tracker(token_bytes)
        self._budget, self._closing = budget, closing
        self._is_done = False

    def push(self, tokens: list[int]) -> ForcedTokens | None:
        tracker, position = self._tracker, 0
        while position < len(tokens) and not self._is_done:
            num_left = self._budget - tracker.num_tokens
            is_spent = num_left <= 0 and tracker.state is ReasoningState.STARTED
            if is_spent and not (tracker.is_inside_character and num_left > -3):
                self._is_done = True
                if [tokens[position]] == list(self._closing):  # The model has closed it just now.
                    return None
                return ForcedTokens(position, self._closing)
            tracker.push(tokens[position : (position := position + max(1, num_left))])
            self._is_done = tracker.state is ReasoningState.OFF
        return None
