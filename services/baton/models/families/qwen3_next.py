"""Qwen3-Next: Qwen3.5 MoE's layers, with Gated DeltaNet's input projections ordered by key head."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from baton.models.config import Json
from baton.models.families import qwen3_5_moe_text, qwen3_5_text
from baton.models.layers.decoder import DecoderModel, RowwiseBlock, build_decoder
from baton.models.layers.mlp import build_mlp
from baton.models.layers.mtp import MtpSpec
from baton.models.loading.weights import Weights


class Qwen3NextConfig(qwen3_5_moe_text.Qwen35MoeConfig):
    """The config of Qwen3-Next, in which some layers may have a dense MLP."""

    has_interleaved_in_proj = True

    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *qwen3_5_moe_text.Qwen35MoeConfig.kv_key_fields,
        *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
    )

    @property
    def moe_layers(self) -> set[int]:
        step = self.decoder_sparse_step
        sparse = range(step - 1, self.num_hidden_layers, step) if self.num_experts else ()
        return set(sparse) - set(self.mlp_only_layers)

    def mlp_widths(self) -> Sequence[int]:
        has_dense = len(self.moe_layers) < self.num_hidden_layers
        experts = super().mlp_widths() if self.moe_layers else []
        return [*experts, self.intermediate_size * has_dense]


DEFAULTS = qwen3_5_moe_text.DEFAULTS | {
    "schema": Qwen3NextConfig,
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
}


def _build_mlp(config: Qwen3NextConfig, weights: Weights, layer: int) -> RowwiseBlock:
    if layer not in config.moe_layers:
        return build_mlp(config, weights, layer)
    renormalize = config.norm_topk_prob
    return qwen3_5_moe_text.build_moe_layer(config, weights, layer, renormalize=renormalize)


def build(config: Qwen3NextConfig, weights: Weights) -> DecoderModel:
    mixer = partial(qwen3_5_text.build_mixer, config, weights)
    return build_decoder(config, weights, mixer, partial(_build_mlp, config, weights))


def find_mtp(config: Qwen3NextConfig, raw: Json) -> MtpSpec | None:
    """The published checkpoints have the layer, although their configs do not declare it."""
    declared = {"mtp_num_hidden_layers": raw.get("num_nextn_predict_layers", 1)} | raw
    return qwen3_5_text.find_mtp(config, declared, _build_mlp)
