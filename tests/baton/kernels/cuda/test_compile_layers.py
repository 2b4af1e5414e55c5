"""Checks that the layer kernels compile well for each GPU, at the shapes of their benchmarks."""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import benchmarks.kernels
from baton.kernels.cuda import quantized_matmul
from baton.kernels.cuda.quantized_weight import pack_quantized
from baton.kernels.cuda.recurrent import flashinfer_gdn
from baton.kernels.params import CacheLayer, MoERouting, RecurrenceParams
from benchmarks import quantized_weights
from tests.support.compiler import compile_launches, find_defects, run_as_script, spilled_bytes
from tests.support.quantized import random_quantized

META = torch.device("meta")
LAYER_MATMULS = {"_grouped_matmul", "_prepare_chunks", "_scan_chunks"}
QUANTIZED_MATMULS = {"_matmul", "_grouped_matmul"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "chip", "dtype"),
    [
        ("layers", 90, "bfloat16"),
        ("layers", 89, "float16"),
        *[("layers", chip, "bfloat16") for chip in (80, 100, 120)],
        ("layers", 90, "float32"),
        ("fp8", 90, "bfloat16"),
        ("fp8", 80, "bfloat16"),  # these two have no FP8 hardware
        ("fp8", 86, "float16"),
        ("fp8", 90, "float32"),
        *[(kind, 90, "bfloat16") for kind in ("int8", "int4", "awq", "nvfp4", "mxfp4")],
        *[(kind, 100, "bfloat16") for kind in ("fp8", "int8", "int4", "awq", "nvfp4", "mxfp4")],
        *[(kind, 120, "bfloat16") for kind in ("fp8", "int4", "nvfp4")],
        ("int8", 86, "float16"),
        ("awq", 80, "float16"),
        ("nvfp4", 80, "bfloat16"),
        ("mxfp4", 89, "bfloat16"),
        ("int4", 86, "float32"),
    ],
)
def test_the_kernels_fit_the_chip_and_other_batches_compile_none(kind, chip, dtype):
    kernels = [SimpleNamespace(**each) for each in run_as_script(__file__, kind, chip, dtype)]
    assert [kernel for kernel in kernels if kernel.is_late or kernel.defects] == []
    on_tensor_cores = {kernel.name for kernel in kernels if kernel.uses_mma}
    matmuls = LAYER_MATMULS if kind == "layers" else QUANTIZED_MATMULS
    assert on_tensor_cores == (set() if dtype == "float32" else matmuls)
    if (chip, dtype) == (90, "bfloat16"):
        assert [kernel for kernel in kernels if kernel.spilled] == []


def launch_layers(dtype, *, is_warm_up):
    """Launches the MoE, recurrent and elementwise kernels."""
    batches, prompts = ([1], [8192]) if is_warm_up else ([3, 16], [2, 17, 512, 1025])
    sizes = replace(benchmarks.kernels.REAL, batches=batches, prompts=prompts)
    for case in benchmarks.kernels.LayerCases(sizes, META, dtype):
        case.work()
    layer = RecurrenceParams(CacheLayer(0, 0), *sizes.delta, *torch.empty(2, 32, device=META))
    for count in prompts:  # FlashInfer's gated delta rule gets its inputs from this kernel
        qk, gates = (torch.empty(count, width, dtype=dtype, device=META) for width in (4096, 64))
        flashinfer_gdn.prepare_inputs(qk, gates, layer)


def launch_quantized(kind, dtype, *, is_warm_up):
    """Launches the matmuls with one format of weights, at real shapes and at awkward ones."""
    rows = (1, 32, 8192) if is_warm_up else (2, 16, 17, 256, 257)
    experts = (
        (MoERouting(32, 4), 2880, 2880) if kind == "mxfp4" else (MoERouting(32, 8), 7168, 2048)
    )
    shapes = {"matrices": {"": (4096, 4096)}, "mixtures": {"": experts}}
    sizes = replace(quantized_weights.REAL, formats=[kind], rows=rows, cache_bytes=1, **shapes)
    for case in quantized_weights.QuantizedCases(sizes, META, dtype):
        case.work()
    layout = quantized_weights.FORMATS[kind]
    for awkward, _ in (
        random_quantized(layout, 6, 6, offset=layout.group_size - 2),
        random_quantized(replace(layout, group_size=None), 70, 1100),
    ):
        x = torch.empty(2, awkward.shape[1], dtype=dtype, device=META)
        weight, bias = pack_quantized(awkward, META), x.new_empty(len(awkward))
        quantized_matmul.matmul(x, weight, bias, x.new_empty(2, len(bias)))
        quantized_matmul.embed(x.new_empty(2, dtype=torch.int32), weight, 0, dtype)


def compile_all(kind, chip, dtype):
    patch = pytest.MonkeyPatch()
    launch = launch_layers if kind == "layers" else partial(launch_quantized, kind)
    compiled = compile_launches(patch, chip)
    launch(dtype, is_warm_up=True)
    warm = set(compiled)
    launch(dtype, is_warm_up=False)
    return [describe(binary) | {"is_late": key not in warm} for key, binary in compiled.items()]


def describe(binary):
    return {
        "name": binary.name,
        "spilled": spilled_bytes(binary),
        "uses_mma": bool(re.search(r"mma(_async)?\.sync|tcgen05\.mma", binary.asm["ptx"])),
        "defects": find_defects([binary]),
    }


if __name__ == "__main__":
    print(json.dumps(compile_all(sys.argv[1], int(sys.argv[2]), getattr(torch, sys.argv[3]))))
