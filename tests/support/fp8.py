"""FP8 checkpoints and matrices, with their float values computed independently of Baton."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from baton.kernels.quantized import QuantizedWeight
from tests.support.checkpoints import edit_config
from tests.support.families import family_checkpoint, stack_gemma4_experts
from tests.support.fp8_converter import convert

KINDS = ["block", "channel"]
# At TP 2 these sizes are split inside a scale block, and most also inside a SIMD vector.
_WIDE = {"hidden_size": 144, "intermediate_size": 300}
_EXPERTS = _WIDE | {"moe_intermediate_size": 168}
_LATENT = _EXPERTS | {"q_lora_rank": 136, "qk_nope_head_dim": 32, "v_head_dim": 40}
SIZES = {
    "qwen2": _WIDE | {"head_dim": 48},
    "qwen3_moe": _EXPERTS | {"head_dim": 48},
    "qwen3_5_moe_text": _EXPERTS | {"head_dim": 48, "linear_value_head_dim": 48},
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT,
}


def rewrite(folder, change):
    """Applies `change` to the dict of a checkpoint's tensors, and saves the result."""
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


def fp8_checkpoint(folder, family, kind="block", seed=0, **config):
    """Writes an FP8 checkpoint with perturbed scales, so that using a wrong scale is detected."""
    plain = family_checkpoint(folder / "plain", family, seed, **SIZES.get(family, {}) | config)
    convert(plain, folder / "fp8", by_row=kind == "channel")
    generator = torch.Generator().manual_seed(seed)

    def perturb_scales(tensors):
        for name in sorted(tensors):
            if ".weight_scale" in name:
                tensors[name] *= 0.5 + torch.rand(tensors[name].shape, generator=generator)

    rewrite(folder / "fp8", perturb_scales)
    return folder / "fp8"


def dequantized(folder):
    """Writes a float32 copy of an FP8 checkpoint next to it, for transformers to load."""
    target = shutil.copytree(folder, folder.with_name("dequantized"), dirs_exist_ok=True)

    def dequantize(tensors):
        for name in [name for name in tensors if ".weight_scale" in name]:
            scales, key = tensors.pop(name).float(), name.partition("_scale")[0]
            rows, columns = tensors[key].shape
            if name.endswith("_inv"):
                scales = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
            tensors[key] = tensors[key].float() * scales
        stack_gemma4_experts(tensors)

    rewrite(target, dequantize)
    edit_config(target, remove=["quantization_config"])
    return target


def random_fp8(outputs, inputs, height=1, offset=0, *, by_row=False, seed=0):
    """Returns a random `QuantizedWeight` and its values in float32."""
    generator = torch.Generator().manual_seed(seed)
    codes = (torch.randn(outputs, inputs, generator=generator) * 64).to(torch.float8_e4m3fn)
    blocks = 1 if by_row else -(-(offset + inputs) // 128)
    scales = (0.5 + torch.rand(outputs // height, blocks, generator=generator)) / 64 / inputs**0.5
    block = (offset + torch.arange(inputs)) // 128 * (not by_row)
    values = codes.float() * scales[torch.arange(outputs) // height][:, block]
    size, offset = (128, offset) if blocks > 1 else (inputs, 0)
    return QuantizedWeight("fp8", codes.view(torch.uint8), scales, size, height, offset), values


def every_code():
    """Like `random_fp8`, but 256 x 256, with every non-NaN code in each row and column."""
    codes = ((torch.arange(256) + torch.arange(256)[:, None]) % 256).to(torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    return QuantizedWeight("fp8", codes, torch.ones(2, 2), 128, 128), codes.view(
        torch.float8_e4m3fn
    ).float()
