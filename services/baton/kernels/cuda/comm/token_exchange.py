"""Chooses how DP groups that share experts exchange their tokens, for each size of step.

Following the routes through NCCL saves bytes, but makes the host wait and breaks the CUDA graph in
every layer. A broadcast can therefore be faster for small steps. DeepEP has neither cost.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from baton.distributed.collectives import get_moe_dispatcher
from baton.distributed.moe_dispatch import (
    Dispatched,
    RoutedTokens,
    RunEagerly,
    TokenExchange,
    run_now,
)
from baton.kernels.cuda import graphs
from baton.kernels.cuda.comm import deep_ep
from baton.kernels.cuda.comm.choice import choose_and_set_up, for_size
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import (
    Candidate,
    Case,
    Trial,
    matmul_tolerance,
    why_not_importable,
    within_row_max,
)
from baton.kernels.params import MoERouting

_STEP_SIZES = 8, 32, 128  # the tokens of one group at which the candidates are compared
_MAX_TRIAL_TOKENS = 4096  # of all groups together, which bounds a trial's memory


@dataclass(frozen=True)
class ExchangeBySize:
    """A `TokenExchange` that goes by the largest batch among the groups, which all ranks know."""

    exchanges: Mapping[int, TokenExchange]

    def dispatch(
        self, local: RoutedTokens, counts: Sequence[int], run_eagerly: RunEagerly | None = None
    ) -> Dispatched:
        return for_size(self.exchanges, max(counts)).dispatch(local, counts, run_eagerly)


def choose_token_exchange(context: TrialContext) -> ExchangeBySize | None:
    """Returns the model's exchange, or None if its tokens stay in their DP group."""
    layers: list[MoERouting] = [call.routing for call in context.trace.calls["moe"]]
    if not (layers and (local := layers[0].local_experts) and (collectives := context.collectives)):
        return None
    dispatcher, routing = get_moe_dispatcher(collectives), layers[0]  # all have the same sizes
    group, routed, broadcast = dispatcher.ep_group, dispatcher.routed, dispatcher.broadcast
    if not (group and routed and broadcast):
        return None

    max_num_tokens = max(context.limits.max_num_tokens, context.max_decode_graph_size)
    shape = deep_ep.DeepEPShape(max_num_tokens, local.hidden_size, routing.top_k)
    has_repeats = any(map(_repeats_an_expert, layers))
    why_no_deep_ep = deep_ep.why_unsupported(
        shape, group, len(local.expert_ids), context.dtype, context.capability
    ) or ("a token may not name an expert twice" if has_repeats else None)
    is_sparse = group.is_sparse(routing.top_k)
    candidates: list[Candidate[Callable[[], TokenExchange]]] = [
        Candidate(
            "deep_ep",
            partial(deep_ep.DeepEPExchange, collectives, shape, context.selector.gpu.num_sms),
            why_no_deep_ep,
            None if why_no_deep_ep else why_not_importable("deep_ep", "deep-ep"),
        ),
        Candidate("nccl.routed", lambda: routed, None if is_sparse else "there are too few ranks"),
        Candidate("nccl.broadcast", lambda: broadcast),
    ]
    description = (
        f"{local.hidden_size} wide in {context.dtype}, {routing.top_k} of {routing.num_experts} "
        f"experts{' with repeats' * has_repeats}, DP {group.size} x TP {group.tp_size} on "
        f"{'several nodes' if group.spans_nodes else 'one node'}, "
        f"{'in graphs' if context.max_decode_graph_size else 'eager'}"
    )
    fallback: TokenExchange = routed if is_sparse else broadcast
    had_buffer, chosen = shape in collectives.comm_buffers, {}
    largest = min(max_num_tokens, _MAX_TRIAL_TOKENS // group.size)
    for size in sorted({min(size, largest) for size in _STEP_SIZES}):
        cases = partial(_cases, context, routing, size)
        name = f"{size} tokens, {description}"
        trial = Trial("token_exchange", name, candidates, cases, is_collective=True)
        chosen[size] = choose_and_set_up(context, trial, fallback)
    if not had_buffer and all(each in (routed, broadcast) for each in chosen.values()):
        deep_ep.release(collectives, shape)
    return ExchangeBySize(chosen)


def _repeats_an_expert(routing: MoERouting) -> bool:
    table = routing.token_to_experts
    if table is None or table.is_meta:
        return False
    return bool((table.sort(1).values.diff() == 0).any())


def _cases(
    context: TrialContext, routing: MoERouting, size: int, set_up: Callable[[], TokenExchange]
) -> Iterator[Case]:
    exchange, dispatcher = set_up(), get_moe_dispatcher(context.collectives)
    group, experts = dispatcher.ep_group, dispatcher.local_experts
    assert group
    assert routing.local_experts
    width, device = routing.local_experts.hidden_size, context.device
    generator = torch.Generator(device).manual_seed(group.rank)
    uniform = partial(torch.rand, generator=generator, device=device)

    def weighted(tokens: RoutedTokens, is_counted: Tensor) -> Tensor:
        """Stands for the experts, each of which multiplies by a factor of its own."""
        factors = tokens.topk_weights * (1 + tokens.topk_ids / routing.num_experts)
        return tokens.x * torch.where(is_counted, factors, 0).sum(1, keepdim=True).to(
            tokens.x.dtype
        )

    def case(name: str, counts: list[int], *, is_skewed: bool, in_graph: bool) -> Case:
        count = counts[group.rank]
        scores = uniform(count, routing.num_experts)
        if is_skewed:
            scores += torch.arange(routing.num_experts, device=device)
        ids = scores.topk(routing.top_k).indices.int()
        ids[3::8] = -1
        x = (uniform(count, width) - 0.5).to(context.dtype)
        wanted = RoutedTokens(x.float(), ids, uniform(count, routing.top_k))
        expected = weighted(wanted, group.expert_owners(ids, experts) >= 0)
        # As in serving, a graph is captured on padding, and has to follow the routes of each step.
        local = RoutedTokens(x, torch.full_like(ids, -1), wanted.topk_weights)
        out = x.new_empty(count + 1, width)  # the spare row gives an idle group a result too
        capturer = graphs.graph_capturer(device) if in_graph else None

        def layer() -> None:
            run_eagerly = capturer.run_eagerly if capturer else run_now
            got, combine = exchange.dispatch(local, counts, run_eagerly)
            is_local = (got.topk_ids >= experts.start) & (got.topk_ids < experts.stop)
            out[:count].copy_(combine(weighted(got, is_local)))
            out[count].zero_()

        work = capturer.capture(layer) if capturer else layer
        local.topk_ids.copy_(ids)

        def run() -> Tensor:
            work()
            return out

        expected = torch.cat([expected, expected.new_zeros(1, width)])
        error = within_row_max(expected, matmul_tolerance(context.dtype))
        return Case(name, run, error, is_timed=not is_skewed and len(set(counts)) == 1)

    full, has_graphs = [size] * group.size, context.max_decode_graph_size > 0
    uneven = [(0, size, 1)[rank % 3] for rank in range(group.size)]
    yield case("even routes", full, is_skewed=False, in_graph=has_graphs)
    yield case("all tokens to the last experts", full, is_skewed=True, in_graph=has_graphs)
    yield case("idle groups and unequal batches", uneven, is_skewed=False, in_graph=False)
