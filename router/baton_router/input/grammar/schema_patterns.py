"""Translates a schema's `pattern`, which is an ECMAScript regex, into regexes for llguidance.

llguidance has no look-around, and reads an anchor correctly only at the ends of a regex.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

ANY_CHAR = r"[\s\S]"
_ANY_TEXT = f"{ANY_CHAR}*"
_DOT = r"[^\n\r]"

_ESCAPE = r"\\(?:[pPu]\{[^}]*\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|k<\w+>|c[a-zA-Z]|.)"
_TOKEN = re.compile(rf"\((?:\?(?:[:=!]|<[=!]|P?<\w+>))?|\[(?:\\.|[^\]\\])*\]|{_ESCAPE}|.", re.S)
_IN_SET = re.compile(rf"{_ESCAPE}|.", re.S)
_QUANTIFIER = re.compile(r"(?:([*+?]|\{[0-9]+(?:,[0-9]*)?\})\??)?")
# Pydantic's patterns may have Rust's flags, POSIX classes and escapes, which llguidance knows.
_RUST_ONLY = re.compile(r"\(\?[a-zA-Z-]+[:)]|\[\[?:\^?[a-z]+:\]|\\x\{|\\[pP][A-Z]")
_CLASS_ESCAPE = re.compile(r"\\(?:[dDsSwW]|[pP]\{.*)")
_CONTROL_ESCAPES = {r"\0": r"\x00", r"\b": r"\x08"}


@dataclass(frozen=True)
class StringRegexes:
    """Anchored regexes that every string with some pattern matches."""

    regexes: tuple[str, ...]  # If there is none, no string has the pattern.
    is_exact: bool  # whether every string that matches them all has the pattern


@dataclass(frozen=True)
class _Item:
    text: str  # a character set, an anchor, or the opening of a group
    quantifier: str = ""
    options: "list[list[_Item]] | None" = None  # the content of a group

    @property
    def is_set(self) -> bool:
        return self.text.startswith("[")


_START, _END = _Item("^"), _Item("$")


@lru_cache(1024)
def translate_pattern(pattern: str) -> StringRegexes:
    """A pattern that is not ECMAScript is passed on, and llguidance reads or refuses it."""
    try:
        options, position = _parse(pattern, 0)
        if position < len(pattern) or _RUST_ONLY.search(pattern):
            raise ValueError
    except ValueError:
        return StringRegexes((pattern,), is_exact=True)
    writer = _RegexWriter()
    conditions = writer.take_look_aheads(options[0]) if len(options) == 1 else []
    regexes = [writer.options(options, _ANY_TEXT, _ANY_TEXT), *conditions]
    if None in regexes:
        return StringRegexes((), is_exact=True)
    return StringRegexes(tuple(f"^{each}$" for each in regexes), writer.is_exact)


def regex_union(regexes: Iterable[str]) -> str:
    """Returns the regex for the strings that match any of these, with anchors only at its ends."""
    options = (
        (each[1:] if each.startswith("^") else _ANY_TEXT + each).removesuffix("$")
        + ("" if each.endswith("$") else _ANY_TEXT)
        for each in dict.fromkeys(regexes)
    )
    return f"^(?:{'|'.join(f'(?:{each})' for each in options)})$"


def pattern_excluding(strings: Iterable[str]) -> str:
    """Returns the pattern of all strings but these."""
    excluded = set(strings)
    next_chars: dict[str, set[str]] = {"": set()}
    for string in sorted(excluded):
        next_chars.setdefault(string, set())
        for length, char in enumerate(string):
            next_chars.setdefault(string[:length], set()).add(char)
    options = []
    for prefix, chars in next_chars.items():
        other = f"[^{_escape(sorted(chars))}]" if chars else ANY_CHAR
        options.append(f"{_escape(prefix)}(?:{other}{_ANY_TEXT}){'?' * (prefix not in excluded)}")
    return f"^(?:{'|'.join(options)})$"


def _escape(chars: Iterable[str]) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in chars)


def _parse(pattern: str, position: int) -> tuple[list[list[_Item]], int]:
    """Parses up to the end of the current group. Returns its options, and where they end."""
    options: list[list[_Item]] = [[]]
    while (token := _TOKEN.match(pattern, position)) and token[0] != ")":
        text, position, inner = token[0], token.end(), None
        if text == "|":
            options.append([])
            continue
        if text.startswith("("):
            inner, position = _parse(pattern, position)
            if position == len(pattern):
                raise ValueError
            position += 1
            text = text if text[-1] in "=!" else "("
        else:
            text = _atom(text)
        quantifier = _QUANTIFIER.match(pattern, position)
        assert quantifier
        position = quantifier.end()
        options[-1].append(_Item(text, quantifier[1] or "", inner))
    return options, position


def _atom(token: str) -> str:
    """Returns an anchor, a word boundary or a backreference as it is, and all else as a set."""
    if token in ("*", "+", "?", "[", "\\"):
        raise ValueError
    token = {r"\A": "^", r"\z": "$", r"\Z": "$"}.get(token, token)  # as in Python and Rust
    if re.fullmatch(r"[$^]|\\(?:[bB1-9]|k<.*)", token):
        return token
    if token in (".", "[^]"):
        return _DOT if token == "." else ANY_CHAR
    if not token.startswith("["):
        return f"[{_set_member(token)}]"
    is_negated = token.startswith("[^")
    pieces, members = _IN_SET.findall(token[1 + is_negated : -1]), []
    if not pieces:
        raise ValueError
    while pieces:
        is_range = len(pieces) > 2 and pieces[1] == "-"
        if is_range and not any(map(_CLASS_ESCAPE.match, (pieces[0], pieces[2]))):
            members.append(f"{_set_member(pieces[0])}-{_set_member(pieces[2])}")
            del pieces[:3]
        else:
            members.append(_set_member(pieces.pop(0)))
    return f"[{'^' * is_negated}{''.join(members)}]"


def _set_member(piece: str) -> str:
    if piece in _CONTROL_ESCAPES:
        return _CONTROL_ESCAPES[piece]
    if len(piece) == 3 and piece.startswith(r"\c"):
        return _escape(chr(ord(piece[2]) % 32))
    is_special = len(piece) > 2 or (len(piece) == 2 and piece[1] in "dDsSwWfnrtv")
    return piece if is_special else _escape(piece[-1])


class _RegexWriter:
    """Writes parsed regexes. It leaves out what llguidance lacks, and notes that it did."""

    def __init__(self) -> None:
        self.is_exact = True

    def take_look_aheads(self, items: list[_Item]) -> list[str | None]:
        """Removes the look-aheads that follow a leading `^`, and returns them as whole regexes."""
        regexes = []
        while items[:1] == [_START] and items[1:] and items[1].text in ("(?=", "(?!"):
            if items[1].quantifier:
                break
            look_ahead = items.pop(1)
            assert look_ahead.options is not None
            if look_ahead.text == "(?=":
                regexes.append(self.options(look_ahead.options, "", _ANY_TEXT))
            else:
                regexes += map(self._not_starting_with, look_ahead.options)
        return regexes

    def options(
        self, options: list[list[_Item]], before: str | None, after: str | None
    ) -> str | None:
        """Returns the regex, or None if it matches nothing.

        `before` and `after` match the text between an option without anchors and the string's ends.
        They are None for options that stand inside the regex.
        """
        written = (self._sequence(items, before, after) for items in options)
        possible = [each for each in written if each is not None]
        return f"(?:{'|'.join(possible)})" if possible else None

    def _sequence(self, items: list[_Item], before: str | None, after: str | None) -> str | None:
        while before is not None and items[:1] == [_START]:
            items, before = items[1:], ""
        while after is not None and items[-1:] == [_END]:
            items, after = items[:-1], ""
        consuming = [n for n, item in enumerate(items) if item.is_set and item.quantifier in "+"]
        if consuming and (_START in items[consuming[0] :] or _END in items[: consuming[-1]]):
            return None
        if not items:
            return (before or "") + (after or "")
        pieces = []
        for index, item in enumerate(items):
            left, right = before if index == 0 else None, after if index == len(items) - 1 else None
            if item.text == "(" and item.options and not item.quantifier:
                piece = self.options(item.options, left, right)
            elif (piece := self._item(item)) is not None:
                piece = (left or "") + piece + (right or "")
            if piece is None:
                return None
            pieces.append(piece)
        return "".join(pieces)

    def _item(self, item: _Item) -> str | None:
        if item.is_set:
            return item.text + item.quantifier
        if item.text == "(" and item.options:
            if (group := self.options(item.options, None, None)) is None:
                return "" if re.match(r"[*?]|\{0+[,}]", item.quantifier) else None
            return group + item.quantifier
        self.is_exact = False
        is_backreference = item.text.startswith("\\") and item.text[1] not in "bB"
        return _ANY_TEXT if is_backreference else ""

    def _not_starting_with(self, items: list[_Item]) -> str | None:
        """Returns the regex for the strings that pass the look-ahead `(?!items)`, or for more."""
        items = items[items[:1] == [_START] :]
        is_whole = items[-1:] == [_END]
        match items[: len(items) - is_whole]:
            case [only] if only.is_set and only.quantifier in ("*", "+") and is_whole:
                other = f"{_ANY_TEXT}[^{only.text}]{_ANY_TEXT}"
                return f"(?:{other}){'?' * (only.quantifier == '+')}"
            case [_Item(text, "*"), last] if text == _DOT and last.is_set and not is_whole:
                if not last.quantifier:
                    return rf"[^{last.text}\n\r]*(?:[^{last.text}{_DOT}]{_ANY_TEXT})?"
            case sets if all(each.is_set and not each.quantifier for each in sets):
                regex = f"{ANY_CHAR}+" if is_whole else None
                for each in reversed(sets):
                    same = f"|{each.text}{regex}" if regex else ""
                    regex = f"(?:[^{each.text}]{_ANY_TEXT}{same})?"
                return regex
        self.is_exact = False
        return _ANY_TEXT
