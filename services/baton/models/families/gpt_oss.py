"""gpt-oss: alternating sliding and full attention with sinks, and experts with biases."""

from functools import partial
from typing import ClassVar

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from baton.kernels.params import GluParams, MoERouting
from baton.models.config import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Json,
    ModelConfig,
    normalize_rope,
    periodic_layer_types,
)
from baton.models.layers.attention import build_attention
from baton.models.layers.decoder import DecoderModel, build_decoder
from baton.models.layers.mlp import MoEBlock, build_experts
from baton.models.layers.norms import load_block_norm
from baton.models.loading.weights import Weights

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(ModelConfig):
    """The config of gpt-oss."""

    supported_layer_types = (FULL_ATTENTION, SLIDING_ATTENTION)
    fixed_keys: ClassVar[Json] = {"hidden_act": "silu"}

    num_local_experts: PositiveInt = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *ModelConfig.kv_key_fields,
        *("num_local_experts", "num_experts_per_tok", "swiglu_alpha", "swiglu_limit"),
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        rope = config.get("rope_scaling") or config.get("rope_parameters", _DEFAULT_ROPE)
        kinds = config.get("layer_types") or periodic_layer_types(2, config, SLIDING_ATTENTION)
        return {"rope_parameters": normalize_rope(config, rope), "layer_types": kinds}

    @property
    def glu(self) -> GluParams:
        return GluParams("silu", self.swiglu_limit, self.swiglu_alpha, up_offset=1)


DEFAULTS = {
    "schema": GptOssConfig,
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "sliding_window": 128,
    "attention_bias": True,
}


def build(config: GptOssConfig, weights: Weights) -> DecoderModel:
    # transformers takes the softmax of the top-k logits, which equals the renormalized softmax.
    routing = MoERouting(config.num_local_experts, config.num_experts_per_tok)
    bias, width = config.attention_bias, config.intermediate_size

    def moe(layer: int) -> MoEBlock:
        norm = load_block_norm(config, weights, layer, "post_attention_layernorm")
        outputs = {f"{config.layer_name(layer)}.mlp.router": routing.num_experts}
        router = weights.linear(outputs, config.hidden_size, bias=True)
        experts = build_experts(config, weights, layer, routing, width, bias=True, interleaved=True)
        return MoEBlock(norm, router, experts, shared=None, shard=weights.shard)

    mixer = partial(build_attention, config, weights, qkv_bias=bias, out_bias=bias, sinks=True)
    return build_decoder(config, weights, mixer, moe)
