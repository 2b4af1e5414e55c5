"""Granite 4.0: mostly Mamba2 layers and a few attention layers, with dense MLPs or MoE."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from baton.kernels.params import MoERouting
from baton.models.config import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    Json,
    ModelConfig,
    ShardedDims,
    require_multiple,
)
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.attention import build_attention
from baton.models.layers.decoder import DecoderModel, RowwiseBlock, TokenMixer, build_decoder
from baton.models.layers.mlp import build_mlp, build_moe, build_shared_expert
from baton.models.layers.recurrent import RecurrentShape, build_mamba2
from baton.models.loading.weights import Weights

LEGACY_LAYER_TYPES = {"mamba": LINEAR_ATTENTION, "attention": FULL_ATTENTION}
NO_ROPE = {"rope_type": "default", "rope_theta": 10_000, "partial_rotary_factor": 0}


class GraniteMoeHybridConfig(ModelConfig):
    """The config of Granite 4.0."""

    supported_layer_types = (FULL_ATTENTION, LINEAR_ATTENTION)
    tensor_renames = (
        (r"\.block_sparse_moe\.router\.(layer\.)?", ".mlp.gate."),
        (r"\.block_sparse_moe\.(experts\.)?", ".mlp.experts."),
        (r"\.input_linear\.", ".gate_up_proj."),
        (r"\.output_linear\.", ".down_proj."),
    )
    checkpoint_renames = (
        (r"\.mlp\.gate$", ".block_sparse_moe.router.layer"),
        (r"\.mlp\.experts\.\d+\.", ".block_sparse_moe."),
        (r"\.(gate|up)_proj$", ".input_linear"),
        (r"\.down_proj$", ".output_linear"),
    )

    embedding_multiplier: float = 1
    residual_multiplier: PositiveFloat = 1
    attention_multiplier: float = 1
    logits_scaling: PositiveFloat = 1
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: NonNegativeInt = 1024
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: PositiveInt = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = False
    mamba_proj_bias: bool = False
    time_step_limit: tuple[float, float] = (0, math.inf)

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *ModelConfig.kv_key_fields,
        *("embedding_multiplier", "residual_multiplier", "attention_multiplier"),
        *("logits_scaling", "num_local_experts", "num_experts_per_tok"),
        *("shared_intermediate_size", "mamba_n_heads", "mamba_n_groups", "mamba_d_state"),
        *("mamba_d_conv", "mamba_expand", "mamba_conv_bias", "mamba_proj_bias"),
        "time_step_limit",
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        kinds = config.get("layers_block_type") or config.get("layer_types")
        kinds = kinds or [LINEAR_ATTENTION] * config["num_hidden_layers"]
        has_rope = config.get("position_embedding_type") == "rope"
        rope = super().normalize_config(config) if has_rope else {"rope_parameters": NO_ROPE}
        return rope | {"layer_types": [LEGACY_LAYER_TYPES.get(kind, kind) for kind in kinds]}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        require_multiple(self, "mamba_n_heads", "mamba_n_groups")
        if self.mamba_expand * self.hidden_size % self.mamba_n_heads:
            raise ValueError("mamba_expand * hidden_size is not a multiple of mamba_n_heads")
        if not (self.has_experts or self.shared_intermediate_size):
            raise ValueError("shared_intermediate_size is 0, and there are no experts")
        return self

    @property
    def has_experts(self) -> bool:
        return self.num_local_experts > 0 and self.num_experts_per_tok > 0

    @property
    def recurrent_shape(self) -> RecurrentShape:
        heads, groups = self.mamba_n_heads, self.mamba_n_groups
        value_dim = self.mamba_expand * self.hidden_size // heads
        return RecurrentShape(heads, groups, self.mamba_d_state, value_dim, self.mamba_d_conv)

    @property
    def residual_scale(self) -> float:
        return self.residual_multiplier

    def declared_kv_groups(self) -> list[KVGroupSpec]:
        return super().declared_kv_groups() + self.recurrent_shape.kv_groups(self)

    def sharded_dims(self) -> ShardedDims:
        return self.recurrent_shape.sharded_dims(self, super().sharded_dims())

    def mlp_widths(self) -> Sequence[int]:
        return [self.shared_intermediate_size, self.intermediate_size * self.has_experts]


DEFAULTS = {
    "schema": GraniteMoeHybridConfig,
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "mamba_conv_bias": True,
    "eos_token_id": 2,
}


def build(config: GraniteMoeHybridConfig, weights: Weights) -> DecoderModel:
    bias, scale = config.attention_bias, config.attention_multiplier
    attention = partial(build_attention, config, weights, qkv_bias=bias, out_bias=bias, scale=scale)

    def mixer(layer: int) -> TokenMixer:
        if layer in config.layers_of_type(FULL_ATTENTION):
            return attention(layer)
        return build_mamba2(
            config,
            weights,
            layer,
            config.recurrent_shape,
            bias=config.mamba_proj_bias,
            conv_bias=config.mamba_conv_bias,
            dt_limits=config.time_step_limit,
            activation=config.glu.activation,
        )

    def mlp(layer: int) -> RowwiseBlock:
        width = config.shared_intermediate_size
        if not config.has_experts:
            return build_mlp(config, weights, layer, name="shared_mlp", width=width)
        routing = MoERouting(config.num_local_experts, config.num_experts_per_tok)
        shared = build_shared_expert(config, weights, layer, "shared_mlp", width)
        return build_moe(config, weights, layer, routing, config.intermediate_size, shared)

    embed, logits = config.embedding_multiplier, 1 / config.logits_scaling
    return build_decoder(config, weights, mixer, mlp, embedding_scale=embed, logit_scale=logits)
