import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


@pytest.mark.full
def test_the_rehearsal_times_every_kernel_with_every_tile(pytestconfig, tmp_path):
    path = tmp_path / "figures.json"
    command = [sys.executable, "-m", "benchmarks.kernels", "--rehearse", "--sweep", "--json", path]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, check=True)
    figures = [json.loads(line) for line in path.read_text().splitlines()]
    kinds = {figure["name"].split()[0] for figure in figures}
    assert kinds >= {"Experts", "Mamba2,", "Gated", "Convolution,", "Hyper", "TileConfig(rows=64,"}
    assert all(figure["value"] > 0 for figure in figures)


@pytest.mark.full
@pytest.mark.parametrize(
    ("module", "formats"), [("fp8", "fp8"), ("quantized_weights", "fp8 int8 int4 awq nvfp4 mxfp4")]
)
def test_the_rehearsal_times_each_quantized_product_against_bfloat16(
    pytestconfig, tmp_path, module, formats
):
    path = tmp_path / "figures.json"
    command = [sys.executable, "-m", f"benchmarks.{module}", "--rehearse", "--json", path]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, check=True)
    figures = [json.loads(line) for line in path.read_text().splitlines()][2:]
    kinds = {figure["name"].rpartition(",")[0] for figure in figures}
    products = "Tiny", "Tiny, gate and up", "Tiny, down"
    assert kinds == {f"{product}, {each}" for product in products for each in formats.split()}
    assert all(figure["value"] > 0 and "x bfloat16" in figure["detail"] for figure in figures)
