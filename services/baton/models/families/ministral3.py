"""Ministral 3 and Devstral 2: Mistral whose queries grow with the logarithm of their position."""

from functools import partial
from typing import ClassVar

from pydantic import FiniteFloat, PositiveInt

from baton.models.config import Json, raw_rope
from baton.models.families import mistral
from baton.models.layers.attention import build_attention, build_query_scaling
from baton.models.layers.decoder import DecoderModel, build_decoder
from baton.models.layers.mlp import build_mlp
from baton.models.loading.weights import Weights

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3Config(mistral.MistralConfig):
    """The config of Ministral 3. config.json has its two further fields in `rope_parameters`."""

    llama_4_scaling_beta: FiniteFloat
    original_max_position_embeddings: PositiveInt

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *mistral.MistralConfig.kv_key_fields,
        *("llama_4_scaling_beta", "original_max_position_embeddings"),
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        rope = dict(raw_rope(config) or _DEFAULT_ROPE)
        beta = rope.pop("llama_4_scaling_beta", None) or 0
        changes = super().normalize_config(config | {"rope_scaling": None, "rope_parameters": rope})
        original = changes["rope_parameters"]["original_max_position_embeddings"]
        return changes | {
            "llama_4_scaling_beta": beta,
            "original_max_position_embeddings": original,
        }


DEFAULTS = mistral.DEFAULTS | {
    "schema": Ministral3Config,
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


def build(config: Ministral3Config, weights: Weights) -> DecoderModel:
    beta, original = config.llama_4_scaling_beta, config.original_max_position_embeddings
    scaling = build_query_scaling(weights, beta, original) if beta else None
    attention = partial(
        build_attention, config, weights, qkv_bias=False, out_bias=False, query_scaling=scaling
    )
    return build_decoder(config, weights, attention, partial(build_mlp, config, weights))
