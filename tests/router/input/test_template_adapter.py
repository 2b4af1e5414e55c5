"""Tools and reasoning with small templates and tokenizers that imitate published ones."""

import re

import pytest

from baton_router.api.openai.chat_messages import tool_call_dict
from baton_router.input.chat_template import ChatTemplate
from baton_router.input.request import ChatPrompt
from baton_router.input.template_adapter import ChatTemplateAdapter
from baton_router.input.tools import ToolDefinition, make_tool_config
from baton_router.output.tool_call_formats import HERMES, LLAMA3

NUMBER = {"properties": {"a": {"type": "integer"}}}
TOOLS = [ToolDefinition(name, None, NUMBER, True, "tools") for name in ("get", "get_more")]
AUTO = make_tool_config(TOOLS, "auto", None, True)
CALLS = [("get", '{"a": 1}'), ("get_more", "{}")]
WRONG = [("get", '{"a": "one"}')]

EACH = "{% for m in messages %}RULE[{{ m.role }}]{{ m.content }}{% endfor %}"
ONE_CALL_A_TURN = '{# <|start_header_id|> "parameters" #}{{ tools }}' + EACH.replace(
    "RULE",
    "{% if m.tool_calls %}{% if m.tool_calls[1:] %}{{ raise_exception('one') }}{% endif %}"
    "{{ m.tool_calls[0].function | tojson }}{% endif %}",
)
TAKES_TURNS = EACH.replace(
    "RULE",
    "{% if m.role != 'system' and (m.role == 'user') == "
    "(not loop.first and loop.previtem.role == 'user') %}{{ raise_exception('turns') }}{% endif %}",
)
NO_SYSTEM = EACH.replace("RULE", "{% if m.role == 'system' %}{{ raise_exception('') }}{% endif %}")
LAST_SYSTEM = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
)


def chat_message(role, content):
    return {"role": role, "content": content}


def called(calls):
    return chat_message("assistant", "") | {
        "tool_calls": [tool_call_dict("1", *call) for call in calls]
    }


def render(template, *messages):
    return ChatTemplateAdapter(ChatTemplate(template, {})).render(
        ChatPrompt(messages, tool_config=AUTO)
    )


@pytest.mark.parametrize(
    ("template", "fmt"),
    [(ONE_CALL_A_TURN, LLAMA3), (TAKES_TURNS, HERMES), (NO_SYSTEM, HERMES)],
    ids=["as Llama 3", "as Gemma 3", "without a system role"],
)
def test_a_chat_goes_on_after_parallel_calls(template, fmt):
    results = chat_message("tool", "snow"), chat_message("tool", "noon")
    prompt = render(
        template, chat_message("user", "Hi"), called(CALLS), *results, chat_message("user", "Well?")
    )
    assert re.search(f"(?s)Hi.*{re.escape(fmt.render(CALLS))}.*snow.*noon.*Well", prompt)


def test_tools_are_described_to_a_template_that_keeps_one_system_message():
    assert "get_more" in render(
        LAST_SYSTEM, *(chat_message(r, "Hi") for r in ("system", "system", "user"))
    )


def test_a_past_call_without_arguments_is_written_as_json():
    assert HERMES.render([("get", "{}")]) in render(
        NO_SYSTEM, chat_message("user", "Hi"), called([("get", "")])
    )
