"""HiSparse through the handoff and on a unified worker, against transformers."""

import asyncio
import json
import re

import pytest

from tests.support.answers import Stream, ask, ask_together, check, generate, metric, words
from tests.support.cluster import Cluster, run_baton, wait_for
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.inprocess import InProcess
from tests.support.oracle import Oracle

FULL = pytest.mark.full
INDEXED = ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"]
DENSE = [family for family in FAMILIES if family not in INDEXED]
LENGTH = 400
# The device has rows for fewer tokens than one context.
TENTH = {"device_buffer_size": LENGTH // 10, "host_to_device_ratio": 4}
SMALL = {"enable_hisparse": True, "max_total_tokens": 320, "chunked_prefill_size": 96}

# Drafts add to the hits and misses, and change the rounding. `test_hisparse_drafts.py` has them.
PLAIN = {"cpu_threads": 1, "speculative_algorithm": "none"}


def in_process(model, config, **settings):
    return InProcess(model, hisparse_config=config, **SMALL | PLAIN | settings)


def flags(config=TENTH):
    sizes = "--max-total-tokens", 320, "--chunked-prefill-size", 96
    return "--enable-hisparse", "--hisparse-config", json.dumps(config), *sizes


def check_a_chat(cluster, oracle):
    """Returns the hits and misses of both turns."""
    prompt = words(LENGTH, 0)
    first = cluster.generate(prompt, max_new_tokens=40)
    cold = check(oracle, prompt, first)
    assert cold["kv_transfer"]["tokens"] == LENGTH
    turn = ask(cluster, oracle, prompt + first["output_ids"] + words(20, 1), 20)
    assert (turn["cached_tokens"], turn["kv_transfer"]["tokens"]) == (LENGTH + 39, 1 + 20)
    return cold["hisparse"], turn["hisparse"]


def wait_clean(cluster):
    cluster.wait_clean()
    assert not any(each["hot_buffers"]["in_use"] for each in cluster.workers())
    cluster.post("/flush_cache", {})
    pools = lambda: [each["kv_tokens"] for each in cluster.workers()]  # noqa: E731
    wait_for(lambda: all(each["free"] == each["total"] == 4 * 320 for each in pools()), 5, pools)


@pytest.mark.parametrize("family", INDEXED)
def test_an_indexer_model_is_exact_with_a_tenth_hot_and_through_preemption(tmp_path, family):
    oracle = Oracle(model := family_checkpoint(tmp_path, family))
    with in_process(model, TENTH) as cluster:
        cold, turn = check_a_chat(cluster, oracle)
        assert min(*cold.values(), *turn.values()) > 0
        layers = {"deepseek_v32": 2, "glm_moe_dsa": 3, "deepseek_v4": 1}[family]
        assert sum(cold.values()) == 39 * layers * FAMILIES[family]["index_topk"]
        # With seed 10, transformers shows a tie in one of GLM-5's top-k choices.
        seeds = (11, 12) if family == "glm_moe_dsa" else (10, 11)
        metas = ask_together(cluster, oracle, [words(360, seed) for seed in seeds], 300)
        assert sum(meta["num_retractions"] for meta in metas) > 0


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each in ("qwen3", "gemma3_text", "deepseek_v3") else FULL)
        for each in DENSE
    ],
)
def test_a_dense_model_is_exact_while_the_budget_covers_its_context(tmp_path, family):
    oracle = Oracle(model := family_checkpoint(tmp_path, family))
    with in_process(model, {"top_k": 480}, max_total_tokens=1024) as cluster:
        for swaps in check_a_chat(cluster, oracle):
            assert (swaps["hits"] > 0, swaps["misses"]) == (True, 0)


@pytest.mark.parametrize("family", ["llama", pytest.param("deepseek_v3", marks=FULL)])
def test_a_lossy_answer_depends_on_the_budget_and_not_on_the_buffer_or_the_pages(tmp_path, family):
    model, prompt, answers = family_checkpoint(tmp_path, family), words(LENGTH, 0), []
    for size in (96, 320):
        config = {"top_k": 96, "device_buffer_size": size, "host_to_device_ratio": 2}
        with in_process(model, config) as cluster:
            if size == 96:  # its pages, with their summaries, are then used again
                cluster.generate(words(600, 1), max_new_tokens=30)
            answers.append(cluster.generate(prompt, max_new_tokens=50))
    small, large = (each["meta_info"] for each in answers)
    assert small["output_token_logprobs"] == large["output_token_logprobs"]
    assert small["hisparse"]["misses"] > large["hisparse"]["misses"] > 0
    with pytest.raises(AssertionError, match=r"output [1-9]"):  # the first is prefill's
        check(Oracle(model), prompt, answers[0])


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("deepseek_v32", "fp8_e4m3"), pytest.param("deepseek_v4", "turboquant", marks=FULL)],
)
def test_kv_quantization_kv_gives_the_answer_that_it_does_without_offload(tmp_path, family, dtype):
    model, prompt = family_checkpoint(tmp_path, family), words(LENGTH, 0)
    with in_process(model, TENTH, kv_cache_dtype=dtype) as cluster:
        offloaded = cluster.generate(prompt, max_new_tokens=30)["meta_info"]
    with InProcess(model, **PLAIN, chunked_prefill_size=96, kv_cache_dtype=dtype) as cluster:
        whole = cluster.generate(prompt, max_new_tokens=30)["meta_info"]
    assert offloaded["output_token_logprobs"] == whole["output_token_logprobs"]
    assert offloaded["hisparse"]["misses"] > 0
    assert "hisparse" not in whole


def test_a_prefix_that_a_worker_without_hisparse_stored_comes_back(tmp_path):
    oracle = Oracle(model := family_checkpoint(tmp_path / "model", "deepseek_v32"))
    tiers = {"enable_hierarchical_cache": True, "hicache_storage": f"file://{tmp_path}/store"}
    tiers |= {"hicache_patience": 30}
    with InProcess(model, cpu_threads=1, max_total_tokens=1024, **tiers) as cluster:
        ask(cluster, oracle, words(LENGTH, 0))
    with in_process(model, TENTH, **tiers) as cluster:
        assert ask(cluster, oracle, words(LENGTH, 0), 30)["cached_tokens_details"]["storage"] > 300
        cluster.generate(words(1200, 1), max_new_tokens=2)
        assert ask(cluster, oracle, words(LENGTH, 0), 30)["cached_tokens_details"]["host"] > 300


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("glm_moe_dsa", 1, 2),
        pytest.param("deepseek_v32", 2, 1, marks=FULL),
        pytest.param("deepseek_v4", 2, 1, marks=FULL),
        pytest.param("deepseek_v4", 1, 2, marks=FULL),
    ],
)
def test_real_processes_of_two_tp_sizes_match_and_end_clean(tmp_path, family, prefill, decode):
    oracle = Oracle(model := family_checkpoint(tmp_path, family))
    with Cluster(model, "--prefill-tp", prefill, "--decode-tp", decode, *flags()) as cluster:
        turns = check_a_chat(cluster, oracle)
        (worker,) = cluster.workers("decode")
        for name in ("hits", "misses"):
            total = sum(each[name] for each in turns)
            assert metric(worker, f"baton_hisparse_{name}_total") == total > 0
            assert f"baton_hisparse_{name}_total {total}.0" in cluster.get("/metrics")
        row = 4 * (32 if family == "deepseek_v4" else 48)
        assert metric(worker, "baton_hisparse_swapped_bytes_total") == total * row

        async def cancel(seed):
            await asyncio.wait(
                [asyncio.create_task(generate(cluster, words(500, seed), 700))], timeout=seed / 50
            )

        for seed in range(8):
            asyncio.run(cancel(seed))
        wait_clean(cluster)
        assert metric(worker, "baton_kv_recomputed_tokens_total") == 0


def test_unified_workers_batch_by_their_buffers_jump_and_fail_over(tmp_path):
    oracle = Oracle(model := family_checkpoint(tmp_path, "deepseek_v32"))
    with Cluster(model, "--unified", 2, *flags()) as cluster:
        assert cluster.workers()[0]["hot_buffers"] == {"total": 8, "in_use": 0}
        ask_together(cluster, oracle, [words(50, seed) for seed in range(24)], 20)

        prompt = words(LENGTH, 0)
        pattern = "([a-z]{3} and then some more ){4}"
        params = {"temperature": 0, "max_new_tokens": 200, "regex": pattern}
        reply = cluster.post("/generate", {"input_ids": prompt, "sampling_params": params})
        assert re.fullmatch(pattern, reply["text"])
        assert reply["meta_info"]["forced_tokens"] > 0
        assert ask(cluster, oracle, prompt + reply["output_ids"])["cached_tokens"] > LENGTH + 20

        stream = Stream(cluster, prompt, 800).reach(5)
        (busy,) = [each for each in cluster.workers() if each["id"] == stream.meta.decode_worker]
        next(c for c in cluster.children().values() if c.pid == busy["pid"]).kill()
        stream.end()
        oracle.assert_matches(prompt, stream.tokens[:150], stream.logprobs[:150])
        assert stream.meta.migrations == 1
        assert min(stream.meta.hisparse.hits, stream.meta.hisparse.misses) > 0
        cluster.wait_clean()


@pytest.mark.full
def test_a_refusal_stops_the_cluster_with_its_reason(tmp_path):
    model = family_checkpoint(tmp_path, "deepseek_v32")
    done = run_baton("serve", "--model", model, "--port", 0, *flags(TENTH | {"top_k": 16}))
    assert done.returncode != 0
    assert "indexer chooses 24 rows" in done.stderr + done.stdout
