"""FP4 matrices: NVFP4 and MXFP4, and the `mxfp4` method of gpt-oss.

Every tool packs two E2M1 codes in a byte as `QuantizedWeight` does, so only the names differ.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from baton.kernels.quantized import WeightLayout
from baton.models.loading.tensors import FLOAT_DTYPES
from baton.models.quantization.format import StoredModule, StoredSlice, WeightEncoding
from baton.models.quantization.rules import (
    ROUTED_EXPERTS,
    FormatRule,
    name_list,
    pattern_rule,
    skipping_rule,
)
from baton.models.quantization.scales import EXPONENT_DTYPES, ScaleGrid, stored_scale_name
from baton_common.errors import StartupError

NVFP4 = WeightEncoding(WeightLayout("fp4", 16, torch.float8_e4m3fn, has_row_scales=True))
MXFP4 = WeightEncoding(WeightLayout("fp4", 32, torch.float8_e8m0fnu))
_CODE_DTYPES = "U8", "I8"
_GLOBAL_SCALE = ScaleGrid(WeightEncoding(WeightLayout("fp4", None)), stored_rows=None)


@dataclass(frozen=True)
class Fp4Format:
    """E2M1 codes with a scale for each group, and in NVFP4 a global scale for the whole matrix."""

    encoding: WeightEncoding
    codes_name: str = "weight"  # gpt-oss's `blocks` has an axis for the groups
    scale_name: str = "weight_scale"
    global_scale_name: str | None = None
    global_scale_divides: bool = False

    @property
    def has_input_scales(self) -> bool:
        """Whether this is NVFP4 with calibrated 4-bit activations."""
        return self.encoding.allows_fp4_activations and self.global_scale_name is not None

    def with_fp4_activations(self) -> Self:
        """Returns the format of a checkpoint that declares 4-bit activations too."""
        return replace(self, encoding=replace(self.encoding, allows_fp4_activations=True))

    def as_stored(self, module: StoredModule) -> Self | None:
        header = module.header(self.codes_name)
        if not header or header.dtype not in _CODE_DTYPES:
            return None
        return replace(self, scale_name=stored_scale_name(module, self.scale_name))

    def check(self, module: StoredModule) -> None:
        outputs, groups = self.encoding.scale_shape(module.shape)
        by_group = groups, self.encoding.group_size(module.shape) // 2
        row = by_group if self.codes_name == "blocks" else (module.shape[1] // 2,)
        module.check(self.codes_name, (outputs, *row), _CODE_DTYPES)
        dtypes = ("F8_E4M3",) if self.encoding.layout == NVFP4.layout else EXPONENT_DTYPES
        ScaleGrid(self.encoding, 1).check(module, self.scale_name, dtypes)
        if self.global_scale_name:
            _GLOBAL_SCALE.check(module, self.global_scale_name, FLOAT_DTYPES)

    def read(self, module: StoredModule, rows: range, columns: range) -> StoredSlice:
        stored = module.read(self.codes_name, rows).view(torch.uint8).flatten(1)
        return StoredSlice(
            stored[:, columns.start // 2 : columns.stop // 2],
            ScaleGrid(self.encoding, 1).read_scales(module, self.scale_name, rows, columns),
            row_scales=self._row_scales(module, rows, columns),
        )

    def input_scale(self, module: StoredModule) -> float | None:
        """Returns the global scale of a module's NVFP4 inputs, if it has a usable one."""
        name = "input_global_scale" if self.global_scale_divides else "input_scale"
        if not (header := module.header(name)) or math.prod(header.shape) != 1:
            return None
        stored = float(module.read(name))
        if not 0 < stored < math.inf:  # an expert that got no token in the calibration has zero
            return None
        return 1 / stored if self.global_scale_divides else stored

    def _row_scales(self, module: StoredModule, rows: range, columns: range) -> Tensor | None:
        if not (name := self.global_scale_name):
            return None
        scales = _GLOBAL_SCALE.read_scales(module, name, rows, columns)[:, 0]
        if self.global_scale_divides and not scales.reciprocal_().isfinite().all():
            raise StartupError(f"the tensor {module.name}.{name} is damaged: it is zero")
        return scales


def parse_mxfp4(raw: Mapping[str, Any]) -> list[FormatRule]:
    return [
        skipping_rule(name_list(raw.get("modules_to_not_convert"))),
        pattern_rule(Fp4Format(MXFP4, "blocks", "scales"), [ROUTED_EXPERTS]),
    ]
