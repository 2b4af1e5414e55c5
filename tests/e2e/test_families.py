"""Every family through prefill, UCX and decode, against transformers."""

import pytest

from tests.support.answers import ask, ask_together, check, metric, words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.inprocess import InProcess
from tests.support.oracle import Oracle

LENGTH, BRANCH = 300, 157
SMALL = {"max_total_tokens": 768, "chunked_prefill_size": 96}
# The quick cases, which cover each kind of state that is sharded or transferred differently.
IN_EVERY_RUN = {("qwen3_5_moe_text", 2, 1), ("deepseek_v4", 1, 2)}


def check_a_chat(cluster, oracle):
    """Checks a chunked cold prompt, its next turn and two branches. Returns the first transfer."""
    prompt = words(LENGTH, 0)
    first = cluster.generate(prompt, max_new_tokens=12)
    cold = check(oracle, prompt, first)
    assert (cold["cached_tokens"], cold["kv_transfer"]["tokens"]) == (0, LENGTH)
    assert cold["kv_transfer"]["transport"] == "ucx"

    turn = ask(cluster, oracle, prompt + first["output_ids"] + words(20, 1))
    assert (turn["cached_tokens"], turn["kv_transfer"]["tokens"]) == (LENGTH + 11, 1 + 20)

    for flip in (1, 2):
        branch = ask(cluster, oracle, [*prompt[:BRANCH], prompt[BRANCH] ^ flip, *words(30, flip)])
        assert branch["kv_transfer"]["tokens"] == 31
    assert branch["cached_tokens"] == BRANCH
    return cold["kv_transfer"]


def check_preemption(cluster, oracle):
    metas = ask_together(cluster, oracle, [words(140, seed) for seed in range(10, 13)], 300)
    assert sum(meta["num_retractions"] for meta in metas) > 0


def check_a_session(cluster, oracle):
    """Checks that a session stays cached while more traffic than the pools hold passes through."""
    id, history = cluster.post("/open_session", {"capacity_of_str_len": 0, "streaming": True}), []
    params = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 8}
    body = {"session_params": {"id": id}, "sampling_params": params, "return_logprob": True}
    for new, cached in (words(140, 20), 0), (words(9, 21), 140 + 7):
        for seed in range(3):
            cluster.generate(words(300, 30 + cached + seed), max_new_tokens=2)
        reply = cluster.post("/generate", body | {"input_ids": new})
        assert check(oracle, history + new, reply)["cached_tokens"] == cached
        history += new + reply["output_ids"]
    cluster.post("/close_session", {"session_id": id})


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_in_one_process(tmp_path, family, backend):
    oracle = Oracle(model := family_checkpoint(tmp_path, family))
    with InProcess(model, kernel_backend=backend, cpu_threads=1, **SMALL) as cluster:
        check_a_chat(cluster, oracle)
        check_preemption(cluster, oracle)


@pytest.mark.full
def test_a_model_with_a_window_in_every_layer_is_handed_over_and_reused(tmp_path):
    oracle = Oracle(model := tiny_checkpoint(tmp_path, "mistral", sliding_window=24))
    with InProcess(model, cpu_threads=1, **SMALL) as cluster:
        check_a_chat(cluster, oracle)


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        pytest.param(*case, marks=() if case in IN_EVERY_RUN else pytest.mark.full)
        for family in FAMILIES
        for case in [(family, 2, 1), (family, 1, 2)]
    ],
)
def test_a_family_matches_between_tp_sizes(tmp_path, family, prefill, decode):
    oracle = Oracle(model := family_checkpoint(tmp_path, family))
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()]
    with Cluster(model, "--prefill-tp", prefill, "--decode-tp", decode, *flags) as cluster:
        check_a_chat(cluster, oracle)
        check_preemption(cluster, oracle)
        check_a_session(cluster, oracle)
        cluster.wait_clean()
        assert metric(cluster.workers("decode")[0], "baton_kv_recomputed_tokens_total") == 0
