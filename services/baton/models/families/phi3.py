"""Phi-3, Phi-3.5 and Phi-4: Mistral with fused matrices, and RoPE that may be partial or long."""

from baton.models.config import Json, normalize_rope, raw_rope, windowed_layer_types
from baton.models.families import mistral


class Phi3Config(mistral.MistralConfig):
    """The config of Phi-3."""

    checkpoint_renames = ((r"\.[qkv]_proj$", ".qkv_proj"), (r"\.(gate|up)_proj$", ".gate_up_proj"))

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        raw = raw_rope(config)
        if raw.get("rope_type", raw.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
            raw = raw | {"rope_type": "longrope"}
        rope = normalize_rope(config, raw, partial=True)
        return {"rope_parameters": rope, "layer_types": windowed_layer_types(config, rope)}


DEFAULTS = {
    "schema": Phi3Config,
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 32000,
}


build = mistral.build
