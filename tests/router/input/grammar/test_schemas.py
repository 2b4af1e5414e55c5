"""A schema's grammar allows exactly its valid values, or allows more and asks for a check."""

import json
from itertools import permutations, product
from random import Random

import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from baton_common.grammar import GrammarError
from baton_router.input.grammar.answer_check import FinishedAnswer, find_violation
from baton_router.input.grammar.spec import Constraint

SCALARS = [None, True, False, 0, 1, 2, 5, 1.5, "", "a", "b", "ab", "ba"]
ITEMS = [1, 2, "a"]
ARRAYS = [list(each) for length in range(4) for each in product(ITEMS, repeat=length)]
OBJECTS = [
    {key: value for key, value in zip(["a", "b", "cc"], values, strict=True) if value is not ...}
    for values in product([..., *ITEMS], repeat=3)
]
VALUES = [*SCALARS, *ARRAYS, *OBJECTS, {"a": {"a": 1}}, {"a": {}}, {"a": [1, 1]}, [[1]], [{"a": 1}]]

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
ABC = {"type": "object", "properties": {"a": {}, "b": {}, "cc": {}}, "additionalProperties": False}


def tagged(tag, **properties):
    return {"type": "object", "properties": {"a": {"const": tag}, **properties}, "required": ["a"]}


def spellings(value):
    """The grammar chooses the order of an object's keys, so any order counts."""
    orders = map(dict, permutations(value.items())) if isinstance(value, dict) else [value]
    return map(json.dumps, orders)


def compare(checker, schema):
    """Compares the masks and the check with `jsonschema`. Returns whether a check is needed."""
    constraint = Constraint.from_schema(schema, "json_schema")
    is_valid = validator_for(schema, Draft202012Validator)(schema).is_valid
    result = checker.compile(constraint)
    if result.error:
        assert not any(map(is_valid, VALUES)), (schema, result.error)
        return None
    accepts = checker.language(constraint)
    for value in VALUES:
        is_allowed = any(map(accepts, spellings(value)))
        if is_allowed and result.checked:
            is_allowed = not find_violation(FinishedAnswer(constraint, json.dumps(value)))
        assert is_allowed == is_valid(value), (schema, value)
    return bool(result.checked)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "format": "path", "deprecated": True, "x-order": 1},
        {"type": "array", "uniqueItems": False},
        {"propertyNames": STRING, "additionalProperties": INTEGER},
        {"propertyNames": {"enum": ["a", "cc"]}, "additionalProperties": INTEGER},
        {"propertyNames": {"pattern": "^[ab]$"}, "properties": {"cc": {}}},
        {"propertyNames": {"maxLength": 1}},
        {"oneOf": [tagged(1, b=STRING), tagged(2, b=INTEGER), STRING]},
        {"oneOf": [{"enum": [1, 2]}, {"enum": [2, "a"]}]},
        {"oneOf": [{"type": "number", "minimum": 1}, {"type": "number", "maximum": 2}]},
        ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b", "cc"]}]},
        {"oneOf": [ABC, {"properties": {"a": {}}, "additionalProperties": False}], **ABC},
        {"dependentRequired": {"a": ["b"], "b": ["cc"]}},
        DRAFT_7 | {"dependencies": {"a": ["b"], "cc": {"properties": {"a": STRING}}}},
        {"if": tagged(1), "then": {"required": ["b"]}, "else": {"properties": {"b": STRING}}},
        {"properties": {"a": {"not": {}}}},
        {"not": {"required": ["a", "b"]}},
        {"not": {"type": ["string", "null"]}},
        {"not": {"enum": ["a", "ba", 1, True]}},
        {"type": "array", "items": {"enum": ITEMS}, "uniqueItems": True, "minItems": 1},
        {"items": {"type": "boolean"}, "uniqueItems": True},
        {"contains": STRING, "maxItems": 2},
        ABC | {"minProperties": 2},
        {"properties": {"a": {}}, "minProperties": 1, "maxProperties": 2},
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
        {"prefixItems": [INTEGER], "unevaluatedItems": STRING},
        {"enum": [[1, 2], {"a": 1}, "a", 1], "type": ["array", "object", "string"]},
        DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True, "items": [STRING]},
        DRAFT_7 | {"items": [STRING], "additionalItems": False},
        DRAFT_7 | {"$ref": "#/definitions/a", "maxLength": 1, "definitions": {"a": STRING}},
        {"properties": {"a": {"$ref": "#", "type": "object"}}},
        {"items": {"$ref": "#no"}, "$defs": {"a": {"$anchor": "no", "not": {}}}},
        {"$id": "urn:a", "items": {"$ref": "urn:b"}, "$defs": {"b": {"$id": "urn:b", **STRING}}},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    ],
    ids=json.dumps,
)
def test_the_grammar_alone_holds_the_schema(checker, schema):
    assert compare(checker, schema) is False


@pytest.mark.parametrize(
    "schema",
    [
        {"uniqueItems": True},
        {"contains": INTEGER, "minContains": 2},
        {"oneOf": [INTEGER, {"type": "number"}]},
        {"not": {"pattern": "^a"}},
        {"not": {"items": INTEGER}},
        {"minProperties": 2},
        {"exclusiveMinimum": 1, "maximum": 1.5},
        {"patternProperties": {"a|b": INTEGER, "b|c": {"minimum": 2}}},
        {"patternProperties": {".": {"$ref": "#"}}, "properties": {"a": {"type": "object"}}},
        {"propertyNames": {"pattern": "[ac]", "maxLength": 1}},
        {"anyOf": [tagged(1), {"properties": {"b": STRING}}], "unevaluatedProperties": False},
        {"pattern": r"a(?!b)"},
    ],
    ids=json.dumps,
)
def test_the_check_holds_what_the_grammar_cannot(checker, schema):
    assert compare(checker, schema) is True


def random_schema(random, depth):
    def subschema():
        return random_schema(random, depth - 1) if random.random() < 0.9 else random.random() < 0.5

    def keys():
        return random.sample(["a", "b", "cc"], random.randint(1, 2))

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    makers = {
        "type": lambda: random.sample(types, random.randint(1, 3)),
        "enum": lambda: random.sample([*SCALARS, [1], {"a": 1}], 4),
        "required": keys,
        "dependentRequired": lambda: {key: keys() for key in keys()},
        "pattern": lambda: random.choice(["^a", "a$", "^(?!a)", "b"]),
        "uniqueItems": lambda: True,
    }
    for keyword in "minimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength":
        makers[keyword] = lambda: random.randint(1, 2)
    for keyword in "minItems", "maxItems", "minProperties", "maxProperties":
        makers[keyword] = lambda: random.randint(0, 2)
    if depth:
        for keyword in "not", "if", "then", "else", "items", "contains", "propertyNames":
            makers[keyword] = subschema
        for keyword in "additionalProperties", "unevaluatedProperties", "unevaluatedItems":
            makers[keyword] = subschema
        for keyword in "allOf", "anyOf", "oneOf", "prefixItems":
            makers[keyword] = lambda: [subschema() for _ in range(random.randint(1, 3))]
        for keyword in "properties", "patternProperties", "dependentSchemas":
            makers[keyword] = lambda: {key: subschema() for key in keys()}
    weights = [4 if each in ("not", "oneOf", "properties", "type") else 1 for each in makers]
    chosen = random.choices(list(makers), weights, k=random.randint(1, 3))
    return {keyword: makers[keyword]() for keyword in chosen}


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 500), marks=pytest.mark.full)])
def test_random_schemas_allow_exactly_their_valid_values(checker, seeds):
    outcomes = [compare(checker, random_schema(Random(seed), 2)) for seed in seeds]
    assert outcomes.count(False) > len(seeds) / 2


def test_a_union_with_an_optional_discriminator_always_writes_it(checker):
    options = [{"type": "object", "properties": {"kind": {"const": each}}} for each in "ab"]
    constraint = Constraint.from_schema({"oneOf": options}, "json_schema")
    assert list(filter(checker.language(constraint), ['{"kind": "b"}', "{}"])) == ['{"kind": "b"}']


def test_an_option_among_many_leaves_out_the_keys_that_others_require(checker):
    options = [{"type": "object", "properties": {k: INTEGER}, "required": [k]} for k in "abcdefgh"]
    accepts = checker.language(Constraint.from_schema({"oneOf": options}, "json_schema"))
    texts = ['{"h": 1}', '{"a": 1, "z": 1}', '{"a": 1, "h": 1}', "{}"]
    assert list(filter(accepts, texts)) == texts[:2]


def test_a_number_beyond_floats_is_still_a_number():
    constraint = Constraint.from_schema({"type": "number", "minimum": 1}, "json_schema")
    assert not find_violation(FinishedAnswer(constraint, "1e999"))
    assert "`minimum`" in find_violation(FinishedAnswer(constraint, "-1e999"))


def test_a_keyword_that_is_null_counts_as_absent(checker):
    schema = {"type": "object", "required": None, "properties": {"a": {"const": None}}}
    accepts = checker.language(Constraint.from_schema(schema, "json_schema"))
    assert list(filter(accepts, ["{}", '{"a": null}', '{"a": 1}'])) == ["{}", '{"a": null}']


def test_forms_of_openapi_and_draft_3_are_read(checker):
    schema = {"type": "object", "properties": {"a": STRING | {"nullable": True, "required": True}}}
    accepts = checker.language(Constraint.from_schema(schema, "json_schema"))
    texts = ['{"a": "x"}', '{"a": null}', '{"a": 1}', "{}"]
    assert list(filter(accepts, texts)) == texts[:2]


@pytest.mark.parametrize("additional", [True, STRING])
def test_an_escaped_key_does_not_escape_its_schema(checker, additional):
    schema = {"properties": {"a": INTEGER}, "additionalProperties": additional}
    constraint, text = Constraint.from_schema(schema, "json_schema"), r'{"\u0061": "x"}'
    if checker.language(constraint)(text):
        assert checker.compile(constraint).checked
    assert "`type` fails at `/a`" in find_violation(FinishedAnswer(constraint, text))


def test_keys_come_in_the_order_of_the_schema(checker):
    base = {"properties": {"z": INTEGER}, "required": ["z"]}
    schema = {"allOf": [base], "properties": {"y": {}, "x": {}}, "required": ["x", "y"]}
    accepts = checker.language(Constraint.from_schema(schema, "json_schema"))
    assert list(filter(accepts, spellings(dict.fromkeys("xyz", 1)))) == ['{"z": 1, "y": 1, "x": 1}']


def test_the_check_reads_no_other_document(tmp_path):
    (path := tmp_path / "other.json").write_text("{}")
    constraint = Constraint.from_schema({"$ref": path.as_uri()}, "json_schema")
    with pytest.raises(GrammarError, match="another document"):
        find_violation(FinishedAnswer(constraint, "1"))
