"""Qwen2 and Qwen2.5: queries, keys and values always have a bias, and nothing else does."""

from baton.models.attention import self_attention
from baton.models.config import FULL, SLIDING, Json, ModelConfig
from baton.models.decoder import Decoder, decoder
from baton.models.mlp import gated_mlp
from baton.models.weights import Weights


class Config(ModelConfig):
    layer_kinds = (FULL, SLIDING)

    @classmethod
    def respell(cls, config: Json) -> Json:
        window = config.get("sliding_window") if config.get("use_sliding_window") else None
        kinds = config.get("layer_types") or [
            SLIDING if window and layer >= config.get("max_window_layers", 0) else FULL
            for layer in range(config["num_hidden_layers"])
        ]
        return super().respell(config) | {"layer_types": kinds, "sliding_window": window}


DEFAULTS = {
    "schema": Config,
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def build(config: ModelConfig, weights: Weights) -> Decoder:
    layers = [
        (
            self_attention(config, weights, layer, qkv_bias=True, out_bias=False),
            gated_mlp(config, weights, layer),
        )
        for layer in range(config.num_hidden_layers)
    ]
    return decoder(config, weights, layers)
