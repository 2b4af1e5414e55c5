"""Dense matmuls on FP8 and FP4 tensor cores, by torch and FlashInfer, with quantized activations.

FP8 weights with float32 scales are read where `quantized_weight` has packed them: a word only
reorders columns that share a scale, and the activations are reordered alike. Formats with smaller
groups are converted to the libraries' layout.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.cuda.launch import cdiv, launch, tile_shape
from baton.kernels.cuda.quantized_activations import (
    SWIZZLE_GROUPS,
    SWIZZLE_ROWS,
    CudaActivations,
    code_dtype,
    quantize_activations,
    swizzle_scales,
)
from baton.kernels.cuda.quantized_matmul import epilogue
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight, WordLayout, unpack_quantized
from baton.kernels.reference.activation_quantization import (
    FP8_PER_GROUP,
    FP8_PER_TOKEN,
    MXFP4,
    MXFP8,
    NVFP4,
    ActivationFormat,
)

_Scaling: Any = functional.ScalingType  # torch's stubs lack the members
_Swizzle: Any = functional.SwizzleType
_ALIGNMENT = 16  # cuBLAS wants multiples of this for the rows and the outputs
# For up to 32 rows, FlashInfer takes a kernel on sm_100 that now and then uses a stale scale.
_FLASHINFER_ROWS = 64
_FINISH_BLOCK = 2048

# Multiplies activations with a weight's codes and scales, and returns the given dtype.
Multiply = Callable[[CudaActivations, Tensor, Tensor, torch.dtype], Tensor]


@dataclass(frozen=True)
class ScaledMatrix:
    """A weight as one of the libraries' scaled matmuls takes it."""

    shape: tuple[int, ...]
    codes: Tensor  # [out_features, bytes in a row], in FP8 or in pairs of FP4
    scales: Tensor
    activations: ActivationFormat
    multiply: Multiply
    row_multiple: int = _ALIGNMENT  # a batch is padded to a multiple of this
    row_scales: Tensor | None = None  # NVFP4's

    def matmul(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        """Returns `residual + x @ weight.T + bias`, overwriting `residual`."""
        padded_rows = cdiv(len(x), self.row_multiple) * self.row_multiple
        width = self.codes.shape[1] * (2 if self.activations.element == "fp4" else 1)
        inputs = quantize_activations(x, self.activations, padded_rows, width)
        # The libraries have one global scale for NVFP4, while each token and each of several
        # stacked matrices has its own. Without those scales, the sums would overflow a float16.
        is_unscaled = self.row_scales is not None
        dtype = torch.bfloat16 if is_unscaled else x.dtype
        product = self.multiply(inputs, self.codes, self.scales, dtype)[: len(x)]
        if not is_unscaled and bias is None and residual is None:
            return product
        out = x.new_empty(product.shape) if residual is None else residual
        scales = (inputs.token_scales, self.row_scales) if is_unscaled else (None, None)
        outputs = self.shape[0]
        rows, columns = tile_shape(outputs, _FINISH_BLOCK)
        grid = cdiv(len(x), rows), cdiv(outputs, columns)
        launch(_finish, grid, product, *scales, out, bias, residual, len(x), outputs, rows, columns)
        return out


def activation_format(layout: WordLayout) -> ActivationFormat:
    """Returns the format of the activations that go with FP8 or FP4 weights."""
    if layout.element == "fp4":
        return NVFP4 if layout.byte_scales == "e4m3" else MXFP4
    if layout.byte_scales:
        return MXFP8
    return FP8_PER_TOKEN if layout.num_groups == 1 else FP8_PER_GROUP


def why_torch_unsupported(weight: CudaQuantizedWeight, capability: int) -> str | None:
    """Returns why torch has no scaled matmul for this weight on this GPU, or None if it has one."""
    fmt = activation_format(weight.layout)
    if fmt == FP8_PER_TOKEN and capability < 89:
        return "FP8 tensor cores need sm_89 or later"
    if fmt == FP8_PER_GROUP:
        cuda = tuple(map(int, (torch.version.cuda or "99.0").split(".")[:2]))
        if capability != 90 or cuda < (12, 9):
            return "cuBLAS has FP8 block scales only on sm_90, from CUDA 12.9 on"
    if fmt in (MXFP8, NVFP4) and capability < 100:
        return "the format needs sm_100 or later"
    if fmt == MXFP4 and capability // 10 != 10:
        return "torch has MXFP4 only on sm_100 and sm_103"
    if fmt.element == "fp4" and not weight.layout.allows_fp4_activations:
        return "the checkpoint was not made for 4-bit activations"
    return _why_not_aligned(weight, fmt)


def for_torch(weight: CudaQuantizedWeight) -> ScaledMatrix:
    """Prepares a weight for `torch.nn.functional.scaled_mm`."""
    fmt, outputs = activation_format(weight.layout), weight.shape[0]
    if weight.layout.byte_scales:
        plain = unpack_quantized(weight)
        codes, scales = plain.codes.view(code_dtype(fmt)), swizzle_scales(plain.scales)
        recipe = _Scaling.BlockWise1x16 if fmt == NVFP4 else _Scaling.BlockWise1x32
        multiply = partial(_torch_swizzled, recipe)
        return ScaledMatrix(
            weight.shape, codes, scales, fmt, multiply, SWIZZLE_ROWS, weight.row_scales
        )
    codes, scales = weight.words.view(torch.float8_e4m3fn), weight.scales
    if fmt == FP8_PER_GROUP and weight.layout.block_rows == FP8_BLOCK_SIZE:
        # cuBLAS wants the scales of each block of rows to start at a multiple of 16 bytes.
        scales = functional.pad(scales, (0, -scales.shape[1] % 4)).T
        multiply = partial(_torch_blockwise, _Scaling.BlockWise128x128)
        return ScaledMatrix(weight.shape, codes, scales, fmt, multiply)
    # Where a shard or a stacked matrix ends inside a block, each row gets its own scales.
    by_row = scales.repeat_interleave(weight.layout.block_rows, dim=0)
    if fmt == FP8_PER_TOKEN:
        return ScaledMatrix(weight.shape, codes, by_row.view(1, outputs), fmt, _torch_rowwise)
    multiply = partial(_torch_blockwise, _Scaling.BlockWise1x128)
    return ScaledMatrix(weight.shape, codes, by_row.T.contiguous().T, fmt, multiply)


def why_flashinfer_unsupported(weight: CudaQuantizedWeight, capability: int) -> str | None:
    """Returns why FlashInfer has no matmul for this FP8 weight on this GPU, or None if it has one.

    Its matmul for sm_90 is left out, because that runs nvcc whenever a batch needs a new tile.
    """
    if capability // 10 not in (10, 12):
        return "it needs sm_100 or sm_120"
    fmt = activation_format(weight.layout)
    if fmt != FP8_PER_GROUP or weight.layout.block_rows != FP8_BLOCK_SIZE:
        return f"it needs whole blocks of {FP8_BLOCK_SIZE} x {FP8_BLOCK_SIZE}"
    return _why_not_aligned(weight, fmt)


def for_flashinfer(weight: CudaQuantizedWeight) -> ScaledMatrix:
    """Prepares a weight for FlashInfer's `gemm_fp8_nt_groupwise`."""
    codes, scales = weight.words.view(torch.float8_e4m3fn), weight.scales.T.contiguous()
    return ScaledMatrix(weight.shape, codes, scales, FP8_PER_GROUP, _flashinfer, _FLASHINFER_ROWS)


def _why_not_aligned(weight: CudaQuantizedWeight, fmt: ActivationFormat) -> str | None:
    layout = weight.layout
    if weight.shape[0] % _ALIGNMENT:
        return f"the outputs are not a multiple of {_ALIGNMENT}"
    if not fmt.group_size:
        return None
    multiple = fmt.group_size * (SWIZZLE_GROUPS if layout.byte_scales else 1)
    if layout.group_size != fmt.group_size:
        return f"the groups do not have {fmt.group_size} inputs"
    if layout.column_offset or layout.in_features % multiple:
        return f"the inputs do not begin and end at multiples of {multiple}"
    return None


def _torch_rowwise(x: CudaActivations, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    assert x.token_scales is not None
    left, right = (x.token_scales.view(-1, 1), _Scaling.RowWise), (scales, _Scaling.RowWise)
    return functional.scaled_mm(x.codes, codes.T, *left, *right, output_dtype=dtype)


def _torch_blockwise(
    recipe: Any, x: CudaActivations, codes: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    assert x.group_scales is not None
    left = x.group_scales.T, _Scaling.BlockWise1x128
    return functional.scaled_mm(x.codes, codes.T, *left, scales, recipe, output_dtype=dtype)


def _torch_swizzled(
    recipe: Any, x: CudaActivations, codes: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    assert x.group_scales is not None
    swizzle = _Swizzle.SWIZZLE_32_4_4
    arguments = x.codes, codes.T, x.group_scales, recipe, scales, recipe, swizzle, swizzle
    return functional.scaled_mm(*arguments, output_dtype=dtype)


def _flashinfer(x: CudaActivations, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    from flashinfer.gemm import gemm_fp8_nt_groupwise

    # Both scales must be contiguous, although FlashInfer's docstring calls one column-major.
    product: Tensor = gemm_fp8_nt_groupwise(
        x.codes, codes, x.group_scales, scales, "MN", out_dtype=dtype, backend="cutlass"
    )
    return product


@triton.jit(do_not_specialize=["num_rows"])
def _finish(
    product: tl.tensor, token_scales: tl.tensor, row_scales: tl.tensor, out: tl.tensor,
    bias: tl.tensor, residual: tl.tensor, num_rows: tl.tensor,
    OUTPUTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Applies what the library's matmul has not: NVFP4's global scales, the bias, the residual."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    element, mask = row * OUTPUTS + column, (row < num_rows) & (column < OUTPUTS)
    output = tl.minimum(column, OUTPUTS - 1)
    acc = tl.load(product + element, mask).to(tl.float32)
    if row_scales is not None:
        acc *= tl.load(token_scales + row, row < num_rows) * tl.load(row_scales + output)
    epilogue(acc, out, bias, residual, element, output, mask)
