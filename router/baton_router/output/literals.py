"""Converts values that a model writes as Python's or Gemma's literals to JSON, as they stream."""

import json
import re

from baton_router.output.scanner import Parse, Sink, StreamScanner

# Several chat templates print `True` and `None`, so their models write those too.
CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false"}
CONSTANTS |= {"null": "null", "None": "null"}
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")

_KEY_END, _VALUE_END = re.compile("[:}<]"), re.compile(r"[,\]}<]")
_KEY_PART_END = re.compile(r"""[:,<{}\[\]"']""")
_STRING_ENDS = {quote: re.compile(rf"[{quote}\\]") for quote in "'\""}
_HEX_ESCAPE_DIGITS = {"x": 2, "U": 8}  # JSON lacks these two of Python's escapes.
_encode = json.JSONEncoder(ensure_ascii=False).encode


def quoted(text: str) -> str:
    """Returns `text` as a JSON string."""
    return _encode(text)


def escaped(text: str) -> str:
    """Returns `text` as it stands inside a JSON string."""
    return _encode(text)[1:-1]


def convert_literal(scanner: StreamScanner, sink: Sink, raw_quote: str = "") -> Parse[bool]:
    """Sends the object or array that comes next to `sink`. Returns whether it was complete.

    Keys need no quotes. Between two `raw_quote`s stands a string that has no escapes.
    """
    brackets: list[str] = []
    previous = ""
    while True:
        yield from scanner.skip_space()
        # A comma is written only now, since Python allows one before a closing bracket.
        if previous == "," and (yield from scanner.peek()) not in ("]", "}"):
            sink(", ")
        if raw_quote and (yield from scanner.accept(raw_quote)):
            sink(previous := '"')
            if not (yield from scanner.until([raw_quote], lambda text: sink(escaped(text)))):
                return False
            sink('"')
            continue
        if (char := (yield from scanner.peek())) in ("", "<"):  # Markup ends an unfinished value.
            return False
        is_key = brackets[-1:] == ["{"] and previous in ("{", ",")
        if char in _STRING_ENDS:
            if not (yield from _convert_string(scanner, sink)):
                return False
        elif char in "{}[],:":
            yield from scanner.take(1)
            sink({",": "", ":": ": "}.get(char, char))
            if char in "{[":
                brackets.append(char)
            elif char in "}]":
                del brackets[-1:]
        elif (word := (yield from (_bare_key if is_key else _bare_value)(scanner))) is None:
            return False
        else:
            sink(word)
        if not brackets:
            return True
        previous = char


def _bare_key(scanner: StreamScanner) -> Parse[str | None]:
    """Returns a key without quotes as JSON. It may have colons of its own, as `dc:title` does."""
    if (key := (yield from scanner.word(_KEY_END))) is None:
        return None
    while (yield from scanner.accept(":")):
        if (part := (yield from scanner.word(_KEY_PART_END))) is None:
            return None
        if not (part.replace("-", "_").isidentifier() and scanner.text.startswith(":")):
            scanner.text = f":{part}{scanner.text}"  # The value begins here.
            break
        key += f":{part}"
    return quoted(key.rstrip())


def _bare_value(scanner: StreamScanner) -> Parse[str | None]:
    """Returns a value without quotes as JSON. What is no number or constant is a string."""
    if (word := (yield from scanner.word(_VALUE_END))) is None:
        return None
    word = word.rstrip()
    return word if NUMBER.fullmatch(word) else CONSTANTS.get(word) or quoted(word)


def _convert_string(scanner: StreamScanner, sink: Sink) -> Parse[bool]:
    quote = yield from scanner.take(1)
    sink('"')
    while (yield from scanner.up_to(_STRING_ENDS[quote], lambda text: sink(escaped(text)))):
        if (yield from scanner.take(1)) == quote:
            sink('"')
            return True
        letter = yield from scanner.take(1)
        digits = yield from scanner.take(_HEX_ESCAPE_DIGITS.get(letter, 0))
        if not letter or len(digits) < _HEX_ESCAPE_DIGITS.get(letter, 0):
            break
        if letter in '"\\/bfnrtu':
            sink(f"\\{letter}")
        elif re.fullmatch("[0-9a-fA-F]+", digits) and int(digits, 16) < 0x110000:
            code = int(digits, 16)
            sink(f"\\u{code:04x}" if 0xD800 <= code < 0xE000 else escaped(chr(code)))
        else:
            sink("'" if letter == "'" else escaped(f"\\{letter}{digits}"))
    return False
