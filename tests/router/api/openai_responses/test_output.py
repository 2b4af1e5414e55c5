"""The documents and events of `/v1/responses`."""

import json
from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from tests.router.api.openai_responses.client import (
    PATCH,
    RESPONSES,
    WEATHER,
    call_text,
    create,
    deltas,
    read_events,
    responses_router,
    say,
    sdk,
    stream,
    without_ids,
)
from tests.router.scripted import until

DIFF = '*** Begin Patch\n+\tprint("ü😀\\n")\n*** End Patch'
CALLS = call_text("weather", {"city": "Oslo"}) + "\n" + call_text("apply_patch", {"input": DIFF})


class City(BaseModel):
    city: str


async def test_a_stream_and_a_whole_response_have_the_same_items_at_any_batching(router):
    say(router, f"<think>Hm.</think>Sure.{CALLS}")
    whole = await create(router, tools=[WEATHER, PATCH], metadata={"a": "b"})
    reasoning, message, function, custom = whole["output"]
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Hm."}]
    assert message["content"][0]["text"] == "Sure."
    assert (function["name"], json.loads(function["arguments"])) == ("weather", {"city": "Oslo"})
    assert (custom["type"], custom["input"]) == ("custom_tool_call", DIFF)
    assert (whole["status"], whole["metadata"]) == ("completed", {"a": "b"})
    usage = whole["usage"]
    assert usage["input_tokens"] == len(router.worker.prompt)
    assert usage["output_tokens"] == len(router.worker.script)
    assert usage["input_tokens_details"]["cached_tokens"] == 1
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]

    for router.worker.batch in (1, 7, 1000):
        events = await stream(router, tools=[WEATHER, PATCH])
        output = events[-1]["response"]["output"]
        assert without_ids(output) == without_ids(whole["output"])
        assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
        for event in events[2:-1]:
            id = event.get("item_id") or event["item"]["id"]
            assert id == output[event["output_index"]]["id"]
        assert "".join(deltas(events, "reasoning_text")) == "Hm."
        assert "".join(deltas(events, "output_text")) == "Sure."
        assert "".join(deltas(events, "function_call_arguments")) == function["arguments"]
        assert "".join(deltas(events, "custom_tool_call_input")) == DIFF
        kinds = " ".join(kind for kind, _ in groupby(event["type"][9:] for event in events))
        assert kinds == (
            "created in_progress output_item.added content_part.added reasoning_text.delta "
            "reasoning_text.done content_part.done output_item.done "
            "output_item.added content_part.added output_text.delta output_text.done "
            "content_part.done output_item.done "
            "output_item.added function_call_arguments.delta function_call_arguments.done "
            "output_item.done output_item.added custom_tool_call_input.delta "
            "custom_tool_call_input.done output_item.done completed"
        )


async def test_the_sdk_streams_and_parses_answers_and_calls(router):
    request = {"model": "org/tiny", "input": "Hi"}
    async with sdk(router) as client:
        say(router, '<think>Hm.</think>{"city":"Oslo"}')
        parsed = await client.responses.parse(**request, text_format=City)
        assert parsed.output_parsed == City(city="Oslo")
        assert "city" in router.worker.submits[-1].grammar.source
        async with client.responses.stream(**request, text_format=City) as events:
            assert (await events.get_final_response()).output_parsed == City(city="Oslo")

        say(router, call_text("City", {"city": "Oslo"}))
        tools = [openai.pydantic_function_tool(City)]
        async with client.responses.stream(**request, tools=tools) as events:
            (call,) = (await events.get_final_response()).output
        assert call.parsed_arguments == City(city="Oslo")


async def test_a_response_that_reaches_its_limit_is_incomplete(router):
    text = "Sure." + call_text("apply_patch", {"input": "abcdef"})
    say(router, text)
    for kept, statuses in [("Sur", ["incomplete"]), ("abc", ["completed", "incomplete"])]:
        limit = len(router.encode(text[: text.index(kept) + len(kept)]))
        last = (await stream(router, tools=[PATCH], max_output_tokens=limit))[-1]
        response = await create(router, tools=[PATCH], max_output_tokens=limit)
        assert last["type"] == "response.incomplete"
        assert without_ids(last["response"]["output"]) == without_ids(response["output"])
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert [item["status"] for item in response["output"]] == statuses
    assert response["output"][-1]["input"] == "abc"


async def test_a_failure_in_mid_stream_ends_with_an_error_and_a_failed_response(router):
    router.say("Hel")
    async with sdk(router) as client, router.send(RESPONSES, input="Hi", stream=True) as response:
        sdk_events = await client.responses.create(model="org/tiny", input="Hi", stream=True)
        await until(lambda: len(router.worker.submits) == 2)
        async for event in sdk_events:
            if event.type == "response.output_text.delta":
                break
        router.worker.die()
        *_, error, failed = await read_events(response)
        with pytest.raises(openai.APIError) as caught:
            [event async for event in sdk_events]
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["error"]["message"] == error["message"] == caught.value.message
    assert [item["status"] for item in failed["response"]["output"]] == ["incomplete"]


@pytest.mark.parametrize("batch", [1, 5, 1000])
async def test_logprobs_cover_the_text_and_not_the_reasoning_or_the_calls(router, batch):
    say(router, "<think>the ü</think>the ü" + call_text("weather", {"city": "the ü"}))
    router.worker.batch = batch
    include = ["message.output_text.logprobs"]
    events = await stream(router, tools=[WEATHER], include=include, top_logprobs=2)
    logprobs = events[-1]["response"]["output"][1]["content"][0]["logprobs"]
    assert b"".join(bytes(each["bytes"]) for each in logprobs).decode() == "the ü"
    assert {len(each["top_logprobs"]) for each in logprobs} == {2}
    streamed = [e["logprobs"] for e in events if e["type"] == "response.output_text.delta"]
    assert [each for batch in streamed for each in batch] == logprobs
    whole = await create(router, tools=[WEATHER], include=include)
    assert whole["output"][1]["content"][0]["logprobs"] == [
        each | {"top_logprobs": []} for each in logprobs
    ]


async def test_an_answer_that_breaks_its_schema_is_never_completed(router):
    numbers = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    text = {"format": {"type": "json_schema", "name": "numbers", "schema": numbers}}
    say(router, "[1,2]")
    assert (await create(router, text=text))["status"] == "completed"
    say(router, "[1,1]")
    failed = (await stream(router, text=text))[-1]
    assert failed["type"] == "response.failed"
    assert "uniqueItems" in failed["response"]["error"]["message"]


async def test_a_large_response_is_streamed_and_stored_whole(tmp_path):
    async with responses_router(tmp_path) as router:
        say(router, "xy" * 150)
        router.worker.batch = 50
        response = (await stream(router, top_logprobs=20))[-1]["response"]
        assert len(response["output"][0]["content"][0]["logprobs"]) == 300
        async with router.http.get(f"{RESPONSES}/{response['id']}") as stored:
            assert len(await stored.read()) > 256 << 10
            assert await stored.json() == response
