"""The fields that OpenAI's, vLLM's and SGLang's clients send are honored, accepted or refused."""

from baton_router.api.body import IGNORED_HEADER
from baton_router.api.openai import responses
from tests.router.scripted import (
    CHAT,
    COMPLETIONS,
    EOS,
    GENERATE,
    HELLO,
    TEMPLATE,
    expect_error,
    expect_grpc_error,
    serving,
)

CONTINUED = {
    "messages": [*HELLO, {"role": "assistant", "content": "Well"}],
    "continue_final_message": True,
}


async def test_a_field_that_changes_no_answer_is_accepted(router):
    plain = await router.post(CHAT, max_tokens=3)
    fields = {"store": True, "service_tier": "flex", "prompt_cache_retention": "24h"}
    fields |= {"prediction": {"type": "content", "content": "Bye"}, "stream_reasoning": False}
    fields |= {"prompt_cache_options": {"ttl": "30m"}, "stream_interval": 4, "routed_dp_rank": 1}
    assert (await router.post(CHAT, max_tokens=3, **fields))["choices"] == plain["choices"]
    options = {"include_obfuscation": True}
    async with router.send(CHAT, stream=True, stream_options=options, **fields) as response:
        assert (response.status, response.headers.get(IGNORED_HEADER)) == (200, None)


async def test_a_field_that_would_change_the_answer_is_refused_by_name(router):
    for path, name, value in [
        (CHAT, "verbosity", "low"),
        (CHAT, "input_ids", [5]),
        (CHAT, "add_special_tokens", True),
        (CHAT, "repetition_detection", {"min_count": 3}),
        (COMPLETIONS, "logprob_token_ids", [5]),
        (COMPLETIONS, "thinking_token_budget", 5),
        (GENERATE, "max_thinking_tokens", 5),
    ]:
        error = await expect_error(router.send(path, **{name: value}))
        assert (error["code"], error["param"]) == ("unsupported_parameter", name)


async def test_a_chat_has_its_token_ids_where_each_peer_puts_them(router):
    output = router.worker.script[:40]
    whole = await router.post(CHAT, max_tokens=40, n=2, return_token_ids=True)
    assert whole["prompt_token_ids"] == router.worker.prompt
    for choice in whole["choices"]:
        assert choice["token_ids"] == choice["response_token_ids"] == output
        assert choice["prompt_token_ids"] == router.worker.prompt
    first, *rest = await router.stream(CHAT, max_tokens=40, return_token_ids=True)
    assert first["prompt_token_ids"] == router.worker.prompt
    assert not any("prompt_token_ids" in chunk for chunk in rest)
    assert [t for chunk in (first, *rest) for t in chunk["choices"][0]["token_ids"]] == output
    [choice] = (await router.post(CHAT, max_tokens=1, return_prompt_token_ids=True))["choices"]
    assert (choice["prompt_token_ids"], "token_ids" in choice) == (router.worker.prompt, False)


async def test_each_completion_has_its_own_prompts_ids_even_with_echo(router, monkeypatch):
    monkeypatch.setattr(responses, "_IDS_PER_BATCH", 2)
    prompts, output = [[70, 71, 72], [80]], router.worker.script[:3]
    fields = {"prompt": prompts, "max_tokens": 3, "echo": True, "return_token_ids": True}
    whole = (await router.post(COMPLETIONS, **fields))["choices"]
    chunks = await router.stream(COMPLETIONS, stream_options={"include_usage": True}, **fields)
    for index, prompt in enumerate(prompts):
        assert (whole[index]["prompt_token_ids"], whole[index]["token_ids"]) == (prompt, output)
        items = [item for chunk in chunks for item in chunk["choices"] if item["index"] == index]
        assert items[0]["prompt_token_ids"] == prompt
        assert [token for item in items for token in item["token_ids"]] == output
    assert chunks[-1]["usage"]["completion_tokens"] == 6


async def test_samples_may_repeat_only_so_many_prompt_ids(router, monkeypatch):
    monkeypatch.setattr(responses, "MAX_REPEATED_ITEMS", 10)
    for stream in False, True:
        error = await expect_error(router.send(CHAT, n=2, stream=stream, return_token_ids=True))
        assert (error["param"], router.worker_pool.num_active) == ("n", 0)


async def test_vllms_request_id_and_its_token_labels_are_honored(router):
    fields = {"request_id": "mine", "return_tokens_as_token_ids": True}
    response = await router.post(COMPLETIONS, max_tokens=1, logprobs=0, **fields)
    assert response["id"] == "mine"
    assert response["choices"][0]["logprobs"]["tokens"] == [f"token_id:{router.worker.script[0]}"]


async def test_reasoning_is_counted_and_sent_under_one_name(tmp_path):
    async with serving(tmp_path, template=TEMPLATE + "<think>{# </think> #}") as router:
        await router.join()
        router.worker.script = [*router.encode("Hmm</think>Yes"), EOS]
        for include, names in (None, ["reasoning_content"]), (True, ["reasoning"]), (False, []):
            whole = await router.post(CHAT, include_reasoning=include)
            expected = {"role": "assistant", "content": "Yes"} | dict.fromkeys(names, "Hmm")
            assert whole["choices"][0]["message"] == expected | {"refusal": None}
            chunks = await router.stream(CHAT, include_reasoning=include)
            deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
            keys = set().union(*deltas)
            assert {key: "".join(d.get(key, "") for d in deltas) for key in keys} == expected
        usage = whole["usage"]
        count = usage["completion_tokens_details"]["reasoning_tokens"]
        assert 0 < count == usage["reasoning_tokens"] <= usage["completion_tokens"]
        replies = [reply async for reply in router.call(messages=HELLO)]
        assert "".join(reply.reasoning_content for reply in replies) == "Hmm"
        assert 0 < replies[-1].meta_info.reasoning_tokens <= usage["completion_tokens"]


async def test_grpc_checks_its_reasoning_controls(router):
    for name, fields in [
        ("reasoning_effort", {"messages": HELLO, "reasoning_effort": "huge"}),
        ("thinking_token_budget", {"messages": HELLO, "thinking_token_budget": -2}),
        ("continue_final_message", {"text": "Hi", "continue_final_message": True}),
        ("continue_final_message", CONTINUED | {"add_generation_prompt": True}),
    ]:
        assert (await expect_grpc_error(router.call(**fields)))[1:] == ("invalid_value", name)


async def test_chat_grpc_and_tokenize_render_the_same_continued_prompt(tmp_path):
    async with serving(tmp_path, template="{{ reasoning_effort }}" + TEMPLATE) as router:
        await router.join()
        fields = CONTINUED | {"reasoning_effort": "low"}
        await router.post(CHAT, max_tokens=1, **fields)
        prompt = router.worker.prompt
        text = router.tokenizer.decode(prompt)
        assert text.startswith("low")
        assert text.endswith("[assistant]Well")
        assert (await router.post("/tokenize", **fields))["tokens"] == prompt
        await router.call(sampling_params={"max_tokens": 1}, **fields).read()
        assert (len(router.worker.submits), router.worker.prompt) == (2, prompt)
