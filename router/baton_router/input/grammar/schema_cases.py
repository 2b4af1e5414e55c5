"""Splits a JSON schema into *cases*, which have no logic left in them.

A value is valid if it is in any case, and it is in a case if it meets the plain keywords of all
the case's *parts*. `anyOf`, `oneOf`, `not`, `if` and the dependencies each become several cases,
and a case that no value can be in is dropped. Where that is impossible or takes too many cases,
a case allows more than the schema does, and says so.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import combinations, pairwise
from typing import Any, NamedTuple

from baton_router.input.grammar.answer_check import make_validator
from baton_router.input.grammar.schema_drafts import (
    Keywords,
    Schema,
    in_place_subschemas,
    target_of,
)
from baton_router.input.grammar.schema_patterns import pattern_excluding, translate_pattern

# The kinds are JSON's types, with the numbers divided so that no value has two kinds.
NUMBER_KINDS = frozenset({"integer", "fraction"})
ALL_KINDS = NUMBER_KINDS | {"null", "boolean", "string", "array", "object"}

MAX_CONDITION_CASES = 64  # A condition is left to the check if it needs more cases than this.
_MAX_UNION_CASES = 4096
_MAX_CONDITION_STEPS = 10_000  # After this many steps, all further conditions are left to it.
_MAX_EXCLUDED_CHARS = 512  # for the strings of a negated `enum` together
_MAX_NEGATED_OPTIONS = 3  # The cases of a `oneOf` of objects grow exponentially with this.
_MAX_POSITIONS = 8  # for `contains`, and for the options of a negated `oneOf`

# This keyword of a part holds a schema that the value must break, and that no grammar can negate.
_BREAKS = "breaks"
_SCALAR_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SCALAR_KEYWORDS |= {"minLength", "maxLength", "pattern", "format"}
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}
_NOTHING: Keywords = {"type": []}  # the part for the schema `false`
_CONDITIONS = {"anyOf", "oneOf", "if", "dependentSchemas"}

Value = tuple[str, Any]  # a scalar with its kind, which keeps `true` apart from 1
_CONSTANTS: tuple[Value, ...] = (("null", None), ("boolean", True), ("boolean", False))


@dataclass(frozen=True)
class SchemaCase:
    """The values of some kinds that meet the plain keywords of all parts."""

    parts: tuple[Keywords, ...] = ()
    kinds: frozenset[str] = ALL_KINDS
    values: tuple[Value, ...] | None = None  # If this is set, it alone decides what is allowed.
    is_exact: bool = True  # Otherwise some of these values break the schema.

    def all(self, keyword: str) -> list[Any]:
        """Returns the keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, what: str) -> tuple[int, float]:
        """Returns the least and the most `Length`, `Items` or `Properties`."""
        return max(self.all(f"min{what}"), default=0), min(self.all(f"max{what}"), default=math.inf)

    @cached_property
    def required(self) -> dict[str, None]:
        return {key: None for names in self.all("required") for key in names}

    @cached_property
    def keys(self) -> dict[str, None]:
        """The property names that the parts mention, in the schema's order."""
        return {key: None for each in self.all("properties") for key in each} | self.required

    def property_schemas(self, key: str) -> list[Schema]:
        schemas = []
        for part in self.parts:
            own = [s for p, s in part.get("patternProperties", {}).items() if has_pattern(key, p)]
            if key in part.get("properties", ()):
                own.insert(0, part["properties"][key])
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def item_schemas(self, index: int) -> list[Schema]:
        prefixes = ((part, part.get("prefixItems", ())) for part in self.parts)
        return [p[index] if index < len(p) else part.get("items", True) for part, p in prefixes]


class _TaggedCase(NamedTuple):
    option: int  # the index of the option of a `oneOf` that the case belongs to
    case: SchemaCase
    tags: dict[str, set[Value]]  # the possible values of each property that has a list of them


_Split = Callable[[SchemaCase], Iterable[SchemaCase]]


class CaseSplitter:
    """Finds the cases of the subschemas of one document from `read_schema`."""

    def __init__(self, document: Keywords) -> None:
        self._document = document
        self._num_steps = 0
        # These are by the identity of schemas. Each entry keeps its schemas alive.
        self._cases: dict[tuple[int, ...], tuple[list[Keywords], list[SchemaCase]]] = {}
        self._negations: dict[int, Keywords] = {}
        self._unevaluated: dict[int, Keywords] = {}
        # Leaving out valid values is safe except under a negation, so it calls for a check.
        self.has_narrowed = False
        self.conflict = ""  # the keywords that last left a case empty

    def cases(self, schemas: Iterable[Schema]) -> list[SchemaCase]:
        """Returns the cases of the values that meet all `schemas`. Equal calls share one list."""
        parts = list({id(part): part for each in schemas for part in self._parts(each)}.values())
        key = tuple(map(id, parts))
        if key not in self._cases:
            # A schema that contains itself meanwhile counts as allowing anything.
            self._cases[key] = parts, [SchemaCase()]
            self._cases[key] = parts, self._split(SchemaCase(), parts)
        return self._cases[key][1]

    def property_cases(self, case: SchemaCase, key: str) -> list[SchemaCase]:
        names = case.all("propertyNames")
        if names and not self.cases([*names, {"enum": [key]}]):
            return []
        return self.cases(case.property_schemas(key))

    def _parts(self, schema: Schema) -> Iterator[Keywords]:
        """Yields the schema and what its `$ref` and `allOf` add, in the order of their keys."""
        if isinstance(schema, bool):
            yield from () if schema else (_NOTHING,)
            return
        for keyword, value in schema.items():
            if keyword == "$ref":
                yield from self._parts(target_of(value, self._document))
            elif keyword == "allOf":
                for each in value:
                    yield from self._parts(each)
            elif keyword == "properties":
                yield schema
        if "properties" not in schema and schema.keys() - {"$ref", "allOf", "$defs"}:
            yield schema
        if "unevaluatedProperties" in schema or "unevaluatedItems" in schema:
            if id(schema) not in self._unevaluated:
                self._unevaluated[id(schema)] = _for_unevaluated(schema, self._document)
            yield self._unevaluated[id(schema)]

    def _split(self, case: SchemaCase, schemas: Iterable[Schema]) -> list[SchemaCase]:
        """Returns the cases of the values in `case` that also meet all `schemas`."""
        self._num_steps += 1
        known = set(map(id, case.parts))
        new = {id(p): p for each in schemas for p in self._parts(each) if id(p) not in known}
        parts = list(new.values())
        cases = [narrowed] if (narrowed := self._narrow(case, parts)) else []
        for part in parts:
            if "anyOf" in part:
                branches = [[option] for option in part["anyOf"]]
                cases = _apply(cases, partial(self._branch, branches), _MAX_UNION_CASES)
            if "oneOf" in part:
                cases = _apply(cases, partial(self._exactly_one, part["oneOf"]), _MAX_UNION_CASES)
        for part in parts:
            for condition in self._conditions(part):
                if self._num_steps > _MAX_CONDITION_STEPS:
                    return [replace(each, is_exact=False) for each in cases]
                cases = _apply(cases, condition, len(cases) + MAX_CONDITION_CASES - 1)
        return cases

    def _branch(self, branches: Iterable[list[Schema]], case: SchemaCase) -> Iterator[SchemaCase]:
        for schemas in branches:
            yield from self._split(case, schemas)

    def _conditions(self, part: Keywords) -> Iterator[_Split]:
        if "not" in part:
            yield partial(self._without, part["not"])
        for condition, then, otherwise in _implications(part):
            yield partial(self._implied, condition, then, otherwise)
        if is_contains_split(part):
            positions = range(part["maxItems"])
            branches: list[list[Schema]] = [[_item_at(n, part["contains"])] for n in positions]
            yield partial(self._branch, [*branches, [{"type": ALL_KINDS - {"array"}}]])

    def _implied(
        self, condition: Schema, then: Schema, otherwise: Schema, case: SchemaCase
    ) -> Iterable[SchemaCase]:
        if otherwise is True and not self._split(case, [condition, self._not(then)]):
            return [case]
        return self._branch([[condition, then], [self._not(condition), otherwise]], case)

    def _exactly_one(self, options: list[Schema], case: SchemaCase) -> Iterator[SchemaCase]:
        found = [(n, own) for n, each in enumerate(options) for own in self._split(case, [each])]
        tagged = [_TaggedCase(n, own, self._tags(own)) for n, own in found]
        if _are_all_apart(tagged):
            yield from (each.case for each in tagged)
            return
        for own in tagged:
            extra: dict[int, Schema] = {}
            for other in tagged:
                if other.option == own.option or _are_all_apart([own, other]):
                    continue
                if rule := _rule_to_tell_apart(own, other, len(options)):
                    self.has_narrowed = True
                    extra[id(rule)] = rule
                else:
                    extra[other.option] = self._not(options[other.option])
            yield from self._split(own.case, extra.values())

    def _tags(self, case: SchemaCase) -> dict[str, set[Value]]:
        tags = {}
        for key in case.keys if "object" in case.kinds else ():
            parts = (part for each in case.property_schemas(key) for part in self._parts(each))
            if enums := [part["enum"] for part in parts if "enum" in part]:
                tags[key] = set.intersection(*({_with_kind(v) for v in each} for each in enums))
        return tags

    def _without(self, schema: Schema, case: SchemaCase) -> Iterable[SchemaCase]:
        """Returns the cases of the values in `case` that break `schema`."""
        if not self._split(case, [schema]):
            return [case]
        known = set(map(id, case.parts))
        # A part of the case itself can be broken only if one of its conditions was left out.
        parts = (p for p in self._parts(schema) if id(p) not in known or not case.is_exact)
        ways = (way for part in parts for way in self._violations(part, case))
        return self._branch(([way] for way in ways), case)

    def _not(self, schema: Schema) -> Schema:
        if isinstance(schema, bool):
            return not schema
        return self._negations.setdefault(id(schema), {"not": schema})

    def _violations(self, part: Keywords, case: SchemaCase) -> Iterator[Schema]:
        """Yields a schema for each way in which a value of `case` can break this part."""
        for condition, then, otherwise in _implications(part):
            yield {"allOf": [condition, self._not(then)]}
            yield {"allOf": [self._not(condition), self._not(otherwise)]}
        for keyword, value in part.items():
            match keyword:
                case "type":
                    yield {"type": ALL_KINDS - _kinds(value)}
                case "enum":
                    yield from _other_values(value, case)
                case "not":
                    yield value
                case "anyOf" | "oneOf":
                    yield {"allOf": [self._not(option) for option in value]}
                    if keyword == "oneOf" and len(value) > _MAX_POSITIONS:
                        yield {_BREAKS: True}
                    elif keyword == "oneOf":
                        yield from ({"allOf": list(pair)} for pair in combinations(value, 2))
                case "required":
                    yield from ({"type": ["object"], "properties": {k: False}} for k in value)
                case "properties":
                    yield from (_property(key, self._not(each)) for key, each in value.items())
                case "prefixItems":
                    yield from (_item_at(n, self._not(each)) for n, each in enumerate(value))
                case "additionalProperties" | "patternProperties":
                    yield from self._undeclared_violations(part, case)
                case "items" if value is False:
                    yield {"type": ["array"], "minItems": len(part.get("prefixItems", ())) + 1}
                case "items":
                    schemas = [*case.all("items"), self._not(value)]
                    if case.all("prefixItems") or self.cases(schemas):
                        yield {"type": ["array"], "minItems": 1, _BREAKS: True}
                case "contains" if not part.keys() & {"minContains", "maxContains"}:
                    yield {"type": ["array"], "items": self._not(value)}
                case "contains" | "unevaluatedItems":
                    yield {"type": ["array"], _BREAKS: True}
                case "propertyNames" | "unevaluatedProperties":
                    yield {"type": ["object"], "minProperties": 1, _BREAKS: True}
                case _ if value not in case.all(keyword):
                    yield from _plain_violations(keyword, value)

    def _undeclared_violations(self, part: Keywords, case: SchemaCase) -> Iterator[Schema]:
        """Yields the ways to break `additionalProperties` or `patternProperties`."""
        alone = SchemaCase((part,))
        for key in case.keys:
            schemas = alone.property_schemas(key)[key in part.get("properties", ()) :]
            yield from (_property(key, self._not(each)) for each in schemas)
        is_closed = any(
            each.get("additionalProperties") is False and not each.get("patternProperties")
            for each in case.parts
        )
        rules = [
            part.get("additionalProperties", True),
            *part.get("patternProperties", {}).values(),
        ]
        if not is_closed and any(each is not True for each in rules):
            yield {"type": ["object"], "minProperties": len(case.required) + 1, _BREAKS: True}

    def _narrow(self, case: SchemaCase, parts: Sequence[Keywords]) -> SchemaCase | None:
        """Adds the plain keywords of `parts` to a case. Returns None if that leaves no value."""
        kinds, values = case.kinds, case.values
        for part in parts:
            if "type" in part:
                kinds &= _kinds(part["type"])
            if "enum" in part:
                listed = dict.fromkeys(map(_with_kind, part["enum"]))
                values = tuple(listed if values is None else filter(listed.__contains__, values))
        case = SchemaCase((*case.parts, *parts), kinds, None, case.is_exact)
        if values is None and kinds <= {"null", "boolean"}:
            values = _CONSTANTS
        if values is None:
            kinds = frozenset(kind for kind in kinds if self._is_possible(kind, case))
        else:
            values = tuple(each for each in values if each[0] in kinds and _allows(case, each[1]))
            kinds = frozenset(kind for kind, _ in values)
        if not kinds:
            named = {
                f"`{k}`": None for part in case.parts for k in part if k not in ("$defs", _BREAKS)
            }
            self.conflict = ", ".join(named)
            return None
        return SchemaCase(case.parts, kinds, values, case.is_exact)

    def _is_possible(self, kind: str, case: SchemaCase) -> bool:
        """Returns False only if no value of this kind is in the case."""
        if kind in NUMBER_KINDS:
            return _has_number(case, kind)
        if kind == "string":
            least, most = case.bounds("Length")
            return least <= most and all(translate_pattern(p).regexes for p in case.all("pattern"))
        if kind == "array":
            least, most = case.bounds("Items")
            num_schemas = max(map(len, case.all("prefixItems")), default=0) + 1
            indices = range(min(least, num_schemas))
            return least <= most and all(self.cases(case.item_schemas(n)) for n in indices)
        if kind == "object":
            least, most = case.bounds("Properties")
            return max(least, len(case.required)) <= most and all(
                self.property_cases(case, key) for key in case.required
            )
        return True


def has_pattern(text: str, pattern: str) -> bool:
    return _scalar_test(json.dumps({"pattern": pattern}))(text)


def is_contains_split(part: Keywords) -> bool:
    """Whether the part has a `contains` that becomes one case for each position in the array."""
    is_plain = "contains" in part and not part.keys() & {"minContains", "maxContains"}
    return is_plain and part.get("maxItems", math.inf) <= _MAX_POSITIONS


def has_unheld_negation(case: SchemaCase) -> bool:
    """Whether the case stands for a negation that its other keywords do not express."""
    return any(case.values is None or each is True for each in case.all(_BREAKS))


def _apply(cases: list[SchemaCase], split: _Split, limit: int) -> list[SchemaCase]:
    """Splits each case. If that gives over `limit` cases, it returns them unsplit and inexact."""
    results: list[SchemaCase] = []
    for case in cases:
        for result in split(case):
            results.append(result)
            if len(results) > limit:
                return [replace(each, is_exact=False) for each in cases]
    return results


def _implications(part: Keywords) -> Iterator[tuple[Schema, Schema, Schema]]:
    """Yields the part's `if` and its dependencies, each as a condition and its two outcomes."""
    if "if" in part and ("then" in part or "else" in part):
        yield part["if"], part.get("then", True), part.get("else", True)
    for key, names in part.get("dependentRequired", {}).items():
        yield {"type": ["object"], "required": [key]}, {"required": names}, True
    for key, schema in part.get("dependentSchemas", {}).items():
        yield {"type": ["object"], "required": [key]}, schema, True


def _are_all_apart(tagged: list[_TaggedCase]) -> bool:
    """Whether their kinds, their values or one property show that no value is in two cases."""

    def are_disjoint(sets: Sequence[Collection[Any]]) -> bool:
        return sum(map(len, sets)) == len(set().union(*sets))

    for kind in ALL_KINDS:
        if len(sharing := [each for each in tagged if kind in each.case.kinds]) < 2:
            continue
        if kind == "object":
            keys = (k for k in sharing[0].tags if all(k in each.tags for each in sharing))
            keys = (k for k in keys if sum(k not in each.case.required for each in sharing) < 2)
            if not any(are_disjoint([each.tags[key] for each in sharing]) for key in keys):
                return False
        elif not all(each.case.values for each in sharing) or not are_disjoint(
            [each.case.values or () for each in sharing]
        ):
            return False
    return True


def _rule_to_tell_apart(own: _TaggedCase, other: _TaggedCase, num_options: int) -> Keywords | None:
    """Returns a rule that keeps an object out of `other`, though it forbids some valid ones too."""
    if own.case.kinds & other.case.kinds != {"object"}:
        return None
    # Pydantic leaves a union's discriminator optional if it has a default, but needs it to parse.
    for key, values in own.tags.items():
        if key in other.tags and values.isdisjoint(other.tags[key]):
            return {"required": [key]}
    foreign = [key for key in other.case.required if key not in own.case.keys]
    if foreign and num_options > _MAX_NEGATED_OPTIONS:
        return {"properties": {foreign[0]: False}}
    return None


def _plain_violations(keyword: str, value: Any) -> Iterator[Keywords]:
    if keyword in _OPPOSITE_BOUNDS:
        yield {"type": ["number"], _OPPOSITE_BOUNDS[keyword]: value}
    elif type_name := _COUNTED_TYPES.get(what := keyword[3:]):
        if keyword.startswith("max"):
            yield {"type": [type_name], f"min{what}": value + 1}
        elif value:
            yield {"type": [type_name], f"max{what}": value - 1}
    elif keyword in _SCALAR_KEYWORDS:
        type_name = "number" if keyword == "multipleOf" else "string"
        yield {"type": [type_name], _BREAKS: {keyword: value}}
    elif keyword == "uniqueItems":
        yield {"type": ["array"], "minItems": 2, _BREAKS: True}


def _other_values(scalars: list[Any], case: SchemaCase) -> Iterator[Keywords]:
    """Yields schemas that together allow each value of the case that is not one of `scalars`."""
    excluded = set(map(_with_kind, scalars))
    listed = case.values or _CONSTANTS
    yield {"enum": [value for kind, value in listed if (kind, value) not in excluded]}
    if case.values is None:
        strings = [value for kind, value in excluded if kind == "string"]
        numbers = sorted(value for kind, value in excluded if kind in NUMBER_KINDS)
        others: Keywords = {"type": ["string", "array", "object"]}
        if sum(map(len, strings)) > _MAX_EXCLUDED_CHARS:
            others[_BREAKS] = {"enum": strings}
        elif strings:
            others["pattern"] = pattern_excluding(strings)
        yield others
        for low, high in pairwise([None, *numbers, None]):
            bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            yield {"type": ["number"], **{k: v for k, v in bounds.items() if v is not None}}


def _for_unevaluated(schema: Keywords, document: Keywords) -> Keywords:
    """Returns the part that stands for `unevaluatedProperties` and `unevaluatedItems`.

    It counts every subschema as evaluated. That is exact unless some apply only to some values.
    """
    found, pending = {id(schema): schema}, [schema]
    while pending:
        new = [s for s in in_place_subschemas(pending.pop(), document) if id(s) not in found]
        found |= {id(each): each for each in new}
        pending += new
    whole, inner = SchemaCase(tuple(found.values())), SchemaCase(tuple(found.values())[1:])
    part: Keywords = {}
    if any(whole.all(keyword) for keyword in (*_CONDITIONS, "not", "contains")):
        part[_BREAKS] = True
    if not whole.all("additionalProperties") and not inner.all("unevaluatedProperties"):
        for keyword in "properties", "patternProperties":
            part[keyword] = {key: True for each in whole.all(keyword) for key in each}
        part["additionalProperties"] = schema.get("unevaluatedProperties", True)
    if not whole.all("items") and not whole.all("contains") and not inner.all("unevaluatedItems"):
        part["prefixItems"] = [True] * max(map(len, whole.all("prefixItems")), default=0)
        part["items"] = schema.get("unevaluatedItems", True)
    return part


def _property(key: str, schema: Schema) -> Keywords:
    return {"type": ["object"], "properties": {key: schema}, "required": [key]}


def _item_at(index: int, schema: Schema) -> Keywords:
    return {"type": ["array"], "prefixItems": [*[True] * index, schema], "minItems": index + 1}


def _has_number(case: SchemaCase, kind: str) -> bool:
    lows = [(n, False) for n in case.all("minimum")]
    lows += [(n, True) for n in case.all("exclusiveMinimum")]
    highs = [(n, True) for n in case.all("maximum")]
    highs += [(n, False) for n in case.all("exclusiveMaximum")]
    if not lows or not highs:
        return True
    (low, excludes_low), (high, includes_high) = max(lows), min(highs)
    if kind == "integer":
        first = math.floor(low) + 1 if excludes_low else math.ceil(low)
        return bool(first < high or (first == high and includes_high))
    return bool(low < high or (low == high and includes_high and not excludes_low and low % 1))


def _allows(case: SchemaCase, scalar: Any) -> bool:
    """Whether a scalar meets the case's keywords for strings and numbers."""
    for part in case.parts:
        rules = {keyword: part[keyword] for keyword in _SCALAR_KEYWORDS.intersection(part)}
        if isinstance(part.get(_BREAKS), dict):
            rules["not"] = part[_BREAKS]
        if rules and not _scalar_test(json.dumps(rules))(scalar):
            return False
    return True


@lru_cache(1024)
def _scalar_test(schema: str) -> Callable[[Any], bool]:
    return make_validator(json.loads(schema)).is_valid


def _kinds(types: Iterable[str]) -> frozenset[str]:
    return frozenset(k for name in types for k in (NUMBER_KINDS if name == "number" else [name]))


def _with_kind(scalar: Any) -> Value:
    if isinstance(scalar, bool | str) or scalar is None:
        return {bool: "boolean", str: "string"}.get(type(scalar), "null"), scalar
    return "fraction" if scalar % 1 else "integer", scalar
