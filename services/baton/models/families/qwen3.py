"""Dense Qwen3: each head's queries and keys are normalised before they are rotated."""

from baton.models.attention import self_attention
from baton.models.config import ModelConfig
from baton.models.decoder import Decoder, decoder
from baton.models.families import qwen2
from baton.models.mlp import gated_mlp
from baton.models.weights import Weights

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def build(config: ModelConfig, weights: Weights) -> Decoder:
    bias = config.attention_bias
    layers = [
        (
            self_attention(config, weights, layer, qkv_bias=bias, out_bias=bias, qk_norm=True),
            gated_mlp(config, weights, layer),
        )
        for layer in range(config.num_hidden_layers)
    ]
    return decoder(config, weights, layers)
