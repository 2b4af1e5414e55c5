"""Checks that NVFP4 experts get the input scales that their checkpoint was calibrated with."""

import json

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


@pytest.fixture
def layers(monkeypatch):
    """A list that gets the experts of each layer that the reference backend packs."""
    found, pack = [], ReferenceBackend.pack_experts

    def recorded(backend, count, experts):
        found.append(list(experts))
        return pack(backend, count, found[-1])

    monkeypatch.setattr(ReferenceBackend, "pack_experts", recorded)
    return found


@pytest.mark.full
@pytest.mark.parametrize(
    ("tool", "name", "expected"),
    [
        ("modelopt", "input_scale", (2, 4)),
        ("modelopt-w4a16", "input_scale", None),
        ("compressed-tensors", "input_global_scale", (1 / 2, 1 / 4)),
    ],
)
def test_only_calibrated_w4a4_experts_have_input_scales(tmp_path, layers, tool, name, expected):
    plain = family_checkpoint(tmp_path / "plain", "qwen3_moe")
    folder, _ = quantized_checkpoint(plain, tmp_path, TOOLS[tool]())
    stored = {"0.up_proj": 2, "0.down_proj": 4, "1.up_proj": 2, "1.down_proj": 0}
    stored |= {"2.up_proj": torch.nan, "2.down_proj": 4}
    scales = {
        f"model.layers.1.mlp.experts.{module}.{name}": torch.tensor([float(value)])
        for module, value in stored.items()
    }
    rewrite(folder, lambda tensors: tensors.update(scales))
    load_small(folder, "reference")
    assert [each.input_scales for each in layers[-1][:3]] == [expected, None, None]


@pytest.mark.full
@pytest.mark.parametrize(
    ("down", "is_calibrated"), [("NVFP4", True), ("W4A16_NVFP4", False)], ids=["w4a4", "mixed"]
)
def test_random_experts_have_input_scales_if_all_their_matrices_are_w4a4(
    tmp_path, layers, down, is_calibrated
):
    folder = family_checkpoint(tmp_path / "model", "qwen3_moe")
    config = json.loads((folder / "config.json").read_text())
    algorithms = {"gate_proj": "NVFP4", "up_proj": "NVFP4", "down_proj": down}
    config["quantization_config"] = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {
            f"model.layers.1.mlp.experts.0.{name}": {"quant_algo": algorithm}
            for name, algorithm in algorithms.items()
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    load_small(folder, "reference", load_format="dummy")
    assert {each.down.element for each in layers[-1]} == {"fp4"}
    assert {each.input_scales is not None for each in layers[-1]} == {is_calibrated}
