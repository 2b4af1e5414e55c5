"""Drafts of a checkpoint's MTP layer change no answer. Drafting is forced in all of these tests."""

import os
import signal

import pytest

from tests.e2e.test_dp_groups import HISPARSE
from tests.e2e.test_failover import SAMPLED
from tests.e2e.test_speculation import FEW_TOKENS, as_flags, assert_some_were_rejected
from tests.support.answers import Stream, words
from tests.support.cluster import Cluster
from tests.support.faults import PACED, Faults
from tests.support.inprocess import InProcess
from tests.support.mtp import MTP_FAMILIES, MtpOracle, mtp_checkpoint, recorded_passes
from tests.support.speculation import FORCED, SAMPLINGS, SMALL, ask_all, assert_same_answers

pytestmark = pytest.mark.full
NEXTN = {"speculative_algorithm": "NEXTN", **FORCED}
GREEDY_AND_SAMPLED = [SAMPLED | FEW_TOKENS | {"temperature": 0}, SAMPLED | FEW_TOKENS]


def plain_tokens(model, prompts, length):
    """Returns each prompt's greedy and sampled answers, from a server that does not draft."""
    with Cluster(model, "--speculative-algorithm=none") as cluster:
        return tokens_of(start_streams(cluster, prompts, length))


def start_streams(cluster, prompts, length):
    return [Stream(cluster, p, length, each) for p in prompts for each in GREEDY_AND_SAMPLED]


def tokens_of(streams):
    for stream in streams:
        stream.end()
    return [stream.tokens for stream in streams]


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_a_family_gives_the_same_answers_with_its_mtp_layer(tmp_path, family):
    model = mtp_checkpoint(tmp_path, family)
    with InProcess(model, speculative_algorithm="none", **SMALL) as cluster:
        expected = ask_all(cluster)
    with InProcess(model, **SMALL, **NEXTN) as cluster:
        assert_same_answers(ask_all(cluster), expected)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4", "qwen3_5_text"])
def test_the_layer_has_its_logits_after_a_handoff_and_a_cache_hit(tmp_path, family):
    model, prompt = mtp_checkpoint(tmp_path, family), words(130, 0)
    with InProcess(model, **SMALL, **NEXTN) as cluster, recorded_passes() as passes:
        first = cluster.generate(prompt, 10, **SAMPLINGS[3])
        turn = cluster.generate(prompt + first["output_ids"] + words(9, 1), 6, **SAMPLINGS[3])
    assert first["meta_info"]["kv_transfer"]["tokens"] == len(prompt)
    assert turn["meta_info"]["cached_tokens"] >= len(prompt)
    MtpOracle(model, family).assert_matches([each for each in passes if len(each[0]) - each[1] < 3])


@pytest.mark.parametrize(
    ("family", "drafter", "flags"),
    [
        ("qwen3_5_text", "NEXTN", ("--prefill-tp", 2)),
        ("glm4_moe", "NEXTN", ("--prefill-tp", 2, "--decode-dp", 2, "--decode-ep", 2)),
        ("qwen3_5_moe_text", "NEXTN", ("--decode-dp", 2, "--decode-ep", 2)),
        ("deepseek_v32", "auto", ("--decode-dp", 2, "--decode-ep", 2, *HISPARSE)),
        ("deepseek_v3", "NGRAM", ("--decode-dp", 2, "--decode-ep", 2)),
    ],
    ids=["tp2-to-tp1", "tp2-to-dep2", "recurrent-dep2", "hisparse-dep2", "ngram-dep2"],
)
def test_parallel_workers_give_the_same_answers(tmp_path, family, drafter, flags):
    model, prompts = mtp_checkpoint(tmp_path, family), [words(70 + i, i) for i in range(3)]
    expected = plain_tokens(model, prompts, 60)
    flags += (*as_flags(NEXTN | {"speculative_algorithm": drafter}), "--max-total-tokens=4096")
    with Cluster(model, *flags, "--disaggregate=always") as cluster:
        (worker,) = cluster.workers("decode")
        alone = Stream(cluster, prompts[0], 60, GREEDY_AND_SAMPLED[1])  # any other group is idle
        assert tokens_of([alone]) == expected[1:2]
        assert_some_were_rejected(worker)
        assert tokens_of(streams := start_streams(cluster, prompts, 60)) == expected
        assert {stream.meta.decode_group for stream in streams} == set(range(worker["dp"]))
        cluster.wait_clean()


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen3_5_text"])
def test_a_stream_is_the_same_when_its_decode_worker_is_killed(tmp_path, family):
    model, prompt = mtp_checkpoint(tmp_path / "model", family), PACED + words(60, 0)
    expected = plain_tokens(model, [prompt], 200)
    with Cluster(model, "--decode", 2, *as_flags(NEXTN), env=Faults(tmp_path).env) as cluster:
        for sampling, tokens in zip(GREEDY_AND_SAMPLED, expected, strict=True):
            stream = Stream(cluster, prompt, 200, sampling).reach(30)
            victim = next(w for w in cluster.workers() if w["id"] == stream.meta.decode_worker)
            os.kill(victim["pid"], signal.SIGKILL)
            assert tokens_of([stream]) == [tokens]
            assert stream.meta.migrations == 1
            survivor = next(w for w in cluster.workers() if w["id"] == stream.meta.decode_worker)
            assert_some_were_rejected(survivor)
            cluster.wait_ready(3, without=[victim["id"]])
