"""A whole MoE layer: routes the tokens, exchanges them between ranks, and runs their experts."""

from torch import Tensor

from baton.distributed.collectives import Collectives, get_moe_dispatcher
from baton.distributed.moe_dispatch import RoutedTokens, RunEagerly, TokenExchange, run_now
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
    exchange: TokenExchange | None = None,
    run_eagerly: RunEagerly = run_now,
) -> Tensor:
    """Implements `Ops.moe`. Tokens whose `positions` are negative are padding.

    A token's result is deterministic, and does not depend on the values of the other tokens.
    """
    assigned = route(logits, input_ids, routing, positions)
    if not routing.local_experts:
        return run_experts(x, assigned, routing, weight, glu, residual)
    dispatcher = get_moe_dispatcher(collectives)
    routed = RoutedTokens(x, assigned.topk_ids, assigned.topk_weights)
    # Eager steps also get the most rows that could arrive. No routes then need more memory or other
    # kernels than the worker's warm-up did.
    received, combine = dispatcher.dispatch(routed, routing.local_experts, exchange, run_eagerly)
    out = combine(run_local_experts(received, routing, weight, glu, dispatcher.expert_load))
    return out if residual is None else out.add_(residual)
