"""Checks that the quantized matmuls compile for Hopper without a race on the weights' registers.

A `wgmma` reads its register operand until a wait retires it. If one is still in flight at the end
of a loop iteration, the next iteration overwrites those registers, and PTX leaves the result
undefined.
"""

# ruff: noqa: E402

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from baton.kernels.cuda import quantized_matmul
from baton.kernels.cuda.moe import experts
from baton.kernels.cuda.moe.routing import ExpertAssignments
from baton.kernels.cuda.quantized_weight import pack_quantized
from baton.kernels.params import SWIGLU
from tests.support.compiler import compile_launches, run_as_script
from tests.support.quantized import LAYOUTS, random_quantized

H100_SHARED_MEMORY, H100_SMS = 227 * 1024, 132
WIDTH, EXPERTS, TOP_K = 4096, 32, 8
# Each variant is a matmul and its number of tokens. Dense and grouped matmuls each have a small and
# a large tile. A narrow matrix uses split-K, and an expert's `up` also applies the activation.
VARIANTS = [f"{kind}:{rows}" for kind in ("wide", "narrow", "up", "down") for rows in (1, 256)]

# The accumulator is a list of registers. A second list, in place of a descriptor, is the operand.
WGMMA_FROM_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{")
WAIT_FOR_ALL = re.compile(r"wgmma\.wait_group\.sync\.aligned\s+0;")
BRANCH = re.compile(r"\bbra(\.uni)?\s")


@pytest.mark.parametrize(
    ("layout", "dtype", "variants"),
    [
        ("fp8-row", "bfloat16", ["narrow:1"]),
        pytest.param("fp8-row", "bfloat16", VARIANTS, marks=pytest.mark.full),
        pytest.param("fp8-row", "float16", VARIANTS, marks=pytest.mark.full),
        pytest.param("fp8-block", "bfloat16", VARIANTS, marks=pytest.mark.full),
        *(
            pytest.param(
                layout, "bfloat16", ["narrow:1", "wide:256", "up:256"], marks=pytest.mark.full
            )
            for layout in ("int8-32", "int8-row", "int4-32", "int4-128-zeros", "nvfp4", "mxfp4")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)}-variants",
)
def test_no_wgmma_stays_in_flight_over_a_loop_and_none_is_serialized(layout, dtype, variants):
    found = run_as_script(__file__, layout, dtype, *variants)
    assert found == {name: {"unfinished": 0, "warnings": []} for name in variants}


def launch(variant, layout, dtype):
    def empty(*shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def weight(*shape):
        one, _ = random_quantized(LAYOUTS[layout], 1, WIDTH)
        return pack_quantized(one, torch.device("meta")).map_tensors(
            lambda each: each.new_empty(*shape, *each.shape[1:])
        )

    kind, rows = variant.split(":")
    x = empty(int(rows), WIDTH, dtype=dtype)
    if kind in ("wide", "narrow"):
        quantized_matmul.matmul(x, weight(7 * WIDTH if kind == "wide" else WIDTH))
        return
    routes = ExpertAssignments(
        topk_ids=empty(len(x), TOP_K, dtype=torch.int32),
        topk_weights=empty(len(x), TOP_K, dtype=torch.float32),
        counts=empty(EXPERTS, dtype=torch.int32),
        queues=empty(EXPERTS, len(x), dtype=torch.int32),
    )
    projection = experts.CudaExpertProjection(weight(EXPERTS, WIDTH), is_gated=kind == "up")
    experts.grouped_matmul(x, projection, routes, SWIGLU if kind == "up" else None)


def count_unfinished(ptx):
    """Counts the register-operand `wgmma`s that reach a branch before any wait for them."""
    ends = [match.end() for match in WGMMA_FROM_REGISTERS.finditer(ptx)]
    assert ends, "the kernel has no wgmma with a register operand, so this test checks nothing"
    following = (BRANCH.split(ptx[end:], maxsplit=1)[0] for end in ends)
    return sum(not WAIT_FOR_ALL.search(code) for code in following)


def ptxas_warnings(ptx):
    """With C75xx, ptxas says that it has serialized the `wgmma`s. Triton discards that log."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    return sorted(set(re.findall(r"\bC75\d\d\b", log)))


def compile_all(layout, dtype, *variants):
    patch, found = pytest.MonkeyPatch(), {}
    compiled = compile_launches(patch, 90)
    patch.setattr("baton.kernels.cuda.launch.max_shared_memory", lambda device: H100_SHARED_MEMORY)
    patch.setattr(quantized_matmul, "num_sms", lambda device: H100_SMS)
    for variant in variants:
        compiled.clear()
        launch(variant, layout, getattr(torch, dtype))
        [ptx] = (each.asm["ptx"] for each in compiled.values() if each.name.endswith("_matmul"))
        found[variant] = {"unfinished": count_unfinished(ptx), "warnings": ptxas_warnings(ptx)}
    return found


if __name__ == "__main__":
    print(json.dumps(compile_all(*sys.argv[1:])))
