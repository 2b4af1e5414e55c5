"""`ModelConfig`, and the parser of config.json, which rejects unsupported options."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import (
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from baton.cache.indexer_format import HEAD_DIMS
from baton.cache.spec import FullAttentionSpec, SlidingWindowSpec
from baton.kernels.params import Activation, CacheLayer, GluParams
from baton.models.kv_groups import KVGroupSpec
from baton.models.kv_key import KeyedConfig
from baton.models.layers.rope import LongRope, RopeConfig, YarnRope, yarn_mscale
from baton.models.quantization.config import parse_quantization_config
from baton.models.quantization.format import QuantizationConfig
from baton_common.errors import StartupError

Json = dict[str, Any]

# The values of transformers' `layer_types`.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"
_MAX_LAYERS = 4096  # checked first, since per-layer lists are built before validation
_AWQ_AND_GPTQ_FILES = "quantize_config.json", "quant_config.json"
# Like `ModelConfig.fixed_keys`, for every family and for every RoPE's parameters.
_FIXED_KEYS = {"rope_interleaved": False, "is_causal": True}
_FIXED_ROPE_KEYS = {
    "extrapolation_factor": 1,
    "llama_4_scaling_beta": 0,
    "short_mscale": None,
    "long_mscale": None,
}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "sigmoid": "sigmoid",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
}


@dataclass(frozen=True)
class ShardedDims:
    """The dimensions that tensor parallelism shards. The dicts' keys appear in error messages."""

    heads: dict[str, int]  # head counts that the TP size must divide
    replicable_heads: dict[str, int]  # head counts that may instead divide the TP size
    mlp_widths: Sequence[int]  # every rank must get a part of each width that is not 0


class ModelConfig(KeyedConfig):
    """The config of a Llama-like decoder, under transformers' field names.

    A family with further fields subclasses this. Every field that affects the model's KV must be
    listed in `kv_key_fields`.
    """

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    supported_layer_types: ClassVar[Sequence[str]] = (FULL_ATTENTION,)
    norm_offset: ClassVar[float] = 0  # added to norm weights, for families that store `weight - 1`
    # Regular expressions and replacements that map a checkpoint's tensor names to the layers'.
    tensor_renames: ClassVar[Sequence[tuple[str, str]]] = ()
    # The reverse for linear modules, so that a `quantization_config`'s lists apply without files.
    checkpoint_renames: ClassVar[Sequence[tuple[str, str]]] = ()
    # Keys that would change the arithmetic, each with the only value that the family implements.
    fixed_keys: ClassVar[Mapping[str, object]] = {}

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    hidden_act: str = "silu"
    rms_norm_eps: float = Field(1e-6, ge=0)
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig
    # `layer_types` and `sliding_window` are unset if every layer has full attention.
    layer_types: tuple[str, ...] = ()
    sliding_window: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    dtype: str | None = None
    quant_config: QuantizationConfig | None = Field(None, serialization_alias="quantisation")
    # In the config of an MTP layer, the module of each layer. See `layer_name`.
    layer_names: tuple[str, ...] = ()

    # The last four fields come from the worker's settings. They are part of the config because
    # they change the KV that the model computes, and therefore the key under which it is stored.
    kv_format: str = ""  # `--kv-cache-dtype`, or empty if the KV cache is not quantized
    # When HiSparse makes a dense model sparse, the number of full-attention layers that stay dense.
    dense_layers: int | None = None
    online_quantization: str = ""  # `--quantization`, or empty if the weights load as they are
    indexer_format: str = ""  # `--indexer-cache-dtype`, or empty if the keys are not quantized

    kv_key_fields: ClassVar[tuple[str, ...]] = (
        *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
        *("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act"),
        *("rms_norm_eps", "attention_bias", "mlp_bias", "tie_word_embeddings"),
        *("rope_parameters", "layer_types", "sliding_window", "kv_format", "quantisation"),
        *("dense_layers", "online_quantization", "layer_names", "indexer_format"),
    )

    @classmethod
    def normalize_config(cls, config: Json) -> Json:
        """Returns the fields to add to a raw config, derived from legacy keys and other fields."""
        return {"rope_parameters": normalize_rope(config)}

    def declared_kv_groups(self) -> list[KVGroupSpec]:
        """Returns the family's KV cache groups, including those that no layer uses."""
        shape = self.num_key_value_heads, self.head_dim
        full, sliding = map(self.layers_of_type, (FULL_ATTENTION, SLIDING_ATTENTION))
        window = SlidingWindowSpec(self.sliding_window or 1)
        return [
            KVGroupSpec("full", FullAttentionSpec(), full, *shape, is_kv=True),
            KVGroupSpec("window", window, sliding, *shape, is_kv=True),
        ]

    def kv_group_specs(self) -> list[KVGroupSpec]:
        """Returns the groups that get a pool, in pool order: the full-attention ones first."""
        parts = (spec.split_after(self.dense_layers) for spec in self.declared_kv_groups())
        used = [spec for specs in parts for spec in specs if spec.layers]
        return sorted(used, key=lambda spec: spec.cache_spec.lookback is not None)

    def sharded_dims(self) -> ShardedDims:
        heads = {"attention heads": self.num_attention_heads}
        return ShardedDims(heads, {"KV heads": self.num_key_value_heads}, self.mlp_widths())

    def mlp_widths(self) -> Sequence[int]:
        return [self.intermediate_size]

    def layer_name(self, layer: int) -> str:
        """Returns the module under which the checkpoint has a layer's tensors."""
        return self.layer_names[layer] if self.layer_names else f"model.layers.{layer}"

    def layers_of_type(self, kind: str) -> list[int]:
        kinds = self.layer_types or [FULL_ATTENTION] * self.num_hidden_layers
        return [layer for layer, each in enumerate(kinds) if each == kind]

    def cache_layer(self, group_name: str, layer: int) -> CacheLayer:
        """Returns the pool of the named group that holds a layer, and the layer's index in it."""
        specs = self.kv_group_specs()
        kv_group = [spec.name == group_name and layer in spec.layers for spec in specs].index(True)
        return CacheLayer(kv_group, specs[kv_group].layers.index(layer))

    @property
    def indexer_head_dim(self) -> int | None:
        """The width of the keys of the model's sparse-attention indexers, if it has any."""
        return next((spec.width for spec in self.kv_group_specs() if spec.is_indexer), None)

    @property
    def glu(self) -> GluParams:
        return GluParams(_ACTIVATIONS[self.hidden_act])

    @property
    def num_residual_streams(self) -> int:
        """The number of hidden states in the residual stream. Hyper-connections have several."""
        return 1

    @property
    def residual_scale(self) -> float:
        """The factor by which the family scales each block's output before the residual addition.

        Baton stores the residual stream divided by this factor, so that no block has to multiply by
        it. Only the embedding and the norms' epsilon are adjusted.
        """
        return 1

    @property
    def context_length(self) -> int:
        rope = self.rope_parameters
        # Qwen's model cards enable YaRN without raising max_position_embeddings.
        yarn = rope.factor * rope.original_max_position_embeddings if type(rope) is YarnRope else 0
        return max(self.max_position_embeddings, int(yarn))

    @field_validator("hidden_act")
    @classmethod
    def _check_activation(cls, name: str) -> str:
        if name not in _ACTIVATIONS:
            raise ValueError(f"the supported activations are {', '.join(_ACTIVATIONS)}")
        return name

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        require_multiple(self, "num_attention_heads", "num_key_value_heads")
        rope = self.rope_parameters
        if (rotary_dim := rope.rotary_dim(self.head_dim)) > self.head_dim:
            raise ValueError(f"head_dim is {self.head_dim}, but RoPE needs an even number")
        pairs = rotary_dim // 2
        if type(rope) is LongRope and {len(rope.short_factor), len(rope.long_factor)} != {pairs}:
            raise ValueError(f"longrope's short_factor and long_factor must have {pairs} values")
        if others := sorted(set(self.layer_types) - set(self.supported_layer_types)):
            raise ValueError(f"layers of type {', '.join(others)} are not supported")
        if SLIDING_ATTENTION in self.layer_types and not self.sliding_window:
            raise ValueError(f"layers of type {SLIDING_ATTENTION} need a sliding_window")
        for key, kinds in self:
            if key.endswith("_types") and kinds and len(kinds) != self.num_hidden_layers:
                raise ValueError(f"{key} names {len(kinds)} of {self.num_hidden_layers} layers")
        return self


def require_multiple(config: ModelConfig, key: str, factor: str) -> None:
    """Raises a `ValueError` unless the config's field `key` is a multiple of its field `factor`."""
    value, divisor = getattr(config, key), getattr(config, factor)
    if value % divisor:
        raise ValueError(f"{key} ({value}) is not a multiple of {factor} ({divisor})")


def read_json(path: Path) -> Json:
    """Reads one of a checkpoint's JSON files, which must hold an object."""
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_float)
    except (OSError, TypeError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def read_model_config(folder: Path) -> Json:
    """Reads config.json, together with what other files declare of the weights' quantization.

    ModelOpt's hf_quant_config.json is added as `hf_quant_config`. Another tool's declaration
    becomes the `quantization_config` if there is none.
    """
    config = read_json(folder / "config.json")
    if (modelopt := folder / "hf_quant_config.json").is_file():
        return config | {"hf_quant_config": read_json(modelopt)}
    parts = config, config.get("text_config")
    if any(isinstance(part, dict) and part.get("quantization_config") for part in parts):
        return config
    # Early releases of compressed-tensors wrote `compression_config`.
    declared = config.get("compression_config") or _read_awq_or_gptq_config(folder)
    return config | {"quantization_config": declared} if declared else config


def _read_awq_or_gptq_config(folder: Path) -> Json | None:
    """Reads AutoGPTQ's or AutoAWQ's own file. Only its keys may tell which method it is for."""
    for path in filter(Path.is_file, (folder / name for name in _AWQ_AND_GPTQ_FILES)):
        raw = read_json(path)
        if raw.get("quant_method"):
            return raw
        if raw.keys() & {"w_bit", "zero_point"}:
            return raw | {"quant_method": "awq"}
        if "bits" in raw:
            return raw | {"quant_method": "gptq"}
    return None


def parse_config(
    raw: Json,
    defaults: Mapping[str, Any],
    kv_cache_dtype: str = "auto",
    *,
    context_length: int | None = None,
) -> ModelConfig:
    """Validates the contents of config.json, and returns the family's `ModelConfig`.

    `defaults` is the family's `DEFAULTS`, which fill in absent keys. A key that is null does not
    get its default; its value is derived from other keys, as in transformers. `context_length` is
    the worker's setting, by which LongRoPE chooses its factors.
    """
    schema: type[ModelConfig] = defaults.get("schema", ModelConfig)
    try:
        config = _without_nulls({**defaults, **text_config(raw)})
        config["kv_format"] = "" if kv_cache_dtype == "auto" else kv_cache_dtype
        config["dense_layers"] = None
        config["online_quantization"] = config["indexer_format"] = ""
        config["context_length"], config["layer_names"] = context_length, ()
        config["quant_config"] = parse_quantization_config(config)
        _check_fixed_keys(config, {**_FIXED_KEYS, **schema.fixed_keys})
        if type(layers := config["num_hidden_layers"]) is not int or not 0 < layers <= _MAX_LAYERS:
            raise StartupError(f"config.json: num_hidden_layers is {layers!r}, which is not valid")
        config |= schema.normalize_config(config)
        kinds = set(config.get("layer_types", ()))
        if kinds == {FULL_ATTENTION}:
            del config["layer_types"]
        if kinds <= {FULL_ATTENTION, LINEAR_ATTENTION}:
            config["sliding_window"] = None
        heads = config["num_attention_heads"]
        derived = {
            "num_key_value_heads": heads,
            "head_dim": config["hidden_size"] // heads if isinstance(heads, int) and heads else 0,
            "dtype": config.get("torch_dtype"),
        }
        return schema.model_validate(derived | config)
    except ValidationError as error:
        raise StartupError(f"config.json: {_error_message(error)}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"config.json is malformed: {error!r}") from error


def with_quantization(config: ModelConfig, quantization: str | None, flag: str) -> ModelConfig:
    """Applies a flag's quantization, which changes nothing if it is the checkpoint's own format."""
    if not config.quant_config:
        return config.model_copy(update={"online_quantization": quantization or ""})
    if quantization and quantization not in (elements := config.quant_config.elements):
        raise StartupError(
            f"{flag} {quantization} needs an unquantized checkpoint, and this one is "
            f"quantized already ({' and '.join(sorted(elements))}): leave the flag out"
        )
    return config


def with_indexer_format(config: ModelConfig, indexer_cache_dtype: str) -> ModelConfig:
    """Applies `--indexer-cache-dtype`."""
    if indexer_cache_dtype == "auto":
        return config
    flag = f"--indexer-cache-dtype {indexer_cache_dtype}"
    if config.indexer_head_dim is None:
        raise StartupError(
            f"{flag} needs a model with a sparse-attention indexer, such as DeepSeek V3.2, V4 or "
            f"GLM-5, and this {config.model_type} has none. Leave the flag out"
        )
    if config.indexer_head_dim not in HEAD_DIMS:
        raise StartupError(
            f"{flag} needs an index_head_dim of {' or '.join(map(str, HEAD_DIMS))}, and this "
            f"model's is {config.indexer_head_dim}. Leave the flag out"
        )
    return config.model_copy(update={"indexer_format": indexer_cache_dtype})


def raw_rope(config: Json) -> Json:
    """Returns a raw config's RoPE settings. `rope_scaling` wins, as it does in transformers."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def normalize_rope(config: Json, raw: Json | None = None, *, partial: bool = False) -> Json:
    """Converts RoPE settings to the `rope_parameters` format, with the defaults filled in.

    `raw` defaults to the config's own settings. `partial` says whether the family supports a
    `partial_rotary_factor` other than 1.
    """
    rope = _without_nulls(raw_rope(config) if raw is None else raw)
    _check_fixed_keys(rope, _FIXED_ROPE_KEYS)
    fraction = rope.setdefault("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    if fraction != 1 and not partial:
        raise StartupError(f"config.json: a partial_rotary_factor of {fraction} is not supported")
    if any(isinstance(value, dict) for value in rope.values()):
        raise StartupError("config.json: rope_parameters for each layer type are not supported")
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", config.get("rope_theta", 10_000))
    original, longest = "original_max_position_embeddings", config["max_position_embeddings"]
    rope[original] = config.get(original) or rope.get(original) or longest
    if rope["rope_type"] in ("yarn", "longrope"):
        rope.setdefault("factor", longest / rope[original])
    if rope["rope_type"] == "yarn" and rope.get("attn_factor", 1) != 1:  # vLLM's and SGLang's key
        rope.setdefault("attention_factor", rope["attn_factor"] * yarn_mscale(rope["factor"]))
    if rope["rope_type"] == "longrope":
        rope["use_long_factor"] = (config.get("context_length") or longest) > rope[original]
    return rope


def periodic_layer_types(period: int, config: Json, others: str) -> list[str]:
    """Returns `layer_types` with full attention in every `period`-th layer, else `others`."""
    return [
        others if (layer + 1) % period else FULL_ATTENTION
        for layer in range(config["num_hidden_layers"])
    ]


def windowed_layer_types(config: Json, rope: Json) -> list[str]:
    """Returns `layer_types` for a family whose `sliding_window` applies to every layer by default.

    A window that no sequence can outgrow is full attention, whose KV is cheaper to keep and reuse.
    """
    window = config.get("sliding_window")
    is_unreached = window and window >= config["max_position_embeddings"]
    is_full = not window or (is_unreached and rope["rope_type"] != "yarn")  # YaRN extends it
    kind = FULL_ATTENTION if is_full else SLIDING_ATTENTION
    return config.get("layer_types") or [kind] * config["num_hidden_layers"]


def text_config(raw: Json) -> Json:
    """Returns a multimodal config's text part, with the outer keys that apply to all parts."""
    if "text_config" not in raw:
        return raw
    text = raw["text_config"] or {}
    keys = "dtype", "torch_dtype", "quantization_config", "hf_quant_config", "tie_word_embeddings"
    outer = {key: raw[key] for key in keys if raw.get(key)}
    return {"model_type": f"{raw['model_type']}_text", **text, **outer}


def _check_fixed_keys(config: Json, fixed: Mapping[str, object]) -> None:
    for key, supported in fixed.items():
        if (value := config.get(key, supported)) != supported:
            raise StartupError(
                f"config.json: {key} is not supported with the value {json.dumps(value)}; "
                f"Baton implements only {json.dumps(supported)} for this model"
            )


def _decode_float(content: Json) -> Any:
    """Decodes `{"__float__": "Infinity"}`, which is how transformers writes an infinity."""
    return float(content["__float__"]) if content.keys() == {"__float__"} else content


def _without_nulls(content: Json) -> Json:
    return {key: value for key, value in content.items() if value is not None}


def _error_message(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if isinstance(problem["input"], dict):
        return f"{key}: {message}" if key else message
    return f"{key} is {problem['input']!r}: {message}"
