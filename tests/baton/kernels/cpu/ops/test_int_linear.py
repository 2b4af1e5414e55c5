"""Compares matmuls with int8, int4 and FP4 weights with matmuls on the dequantized weights."""

from dataclasses import replace

import pytest
import torch

from baton.kernels.cpu.backend import CpuBackend
from baton.kernels.interface import ExpertWeights
from baton.kernels.params import SWIGLU, GluParams, MoERouting, NormParams
from baton.kernels.quantized import QuantizedWeight, WeightLayout
from baton.kernels.reference import ReferenceBackend
from baton_common.errors import StartupError
from tests.support.cpu import LIMITS, VOCABULARY, assert_close, random, rows_of, spans
from tests.support.quantized import LAYOUTS, random_quantized

EXACT = ReferenceBackend(torch.device("cpu"), torch.float32)
INT_LAYOUTS = {name: each for name, each in LAYOUTS.items() if each.element != "fp8"} | {
    "int4-48-zeros": WeightLayout("int4", 48, torch.float32, has_zeros=True)
}
# Outputs, inputs and the column offset.
SHAPES = [(1, 2, 0), (64, 256, 0), (37, 300, 14), (40, 130, 126), (33, 10, 60), (70, 2100, 64)]
BATCHES = [spans([rows]) for rows in (200, *range(1, 10))]


def multiply(backend, x, weight):
    """Returns a function that multiplies each token's row of `x` by `weight`."""
    table, matrix = backend.pack(x), backend.pack(weight)
    return backend.compile(lambda ops: ops.linear(ops.embed(table), matrix), LIMITS)


def compare(backends, target, model, matmuls=1):
    """Calls `model(input_backend, weight_backend, side)`, with `side` 1 for float weights."""
    fast, reference = backends
    run = fast.compile(model(fast, fast, 0), LIMITS)
    expected = EXACT.compile(model(reference, EXACT, 1), LIMITS)
    for batch in BATCHES:
        actual, exact = run(batch), expected(batch)
        if target.has_int_dot:  # rounding to int8 changes normal activations by 0.6% of their size
            assert (actual - exact).norm() <= 2**-6 * matmuls**0.5 * exact.norm()
        else:
            assert_close(actual, exact, "float32")


@pytest.mark.parametrize("name", INT_LAYOUTS)
def test_activations_that_quantize_without_loss_give_the_exact_product(backends, name):
    for outputs, inputs, offset in SHAPES:
        layout = INT_LAYOUTS[name]
        offset %= layout.group_size or 1
        weight, values = random_quantized(layout, outputs, inputs, offset=offset)
        x = random(VOCABULARY, inputs).round().sign()
        run = multiply(backends[0], x, weight)
        for batch in BATCHES:
            assert_close(run(batch), x[batch.input_ids.long()] @ values.T, "float32")


@pytest.mark.parametrize("element", ["int8", "int4", "fp4"])
def test_the_largest_codes_and_activations_do_not_overflow(backends, element):
    codes = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 64)
    zeros = None if element == "fp4" else torch.zeros(256, 1, dtype=torch.uint8)
    weight = QuantizedWeight(element, codes, torch.ones(256, 1), 128, zeros=zeros)
    x, batch = random(VOCABULARY, 1).sign().repeat(1, weight.shape[1]), spans([20])
    expected = x[batch.input_ids.long()] @ weight.dequantize().T
    assert_close(multiply(backends[0], x, weight)(batch), expected, "float32")


@pytest.mark.parametrize("name", ["int8-32", "int4-128-zeros", "nvfp4"])
def test_a_matmul_with_norm_bias_and_residual_matches(backends, target, name):
    def model(rows, backend, side):
        weight = backend.pack(random_quantized(LAYOUTS[name], 70, 300, offset=6)[side], random(70))
        x, residual = rows_of(rows, 300), rows_of(rows, 70, seed=1)
        norm = NormParams(random(300), 1e-6)
        return lambda ops: ops.linear(x(ops), weight, norm=norm, residual=residual(ops))

    compare(backends, target, model)


@pytest.mark.parametrize("glu", [SWIGLU, GluParams("gelu_tanh")], ids=["fused", "unfused"])
def test_a_gated_matmul_matches(backends, target, glu):
    def model(rows, backend, side):
        layout = LAYOUTS["int4-128-zeros"]
        gate, up = (random_quantized(layout, 42, 300, seed=seed)[side] for seed in range(2))
        weight, x = backend.pack_gated(gate, up, (random(42), -random(42))), rows_of(rows, 300)
        return lambda ops: ops.gate_up_glu(x(ops), weight, glu=glu)

    compare(backends, target, model)


@pytest.mark.parametrize(
    ("up", "down", "is_gated"),
    [
        ("mxfp4", "mxfp4", True),
        ("nvfp4", "nvfp4", False),
        ("int4-128-zeros", "int8-row", True),
        ("fp8-block", "int4-32", True),
    ],
)
def test_a_mixture_of_experts_with_biases_matches(backends, target, up, down, is_gated):
    def model(rows, backend, side):
        def expert(seed):
            pair = [random_quantized(LAYOUTS[up], 42, 140, seed=seed + n)[side] for n in range(2)]
            last = random_quantized(LAYOUTS[down], 140, 42, offset=10, seed=seed)[side]
            biases = [random(size, seed=seed + n) / 8 for n, size in enumerate((42, 42, 140))]
            if not is_gated:
                pair[0] = biases[0] = None
            return ExpertWeights(*pair, last, tuple(biases))

        weight = backend.pack_experts(5, map(expert, range(0, 15, 3)))
        x, logits = rows_of(rows, 140), rows_of(rows, 5, seed=1)
        glu = SWIGLU if is_gated else GluParams("relu2")
        return lambda ops: ops.moe(x(ops), logits(ops), MoERouting(5, 2), weight, glu=glu)

    compare(backends, target, model, matmuls=2 + is_gated)


def test_a_row_has_the_same_result_in_any_batch(backends):
    weight, _ = random_quantized(LAYOUTS["int4-32"], 40, 256)
    run, batch = multiply(backends[0], random(VOCABULARY, 256), weight), spans([50])
    together = run(batch).clone()
    for row in (0, 17, 49):
        alone = replace(spans([1]), input_ids=batch.input_ids[row : row + 1])
        assert torch.equal(run(alone)[0], together[row])


def test_ranks_that_split_a_group_between_blocks_add_up_to_the_whole(backends):
    whole, _ = random_quantized(LAYOUTS["int4-128"], 40, 384)
    x, batch = random(VOCABULARY, 384), spans([9])
    left = replace(whole, codes=whole.codes[:, :80], scales=whole.scales[:, :2])
    right = replace(whole, codes=whole.codes[:, 80:], scales=whole.scales[:, 1:], column_offset=32)
    parts = multiply(backends[0], x[:, :160], left), multiply(backends[0], x[:, 160:], right)
    expected = multiply(backends[0], x, whole)(batch)
    assert_close(parts[0](batch) + parts[1](batch), expected, "float32")


def test_a_nan_activation_reaches_every_output(backends):
    x = random(VOCABULARY, 64)
    x[:, 40] = torch.nan
    weight, _ = random_quantized(LAYOUTS["int4-128-zeros"], 20, 64)
    assert multiply(backends[0], x, weight)(spans([3])).isnan().all()


@pytest.mark.parametrize("name", ["int8-32", "int8-row", "int8-128-zeros"])
def test_an_int8_table_embeds_its_own_tokens_and_gives_zeros_for_others(backends, name):
    weight, values = random_quantized(LAYOUTS[name], 50, 301)
    table, batch = backends[0].pack(weight), spans([200])
    run = backends[0].compile(lambda ops: ops.embed(table, first=20), LIMITS)
    padded = torch.nn.functional.pad(values, (0, 0, 20, VOCABULARY - 70))
    assert torch.equal(run(batch), padded[batch.input_ids.long()])


@pytest.mark.parametrize("name", INT_LAYOUTS)
def test_packed_weights_stay_within_three_percent_of_their_size(name):
    weight, _ = random_quantized(INT_LAYOUTS[name], 64, 1536)
    assert CpuBackend(torch.bfloat16).pack(weight).data.nbytes <= 1.03 * weight.nbytes


def test_packing_in_chunks_gives_the_same_panels(monkeypatch):
    gate, up = (random_quantized(LAYOUTS["nvfp4"], 70, 300, seed=seed)[0] for seed in range(2))
    whole = CpuBackend(torch.bfloat16).pack_gated(gate, up)
    monkeypatch.setattr("baton.kernels.cpu.weights._CHUNK_BYTES", 12_000)
    assert torch.equal(CpuBackend(torch.bfloat16).pack_gated(gate, up).data, whole.data)


def test_groups_narrower_than_a_vector_are_refused():
    weight, _ = random_quantized(WeightLayout("int4", 8), 4, 64)
    with pytest.raises(StartupError, match="multiple of 16, but these weights have 8"):
        CpuBackend(torch.bfloat16).pack(weight)
