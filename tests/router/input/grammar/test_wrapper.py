"""The grammar of a whole output, with its reasoning and tool calls, in every format."""

import json
from functools import partial

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models

from baton_common.grammar import load_grammar_tokenizer
from baton_router.input.grammar.spec import Constraint
from baton_router.input.tools import make_tool_config
from baton_router.output.harmony import FINAL_HEADER, call_headers
from baton_router.output.reasoning import ReasoningState
from baton_router.output.tool_call_formats import HARMONY, HERMES, LLAMA3
from tests.router.input.grammar.output_model import AUTO, CALLS, WRONG, Model
from tests.router.output.parsing import FORMATS, parse, tool_config
from tests.router.output.test_output_parser import with_reasoning
from tests.router.small_tokenizers import byte_fallback

CONTENTS = [
    (Constraint.from_source("regex", r'[{<]["t][a-z]+', ""), ['{"nam', "<tool", "<th"]),
    (Constraint.from_source("regex", r"[^}]+", ""), ["Hello", '{"name": "get']),
    (
        Constraint.from_source("ebnf", 'root ::= "<" [a-z]+ ">" root? | "{" root "}"', ""),
        ["<to><b>", "{<t>}"],
    ),
    (
        Constraint.from_source("ebnf", 'start: "{" "\\"" /[a-z]+/ "\\"" ":" "1}"', ""),
        ['{"name":1}'],
    ),
    (Constraint.from_choices(["<", "{", '{"name"'], ""), ["<", "{", '{"name"']),
    (Constraint.from_schema({"type": "object"}, ""), ['{"name": "get"}', '{"n": 1}']),
    (Constraint.from_schema({"required": ["name"]}, ""), ['{"name": "gerd"}']),
]
dumps = partial(json.dumps, ensure_ascii=False)
STRING = {"type": "string"}
PROPERTIES = {
    "code": STRING,
    "city": {"type": "string", "minLength": 2, "maxLength": 5},
    "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
    "day": {"type": "string", "format": "date"},
    "host": {"type": "string", "format": "ipv4"},
    "unit": {"enum": ["1.10", "a", "ab", 3, None]},
    "count": {"type": "integer", "minimum": 3, "maximum": 30},
    "Flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "tags": {"type": "array", "items": {"enum": ["x", "y"]}, "minItems": 1, "maxItems": 3},
    "tree": {"$ref": "#/$defs/tree"},
    "env": {"type": "object", "additionalProperties": {"const": 1}},
}
TREE = {"properties": {"next": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
SCHEMA = {
    "properties": PROPERTIES,
    "required": ["city", "count"],
    "additionalProperties": False,
    "$defs": {"tree": {"type": "object", **TREE}},
}
VALID = {
    "code": ' if a < b:\n\t"한"\n',
    "city": "Oslo",
    "zip": "007",
    "unit": "1.10",
    "count": 3,
    "Flag": None,
    "tags": ["x", "y"],
    "tree": {"next": {"next": {}}},
    "env": {"A": 1},
}
INVALID = [{"city": "Lisbon"}, {"zip": "07"}, {"count": 31}, {"tags": []}, {"other": 1}]


@pytest.fixture(params=["special", "text", pytest.param("added", marks=pytest.mark.full)])
def markers(request):
    return request.param


@pytest.fixture(params=FORMATS)
def model(request, tmp_path, markers):
    return Model(tmp_path, FORMATS[request.param], markers)


def calls_in(fmt, calls):
    """gpt-oss ends its turn after one call."""
    return fmt.render(calls[:1] if fmt is HARMONY else calls)


def test_a_required_call_may_have_exactly_the_arguments_of_its_schema(model):
    model.bind(tool_config(SCHEMA, mode="required"))
    assert model.allows(calls_in(model.fmt, [("f", dumps(VALID))] * 2))
    for change in INVALID:
        assert not model.allows(model.fmt.render([("f", dumps(VALID | change))])), change
    assert not model.allows(model.fmt.render([("f", '{"city": "Oslo"}')]))
    assert not model.allows(model.fmt.render([("h", dumps(VALID))]))


def test_whatever_the_masks_allow_is_parsed_to_valid_calls(model):
    model.bind(tool_config(SCHEMA, mode="required", is_parallel=False))
    for seed in range(4):
        parsed = parse([text := model.write(seed)], model.layout)
        ((_, arguments),) = parsed.calls
        assert not parsed.content, text
        jsonschema.validate(
            json.loads(arguments), SCHEMA, format_checker=jsonschema.FormatChecker()
        )


def test_a_tool_that_is_not_strict_may_have_any_arguments(model):
    model.bind(tool_config(SCHEMA, is_parallel=False))
    for arguments in "{}", '{"a": "one", "b": [1, {"c": null}], "d": 1.5}':
        assert model.allows(model.fmt.render([("f", arguments)]))
    assert not model.allows(model.fmt.render([("f", "{}")] * 2))


def test_content_may_begin_as_a_call_or_the_reasoning_does(model):
    fmt = model.fmt
    header = FINAL_HEADER * (fmt is HARMONY)
    for constraint, outputs in CONTENTS:
        model.bind(AUTO, constraint, ReasoningState.MAY_START)
        for start in "", with_reasoning(fmt, ""):
            for output in *(header + each for each in outputs), calls_in(fmt, CALLS):
                assert model.allows(start + output), (constraint.source, start + output)
            if "[^}]" not in constraint.source:
                is_content = fmt.is_bare and constraint.kind == "json_schema"
                assert model.allows(start + fmt.render(WRONG)) == is_content
                assert not model.allows(start + header + "Hello")


def test_spelling_a_marker_out_escapes_no_grammar(model):
    fmt = model.fmt
    model.bind(AUTO)
    assert model.allows(FINAL_HEADER * (fmt is HARMONY) + "No <b>call</b>.")
    assert model.allows(calls_in(fmt, CALLS))
    assert fmt.is_bare or fmt is HARMONY or model.allows("So <b>:\n" + fmt.render(CALLS))
    wrong = fmt.render(WRONG)
    assert not model.allows(wrong)
    assert not model.allows(wrong[:2], wrong[2:])
    if fmt is LLAMA3:
        assert not model.allows("<|py", "thon_tag|>", wrong)
        assert not model.allows("So: <|python_tag|>", wrong)


def test_the_reasoning_ends_at_its_first_marker_in_any_spelling(tmp_path, markers):
    model = Model(tmp_path, HERMES, markers)
    model.bind(None, Constraint.from_source("regex", r"\d", ""), ReasoningState.STARTED)
    assert model.allows("a</think>1")
    assert not model.allows("a</th", "ink>b</think>1")


def test_harmony_may_name_the_recipient_before_or_after_the_channel(tmp_path, markers):
    model = Model(tmp_path, HARMONY, markers)
    model.bind(AUTO)
    for header in call_headers("get"):
        assert model.allows(text := with_reasoning(HARMONY, header + CALLS[0][1]))
        assert parse([text], model.layout) == ("Hm.", "", CALLS[:1])


def test_a_tool_that_is_not_allowed_cannot_be_called():
    tools = tool_config().tools
    assert make_tool_config(tools, "auto", ["f"], True).is_enforced
    assert not make_tool_config(tools, "auto", ["f", "g"], True).is_enforced


def test_grammars_work_where_merges_lead_to_a_marker(tmp_path):
    vocab = byte_fallback().get_vocab()
    vocab |= {name: len(vocab) + at for at, name in enumerate(["<", "b>", "<b>"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("a", "b"), ("<", "b>")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_tokens(["<b>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    grammar_tokenizer = load_grammar_tokenizer(tmp_path, len(vocab), [2])
    assert grammar_tokenizer.tokenize_str("ab") == [vocab["ab"]]


def test_classes_in_a_regex_are_ascii_as_in_a_schema_pattern(tmp_path):
    model = Model(tmp_path, HERMES, "text")
    model.bind(None, Constraint.from_source("regex", r"\d[\w.-][^\d]", ""))
    assert model.allows("3_\N{ARABIC-INDIC DIGIT THREE}")
    assert model.allows("3-a")
    assert not model.allows("\N{ARABIC-INDIC DIGIT THREE}_a")
    assert not model.allows("3한a")
