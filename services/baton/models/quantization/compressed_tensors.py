"""Checkpoints of compressed-tensors (llm-compressor), with integer, FP8 or FP4 weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.quantized import WeightLayout
from baton.models.loading.tensors import FLOAT_DTYPES
from baton.models.quantization.format import StoredModule, StoredSlice, WeightEncoding
from baton.models.quantization.fp4 import MXFP4, NVFP4, Fp4Format
from baton.models.quantization.fp8 import FP8_BLOCK_SHAPE, MXFP8, Fp8Format
from baton.models.quantization.rules import (
    LINEAR_MODULES,
    DeclaredFormat,
    FormatRule,
    name_list,
    one_of,
    parse_group_size,
    pattern_rule,
    refuse,
)
from baton.models.quantization.scales import ScaleGrid, with_stored_scale_dtype
from baton.models.quantization.words import (
    WORD_DTYPES,
    integer_encoding,
    num_words,
    require_ordered_groups,
    unpack_words,
    word_bytes,
    word_range,
)

_METHOD = "compressed-tensors"
_ZEROS = "weight_zero_point"
_INTEGER_FORMATS = "pack-quantized", "int-quantized", "naive-quantized"
_CLASS_PATTERNS = {"Linear": LINEAR_MODULES, "Embedding": ".*embed_tokens"}
# The formats that fix the size of a group, by the kind of weights and the config's `format`.
_FIXED_FORMATS: dict[tuple[str, str], DeclaredFormat] = {
    ("float8", "mxfp8-quantized"): Fp8Format(MXFP8),
    ("float4", "mxfp4-pack-quantized"): Fp4Format(MXFP4, "weight_packed"),
    ("float4", "nvfp4-pack-quantized"): Fp4Format(
        NVFP4, "weight_packed", global_scale_name="weight_global_scale", global_scale_divides=True
    ),
}


@dataclass(frozen=True)
class CompressedIntFormat:
    """Integer codes: unsigned in the words of `weight_packed`, or signed in an int8 `weight`."""

    encoding: WeightEncoding
    is_packed: bool
    stored_rows: int | None  # see `ScaleGrid`
    scale_name: str = "weight_scale"

    def as_stored(self, module: StoredModule) -> Self | None:
        header = module.header("weight_packed" if self.is_packed else "weight")
        if not header or header.dtype != ("I32" if self.is_packed else "I8"):
            return None
        encoding = with_stored_scale_dtype(self.encoding, module, self.scale_name)
        if module.header(_ZEROS):  # the library applies them whatever the config says
            encoding = replace(encoding, layout=replace(encoding.layout, has_zeros=True))
        return replace(self, encoding=encoding)

    def check(self, module: StoredModule) -> None:
        (outputs, groups), bits = self.encoding.scale_shape(module.shape), self.encoding.layout.bits
        if self.is_packed:
            module.check("weight_packed", (outputs, num_words(module.shape[1], bits)), WORD_DTYPES)
        else:
            module.check("weight", module.shape, ["I8"])
        self._grid.check(module, self.scale_name, FLOAT_DTYPES)
        if not self.encoding.layout.has_zeros:
            return
        if self._has_packed_zeros(module):
            module.check(_ZEROS, (num_words(outputs, bits), groups), WORD_DTYPES)
        else:
            self._grid.check(module, _ZEROS, ["I8"])

    def read(self, module: StoredModule, rows: range, columns: range) -> StoredSlice:
        require_ordered_groups(module, "weight_g_idx", self.encoding)
        if self.is_packed:
            words = word_range(columns, self.encoding.layout.bits)
            codes = word_bytes(module.read("weight_packed", rows, words))
        else:
            codes = self._unsigned(module.read("weight", rows, columns))
        scales = self._grid.read_scales(module, self.scale_name, rows, columns)
        zeros = self._read_zeros(module, rows, columns) if self.encoding.layout.has_zeros else None
        return StoredSlice(codes, scales, zeros)

    def _read_zeros(self, module: StoredModule, rows: range, columns: range) -> Tensor:
        if not self._has_packed_zeros(module):
            return self._unsigned(self._grid.read(module, _ZEROS, rows, columns))
        bits = self.encoding.layout.bits
        _, groups = self.encoding.scale_slice(module.shape, rows, columns)
        words = module.read(_ZEROS, word_range(rows, bits), groups)  # packed along the outputs
        return unpack_words(words.T, bits).T[: len(rows)].contiguous()

    def _has_packed_zeros(self, module: StoredModule) -> bool:
        """Early releases of the library packed the codes, but left the zero points in int8."""
        header = module.header(_ZEROS)
        return self.is_packed and self.stored_rows == 1 and not (header and header.dtype == "I8")

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + (1 << (self.encoding.layout.bits - 1))

    @property
    def _grid(self) -> ScaleGrid:
        return ScaleGrid(self.encoding, self.stored_rows)


def parse_compressed_tensors(raw: Mapping[str, Any]) -> list[FormatRule]:
    one_of(_METHOD, raw.get("sparsity_config") or {}, "format", ["dense"])
    if raw.get("transform_config"):
        refuse(_METHOD, "a transform_config")
    formats: dict[str, DeclaredFormat] = {}  # by target
    for group in weight_groups(raw):
        formats |= dict.fromkeys(name_list(group["targets"]), _parse_format(group, raw))
    if not formats and not raw.get("kv_cache_scheme"):
        refuse(_METHOD, "no group of weights")
    rules = [pattern_rule(None, map(target_pattern, name_list(raw.get("ignore"))))]
    # The library prefers a module's exact name to a pattern, and a pattern to its class.
    for stored_as in dict.fromkeys(formats.values()):
        names = frozenset(target for target in formats if formats[target] == stored_as)
        rules.append(FormatRule(stored_as, names=names))
    for target in sorted(formats):
        if target.startswith("re:"):
            rules.append(pattern_rule(formats[target], [target_pattern(target)]))
    classes = [name for name in _CLASS_PATTERNS if name in formats]
    return rules + [pattern_rule(formats[name], [_CLASS_PATTERNS[name]]) for name in classes]


def weight_groups(raw: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the config groups that quantize weights. Others cover only activations."""
    return [group for group in (raw.get("config_groups") or {}).values() if group.get("weights")]


def target_pattern(name: str) -> str:
    """Converts a target, which is an exact name or `re:PATTERN`, to a regular expression."""
    return name.removeprefix("re:") if name.startswith("re:") else f"{re.escape(name)}$"


def _parse_format(group: Mapping[str, Any], raw: Mapping[str, Any]) -> DeclaredFormat:
    weights, stored = group["weights"], str(group.get("format") or raw.get("format"))
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    is_symmetric = one_of(_METHOD, weights, "symmetric", [True, False])
    if kind.startswith("float") and not is_symmetric:
        refuse(_METHOD, f"zero points for {kind} weights")
    one_of(_METHOD, weights, "actorder", [False, "weight", "static"])  # these keep the groups
    if fixed := _FIXED_FORMATS.get((kind, stored)):
        one_of(_METHOD, weights, "group_size", [fixed.encoding.layout.group_size])
        input_bits = (group.get("input_activations") or {}).get("num_bits")
        if isinstance(fixed, Fp4Format) and input_bits == 4:
            return fixed.with_fp4_activations()
        return fixed
    stored_rows, group_size = _parse_strategy(weights)
    if kind == "float8" and stored in ("float-quantized", "naive-quantized"):
        encoding = WeightEncoding(WeightLayout("fp8", group_size), stored_rows or 1)
        return Fp8Format(encoding, per_tensor=stored_rows is None)
    if kind not in ("int4", "int8") or stored not in _INTEGER_FORMATS:
        refuse(_METHOD, f"{kind} weights in the format {stored}")
    is_packed = stored == "pack-quantized"
    bits = 4 if kind == "int4" and is_packed else 8  # codes that are not packed take a byte each
    scale_dtype = torch.float32 if raw.get("dtype") == "float32" else torch.bfloat16  # the model's
    encoding = integer_encoding(bits, group_size, scale_dtype, has_zeros=not is_symmetric)
    return CompressedIntFormat(encoding, is_packed, stored_rows)


def _parse_strategy(weights: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Returns the numbers of rows and of columns that share a scale, each None for all."""
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("group" if size else "tensor")
    if strategy == "group":
        return 1, parse_group_size(_METHOD, size)
    if strategy == "block":
        if weights.get("block_structure") != FP8_BLOCK_SHAPE:
            refuse(_METHOD, f"block_structure {weights.get('block_structure')}")
        return FP8_BLOCK_SIZE, FP8_BLOCK_SIZE
    if strategy not in ("tensor", "channel"):
        refuse(_METHOD, f"the strategy {strategy}")
    return 1 if strategy == "channel" else None, None
