"""Quantized weights with their scales, in the form in which the loader gives them to a backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Element = Literal["fp8", "int8", "int4", "fp4"]  # E4M3, unsigned integers of 8 and 4 bits, and E2M1

ELEMENT_BITS: dict[Element, int] = {"fp8": 8, "int8": 8, "int4": 4, "fp4": 4}
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4_VALUES = (*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES))  # indexed by the code


@dataclass(frozen=True)
class WeightLayout:
    """How a `QuantizedWeight` is encoded.

    Matrices that have the same columns and equal layouts can be stacked.
    """

    element: Element
    group_size: int | None  # None if one scale covers a whole row
    scale_dtype: torch.dtype = torch.float32
    has_zeros: bool = False
    has_row_scales: bool = False

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of 8-bit or 4-bit codes, with one scale for each group of columns.

    Element (i, j) is in group `g = (column_offset + j) // group_size`. Its value is
    `number * scales[i // block_rows, g] * row_scales[i]`. The number is `code - zeros[i, g]` for an
    integer element, and otherwise the float that the code stands for.

    If `scales` has a single column, that column covers the whole row. Then `column_offset` is 0,
    and `group_size` is any number that is at least the number of columns.

    Sharding may cut or reorder the rows anywhere, so `block_rows` can be smaller than the
    checkpoint's block size. It always divides the number of rows.
    """

    element: Element
    # [out_features, in_features] uint8, and never NaN. For 4 bits, a byte holds two columns, with
    # the even one in its low nibble.
    codes: Tensor
    # [out_features / block_rows, groups]: float32, float16, bfloat16, float8_e4m3fn or
    # float8_e8m0fnu. A scale may be negative or zero.
    scales: Tensor
    group_size: int
    block_rows: int = 1  # above 1 only for FP8
    # The number of columns of the first group that belong to another rank. It is even for 4 bits.
    column_offset: int = 0
    zeros: Tensor | None = None  # [out_features, groups] uint8; None means `2 ** (bits - 1)`
    row_scales: Tensor | None = None  # [out_features] float32; None means 1
    # Whether the checkpoint was published for FP4 activations (W4A4), which cost others accuracy.
    allows_fp4_activations: bool = False

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]

    @property
    def shape(self) -> torch.Size:
        """The shape of the matrix that the codes stand for."""
        return torch.Size([*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits])

    @property
    def layout(self) -> WeightLayout:
        return WeightLayout(
            self.element,
            self.group_size if self.scales.shape[-1] > 1 else None,
            self.scales.dtype,
            has_zeros=self.zeros is not None,
            has_row_scales=self.row_scales is not None,
        )

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that this weight has, by the names of their fields."""
        names = "codes", "scales", "zeros", "row_scales"
        return {name: each for name in names if (each := getattr(self, name)) is not None}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Returns a weight in which `change` has been applied to each tensor."""
        zeros, row_scales = (
            None if each is None else change(each) for each in (self.zeros, self.row_scales)
        )
        codes, scales = change(self.codes), change(self.scales)
        return replace(self, codes=codes, scales=scales, zeros=zeros, row_scales=row_scales)

    def scales_for_block_rows(self, block_rows: int) -> Tensor:
        """Returns the scales for smaller blocks, whose row count must divide `self.block_rows`."""
        if block_rows == self.block_rows:
            return self.scales
        return self.scales.repeat_interleave(self.block_rows // block_rows, dim=0)

    def slice_rows(self, start: int, stop: int, step: int = 1) -> "QuantizedWeight":
        """Returns the rows `start:stop:step`, which need not be on block boundaries."""
        block_rows = math.gcd(self.block_rows, start, stop) if step == 1 else 1
        blocks = slice(start // block_rows, stop // block_rows, step)
        scales = self.scales_for_block_rows(block_rows)[blocks]
        rows = self.map_tensors(lambda each: each[start:stop:step])
        return replace(rows, scales=scales, block_rows=block_rows)

    def copy_to(self, device: torch.device) -> "QuantizedWeight":
        """Returns a contiguous copy on `device`."""
        return self.map_tensors(
            lambda each: torch.empty(each.shape, dtype=each.dtype, device=device).copy_(each)
        )

    def dequantize(self) -> Tensor:
        """Returns the matrix in float32."""
        codes = unpack_nibbles(self.codes) if self.bits == 4 else self.codes
        if self.element == "fp8":
            values = codes.view(torch.float8_e4m3fn).float()
        elif self.element == "fp4":
            values = torch.tensor(FP4_VALUES, device=codes.device)[codes.int()]
        elif self.zeros is None:
            values = codes.float().sub_(2 ** (self.bits - 1))
        else:
            values = codes.float().sub_(self._by_column(self.zeros))
        values *= self._by_column(self.scales_for_block_rows(1).float())
        return values if self.row_scales is None else values.mul_(self.row_scales[:, None])

    def _by_column(self, by_group: Tensor) -> Tensor:
        """Repeats each group's entry for its columns. A single group is left to broadcast."""
        if by_group.shape[1] == 1:
            return by_group
        repeated = by_group.repeat_interleave(self.group_size, dim=1)
        return repeated.narrow(1, self.column_offset, self.shape[1])


Weight = Tensor | QuantizedWeight


def concat_rows(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Concatenates matrices that have the same columns and layout, along their rows."""
    first = parts[0]
    if len(parts) == 1:
        return first
    assert all(part.layout == first.layout for part in parts)
    block_rows = math.gcd(*(part.block_rows for part in parts))
    tensors = [part.tensors | {"scales": part.scales_for_block_rows(block_rows)} for part in parts]
    stacked = {name: torch.cat([each[name] for each in tensors]) for name in first.tensors}
    return replace(
        first,
        codes=stacked["codes"],
        scales=stacked["scales"],
        block_rows=block_rows,
        zeros=stacked.get("zeros"),
        row_scales=stacked.get("row_scales"),
        allows_fp4_activations=all(part.allows_fp4_activations for part in parts),
    )


def dequantize(weight: Weight) -> Tensor:
    """Returns a quantized weight in float32, and any other weight unchanged."""
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight


def pack_nibbles(codes: Tensor) -> Tensor:
    """Packs uint8 codes below 16 in pairs along the last axis, the even one in the low nibble."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Reverses `pack_nibbles`."""
    return torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)
