"""MiniMax M2: Mixtral with sigmoid routing, partial RoPE, and QK norms that span all heads."""

from functools import partial
from typing import ClassVar

from baton.kernels.params import MoERouting
from baton.models.config import FULL_ATTENTION, Json, normalize_rope
from baton.models.families import mixtral
from baton.models.layers.attention import build_attention
from baton.models.layers.decoder import DecoderModel, RowwiseBlock, build_decoder
from baton.models.layers.mlp import build_moe
from baton.models.loading.weights import Weights
from baton_common.errors import StartupError


class MiniMaxM2Config(mixtral.MixtralConfig):
    """The config of MiniMax M2."""

    supported_layer_types = (FULL_ATTENTION,)
    fixed_keys: ClassVar[Json] = {
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "shared_intermediate_size": 0,
        "sliding_window": None,
    }

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        if any(kind != 1 for kind in config.get("attn_type_list", ())):
            raise StartupError("config.json: attn_type_list may hold only 1, for full attention")
        if "rotary_dim" in config:
            config = {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]} | config
        return {"rope_parameters": normalize_rope(config, partial=True)}


DEFAULTS = {
    "schema": MiniMaxM2Config,
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196608,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "eos_token_id": 200020,
}


def build(config: MiniMaxM2Config, weights: Weights) -> DecoderModel:
    count, top_k = config.num_local_experts, config.num_experts_per_tok

    def moe(layer: int) -> RowwiseBlock:
        bias = weights.parameter(f"{config.layer_name(layer)}.mlp.e_score_correction_bias", count)
        routing = MoERouting(count, top_k, scoring_func="sigmoid", correction_bias=bias)
        return build_moe(config, weights, layer, routing, config.intermediate_size)

    attention = partial(
        build_attention, config, weights, qkv_bias=False, out_bias=False, qk_norm="all_heads"
    )
    return build_decoder(config, weights, attention, moe)
