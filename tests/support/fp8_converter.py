"""Writes a copy of a checkpoint with FP8 projections, in the two formats that are published."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.models.config import parse_config, read_json
from baton.models.families import find_family
from baton.models.loading.tensors import make_renamer

# The matrices that published FP8 checkpoints quantize. That leaves out the LM head, MoE routers and
# projections with only a few outputs. A fused gate/up matrix is left out too, since one scale block
# could span both halves.
_PROJECTION = re.compile(
    r"model\.layers\.\d+\..*\.(?!weights_|gate_up_)(\w+_proj(_with_mqa|_qkv|_z)?|wk|wq_b)\.weight"
)
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(\.weight)?")


def quantize(matrix, *, by_row):
    """Quantizes a matrix by blocks or by rows, and returns checkpoint-style codes and scales.

    The largest magnitude in each block or row becomes 448.
    """
    rows, columns = matrix.shape
    block_rows, block_columns = (1, columns) if by_row else (FP8_BLOCK_SIZE, FP8_BLOCK_SIZE)
    padding = 0, -columns % block_columns, 0, -rows % block_rows
    padded = torch.nn.functional.pad(matrix.float(), padding)
    blocks = padded.view(len(padded) // block_rows, block_rows, -1, block_columns)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-20) / 448
    codes = (blocks / scales).view_as(padded)[:rows, :columns].to(torch.float8_e4m3fn)
    return codes.contiguous(), scales[:, 0, :, 0].contiguous()


def convert(source, target, *, by_row=False):
    """Copies a checkpoint of one file, with a scale for each output channel or for each block."""
    raw_config = read_json(source / "config.json")
    rename = make_renamer(parse_config(raw_config, find_family(raw_config).DEFAULTS).tensor_renames)
    suffix, ignored, tensors = "_scale" if by_row else "_scale_inv", {"lm_head"}, {}
    for key, tensor in _unfuse_experts(load_file(source / "model.safetensors")):
        if tensor.dim() == 2 and _PROJECTION.fullmatch(rename(key)):
            tensor, tensors[key + suffix] = quantize(tensor, by_row=by_row)
        elif tensor.dim() == 2:
            ignored.add(key.removesuffix(".weight"))
        elif match := _FUSED_EXPERTS.fullmatch(key):
            ignored.add(match[1])
        tensors[key] = tensor
    shutil.copytree(source, target)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    raw_config["quantization_config"] = quantization_config(sorted(ignored), by_row=by_row)
    (target / "config.json").write_text(json.dumps(raw_config, indent=2))


def quantization_config(ignored, *, by_row):
    """Returns the `quantization_config` for config.json. `ignored` lists unquantized modules."""
    if not by_row:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK_SIZE, FP8_BLOCK_SIZE],
            "modules_to_not_convert": ignored,
        }
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ignored,
    }


def _unfuse_experts(tensors):
    """Splits stacked expert tensors into three matrices per expert, as in FP8 checkpoints.

    gpt-oss's experts, which have biases, stay stacked and in floats. transformers reads no others.
    """
    for key, tensor in tensors.items():
        if (
            tensor.dim() != 3
            or f"{key}_bias" in tensors
            or not (match := _FUSED_EXPERTS.fullmatch(key))
        ):
            yield key, tensor
            continue
        names = match[2].split("_")
        for expert, matrices in enumerate(tensor):
            for name, matrix in zip(names, matrices.chunk(len(names)), strict=True):
                yield f"{match[1]}.{expert}.{name}_proj.weight", matrix
