"""Checks that answers with drafts equal those without, on tiny checkpoints."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.answers import words

SMALL = {"max_total_tokens": 768, "chunked_prefill_size": 96, "cpu_threads": 1}
FORCED = {"disable_adaptive_speculation": True, "speculative_num_draft_tokens": 5}
# A random model's tokens are hard to guess. So each case but the first favors a few tokens, whose
# sequences then repeat, or has so much noise that any drafter with the same noise often agrees.
_FEW_TOKENS = dict.fromkeys((10, 11, 12), 30.0)
SAMPLINGS = [
    {},
    {"logit_bias": _FEW_TOKENS, "frequency_penalty": 0.3, "presence_penalty": 0.2},
    {"logit_bias": _FEW_TOKENS, "temperature": 1, "seed": 1, "repetition_penalty": 1.02},
    {"temperature": 4, "seed": 2, "top_p": 0.98},
    {"logit_bias": _FEW_TOKENS, "temperature": 2, "seed": 3, "stop_tokens": [11], "min_tokens": 33},
]


def perturbed_copy(model, folder, scale=0.03):
    """Writes a draft model that mostly agrees with `model`: its matrices get relative noise."""
    shutil.copytree(model, folder)
    generator = torch.Generator().manual_seed(0)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            if tensor.dim() > 1 and tensor.is_floating_point():
                tensors[name] = tensor * (
                    1 + scale * torch.randn(tensor.shape, generator=generator)
                )
        save_file(tensors, file, {"format": "pt"})
    return folder


def ask_all(cluster):
    """Returns an `InProcess`'s replies: alone, after a cache hit, and under preemption."""
    replies = [cluster.generate(words(100, i), 48, **each) for i, each in enumerate(SAMPLINGS)]
    # The next turn resumes from the state at the stop token, which no draft may have passed.
    turn = words(100, len(SAMPLINGS) - 1) + replies[-1]["output_ids"] + words(9, 9)
    replies.append(cluster.generate(turn, 8))
    with ThreadPoolExecutor(3) as pool:
        batch = [
            pool.submit(cluster.generate, words(140, 20 + i), 300, **SAMPLINGS[i])
            for i in (1, 2, 3)
        ]
    return replies + [each.result() for each in batch]


def assert_same_answers(replies, expected):
    """Compares two results of `ask_all`. The first must have had accepted and rejected drafts."""
    for reply, plain in zip(replies, expected, strict=True):
        assert reply["output_ids"] == plain["output_ids"]
        assert _logprobs(reply) == pytest.approx(_logprobs(plain), abs=1e-3)
    metas = [reply["meta_info"] for reply in replies]
    assert metas[len(SAMPLINGS)]["cached_tokens"] >= 100 + 33
    assert sum(meta["num_retractions"] for meta in metas) > 0
    for part in metas[:2], metas[2:-3], metas[-3:]:  # greedy, sampled and preempted
        counters = sum((meta["counters"] for meta in part), Counter())
        assert 0 < counters["spec_accepted_tokens"] < counters["spec_draft_tokens"]


def _logprobs(reply):
    return [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
