"""Compares matmuls with FP8 weights with the reference's matmuls on the dequantized weights."""

import pytest
import torch

from baton.kernels.params import SWIGLU, GluParams, MoERouting, NormParams
from baton.kernels.reference import ReferenceBackend
from tests.support.cpu import LIMITS, VOCABULARY, assert_close, expert_of, random, rows_of, spans
from tests.support.fp8 import every_code, random_fp8

EXACT = ReferenceBackend(torch.device("cpu"), torch.float32)
LAYOUTS = [
    (1, 1, {}),
    (64, 256, {"height": 32}),
    (37, 300, {"offset": 64}),
    (40, 131, {"height": 8, "offset": 127}),
    (33, 9, {"offset": 123}),
    (70, 2100, {"by_row": True}),
]


def compare(backends, target, model):
    """Calls `model(input_backend, weight_backend, side)`, where `side` indexes `random_fp8`."""
    fast, reference = backends
    run = fast.compile(model(fast, fast, 0), LIMITS)
    expected = EXACT.compile(model(reference, EXACT, 1), LIMITS)
    for rows in (200, *range(1, 10)):
        assert_close(run(spans([rows])), expected(spans([rows])), target.operand_dtype)


def test_every_code_is_dequantized_exactly(backends):
    (fast, _), (weight, values) = backends, every_code()
    table, matrix = fast.pack(torch.eye(VOCABULARY, 256)), fast.pack(weight)
    run = fast.compile(lambda ops: ops.linear(ops.embed(table), matrix), LIMITS)
    batch = spans([20])
    assert torch.equal(run(batch), values.T[batch.input_ids.long()])


@pytest.mark.parametrize(("outputs", "inputs", "layout"), LAYOUTS, ids=str)
def test_a_matmul_with_norm_bias_and_residual_matches(backends, target, outputs, inputs, layout):
    def model(rows, backend, side):
        weight = backend.pack(random_fp8(outputs, inputs, **layout)[side], random(outputs))
        x, residual = rows_of(rows, inputs), rows_of(rows, outputs, seed=1)
        norm = NormParams(random(inputs), 1e-6)
        return lambda ops: ops.linear(x(ops), weight, norm=norm, residual=residual(ops))

    compare(backends, target, model)


@pytest.mark.parametrize("glu", [SWIGLU, GluParams("gelu_tanh")], ids=["fused", "unfused"])
def test_a_gated_matmul_matches(backends, target, glu):
    def model(rows, backend, side):
        gate, up = (random_fp8(42, 300, height=2, seed=seed)[side] for seed in range(2))
        weight, x = backend.pack_gated(gate, up, (random(42), -random(42))), rows_of(rows, 300)
        return lambda ops: ops.gate_up_glu(x(ops), weight, glu=glu)

    compare(backends, target, model)


@pytest.mark.parametrize(
    ("layout", "kind"),
    [({"offset": 117}, {}), ({"by_row": True}, {"biased": True}), ({}, {"gated": False})],
    ids=str,
)
def test_a_mixture_of_experts_matches(backends, target, layout, kind):
    def model(rows, backend, side):
        def matrices(seed):
            gate, up = (random_fp8(21, 140, seed=seed + part)[side] for part in range(2))
            down = random_fp8(140, 21, **layout, seed=seed + 2)[side]
            return expert_of(gate, up, down, seed, **kind)

        weight = backend.pack_experts(5, map(matrices, range(0, 15, 3)))
        x, logits = rows_of(rows, 140), rows_of(rows, 5, seed=1)
        return lambda ops: ops.moe(x(ops), logits(ops), MoERouting(5, 2), weight)

    compare(backends, target, model)
