"""Checks that the quantized matmuls compile for Hopper without a race on the weights' registers.

A `wgmma` reads its register operand until a wait retires it. If one is still in flight at the end
of a loop iteration, the next iteration overwrites those registers, and PTX leaves the result
undefined.
"""

import json
import re
import sys

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda import quantized_matmul
from baton.kernels.cuda.moe import experts
from baton.kernels.cuda.moe.routing import ExpertAssignments
from baton.kernels.cuda.quantized_weight import pack_quantized
from baton.kernels.params import SWIGLU
from tests.support.compiler import (
    WGMMA_FROM_REGISTERS,
    compile_launches,
    find_defects,
    has_wgmma_race,
    run_as_script,
)
from tests.support.quantized import LAYOUTS, random_quantized

WIDTH, EXPERTS, TOP_K = 4096, 32, 8
# Each variant is a matmul and its number of tokens. Dense and grouped matmuls each have a small and
# a large tile. A narrow matrix uses split-K, and an expert's `up` also applies the activation.
VARIANTS = [f"{kind}:{rows}" for kind in ("wide", "narrow", "up", "down") for rows in (1, 256)]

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
    assert found == {name: {"unfinished": 0, "defects": []} for name in variants}


@pytest.mark.parametrize(("pending", "has_race"), [(0, False), (1, True)])
def test_the_check_follows_a_loop_to_the_next_write_of_the_operand(pending, has_race):
    sass = f"""
        /*0000*/ PRMT R57, R9, 0x4140, RZ ;
        /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R56, gdesc[UR4], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {pending:#x} ;
        /*0030*/ @!P0 BRA 0x0 ;
        /*0040*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
        /*0050*/ EXIT ;
    """
    assert has_wgmma_race(sass) == has_race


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
    """Counts the register-operand `wgmma`s that reach a branch before any wait for them.

    This is stricter than `has_wgmma_race`, as it does not depend on the registers that ptxas picks.
    """
    ends = [match.end() for match in WGMMA_FROM_REGISTERS.finditer(ptx)]
    assert ends, "the kernel has no wgmma with a register operand, so this test checks nothing"
    following = (BRANCH.split(ptx[end:], maxsplit=1)[0] for end in ends)
    return sum(not WAIT_FOR_ALL.search(code) for code in following)


def compile_all(layout, dtype, *variants):
    patch, found = pytest.MonkeyPatch(), {}
    compiled = compile_launches(patch, 90)
    for variant in variants:
        compiled.clear()
        launch(variant, layout, getattr(torch, dtype))
        [ptx] = (each.asm["ptx"] for each in compiled.values() if each.name.endswith("_matmul"))
        defects = find_defects(compiled.values())
        found[variant] = {"unfinished": count_unfinished(ptx), "defects": defects}
    return found


if __name__ == "__main__":
    print(json.dumps(compile_all(*sys.argv[1:])))
