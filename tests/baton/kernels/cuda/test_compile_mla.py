"""Checks the tiles of latent attention, by compiling it for each chip with that chip's limits."""

import json
import re
import sys

import pytest
import torch

pytest.importorskip("triton")

from baton.cache.quantization import KVCodec
from baton.kernels.cuda.attention import triton_mla
from baton.kernels.cuda.attention.triton_mla import PagedLatentSource
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.params import LatentAttentionParams
from tests.support.compiler import compile_launches, find_defects, run_as_script
from tests.support.cuda import pretend_to_pin
from tests.support.mla_launches import empty, ints, launch_beside_libraries, meta_pool

pytestmark = pytest.mark.full
# A variant is a model, its heads on one rank, and its KV format.
VARIANTS = "v32:128:", "v4:64:", "v3:128:", "v32:128:fp8_e4m3", "v4:64:fp4_e2m1", "v32:32:"


@pytest.mark.parametrize("chip", [80, 90, 100, 120])
def test_the_first_tile_that_is_tried_fits_the_chip(chip):
    found = run_as_script(__file__, chip, *VARIANTS)
    assert {name: each["defects"] for name, each in found.items()} == {name: [] for name in found}


def test_the_two_warp_groups_of_hopper_compute_different_scores():
    for found in run_as_script(__file__, 90, *VARIANTS[:2]).values():
        # A warp has 16 of the tile's 64 heads, so more than 4 along them would repeat the work.
        assert found["warps"] == [["4", "2"]] * 2


@pytest.mark.parametrize("chip", [80, 90, 100])
def test_the_kernels_beside_the_libraries_compile_once_for_all_batches(chip):
    names = ["_gather_rows", "_merge_sources", "_write_slots"]
    assert run_as_script(__file__, chip) == {"names": names, "defects": [], "num_late": 0}


def compile_beside_libraries(chip):
    compiled = compile_launches(patch := pytest.MonkeyPatch(), int(chip))
    pretend_to_pin(patch)
    for kv in "fp8_e4m3", "turboquant", None:
        launch_beside_libraries(patch, codec=kv and KVCodec.for_head(kv, 576, 512))
    num_warm = len(compiled)
    for count, length in (1, 1), (16, 8192), (300, 30_000):
        launch_beside_libraries(patch, count, length)
    return {
        "names": sorted({each.name for each in compiled.values()} - {"_change_basis"}),
        "defects": find_defects(compiled.values()),
        "num_late": len(compiled) - num_warm,
    }


def compile_all(chip, *variants):
    compiled, found = compile_launches(pytest.MonkeyPatch(), int(chip)), {}

    for variant in variants:
        model, heads, kv = variant.split(":")
        width = 512 if model == "v4" else 576
        codec = KVCodec.for_head(kv, width, 512) if kv else None
        pool = meta_pool(width, codec)
        sources = {
            "v3": [PagedLatentSource(pool)],
            "v32": [PagedLatentSource(pool, selection=ints(512, 2048))],
            "v4": [PagedLatentSource(pool, 128), PagedLatentSource(pool, None, ints(512, 512))],
        }[model]
        sinks = empty(int(heads), dtype=torch.float32) if model == "v4" else None
        compiled.clear()
        triton_mla.latent_attention(
            empty(512, int(heads) * width),
            TokenMetadata(ints(512), ints(512), ints(2), 512, 4096),
            LatentAttentionParams(int(heads), 512, 0.1, sinks),
            sources,
            empty(16, dtype=torch.float32),
        )
        (binary,) = compiled.values()
        warps = re.findall(r"nvidia_mma<.*warpsPerCTA = \[(\d+), (\d+)\]", binary.asm["ttgir"])
        found[variant] = {"defects": find_defects([binary]), "warps": warps}
    return found


if __name__ == "__main__":
    print(json.dumps((compile_all if sys.argv[2:] else compile_beside_libraries)(*sys.argv[1:])))
