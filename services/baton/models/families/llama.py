"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from baton.models.attention import self_attention
from baton.models.config import ModelConfig
from baton.models.decoder import Decoder, decoder
from baton.models.mlp import gated_mlp
from baton.models.weights import Weights

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}


def build(config: ModelConfig, weights: Weights) -> Decoder:
    bias = config.attention_bias
    layers = [
        (
            self_attention(config, weights, layer, qkv_bias=bias, out_bias=bias),
            gated_mlp(config, weights, layer, bias=config.mlp_bias),
        )
        for layer in range(config.num_hidden_layers)
    ]
    return decoder(config, weights, layers)
