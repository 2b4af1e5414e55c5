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
_SCALAR_STARTS = {"null": "nN", "boolean": "tTfF", "integer": "-0123456789"}
_TYPE_NAMES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_ALL_TYPES = frozenset({*_TYPE_NAMES.values(), "number", "integer"})
_BRACKET_TYPES = {"{": "object", "[": "array"}


@dataclass(frozen=True)
class ValueTypes:
    """The JSON types that one argument may have. `number` implies `integer`."""

    types: frozenset[str]
    strings: frozenset[str] = frozenset()  # Its `enum` has these, so they are never cast.
    has_other_strings: bool = True  # whether it may be a string that is not among those

    @classmethod
    def of_argument(cls, parameters: dict[str, Any] | None, key: str) -> Self:
        """Reads the types of the argument `key` from a tool's schema."""
        root = parameters or {}
        objects = list(_expand([root], root))
        maps = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
        schemas = [each[key] for each in maps if key in each]
        types, strings, has_other_strings = set[str](), set[str](), False
        for schema in _expand(schemas or _undeclared_schemas(objects), root):
            names, values = schema.get("type"), schema.get("enum")
            names = names if isinstance(names, list) else [names]
            types.update(each for each in names if isinstance(each, str))
            if not isinstance(values, list):
                values = [schema["const"]] if "const" in schema else []
            has_other_strings |= "string" in names and not values
            values = values[:_MAX_SCHEMAS] + [None] * (schema.get("nullable") is True)
            types.update(_TYPE_NAMES.get(type(each), "number") for each in values)
            strings.update(each for each in values if isinstance(each, str))
        if "number" in types:
            types.add("integer")
        if not (known := _ALL_TYPES & types):
            return cls(_ALL_TYPES)
        return cls(known, frozenset(strings), has_other_strings)

    def has_container(self, first_char: str) -> bool:
        """Whether the value may be an object or an array that begins with this character."""
        return _BRACKET_TYPES.get(first_char) in self.types

    def must_be_string(self, start: str) -> bool:
        """Whether every value that begins with the text `start` is cast to a string."""
        if "string" not in self.types or self.has_container(start[0]):
            return False
        starts = "".join(letters for kind, letters in _SCALAR_STARTS.items() if kind in self.types)
        return start[0] not in starts or " " in start or len(start) > _MAX_SCALAR_CHARS

    def cast(self, text: str) -> str:
        """Returns a whole value as JSON. What fits none of the other types is a string."""
        if "string" not in self.types:
            word = text.strip()
            word = CONSTANTS.get(word) or CONSTANTS.get(word.lower(), word)
            return word if _json_type(word) else quoted(text)
        word = CONSTANTS.get(text, text)
        if text in self.strings or (kind := _json_type(word)) not in self.types - {"string"}:
            return quoted(text)
        # A template prints the number 1.10 as 1.1, so other spellings are strings if they can be.
        may_be_string = self.has_other_strings and kind in ("number", "integer")
        return quoted(text) if may_be_string and json.dumps(json.loads(word)) != word else word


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
    """Returns the type of a JSON value, or None for any other text."""
    if text in CONSTANTS:
        return "null" if text == "null" else "boolean"
    if len(text) <= _MAX_SCALAR_CHARS and NUMBER.fullmatch(text):
        return "integer" if text.lstrip("-").isdigit() else "number"
    if kind := "string" if text.startswith('"') else _BRACKET_TYPES.get(text[:1]):
        try:
            json.loads(text, parse_constant=int)  # `int` rejects NaN and Infinity.
        except (ValueError, RecursionError):
            return None
    return kind


def _undeclared_schemas(objects: Iterable[dict[str, Any]]) -> Iterator[Any]:
    """Yields the schemas that may describe a key that `properties` does not list.

    The key is not matched with `patternProperties`, since a client's regex could take very long.
    """
    for each in objects:
        yield each.get("additionalProperties")
        if isinstance(patterns := each.get("patternProperties"), dict):
            yield from islice(patterns.values(), _MAX_SCHEMAS)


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
