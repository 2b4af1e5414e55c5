"""FP8 matrices, and the `fp8` method, under which DeepSeek V4 also has FP4 experts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.quantized import WeightLayout
from baton.models.loading.tensors import FLOAT_DTYPES
from baton.models.quantization.format import StoredModule, StoredSlice, WeightEncoding
from baton.models.quantization.fp4 import MXFP4, Fp4Format
from baton.models.quantization.rules import (
    LINEAR_MODULES,
    ROUTED_EXPERTS,
    FormatRule,
    name_list,
    one_of,
    pattern_rule,
    skipping_rule,
)
from baton.models.quantization.scales import EXPONENT_DTYPES, ScaleGrid, stored_scale_name
from baton_common.errors import StartupError

FP8_DTYPE = "F8_E4M3"
FP8_BLOCK_SHAPE = [FP8_BLOCK_SIZE, FP8_BLOCK_SIZE]
FP8_BY_BLOCK = WeightEncoding(WeightLayout("fp8", FP8_BLOCK_SIZE), FP8_BLOCK_SIZE)
FP8_BY_ROW = WeightEncoding(WeightLayout("fp8", None))
MXFP8 = WeightEncoding(WeightLayout("fp8", 32, torch.float8_e8m0fnu))
# DeepSeek's checkpoints leave these unquantized without listing them, and GLM's list the second
# under another name.
IMPLICITLY_SKIPPED = r"lm_head$|.*\.weights_proj$"


@dataclass(frozen=True)
class Fp8Format:
    """E4M3 codes in `weight`. Except in MXFP8, the scales are read as float32."""

    encoding: WeightEncoding
    scale_name: str = "weight_scale"
    per_tensor: bool = False  # whether one stored scale serves every row

    def as_stored(self, module: StoredModule) -> Self | None:
        header = module.header("weight")
        if not header or header.dtype != FP8_DTYPE:
            return None
        return replace(self, scale_name=stored_scale_name(module, self.scale_name))

    def check(self, module: StoredModule) -> None:
        module.check("weight", module.shape, [FP8_DTYPE])
        floats = () if self.encoding == MXFP8 else FLOAT_DTYPES
        self._grid.check(module, self.scale_name, (*floats, *EXPONENT_DTYPES))

    def read(self, module: StoredModule, rows: range, columns: range) -> StoredSlice:
        codes = module.read("weight", rows, columns).view(torch.uint8)
        if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:
            raise StartupError(f"the tensor {module.name}.weight is damaged: it holds NaN")
        return StoredSlice(codes, self._grid.read_scales(module, self.scale_name, rows, columns))

    @property
    def _grid(self) -> ScaleGrid:
        return ScaleGrid(self.encoding, None if self.per_tensor else self.encoding.block_rows)


def parse_fp8(raw: Mapping[str, Any]) -> list[FormatRule]:
    one_of("fp8", raw, "fmt", ["e4m3", "float8_e4m3fn"])
    one_of("fp8", raw, "scale_fmt", ["float", "ue8m0"])
    if one_of("fp8", raw, "weight_block_size", [None, FP8_BLOCK_SHAPE]):
        stored_as = Fp8Format(FP8_BY_BLOCK, "weight_scale_inv")
    else:
        stored_as = Fp8Format(FP8_BY_ROW, per_tensor=True)
    rules = [pattern_rule(None, [IMPLICITLY_SKIPPED]), skipping_rule(skipped_modules(raw))]
    if one_of("fp8", raw, "expert_dtype", ["fp8", "fp4"]) == "fp4":
        rules.append(pattern_rule(Fp4Format(MXFP4, scale_name="scale"), [ROUTED_EXPERTS]))
    return [*rules, pattern_rule(stored_as, [LINEAR_MODULES])]


def skipped_modules(raw: Mapping[str, Any]) -> list[str]:
    return name_list(raw.get("modules_to_not_convert") or raw.get("ignored_layers"))
