"""The trial of the routing kernel, for each MoE layer of a model."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton.kernels.cuda.launch import num_sms
from baton.kernels.cuda.moe import routing as kernels
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import Candidate, Case, Noise, Trial, within
from baton.kernels.params import MoERouting
from baton.kernels.reference import rowwise as reference

ROUTING_RTOL = 2e-5  # of the weights
# Rounding may order two experts either way if they are this close, relative to the largest.
_NEAR_TIE = 1e-5


def check_routing(context: TrialContext) -> None:
    """Raises `StartupError` unless the kernel routes as the reference does."""
    for call in context.trace.calls["moe"]:
        context.choose(_trial(context, call.routing))


def _trial(context: TrialContext, routing: MoERouting) -> Trial[None]:
    def cases(_: None) -> Iterator[Case]:
        prefill = min(context.limits.max_num_tokens, 8 * num_sms(context.device))
        for num_tokens in sorted({min(context.limits.max_num_spans, prefill), prefill}):
            yield _case(routing, num_tokens, context.device)

    return Trial("moe_routing", _describe(routing), [Candidate("triton", None)], cases)


def _describe(routing: MoERouting) -> str:
    has_groups = routing.topk_groups < routing.num_expert_groups
    options = {
        f"{routing.topk_groups} of {routing.num_expert_groups} groups": has_groups,
        "renormalized": routing.renormalize,
        "bias": routing.correction_bias is not None,
        "expert scales": routing.expert_scales is not None,
        "by token id": routing.token_to_experts is not None,
        "expert parallel": routing.local_experts is not None,
    }
    first = f"top {routing.top_k} of {routing.num_experts}, {routing.scoring_func}"
    return ", ".join([first, *(name for name, applies in options.items() if applies)])


def _case(routing: MoERouting, num_tokens: int, device: torch.device) -> Case:
    logits = Noise(device)(num_tokens, routing.num_experts, scale=2)
    positions, table = torch.arange(num_tokens, device=device).int(), routing.token_to_experts
    input_ids = positions * 7919 % (1 if table is None else len(table))
    topk_ids, weights = reference.route(logits, input_ids, routing)
    # A token without one right answer becomes padding, as do some others.
    is_padding = _has_near_tie(logits, topk_ids, routing) | (positions % 8 == 7)
    positions = positions.masked_fill(is_padding, -1)
    logits[is_padding], input_ids[is_padding] = torch.nan, -1
    topk_ids[is_padding] = -1
    expected_ids, expected_weights = _sorted_by_expert(topk_ids, weights)

    def run() -> Tensor:
        assigned = kernels.route(logits, input_ids, routing, positions)
        queued = assigned.topk_ids if routing.local_experts else _ids_in_queues(assigned)
        return torch.stack([assigned.topk_ids.float(), queued.float(), assigned.topk_weights])

    def error(found: Tensor) -> float:
        found_ids, found_weights = _sorted_by_expert(found[0], found[2])
        if not (torch.equal(found_ids, expected_ids.float()) and torch.equal(found[0], found[1])):
            return float("inf")
        return within(expected_weights, atol=0, rtol=ROUTING_RTOL)(found_weights)

    return Case(f"{num_tokens} tokens", run, error, in_graph=True, is_timed=True)


def _has_near_tie(logits: Tensor, topk_ids: Tensor, routing: MoERouting) -> Tensor:
    """Whether a token's last expert or last group is so close to another that either is right."""
    if routing.token_to_experts is not None:
        return torch.zeros_like(logits[:, 0], dtype=torch.bool)
    ranking = reference.router_scores(logits, routing)
    if routing.correction_bias is not None:
        ranking = ranking + routing.correction_bias
    margin = _NEAR_TIE * ranking.abs().amax(1, keepdim=True)

    def is_near(values: Tensor, last: Tensor) -> Tensor:
        return ((values - last).abs() <= margin).sum(1) > 1

    has_tie = is_near(ranking, ranking.gather(1, topk_ids[:, -1:]))
    if routing.topk_groups < routing.num_expert_groups:
        totals = torch.unflatten(ranking, 1, (routing.num_expert_groups, -1)).topk(2).values.sum(2)
        has_tie |= is_near(totals, totals.topk(routing.topk_groups).values[:, -1:])
    return has_tie


def _sorted_by_expert(topk_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Sorts each token's choices, whose order is free. Padding gets weights of zero."""
    topk_ids, order = topk_ids.sort(1)
    return topk_ids, weights.gather(1, order).masked_fill(topk_ids < 0, 0)


def _ids_in_queues(assigned: kernels.ExpertAssignments) -> Tensor:
    """Rebuilds `topk_ids` from the queues, without waiting for the GPU."""
    queues, num_choices = assigned.queues, assigned.topk_ids.numel()
    experts, places = (torch.arange(size, device=queues.device) for size in queues.shape)
    choices = torch.where(places < assigned.counts[:, None], queues, num_choices)
    found = experts.new_full([num_choices + 1], -1)
    found[choices.clamp(0, num_choices).long()] = experts[:, None]
    return found[:-1].view_as(assigned.topk_ids)
