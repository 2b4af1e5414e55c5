"""Qwen3.5: Gated DeltaNet layers, and gated attention with partial RoPE in every fourth layer."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, Literal, Self, TypeVar

from pydantic import PositiveInt, model_validator

from baton.models.config import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    Json,
    ModelConfig,
    ShardedDims,
    normalize_rope,
    periodic_layer_types,
    require_multiple,
)
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.attention import build_attention
from baton.models.layers.decoder import DecoderModel, RowwiseBlock, TokenMixer, build_decoder
from baton.models.layers.mlp import build_mlp
from baton.models.layers.mtp import MtpModules, MtpSpec, concatenating_mtp, mtp_config
from baton.models.layers.recurrent import RecurrentShape, build_gated_delta
from baton.models.loading.weights import Weights

_MTP_MODULES = MtpModules(
    "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
)


class Qwen35Config(ModelConfig):
    """The config of Qwen3.5's text model."""

    supported_layer_types = (FULL_ATTENTION, LINEAR_ATTENTION)
    norm_offset = 1
    has_interleaved_in_proj: ClassVar[bool] = False

    linear_num_value_heads: PositiveInt = 32
    linear_num_key_heads: PositiveInt = 16
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4
    # transformers has neither of these keys, but SGLang and vLLM honor both.
    output_gate_type: Literal["silu", "sigmoid"] = "silu"  # of Gated DeltaNet
    attn_output_gate: bool = True

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *ModelConfig.kv_key_fields,
        *("linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim"),
        *("linear_value_head_dim", "linear_conv_kernel_dim", "output_gate_type"),
        "attn_output_gate",
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        period = config.get("full_attention_interval", 4)
        gate = config.get("output_gate_type", "silu")
        return {
            "output_gate_type": "silu" if gate == "swish" else gate,
            # `mrope_section` is ignored: for text, all three of its axes have the same position.
            "rope_parameters": normalize_rope(config, partial=True),
            "layer_types": config.get("layer_types")
            or periodic_layer_types(period, config, LINEAR_ATTENTION),
        }

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        require_multiple(self, "linear_num_value_heads", "linear_num_key_heads")
        return self

    @property
    def recurrent_shape(self) -> RecurrentShape:
        return RecurrentShape(
            num_heads=self.linear_num_value_heads,
            num_key_heads=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_kernel_size=self.linear_conv_kernel_dim,
        )

    def declared_kv_groups(self) -> list[KVGroupSpec]:
        return super().declared_kv_groups() + self.recurrent_shape.kv_groups(self)

    def sharded_dims(self) -> ShardedDims:
        return self.recurrent_shape.sharded_dims(self, super().sharded_dims())


C = TypeVar("C", bound=Qwen35Config)

DEFAULTS = {
    "schema": Qwen35Config,
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
}


def build_mixer(config: Qwen35Config, weights: Weights, layer: int) -> TokenMixer:
    """Loads a layer's Gated DeltaNet or attention block, according to `layer_types`."""
    if layer in config.layers_of_type(LINEAR_ATTENTION):
        return build_gated_delta(
            config,
            weights,
            layer,
            config.recurrent_shape,
            gate_activation=config.output_gate_type,
            interleaved=config.has_interleaved_in_proj,
        )
    bias, gated = config.attention_bias, config.attn_output_gate
    return build_attention(
        config, weights, layer, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=gated
    )


def build(config: Qwen35Config, weights: Weights) -> DecoderModel:
    mixer = partial(build_mixer, config, weights)
    return build_decoder(config, weights, mixer, partial(build_mlp, config, weights))


def find_mtp(
    config: C, raw: Json, build_mlp: Callable[[C, Weights, int], RowwiseBlock] = build_mlp
) -> MtpSpec | None:
    """The layer has full attention. One with an embedding of its own is not supported."""
    if not raw.get("mtp_num_hidden_layers") or raw.get("mtp_use_dedicated_embeddings"):
        return None
    own = mtp_config(config, ["mtp.layers.0"])
    return concatenating_mtp(own, _MTP_MODULES, build_mixer, build_mlp)
