"""A matrix of 8-bit floats with its scales, in the form in which a backend is given one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

BLOCK = 128  # the side of a square of weights that share a scale
LARGEST = 448.0


@dataclass(frozen=True)
class Fp8:
    """Element (i, j) is its code times `scales[i // height, (offset + j) // BLOCK]`.

    With one column of scales, that serves all of a row. Rows may have been cut or reordered
    anywhere, so `height` is what is left of a block's. It divides the number of rows.
    """

    codes: Tensor  # [outputs, inputs] uint8: the bits of float8_e4m3fn, and no NaN
    scales: Tensor  # float32
    height: int
    offset: int = 0  # the columns of the first block that another rank has

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def scales_of(self, height: int) -> Tensor:
        """For a height that divides its own."""
        return self.scales.repeat_interleave(self.height // height, dim=0)

    def rows(self, start: int, stop: int) -> "Fp8":
        height = math.gcd(self.height, start, stop)
        scales = self.scales_of(height)[start // height : stop // height]
        return Fp8(self.codes[start:stop], scales, height, self.offset)

    def copy_to(self, device: torch.device) -> "Fp8":
        codes, scales = (
            torch.empty_like(each, device=device, memory_format=torch.contiguous_format).copy_(each)
            for each in (self.codes, self.scales)
        )
        return replace(self, codes=codes, scales=scales)

    def widened(self) -> Tensor:
        """In float32."""
        scales = self.scales_of(1)
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(BLOCK, dim=1).narrow(1, self.offset, self.shape[1])
        return self.codes.view(torch.float8_e4m3fn).float() * scales


Weight = Tensor | Fp8


def stack(parts: Sequence[Fp8]) -> Fp8:
    """One below the other. They have the same columns."""
    if len(parts) == 1:
        return parts[0]
    height = math.gcd(*(part.height for part in parts))
    scales = torch.cat([part.scales_of(height) for part in parts])
    return Fp8(torch.cat([part.codes for part in parts]), scales, height, parts[0].offset)


def widened(weight: Weight) -> Tensor:
    return weight.widened() if isinstance(weight, Fp8) else weight


def quantise(matrix: Tensor, *, by_row: bool) -> tuple[Tensor, Tensor]:
    """Codes and scales as a checkpoint has them: the largest of a block or a row becomes 448."""
    rows, columns = matrix.shape
    height, width = (1, columns) if by_row else (BLOCK, BLOCK)
    padded = torch.nn.functional.pad(matrix.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.view(len(padded) // height, height, -1, width)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-20) / LARGEST
    codes = (blocks / scales).view_as(padded)[:rows, :columns].to(torch.float8_e4m3fn)
    return codes.contiguous(), scales[:, 0, :, 0].contiguous()
