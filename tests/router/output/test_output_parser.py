"""Reasoning, content and tool calls are separated, however the text is split or cut off."""

# ruff: noqa: E501

import json
from dataclasses import replace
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
@pytest.mark.parametrize("stop_string", ["", "STOP"], ids=["eos", "stop"])
def test_a_call_that_the_model_or_a_stop_string_ends_has_no_markup(fmt, stop_string):
    arguments = '{"a": "x", "b": 1}'
    text, layout = fmt.render([("f", arguments), ("unknown", "{}")]), layout_of(fmt)
    first = fmt.render([("f", arguments)]).removesuffix(fmt.closing)
    for length in range(len(text)):
        whole = parse([text[:length]], layout, stop_string=stop_string)
        assert parse([text[:length], ""], layout, stop_string=stop_string) == whole, text[:length]
    for length in range(len(first)):
        for block, found in parse_blocks([first[:length]], layout, stop_string=stop_string).items():
            if block.name and block.is_cut_off:
                assert arguments.startswith(found), first[:length]
            elif block.name:  # The model may end its turn after any argument.
                assert found in [arguments, *([] if stop_string else ["{}", '{"a": "x"}'])]


def test_a_stop_string_that_closes_the_call_leaves_it_complete():
    text = formats.GLM47.render(CALLS[1:2]).removesuffix("</tool_call>")
    assert parse([text], layout_of(formats.GLM47), stop_string="</tool_call>").calls == CALLS[1:2]


@pytest.mark.parametrize("name", [n for n, fmt in FORMATS.items() if fmt is HERMES or not fmt.is_json])  # fmt: skip
def test_a_call_of_an_unknown_tool_does_not_hide_the_calls_after_it(name):
    fmt, unknown = FORMATS[name], ("unknown", "{}")
    text = fmt.render([unknown, CALLS[0], unknown, CALLS[1]])
    assert parse(list(text), layout_of(fmt)).calls == CALLS[:2]


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith("gpt-oss")])
def test_with_constrained_content_calls_are_only_where_the_grammar_has_them(name):
    fmt = FORMATS[name]
    layout = replace(layout_of(fmt, STARTED), has_constraint=True)
    calls = fmt.trigger * fmt.is_bare + fmt.render(CALLS[:2])
    content = json.dumps({"example": calls}, ensure_ascii=False).replace("\\n", "")
    assert parse(list(f"{calls}</think>{content}"), layout) == (calls, content, [])
    assert parse(list(f"Hm.</think>{calls}"), layout) == ("Hm.", "", CALLS[:2])


@each_format
def test_a_key_may_have_punctuation(fmt):
    arguments = {"@type": "a", "dc:sub-title": "b:c", "ids[]": [1], "x:y:z": {"a:b": None}}
    ((_, found),) = parse(list(fmt.render([("f", json.dumps(arguments))])), layout_of(fmt)).calls
    assert json.loads(found) == arguments


def test_text_after_an_array_is_not_lost_silently():
    layout = layout_of(QWEN3_CODER, tools=tool_config({"properties": {"a": {"type": "array"}}}))
    assert parse(list(qwen_call("[1], [2] ")), layout).calls == [("f", '{"a": [1],[2]}')]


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
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, "15", 15),
        ({"anyOf": [{"enum": ["auto"]}, {"type": "number"}]}, "0.50", 0.5),
        ({"type": "integer"}, "[see below]", "[see below]"),
        ({"type": "integer"}, '"7"', "7"),
        ({"type": "array"}, "[1, {'a': 2,},\n]", [1, {"a": 2}]),
        ({}, '"quoted"', '"quoted"'),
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


def test_a_value_that_only_a_pattern_describes_is_cast_by_it():
    tools = tool_config({"patternProperties": {"^a": {"type": "string"}}})
    assert parse([qwen_call("12")], layout_of(QWEN3_CODER, tools=tools)).calls == [("f", '{"a": "12"}')]  # fmt: skip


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
        (QWEN3_CODER, "<tool_call><function=f><parameter=a>\nx\n</parameter>\n</tool_call>", "", '{"a": "x"}'),
        (formats.MISTRAL, 'Sure.[TOOL_CALLS]f{"a": 1}', "Sure.", '{"a": 1}'),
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
    reasoning, layout = f"I write {fmt.trigger} or {fmt.trigger}标签.", layout_of(fmt, STARTED)
    assert parse(list(f"So {fmt.trigger}</think>No."), layout) == (f"So {fmt.trigger}", "No.", [])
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
