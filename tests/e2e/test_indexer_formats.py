"""Quantized indexer keys work with handoffs, tiers, HiSparse and drafts, and change no answer.

The judge is a lone worker with the same format on the reference backend.
"""

import numpy as np
import pytest

from tests.e2e.test_hisparse import LENGTH, TENTH, flags, in_process
from tests.e2e.test_speculation import drafter_settings
from tests.support.answers import words
from tests.support.cluster import Cluster
from tests.support.families import family_checkpoint
from tests.support.inprocess import InProcess
from tests.support.mtp import mtp_checkpoint

FULL = pytest.mark.full
PROMPT = words(LENGTH, 0)
ALONE = {"roles": ["unified"], "cpu_threads": 1, "speculative_algorithm": "none"}


def reference_answer(model, name, **settings):
    settings |= {"kernel_backend": "reference", "indexer_cache_dtype": name}
    with InProcess(model, **ALONE, **settings) as cluster:
        return cluster.generate(PROMPT, 12)


def logprobs(reply):
    return [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]


def assert_same(reply, expected):
    assert reply["output_ids"] == expected["output_ids"]
    np.testing.assert_allclose(logprobs(reply), logprobs(expected), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param("deepseek_v4", "fp4", marks=FULL),
        pytest.param("deepseek_v4", "fp8", marks=FULL),
        pytest.param("deepseek_v32", "fp8", marks=FULL),
        ("glm_moe_dsa", "fp4"),
    ],
)
def test_a_handoff_and_a_cache_hit_under_hisparse_match_the_reference(tmp_path, family, name):
    expected = reference_answer(model := family_checkpoint(tmp_path, family), name)
    with in_process(model, TENTH, indexer_cache_dtype=name) as cluster:
        cold, warm = (cluster.generate(PROMPT, 12) for _ in range(2))
    assert_same(cold, expected)
    assert_same(warm, expected)
    assert cold["meta_info"]["kv_transfer"]["tokens"] == LENGTH
    assert cold["meta_info"]["hisparse"]["misses"] > 0
    assert warm["meta_info"]["cached_tokens"] > 300


@FULL
def test_it_composes_with_quantized_kv(tmp_path):
    model, replies = family_checkpoint(tmp_path, "deepseek_v4"), []
    formats = {"indexer_cache_dtype": "fp4", "kv_cache_dtype": "fp8_e4m3"}
    alone = InProcess(model, **ALONE, **formats, chunked_prefill_size=96)
    for workers in alone, in_process(model, TENTH, **formats):
        with workers as cluster:
            replies.append(cluster.generate(PROMPT, 12))
    assert_same(*replies)


@FULL
def test_stored_keys_come_back_only_in_their_own_format(tmp_path):
    model = family_checkpoint(tmp_path / "model", "deepseek_v32")
    tiers = {"enable_hierarchical_cache": True, "hicache_storage": f"file://{tmp_path}/store"}
    tiers |= {"hicache_patience": 30, "max_total_tokens": 1024}
    replies = []
    for name, page_size in ("fp4", 16), ("fp8", 16), ("auto", 16), ("fp4", 8):
        with InProcess(
            model, **ALONE, **tiers, indexer_cache_dtype=name, page_size=page_size
        ) as cluster:
            replies.append(cluster.generate(PROMPT, 12))
            cluster.generate(words(950, 1), 2)
            cluster.settle()
            from_host = cluster.generate(PROMPT, 12)
        assert from_host["meta_info"]["cached_tokens_details"]["host"] > 300
        assert_same(from_host, replies[-1])
    assert [reply["meta_info"]["cached_tokens"] > 0 for reply in replies] == [0, 0, 0, 1]
    assert_same(replies[3], replies[0])
    assert not np.allclose(logprobs(replies[0]), logprobs(replies[2]), rtol=0, atol=1e-3)


@FULL
def test_workers_with_different_formats_exchange_no_kv(tmp_path):
    expected = reference_answer(model := family_checkpoint(tmp_path, "deepseek_v32"), "fp4")
    own = {"prefill": {"indexer_cache_dtype": "fp8"}, "decode": {"indexer_cache_dtype": "fp4"}}
    with InProcess(model, cpu_threads=1, **own) as cluster:
        reply = cluster.generate(PROMPT, 12)
    assert not reply["meta_info"]["kv_transfer"]
    assert_same(reply, expected)


@FULL
@pytest.mark.parametrize("drafter", ["NEXTN", "STANDALONE"])
def test_drafts_change_no_answer(tmp_path, drafter):
    write = mtp_checkpoint if drafter == "NEXTN" else family_checkpoint
    expected = reference_answer(model := write(tmp_path / "model", "deepseek_v32"), "fp4")
    settings = drafter_settings(drafter, tmp_path / "draft", model, "deepseek_v32")
    with in_process(model, TENTH, indexer_cache_dtype="fp4", **settings) as cluster:
        reply = cluster.generate(PROMPT, 12)
    assert reply["meta_info"]["counters"]["spec_draft_tokens"] > 0
    assert_same(reply, expected)


@FULL
def test_real_processes_of_two_tp_sizes_match_the_reference(tmp_path):
    expected = reference_answer(model := family_checkpoint(tmp_path, "deepseek_v4"), "fp4")
    sizes = "--prefill-tp", 2, "--decode-tp", 1
    with Cluster(model, "--indexer-cache-dtype", "fp4", *sizes, *flags()) as cluster:
        reply = cluster.generate(PROMPT, max_new_tokens=12)
    assert reply["meta_info"]["kv_transfer"]["tokens"] == LENGTH
    assert_same(reply, expected)
