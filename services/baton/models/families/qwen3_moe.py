"""Qwen3 MoE: Qwen3 with MoE blocks in place of some or all of its MLPs."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from baton.kernels.params import MoERouting
from baton.models.config import FULL_ATTENTION, SLIDING_ATTENTION, Json, ModelConfig
from baton.models.layers.attention import build_attention
from baton.models.layers.decoder import DecoderModel, RowwiseBlock, build_decoder
from baton.models.layers.mlp import build_mlp, build_moe
from baton.models.loading.weights import Weights


class Qwen3MoeConfig(ModelConfig):
    """The config of Qwen3 MoE."""

    supported_layer_types = (FULL_ATTENTION, SLIDING_ATTENTION)
    fixed_keys: ClassVar[Json] = {
        "use_qk_norm": True,
        "qkv_bias": False,
        "shared_expert_intermediate_size": 0,
    }

    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *ModelConfig.kv_key_fields,
        *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
        *("decoder_sparse_step", "mlp_only_layers"),
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        sliding = config.get("use_sliding_window") and "sliding_window" in config
        kinds = [SLIDING_ATTENTION if sliding else FULL_ATTENTION] * config["num_hidden_layers"]
        return super().normalize_config(config) | {"layer_types": kinds}

    def has_experts(self, layer: int) -> bool:
        is_sparse = (layer + 1) % self.decoder_sparse_step == 0
        return is_sparse and self.num_experts > 0 and layer not in self.mlp_only_layers

    def mlp_widths(self) -> Sequence[int]:
        return [
            self.moe_intermediate_size if self.has_experts(layer) else self.intermediate_size
            for layer in range(self.num_hidden_layers)
        ]


DEFAULTS = {
    "schema": Qwen3MoeConfig,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def build(config: Qwen3MoeConfig, weights: Weights) -> DecoderModel:
    bias, top_k = config.attention_bias, config.num_experts_per_tok
    routing = MoERouting(config.num_experts, top_k, renormalize=config.norm_topk_prob)

    def mlp(layer: int) -> RowwiseBlock:
        if config.has_experts(layer):
            return build_moe(config, weights, layer, routing, config.moe_intermediate_size)
        return build_mlp(config, weights, layer)

    mixer = partial(build_attention, config, weights, qkv_bias=bias, out_bias=bias, qk_norm=True)
    return build_decoder(config, weights, mixer, mlp)
