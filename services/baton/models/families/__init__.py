"""Model families. Each module here is named for a `model_type`, and implements `ModelFamily`.

A multimodal type is served by the module `<type>_text`. If its text model has a type of its own, it
has a module with only `TEXT_MODEL_TYPES`: the types that it may hold, with the default first.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any, Protocol, cast

from baton.models.config import Json, ModelConfig, text_config
from baton.models.layers.decoder import DecoderModel
from baton.models.layers.mtp import MtpSpec
from baton.models.loading.weights import Weights
from baton_common.errors import StartupError


class ModelFamily(Protocol):
    """The attributes that a family's module must define.

    If its checkpoints can have an MTP layer, it also defines `find_mtp(config, raw)`, which returns
    an `MtpSpec` or None. `raw` is the text model's part of config.json.
    """

    # transformers' default values for the keys that config.json may omit. A family that subclasses
    # `ModelConfig` puts that class under the key "schema".
    DEFAULTS: Mapping[str, Any]

    def build(self, config: Any, weights: Weights) -> DecoderModel:
        """Builds the model. `config` comes from `parse_config` with this family's `DEFAULTS`."""


def find_family(config: Json) -> ModelFamily:
    """Imports the family for the contents of a config.json.

    For a multimodal checkpoint, that is the family of its text model.
    """
    known = sorted(module.name for module in pkgutil.iter_modules(__path__))
    model_type, architectures = config.get("model_type"), config.get("architectures")
    suffixes = ["ForCausalLM"]
    if "text_config" in config and f"{model_type}_text" in known:
        model_type = f"{model_type}_text"
        suffixes.append("ForConditionalGeneration")
    if model_type not in known:
        raise StartupError(
            f"model_type {model_type!r} (architectures {architectures}) is not supported; "
            f"the supported types are: {', '.join(known)}"
        )
    family = importlib.import_module(f"{__name__}.{model_type}")
    if text_types := getattr(family, "TEXT_MODEL_TYPES", ()):
        text = config.get("text_config")
        text_type = (text.get("model_type") if isinstance(text, dict) else None) or text_types[0]
        if text_type not in text_types:
            raise StartupError(
                f"text_config.model_type {text_type!r} is not supported in a {model_type}; "
                f"the supported types are: {', '.join(text_types)}"
            )
        family = importlib.import_module(f"{__name__}.{text_type}")
        suffixes.append("ForConditionalGeneration")
    if architectures and not any(suffix in str(architectures) for suffix in suffixes):
        raise StartupError(f"the architecture {architectures} is not a causal language model")
    return cast(ModelFamily, family)


def find_mtp(raw_config: Json, config: ModelConfig) -> MtpSpec | None:
    """Returns the MTP layer that a config.json declares, if the model's family can build it."""
    find = getattr(find_family(raw_config), "find_mtp", None)
    return find(config, text_config(raw_config)) if find else None
