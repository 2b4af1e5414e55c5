"""Checks the elementwise and hyper-connection kernels against the reference, on awkward shapes."""

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda import elementwise, hyper_connections
from baton.kernels.params import GluParams, HyperConnectionParams, NormParams
from baton.kernels.reference import rowwise as reference
from tests.support.noise import DTYPES, Noise, assert_rounded

pytestmark = pytest.mark.gpu
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@every_dtype
@pytest.mark.parametrize(("count", "heads", "width"), [(0, 1, 8), (30, 3, 21), (2, 1, 2500)])
def test_norms_match(dtype, count, heads, width):
    noise = Noise()
    x, residual = noise(2, count, heads * width, dtype=dtype) + 3
    norm, bias = NormParams(noise(heads * width), 0.5), noise(heads * width)
    normed = reference.rms_norm(x.float(), norm, heads)
    assert_rounded(elementwise.rms_norm_per_head(x, norm, heads, None), normed)
    assert_rounded(elementwise.rms_norm_per_head(x, norm, heads, residual), normed + residual)
    expected = torch.nn.functional.layer_norm(x.float(), bias.shape, norm.weight, bias, norm.eps)
    assert_rounded(elementwise.layer_norm(x, norm, bias), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_gates_match_with_every_activation(dtype, activation):
    both = Noise()(31, 2 * 70, dtype=dtype, scale=2)
    both[0, :2] = torch.tensor([-200, 200])
    gate, up = (half.contiguous() for half in both.chunk(2, dim=1))
    for glu in (GluParams(activation), GluParams(activation, limit=1.5, alpha=1.702, up_offset=1)):
        assert_rounded(elementwise.glu(both, glu), reference.gated(gate.float(), up.float(), glu))
    expected = reference.ACTIVATIONS[activation](gate.float())
    assert_rounded(elementwise.activation_of(gate, activation), expected)
    for gates in (gate, gate[:, :1].contiguous()):
        expected = up * reference.ACTIVATIONS[activation](gates.float())
        assert_rounded(elementwise.gate(up, gates, activation), expected)


def test_scaling_and_the_soft_cap_match():
    x, residual = Noise()(2, 3, 900, scale=40)
    x[0, :2] = torch.tensor([-1e9, 1e9])
    assert_rounded(elementwise.soft_cap(x, 30), 30 * torch.tanh(x / 30))
    assert_rounded(elementwise.scale(x, 0.25, None), x / 4)
    assert_rounded(elementwise.scale(x, 0.25, residual), residual + x / 4)


@pytest.mark.parametrize(
    ("count", "heads", "widths"), [(0, 2, [8, 8]), (50, 3, [5, 1, 0, 16]), (2, 1, [2100, 48])]
)
def test_concat_undoes_split(count, heads, widths):
    x = Noise()(count, heads * sum(widths), dtype=torch.bfloat16)
    parts = elementwise.split(x, widths, heads)
    expected = x.unflatten(1, (heads, -1)).split(widths, dim=2)
    for part, each in zip(parts, expected, strict=True):
        assert part.is_contiguous()
        assert torch.equal(part, each.flatten(1))
    assert torch.equal(elementwise.concat(parts, heads), x)


@pytest.mark.parametrize(
    ("dtype", "count", "streams", "width", "iterations", "eps"),
    [
        (torch.float32, 2, 3, 21, 3, 0.0),
        (torch.float32, 2, 1, 8, 0, 0.1),
        (torch.float16, 8, 2, 2100, 1, 0.01),
        (torch.bfloat16, 1, 4, 1100, 20, 1e-6),
    ],
)
def test_hyper_connections_match(dtype, count, streams, width, iterations, eps):
    noise, mixed = Noise(), streams * (2 + streams)
    layer = HyperConnectionParams(streams, noise(mixed), noise(mixed), eps, iterations)
    residual_streams, x = (
        noise(count, streams * width, dtype=dtype),
        noise(count, width, dtype=dtype),
    )
    mix = noise(count, mixed, scale=2)
    expected = reference.hyper_write(residual_streams.float(), mix, x.float(), layer)
    assert_rounded(hyper_connections.write(residual_streams, mix, x, layer), expected)

    expected = reference.hyper_read(residual_streams.float(), mix, layer)
    assert_rounded(hyper_connections.read(residual_streams, mix, layer), expected)
    last = HyperConnectionParams(streams, layer.scale[:streams], layer.bias[:streams], eps)
    assert_rounded(
        hyper_connections.read(residual_streams, mix[:, :streams].contiguous(), last), expected
    )
