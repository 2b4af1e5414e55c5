"""`QuantizedWeight`, compared with values that are computed independently of it."""

import pytest
import torch

from baton.kernels.quantized import concat_rows
from tests.support.quantized import LAYOUTS, random_quantized


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_weight_keeps_its_values_when_it_is_cut_stacked_and_copied(name):
    block_rows = 8 if name == "fp8-block" else 1
    weight, values = random_quantized(LAYOUTS[name], 24, 300, block_rows=block_rows, offset=6)
    assert (weight.layout, weight.shape) == (LAYOUTS[name], values.shape)
    assert torch.equal(weight.dequantize(), values)

    parts = [weight.slice_rows(12, 24), weight.slice_rows(1, 8, 2)]
    stacked = concat_rows(parts).copy_to(torch.device("cpu"))
    assert torch.equal(stacked.dequantize(), torch.cat([values[12:], values[1:8:2]]))
