"""A grammar that is slow to compile delays only the requests that use it."""

import asyncio
import json
from functools import cache
from types import SimpleNamespace

import pytest

from baton_router.errors import RequestError
from baton_router.input.grammar.compiler import MAX_WAITING_BYTES, GrammarCompiler
from baton_router.input.grammar.spec import Constraint, GrammarSpec
from tests.router.api.test_grammars import compile_processes
from tests.router.scripted import COMPLETIONS, serving, until
from tests.router.small_tokenizers import byte_level

LIMITS = SimpleNamespace(vocab_size=300, eos_tokens=(2,))
LARGE, SMALL = 16_000, 1200  # numbers of properties; compile time grows with their square


@cache
def properties(count):
    return json.dumps({f"p{index}": {} for index in range(count)}, separators=(",", ":"))


def costly(index, count=LARGE):
    source = f'{{"title":"{index:04}","properties":{properties(count)}}}'
    return GrammarSpec(
        "start: @part0", (Constraint.from_source("json_schema", source, "json_schema"),)
    )


def regex(source):
    return GrammarSpec("start: @part0", (Constraint.from_source("regex", source, "regex"),))


def forks():
    return [fork for each in compile_processes() for fork in each.children()]


@pytest.fixture
async def start(tmp_path):
    """Begins to compile a spec, and returns the task that waits for it."""
    byte_level().save(str(tmp_path / "tokenizer.json"))
    compiler, tasks = GrammarCompiler(tmp_path, timeout=600), []

    def start(spec, **caller):
        tasks.append(asyncio.create_task(compiler.compile(spec, LIMITS, **caller)))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await compiler.close()
    assert not compile_processes()


async def test_work_that_nobody_awaits_is_dropped(start):
    abandoned = [start(costly(index)) for index in range(200)]
    await until(forks)
    (process,), (fork,) = compile_processes(), forks()
    for task in abandoned:
        task.cancel()
    assert (await start(regex("a{2}" + "(?:)" * 20_000))).source
    assert not fork.is_running()
    assert compile_processes() == [process]


async def test_a_grammar_is_compiled_for_as_long_as_one_request_awaits_it(start):
    leaving, staying = start(regex("a+")), start(regex("a+"))
    await asyncio.sleep(0)
    leaving.cancel()
    assert (await staying).source


@pytest.mark.parametrize("count", [SMALL, LARGE])
async def test_a_small_grammar_does_not_wait_for_costly_ones(start, count):
    flood = [start(costly(index, count)) for index in range(200)]
    for source in "a+", "b" + "(?:)" * 5000:
        assert (await start(regex(source))).source
    assert sum(task.done() for task in flood) < 10


@pytest.mark.parametrize(("count", "sent"), [(LARGE, 400), (SMALL, 4200)])
async def test_a_full_queue_rejects_the_flood_and_not_a_small_grammar(start, count, sent):
    flood = [start(costly(index, count)) for index in range(sent)]
    assert (await start(regex("a" + "(?:)" * 5000))).source
    refused = [task.exception() for task in flood if task.done() and task.exception()]
    assert {error.status for error in refused} == {429}
    room = min(4096, MAX_WAITING_BYTES // costly(0, count).size)
    assert sent - len(refused) == pytest.approx(room, abs=2)


async def test_a_caller_with_few_large_grammars_is_not_rejected_for_one_with_many(start):
    flood = [start(costly(index), caller="many") for index in range(400)]
    other = start(regex("a" + "(?:)" * 60_000), caller="few")
    await until(forks)
    flood[0].cancel()
    assert (await other).source


async def test_a_crash_rejects_only_the_grammar_that_caused_it(start):
    crashing = start(costly(0))
    await until(forks)
    (process,), (fork,) = compile_processes(), forks()
    fork.kill()
    with pytest.raises(RequestError, match="too complex"):
        await crashing
    assert (await start(regex("a" + "(?:)" * 20_000))).source
    assert compile_processes() == [process]


async def test_a_client_that_disconnects_stops_its_grammar(tmp_path):
    async with serving(tmp_path, grammar_timeout=600) as router:
        await router.join()
        schema = costly(0).constraints[0].source
        sending = asyncio.create_task(router.post(COMPLETIONS, json_schema=schema))
        await until(forks)
        (fork,) = forks()
        fork.suspend()  # so that it cannot end by itself
        sending.cancel()
        await until(lambda: not fork.is_running())


async def test_a_grammar_that_times_out_in_the_fast_process_gets_the_full_timeout(start, tmp_path):
    assert (await start(costly(0, SMALL))).source
    hasty = GrammarCompiler(tmp_path, timeout=0.3)
    with pytest.raises(RequestError, match=r"over 0\.3 s"):
        await hasty.compile(costly(0), LIMITS)
    await hasty.close()


@pytest.fixture
async def check(tmp_path):
    byte_level().save(str(tmp_path / "tokenizer.json"))
    compiler = GrammarCompiler(tmp_path, timeout=0.3)
    yield lambda schema, text: compiler.check(
        Constraint.from_schema(schema, "response_format"), text, LIMITS, caller=""
    )
    await compiler.close()


async def test_a_violation_names_its_keyword_and_its_place(check):
    schema = {"properties": {"tags": {"uniqueItems": True}}}
    await check(schema, '{"tags": [1, 2]}')
    with pytest.raises(RequestError, match="`uniqueItems` fails at `/tags`") as caught:
        await check(schema, '{"tags": [1, 1]}')
    error = caught.value
    assert (error.status, error.code, error.param) == (400, "schema_violation", "response_format")
    with pytest.raises(RequestError, match="cannot be read as JSON"):
        await check(schema, '{"tags": ')


async def test_a_costly_check_is_stopped_and_the_next_one_runs(check):
    twice = {n: {"allOf": [{"$ref": f"#/$defs/{n + 1}"} for _ in "ab"]} for n in range(60)}
    schema = {"$ref": "#/$defs/0", "$defs": twice | {60: {"type": "integer"}}}
    with pytest.raises(RequestError, match=r"takes over 0\.3 s to check"):
        await check(json.dumps(schema), "1")
    await check({"type": "integer"}, "1")
