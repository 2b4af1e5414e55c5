"""Speculative decoding changes no answer. Drafting is forced in all of these tests."""

import os
import re
import signal

import pytest
from tokenizers import Tokenizer

from tests.e2e.test_failover import SAMPLED
from tests.support.answers import Stream, check, metric, words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster
from tests.support.eagle3 import random_head_checkpoint
from tests.support.families import FAMILIES, LINEAR, family_checkpoint
from tests.support.faults import PACED, Faults
from tests.support.inprocess import InProcess
from tests.support.oracle import Oracle
from tests.support.speculation import FORCED, SMALL, ask_all, assert_same_answers, perturbed_copy

DRAFTERS = "NGRAM", "STANDALONE", "EAGLE3"
# These have each kind of state that is rolled back differently.
IN_EVERY_RUN = {"llama", "gemma3_text", "qwen3_5_text", "deepseek_v4"}
FEW_TOKENS = {"logit_bias": dict.fromkeys((10, 11, 12), 30)}


def draft_checkpoint(folder, model, family):
    """A recurrent model cannot draft, so it gets an unrelated one, which shares only the noise."""
    if any(LINEAR in each for each in FAMILIES[family].values() if isinstance(each, list)):
        return tiny_checkpoint(folder, seed=1)
    return perturbed_copy(model, folder)


def drafter_settings(drafter, folder, model, family="llama"):
    settings = {"speculative_algorithm": drafter, **FORCED}
    if drafter == "STANDALONE":
        settings["speculative_draft_model_path"] = str(draft_checkpoint(folder, model, family))
    if drafter == "EAGLE3":
        settings["speculative_draft_model_path"] = str(random_head_checkpoint(folder))
    return settings


def as_flags(settings):
    flags = {f"--{key.replace('_', '-')}": value for key, value in settings.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


def assert_some_were_rejected(worker):
    accepted = metric(worker, "baton_spec_accepted_tokens_total")
    assert 0 < accepted < metric(worker, "baton_spec_draft_tokens_total")


def check_drafters(tmp_path, family, **settings):
    model, settings = family_checkpoint(tmp_path / "model", family), SMALL | settings
    with InProcess(model, speculative_algorithm="none", **settings) as cluster:
        expected = ask_all(cluster)
    for drafter in DRAFTERS:
        own = drafter_settings(drafter, tmp_path / drafter, model, family)
        with InProcess(model, **settings, **own) as cluster:
            assert_same_answers(ask_all(cluster), expected)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each in IN_EVERY_RUN else pytest.mark.full)
        for each in FAMILIES
    ],
)
def test_a_family_gives_the_same_answers_with_drafts(tmp_path, family):
    check_drafters(tmp_path, family)


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_backend": "reference"},
        {"enable_hierarchical_cache": True},
        {"max_running_requests": 3, "page_size": 1},
        {"speculative_draft_model_quantization": "int8"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_settings_give_the_same_answers_with_drafts(tmp_path, settings):
    check_drafters(tmp_path, "llama", **settings)


@pytest.mark.full
@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "deepseek_v32"])
def test_a_stream_is_the_same_when_its_decode_worker_is_killed(tmp_path, family, drafter):
    oracle = Oracle(model := family_checkpoint(tmp_path / "model", family))
    prompt, samplings = PACED + words(60, 0), [FEW_TOKENS | {"temperature": 0}, FEW_TOKENS]
    samplings = [SAMPLED | each for each in samplings]
    with Cluster(model, "--speculative-algorithm=none") as cluster:
        expected = [Stream(cluster, prompt, 200, each) for each in samplings]
        for stream in expected:
            stream.end()
    flags = as_flags(drafter_settings(drafter, tmp_path / "draft", model, family))
    with Cluster(model, "--decode", 2, *flags, env=Faults(tmp_path).env) as cluster:
        for sampling, plain in zip(samplings, expected, strict=True):
            stream = Stream(cluster, prompt, 200, sampling).reach(30)
            victim = next(w for w in cluster.workers() if w["id"] == stream.meta.decode_worker)
            os.kill(victim["pid"], signal.SIGKILL)
            stream.end()
            assert stream.tokens == plain.tokens
            oracle.assert_matches(prompt, stream.tokens, stream.logprobs, greedy=False)
            assert stream.meta.migrations == 1
            survivor = next(w for w in cluster.workers() if w["id"] == stream.meta.decode_worker)
            assert_some_were_rejected(survivor)
            cluster.wait_ready(3, without=[victim["id"]])


def constrained_replies(cluster, oracle):
    """Returns the tokens of answers under grammars, with jump-forward and without it."""
    regex, outputs = r"(([ab]{9}|[abc]{3}) and the lazy dog, ){6,}[abc]", []
    letters = map(Tokenizer.from_file(f"{cluster.model}/tokenizer.json").token_to_id, "abc")
    letters = list(map(str, letters))
    for seed, temperature, wants_logprobs in (0, 0, False), (1, 1, True), (2, 3, False):
        params = {"regex": regex, "temperature": temperature, "sampling_seed": seed, "n": 3}
        params |= {"max_new_tokens": 400, "min_new_tokens": 150, "frequency_penalty": 0.1}
        params["logit_bias"] = dict.fromkeys(letters, 30)  # A draft model samples without masks.
        prompt = words(50, seed)
        body = {"input_ids": prompt, "sampling_params": params, "return_logprob": wants_logprobs}
        for reply in cluster.post("/generate", body):
            outputs.append(reply["output_ids"])
            assert len(outputs[-1]) == 400 or re.fullmatch(regex, reply["text"])
            if wants_logprobs:
                check(oracle, prompt, reply, greedy=False)
    return outputs


@pytest.mark.parametrize(
    ("family", "drafter", "tp_sizes"),
    [
        ("llama", "NGRAM", (1, 1)),
        pytest.param("llama", "STANDALONE", (1, 2), marks=pytest.mark.full),
        pytest.param("qwen3_5_text", "NGRAM", (1, 2), marks=pytest.mark.full),
        pytest.param("gemma3_text", "STANDALONE", (2, 1), marks=pytest.mark.full),
        pytest.param("llama", "EAGLE3", (2, 1), marks=pytest.mark.full),
        pytest.param("qwen3_5_text", "EAGLE3", (1, 2), marks=pytest.mark.full),
    ],
)
def test_grammars_hold_at_every_position(tmp_path, family, drafter, tp_sizes):
    oracle = Oracle(model := family_checkpoint(tmp_path / "model", family))
    with Cluster(model, "--speculative-algorithm=none") as cluster:
        expected = constrained_replies(cluster, oracle)
    flags = as_flags(drafter_settings(drafter, tmp_path / "draft", model, family))
    with Cluster(model, "--prefill-tp", tp_sizes[0], "--decode-tp", tp_sizes[1], *flags) as cluster:
        assert constrained_replies(cluster, oracle) == expected
        assert_some_were_rejected(cluster.workers("decode")[0])
        cluster.wait_clean()
