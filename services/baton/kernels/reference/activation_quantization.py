"""Quantizes activations for the kernels that multiply in FP8 or FP4, as those kernels do.

Every scale belongs to one token, so a token's result does not depend on the rest of its batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.quantized import FP4_VALUES, Element, QuantizedWeight, pack_nibbles

FP8_MAX, FP4_MAX = 448.0, 6.0
MIN_AMAX = 1e-10  # a group of zeros is scaled as if this were its largest magnitude


@dataclass(frozen=True)
class ActivationFormat:
    """The codes and scales of quantized activations."""

    element: Element  # "fp8" or "fp4"
    group_size: int | None  # None if one scale covers a whole token
    # An E8M0 scale is rounded up to a power of two. An E4M3 scale is relative to a float32 scale of
    # its token, as in NVFP4.
    scale_dtype: torch.dtype = torch.float32

    @property
    def max_value(self) -> float:
        """The largest number that a code stands for."""
        return FP8_MAX if self.element == "fp8" else FP4_MAX


FP8_PER_TOKEN = ActivationFormat("fp8", None)
FP8_PER_GROUP = ActivationFormat("fp8", FP8_BLOCK_SIZE)
MXFP8 = ActivationFormat("fp8", 32, torch.float8_e8m0fnu)
MXFP4 = ActivationFormat("fp4", 32, torch.float8_e8m0fnu)
NVFP4 = ActivationFormat("fp4", 16, torch.float8_e4m3fn)


def quantize_activations(
    x: Tensor, fmt: ActivationFormat, *, global_scale: float | None = None
) -> QuantizedWeight:
    """Quantizes `[tokens, features]`. The last group may be short.

    For NVFP4, a constant `global_scale` takes the place of each token's float32 scale.
    """
    width = x.shape[1]
    size = fmt.group_size or width
    groups = torch.unflatten(pad(x.float(), (0, -width % size)), 1, (-1, size))
    scales = groups.abs().amax(2).clamp(min=MIN_AMAX) / fmt.max_value
    row_scales = None
    if fmt.scale_dtype == torch.float8_e8m0fnu:
        mantissas, exponents = torch.frexp(scales)
        scales = torch.where(mantissas == 0.5, scales, torch.exp2(exponents.float()))
    elif fmt.scale_dtype == torch.float8_e4m3fn:
        row_scales = scales.amax(1) / FP8_MAX
        if global_scale is not None:
            row_scales.fill_(global_scale)
        scales = (scales / row_scales[:, None]).clamp(max=FP8_MAX)
    scales = scales.to(fmt.scale_dtype)

    divisors = scales.float() if row_scales is None else scales.float() * row_scales[:, None]
    divisors = divisors.masked_fill(divisors == 0, torch.inf)
    numbers = (groups / divisors[:, :, None]).flatten(1)[:, :width]
    if fmt.element == "fp8":
        codes = numbers.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = pack_nibbles(_fp4_codes(numbers))
    return QuantizedWeight(fmt.element, codes, scales, size, row_scales=row_scales)


def round_activations(
    x: Tensor, fmt: ActivationFormat | None, *, global_scale: float | None = None
) -> Tensor:
    """Returns the float32 values that a kernel multiplies after quantizing `x` to `fmt`, if any.

    A value that is halfway between two codes may get either, depending on how a kernel divides by
    the scale. A strict comparison therefore uses inputs that this function has already rounded.
    """
    if fmt is None:
        return x.float()
    return quantize_activations(x, fmt, global_scale=global_scale).dequantize()


def _fp4_codes(numbers: Tensor) -> Tensor:
    """Returns the nearest E2M1 codes. A tie goes to the even code."""
    magnitudes = numbers.new_tensor(FP4_VALUES[:8])
    midpoints, sizes = (magnitudes[:-1] + magnitudes[1:]) / 2, numbers.abs().contiguous()
    below, above = (torch.bucketize(sizes, midpoints, right=right) for right in (False, True))
    return (torch.where(below % 2 == 0, below, above) + 8 * numbers.signbit()).to(torch.uint8)
