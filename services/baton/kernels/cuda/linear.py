"""Dense matmuls: cuBLAS for 16-bit and 32-bit weights, and Triton for quantized ones."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda import quantized_matmul
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight


@dataclass(frozen=True)
class CudaLinearWeight:
    """The weight and the bias of a linear layer.

    For a gated MLP, `weight` is gate_proj's output features followed by up_proj's.
    """

    weight: Tensor | CudaQuantizedWeight  # [out_features, in_features]
    bias: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)


def linear(x: Tensor, weight: CudaLinearWeight, residual: Tensor | None = None) -> Tensor:
    """Returns `residual + x @ weight.T + bias`, overwriting `residual`."""
    matrix = weight.weight
    if isinstance(matrix, CudaQuantizedWeight):
        if len(x) <= quantized_matmul.MAX_FUSED_ROWS:
            return quantized_matmul.matmul(x, matrix, weight.bias, residual)
        matrix = quantized_matmul.dequantize(matrix, x.dtype)
    if residual is None:
        return functional.linear(x, matrix, weight.bias)
    residual.addmm_(x, matrix.T)
    return residual if weight.bias is None else residual.add_(weight.bias)


def linear_float32(x: Tensor, weight: CudaLinearWeight) -> Tensor:
    """Returns `x @ weight.T + bias` in float32."""
    if isinstance(weight.weight, CudaQuantizedWeight):
        return quantized_matmul.matmul(x, weight.weight, weight.bias, dtype=torch.float32)
    if not len(x):
        return x.new_empty(0, len(weight.weight), dtype=torch.float32)
    if not x.is_cpu and x.dtype != torch.float32:  # torch has no `out_dtype` on a CPU
        out = torch.mm(x, weight.weight.T, out_dtype=torch.float32)
    else:
        out = torch.mm(x.float(), weight.weight.T.float())
    return out if weight.bias is None else out.add_(weight.bias)
