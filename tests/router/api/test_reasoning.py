"""Each family's reasoning through the API: its markers, its token count and its budget."""

import pytest

from baton_router.output.reasoning import find_reasoning_format
from baton_router.output.tool_call_formats import find_format
from tests.router.api.test_tools import CALLS, tools
from tests.router.input.grammar.output_model import with_markers
from tests.router.scripted import CHAT, EOS, TEMPLATE, serving

FINAL = "<|start|>assistant<|channel|>final<|message|>"
# Each family's reasoning parser and tool-call parser, and what it writes after its reasoning's end.
FAMILIES = [
    ("qwen3", "qwen3_coder", "\n\n"),
    ("gemma4", "gemma4", ""),
    ("mistral", "mistral", ""),
    ("gpt-oss", "gpt-oss", FINAL),
]
OPENS = TEMPLATE + "<think>"


@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize(("reasoning_parser", "tool_parser", "gap"), FAMILIES)
async def test_reasoning_is_separated_and_counted_at_any_batching(
    tmp_path, markers, reasoning_parser, tool_parser, gap
):
    fmt, (_, calls) = find_reasoning_format("", reasoning_parser), find_format("", tool_parser)
    tokenizer = with_markers(f"{fmt.start} {fmt.end} {gap} {calls.markup}", markers)
    parsers = {"reasoning_parser": reasoning_parser, "tool_call_parser": tool_parser}
    async with serving(tmp_path, tokenizer, **parsers) as router:
        await router.join(context_length=2048)
        reasoning = f"{fmt.start}So: 한.{fmt.end}"
        call = gap.partition("<|channel|>")[0] + calls.render(CALLS[:1])
        for router.worker.batch in 1, 5, 1000:
            for rest, stop in (f"{gap}Yes: no", [":", "final", "\n"]), (call, []):
                router.worker.script = [*router.encode(reasoning + rest), EOS]
                response = await router.post(CHAT, tools=tools(), stop=stop)
                message = response["choices"][0]["message"]
                assert message["reasoning_content"] == "So: 한."
                assert message["content"] == ("Yes" if stop else None)
                found = [each["function"] for each in message.get("tool_calls", [])]
                assert [tuple(each.values()) for each in found] == ([] if stop else CALLS[:1])
                details = response["usage"]["completion_tokens_details"]
                assert details["reasoning_tokens"] == len(router.encode("So: 한."))


async def test_a_call_ends_the_reasoning_its_count_and_its_budget(tmp_path):
    async with serving(tmp_path, template=OPENS) as router:
        await router.join(context_length=2048)
        router.worker.script = [
            *router.encode(f"Hmm{find_format('', 'qwen')[1].render(CALLS)}"),
            EOS,
        ]
        response = await router.post(CHAT, tools=tools(), thinking_token_budget=40)
    (choice,) = response["choices"]
    assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == (
        "Hmm",
        "tool_calls",
    )
    assert response["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3
    assert len(router.worker.submits) == 1


async def test_a_thinking_budget_closes_the_reasoning_and_the_answer_goes_on(tmp_path):
    """The scripted worker begins its script again for the second attempt."""
    async with serving(tmp_path, template=OPENS) as router:
        await router.join()
        router.worker.script = [*router.encode("12한456"), EOS]
        for router.worker.batch in 1, 4, 100:
            # The fourth token is in the middle of a character.
            for budget, reasoning in (0, ""), (2, "12"), (4, "12한"), (6, "12한4"):
                response = await router.post(CHAT, thinking_token_budget=budget, logprobs=True)
                (choice,), resumed = response["choices"], router.worker.submits[-1]
                assert choice["message"].get("reasoning_content", "") == reasoning
                assert (choice["message"]["content"], choice["finish_reason"]) == (
                    "12한456",
                    "stop",
                )
                output = router.encode(f"{reasoning}</think>")
                assert router.worker.prompt[-resumed.num_prior_output_tokens :] == output
                num_tokens = len(output) + len(router.worker.script)
                assert response["usage"]["completion_tokens"] == num_tokens
                assert len(choice["logprobs"]["content"]) == num_tokens

        (choice,) = (await router.post(CHAT, thinking_token_budget=2, max_tokens=4))["choices"]
        assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == ("12", "length")
        response = await router.post(CHAT, thinking_token_budget=2, n=2)
        assert [each["message"]["content"] for each in response["choices"]] == ["12한456"] * 2
        replies = [
            reply
            async for reply in router.call(messages=[{"role": "user"}], thinking_token_budget=2)
        ]
        assert replies[-1].meta_info.migrations == 0


async def test_reasoning_that_ends_within_its_budget_is_left_alone(tmp_path):
    async with serving(tmp_path, template=TEMPLATE + "{# <think> #}") as router:
        await router.join()
        for text in "<think>12</think>345678901234567890", "345678901234567890":
            router.worker.script = [*router.encode(text), EOS]
            response = await router.post(CHAT, thinking_token_budget=12)
            assert response["choices"][0]["message"]["content"] == "345678901234567890"
        assert len(router.worker.submits) == 2


async def test_a_model_that_closes_its_reasoning_at_the_budget_is_not_restarted(tmp_path):
    async with serving(tmp_path, with_markers("</think>", "added"), template=OPENS) as router:
        await router.join()
        router.worker.script = [*router.encode("12</think>34"), EOS]
        response = await router.post(CHAT, thinking_token_budget=2)
        assert response["choices"][0]["message"]["content"] == "34"
        assert len(router.worker.submits) == 1


async def test_a_stop_string_inside_a_required_call_cuts_it_off_without_an_error(tmp_path):
    async with serving(tmp_path, tool_call_parser="qwen3_coder") as router:
        await router.join(context_length=2048)
        text = find_format("", "qwen3_coder")[1].render(CALLS[:1])
        router.worker.script = [*router.encode(text), EOS]
        response = await router.post(CHAT, tools=tools(), tool_choice="required", stop="<parameter")
    (choice,) = response["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == ""
    assert choice["finish_reason"] == "stop"


async def test_a_call_does_not_end_the_reasoning_before_constrained_content(tmp_path):
    async with serving(tmp_path, template=OPENS) as router:
        await router.join(context_length=2048)
        call = find_format("", "qwen")[1].render(CALLS[:1])
        router.worker.script = [*router.encode(f"{call}</think>{{}}"), EOS]
        response = await router.post(CHAT, tools=tools(), response_format={"type": "json_object"})
    message = response["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (call, "{}")


@pytest.mark.parametrize(
    ("prefill", "reasoning", "content"),
    [
        ("It is", None, " a</think>b"),
        ("<think>It is", "a", "b"),
        ("<think>x</think>", None, " a</think>b"),
    ],
)
async def test_a_prefill_is_continued_where_it_ends(tmp_path, prefill, reasoning, content):
    async with serving(tmp_path, reasoning_parser="deepseek-r1") as router:
        await router.join()
        router.worker.script = [*router.encode(" a</think>b"), EOS]
        messages = [
            {"role": "user", "content": "<think>"},
            {"role": "assistant", "content": prefill},
        ]
        response = await router.post(CHAT, messages=messages, continue_final_message=True)
    message = response["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)
