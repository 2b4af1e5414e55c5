"""The FP8 products compile well with and without FP8 hardware, at real and at awkward shapes.

The compiler runs in a process of its own, this file as a script, since here Triton interprets.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from baton.kernels.cuda import fp8, tiles  # noqa: E402
from baton.kernels.operands import Router  # noqa: E402
from benchmarks.fp8 import REAL, Cases  # noqa: E402
from tests.baton.kernels.cuda.test_compile_layers import describe  # noqa: E402
from tests.support.fp8 import random_fp8  # noqa: E402

SHARED_MEMORY = {90: 227 * 1024, 80: 163 * 1024, 86: 99 * 1024}
PRODUCTS = {"_product", "_grouped_product"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("chip", "dtype"), [(90, "bfloat16"), (80, "bfloat16"), (86, "float16"), (90, "float32")]
)
def test_the_kernels_fit_the_chip_and_other_batches_compile_none(pytestconfig, chip, dtype):
    paths = [str(pytestconfig.rootpath), *sys.path]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, __file__, str(chip), dtype]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [SimpleNamespace(**json.loads(line)) for line in done.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel.is_late or kernel.uses_tf32] == []
    assert [kernel for kernel in kernels if kernel.shared > SHARED_MEMORY[chip]] == []
    on_tensor_cores = {kernel.name for kernel in kernels if kernel.uses_mma}
    assert on_tensor_cores == (set() if dtype == "float32" else PRODUCTS)
    if (chip, dtype) == (90, "bfloat16"):
        assert [kernel for kernel in kernels if kernel.spilled] == []


def compile_all(chip, dtype):
    compiled, patch, meta = {}, pytest.MonkeyPatch(), torch.device("meta")

    def compiler(kernel, grid):
        def compile_only(*arguments, **constants):
            binary = kernel.warmup(*arguments, grid=grid, **constants)
            compiled[binary.hash] = binary

        return compile_only

    gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", chip, 32),
    )
    triton.runtime.driver.set_active(gpu)
    patch.setattr(triton.JITFunction, "__getitem__", compiler)
    patch.setattr(tiles, "shared_memory", lambda device: SHARED_MEMORY[chip])
    patch.setattr(fp8, "processors", lambda device: 132)

    def run(*rows):
        shapes = {"matrices": {"": (4096, 4096)}, "mixtures": {"": (Router(32, 8), 7168, 2048)}}
        for case in Cases(replace(REAL, rows=rows, **shapes), meta, dtype):
            case.work()

    run(1, 32, 8192)
    for weight, _ in (random_fp8(6, 5, offset=125), random_fp8(70, 1100, by_row=True)):
        x, weight = (
            torch.empty(2, weight.shape[1], dtype=dtype, device=meta),
            fp8.pack(weight, meta),
        )
        bias = x.new_empty(weight.shape[0])
        fp8.product(x, weight, bias, x.new_empty(2, len(bias)))
        fp8.widen(weight, dtype)
    warm = set(compiled)
    run(2, 16, 17, 256, 257)
    for key, binary in compiled.items():
        yield describe(binary) | {"is_late": key not in warm}


if __name__ == "__main__":
    for kernel in compile_all(int(sys.argv[1]), getattr(torch, sys.argv[2])):
        print(json.dumps(kernel))
