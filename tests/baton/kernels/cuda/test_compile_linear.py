"""Checks that the kernels around the libraries' dense matmuls compile well for each GPU."""

import json
import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda import int4_matmul, scaled_matmul
from baton.kernels.cuda.quantized_weight import pack_quantized
from baton.kernels.quantized import WeightLayout
from tests.support.compiler import compile_launches, find_defects, run_as_script, spilled_bytes
from tests.support.quantized import LAYOUTS, random_quantized
from tests.support.scaled_mm import ScaledMatmuls

META = torch.device("meta")
SCALED = [LAYOUTS[name] for name in ("fp8-row", "fp8-block", "nvfp4", "mxfp4")]
SCALED.append(WeightLayout("fp8", 32, torch.float8_e8m0fnu))


@pytest.mark.full
@pytest.mark.parametrize("chip", [80, 89, 90, 100, 120])
def test_the_kernels_fit_the_chip_and_other_batches_compile_none(chip):
    found = run_as_script(__file__, chip)
    assert found.pop("names") == ["_dequantize_tiles", "_finish", "_quantize"]
    assert found == {"defects": [], "spilled": [], "late": 0}


def compile_all(chip):
    patch = pytest.MonkeyPatch()
    compiled, _ = compile_launches(patch, chip), ScaledMatmuls(patch, chip)

    def no_multiply(x, codes, scales, dtype):
        return torch.empty(len(x.codes), len(codes), dtype=dtype, device=META)

    def packed(layout, inputs):
        return pack_quantized(random_quantized(layout, 48, inputs)[0], META)

    matrices = [int4_matmul.for_tinygemm(packed(LAYOUTS["int4-128-zeros"], 4096))]
    for layout in SCALED:
        for inputs in (4096, 28672):
            matrix = scaled_matmul.for_torch(packed(layout, inputs))
            matrices.append(replace(matrix, multiply=no_multiply))

    def launch(*row_counts):
        for matrix in matrices:
            for rows in row_counts:
                x = torch.empty(rows, matrix.shape[1], dtype=torch.bfloat16, device=META)
                matrix.matmul(x, x.new_empty(48), x.new_empty(rows, 48))

    launch(8192)
    num_warm = len(compiled)
    launch(1, 16, 17, 257)
    return {
        "names": sorted({each.name for each in compiled.values()}),
        "defects": find_defects(compiled.values()),
        "spilled": [each.name for each in compiled.values() if spilled_bytes(each)],
        "late": len(compiled) - num_warm,
    }


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]))))
