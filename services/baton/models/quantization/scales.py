"""Reads and validates the scales of a quantized matrix, in the shapes that checkpoints use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.models.loading.tensors import Shape
from baton.models.quantization.format import StoredModule, WeightEncoding
from baton_common.errors import StartupError

EXPONENT_DTYPES = "F8_E8M0", "U8"  # both hold only the exponent of a power of two
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class ScaleGrid:
    """Reads a tensor with an entry for each block of a matrix, such as its scales or zero points.

    A checkpoint's block may be taller than the encoding's, and then its entries are repeated.
    """

    encoding: WeightEncoding
    stored_rows: int | None  # the rows that share a stored entry; None for the whole matrix

    def check(self, module: StoredModule, tensor: str, dtypes: Sequence[str]) -> None:
        blocks, groups = shape = self._shape(module)
        # Tools differ in which axes of size 1 they keep.
        spellings: list[Shape] = [(blocks, 1, groups, 1), (blocks,) if groups == 1 else shape]
        spellings += [()] if shape == (1, 1) else []
        header = module.header(tensor)
        module.check(
            tensor, header.shape if header and header.shape in spellings else shape, dtypes
        )

    def read(self, module: StoredModule, tensor: str, rows: range, columns: range) -> Tensor:
        """Returns the entries of a slice of the matrix, one for each block of the encoding."""
        blocks, groups = self.encoding.scale_slice(module.shape, rows, columns)
        stored = module.read(tensor).reshape(self._shape(module))[:, groups.start : groups.stop]
        height = self.stored_rows or module.shape[0]
        if height == self.encoding.block_rows:
            return stored[blocks.start : blocks.stop]
        return stored[torch.arange(blocks.start, blocks.stop) * self.encoding.block_rows // height]

    def read_scales(self, module: StoredModule, tensor: str, rows: range, columns: range) -> Tensor:
        """Like `read`, but returns validated scales in the encoding's dtype."""
        stored = self.read(module, tensor, rows, columns)
        if stored.dtype == torch.uint8:
            stored = stored.view(torch.float8_e8m0fnu)
        return valid_scales(module, tensor, stored, self.encoding)

    def _shape(self, module: StoredModule) -> tuple[int, int]:
        stored = replace(self.encoding, block_rows=self.stored_rows or module.shape[0])
        return stored.scale_shape(module.shape)


def valid_scales(
    module: StoredModule, tensor: str, scales: Tensor, encoding: WeightEncoding
) -> Tensor:
    """Returns a contiguous copy of scales in the encoding's dtype, or raises if one is damaged."""
    low, high = scales.float().aminmax()
    # AutoRound negates the scale of integers whose largest magnitude is a positive weight's.
    may_be_negative = encoding.layout.element in ("int4", "int8")
    if not (high - low).isfinite() or (low < 0 and not may_be_negative):
        raise StartupError(
            f"the tensor {module.name}.{tensor} is damaged: a scale is "
            f"{'' if may_be_negative else 'negative or '}not finite"
        )
    dtype = encoding.layout.scale_dtype
    return scales.to(dtype, memory_format=torch.contiguous_format, copy=True)


def with_stored_scale_dtype(
    encoding: WeightEncoding, module: StoredModule, tensor: str
) -> WeightEncoding:
    """Returns the encoding with the dtype that the files give the scales, if that is a float."""
    header = module.header(tensor)
    if not header or header.dtype not in _FLOATS:
        return encoding
    return replace(encoding, layout=replace(encoding.layout, scale_dtype=_FLOATS[header.dtype]))


def stored_scale_name(module: StoredModule, declared: str) -> str:
    """Returns the name under which a module has its scales, or `declared` if it has none."""
    names = declared, "weight_scale_inv", "weight_scale", "scale"  # the last is DeepSeek V4's
    return next((name for name in names if module.header(name)), declared)
