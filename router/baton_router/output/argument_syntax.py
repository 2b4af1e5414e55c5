"""The syntaxes other than JSON in which models write a tool call's arguments.

Each is only a declaration of its markup. `call_parser.py` reads it, and
`input/grammar/argument_grammar.py` turns it and a tool's schema into a grammar.
"""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import Struct


class TaggedSyntax(Struct, frozen=True, tag=True):
    """Arguments as XML-like tags, each `key_start KEY key_end padding VALUE padding value_end`.

    A string is written as it is, and any other value as JSON.
    """

    key_start: str
    key_end: str
    value_end: str
    padding: str = ""
    after_value: str = "\n"
    # If this is set, it replaces `key_end` before a value that is not a string. Otherwise the
    # values are untyped, and are cast by the tool's schema.
    json_key_end: str = ""
    empty: str = ""  # what the template writes for a call without arguments

    def render(self, arguments: Mapping[str, Any]) -> str:
        texts: list[str] = []
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            key_end = self.key_end if is_string else self.json_key_end or self.key_end
            text = value if is_string else json.dumps(value, ensure_ascii=False)
            texts += self.key_start, key, key_end, self.padding, text, self.padding
            texts += self.value_end, self.after_value
        return "".join(texts) or self.empty


class RawStringSyntax(Struct, frozen=True, tag=True):
    """Arguments as JSON with sorted, bare keys, and with unescaped strings between two `quote`s."""

    quote: str

    def render(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, list):
            return f"[{','.join(map(self.render, value))}]"
        if isinstance(value, Mapping):
            members = (f"{key}:{self.render(value[key])}" for key in sorted(value, key=str.lower))
            return f"{{{','.join(members)}}}"
        return json.dumps(value)


ArgumentSyntax = TaggedSyntax | RawStringSyntax
