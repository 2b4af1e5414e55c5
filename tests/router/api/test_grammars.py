"""A grammar is either enforced, or rejected by its field's name before it reaches a worker."""

import asyncio
import json

import psutil
import pytest

from tests.router.scripted import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    expect_error,
    expect_grpc_error,
    serving,
    until,
)

SLOW = {"allOf": [{"anyOf": [{"required": [f"{k}{i}"]} for k in "abc"]} for i in range(16)]}


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def compile_processes():
    children = psutil.Process().children()
    return [
        each for each in children if "baton_router.input.grammar.compile_worker" in each.cmdline()
    ]


async def test_what_cannot_be_enforced_is_named(router):
    for word, schema in [
        ("required", {"required": "name"}),
        ("text", {"type": "text"}),
        ("(a", {"type": "string", "pattern": "(a"}),
        ("leads back", {"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        ("$defs/gone", {"$ref": "#/$defs/gone"}),
        ("file:///schema.json", {"$ref": "file:///schema.json"}),
        ("minimum", {"type": "integer", "minimum": 5, "maximum": 4}),
        ("x-guidance", {"x-guidance": {"lenient": True}}),
    ]:
        error = await expect_error(router.send(CHAT, response_format=response_format(schema)))
        assert error["param"] == "response_format"
        assert word in error["message"]
    assert not router.worker.submits


async def test_a_broken_grammar_is_rejected_on_every_api(router):
    for name, source in [
        ("regex", "(a"),
        ("regex", r"(a)\1"),
        ("regex", "a" * 300_000),
        ("ebnf", "root ::= missing"),
        ("ebnf", "::="),
        ("json_schema", "{"),
        ("json_schema", "[]"),
        ("json_schema", '{"items":' * 1000 + "{}" + "}" * 1000),
    ]:
        assert (await expect_error(router.send(COMPLETIONS, **{name: source})))["param"] == name
        error = await expect_error(router.send(GENERATE, sampling_params={name: source}))
        _, *over_grpc = await expect_grpc_error(
            router.call(text="Hi", sampling_params={name: source})
        )
        assert [error["code"], error["param"]] == over_grpc
    error = await expect_error(
        router.send(CHAT, regex="a", response_format={"type": "json_object"})
    )
    assert "cannot be given with `regex`" in error["message"]
    assert not router.worker.submits


async def test_every_field_for_a_schema_gives_the_same_grammar(router):
    schema = {"type": "integer"}
    for fields in [
        {"response_format": response_format(schema)},
        {"json_schema": json.dumps(schema)},
        {"guided_json": schema},
        {"structured_outputs": {"json": schema}},
    ]:
        await router.post(CHAT, max_tokens=1, **fields)
    (source,) = {submit.grammar.source for submit in router.worker.submits}
    assert "integer" in source


async def test_a_forced_prefix_is_appended_to_the_prompt(router):
    router.say("7")
    response = await router.post(
        GENERATE, sampling_params={"regex": r"No\. \d", "max_new_tokens": 5}
    )
    assert (response["text"], response["meta_info"]["forced_tokens"]) == ("No. 7", 4)
    assert router.worker.prompt == router.encode("HiNo. ")
    assert response["meta_info"]["prompt_tokens"] == 2


async def test_a_slow_grammar_is_given_up_and_delays_no_other(tmp_path):
    async with serving(tmp_path, grammar_timeout=0.5) as router:
        await router.join()
        await router.post(COMPLETIONS, regex="a+")
        (process,) = compile_processes()
        process.suspend()
        slow = asyncio.create_task(expect_error(router.send(COMPLETIONS, regex="b+")))
        await asyncio.sleep(0.1)
        await router.post(COMPLETIONS, regex="a+")
        assert not slow.done()
        assert "over 0.5 s" in (await slow)["message"]
        assert not process.is_running()
        await router.post(COMPLETIONS, regex="b+")
        assert (await expect_error(router.send(COMPLETIONS, json_schema=SLOW)))[
            "param"
        ] == "json_schema"
    assert not compile_processes()


async def test_a_compiler_that_died_is_replaced(router):
    await router.post(COMPLETIONS, regex="a+")
    (process,) = compile_processes()
    process.kill()
    await until(lambda: not process.is_running())
    await router.post(COMPLETIONS, regex="b+")


async def test_only_the_latest_grammars_are_remembered(router, monkeypatch):
    monkeypatch.setattr("baton_router.input.grammar.compiler._MAX_CACHED_GRAMMARS", 2)
    for regex in "a+", "b+", "c+":
        await router.post(COMPLETIONS, regex=regex)
    (process,) = compile_processes()
    process.kill()
    await until(lambda: not process.is_running())
    await router.post(COMPLETIONS, regex="b+")
    assert not compile_processes()
    await router.post(COMPLETIONS, regex="a+")
    assert compile_processes()


async def test_a_bad_whitespace_pattern_fails_start_up(tmp_path):
    with pytest.raises(Exception, match="--constrained-json-whitespace-pattern"):
        async with serving(tmp_path, constrained_json_whitespace_pattern="("):
            pass
