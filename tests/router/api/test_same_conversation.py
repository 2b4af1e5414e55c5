"""An agent's conversation under published templates, through the SDK of each chat API."""

from contextlib import asynccontextmanager
from itertools import count, pairwise

import anthropic
import openai
import pytest

from baton_router.input.chat_template import ChatTemplate, text_parts
from baton_router.input.template_adapter import ChatTemplateAdapter
from tests.router.input.conversations import TOOLS, render
from tests.router.input.test_published_templates import SOURCES
from tests.router.scripted import EOS, HELLO, serving

MODEL, SYSTEM, REMINDER = "org/tiny", "Be brief.", "It is late."
FUNCTIONS = [tool["function"] for tool in TOOLS]
CALLS = [("weather", '{"city": "Oslo ☃"}'), ("clock", '{"city": "1.10"}')]
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# What the model writes under each template before its calls, and before its answer.
REASONING = {
    "qwen3_5_think": ("Hm.\n</think>\n\n",) * 2,
    "glm5": ("Hm.</think>",) * 2,
    "gemma4_v10": ("<|channel>thought\nHm.\n<channel|>",) * 2,
    "gptoss": (f"{ANALYSIS}Hm.{NEXT}", f"{ANALYSIS}Hm.{NEXT}{FINAL}"),
}
NONCES = count()


def system_texts():
    return f"x-anthropic-billing-header: cch={next(NONCES)};", SYSTEM


async def chat_turns(client, choices, stream):
    messages = list(HELLO)
    for choice in choices:
        system = {"role": "system", "content": text_parts(*system_texts())}
        fields = {"model": MODEL, "tools": TOOLS, "tool_choice": choice, "reasoning_effort": "high"}
        response = await client.chat.completions.create(messages=[system, *messages], **fields)
        calls = (message := response.choices[0].message).tool_calls or []
        yield message.content or "", [call.function.name for call in calls]
        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls]
        messages += [message, *results, {"role": "system", "content": REMINDER}]


async def responses_turns(client, choices, stream, stored=False):
    items, previous = list(HELLO), None
    for choice in choices:
        fields = {
            "model": MODEL,
            "instructions": "\n".join(system_texts()),
            "input": items,
            "tools": [{"type": "function", **function} for function in FUNCTIONS],
            "tool_choice": choice,
            "reasoning": {"effort": "high"},
            "previous_response_id": previous,
        }
        if stream:
            async with client.responses.stream(**fields) as events:
                response = await events.get_final_response()
        else:
            response = await client.responses.create(**fields)
        calls = [item for item in response.output if item.type == "function_call"]
        yield response.output_text, [call.name for call in calls]
        added = [
            *(
                {"type": "function_call_output", "call_id": c.call_id, "output": "ok"}
                for c in calls
            ),
            {"role": "system", "content": REMINDER},
        ]
        items = added if stored else [*items, *response.output, *added]
        previous = response.id if stored else None


async def messages_turns(client, choices, stream):
    messages = list(HELLO)
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in FUNCTIONS
    ]
    for choice in choices:
        fields = {
            "model": MODEL,
            "max_tokens": 1000,
            "system": text_parts(*system_texts()),
            "messages": messages,
            "tools": tools,
            "tool_choice": {"type": choice},
            "thinking": {"type": "adaptive", "display": "omitted" if stream else "summarized"},
            "output_config": {"effort": "high"},
        }
        if stream:
            async with client.messages.stream(**fields) as events:
                blocks = (await events.get_final_message()).content
        else:
            blocks = (await client.messages.create(**fields)).content
        calls = [block for block in blocks if block.type == "tool_use"]
        yield "".join(b.text for b in blocks if b.type == "text"), [call.name for call in calls]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "ok"} for c in calls]
        messages += [
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": results},
            {"role": "system", "content": REMINDER},
        ]


@asynccontextmanager
async def clients(folder, name):
    async with serving(folder, template=SOURCES[name]) as router:
        await router.join(context_length=8192)
        router.worker.batch = 5
        async with (
            openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="k") as openai_client,
            anthropic.AsyncAnthropic(base_url=router.url, api_key="k") as anthropic_client,
        ):
            yield router, openai_client, anthropic_client


@pytest.mark.parametrize(
    "name", ["qwen3_5_think", *(pytest.param(n, marks=pytest.mark.full) for n in [*REASONING][1:])]
)
async def test_each_api_gives_the_same_prompts_and_each_prompt_extends_the_last(tmp_path, name):
    before_calls, before_answer = REASONING[name]
    write = ChatTemplateAdapter(ChatTemplate(SOURCES[name], {})).output_format.tool_calls.render
    calls = CALLS[:1] if name == "gptoss" else CALLS  # gpt-oss ends its turn at its first call.
    outputs = [before_calls + write(calls)] * 2 + [before_answer + "Sunny."]
    choices, found = ["auto", "auto", "none"], []
    async with clients(tmp_path, name) as (router, openai_client, anthropic_client):
        for turns in (
            chat_turns(openai_client, choices, stream=False),
            responses_turns(openai_client, choices, stream=False),
            responses_turns(openai_client, choices, stream=True),
            responses_turns(openai_client, choices, stream=True, stored=True),
            messages_turns(anthropic_client, choices, stream=False),
            messages_turns(anthropic_client, choices, stream=True),
        ):
            answers, prompts = [], []
            for output in outputs:
                router.worker.script = [*router.encode(output), EOS]
                answers.append(await anext(turns))
                prompts.append(router.tokenizer.decode(router.worker.prompt, False))
            await turns.aclose()
            assert answers == [("", [name for name, _ in calls])] * 2 + [("Sunny.", [])]
            found.append(prompts)
    for prompts in found:
        assert prompts == found[0]
    for earlier, later in pairwise(found[0]):
        assert later[: len(earlier)] == earlier
    assert [found[0][-1].count(text) for text in ("Hm.", REMINDER, "billing")] == [2, 2, 0]


async def test_budget_tokens_closes_the_reasoning_of_a_message(tmp_path):
    async with clients(tmp_path, "glm5") as (router, _, client):
        router.worker.script = [*router.encode("123456"), EOS]  # Each attempt begins it again.
        thinking = {"type": "enabled", "budget_tokens": 2}
        message = await client.messages.create(
            model=MODEL, max_tokens=100, messages=HELLO, thinking=thinking
        )
    assert (message.content[0].thinking, message.content[1].text) == ("12", "123456")


async def test_gpt_oss_takes_back_an_answer_that_has_its_reasoning_inline(tmp_path):
    async with clients(tmp_path, "gptoss") as (router, client, _):
        router.worker.script = [*router.encode(f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes"), EOS]
        response = await client.chat.completions.create(
            model=MODEL, messages=HELLO, extra_body={"separate_reasoning": False}
        )
    adapter = ChatTemplateAdapter(ChatTemplate(SOURCES["gptoss"], {}))

    def prompt(**fields):
        return render(adapter, [*HELLO, {"role": "assistant", **fields}, *HELLO])

    for text in (
        response.choices[0].message.content,
        f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes",
        FINAL + "Yes",
    ):
        assert prompt(content=text) == prompt(content="Yes")
    assert prompt(content="Yes", reasoning_content=f"a{FINAL}b") == prompt(content="Yes")
