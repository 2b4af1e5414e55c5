"""Nemotron-H and Nemotron 3: each layer is a single block of Mamba2, attention, an MLP or MoE."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from baton.kernels.interface import Ops, PackedWeight
from baton.kernels.params import MoERouting
from baton.models.config import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    Json,
    ModelConfig,
    ShardedDims,
    require_multiple,
)
from baton.models.families.granitemoehybrid import LEGACY_LAYER_TYPES, NO_ROPE
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.attention import build_attention
from baton.models.layers.decoder import (
    DecoderModel,
    RowwiseBlock,
    TokenMixer,
    build_decoder,
    no_mixer,
    no_mlp,
)
from baton.models.layers.mlp import MoEBlock, build_experts, build_mlp, build_shared_expert
from baton.models.layers.mtp import MtpModules, MtpSpec, concatenating_mtp, mtp_config
from baton.models.layers.norms import load_block_norm
from baton.models.layers.recurrent import RecurrentShape, build_mamba2
from baton.models.loading.weights import Weights
from baton.models.shard import ShardRange

MLP, MOE = "mlp", "moe"
_PATTERN_LETTERS = {"M": LINEAR_ATTENTION, "*": FULL_ATTENTION, "-": MLP, "E": MOE}


class NemotronHConfig(ModelConfig):
    """The config of Nemotron-H. Its attention has no position embedding."""

    supported_layer_types = (FULL_ATTENTION, LINEAR_ATTENTION, MLP, MOE)
    fixed_keys: ClassVar[Mapping[str, object]] = {
        "attention_bias": False,
        "sliding_window": None,
        "n_shared_experts": 1,
    }
    tensor_renames = (
        (r"^backbone\.", "model."),
        (r"^model\.embeddings\.", "model.embed_tokens."),
        (r"^model\.norm_f\.", "model.norm."),
        (r"(\.layers\.\d+)\.norm\.", r"\1.input_layernorm."),
        (r"\.mixer\.(?=[qkvo]_(proj|scale))", ".self_attn."),
        (r"\.mixer\.(?=in_proj|out_proj|conv1d|norm|dt_bias|A_log|D$)", ".mamba."),
        (r"\.mixer\.", ".mlp."),
    )
    checkpoint_renames = (
        (r"^model\.embed_tokens$", "model.embeddings"),
        (r"\.(self_attn|mamba|mlp)\.", ".mixer."),
        (r"^model\.", "backbone."),
    )

    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    use_bias: bool = False  # of Mamba2's projections
    n_groups: PositiveInt = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    conv_kernel: PositiveInt = Field(
        4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel")
    )
    use_conv_bias: bool = Field(
        False, validation_alias=AliasChoices("mamba_conv_bias", "use_conv_bias")
    )
    time_step_limit: tuple[float, float] = Field(
        (0, math.inf), validation_alias=AliasChoices("mamba_dt_limit", "time_step_limit")
    )
    n_routed_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: NonNegativeInt = 7688
    moe_latent_size: PositiveInt | None = None

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *ModelConfig.kv_key_fields,
        *("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "mamba_hidden_act", "use_bias"),
        *("n_groups", "conv_kernel", "use_conv_bias", "time_step_limit", "n_routed_experts"),
        *("num_experts_per_tok", "n_group", "topk_group", "norm_topk_prob"),
        *("routed_scaling_factor", "moe_intermediate_size"),
        *("moe_shared_expert_intermediate_size", "moe_latent_size"),
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        pattern = config.get("hybrid_override_pattern", "ME*-")
        kinds = config.get("layers_block_type") or config.get("layer_types")
        kinds = kinds or [_PATTERN_LETTERS.get(letter, letter) for letter in pattern]
        return {
            "layer_types": [LEGACY_LAYER_TYPES.get(kind, kind) for kind in kinds],
            "num_hidden_layers": len(kinds),
            "head_dim": config.get("head_dim", config.get("attention_head_dim", 128)),
            "hidden_act": config.get("mlp_hidden_act", "relu2"),
            "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5),
            "rope_parameters": NO_ROPE,
        }

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        require_multiple(self, "mamba_num_heads", "n_groups")
        if not any(map(self.layers_of_type, (FULL_ATTENTION, LINEAR_ATTENTION))):
            raise ValueError("the model has neither an attention layer nor a Mamba2 layer")
        return self

    @property
    def recurrent_shape(self) -> RecurrentShape:
        heads = self.mamba_num_heads, self.n_groups
        return RecurrentShape(*heads, self.ssm_state_size, self.mamba_head_dim, self.conv_kernel)

    def declared_kv_groups(self) -> list[KVGroupSpec]:
        return super().declared_kv_groups() + self.recurrent_shape.kv_groups(self)

    def sharded_dims(self) -> ShardedDims:
        return self.recurrent_shape.sharded_dims(self, super().sharded_dims())

    def mlp_widths(self) -> Sequence[int]:
        widths = {
            MLP: [self.intermediate_size],
            MOE: [self.moe_intermediate_size, self.moe_shared_expert_intermediate_size],
        }
        return [width for kind in widths if self.layers_of_type(kind) for width in widths[kind]]


DEFAULTS = {
    "schema": NemotronHConfig,
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "use_conv_bias": True,
    "eos_token_id": 2,
}


@dataclass(frozen=True)
class LatentMoEBlock:
    """An MoE block whose routed experts work on a narrower projection of the hidden state."""

    moe: MoEBlock
    to_latent: PackedWeight
    from_latent: PackedWeight

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        moe = self.moe
        x, residual = ops.rms_norm(x, moe.norm), moe.shard.on_first_rank(x)
        if moe.shared:
            residual = moe.shared(ops, x, residual)
        latent = moe.experts(ops, ops.linear(x, self.to_latent), ops.linear_float32(x, moe.router))
        # Each rank projects its own term of the latent, so that one all-reduce is enough.
        return moe.shard.all_reduce(ops, ops.linear(latent, self.from_latent, residual=residual))


def _build_moe(config: NemotronHConfig, weights: Weights, layer: int) -> RowwiseBlock:
    name, hidden, bias = f"{config.layer_name(layer)}.mlp", config.hidden_size, config.mlp_bias
    count, latent = config.n_routed_experts, config.moe_latent_size
    routing = MoERouting(
        count,
        config.num_experts_per_tok,
        scoring_func="sigmoid",
        renormalize=config.norm_topk_prob,
        routed_scaling_factor=config.routed_scaling_factor,
        correction_bias=weights.parameter(f"{name}.gate.e_score_correction_bias", count),
        num_expert_groups=config.n_group,
        topk_groups=config.topk_group,
    )
    width, shared_width = config.moe_intermediate_size, config.moe_shared_expert_intermediate_size
    moe = MoEBlock(
        norm=load_block_norm(config, weights, layer),
        router=weights.linear({f"{name}.gate": count}, hidden),
        experts=build_experts(config, weights, layer, routing, width, hidden=latent, gated=False),
        shared=build_shared_expert(
            config, weights, layer, "mlp.shared_experts", shared_width, bias=bias, gated=False
        ),
        shard=weights.shard,
    )
    if latent is None:
        return moe
    # Every rank has all inputs, but naming them as a range leaves the bias to the first rank.
    summed = ShardRange(latent, range(latent), is_first_copy=weights.shard.tp_rank == 0)
    return LatentMoEBlock(
        moe,
        to_latent=weights.linear({f"{name}.fc1_latent_proj": latent}, hidden, bias=bias),
        from_latent=weights.linear({f"{name}.fc2_latent_proj": hidden}, summed, bias=bias),
    )


def _build_mixer(config: NemotronHConfig, weights: Weights, layer: int) -> TokenMixer:
    if layer in config.layers_of_type(FULL_ATTENTION):
        return build_attention(config, weights, layer, qkv_bias=False, out_bias=False)
    if layer not in config.layers_of_type(LINEAR_ATTENTION):
        return no_mixer
    return build_mamba2(
        config,
        weights,
        layer,
        config.recurrent_shape,
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
        dt_limits=config.time_step_limit,
        activation="silu",
    )


def _build_mlp(config: NemotronHConfig, weights: Weights, layer: int) -> RowwiseBlock:
    if layer in config.layers_of_type(MOE):
        return _build_moe(config, weights, layer)
    if layer not in config.layers_of_type(MLP):
        return no_mlp
    bias = config.mlp_bias
    return build_mlp(config, weights, layer, bias=bias, gated=False, norm="input_layernorm")


def build(config: NemotronHConfig, weights: Weights) -> DecoderModel:
    mixer, mlp = partial(_build_mixer, config, weights), partial(_build_mlp, config, weights)
    return build_decoder(config, weights, mixer, mlp)


def find_mtp(config: NemotronHConfig, raw: Json) -> MtpSpec | None:
    """The published layer is an attention block and an MoE block. No other is supported."""
    listed = raw.get("mtp_layers_block_type") or raw.get("mtp_hybrid_override_pattern")
    is_supported = listed in (None, "*E", ["attention", MOE], [FULL_ATTENTION, MOE])
    if not (raw.get("num_nextn_predict_layers") and is_supported):
        return None
    first, last = names = "mtp.layers.0", "mtp.layers.1"
    own = mtp_config(config, names, layer_types=(FULL_ATTENTION, MOE))
    inputs = f"{first}.enorm", f"{first}.hnorm", f"{first}.eh_proj"
    modules = MtpModules(*inputs, f"{last}.final_layernorm")
    return concatenating_mtp(own, modules, _build_mixer, _build_mlp)
