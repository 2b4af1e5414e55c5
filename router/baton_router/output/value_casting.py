"""Casts the untyped values of XML-like tool calls to JSON, by the tool's schema.

In `<parameter=version>1.10</parameter>`, only the schema says whether 1.10 is a number or a string.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self
from urllib.parse import unquote

from baton_router.output.literals import CONSTANTS, NUMBER, escaped, quoted
from baton_router.output.scanner import Sink

_MAX_SCHEMAS = 256  # Of the subschemas that describe one value, no more than this many are read.
_MAX_SCALAR_CHARS = 400  # Longer text is neither a number nor a constant.
_SCALAR_STARTS = {"null": "nN", "boolean": "tTfF", "number": "-0123456789"}
_TYPE_NAMES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_ALL_TYPES = frozenset({*_TYPE_NAMES.values(), "number"})
_BRACKET_TYPES = {"{": "object", "[": "array"}


@dataclass(frozen=True)
class ValueTypes:
    """The JSON types that one argument may have. An integer counts as a number."""

    types: frozenset[str]
    strings: frozenset[str] = frozenset()  # Its `enum` has these, so they are never cast.

    @classmethod
    def of_argument(cls, parameters: dict[str, Any] | None, key: str) -> Self:
        """Reads the types of the argument `key` from a tool's schema."""
        root = parameters or {}
        objects = list(_expand([root], root))
        maps = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
        schemas = [each[key] for each in maps if key in each]
        schemas = schemas or [each.get("additionalProperties") for each in objects]
        types, strings = set[str](), set[str]()
        for schema in _expand(schemas, root):
            names, values = schema.get("type"), schema.get("enum")
            names = names if isinstance(names, list) else [names]
            types.update(each for each in names if isinstance(each, str))
            if not isinstance(values, list):
                values = [schema["const"]] if "const" in schema else []
            values = values[:_MAX_SCHEMAS] + [None] * (schema.get("nullable") is True)
            types.update(_TYPE_NAMES.get(type(each), "number") for each in values)
            strings.update(each for each in values if isinstance(each, str))
        types.update(["number"] * ("integer" in types))
        return cls(_ALL_TYPES & types or _ALL_TYPES, frozenset(strings))

    def must_be_string(self, start: str) -> bool:
        """Whether every value that begins with the text `start` is cast to a string."""
        if "string" not in self.types or _BRACKET_TYPES.get(start[0]) in self.types:
            return False
        starts = "".join(letters for kind, letters in _SCALAR_STARTS.items() if kind in self.types)
        return start[0] not in starts or " " in start or len(start) > _MAX_SCALAR_CHARS

    def cast(self, text: str) -> str:
        """Returns a whole value as JSON. What fits none of the other types is a string."""
        if "string" not in self.types:
            word = text.strip()
            word = CONSTANTS.get(word) or CONSTANTS.get(word.lower(), word)
            return word if word in CONSTANTS or _json_type(word) else quoted(text)
        word = CONSTANTS.get(text, text)
        if text in self.strings or (kind := _json_type(word)) not in self.types:
            return quoted(text)
        # A template prints the number 1.10 as 1.1, so other spellings are strings.
        return quoted(text) if kind == "number" and json.dumps(json.loads(word)) != word else word


STRING = ValueTypes(frozenset({"string"}))
NOT_STRING = ValueTypes(_ALL_TYPES - {"string"})


class ValueCaster:
    """Converts one value's text to JSON. It streams a string as soon as the type is certain."""

    def __init__(self, types: ValueTypes, sink: Sink) -> None:
        self._types, self._sink = types, sink
        self._held = ""
        self._is_string = False

    def push(self, text: str) -> None:
        if self._is_string:
            self._sink(escaped(text))
            return
        self._held += text
        if self._held and self._types.must_be_string(self._held):
            self._is_string = True
            self._sink(f'"{escaped(self._held)}')

    def finish(self) -> None:
        """Sends the rest of a value that has ended."""
        self._sink('"' if self._is_string else self._types.cast(self._held))


def _json_type(text: str) -> str | None:
    """Returns the type of a JSON value that is not a string, or None for any other text."""
    if text in CONSTANTS:
        return "null" if text == "null" else "boolean"
    if len(text) <= _MAX_SCALAR_CHARS and NUMBER.fullmatch(text):
        return "number"
    if kind := _BRACKET_TYPES.get(text[:1]):
        try:
            json.loads(text, parse_constant=int)  # `int` rejects NaN and Infinity.
        except (ValueError, RecursionError):
            return None
    return kind


def _expand(schemas: Iterable[Any], root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the schemas, and those that they refer to or combine."""
    pending = list(schemas)
    for schema in islice(pending, _MAX_SCHEMAS):  # The list grows meanwhile.
        if isinstance(schema, dict):
            yield schema
            if "$ref" in schema:
                pending.append(_resolve(schema["$ref"], root))
            for keyword in "anyOf", "oneOf", "allOf":
                if isinstance(cases := schema.get(keyword), list):
                    pending += cases[:_MAX_SCHEMAS]


def _resolve(reference: Any, root: dict[str, Any]) -> Any:
    """Returns what a `$ref` points to within the document, or None."""
    target: Any = root
    for segment in unquote(str(reference)).split("/")[1:]:
        key = segment.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target
