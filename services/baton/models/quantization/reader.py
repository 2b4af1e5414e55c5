"""`Fp8Reader`, which reads a slice of an FP8 matrix together with the scales that belong to it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.quantized import QuantizedWeight
from baton.models.loading.tensors import Shape, TensorSlice, TensorSource
from baton.models.quantization.config import Fp8Config
from baton_common.errors import StartupError


@dataclass(frozen=True)
class ScaleSlice:
    """A slice of a checkpoint's scale tensor, with what is needed to hash it."""

    name: str
    shape: Shape
    part: TensorSlice
    values: Tensor


@dataclass(frozen=True)
class Fp8Reader:
    """Tells which of a source's matrices are FP8, and reads them. It takes full tensor names."""

    tensors: TensorSource
    config: Fp8Config | None  # None if the checkpoint is not quantized

    def is_fp8(self, name: str) -> bool:
        # No kernel looks up embeddings in an FP8 table.
        if not self.config or name.endswith("embed_tokens.weight"):
            return False
        stored = self.tensors.is_fp8(name)
        return self.config.is_quantized(name.removesuffix(".weight")) if stored is None else stored

    def are_fp8(self, names: Iterable[str]) -> bool:
        """Whether the matrices of one fused kernel are FP8. Raises if only some of them are."""
        found = {self.is_fp8(name): name for name in names}
        if len(found) > 1:
            raise StartupError(f"{found[True]} is FP8, so {found[False]} must be present and FP8")
        return True in found

    def has_fp8_experts(self, module: str) -> bool:
        """Whether a layer's experts are FP8. Every rank decides by expert 0, so that all agree."""
        return self.are_fp8(f"{module}.0.{part}_proj.weight" for part in ("gate", "up", "down"))

    def check_fp8(self, name: str, shape: Shape) -> None:
        """Validates the dtype and shape of an FP8 matrix and of its scales."""
        assert self.config
        self.tensors.check(name, shape, kind="codes")
        scale_name = name + self.config.scale_suffix
        self.tensors.check(scale_name, self.config.scale_shape(shape), kind="scales")

    def num_scales(self, row_ranges: Sequence[range], columns: range) -> int:
        """Returns the number of scales in the weight that stacks these ranges of rows."""
        assert self.config
        num_rows = sum(map(len, row_ranges))
        if self.config.per_channel:
            return num_rows
        edges = (edge for rows in row_ranges for edge in (rows.start, rows.stop))
        return num_rows // math.gcd(FP8_BLOCK_SIZE, *edges) * len(_blocks(columns))

    def read_fp8(
        self, name: str, shape: Shape, part: TensorSlice
    ) -> tuple[QuantizedWeight, ScaleSlice]:
        """Reads a slice of an FP8 matrix, and returns it with the scales for this rank to hash.

        A scale block can span two ranks' slices. Its scale is hashed by the rank in whose slice the
        block begins, so that each scale counts once.
        """
        assert self.config
        (rows, columns), scale_shape = part, self.config.scale_shape(shape)
        scale_name = name + self.config.scale_suffix
        height, width = (1, shape[1]) if self.config.per_channel else (FP8_BLOCK_SIZE,) * 2
        blocks = _blocks(rows, height), _blocks(columns, width)
        codes = self.tensors.read_fp8_codes(name, shape, part)
        scales = self.tensors.read_scales(scale_name, scale_shape, blocks)

        # If the slice starts or ends inside a block, its scales are repeated for shorter blocks
        # that line up with its edges.
        top, left = rows.start % height, columns.start % width
        block_rows = math.gcd(height, rows.start, rows.stop)
        repeated = scales.repeat_interleave(height // block_rows, dim=0)
        local = repeated[top // block_rows :][: len(rows) // block_rows]
        matrix = QuantizedWeight(
            "fp8", codes, local, width, block_rows, left if len(blocks[1]) > 1 else 0
        )

        row, column = int(top > 0), int(left > 0)  # skip the blocks that begin outside the slice
        hashed = blocks[0][row:], blocks[1][column:]
        return matrix, ScaleSlice(scale_name, scale_shape, hashed, scales[row:, column:])

    def read_dequantized(self, name: str, shape: Shape, part: TensorSlice) -> Tensor:
        """Reads a slice of any tensor as floats."""
        if len(shape) == 2 and self.is_fp8(name):
            return self.read_fp8(name, shape, part)[0].dequantize()
        return self.tensors.read(name, shape, part)


def _blocks(indices: range, block_size: int = FP8_BLOCK_SIZE) -> range:
    """Returns the indices of the blocks that a range overlaps."""
    return range(indices.start // block_size, -(-indices.stop // block_size))
