"""Real clients against real processes: the routes agree with each other and with transformers."""

import http.client
import json
from contextlib import closing, contextmanager

import grpc
import openai
import pytest
from google.protobuf.json_format import MessageToDict
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from baton_proto.v1.inference_pb2 import GenerateRequest
from baton_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
FOLLOW_UP = {"role": "user", "content": "And of Italy?"}


def official(cluster):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="-", http_client=http, max_retries=0)


@contextmanager
def calling(cluster, **fields):
    with grpc.insecure_channel(cluster.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield InferenceStub(channel).Generate(GenerateRequest(**fields))


def call(cluster, **fields):
    with calling(cluster, **fields) as responses:
        return list(responses)


def metric(cluster, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(cluster.get("/metrics"))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def test_the_official_client_holds_a_streamed_chat(smol):
    def ask(messages):
        *chunks, last = client.chat.completions.create(
            model=model.id,
            messages=messages,
            temperature=0,
            max_completion_tokens=40,
            stream=True,
            stream_options={"include_usage": True},
        )
        assert len(chunks) > 1
        assert chunks[-1].choices[0].finish_reason == "stop"
        return "".join(chunk.choices[0].delta.content for chunk in chunks), last.usage

    with official(smol) as client:
        (model,) = client.models.list()
        assert smol.get("/model_info")["tokenizer_path"] == smol.model == model.id
        answer, usage = ask(QUESTION)
        assert "Paris" in answer
        answer, later = ask([*QUESTION, {"role": "assistant", "content": answer}, FOLLOW_UP])
        assert "Rome" in answer
        assert later.prompt_tokens_details.cached_tokens >= usage.total_tokens - 1


def test_a_grpc_client_holds_a_streamed_chat_that_matches(smol, smol_oracle):
    tokenizer, messages = AutoTokenizer.from_pretrained(smol.model), QUESTION
    for city in ("Paris", "Rome"):
        params = {"temperature": 0, "max_tokens": 40}
        responses = call(smol, messages=messages, sampling_params=params, top_logprobs=0)
        text = "".join(response.text for response in responses)
        assert city in text
        assert len(responses) > 1
        assert responses[-1].finish_reason.matched_token == tokenizer.eos_token_id
        smol_oracle.assert_matches(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"],
            [token for response in responses for token in response.output_ids],
            [entry.logprob for response in responses for entry in response.logprobs],
        )
        messages = [*messages, {"role": "assistant", "content": text}, FOLLOW_UP]


@pytest.mark.parametrize("count", [1, 8])
def test_top_logprobs_have_an_entry_for_every_token(tiny, tiny_oracle, count):
    prompt = tiny.post("/tokenize", {"messages": QUESTION})["tokens"]
    tokens = tiny.generate(prompt, max_new_tokens=count)["output_ids"]
    expected = tiny_oracle.logprobs(prompt, tokens).topk(3).values.flatten().tolist()
    with official(tiny) as client:
        response = client.chat.completions.create(
            model=tiny.model,
            messages=QUESTION,
            temperature=0,
            max_tokens=count,
            logprobs=True,
            top_logprobs=3,
            extra_body={"ignore_eos": True},
        )
    entries = response.choices[0].logprobs.content
    found = [top.logprob for entry in entries for top in entry.top_logprobs]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("given", [{}, {"temperature": 0}], ids=["unset", "zero"])
def test_grpc_samples_as_http_does(tiny, given):
    params = given | {"ignore_eos": True}
    answers = []
    for seed in (0, 1):
        body = {"text": "Once upon", "sampling_params": params | {"sampling_seed": seed}}
        response = tiny.post("/generate", body)
        responses = call(tiny, text="Once upon", sampling_params=params | {"seed": seed})
        assert [token for each in responses for token in each.output_ids] == response["output_ids"]
        assert "".join(each.text for each in responses) == response["text"]
        answers.append(response["output_ids"])
    assert len(answers[0]) == 128
    assert (answers[0] == answers[1]) == bool(given)


def test_http_and_grpc_report_the_workers_and_the_kv_transfer(tiny):
    prompt, before = list(range(10, 50)), metric(tiny, "baton_kv_transfer_seconds_count")
    params = {"ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": params, "cache_salt": "by http"}
    over_http = tiny.post("/generate", body)["meta_info"]
    last = call(tiny, **body | {"cache_salt": "by grpc"})[-1]
    over_grpc = MessageToDict(
        last.meta_info, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    assert over_grpc.pop("reasoning_tokens") == 0  # Of the two, only gRPC takes chats.
    assert over_grpc.keys() == over_http.keys() - {"finish_reason"}
    for meta in (over_http, over_grpc):
        assert meta["prefill_worker"] == tiny.workers("prefill")[0]["id"]
        assert meta["decode_worker"] == tiny.workers("decode")[0]["id"]
        assert meta["cached_tokens_details"] == {"device": 0, "host": 0, "storage": 0}
        assert meta["kv_transfer"]["tokens"] == len(prompt)
        assert 0 < sum(meta["timings"].values()) <= meta["e2e_latency"] + 0.002  # uvloop's tick
    assert metric(tiny, "baton_kv_transfer_seconds_count") == before + 2


@contextmanager
def asking(cluster, how, tokens=4000):
    """Starts a request for thousands of tokens, and disconnects when the block ends."""
    params = {"max_tokens": tokens, "ignore_eos": True}
    if how == "grpc":
        with calling(cluster, text="Hello", sampling_params=params) as responses:
            yield
            responses.cancel()
        return
    with closing(http.client.HTTPConnection(cluster.url.removeprefix("http://"))) as connection:
        body = params | {"prompt": "Hello", "stream": how == "streamed"}
        connection.request("POST", "/v1/completions", json.dumps(body))
        yield


def is_idle(cluster):
    return not any(each["running"] or each["queued"] for each in cluster.workers())


@pytest.mark.parametrize("how", ["streamed", "unstreamed", "grpc"])
def test_generation_stops_when_the_client_disconnects(smol, how):
    smol.wait_clean()
    before = metric(smol, "baton_generation_tokens_total")
    with asking(smol, how):
        wait_for(lambda: metric(smol, "baton_generation_tokens_total") > before + 2, 60)
    wait_for(lambda: is_idle(smol), 2, smol.workers)
    smol.wait_clean()


def test_a_queued_request_is_dropped_when_its_client_disconnects(tmp_path):
    """This test needs its own cluster, which runs one request at a time."""

    def queued():
        return cluster.workers()[0]["queued"]

    model = tiny_checkpoint(tmp_path, max_position_embeddings=65536)
    with Cluster(model, "--unified", 1, "--max-running-requests", 1) as cluster:
        with asking(cluster, "streamed", 50_000):
            wait_for(lambda: cluster.workers()[0]["running"], 60)
            for how in ("streamed", "unstreamed", "grpc"):
                with asking(cluster, how):
                    wait_for(queued, 60)
                wait_for(lambda: not queued(), 2, cluster.workers)
            assert cluster.workers()[0]["running"] == 1
        cluster.wait_clean()
