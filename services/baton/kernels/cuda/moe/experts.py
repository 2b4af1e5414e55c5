"""The experts of an MoE layer, and their portable kernels: two grouped matmuls and a weighted sum.

The routing stays on the GPU, so that a CUDA graph can capture the layer. A *choice* is one of a
token's top-k experts, as in `ExpertAssignments`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.distributed.moe_dispatch import RoutedTokens
from baton.kernels.cuda.device_math import activate, dot, gated
from baton.kernels.cuda.launch import (
    TileConfig,
    cdiv,
    compute_capability,
    dot_block,
    launch,
    next_pow2,
    num_sms,
    stages_that_fit,
)
from baton.kernels.cuda.moe.routing import ExpertAssignments, assign_local_experts
from baton.kernels.cuda.quantized_matmul import matmul_tile, step_bytes
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight, WordLayout, pack_quantized
from baton.kernels.interface import ExpertWeights
from baton.kernels.params import GluParams, MoERouting
from baton.kernels.quantized import QuantizedWeight, Weight

# Each dtype has at most two tiles, so that the warm-up's smallest and largest steps compile all.
_SMALL_TILE = TileConfig(16, 64, warps=4, stages=4, block_k=128)
_LARGE_TILE = TileConfig(128, 256, warps=8, stages=3, block_k=64)
# Quantized weights need more registers, and most of all INT4 with four scale groups in a step.
_LARGE_QUANTIZED_TILE = TileConfig(128, 128, warps=8, stages=3, block_k=128)
_LARGE_4_BIT_TILE = TileConfig(64, 128, warps=8, stages=3, block_k=128)
_FLOAT32_TILE = TileConfig(16, 64, warps=4, stages=3, block_k=32)
_SMALL_TILE_MAX_LOAD = 16  # the small tile is used up to this many choices for the average expert
_SUM_COLUMNS = 1024
# A grouped matmul has at most this many programs for each SM. It is a multiple of the number that
# an SM runs at once, so that the last wave is full too.
_PROGRAMS_PER_SM = 12
# The buffers have room for all choices, though under expert parallelism most are other ranks'. A
# rank therefore runs at most this many received tokens at a time.
MAX_RECEIVED_TOKENS = 8192

StoredWeight = Tensor | CudaQuantizedWeight


@dataclass(frozen=True)
class CudaExpertProjection:
    """One projection of all of a layer's experts.

    If it is gated, the gate's and the up projection's rows alternate, so that one thread holds both
    operands of the activation. Their biases and scales alternate too.
    """

    weight: StoredWeight  # [num_experts, out_features, in_features]
    bias: Tensor | None = None  # [num_experts, out_features]
    is_gated: bool = False


class ExpertsFn(Protocol):
    """A kernel together with the weights of one layer, in the layout that it reads."""

    def __call__(self, x: Tensor, assigned: ExpertAssignments, residual: Tensor | None) -> Tensor:
        """Does what `run_experts` does, for at least one token."""


@dataclass
class CudaExpertWeights:
    """The stacked weights of a layer's experts."""

    up: CudaExpertProjection  # with the gate, if there is one
    down: CudaExpertProjection
    # The largest of the experts' `ExpertWeights.input_scales`, if any has them.
    input_scales: tuple[float, float] | None = None
    library_kernel: ExpertsFn | None = None

    def replace_with(self, kernel: ExpertsFn) -> None:
        """Makes a library's kernel run the layer. The projections keep only their shapes."""

        def freed(projection: CudaExpertProjection) -> CudaExpertProjection:
            assert isinstance(projection.weight, CudaQuantizedWeight)
            weight = projection.weight.map_tensors(lambda each: each.to("meta"))
            return CudaExpertProjection(weight, is_gated=projection.is_gated)

        self.up, self.down, self.library_kernel = freed(self.up), freed(self.down), kernel


def pack_experts(
    num_experts: int, experts: Iterable[ExpertWeights], dtype: torch.dtype, device: torch.device
) -> CudaExpertWeights:
    """Implements `KernelBackend.pack_experts`."""

    def allocate(matrix: StoredWeight, bias: Tensor | None, count: int) -> CudaExpertProjection:
        def empty(one: Tensor, kind: torch.dtype | None = None) -> Tensor:
            shape = num_experts, count * len(one), *one.shape[1:]
            return torch.empty(shape, dtype=kind or one.dtype, device=device)

        weight = empty(matrix, dtype) if isinstance(matrix, Tensor) else matrix.map_tensors(empty)
        return CudaExpertProjection(weight, None if bias is None else empty(bias, dtype), count > 1)

    def stored(matrix: Weight) -> StoredWeight:
        if not isinstance(matrix, QuantizedWeight):
            return matrix
        # For experts, `input_scales` says whether the activations may have 4 bits.
        return pack_quantized(replace(matrix, allows_fp4_activations=False), device)

    packed, input_scales = None, []
    for index, expert in zip(range(num_experts), experts, strict=True):
        gate_bias, up_bias, down_bias = expert.biases or (None, None, None)
        down, ups = (stored(expert.down), down_bias), [(stored(expert.up), up_bias)]
        if expert.gate is not None:
            ups.insert(0, (stored(expert.gate), gate_bias))
        packed = packed or CudaExpertWeights(allocate(*ups[0], len(ups)), allocate(*down, 1))
        _store_expert(packed.up, index, ups)
        _store_expert(packed.down, index, [down])
        input_scales += [expert.input_scales] if expert.input_scales else []
    assert packed
    if input_scales:
        up_scales, down_scales = zip(*input_scales, strict=True)
        packed.input_scales = max(up_scales), max(down_scales)
    return packed


def _store_expert(
    target: CudaExpertProjection, index: int, matrices: list[tuple[StoredWeight, Tensor | None]]
) -> None:
    """Copies one expert's matrices and their biases to the device, with their rows alternating."""
    layout, stacks = _kernel_args(target.weight)
    for offset, (matrix, bias) in enumerate(matrices):
        own_layout, parts = _kernel_args(matrix)
        assert own_layout == layout, "the experts of a layer must have the same format"
        for stack, part in zip((*stacks, target.bias), (*parts, bias), strict=True):
            if stack is None or part is None:
                assert stack is part, "the experts of a layer must have the same tensors"
            else:
                stack[index, offset :: len(matrices)] = part.to(stack.device)


def _kernel_args(weight: StoredWeight) -> tuple[WordLayout | None, tuple[Tensor | None, ...]]:
    if isinstance(weight, Tensor):
        return None, (weight, None, None, None)
    return weight.layout, weight.kernel_args


def run_local_experts(
    received: RoutedTokens,
    routing: MoERouting,
    weight: CudaExpertWeights,
    glu: GluParams,
    load: Tensor,
) -> Tensor:
    """Returns each token's weighted sum over those of its experts that this rank holds.

    The ids count the experts of all ranks. An id that is -1 or another rank's adds nothing,
    whatever its weight, and a token with only such ids gets zeros, whatever its row holds. Each
    local expert's number of tokens is added to `load`.
    """
    results = []
    for part in zip(*(torch.split(each, MAX_RECEIVED_TOKENS) for each in received), strict=True):
        assigned = assign_local_experts(tokens := RoutedTokens(*part), routing, load)
        results.append(run_experts(tokens.x, assigned, routing, weight, glu))
    return results[0] if len(results) == 1 else torch.cat(results)


def run_experts(
    x: Tensor,
    assigned: ExpertAssignments,
    routing: MoERouting,
    weight: CudaExpertWeights,
    glu: GluParams,
    residual: Tensor | None = None,
) -> Tensor:
    """Returns `residual` plus each token's weighted sum over the experts that it is assigned to."""
    if not len(x):
        return torch.empty_like(x)
    if weight.library_kernel:
        return weight.library_kernel(x, assigned, residual)
    up_tile, down_tile = (
        _choose_tile(x, each.weight, assigned, routing.num_experts)
        for each in (weight.up, weight.down)
    )
    hidden = grouped_matmul(x, weight.up, assigned, glu, up_tile)
    results = grouped_matmul(hidden, weight.down, assigned, tile=down_tile)
    return sum_choices(results, assigned, residual)


def sum_choices(
    results: Tensor,
    assigned: ExpertAssignments,
    residual: Tensor | None,
    rows: Tensor | None = None,
) -> Tensor:
    """Returns `residual` plus the weighted sum of each token's `results`.

    `rows` has the row of `results` for each choice. By default that is the choice itself.
    """
    (num_tokens, top_k), width = assigned.topk_ids.shape, results.shape[1]
    out, columns = results.new_empty(num_tokens, width), min(next_pow2(width), _SUM_COLUMNS)
    args = results, rows, assigned.topk_ids, assigned.topk_weights, residual, out
    launch(_sum_choices, (num_tokens, cdiv(width, columns)), *args, top_k, width, columns)
    return out


def _choose_tile(
    x: Tensor, weight: StoredWeight, assigned: ExpertAssignments, num_experts: int
) -> TileConfig:
    """Chooses a tile by the average load of `num_experts`, which counts those of all ranks."""
    is_small = assigned.topk_weights.numel() <= _SMALL_TILE_MAX_LOAD * num_experts
    large = _LARGE_TILE
    if isinstance(weight, CudaQuantizedWeight):
        has_four_groups = weight.layout.element == "int4" and weight.layout.scale_run <= 32
        # On sm_100, a step of 4-bit codes can have four sums, which would overflow tensor memory.
        has_four_sums = weight.layout.bits == 4 and compute_capability(x.device) // 10 in (10, 11)
        large = _LARGE_4_BIT_TILE if has_four_groups or has_four_sums else _LARGE_QUANTIZED_TILE
    return _FLOAT32_TILE if x.dtype == torch.float32 else _SMALL_TILE if is_small else large


def grouped_matmul(
    x: Tensor,
    projection: CudaExpertProjection,
    assigned: ExpertAssignments,
    glu: GluParams | None = None,
    tile: TileConfig | None = None,
) -> Tensor:
    """Multiplies each choice's input by its expert's matrix. The result has a row for each choice.

    With `glu`, this is the up projection: `x` has a row for each token, and the activation is
    fused. Without it, `x` has a row for each choice.
    """
    weight, is_gated = projection.weight, projection.is_gated
    (num_experts, outputs, inputs), (layout, tensors) = weight.shape, _kernel_args(weight)
    num_choices, top_k = assigned.topk_weights.numel(), assigned.topk_weights.shape[1]
    out = x.new_empty(num_choices, outputs // 2 if is_gated else outputs)
    tile = tile or _choose_tile(x, weight, assigned, num_experts)
    columns = min(tile.columns, dot_block(outputs))
    # This is an upper bound: each selected expert may end with a tile that is nearly empty.
    max_tiles = (num_choices + min(num_experts, num_choices) * (tile.rows - 1)) // tile.rows
    block_k = layout.block_k(tile.block_k) if layout else min(tile.block_k, dot_block(inputs))
    weight_bytes = columns * (step_bytes(layout, block_k) if layout else block_k * x.itemsize)
    stages = stages_that_fit(tile, tile.rows * block_k * x.itemsize + weight_bytes, x.device)
    launch(
        _grouped_matmul,
        (min(max_tiles * cdiv(outputs, columns), _PROGRAMS_PER_SM * num_sms(x.device)),),
        *(x, *tensors, projection.bias, out),
        *(assigned.counts, assigned.queues, assigned.queues.shape[1]),
        LAYOUT=layout,
        GLU=glu,
        PAIR=2 if is_gated else 1,
        CHOICES_PER_INPUT=top_k if glu else 1,
        EXPERTS=num_experts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_E=next_pow2(num_experts),
        BLOCK_M=tile.rows,
        BLOCK_N=columns,
        BLOCK_K=block_k,
        STAGES=stages,
        num_warps=tile.warps,
        num_stages=stages,
    )
    return out


@triton.jit(do_not_specialize=["queue_size"])
def _grouped_matmul(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor,
    bias: tl.tensor, out: tl.tensor, counts: tl.tensor, queues: tl.tensor, queue_size: tl.tensor,
    LAYOUT: tl.constexpr, GLU: tl.constexpr, PAIR: tl.constexpr, CHOICES_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Loops over the tiles that have tokens. `PAIR` is the number of matrices that alternate."""
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    num_tiles = tl.sum(_count_tiles(counts, EXPERTS, BLOCK_E, BLOCK_M), 0)
    # Adjacent programs share their tokens and their expert, which then hit in the L2 cache. Hoisted
    # values would stay in registers that the matmul needs.
    for item in tl.range(
        tl.program_id(0), num_tiles * BLOCKS, tl.num_programs(0), num_stages=1, disable_licm=True
    ):
        tile, tiles = item // BLOCKS, _count_tiles(counts, EXPERTS, BLOCK_E, BLOCK_M)
        is_before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
        first_tile = tl.sum(tl.where(is_before, tiles, 0), 0)
        queue_index = (tile - first_tile) * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = queue_index < tl.load(counts + expert)
        choice = tl.load(queues + expert * queue_size + queue_index, row_mask, other=0)
        _expert_tile(
            x, weight, scales, zeros, row_scales, bias, out, expert, choice, row_mask,
            item % BLOCKS, LAYOUT, GLU, PAIR, CHOICES_PER_INPUT, OUTPUTS, INPUTS, BLOCK_M, BLOCK_N,
            BLOCK_K, STAGES,
        )  # fmt: skip


@triton.jit
def _count_tiles(
    counts: tl.tensor, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    expert = tl.arange(0, BLOCK_E)
    return (tl.load(counts + expert, expert < EXPERTS, other=0) + BLOCK_M - 1) // BLOCK_M


@triton.jit
def _expert_tile(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row_scales: tl.tensor,
    bias: tl.tensor, out: tl.tensor, expert: tl.tensor, choice: tl.tensor, row_mask: tl.tensor,
    block: tl.tensor,
    LAYOUT: tl.constexpr, GLU: tl.constexpr, PAIR: tl.constexpr, CHOICES_PER_INPUT: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one block of an expert's outputs, for some of the choices in its queue."""
    output = tl.minimum(block * BLOCK_N + tl.arange(0, BLOCK_N), OUTPUTS - 1)
    inputs = x + (choice // CHOICES_PER_INPUT).to(tl.int64) * INPUTS
    weight_row = expert * OUTPUTS + output
    if scales is None:
        weights = weight + weight_row * INPUTS
        feature = tl.arange(0, BLOCK_K)
        x_ptrs, w_ptrs = inputs[:, None] + feature[None, :], weights[None, :] + feature[:, None]
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, INPUTS, BLOCK_K):
            exists = (feature < INPUTS - start) | (INPUTS % BLOCK_K == 0)
            left = tl.load(x_ptrs + start, row_mask[:, None] & exists[None, :], other=0.0)
            acc = dot(left, tl.load(w_ptrs + start, exists[:, None], other=0.0), acc)
    else:
        ROWS: tl.constexpr = LAYOUT.block_rows
        scale_row = expert * (OUTPUTS // ROWS) + output // (PAIR * ROWS) * PAIR + output % PAIR
        K_STEPS: tl.constexpr = (LAYOUT.column_offset % BLOCK_K + INPUTS + BLOCK_K - 1) // BLOCK_K
        acc = matmul_tile(
            inputs, row_mask, weight, scales, zeros, row_scales, weight_row, scale_row, 0, K_STEPS,
            LAYOUT, BLOCK_K, STAGES,
        )  # fmt: skip

    if bias is not None:
        acc += tl.load(bias + weight_row).to(tl.float32)[None, :]
    if PAIR == 2:
        gate, up = tl.split(tl.reshape(acc, [BLOCK_M, BLOCK_N // 2, 2]))
        acc = gated(gate, up, GLU)
    elif GLU is not None:
        acc = activate(acc, tl.constexpr(GLU.activation))
    column = block * (BLOCK_N // PAIR) + tl.arange(0, BLOCK_N // PAIR)[None, :]
    element = choice.to(tl.int64)[:, None] * (OUTPUTS // PAIR) + column
    mask = row_mask[:, None] & (column < OUTPUTS // PAIR)
    tl.store(out + element, acc.to(out.dtype.element_ty), mask)


@triton.jit
def _sum_choices(
    results: tl.tensor,
    rows: tl.tensor,
    topk_ids: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Adds up one token's expert outputs, weighted by the router, and its residual."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_N], tl.float32)
    for k in tl.static_range(TOP_K):
        choice = row * TOP_K + k
        is_local = tl.load(topk_ids + choice) >= 0
        source = choice if rows is None else tl.load(rows + choice, is_local, other=0).to(tl.int64)
        values = tl.load(results + source * WIDTH + column, is_local & (column < WIDTH), other=0.0)
        acc += tl.load(weights + choice, is_local, other=0.0) * values.to(tl.float32)
    if residual is not None:
        acc += tl.load(residual + row * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, acc.to(out.dtype.element_ty), column < WIDTH)
