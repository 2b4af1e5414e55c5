"""Checks that the MoE trials pass the right kernels, and drop wrong ones."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda.moe import experts, routing, routing_trial
from baton.kernels.cuda.moe.expert_trial import choose_experts
from baton.kernels.cuda.moe.routing_trial import check_routing
from baton.kernels.params import SWIGLU, GluParams, LocalExperts, MoERouting
from baton.kernels.reference import rowwise as reference
from baton_common.errors import StartupError
from tests.baton.kernels.cuda.test_moe import ROUTERS, every_router, mixture
from tests.support.cuda import DEVICE
from tests.support.expert_kernels import outcomes, random_experts, trial_context

pytestmark = pytest.mark.gpu
SHARDED = MoERouting(8, 2, local_experts=LocalExperts(range(4, 6), 32, False))
GPT_OSS = GluParams(limit=1, alpha=1.702, up_offset=1)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@every_router
def test_the_routing_kernel_passes_its_trial(router):
    context = trial_context(None, router, max_num_tokens=8)
    check_routing(context)
    assert outcomes(context) == {"triton": "passed"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda assigned: assigned.topk_weights.mul_(1.0001),
        lambda assigned: assigned.topk_ids.clamp_(min=0),
        lambda assigned: assigned.counts[:1].zero_(),
    ],
    ids=["weights", "padding", "queues"],
)
def test_a_wrong_routing_kernel_stops_the_start(monkeypatch, spoil):
    right = routing.route

    def wrong(*args):
        spoil(assigned := right(*args))
        return assigned

    monkeypatch.setattr(routing, "route", wrong)
    with pytest.raises(StartupError, match=r"No kernel is correct for moe_routing.*the tolerance"):
        check_routing(trial_context(None, ROUTERS["all"], max_num_tokens=8))


def test_tokens_whose_experts_or_groups_nearly_tie_are_not_judged():
    router = MoERouting(6, 1, "sigmoid", num_expert_groups=3, topk_groups=1)
    clear, last_expert, last_group = [3, 2, 1, 0, 0, 0], [3, 3, 1, 0, 0, 0], [2, -2, 1, -1, -3, -3]
    logits = torch.tensor([clear, last_expert, last_group], dtype=torch.float32, device=DEVICE)
    logits[:, 0] += 1e-6
    topk_ids, _ = reference.route(logits, None, router)
    assert routing_trial._has_near_tie(logits, topk_ids, router).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("dtype", "router", "glu", "options"),
    [
        (torch.float32, SHARDED, GPT_OSS, {"has_biases": True}),
        (torch.float16, ROUTERS["one"], GluParams("relu2"), {"has_gate": False}),
        pytest.param(torch.bfloat16, ROUTERS["table"], SWIGLU, {}, marks=pytest.mark.full),
    ],
)
def test_tritons_experts_pass_their_trial_in_a_graph(graphs, dtype, router, glu, options):
    count = len(router.local_experts.expert_ids) if router.local_experts else router.num_experts
    weight = mixture(dtype, 0, MoERouting(count, 1), 32, 16, **options).weight
    context = trial_context(weight, router, glu, dtype=dtype, max_num_tokens=8)
    choose_experts(context)
    assert outcomes(context)["triton"] == "passed"


@pytest.mark.full
@pytest.mark.parametrize("layout", ["fp8-block", "int4-128-zeros", "nvfp4", "mxfp4"])
def test_tritons_quantized_experts_pass_their_trial_on_a_shard_that_cuts_blocks(layout):
    weight, _ = random_experts(layout, 2, 160, 48, offset=112)
    context = trial_context(weight, SHARDED, capability=80)
    choose_experts(context)
    assert outcomes(context)["triton"] == "passed"


def test_experts_that_are_slightly_wrong_stop_the_start(monkeypatch):
    right, router = experts.sum_choices, replace(ROUTERS["all"], top_k=1)
    monkeypatch.setattr(experts, "sum_choices", lambda *args: right(*args) * 1.001)
    weight = mixture(torch.float32, 0, router, 16, 16).weight
    with pytest.raises(StartupError, match=r"No kernel is correct for moe .*times the tolerance"):
        choose_experts(trial_context(weight, router, dtype=torch.float32, max_num_tokens=2))
