"""Drafts change no answer under HiSparse, be it exact or lossy. Drafting is forced."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.e2e.test_hisparse import LENGTH, TENTH, in_process
from tests.e2e.test_speculation import drafter_settings
from tests.support.answers import check, words
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.mtp import mtp_checkpoint
from tests.support.oracle import Oracle
from tests.support.speculation import SAMPLINGS

FULL = pytest.mark.full
# A token attends to 6 of 25 or more pages, and they fill the buffer.
LOSSY = {"top_k": 96, "device_buffer_size": 96, "host_to_device_ratio": 8}


def ask_all(cluster):
    """Returns the replies to a greedy request, to its next turn, and to a batch of sampled ones."""
    first = cluster.generate(words(LENGTH, 0), 60)
    turn = cluster.generate(words(LENGTH, 0) + first["output_ids"] + words(9, 1), 20)
    with ThreadPoolExecutor(2) as pool:
        batch = [
            pool.submit(cluster.generate, words(LENGTH + i, i), 70, **SAMPLINGS[i]) for i in (1, 3)
        ]
    return [first, turn, *(each.result() for each in batch)]


def compare(tmp_path, family, config, drafter):
    """Checks the answers with drafts against those without. Returns the model and the former."""
    write = mtp_checkpoint if drafter == "NEXTN" else family_checkpoint
    model = write(tmp_path / "model", family)
    with in_process(model, config, speculative_algorithm="none") as cluster:
        expected = ask_all(cluster)
    settings = drafter_settings(drafter, tmp_path / "draft", model, family)
    with in_process(model, config, **settings) as cluster:
        replies = ask_all(cluster)
    for reply, plain in zip(replies, expected, strict=True):
        assert reply["output_ids"] == plain["output_ids"]
        logprobs = [each["meta_info"]["output_token_logprobs"] for each in (reply, plain)]
        np.testing.assert_allclose(*logprobs, rtol=0, atol=1e-3)
    counters = sum((reply["meta_info"]["counters"] for reply in replies), Counter())
    assert 0 < counters["spec_accepted_tokens"] < counters["spec_draft_tokens"]
    assert min(counters["hisparse_hits"], counters["hisparse_misses"]) > 0
    return model, replies


@pytest.mark.parametrize(
    ("family", "drafter", "num_layers"),
    [
        pytest.param("deepseek_v32", "STANDALONE", 2, marks=FULL),
        pytest.param("deepseek_v32", "NGRAM", 2, marks=FULL),
        pytest.param("deepseek_v32", "NEXTN", 2, marks=FULL),
        pytest.param("glm_moe_dsa", "STANDALONE", 3, marks=FULL),
        pytest.param("deepseek_v4", "STANDALONE", 1, marks=FULL),
    ],
)
def test_drafts_of_a_model_with_an_indexer_stay_exact(tmp_path, family, drafter, num_layers):
    model, replies = compare(tmp_path, family, TENTH, drafter)
    check(Oracle(model), words(LENGTH, 0), replies[0])
    for reply in replies:  # every decoded token and every rejected draft has made one selection
        counters = reply["meta_info"]["counters"]
        num_rejected = counters["spec_draft_tokens"] - counters["spec_accepted_tokens"]
        num_selections = num_layers * (len(reply["output_ids"]) - 1 + num_rejected)
        num_rows = counters["hisparse_hits"] + counters["hisparse_misses"]
        assert num_rows == num_selections * FAMILIES[family]["index_topk"]


@pytest.mark.parametrize(
    ("family", "drafter"),
    [
        ("llama", "STANDALONE"),
        pytest.param("llama", "NGRAM", marks=FULL),
        pytest.param("deepseek_v3", "STANDALONE", marks=FULL),
        pytest.param("gemma4_text", "STANDALONE", marks=FULL),
        pytest.param("qwen3_5_text", "STANDALONE", marks=FULL),
        pytest.param("qwen3_5_text", "NEXTN", marks=FULL),
    ],
)
def test_drafts_of_a_dense_model_lose_just_what_its_decode_steps_lose(tmp_path, family, drafter):
    model, replies = compare(tmp_path, family, LOSSY, drafter)
    with pytest.raises(AssertionError, match=r"output [1-9]"):
        check(Oracle(model), words(LENGTH, 0), replies[0])
