"""Random quantized matrices for `--load-format dummy`, which are the same on every worker."""

import math

import torch

from baton.kernels.quantized import Element
from baton.models.loading.tensors import RandomTensorSource, Shape
from baton.models.quantization.format import StoredSlice, WeightEncoding

# The typical magnitude of the number that a random code stands for.
_MAGNITUDES: dict[Element, int] = {"fp8": 64, "int8": 64, "int4": 4, "fp4": 3}
INPUT_SCALE = 0.01  # the global scale of NVFP4 inputs, which suits activations of up to 27


def random_slice(
    source: RandomTensorSource,
    name: str,
    shape: Shape,
    encoding: WeightEncoding,
    rows: range,
    columns: range,
) -> StoredSlice:
    """Returns a slice of a random matrix, as `CheckpointFormat.read` does of a stored one."""
    layout, per_byte = encoding.layout, 8 // encoding.layout.bits
    in_bytes = range(columns.start // per_byte, columns.stop // per_byte)
    codes = source.integers(f"{name}.weight", (shape[0], shape[1] // per_byte), (rows, in_bytes))
    if layout.element == "fp8":
        codes = codes.to(torch.float8_e4m3fn)
    blocks = encoding.scale_slice(shape, rows, columns)
    noise = source.integers(f"{name}.scales", encoding.scale_shape(shape), blocks)
    scales, unit = noise / 512 + 1, 1 / (_MAGNITUDES[layout.element] * math.isqrt(shape[1]))
    return StoredSlice(
        codes.view(torch.uint8),
        (scales if layout.has_row_scales else scales * unit).to(layout.scale_dtype),
        (noise & 1).view(torch.uint8) + (2 ** (layout.bits - 1) - 1) if layout.has_zeros else None,
        scales.new_full((len(rows),), unit) if layout.has_row_scales else None,
    )
