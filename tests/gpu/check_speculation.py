"""Checks forced drafts through router, prefill and decode on one GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpu.check_cluster import TCP, TRITON, ask
from tests.gpu.check_families import FLAGS
from tests.gpu.judge import Judge, assert_backend
from tests.support.answers import metric, words
from tests.support.cluster import Cluster
from tests.support.cuda import ON_GPU
from tests.support.families import family_checkpoint
from tests.support.speculation import perturbed_copy

PROMPT, OUTPUT, BATCH = (700, 120, 5) if ON_GPU else (5, 7, 1)


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "deepseek_v32"] if ON_GPU else ["llama"]
)
def test_a_draft_model_changes_no_answer_through_a_cluster(tmp_path, family):
    """Unlike single steps, this overlaps planning, transfers and drafting on real streams."""
    model = family_checkpoint(tmp_path / "model", family)
    drafter = "--speculative-draft-model-path", perturbed_copy(model, tmp_path / "draft", 0.1)
    forced = "--disable-adaptive-speculation", "--speculative-num-draft-tokens", 5 if ON_GPU else 2
    with Cluster(model, "--dtype", "float32", *FLAGS, *TRITON, *TCP, *drafter, *forced) as cluster:
        alone = ask(cluster, words(PROMPT, 0), OUTPUT)
        with ThreadPoolExecutor(BATCH) as pool:
            prompts = [words(PROMPT // n, n) for n in range(1, 1 + BATCH)]
            batch = list(pool.map(lambda prompt: ask(cluster, prompt, OUTPUT), prompts))
        (decode,) = cluster.workers("decode")
        assert_backend(decode["backend"], "Triton", on_gpu=ON_GPU)
        accepted = metric(decode, "baton_spec_accepted_tokens_total")
        assert 0 < accepted < metric(decode, "baton_spec_draft_tokens_total")
        cluster.wait_clean()
    assert not Judge(model, "float32").fault([alone, *batch])
