"""Describes an MoE layer to the libraries' kernels, and converts its weights to their layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.cuda.moe.experts import CudaExpertProjection, CudaExpertWeights, ExpertsFn
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight, WordLayout, unpack_quantized
from baton.kernels.params import GluParams, MoERouting
from baton.kernels.reference.activation_quantization import ActivationFormat

_UNPACK_BYTES = 2**26  # this many bytes of codes are unpacked at a time, or else one expert's
_FORMATS = {
    "fp8_block": "FP8 in whole blocks of 128 x 128",
    "fp8_channel": "FP8 with a scale for each channel or matrix",
    "mxfp4": "MXFP4, in shards that start with a whole group",
    "nvfp4": "NVFP4, in shards that start with a whole group",
}


@dataclass(frozen=True)
class ExpertLayer:
    """This rank's part of one MoE layer, with its weights in the portable layout."""

    weight: CudaExpertWeights
    routing: MoERouting
    glu: GluParams
    dtype: torch.dtype
    device: torch.device
    max_num_tokens: int  # in one call of `run_experts`
    has_shared_weights: bool = False  # as in `TrialContext`

    @property
    def num_experts(self) -> int:
        return self.weight.down.weight.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.weight.down.weight.shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.weight.down.weight.shape[2]

    @property
    def formats(self) -> set[str]:
        """The keys of `_FORMATS` that describe both projections."""
        return _formats_of(self.weight.up.weight) & _formats_of(self.weight.down.weight)

    @cached_property
    def fp4_input_scales(self) -> tuple[float, float] | None:
        """`CudaExpertWeights.input_scales`, if each NVFP4 projection has a single global scale."""
        if not self.weight.input_scales or "nvfp4" not in self.formats:
            return None
        row_scales = (quantized(each).row_scales for each in (self.weight.up, self.weight.down))
        is_single = all(each is not None and (each == each[:, :1]).all() for each in row_scales)
        return self.weight.input_scales if is_single else None

    def why_not(self, weight_format: str, capability: int, supported: Sequence[int]) -> str | None:
        """Returns why a library's kernel for this format and these GPUs cannot run the layer."""
        if weight_format not in self.formats:
            return f"it is for {_FORMATS[weight_format]}"
        if capability not in supported:
            return f"it is for {', '.join(f'sm_{each}' for each in supported)}"
        if self.dtype != torch.bfloat16:
            return "it is for bfloat16 activations"
        if self.has_shared_weights:
            return "it needs a layout of its own, and the weight cache shares these weights"
        return None


@dataclass(frozen=True)
class ExpertKernel:
    """A library's implementation of the experts."""

    # Returns the kernel with a converted copy of the weights, ready for any number of tokens.
    prepare: Callable[[ExpertLayer], ExpertsFn]
    activations: ActivationFormat | None = None  # the format of both matmuls' inputs


def _formats_of(weight: Tensor | CudaQuantizedWeight) -> set[str]:
    """A matrix with a single block of columns has both block scales and channel scales."""
    if isinstance(weight, Tensor) or weight.layout.column_offset:
        return set()
    layout, has_row_scales = weight.layout, weight.row_scales is not None
    groups = layout.element, layout.group_size, layout.byte_scales, has_row_scales
    is_fp8 = layout.element == "fp8" and not has_row_scales
    found = {
        "fp8_block": is_fp8 and _has_whole_blocks(layout),
        "fp8_channel": is_fp8 and layout.num_groups == 1,
        "mxfp4": groups == ("fp4", 32, "e8m0", False),
        "nvfp4": groups == ("fp4", 16, "e4m3", True),
    }
    return {name for name, matches in found.items() if matches}


def _has_whole_blocks(layout: WordLayout) -> bool:
    is_square = layout.block_rows == layout.group_size == FP8_BLOCK_SIZE
    return is_square and layout.in_features == layout.num_groups * FP8_BLOCK_SIZE


def stack_rows(projection: CudaExpertProjection, tensor: Tensor, *shape: int) -> Tensor:
    """Reorders a projection's tensor as the libraries want it: the up rows, then the gate's.

    Each expert's part for each matrix is padded with zeros to `shape`.
    """
    parts = [tensor[:, 1::2], tensor[:, 0::2]] if projection.is_gated else [tensor]
    missing = [wanted - size for wanted, size in zip(shape, parts[0].shape[1:], strict=True)]
    padding = [each for count in reversed(missing) for each in (0, count)]
    return torch.cat([pad(part, padding) for part in parts], dim=1)


def stack_codes(projection: CudaExpertProjection, outputs: int, inputs: int) -> Tensor:
    """Returns the codes as bytes in the order of their columns, arranged by `stack_rows`."""
    weight = quantized(projection)
    num_experts, row_bytes = len(weight.words), inputs * weight.layout.bits // 8
    num_rows = 2 * outputs if projection.is_gated else outputs
    out = weight.words.new_empty(num_experts, num_rows, row_bytes, dtype=torch.uint8)
    count = max(1, _UNPACK_BYTES // out[0].nbytes)
    for words, target in zip(
        torch.split(weight.words, count), torch.split(out, count), strict=True
    ):
        codes = unpack_quantized(replace(weight, words=words)).codes
        target.copy_(stack_rows(projection, codes, outputs, row_bytes))
    return out


def stack_fp8(projection: CudaExpertProjection, *, by_block: bool) -> tuple[Tensor, Tensor]:
    """Returns FP8 codes, and float32 scales for each block or else for each row."""
    weight = quantized(projection)
    (_, num_rows, inputs), num_matrices = weight.shape, 2 if projection.is_gated else 1
    scales = unpack_quantized(replace(weight, words=weight.words[:1])).scales.float()
    scales = stack_rows(projection, scales, scales.shape[1] // num_matrices, scales.shape[2])
    if not by_block:
        scales = scales[:, :, 0].repeat_interleave(weight.layout.block_rows, dim=1)
    codes = stack_codes(projection, num_rows // num_matrices, inputs)
    return codes.view(torch.float8_e4m3fn), scales


def quantized(projection: CudaExpertProjection) -> CudaQuantizedWeight:
    """Returns the weight of a projection that is known to be quantized."""
    assert isinstance(projection.weight, CudaQuantizedWeight)
    return projection.weight
