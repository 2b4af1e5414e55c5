"""Compiles paged attention and each form of its merge for GPUs that are not present."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda.attention import page_tails, split_kv
from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.params import AttentionParams
from tests.support.compiler import compile_launches, find_defects, run_as_script, spilled_bytes
from tests.support.cuda import pretend_to_pin


@pytest.mark.full
@pytest.mark.parametrize("chip", [80, 89, 90, 100])
def test_attention_fits_each_chip_and_its_merge_fits_in_registers(chip):
    assert run_as_script(__file__, chip) == {"defects": [], "spilling_merges": 0}


def compile_attention(chip):
    patch = pytest.MonkeyPatch()
    compiled = compile_launches(patch, chip)
    pretend_to_pin(patch)
    for width, window in (128, None), (256, 1024):
        cache = torch.empty(2, 2, 2, 16, width, dtype=torch.bfloat16, device="meta")
        sinks = cache.new_empty(8, dtype=torch.float32) if window else None
        layer = AttentionParams(0, 0, 8, 2, width, 0.1, cache, sliding_window=window)
        backend = TritonAttentionBackend(layer, cache, 0, 1)
        for count in 1, 100:
            starts, lengths = np.array([0, count], np.int32), np.array([4096], np.int32)
            metadata = AttentionMetadata(starts, lengths, np.zeros((1, 256), np.int32), 16)
            q = cache.new_empty(count, 8, width)
            backend.plan(metadata, None, for_graph=False)(q, cache, sinks)
        for has_starts in False, True:  # as FlashInfer's FA2 and trtllm-gen use it
            split_kv.compile_merge(q, sinks, has_starts=has_starts)
        page_tails.clean_page_tails(cache[None], replace(metadata, seq_lens=lengths - 1))
    merges = [each for each in compiled.values() if each.name == "_merge"]
    assert (len(compiled), len(merges)) == (12, 6)
    return {
        "defects": find_defects(compiled.values()),
        "spilling_merges": sum(spilled_bytes(each) > 0 for each in merges),
    }


if __name__ == "__main__":
    print(json.dumps(compile_attention(int(sys.argv[1]))))
