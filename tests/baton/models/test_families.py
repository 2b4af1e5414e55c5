"""The dense families, each RoPE scaling, and published tensor layouts, against transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from baton_common.checkpoint import locate_checkpoint
from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.families import family_checkpoint
from tests.support.fp8_converter import quantization_config, quantize
from tests.support.oracle import Oracle
from tests.support.plans import BACKENDS, ManualRequest, generate, load_small, random_tokens

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORIGINAL = {"original_max_position_embeddings": 64}
SCALINGS = {
    "default": ("default", {}),
    "linear": ("linear", {"factor": 4.0}),
    "llama3": (
        "llama3",
        {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    ),
    "yarn": ("yarn", {"factor": 4.0} | ORIGINAL),
    "yarn-no-original": ("yarn", {"factor": 4.0}),
    "yarn-no-factor": ("yarn", {"factor": None} | ORIGINAL),
    "yarn-betas": ("yarn", {"factor": 4.0, "beta_fast": 4.0, "beta_slow": 0.5} | ORIGINAL),
    "yarn-untruncated": ("yarn", {"factor": 4.0, "truncate": False} | ORIGINAL),
    "yarn-mscale": ("yarn", {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5} | ORIGINAL),
    "yarn-amplitude": ("yarn", {"factor": 4.0, "attention_factor": 0.8} | ORIGINAL),
}


def assert_matches_transformers(folder, backend="reference"):
    loaded = load_small(folder, backend)
    generate(loaded, ManualRequest(loaded, random_tokens(150)), 6).assert_matches(Oracle(folder))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "rms_norm_eps": 0.1}),
        ("llama", {"mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"head_dim": 24, "num_key_value_heads": 1, "max_shard_size": "100KB"}),
        ("qwen2", {}),
        ("qwen2", {"hidden_size": 56, "num_attention_heads": 7, "num_key_value_heads": 1}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True, "vocab_size": 391, "intermediate_size": 100}),
    ],
    ids=str,
)
def test_a_family_matches(tmp_path, family, config, backend):
    assert_matches_transformers(tiny_checkpoint(tmp_path, family, **config), backend)


@pytest.mark.parametrize("config_key", ["type", "rope_type", "rope_parameters"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_rope_scaling_matches_in_each_config_format(tmp_path, scaling, config_key):
    kind, parameters = SCALINGS[scaling]
    tiny_checkpoint(tmp_path)
    if config_key == "rope_parameters":
        edit_config(tmp_path, rope_parameters={"rope_type": kind, "rope_theta": 500.0} | parameters)
    else:
        old = {"rope_theta": 500.0, "rope_scaling": {config_key: kind} | parameters}
        edit_config(tmp_path, remove=["rope_parameters"], **old)
    assert_matches_transformers(tmp_path)


def test_old_scaling_added_to_a_new_config_is_read_as_transformers_does(tmp_path):
    tiny_checkpoint(tmp_path, "qwen3")
    edit_config(tmp_path, rope_scaling={"rope_type": "yarn", "factor": 4.0} | ORIGINAL)
    assert_matches_transformers(tmp_path)


def test_longrope_takes_its_factors_from_the_workers_context_length(tmp_path):
    """transformers switches by a sequence's length, so each worker is judged on its own side."""
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [7.0] * 6}
    oracle = Oracle(family_checkpoint(tmp_path, "phi3", rope_parameters=rope))
    short, long = (load_small(tmp_path, context_length=length) for length in (128, 160))
    assert short.weights_id != long.weights_id
    for loaded, length in (short, 100), (long, 150):
        generate(loaded, ManualRequest(loaded, random_tokens(length)), 6).assert_matches(oracle)


@pytest.mark.full
def test_deepseek_ref_is_deepseek_v4(tmp_path):
    edit_config(family_checkpoint(tmp_path, "deepseek_v4"), model_type="deepseek_ref")
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "shapes"),
    [
        (
            "phi3",
            {
                "model.layers.1.self_attn.qkv_proj.weight": (128, 64),
                "model.layers.1.mlp.gate_up_proj.weight": (320, 64),
            },
        ),
        ("mixtral", {"model.layers.1.block_sparse_moe.experts.3.w2.weight": (64, 32)}),
        (
            "minimax_m2",
            {
                "model.layers.1.block_sparse_moe.e_score_correction_bias": (4,),
                "model.layers.1.block_sparse_moe.experts.3.w3.weight": (32, 64),
            },
        ),
        ("glm4_moe", {"model.layers.1.mlp.experts.7.up_proj.weight": (32, 64)}),
        (
            "mistral3",
            {"language_model.model.norm.weight": (64,), "language_model.lm_head.weight": (384, 64)},
        ),
        ("kimi_k25", {"language_model.model.layers.1.mlp.experts.7.up_proj.weight": (32, 64)}),
        (
            "qwen3_vl_moe_text",
            {
                "model.language_model.layers.1.mlp.experts.gate_up_proj": (4, 64, 96),
                "model.language_model.layers.1.mlp.experts.down_proj": (4, 48, 64),
            },
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_tiny_checkpoint_has_the_published_layout(tmp_path, family, shapes):
    tensors = load_file(family_checkpoint(tmp_path, family) / "model.safetensors")
    assert {name: tensors[name].shape for name in shapes} == shapes


@pytest.mark.full
@pytest.mark.parametrize("family", ["kimi_k25", "qwen3_vl_moe_text"])
def test_a_checkpoint_loads_alike_once_transformers_has_saved_it_again(tmp_path, family):
    published = family_checkpoint(tmp_path / "published", family)
    Oracle(published).model.save_pretrained(tmp_path / "saved")
    assert load_small(tmp_path / "saved").weights_id == load_small(published).weights_id


@pytest.mark.full
def test_qwen3_vls_fp8_experts_load_stacked_and_transposed(tmp_path):
    """With these sizes `gate_up_proj` is square, so its shape does not show the transposition."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128}
    file = family_checkpoint(tmp_path, "qwen3_vl_moe_text", **sizes) / "model.safetensors"
    plain, fp8 = {name: each.clone() for name, each in load_file(file).items()}, {}
    for name in [name for name in plain if ".experts." in name]:
        parts = [quantize(matrix, by_row=False) for matrix in plain[name]]
        codes, scales = map(torch.stack, zip(*parts, strict=True))
        fp8 |= {name: codes, f"{name}_scale_inv": scales}
        values = codes.float() * torch.kron(scales, torch.ones(1, 128, 128))
        plain[name] = values.mT.contiguous()  # transformers would not transpose a square one
    save_file(plain, file)
    oracle = Oracle(tmp_path)
    file.unlink()  # the oracle's weights may still map it
    save_file(plain | fp8, file)
    edit_config(tmp_path, quantization_config=quantization_config([], by_row=False))
    loaded = load_small(tmp_path)
    generate(loaded, ManualRequest(loaded, random_tokens(40)), 6).assert_matches(oracle)


def test_a_distinct_lm_head_is_used_even_if_the_config_says_tied(tmp_path):
    edit_config(tiny_checkpoint(tmp_path), tie_word_embeddings=True)
    assert_matches_transformers(tmp_path)


def test_a_stored_copy_of_tied_embeddings_is_not_loaded(tmp_path):
    file = tiny_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    without_copy = load_small(tmp_path).weights_id
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file)
    assert load_small(tmp_path).weights_id == without_copy


@pytest.fixture(scope="module")
def smol():
    folder = locate_checkpoint(SMOL, weights=True)
    text = "<|im_start|>user\nTell me of the sea.<|im_end|>\n<|im_start|>assistant\n"
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    return folder, prompt, Oracle(folder)


@pytest.mark.parametrize("backend", BACKENDS)
def test_smollm2_matches_in_float32(smol, backend):
    folder, prompt, oracle = smol
    loaded = load_small(folder, backend, dtype="float32")
    generate(loaded, ManualRequest(loaded, prompt), 12, chunk=7, pending=True).assert_matches(
        oracle
    )


@pytest.mark.parametrize(  # The reference backend takes half a minute in bfloat16.
    "backend",
    [pytest.param(each, marks=[pytest.mark.full] * (each == "reference")) for each in BACKENDS],
)
def test_smollm2_in_bfloat16_errs_at_most_twice_as_much_as_transformers(smol, backend):
    folder, prompt, oracle = smol
    loaded = load_small(folder, backend)
    assert loaded.dtype == "bfloat16"
    request = generate(loaded, ManualRequest(loaded, prompt), 12)
    chosen = torch.arange(12), torch.tensor(request.output)
    exact = oracle.logprobs(prompt, request.output)[chosen]
    theirs = Oracle(folder, torch.bfloat16).logprobs(prompt, request.output)[chosen]
    assert (torch.tensor(request.logprobs) - exact).abs().max() <= 2 * (theirs - exact).abs().max()
