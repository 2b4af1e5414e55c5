"""DeepSeek V4: compressed attention, MoE in every layer, and hyper-connections."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from baton.kernels.interface import Ops
from baton.kernels.params import GluParams, MoERouting
from baton.models.config import (
    SLIDING_ATTENTION,
    Json,
    ModelConfig,
    ShardedDims,
    normalize_rope,
    raw_rope,
)
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.compressed_attention import (
    CompressedAttentionShape,
    CompressionShape,
    build_compressed_attention,
)
from baton.models.layers.decoder import DecoderModel, RowwiseBlock, TokenMixer, build_decoder
from baton.models.layers.hyper_connections import (
    HyperShape,
    build_hyper_attention,
    build_hyper_head,
    build_hyper_moe,
)
from baton.models.layers.mlp import build_moe, build_shared_expert
from baton.models.layers.mtp import MtpModel, MtpSpec, mtp_config
from baton.models.layers.rope import RopeConfig
from baton.models.loading.weights import Weights

SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_TYPE_BY_RATIO = {0: SLIDING_ATTENTION, 4: SPARSE, 128: HEAVY}
_MTP = "mtp.0"


class DeepseekV4Config(ModelConfig):
    """The config of DeepSeek V4, from either DeepSeek's or transformers' format."""

    supported_layer_types = (SLIDING_ATTENTION, SPARSE, HEAVY)
    fixed_keys: ClassVar[Json] = {
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "topk_method": "noaux_tc",
    }
    # Maps DeepSeek's tensor names to the layers' names, which are mostly transformers'.
    tensor_renames = (
        (r"^(model\.)?head\.", "lm_head."),
        (r"^(model\.)?embed\.", "model.embed_tokens."),
        (r"^(?=layers\.|norm\.|hc_head|embed_tokens\.)", "model."),
        (r"\.hc_head(_|\.hc_)", ".hc_head."),
        (r"\.hc_(attn|ffn)_", r".\1_hc."),
        (r"\.fn$", ".fn.weight"),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.attn\.", ".self_attn."),
        (r"\.ffn\.", ".mlp."),
        (r"attn\.indexer\.(compressor\.)?", "attn.compressor.indexer."),
        (r"indexer\.weights_proj", "indexer.scorer.weights_proj"),
        (r"(attn|compressor|indexer)\.norm\.", r"\1.kv_norm."),
        (r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.", r".\1_proj."),
        (r"\.q_norm\.", ".q_a_norm."),
        (r"\.attn_sink$", ".sinks"),
        (r"\.ape$", ".position_bias"),
        (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )
    checkpoint_renames = (
        (r"^lm_head$", "head"),
        (r"^model\.embed_tokens$", "embed"),
        (r"^model\.", ""),
        (r"\.compressor\.indexer\.(scorer\.)?(?=weights_proj|q_b_proj)", ".indexer."),
        (r"\.compressor\.indexer\.", ".indexer.compressor."),
        (r"(?<=compressor)\.gate_proj$", ".wgate"),
        (r"\.(q_a|q_b|kv|o_a|o_b)_proj$", r".w\1"),
        (r"\.self_attn\.", ".attn."),
        (r"\.mlp\.", ".ffn."),
        (r"\.gate_proj$", ".w1"),
        (r"\.down_proj$", ".w2"),
        (r"\.up_proj$", ".w3"),
    )

    window_rope: RopeConfig
    sliding_window: PositiveInt
    compress_rate_csa: PositiveInt
    compress_rate_hca: PositiveInt
    q_lora_rank: PositiveInt = 1024
    o_groups: PositiveInt = 8
    o_lora_rank: PositiveInt = 1024
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 512
    hc_mult: PositiveInt = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = Field(1e-6, ge=0)
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...]
    n_routed_experts: PositiveInt = Field(
        256, validation_alias=AliasChoices("num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: PositiveInt = 6
    scoring_func: Literal["sqrtsoftplus", "sigmoid", "softmax"] = "sqrtsoftplus"
    routed_scaling_factor: float = 1.5
    swiglu_limit: PositiveFloat = 10

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *ModelConfig.kv_key_fields,
        *("window_rope", "compress_rate_csa", "compress_rate_hca", "q_lora_rank", "o_groups"),
        *("o_lora_rank", "index_n_heads", "index_head_dim", "index_topk", "hc_mult"),
        *("hc_sinkhorn_iters", "hc_eps", "mlp_layer_types", "n_routed_experts"),
        *("num_experts_per_tok", "scoring_func", "routed_scaling_factor", "swiglu_limit"),
    )

    @property
    def num_residual_streams(self) -> int:
        return self.hc_mult

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        layers = range(config["num_hidden_layers"])
        default_ratios = [4 if layer > 2 and layer % 2 else 128 for layer in layers]
        ratios = config.get("compress_ratios", default_ratios)
        kinds = config.get("layer_types") or [_TYPE_BY_RATIO.get(r, f"ratio {r}") for r in ratios]
        num_hashed = config.get("num_hash_layers", 3)
        mlps = config.get("mlp_layer_types") or ["hash_moe"] * num_hashed + ["moe"] * len(layers)
        rates = config.get("compress_rates", {})
        width = config.get("intermediate_size", config["moe_intermediate_size"])
        return (
            _normalize_ropes(config)
            | {
                "layer_types": kinds[: len(layers)],  # the rest describe multi-token prediction
                "mlp_layer_types": mlps[: len(layers)],
                "compress_rate_csa": config.get("compress_rate_csa", rates.get(SPARSE, 4)),
                "compress_rate_hca": config.get("compress_rate_hca", rates.get(HEAVY, 128)),
                "intermediate_size": width,
                "num_key_value_heads": 1,
            }
        )

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_attention_heads * self.head_dim % self.o_groups:
            raise ValueError(f"o_groups ({self.o_groups}) must divide the total width of the heads")
        rotary_dim = self.rope_parameters.rotary_dim(self.head_dim)
        if SPARSE in self.layer_types and self.index_head_dim < rotary_dim:
            raise ValueError(f"index_head_dim is less than the rotary dimension ({rotary_dim})")
        return self

    @property
    def attention_shape(self) -> CompressedAttentionShape:
        width, csa, hca = self.head_dim, self.layers_of_type(SPARSE), self.layers_of_type(HEAVY)
        sparse = CompressionShape("sparse", csa, self.compress_rate_csa, width, overlap=True)
        return CompressedAttentionShape(
            q_lora_rank=self.q_lora_rank,
            o_groups=self.o_groups,
            o_lora_rank=self.o_lora_rank,
            sparse=sparse,
            index=replace(sparse, name="index", width=self.index_head_dim, is_kv=False),
            heavy=CompressionShape("heavy", hca, self.compress_rate_hca, width, overlap=False),
            num_index_heads=self.index_n_heads,
            top_k=self.index_topk,
            window_rope=self.window_rope,
        )

    @property
    def hyper_shape(self) -> HyperShape:
        return HyperShape(self.hc_mult, self.hc_eps, max(1, self.hc_sinkhorn_iters))

    @property
    def glu(self) -> GluParams:
        return replace(super().glu, limit=self.swiglu_limit)

    def declared_kv_groups(self) -> list[KVGroupSpec]:
        return self.attention_shape.kv_groups(self)

    def sharded_dims(self) -> ShardedDims:
        return replace(super().sharded_dims(), replicable_heads={"output groups": self.o_groups})


DEFAULTS = {
    "schema": DeepseekV4Config,
    "vocab_size": 129280,
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "head_dim": 512,
    "max_position_embeddings": 1048576,
    "sliding_window": 128,
    "eos_token_id": 1,
}


def build(config: DeepseekV4Config, weights: Weights) -> DecoderModel:
    mixer, mlp = partial(_build_attention, config, weights), partial(_build_moe, config, weights)
    return replace(
        build_decoder(config, weights, mixer, mlp),
        after_embedding=lambda ops, x: ops.concat([x] * config.hc_mult),
        before_final_norm=build_hyper_head(config, weights, "model.hc_head", config.hyper_shape),
        # Hash routing looks up each row's token id, so a last layer that uses it needs every row.
        can_drop_rows=config.mlp_layer_types[-1] != "hash_moe",
    )


def find_mtp(config: DeepseekV4Config, raw: Json) -> MtpSpec | None:
    """The layer attends only to a sliding window, and its states are all the residual streams."""
    if not raw.get("num_nextn_predict_layers"):
        return None
    own = mtp_config(config, [_MTP], layer_types=(SLIDING_ATTENTION,), mlp_layer_types=("moe",))
    return MtpSpec(config=own, marker=f"{_MTP}.enorm.weight", build=partial(_build_mtp, own))


def _build_mtp(config: DeepseekV4Config, weights: Weights, target: DecoderModel) -> MtpModel:
    hidden = config.hidden_size
    enorm, hnorm, norm = (weights.norm(f"{_MTP}.{n}", hidden) for n in ("enorm", "hnorm", "norm"))
    e_proj, h_proj = (weights.linear({f"{_MTP}.{n}": hidden}, hidden) for n in ("e_proj", "h_proj"))

    def merge(ops: Ops, embeddings: Tensor, states: Tensor) -> Tensor:
        """Projects each stream alone, and adds the projected embedding to it."""
        added = ops.linear(embeddings, e_proj, norm=enorm)
        streams = ops.split(states, [hidden] * config.hc_mult)
        projected = ops.concat([ops.linear(stream, h_proj, norm=hnorm) for stream in streams])
        return ops.scale(ops.concat([added] * config.hc_mult), 1, residual=projected)

    decoder = replace(
        target,
        config=config,
        layers=[(_build_attention(config, weights, 0), _build_moe(config, weights, 0))],
        before_final_norm=build_hyper_head(config, weights, f"{_MTP}.hc_head", config.hyper_shape),
        norm=norm,
    )
    size = config.hc_mult * hidden
    return MtpModel(
        target=target, decoder=decoder, merge=merge, state_size=size, normalizes_states=False
    )


def _build_attention(config: DeepseekV4Config, weights: Weights, layer: int) -> TokenMixer:
    block = build_compressed_attention(config, weights, layer, config.attention_shape)
    return build_hyper_attention(config, weights, layer, config.hyper_shape, block)


def _build_moe(config: DeepseekV4Config, weights: Weights, layer: int) -> RowwiseBlock:
    name, width = f"{config.layer_name(layer)}.mlp.gate", config.intermediate_size
    count, top_k = config.n_routed_experts, config.num_experts_per_tok
    routing = MoERouting(
        count, top_k, config.scoring_func, routed_scaling_factor=config.routed_scaling_factor
    )
    if config.mlp_layer_types[layer] == "hash_moe":
        table = weights.indices(f"{name}.tid2eid", (config.vocab_size, top_k), count)
        routing = replace(routing, token_to_experts=table)
    else:
        correction_bias = weights.parameter(f"{name}.e_score_correction_bias", count)
        routing = replace(routing, correction_bias=correction_bias)
    bias = config.mlp_bias
    shared = build_shared_expert(config, weights, layer, "mlp.shared_experts", width, bias=bias)
    block = build_moe(config, weights, layer, routing, width, shared)
    return build_hyper_moe(config, weights, layer, config.hyper_shape, block)


def _normalize_ropes(config: Json) -> Json:
    """Returns the RoPE of window-only layers, and the RoPE of layers that compress.

    Only the latter is scaled, and it has its own theta.
    """
    head_dim = config["head_dim"]
    fraction = config.get("qk_rope_head_dim", head_dim / 8) / head_dim
    config = {"partial_rotary_factor": fraction} | config
    raw = raw_rope(config)
    if not {"main", "compress"} <= raw.keys():
        fixed = {
            "rope_theta": config.get("compress_rope_theta", 160_000),
            "partial_rotary_factor": config["partial_rotary_factor"],
        }
        raw = {"main": {}, "compress": {"attention_factor": 1} | raw | fixed}
    return {
        "window_rope": normalize_rope(config, raw["main"], partial=True),
        "rope_parameters": normalize_rope(config, raw["compress"], partial=True),
    }
