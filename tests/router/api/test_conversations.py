"""The conversations that agents send, through a router whose template is as strict as Qwen3.5's."""

import logging

import pytest

from baton_router.api.openai.chat_messages import tool_call_dict
from baton_router.input.chat_template import text_parts
from tests.router.input.conversations import TOOLS
from tests.router.scripted import expect_error, serving

CHAT = "/v1/chat/completions"
TEMPLATE = (
    "{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('not first') }}{% endif %}"
    "[{{ m.role }}]{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}"
    "{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
BILLING = "x-anthropic-billing-header: cch=1a2b3;"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, **fields):
    return said("assistant", None, tool_calls=[tool_call_dict("1", "clock", arguments)], **fields)


HI, BRIEF, NOON = said("user", "Hi"), said("system", "Be brief."), said("tool", "noon")
THINKING_PART = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
REMINDER = "<system-reminder>\nBe brief.\n</system-reminder>"
# Each case has the messages, the request's other fields, and the prompt before its last turn.
CASES = [
    ([BRIEF, said("developer", "Be kind."), HI], {}, "[system]Be brief.\n\nBe kind.[user]Hi"),
    (
        [HI, said("assistant", "Yes"), BRIEF, HI],
        {},
        f"[user]Hi[assistant]Yes[user]{REMINDER}\n\nHi",
    ),
    (
        [HI, calling({"zone": "é"}, reasoning="Hm."), BRIEF, NOON],
        {},
        f"[user]Hi[assistant]<think>Hm.</think><tool_call>clock zone=é[tool]noon\n{REMINDER}",
    ),
    (
        [HI, calling('{"zone": "U'), said("tool", None)],
        {},
        '[user]Hi[assistant]<tool_call>clock arguments={"zone": "U[tool]',
    ),
    (
        [said("assistant", [THINKING_PART, {"type": "refusal", "refusal": "No."}]), HI],
        {},
        "[assistant]<think>Hm.</think>No.[user]Hi",
    ),
    ([HI, said("assistant", None, refusal="No."), HI], {}, "[user]Hi[assistant]No.[user]Hi"),
    ([said("system", BILLING), HI], {}, "[user]Hi"),
    ([said("system", text_parts(BILLING, "Be brief.")), HI], {}, "[system]Be brief.[user]Hi"),
    ([said("system", f"{BILLING}\n\nBe brief."), HI], {}, "[system]Be brief.[user]Hi"),
    ([HI], {"tools": TOOLS, "tool_choice": "none"}, "[user]Hi"),
    (
        [HI, calling(""), NOON],
        {"tools": TOOLS, "tool_choice": "none"},
        "[tool weather][tool clock][user]Hi[assistant]<tool_call>clock[tool]noon",
    ),
    (
        [HI],
        {"documents": [{"title": "é", "text": "Snow"}]},
        '[system]You can use these documents:\n{"title": "é", "text": "Snow"}[user]Hi',
    ),
]


async def check_prompt(router, expected, **body):
    await router.post(CHAT, max_tokens=1, **body)
    assert router.worker.prompt == router.encode(expected), expected
    assert (await router.post("/tokenize", **body))["tokens"] == router.worker.prompt


async def test_a_chat_and_tokenize_take_what_agents_send(tmp_path):
    async with serving(tmp_path, template=TEMPLATE) as router:
        await router.join()
        for messages, fields, prompt in CASES:
            await check_prompt(router, prompt + "[assistant]", messages=messages, **fields)
        prefilled = {"messages": [HI, said("assistant", "It is ")], "continue_final_message": True}
        await check_prompt(router, "[user]Hi[assistant]It is ", **prefilled)
        for bad in {"add_generation_prompt": True}, {"messages": [HI, calling("{}")]}:
            error = await expect_error(router.send(CHAT, **prefilled | bad))
            assert error["param"] == "continue_final_message"


async def test_the_default_kwargs_apply_unless_a_request_says_otherwise(tmp_path):
    defaults = '{"enable_thinking": false}'
    async with serving(
        tmp_path, template=TEMPLATE, default_chat_template_kwargs=defaults
    ) as router:
        await router.join()
        await check_prompt(router, "[user]Hi[assistant]<think></think>", messages=[HI])
        await check_prompt(router, "[user]Hi[assistant]", messages=[HI], reasoning_effort="low")


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('Give a persona') }}", "cannot chat"),
        ("{{ tools }}{{ messages }}", "tool-call format is not supported"),
        (TEMPLATE, None),
    ],
)
async def test_start_up_warns_of_what_the_model_cannot_do(tmp_path, caplog, template, warning):
    async with serving(tmp_path, template=template):
        warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert [warning in each for each in warnings] == [True] * bool(warning)
