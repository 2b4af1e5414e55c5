"""Dense matmuls: cuBLAS for plain weights, and Triton or a library's kernel for quantized ones."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda import quantized_matmul
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight


class LibraryMatrix(Protocol):
    """A quantized weight that has been prepared for one library's matmul."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def matmul(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        """Returns `residual + x @ weight.T + bias` for one or more rows, overwriting `residual`."""


Matrix = Tensor | CudaQuantizedWeight | LibraryMatrix  # [out_features, in_features]


@dataclass(eq=False)
class CudaLinearWeight:
    """The weight and the bias of a linear layer.

    For a gated MLP, `weight` is gate_proj's output features followed by up_proj's. If a library's
    kernel wins the layer's trial, `linear_choice` replaces `weight` with a `LibraryMatrix`.
    """

    weight: Matrix
    bias: Tensor | None
    kernel_name: str | None = field(default=None, init=False)  # None before the trial

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)


def linear(x: Tensor, weight: CudaLinearWeight, residual: Tensor | None = None) -> Tensor:
    """Returns `residual + x @ weight.T + bias`, overwriting `residual`."""
    matrix, bias = weight.weight, weight.bias
    if isinstance(matrix, Tensor):
        return cublas_matmul(x, matrix, bias, residual)
    if not len(x):
        return x.new_empty(0, matrix.shape[0]) if residual is None else residual
    if not isinstance(matrix, CudaQuantizedWeight):
        return matrix.matmul(x, bias, residual)
    if len(x) <= quantized_matmul.MAX_FUSED_ROWS:
        return quantized_matmul.matmul(x, matrix, bias, residual)
    return cublas_matmul(x, quantized_matmul.dequantize(matrix, x.dtype), bias, residual)


def cublas_matmul(
    x: Tensor, matrix: Tensor, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    """Returns `residual + x @ matrix.T + bias`, overwriting `residual`."""
    if residual is None:
        return functional.linear(x, matrix, bias)
    residual.addmm_(x, matrix.T)
    return residual if bias is None else residual.add_(bias)


def linear_float32(x: Tensor, weight: CudaLinearWeight) -> Tensor:
    """Returns `x @ weight.T + bias` in float32. It never quantizes `x`."""
    if isinstance(weight.weight, CudaQuantizedWeight):
        return quantized_matmul.matmul(x, weight.weight, weight.bias, dtype=torch.float32)
    assert isinstance(weight.weight, Tensor)
    if not len(x):
        return x.new_empty(0, len(weight.weight), dtype=torch.float32)
    if not x.is_cpu and x.dtype != torch.float32:  # torch has no `out_dtype` on a CPU
        out = torch.mm(x, weight.weight.T, out_dtype=torch.float32)
    else:
        out = torch.mm(x.float(), weight.weight.T.float())
    return out if weight.bias is None else out.add_(weight.bias)


def per_head_linear(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each head of `x` by its own one of `matrices`, `[heads, out_dim, in_dim]`."""
    num_heads, out_dim, in_dim = matrices.shape
    out = x.new_empty(len(x), num_heads, out_dim)
    # cuBLAS reads and writes the transposed views through their strides, so nothing is copied.
    by_head = x.view(len(x), num_heads, in_dim).transpose(0, 1)
    torch.bmm(by_head, matrices.mT, out=out.transpose(0, 1))
    return out.flatten(1)
