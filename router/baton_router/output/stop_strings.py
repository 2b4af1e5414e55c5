"""Finds stop strings in an output, and holds back text that may still become one."""

from collections.abc import Mapping, Sequence

from baton_router.output.detokenizer import Detokenizer
from baton_router.output.reasoning import ReasoningState, ReasoningTracker
from baton_router.output.scanner import length_before_partial


class StopAwareDetokenizer:
    """Detokenizes one output, and ends its text at the first stop string.

    It works with two views of the text. The *visible* text is what the client gets. The *raw* text
    also has the special tokens that the detokenizer skips. Stop strings are matched in the raw
    text, and only after the reasoning. They are checked token by token, so the result does not
    depend on how the tokens were batched.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        *,
        keep_stop: bool,
        min_tokens: int,
        reasoning: ReasoningTracker | None = None,
        skipped: Mapping[int, str] | None = None,
    ) -> None:
        """`skipped` has the text of each special token that the detokenizer leaves out."""
        self._detokenizer = detokenizer
        self._stops = stops
        self._keep_stop = keep_stop
        self._min_tokens_left = min_tokens  # This many more tokens cannot complete a stop string.
        self.reasoning = reasoning
        self._has_content = reasoning is None  # whether the content has begun
        self._skipped = skipped or {}
        self._held = ""  # visible text that has not been released yet
        self._hidden: list[tuple[int, str]] = []  # skipped tokens: an offset into `_held`, and text
        # These two are offsets into the held raw text, which is `_held` with `_hidden` put back.
        self._content_start = 0  # where the reasoning ends
        self._num_searched = 0  # A new stop string must end beyond this offset.
        self.matched_stop: str | None = None  # Once this is set, the text is complete.

    def push(self, tokens: list[int]) -> tuple[str, int]:
        """Returns the new visible text, and the number of `tokens` up to any stop string's end."""
        if not self._stops:
            if self.reasoning:
                self.reasoning.push(tokens)
            return self._detokenizer.push(tokens), len(tokens)
        released = ""
        for count, token in enumerate(tokens, 1):
            self._held += self._detokenizer.push([token])
            pending = self._detokenizer.pending_text()
            raw = visible = self._held + pending
            if token in self._skipped:
                self._hidden.append((len(visible), self._skipped[token]))
            for offset, special in reversed(self._hidden):
                raw = raw[:offset] + special + raw[offset:]
            is_content = self._has_content or self._find_content(token, raw)
            self._min_tokens_left -= 1
            may_stop = is_content and self._min_tokens_left < 0
            if may_stop and (end := self._find_stop(raw)) is not None:
                return released + visible[: self._consume_raw(end)], count
            if is_content or self._min_tokens_left >= 0:
                self._num_searched = len(raw)
            released += self._release(self._safe_length(raw, pending, is_content))
        return released, len(tokens)

    def flush(self) -> str:
        """Returns the held text, when the output has ended without a stop string."""
        return self._held + self._detokenizer.flush()

    def _find_content(self, token: int, raw: str) -> bool:
        """Moves `_content_start` past the reasoning, and returns whether the content has begun."""
        assert self.reasoning
        self.reasoning.push([token])
        if content := self.reasoning.first_content():
            self._content_start, self._has_content = max(0, len(raw) - len(content)), True
        return self._has_content

    def _find_stop(self, raw: str) -> int | None:
        """Returns the offset in `raw` at which the text ends, if a stop string is complete."""
        matches = []
        for stop in self._stops:
            earliest = max(self._content_start, self._num_searched - len(stop) + 1)
            if (start := raw.find(stop, earliest)) >= 0:
                matches.append((start, len(stop), stop))
        if not matches:
            return None
        start, length, self.matched_stop = min(matches)
        return start + length if self._keep_stop else start

    def _safe_length(self, raw: str, pending: str, is_content: bool) -> int:
        """Returns how much of `raw` is final, and cannot begin a stop string."""
        if self.reasoning and self.reasoning.state is ReasoningState.MAY_START:
            return 0
        if pending:  # Pending text may still change, so hold it and the skipped tokens inside it.
            before = (special for offset, special in self._hidden if offset <= len(self._held))
            raw = raw[: len(self._held) + sum(map(len, before))]
        return length_before_partial(raw, self._stops if is_content else (), self._content_start)

    def _release(self, raw_length: int) -> str:
        """Stops holding the first `raw_length` raw characters, and returns the visible ones."""
        num_visible = self._consume_raw(raw_length)
        released, self._held = self._held[:num_visible], self._held[num_visible:]
        self._content_start = max(0, self._content_start - raw_length)
        self._num_searched = max(0, self._num_searched - raw_length)
        return released

    def _consume_raw(self, raw_length: int) -> int:
        """Returns how many of the first `raw_length` raw characters are visible.

        The hidden ones among them are removed from `_hidden`.
        """
        remaining, num_hidden = [], 0
        for offset, special in self._hidden:
            overlap = max(0, min(len(special), raw_length - num_hidden - offset))
            num_hidden += overlap
            if overlap < len(special):
                remaining.append((offset, special[overlap:]))
        num_visible = raw_length - num_hidden
        self._hidden = [(offset - num_visible, special) for offset, special in remaining]
        return num_visible
