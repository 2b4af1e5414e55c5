"""The tiny checkpoints and the oracle can tell a wrong model from a right one."""

import re

import pytest

from tests.support.families import LINEAR, family_checkpoint
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.plans import random_tokens

PROMPT, OUTPUT = random_tokens(294), random_tokens(6, seed=1)
RECURRENT = ["A_log", "dt_bias", "conv1d.weight"]
ROUTED = ["experts.gate_up_proj", "experts.down_proj"]


def distance(one, other):
    """Returns the largest difference in the output's logprobs, as `Oracle.assert_matches` does."""
    return (one - other)[range(len(OUTPUT)), OUTPUT].abs().max()


@pytest.mark.parametrize(
    ("family", "patterns"),
    [
        ("granitemoehybrid", [*ROUTED, *RECURRENT, r"\.D$", "conv1d.bias"]),
        ("qwen3_5_moe_text", [*ROUTED, *RECURRENT, "shared_expert_gate"]),
        ("gpt_oss", [*ROUTED, "sinks", "router.bias", "[qvo]_proj.bias"]),
        ("glm_moe_dsa", [*ROUTED, "correction_bias", "k_norm.bias", "weights_proj"]),
        (
            "deepseek_v4",
            ["tid2eid", "correction_bias", "sinks", "position_bias", "fn$", "base$", "scale$"],
        ),
    ],
)
def test_zeroing_any_family_specific_tensor_changes_the_logprobs(tmp_path, family, patterns):
    oracle = Oracle(family_checkpoint(tmp_path, family))
    intact, tensors = oracle.logprobs(PROMPT, OUTPUT), oracle.model.state_dict()
    for pattern in patterns:
        names = [name for name in tensors if re.search(pattern, name)]
        assert names, pattern
        for name in names:
            kept = tensors[name].clone()
            tensors[name].zero_()
            assert distance(oracle.logprobs(PROMPT, OUTPUT), intact) > 3 * TOLERANCE, name
            tensors[name].copy_(kept)


@pytest.mark.parametrize("family", ["granitemoehybrid", "qwen3_5_text"])
def test_recurrent_state_remembers_what_came_a_hundred_tokens_before(tmp_path, family):
    oracle = Oracle(family_checkpoint(tmp_path, family, layer_types=[LINEAR] * 3))
    other = random_tokens(194, seed=2) + PROMPT[194:]
    assert distance(oracle.logprobs(PROMPT, OUTPUT), oracle.logprobs(other, OUTPUT)) > 5 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_moe", "mlp.gate.weight"), ("deepseek_v32", "self_attn.indexer.wq_b.weight")],
)
def test_the_oracle_sees_a_tie_in_a_top_k(tmp_path, family, name):
    oracle = Oracle(family_checkpoint(tmp_path, family))
    assert not oracle.has_near_tie(PROMPT[:30], OUTPUT)
    oracle.model.state_dict()[f"model.layers.1.{name}"].zero_()
    assert oracle.has_near_tie(PROMPT[:30], OUTPUT)
