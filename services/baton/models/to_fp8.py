"""`python -m baton.models.to_fp8`, which writes a copy of a checkpoint with FP8 projections."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import click
import torch
from safetensors.torch import save_file
from torch import Tensor

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.models.config import Json, parse_config, read_json
from baton.models.families import find_family
from baton.models.loading.tensors import iter_tensors, make_renamer, safetensors_files
from baton_common.checkpoint import locate_checkpoint
from baton_common.errors import StartupError

# The matrices that published FP8 checkpoints quantize. That leaves out the LM head, MoE routers and
# projections with only a few outputs. A fused gate/up matrix is left out too, since one scale block
# could span both halves.
_PROJECTION = re.compile(
    r"model\.layers\.\d+\..*\.(?!weights_|gate_up_)(\w+_proj(_with_mqa|_qkv|_z)?|wk|wq_b)\.weight"
)
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(\.weight)?")
_SMALL_FILES = ".json", ".jinja", ".txt", ".model"


def quantize(matrix: Tensor, *, by_row: bool) -> tuple[Tensor, Tensor]:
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


def convert(source: Path, target: Path, *, by_row: bool = False) -> None:
    """Writes an FP8 copy of the checkpoint in `source` into the empty or new folder `target`.

    With `by_row`, each output channel gets a scale; otherwise each 128 x 128 block does. Only one
    safetensors file is in memory at a time. config.json is written last, so that an interrupted
    copy cannot be loaded.
    """
    raw_config = read_json(source / "config.json")
    config = parse_config(raw_config, find_family(raw_config).DEFAULTS)
    if config.quant_config or "quantization_config" in raw_config:
        raise StartupError(f"{source} has a quantization_config already")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise StartupError(f"{target} exists, and is not an empty folder")
    files, rename = safetensors_files(source), make_renamer(config.tensor_renames)
    target.mkdir(parents=True, exist_ok=True)
    suffix, size, ignored = "_scale" if by_row else "_scale_inv", 0, {"lm_head"}
    weight_map: dict[str, str] = {}
    for file in files:
        tensors = {}
        for key, tensor in _unfuse_experts(iter_tensors(file)):
            if tensor.dim() == 2 and _PROJECTION.fullmatch(rename(key)):
                if not tensor.isfinite().all():
                    raise StartupError(f"the tensor {key} has values that are not finite")
                tensor, tensors[key + suffix] = quantize(tensor, by_row=by_row)
            elif tensor.dim() == 2:
                ignored.add(key.removesuffix(".weight"))
            tensors[key] = tensor
        save_file(tensors, target / file.name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file.name)
        size += sum(tensor.nbytes for tensor in tensors.values())

    for file in source.iterdir():
        is_rewritten = file.name == "config.json" or file.name.endswith(".index.json")
        if file.suffix in _SMALL_FILES and not is_rewritten:
            shutil.copyfile(file, target / file.name)
    if files[0].name != "model.safetensors":
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    raw_config["quantization_config"] = quantization_config(sorted(ignored), by_row=by_row)
    (target / "config.json").write_text(json.dumps(raw_config, indent=2))


def quantization_config(ignored: list[str], *, by_row: bool) -> Json:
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


def _unfuse_experts(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Splits stacked expert tensors into three matrices per expert, as in FP8 checkpoints."""
    for key, tensor in tensors:
        if tensor.dim() != 3 or not (match := _FUSED_EXPERTS.fullmatch(key)):
            yield key, tensor
            continue
        names = match[2].split("_")
        for expert, matrices in enumerate(tensor):
            for name, matrix in zip(names, matrices.chunk(len(names)), strict=True):
                yield f"{match[1]}.{expert}.{name}_proj.weight", matrix


@click.command()
@click.argument("model")
@click.argument("folder", type=Path)
@click.option(
    "--scales",
    type=click.Choice(["block", "channel"]),
    default="block",
    show_default=True,
    help="One scale per 128 x 128 block, or one per output channel (compressed-tensors format).",
)
def main(model: str, folder: Path, scales: str) -> None:
    """Convert MODEL, a Hugging Face name or a folder, to FP8, and write it to the new FOLDER."""
    try:
        convert(locate_checkpoint(model, weights=True), folder, by_row=scales == "channel")
    except (OSError, StartupError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"Serve it with: baton serve --model-path {folder}")


if __name__ == "__main__":
    main()
