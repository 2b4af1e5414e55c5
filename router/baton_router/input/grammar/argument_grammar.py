"""Writes the grammar of a call's arguments, for the formats in which they are not JSON.

The input is the tool's schema as `schema_rewriting.py` leaves it, with few kinds of subschema.
Whatever is JSON in the format, such as a number, is left to llguidance's own JSON grammar.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from llguidance import regex_to_lark

from baton_router.input.grammar.spec import ANY_TEXT, FIXED_WHITESPACE, GrammarBuilder
from baton_router.input.grammar.string_formats import RAW_FORMAT_REGEXES
from baton_router.output.argument_syntax import ArgumentSyntax, RawStringSyntax, TaggedSyntax

Keywords = dict[str, Any]
Schema = bool | Keywords

_TYPES = "string", "number", "boolean", "null", "array", "object"
_OTHER_KEY = r"/[^\s<>\x22\x27{}\[\],:]{1,128}/"  # It cannot be confused with any markup.
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def arguments_lark(schema: Keywords, syntax: ArgumentSyntax, builder: GrammarBuilder) -> str:
    """Returns the Lark grammar of the arguments that a rewritten schema allows."""
    if isinstance(syntax, TaggedSyntax):
        return builder.build(_TaggedRules(schema, builder, syntax).arguments(schema)).wrapper
    return builder.build(_RawStringRules(schema, builder, syntax).value(schema)).wrapper


class _Rules(ABC):
    """What the syntaxes share. A method that matches something returns a Lark expression."""

    def __init__(self, document: Keywords, builder: GrammarBuilder) -> None:
        self._builder, self._definitions = builder, document["$defs"]

    @abstractmethod
    def _member(self, key: str, schema: Schema) -> str:
        """Matches one member of an object. `key` is the terminal of its key."""

    def _options(self, schema: Schema) -> Iterator[Keywords]:
        """Yields the schema's alternatives, each of which has an `enum` or one `type`."""
        if isinstance(schema, bool):
            for name in _TYPES if schema else ():
                yield from self._options({"type": name})
        elif schema.get("type") in _CONSTANTS:
            yield {"enum": _CONSTANTS[schema["type"]]}
        elif "type" in schema or "enum" in schema:
            yield schema
        elif "$ref" in schema:
            yield from self._options(self._definitions[schema["$ref"].rpartition("/")[2]])
        else:
            for each in schema.get("anyOf") or schema["allOf"]:
                yield from self._options(each)

    def _json(self, schema: Keywords) -> str:
        """Matches a value as JSON."""
        definitions = {"$defs": self._definitions} if '"$ref"' in json.dumps(schema) else {}
        document = schema | definitions | {"x-guidance": FIXED_WHITESPACE}
        return self._builder.rule(f"%json {json.dumps(document)}")

    def _raw_string(self, schema: Keywords, padding: str, end: str) -> str:
        """Matches an unescaped string, which cannot contain `end`, and then `padding` and `end`."""
        rules = [schema, *schema.get("allOf", ())]
        patterns = [each["pattern"] for each in rules if "pattern" in each]
        patterns += [RAW_FORMAT_REGEXES[each["format"]] for each in rules if "format" in each]
        length = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        without_end = f"~({ANY_TEXT} {_string(end)} {ANY_TEXT})"
        text = " & ".join([length, *map(_regex, patterns), without_end])
        return self._builder.terminal(text, then=padding + end)

    def _members(self, schema: Keywords, keys: Iterable[str], separator: str) -> str:
        """Matches an object's declared members in the order of `keys`, and then any others."""
        builder, properties = self._builder, schema.get("properties", {})
        patterns = schema.get("patternProperties", {"": True})
        if properties and list(patterns.values()) == [True]:
            patterns = {}  # The schema merely does not forbid keys that the tool does not know.
        undeclared = _OTHER_KEY + "".join(f" & ~{_string(key)}" for key in properties)
        others = [
            self._member(f"{undeclared} & {_regex(pattern)}", value)
            for pattern, value in patterns.items()
            if value is not False
        ]
        # `first` matches the remaining members if none has been written yet, and `rest` otherwise.
        comma, first, rest = builder.literal(separator), '""', '""'
        if others:
            other = builder.rule(_any_of(others))
            rest = builder.rule(f"({comma} {other})*")
            first = builder.rule(f"({other} {rest})?")
        for key in reversed([key for key in keys if properties[key] is not False]):
            own = builder.rule(self._member(_string(key), properties[key]))
            is_optional = key not in schema.get("required", ())
            first = builder.rule(f"{own} {rest}" + f" | {first}" * is_optional)
            rest = builder.rule(f"({comma} {own}){'?' * is_optional} {rest}")
        return first


class _TaggedRules(_Rules):
    def __init__(self, document: Keywords, builder: GrammarBuilder, syntax: TaggedSyntax) -> None:
        super().__init__(document, builder)
        self._syntax = syntax

    def arguments(self, schema: Keywords) -> str:
        options: list[str] = []
        for option in self._options(schema):
            if "enum" in option:
                options += map(self._builder.literal, map(self._syntax.render, option["enum"]))
                continue
            options.append(self._members(option, option.get("properties", ()), ""))
            if self._syntax.empty and not option.get("required"):
                options.append(self._builder.literal(self._syntax.empty))
        return _any_of(options)

    def _member(self, key: str, schema: Schema) -> str:
        syntax, literal = self._syntax, self._builder.literal
        end = syntax.padding + syntax.value_end
        strings, others = list[str](), list[str]()
        for option in self._options(schema):
            for value in option.get("enum", ()):
                if isinstance(value, str):
                    strings.append(literal(value + end))
                else:
                    others += (literal(each + end) for each in self._spellings(value))
            if option.get("type") == "string":
                strings.append(self._raw_string(option, syntax.padding, syntax.value_end))
            elif "enum" not in option:
                others.append(f"{self._json(option)} {literal(end)}")
        groups = (syntax.key_end, strings), (syntax.json_key_end or syntax.key_end, others)
        values = [
            f"{self._builder.terminal(key, then=key_end + syntax.padding)} {_any_of(group)}"
            for key_end, group in groups
            if group
        ]
        return f"{literal(syntax.key_start)} {_any_of(values)} {literal(syntax.after_value)}"

    def _spellings(self, value: Any) -> list[str]:
        """Some templates print `True` and `None`, and their models have learned that."""
        is_constant = value is None or isinstance(value, bool)
        return [json.dumps(value, ensure_ascii=False)] + [str(value)] * is_constant


class _RawStringRules(_Rules):
    def __init__(
        self, document: Keywords, builder: GrammarBuilder, syntax: RawStringSyntax
    ) -> None:
        super().__init__(document, builder)
        self._syntax = syntax
        self._names: dict[str, str] = {}  # the rule of each schema, which may refer to itself

    def value(self, schema: Schema) -> str:
        if (text := json.dumps(schema)) not in self._names:
            self._names[text] = name = f"value{len(self._names)}"
            self._builder.rule(_any_of(map(self._option, self._options(schema))), name=name)
        return self._names[text]

    def _option(self, schema: Keywords) -> str:
        literal, quote = self._builder.literal, self._syntax.quote
        match schema.get("type"):
            case "string":
                return f"{literal(quote)} {self._raw_string(schema, '', quote)}"
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                keys = sorted(schema.get("properties", ()), key=str.lower)
                return f'"{{" {self._members(schema, keys, ",")} "}}"'
            case None:
                texts = [self._syntax.render(each) for each in schema["enum"]]
                return _any_of(map(literal, texts + ["None"] * (None in schema["enum"])))
        return self._json(schema)

    def _member(self, key: str, schema: Schema) -> str:
        return f"{self._builder.terminal(key, then=':')} {self.value(schema)}"

    def _items(self, schema: Keywords) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        items = schema.get("items", True)
        prefix = (schema.get("prefixItems") or [items])[:most]
        rest = ""
        if items is not False and (most is None or most > len(prefix)):
            bounds = max(0, least - len(prefix)), "" if most is None else most - len(prefix)
            rest = '("," {}){{{},{}}}'.format(self.value(items), *bounds)
        for index in reversed(range(len(prefix))):
            item = f"""{'","' * bool(index)} {self.value(prefix[index])} {rest}"""
            rest = self._builder.rule(f"({item}){'?' * (index >= least)}")
        return rest


def _any_of(options: Iterable[str]) -> str:
    return "({})".format(" | ".join(each or '""' for each in options))


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    """Returns the terminal of the strings in which a schema's `pattern` is found."""
    head, tail = ANY_TEXT * (not pattern.startswith("^")), ANY_TEXT * (not pattern.endswith("$"))
    return f"({head} /{regex_to_lark(pattern, 'dw') or '(?:)'}/ {tail})"
