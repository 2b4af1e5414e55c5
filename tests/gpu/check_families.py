"""Checks every model family through router, prefill and decode on one GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpu.check_cluster import TCP, TRITON, ask, reuse
from tests.gpu.judge import Judge, assert_backend
from tests.support.answers import metric, words
from tests.support.cluster import Cluster
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.families import FAMILIES, family_checkpoint

# On a GPU the prompt is far beyond every window, top-k and block, and spans several chunks.
PROMPT, FORK, CHUNK, OUTPUT = (700, 450, 256, 80) if ON_GPU else (9, 6, 8, 2)
BLOCK = 128  # reuse may be rounded down to it
FLAGS = (
    *("--device", DEVICE.type, "--chunked-prefill-size", CHUNK, "--max-running-requests", 8),
    *("--max-total-tokens", 16_384, "--staging-size-mb", 16, "--transfer-timeout", 60),
    *(() if ON_GPU else ("--kernel-backend", "cuda")),
)
# check_cluster.py covers the dense families. The interpreter would take an hour for the others.
CHECKED = sorted(set(FAMILIES) - {"llama", "qwen2", "qwen3"}) if ON_GPU else ["gemma3_text"]


def choosing_all(family):
    """Returns a config in which every top-k selects everything.

    In bfloat16, rounding changes some selections on either side, and those errors hide all others.
    """
    experts = sum(FAMILIES[family].get(f"{n}_experts", 0) for n in ("num", "num_local", "n_routed"))
    return {
        "num_experts_per_tok": experts,
        "top_k_experts": experts,
        "n_group": 1,
        "index_topk": 1024,
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"] if ON_GPU else ["float32"])
@pytest.mark.parametrize("family", CHECKED)
def test_a_family_matches_cold_on_the_next_turn_and_on_a_branch(tmp_path, family, dtype):
    """transformers writes the checkpoint, so one that lacks the family fails here."""
    model = family_checkpoint(
        tmp_path, family, **{} if dtype == "float32" else choosing_all(family)
    )
    with Cluster(model, "--dtype", dtype, *FLAGS, *TRITON, *TCP) as cluster:
        prompt = words(PROMPT, 0)
        cold = ask(cluster, prompt, OUTPUT)
        turn = ask(cluster, [*prompt, *cold[1]["output_ids"], *words(5, 1)], OUTPUT)
        forks = [[*prompt[:FORK], prompt[FORK] ^ seed, *words(seed, seed)] for seed in range(1, 5)]
        first = ask(cluster, forks[0], OUTPUT)
        with ThreadPoolExecutor(3) as pool:  # a graph of size four then has padding
            later = list(pool.map(lambda each: ask(cluster, each, OUTPUT), forks[1:]))

        (decode,) = cluster.workers("decode")
        assert metric(decode, "baton_kv_recomputed_tokens_total") == 0
        for worker in cluster.workers():
            assert_backend(worker["backend"], "Triton", on_gpu=ON_GPU)
        cluster.wait_clean()

    judge = Judge(model, dtype)
    cases = {"cold": [cold], "next turn": [turn], "branch": [first, *later]}
    faults = [f"{name}: {fault}" for name, it in cases.items() if (fault := judge.fault(it))]
    assert not faults, "; ".join(faults)
    assert reuse(cold)[0] == 0
    assert reuse(turn)[0] >= PROMPT // BLOCK * BLOCK
    assert min(reuse(each)[0] for each in later) >= FORK // BLOCK * BLOCK
