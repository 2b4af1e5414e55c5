"""Every API gives the same answer, however many tokens a worker's steps yield."""

import pytest

from baton_proto.v1.inference_pb2 import SamplingParams
from baton_router.output.tool_call_formats import find_format
from baton_router.routing.draft_history import DraftHistory
from tests.router.api.test_tools import CALLS, tools
from tests.router.scripted import (
    CHAT,
    COMPLETIONS,
    EOS,
    GENERATE,
    HELLO,
    TEMPLATE,
    events,
    named_events,
    serving,
    until,
)
from tests.support.prometheus import value

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
STEP_SIZES = 1, 2, 3, 7, 17
KEPT, STOP = "0ü23", "4ü5"
CALL = find_format("", "qwen")[1].render(CALLS[:1])
THINKS = {"chat_template_kwargs": {"mood": "<think>"}}


@pytest.fixture
async def router(tmp_path):
    async with serving(tmp_path, template=TEMPLATE + "{# <think></think> #}") as router:
        await router.join(context_length=2048, speculative_algorithm="NGRAM")
        say(router, f"{KEPT}{STOP}6789")
        yield router


def say(router, text):
    router.worker.script = [*router.encode(text), EOS]


def at_each_step_size(router):
    for router.worker.batch in STEP_SIZES:
        yield router.worker.batch


async def chunks_of(router, path, stream, **fields):
    return await router.stream(path, **fields) if stream else [await router.post(path, **fields)]


def logprobs_of(ids):
    return [-position for position in range(len(ids))]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stop_string_cuts_a_native_answer_at_its_last_token(router, stream):
    ids = router.encode(KEPT + STOP)
    for _ in at_each_step_size(router):
        fields = {"sampling_params": {"stop": STOP}, "return_logprob": True}
        *_, last = await chunks_of(router, GENERATE, stream, **fields)
        meta = last["meta_info"]
        assert (last["text"], last["output_ids"], meta["completion_tokens"]) == (
            KEPT,
            ids,
            len(ids),
        )
        assert [each[0] for each in meta["output_token_logprobs"]] == logprobs_of(ids)
        assert meta["finish_reason"] == {"type": "stop", "matched": STOP}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_stop_string_cuts_each_openai_choice_at_its_last_token(router, path, stream):
    ids, fields = router.encode(KEPT + STOP), {"stop": STOP, "n": 2, "return_token_ids": True}
    fields |= {"logprobs": True if path == CHAT else 0, "max_tokens": 50}
    fields |= {"stream_options": {"include_usage": True}} if stream else {}
    for _ in at_each_step_size(router):
        chunks = await chunks_of(router, path, stream, **fields)
        assert chunks[-1]["usage"]["completion_tokens"] == 2 * len(ids)
        for index in range(2):
            own = [each for chunk in chunks for each in chunk["choices"] if each["index"] == index]
            if path == CHAT:
                texts = [each["delta" if stream else "message"]["content"] for each in own]
                logprobs = [item["logprob"] for each in own for item in each["logprobs"]["content"]]
            else:
                texts = [each["text"] for each in own]
                logprobs = [item for each in own for item in each["logprobs"]["token_logprobs"]]
            assert ("".join(texts), logprobs) == (KEPT, logprobs_of(ids))
            assert [token for each in own for token in each["token_ids"]] == ids


async def test_a_stop_string_cuts_a_grpc_answer_at_its_last_token(router):
    ids, params = router.encode(KEPT + STOP), SamplingParams(stop=[STOP])
    for _ in at_each_step_size(router):
        replies = [r async for r in router.call(text="Hi", sampling_params=params, top_logprobs=0)]
        assert "".join(each.text for each in replies) == KEPT
        assert [token for each in replies for token in each.output_ids] == ids
        assert [item.logprob for each in replies for item in each.logprobs] == logprobs_of(ids)
        assert replies[-1].meta_info.completion_tokens == len(ids)


async def test_a_stop_sequence_cuts_a_message_at_its_last_token(router):
    say(router, f"<think>So</think>{KEPT}{STOP}6789")
    num_tokens = len(router.encode(f"<think>So</think>{KEPT}{STOP}"))
    fields = {"model": "org/tiny", "messages": HELLO, "max_tokens": 99, "stop_sequences": [STOP]}
    for _ in at_each_step_size(router):
        whole = await router.post(MESSAGES, **fields)
        assert (whole["content"][-1]["text"], whole["stop_sequence"]) == (KEPT, STOP)
        async with router.send(MESSAGES, stream=True, **fields) as response:
            *deltas, end, _ = await named_events(response)
        assert "".join(each.get("delta", {}).get("text", "") for each in deltas) == KEPT
        assert whole["usage"]["output_tokens"] == end["usage"]["output_tokens"] == num_tokens


async def test_a_responses_text_has_its_own_logprobs_although_the_markers_have_its_letters(router):
    say(router, f"<think>So</think>t{CALL}")
    position = len(router.encode("<think>So</think>"))
    functions = [{"type": "function", **each["function"]} for each in tools()]
    fields = {"input": "Hi", "tools": functions, "include": ["message.output_text.logprobs"]}
    for _ in at_each_step_size(router):
        async with router.send(RESPONSES, stream=True, **fields) as response:
            streamed = (await named_events(response))[-1]["response"]
        for document in (streamed, await router.post(RESPONSES, **fields)):
            _, message, call = document["output"]
            [text] = message["content"]
            assert [(e["token"], e["logprob"]) for e in text["logprobs"]] == [("t", -position)]
            assert (call["name"], call["arguments"]) == CALLS[0]
            assert document["usage"]["output_tokens"] == len(router.worker.script)


async def test_a_thinking_budget_replaces_the_same_token_in_any_step(router):
    say(router, "0123456789" * 3)
    script, closing = router.worker.script, router.encode("</think>")
    end = 5 + len(closing)
    fields = {"thinking_token_budget": 5, "logprobs": True, "return_token_ids": True}
    for step_size in at_each_step_size(router):
        response = await router.post(CHAT, return_spec_tokens_details=True, **THINKS, **fields)
        [choice] = response["choices"]
        assert choice["message"]["reasoning_content"] == "01234"
        assert choice["token_ids"] == [*script[:5], *closing, *script[end:]]
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert logprobs == [0 if 5 <= n < end else -n for n in range(len(script))]
        usage = response["usage"]
        assert (usage["completion_tokens"], usage["reasoning_tokens"]) == (len(script), 5)
        # The second attempt has a step for its prompt, which counts as one of decoding.
        num_steps = -(-4 // step_size) + 1 + -(-(len(script) - end - 1) // step_size)
        assert response["sglext"]["spec_tokens_details"]["spec_verify_ct"] == num_steps


async def test_a_sessions_history_ends_at_the_stop_string(router):
    for step_size in at_each_step_size(router):
        id = await router.post("/open_session", session_id=f"s{step_size}")
        fields = {"text": None, "session_params": {"id": id}, "sampling_params": {"stop": STOP}}
        first = await router.post(GENERATE, input_ids=[5], **fields)
        fields["session_params"]["rid"] = first["meta_info"]["id"]
        await router.post(GENERATE, input_ids=[6], **fields)
        assert router.worker.prompt == [5, *router.encode(KEPT + STOP), 6]


async def test_a_stop_string_that_spans_a_failover_ends_the_answer(router):
    whole, ids, victim = router.worker.script, router.encode(KEPT + STOP), router.worker
    victim.script, victim.batch = ids[:-2], 3
    fields = {"sampling_params": {"stop": STOP}, "return_logprob": True}
    async with router.send(GENERATE, stream=True, **fields) as response:
        await until(lambda: victim.submits)
        await router.join(context_length=2048, speculative_algorithm="NGRAM")
        router.worker.script, router.worker.batch = whole, 7
        victim.die()
        *_, last = await events(response)
    meta = last["meta_info"]
    assert (last["text"], last["output_ids"], meta["migrations"]) == (KEPT, ids, 1)
    assert [each[0] for each in meta["output_token_logprobs"]] == logprobs_of(ids)


async def test_every_token_of_a_step_has_an_inter_token_latency(router):
    router.worker.script, router.worker.batch = [7], 5
    async with router.send(GENERATE, stream=True, sampling_params={"max_new_tokens": 6}) as reply:
        await reply.content.readuntil(b"\n\n")
        router.worker.finish(8, 9, 10, 11, 12)
        await reply.read()
    text = await (await router.http.get("/metrics")).text()
    assert value(text, "baton_inter_token_latency_seconds_count") == 5
    gaps, total, first = (
        value(text, f"baton_{name}_seconds_sum")
        for name in ("inter_token_latency", "e2e_request_latency", "time_to_first_token")
    )
    assert gaps == pytest.approx(total - first)


async def test_an_answer_reports_its_drafts_as_sglang_does(router):
    say(router, "0123456789")  # After the first token come steps of 4, 4 and 2 tokens.
    router.worker.batch = 4
    expected = {"spec_accept_length": 11 / 3, "spec_accept_rate": 7 / 10, "spec_verify_ct": 3}
    expected |= {"spec_num_proposed_drafts": 10, "spec_num_correct_drafts": 7}
    assert (await router.post(GENERATE))["meta_info"].items() >= expected.items()
    *_, reply = [each async for each in router.call(text="Hi")]
    assert {name: getattr(reply.meta_info, name) for name in expected} == expected
    *_, last = await router.stream(CHAT, return_spec_tokens_details=True)
    assert last["sglext"] == {"spec_tokens_details": expected}
    both = await router.post(COMPLETIONS, return_spec_tokens_details=True, n=2)
    assert both["sglext"] == {"spec_tokens_details": [expected] * 2}

    cut = (await router.post(GENERATE, sampling_params={"stop": "6"}))["meta_info"]
    assert (cut["spec_verify_ct"], cut["spec_num_correct_drafts"]) == (2, 4)
    one = await router.post(GENERATE, sampling_params={"max_new_tokens": 1})
    assert not one["meta_info"].keys() & expected


async def test_a_worker_without_a_drafter_reports_no_drafts(tmp_path):
    async with serving(tmp_path) as router:
        await router.join()
        assert "spec_verify_ct" not in (await router.post(GENERATE))["meta_info"]
        assert "sglext" not in await router.post(COMPLETIONS, return_spec_tokens_details=True)


def test_a_history_that_was_cut_goes_on_from_the_cut():
    history = DraftHistory()
    history.add(1, 5, 3)
    history.add(6, 4, 4)
    assert [history.totals(n) for n in (1, 2, 5, 6, 8, 11)] == [
        *((0, 0), (2, 0), (5, 3), (5, 3), (6, 4), (9, 7))
    ]
    history.truncate(3)
    history.add(4, 2, 2)
    assert [history.totals(n) for n in (3, 4, 7)] == [(3, 1), (3, 1), (5, 3)]
