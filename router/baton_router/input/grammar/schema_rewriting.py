"""Rewrites a JSON schema with only the keywords that llguidance enforces exactly.

What cannot be rewritten is left out. The grammar then allows more than the schema does, and the
finished answer has to be checked.
"""

import json
import math
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import islice, permutations
from typing import Any, NamedTuple

from llguidance import LLMatcher

from baton_common.grammar import GrammarError
from baton_router.input.grammar.answer_check import make_validator
from baton_router.input.grammar.schema_cases import (
    ALL_KINDS,
    MAX_CONDITION_CASES,
    NUMBER_KINDS,
    CaseSplitter,
    SchemaCase,
    has_pattern,
    has_unheld_negation,
    is_contains_split,
)
from baton_router.input.grammar.schema_drafts import Keywords, Schema, read_schema
from baton_router.input.grammar.schema_patterns import (
    ANY_CHAR,
    regex_union,
    translate_pattern,
)
from baton_router.input.grammar.string_formats import (
    CHECKED_FORMATS,
    FORMAT_REGEXES,
    MAX_HOSTNAME_CHARS,
)

_MAX_UNIQUE_ARRAYS = 400  # Five values can be arranged in 326 ways.
_MAX_BOUND = 10**18  # llguidance cannot write the regex for a bound near 2^63.
_REFERENCE = re.compile(r'"#/\$defs/([0-9]+)"')
_FORMAT_REGEXES = FORMAT_REGEXES | CHECKED_FORMATS
_STRING: Keywords = {"type": ["string"]}
_ANY_KEY = f"^{ANY_CHAR}*$"


class RewrittenSchema(NamedTuple):
    """A schema for llguidance, and whether its finished answers need a check."""

    schema: Keywords
    needs_check: bool


def rewrite_schema(source: str) -> RewrittenSchema:
    """Raises `GrammarError` if the schema is malformed or allows no value."""
    document = read_schema(source)
    rewritten = _SchemaWriter(document).write()
    if rewritten.needs_check:
        make_validator(document)  # A schema that cannot be checked is refused before generation.
    return rewritten


class _SchemaWriter:
    def __init__(self, document: Keywords) -> None:
        self._document = document
        self._splitter = CaseSplitter(document)
        self._needs_check = False
        self._written: dict[int, Schema] = {}  # by the identity of a list of cases
        self._definitions: list[list[SchemaCase]] = []

    def write(self) -> RewrittenSchema:
        if not (cases := self._splitter.cases([self._document])):
            conflict = self._splitter.conflict
            raise GrammarError(f"no value is valid under the schema. Check its {conflict}.")
        root = self._union(cases)
        # Writing a definition may append further ones, which this loop then reaches.
        definitions = {str(n): self._union(each) for n, each in enumerate(self._definitions)}
        needs_check = self._needs_check or self._splitter.has_narrowed
        return RewrittenSchema({"allOf": [root], "$defs": definitions}, needs_check)

    def _subschema(self, cases: list[SchemaCase]) -> Schema:
        """Returns a scalar's schema itself, and a `$ref` for any other, which may be recursive."""
        if not cases:
            return False
        if id(cases) not in self._written:
            if any(each.parts and each.kinds & {"array", "object"} for each in cases):
                self._written[id(cases)] = {"$ref": f"#/$defs/{len(self._definitions)}"}
                self._definitions.append(cases)
            else:
                self._written[id(cases)] = self._union(cases)
        return self._written[id(cases)]

    def _all_of(self, schemas: list[Schema]) -> Schema:
        return self._subschema(self._splitter.cases(schemas))

    def _union(self, cases: list[SchemaCase]) -> Schema:
        if any(not each.parts and each.kinds == ALL_KINDS for each in cases):
            return True
        written = (option for case in cases for option in self._options(case))
        options = list({json.dumps(each): each for each in written}.values())
        return options[0] if len(options) == 1 else {"anyOf": options} if options else False

    def _options(self, case: SchemaCase) -> Iterator[Keywords]:
        self._needs_check |= not case.is_exact or has_unheld_negation(case)
        if case.values is not None:
            self._needs_check |= any(_is_rounded(value) for _, value in case.values)
            yield {"enum": [value for _, value in case.values]}
            return
        yield from ({"type": kind} for kind in ("null", "boolean") if kind in case.kinds)
        if case.kinds & NUMBER_KINDS:
            yield self._number(case)
        if "string" in case.kinds:
            yield self._string(case)
        if "array" in case.kinds:
            yield self._array(case)
        if "object" in case.kinds:
            yield from self._objects(case)

    def _number(self, case: SchemaCase) -> Keywords:
        schema: Keywords = {"type": "number" if "fraction" in case.kinds else "integer"}
        # llguidance cannot forbid integers, and allows an excluded bound of a range that has none.
        self._needs_check |= "integer" not in case.kinds
        for keyword in "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum":
            if bounds := case.all(keyword):
                is_lower = keyword.endswith("inimum")
                bound = max(*bounds, -_MAX_BOUND) if is_lower else min(*bounds, _MAX_BOUND)
                self._needs_check |= _is_rounded(bound)
                schema[keyword] = bound
        return _with_rules(schema, [{"multipleOf": each} for each in case.all("multipleOf")])

    def _string(self, case: SchemaCase) -> Keywords:
        rules = [{"pattern": regex} for regex in self._regexes(case)]
        formats = dict.fromkeys(case.all("format"))
        rules += [{"format": name} for name in formats if name not in _FORMAT_REGEXES]
        least, most = case.bounds("Length")
        if "hostname" in formats and most > MAX_HOSTNAME_CHARS:
            if len(rules) > 1:  # llguidance hits its limits on this length with two patterns.
                self._needs_check = True
            else:
                most = MAX_HOSTNAME_CHARS
        return _with_rules({"type": "string", **_counts("Length", least, most)}, rules)

    def _regexes(self, case: SchemaCase) -> list[str]:
        patterns = [translate_pattern(each) for each in case.all("pattern")]
        self._needs_check |= not all(each.is_exact for each in patterns)
        regexes = [regex for each in patterns for regex in each.regexes]
        self._needs_check |= any(name in CHECKED_FORMATS for name in case.all("format"))
        regexes += [_FORMAT_REGEXES[name] for name in case.all("format") if name in _FORMAT_REGEXES]
        return list(dict.fromkeys(regexes))

    def _array(self, case: SchemaCase) -> Keywords:
        least, most = case.bounds("Items")
        length = max(map(len, case.all("prefixItems")), default=0)
        *prefix, rest = (self._splitter.cases(case.item_schemas(n)) for n in range(length + 1))
        most = min([most, *(n for n, cases in enumerate([*prefix, rest]) if not cases)])
        for part in case.parts:
            if "contains" in part and not is_contains_split(part):
                self._needs_check = True
                least = max(least, part.get("minContains", 1))
        if case.all("uniqueItems") and most > 1:
            values = None if prefix else _listed_values(rest)
            if values is not None and least <= len(values):
                most = min(most, len(values))
                lengths = range(least, int(most) + 1)
                arrangements = (list(p) for n in lengths for p in permutations(values, n))
                arrays = list(islice(arrangements, _MAX_UNIQUE_ARRAYS + 1))
                if len(arrays) <= _MAX_UNIQUE_ARRAYS:
                    self._subschema(rest)  # This notes whether the items need a check.
                    return {"enum": arrays}
            self._needs_check = True
        schema = {"type": "array", "items": self._subschema(rest), **_counts("Items", least, most)}
        return schema | ({"prefixItems": list(map(self._subschema, prefix))} if prefix else {})

    def _objects(self, case: SchemaCase) -> list[Keywords]:
        names = self._splitter.cases([*case.all("propertyNames"), _STRING])
        self._needs_check |= any(not each.is_exact or has_unheld_negation(each) for each in names)
        listed = _listed_values(names)
        keys = case.keys | dict.fromkeys(listed or ())
        properties = {k: self._subschema(self._splitter.property_cases(case, k)) for k in keys}
        patterns, additional = (
            self._other_properties(case, names) if listed is None else ({}, False)
        )
        # llguidance takes another spelling of a key for another key. `additionalProperties` allows
        # many spellings, and a pattern allows two for a control character.
        self._needs_check |= additional is not False and bool(keys or patterns)
        self._needs_check |= bool(patterns) and any(char < " " for key in keys for char in key)
        schema: Keywords = {
            "type": "object",
            "properties": properties,
            "required": [*case.required],
        }
        schema |= {"patternProperties": patterns, "additionalProperties": additional}
        return self._with_property_counts(schema, *case.bounds("Properties"))

    def _other_properties(
        self, case: SchemaCase, names: list[SchemaCase]
    ) -> tuple[dict[str, Schema], Schema]:
        """Returns the `patternProperties` and `additionalProperties` for unlisted keys."""
        additional = self._all_of(case.all("additionalProperties"))
        if any(case.all("patternProperties")):
            self._needs_check |= bool(case.all("propertyNames"))
            return self._pattern_properties(case, additional)
        if additional is False or (additional is not True and case.keys):
            return {}, additional  # A pattern's schema would apply to the listed keys too.
        return {regex_union(map(self._key_regex, names)): additional}, False

    def _key_regex(self, name: SchemaCase) -> str:
        """Returns one regex for the keys in a case of `propertyNames`, or for more keys."""
        regexes = self._regexes(name)
        if counts := _counts("Length", *name.bounds("Length")):
            least, most = counts.get("minLength", 0), counts.get("maxLength", "")
            regexes.append(f"^{ANY_CHAR}{{{least},{most}}}$")
        has_other_rule = name.values or set(name.all("format")) - FORMAT_REGEXES.keys()
        self._needs_check |= len(regexes) > 1 or bool(has_other_rule)
        return regexes[0] if regexes else _ANY_KEY

    def _pattern_properties(
        self, case: SchemaCase, additional: Schema
    ) -> tuple[dict[str, Schema], Schema]:
        by_regex: dict[str, Schema] = {}
        options = []
        is_exact, matches_listed_key = True, False
        for pattern in dict.fromkeys(p for each in case.all("patternProperties") for p in each):
            if not (translated := translate_pattern(pattern)).regexes:
                continue
            regex, *further = translated.regexes
            is_exact &= translated.is_exact and not further and regex not in by_regex
            own, others = [], []
            for part in case.parts:
                if pattern in part.get("patternProperties", ()):
                    own.append(part["patternProperties"][pattern])
                elif "additionalProperties" in part:
                    others.append(part["additionalProperties"])
            # llguidance applies a pattern's schema to the listed keys too, unless it is recursive.
            if any(has_pattern(key, pattern) for key in case.keys):
                matches_listed_key = True
                self._needs_check |= bool(others)
                is_exact &= not (self._is_recursive and "$ref" in str(self._all_of(own)))
                others = []
            by_regex[regex] = self._all_of([*own, *others])
            options.append(by_regex[regex])
        if is_exact and _are_disjoint(by_regex):
            return by_regex, additional
        # The grammar cannot tell the patterns apart, so a value may have the schema of any of them.
        self._needs_check = True
        if is_exact and not matches_listed_key:
            return {regex_union(by_regex): {"anyOf": options}}, additional
        patterns = (pattern for each in case.all("patternProperties") for pattern in each)
        if not any(map(_is_for_every_key, patterns)):
            options.append(additional)
        return {}, {"anyOf": options}

    @cached_property
    def _is_recursive(self) -> bool:
        definitions = self._document["$defs"].items()
        graph = {name: _REFERENCE.findall(json.dumps(each)) for name, each in definitions}
        try:
            TopologicalSorter(graph).prepare()
        except CycleError:
            return True
        return False

    def _with_property_counts(self, schema: Keywords, least: int, most: float) -> list[Keywords]:
        """llguidance counts only if no property is optional, so each option settles some."""
        is_open = schema["additionalProperties"] or any(schema["patternProperties"].values())
        options, pending = [], [schema]
        while pending:
            each = pending.pop()
            properties, required = each["properties"], each["required"]
            known = set(required)
            optional = [k for k, value in properties.items() if value and k not in known]
            room = math.inf if is_open else len(required) + len(optional)
            if len(required) > most or room < least:
                continue
            if least <= len(required) and room <= most:
                options.append(each)
            elif len(required) == most or not optional:
                self._needs_check |= least > len(required) + 1  # The model may repeat a key.
                kept = properties | dict.fromkeys(optional, False)
                options.append(each | {"properties": kept} | _counts("Properties", least, most))
            else:
                pending.append(each | {"properties": properties | {optional[0]: False}})
                pending.append(each | {"required": [*required, optional[0]]})
            if len(options) + len(pending) > MAX_CONDITION_CASES:
                self._needs_check = True
                return [schema]
        return options


def _listed_values(cases: list[SchemaCase]) -> list[Any] | None:
    """Returns all values of these cases, or None unless each case lists its values."""
    if any(each.values is None for each in cases):
        return None
    return [value for _, value in dict.fromkeys(v for each in cases for v in each.values or ())]


def _is_for_every_key(pattern: str) -> bool:
    """Whether a pattern is one like `^.+$`, or matches the empty start of any key."""
    if re.fullmatch(r"\^?\(?\.[*+]\)?\$?|\.", pattern):
        return True
    return "$" not in pattern and "(?!" not in pattern and has_pattern("", pattern)


def _are_disjoint(regexes: Collection[str]) -> bool:
    schema = {"patternProperties": dict.fromkeys(regexes, True)}
    source = json.dumps({"grammars": [{"json_schema": schema}]})
    return len(regexes) < 2 or not LLMatcher.validate_grammar(source)


def _counts(what: str, least: int, most: float) -> Keywords:
    lower = {f"min{what}": least} if least else {}
    return lower | ({f"max{what}": most} if most < math.inf else {})


def _with_rules(schema: Keywords, rules: list[Any]) -> Keywords:
    return schema | {"allOf": rules} if rules else schema


def _is_rounded(value: Any) -> bool:
    """Whether llguidance, which reads every number as a float, would change this one."""
    return isinstance(value, int) and 2**53 < abs(value) != _MAX_BOUND
