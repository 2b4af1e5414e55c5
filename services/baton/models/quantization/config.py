"""Parses config.json's `quantization_config`, and rejects all but the supported FP8 schemes."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from pydantic import ConfigDict, Field

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.quantized import Element
from baton.models.quantization.format import QuantizationConfig, StoredModule
from baton.models.quantization.fp8 import FP8_BY_BLOCK, FP8_BY_ROW, FP8_DTYPE, Fp8Format
from baton_common.errors import StartupError

_BLOCK_SHAPE = [FP8_BLOCK_SIZE, FP8_BLOCK_SIZE]
# These modules are not `nn.Linear` in transformers, so no config lists them as exceptions.
_NEVER_QUANTIZED = r".*\.(embed_tokens|mlp\.gate|fn)$"
# DeepSeek's checkpoints leave these unquantized without listing them, and GLM's list them under
# another name.
_IMPLICITLY_IGNORED = r"lm_head$|.*\.weights_proj$"


class Fp8Config(QuantizationConfig):
    """Describes which modules of a checkpoint are FP8, and how their scales are stored.

    `targets` and `ignored` are regular expressions that match the start of a module's name.
    """

    model_config = ConfigDict(frozen=True)

    # True for one scale per output channel, and False for one per block of 128 x 128.
    per_channel: bool = Field(serialization_alias="by_row")
    scale_suffix: str = Field(serialization_alias="suffix")  # appended to a matrix's tensor name
    targets: tuple[str, ...] = ("",)
    ignored: tuple[str, ...] = ()

    kv_key_fields: ClassVar[tuple[str, ...]] = ("by_row", "suffix", "targets", "ignored")

    @property
    def elements(self) -> Collection[Element]:
        return ("fp8",)

    def format_of(self, module: StoredModule) -> Fp8Format | None:
        if module.has_files:  # the tensor's own dtype decides
            is_fp8 = (header := module.header("weight")) and header.dtype == FP8_DTYPE
        else:
            is_fp8 = self.is_quantized(module.checkpoint_names)
        encoding = FP8_BY_ROW if self.per_channel else FP8_BY_BLOCK
        return Fp8Format(encoding, f"weight{self.scale_suffix}") if is_fp8 else None

    @lru_cache(maxsize=4096)  # noqa: B019 (a process has few configs, and a match takes 1 ms)
    def is_quantized(self, names: tuple[str, ...]) -> bool:
        """Whether config.json says that the module with these `checkpoint_names` is FP8."""
        wanted = _compile_alternatives(self.targets)
        unwanted = _compile_alternatives((_NEVER_QUANTIZED, *self.ignored))
        return any(map(wanted.match, names)) and not any(map(unwanted.match, names))


def parse_quantization_config(config: dict[str, Any]) -> Fp8Config | None:
    """Returns the FP8 scheme of a raw model config, or None if its weights are not quantized."""
    raw = config.get("quantization_config")
    # compressed-tensors is also used for checkpoints that have KV scales and unquantized weights.
    if not raw or (raw.get("kv_cache_scheme") and not raw.get("config_groups")):
        return None
    method = raw.get("quant_method", "unnamed method")
    if method == "fp8":
        quant_config = _parse_fp8({"expert_dtype": config.get("expert_dtype")} | raw)
    elif method == "compressed-tensors":
        quant_config = _parse_compressed_tensors(raw)
    else:
        _refuse(method)
    # Compile the patterns alone and then together, since duplicate group names fail only together.
    lists = quant_config.targets, quant_config.ignored
    for patterns in (*((pattern,) for each in lists for pattern in each), *lists):
        try:
            _compile_alternatives(patterns)
        except re.error as error:
            raise StartupError(
                f"config.json: quantization_config has a bad pattern, {'|'.join(patterns)!r}: "
                f"{error}"
            ) from error
    return quant_config


def _parse_fp8(raw: dict[str, Any]) -> Fp8Config:
    if raw.get("weight_block_size") != _BLOCK_SHAPE:
        _refuse("fp8", f"weight_block_size {raw.get('weight_block_size')}")
    for key, supported in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if raw.get(key) not in (None, supported):
            _refuse("fp8", f"{key} {raw[key]}")
    if raw.get("scale_fmt") not in (None, "float", "ue8m0"):
        _refuse("fp8", f"scale_fmt {raw['scale_fmt']}")
    listed = _name_list(raw.get("modules_to_not_convert") or raw.get("ignored_layers"))
    # transformers reads an entry as a pattern for a module or its parent, or as a name's suffix.
    parents = [rf"(?:{name})(?:(?<=\.)|\.|$)" for name in listed]
    ends = [f".*(?:{'|'.join(map(re.escape, listed))})$"] if listed else []
    ignored = _IMPLICITLY_IGNORED, *parents, *ends
    return Fp8Config(per_channel=False, scale_suffix="_scale_inv", ignored=ignored)


def _parse_compressed_tensors(raw: dict[str, Any]) -> Fp8Config:
    def refuse(what: str) -> NoReturn:
        _refuse("compressed-tensors", what)

    groups = [each for each in (raw.get("config_groups") or {}).values() if each.get("weights")]
    for group in groups:
        weights, stored = group["weights"], group.get("format") or raw.get("format")
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        strategy = weights.get("strategy")
        if kind != "float8" or stored not in ("float-quantized", "naive-quantized"):
            refuse(f"{kind} weights in the format {stored}")
        if strategy == "block" and weights.get("block_structure") != _BLOCK_SHAPE:
            refuse(f"block_structure {weights.get('block_structure')}")
        if strategy not in ("channel", "block"):
            refuse(f"the strategy {strategy}")
        if not weights.get("symmetric", True):
            refuse("zero points")
    if (sparse := (raw.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"the sparse format {sparse}")
    if raw.get("transform_config"):
        refuse("a transform_config")
    strategies = {group["weights"]["strategy"] for group in groups}
    if len(strategies) != 1:
        refuse("several strategies" if groups else "no group of weights")
    targets = [name for group in groups for name in _name_list(group["targets"])]
    return Fp8Config(
        per_channel=strategies == {"channel"},
        scale_suffix="_scale",
        targets=tuple("" if name == "Linear" else _to_regex(name) for name in targets),
        ignored=tuple(map(_to_regex, _name_list(raw.get("ignore")))),
    )


def _to_regex(name: str) -> str:
    """Converts a compressed-tensors target, which is an exact name or `re:PATTERN`."""
    return name.removeprefix("re:") if name.startswith("re:") else f"{re.escape(name)}$"


def _name_list(listed: object) -> list[str]:
    listed = listed or []
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise StartupError(f"config.json: quantization_config has {listed!r} for a list of names")
    return listed


@lru_cache(maxsize=8)
def _compile_alternatives(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")


def _refuse(method: str, detail: str = "") -> NoReturn:
    raise StartupError(
        f"the checkpoint is quantized ({method}){detail and f' with {detail}'}, which is not "
        "supported. Use an unquantized checkpoint or an FP8 (e4m3) one: fp8 with 128 x 128 block "
        "scales, or compressed-tensors with 128 x 128 block scales or per-channel scales"
    )
