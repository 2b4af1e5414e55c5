"""The published chat templates that the `trl` package collects, against transformers."""

import json
import random
import re
from copy import deepcopy
from functools import cache, reduce
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
from transformers import TokenizersBackend

from baton_router.errors import RequestError
from baton_router.input.chat_template import (
    BUILT_IN_TEMPLATES,
    ChatTemplate,
    built_in_source,
    text_parts,
)
from baton_router.input.request import ChatPrompt
from baton_router.input.template_adapter import ChatTemplateAdapter
from baton_router.input.tools import ToolDefinition, make_tool_config
from tests.router.input.conversations import TOOLS, conversation, render, texts_of
from tests.router.small_tokenizers import byte_level

if (TRL := find_spec("trl")) is None:
    pytest.skip("needs the dependency group `test-data`", allow_module_level=True)

FOLDER = Path(TRL.origin).with_name("chat_templates")
SOURCES = {
    path.stem: path.read_text()
    for path in sorted(FOLDER.glob("*.jinja"))
    if "training" not in path.stem
} | {f"built_in_{name}": built_in_source(name) for name in BUILT_IN_TEMPLATES}
QUICK = {
    *("deepseekv3", "gemma3", "gemma4_v10", "glm5", "gptoss", "llama3_1", "mistral_nemo"),
    *("qwen3", "qwen3_5_think", "smolvlm"),
}
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in SOURCES]
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
REFERENCE = TokenizersBackend(tokenizer_object=byte_level(), **SPECIAL_TOKENS)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOL = ToolDefinition("weather", "Tells the <weather> & more", SCHEMA, False, "tools")


def chat_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def conversations(content, arguments):
    """Yields messages and whether they come with tools. `content` makes each message's content."""
    system, user = chat_message("system", content("system")), chat_message("user", content("user"))
    answer = chat_message("assistant", content("assistant"), reasoning_content="Let me think.")
    function = {"name": "weather", "arguments": arguments}
    call = {"id": "call12345", "type": "function", "function": function}
    calling = chat_message(
        "assistant", content("calling"), tool_calls=[call], reasoning_content="Ask."
    )
    result = chat_message("tool", content("tool"), tool_call_id=call["id"])
    yield [user], False
    yield [system, user, answer, chat_message("user", content("second"))], False
    yield [system, user], True
    yield [system, user, calling, result], True


def rendered(function, *arguments, **options):
    """Returns None if the template refuses the conversation."""
    try:
        return function(*arguments, **options)
    except Exception:
        return None


@cache
def load(name):
    return ChatTemplateAdapter(ChatTemplate(SOURCES[name], SPECIAL_TOKENS))


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def adapter(name):
    return load(name)


@pytest.fixture
def template(name):
    if name.startswith("built_in"):
        pytest.skip("transformers cannot render Baton's own templates")
    return load(name).template


def test_a_chat_is_rendered_as_transformers_renders_it(template):
    compared = 0
    for messages, has_tools in conversations("<{}> says 한글".format, {"city": "Zürich"}):
        variables = {"tools": [TOOL.for_template()] if has_tools else None}
        variables |= {"add_generation_prompt": True}
        # Where a template shows only lists, a caller of transformers has to pass lists too.
        given = [template.content_format.adapt(message) for message in messages]
        options = {"chat_template": template.source, "tokenize": False, **variables}
        expected = rendered(REFERENCE.apply_chat_template, given, **options)
        assert rendered(template.render, messages, variables) == expected
        as_strings = rendered(REFERENCE.apply_chat_template, messages, **options)
        if as_strings and all(message["content"] in as_strings for message in messages):
            assert expected == as_strings
        compared += expected is not None
    assert compared


def test_text_parts_are_shown_wherever_a_string_is_and_never_as_a_printed_list(adapter):
    tool_config = make_tool_config([TOOL], "required", None, True)
    strings = conversations("{0}_one {0}_two".format, '{"city": "Oslo"}')
    parts = conversations(lambda name: text_parts(f"{name}_one", f"{name}_two"), '{"city": "Oslo"}')
    for (plain, has_tools), (listed, _) in zip(strings, parts, strict=True):
        expected = adapter.render(ChatPrompt(plain, tool_config=tool_config if has_tools else None))
        found = adapter.render(ChatPrompt(listed, tool_config=tool_config if has_tools else None))
        assert "user_one" in expected
        for word in " ".join(message["content"] for message in plain).split():
            assert (word in found) == (word in expected), word
        assert "'text'" not in found
        assert '"text"' not in found or '"text"' in expected


def in_transformers(template, messages, **options):
    """Returns transformers' prompt, with the calls in the first form in which it loses nothing."""
    options |= {"chat_template": template.source, "tokenize": False}
    words = texts_of(messages) + ["<a> & é"] * bool(options.get("tools"))
    for parse, no_text in product((json.loads, str), ("", None)):
        given = deepcopy(messages)
        for message in given:
            message["content"] = no_text if message["content"] is None else message["content"]
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = parse(call["function"]["arguments"])
        given = [template.content_format.adapt(message) for message in given]
        text = rendered(REFERENCE.apply_chat_template, given, **options)
        if text and all(word in text for word in words) and "{'city'" not in text:
            return text
    return None


# See conversations.py for the notation.
USUAL = [
    *("u", "su", "suAu", "uct", "suCt", "suXt", "suPtt", "uxtau", "uCtAu", "uCtCt", "uPttPttAu"),
    *("s", "ssu", "uu", "au", "sau", "uaau", "ua", "u0", "ua0u", "s0u", "uct0", "uCtu"),
]


def test_a_conversation_that_transformers_renders_in_full_is_rendered_the_same(adapter, template):
    compared = 0
    for shape, tools in product(USUAL, (None, TOOLS)):
        messages = conversation(shape)
        if expected := in_transformers(template, messages, tools=tools, add_generation_prompt=True):
            assert render(adapter, messages, tools=tools) == expected, shape
            compared += 1
    assert compared >= 4


def test_a_final_message_is_continued_as_in_transformers(adapter, template):
    for shape, ending in product(("ua", "suAuA"), ("", " ", "\n")):
        messages = conversation(shape)
        messages[-1]["content"] += ending
        found = render(adapter, messages, continue_final_message=True)
        assert found.rstrip().endswith(messages[-1]["content"].rstrip())
        assert in_transformers(template, messages, continue_final_message=True) in (found, None)


def test_any_conversation_is_rendered_and_no_text_is_lost(adapter):
    pieces = [*"sduuaAct", "Ct", "Ptt", "Xt", "mt", "pt", "u0", "a0", "s0", "Cst"]
    choices = random.Random(0).choices
    shapes = ["".join(choices(pieces, k=1 + number % 6)) for number in range(60)]
    for shape, tools in product(USUAL + shapes, (None, TOOLS)):
        messages = conversation(shape, id_format="call_{:024}{}")
        prompt = render(adapter, messages, tools=tools)
        assert [word for word in texts_of(messages) if word not in prompt] == [], shape


EVERYDAY_PROPERTIES = [
    {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"oneOf": [{"type": "integer"}, {"type": "object"}], "default": 1},
    {"$ref": "#/$defs/place"},
    {"type": ["string", "null"], "enum": ["a", None], "default": None},
    {"type": "integer", "enum": [1, 2], "default": 2, "description": None},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": [{"type": "string"}, {}]},
    {"type": "object", "additionalProperties": {"type": "array"}},
    {"type": "object", "properties": {"items": {}, "type": True}},
    {},
    True,
]


def test_any_tool_is_described(adapter):
    functions = [{}, {"parameters": {}}, {"parameters": {"type": "object"}}]
    for schema in EVERYDAY_PROPERTIES:
        parameters = {"properties": {"items": schema, "text1x": {}}, "$defs": {"place": {}}}
        functions.append({"parameters": parameters})
    for function in functions:
        tools = [{"type": "function", "function": {"name": "text2x", **function}}]
        prompt = render(adapter, "u", tools=tools)
        assert all(word in prompt for word in texts_of(tools)), function


def keeps_prefix(adapter, earlier, added, **fields):
    """Whether the prompt is unchanged up to the last text that the earlier conversation has."""
    before, after = (render(adapter, shape, **fields) for shape in (earlier, earlier + added))
    end = max(before.rindex(word) + len(word) for word in texts_of(conversation(earlier)))
    return after.startswith(before[:end])


# These templates write the tools or the system message beside the last user message.
MOVES_TO_LAST_USER = {"mistral_7b_v0_3", "mistral_nemo"}
# These keep only the last assistant message's reasoning, unless a variable says otherwise.
KEEPS_LAST_REASONING = {"lfm2_2_5_v4", "lfm2_2_5_vl_v2"}
# These have no variable that keeps the reasoning from before the last user message.
ALWAYS_DROPS_REASONING = {
    *("gemma4", "gemma4_v3", "gemma4_v4", "gemma4_v7", "gemma4_v8", "gemma4_v9", "glm4moe"),
    *("gptoss", "minicpmv4_7", "qwen3", "qwen3_v2", "qwen3_5_nothink", "qwen3_5_think"),
    *("qwen3_instruct_2507_v2", "qwen3_thinking_2507"),
}


def test_a_tool_loop_and_late_system_messages_keep_the_earlier_prompt(name, adapter):
    steps = ["su", "s", "Ct", "s", "Ptt", "d", "mt", "Ct", "ss"]
    if name not in MOVES_TO_LAST_USER:  # There, a result after text has to be a user's message.
        steps += ["Xt", "Xt"]
    kwargs = {"keep_past_thinking": True} if name in KEEPS_LAST_REASONING else {}
    fields = {"tools": TOOLS, "chat_template_kwargs": kwargs}
    for count in range(1, len(steps)):
        assert keeps_prefix(adapter, "".join(steps[:count]), steps[count], **fields), count
    assert keeps_prefix(adapter, "uu", "s", **fields)


def test_a_system_message_after_an_answer_keeps_the_reasoning_that_the_answer_keeps(adapter):
    thoughts = [
        "thought1x" in render(adapter, shape, tools=TOOLS) for shape in ("uCtA", "uCtAs", "uCtAsA")
    ]
    assert len(set(thoughts)) == 1


def test_a_new_user_message_keeps_the_earlier_prompt(name, adapter):
    assert keeps_prefix(adapter, "su", "Asu", tools=TOOLS) == (name not in MOVES_TO_LAST_USER)
    kwargs = {"preserve_thinking": True, "clear_thinking": False, "drop_thinking": False}
    kwargs |= {"truncate_history_thinking": False, "keep_past_thinking": True}
    is_kept = keeps_prefix(adapter, "suCt", "Au", tools=TOOLS, chat_template_kwargs=kwargs)
    assert is_kept == (name not in MOVES_TO_LAST_USER | ALWAYS_DROPS_REASONING)


def test_gpt_oss_gets_each_parallel_call_with_its_own_result():
    prompt = render(load("gptoss"), "uPtt", tools=TOOLS)
    assert re.search(
        r"thought1x.*weatherx.*\.weather to.*text2x.*clockx.*\.clock to.*text3x", prompt
    )


def test_mistral_gets_ids_of_nine_characters_that_pair_calls_with_results():
    messages = conversation("upttct", id_format="call_{:024}{}")
    prompt = render(load("mistral_nemo"), messages, tools=TOOLS)
    ids = re.findall(r'"id": "([A-Za-z0-9]{9})"', prompt)
    assert len(set(ids)) == 3
    assert re.findall(r'"call_id": "(\w+)"', prompt) == ids


def test_a_document_that_is_nested_too_deeply_is_refused():
    document = reduce(lambda inner, _: {"a": inner}, range(2000), {})
    with pytest.raises(RequestError, match="nested too deeply"):
        load("qwen3").render(ChatPrompt(conversation("u"), documents=[document]))


def test_kimi_gets_ids_that_name_the_function():
    source = (
        "{% for m in messages %}{{ m.tool_call_id }} {{ m.content }} {% for c in m.tool_calls %}"
        "{{ c.id }} <|tool_call_argument_begin|>{{ c.function.arguments }}{% endfor %}{% endfor %}"
    )
    prompt = render(ChatTemplateAdapter(ChatTemplate(source, {})), "upttct")
    ids = ["weather:0", "clock:1"] * 2 + ["weather:2"] * 2
    assert re.findall(r"functions\.(\S+)", prompt) == ids
