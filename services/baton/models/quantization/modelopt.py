"""Checkpoints of NVIDIA's ModelOpt, whose `quant_algo` names a format of FP8 or FP4."""

import fnmatch
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from baton.models.quantization.fp4 import MXFP4, NVFP4, Fp4Format
from baton.models.quantization.fp8 import FP8_BY_BLOCK, FP8_BY_ROW, MXFP8, Fp8Format
from baton.models.quantization.rules import (
    LINEAR_MODULES,
    DeclaredFormat,
    FormatRule,
    name_list,
    one_of,
    pattern_rule,
    refuse,
)

_NVFP4, _MXFP4 = Fp4Format(NVFP4, global_scale_name="weight_scale_2"), Fp4Format(MXFP4)
# Algorithms that differ only in how they quantize the activations have the same files.
_FORMATS: dict[str, DeclaredFormat] = {
    "FP8": Fp8Format(FP8_BY_ROW, per_tensor=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Format(FP8_BY_ROW),
    "FP8_PB_WO": Fp8Format(FP8_BY_BLOCK),
    "MXFP8": Fp8Format(MXFP8),
    "NVFP4": _NVFP4.with_fp4_activations(),
    "W4A16_NVFP4": _NVFP4,
    "MXFP4": _MXFP4.with_fp4_activations(),
    **dict.fromkeys(["W4A16_MXFP4", "W4A8_MXFP4_FP8"], _MXFP4),
}


def parse_modelopt(raw: Mapping[str, Any]) -> list[FormatRule]:
    """Parses either config.json's form, or the `quantization` of hf_quant_config.json."""
    if raw.get("quant_algo") == "MIXED_PRECISION":
        return parse_quantized_layers(raw)
    if not raw.get("quant_algo") and (raw.get("kv_cache_quant_algo") or raw.get("kv_cache_scheme")):
        return []
    # ModelOpt leaves the LM head alone unless its recipe says otherwise.
    skipped = name_list(raw.get("exclude_modules", raw.get("ignore", ["lm_head"])))
    return [_wildcard_rule(None, skipped), pattern_rule(_parse_format(raw), [LINEAR_MODULES])]


def parse_quantized_layers(raw: Mapping[str, Any]) -> list[FormatRule]:
    """Parses the list of a `MIXED_PRECISION` checkpoint's modules, each with its algorithm."""
    if not raw.get("quantized_layers"):
        refuse("modelopt", "quant_algo MIXED_PRECISION but no quantized_layers")
    modules = defaultdict(list)
    for name, layer in raw["quantized_layers"].items():
        modules[_parse_format(layer)].append(name)
    return [_wildcard_rule(stored_as, names) for stored_as, names in modules.items()]


def _parse_format(raw: Mapping[str, Any]) -> DeclaredFormat:
    algorithm = str(raw.get("quant_algo"))
    if not (stored_as := _FORMATS.get(algorithm.upper())):
        refuse("modelopt", f"quant_algo {algorithm}")
    if size := stored_as.encoding.layout.group_size:
        one_of("modelopt", raw, "group_size", [size])
    if raw.get("pre_quant_scale"):
        refuse("modelopt", "pre_quant_scale")
    return stored_as


def _wildcard_rule(stored_as: DeclaredFormat | None, names: Sequence[str]) -> FormatRule:
    patterns = [fnmatch.translate(name) for name in names if "*" in name]
    return replace(pattern_rule(stored_as, patterns), names=frozenset(names))
