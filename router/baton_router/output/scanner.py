"""`StreamScanner`, with which a parser reads streamed text as if it had all of it.

A parser is a generator that yields whenever its scanner needs more text. No step acts on a partial
match, so the result does not depend on how the text was split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")

Parse = Generator[None, None, T]  # a parsing step that returns a `T`; call it with `yield from`
Sink = Callable[[str], None]  # receives text as soon as it is consumed

_STRING_DELIMITERS = re.compile(r'["\\]')
_JSON_DELIMITERS = re.compile(r'["{}\[\]<]')
_SCALAR_END = re.compile(r"[^\w.+-]")


class StreamScanner:
    """A buffer of streamed text, with the steps by which a parser consumes it."""

    def __init__(self) -> None:
        self.text = ""  # received, but not yet consumed
        self.has_ended = False
        # If a limit cut the text off, an ending that could begin a marker is dropped.
        self.is_cut_off = False
        # Once a call has begun, such an ending is dropped in any case, and sets `is_cut_off`.
        self.has_calls = False
        self.captured: list[str] | None = None  # If set, consumed text is also appended here.

    def is_exhausted(self) -> Parse[bool]:
        """Returns whether the text has ended, and all of it has been consumed."""
        return not (yield from self.peek())

    def peek(self) -> Parse[str]:
        """Returns the next character without consuming it, or "" at the end of the text."""
        while not (self.text or self.has_ended):
            yield
        return self.text[:1]

    def take(self, num_chars: int) -> Parse[str]:
        """Consumes and returns the next characters. They are fewer only at the end of the text."""
        while len(self.text) < num_chars and not self.has_ended:
            yield
        return self._consume(num_chars)

    def skip_space(self) -> Parse[str]:
        """Consumes white space, and returns it."""
        space = ""
        while (yield from self.peek()).isspace():
            space += self._consume(len(self.text) - len(self.text.lstrip()))
        return space

    def accept(self, literal: str) -> Parse[bool]:
        """Consumes `literal` if it comes next, and returns whether it did."""
        while not self.has_ended and literal.startswith(self.text) and literal != self.text:
            yield
        if is_next := self.text.startswith(literal):
            self._consume(len(literal))
        elif (self.is_cut_off or self.has_calls) and literal.startswith(self.text):
            self._drop_partial_marker()
        return is_next

    def accept_markup(self, markup: str) -> Parse[bool]:
        """Works as `accept`, but ignores white space before and inside the markup.

        If the text ends inside the markup, that part is consumed too.
        """
        position = 0
        for wanted in "".join(markup.split()):
            while not (char := self.text[position : position + 1]) or char.isspace():
                if char:
                    position += 1
                elif self.has_ended:
                    self._drop_partial_marker()
                    return False
                else:
                    yield
            if char != wanted:
                return False
            position += 1
        self._consume(position)
        return True

    def until(self, markers: Sequence[str], sink: Sink) -> Parse[str | None]:
        """Sends the text before the first of `markers` to `sink`, and consumes that marker.

        Returns the marker, or None if the text ends first. No marker may contain another, except
        at its own end.
        """
        first_chars = {marker[0] for marker in markers}
        while True:
            length = len(self.text)
            if not first_chars.isdisjoint(self.text):
                if found := [(at, each) for each in markers if (at := self.text.find(each)) >= 0]:
                    position, marker = min(found)
                    sink(self._consume(position))
                    return self._consume(len(marker))
                if self.is_cut_off or self.has_calls or not self.has_ended:
                    length = length_before_partial(self.text, markers)
            sink(self._consume(length))
            if self.has_ended:
                self._drop_partial_marker()
                return None
            yield

    def up_to(self, pattern: re.Pattern[str], sink: Sink) -> Parse[bool]:
        """Sends the text before the next matching character to `sink`. Returns if there is one."""
        while (yield from self.peek()):
            match = pattern.search(self.text)
            sink(self._consume(match.start() if match else len(self.text)))
            if match:
                return True
        return False

    def word(self, end: re.Pattern[str]) -> Parse[str | None]:
        """Consumes and returns the text before the next matching character, or None without one."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.up_to(end, pieces.append)) else None

    def json_value(self, sink: Sink) -> Parse[bool]:
        """Sends one JSON value's text to `sink`, unvalidated. Returns whether it was complete.

        A `<` outside of a string ends an incomplete value, since it begins the markup after it.
        """
        if (first := (yield from self.peek())) not in ('"', "{", "["):
            return bool(first) and (yield from self.up_to(_SCALAR_END, sink))
        depth, in_string = 0, False
        while (yield from self.up_to(_STRING_DELIMITERS if in_string else _JSON_DELIMITERS, sink)):
            if self.text[0] == "<":
                break
            sink(char := self._consume(1))
            if char == "\\":
                sink((yield from self.take(1)))
            in_string ^= char == '"'
            depth += (char in "{[") - (char in "}]")
            if not (depth or in_string):
                return True
        return False

    def _drop_partial_marker(self) -> None:
        """Consumes the rest of a text that has ended."""
        if self._consume(len(self.text)).strip() and self.has_calls:
            self.is_cut_off = True

    def _consume(self, num_chars: int) -> str:
        consumed, self.text = self.text[:num_chars], self.text[num_chars:]
        if self.captured is not None:
            self.captured.append(consumed)
        return consumed


def length_before_partial(text: str, markers: Sequence[str], start: int = 0) -> int:
    """Returns the length of `text`, less any ending from `start` on that could begin a marker."""
    length = len(text)
    for marker in markers:
        at = text.find(marker[0], max(start, len(text) - len(marker)))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        length = length if at < 0 else min(length, at)
    return length
