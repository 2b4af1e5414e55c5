"""Qwen3.5 MoE: Qwen3.5 with routed experts and one gated shared expert in every layer."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from baton.kernels.params import MoERouting
from baton.models.config import Json
from baton.models.families import qwen3_5_text
from baton.models.layers.decoder import DecoderModel, RowwiseBlock, build_decoder
from baton.models.layers.mlp import build_moe, build_shared_expert
from baton.models.layers.mtp import MtpSpec
from baton.models.loading.weights import Weights


class Qwen35MoeConfig(qwen3_5_text.Qwen35Config):
    """The config of Qwen3.5 MoE's text model."""

    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: NonNegativeInt = 512

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *qwen3_5_text.Qwen35Config.kv_key_fields,
        *("num_experts", "num_experts_per_tok", "moe_intermediate_size"),
        "shared_expert_intermediate_size",
    )

    def mlp_widths(self) -> Sequence[int]:
        return [self.moe_intermediate_size, self.shared_expert_intermediate_size]


DEFAULTS = qwen3_5_text.DEFAULTS | {
    "schema": Qwen35MoeConfig,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
}


def build_moe_layer(
    config: Qwen35MoeConfig, weights: Weights, layer: int, *, renormalize: bool = True
) -> RowwiseBlock:
    """Loads a layer's routed experts and its gated shared expert."""
    routing = MoERouting(config.num_experts, config.num_experts_per_tok, renormalize=renormalize)
    name, width = "mlp.shared_expert", config.shared_expert_intermediate_size
    shared = build_shared_expert(config, weights, layer, name, width, gate=f"{name}_gate")
    return build_moe(config, weights, layer, routing, config.moe_intermediate_size, shared)


def build(config: Qwen35MoeConfig, weights: Weights) -> DecoderModel:
    mlp = partial(build_moe_layer, config, weights)
    return build_decoder(config, weights, partial(qwen3_5_text.build_mixer, config, weights), mlp)


def find_mtp(config: Qwen35MoeConfig, raw: Json) -> MtpSpec | None:
    return qwen3_5_text.find_mtp(config, raw, build_moe_layer)
