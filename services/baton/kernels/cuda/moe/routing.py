"""Top-k routing: selects each token's experts, and lists the tokens of each expert.

One kernel does both, except under expert parallelism, where tokens are exchanged in between.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.distributed.moe_dispatch import RoutedTokens
from baton.kernels.cuda.device_math import sigmoid, softplus
from baton.kernels.cuda.launch import INTERPRETED, cdiv, launch, next_pow2
from baton.kernels.params import MoERouting

_BLOCK_TOKENS = 64 if INTERPRETED else 1  # the tokens of one program, which is one warp on a GPU
_BLOCK_CHOICES = 128


@dataclass(frozen=True)
class ExpertAssignments:
    """The routing of a batch, both by token and by expert.

    A *choice* is an index into the flattened `topk_ids`: `token * top_k + k`. The order of the
    choices within a queue differs from run to run.
    """

    topk_ids: Tensor  # [num_tokens, top_k] int32; -1 for padding and for other ranks' experts
    topk_weights: Tensor  # [num_tokens, top_k] float32
    counts: Tensor  # [num_experts] int32: the length of each queue
    queues: Tensor  # [num_experts, queue_size] int32: the choices that selected each expert


def route(
    logits: Tensor, input_ids: Tensor, routing: MoERouting, positions: Tensor | None = None
) -> ExpertAssignments:
    """Routes the tokens as `routing` defines. Tokens at a negative position get no expert.

    A padding token may have any id, and NaN logits. Under expert parallelism the queues are left
    empty, and `assign_local_experts` builds them after the tokens have been exchanged.
    """
    num_tokens, table = len(logits), routing.token_to_experts
    num_queues = 0 if routing.local_experts else routing.num_experts
    assigned = _allocate(logits.new_empty(num_tokens, routing.top_k), routing, num_queues)
    queues = (None, None) if routing.local_experts else (assigned.counts, assigned.queues)
    groups = routing.num_expert_groups if routing.topk_groups < routing.num_expert_groups else 1
    launch(
        _route,
        (cdiv(num_tokens, _BLOCK_TOKENS),),
        *(logits, routing.correction_bias, None if table is None else input_ids, table),
        *(routing.expert_scales, positions, assigned.topk_ids, assigned.topk_weights, *queues),
        *(num_tokens, assigned.queues.shape[1], float(routing.routed_scaling_factor)),
        SCORING=routing.scoring_func,
        RENORMALIZE=routing.renormalize,
        VOCAB=0 if table is None else len(table),
        EXPERTS=routing.num_experts,
        TOP_K=routing.top_k,
        GROUPS=groups,
        TOP_GROUPS=routing.topk_groups,
        BLOCK_M=_BLOCK_TOKENS,
        BLOCK_GROUPS=next_pow2(groups),
        BLOCK_MEMBERS=next_pow2(routing.num_experts // groups),
        BLOCK_TOP_K=next_pow2(routing.top_k),
        num_warps=1,
    )
    return assigned


def assign_local_experts(
    received: RoutedTokens, routing: MoERouting, load: Tensor
) -> ExpertAssignments:
    """Queues the tokens received from all DP groups for this rank's experts.

    The result numbers those experts from 0. Their counts are also added to `load`.
    """
    assert routing.local_experts
    local, choices = routing.local_experts.expert_ids, received.topk_ids.numel()
    assigned = _allocate(received.topk_weights, routing, len(local))
    tensors = received.topk_ids, assigned.topk_ids, assigned.counts, assigned.queues, load
    sizes = choices, assigned.queues.shape[1], local.start, len(local), _BLOCK_CHOICES
    launch(_assign_local_experts, (cdiv(choices, _BLOCK_CHOICES),), *tensors, *sizes)
    return assigned


def _allocate(weights: Tensor, routing: MoERouting, num_experts: int) -> ExpertAssignments:
    queue_size = len(weights) if routing.token_to_experts is None else weights.numel()
    return ExpertAssignments(
        torch.empty_like(weights, dtype=torch.int32),
        weights,
        weights.new_zeros(num_experts, dtype=torch.int32),
        weights.new_empty(num_experts, queue_size, dtype=torch.int32),
    )


@triton.jit(do_not_specialize=["num_choices", "queue_size", "first_expert"])
def _assign_local_experts(
    global_ids: tl.tensor,
    local_ids: tl.tensor,
    counts: tl.tensor,
    queues: tl.tensor,
    load: tl.tensor,
    num_choices: tl.tensor,
    queue_size: tl.tensor,
    first_expert: tl.tensor,
    NUM_LOCAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    choice = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(global_ids + choice, choice < num_choices, other=-1) - first_expert
    is_local = (expert >= 0) & (expert < NUM_LOCAL)
    tl.store(local_ids + choice, tl.where(is_local, expert, -1), choice < num_choices)
    queue_index = tl.atomic_add(counts + expert, 1, is_local, sem="relaxed")
    tl.store(queues + expert.to(tl.int64) * queue_size + queue_index, choice, is_local)
    tl.atomic_add(load + expert, 1, is_local, sem="relaxed")


@triton.jit(do_not_specialize=["input_ids", "positions", "num_tokens", "queue_size"])
def _route(
    logits: tl.tensor, bias: tl.tensor, input_ids: tl.tensor, table: tl.tensor,
    expert_scales: tl.tensor, positions: tl.tensor, topk_ids: tl.tensor, weights: tl.tensor,
    counts: tl.tensor, queues: tl.tensor, num_tokens: tl.tensor, queue_size: tl.tensor,
    scale: tl.tensor,
    SCORING: tl.constexpr, RENORMALIZE: tl.constexpr, VOCAB: tl.constexpr, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_MEMBERS: tl.constexpr, BLOCK_TOP_K: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    index = tl.arange(0, BLOCK_GROUPS * BLOCK_MEMBERS)[None, :]  # each group is padded separately
    group, member = index // BLOCK_MEMBERS, index % BLOCK_MEMBERS
    expert = group * (EXPERTS // GROUPS) + member
    exists = (group < GROUPS) & (member < EXPERTS // GROUPS)
    scores = tl.load(logits + row * EXPERTS + expert, (row < num_tokens) & exists, float("-inf"))
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    elif SCORING == "sigmoid":
        scores = sigmoid(scores)
    else:
        scores = tl.sqrt(softplus(scores))

    k = tl.arange(0, BLOCK_TOP_K)[None, :]
    mask = (row < num_tokens) & (k < TOP_K)
    if table is not None:
        token = tl.load(input_ids + row, row < num_tokens, other=0)
        is_known = mask & (token >= 0) & (token < VOCAB)
        chosen = tl.load(table + token * TOP_K + k, is_known, other=0)
    else:
        ranking = scores
        if bias is not None:
            ranking += tl.load(bias + expert, exists, other=0.0)
        ranking = tl.where(exists & (ranking == ranking), ranking, float("-inf"))
        if GROUPS > 1:
            grouped = tl.reshape(ranking, [BLOCK_M, BLOCK_GROUPS, BLOCK_MEMBERS])
            ranking = tl.reshape(_keep_best_groups(grouped, TOP_GROUPS), ranking.shape)
        chosen = tl.zeros([BLOCK_M, BLOCK_TOP_K], tl.int32)
        candidates = tl.broadcast_to(tl.where(exists, expert, EXPERTS), ranking.shape)
        for each in range(TOP_K):
            is_best = ranking == tl.max(ranking, 1)[:, None]
            best = tl.min(tl.where(is_best, candidates, EXPERTS), 1)[:, None]
            chosen = tl.where(k == each, best, chosen)
            ranking = tl.where(candidates == best, float("-inf"), ranking)
            candidates = tl.where(candidates == best, EXPERTS, candidates)

    is_real = mask
    if positions is not None:
        is_real &= tl.load(positions + row, row < num_tokens, other=-1) >= 0
    if queues is not None:
        queue_index = tl.atomic_add(counts + chosen, 1, is_real, sem="relaxed")
    is_chosen = (chosen[:, :, None] == expert[:, None, :]) & exists[:, None, :]
    weight = tl.where(mask, tl.sum(tl.where(is_chosen, scores[:, None, :], 0.0), 2), 0.0)
    if RENORMALIZE:
        weight /= tl.sum(weight, 1)[:, None] + 1e-20
    if expert_scales is not None:
        weight *= tl.load(expert_scales + chosen, mask, other=0.0)
    tl.store(weights + row * TOP_K + k, weight * scale, mask)
    tl.store(topk_ids + row * TOP_K + k, tl.where(is_real, chosen, -1), mask)
    if queues is not None:
        tl.store(queues + chosen.to(tl.int64) * queue_size + queue_index, row * TOP_K + k, is_real)


@triton.jit
def _keep_best_groups(ranking: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """Sets the experts outside the best groups to -inf, in `[tokens, groups, members]`."""
    member = tl.arange(0, ranking.shape[2])[None, None, :]
    best = tl.max(ranking, 2)
    best_member = tl.min(tl.where(ranking == best[:, :, None], member, ranking.shape[2]), 2)
    totals = best + tl.max(tl.where(member == best_member[:, :, None], float("-inf"), ranking), 2)
    group = tl.arange(0, ranking.shape[1])
    mine, other = totals[:, :, None], totals[:, None, :]
    is_ahead = (other > mine) | ((other == mine) & (group[None, None, :] < group[None, :, None]))
    rank = tl.sum(is_ahead.to(tl.int32), 2)
    return tl.where(rank[:, :, None] < TOP_GROUPS, ranking, float("-inf"))
