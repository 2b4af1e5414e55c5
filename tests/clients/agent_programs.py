"""One tool loop, written for each SDK and agent framework as its own manual would write it.

Usage: agent_programs.py PROGRAM stream|whole MODEL METRICS_URL QUESTION...

The clients take the address and the key from their usual variables. Each program is a generator.
It yields a `Usage` for each request that its client made, and the text that answers each question.
"""

import asyncio
import json
import re
import sys
import urllib.request
from functools import partial
from typing import NamedTuple

WEATHER = {"Oslo": "Snow, -7 degrees", "Lima": "Fog, 19 degrees"}
DESCRIPTION = "Get the weather in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": DESCRIPTION, "parameters": SCHEMA}
INSTRUCTIONS = "You are a helpful assistant with live weather data."

report = {"cities": [], "answers": [], "usages": [], "pulled": []}


class Usage(NamedTuple):
    prompt: int
    cached: int


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    report["cities"].append(city)
    note_pulled_tokens()
    return WEATHER[city]


def note_pulled_tokens():
    """Notes how much KV the decode worker has been sent. Each turn ends in a call or an answer."""
    with urllib.request.urlopen(sys.argv[4]) as reply:
        found = re.search(r"^baton_kv_pulled_tokens_total (\S+)$", reply.read().decode(), re.M)
    report["pulled"].append(float(found[1]))


async def openai_chat(model, questions, stream):
    from openai import OpenAI

    api, messages = OpenAI().chat.completions, [{"role": "system", "content": INSTRUCTIONS}]
    # The SDK's stream helper takes only strict tools.
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    for question in questions:
        messages.append({"role": "user", "content": question})
        while True:
            request = {"model": model, "messages": messages, "tools": tools}
            if stream:
                with api.stream(**request, stream_options={"include_usage": True}) as events:
                    reply = events.get_final_completion()
            else:
                reply = api.create(**request)
            yield Usage(reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                result = get_weather(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        yield message.content


async def openai_responses(model, questions, stream, *, is_stored=False):
    from openai import OpenAI

    api, items = OpenAI().responses, []
    tools = [{"type": "function", **FUNCTION}]
    request = {"model": model, "instructions": INSTRUCTIONS, "tools": tools}
    for question in questions:
        items.append({"role": "user", "content": question})
        while True:
            if stream:
                with api.stream(**request, input=items) as events:
                    reply = events.get_final_response()
            else:
                reply = api.create(**request, input=items)
            yield Usage(reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens)
            if is_stored:
                request["previous_response_id"], items = reply.id, []
            else:
                items += reply.output
            if not (calls := [item for item in reply.output if item.type == "function_call"]):
                break
            for call in calls:
                result = {
                    "call_id": call.call_id,
                    "output": get_weather(**json.loads(call.arguments)),
                }
                items.append({"type": "function_call_output", **result})
        yield reply.output_text


async def anthropic_messages(model, questions, stream):
    from anthropic import Anthropic

    api, messages = Anthropic().messages, []
    tools = [{"name": "get_weather", "description": DESCRIPTION, "input_schema": SCHEMA}]
    request = {"model": model, "max_tokens": 200, "system": INSTRUCTIONS, "tools": tools}
    for question in questions:
        messages.append({"role": "user", "content": question})
        while True:
            if stream:
                with api.stream(**request, messages=messages) as events:
                    reply = events.get_final_message()
            else:
                reply = api.create(**request, messages=messages)
            cached = reply.usage.cache_read_input_tokens
            written = reply.usage.cache_creation_input_tokens
            yield Usage(reply.usage.input_tokens + written + cached, cached)
            messages.append({"role": "assistant", "content": reply.content})
            if reply.stop_reason != "tool_use":
                break
            results = [
                {"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)}
                for use in reply.content
                if use.type == "tool_use"
            ]
            messages.append({"role": "user", "content": results})
        yield "".join(block.text for block in reply.content if block.type == "text")


async def openai_agents(model, questions, stream):
    from agents import Agent, Runner, function_tool

    tools = [function_tool(get_weather)]
    agent, items = Agent(name="Weather", instructions=INSTRUCTIONS, model=model, tools=tools), []
    for question in questions:
        items.append({"role": "user", "content": question})
        if stream:
            result = Runner.run_streamed(agent, items)
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, items)
        for reply in result.raw_responses:
            yield Usage(reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens)
        items = result.to_input_list()
        yield result.final_output


async def pydantic_ai(provider, model, questions, stream):
    from pydantic_ai import Agent

    async def read_events(_, events):
        async for _ in events:
            pass

    agent, history = (
        Agent(f"{provider}:{model}", instructions=INSTRUCTIONS, tools=[get_weather]),
        [],
    )
    for question in questions:
        handler = read_events if stream else None  # With a handler, every request is streamed.
        result = await agent.run(question, message_history=history, event_stream_handler=handler)
        for message in result.new_messages():
            if message.kind == "response":
                yield Usage(message.usage.input_tokens, message.usage.cache_read_tokens)
        history = result.all_messages()
        yield result.output


async def langchain(provider, model, questions, stream):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    # `ChatOpenAI` asks for a stream's usage by default only at OpenAI's own address.
    chat_class = {"openai": ChatOpenAI, "anthropic": ChatAnthropic}[provider]
    chat = chat_class(model=model, streaming=stream, stream_usage=True)
    agent, messages = create_agent(chat, [get_weather], system_prompt=INSTRUCTIONS), []
    for question in questions:
        asked = [*messages, {"role": "user", "content": question}]
        messages = agent.invoke({"messages": asked})["messages"]
        for message in messages[len(asked) :]:
            if message.type == "ai":
                usage = message.usage_metadata
                yield Usage(usage["input_tokens"], usage["input_token_details"]["cache_read"])
        yield messages[-1].text


PROGRAMS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "openai-stored-responses": partial(openai_responses, is_stored=True),
    "anthropic": anthropic_messages,
    "openai-agents": openai_agents,
    "pydantic-ai-openai": partial(pydantic_ai, "openai"),
    "pydantic-ai-anthropic": partial(pydantic_ai, "anthropic"),
    "langchain-openai": partial(langchain, "openai"),
    "langchain-anthropic": partial(langchain, "anthropic"),
}


async def main(name, mode, model, _, *questions):
    note_pulled_tokens()
    async for step in PROGRAMS[name](model, questions, mode == "stream"):
        if isinstance(step, Usage):
            report["usages"].append(step)
        else:
            report["answers"].append(step)
            note_pulled_tokens()
    print(json.dumps(report))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
