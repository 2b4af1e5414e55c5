"""The text model of Qwen3-VL MoE, which is Qwen3 MoE. `qwen3_vl_text` explains its RoPE."""

from typing import ClassVar

from baton.models.config import Json
from baton.models.families import qwen3_moe


class Qwen3VLMoeTextConfig(qwen3_moe.Qwen3MoeConfig):
    """The config of Qwen3-VL MoE's text model."""

    fixed_keys: ClassVar[Json] = {
        **qwen3_moe.Qwen3MoeConfig.fixed_keys,
        "use_sliding_window": False,
        "norm_topk_prob": True,
    }


DEFAULTS = qwen3_moe.DEFAULTS | {
    "schema": Qwen3VLMoeTextConfig,
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": True,
}

build = qwen3_moe.build
