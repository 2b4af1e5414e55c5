"""Gemma 4: sliding-window layers, full layers with wider heads, and optionally experts.

The small models' last layers share the KV of earlier ones, and all their layers have per-layer
embeddings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from baton.kernels.interface import Ops
from baton.kernels.params import MoERouting, NormParams
from baton.models.config import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Json,
    ModelConfig,
    ShardedDims,
    normalize_rope,
    periodic_layer_types,
    require_multiple,
)
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.attention import SelfAttention, build_attention, build_shared_kv_attention
from baton.models.layers.decoder import (
    DecoderModel,
    ForwardState,
    RowwiseBlock,
    build_decoder,
    keep_logits_rows,
    no_mlp,
)
from baton.models.layers.mlp import DenseMlp, MoEBlock, build_experts, build_mlp
from baton.models.layers.norms import load_block_norm
from baton.models.layers.per_layer_embeddings import (
    PerLayerInputBlock,
    build_per_layer_embeddings,
    build_per_layer_input,
)
from baton.models.layers.rope import RopeConfig
from baton.models.loading.weights import Weights
from baton_common.errors import StartupError

_DEFAULT_ROPES = {
    SLIDING_ATTENTION: {"rope_theta": 1e4},
    FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4Config(ModelConfig):
    """The config of Gemma 4's text model.

    `head_dim` and `num_key_value_heads` are those of the sliding-window layers.
    """

    supported_layer_types = (FULL_ATTENTION, SLIDING_ATTENTION)
    fixed_keys: ClassVar[Mapping[str, object]] = {
        "attn_logit_softcapping": None,
        "rope_scaling": None,
    }

    window_rope: RopeConfig
    global_head_dim: PositiveInt
    num_global_key_value_heads: PositiveInt
    attention_k_eq_v: bool = False  # in the full layers
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in the layers that share KV
    hidden_size_per_layer_input: NonNegativeInt = 0
    vocab_size_per_layer_input: NonNegativeInt = 262144
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None
    final_logit_softcapping: PositiveFloat | None = None

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *ModelConfig.kv_key_fields,
        *("window_rope", "global_head_dim", "num_global_key_value_heads", "attention_k_eq_v"),
        *("num_kv_shared_layers", "use_double_wide_mlp", "hidden_size_per_layer_input"),
        *("vocab_size_per_layer_input", "enable_moe_block", "num_experts", "top_k_experts"),
        *("moe_intermediate_size", "final_logit_softcapping"),
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        # "vision" affects only image tokens.
        if (mode := config.get("use_bidirectional_attention")) and mode != "vision":
            raise StartupError(f"config.json: use_bidirectional_attention {mode!r} is not causal")
        kinds = config.get("layer_types") or periodic_layer_types(6, config, SLIDING_ATTENTION)
        kinds = [*kinds[:-1], FULL_ATTENTION]  # as transformers forces it to be
        ropes = _DEFAULT_ROPES | config.get("rope_parameters", {})
        if others := sorted(ropes.keys() - _DEFAULT_ROPES.keys()):
            raise StartupError(f"config.json: rope_parameters has {others}, not layer types")
        full, window = (
            normalize_rope(config, rope, partial=rope.get("rope_type") == "proportional")
            for rope in (ropes[FULL_ATTENTION], ropes[SLIDING_ATTENTION])
        )
        return _global_heads(config, kinds) | {
            "layer_types": kinds,
            "rope_parameters": full,
            "window_rope": window,
            "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
        }

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        require_multiple(self, "num_attention_heads", "num_global_key_value_heads")
        if self.global_head_dim % 2:
            raise ValueError(f"global_head_dim is {self.global_head_dim}, which is not even")
        for kind in self.supported_layer_types:
            if (layers := self.layers_of_type(kind)) and self.shares_kv(layers[0]):
                raise ValueError(f"num_kv_shared_layers leaves no {kind} layer with its own KV")
        experts = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if self.enable_moe_block and not all(experts):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is smaller than vocab_size")
        return self

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def with_global_heads(self) -> Self:
        """Returns the config as a full-attention layer sees it."""
        heads = self.num_global_key_value_heads
        return self.model_copy(
            update={"head_dim": self.global_head_dim, "num_key_value_heads": heads}
        )

    def declared_kv_groups(self) -> list[KVGroupSpec]:
        full, window = super().declared_kv_groups()
        full = replace(full, num_heads=self.num_global_key_value_heads, width=self.global_head_dim)
        return [
            replace(spec, layers=[layer for layer in spec.layers if not self.shares_kv(layer)])
            for spec in (full, window)
        ]

    def sharded_dims(self) -> ShardedDims:
        dims = super().sharded_dims()
        heads = dims.replicable_heads | {"global KV heads": self.num_global_key_value_heads}
        return replace(dims, replicable_heads=heads)

    def mlp_widths(self) -> Sequence[int]:
        return [self.intermediate_size, (self.moe_intermediate_size or 0) * self.enable_moe_block]


def _global_heads(config: Json, kinds: Sequence[str]) -> Json:
    """Returns the full layers' head size and KV heads, which a config gives in one of two ways."""
    usual = {key: config[key] for key in ("head_dim", "num_key_value_heads")}
    full = usual | {"head_dim": config.get("global_head_dim", 512)}
    if config.get("attention_k_eq_v") and "num_global_key_value_heads" in config:
        full["num_key_value_heads"] = config["num_global_key_value_heads"]
    if "per_layer_config" in config:
        changes = {int(layer): each for layer, each in config["per_layer_config"].items()}
        layers = [usual | changes.get(layer, {}) for layer in range(len(kinds))]
        full = {key: layers[-1][key] for key in usual}
        if layers != [full if kind == FULL_ATTENTION else usual for kind in kinds]:
            raise StartupError(
                "config.json: per_layer_config may only give all full-attention layers one "
                "head_dim and num_key_value_heads"
            )
    return {
        "global_head_dim": full["head_dim"],
        "num_global_key_value_heads": full["num_key_value_heads"],
    }


DEFAULTS = {
    "schema": Gemma4Config,
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}


@dataclass(frozen=True)
class MlpWithExperts:
    """A dense MLP and routed experts side by side, with a norm on each output and on their sum."""

    mlp: DenseMlp
    moe: MoEBlock
    router_norm: NormParams  # the router does not read the experts' normalized input
    moe_post_norm: NormParams
    post_norm: NormParams

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        moe = self.moe
        logits = ops.linear_float32(x, moe.router, norm=self.router_norm)
        y = moe.shard.all_reduce(ops, moe.experts(ops, ops.rms_norm(x, moe.norm), logits))
        y = ops.rms_norm(y, self.moe_post_norm, residual=self.mlp.forward(ops, x))
        return ops.rms_norm(y, self.post_norm, residual=x)


@dataclass(frozen=True)
class Gemma4Layer:
    """A whole decoder layer, whose output is multiplied by a learned scalar."""

    index: int
    attention: SelfAttention
    mlp: RowwiseBlock
    per_layer_input: PerLayerInputBlock | None
    scalar: float

    def __call__(self, ops: Ops, x: Tensor, pools: ForwardState, *, is_last: bool) -> Tensor:
        x = self.mlp(ops, self.attention(ops, x, pools, is_last=is_last))
        if self.per_layer_input:
            (layer_input,) = keep_logits_rows(ops, is_last, pools.per_layer_inputs[self.index])
            x = self.per_layer_input(ops, x, layer_input)
        return x if self.scalar == 1 else ops.scale(x, self.scalar)


def _build_mlp(config: Gemma4Config, weights: Weights, layer: int) -> RowwiseBlock:
    is_double = config.use_double_wide_mlp and config.shares_kv(layer)
    width, post = config.intermediate_size * (1 + is_double), "post_feedforward_layernorm"
    mlp = partial(build_mlp, config, weights, layer, width=width, norm="pre_feedforward_layernorm")
    count, top_k, inner = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    if not (config.enable_moe_block and count and top_k and inner):
        return mlp(post_norm=post)
    router, hidden = f"{config.layer_name(layer)}.router", config.hidden_size
    scales = weights.parameter(f"{router}.per_expert_scale", count)
    routing = MoERouting(count, top_k, expert_scales=scales)
    router_scale = weights.parameter(f"{router}.scale", hidden) / hidden**0.5
    norm = partial(load_block_norm, config, weights, layer)
    return MlpWithExperts(
        mlp=mlp(post_norm=f"{post}_1"),
        moe=MoEBlock(
            norm=norm("pre_feedforward_layernorm_2"),
            router=weights.linear({f"{router}.proj": count}, hidden),
            experts=build_experts(config, weights, layer, routing, inner, name="experts"),
            shared=None,
            shard=weights.shard,
        ),
        router_norm=NormParams(router_scale, config.rms_norm_eps),
        moe_post_norm=norm(f"{post}_2"),
        post_norm=norm(post),
    )


def build(config: Gemma4Config, weights: Weights) -> DecoderModel:
    bias, width = config.attention_bias, config.hidden_size_per_layer_input
    kv_sources: dict[bool, SelfAttention] = {}  # the latest layer of each type with its own KV

    def attention(layer: int) -> SelfAttention:
        is_full = layer in config.layers_of_type(FULL_ATTENTION)
        post_norm = "post_attention_layernorm"
        if config.shares_kv(layer):
            return build_shared_kv_attention(
                config, weights, layer, kv_sources[is_full], bias=bias, post_norm=post_norm
            )
        kv_sources[is_full] = build_attention(
            config.with_global_heads() if is_full else config,
            weights,
            layer,
            qkv_bias=bias,
            out_bias=bias,
            qk_norm=True,
            v_norm=True,
            k_eq_v=is_full and config.attention_k_eq_v,
            scale=1,
            window_rope=config.window_rope,
            post_norm=post_norm,
        )
        return kv_sources[is_full]

    def build_layer(layer: int) -> Gemma4Layer:
        scalar = weights.parameter(f"{config.layer_name(layer)}.layer_scalar", 1)
        return Gemma4Layer(
            layer,
            attention(layer),
            _build_mlp(config, weights, layer),
            build_per_layer_input(config, weights, layer, width) if width else None,
            1 if scalar.is_meta else scalar.item(),
        )

    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    model = build_decoder(
        config, weights, build_layer, lambda _: no_mlp, embedding_scale=scale, soft_cap=cap
    )
    if not width:
        return model
    embeddings = build_per_layer_embeddings(
        config, weights, config.vocab_size_per_layer_input, width
    )
    return replace(model, per_layer_embeddings=embeddings)
