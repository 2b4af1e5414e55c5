"""Answers through real processes against transformers."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from baton_proto.v1.worker_pb2_grpc import WorkerStub
from tests.e2e.conftest import SMOL
from tests.support.answers import ask, ask_together, check, metric, words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster, wait_for
from tests.support.faults import COSTLY, Faults
from tests.support.oracle import Oracle


def test_a_real_model_matches_through_ucx_cold_and_warm(smol, smol_oracle):
    text = "The relay is won or lost where the baton changes hands, because " * 4
    prompt = smol.post("/tokenize", {"prompt": text})["tokens"]
    smol.post("/flush_cache", {})
    cold, warm = (ask(smol, smol_oracle, prompt, 24) for _ in range(2))
    assert cold["prefill_worker"].startswith("prefill")
    assert cold["decode_worker"].startswith("decode")
    transfer = cold["kv_transfer"]
    assert (cold["cached_tokens"], transfer["tokens"]) == (0, len(prompt))
    assert transfer["bytes"] == len(prompt) * 30 * 2 * 3 * 64 * 4
    assert transfer["transport"] == "ucx"
    assert transfer["lane"] in ("cma/memory", "tcp/lo")
    assert (warm["cached_tokens"], warm["kv_transfer"]["tokens"]) == (len(prompt) - 1, 0)


@pytest.mark.full
@pytest.mark.parametrize("layout", [(), ("--unified", 1)], ids=["disaggregated", "unified"])
def test_sixteen_at_once_match_in_a_pool_that_forces_preemption(smol_oracle, layout):
    with Cluster(SMOL, "--dtype", "float32", "--max-total-tokens", 512, *layout) as cluster:
        prompts = [words(12, 0, 9000) + words(4 + i, i, 9000) for i in range(16)]
        metas = ask_together(cluster, smol_oracle, prompts, 64)
        assert sum(meta["num_retractions"] for meta in metas) > 0
        assert ask(cluster, smol_oracle, prompts[0] * 2)["cached_tokens"] >= 12
        cluster.wait_clean()


@pytest.mark.parametrize("n", [5, 37, 47])
def test_leaving_a_cached_prompt_inside_a_page_reuses_exactly_the_common_part(tiny, tiny_oracle, n):
    tiny.post("/flush_cache", {})
    prompt = words(70, n)
    ask(tiny, tiny_oracle, prompt)
    branch = [*prompt[:n], prompt[n] ^ 1, *words(20, 0)]
    meta = ask(tiny, tiny_oracle, branch)
    assert (meta["cached_tokens"], meta["kv_transfer"]["tokens"]) == (n, 21)
    assert ask(tiny, tiny_oracle, prompt)["cached_tokens"] == 69  # and the first is unharmed


def test_with_two_prefill_workers_a_prompt_goes_to_the_holder(tmp_path, tiny_model, tiny_oracle):
    with Cluster(tiny_model, "--prefill", 2, env=Faults(tmp_path, alike=True).env) as cluster:
        prompts = [words(90, seed) for seed in range(4)]
        holders = [ask(cluster, tiny_oracle, prompt)["prefill_worker"] for prompt in prompts]
        assert len(set(holders)) == 2
        for prompt, holder in reversed(list(zip(prompts, holders, strict=True))):
            meta = ask(cluster, tiny_oracle, [*prompt[:53], prompt[53] ^ 1, *words(9, 9)])
            assert (meta["prefill_worker"], meta["cached_tokens"]) == (holder, 53)
            assert meta["kv_transfer"]["tokens"] == 10


def test_the_next_turn_fetches_the_previous_answer_from_decode(tiny, tiny_oracle):
    (prefill,), prompt = tiny.workers("prefill"), words(50, 1234)
    history = prompt + tiny.generate(prompt, max_new_tokens=41)["output_ids"]
    before = metric(prefill, "baton_kv_fetched_tokens_total")
    # The answer's last token was drawn but never computed.
    assert ask(tiny, tiny_oracle, history + words(9, 0))["cached_tokens"] == 90
    assert metric(prefill, "baton_kv_fetched_tokens_total") == before + 40


@pytest.mark.full
def test_auto_prefills_short_and_mostly_cached_prompts_on_decode(tiny_model, tiny_oracle):
    with Cluster(tiny_model, "--disaggregate", "auto") as cluster:
        prompts = words(20, 0), words(3000, 1), words(3000, 1) + words(100, 2)
        short, long, cached = (ask(cluster, tiny_oracle, prompt) for prompt in prompts)
        assert long["prefill_worker"].startswith("prefill")
        assert long["kv_transfer"]["tokens"] == 3000
        for meta in (short, cached):
            assert meta["prefill_worker"] == meta["decode_worker"] == long["decode_worker"]
            assert meta["kv_transfer"] is None
        assert cached["cached_tokens"] >= 3000
        forced = cluster.post(
            "/generate",
            {
                "input_ids": words(20, 3),
                "force_handoff": True,
                "sampling_params": {"max_new_tokens": 2, "ignore_eos": True},
            },
        )
        assert forced["meta_info"]["kv_transfer"]["tokens"] == 20
        assert "serves both roles" not in cluster.log()


@pytest.mark.full
def test_a_takeover_changes_no_sample_grammar_or_prompt_logprob(tiny_model, tmp_path):
    flags = "--disaggregate", "auto", "--chunked-prefill-size", 64, "--itl-target", 1
    params = {"n": 2, "temperature": 1, "sampling_seed": 0, "regex": r"\d{4} and then \d{4}"}

    def generate(seed, **fields):
        body = {"input_ids": COSTLY + words(200, seed), "sampling_params": params, **fields}
        body |= {"return_logprob": True, "logprob_start_len": 0}
        return cluster.post("/generate", body)

    with Cluster(tiny_model, *flags, env=Faults(tmp_path).env) as cluster:
        seeds = range(12)
        with ThreadPoolExecutor(len(seeds)) as pool:
            shared = list(pool.map(lambda seed: generate(seed, session_id=f"s{seed}"), seeds))
        assert "baton_takeovers_total 0" not in cluster.get("/metrics")
        cluster.post("/flush_cache", {})
        for seed, samples in zip(seeds, shared, strict=True):
            for ours, handed_off in zip(samples, generate(seed, force_handoff=True), strict=True):
                assert ours["output_ids"] == handed_off["output_ids"]
                found, expected = (
                    [entry[0] for entry in each["meta_info"]["input_token_logprobs"][1:]]
                    for each in (ours, handed_off)
                )
                assert len(found) == 201
                assert found == pytest.approx(expected, abs=1e-3)
                assert ours["meta_info"]["migrations"] == 0


@pytest.mark.parametrize("length", [1, 15, 16, 17, 511, 512, 513, 1500])
def test_lengths_around_a_page_and_a_chunk_match(tiny, tiny_oracle, length):
    ask(tiny, tiny_oracle, words(length, length), 18)


def test_a_seeded_answer_is_the_same_alone_and_in_a_batch(tiny, tiny_oracle):
    prompt = words(30, 0)
    params = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.5, "max_new_tokens": 40}
    alone = tiny.generate(prompt, sampling_seed=0, **params)
    check(tiny_oracle, prompt, alone, greedy=False)
    with ThreadPoolExecutor(8) as pool:
        batch = list(pool.map(lambda s: tiny.generate(prompt, sampling_seed=s, **params), range(8)))
    assert batch[0]["output_ids"] == alone["output_ids"]
    assert len({tuple(reply["output_ids"]) for reply in batch}) == 8


@pytest.mark.full
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_every_family_matches_on_every_backend(tmp_path, family, backend):
    oracle = Oracle(model := tiny_checkpoint(tmp_path, family))
    with Cluster(model, "--kernel-backend", backend, "--page-size", 5) as cluster:
        ask_together(cluster, oracle, [words(600, 0) + words(i, i) for i in range(4)], 20)


@pytest.mark.parametrize("method", ["Attach", "Pull"])
@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer guess")]])
def test_internal_calls_need_the_cluster_token(tiny, method, metadata):
    with grpc.insecure_channel(tiny.workers("prefill")[0]["address"]) as channel:
        replies = getattr(WorkerStub(channel), method)(iter([]), metadata=metadata, timeout=10)
        with pytest.raises(grpc.RpcError) as error:
            next(replies)
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.full
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_role_s_only_worker_is_stood_in_for_and_replaced(tiny_model, tiny_oracle, role):
    with Cluster(tiny_model) as cluster, ThreadPoolExecutor() as pool:
        ask(cluster, tiny_oracle, words(40, 0))
        (victim,) = cluster.workers(role)
        assert metric(victim, "baton_steps_total") > 0
        os.kill(victim["pid"], signal.SIGSTOP)
        answer = pool.submit(cluster.generate, words(40, 1), max_new_tokens=8)
        time.sleep(0.5)
        os.kill(victim["pid"], signal.SIGKILL)
        meta = check(tiny_oracle, words(40, 1), answer.result(timeout=5))
        assert (meta["completion_tokens"], meta["migrations"]) == (8, 1)
        assert f"{victim['id']} is lost" in cluster.log()
        cluster.wait_clean()
        wait_for(lambda: cluster.workers(role), 120, cluster.log)
        assert ask(cluster, tiny_oracle, words(40, 2))["kv_transfer"]["tokens"] == 40
