"""The kernels that choose each row's experts and sort the assignments by expert."""

import math

import numpy as np

from baton.kernels.cpu.compiler import jit
from baton.kernels.cpu.compiler.jit import Address, Fields, emits_ir, jitted, not_null
from baton.kernels.cpu.compiler.target import LANES
from baton.kernels.cpu.compiler.vector import CodeGen, Pointer, Variable
from baton.kernels.cpu.ops.common import activations
from baton.kernels.cpu.ops.moe import args
from baton.kernels.cpu.ops.moe.args import SCORING_FUNCS

_LOWEST, _TAKEN = np.float32(-math.inf), np.float32(math.nan)


@jitted
def route(op: args.RouteArgs, row: int, thread: int) -> None:
    work, top_k = op.workspaces[thread], op.top_k
    ids, weights = op.buffers.topk_ids + row * top_k, op.buffers.topk_weights + row * top_k
    _compute_scores(op, op.logits.data + row * op.logits.stride, work.scores)
    if not_null(op.token_to_experts):
        for choice in range(top_k):
            ids[choice] = op.token_to_experts[op.input_ids[row] * top_k + choice]
    else:
        _compute_biased_scores(op, work)
        for choice in range(top_k):
            ids[choice] = _take_best(work.biased_scores, op.num_experts)
    total = 1e-20
    for choice in range(top_k):
        total += work.scores[ids[choice]]
    factor = op.scale / total if op.renormalize else op.scale
    for choice in range(top_k):
        weights[choice] = work.scores[ids[choice]] * factor
        if not_null(op.expert_scales):
            weights[choice] *= op.expert_scales[ids[choice]]


@emits_ir
def _compute_scores(code: CodeGen, op: Fields, logits: Pointer, out: Pointer) -> None:
    with code.when(op.scoring_func.equals(SCORING_FUNCS.index("softmax"))):
        lane_max, total = Variable(code.constant(-math.inf)), Variable(code.constant(0.0))
        for k, remaining in code.vectors(op.num_experts):
            lane_max.value = lane_max.value.max(
                (logits + k).load().keep_first(remaining, -math.inf)
            )
        max_logit = lane_max.value.reduce_max()
        for k, remaining in code.vectors(op.num_experts):
            weight = activations.exp((logits + k).load() - max_logit).keep_first(remaining, 0.0)
            (out + k).store(weight)
            total.value += weight
        denominator = total.value.reduce_sum()
        for k in code.range(op.num_experts, step=LANES):
            (out + k).store((out + k).load() / denominator)
    with code.when(op.scoring_func.equals(SCORING_FUNCS.index("sigmoid"))):
        for k in code.range(op.num_experts, step=LANES):
            (out + k).store(activations.sigmoid((logits + k).load()))
    with code.when(op.scoring_func.equals(SCORING_FUNCS.index("sqrtsoftplus"))):
        for k in code.range(op.num_experts, step=LANES):
            (out + k).store(activations.softplus((logits + k).load()).sqrt())


@jitted
def _compute_biased_scores(op: args.RouteArgs, work: args.MoEWorkspace) -> None:
    """Adds the correction bias, and gives the lowest score to experts outside the best groups.

    A NaN score becomes the lowest too, because NaN marks the entries that `_take_best` has taken.
    """
    scores, group_scores, bias = work.biased_scores, work.group_scores, op.correction_bias
    for expert in range(op.num_experts):
        score = work.scores[expert] + (bias[expert] if not_null(bias) else np.float32(0))
        scores[expert] = score if score > _LOWEST else _LOWEST
    if op.topk_groups >= op.num_expert_groups:
        return
    size = op.num_experts // op.num_expert_groups
    for group in range(op.num_expert_groups):  # a group's score is the sum of its best two
        best, second = _LOWEST, _LOWEST
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, scores[expert]), max(second, min(best, scores[expert]))
        group_scores[group] = best + second if second > _LOWEST else _LOWEST
    for _ in range(op.topk_groups):
        _take_best(group_scores, op.num_expert_groups)
    for group in range(op.num_expert_groups):
        if not math.isnan(group_scores[group]):
            for expert in range(group * size, (group + 1) * size):
                scores[expert] = _LOWEST


@jitted
def _take_best(scores: Address, size: int) -> int:
    """Returns the first index of the highest score that is not yet taken, and marks it taken."""
    best, best_score = 0, _LOWEST
    for index in range(size - 1, -1, -1):
        if scores[index] >= best_score:
            best, best_score = index, scores[index]
    scores[best] = _TAKEN
    return best


@jitted
def sort_assignments(op: args.SortAssignmentsArgs, task: int, thread: int) -> None:
    """Runs a counting sort, which leaves out the assignments to other ranks' experts."""
    buffers, num_assignments = op.buffers, op.num_rows[0] * op.top_k
    ids, cursors = buffers.topk_ids, buffers.cursors
    for expert in range(op.num_experts):
        cursors[expert] = 0
    for index in range(num_assignments):
        if ids[index] >= 0:
            cursors[ids[index]] += 1
    start, num_blocks = 0, 0
    for expert in range(op.num_experts):
        count, cursors[expert] = cursors[expert], start
        num_parts = jit.ceil_div(count, op.max_block_rows)
        for part in range(num_parts):
            buffers.block_experts[num_blocks] = expert
            buffers.block_starts[num_blocks] = start + count * part // num_parts
            num_blocks += 1
        start += count
    buffers.num_blocks[0], buffers.block_starts[num_blocks] = num_blocks, start
    for index in range(num_assignments):
        if ids[index] >= 0:
            buffers.sorted_ids[cursors[ids[index]]] = index
            cursors[ids[index]] += 1
