"""Compares the mixture of experts with the reference backend."""

from dataclasses import replace

import pytest
import torch

from baton.kernels.cpu.backend import CpuBackend
from baton.kernels.params import SWIGLU, GluParams, MoERouting
from tests.support.cpu import LIMITS, VOCABULARY, assert_close, expert_of, random, rows_of, spans

TABLE = torch.randint(4, (VOCABULARY, 3), generator=torch.Generator().manual_seed(0)).int()
ROUTERS = {
    "one": MoERouting(1, 1),
    "softmax": MoERouting(19, 4),
    "unnormalized": MoERouting(5, 5, renormalize=False, routed_scaling_factor=1.5),
    "groups": MoERouting(
        24,
        4,
        "sigmoid",
        routed_scaling_factor=2.5,
        correction_bias=random(24) / 4,
        num_expert_groups=4,
        topk_groups=2,
    ),
    "sqrtsoftplus": MoERouting(33, 2, "sqrtsoftplus", correction_bias=random(33) / 4),
    "expert scales": MoERouting(7, 3, expert_scales=random(7)),
    "table": MoERouting(4, 3, "sqrtsoftplus", token_to_experts=TABLE),
}


def experts_on(
    backend, router, hidden=37, inner=21, glu=SWIGLU, added=False, logits=None, **layout
):
    def matrices(seed):
        gate, up = (random(inner, hidden, seed=seed + part) / hidden**0.5 for part in (0, 1))
        return expert_of(
            gate, up, random(hidden, inner, seed=seed + 2) / inner**0.5, seed, **layout
        )

    weight = backend.pack_experts(
        router.num_experts, map(matrices, range(0, 3 * router.num_experts, 3))
    )
    x, residual = rows_of(backend, hidden), rows_of(backend, hidden, seed=1)
    table = backend.pack(random(VOCABULARY, router.num_experts) * 2 if logits is None else logits)

    def forward(ops):
        extra = residual(ops) if added else None
        return ops.moe(x(ops), ops.embed(table), router, weight, glu=glu, residual=extra)

    return backend.compile(forward, LIMITS)


@pytest.mark.parametrize("router", ROUTERS)
def test_each_kind_of_routing_matches_the_reference(backends, target, router):
    run, reference = (experts_on(backend, ROUTERS[router]) for backend in backends)
    for rows in (200, 1, 2, 9):
        assert_close(run(spans([rows])), reference(spans([rows])), target.operand_dtype)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (64, 32, GluParams("gelu_tanh"), True),
        (2100, 17, GluParams("silu", 0.5), True),
        (1600, 70),
    ],
    ids=str,
)
def test_any_shape_matches_with_many_rows_for_an_expert(backends, target, shape):
    run, reference = (experts_on(backend, MoERouting(3, 2), *shape) for backend in backends)
    for rows in (300, 1):
        assert_close(run(spans([rows])), reference(spans([rows])), target.operand_dtype)


@pytest.mark.parametrize(
    ("glu", "layout"),
    [
        (GluParams(limit=1.5, alpha=1.702, up_offset=1), {"biased": True}),
        (GluParams("relu2"), {"gated": False}),
        (GluParams("sigmoid"), {"gated": False, "biased": True}),
    ],
    ids=["biased", "ungated", "both"],
)
def test_experts_with_biases_or_without_a_gate_match(backends, target, glu, layout):
    router = MoERouting(3, 2, renormalize=False)
    run, reference = (experts_on(each, router, 70, 37, glu, **layout) for each in backends)
    for rows in (100, 1):
        assert_close(run(spans([rows])), reference(spans([rows])), target.operand_dtype)


@pytest.mark.parametrize(
    "router", [MoERouting(12, 3), MoERouting(12, 3, num_expert_groups=4, topk_groups=2)], ids=str
)
def test_ties_between_experts_go_to_the_lowest_index(backends, target, router):
    logits = (random(VOCABULARY, 12) > 0.8).float()
    run, reference = (experts_on(backend, router, logits=logits) for backend in backends)
    assert_close(run(spans([90])), reference(spans([90])), target.operand_dtype)


def test_nan_logits_affect_only_their_own_rows(backends):
    logits, batch = random(VOCABULARY, 24), spans([90])
    expected = experts_on(backends[0], ROUTERS["groups"], logits=logits)(batch)
    logits[::2] = torch.nan
    actual = experts_on(backends[0], ROUTERS["groups"], logits=logits)(batch)
    is_finite = batch.input_ids % 2 == 1
    assert_close(actual[is_finite], expected[is_finite], "bfloat16")
    assert actual[~is_finite].isnan().all()


def test_the_sum_does_not_depend_on_the_threads(backends, target):
    alone = CpuBackend(backends[0].dtype, threads=1, isa=target.isa)
    run, expected = (experts_on(each, ROUTERS["softmax"], 200) for each in (backends[0], alone))
    for batch in (spans([1]), spans([50])):
        assert all(torch.equal(run(batch), expected(batch)) for _ in range(100))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"token_to_experts": TABLE + 1}, "must name"),
        ({"token_to_experts": TABLE - 1}, "must name"),
        ({"top_k": 2}, "must name"),
        ({"token_to_experts": None, "top_k": 5}, "cannot choose"),
        ({"token_to_experts": None, "num_expert_groups": 3}, "3 groups"),
    ],
)
def test_routing_that_could_choose_a_missing_expert_is_refused(backends, change, reason):
    with pytest.raises(ValueError, match=reason):
        experts_on(backends[0], replace(ROUTERS["table"], **change))


def test_a_token_past_the_table_is_refused(backends):
    run = experts_on(backends[0], replace(ROUTERS["table"], token_to_experts=TABLE[:5]))
    with pytest.raises(ValueError, match="vocabulary of 5"):
        run(spans([50]))
