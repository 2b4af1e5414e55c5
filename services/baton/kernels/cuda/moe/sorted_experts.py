"""Runs FP8 experts with a library's grouped matmul, which takes its rows sorted by expert.

One Triton kernel prepares the input of each matmul: it sorts or activates the rows, and quantizes
them. All sizes that depend on the routes stay on the GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention import flashinfer_backend
from baton.kernels.cuda.device_math import activate, gated
from baton.kernels.cuda.launch import cdiv, launch, next_pow2, num_sms
from baton.kernels.cuda.moe.expert_layer import ExpertKernel, ExpertLayer, stack_fp8
from baton.kernels.cuda.moe.experts import sum_choices
from baton.kernels.cuda.moe.routing import ExpertAssignments
from baton.kernels.cuda.quantized_activations import encode, scale_for
from baton.kernels.cuda.trials.trial import Candidate
from baton.kernels.params import GluParams
from baton.kernels.reference.activation_quantization import (
    FP8_PER_GROUP,
    FP8_PER_TOKEN,
    ActivationFormat,
)

_ROW_ALIGNMENT = 4  # each expert's rows start at a multiple of this, so that their scales align
_TORCH_MAX_EXPERTS = 1023
_PROGRAMS_PER_SM = 8

# Multiplies the sorted codes and their scales with the weights' codes and scales. Its last argument
# has the first row of each expert, and then the end of the last expert's rows.
GroupedMatmul = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class _SortedExperts:
    """An `ExpertsFn` that holds each projection's codes and scales, as `stack_fp8` returns them."""

    matmul: GroupedMatmul
    activations: ActivationFormat
    glu: GluParams
    up: tuple[Tensor, Tensor]
    down: tuple[Tensor, Tensor]

    def __call__(self, x: Tensor, assigned: ExpertAssignments, residual: Tensor | None) -> Tensor:
        num_experts, num_choices = len(assigned.counts), assigned.topk_ids.numel()
        max_rows = num_choices + min(num_experts, num_choices) * (_ROW_ALIGNMENT - 1)
        max_rows = cdiv(max_rows, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        starts, rows = (assigned.counts.new_empty(size) for size in (num_experts + 1, num_choices))
        for (weight, weight_scales), glu in (self.up, None), (self.down, self.glu):
            width = weight.shape[2]
            codes = x.new_empty(max_rows, width, dtype=torch.uint8)
            group_size = self.activations.group_size or next_pow2(width)
            scales = x.new_empty(max_rows, cdiv(width, group_size), dtype=torch.float32)
            launch(
                _quantize_sorted,
                (min(max_rows, _PROGRAMS_PER_SM * num_sms(x.device)),),
                *(x, codes, scales, starts, rows),
                *(assigned.counts, assigned.queues, assigned.queues.shape[1]),
                GLU=glu,
                INPUTS=x.shape[1],
                WIDTH=width,
                TOP_K=assigned.topk_ids.shape[1],
                EXPERTS=num_experts,
                ALIGNMENT=_ROW_ALIGNMENT,
                MAX=self.activations.max_value,
                GROUP=group_size,
                BLOCK_E=next_pow2(num_experts + 1),
                BLOCK=next_pow2(width),
                num_warps=min(16, max(4, next_pow2(width) // 1024)),
            )
            x = self.matmul(codes.view(weight.dtype), scales, weight, weight_scales, starts)
        return sum_choices(x, assigned, residual, rows)


def candidates(layer: ExpertLayer, capability: int) -> list[Candidate[ExpertKernel]]:
    """Returns the grouped matmuls, each with the reason why it cannot run this layer."""
    why_bias = None if layer.weight.up.bias is None else "the experts have biases"
    why_not_torch = layer.why_not("fp8_channel", capability, [90]) or why_bias
    if layer.hidden_size % 16 or layer.intermediate_size % 16:
        why_not_torch = why_not_torch or "the experts' sizes are not multiples of 16"
    if layer.num_experts > _TORCH_MAX_EXPERTS:
        why_not_torch = why_not_torch or f"there are more than {_TORCH_MAX_EXPERTS} experts"
    # FlashInfer refuses several groups on sm_120, where its kernel is wrong.
    why = layer.why_not("fp8_block", capability, [100, 103]) or why_bias
    missing = None if why else flashinfer_backend.why_unavailable(layer.device, layer.dtype)
    by_token = _kernel(_torch_matmul, FP8_PER_TOKEN)
    by_group = _kernel(_flashinfer_matmul, FP8_PER_GROUP)
    return [
        Candidate("torch.grouped_fp8", by_token, why_not_torch, quantizes_activations=True),
        Candidate("flashinfer.grouped_fp8", by_group, why, missing, quantizes_activations=True),
    ]


def _kernel(matmul: GroupedMatmul, activations: ActivationFormat) -> ExpertKernel:
    def prepare(layer: ExpertLayer) -> _SortedExperts:
        stack = partial(stack_fp8, by_block=activations.group_size is not None)
        up, down = stack(layer.weight.up), stack(layer.weight.down)
        return _SortedExperts(matmul, activations, layer.glu, up, down)

    return ExpertKernel(prepare, activations)


def _torch_matmul(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, starts: Tensor
) -> Tensor:
    return torch._scaled_grouped_mm(
        x, weight.mT, scales.flatten(), weight_scales, starts[1:], out_dtype=torch.bfloat16
    )


def _flashinfer_matmul(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, starts: Tensor
) -> Tensor:
    out: Tensor = import_module("flashinfer.gemm").group_gemm_fp8_nt_groupwise(
        x, weight, scales, weight_scales, starts, scale_major_mode="K", out_dtype=torch.bfloat16
    )
    return out


@triton.jit(do_not_specialize=["queue_size"])
def _quantize_sorted(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, starts: tl.tensor, rows: tl.tensor,
    counts: tl.tensor, queues: tl.tensor, queue_size: tl.tensor,
    GLU: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr, ALIGNMENT: tl.constexpr, MAX: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the codes and scales of each sorted row that stands for a choice.

    Without `GLU`, `x` has a row for each token, and the kernel also writes `starts` and each
    choice's place in `rows`. With it, `x` is the sorted result of the up projection.
    """
    expert_ids = tl.arange(0, BLOCK_E)
    sizes = tl.load(counts + expert_ids, expert_ids < EXPERTS, other=0)
    sizes = (sizes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    ends = tl.cumsum(sizes, 0)
    if GLU is None:
        tl.store(
            starts + expert_ids, ends - sizes, (expert_ids <= EXPERTS) & (tl.program_id(0) == 0)
        )
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    group = tl.arange(0, BLOCK // GROUP)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    for index in range(tl.program_id(0), tl.sum(sizes, 0), tl.num_programs(0)):
        expert = tl.sum((ends <= index).to(tl.int32), 0).to(tl.int64)
        queue_index = index - tl.sum(tl.where(ends <= index, sizes, 0), 0)
        if queue_index < tl.load(counts + expert):
            row = tl.cast(index, tl.int64)
            if GLU is None:
                choice = tl.load(queues + expert * queue_size + queue_index)
                tl.store(rows + choice, index)
                source = x + (choice // TOP_K).to(tl.int64) * INPUTS + column
            else:
                source = x + row * INPUTS + column
            values = tl.load(source, column < WIDTH, other=0.0).to(tl.float32)
            if INPUTS > WIDTH:
                gate = tl.load(source + WIDTH, column < WIDTH, other=0.0).to(tl.float32)
                values = gated(gate, values, GLU)
            elif GLU is not None:
                values = activate(values, tl.constexpr(GLU.activation))
            values = _round_to_bfloat16(tl.where(column < WIDTH, values, 0.0))
            scale = scale_for(tl.max(tl.abs(values), 1), MAX)
            tl.store(scales + row * GROUPS + group, scale, group < GROUPS)
            found = encode(values / scale[:, None], MAX, False).to(tl.uint8)
            tl.store(codes + row * WIDTH + column, found, column < WIDTH)


@triton.jit
def _round_to_bfloat16(values: tl.tensor) -> tl.tensor:
    """Rounds as the other kernels do before they quantize, so that one reference fits all.

    Unlike a conversion, this also rounds to nearest in Triton's interpreter.
    """
    bits = values.to(tl.int32, bitcast=True)
    return (bits + 0x7FFF + (bits >> 16 & 1) & -0x10000).to(tl.float32, bitcast=True)
