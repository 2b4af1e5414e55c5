"""Checks MoE routing and the grouped matmuls against the reference."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.distributed.moe_dispatch import RoutedTokens
from baton.kernels.cuda.moe import experts, routing
from baton.kernels.cuda.moe.layer import fused_moe
from baton.kernels.cuda.moe.routing_trial import ROUTING_RTOL
from baton.kernels.interface import ExpertWeights, ForwardBatch
from baton.kernels.params import SWIGLU, GluParams, LocalExperts, MoERouting
from baton.kernels.reference import ReferenceBackend
from baton.kernels.reference import rowwise as reference
from baton.kernels.reference.ops import ReferenceOps
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.noise import Noise, assert_near, ints

pytestmark = pytest.mark.gpu

ROUTERS = {
    "softmax": MoERouting(7, 3),
    "all": MoERouting(3, 3, renormalize=False),
    "one": MoERouting(1, 1),
    "groups": MoERouting(
        15,
        4,
        "sigmoid",
        routed_scaling_factor=2.5,
        correction_bias=Noise()(15),
        num_expert_groups=5,
        topk_groups=2,
    ),
    "small-groups": MoERouting(6, 3, "sigmoid", num_expert_groups=3, topk_groups=1),
    "deepseek": MoERouting(
        256, 8, "sigmoid", correction_bias=Noise()(256) / 9, num_expert_groups=8, topk_groups=4
    ),
    "sqrtsoftplus": MoERouting(9, 2, "sqrtsoftplus", correction_bias=Noise()(9) * 3),
    "scaled": MoERouting(5, 3, routed_scaling_factor=2, expert_scales=Noise()(5)),
    "table": MoERouting(
        5, 3, "sqrtsoftplus", token_to_experts=ints([[4, 4, 4], [4, 0, 2], [1, 4, 1]])
    ),
}
every_router = pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)


def ids_from_queues(assigned):
    """Rebuilds the `[num_tokens, top_k]` expert ids from the experts' queues."""
    assert assigned.counts.sum() == assigned.topk_weights.numel()
    topk_ids = torch.full([assigned.topk_weights.numel()], -1, device=DEVICE)
    for expert, count in enumerate(assigned.counts.tolist()):
        topk_ids[assigned.queues[expert, :count].long()] = expert
    return topk_ids.view_as(assigned.topk_weights)


@every_router
def test_routes_match_and_ties_go_to_the_earliest(router):
    logits, tokens = Noise()(70, router.num_experts, scale=3), ints([0, 0, 1, 2, 0] * 14)
    logits[0], logits[1] = 0, logits[1] / 3 - 12
    assigned = routing.route(logits, tokens, router)
    topk_ids, weights = reference.route(logits, tokens, router)
    assert torch.equal(ids_from_queues(assigned), topk_ids)
    torch.testing.assert_close(assigned.topk_weights, weights, rtol=ROUTING_RTOL, atol=0)


@every_router
def test_padding_with_any_logits_and_token_gets_experts_that_exist(router):
    logits = Noise()(4, router.num_experts)
    logits[0], logits[1], logits[2], logits[3, 0] = torch.nan, torch.inf, -torch.inf, torch.nan
    topk_ids = ids_from_queues(routing.route(logits, ints([-5, 2**30, 3, 0]), router))
    assert topk_ids.min() >= 0


def mixture(dtype, count, router, hidden, inner, *, has_gate=True, has_biases=False):
    noise, matrices = Noise(), []
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    for _ in range(router.num_experts):
        gate, up, down = (noise(*shape, scale=shape[1] ** -0.5).cpu() for shape in shapes)
        gate_bias, *others = (noise(rows).cpu() if has_biases else None for rows, _ in shapes)
        biases = (gate_bias if has_gate else None, *others) if has_biases else None
        matrices.append(ExpertWeights(gate if has_gate else None, up, down, biases))
    return SimpleNamespace(
        x=noise(count, hidden, dtype=dtype),
        logits=noise(count, router.num_experts),
        tokens=ints([row % 3 for row in range(count)]),
        weight=experts.pack_experts(router.num_experts, iter(matrices), dtype, DEVICE),
        plain=ReferenceBackend(DEVICE, dtype).pack_experts(router.num_experts, matrices),
    )


@pytest.mark.parametrize(
    ("dtype", "count", "router", "hidden", "inner", "glu"),
    [
        (torch.float32, 0, "softmax", 8, 8, SWIGLU),
        (torch.float32, 9, "table", 70, 35, GluParams("gelu_tanh", 0.7)),
        (torch.float16, 1, "groups", 6, 3, SWIGLU),
        (torch.bfloat16, 5, "softmax", 150, 40, GluParams(limit=1)),
        (torch.float16, 140, "all", 80, 136, SWIGLU),
        pytest.param(torch.bfloat16, 300, "softmax", 1280, 192, SWIGLU, marks=pytest.mark.full),
    ],
)
def test_the_weighted_sum_of_the_chosen_experts_matches(dtype, count, router, hidden, inner, glu):
    check_mixture(dtype, count, ROUTERS[router], hidden, inner, glu)


@pytest.mark.parametrize(
    ("glu", "options"),
    [
        (GluParams(limit=1, alpha=1.702, up_offset=1), {"has_biases": True}),
        (GluParams("relu2"), {"has_gate": False}),
        (GluParams("relu2", limit=0.1, up_offset=1), {"has_gate": False, "has_biases": True}),
    ],
)
def test_experts_with_biases_or_without_a_gate_match(glu, options):
    check_mixture(torch.float32, 3, ROUTERS["scaled"], 70, 35, glu, **options)


def check_mixture(dtype, count, router, hidden, inner, glu, **options):
    case = mixture(dtype, count, router, hidden, inner, **options)
    residual = case.x.flip(0) / 4 if count % 2 else None
    batch = ForwardBatch(case.tokens, np.array([0, count]), np.array([count]), (), np.array([]))
    expected = ReferenceOps(batch, torch.float32, None).moe(
        case.x.float(), case.logits, router, case.plain, glu=glu
    )
    found = fused_moe(case.x, case.logits, case.tokens, router, case.weight, glu, residual)
    assert found.dtype == dtype
    assert_near(found, expected if residual is None else expected + residual, dtype)


def test_a_graph_follows_new_routes_and_padding_changes_no_other_row(graphs):
    from baton.kernels.cuda.graphs import graph_capturer

    router = replace(ROUTERS["all"], top_k=2)
    case, results = mixture(torch.bfloat16, 6, router, 32, 16), []

    def work():
        results.append(fused_moe(case.x, case.logits, case.tokens, router, case.weight))

    replay = graph_capturer(DEVICE).capture(work)
    captured = results[-1]
    case.logits.neg_()
    work()
    case.x[4:], case.logits[4:] = torch.nan, torch.nan
    replay()
    assert ON_GPU or graphs.replays == 1
    assert torch.equal(captured[:4], results[-1][:4])


def test_few_programs_and_short_batches_give_the_same_results(monkeypatch):
    router = replace(ROUTERS["softmax"], local_experts=LocalExperts(range(2, 5), 80, False))
    case, load = mixture(torch.bfloat16, 20, ROUTERS["all"], 80, 40), ints([0] * 3).long()
    topk_ids, weights = reference.route(Noise()(20, 7), case.tokens, router)
    received = RoutedTokens(case.x, topk_ids.int(), weights)
    expected = experts.run_local_experts(received, router, case.weight, SWIGLU, load)

    launches, launch = [], experts.launch

    def recorded(kernel, grid, *args, **constants):
        launches.append((kernel, grid))
        launch(kernel, grid, *args, **constants)

    monkeypatch.setattr(experts, "launch", recorded)
    monkeypatch.setattr(experts, "num_sms", lambda device: 2)
    monkeypatch.setattr(experts, "_PROGRAMS_PER_SM", 1)
    monkeypatch.setattr(experts, "MAX_RECEIVED_TOKENS", 12)
    found = experts.run_local_experts(received, router, case.weight, SWIGLU, load)
    assert torch.equal(found, expected)
    assert [grid for kernel, grid in launches if kernel is experts._grouped_matmul] == [(2,)] * 4
    assert load.tolist() == [2 * int((topk_ids == each).sum()) for each in range(2, 5)]
