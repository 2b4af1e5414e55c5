"""GLM-4.5, 4.6 and 4.7: DeepSeek V3's MoE layers, with grouped-query attention and partial RoPE."""

from functools import partial
from typing import ClassVar

from baton.models.config import Json, normalize_rope
from baton.models.families import deepseek_v3
from baton.models.layers.attention import build_attention
from baton.models.layers.decoder import DecoderModel, TokenMixer, build_decoder
from baton.models.layers.mtp import MtpSpec
from baton.models.loading.weights import Weights


class Glm4MoeConfig(deepseek_v3.DeepseekMoeConfig):
    """The config of GLM-4.5."""

    use_qk_norm: bool = False

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *deepseek_v3.DeepseekMoeConfig.kv_key_fields,
        "use_qk_norm",
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        return {
            "rope_parameters": normalize_rope(config, partial=True),
            "mlp_layer_types": deepseek_v3.mlp_layer_types(config),
        }


DEFAULTS = {
    "schema": Glm4MoeConfig,
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}


def _build_attention(config: Glm4MoeConfig, weights: Weights, layer: int) -> TokenMixer:
    bias, norm = config.attention_bias, config.use_qk_norm
    return build_attention(config, weights, layer, qkv_bias=bias, out_bias=False, qk_norm=norm)


def build(config: Glm4MoeConfig, weights: Weights) -> DecoderModel:
    mixer = partial(_build_attention, config, weights)
    mlp = partial(deepseek_v3.build_feed_forward, config, weights)
    return build_decoder(config, weights, mixer, mlp)


def find_mtp(config: Glm4MoeConfig, raw: Json) -> MtpSpec | None:
    return deepseek_v3.find_appended_mtp(config, raw, _build_attention)
