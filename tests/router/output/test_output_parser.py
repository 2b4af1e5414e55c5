"""Reasoning, content and tool calls are separated, however the text is split or cut off."""

# ruff: noqa: E501

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_router.output import tool_call_formats as formats
from baton_router.output.output_parser import OutputParser
from baton_router.output.reasoning import ReasoningState
from baton_router.output.tool_call_formats import GEMMA4, HARMONY, HERMES, LLAMA3, QWEN3_CODER
from tests.router.output.parsing import FORMATS, layout_of, parse, parse_blocks, tool_config

OFF, MAY_START, STARTED = ReasoningState
ARGUMENTS = [
    "{}",
    '{"n": 12}',
    '{"a": {"b": [1, {}]}}',
    '{"s": "} \\" </tool_call> ``` </parameter> </arg_value> 한😀\\\\"}',
]
CALLS = list(zip("fgfg", ARGUMENTS, strict=True))
each_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)


def with_reasoning(fmt, text):
    if fmt is HARMONY:
        return f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{text}"
    return f"<think>\nHm.\n</think>\n\n{text}"


def qwen_call(value):
    return QWEN3_CODER.render([("f", json.dumps({"a": value}))])


@each_format
@pytest.mark.parametrize("cut", [list, lambda text: [text]], ids=["letters", "whole"])
def test_calls_are_parsed_as_they_were_written(fmt, cut):
    text = with_reasoning(fmt, fmt.render(CALLS))
    assert parse(cut(text), layout_of(fmt, MAY_START)) == ("Hm.", "", CALLS)


@each_format
def test_an_output_that_is_cut_off_anywhere_is_a_prefix_without_markup(fmt):
    text = with_reasoning(fmt, fmt.render(CALLS))
    for length in range(len(text)):
        blocks = parse_blocks([text[:length]], layout_of(fmt, MAY_START), is_cut_off=True)
        for (block, found), whole in zip(blocks.items(), ["Hm.", *ARGUMENTS], strict=False):
            assert whole.startswith(found), text[:length]
            assert block.is_cut_off == (bool(block.name) and found != whole), text[:length]
        assert len(blocks) <= 1 + len(CALLS)


@each_format
def test_arguments_stream_while_they_are_written(fmt):
    arguments = {"a": "first line", "b": [{"c": "second line"}]}
    tools = tool_config({"properties": {"a": {"type": "string"}, "b": {"type": "array"}}})
    text = fmt.render([("f", json.dumps(arguments))])
    for word in "first", "second":
        parser = OutputParser(layout_of(fmt, tools=tools))
        (delta,) = parser.push(text[: text.index(word)] + word, is_last=False)
        assert delta.text.endswith(f'"{word}')


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "1.10", "1.10"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "\n  if x:\n\tpass \n\n", "\n  if x:\n\tpass \n\n"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a\n</parameter>\n", "a\n</parameter>\n"),
        ({"type": "number"}, "1.10", 1.1),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "1.10", "1.10"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "1.5", 1.5),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/version"}, "2", "2"),
        ({"$ref": "#/properties/a"}, "2", 2),
        ({"type": "object"}, """{'k': [True, None, "it's", '\\x00"\\n']}""", {"k": [True, None, "it's", '\0"\n']}),
        ({}, "[1, 2]", [1, 2]),
        ({}, "[see below]", "[see below]"),
        ({}, "[NaN]", "[NaN]"),
        ({}, "007", "007"),
    ],
)  # fmt: skip
def test_an_untyped_value_is_cast_by_its_schema(schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"version": {"type": "string"}}}
    layout = layout_of(QWEN3_CODER, tools=tool_config(parameters))
    for pieces in list(qwen_call(written)), [qwen_call(written)]:
        ((_, arguments),) = parse(pieces, layout).calls
        assert repr(json.loads(arguments)) == repr({"a": value})


DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


@pytest.mark.parametrize(
    ("fmt", "text", "content", "arguments"),
    [
        (HERMES, 'Sure. <tool_call>{"arguments":{"a":1},"name":"f"}</tool_call>', "Sure.", '{"a":1}'),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", "{}"),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", '{"a": 1}'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', "", '{"a": "cu'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>', "", '{"a": 1'),
        (LLAMA3, '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "", "{}"),
        (QWEN3_CODER, "So:\n<function=f><parameter=a>x</parameter></function>", "So:", '{"a": "x"}'),
        (QWEN3_CODER, "<tool_call><function=f><parameter=a>\nx\n</function>\n</tool_call>", "", '{"a": "x"}'),
        (formats.DEEPSEEK_V4, f'<{DSML}tool_calls><{DSML}invoke name="f"/></{DSML}tool_calls>', "", "{}"),
        (formats.DEEPSEEK_V32, f'<{DSML}invoke name="f"> {{"a": 1}} </{DSML}invoke>', "", '{"a": 1}'),
        (formats.KIMI_K2, "<|tool_calls_section_begin|>\n<|tool_call_begin|> f:12 <|tool_call_argument_begin|> {} <|tool_call_end|>\n<|tool_calls_section_end|>", "", "{}"),
        (formats.MINIMAX_M2, 'On it.\n<minimax:tool_call>\n<invoke name="f">\n<parameter name="a">x</parameter>\n</invoke>\n</minimax:tool_call>', "On it.", '{"a": "x"}'),
        (GEMMA4, '<|tool_call>call:f{a b: None, "c": x}<tool_call|>Done<|tool_response>', "Done", '{"a b": null, "c": "x"}'),
        (HARMONY, "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", "", "{}"),
        (HARMONY, " to=functions.f<|channel|>commentary json<|message|>{}<|call|>", "", "{}"),
        (HARMONY, "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant<|channel|>analysis to=functions.f<|message|>{}", "On it.", "{}"),
    ],
)  # fmt: skip
def test_variations_that_unconstrained_models_write_are_parsed(fmt, text, content, arguments):
    assert parse(list(text), layout_of(fmt)) == ("", content, [("f", arguments)])


@pytest.mark.parametrize(
    ("fmt", "text"),
    [
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, "Write <tool_call> to call, or <tool_ "),
        (HERMES, "1 <"),
        (LLAMA3, ' {"answer": 42} is JSON'),
        (LLAMA3, '{"name": "Alice"}'),
        (formats.DEEPSEEK_V31, f"{formats.DEEPSEEK_V31.opening}nothing"),
        (formats.GLM47, "Use <tool_call> tags."),
        (HARMONY, " A text without a header."),
    ],
)
def test_what_only_looks_like_a_call_is_content(fmt, text):
    assert parse(list(text), layout_of(fmt)) == ("", text, [])


@pytest.mark.parametrize(
    ("state", "text", "reasoning", "content"),
    [
        (STARTED, "a\n</think>\n\nb </think>", "a", "b </think>"),
        (STARTED, "a</think>\n\n yes", "a", " yes"),
        (STARTED, "<think>cut of", "cut of", ""),
        (MAY_START, " b <think>", "", " b <think>"),
        (OFF, "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_is_recognized_only_at_the_start(state, text, reasoning, content):
    assert parse(list(text), layout_of(state=state)) == (reasoning, content, [])


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith("gpt-oss")])
def test_a_call_ends_the_reasoning_but_a_mention_of_its_trigger_does_not(name):
    fmt = FORMATS[name]
    reasoning, layout = f"I write {fmt.trigger} next.", layout_of(fmt, STARTED)
    call = fmt.trigger * fmt.is_bare + fmt.render(CALLS[:2])
    for after in "", "</think>":
        assert parse(list(f"{reasoning}\n{call}{after}"), layout) == (reasoning, "", CALLS[:2])


def test_a_call_that_no_grammar_has_checked_stays_in_the_reasoning():
    call, layout = HERMES.render(CALLS[:1]), layout_of(HERMES, STARTED, tool_config(strict=True))
    assert parse([f"{call}</think>No."], layout) == (call, "No.", [])


def test_blocks_come_in_the_order_of_the_output():
    call = HERMES.render(CALLS[:1])
    blocks = parse_blocks([f"a</think>b\n{call}\nc{call}"], layout_of(HERMES, STARTED))
    assert list(blocks.values()) == ["a", "b", "{}", "c", "{}"]
    assert [block.call_index for block in blocks if block.name] == [0, 1]


@st.composite
def cut_texts(draw):
    fmt = draw(st.sampled_from(list(FORMATS.values())))
    values = st.builds(lambda text: json.dumps({"a": text}), st.text() | st.sampled_from(ARGUMENTS))
    call = st.tuples(st.sampled_from("fgx"), st.sampled_from(ARGUMENTS) | values)
    marks = "<think>", "</think>", fmt.trigger, fmt.start, fmt.middle, fmt.end, *' \n{}"\\;a한<'
    whole = st.lists(call, min_size=1, max_size=2).map(fmt.render)
    piece = whole | st.sampled_from(marks)
    piece |= st.builds(lambda text, length: text[:length], whole, st.integers(0, 160))
    text = "".join(draw(st.lists(piece, max_size=6)))
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return fmt, [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


@settings(max_examples=500, deadline=None, database=None)
@given(cut_texts(), st.sampled_from(ReasoningState), st.booleans())
def test_nothing_depends_on_where_the_text_is_split(case, state, is_cut_off):
    fmt, pieces = case
    text, layout = "".join(pieces), layout_of(fmt, state)
    whole = parse([text], layout, is_cut_off=is_cut_off)
    assert parse(pieces, layout, is_cut_off=is_cut_off) == whole
    assert parse([*text, ""], layout, is_cut_off=is_cut_off) == whole
