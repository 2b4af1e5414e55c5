"""Mistral 7B, NeMo, Small and Large: Llama without biases, and with an optional sliding window."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from baton.models.config import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Json,
    ModelConfig,
    normalize_rope,
    windowed_layer_types,
)
from baton.models.layers.attention import build_attention
from baton.models.layers.decoder import DecoderModel, build_decoder
from baton.models.layers.mlp import build_mlp
from baton.models.loading.weights import Weights


class MistralConfig(ModelConfig):
    """The config of Mistral. Unless it has `layer_types`, a window applies to every layer."""

    supported_layer_types: ClassVar[Sequence[str]] = (FULL_ATTENTION, SLIDING_ATTENTION)
    fixed_keys: ClassVar[Json] = {"llama_4_scaling": None}

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        rope = normalize_rope(config)
        return {"rope_parameters": rope, "layer_types": windowed_layer_types(config, rope)}


DEFAULTS = {
    "schema": MistralConfig,
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "eos_token_id": 2,
}


def build(config: ModelConfig, weights: Weights) -> DecoderModel:
    attention = partial(build_attention, config, weights, qkv_bias=False, out_bias=False)
    return build_decoder(config, weights, attention, partial(build_mlp, config, weights))
