"""Turns an answer's tokens into the text that may be shown, and finds where it stops."""

from collections.abc import Sequence

from baton_router.text.detokenizer import Detokenizer


class Transcript:
    """Holds back whatever may yet become a stop string.

    Stops are judged token by token, so nothing depends on how the tokens were batched.
    """

    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], *, keep_stop: bool, min_tokens: int
    ) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._keep_stop = keep_stop
        self._unstoppable = min_tokens  # how many more tokens cannot complete a stop
        self._held = ""
        self._searched = 0  # a stop must end beyond this many characters, counted from `_held`
        self.matched: str | None = None  # once set, the text is complete

    def push(self, tokens: list[int]) -> tuple[str, int]:
        """The further text, and how many of `tokens` belong to the answer."""
        if not self._stops:
            return self._detokenizer.push(tokens), len(tokens)
        shown = ""
        for count, token in enumerate(tokens, 1):
            settled = self._held + self._detokenizer.push([token])
            text = settled + self._detokenizer.unsettled()
            self._unstoppable -= 1
            if self._unstoppable < 0 and (end := self._find_stop(text)) is not None:
                return shown + text[:end], count
            safe = self._safe_length(settled)
            shown += settled[:safe]
            self._held = settled[safe:]
            self._searched = len(text) - safe
        return shown, len(tokens)

    def flush(self) -> str:
        """What was held back, once the answer has ended without a stop string."""
        return self._held + self._detokenizer.flush()

    def _find_stop(self, text: str) -> int | None:
        found = [
            (start, len(stop), stop)
            for stop in self._stops
            if (start := text.find(stop, max(0, self._searched - len(stop) + 1))) >= 0
        ]
        if not found:
            return None
        start, length, self.matched = min(found)
        return start + length if self._keep_stop else start

    def _safe_length(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
