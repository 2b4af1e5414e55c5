"""Dense matmuls with 4-bit integer weights by torch's tinygemm. The activations stay bfloat16."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import cdiv, launch
from baton.kernels.cuda.linear import cublas_matmul
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight, unpack_quantized

# The kernel reads the weight again for every 16 rows, so more rows than this go to cuBLAS.
MAX_TINYGEMM_ROWS = 64
_TILE_ROWS, _TILE_COLUMNS = 8, 128
# Each group gets a scale and an offset in bfloat16, which would add over 3% to smaller groups.
_GROUP_SIZES = 128, 256
_DEQUANTIZE_ROWS = 32


@dataclass(frozen=True)
class Int4Matrix:
    """A weight in tinygemm's layout. An element is `(code - 8) * scale + offset`."""

    shape: tuple[int, ...]
    tiles: Tensor  # [out_features / 8, in_features / 128, 32, 4] int32
    scales_and_offsets: Tensor  # [groups, out_features, 2] bfloat16
    group_size: int

    def matmul(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        """Returns `residual + x @ weight.T + bias`, overwriting `residual`."""
        if len(x) > MAX_TINYGEMM_ROWS:
            return cublas_matmul(x, self.dequantize(), bias, residual)
        out = torch._weight_int4pack_mm(x, self.tiles, self.group_size, self.scales_and_offsets)
        out = out if residual is None else residual.add_(out)
        return out if bias is None else out.add_(bias)

    def dequantize(self) -> Tensor:
        """Returns the whole matrix in bfloat16."""
        outputs, inputs = self.shape
        out = self.scales_and_offsets.new_empty(outputs, inputs)
        grid = inputs // _TILE_COLUMNS, cdiv(outputs, _DEQUANTIZE_ROWS)
        args = self.tiles, self.scales_and_offsets, out, outputs, inputs, self.group_size
        launch(_dequantize_tiles, grid, *args, _DEQUANTIZE_ROWS)
        return out


def why_unsupported(weight: CudaQuantizedWeight, capability: int, dtype: torch.dtype) -> str | None:
    """Returns why tinygemm cannot multiply with this weight, or None if it can."""
    layout = weight.layout
    if capability < 80:
        return "it needs sm_80 or later"
    if dtype != torch.bfloat16:
        return "it needs --dtype bfloat16"
    if layout.group_size not in _GROUP_SIZES or layout.num_groups == 1:
        return "it is used only for groups of 128 or 256"
    if layout.column_offset or layout.in_features % layout.group_size:
        return f"the inputs do not begin and end at multiples of {layout.group_size}"
    if weight.shape[0] % _TILE_ROWS:
        return f"the outputs are not a multiple of {_TILE_ROWS}"
    return None


def for_tinygemm(weight: CudaQuantizedWeight) -> Int4Matrix:
    """Converts a weight to tinygemm's layout, which rounds its scales to bfloat16."""
    plain = unpack_quantized(weight)
    swapped = plain.codes << 4 | plain.codes >> 4  # torch has the even column in the high nibble
    tiles = torch._convert_weight_to_int4pack(swapped, _TILE_COLUMNS // 16)
    scales = plain.scales.T.bfloat16().float()
    offsets = scales * (0 if plain.zeros is None else 8 - plain.zeros.T.float())
    pairs = torch.stack([scales, offsets], dim=2).bfloat16().contiguous()
    return Int4Matrix(weight.shape, tiles, pairs, plain.group_size)


@triton.jit
def _dequantize_tiles(
    tiles: tl.tensor, scales_and_offsets: tl.tensor, out: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantizes 128 columns of some rows.

    A tile has four lanes for each of its 8 rows, and a lane has one int32 for every 32 columns.
    That holds every fourth pair of those columns, with the even columns in its low half.
    """
    block, column = tl.program_id(0), tl.arange(0, 128)[None, :]
    row = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    lane = (row // 8 * (INPUTS // 128) + block) * 32 + row % 8 * 4 + column % 8 // 2
    words = tl.load(tiles + lane * 4 + column // 32, row < OUTPUTS)
    codes = words >> column % 2 * 16 + column % 32 // 8 * 4 & 0xF
    pair = scales_and_offsets + (block * 128 // GROUP_SIZE * OUTPUTS + row) * 2
    scale, offset = tl.load(pair, row < OUTPUTS), tl.load(pair + 1, row < OUTPUTS)
    values = (codes - 8).to(tl.float32) * scale.to(tl.float32) + offset.to(tl.float32)
    tl.store(out + row * INPUTS + block * 128 + column, values.to(tl.bfloat16), row < OUTPUTS)
