"""Calls the Responses API of a scripted router, and checks each answer against OpenAI's types."""

import json
from contextlib import asynccontextmanager

import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.router.scripted import EOS, serving

RESPONSES = "/v1/responses"
# A template in the style of Qwen3, which shows everything that a message can hold.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}{{ mood }}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Forecast.", "parameters": CITY}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits files."}
_EVENT = TypeAdapter(ResponseStreamEvent)


@asynccontextmanager
async def responses_router(folder, context_length=4096, **settings):
    async with serving(folder, template=TEMPLATE, tool_call_parser="qwen", **settings) as router:
        await router.join(context_length=context_length)
        say(router, "Hello")
        yield router


def sdk(router, key="-"):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(
        base_url=f"{router.url}/v1", api_key=key, http_client=http, max_retries=0
    )


def say(router, text):
    router.worker.script = [*router.encode(text), EOS]


def call_text(name, arguments):
    """Returns a tool call as the model writes it."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def prompt_text(router):
    return router.tokenizer.decode(router.worker.prompt, skip_special_tokens=False)


async def create(router, **fields):
    response = await router.post(RESPONSES, **{"input": "Hi"} | fields)
    Response.model_validate(response, strict=True)
    return response


async def stream(router, **fields):
    async with router.send(RESPONSES, stream=True, **{"input": "Hi"} | fields) as response:
        return await read_events(response)


async def read_events(response):
    assert (response.status, response.content_type) == (200, "text/event-stream")
    events = []
    for chunk in (await response.read()).decode().removesuffix("\n\n").split("\n\n"):
        name, data = chunk.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert name == f"event: {event['type']}"
        _EVENT.validate_python(event, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def deltas(events, kind):
    return [event["delta"] for event in events if event["type"] == f"response.{kind}.delta"]


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]
