import pytest
import torch

from tests.gpu.judge import Judge, assert_backend
from tests.support.answers import words
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import Oracle


def answer(oracle, prompt, rank=0):
    """One token, the `rank`-th best, as `/generate` would give it."""
    logprobs, tokens = oracle.logprobs(prompt, [0])[0].topk(16)
    top = [list(entry) for entry in zip(logprobs.tolist(), tokens.tolist(), strict=True)]
    meta = {"output_token_logprobs": [top[rank]], "output_top_logprobs": [top]}
    return {"output_ids": [top[rank][1]], "meta_info": meta}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_judge_finds_a_wrong_context_a_wrong_token_and_nan(tmp_path, dtype):
    model, prompt = tiny_checkpoint(tmp_path), words(20, 0)
    judge, oracle = Judge(model, dtype), Oracle(model, getattr(torch, dtype))
    reply = answer(oracle, prompt)
    assert judge.fault([(prompt, reply)]) is None
    assert "is off by" in judge.fault([([*prompt[:5], 7, *prompt[6:]], reply)])
    assert "below the best" in judge.fault([(prompt, answer(oracle, prompt, rank=15))])
    reply["meta_info"]["output_top_logprobs"][0][3][0] = float("nan")
    assert "is off by nan" in judge.fault([(prompt, reply)])


@pytest.mark.parametrize(
    "description",
    [
        "cuda (NVIDIA H100, decode graphs, Triton attention: FlashInfer failed with OSError)",
        "cuda (NVIDIA H100, no graphs, FlashInfer 0.7.0 attention)",
        "cuda (NVIDIA H100, decode graphs, FlashInfer 0.7.0 attention: fa2 for decode, and in part "
        "Triton: it was the fastest in its trial; flashinfer.fa2 wrong (a whole prompt))",
        "reference (cuda:0)",
    ],
)
def test_a_fallback_is_a_failure(description):
    intended = "cuda (NVIDIA H100, decode graphs, FlashInfer 0.7.0 attention)"
    assert_backend(intended, "FlashInfer", on_gpu=True)
    with pytest.raises(AssertionError, match="fell back"):
        assert_backend(description, "FlashInfer", on_gpu=True)


@pytest.mark.parametrize(
    "kernels",
    ["Triton attention", "FlashInfer 0.7.0 attention: fa3 for prompts, and in part Triton"],
)
def test_triton_may_win_by_its_speed(kernels):
    description = f"cuda (NVIDIA H100, decode graphs, {kernels}: it was the fastest in its trial)"
    assert_backend(description, "FlashInfer", on_gpu=True)
