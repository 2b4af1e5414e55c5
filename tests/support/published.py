"""The config.json of three large FP8 checkpoints, with their long lists written as loops."""

import json

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_COMMON = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "use_cache": True,
}
_DSA = _COMMON | {
    "ep_size": 1,
    "first_k_dense_replace": 3,
    "index_head_dim": 128,
    "index_topk": 2048,
    "kv_lora_rank": 512,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "num_nextn_predict_layers": 1,
    "qk_rope_head_dim": 64,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
}


def _in_layers(prefix, layers, *names):
    return [f"{prefix}.{layer}.{name}" for layer in layers for name in names]


DEEPSEEK_V32 = _DSA | {  # deepseek-ai/DeepSeek-V3.2
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "n_group": 8,
    "topk_group": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": _FP8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"},
}

_GLM_UNQUANTISED = [
    *("lm_head", "model.embed_tokens"),
    *_in_layers("model.layers", range(78), "input_layernorm", "post_attention_layernorm"),
    *_in_layers("model.layers", range(78), "self_attn.kv_a_layernorm", "self_attn.q_a_layernorm"),
    *_in_layers("model.layers", range(78), "self_attn.indexer.k_norm"),
    *_in_layers("model.layers", range(78), "self_attn.indexer.k_norm.bias"),
    *_in_layers("model.layers", range(78), "self_attn.indexers_proj"),  # its indexer.weights_proj
    *_in_layers("model.layers", range(3, 78), "mlp.gate", "mlp.gate.e_score_correction_bias"),
]
GLM_5 = _DSA | {  # zai-org/GLM-5-FP8
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "eos_token_id": [154820, 154827, 154829],
    "pad_token_id": 154820,
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "head_dim": 64,
    "q_lora_rank": 2048,
    "qk_head_dim": 256,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
    "n_group": 1,
    "topk_group": 1,
    "pretraining_tp": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "rope_interleave": True,
    "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
    "quantization_config": _FP8 | {"fmt": "e4m3", "modules_to_not_convert": _GLM_UNQUANTISED},
}

_QWEN_UNQUANTISED = [
    *("lm_head", "model.language_model.embed_tokens", "model.visual.pos_embed", "mtp.fc"),
    *_in_layers("model.language_model.layers", range(60), "mlp.gate", "mlp.shared_expert_gate"),
    *_in_layers(
        "model.language_model.layers",
        [layer for layer in range(60) if layer % 4 < 3],
        *("linear_attn.conv1d", "linear_attn.in_proj_a", "linear_attn.in_proj_b"),
    ),
    *_in_layers("model.visual.blocks", range(27), "attn.qkv", "attn.proj"),
    *_in_layers("model.visual.blocks", range(27), "mlp.linear_fc1", "mlp.linear_fc2"),
]
QWEN_35 = {  # Qwen/Qwen3.5-397B-A17B, quantised as that family's FP8 checkpoints are
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "tie_word_embeddings": False,
    "image_token_id": 248056,
    "video_token_id": 248057,
    "vision_config": {"model_type": "qwen3_5_moe", "depth": 27, "hidden_size": 1152},
    "text_config": _COMMON
    | {
        "model_type": "qwen3_5_moe_text",
        "dtype": "bfloat16",
        "eos_token_id": 248044,
        "vocab_size": 248320,
        "hidden_size": 4096,
        "num_hidden_layers": 60,
        "full_attention_interval": 4,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 15,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "attn_output_gate": True,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 64,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "router_aux_loss_coef": 0.001,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "quantization_config": _FP8 | {"modules_to_not_convert": _QWEN_UNQUANTISED},
}

PUBLISHED = {"qwen3.5": QWEN_35, "deepseek-v3.2": DEEPSEEK_V32, "glm-5": GLM_5}


def config_folder(folder, written):
    """With no weights, and no tokenizer."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(written))
    return folder
