"""A whole MoE layer: routes the tokens, exchanges them between ranks, and runs their experts."""

from torch import Tensor

from baton.distributed.collectives import Collectives, get_moe_dispatcher
from baton.distributed.moe_dispatch import RoutedTokens
from baton.kernels.cuda.moe.experts import CudaExpertWeights, run_experts, run_local_experts
from baton.kernels.cuda.moe.routing import route
from baton.kernels.params import SWIGLU, GluParams, MoERouting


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
        return run_experts(x, assigned, routing, weight, glu, residual)
    dispatcher = get_moe_dispatcher(collectives)
    routed = RoutedTokens(x, assigned.topk_ids, assigned.topk_weights)
    received = dispatcher.dispatch(routed, routing.local_experts)
    results = run_local_experts(received, routing, weight, glu, dispatcher.expert_load)
    return dispatcher.combine(results, routing.local_experts, residual)
