"""Qwen3-Next, Nemotron-H and Gemma 4 in their published forms, and Qwen3.5's output gates."""

import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from baton.models.config import read_json
from baton.models.kv_key import kv_key_json
from baton_common.errors import StartupError
from tests.baton.models.loading.test_tensor_names import rewrite, unfuse_experts
from tests.baton.models.test_config import dry_run, parse, tiny
from tests.baton.models.test_shapes import assert_matches, generate_output
from tests.support import fp8
from tests.support.checkpoints import edit_config
from tests.support.families import FULL, LINEAR, SLIDING, family_checkpoint, stack_gemma4_experts
from tests.support.oracle import Oracle
from tests.support.plans import load_small
from tests.support.quantized_models import check_quantized
from tests.support.quantizers import modelopt, quantized_checkpoint

# The two kinds of large Gemma 4 have none of the small ones' features.
LARGE_GEMMA = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
SMALL_GEMMA = {"attention_k_eq_v": False, "enable_moe_block": False}
# Each shared layer has two earlier layers of its type, and must read the later one.
TWO_SOURCES = {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3}


def weights_id(folder):
    return load_small(folder, cpu_threads=1).weights_id


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "ranks", "config"),
    [
        ("qwen3_next", 4, {"norm_topk_prob": False, "attention_bias": True}),
        ("qwen3_next", 2, {"linear_num_value_heads": 12, "linear_num_key_heads": 4}),
        ("qwen3_next", 1, {"decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("nemotron_h", 4, {"mlp_bias": True, "use_bias": True, "layer_norm_epsilon": 0.1}),
        ("nemotron_h", 2, {"moe_latent_size": None, "n_group": 2, "n_groups": 4}),
        ("nemotron_h", 1, {"time_step_limit": (0.4, 0.9), "use_conv_bias": False}),
        ("nemotron_h", 1, {"layers_block_type": ["moe", LINEAR], "mlp_hidden_act": "gelu"}),
        ("gemma4_text", 4, {"attention_bias": True, "rms_norm_eps": 0.1}),
        ("gemma4_text", 2, LARGE_GEMMA | {"num_global_key_value_heads": 2}),
        ("gemma4_text", 1, LARGE_GEMMA | {"enable_moe_block": False, "layer_types": [FULL] * 4}),
        ("gemma4_text", 1, SMALL_GEMMA | TWO_SOURCES | {"tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_a_variant_matches(tmp_path, model_type, ranks, config):
    assert_matches(family_checkpoint(tmp_path, model_type, **config), "cpu", ranks)


def test_nemotron_loads_alike_in_nvidias_format_and_in_transformers(tmp_path):
    expected = weights_id(family_checkpoint(tmp_path, "nemotron_h"))
    assert load_file(tmp_path / "model.safetensors").keys() >= {
        "backbone.embeddings.weight",
        "backbone.layers.0.mixer.A_log",
        "backbone.layers.1.norm.weight",
        "backbone.layers.3.mixer.q_proj.weight",
        "backbone.layers.4.mixer.experts.3.up_proj.weight",
        "backbone.layers.4.mixer.fc1_latent_proj.weight",
        "backbone.norm_f.weight",
    }
    in_memory = Oracle(tmp_path).model.state_dict()
    assert "model.layers.4.mixer.experts.up_proj" in in_memory
    edit_config(tmp_path, layers_block_type=["mamba", "mlp", "mamba", "attention", "moe"])
    assert weights_id(tmp_path) == expected
    edit_config(tmp_path, remove=["layers_block_type"], hybrid_override_pattern="M-M*E")
    rewrite(tmp_path, in_memory)
    assert weights_id(tmp_path) == expected


def test_gemma4_loads_as_google_and_nvidia_publish_it(tmp_path):
    text = Oracle(family_checkpoint(tmp_path / "text", "gemma4_text"))
    config = AutoConfig.for_model("gemma4", text_config=text.model.config.to_dict())
    config.tie_word_embeddings = False
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.model.state_dict())
    model.lm_head.load_state_dict(text.model.lm_head.state_dict())
    model.save_pretrained(folder := tmp_path / "wrapped")
    published = read_json(folder / "config.json")["text_config"] | {
        "per_layer_config": None,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
    }
    edit_config(folder, text_config=published)
    expected, tensors = weights_id(tmp_path / "text"), load_file(folder / "model.safetensors")
    assert "model.language_model.layers.0.experts.gate_up_proj" in tensors
    assert weights_id(folder) == expected
    rewrite(folder, dict(unfuse_experts(tensors)))
    assert weights_id(folder) == expected


@pytest.mark.full
@pytest.mark.parametrize("layout", ["tp2", "dp2-ep2"])
@pytest.mark.parametrize("model_type", ["qwen3_next", "nemotron_h", "gemma4_text"])
def test_an_nvfp4_checkpoint_matches(tmp_path, model_type, layout):
    plain = family_checkpoint(tmp_path / "plain", model_type)
    rewrite(plain, dict(unfuse_experts(load_file(plain / "model.safetensors"))))
    packed, floats = quantized_checkpoint(plain, tmp_path, modelopt("NVFP4"), r".*_proj(_qkvz)?")
    fp8.rewrite(floats, stack_gemma4_experts)
    check_quantized(packed, floats, layout, "cpu")


def test_gemma4_stores_no_kv_for_the_layers_that_share_it():
    groups = dry_run(tiny("gemma4_text", **TWO_SOURCES)).kv_groups("bfloat16", 16)
    found = [(each.name, each.num_layers, each.num_heads, each.width) for each in groups]
    assert found == [("full", 2, 1, 32), ("window", 2, 2, 16)]


def test_a_sigmoid_output_gate_replaces_gated_deltanets_silu(tmp_path):
    """transformers ignores the key in this family, so the test sets its modules' activation."""
    edit_config(family_checkpoint(tmp_path, "qwen3_5_text"), output_gate_type="sigmoid")
    oracle, request = Oracle(tmp_path), generate_output(load_small(tmp_path, "cpu"), 0)
    with pytest.raises(AssertionError):
        request.assert_matches(oracle)
    for layer in (0, 2):
        oracle.model.model.layers[layer].linear_attn.norm.activation = "sigmoid"
    request.assert_matches(oracle)


def test_attention_without_an_output_gate_equals_a_constant_gate(tmp_path):
    gated = family_checkpoint(tmp_path / "gated", "qwen3_5_text")
    tensors = load_file(gated / "model.safetensors")
    (q,), (o,) = ([name for name in tensors if f".{part}_proj" in name] for part in "qo")
    queries, gates = tensors[q].view(4, 2, 16, 64).unbind(1)
    gates.zero_()  # whose sigmoid is a half
    rewrite(gated, tensors)
    ungated = shutil.copytree(gated, tmp_path / "ungated")
    rewrite(ungated, tensors | {q: queries.flatten(0, 1), o: tensors[o] / 2})
    edit_config(ungated, attn_output_gate=False)
    generate_output(load_small(ungated, "cpu"), 0).assert_matches(Oracle(gated))


def test_only_an_output_gate_other_than_silu_changes_the_key_of_stored_kv():
    usual, swish, sigmoid = (
        kv_key_json(parse(tiny("qwen3_5_text", output_gate_type=gate)))
        for gate in (None, "swish", "sigmoid")
    )
    assert usual == swish != sigmoid


@pytest.mark.parametrize(
    ("model_type", "change", "message"),
    [
        ("qwen3_next", {"output_gate_type": "tanh"}, "output_gate_type is 'tanh'"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "type X"),
        ("nemotron_h", {"layers_block_type": ["mlp"]}, "neither an attention layer"),
        ("nemotron_h", {"n_groups": 3}, r"mamba_num_heads \(4\).*n_groups \(3\)"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window"),
        ("nemotron_h", {"mamba_hidden_act": "relu"}, "mamba_hidden_act"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers.*full_attention"),
        ("gemma4_text", {"top_k_experts": None}, "top_k_experts"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config"),
        ("gemma4_text", {"vocab_size_per_layer_input": 8}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"rope_parameters": {"rope_theta": 500}}, "rope_parameters"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_by_name(model_type, change, message):
    with pytest.raises(StartupError, match=message):
        dry_run(tiny(model_type, **change))
