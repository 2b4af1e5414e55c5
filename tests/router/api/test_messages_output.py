"""The messages, events and errors of `/v1/messages`, read by Anthropic's SDK."""

import asyncio
import re

import anthropic
import pytest
from pydantic import BaseModel

from baton_router.api import keep_alive
from tests.router.anthropic_client import (
    CITY,
    CLOCK,
    CONTEXT,
    COUNT_TOKENS,
    KEY,
    MESSAGES,
    REQUEST,
    WEATHER,
    call_text,
    serving_messages,
)
from tests.router.scripted import HELLO, named_events, until

TOOLS = [WEATHER, CLOCK]
OSLO = call_text("weather", '{"city": "Oslo \\"☃\\""}')
TURN = f"<think>Hm ☃.</think>Wait.{OSLO}\n{call_text('clock', '{}')}"


@pytest.fixture
async def api(tmp_path):
    async with serving_messages(tmp_path, failover_timeout=0.2) as api:
        yield api


def without_ids(message):
    fields = message.model_dump(exclude={"id"}, exclude_none=True, warnings=False)
    return fields | {"content": [block | {"id": None} for block in fields["content"]]}


def user(text):
    return [{"role": "user", "content": text}]


async def test_the_sdk_reads_the_same_message_whole_and_at_any_batching(api):
    api.say(TURN)
    await api.create(tools=TOOLS)
    for messages in (api.client.messages, api.client.beta.messages):
        whole = await messages.create(**REQUEST, tools=TOOLS)
        thinking, text, weather, clock = whole.content
        assert (thinking.thinking, text.text, whole.stop_reason) == ("Hm ☃.", "Wait.", "tool_use")
        assert thinking.signature  # pydantic-ai sends back only signed thinking.
        assert (weather.name, weather.input, clock.input) == ("weather", {"city": 'Oslo "☃"'}, {})
        assert weather.id != clock.id
        assert whole._request_id == whole.id
        assert whole.usage.output_tokens == len(api.router.worker.script)
        assert 0 < whole.usage.output_tokens_details.thinking_tokens < whole.usage.output_tokens
        for api.router.worker.batch in (7, 1000, 1):
            async with messages.stream(**REQUEST, tools=TOOLS) as stream:
                streamed = await stream.get_final_message()
            streamed.usage.output_tokens_details = whole.usage.output_tokens_details
            assert without_ids(streamed) == without_ids(whole)


async def test_events_come_in_anthropics_order_and_both_usages_count_the_prompt(api):
    api.say(TURN)
    events = await api.events(tools=TOOLS)
    names = " ".join(
        e.get("delta", {}).get("type", e["type"]) + str(e.get("index", "")) for e in events
    )
    deltas = "(thinking_delta0 )+signature_delta0 ", "(text_delta1 )+"
    deltas += "(input_json_delta2 )+", "(input_json_delta3 )+"
    blocks = (f"content_block_start{i} {d}content_block_stop{i} " for i, d in enumerate(deltas))
    assert re.fullmatch(f"message_start {''.join(blocks)}message_delta message_stop", names)
    for usage in (events[0]["message"]["usage"], events[-2]["usage"]):
        assert usage["cache_read_input_tokens"] == 1
        assert usage["input_tokens"] == len(api.router.worker.prompt) - 1
    async with api.router.http.get("/metrics") as response:
        assert 'api="messages"' in await response.text()


async def test_each_way_to_end_has_its_stop_reason(api):
    async def stop(**fields):
        message, events = await api.create(**fields), await api.events(**fields)
        assert events[-2]["delta"] == {key: message[key] for key in events[-2]["delta"]}
        texts = [block["text"] for block in message["content"]]
        return message["stop_reason"], message["stop_sequence"], texts

    assert await stop() == ("end_turn", None, ["Hello"])
    assert await stop(max_tokens=2) == ("max_tokens", None, ["He"])
    assert await stop(max_tokens=0) == ("max_tokens", None, [])
    assert await stop(stop_sequences=["x", "ll"]) == ("stop_sequence", "ll", ["He"])
    room_for_three = user("a" * (CONTEXT - len("[user][end][assistant]") - 3))
    assert await stop(messages=room_for_three, max_tokens=3) == ("max_tokens", None, ["Hel"])
    full = await stop(messages=room_for_three, max_tokens=32000)
    assert full == ("model_context_window_exceeded", None, ["Hel"])
    api.say("")
    assert await stop() == ("end_turn", None, [])


async def test_a_call_that_is_cut_off_has_an_object_and_is_not_to_be_run(api):
    api.say(OSLO)
    for limit in range(1, OSLO.index("}") + 1, 3):
        message = await api.create(tools=TOOLS, max_tokens=limit)
        assert message["stop_reason"] == "max_tokens"
        assert all(block.get("input", {}) == {} for block in message["content"])
    assert message["content"][0]["name"] == "weather"
    message = await api.create(tools=TOOLS, stop_sequences=["slo"])
    assert (message["stop_reason"], message["content"][0]["input"]) == ("stop_sequence", {})
    api.say(OSLO[: OSLO.index("slo")])
    message, events = await api.create(tools=TOOLS), await api.events(tools=TOOLS)
    assert message["stop_reason"] == events[-2]["delta"]["stop_reason"] == "end_turn"


@pytest.mark.parametrize(
    "arguments",
    ['{"city": Oslo}', '{"a": ' + "[" * 1500 + "]" * 1500 + "}"],
    ids=["syntax", "depth"],
)
async def test_arguments_that_cannot_be_read_are_wrapped_in_an_object(api, arguments):
    api.say(call_text("weather", arguments))
    (block,) = (await api.create(tools=TOOLS, max_tokens=4000))["content"]
    assert block["input"] == {"INVALID_JSON": arguments}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_a_returned_message_repeats_the_tokens_that_the_model_wrote(api, display):
    api.say(output := f"<think>Hm ☃.</think>{OSLO}")
    request = REQUEST | {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    whole = await api.client.messages.create(**request)
    async with api.client.messages.stream(**request) as stream:
        streamed = await stream.get_final_message()
    first_prompt = api.prompt
    for message in (whole, streamed):
        assert message.content[0].thinking == ("" if display == "omitted" else "Hm ☃.")
        result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": "Rain"}
        history = [*HELLO, {"role": "assistant", "content": message.content}, *user([result])]
        await api.client.messages.create(**request | {"messages": history})
        assert api.prompt == f"{first_prompt}{output}[end][tool]Rain[end][assistant]"


async def test_parse_returns_an_answer_that_a_grammar_has_constrained(api):
    class Place(BaseModel):
        city: str

    api.say('{"city": "Oslo"}')
    for messages in (api.client.messages, api.client.beta.messages):
        message = await messages.parse(**REQUEST, output_format=Place)
        assert message.parsed_output == Place(city="Oslo")
        assert "city" in api.router.worker.submits[-1].grammar.source
    await api.create(output_format={"type": "json_schema", "schema": CITY})
    assert "city" in api.router.worker.submits[-1].grammar.source


async def test_the_sdk_lists_the_model(api):
    (model,) = [model async for model in api.client.models.list()]
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).display_name == model.id
    assert model.max_input_tokens == CONTEXT


async def test_errors_raise_the_sdks_exceptions(api):
    with pytest.raises(anthropic.NotFoundError, match="Use 'org/tiny'") as caught:
        await api.client.messages.create(**REQUEST | {"model": "claude-sonnet"})
    assert caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.AuthenticationError) as caught:
        await api.client.with_options(api_key="no").messages.count_tokens(model="", messages=HELLO)
    assert caught.value.body["error"]["type"] == "authentication_error"
    assert caught.value.request_id == caught.value.body["request_id"]
    for method, path, status in [
        ("GET", MESSAGES, 405),
        ("POST", f"{MESSAGES}/batches", 404),
        ("POST", MESSAGES, 400),
    ]:
        async with api.router.http.request(
            method, path, data="{", headers={"x-api-key": KEY}
        ) as response:
            assert (response.status, (await response.json())["type"]) == (status, "error")
    api.router.worker.die()
    await until(lambda: not api.router.worker_pool.can_serve())
    for path in (MESSAGES, COUNT_TOKENS):
        assert (await api.error(503, path))["type"] == "overloaded_error"


async def test_a_long_prompt_is_refused_in_the_words_on_which_clients_compact(api):
    overhead = len("[user][end][assistant]")
    for length in (CONTEXT, CONTEXT + 900):
        error = await api.error(messages=user("a" * (length - overhead)), max_tokens=32000)
        assert error["message"].startswith(f"prompt is too long: {length} tokens > 4095 maximum")
    error = await api.error(messages=user("a" * 600_000))
    assert re.match(r"prompt is too long: \d{5,} tokens > 4095 maximum", error["message"])


async def test_a_stream_that_fails_ends_with_an_error_event(api):
    api.say("Hel", ends=False)
    async with api.send(stream=True) as response:
        await until(lambda: api.router.worker.submits)
        api.router.worker.die()
        events = await named_events(response)
    assert events[-1]["error"]["type"] == "overloaded_error"
    await api.router.join()
    api.say("Hel", ends=False)
    async with api.client.messages.stream(**REQUEST) as stream:
        await anext(stream)
        api.router.worker.die()
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            await stream.until_done()


async def test_a_stream_continues_its_call_on_another_worker(tmp_path):
    async with serving_messages(tmp_path) as api:
        cut, first = TURN.index("slo"), api.router.worker
        api.say(TURN[:cut], ends=False)
        async with api.client.messages.stream(**REQUEST, tools=TOOLS) as stream:
            async for event in stream:
                if event.type == "input_json" and event.partial_json.endswith("O"):
                    await api.router.join(context_length=CONTEXT)
                    api.say(TURN[cut:])
                    first.die()
            resumed = await stream.get_final_message()
        assert api.prompt.endswith(TURN[:cut])
        api.say(TURN)
        whole = await api.client.messages.create(**REQUEST, tools=TOOLS)
        resumed.usage.output_tokens_details = whole.usage.output_tokens_details
        assert without_ids(resumed) == without_ids(whole)


async def test_count_tokens_is_what_a_request_is_charged(api):
    thinking = {"type": "disabled"}
    for fields in ({}, {"system": "Be brief.", "tools": TOOLS, "thinking": thinking}):
        usage = (await api.create(**fields))["usage"]
        for messages in (api.client.messages, api.client.beta.messages):
            count = await messages.count_tokens(model="org/tiny", messages=HELLO, **fields)
            assert count.input_tokens == usage["input_tokens"] + usage["cache_read_input_tokens"]
    count = await api.client.messages.count_tokens(model="org/tiny", messages=user("a" * 600_000))
    assert count.input_tokens == 600_000 + len("[user][end][assistant]")


async def test_count_tokens_is_exact_for_a_prompt_of_over_a_megabyte(tmp_path):
    async with serving_messages(tmp_path, context_length=1 << 19) as api:
        messages = user("</s>" * 300_000)  # Each is one token, and a cut would fall inside one.
        usage = (await api.create(messages=messages))["usage"]
        count = await api.client.messages.count_tokens(model="org/tiny", messages=messages)
        assert count.input_tokens == usage["input_tokens"] + usage["cache_read_input_tokens"]


async def test_a_queued_stream_sends_pings_that_the_sdk_skips(api, monkeypatch):
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_SECONDS", 0.02)
    api.router.worker.script = None
    async with api.send(stream=True) as response:
        assert (
            await response.content.readuntil(b"\n\n") == b'event: ping\ndata: {"type":"ping"}\n\n'
        )
    async with api.client.messages.stream(**REQUEST | {"max_tokens": 1}) as stream:
        await asyncio.sleep(0.1)
        api.router.worker.finish(*api.router.encode("!"))
        assert await stream.get_final_text() == "!"
