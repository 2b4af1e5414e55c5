"""Baton's own templates for DeepSeek V3.2, V4 and V4.1, which are published without one."""

import json

import pytest

from baton_router.api.body import JsonBody
from baton_router.api.openai.chat_messages import parse_chat_prompt, tool_call_dict
from baton_router.input.chat_template import (
    BUILT_IN_TEMPLATES,
    ChatTemplate,
    built_in_source,
    text_parts,
)
from baton_router.input.template_adapter import ChatTemplateAdapter
from baton_router.output.output_format import OutputLayout
from baton_router.output.reasoning import ReasoningState
from tests.router.output.parsing import parse, tool_config
from tests.router.small_tokenizers import byte_level, save_tokenizer

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "<é>", "parameters": SCHEMA}}
    for name in ("weather", "clock")
]
ARGUMENTS = json.dumps({"city": ' "Zürich"\n', "days": [1, 2.5, True, None], "items": {"a": "é"}})
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello", "reasoning_content": "Greet."}
CALLS = ANSWER | {
    "tool_calls": [tool_call_dict("a", "weather", ARGUMENTS), tool_call_dict("b", "clock", "{}")]
}
CUT_OFF = ANSWER | {"content": "", "tool_calls": [tool_call_dict("a", "weather", '{"city": "Os')]}
SNOW = {"role": "tool", "content": "snow", "tool_call_id": "a"}
NOON = {"role": "tool", "content": "noon", "tool_call_id": "b"}
CONVERSATIONS = [
    [USER],
    [SYSTEM],
    [ANSWER, USER],
    [USER, ANSWER],
    [SYSTEM, SYSTEM, USER, USER, ANSWER, ANSWER, USER],
    [{"role": "user", "content": text_parts("one", "two")}],
    [SYSTEM, USER, CALLS, SNOW, NOON],
    [USER, CALLS, NOON, SNOW, USER, CALLS, SNOW, NOON, ANSWER, USER],
    [USER, CUT_OFF, SNOW],
]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
CONTROLS = [{}, {"thinking": {"type": "disabled"}}, *({"reasoning_effort": e} for e in EFFORTS)]


def renderer(model_type):
    adapter = ChatTemplateAdapter(ChatTemplate(built_in_source(model_type), {}))
    return lambda **body: adapter.render(parse_chat_prompt(JsonBody(body, 0, {})))


each_encoder = pytest.mark.parametrize(
    ("model_type", "model", "encoding"),
    [
        ("deepseek_v4", "DeepSeek-V4-Pro", "DeepseekV4Encoding"),
        ("deepseek_v41", "DeepSeek-V4.1-Flash", "DeepseekV41Encoding"),
    ],
)


def encoder(model, encoding):
    recipe = pytest.importorskip("deepseek_recipe", reason="needs the group `test-data`")

    def encode(**body):
        request = recipe.ChatCompletionRequest({"model": model, **body})
        conversation = request.convert(recipe.ConversionOptions()).conversation
        return getattr(recipe, encoding)().render_conversation(conversation).prompt

    return encode


@each_encoder
def test_calls_that_deepseeks_encoder_writes_are_read_back(model_type, model, encoding):
    arguments = json.loads(ARGUMENTS) | {"version": "1.10", "none": "null", "empty": ""}
    calls = [("weather", json.dumps(arguments, ensure_ascii=False)), ("clock", "{}")]
    turn = ANSWER | {
        "tool_calls": [tool_call_dict(id, *c) for id, c in zip("ab", calls, strict=True)]
    }
    prompt = encoder(model, encoding)(messages=[USER, turn, SNOW, NOON], tools=TOOLS)
    text = prompt[prompt.index("Greet.") :].partition("<\N{FULLWIDTH VERTICAL LINE}end")[0]
    output_format = ChatTemplateAdapter(ChatTemplate(built_in_source(model_type), {})).output_format
    tools = tool_config(SCHEMA, ["weather", "clock"])
    layout = OutputLayout(output_format, ReasoningState.STARTED, tools)
    assert parse([text], layout) == parse(list(text), layout) == ("Greet.", "Hello", calls)
    for length in range(len(text)):
        _, content, found = parse([text[:length]], layout, is_cut_off=True)
        assert "Hello".startswith(content)
        assert all(dict(calls)[name].startswith(each) for name, each in found)


@each_encoder
def test_v4_is_rendered_as_deepseeks_encoder_renders_it(model_type, model, encoding):
    render, encode = renderer(model_type), encoder(model, encoding)
    # V4's encoder moves a late system message to the top, which Baton never does.
    late_system = [[USER, CALLS, SNOW, NOON, SYSTEM, ANSWER, SYSTEM, USER]]
    for messages in CONVERSATIONS + late_system * (model_type == "deepseek_v41"):
        for options in (each | tools for each in CONTROLS for tools in ({}, {"tools": TOOLS})):
            assert render(messages=messages, **options) == encode(messages=messages, **options)
    for options in CONTROLS:
        continued = render(messages=[USER, ANSWER], continue_final_message=True, **options)
        assert continued == encode(messages=[USER, ANSWER | {"prefix": True}], **options)


def test_v32_keeps_the_reasoning_of_the_current_turn():
    render, messages = renderer("deepseek_v32"), [SYSTEM, USER, ANSWER, USER, CUT_OFF, SNOW]
    expected = (
        "<|begin_of_sentence|>Be brief.<|User|>Hi<|Assistant|></think>Hello<|end_of_sentence|>"
        "<|User|>Hi<|Assistant|><think>Greet.</think>\n\n<|DSML|function+calls>\n"
        '<|DSML|invoke name="weather">\n'
        '<|DSML|parameter name="arguments" string="true">{"city": "Os</|DSML|parameter>\n'
        "</|DSML|invoke>\n</|DSML|function+calls><|end_of_sentence|>\n\n"
        "<function+results>\n<result>snow</result>\n</function+results>\n\n<think>"
    ).translate(str.maketrans("|_+", "\N{FULLWIDTH VERTICAL LINE}\N{LOWER ONE EIGHTH BLOCK}_"))
    assert render(messages=messages, thinking=True) == expected
    assert render(messages=messages) == expected.replace("<think>Greet.", "")[:-7] + "</think>"


@pytest.mark.parametrize("model_type", BUILT_IN_TEMPLATES)
def test_the_model_type_chooses_the_template_unless_the_checkpoint_has_one(tmp_path, model_type):
    save_tokenizer(tmp_path, byte_level())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert ChatTemplate.load(tmp_path).source == built_in_source(model_type)
    (tmp_path / "chat_template.jinja").write_text("own")
    assert ChatTemplate.load(tmp_path).source == "own"
