"""The reference operations that compute each token independently and use no KV cache."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels import params
from baton.kernels.params import Activation, GluParams, HyperConnectionParams, NormParams

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
}


def rms_norm(x: Tensor, norm: NormParams | None, heads: int = 1) -> Tensor:
    """Normalizes each head of `x`, or returns `x` unchanged if there is no `norm`."""
    if norm is None:
        return x
    x = torch.unflatten(x, -1, (heads, -1))
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)).flatten(-2) * norm.weight


def gated(gate: Tensor, up: Tensor, glu: GluParams) -> Tensor:
    """Combines a gate and an up projection as `GluParams` defines."""
    activated = ACTIVATIONS[glu.activation](glu.alpha * gate.clamp(max=glu.limit)) / glu.alpha
    return activated * (up.clamp(-glu.limit, glu.limit) + glu.up_offset)


def apply_rope(x: Tensor, positions: Tensor, rope: params.RopeParams) -> Tensor:
    """Implements `Ops.apply_rope` for the given positions."""
    num_pairs = rope.cos_sin_cache.shape[1] // 2
    cos, sin = rope.cos_sin_cache.index_select(0, positions)[:, None].tensor_split(2, dim=-1)
    sin = -sin if rope.inverse else sin
    heads = torch.unflatten(x, 1, (-1, rope.head_dim)).clone()
    rotated = heads[..., rope.offset : rope.offset + 2 * num_pairs]
    a, b = rotated.tensor_split(2, dim=-1)
    if rope.interleaved:
        a, b = rotated[..., 0::2], rotated[..., 1::2]
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return heads.flatten(1)


def route(logits: Tensor, input_ids: Tensor, routing: params.MoERouting) -> tuple[Tensor, Tensor]:
    """Returns each token's expert ids and their weights, both `[num_tokens, top_k]`."""
    scores = router_scores(logits, routing)
    if routing.token_to_experts is not None:
        topk_ids = routing.token_to_experts.index_select(0, input_ids).long()
    else:
        ranking = scores if routing.correction_bias is None else scores + routing.correction_bias
        if routing.topk_groups < routing.num_expert_groups:
            grouped = torch.unflatten(ranking, 1, (routing.num_expert_groups, -1))
            best = topk_indices(grouped.topk(2).values.sum(-1), routing.topk_groups)
            is_dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
            ranking = grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
        topk_ids = topk_indices(ranking, routing.top_k)
    weights = scores.gather(1, topk_ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[topk_ids]
    return topk_ids, weights * routing.routed_scaling_factor


def router_scores(logits: Tensor, routing: params.MoERouting) -> Tensor:
    """Applies the scoring function."""
    match routing.scoring_func:
        case "softmax":
            return logits.softmax(-1)
        case "sigmoid":
            return logits.sigmoid()
        case "sqrtsoftplus":
            return functional.softplus(logits).sqrt()


def topk_indices(scores: Tensor, count: int) -> Tensor:
    """Returns the indices of the `count` highest scores. Ties go to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def hyper_read(streams: Tensor, mix: Tensor, layer: HyperConnectionParams) -> Tensor:
    """Implements `Ops.hyper_read`."""
    read = (mix * layer.scale + layer.bias)[:, : layer.num_streams].sigmoid() + layer.eps
    return (read[..., None] * torch.unflatten(streams, 1, (layer.num_streams, -1))).sum(1)


def hyper_write(streams: Tensor, mix: Tensor, x: Tensor, layer: HyperConnectionParams) -> Tensor:
    """Implements `Ops.hyper_write`."""
    n, mix = layer.num_streams, mix * layer.scale + layer.bias
    carry = torch.unflatten(mix[:, 2 * n :], 1, (n, n)).softmax(2) + layer.eps
    for axis in [1, *[2, 1] * (layer.sinkhorn_iterations - 1)]:
        carry = carry / (carry.sum(axis, keepdim=True) + layer.eps)
    written = 2 * mix[:, n : 2 * n, None].sigmoid() * x[:, None]
    return (written + carry.mT @ torch.unflatten(streams, 1, (n, -1))).flatten(1)
