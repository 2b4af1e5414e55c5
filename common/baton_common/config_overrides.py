"""Applies `--json-model-override-args` to the contents of a config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from baton_common.checkpoint import read_json_object

Overrides = Mapping[str, Any] | None

# These keys name a multimodal model as a whole, and its text model has other values for them.
_OUTER_KEYS = ("model_type", "architectures", "text_config")
# transformers 4 and 5 have different names for the RoPE settings. The first wins if both are set.
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# These RoPE settings belong to the model, and stay when another kind of scaling is chosen.
_ROPE_BASE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def read_overridden_config(folder: Path, overrides: Overrides) -> dict[str, Any]:
    """Returns the config.json in `folder`, with the overrides."""
    return apply_overrides(read_json_object(folder / "config.json"), overrides)


def apply_overrides(config: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Returns `config` with each key of `overrides` replaced, as SGLang and vLLM replace it.

    A `text_config` is updated key by key. Only the text model is served, so it also gets the
    overrides of the top level, except for keys that the config has at the top level alone.
    """
    overrides = overrides or {}
    merged = {**config, **overrides} | _merge_rope(config, overrides)
    text, given = config.get("text_config"), overrides.get("text_config", {})
    if isinstance(text, dict) and isinstance(given, dict):
        inherited = {
            key: value
            for key, value in overrides.items()
            if key not in _OUTER_KEYS and (key in text or key not in config)
        }
        merged["text_config"] = apply_overrides(text, inherited | given)
    return merged


def _merge_rope(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the new RoPE settings, under the name that the config has for them.

    A model card's line may use the other name, or omit a `rope_theta` that transformers 5 has
    moved into these settings.
    """
    own_key = next((key for key in _ROPE_KEYS if config.get(key)), None)
    if own_key is None or not isinstance(rope := config[own_key], dict):
        return {}
    given_key = next((key for key in _ROPE_KEYS if key in overrides), None)
    given = overrides[given_key] if given_key else {}
    if not isinstance(given, dict | None):
        return {}  # The config's parser refuses it.
    if any(isinstance(value, dict) for value in rope.values()):  # settings for each layer type
        return {own_key: rope | given} if given_key == own_key and given else {}
    if given is None or given.keys() & {"rope_type", "type"}:
        rope = {key: rope[key] for key in _ROPE_BASE_KEYS if key in rope}
    moved = {key: overrides[key] for key in _ROPE_BASE_KEYS if key in overrides and key in rope}
    cleared = {given_key: None} if given_key else {}
    return cleared | {own_key: rope | moved | (given or {}) or None}
