"""Checks that NVFP4 experts get the input scales that their checkpoint was calibrated with."""

import pytest
import torch

from baton.kernels.reference import ReferenceBackend
from tests.support.families import family_checkpoint
from tests.support.fp8 import rewrite
from tests.support.plans import load_small
from tests.support.quantizers import compressed_tensors, modelopt, quantized_checkpoint

TOOLS = {
    "modelopt": lambda: modelopt("NVFP4"),
    "modelopt-w4a16": lambda: modelopt("W4A16_NVFP4"),
    "compressed-tensors": lambda: compressed_tensors("NVFP4", "nvfp4-pack-quantized"),
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("tool", "name", "expected"),
    [
        ("modelopt", "input_scale", (2, 4)),
        ("modelopt-w4a16", "input_scale", None),
        ("compressed-tensors", "input_global_scale", (1 / 2, 1 / 4)),
    ],
)
def test_only_calibrated_w4a4_experts_have_input_scales(
    tmp_path, monkeypatch, tool, name, expected
):
    plain = family_checkpoint(tmp_path / "plain", "qwen3_moe")
    folder, _ = quantized_checkpoint(plain, tmp_path, TOOLS[tool]())
    stored = {"0.up_proj": 2, "0.down_proj": 4, "1.up_proj": 2, "1.down_proj": 0}
    stored |= {"2.up_proj": torch.nan, "2.down_proj": 4}
    scales = {
        f"model.layers.1.mlp.experts.{module}.{name}": torch.tensor([float(value)])
        for module, value in stored.items()
    }
    rewrite(folder, lambda tensors: tensors.update(scales))
    layers, pack = [], ReferenceBackend.pack_experts

    def recorded(backend, count, experts):
        layers.append(list(experts))
        return pack(backend, count, layers[-1])

    monkeypatch.setattr(ReferenceBackend, "pack_experts", recorded)
    load_small(folder, "reference")
    assert [each.input_scales for each in layers[-1][:3]] == [expected, None, None]
