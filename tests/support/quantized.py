"""Random quantized matrices, with their float values computed independently of Baton."""

import torch

from baton.kernels.quantized import QuantizedWeight, WeightLayout

LAYOUTS = {
    "fp8-block": WeightLayout("fp8", 128),
    "fp8-row": WeightLayout("fp8", None),
    "int8-32": WeightLayout("int8", 32, torch.float16),  # --quantization int8
    "int8-row": WeightLayout("int8", None, torch.bfloat16),
    "int8-128-zeros": WeightLayout("int8", 128, torch.float16, has_zeros=True),
    "int4-32": WeightLayout("int4", 32, torch.float16),  # --quantization int4
    "int4-128": WeightLayout("int4", 128, torch.bfloat16),
    "int4-128-zeros": WeightLayout("int4", 128, torch.float16, has_zeros=True),  # AWQ
    "int4-row": WeightLayout("int4", None),
    "nvfp4": WeightLayout("fp4", 16, torch.float8_e4m3fn, has_row_scales=True),
    "mxfp4": WeightLayout("fp4", 32, torch.float8_e8m0fnu),
}
_TYPICAL_NUMBER = {"fp8": 64, "int8": 74, "int4": 4.6, "fp4": 2.9}


def random_quantized(layout, outputs, inputs, *, block_rows=1, offset=0, seed=0):
    """Returns a random `QuantizedWeight`, and its values in float32.

    The values are about `inputs ** -0.5` in size. `offset` is the `column_offset`.
    """
    generator = torch.Generator().manual_seed(seed)
    size, offset = (layout.group_size, offset) if layout.group_size else (inputs, 0)
    group = (offset + torch.arange(inputs)) // size
    groups = int(group[-1]) + 1

    def integers(columns):
        return torch.randint(2**layout.bits, (outputs, columns), generator=generator)

    codes, zeros = integers(inputs), integers(groups) if layout.has_zeros else None
    if layout.element == "fp8":
        numbers = (torch.randn(outputs, inputs, generator=generator) * 64).to(torch.float8_e4m3fn)
        codes, numbers = numbers.view(torch.uint8), numbers.float()
    elif layout.element == "fp4":
        exponent, mantissa = codes >> 1 & 3, (codes & 1) / 2
        magnitudes = torch.where(exponent > 0, (1 + mantissa) * 2.0 ** (exponent - 1), mantissa)
        numbers = torch.where(codes >= 8, -magnitudes, magnitudes)
    else:
        numbers = (codes - (2 ** (layout.bits - 1) if zeros is None else zeros[:, group])).float()

    unit = 1 / _TYPICAL_NUMBER[layout.element] / inputs**0.5
    scales = 0.5 + torch.rand(outputs // block_rows, groups, generator=generator)
    if layout.element in ("int8", "int4"):  # such a scale may be negative
        scales *= torch.randint(2, scales.shape, generator=generator) * 2 - 1
    scales = (scales * (64 if layout.has_row_scales else unit)).to(layout.scale_dtype)
    values = numbers * scales.float()[torch.arange(outputs) // block_rows][:, group]
    row_scales = None
    if layout.has_row_scales:
        row_scales = (0.5 + torch.rand(outputs, generator=generator)) * unit / 64
        values *= row_scales[:, None]

    if layout.bits == 4:
        codes = codes[:, 0::2] + 16 * codes[:, 1::2]
    weight = QuantizedWeight(
        layout.element,
        codes.to(torch.uint8),
        scales,
        size,
        block_rows,
        offset if groups > 1 else 0,
        None if zeros is None else zeros.to(torch.uint8),
        row_scales,
    )
    return weight, values
