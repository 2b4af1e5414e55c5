"""DeepSeek V3 and R1: MLA, and MoE layers with grouped routing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Literal, TypeVar

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from baton.kernels.params import MoERouting
from baton.models.config import Json, ModelConfig, ShardedDims
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.decoder import DecoderModel, RowwiseBlock, TokenMixer, build_decoder
from baton.models.layers.mla import MLAShape, build_mla
from baton.models.layers.mlp import build_mlp, build_moe, build_shared_expert
from baton.models.layers.mtp import (
    MtpModules,
    MtpSpec,
    concatenating_mtp,
    is_mtp_export,
    mtp_config,
)
from baton.models.loading.weights import Weights

_MOE_KEY_FIELDS = (
    *("mlp_layer_types", "moe_intermediate_size", "n_routed_experts", "n_shared_experts"),
    *("num_experts_per_tok", "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"),
)


class DeepseekMoeConfig(ModelConfig):
    """The config of a model with DeepSeek V3's feed-forward layers, whatever its attention is."""

    fixed_keys: ClassVar[Json] = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }

    mlp_layer_types: tuple[Literal["dense", "sparse"], ...]
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: NonNegativeInt = Field(
        256, validation_alias=AliasChoices("num_local_experts", "n_routed_experts")
    )
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = False
    routed_scaling_factor: float = 2.5

    kv_key_fields: ClassVar[tuple[str, ...]] = (*ModelConfig.kv_key_fields, *_MOE_KEY_FIELDS)

    def mlp_widths(self) -> Sequence[int]:
        moe = self.moe_intermediate_size
        widths = {"dense": [self.intermediate_size], "sparse": [moe, moe * self.n_shared_experts]}
        return [width for kind in set(self.mlp_layer_types) for width in widths[kind]]


C = TypeVar("C", bound=DeepseekMoeConfig)


class DeepseekV3Config(DeepseekMoeConfig):
    """The config of DeepSeek V3. `head_dim` holds its `qk_rope_head_dim`."""

    # transformers saves Kimi K2.5's layers under the name of its vision tower's.
    tensor_renames = ((r"^model\.blocks\.", "model.layers."),)

    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = False
    # The epsilon of `q_a_layernorm` and `kv_a_layernorm`. It is `rms_norm_eps`, as in vLLM and
    # SGLang, where transformers has 1e-6. As a field, it keeps apart KV that was stored with that.
    latent_norm_eps: float

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *ModelConfig.kv_key_fields,
        *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim", "rope_interleave"),
        *_MOE_KEY_FIELDS,
        "latent_norm_eps",
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        return super().normalize_config(config) | {
            "head_dim": config["qk_rope_head_dim"],
            "num_key_value_heads": 1,
            "mlp_layer_types": mlp_layer_types(config),
            "latent_norm_eps": config.get("rms_norm_eps", 1e-6),
        }

    @property
    def mla_shape(self) -> MLAShape:
        sizes = self.q_lora_rank, self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim
        return MLAShape(*sizes, self.rope_interleave, self.latent_norm_eps)

    def declared_kv_groups(self) -> list[KVGroupSpec]:
        return [self.mla_shape.kv_group(self)]

    def sharded_dims(self) -> ShardedDims:
        return ShardedDims({"attention heads": self.num_attention_heads}, {}, self.mlp_widths())


DEFAULTS = {
    "schema": DeepseekV3Config,
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "eos_token_id": 1,
}


def mlp_layer_types(config: Json) -> list[str]:
    """Returns the `mlp_layer_types` that a raw config's `first_k_dense_replace` implies."""
    dense, layers = config.get("first_k_dense_replace", 0), range(config["num_hidden_layers"])
    return ["dense" if layer < dense else "sparse" for layer in layers]


def build_feed_forward(config: DeepseekMoeConfig, weights: Weights, layer: int) -> RowwiseBlock:
    """Loads a layer's dense MLP or MoE block, according to `mlp_layer_types`."""
    if config.mlp_layer_types[layer] == "dense":
        return build_mlp(config, weights, layer)
    count, width = config.n_routed_experts, config.moe_intermediate_size
    bias = weights.parameter(f"{config.layer_name(layer)}.mlp.gate.e_score_correction_bias", count)
    routing = MoERouting(
        num_experts=count,
        top_k=config.num_experts_per_tok,
        scoring_func="sigmoid",
        renormalize=config.norm_topk_prob,
        routed_scaling_factor=config.routed_scaling_factor,
        correction_bias=bias,
        num_expert_groups=config.n_group,
        topk_groups=config.topk_group,
    )
    shared_width = width * config.n_shared_experts
    shared = build_shared_expert(config, weights, layer, "mlp.shared_experts", shared_width)
    return build_moe(config, weights, layer, routing, width, shared)


def find_appended_mtp(
    config: C, raw: Json, build_mixer: Callable[[C, Weights, int], TokenMixer], **changes: object
) -> MtpSpec | None:
    """Describes an MTP layer that is stored after the last one. `mtp_config` takes `changes`."""
    if not raw.get("num_nextn_predict_layers", raw.get("num_mtp_layers")):
        return None
    name = config.layer_name(0 if is_mtp_export(raw) else config.num_hidden_layers)
    own = mtp_config(config, [name], mlp_layer_types=("sparse",), **changes)
    modules = (f"{name}.{each}" for each in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return concatenating_mtp(own, MtpModules(*modules), build_mixer, build_feed_forward)


def _build_attention(config: DeepseekV3Config, weights: Weights, layer: int) -> TokenMixer:
    return build_mla(config, weights, layer, config.mla_shape)


def build(config: DeepseekV3Config, weights: Weights) -> DecoderModel:
    attention = partial(_build_attention, config, weights)
    return build_decoder(config, weights, attention, partial(build_feed_forward, config, weights))


def find_mtp(config: DeepseekV3Config, raw: Json) -> MtpSpec | None:
    return find_appended_mtp(config, raw, _build_attention)
