"""A tiny config for every model family, with each of its layer types. Each runs at TP 1 or 2."""

import re

import torch

from tests.support.checkpoints import tiny_checkpoint

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GATED_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "partial_rotary_factor": 0.5,
}
_GROUPED_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}
_LATENT = _GROUPED_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
# With few heads, ReLU would often make several scores exactly 0, and the top-k ambiguous.
_INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 24}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_KIMI = _LATENT | {
    "n_group": 1,
    "rms_norm_eps": 1e-5,
    "rope_parameters": _YARN | {"beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}
_MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
# One factor for each of the 6 rotated pairs. The lists are equal, because transformers chooses
# between them by a sequence's length.
_FACTORS = [1.0, 1.1, 1.5, 2.5, 4.0, 9.0]

FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, SLIDING],
        "sliding_window": 24,
        "query_pre_attn_scalar": 12,
        "tie_word_embeddings": False,  # a tied head would only ever repeat the last token
    },
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": [LINEAR, FULL, LINEAR],
        "mamba_n_heads": 4,
        "mamba_expand": 1,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
        "intermediate_size": 32,
        "shared_intermediate_size": 48,
        "num_local_experts": 4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
        "logits_scaling": 0.8,
    },
    "qwen3_5_text": _GATED_DELTA,
    "qwen3_5_moe_text": _GATED_DELTA | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | _INDEXER,
    "glm_moe_dsa": _LATENT
    | _INDEXER
    | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "n_group": 1},
    "deepseek_v4": _INDEXER
    | {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, SPARSE, HEAVY],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.5,
        "sliding_window": 24,
        "index_topk": 8,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 16,
        "intermediate_size": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 2.0,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 3,
    },
    "mistral": {"sliding_window": 24, "layer_types": [SLIDING, FULL]},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "glm4_moe": _GROUPED_EXPERTS
    | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.5},
    "kimi_k2": _KIMI,
    "kimi_k25": _KIMI,
    "mistral3": {"sliding_window": None},
    "qwen3_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_moe_text": _EXPERTS | {"moe_intermediate_size": 48, "rope_parameters": _MROPE},
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
    "phi3": {
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 128,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": _FACTORS,
            "long_factor": _FACTORS,
        },
    },
    "minimax_m2": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "rotary_dim": 8,
    },
    "qwen3_next": _GATED_DELTA
    | _EXPERTS
    | {"shared_expert_intermediate_size": 48, "linear_key_head_dim": 8, "mlp_only_layers": [1]},
    "nemotron_h": {
        "num_hidden_layers": 5,
        "layers_block_type": [LINEAR, "mlp", LINEAR, FULL, "moe"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 32,
        "n_routed_experts": 4,
        "routed_scaling_factor": 1.5,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 48,
        "moe_latent_size": 32,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "sliding_window": 24,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "intermediate_size": 64,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 400,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "final_logit_softcapping": 8.0,
        "tie_word_embeddings": False,
    },
    "gpt_oss": {
        "sliding_window": 24,
        "intermediate_size": 64,  # as published, a down projection's shape hides its transposition
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 2.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
            "truncate": False,
        },
    },
}


def family_checkpoint(folder, model_type, seed=0, **overrides):
    """Writes the family's tiny checkpoint into `folder`, in its published tensor layout."""
    return tiny_checkpoint(folder, model_type, seed=seed, **FAMILIES[model_type] | overrides)


def stack_gemma4_experts(tensors):
    """Stacks Gemma 4's experts, which quantized checkpoints store one by one.

    transformers reads only the stacked form, and would leave the experts at random values.
    """
    for name in list(tensors):
        if found := re.fullmatch(r"(.*layers\.\d+\.experts)\.0\.down_proj\.weight", name):
            module = found[1]
            count = sum(each.startswith(module) for each in tensors) // 3
            gate, up, down = (
                torch.stack([tensors.pop(f"{module}.{n}.{part}_proj.weight") for n in range(count)])
                for part in ("gate", "up", "down")
            )
            tensors |= {
                f"{module}.gate_up_proj": torch.cat([gate, up], 1),
                f"{module}.down_proj": down,
            }
