"""Converts values that a model writes as Python's or Gemma's literals to JSON, as they stream."""

import json
import re

from baton_router.output.scanner import Parse, Sink, StreamScanner

# Several chat templates print `True` and `None`, so their models write those too.
CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false"}
CONSTANTS |= {"null": "null", "None": "null"}
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")

_KEY_END, _VALUE_END = re.compile("[:}<]"), re.compile(r"[,\]}<]")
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
            sink((yield from scanner.take(1)) + " " * (char in ",:"))
            if char in "{[":
                brackets.append(char)
            elif char in "}]":
                del brackets[-1:]
        elif (word := (yield from scanner.word(_KEY_END if is_key else _VALUE_END))) is None:
            return False
        elif is_key or not NUMBER.fullmatch(word := word.rstrip()):
            sink(quoted(word.rstrip()) if is_key else CONSTANTS.get(word) or quoted(word))
        else:
            sink(word)
        if not brackets:
            return True
        previous = char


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
