"""GLM-5: DeepSeek V3.2, except that a layer may reuse an earlier indexer's selection."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from baton.models.config import Json
from baton.models.families import deepseek_v3, deepseek_v32
from baton.models.layers.mla import IndexerShape
from baton.models.layers.mtp import MtpSpec

_PATTERN_LETTERS = {"F": "full", "S": "shared"}


class GlmMoeDsaConfig(deepseek_v32.DeepseekV32Config):
    """The config of GLM-5. A "full" layer has an indexer, and a "shared" one reuses a selection."""

    fixed_keys: ClassVar[Json] = {
        **deepseek_v3.DeepseekV3Config.fixed_keys,
        "rope_interleave": True,
        "indexer_rope_interleave": True,
    }

    indexer_types: tuple[Literal["full", "shared"], ...]

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *deepseek_v32.DeepseekV32Config.kv_key_fields,
        "indexer_types",
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        period = max(config.get("index_topk_freq", 1), 1)
        first = config.get("index_skip_topk_offset", 2) - 1  # the layer at which the period starts
        layers = range(config["num_hidden_layers"])
        periodic = ["S" if max(layer - first, 0) % period else "F" for layer in layers]
        kinds = config.get("indexer_types") or config.get("index_topk_pattern") or periodic
        types = [_PATTERN_LETTERS.get(kind, kind) for kind in kinds]
        return super().normalize_config(config) | {"indexer_types": types}

    @model_validator(mode="after")
    def _check_first_indexer(self) -> Self:
        if self.indexer_types[0] == "shared":
            raise ValueError("indexer_types begins with a layer that has no indexer to share")
        return self

    @property
    def indexer_shape(self) -> IndexerShape:
        layers = [layer for layer, kind in enumerate(self.indexer_types) if kind == "full"]
        return replace(super().indexer_shape, layers=layers, interleaved=True)


DEFAULTS = deepseek_v32.DEFAULTS | {
    "schema": GlmMoeDsaConfig,
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}

build = deepseek_v32.build


def find_mtp(config: GlmMoeDsaConfig, raw: Json) -> MtpSpec | None:
    """The layer always has an indexer of its own."""
    attention = deepseek_v32.build_attention
    return deepseek_v3.find_appended_mtp(config, raw, attention, indexer_types=("full",))
