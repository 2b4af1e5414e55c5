"""Tool calls and reasoning on real workers, and streams whose decode worker dies in mid-call."""

import json
import os
import re
import signal
from contextlib import contextmanager
from itertools import groupby

import jsonschema
import pytest
import requests
from google.protobuf.json_format import MessageToDict
from tokenizers import Tokenizer

from tests.e2e.test_api import calling
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.cluster import Cluster
from tests.support.faults import Faults

PACED_TEXT = "<|im_start|>("  # These are the tokens of `faults.PACED`.
QUESTION = [{"role": "user", "content": "Count with me."}]
DIGITS = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 80, "maxItems": 80}
SCHEMA = {
    "type": "object",
    "properties": {"digits": DIGITS},
    "required": ["digits"],
    "additionalProperties": False,
}
FUNCTION = {"name": "count", "parameters": SCHEMA}
REQUESTS = {
    "/v1/chat/completions": {
        "messages": QUESTION,
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "stream_options": {"include_usage": True},
    },
    "/v1/responses": {
        "input": QUESTION,
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
    "/v1/messages": {
        "messages": QUESTION,
        "tools": [{"name": "count", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "max_tokens": 1000,
    },
}
APIS = [*REQUESTS, "gRPC"]
# These fields differ between any two runs, or with the cache, or with the division into deltas.
VARYING = {
    *("id", "item_id", "call_id", "created", "created_at", "completed_at", "sequence_number"),
    *("cached_tokens", "cache_write_tokens", "meta_info", "output_ids"),
}


@contextmanager
def paced_cluster(model, folder, *flags):
    """Runs a cluster whose chats take long enough for a test to interrupt them."""
    (template := folder / "paced.jinja").write_text(PACED_TEXT + CHAT_TEMPLATE)
    with Cluster(model, "--chat-template", template, *flags, env=Faults(folder).env) as cluster:
        yield cluster
        assert "Traceback" not in cluster.log()


def stream_call(cluster, api):
    """Yields the events of a required call, each as its name (if it has one) and its data."""
    if api == "gRPC":
        tools = [{"name": "count", "parameters": json.dumps(SCHEMA)}]
        fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        greedy = {"temperature": 0}
        with calling(cluster, messages=QUESTION, sampling_params=greedy, **fields) as replies:
            for reply in replies:
                if reply.tool_calls or reply.text or reply.HasField("finish_reason"):
                    yield None, MessageToDict(reply, preserving_proto_field_name=True)
        return
    body = REQUESTS[api] | {"model": cluster.model, "temperature": 0, "stream": True}
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        response = session.post(cluster.url + api, json=body, stream=True, timeout=120)
        assert response.ok, response.text
        name = None
        for line in response.iter_lines(chunk_size=None):
            field, _, value = line.decode().partition(": ")
            if field == "event":
                name = value
            elif field == "data" and name != "ping":
                yield name, value if value == "[DONE]" else json.loads(value)


def split_event(event):
    """Returns an event without what varies, and the piece of a call's arguments that it has."""
    pieces = []

    def clean(value):
        if isinstance(value, list):
            return [clean(each) for each in value]
        if not isinstance(value, dict):
            return value
        kept = {key: clean(each) for key, each in value.items() if key not in VARYING}
        if "cache_read_input_tokens" in kept:  # Anthropic's `input_tokens` are the uncached ones.
            kept["input_tokens"] += kept.pop("cache_read_input_tokens")
        for key in "partial_json", "delta", "arguments":
            is_whole = key == "arguments" and "type" in kept  # as in an item of a response
            if isinstance(kept.get(key), str) and not is_whole:
                pieces.append(kept.pop(key))
        return kept

    name, data = event
    return (name, clean(data)), "".join(pieces)


def outline(events):
    """Returns a stream's events with each run of argument deltas as one, and the arguments."""
    rests, pieces = zip(*map(split_event, events), strict=True)
    runs = groupby(zip(rests, map(bool, pieces), strict=True))
    merged = [rest for (rest, is_delta), run in runs for _ in ([1] if is_delta else run)]
    return merged, "".join(pieces)


def read_into_arguments(stream):
    """Returns a stream's events up to some way into the arguments of its call."""
    events = [next(stream)]
    while len(outline(events)[1]) < 30:
        events.append(next(stream))
    return events


def migrations(cluster):
    return float(re.search(r"^baton_migrations_total (\S+)$", cluster.get("/metrics"), re.M)[1])


def check_calls_outlive_a_kill(cluster, apis):
    """Kills the one decode worker that is writing a call for each of `apis`."""
    calm = [outline(stream_call(cluster, api)) for api in apis]
    (arguments,) = {arguments for _, arguments in calm}
    jsonschema.validate(json.loads(arguments), SCHEMA)
    assert len(set(json.loads(arguments)["digits"])) > 2, "a lost token must change the call"
    cluster.wait_clean()

    before = migrations(cluster)
    streams = [stream_call(cluster, api) for api in apis]
    heads = list(map(read_into_arguments, streams))
    (victim,) = (worker for worker in cluster.workers("decode") if worker["running"])
    os.kill(victim["pid"], signal.SIGKILL)
    for head, stream, expected in zip(heads, streams, calm, strict=True):
        assert len(outline(head)[1]) < len(arguments) / 2
        events = [*head, *stream]
        assert outline(events) == expected
        numbers = [data["sequence_number"] for _, data in events if "sequence_number" in data]
        assert numbers == list(range(len(numbers)))
    # The grammar forces all that follows the last digit, so a request that moved was in mid-call.
    assert migrations(cluster) - before == len(apis)
    return victim


def test_a_stream_on_each_api_has_the_same_events_when_decode_dies_in_mid_call(
    tiny_model, tmp_path
):
    with paced_cluster(tiny_model, tmp_path) as cluster:
        check_calls_outlive_a_kill(cluster, APIS)


@pytest.mark.full
@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
def test_a_required_call_in_json_or_xml_goes_on_in_another_decode_worker(
    tiny_model, tmp_path, parser
):
    with paced_cluster(
        tiny_model, tmp_path, "--decode", 2, "--tool-call-parser", parser
    ) as cluster:
        for api in APIS:
            victim = check_calls_outlive_a_kill(cluster, [api])
            cluster.wait_ready(3, without=[victim["id"]])


@pytest.mark.full
def test_a_spent_thinking_budget_closes_the_reasoning_and_the_answer_is_the_models(
    tiny_model, tiny_oracle, tmp_path
):
    (template := tmp_path / "thinking.jinja").write_text(CHAT_TEMPLATE + "{{ '<think>\n' }}")
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    closing = tokenizer.encode("</think>").ids
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 80, "ignore_eos": True}
    body |= {"logprobs": True, "return_token_ids": True}
    with Cluster(tiny_model, "--chat-template", template, "--reasoning-parser", "qwen3") as cluster:
        for budget in 0, 1, 20:
            reply = cluster.post("/v1/chat/completions", body | {"thinking_token_budget": budget})
            (choice,) = reply["choices"]
            prompt, tokens = reply["prompt_token_ids"], choice["token_ids"]
            logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            assert len(tokens) == len(logprobs) == 80

            # The reasoning may take up to three more tokens to finish a character.
            (start,) = (at for at in range(80) if tokens[at : at + len(closing)] == closing)
            assert budget <= start <= budget + 3
            end, message = start + len(closing), choice["message"]
            reasoning, answer = (
                tokenizer.decode(each).strip() for each in (tokens[:start], tokens[end:])
            )
            assert (message.get("reasoning_content") or "").strip() == reasoning
            assert message["content"].strip() == answer
            if start:
                tiny_oracle.assert_matches(prompt, tokens[:start], logprobs[:start])
            tiny_oracle.assert_matches(prompt + tokens[:end], tokens[end:], logprobs[end:])
        cluster.wait_clean()
