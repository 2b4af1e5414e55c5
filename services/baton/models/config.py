"""Reads config.json in its old and new spellings, and refuses what would be computed wrongly."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from baton.models.rope import Rope, Yarn
from baton_proto.errors import StartupError

Json = dict[str, Any]


class ModelConfig(BaseModel):
    """Under transformers' names. A dump of it has the fields that affect the arithmetic."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt = Field(multiple_of=2)
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = Field(1e-6, ge=0)
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    max_position_embeddings: PositiveInt = Field(exclude=True)
    dtype: str | None = Field(None, exclude=True)

    @property
    def context_length(self) -> int:
        rope = self.rope_parameters
        # Qwen's instructions turn YaRN on without raising max_position_embeddings.
        reach = rope.factor * rope.original_max_position_embeddings if type(rope) is Yarn else 0
        return max(self.max_position_embeddings, int(reach))

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) is not a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        return self


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def parse_config(written: Json, defaults: Mapping[str, Any]) -> ModelConfig:
    """`defaults` are the family's, for keys that are absent. A null asks for a derived value."""
    config = _without_nulls({**defaults, **written})
    try:
        _refuse_unsupported(config)
        heads = config["num_attention_heads"]
        derived = {
            "num_key_value_heads": heads,
            "head_dim": config["hidden_size"] // heads if isinstance(heads, int) and heads else 0,
            "dtype": config.get("torch_dtype"),
        }
        return ModelConfig.model_validate(derived | config | {"rope_parameters": _rope(config)})
    except ValidationError as error:
        raise StartupError(f"config.json: {_explain(error)}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise StartupError(f"config.json is malformed: {error!r}") from error


def eos_tokens(folder: Path, defaults: Mapping[str, Any], vocab_size: int) -> tuple[int, ...]:
    """Every id that either file names: chat models often list their end of turn in only one."""
    paths = [folder / "generation_config.json", folder / "config.json"]
    files = [read_json(path) for path in paths if path.is_file()]
    tokens = []
    for content in [file for file in files if "eos_token_id" in file] or [dict(defaults)]:
        named = content.get("eos_token_id")
        if named is not None:
            tokens += named if isinstance(named, list) else [named]
    for token in tokens:
        if not isinstance(token, int) or not 0 <= token < vocab_size:
            raise StartupError(f"eos_token_id {token!r} is not in the vocabulary of {vocab_size}")
    return tuple(dict.fromkeys(tokens))


def _refuse_unsupported(config: Json) -> None:
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed method")
        raise StartupError(f"the checkpoint is quantised ({method}), which is not supported")
    windowed = (
        config.get("use_sliding_window")
        and "sliding_window" in config
        and config.get("max_window_layers", 0) < config["num_hidden_layers"]
    )
    kinds = config.get("layer_types", ["sliding_attention"] if windowed else [])
    if others := sorted(set(kinds) - {"full_attention"}):
        raise StartupError(f"config.json: layers of type {', '.join(others)} are not supported")
    if config.get("rope_interleaved"):
        raise StartupError("config.json: rope_interleaved is not supported")


def _rope(config: Json) -> Json:
    """The new spelling, from either. Where both are there, transformers takes the old."""
    rope = _without_nulls(config.get("rope_scaling") or config.get("rope_parameters") or {})
    partial = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    if partial != 1:
        raise StartupError(f"config.json: a partial_rotary_factor of {partial} is not supported")
    if any(isinstance(value, dict) for value in rope.values()):
        raise StartupError("config.json: rope_parameters for each layer type are not supported")
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", config.get("rope_theta", 10_000))
    original, longest = "original_max_position_embeddings", config["max_position_embeddings"]
    rope[original] = config.get(original) or rope.get(original) or longest
    if rope["rope_type"] == "yarn":
        rope.setdefault("factor", longest / rope[original])
    return rope


def _without_nulls(content: Json) -> Json:
    return {key: value for key, value in content.items() if value is not None}


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if isinstance(problem["input"], dict):
        return f"{key}: {problem['msg']}" if key else problem["msg"]
    return f"{key} is {problem['input']!r}: {problem['msg']}"
