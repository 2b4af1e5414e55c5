"""`--quantization`: which matrices of an unquantized checkpoint are quantized at load, and how.

Workers exchange KV, so the result must be the same on every machine. The code therefore uses only
operations that IEEE 754 rounds exactly, and sums only integers that a float32 holds exactly.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.quantized import WeightLayout
from baton.models.quantization.format import StoredSlice, WeightEncoding
from baton.models.quantization.fp8 import FP8_BY_BLOCK

_Floats = NDArray[np.float32]

_GROUP_SIZE = 32
ENCODINGS = {
    "fp8": FP8_BY_BLOCK,
    "int8": WeightEncoding(WeightLayout("int8", _GROUP_SIZE, torch.float16)),
    "int4": WeightEncoding(WeightLayout("int4", _GROUP_SIZE, torch.float16)),
}
# The projections of attention, MLPs and experts. That leaves out routers, gates with few outputs
# and DeepSeek V4's compressors, which are small and sensitive.
_PROJECTION = re.compile(
    r"(model\.layers|mtp\.layers|mtp)\.\d+\.(?!.*\bcompressor\.).*\.(?!weights_)"
    r"(\w+_proj(_with_mqa|_qkvz?|_z)?|wk|wq_b)"
)
_VOCABULARY = re.compile(r"lm_head|model\.embed_tokens\w*")
_FP8_MAX = 448
# The magnitudes to which the search for an int8 scale tries to scale a group's largest value.
_CANDIDATES = (124.0, 125.0, 126.0, 127.0, 128.0)
_SEARCH_STEPS = 4096  # the search rounds values to this many steps, so that its sums are exact
_CHUNK_VALUES = 2**18  # few enough that the search works within the CPU's cache
_FP8_CHUNK_VALUES = 2**20


def encoding_for(quantization: str, module: str) -> WeightEncoding | None:
    """Returns the encoding that `--quantization` gives a module, or None if it is left alone."""
    if _PROJECTION.fullmatch(module):
        return ENCODINGS[quantization]
    return ENCODINGS["int8"] if quantization != "fp8" and _VOCABULARY.fullmatch(module) else None


def quantize(matrix: Tensor, encoding: WeightEncoding) -> StoredSlice:
    """Quantizes a matrix to one of `ENCODINGS`. Each block or group depends only on its own values.

    A value that is not finite, or is too large for the scales, gives a scale that is not finite.
    """
    layout, (num_rows, num_columns) = encoding.layout, matrix.shape
    codes = torch.empty(num_rows, num_columns * layout.bits // 8, dtype=torch.uint8)
    scales = torch.empty(encoding.scale_shape(matrix.shape), dtype=layout.scale_dtype)
    chunk_values = _FP8_CHUNK_VALUES if encoding == FP8_BY_BLOCK else _CHUNK_VALUES
    num_blocks = -(-chunk_values // (num_columns * encoding.block_rows))
    step = num_blocks * encoding.block_rows
    chunks = torch.split(matrix, step), torch.split(codes, step), torch.split(scales, num_blocks)
    if encoding == FP8_BY_BLOCK:
        for chunk in zip(*chunks, strict=True):
            _fill_fp8(*chunk)
    else:
        # The search takes many short steps, and torch's threads would wait for each other after
        # every one. With numpy, each thread works through its own chunks.
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(partial(_fill_integers, layout.bits), *chunks))
    return StoredSlice(codes, scales)


def _fill_fp8(matrix: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Writes codes and scales, such that each block's largest magnitude becomes the largest FP8."""
    size, (num_rows, num_columns) = FP8_BY_BLOCK.block_rows, matrix.shape
    padded = pad(matrix.float(), (0, -num_columns % size, 0, -num_rows % size))
    blocks = padded.reshape(len(scales), size, -1, size)
    scales.copy_(blocks.abs().amax((1, 3)).clamp(min=1e-20) / _FP8_MAX)
    scaled = (blocks / scales[:, None, :, None]).reshape(padded.shape)
    codes.view(torch.float8_e4m3fn).copy_(scaled[:num_rows, :num_columns])


def _fill_integers(bits: int, matrix: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Writes a scale for each group, and the codes that are nearest at that scale."""
    zero, (num_rows, num_columns) = 2 ** (bits - 1), matrix.shape
    padded = np.zeros((num_rows, scales.shape[1] * _GROUP_SIZE), np.float32)
    if matrix.dtype == torch.bfloat16:  # numpy lacks this type, which is a float32's upper half
        halves, words = matrix.view(torch.uint16).numpy(), padded.view(np.uint32)
        np.left_shift(halves, 16, out=words[:, :num_columns], dtype=np.uint32)
    else:
        padded[:, :num_columns] = matrix.numpy()
    groups = padded.reshape(-1, _GROUP_SIZE)
    with np.errstate(all="ignore"):  # the caller reports scales that are not finite
        found = _choose_scales(groups, bits).astype(np.float16)
        groups /= _as_divisor(found.astype(np.float32))[:, None]
        np.rint(groups, out=groups).clip(-zero, zero - 1, out=groups)
        groups += zero
        unpacked = padded[:, :num_columns].astype(np.uint8)
    codes.numpy()[:] = unpacked if bits == 8 else unpacked[:, 0::2] + 16 * unpacked[:, 1::2]
    scales.numpy()[:] = found.reshape(num_rows, -1)


def _choose_scales(groups: _Floats, bits: int) -> _Floats:
    """Returns a scale for each row of `groups`.

    There is one more negative number than positive ones, so the scale's sign makes the group's
    largest value negative. In 4 bits, that value becomes the lowest number. A search would lower
    the squared error by clipping it, but SmolLM2-1.7B's KL divergence would rise by a third.

    In 8 bits, each candidate rounds the group at another step size. The numbers with the least
    squared error win, and the result is their least-squares scale.
    """
    zero, values = 2 ** (bits - 1), groups.T.copy()  # sums across rows are the fast ones
    highest, lowest = values.max(axis=0), values.min(axis=0)
    largest: _Floats = np.where(highest > -lowest, highest, lowest)
    if bits == 4:
        return largest / np.float32(-zero)
    unit = largest / np.float32(-_SEARCH_STEPS)
    values /= _as_divisor(unit)
    np.rint(values, out=values)
    best_fit, best_scale, numbers = np.zeros_like(unit), np.zeros_like(unit), np.empty_like(values)
    for candidate in _CANDIDATES:
        np.rint(np.multiply(values, candidate / _SEARCH_STEPS, out=numbers), out=numbers)
        if candidate > zero - 1:
            numbers.clip(-zero, zero - 1, out=numbers)
        dot = np.einsum("ij,ij->j", values, numbers)
        scale = dot / np.maximum(np.einsum("ij,ij->j", numbers, numbers), 1)
        fit = dot * scale  # the squared error is the group's sum of squares minus this
        best_scale = np.where(fit > best_fit, scale, best_scale)
        best_fit = np.maximum(fit, best_fit)
    scales: _Floats = best_scale * unit
    return scales


def _as_divisor(scales: _Floats) -> _Floats:
    """Replaces zeros by infinity, so that a group without a scale becomes zeros."""
    return np.where(scales == 0, np.float32(np.inf), scales)
