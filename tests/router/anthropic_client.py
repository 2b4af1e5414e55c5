"""A scripted router with Anthropic's client, and strict checks against that SDK's types."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

import anthropic
from anthropic import types
from anthropic.types import beta
from pydantic import BaseModel, TypeAdapter

from tests.router.scripted import EOS, HELLO, Router, named_events, serving

MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"
KEY, CONTEXT = "secret", 4096
REQUEST = {"model": "org/tiny", "max_tokens": 500, "messages": HELLO}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
# It writes Hermes calls, and shows every part of a conversation.
TEMPLATE = (
    "{% for t in tools or [] %}[offer]{{ t.function | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "[end]{% endfor %}{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    "{% if reasoning_effort %}({{ reasoning_effort }}){% endif %}{{ mood }}"
)
_EVENT_TYPES = TypeAdapter(types.RawMessageStreamEvent), TypeAdapter(beta.BetaRawMessageStreamEvent)


def call_text(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def assert_valid(value, *adapters):
    """Checks a value against each of the SDK's types, which must also know all of its fields."""
    for adapter in adapters:
        _assert_no_extras(adapter.validate_python(value, strict=True))


def _assert_no_extras(value):
    if isinstance(value, BaseModel):
        assert not value.model_extra
        value = list(vars(value).values())
    for item in value if isinstance(value, list) else ():
        _assert_no_extras(item)


@dataclass
class MessagesApi:
    router: Router
    client: anthropic.AsyncAnthropic

    def say(self, text, ends=True):
        self.router.worker.script = self.router.encode(text) + [EOS] * ends

    @property
    def prompt(self):
        return self.router.tokenizer.decode(self.router.worker.prompt, skip_special_tokens=False)

    def send(self, path=MESSAGES, **fields):
        return self.router.http.post(path, json=REQUEST | fields, headers={"x-api-key": KEY})

    async def create(self, **fields):
        async with self.send(**fields) as response:
            assert response.status == 200, await response.text()
            message = await response.json()
        assert_valid(message, TypeAdapter(types.Message), TypeAdapter(beta.BetaMessage))
        return message

    async def render(self, **fields):
        """Returns the prompt that a request gives the worker."""
        await self.create(**fields)
        return self.prompt

    async def events(self, **fields):
        async with self.send(stream=True, **fields) as response:
            events = await named_events(response)
        for event in events:
            if event["type"] == "error":
                assert_valid(event, TypeAdapter(types.ErrorResponse))
            elif event != {"type": "ping"}:
                assert_valid(event, *_EVENT_TYPES)
        return events

    async def error(self, status=400, path=MESSAGES, **fields):
        async with self.send(path, **fields) as response:
            assert response.status == status, await response.text()
            body = await response.json()
        assert_valid(body, TypeAdapter(types.ErrorResponse))
        return body["error"]


@asynccontextmanager
async def serving_messages(folder, context_length=CONTEXT, **settings):
    async with serving(folder, template=TEMPLATE, api_key=[KEY], **settings) as router:
        await router.join(context_length=context_length)
        async with anthropic.AsyncAnthropic(
            base_url=router.url,
            api_key=KEY,
            max_retries=0,
            timeout=60,
            http_client=anthropic.DefaultAsyncHttpxClient(trust_env=False),
        ) as client:
            api = MessagesApi(router, client)
            api.say("Hello")
            yield api
