"""Parses a checkpoint's quantization config into the rules that give each module its format."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import xxhash
from pydantic import ConfigDict, Field

from baton.kernels.quantized import Element
from baton.models.loading.tensors import FLOAT_DTYPES
from baton.models.quantization.awq import parse_awq
from baton.models.quantization.compressed_tensors import (
    parse_compressed_tensors,
    target_pattern,
    weight_groups,
)
from baton.models.quantization.format import CheckpointFormat, QuantizationConfig, StoredModule
from baton.models.quantization.fp4 import MXFP4, NVFP4, parse_mxfp4
from baton.models.quantization.fp8 import (
    FP8_BY_BLOCK,
    FP8_BY_ROW,
    IMPLICITLY_SKIPPED,
    MXFP8,
    Fp8Format,
    parse_fp8,
    skipped_modules,
)
from baton.models.quantization.gptq import parse_gptq
from baton.models.quantization.modelopt import parse_modelopt, parse_quantized_layers
from baton.models.quantization.rules import (
    DeclaredFormat,
    FormatRule,
    name_list,
    parent_pattern,
    refuse,
)

_PARSERS: dict[str, Callable[[Mapping[str, Any]], list[FormatRule]]] = {
    "awq": parse_awq,
    "compressed-tensors": parse_compressed_tensors,
    "fp8": parse_fp8,
    "gptq": parse_gptq,
    "modelopt": parse_modelopt,
    "mxfp4": parse_mxfp4,
}
# Other layouts go by their element.
_NAMES = {NVFP4.layout: "NVFP4", MXFP4.layout: "MXFP4", MXFP8.layout: "MXFP8"}
# Routers, an MTP layer's input projection, and DeepSeek V4's mixing matrices and compressors stay
# in floats although no config needs to list them.
_NEVER_QUANTIZED = re.compile(
    r".*\.(mlp\.gate|router(\.proj)?|shared_expert_gate|eh_proj|fn"
    r"|compressor\.(indexer\.)?(kv|gate)_proj)$"
)


class ModuleFormats(QuantizationConfig):
    """Chooses each module's format by a config's rules. A subclass holds the key of stored KV."""

    model_config = ConfigDict(frozen=True)

    _method: str = ""
    _rules: Sequence[FormatRule] = ()

    @property
    def elements(self) -> Collection[Element]:
        return sorted({each.encoding.layout.element for each in _formats(self._rules)})

    def format_of(self, module: StoredModule) -> CheckpointFormat | None:
        if not module.has_files:
            return self.declared_format(module.checkpoint_names)
        # The files decide, since many configs leave out a module or spell it in another way.
        if (header := module.header("weight")) and header.dtype in FLOAT_DTYPES:
            return None
        declared = self.declared_format(module.checkpoint_names)
        stored = (each.as_stored(module) for each in (declared, *_formats(self._rules)) if each)
        return next(filter(None, stored), declared)

    def declared_format(self, names: Sequence[str]) -> DeclaredFormat | None:
        """Returns the format that the config gives the module with these `checkpoint_names`."""
        if _NEVER_QUANTIZED.match(names[0]):
            return None
        return next((rule.format for rule in self._rules if any(map(rule.matches, names))), None)


class DigestKeyedFormats(ModuleFormats):
    """Formats that go into the key of stored KV as a digest of their config."""

    digest: str

    kv_key_fields: ClassVar[tuple[str, ...]] = ("digest",)


class Fp8KeyedFormats(ModuleFormats):
    """FP8 with only block scales or only channel scales, whose key spells out the config."""

    per_channel: bool = Field(serialization_alias="by_row")
    scale_suffix: str = Field(serialization_alias="suffix")
    targets: tuple[str, ...] = ("",)
    ignored: tuple[str, ...] = ()

    kv_key_fields: ClassVar[tuple[str, ...]] = ("by_row", "suffix", "targets", "ignored")


def parse_quantization_config(config: Mapping[str, Any]) -> ModuleFormats | None:
    """Returns the formats of a raw model config, or None if its weights are not quantized."""
    if not (raw := _declaration(config)):
        return None
    method = str(raw.get("quant_method", "unnamed method"))
    if method not in _PARSERS:
        refuse(method)
    outer = {
        "dtype": config.get("dtype") or config.get("torch_dtype"),
        "expert_dtype": config.get("expert_dtype"),
    }
    rules = _PARSERS[method]({**outer, **raw})
    if method == "fp8" and raw.get("quantized_layers"):  # ModelOpt has requantized these modules
        rules = parse_quantized_layers(raw) + rules
    if not _formats(rules):  # the checkpoint has only the scales of a KV cache
        return None
    declared = json.dumps([raw, outer["expert_dtype"]], sort_keys=True).encode()
    digest = xxhash.xxh3_64_hexdigest(declared)
    formats = _with_fp8_key(raw, rules) or DigestKeyedFormats(digest=digest)
    formats._method, formats._rules = method, rules
    return formats


def describe_quantization(config: QuantizationConfig) -> str:
    """Returns a short phrase for a checkpoint's formats, such as "FP8 and NVFP4 (modelopt)"."""
    assert isinstance(config, ModuleFormats)
    layouts = [each.encoding.layout for each in _formats(config._rules)]
    names = {_NAMES.get(each) or each.element.upper() for each in layouts}
    return f"{' and '.join(sorted(names))} ({config._method})"


def _declaration(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the `quantization_config`, or else what ModelOpt's hf_quant_config.json declares."""
    raw: Mapping[str, Any] = config.get("quantization_config") or {}
    method, in_file = raw.get("quant_method"), config.get("hf_quant_config")
    if method and not str(method).startswith("modelopt"):
        return raw
    for source in (raw, in_file or {}):
        if "quant_algo" in (inner := source.get("quantization", source)):
            return {**inner, "quant_method": "modelopt"}
    return raw or ({"quant_method": "modelopt"} if in_file else {})


def _formats(rules: Sequence[FormatRule]) -> list[DeclaredFormat]:
    return list(dict.fromkeys(rule.format for rule in rules if rule.format))


def _with_fp8_key(raw: Mapping[str, Any], rules: Sequence[FormatRule]) -> Fp8KeyedFormats | None:
    """Returns the key of a config that `Fp8KeyedFormats` covers. Its text must never change."""
    method, formats = raw["quant_method"], _formats(rules)
    if method == "fp8" and formats == [Fp8Format(FP8_BY_BLOCK, "weight_scale_inv")]:
        names = skipped_modules(raw)
        suffixes = [f".*(?:{'|'.join(map(re.escape, names))})$"] if names else []
        ignored = IMPLICITLY_SKIPPED, *map(parent_pattern, names), *suffixes
        return Fp8KeyedFormats(per_channel=False, scale_suffix="_scale_inv", ignored=ignored)
    by_row, by_block = [Fp8Format(FP8_BY_ROW)], [Fp8Format(FP8_BY_BLOCK)]
    if method != "compressed-tensors" or formats not in (by_row, by_block):
        return None
    targets = [name for group in weight_groups(raw) for name in name_list(group["targets"])]
    return Fp8KeyedFormats(
        per_channel=formats == by_row,
        scale_suffix="_scale",
        targets=tuple("" if name == "Linear" else target_pattern(name) for name in targets),
        ignored=tuple(map(target_pattern, name_list(raw.get("ignore")))),
    )
