"""A finished answer or call that breaks a rule that no grammar holds is an error."""

import pytest

from baton_router.output.tool_call_formats import find_format
from tests.router.scripted import CHAT, COMPLETIONS, EOS, TEMPLATE, expect_error, serving

UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
TOOL = {"name": "f", "parameters": {"properties": {"a": UNIQUE}}, "strict": True}


async def test_content_is_checked_after_its_reasoning_unless_it_is_cut_off(tmp_path):
    async with serving(
        tmp_path, template=TEMPLATE + "<think>", disable_jump_forward=True
    ) as router:
        await router.join()
        routes = (
            (CHAT, {}),
            (CHAT, {"separate_reasoning": False}),
            (COMPLETIONS, {"prompt": "<think>"}),
        )
        for path, fields in routes:
            fields |= {"json_schema": UNIQUE, "max_tokens": 100}
            router.worker.script = [*router.encode("Hm.</think>[1, 2]"), EOS]
            assert (await router.post(path, **fields))["choices"][0]["finish_reason"] == "stop"

            router.worker.script = [*router.encode("Hm.</think>[1, 1]"), EOS]
            error = await expect_error(router.send(path, **fields))
            assert (error["code"], "uniqueItems" in error["message"]) == ("schema_violation", True)
            *chunks, last = await router.stream(path, **fields)
            assert last["error"] == error
            assert not any(each["choices"][0]["finish_reason"] for each in chunks)
            cut = await router.post(path, **fields | {"max_tokens": len(router.worker.script) - 2})
            assert cut["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("parser", ["qwen", "qwen3_coder"])
async def test_a_strict_call_is_checked_and_any_other_is_not(tmp_path, parser):
    async with serving(tmp_path, tool_call_parser=parser) as router:
        await router.join(context_length=2048)
        tools = [{"type": "function", "function": each} for each in (TOOL, {"name": "g"})]
        render = find_format("", parser)[1].render
        calls = [("g", '{"a": [1, 1]}'), ("f", '{"a": [1, 2]}')]
        router.worker.script = [*router.encode(render(calls)), EOS]
        assert (await router.post(CHAT, tools=tools))["choices"][0]["finish_reason"] == "tool_calls"

        router.worker.script = [*router.encode(render([*calls, ("f", '{"a": [1, 1]}')])), EOS]
        error = await expect_error(router.send(CHAT, tools=tools))
        assert (error["code"], error["param"]) == (
            "schema_violation",
            "tools[0].function.parameters",
        )
