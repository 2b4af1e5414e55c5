"""The prompts and options that requests to `/v1/messages` give the workers."""

import json

import pytest

from baton_router.api.body import IGNORED_HEADER
from tests.router.anthropic_client import (
    CITY,
    CLOCK,
    COUNT_TOKENS,
    KEY,
    MESSAGES,
    WEATHER,
    call_text,
    serving_messages,
)
from tests.router.scripted import CHAT, HELLO

MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Åre"}}
CALL_TEXT = call_text("weather", '{"city": "Åre"}')
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}


@pytest.fixture
async def api(tmp_path):
    async with serving_messages(tmp_path) as api:
        yield api


def text(value, **extra):
    return {"type": "text", "text": value, **extra}


def result(content, **extra):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **extra}


def turn(role, *blocks, **extra):
    return {"role": role, "content": list(blocks), **extra}


def after_call(*blocks):
    return [*HELLO, turn("assistant", CALL), turn("user", *blocks)]


async def test_a_conversation_has_the_tokens_that_it_has_as_a_chat_completion(api):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "of another server"}
    redacted = {"type": "redacted_thinking", "data": "abc"}
    messages = [
        turn("user", text("Hi"), text("there")),
        turn("assistant", redacted, thinking, text("Wait."), CALL),
        turn("user", text("Thanks"), result([text("Rain")])),
    ]
    prompt = await api.render(system="Be brief.", messages=messages, tools=[WEATHER])
    assert prompt.endswith(
        f"[system]Be brief.[end][user]Hi\nthere[end][assistant]<think>Hm.</think>Wait.{CALL_TEXT}"
        "[end][tool]Rain[end][user]Thanks[end][assistant]"
    )
    call = {"id": "toolu_1", "function": {"name": "weather", "arguments": '{"city": "Åre"}'}}
    function = {"name": "weather", "description": "Looks outside.", "parameters": CITY}
    chat = [
        {"role": "system", "content": "Be brief."},
        messages[0],
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "Rain", "tool_call_id": "toolu_1"},
        {"role": "user", "content": "Thanks"},
    ]
    body = {"messages": chat, "tools": [{"type": "function", "function": function}]}
    async with api.router.http.post(CHAT, json=body, headers={"x-api-key": KEY}) as response:
        assert (response.status, api.prompt) == (200, prompt)


async def test_cache_marks_billing_lines_and_the_form_of_a_text_change_no_token(api):
    billing = "x-anthropic-billing-header: cc_version=2.1; cch=0a1b2;"
    plain = await api.render(system="Be brief.", messages=after_call(result("Rain")), tools=[CLOCK])
    marked = [
        turn("user", text("Hi", **MARK)),
        turn("assistant", text(""), CALL | MARK),
        turn("user", result([text("Rain", **MARK)], is_error=False, **MARK)),
        {"role": "system", "content": billing},
    ]
    for system in ([text(billing), text("Be brief.", **MARK)], f"{billing}\n\nBe brief."):
        assert (
            await api.render(system=system, messages=marked, tools=[CLOCK | MARK], **MARK) == plain
        )
    assert await api.render(system=[text(billing)]) == await api.render()
    assert billing in await api.render(messages=[turn("user", text(billing))])


async def test_each_turn_of_a_coding_agent_extends_the_prompt_and_has_no_ignored_field(api):
    schema = CITY | {
        "additionalProperties": False,
        "$schema": "http://json-schema.org/draft-07/schema#",
    }
    fields = {
        "max_tokens": 32000,
        "stream": True,
        "temperature": 1,
        "tools": [WEATHER | {"input_schema": schema, "eager_input_streaming": True}],
        "metadata": {"user_id": json.dumps({"session_id": "a"})},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "service_tier": "auto",
    }
    history, previous = [turn("user", text("<system-reminder>a</system-reminder>"), text("Hi"))], ""
    for index in range(3):
        system = [text(f"x-anthropic-billing-header: cch={index};"), text("You code.", **MARK)]
        async with api.send(
            f"{MESSAGES}?beta=true", system=system, messages=history, **fields
        ) as r:
            assert b"event: message_stop" in await r.read()
            assert IGNORED_HEADER not in r.headers
        assert api.prompt.startswith(previous)
        previous = api.prompt
        history += [*after_call(result("Rain"))[1:], turn("system", text(f"Reminder {index}"))]
    assert previous.index("Rain") < previous.index("Reminder 0") < previous.rindex("Rain")


async def test_messages_of_one_role_combine_and_a_last_assistant_message_is_continued(api):
    split = [*HELLO, *HELLO, turn("assistant", text("Wait.")), turn("assistant", CALL)]
    joined = [turn("user", text("Hi"), text("Hi")), turn("assistant", text("Wait."), CALL)]
    results = [turn("user", text("And?")), turn("user", result("Rain"))]
    assert await api.render(messages=split + results) == await api.render(
        messages=[*joined, turn("user", result("Rain"), text("And?"))]
    )
    assert await api.render(messages=[*HELLO, turn("assistant")]) == await api.render()
    message = await api.create(messages=[*HELLO, {"role": "assistant", "content": "I say: "}])
    assert api.prompt == "[user]Hi[end][assistant]I say: "
    assert message["content"] == [text("Hello")]


async def test_errors_documents_and_server_tools_in_a_history_become_text(api):
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    document = {"type": "document", "source": source, "title": "T"}
    found = {"type": "search_result", "source": "wiki", "title": "U", "content": [text("Hit")]}
    prompt = await api.render(messages=after_call(result("No", is_error=True), document, found))
    assert prompt.endswith(
        "[tool]Error: No[end][user]<document>\n<title>T</title>\nBody\n</document>\n<search_result>"
        "\n<title>U</title>\n<source>wiki</source>\nHit\n</search_result>[end][assistant]"
    )
    page = {"type": "web_search_result", "title": "V", "encrypted_content": "xyz"}
    fetched = {"type": "web_fetch_result", "url": "", "content": document}
    blocks = [
        CALL | {"type": "server_tool_use"},
        result([page], type="web_search_tool_result"),
        result(fetched, type="web_fetch_tool_result"),
        text("Rain.", citations=[]),
    ]
    assert await api.render(messages=[*HELLO, turn("assistant", *blocks), *HELLO]) == (
        f"[user]Hi[end][assistant]{CALL_TEXT}[end][tool]"
        '{"type": "web_search_result", "title": "V"}'
        "[end][tool]<document>\n<title>T</title>\nBody\n</document>[end][assistant]Rain.[end]"
        "[user]Hi[end][assistant]"
    )


async def test_a_deferred_tool_is_described_where_it_is_loaded_and_can_then_be_called(api):
    before = await api.render(tools=[WEATHER])
    tools = [WEATHER, CLOCK | {"defer_loading": True}]
    reference = {"type": "tool_reference", "tool_name": "clock"}
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "clock"}}
    inline = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CLOCK}}
    api.say(call_text("clock", "{}"))
    for offered, messages in [
        (tools, after_call(result([reference, reference]))),
        (tools, [*after_call(result("")), turn("system", addition)]),
        ([WEATHER], [*after_call(result("")), turn("system", inline)]),
    ]:
        message = await api.create(tools=offered, messages=messages)
        assert (message["stop_reason"], message["content"][0]["name"]) == ("tool_use", "clock")
        assert api.prompt.startswith(before)
        assert api.prompt.count('{"name": "clock", "description"') == 1
    removed = [*HELLO, turn("system", addition | {"type": "tool_removal"})]
    choice = {"type": "tool", "name": "clock"}
    error = await api.error(tools=tools, messages=removed, tool_choice=choice)
    assert "`tool_choice.name`" in error["message"]
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert '[offer]{"name": "clock"' in await api.render(tools=[search, *tools])


async def test_a_system_message_can_expire_and_can_set_the_effort(api):
    note = turn("system", text("Hurry."), clear_at="next_user_message")
    assert "Hurry." in await api.render(messages=[*HELLO, note])
    assert "Hurry." not in await api.render(messages=[*HELLO, note, turn("assistant"), *HELLO])
    messages = [*HELLO, {"role": "system", "output_config": {"effort": "low"}}]
    assert (await api.render(messages=messages, output_config={"effort": "high"})).endswith("(low)")


async def test_server_tools_and_context_edits_are_left_out_and_named(api):
    plain = await api.render(tools=[WEATHER])
    edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    tools = [SEARCH, WEATHER, {"type": "bash\r\n"}]
    async with api.send(tools=tools, context_management=edits) as response:
        assert response.headers[IGNORED_HEADER] == "context_management"
        assert response.headers["X-Baton-Ignored-Tools"] == "web_search_20250305, bash??"
    assert api.prompt == plain


async def test_tool_choice_and_strict_are_the_grammars_of_a_chat_completion(api):
    function = {"name": "weather", "description": "Looks outside.", "parameters": CITY}
    named = {"type": "function", "function": {"name": "weather"}}
    single = {"type": "auto", "disable_parallel_tool_use": True}
    submits, sources = api.router.worker.submits, set()
    api.say(CALL_TEXT)
    for strict, choice, chat in [
        (False, {"type": "auto"}, {}),
        (False, {"type": "none"}, {"tool_choice": "none"}),
        (False, {"type": "any"}, {"tool_choice": "required"}),
        (False, {"type": "tool", "name": "weather"}, {"tool_choice": named}),
        (False, single, {"parallel_tool_calls": False}),
        (True, {"type": "auto"}, {}),
    ]:
        await api.create(tools=[WEATHER | {"strict": strict}], tool_choice=choice, max_tokens=1)
        tools = [{"type": "function", "function": function | {"strict": strict}}]
        body = {"messages": HELLO, "tools": tools, "max_tokens": 1, **chat}
        async with api.router.http.post(CHAT, json=body, headers={"x-api-key": KEY}) as response:
            assert response.status == 200
        assert submits[-2].tokens == submits[-1].tokens
        assert submits[-2].grammar.source == submits[-1].grammar.source
        sources.add(submits[-1].grammar.source)
    assert len(sources) == 5  # Only the first two have no grammar.


async def test_forbidding_calls_in_a_tool_loop_changes_no_token(api):
    fields = {"tools": [WEATHER], "messages": after_call(result("Rain"))}
    assert await api.render(**fields, tool_choice={"type": "none"}) == await api.render(**fields)


async def test_thinking_and_effort_reach_the_template(api):
    assert (await api.render()).endswith("[assistant]")
    for kind in ("disabled", "between_tools"):
        assert (await api.render(thinking={"type": kind})).endswith("<think></think>")
    assert (await api.render(output_config={"effort": "high"})).endswith("(high)")
    assert (await api.render(chat_template_kwargs={"mood": "!"})).endswith("!")


async def test_sampling_options_reach_the_worker(api):
    options = {"temperature": 0.5, "top_p": 0.25, "top_k": 3, "seed": 7, "min_p": 0.125}
    await api.create(**options, priority=2, cache_salt="pepper", max_tokens=77)
    submit = api.router.worker.submits[-1]
    assert {name: getattr(submit.sampling, name) for name in options} == options
    assert (submit.priority, submit.max_tokens) == (2, 77)
    assert submit.cache_salt.endswith("pepper")


async def test_a_bad_request_names_its_field(api):
    for fields, expected in [
        (
            {"messages": [turn("user", IMAGE)]},
            "Images are not supported, and `messages[0].content[0]`",
        ),
        ({"messages": after_call(result([IMAGE]))}, "`messages[2].content[0].content[0]`"),
        ({"messages": [turn("user", PDF)]}, "PDFs"),
        ({"messages": []}, "`messages`"),
        ({"messages": [turn("assistant")]}, "`messages`"),
        ({"messages": [1]}, "`messages[0]`"),
        ({"messages": [{"role": "user"}]}, "`messages[0].content`"),
        ({"messages": [turn("tool", text("a"))]}, "`messages[0].role`"),
        ({"messages": [turn("user", "a")]}, "`messages[0].content[0]`"),
        ({"messages": [turn("user", {"type": []})]}, "`messages[0].content[0]`"),
        ({"messages": [turn("user", text(1))]}, "`messages[0].content[0].text`"),
        ({"messages": [turn("user", CALL)]}, "'tool_use'"),
        ({"messages": [*HELLO, turn("assistant", CALL)]}, "`messages[1]` has a `tool_use`"),
        ({"messages": [turn("assistant", CALL | {"input": "a"})]}, "content[0].input`"),
        ({"system": [IMAGE]}, "`system[0]`"),
        ({"tools": [{"name": "a"}]}, "`tools[0].input_schema`"),
        ({"tools": [CLOCK, CLOCK]}, "`tools[1].name`"),
        ({"tools": [CLOCK | {"input_schema": {"type": "array"}}]}, "`tools[0].input_schema`"),
        (
            {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "server tools",
        ),
        ({"tool_choice": {"type": "required"}}, "`tool_choice.type`"),
        ({"tool_choice": {"type": "any"}}, "`tool_choice`"),
        ({"thinking": {"type": "on"}}, "`thinking.type`"),
        ({"thinking": {"type": "adaptive", "display": []}}, "`thinking.display`"),
        ({"output_config": {"effort": "low"}, "reasoning_effort": "high"}, "contradicts"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "`output_config.format.schema`"),
        ({"compaction": {"type": "summarize"}}, "`compaction`"),
    ]:
        for path in (MESSAGES, COUNT_TOKENS):
            error = await api.error(path=path, **fields)
            assert error["type"] == "invalid_request_error"
            assert expected in error["message"]
    for name, value in [
        ("max_tokens", None),
        ("max_tokens", -1),
        ("min_tokens", 501),
        ("n", 2),
        ("stop_sequences", [""]),
        ("temperature", -1),
        ("bad_words", ["a"]),
    ]:
        assert f"`{name}`" in (await api.error(**{name: value}))["message"]
    assert not api.router.worker.submits


def mutations(value):
    """Yields copies of a JSON value, each with one part replaced by a value of another type."""
    yield from (
        other for other in (None, 7, "a", [[]], {"a": {}}) if type(other) is not type(value)
    )
    if isinstance(value, dict):
        for name, item in value.items():
            yield from (value | {name: other} for other in mutations(item))
    elif isinstance(value, list):
        for i, item in enumerate(value):
            yield from ([*value[:i], other, *value[i + 1 :]] for other in mutations(item))


async def test_a_value_of_the_wrong_type_or_depth_is_never_a_server_error(api):
    document = {"type": "document", "source": {"type": "content", "content": [text("a")]}}
    fetched = result(
        {"type": "web_fetch_result", "content": document}, type="web_fetch_tool_result"
    )
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "clock"}}
    thinking = {"type": "thinking", "thinking": "", "signature": "baton:/w=="}
    fields = {
        "system": [text("a")],
        "messages": [
            turn("assistant", thinking, CALL, fetched),
            turn("user", result([{"type": "tool_reference", "tool_name": "clock"}])),
            turn("system", addition, output_config={"effort": "low"}),
        ],
        "tools": [SEARCH, CLOCK | {"input_examples": [{}], "allowed_callers": ["direct"]}],
        "tool_choice": {"type": "tool", "name": "clock"},
        "thinking": {"type": "enabled", "budget_tokens": 9, "display": "omitted"},
        "context_management": {"edits": []},
    }
    bodies = [json.dumps(each) for each in (fields, *mutations(fields))]
    for depth in range(850, 1000, 10):  # The parser takes some of these, and a template may not.
        nested = '{"a":' * depth + "1" + "}" * depth
        bodies.append(bodies[0].replace(json.dumps(CALL["input"]), nested))
        bodies.append(bodies[0].replace('"properties": {}', f'"properties": {nested}'))
    statuses = []
    for body in bodies:
        async with api.router.http.post(
            COUNT_TOKENS, data=body, headers={"x-api-key": KEY}
        ) as sent:
            statuses.append(sent.status)
    assert (statuses[0], set(statuses)) == (200, {200, 400})


async def test_the_histories_of_pydantic_ai_and_langchain_have_no_ignored_field(api):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "baton"}
    pydantic_ai = {
        "system": [text("Be brief.")],
        "tool_choice": {"type": "auto"},
        "messages": [
            turn("user", text("Hi")),
            turn("assistant", thinking, CALL),
            turn("user", result([text("Rain")], is_error=False)),
        ],
    }
    langchain = {
        "system": "Be brief.",
        "messages": [
            *HELLO,
            turn("assistant", thinking, CALL | {"caller": {"type": "direct"}}),
            turn("user", result("Rain", is_error=False)),
        ],
    }
    prompts = set()
    for fields in (pydantic_ai, langchain):
        async with api.send(tools=[WEATHER], stream=False, **fields) as response:
            assert (response.status, response.headers.get(IGNORED_HEADER)) == (200, None)
        prompts.add(api.prompt)
    assert len(prompts) == 1
