"""DeepSeek V3.2: V3 with sparse attention (DSA), where an indexer selects the tokens to read."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

from pydantic import PositiveInt, model_validator

from baton.models.config import FULL_ATTENTION, Json
from baton.models.families import deepseek_v3
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.decoder import DecoderModel, TokenMixer, build_decoder
from baton.models.layers.mla import IndexerShape, build_mla
from baton.models.layers.mtp import MtpSpec
from baton.models.loading.weights import Weights

# Names in `layer_types` for a DSA layer, whose cache is that of full attention.
_DSA_LAYERS = dict.fromkeys(["indexed_attention", "deepseek_sparse_attention"], FULL_ATTENTION)


class DeepseekV32Config(deepseek_v3.DeepseekV3Config):
    """The config of DeepSeek V3.2."""

    fixed_keys: ClassVar[Json] = {
        **deepseek_v3.DeepseekV3Config.fixed_keys,
        "rope_interleave": True,
        "indexer_rope_interleave": False,
        "index_topk_freq": 1,
        "index_topk_pattern": None,
    }

    q_lora_rank: PositiveInt
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 2048

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *deepseek_v3.DeepseekV3Config.kv_key_fields,
        *("index_n_heads", "index_head_dim", "index_topk"),
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        kinds = [_DSA_LAYERS.get(kind, kind) for kind in config.get("layer_types", ())]
        changes = super().normalize_config(config) | {"rope_interleave": True, "layer_types": kinds}
        if "mlp_layer_types" in config:
            del changes["mlp_layer_types"]
        if "num_experts" in config:
            changes["n_routed_experts"] = config["num_experts"]
        return changes

    @model_validator(mode="after")
    def _check_index_head_dim(self) -> Self:
        if self.index_head_dim < self.head_dim:
            raise ValueError(f"index_head_dim is less than qk_rope_head_dim ({self.head_dim})")
        return self

    @property
    def indexer_shape(self) -> IndexerShape:
        sizes = self.index_n_heads, self.index_head_dim, self.index_topk
        return IndexerShape(range(self.num_hidden_layers), *sizes, interleaved=False)

    def declared_kv_groups(self) -> list[KVGroupSpec]:
        latent = replace(self.mla_shape.kv_group(self), top_k=self.index_topk)
        return [latent, self.indexer_shape.kv_group()]


DEFAULTS = deepseek_v3.DEFAULTS | {
    "schema": DeepseekV32Config,
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
}


def build_attention(config: DeepseekV32Config, weights: Weights, layer: int) -> TokenMixer:
    return build_mla(config, weights, layer, config.mla_shape, config.indexer_shape)


def build(config: DeepseekV32Config, weights: Weights) -> DecoderModel:
    mixer = partial(build_attention, config, weights)
    mlp = partial(deepseek_v3.build_feed_forward, config, weights)
    return build_decoder(config, weights, mixer, mlp)


def find_mtp(config: DeepseekV32Config, raw: Json) -> MtpSpec | None:
    return deepseek_v3.find_appended_mtp(config, raw, build_attention)
