"""Runs quantized experts with FlashInfer's `cutlass_fused_moe`.

One call sorts the choices by expert, quantizes the activations, runs both matmuls and the
activation, and adds up each token's results. It skips an expert id of -1, never waits for the GPU,
and takes its workspace from torch's allocator, so a CUDA graph can capture it.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.cuda.attention import flashinfer_backend
from baton.kernels.cuda.launch import cdiv
from baton.kernels.cuda.moe.expert_layer import (
    ExpertKernel,
    ExpertLayer,
    quantized,
    stack_codes,
    stack_fp8,
    stack_rows,
)
from baton.kernels.cuda.moe.experts import CudaExpertProjection
from baton.kernels.cuda.moe.routing import ExpertAssignments
from baton.kernels.cuda.quantized_activations import swizzle_scales
from baton.kernels.cuda.trials.trial import Candidate
from baton.kernels.params import SWIGLU, GluParams
from baton.kernels.reference.activation_quantization import FP8_PER_GROUP, MXFP8, NVFP4

_ALIGNMENT = 128  # FP4 experts are padded to multiples of this, in both of their sizes
_MAX_GROWTH = 1.125  # the most that this padding may multiply their memory by
# FlashInfer keeps one tuning range for the whole process. Larger batches get the last size's tiles.
_TUNED_TOKENS = 4096
_HOPPER, _BLACKWELL = (90,), (100, 103, 120, 121)

Arguments = dict[str, Any]  # of `cutlass_fused_moe`


@dataclass(frozen=True)
class _FusedExperts:
    """An `ExpertsFn` that holds all arguments but those of a batch."""

    arguments: Arguments

    def __call__(self, x: Tensor, assigned: ExpertAssignments, residual: Tensor | None) -> Tensor:
        flashinfer, width = import_module("flashinfer"), x.shape[1]
        if padding := self.arguments["fc2_expert_weights"].shape[1] - width:
            x = pad(x, (0, padding))
        out, scales = torch.empty_like(x), None
        if self.arguments.get("use_mxfp8_act_scaling"):
            x, scales = flashinfer.mxfp8_quantize(x, is_sf_swizzled_layout=True, backend="cuda")
        flashinfer.fused_moe.cutlass_fused_moe(
            *(x, assigned.topk_ids, assigned.topk_weights),
            input_sf=scales,
            output=out,
            output_dtype=out.dtype,
            use_fused_finalize=False,  # it adds with atomics, so its results would vary
            tune_max_num_tokens=_TUNED_TOKENS,
            **self.arguments,
        )
        return out[:, :width].contiguous() if residual is None else out[:, :width] + residual

    def run_padding(self, layer: ExpertLayer, num_tokens: int) -> None:
        """Runs a batch in which no token has an expert."""
        x = torch.zeros(num_tokens, layer.hidden_size, dtype=layer.dtype, device=layer.device)
        weights = x.new_zeros(num_tokens, layer.routing.top_k, dtype=torch.float32)
        topk_ids = torch.full_like(weights, -1, dtype=torch.int32)
        self(x, ExpertAssignments(topk_ids, weights, topk_ids[:0], topk_ids[:0]), None)


def candidates(layer: ExpertLayer, capability: int) -> list[Candidate[ExpertKernel]]:
    """Returns FlashInfer's fused kernels, each with the reason why it cannot run this layer."""
    fp8, nvfp4 = ExpertKernel(_prepare_fp8, FP8_PER_GROUP), ExpertKernel(_prepare_nvfp4, NVFP4)
    kinds = [
        ("cutlass_fp8", "fp8_block", _HOPPER, fp8),
        ("cutlass_nvfp4", "nvfp4", _BLACKWELL, nvfp4),
        ("cutlass_mxfp4", "mxfp4", _BLACKWELL, ExpertKernel(_prepare_mxfp4, MXFP8)),
        ("cutlass_mxfp4_a16", "mxfp4", _HOPPER, ExpertKernel(_prepare_mxfp4_a16)),
    ]
    found = []
    for name, weight_format, capabilities, kernel in kinds:
        why = layer.why_not(weight_format, capability, capabilities) or _why_unsupported(layer)
        missing = None if why else flashinfer_backend.why_unavailable(layer.device, layer.dtype)
        if not (why or missing):
            missing = _why_not_built(capability) or (_why_no_nvcc() if kernel is fp8 else None)
        candidate = Candidate(f"flashinfer.{name}", kernel, why, missing)
        found.append(replace(candidate, quantizes_activations=kernel.activations is not None))
    return found


def _why_unsupported(layer: ExpertLayer) -> str | None:
    if not _activation_name(layer):
        return "FlashInfer does not have this activation"
    if layer.routing.token_to_experts is not None:
        return "FlashInfer cannot give a token the same expert twice, as routing by token id may"
    hidden, inner = layer.hidden_size, layer.intermediate_size
    if _padded(hidden) * _padded(inner) > _MAX_GROWTH * hidden * inner:
        return f"padding the experts to multiples of {_ALIGNMENT} would take too much memory"
    if "nvfp4" in layer.formats and not layer.fp4_input_scales:
        return (
            "it needs a checkpoint that is calibrated for 4-bit activations, "
            "with one global scale for each expert's gate and up projection"
        )
    return None


@cache
def _why_not_built(capability: int) -> str | None:
    """FlashInfer would otherwise compile over a hundred CUTLASS files while the worker starts."""
    name = f"gen_cutlass_fused_moe_sm{min(capability, 120)}_module"  # sm_121 has sm_120's
    try:
        if getattr(import_module("flashinfer.jit.fused_moe"), name)().is_compiled:
            return None
    except Exception as error:  # it writes the module's sources to its cache
        return f"FlashInfer cannot look for its MoE kernels ({error})"
    return (
        "FlashInfer has no prebuilt MoE kernels for this GPU, and building them takes very long; "
        "run `flashinfer install-jit-cache-wheel --mode minimal`"
    )


def _why_no_nvcc() -> str | None:
    """FlashInfer builds its FP8 matmuls for each shape, and looks for nvcc in this order."""
    home = os.environ.get("CUDA_HOME")
    nvcc = os.environ.get("TRTLLM_DG_NVCC_COMPILER") or (f"{home}/bin/nvcc" if home else "nvcc")
    if shutil.which(nvcc):
        return None
    return "FlashInfer's FP8 experts need nvcc even with flashinfer-jit-cache; set CUDA_HOME"


def _activation_name(layer: ExpertLayer) -> str | None:
    """Returns the name of the layer's `ActivationType`, if FlashInfer has it."""
    if not layer.weight.up.is_gated:
        return "Relu2" if layer.glu.activation == "relu2" else None
    if layer.glu.activation == "silu":
        return "Swiglu"
    return "GegluTanh" if layer.glu == GluParams("gelu_tanh") else None


def _prepare_fp8(layer: ExpertLayer) -> _FusedExperts:
    up, down = (stack_fp8(each, by_block=True) for each in (layer.weight.up, layer.weight.down))
    options = {"use_deepseek_fp8_block_scale": True, "profile_ids": [-1, -1]}  # it has no tuning
    experts = _create(layer, [up[0], down[0]], [up[1], down[1]], options)
    for num_tokens in fp8_warm_up_sizes(layer.max_num_tokens):
        experts.run_padding(layer, num_tokens)
    return experts


def fp8_warm_up_sizes(max_num_tokens: int) -> list[int]:
    """Returns a batch size for each tile that the FP8 matmuls may choose, and so compile.

    The tile can change after each multiple of 8 up to 64, and after each multiple of 128. Below 32
    tokens, or 64 on an H20, the matmuls also swap their operands.

    The largest comes first. In ascending order, torch would keep a workspace for each of the sizes,
    and those would fill the GPU.
    """
    sizes = 31, 63, *range(8, 65, 8), *range(128, max_num_tokens + 128, 128)
    return sorted({min(size, max_num_tokens) for size in sizes}, reverse=True)


def _prepare_nvfp4(layer: ExpertLayer) -> _FusedExperts:
    assert layer.fp4_input_scales
    codes, scales = _stack_fp4(layer)
    projections = layer.weight.up, layer.weight.down
    quant_scales: list[Tensor] = []
    for projection, blocks, input_scale in zip(
        projections, scales, layer.fp4_input_scales, strict=True
    ):
        row_scales = quantized(projection).row_scales
        assert row_scales is not None
        to_codes = row_scales.new_full([], 1 / input_scale)
        quant_scales += to_codes, _swizzled(blocks), row_scales[:, 0] * input_scale
    return _tuned(layer, _create(layer, _as_int64(codes), quant_scales, {}))


def _prepare_mxfp4(layer: ExpertLayer) -> _FusedExperts:
    codes, (up, down) = _stack_fp4(layer)
    ones = torch.ones(layer.num_experts, dtype=torch.float32, device=layer.device)
    scales, options = [_swizzled(up), ones, _swizzled(down), ones], {"use_mxfp8_act_scaling": True}
    return _tuned(layer, _create(layer, _as_int64(codes), scales, options))


def _prepare_mxfp4_a16(layer: ExpertLayer) -> _FusedExperts:
    library, (codes, scales) = import_module("flashinfer.fused_moe"), _stack_fp4(layer)
    codes = [library.interleave_moe_weights_for_sm90_mixed_gemm(each, "fp4") for each in codes]
    fold: Callable[[Tensor], Tensor] = library.interleave_moe_scales_for_sm90_mixed_gemm
    scales = [fold(each).view(torch.int32) for each in scales]
    return _tuned(layer, _create(layer, codes, scales, {"use_w4_group_scaling": True}))


def _create(
    layer: ExpertLayer, codes: list[Tensor], quant_scales: list[Tensor], options: Arguments
) -> _FusedExperts:
    """Adds the layer's biases and activation to its converted up and down projections."""
    activations = import_module("flashinfer.fused_moe").ActivationType
    arguments = {
        "fc1_expert_weights": codes[0],
        "fc2_expert_weights": codes[1],
        "quant_scales": quant_scales,
        "activation_type": activations[_activation_name(layer)],
    }
    for name, (projection, outputs, _) in zip(("fc1", "fc2"), _padded_shapes(layer), strict=True):
        if projection.bias is not None:
            arguments[f"{name}_expert_biases"] = stack_rows(projection, projection.bias, outputs)
    if _activation_name(layer) == "Swiglu" and (glu := layer.glu) != SWIGLU:
        for name, value in {"alpha": glu.alpha, "beta": glu.up_offset, "limit": glu.limit}.items():
            shape = [layer.num_experts]
            arguments[f"swiglu_{name}"] = codes[0].new_full(shape, value, dtype=torch.float32)
    return _FusedExperts(arguments | options)


def _tuned(layer: ExpertLayer, experts: _FusedExperts) -> _FusedExperts:
    """Has FlashInfer time its tiles for all batch sizes, which it does once for each shape."""
    with import_module("flashinfer").autotune():
        experts.run_padding(layer, 1)
    return experts


def _stack_fp4(layer: ExpertLayer) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the padded codes of the up and the down projection, and their scales, as bytes."""
    codes, scales = [], []
    for projection, outputs, inputs in _padded_shapes(layer):
        weight = quantized(projection)
        codes.append(stack_codes(projection, outputs, inputs))
        groups = inputs // weight.layout.group_size
        scales.append(stack_rows(projection, weight.scales, outputs, groups))
    return codes, scales


def _padded_shapes(layer: ExpertLayer) -> list[tuple[CudaExpertProjection, int, int]]:
    """Returns each projection, with the outputs and the inputs of one of its padded matrices."""
    hidden, inner = _padded(layer.hidden_size), _padded(layer.intermediate_size)
    return [(layer.weight.up, inner, hidden), (layer.weight.down, hidden, inner)]


def _padded(size: int) -> int:
    return cdiv(size, _ALIGNMENT) * _ALIGNMENT


def _swizzled(scales: Tensor) -> Tensor:
    return swizzle_scales(scales.flatten(0, 1)).view(scales.shape).view(torch.int32)


def _as_int64(codes: list[Tensor]) -> list[Tensor]:
    """FlashInfer recognizes the weights for FP4 tensor cores by this dtype."""
    return [each.view(torch.int64) for each in codes]
