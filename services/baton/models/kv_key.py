"""Serializes the config fields that go into the storage key of a model's KV.

Users' KV stores outlive releases, so the serialized text may change only when a model's KV does.
"""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json

# A field is left out of the key while it has the value given here. List each new field with the
# value that keeps the previous behavior, so that existing keys do not change.
_OMITTED = {
    "layer_types": (),
    "sliding_window": None,
    "kv_format": "",
    "quantisation": None,
    "dense_layers": None,
    "online_quantization": "",
    "partial_rotary_factor": 1,
    "attn_output_gate": True,
    "output_gate_type": "silu",
    "latent_norm_eps": 1e-6,
    "layer_names": (),
    "indexer_format": "",
}
# Fields that need not be listed. The storage key includes the dtype that the worker really uses.
_NOT_IN_KEY = "max_position_embeddings", "dtype"


class KeyedConfig(BaseModel):
    """A config, or a nested part of one, whose `kv_key_fields` go into the storage key of KV.

    The names and the order in `kv_key_fields` are part of the stored format. To rename a field,
    give it the listed name as its `serialization_alias`.
    """

    # Validation converts defaults too, so that a float field's default of 1 is serialized as 1.0.
    model_config = ConfigDict(validate_default=True)

    kv_key_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: object) -> None:
        """Rejects an unlisted field, which would let two different models share stored KV."""
        if unlisted := _attribute_names(cls).keys() - {*cls.kv_key_fields, *_NOT_IN_KEY}:
            raise TypeError(f"add {', '.join(sorted(unlisted))} to {cls.__name__}.kv_key_fields")


def kv_key_json(config: KeyedConfig) -> str:
    """Returns the config's `kv_key_fields` and their values as compact JSON."""
    return to_json(_key_values(config), inf_nan_mode="null").decode()


def _key_values(config: KeyedConfig) -> dict[str, object]:
    attributes = _attribute_names(type(config))
    values = ((name, getattr(config, attributes[name])) for name in config.kv_key_fields)
    return {
        name: _key_values(value) if isinstance(value, KeyedConfig) else value
        for name, value in values
        if (name, value) not in _OMITTED.items()
    }


def _attribute_names(model: type[KeyedConfig]) -> dict[str, str]:
    """Maps each field's name in the key to its attribute name."""
    return {field.serialization_alias or name: name for name, field in model.model_fields.items()}
