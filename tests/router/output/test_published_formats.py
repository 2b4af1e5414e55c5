"""A call that a published chat template writes is read back, and its grammar allows it."""

import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_router.input.chat_template import ChatTemplate
from baton_router.input.template_adapter import ChatTemplateAdapter
from baton_router.output.output_format import OutputLayout
from baton_router.output.reasoning import ReasoningState
from baton_router.output.tool_call_formats import find_format
from tests.router.input.grammar.output_model import Model
from tests.router.input.test_published_templates import FOLDER, REFERENCE, SPECIAL_TOKENS
from tests.router.output.parsing import parse, tool_config

# The templates whose names begin with a key write calls for that parser. The first match counts.
PARSERS = {
    ("deepseekv4_1",): "deepseekv41",
    ("deepseekv3_v3", "qwen2_5_vl", "llama3_1_v2"): None,
    ("deepseekv3_v5", "deepseekv3_v6"): "deepseekv31",
    ("deepseekv3",): "deepseekv3",
    ("gemma4", "diffusion_gemma"): "gemma4",
    ("glm4_7", "glm5", "laguna_v3", "laguna_v4"): "glm47",
    ("glm4moe", "laguna"): "glm45",
    ("gptoss",): "gpt-oss",
    ("llama3_1", "llama3_2"): "llama3",
    ("mistral_7b", "mistral_large", "mistral_medium", "mistral_nemo"): "mistral",
    (
        "qwen3_coder",
        "qwen3_5",
        "qwen3_6",
        "qwen3_8",
        "nemotron",
        "lfm3",
        "minicpmv4",
    ): "qwen3_coder",
    ("qwen2_5", "qwen3"): "qwen",
}
QUICK = {"deepseekv4_1_flash", "gemma4", "glm5", "gptoss", "mistral_nemo", "qwen3_5_think"}
QUICK |= {"qwen3_coder_v2"}
ALL = {
    path.stem: next(
        (parser for starts, parser in PARSERS.items() if path.stem.startswith(starts)), None
    )
    for path in sorted(FOLDER.glob("*.jinja"))
    if "training" not in path.stem
}
each_template = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
        for name in ALL
        if ALL[name]
    ],
)
TURN_ENDS = "<|im_end|>", "<|eot_id|>", "</s>", "<turn|>", "</assistant>", "<\uff5cend\u2581of"
TYPES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}

words = st.text("abcXY_", min_size=1, max_size=4)
texts = st.text(max_size=8) | st.lists(
    st.sampled_from([*" \n\t\"'\\<>{}é", "</", "1.10", "None"])
).map("".join)
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    scalars | texts, lambda each: st.lists(each) | st.dictionaries(words, each), max_leaves=4
)


@cache
def adapter_of(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    return ChatTemplateAdapter(ChatTemplate(source, SPECIAL_TOKENS))


def tools_for(arguments, mode):
    properties = {key: {"type": TYPES.get(type(each), "number")} for key, each in arguments.items()}
    return tool_config({"properties": properties}, ["run"], mode)


def written(name, arguments, count=1):
    """Returns the text of the calls as transformers renders them, up to the end of the turn."""
    function = {"name": "run", "arguments": arguments}
    calls = [{"id": f"call0000{n}", "type": "function", "function": function} for n in range(count)]
    messages = [
        {"role": "user", "content": "Go!"},
        {"role": "assistant", "content": "", "tool_calls": calls},
    ]
    options = {"chat_template": adapter_of(name).template.source, "tokenize": False}
    try:
        text = REFERENCE.apply_chat_template(messages, **options)
    except TypeError:  # Some of DeepSeek's take arguments only as a string.
        function["arguments"] = json.dumps(arguments, ensure_ascii=False)
        text = REFERENCE.apply_chat_template(messages, **options)
    fmt, text = adapter_of(name).output_format.tool_calls, text.partition("Go!")[2]
    start = text.index(" to=" if ALL[name] == "gpt-oss" else "{" if fmt.is_bare else fmt.trigger)
    end = max(text.rfind(each) for each in TURN_ENDS)
    return text[start : end if end > start else None]


def layout_for(name, tools):
    is_harmony = ALL[name] == "gpt-oss"
    state = ReasoningState.MAY_START if is_harmony else ReasoningState.OFF
    return OutputLayout(adapter_of(name).output_format, state, tools)


def test_the_format_is_chosen_from_the_template():
    for name, parser in ALL.items():
        found = find_format((FOLDER / f"{name}.jinja").read_text())
        # These describe a format in which they never render a call.
        if not name.startswith(("smollm3", "deepseek_r1", "deepseekv3_v3")):
            assert (found and found[0]) == parser, name


@each_template
@settings(max_examples=40, deadline=None, database=None)
@given(st.dictionaries(words, values, max_size=4), st.data())
def test_a_call_is_read_back_at_any_chunking_and_cut_off(name, arguments, data):
    count = 1 if ALL[name] in ("llama3", "gpt-oss") else 2
    text, layout = written(name, arguments, count), layout_for(name, tools_for(arguments, "auto"))
    whole = parse([text], layout)
    assert whole[:2] == ("", "")
    expected = json.dumps(arguments, sort_keys=True)
    found = [(name, json.dumps(json.loads(each), sort_keys=True)) for name, each in whole.calls]
    assert found == [("run", expected)] * count
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20)))
    assert parse([text[a:b] for a, b in pairwise([0, *cuts, len(text)])], layout) == whole
    assert parse(list(text), layout) == whole
    for length in cuts:
        reasoning, content, calls = parse([text[:length]], layout, is_cut_off=True)
        assert not reasoning + content
        assert all(whole.calls[0][1].startswith(each) for _, each in calls)


@each_template
def test_the_grammar_allows_a_call_as_the_template_writes_it(name, tmp_path):
    fmt = adapter_of(name).output_format.tool_calls
    model = Model(tmp_path, fmt, "special")
    # This template prints an object as Python does, although its prompt asks for JSON.
    nested = {} if name == "qwen3_coder_v2" else {"e": {"k": ["v", 1]}}
    for arguments in {}, {"a": ' x\n"y"', "b": 1.5, "c": True, "d": None, **nested}:
        model.bind_layout(layout_for(name, tools_for(arguments, "required")))
        text = written(name, arguments).rstrip().removesuffix(fmt.stop_token)
        assert model.allows(text), text
