"""Grammar masks are computed on threads, where a grammar's cost delays only its own requests."""

import asyncio
import os
import sys
import threading
from queue import SimpleQueue
from time import process_time, thread_time

import numpy as np
import pytest
from llguidance import LLMatcher

from baton.engine import structured_output as module
from baton.engine.grammar_threads import GrammarTasks, GrammarThreadPool
from baton.engine.structured_output import LLGuidanceBackend
from baton.scheduler.events import MaskRequest
from baton.scheduler.request import Request
from baton_common.grammar import (
    GrammarError,
    compile_grammar,
    consume_forced_tokens,
    load_grammar_tokenizer,
)
from baton_proto.v1.worker_pb2 import Grammar, Sampling, Submit
from baton_router.input.grammar.compile_worker import compile_spec
from baton_router.input.grammar.spec import Constraint, GrammarSpec
from tests.router.small_tokenizers import byte_level

TOKENIZER = byte_level()
VOCAB_SIZE, EOS = 300, 2
AMBIGUOUS = "start: a\na: a a | /[a-z ]/"
TIMEOUT_SECONDS = 60  # only a test that fails waits for so long

regex = LLMatcher.grammar_from_regex


@pytest.fixture
def tokenizer(tmp_path):
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    return load_grammar_tokenizer(tmp_path, VOCAB_SIZE, [EOS])


@pytest.fixture
def backend(request, tmp_path, tokenizer):
    return LLGuidanceBackend(tmp_path, getattr(request, "param", VOCAB_SIZE), [EOS], 1)


def encode(text):
    return TOKENIZER.encode(text).ids


async def constrained_request(backend, source, output="", call="call", compile_seconds=0):
    tokens = np.array([5, *encode(output)], "<i4")
    submit = Submit(
        tokens=tokens.tobytes(), num_prior_output_tokens=len(tokens) - 1, max_tokens=10_000
    )
    submit.MergeFrom(Submit(call_id=call, sampling=Sampling(stop_tokens=[EOS])))
    request = Request.from_submit("id", 0, submit)
    grammar = Grammar(source=source, jump_forward=True, compile_seconds=compile_seconds)
    request.matcher, request.mask = await backend.create_matcher(request, grammar)
    return request


async def next_mask(backend, request, text):
    request.start_decode(encode(text))
    event = asyncio.get_running_loop().create_future()
    backend.submit([MaskRequest(request, request.output_tokens, 5000, True)], event.set_result)
    ((_, result),) = (await event).results
    request.start_decode(result.forced_tokens)
    return result


@pytest.fixture
def held_compiles(monkeypatch):
    """A grammar with the word "held" in it compiles only once the event is set."""
    release, compiled = threading.Event(), []

    def compile_later(tokenizer, source):
        compiled.append(source)
        if "held" in source:
            release.wait(TIMEOUT_SECONDS)
        return compile_grammar(tokenizer, source)

    monkeypatch.setattr(module, "compile_grammar", compile_later)
    yield release, compiled
    release.set()


async def test_long_forced_text_is_taken_in_several_jumps(backend, tokenizer):
    source = regex(r"[0-9](xy){300}[0-9]")
    request = await constrained_request(backend, source)
    jumps = [(await next_mask(backend, request, "1")).forced_tokens]
    while jumps[-1]:
        jumps.append((await next_mask(backend, request, "")).forced_tokens)
    matcher = compile_grammar(tokenizer, source)
    matcher.consume_tokens(encode("1"))
    forced = [token for jump in jumps for token in jump]
    assert forced == consume_forced_tokens(matcher, 5000, 10**9)
    assert TOKENIZER.decode(forced) == "xy" * 300
    assert len(jumps[0]) < 100


async def test_too_much_forced_text_ends_only_the_request_that_reaches_it(backend):
    source = regex(r"1x{20000}|2[a-z]+")
    request, other = (
        await constrained_request(backend, source),
        await constrained_request(backend, source),
    )
    assert "in a row" in (await next_mask(backend, request, "1")).error
    assert not (await next_mask(backend, other, "2")).error


def test_too_much_forced_text_at_the_start_is_refused_by_the_router(tokenizer):
    spec = GrammarSpec("start: @part0", (Constraint("regex", "x{20000}", "regex"),))
    assert "in a row" in compile_spec(spec, tokenizer, None).error


@pytest.mark.parametrize("large_from", [0, 60], ids=["through an executor", "directly"])
async def test_replaying_an_output_gives_the_mask_that_follows_it(
    backend, tokenizer, monkeypatch, large_from
):
    monkeypatch.setattr(module, "_LARGE_GRAMMAR_SECONDS", large_from)
    monkeypatch.setattr(module, "_SLICE_SECONDS", 0)
    source, output = 'start: "(" start ")" | /[0-9]/', "(" * 9 + "7" + ")" * 8
    request = await constrained_request(backend, source, output)
    matcher = compile_grammar(tokenizer, source)
    assert matcher.consume_tokens(encode(output))
    assert request.mask.tobytes() == matcher.compute_bitmask()
    with pytest.raises(GrammarError):
        await constrained_request(backend, source, "(7))(")


async def test_no_call_into_llguidance_is_on_the_event_loop(backend):
    calls = []

    def record(frame, event, function):
        if event == "c_call" and isinstance(getattr(function, "__self__", None), LLMatcher):
            calls.append(function.__name__)

    sys.setprofile(record)
    try:
        request = await constrained_request(backend, regex(r"[0-9]+ is a number: [0-9]"), "12")
        result = await next_mask(backend, request, "3 ")
    finally:
        sys.setprofile(None)
    assert result.forced_tokens
    assert not calls


async def test_a_call_that_is_over_its_budget_fails_alone(backend, monkeypatch):
    other = await constrained_request(backend, AMBIGUOUS, call="other")
    monkeypatch.setattr(module, "BUDGET_SECONDS_PER_TOKEN", 0)
    with monkeypatch.context() as patch:
        patch.setattr(module, "BUDGET_RESERVE_SECONDS", 0)
        spender = await constrained_request(backend, AMBIGUOUS)
    assert "CPU time" in (await next_mask(backend, spender, "a")).error
    with pytest.raises(GrammarError, match="CPU time"):
        await constrained_request(backend, AMBIGUOUS)  # another sample of the call
    assert not (await next_mask(backend, other, "a")).error


async def test_time_on_an_executors_thread_is_charged(backend, monkeypatch):
    charged = []
    monkeypatch.setattr(module, "_LARGE_GRAMMAR_SECONDS", 0)
    monkeypatch.setattr(
        module._CpuBudget, "spend", lambda _, seconds, tokens: charged.append(seconds)
    )
    await constrained_request(backend, AMBIGUOUS)
    monkeypatch.setattr(module._SharedGrammar, "_compute_results", fail_without_a_mask)
    began = process_time() - thread_time()
    with pytest.raises(GrammarError, match="caught up"):
        await constrained_request(backend, AMBIGUOUS, "a" * 250)
    assert sum(charged) > (process_time() - thread_time() - began) / 2


def fail_without_a_mask(grammar, matchers, thread):
    matchers[0].fail("it has caught up")


@pytest.mark.parametrize("backend", [VOCAB_SIZE, 320], indirect=True)  # 320 fills its last word
@pytest.mark.parametrize("large_from", [0, 60], ids=["through an executor", "directly"])
async def test_a_batch_gives_each_matcher_what_it_gets_alone(backend, monkeypatch, large_from):
    monkeypatch.setattr(module, "_LARGE_GRAMMAR_SECONDS", large_from)
    monkeypatch.setattr(module, "_BATCH_SECONDS", TIMEOUT_SECONDS)
    batches, fill = [], module.fill_next_token_bitmask_par

    def record(executor, rows, masks):
        batches.append(len(rows))
        fill(executor, rows, masks)

    monkeypatch.setattr(module, "fill_next_token_bitmask_par", record)
    source, texts = regex(r"1[a-z]+|2 is a number: [0-9]|3[0-9]+"), ["1", "2", "2", "31234", "4"]
    together = [await constrained_request(backend, source) for _ in texts]
    alone = [
        await next_mask(backend, await constrained_request(backend, source), text) for text in texts
    ]
    for request, text in zip(together, texts, strict=True):
        request.start_decode(encode(text))
    event = asyncio.get_running_loop().create_future()
    backend.submit(
        [MaskRequest(each, each.output_tokens, 5000, True) for each in together], event.set_result
    )
    results = dict((await event).results)
    for request, expected in zip(together, alone, strict=True):
        result = results[request]
        assert (result.forced_tokens, result.error) == (expected.forced_tokens, expected.error)
        assert np.array_equal(result.bits, expected.bits)
    assert batches == [5, 2]  # those that have jumped need a second mask
    assert alone[-1].error


async def test_an_expensive_grammar_is_not_batched(backend):
    grammar = (await constrained_request(backend, AMBIGUOUS)).matcher.grammar
    grammar.tasks.cost = 0.01
    assert grammar.batch_size == 1


def test_the_router_measures_the_time_to_compile(tokenizer):
    spec = GrammarSpec("start: @part0", (Constraint("regex", "[a-z]+", "regex"),))
    began = thread_time()
    assert 0 < compile_spec(spec, tokenizer, None).compile_seconds < thread_time() - began


@pytest.mark.parametrize("seconds", [0, 0.3], ids=["said to be quick", "known to be slow"])
async def test_a_cheap_grammar_does_not_wait_for_slow_compiles(backend, held_compiles, seconds):
    running = await constrained_request(backend, regex("[a-z]+"))
    sources = [f'start: "held {index}"' for index in range(20)]
    slow = [
        asyncio.create_task(constrained_request(backend, each, compile_seconds=seconds))
        for each in sources
    ]
    await asyncio.sleep(0)
    await constrained_request(backend, regex("[0-9]+" if seconds else "[a-z]+"))
    event = asyncio.get_running_loop().create_future()
    backend.submit([MaskRequest(running, running.output_tokens, 0, False)], event.set_result)
    await event
    assert not any(task.done() for task in slow)
    held_compiles[0].set()
    await asyncio.gather(*slow)


async def test_the_quicker_compile_goes_first(backend, held_compiles):
    release, compiled = held_compiles
    seconds = {f'start: "held {index}"': 5 for index in range(12)} | {'start: "quick"': 0.1}
    tasks = [
        asyncio.create_task(constrained_request(backend, s, compile_seconds=seconds[s]))
        for s in seconds
    ]
    await asyncio.sleep(0)
    release.set()
    await asyncio.gather(*tasks)
    assert compiled.index('start: "quick"') < 12


async def test_a_compile_that_nobody_awaits_is_dropped(backend, held_compiles):
    release, compiled = held_compiles
    sources = [f'start: "held {index}"' for index in range(12)]
    *dropped, kept = (
        asyncio.create_task(constrained_request(backend, source)) for source in sources
    )
    await asyncio.sleep(0)
    for task in dropped:
        task.cancel()
    release.set()
    await kept
    assert len(compiled) <= 3  # two threads may have begun


async def test_a_mask_that_overruns_loses_its_priority_and_holds_up_no_other():
    threads, release, niceness = GrammarThreadPool(1), threading.Event(), SimpleQueue()

    def report(thread):
        niceness.put(os.getpriority(os.PRIO_PROCESS, threading.get_native_id()))
        return True

    def overrun(thread):
        release.wait(TIMEOUT_SECONDS)
        return report(thread)

    threads.submit([(GrammarTasks(0), overrun, True), (GrammarTasks(0), report, True)])
    cheap = await asyncio.to_thread(niceness.get)
    release.set()
    late = await asyncio.to_thread(niceness.get)
    threads.submit([(GrammarTasks(1), report, False)])
    expensive = await asyncio.to_thread(niceness.get)
    own = os.getpriority(os.PRIO_PROCESS, 0)
    assert (cheap, late, expensive) == (own, min(own + 10, 19), min(own + 10, 19))


async def draft_masks(request, text):
    masks = await asyncio.wrap_future(request.matcher.mask_drafts(encode(text)))
    return [mask.tolist() for mask in masks]


# llguidance cannot roll back a grammar that has `max_tokens`.
@pytest.mark.parametrize("source", [regex("[ab]{2}[cd]{2}"), "start: a\na[max_tokens=4]: /[a-d]+/"])
async def test_drafts_get_the_masks_of_real_tokens_and_leave_the_matcher_alone(backend, source):
    request = await constrained_request(backend, source)
    masks = await draft_masks(request, "abcd")
    assert await draft_masks(request, "abxd") == masks[:2]
    assert await draft_masks(request, "x") == []
    assert masks == [(await next_mask(backend, request, each)).bits.tolist() for each in "abcd"]


async def test_costly_drafts_end_the_drafts_of_their_call_and_not_its_output(backend, monkeypatch):
    monkeypatch.setattr(module, "_DRAFT_RESERVE_SECONDS", 1e-9)
    monkeypatch.setattr(module, "CHEAP_SECONDS", 1)
    request = await constrained_request(backend, regex("[ab]*"))
    other = await constrained_request(backend, regex("[ab]*"), call="other")
    await draft_masks(request, "ab")
    assert (request.matcher.can_mask_drafts, other.matcher.can_mask_drafts) == (False, True)
    assert not (await next_mask(backend, request, "a")).error
    assert request.matcher.can_mask_drafts


async def test_a_call_has_no_drafts_for_a_while_after_their_masks_were_late(backend):
    request = await constrained_request(backend, regex("[ab]*"))
    assert request.matcher.mask_drafts(encode("ab")).cancel()
    await asyncio.sleep(0)  # for the event loop to pass the task on
    await next_mask(backend, request, "a")
    assert not request.matcher.can_mask_drafts
    await next_mask(backend, request, "ab" * 50)
    assert request.matcher.can_mask_drafts
