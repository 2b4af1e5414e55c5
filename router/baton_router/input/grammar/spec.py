"""`GrammarSpec`, a grammar before it is compiled, and the builder that assembles one.

A spec has the client's *constraints*, and a *wrapper* in llguidance's Lark syntax. The wrapper
describes the whole output, with its reasoning and tool-call markers, and refers to the constraints.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from baton_router.errors import check_at_most, invalid_value, unsupported_parameter
from baton_router.output.argument_syntax import ArgumentSyntax

MAX_GRAMMAR_BYTES = 256 << 10  # for all constraints of one spec together
ANY_OBJECT = '{"type":"object"}'  # a JSON schema
ANY_TEXT = "/(?s:.*)/"  # a Lark expression

# llguidance's options for one space after each comma and colon of JSON, and none elsewhere.
FIXED_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

ConstraintKind = Literal["json_schema", "regex", "ebnf"]


class Constraint(Struct, frozen=True):
    """One JSON schema, regex or EBNF grammar from a request."""

    kind: ConstraintKind
    source: str
    param: str  # the request field that it came from, for error messages
    # These are set for a tool's schema if the model does not write arguments as JSON. `markers`
    # has the text and the id of each token in the syntax that llguidance matches only by its id.
    syntax: ArgumentSyntax | None = None
    markers: tuple[tuple[str, int], ...] = ()

    @classmethod
    def from_schema(cls, schema: Any, param: str) -> Self:
        """Returns the constraint for a JSON schema, given as an object or as JSON text."""
        try:
            if isinstance(schema, str):
                check_at_most(param, len(schema), MAX_GRAMMAR_BYTES, "characters")
                schema = msgspec.json.decode(schema)
            if schema is True:  # JSON Schema's way to allow any value
                schema = {}
            if not isinstance(schema, dict):
                raise invalid_value(param, "must be a JSON schema in the form of an object")
            if "x-guidance" in schema:  # These llguidance options could turn its checks off.
                message = f"The keyword `x-guidance` is not supported. Remove it from `{param}`."
                raise unsupported_parameter(param, message)
            return cls.from_source("json_schema", msgspec.json.encode(schema).decode(), param)
        except msgspec.DecodeError as error:
            raise invalid_value(param, f"must be valid JSON ({error})") from None
        except RecursionError:
            raise invalid_value(param, "is nested too deeply. Flatten it with `$ref`") from None

    @classmethod
    def from_source(cls, kind: ConstraintKind, source: str, param: str) -> Self:
        """Returns the constraint for a grammar's source text, after checking its size."""
        check_at_most(param, len(source), MAX_GRAMMAR_BYTES, "characters")
        return cls(kind, source, param)

    @classmethod
    def from_choices(cls, choices: Iterable[str], param: str) -> Self:
        """Returns the constraint that allows exactly one of these strings."""
        if not (options := " | ".join(json.dumps(c, ensure_ascii=False) for c in choices)):
            raise invalid_value(param, "must not be empty")
        return cls.from_source("ebnf", f"start: {options}", param)


class GrammarSpec(Struct, frozen=True):
    """The grammar of a whole output. It is hashable, and is the key of the compiler's cache."""

    wrapper: str  # In this Lark, `@part0` refers to the first of `constraints`.
    constraints: tuple[Constraint, ...]

    @property
    def size(self) -> int:
        return len(self.wrapper) + sum(len(each.source) for each in self.constraints)


class MarkerTokens:
    """The added tokens that llguidance matches only by their ids, such as `<tool_call>`."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = ids
        longest_first = sorted(ids, key=len, reverse=True)
        self._regex = re.compile("({})".format("|".join(map(re.escape, longest_first)) or "(?!)"))

    def split(self, text: str) -> list[str | int]:
        """Splits `text` into runs of plain text and the ids of markers."""
        return [self._ids.get(piece, piece) for piece in self._regex.split(text) if piece]

    def find(self, text: str) -> dict[str, int]:
        """Returns the id of each marker in `text`."""
        return {marker: self._ids[marker] for marker in self._regex.findall(text)}


class GrammarBuilder:
    """Assembles a `GrammarSpec`. Every method but `build` returns a Lark expression."""

    def __init__(self, markers: MarkerTokens) -> None:
        self._markers, self._split = markers, markers.split
        self._constraints: dict[Constraint, int] = {}
        self._rules: list[str] = []

    def reference(self, constraint: Constraint, syntax: ArgumentSyntax | None = None) -> str:
        """Adds a constraint to the spec, and matches it. A schema may be written in a `syntax`."""
        if syntax:
            markers = self._markers.find(syntax.render({"a": "a", "b": 1}))
            constraint = replace(constraint, syntax=syntax, markers=tuple(markers.items()))
        return f"@part{self._constraints.setdefault(constraint, len(self._constraints))}"

    def literal(self, text: str) -> str:
        """Matches exactly `text`. llguidance matches an added token only by its id, as `<[id]>`."""
        return " ".join(
            f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)
            for piece in self._split(text)
        )

    def text_until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches the expression `text` up to and including the first `marker`.

        An added token in the marker may also be spelled out, since both decode to the same text.
        """
        spelled_out = self._lexeme(f"{text} {json.dumps(marker, ensure_ascii=False)}", "[lazy]")
        first, *rest = self._split(marker)
        if isinstance(first, int):
            return f"({spelled_out} | {text} {self.literal(marker)})"
        return f"({spelled_out} | {self.terminal(text, then=marker)})" if rest else spelled_out

    def terminal(self, body: str, then: str = "") -> str:
        """Matches the terminal expression `body`, and then the text `then`.

        The lexer is greedy, so all that comes before the first added token has to be one lexeme.
        """
        first, *_ = self._split(then) or [""]
        text = first if isinstance(first, str) else ""
        return f"{self._lexeme(f'({body}) {self.literal(text)}')} {self.literal(then[len(text) :])}"

    def rule(self, body: str, name: str = "") -> str:
        """Defines a rule, and returns its name."""
        name = name or f"rule{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _lexeme(self, body: str, attributes: str = "") -> str:
        """Defines a rule that is one terminal. A `[lazy]` one ends at its first possible match."""
        name = f"lexeme{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {name.upper()}\n{name.upper()}: {body}")
        return name

    def build(self, start: str) -> GrammarSpec:
        """Returns the spec whose whole output matches the expression `start`."""
        num_chars = sum(len(each.source) for each in self._constraints)
        check_at_most("tools", num_chars, MAX_GRAMMAR_BYTES, "characters of schemas")
        return GrammarSpec("\n".join([f"start: {start}", *self._rules]), tuple(self._constraints))
