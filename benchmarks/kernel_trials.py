"""Runs the kernel trials on the shapes of published models, and reports every candidate's time.

Each model is cut to one layer of each kind and to at most 32 experts, and has random weights.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from baton.kernels.cuda.trials import selector
from baton.kernels.cuda.trials.results import DEFECTS, Gpu, ResultCache
from baton.kernels.select import select_device
from baton.startup.load import load_model
from baton_common import logs
from benchmarks import shapes
from benchmarks.figures import Figure, benchmark_command, rehearse_option
from benchmarks.ranks import REHEARSAL_SETTINGS, worker_settings

_CONTEXT_LENGTH = 131_072
_LLAMA = shapes.LLAMA_8B | {"num_hidden_layers": 1}
_QWEN_MOE = shapes.QWEN3_30B | {"num_hidden_layers": 1, "num_experts": 32}
# A family's defaults are those of its published model.
_DEEPSEEK = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32}
_FORMATS: dict[str, shapes.Shape] = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8-tensor": {"quant_method": "fp8"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    "mxfp4": {"quant_method": "mxfp4"},
}


def _quantized(shape: shapes.Shape, name: str) -> shapes.Shape:
    return shape | {"quantization_config": _FORMATS[name]}


MODELS: dict[str, shapes.Shape] = {
    "llama": _LLAMA,
    **{f"llama-{name}": _quantized(_LLAMA, name) for name in ("fp8", "fp8-tensor", "awq", "nvfp4")},
    **{f"qwen3-moe-{name}": _quantized(_QWEN_MOE, name) for name in ("fp8", "awq", "nvfp4")},
    "gpt-oss": _quantized(
        {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32}, "mxfp4"
    ),
    "deepseek-v3": _quantized(_DEEPSEEK | {"model_type": "deepseek_v3"}, "fp8"),
    "deepseek-v32": _quantized(_DEEPSEEK | {"model_type": "deepseek_v32"}, "fp8"),
    "deepseek-v4": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 2,
        "n_routed_experts": 32,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    },
    **{
        name: {
            "model_type": model_type,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
        }
        for name, model_type in [("qwen3.5", "qwen3_5_text"), ("granite", "granitemoehybrid")]
    },
}


@benchmark_command
@click.argument("model", type=click.Choice(list(MODELS)))
@rehearse_option
def main(model: str, rehearse: bool) -> Iterator[Figure]:
    """Tries the kernels of MODEL without cached results, and fails if any of them has a defect."""
    logs.configure("benchmark", "info")
    shape = MODELS[model]
    if rehearse:
        selector.REPEATS["cpu"] = 1
        shape = shapes.TINY | {"num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # Triton and FlashInfer keep their builds elsewhere
        shape = shape | {"max_position_embeddings": 64 if rehearse else _CONTEXT_LENGTH}
        (Path(folder) / "config.json").write_text(json.dumps(shape))
        settings = worker_settings(
            **REHEARSAL_SETTINGS if rehearse else {"device": "cuda"},
            load_format="dummy",
            dtype="bfloat16",
            max_total_tokens=256 if rehearse else 16_384,
            max_running_requests=2 if rehearse else 256,
            staging_size_mb=16,
        ).model_copy(update={"model_path": folder})
        load_model(settings)
        records = ResultCache(Gpu.of(select_device(settings))).records()
    for record in records:
        if record.winner and (len(record.results) > 1 or rehearse):
            seconds, detail = record.results[record.winner].seconds, record.describe()
            name = f"{model}: {record.operation}"
            yield Figure(name, seconds * 1e6, " us", f"{record.shape}: {detail}")
    defects = [
        f"{name} for {record.operation} ({record.shape}): {result.outcome}: {result.reason}"
        for record in records
        for name, result in record.results.items()
        if result.outcome in DEFECTS
    ]
    if defects:
        raise click.ClickException("\n".join(defects))


if __name__ == "__main__":
    main()
