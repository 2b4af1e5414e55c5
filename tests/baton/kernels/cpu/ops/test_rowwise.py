"""Compares the row-wise operations with the reference backend."""

from typing import get_args

import pytest
import torch

from baton.kernels.params import (
    Activation,
    GluParams,
    HyperConnectionParams,
    NormParams,
    RopeParams,
)
from tests.support.cpu import LIMITS, assert_close, random, rope, rows_of, spans

ACTIVATIONS = get_args(Activation)
BATCHES = [spans([1], [700]), spans([30, 1, 1, 45], [30, 9, 1, 1100])]


def assert_alike(backends, forward, *widths, scale=1, pack=None):
    """Compares `forward(ops, *inputs, *packed)`, with one input for each of `widths`."""

    def compile_on(backend):
        inputs = [rows_of(backend, width, seed, scale) for seed, width in enumerate(widths)]
        packed = [pack(backend)] if pack else []
        return backend.compile(lambda s: forward(s, *(x(s) for x in inputs), *packed), LIMITS)

    run, reference = map(compile_on, backends)
    for batch in BATCHES:
        assert_close(run(batch), reference(batch), "float32")


@pytest.mark.parametrize(("heads", "widths"), [(1, [1, 1]), (3, [5, 0, 18, 7]), (2, [64, 32])])
def test_heads_are_split_and_concatenated(backends, heads, widths):
    def forward(ops, x):
        return ops.concat(ops.split(x, widths, heads=heads)[::-1], heads=heads)

    assert_alike(backends, forward, heads * sum(widths))


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (1, 131), (5, 6), (2, 32)])
def test_each_head_is_normalized_separately(backends, heads, width, added):
    norm = NormParams(1 + random(heads * width) / 4, 1e-2)

    def forward(ops, x, residual):
        return ops.rms_norm(x, norm, heads=heads, residual=residual if added else None)

    assert_alike(backends, forward, heads * width, heads * width)


@pytest.mark.parametrize("width", [2, 37, 128])
def test_layer_norm_subtracts_the_mean(backends, width):
    norm, bias = NormParams(1 + random(width) / 4, 1e-2), random(width, seed=1)
    assert_alike(backends, lambda ops, x: ops.layer_norm(x, norm, bias), width)


def test_scaling_leaves_its_input_unchanged(backends):
    def forward(ops, x, residual):
        return ops.concat([ops.scale(x, 0.3), ops.scale(x, -7, residual=residual), x])

    assert_alike(backends, forward, 37, 37)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("columns", "scale"), [(1, 2), (37, 2), (37, 80)])
def test_gates_match(backends, activation, columns, scale):
    def forward(ops, x, gate):
        return ops.gate(ops.scale(x, 1 / scale), gate, activation)

    assert_alike(backends, forward, 37, columns, scale=scale)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match(backends, activation):
    assert_alike(backends, lambda ops, x: ops.activate(x, activation), 37, scale=2)


@pytest.mark.parametrize(("cap", "scale"), [(30, 0.1), (30, 10), (1000, 1), (0.5, 1000)])
def test_logits_are_capped(backends, cap, scale):
    assert_alike(backends, lambda ops, x: ops.soft_cap(x, cap), 75, scale=scale)


@pytest.mark.parametrize(
    "glu",
    [*map(GluParams, ACTIVATIONS), GluParams("silu", 0.5, 1.702, 1), GluParams("gelu", 1.0)],
    ids=str,
)
def test_a_gated_matmul_has_any_activation_and_limit(backends, glu):
    def pack(backend):
        gate, up = (random(45, 20, seed=seed) / 4 for seed in (1, 2))
        return backend.pack_gated(gate, up, (random(45), random(45, seed=1)))

    def forward(ops, x, weight):
        return ops.gate_up_glu(x, weight, glu=glu)

    assert_alike(backends, forward, 20, pack=pack)  # the rows are exact in any type


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 5), (4, 64, 32), (2, 33, 50)], ids=str)
def test_each_head_has_its_own_matrix(backends, shape):
    def pack(backend):
        return backend.pack_heads(random(*shape))

    assert_alike(
        backends, lambda ops, x, w: ops.per_head_linear(x, w), shape[0] * shape[2], pack=pack
    )


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "first", "rotary_dim"), [(2, 0, 2), (41, 3, 36), (5, 5, 0)])
def test_rope_rotates_each_row_by_its_position(
    backends, head_dim, first, rotary_dim, interleaved, inverse
):
    rotary = RopeParams(rope(rotary_dim), head_dim, first, interleaved, inverse)
    assert_alike(backends, lambda ops, x: ops.apply_rope(x, rotary), 3 * head_dim)


@pytest.mark.parametrize(("n", "width", "iterations"), [(1, 5, 1), (3, 37, 0), (4, 64, 20)])
def test_hyper_connection_streams_are_read_and_written(backends, n, width, iterations):
    size = (2 + n) * n
    layer = HyperConnectionParams(n, random(size), random(size, seed=1), 1e-3, iterations)
    head = HyperConnectionParams(n, random(n), random(n, seed=1), 1e-3)

    def forward(ops, streams, mix, x, last_mix):
        written = ops.hyper_write(streams, mix, x, layer)
        read = ops.hyper_read(streams, mix, layer), ops.hyper_read(written, last_mix, head)
        return ops.concat([written, *read])

    assert_alike(backends, forward, n * width, size, width, n)


def test_operations_can_follow_take_logits_rows(backends):
    def compile_on(backend):
        x = rows_of(backend, 20)
        return backend.compile(lambda ops: ops.scale(ops.keep_logits_rows(x(ops)), 2), LIMITS)

    run, reference = map(compile_on, backends)
    for outputs in ([29, 3], []):
        batch = spans([30], outputs=outputs)
        assert torch.equal(run(batch), reference(batch))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda s, x: s.split(x, [5, 8]), "13 features"),
        (lambda s, x: s.concat([x, x], heads=5), "5 heads"),
        (lambda s, x: s.concat([x, s.keep_logits_rows(x)]), "logits rows"),
        (lambda s, x: s.rms_norm(x, NormParams(torch.ones(6), 0), heads=2), "shape"),
        (lambda s, x: s.gate(x, s.split(x, [2, 10])[0], "relu"), "given 2"),
        (lambda s, x: s.apply_rope(x, RopeParams(rope(6), 6, offset=2)), "cannot rotate"),
        (lambda s, x: s.apply_rope(s.keep_logits_rows(x), RopeParams(rope(6), 6)), "logits rows"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(backends, forward, reason):
    x = rows_of(backends[0], 12)
    with pytest.raises(ValueError, match=reason):
        backends[0].compile(lambda ops: forward(ops, x(ops)), LIMITS)


def test_a_position_past_the_rotary_table_is_refused(backends):
    x, rotary = rows_of(backends[0], 4), RopeParams(rope(4, positions=9), 4)
    run = backends[0].compile(lambda ops: ops.apply_rope(x(ops), rotary), LIMITS)
    with pytest.raises(ValueError, match="context of 10"):
        run(spans([1], [10]))
