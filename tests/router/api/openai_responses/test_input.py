"""How `/v1/responses` turns a request into a prompt."""

from tests.router.api.openai_responses.client import (
    CITY,
    PATCH,
    RESPONSES,
    WEATHER,
    call_text,
    create,
    prompt_text,
    responses_router,
    say,
    stream,
)
from tests.router.scripted import CHAT, expect_error, serving


def message(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": t} for t in texts]}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"About {name}.", "tools": tools}


def output_of(call, output):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}


async def test_items_render_to_the_same_tokens_as_a_chat(router):
    calls = [("c1", '{"city": "Oslo"}'), ("c2", '{"city": "Rome"}')]
    tool_calls = [{"id": id, "function": {"name": "weather", "arguments": a}} for id, a in calls]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Use tools."},
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("Oslo", "Rome")]},
        {"role": "assistant", "content": "Ok", "reasoning_content": "Hm", "tool_calls": tool_calls},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
        {"role": "tool", "tool_call_id": "c2", "content": "Sun"},
        {"role": "assistant", "content": "I cannot."},
        {"role": "user", "content": "Why?"},
    ]
    function = {key: WEATHER[key] for key in ("name", "description", "parameters")}
    await router.post(CHAT, messages=messages, tools=[{"function": function}])
    expected = router.worker.prompt
    call_items = [
        {"type": "function_call", "call_id": id, "name": "weather", "arguments": arguments}
        for id, arguments in calls
    ]
    items = [
        {"role": "developer", "content": "Use tools."},
        message("user", "Oslo", "Rome"),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        message("assistant", "Ok"),
        *call_items,
        output_of(call_items[0], "Rain"),
        output_of(call_items[1], [{"type": "input_text", "text": "Sun"}]),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]},
        message("user", "Why?"),
    ]
    await create(router, instructions="Be brief.", input=items, tools=[WEATHER])
    assert router.worker.prompt == expected


async def test_a_codex_turn_extends_the_previous_prompt_and_output(router):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
    request = {
        "model": "org/tiny",
        "instructions": "You are a coding agent.",
        "tools": [
            WEATHER | {"strict": False},
            PATCH | {"format": grammar},
            namespace("mcp__maps__", WEATHER),
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "019a",
        "client_metadata": {"x-codex-installation-id": "7"},
    }
    items = [message("developer", "<permissions/>"), message("user", "Fix it.")]
    patch = call_text("apply_patch", {"input": '*** Begin Patch\n+"a"'})
    for written in (patch, call_text("mcp__maps__weather", {"city": "Oslo"})):
        say(router, answer := f"<think>Hm.</think>{written}")
        reasoning, call = (await stream(router, input=items, **request))[-1]["response"]["output"]
        previous = prompt_text(router)
        # Codex sends the reasoning back without its id, and may leave out its content.
        sealed = {key: reasoning[key] for key in ("type", "summary", "encrypted_content")}
        items += [sealed | {"content": None}, call, output_of(call, "Done")]
        async with router.send(RESPONSES, input=items, **request) as response:
            assert response.headers["X-Baton-Ignored-Tools"] == "web_search"
            assert "X-Baton-Ignored-Fields" not in response.headers
        assert prompt_text(router).startswith(previous + answer)
    assert (call["namespace"], call["name"]) == ("mcp__maps__", "weather")
    assert "must match this lark grammar" in previous
    assert "About mcp__maps__." in previous


async def test_codex_may_bring_tools_agent_messages_and_built_in_calls_as_items(router):
    parts = [
        {"type": "input_text", "text": "Task: "},
        {"type": "encrypted_content", "encrypted_content": "read it"},
    ]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [namespace("functions", PATCH)]},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAB"},
        message("assistant", "Found."),
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts},
    ]
    say(router, call_text("apply_patch", {"input": "x"}))
    async with router.send(RESPONSES, input=items, text={"verbosity": "low"}) as response:
        assert response.headers["X-Baton-Ignored-Tools"] == "web_search_call"
        assert (
            response.headers["X-Baton-Ignored-Fields"] == "input.encrypted_content, text.verbosity"
        )
        first = await response.json()
    assert prompt_text(router).endswith("Found.[user]Message from /root:\nTask: read it[assistant]")
    second = await create(router, previous_response_id=first["id"])
    for (call,) in (first["output"], second["output"]):
        assert (call["namespace"], call["name"], call["input"]) == ("functions", "apply_patch", "x")


async def test_flat_names_are_unique_and_map_back(router):
    tools = [namespace("a", WEATHER), WEATHER | {"name": "a__weather"}]
    for flat, expected in [
        ("a__weather", (None, "a__weather")),
        ("a__weather_2", ("a", "weather")),
    ]:
        say(router, call_text(flat, {"city": "Oslo"}))
        (call,) = (await create(router, tools=tools))["output"]
        assert (call.get("namespace"), call["name"]) == expected


async def test_tool_choice_and_strict_decide_what_the_grammar_allows(router):
    async def named_in_grammar(**fields):
        tools = [WEATHER, PATCH, namespace("maps", WEATHER | {"name": "route"})]
        await create(router, **{"tools": tools} | fields)
        source = router.worker.submits[-1].grammar.source
        return {name for name in ("weather", "apply_patch", "maps__route") if name in source}

    allowed = [{"type": "function", "name": "weather"}, {"type": "web_search"}]
    for choice, expected in [
        ("auto", set()),
        ("none", set()),
        ("required", {"weather", "apply_patch", "maps__route"}),
        ({"type": "custom", "name": "apply_patch"}, {"apply_patch"}),
        ({"type": "function", "name": "route"}, {"maps__route"}),
        ({"type": "allowed_tools", "tools": allowed}, {"weather"}),
    ]:
        assert await named_in_grammar(tool_choice=choice) == expected
    assert await named_in_grammar(tools=[WEATHER | {"strict": True}]) == {"weather"}
    # The grammar engine cannot compile this schema, which matters only to a strict tool.
    loose = WEATHER | {"parameters": CITY | {"properties": {"city": {"$ref": "other.json"}}}}
    assert await named_in_grammar(tools=[loose], parallel_tool_calls=False) == {"weather"}


async def test_sampling_fields_and_template_arguments_reach_the_worker(router):
    fields = {"temperature": 0.5, "top_k": 3, "seed": 7, "priority": 2, "cache_salt": "s"}
    response = await create(router, chat_template_kwargs={"mood": "!"}, **fields)
    submit = router.worker.submits[-1]
    assert (submit.sampling.temperature, submit.sampling.top_k, submit.sampling.seed) == (0.5, 3, 7)
    assert (submit.priority, response["temperature"]) == (2, 0.5)
    assert prompt_text(router).endswith("!")
    counted = await router.post(
        f"{RESPONSES}/input_tokens", input="Hi", chat_template_kwargs={"mood": "!"}
    )
    assert counted == {"object": "response.input_tokens", "input_tokens": len(router.worker.prompt)}


async def test_the_reasoning_effort_reaches_the_template(router):
    response = await create(router, reasoning={"effort": "none"})
    assert prompt_text(router).endswith("[assistant]<think></think>")
    assert response["reasoning"]["effort"] == "none"


async def test_automatic_truncation_drops_the_oldest_turns(tmp_path):
    async with responses_router(tmp_path, context_length=300) as router:
        turns = [message(r, f"{r} {i:02}") for i in range(30) for r in ("user", "assistant")]
        request = {"instructions": "Be brief.", "input": [*turns, message("user", "Last")]}
        error = await expect_error(router.send(RESPONSES, **request))
        assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
        await create(router, truncation="auto", **request)
        assert prompt_text(router).startswith("[system]Be brief.[user]user 2")
        assert prompt_text(router).endswith("assistant 29[user]Last[assistant]")

        steps = [item for item in turns if item["role"] == "assistant"]
        await create(router, truncation="auto", input=[message("user", "Task"), *steps])
        assert prompt_text(router).startswith("[user]Task[assistant]")
        assert "assistant 00" not in prompt_text(router)
        error = await expect_error(router.send(RESPONSES, truncation="auto", input="ab" * 400))
        assert error["code"] == "context_length_exceeded"


async def test_a_bad_request_is_refused_by_the_name_of_its_field(router):
    image = {"type": "input_image", "image_url": "data:,"}
    call = {"type": "function_call", "call_id": "c", "name": "f"}
    for param, fields in [
        ("background", {"background": True}),
        ("conversation", {"conversation": "conv_1"}),
        ("prompt", {"prompt": {"id": "p"}}),
        ("n", {"n": 2}),
        ("input", {"input": []}),
        ("input", {"input": 3}),
        ("input", {"input": [{}] * 16385}),
        ("input[0]", {"input": ["Hi"]}),
        ("input[0].type", {"input": [{"type": ["message"]}]}),
        ("input[0].type", {"input": [{"type": "compaction", "encrypted_content": "x"}]}),
        ("input[0].role", {"input": [{"role": "robot", "content": "Hi"}]}),
        ("input[0].content[0].type", {"input": [{"role": "user", "content": [image]}]}),
        ("input[0].content[0].text", {"input": [message("user", 1)]}),
        ("input[1].output[0].type", {"input": [call, output_of(call, [{"type": "input_file"}])]}),
        ("input[0].call_id", {"input": [{"type": "function_call", "name": "f"}]}),
        (
            "input[0].encrypted_content",
            {"input": [{"type": "reasoning", "encrypted_content": "baton1:é"}]},
        ),
        ("tools[0].name", {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ("tools[1].name", {"tools": [WEATHER, WEATHER]}),
        ("tools[0].tools[0].name", {"tools": [namespace("a", WEATHER | {"name": "a b"})]}),
        ("tools[0].tools[0].type", {"tools": [namespace("a", namespace("b"))]}),
        ("tools[0].format.syntax", {"tools": [PATCH | {"format": {"type": "grammar"}}]}),
        ("tools", {"tools": [WEATHER | {"name": f"f{i}"} for i in range(513)]}),
        ("tool_choice", {"tools": [WEATHER], "tool_choice": {"type": "web_search_preview"}}),
        ("tool_choice", {"tools": [{"type": "web_search"}], "tool_choice": "required"}),
        ("tool_choice", {"tools": [WEATHER], "tool_choice": {"type": "custom", "name": "x"}}),
        ("text.format.schema", {"text": {"format": {"type": "json_schema", "name": "a"}}}),
        ("reasoning.effort", {"reasoning": {"effort": "huge"}}),
        ("max_output_tokens", {"max_output_tokens": 0}),
        ("max_output_tokens", {"max_output_tokens": 5000}),
        ("top_logprobs", {"top_logprobs": -1}),
        ("temperature", {"temperature": -1}),
        ("truncation", {"truncation": "middle"}),
        ("metadata", {"metadata": {"a": "b" * 513}}),
    ]:
        error = await expect_error(router.send(RESPONSES, **{"input": "Hi"} | fields))
        assert error["param"] == param, error
    assert not router.worker.submits


async def test_a_template_that_rejects_the_conversation_blames_the_input(tmp_path):
    template = (
        "{% for m in messages %}{{ raise_exception('No.') if m.content == 'Bad' }}{% endfor %}"
    )
    async with serving(tmp_path, template=template) as router:
        await router.join()
        for path in (RESPONSES, f"{RESPONSES}/input_tokens"):
            assert (await expect_error(router.send(path, input="Bad")))["param"] == "input"
