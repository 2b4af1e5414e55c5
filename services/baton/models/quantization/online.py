"""`--quantization`: which matrices of an unquantized checkpoint are quantized at load, and how.

Workers exchange KV, so the result must be the same on every machine. The code therefore uses only
operations that IEEE 754 rounds exactly, and sums only integers that a float32 holds exactly.
"""

import re

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.quantized import WeightLayout, pack_nibbles
from baton.models.quantization.format import StoredSlice, WeightEncoding
from baton.models.quantization.fp8 import FP8_BY_BLOCK

_GROUP_SIZE = 32
ENCODINGS = {
    "fp8": FP8_BY_BLOCK,
    "int8": WeightEncoding(WeightLayout("int8", _GROUP_SIZE, torch.float16)),
    "int4": WeightEncoding(WeightLayout("int4", _GROUP_SIZE, torch.float16)),
}
# The projections of attention, MLPs and experts. That leaves out routers, gates with few outputs
# and DeepSeek V4's compressors, which are small and sensitive.
_PROJECTION = re.compile(
    r"model\.layers\.\d+\.(?!.*\bcompressor\.).*\.(?!weights_)"
    r"(\w+_proj(_with_mqa|_qkvz?|_z)?|wk|wq_b)"
)
_VOCABULARY = re.compile(r"lm_head|model\.embed_tokens\w*")
_FP8_MAX = 448
# By bits: the magnitudes to which the search tries to scale a group's largest value.
_CANDIDATES = {4: (7.0, 7.5, 8.0, 8.5, 9.0), 8: (124.0, 125.0, 126.0, 127.0, 128.0)}
_SEARCH_STEPS = 4096  # the search rounds values to this many steps, so that its sums are exact
_CHUNK_VALUES = 2**17  # small enough that the search works within the CPU's cache


def encoding_for(quantization: str, module: str) -> WeightEncoding | None:
    """Returns the encoding that `--quantization` gives a module, or None if it is left alone."""
    if _PROJECTION.fullmatch(module):
        return ENCODINGS[quantization]
    return ENCODINGS["int8"] if quantization != "fp8" and _VOCABULARY.fullmatch(module) else None


def quantize(matrix: Tensor, encoding: WeightEncoding) -> StoredSlice:
    """Quantizes a matrix to one of `ENCODINGS`. Each block or group depends only on its own values.

    A value that is not finite, or is too large for the scales, gives a scale that is not finite.
    """
    layout, block_rows, (num_rows, num_columns) = encoding.layout, encoding.block_rows, matrix.shape
    group_size = encoding.group_size(matrix.shape)
    codes = torch.empty(num_rows, num_columns * layout.bits // 8, dtype=torch.uint8)
    scales = torch.empty(encoding.scale_shape(matrix.shape), dtype=layout.scale_dtype)
    step = -(-_CHUNK_VALUES // (num_columns * block_rows))
    chunks = matrix.split(step * block_rows), codes.split(step * block_rows), scales.split(step)
    for values, chunk_codes, chunk_scales in zip(*chunks, strict=True):
        padded = pad(values.float(), (0, -num_columns % group_size, 0, -len(values) % block_rows))
        if layout.element == "fp8":
            found, scale = _quantize_blocks(
                padded.reshape(-1, block_rows, scales.shape[1], group_size)
            )
        else:
            found, scale = _quantize_groups(padded.reshape(-1, group_size), layout.bits)
        found = found.reshape(padded.shape)[: len(values), :num_columns]
        chunk_codes.copy_(pack_nibbles(found) if layout.bits == 4 else found)
        chunk_scales.copy_(scale.view_as(chunk_scales))
    return StoredSlice(codes, scales)


def _quantize_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Scales the largest magnitude of each `[:, rows, :, columns]` block to the largest FP8."""
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-20) / _FP8_MAX
    return (blocks / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _quantize_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Returns the codes of `[groups, group_size]` values, and a float16 scale for each group.

    Each candidate rounds the group at another step size. The codes with the least squared error
    win, together with their least-squares scale. There is one more negative number than positive
    ones, so the scale's sign is chosen to make the group's largest value negative.
    """
    zero, columns = 2 ** (bits - 1), groups.T.contiguous()  # sums across rows are the fast ones
    highest, lowest = columns.amax(0), columns.amin(0)
    unit = torch.where(highest > -lowest, highest, lowest) / -_SEARCH_STEPS
    values = _divide(columns, unit).round_()
    best_fit, best_scale = torch.zeros_like(unit), torch.zeros_like(unit)
    numbers, products = torch.empty_like(values), torch.empty_like(values)
    for candidate in _CANDIDATES[bits]:
        torch.mul(values, candidate / _SEARCH_STEPS, out=numbers).round_().clamp_(-zero, zero - 1)
        dot = torch.mul(values, numbers, out=products).sum(0)
        scale = dot / numbers.square_().sum(0).clamp_(min=1)
        fit = dot * scale  # the squared error is the group's sum of squares minus this
        best_scale = torch.where(fit > best_fit, scale, best_scale)
        best_fit = torch.maximum(fit, best_fit)
    scales = (best_scale * unit).half()
    codes = _divide(groups, scales.float()[:, None]).round_().clamp_(-zero, zero - 1).add_(zero)
    return codes.to(torch.uint8), scales


def _divide(values: Tensor, divisors: Tensor) -> Tensor:
    """Divides, and gives 0 where the divisor is 0."""
    return values / torch.where(divisors == 0, torch.inf, divisors)
