"""Converts between a custom tool's free-text input and the JSON arguments that the model sees."""

import json
import re

from baton_router.api.openai_responses.tools import CUSTOM_PARAMETER

_HEAD = re.compile(rf'\s*\{{\s*"{CUSTOM_PARAMETER}"\s*:\s*"')
_MAX_HEAD_CHARS = 64
_HEX = "[0-9a-fA-F]"
_HIGH, _LOW = rf"\\u[dD][89abAB]{_HEX}{{2}}", rf"\\u[dD][c-fC-F]{_HEX}{{2}}"
_PARTIAL = rf"\\(?:u{_HEX}{{0,3}})?"
# The groups are an escape that the next piece may continue, a whole escape, and the closing quote.
_SPECIAL = re.compile(
    rf'((?:{_HIGH}(?:{_PARTIAL})?|{_PARTIAL})\Z)|({_HIGH}{_LOW}|\\u{_HEX}{{4}}|\\["\\/bfnrt])|(")'
)
_SURROGATE = re.compile("[\ud800-\udfff]")


def custom_arguments(text: str) -> str:
    """Returns the JSON arguments of a call whose input is `text`."""
    return json.dumps({CUSTOM_PARAMETER: text}, ensure_ascii=False)


class CustomInputDecoder:
    """Decodes a call's input from its JSON arguments, while they are written.

    Arguments that do not begin with the expected string parameter are held until they end.
    """

    def __init__(self) -> None:
        self._head = ""
        self._held: list[str] | None = []  # None once the string has begun
        self._unfinished_escape = ""
        self._has_ended = False

    def push(self, piece: str) -> str:
        """Returns the input that this piece of the arguments adds."""
        if self._held is not None:
            self._held.append(piece)
            self._head = (self._head + piece)[:_MAX_HEAD_CHARS]
            if not (head := _HEAD.match(self._head)):
                return ""
            piece, self._held = "".join(self._held)[head.end() :], None
        if self._has_ended:
            return ""
        text, self._unfinished_escape = self._unfinished_escape + piece, ""
        decoded, start = [], 0
        for match in _SPECIAL.finditer(text):
            decoded.append(text[start : match.start()])
            start = match.end()
            if match[1]:
                self._unfinished_escape = match[1]
            elif match[2]:
                decoded.append(_without_surrogates(json.loads(f'"{match[2]}"')))
            else:
                self._has_ended = True
                return "".join(decoded)
        return "".join(decoded) + text[start:]

    def finish(self, *, is_cut_off: bool) -> str:
        """Returns the input of held arguments: their one string, or else all of their text."""
        if self._held is None or is_cut_off:
            return ""
        arguments = "".join(self._held)
        try:
            values = json.loads(arguments)
        except (ValueError, RecursionError):
            return arguments
        if isinstance(values, dict):
            only = next(iter(values.values()), "") if len(values) <= 1 else None
            if isinstance(text := values.get(CUSTOM_PARAMETER, only), str):
                return _without_surrogates(text)
        return arguments


def _without_surrogates(text: str) -> str:
    """Replaces each half of a surrogate pair that stands alone, since UTF-8 cannot encode it."""
    return _SURROGATE.sub("\ufffd", text)
