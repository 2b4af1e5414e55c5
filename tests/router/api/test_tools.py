"""Tool calls and reasoning from a scripted worker, through OpenAI's client and gRPC."""

import json
import logging
from contextlib import asynccontextmanager

import openai
import pytest
from llguidance import LLMatcher

from baton_common.grammar import load_grammar_tokenizer
from baton_router.output.tool_call_formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    HERMES,
    LLAMA3,
    find_format,
)
from tests.router.scripted import CHAT, EOS, HELLO, TEMPLATE, VOCAB, expect_error, serving

CITY = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CALLS = [("weather", '{"city": "Oslo"}'), ("clock", "{}")]
THINKING = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
LISTING = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}"
    "{% endfor %}"
)


def tools(**weather):
    functions = {"name": "weather", "parameters": CITY, **weather}, {"name": "clock"}
    return [{"type": "function", "function": each} for each in functions]


@asynccontextmanager
async def router_with_worker(folder, **settings):
    async with serving(folder, **settings) as router:
        await router.join(context_length=2048)
        yield router


def set_output(router, text):
    router.worker.script = [*router.encode(text), EOS]


def allows(router, folder, text):
    """Whether the latest request's grammar accepts `text` as a whole output."""
    tokenizer = load_grammar_tokenizer(folder, VOCAB, [EOS])
    matcher = LLMatcher(tokenizer, router.worker.submits[-1].grammar.source, log_level=0)
    return matcher.consume_tokens(router.encode(text)) and matcher.is_accepting()


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


@pytest.mark.parametrize("parser", ["qwen", "llama3", "deepseekv31", "qwen3_coder"])
async def test_every_api_parses_the_same_calls_at_any_batching(tmp_path, parser):
    async with router_with_worker(tmp_path, template=THINKING, tool_call_parser=parser) as router:
        set_output(router, "<think>Hm.</think>" + find_format("", parser)[1].render(CALLS))
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        client = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="-", http_client=http)
        body = {"model": "org/tiny", "messages": HELLO, "tools": tools()}
        responses = [await client.chat.completions.create(**body)]
        for router.worker.batch in (1, 3, 1000):
            async with client.chat.completions.stream(**body) as stream:
                responses.append(await stream.get_final_completion())
        await client.close()
        for (choice,) in (response.choices for response in responses):
            assert (choice.finish_reason, calls_of(choice.message)) == ("tool_calls", CALLS)
            assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", None)
            assert len({call.id for call in choice.message.tool_calls}) == 2

        call = router.call(messages=HELLO, tools=[{"name": name} for name, _ in CALLS])
        parts = [part async for response in call for part in response.tool_calls]
        assert [part.name for part in parts if part.name] == ["weather", "clock"]
        assert "".join(part.arguments for part in parts if not part.index) == CALLS[0][1]


async def test_a_call_that_is_cut_off_ends_with_length(tmp_path):
    async with router_with_worker(tmp_path) as router:
        set_output(router, text := HERMES.render(CALLS))
        body = {"tools": tools(), "max_tokens": text.index("Oslo")}
        (choice,) = (await router.post(CHAT, **body))["choices"]
        assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "'
        last = (await router.stream(CHAT, **body))[-1]["choices"][0]
        assert choice["finish_reason"] == last["finish_reason"] == "length"


@pytest.mark.parametrize("parser", ["qwen", "llama3", "deepseekv3", "glm47"])
async def test_each_tool_choice_allows_just_what_it_says(tmp_path, parser):
    write, clock = (
        find_format("", parser)[1].render,
        {"type": "function", "function": {"name": "clock"}},
    )
    texts = {
        "text": "No need.",
        "weather": write(CALLS[:1]),
        "clock": write(CALLS[1:]),
        "both": write(CALLS),
        "wrong": write([("weather", '{"city": "Rome"}')]),
        "unknown": write([("other", "{}")]),
        "json": '{"a": 1}',
    }
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    free = {"text"} | (set() if parser == "llama3" else {"json"})
    async with router_with_worker(
        tmp_path, tool_call_parser=parser, disable_jump_forward=True
    ) as router:
        for fields, expected in [
            ({"tool_choice": "required"}, {"weather", "clock", "both"}),
            ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "clock"}),
            ({"tool_choice": clock}, {"clock"}),
            ({"tool_choice": only_clock}, {"clock"}),
            ({"tools": tools(strict=True)}, {*free, "weather", "clock", "both"}),
            ({"parallel_tool_calls": False}, {*free, "weather", "clock", "wrong"}),
        ]:
            await router.post(CHAT, **{"tools": tools(), "max_tokens": 1} | fields)
            found = {name for name, text in texts.items() if allows(router, tmp_path, text)}
            assert found == expected, fields
        for choice in ("auto", "none"):
            await router.post(CHAT, tools=tools(), tool_choice=choice, max_tokens=1)
            assert not router.worker.submits[-1].HasField("grammar")


async def test_a_grammar_begins_after_the_reasoning(tmp_path):
    async with router_with_worker(tmp_path, template=THINKING, disable_jump_forward=True) as router:
        set_output(router, reasoning := "<think>no digits</think>\n\n42")
        message = (await router.post(CHAT, regex=r"\d+"))["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("no digits", "42")
        cases = reasoning, "42", reasoning + "x", "<think>unfinished"
        assert [allows(router, tmp_path, text) for text in cases] == [True, True, False, False]

        await router.post(CHAT, regex=r"\d+", chat_template_kwargs={"enable_thinking": False})
        assert [allows(router, tmp_path, text) for text in cases] == [False, True, False, False]
        whole = await router.post(CHAT, separate_reasoning=False)
        assert whole["choices"][0]["message"]["content"] == reasoning


@pytest.mark.parametrize("template", [TEMPLATE, LISTING], ids=["drops them", "has a place"])
async def test_no_template_loses_tools_calls_or_results(tmp_path, template):
    call = {"id": "1", "type": "function", "function": {"name": "past", "arguments": '{"k": 7}'}}
    said = {"role": "assistant", "content": None, "tool_calls": [call]}
    messages = [*HELLO, said, {"role": "tool", "tool_call_id": "1", "content": "snow"}]
    async with router_with_worker(tmp_path, template=template) as router:
        await router.post(CHAT, messages=messages, tools=tools(), max_tokens=1)
        prompt = router.tokenizer.decode(router.worker.prompt)
        for wanted in ("clock", json.dumps(CITY), '"past", "arguments": {"k": 7}', "snow"):
            assert prompt.count(wanted) == 1
        assert (await router.post("/tokenize", messages=messages, tools=tools()))["tokens"] == (
            router.worker.prompt
        )


@pytest.mark.parametrize(
    ("marks", "parser"),
    [
        (HERMES.start, "qwen"),
        ("<|start_header_id|>" + LLAMA3.middle, "llama3"),
        (DEEPSEEK_V3.render(CALLS), "deepseekv3"),
        (DEEPSEEK_V31.render(CALLS), "deepseekv31"),
        ("<tool_call><function=", "qwen3_coder"),
        ("<|tool_call_start|>", None),
    ],
)
async def test_the_parser_follows_the_template(tmp_path, marks, parser):
    template = f"{{# {marks} #}}{{{{ tools }}}}{TEMPLATE}"
    async with (
        router_with_worker(tmp_path, template=template) as router,
        router.http.get("/model_info") as info,
    ):
        assert (await info.json())["tool_call_parser"] == parser
        if parser is None:
            assert (await expect_error(router.send(CHAT, tools=tools())))["param"] == "tools"


async def test_start_up_logs_what_the_template_supports(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    async with serving(tmp_path, template=LISTING):
        (line,) = (each for each in caplog.messages if "the chat template supports" in each)
    assert "tool definitions, tool calls, parallel tool calls" in line
    assert "developer messages" not in line
    assert line.endswith("Tool-call parser: qwen. Reasoning parser: off")


async def test_a_template_from_a_file_replaces_that_of_the_checkpoint(tmp_path):
    (file := tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }}")
    async with router_with_worker(tmp_path, chat_template=str(file)) as router:
        await router.post(CHAT, max_tokens=1)
        assert router.worker.prompt == router.encode("Q: Hi")
