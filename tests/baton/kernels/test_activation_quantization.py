"""Checks the reference for quantized activations against values that were worked out separately."""

import pytest
import torch

from baton.kernels.reference import activation_quantization as activations
from baton.kernels.reference.activation_quantization import quantize_activations, round_activations

# Each format, and its largest error relative to the largest magnitude in a token.
ERRORS = {
    activations.FP8_PER_TOKEN: 16 / 448,
    activations.FP8_PER_GROUP: 16 / 448,
    activations.MXFP8: 1 / 16,
    activations.NVFP4: 1.07 / 6,
    activations.MXFP4: 1 / 3,
}


@pytest.mark.parametrize("fmt", ERRORS, ids=str)
def test_each_token_is_rounded_alone_and_zeros_stay_zeros(fmt):
    x = torch.randn(4, 300, generator=torch.Generator().manual_seed(0))
    x *= torch.tensor([1, 1e-4, 1e4, 0])[:, None]
    found = round_activations(x, fmt)
    assert ((found - x).abs() <= ERRORS[fmt] * x.abs().amax(1, keepdim=True)).all()
    assert not torch.equal(found, x)
    assert torch.equal(found, torch.cat([round_activations(row[None], fmt) for row in x]))
    assert round_activations(x[:0], fmt).shape == (0, 300)


def test_fp4_ties_go_to_the_even_code():
    x = torch.tensor([[6, 0.25, 0.75, 1.25, -1.75, 2.5, -3.5, 5]])
    assert round_activations(x, activations.MXFP4).tolist() == [[6, 0, 1, 1, -2, 2, -4, 4]]


def test_a_power_of_two_scale_is_rounded_up():
    x = torch.tensor([[448.0], [449.0], [56.0]])
    assert quantize_activations(x, activations.MXFP8).scales.float().tolist() == [[1], [2], [1 / 8]]


def test_a_constant_global_scale_clips_what_it_cannot_reach():
    x = torch.tensor([[1e5, 3.0]])
    assert round_activations(x, activations.NVFP4, global_scale=1).tolist() == [[6 * 448, 0]]
