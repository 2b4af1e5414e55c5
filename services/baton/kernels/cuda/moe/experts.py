"""A mixture-of-experts layer as two grouped matmuls and a weighted sum.

The routing stays on the GPU, so that a CUDA graph can capture the layer. A *choice* is one of a
token's top-k experts, as in `ExpertAssignments`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.distributed.collectives import Collectives, get_moe_dispatcher
from baton.distributed.moe_dispatch import RoutedTokens
from baton.kernels.cuda import fp8_matmul
from baton.kernels.cuda.device_math import dot, gated
from baton.kernels.cuda.fp8_matmul import PackedFp8, matmul_tile, row_words
from baton.kernels.cuda.launch import (
    TileConfig,
    cdiv,
    dot_block,
    launch,
    next_pow2,
    stages_that_fit,
)
from baton.kernels.cuda.moe.routing import ExpertAssignments, assign_local_experts, route
from baton.kernels.params import SWIGLU, GluParams, MoERouting
from baton.kernels.quantized import QuantizedWeight, Weight

# Each dtype has at most two tiles, so that the warm-up's smallest and largest steps compile all.
_SMALL_TILE = TileConfig(16, 64, warps=4, stages=4, block_k=128)
_LARGE_TILE = TileConfig(128, 256, warps=8, stages=3, block_k=64)
_LARGE_FP8_TILE = TileConfig(128, 128, warps=8, stages=3, block_k=128)  # FP8 needs more registers
_FLOAT32_TILE = TileConfig(16, 64, warps=4, stages=3, block_k=32)
_SMALL_TILE_MAX_LOAD = 16  # the small tile is used up to this many choices for the average expert
_SUM_COLUMNS = 1024

StoredWeight = Tensor | PackedFp8


@dataclass(frozen=True)
class CudaExpertWeights:
    """The stacked weights of a layer's experts. FP8 scales are interleaved like their rows."""

    # [num_experts, 2 * intermediate, hidden]. Gate and up rows alternate, so that one thread holds
    # both operands of the activation.
    gate_up: StoredWeight
    down: StoredWeight  # [num_experts, hidden, intermediate]


def pack_experts(
    num_experts: int,
    experts: Iterable[tuple[Weight, Weight, Weight]],
    dtype: torch.dtype,
    device: torch.device,
) -> CudaExpertWeights:
    """Implements `KernelBackend.pack_experts`."""

    def allocate(first_expert: StoredWeight, num_interleaved: int) -> StoredWeight:
        def empty(one: Tensor, kind: torch.dtype) -> Tensor:
            shape = num_experts, num_interleaved * len(one), one.shape[1]
            return torch.empty(shape, dtype=kind, device=device)

        if isinstance(first_expert, PackedFp8):
            words, scales = (empty(each, each.dtype) for each in _tensors(first_expert))
            return replace(first_expert, words=words, scales=scales)
        return empty(first_expert, dtype)

    def put(target: StoredWeight, index: int, *matrices: StoredWeight) -> None:
        for offset, matrix in enumerate(matrices):
            for stacked, part in zip(_tensors(target), _tensors(matrix), strict=True):
                stacked[index, offset :: len(matrices)] = part.to(device)

    packed = None
    for index, matrices in zip(range(num_experts), experts, strict=True):
        gate, up, down = (
            fp8_matmul.pack(m, device) if isinstance(m, QuantizedWeight) else m for m in matrices
        )
        packed = packed or CudaExpertWeights(allocate(gate, 2), allocate(down, 1))
        put(packed.gate_up, index, gate, up)
        put(packed.down, index, down)
    assert packed
    return packed


def _tensors(weight: StoredWeight) -> tuple[Tensor, ...]:
    return (weight.words, weight.scales) if isinstance(weight, PackedFp8) else (weight,)


def fused_moe(
    x: Tensor,
    logits: Tensor,
    input_ids: Tensor,
    routing: MoERouting,
    weight: CudaExpertWeights,
    glu: GluParams = SWIGLU,
    residual: Tensor | None = None,
    positions: Tensor | None = None,
    collectives: Collectives | None = None,
) -> Tensor:
    """Implements `Ops.moe`. Tokens whose `positions` are negative are padding.

    A token's result is deterministic, and does not depend on the values of the other tokens.
    """
    assigned = route(logits, input_ids, routing, positions)
    if not routing.local_experts:
        return _run_experts(x, assigned, routing, weight, glu, residual)
    dispatcher = get_moe_dispatcher(collectives)
    routed = RoutedTokens(x, assigned.topk_ids, assigned.topk_weights)
    received = dispatcher.dispatch(routed, routing.local_experts)
    assigned = assign_local_experts(received, routing, dispatcher.expert_load)
    results = _run_experts(received.x, assigned, routing, weight, glu)
    return dispatcher.combine(results, routing.local_experts, residual)


def _run_experts(
    x: Tensor,
    assigned: ExpertAssignments,
    routing: MoERouting,
    weight: CudaExpertWeights,
    glu: GluParams,
    residual: Tensor | None = None,
) -> Tensor:
    tile = _choose_tile(x, weight.down, assigned, routing.num_experts)
    hidden = grouped_matmul(x, weight.gate_up, assigned, glu, tile)
    results = grouped_matmul(hidden, weight.down, assigned, tile=tile)
    out, (num_tokens, width) = torch.empty_like(x), x.shape
    columns = min(next_pow2(width), _SUM_COLUMNS)
    args = results, assigned.topk_ids, assigned.topk_weights, residual, out, routing.top_k
    launch(_sum_choices, (num_tokens, cdiv(width, columns)), *args, width, columns)
    return out


def _choose_tile(
    x: Tensor, weight: StoredWeight, assigned: ExpertAssignments, num_experts: int
) -> TileConfig:
    """Chooses a tile by the average load of `num_experts`, which counts those of all ranks."""
    is_small = assigned.topk_weights.numel() <= _SMALL_TILE_MAX_LOAD * num_experts
    large = _LARGE_FP8_TILE if isinstance(weight, PackedFp8) else _LARGE_TILE
    return _FLOAT32_TILE if x.dtype == torch.float32 else _SMALL_TILE if is_small else large


def grouped_matmul(
    x: Tensor,
    weight: StoredWeight,
    assigned: ExpertAssignments,
    glu: GluParams | None = None,
    tile: TileConfig | None = None,
) -> Tensor:
    """Multiplies each choice's input by its expert's matrix. The result has a row for each choice.

    With `glu`, this is the gate and up projection: `x` has a row for each token, and the activation
    is fused. Without it, `x` has a row for each choice.
    """
    num_experts, outputs, inputs = weight.shape
    num_choices, top_k = assigned.topk_weights.numel(), assigned.topk_weights.shape[1]
    out = x.new_empty(num_choices, outputs // 2 if glu else outputs)
    tile = tile or _choose_tile(x, weight, assigned, num_experts)
    columns = min(tile.columns, dot_block(outputs))
    block_k = min(tile.block_k, dot_block(inputs))
    # The grid is an upper bound: each selected expert may end with a tile that is nearly empty.
    max_tiles = (num_choices + min(num_experts, num_choices) * (tile.rows - 1)) // tile.rows
    if isinstance(weight, PackedFp8):
        values, scales, block_k = weight.words, weight.scales, max(block_k, fp8_matmul.PAIR_GROUP)
        weight_bytes = columns * (block_k + scales.itemsize)
    else:
        values, scales, weight_bytes = weight, None, columns * block_k * x.itemsize
    stages = stages_that_fit(tile, tile.rows * block_k * x.itemsize + weight_bytes, x.device)
    launch(
        _grouped_matmul,
        (max_tiles * cdiv(outputs, columns),),
        *(x, values, scales, out, assigned.counts, assigned.queues, assigned.queues.shape[1]),
        float(glu.limit) if glu else 0.0,
        ACTIVATION=glu.activation if glu else None,
        CHOICES_PER_INPUT=top_k if glu else 1,
        EXPERTS=num_experts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_E=next_pow2(num_experts),
        BLOCK_M=tile.rows,
        BLOCK_N=columns,
        BLOCK_K=block_k,
        STAGES=stages,
        **fp8_matmul.scale_constants(weight),
        num_warps=tile.warps,
        num_stages=stages,
    )
    return out


@triton.jit(do_not_specialize=["queue_size"])
def _grouped_matmul(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, out: tl.tensor, counts: tl.tensor,
    queues: tl.tensor, queue_size: tl.tensor, limit: tl.tensor,
    ACTIVATION: tl.constexpr, CHOICES_PER_INPUT: tl.constexpr, EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr, SCALE_ROWS: tl.constexpr,
    OFFSET: tl.constexpr, SCALE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    # Adjacent programs share their tokens and their expert, which then hit in the L2 cache.
    tile = tl.program_id(0) // ((OUTPUTS + BLOCK_N - 1) // BLOCK_N)
    block = tl.program_id(0) % ((OUTPUTS + BLOCK_N - 1) // BLOCK_N)
    expert_ids = tl.arange(0, BLOCK_E)
    tiles = (tl.load(counts + expert_ids, expert_ids < EXPERTS, other=0) + BLOCK_M - 1) // BLOCK_M
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
    if expert >= EXPERTS:
        return
    first_tile = tl.sum(tl.where(is_before, tiles, 0), 0)
    queue_index = (tile - first_tile) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = queue_index < tl.load(counts + expert)
    choice = tl.load(queues + expert * queue_size + queue_index, row_mask, other=0)

    output = tl.minimum(block * BLOCK_N + tl.arange(0, BLOCK_N), OUTPUTS - 1)
    inputs = x + (choice // CHOICES_PER_INPUT).to(tl.int64) * INPUTS
    PAIR: tl.constexpr = 1 if ACTIVATION is None else 2  # the matrices that are interleaved
    if scales is None:
        weights = weight + (expert * OUTPUTS + output) * INPUTS
        feature = tl.arange(0, BLOCK_K)
        x_ptrs, w_ptrs = inputs[:, None] + feature[None, :], weights[None, :] + feature[:, None]
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, INPUTS, BLOCK_K):
            exists = (feature < INPUTS - start) | (INPUTS % BLOCK_K == 0)
            left = tl.load(x_ptrs + start, row_mask[:, None] & exists[None, :], other=0.0)
            acc = dot(left, tl.load(w_ptrs + start, exists[:, None], other=0.0), acc)
    else:
        weights = weight + (expert * OUTPUTS + output) * row_words(INPUTS, OFFSET)
        scale_row = expert * (OUTPUTS // SCALE_ROWS) + output // (PAIR * SCALE_ROWS) * PAIR
        K_STEPS: tl.constexpr = (OFFSET % BLOCK_K + INPUTS + BLOCK_K - 1) // BLOCK_K
        row_scales = scales + (scale_row + output % PAIR) * SCALE_COLS
        acc = matmul_tile(
            inputs, row_mask, weights, row_scales, 0, K_STEPS,
            INPUTS, OFFSET, SCALE_COLS, BLOCK_K, STAGES,
        )  # fmt: skip

    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(acc, [BLOCK_M, BLOCK_N // 2, 2]))
        acc = gated(gate, up, limit, ACTIVATION)
    column = block * (BLOCK_N // PAIR) + tl.arange(0, BLOCK_N // PAIR)[None, :]
    element = choice.to(tl.int64)[:, None] * (OUTPUTS // PAIR) + column
    mask = row_mask[:, None] & (column < OUTPUTS // PAIR)
    tl.store(out + element, acc.to(out.dtype.element_ty), mask)


@triton.jit
def _sum_choices(
    results: tl.tensor,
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
        values = tl.load(results + choice * WIDTH + column, is_local & (column < WIDTH), other=0.0)
        acc += tl.load(weights + choice, is_local, other=0.0) * values.to(tl.float32)
    if residual is not None:
        acc += tl.load(residual + row * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, acc.to(out.dtype.element_ty), column < WIDTH)
