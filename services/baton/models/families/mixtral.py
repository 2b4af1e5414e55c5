"""Mixtral: Mistral with routed experts in every layer."""

from functools import partial
from typing import ClassVar

from pydantic import AliasChoices, Field, PositiveInt

from baton.kernels.params import MoERouting
from baton.models.families import mistral
from baton.models.layers.attention import build_attention
from baton.models.layers.decoder import DecoderModel, build_decoder
from baton.models.layers.mlp import build_moe
from baton.models.loading.weights import Weights


class MixtralConfig(mistral.MistralConfig):
    """The config of Mixtral. `intermediate_size` is that of an expert."""

    tensor_renames = (
        (r"\.block_sparse_moe\b", ".mlp"),
        (r"\.w1\b", ".gate_proj"),
        (r"\.w2\b", ".down_proj"),
        (r"\.w3\b", ".up_proj"),
    )
    checkpoint_renames = (
        (r"\.mlp\b", ".block_sparse_moe"),
        (r"\.gate_proj$", ".w1"),
        (r"\.down_proj$", ".w2"),
        (r"\.up_proj$", ".w3"),
    )

    num_local_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *mistral.MistralConfig.kv_key_fields,
        *("num_local_experts", "num_experts_per_tok"),
    )


DEFAULTS = mistral.DEFAULTS | {
    "schema": MixtralConfig,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def build(config: MixtralConfig, weights: Weights) -> DecoderModel:
    routing = MoERouting(config.num_local_experts, config.num_experts_per_tok)
    attention = partial(build_attention, config, weights, qkv_bias=False, out_bias=False)
    moe = partial(build_moe, config, weights, routing=routing, width=config.intermediate_size)
    return build_decoder(config, weights, attention, moe)
