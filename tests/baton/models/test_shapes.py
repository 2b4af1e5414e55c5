"""Every family compared with transformers, in chosen and random shapes, on one or more ranks."""

import random
import re
import sys
from pathlib import Path

import pytest
import torch

from baton.models import families
from baton.models.config import parse_config, read_json
from baton.models.families import find_family
from baton.models.shard import Shard
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings
from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.families import FAMILIES, FULL, HEAVY, LINEAR, SLIDING, SPARSE, family_checkpoint
from tests.support.oracle import Oracle
from tests.support.plans import BACKENDS, ManualRequest, generate, load_small, random_tokens
from tests.support.ranks import on_ranks

DRAWN = [
    *["qwen3_moe", "gemma3_text", "granitemoehybrid", "qwen3_5_text", "qwen3_5_moe_text"],
    *["deepseek_v3", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"],
]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
SHAPES = [
    ("llama", {"hidden_act": "gelu"}),
    ("qwen2", WINDOW | {"max_window_layers": 1}),
    ("qwen3", WINDOW | {"layer_types": [SLIDING, FULL], "hidden_act": "relu"}),
    ("qwen3_moe", WINDOW | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "attention_bias": True, "hidden_act": "gelu_new"}),
    ("qwen3_moe", {"num_experts": 0}),
    ("gemma3_text", {"layer_types": [SLIDING] * 3, "sliding_window": 2, "attention_bias": True}),
    ("gemma3_text", {"layer_types": [FULL] * 3, "final_logit_softcapping": 2.0}),
    (
        "gemma3_text",
        {"rope_parameters": {FULL: dict(YARN), SLIDING: {"rope_type": "linear", "factor": 2.0}}},
    ),
    ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_d_conv": 1}),
    ("granitemoehybrid", {"layer_types": [LINEAR] * 3, "mamba_n_groups": 2, "rms_norm_eps": 0.5}),
    ("granitemoehybrid", {"layer_types": [FULL] * 3, "position_embedding_type": "rope"}),
    ("granitemoehybrid", {"time_step_limit": (0.4, 0.9), "mamba_proj_bias": True, "head_dim": 6}),
    ("granitemoehybrid", {"shared_intermediate_size": 0, "mamba_conv_bias": False}),
    ("qwen3_5_text", {"layer_types": [LINEAR] * 3, "linear_conv_kernel_dim": 1}),
    ("qwen3_5_text", {"rope_parameters": YARN | {"mrope_section": [2, 1, 1]}}),
    ("qwen3_5_moe_text", {"attention_bias": True, "head_dim": 11, "tie_word_embeddings": True}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
    ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}),
    ("deepseek_v3", {"n_shared_experts": 0, "norm_topk_prob": False, "rms_norm_eps": 0.1}),
    ("deepseek_v32", {"mlp_layer_types": ["sparse", "dense"], "attention_bias": True}),
    ("glm_moe_dsa", {"indexer_types": ["full", "shared", "shared"], "n_shared_experts": 2}),
    ("deepseek_v4", {"layer_types": [SLIDING] * 3, "mlp_layer_types": ["hash_moe"] * 3}),
    ("deepseek_v4", {"compress_rates": {SPARSE: 3, HEAVY: 10}, "hc_mult": 1, "mlp_bias": True}),
    ("deepseek_v4", {"rope_parameters": dict(YARN), "scoring_func": "sigmoid", "hc_mult": 4}),
    ("mistral3", {"sliding_window": 9, "head_dim": 24}),
    (
        "mistral3",
        {"text_model_type": "ministral3", "tie_word_embeddings": True} | FAMILIES["ministral3"],
    ),
    ("mixtral", {"sliding_window": 9}),
    ("phi3", {"rope_parameters": None, "sliding_window": 9, "tie_word_embeddings": True}),
    ("glm4_moe", {"use_qk_norm": False, "n_shared_experts": 2, "norm_topk_prob": False}),
    ("kimi_k25", {"text_model_type": "kimi_k2", "rms_norm_eps": 0.1}),
    ("qwen3_vl_text", {"tie_word_embeddings": True, "attention_bias": True}),
    ("qwen3_vl_moe_text", {"mlp_only_layers": [0]}),
    ("gpt_oss", {"swiglu_alpha": 0.7, "attention_bias": False, "intermediate_size": 32}),
]
# For each family: the keys to remove from its config.json, and the legacy keys to add instead.
LEGACY_CONFIGS = [
    ("gpt_oss", ["layer_types", "rope_parameters", "swiglu_alpha", "attention_bias"], {}),
    ("qwen3_moe", ["num_local_experts"], {"num_experts": 4}),
    (
        "gemma3_text",
        ["layer_types", "rope_parameters", "_sliding_window_pattern"],
        {
            "sliding_window_pattern": 3,
            "rope_theta": 900.0,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    (
        "granitemoehybrid",
        ["rope_parameters", "time_step_limit"],
        {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"},
    ),
    (
        "qwen3_5_text",
        ["layer_types", "partial_rotary_factor", "rope_parameters"],
        {"full_attention_interval": 2},
    ),
    (
        "deepseek_v32",
        ["layer_types", "mlp_layer_types", "rope_parameters", "head_dim"],
        {
            "rope_theta": 500,
            "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    ("minimax_m2", ["rope_parameters", "partial_rotary_factor"], {"rope_theta": 500}),
    (
        "phi3",
        ["rope_parameters"],
        {"rope_scaling": {"type": "su", "short_factor": [1.0] * 6, "long_factor": [3.0] * 6}},
    ),
    ("glm_moe_dsa", ["indexer_types"], {"index_topk_pattern": "FSF"}),
    ("glm_moe_dsa", ["indexer_types"], {"index_topk_freq": 2, "index_skip_topk_offset": 1}),
    (
        "deepseek_v4",
        [
            "layer_types",
            "mlp_layer_types",
            "compress_rates",
            "rope_parameters",
            "partial_rotary_factor",
        ],
        {
            "compress_ratios": [0, 4, 128, 0],
            "num_hash_layers": 1,
            "qk_rope_head_dim": 8,
            "rope_theta": 300,
            "compress_rope_theta": 7000,
            "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
        },
    ),
]


def generate_output(loaded, seed):
    """Generates 6 tokens. One 128-token block ends inside a chunk, and the next in the output."""
    return generate(loaded, ManualRequest(loaded, random_tokens(253, seed)), 6, chunk=67)


def generate_on_ranks(folder, size, seed):
    """Returns rank 0's request and the `weights_id`, after checking that all ranks agree."""
    small = {"max_total_tokens": 2048, "max_running_requests": 8, "staging_size_mb": 1}
    where = {"role": "unified", "device": "cpu", "kernel_backend": "reference", "tp_size": size}

    settings = WorkerSettings(model_path=str(folder), cpu_threads=1, **small, **where)
    results = on_ranks(
        settings, lambda loaded, _: (generate_output(loaded, seed), loaded.weights_id)
    )
    assert all(request.logprobs == results[0][0].logprobs for request, _ in results)
    return results[0]


def assert_matches(folder, backend="reference", ranks=1):
    oracle, alone = Oracle(folder), load_small(folder, backend, cpu_threads=1)
    for seed in range(4):
        request, weights_id = (
            generate_on_ranks(folder, ranks, seed)
            if ranks > 1
            else (generate_output(alone, seed), alone.weights_id)
        )
        assert weights_id == alone.weights_id
        try:
            return request.assert_matches(oracle)
        except AssertionError:
            if not oracle.has_near_tie(request.prompt, request.output):
                raise
    pytest.fail("every prompt differs, and has a near tie")


@pytest.mark.parametrize(
    "backend",
    [pytest.param(each, marks=[pytest.mark.every_family] * (each == "cpu")) for each in BACKENDS],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches(tmp_path, family, backend):
    assert_matches(family_checkpoint(tmp_path, family), backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("family", "config"), SHAPES, ids=str)
def test_an_unusual_shape_matches(tmp_path, family, config, backend):
    assert_matches(family_checkpoint(tmp_path, family, **config), backend)


def bfloat16_errors(folder):
    """Returns the logprob errors of the CPU kernels and of transformers, on one output."""
    loaded = load_small(folder, "cpu", dtype="bfloat16", cpu_threads=1)
    request = generate(loaded, ManualRequest(loaded, random_tokens(200)), 64, chunk=67)
    chosen = torch.arange(64), torch.tensor(request.output)
    exact, theirs = (
        Oracle(folder, dtype).logprobs(request.prompt, request.output)[chosen]
        for dtype in (torch.float32, torch.bfloat16)
    )
    return (torch.tensor(request.logprobs) - exact).abs(), (theirs - exact).abs()


@pytest.mark.parametrize("family", list(FAMILIES)[3:])
def test_bfloat16_errs_at_most_twice_as_much_as_transformers(tmp_path, family):
    """Rounding can change either side's top-k, so this test selects every expert and row."""
    shape = FAMILIES[family]
    experts = sum(shape.get(f"{name}_experts", 0) for name in ("num", "num_local", "n_routed"))
    everything = {
        "num_experts_per_tok": experts,
        "top_k_experts": experts,
        "n_group": 1,
        "index_topk": 300,
    }
    ours, theirs = bfloat16_errors(family_checkpoint(tmp_path, family, **everything))
    assert ours.max() <= 2 * theirs.max()


@pytest.mark.full
@pytest.mark.parametrize("family", list(FAMILIES)[3:])
def test_the_median_bfloat16_error_is_as_small_with_a_real_top_k(tmp_path, family):
    ours, theirs = bfloat16_errors(family_checkpoint(tmp_path, family))
    assert ours.median() <= 2 * theirs.median()


@pytest.mark.parametrize(
    ("family", "new", "old"), LEGACY_CONFIGS, ids=[case[0] for case in LEGACY_CONFIGS]
)
def test_a_legacy_config_format_matches(tmp_path, family, new, old):
    edit_config(family_checkpoint(tmp_path, family), remove=new, **old)
    assert_matches(tmp_path)


@pytest.mark.parametrize(
    ("family", "ranks", "config"),
    [
        ("gemma3_text", 2, {"attention_bias": True}),
        ("granitemoehybrid", 2, {"mamba_proj_bias": True}),
        ("granitemoehybrid", 2, {"mamba_n_groups": 4}),
        ("granitemoehybrid", 4, {"mamba_n_groups": 2}),
        ("qwen3_5_moe_text", 4, {"attention_bias": True, "moe_intermediate_size": 31}),
        ("glm_moe_dsa", 2, {"attention_bias": True}),
        ("deepseek_v4", 2, {"mlp_bias": True}),
        ("deepseek_v4", 4, {}),
        ("phi3", 4, {}),
        ("minimax_m2", 4, {}),
        ("ministral3", 2, {}),
        pytest.param("gpt_oss", 4, {"intermediate_size": 31}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_several_ranks_match_and_have_the_id_of_one(tmp_path, family, ranks, config):
    assert_matches(family_checkpoint(tmp_path, family, **config), ranks=ranks)


def test_the_manuals_example_adds_a_family_in_one_file(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs/reference/models.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "granite.py").write_text(example)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    multipliers = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
    folder = tiny_checkpoint(tmp_path / "model", "granite", attention_multiplier=0.3, **multipliers)
    assert_matches(folder)
    del sys.modules[f"{families.__name__}.granite"]


def random_shape(family, rng):
    def flag():
        return rng.random() < 0.5

    def kinds(*names):
        return rng.choices(names, k=layers)

    layers, size, pick = rng.randint(1, 4), rng.randint, rng.choice
    kv_heads, keys, groups, rotated = size(1, 3), size(1, 3), size(1, 3), 2 * size(1, 6)
    heads, top_groups, per_group = kv_heads * size(1, 3), size(1, groups), size(2, 4)
    top_k, inner = size(1, top_groups * per_group), size(5, 40)
    shape = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": heads * keys * 2 * size(4, 7),
        "head_dim": 2 * size(2, 12),
        "intermediate_size": size(9, 70),
        "vocab_size": size(384, 400),
        "attention_bias": flag(),
        "tie_word_embeddings": flag(),
        "rms_norm_eps": pick([1e-6, 1e-2]),
        "hidden_act": pick(["silu", "gelu", "gelu_pytorch_tanh"]),
    }
    experts = {"num_experts_per_tok": top_k, "moe_intermediate_size": inner}
    delta = {
        "layer_types": kinds(LINEAR, FULL),
        "linear_num_key_heads": keys,
        "linear_num_value_heads": keys * size(1, 3),
        "linear_key_head_dim": size(3, 20),
        "linear_value_head_dim": size(3, 20),
        "linear_conv_kernel_dim": size(1, 5),
        "partial_rotary_factor": pick([0.5, 0.75, 1.0]),
    }
    deepseek = experts | {"n_routed_experts": groups * per_group, "q_lora_rank": size(9, 30)}
    latent = deepseek | {
        "num_key_value_heads": heads,
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": size(1, 20),
        "v_head_dim": size(1, 20),
        "kv_lora_rank": size(5, 40),
        "first_k_dense_replace": size(0, layers),
        "n_group": groups,
        "topk_group": top_groups,
        "n_shared_experts": size(1, 2),
        "norm_topk_prob": flag(),
    }
    index = {
        "index_n_heads": size(16, 21),
        "index_head_dim": rotated + size(6, 20),
        "index_topk": size(1, 40),
    }
    v4_width = rotated + size(0, 20)
    routed = experts | {"num_experts": groups * per_group}
    return (
        shape
        | {
            "qwen3_moe": routed
            | {
                "decoder_sparse_step": size(1, 2),
                "use_sliding_window": flag(),
                "sliding_window": size(2, 70),
            },
            "gemma3_text": {
                "layer_types": kinds(SLIDING, FULL),
                "sliding_window": size(1, 70),
                "final_logit_softcapping": pick([None, 3.0]),
            },
            "granitemoehybrid": {
                "layer_types": kinds(LINEAR, FULL),
                "position_embedding_type": pick(["rope", "nope"]),
                "mamba_n_groups": keys,
                "mamba_n_heads": keys * pick([1, 2, heads]),
                "mamba_expand": size(1, 2),
                "mamba_d_state": size(1, 20),
                "mamba_d_conv": size(1, 5),
                "mamba_proj_bias": flag(),
                "num_local_experts": pick([0, groups * per_group]),
                "num_experts_per_tok": top_k,
                "shared_intermediate_size": inner,
            },
            "qwen3_5_text": delta,
            "qwen3_5_moe_text": delta | routed | {"shared_expert_intermediate_size": size(5, 40)},
            "deepseek_v3": latent | {"q_lora_rank": pick([None, 17]), "rope_interleave": flag()},
            "deepseek_v32": latent | index,
            "glm_moe_dsa": latent
            | index
            | {"indexer_types": ["full", *kinds("full", "shared")[1:]]},
            "deepseek_v4": deepseek
            | index
            | {
                "layer_types": kinds(SLIDING, SPARSE, HEAVY),
                "mlp_layer_types": kinds("moe", "hash_moe"),
                "compress_rates": {SPARSE: size(1, 6), HEAVY: pick([1, 7, 32, 128])},
                "num_key_value_heads": 1,
                "head_dim": v4_width,
                "partial_rotary_factor": rotated / v4_width,
                "sliding_window": size(1, 70),
                "o_groups": pick([1, kv_heads, heads]),
                "o_lora_rank": size(3, 20),
                "hc_mult": size(1, 5),
                "hc_sinkhorn_iters": size(1, 20),
                "mlp_bias": flag(),
            },
        }[family]
    )


def possible_ranks(folder):
    written = read_json(folder / "config.json")
    config = parse_config(written, find_family(written).DEFAULTS)
    for size in (1, 2, 3, 4, 6):
        try:
            Shard(0, size).check_tp_size(config)
        except StartupError:
            continue
        yield size


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 12))]
)
@pytest.mark.parametrize("family", DRAWN)
def test_a_random_shape_matches(tmp_path, family, seed):
    rng = random.Random(f"{family} {seed}")
    folder = family_checkpoint(tmp_path, family, seed, **random_shape(family, rng))
    for backend in BACKENDS:
        assert_matches(folder, backend)
    if (ranks := max(possible_ranks(folder))) > 1:
        assert_matches(folder, ranks=ranks)
