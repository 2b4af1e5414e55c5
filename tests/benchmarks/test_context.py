from dataclasses import replace

import pytest
import torch

from baton.cache.spec import FullAttentionSpec, KVCacheGroup, SlidingWindowSpec
from baton.kernels.reference import ReferenceOps
from benchmarks import context
from benchmarks.ranks import worker_settings


def test_the_scans_share_comes_from_steps_that_leave_all_but_one_out(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    scanned, select = [], ReferenceOps.indexer_topk

    def noted(step, q, weights, layer, pool):
        scanned.append((layer.key_cache.layer_index, int(step._batch.seq_lens[0])))
        return select(step, q, weights, layer, pool)

    monkeypatch.setattr(ReferenceOps, "indexer_topk", noted)
    settings = worker_settings(device="cpu", kernel_backend="reference", disable_radix_cache=True)
    figures = list(context.compressed(settings, context.REHEARSAL))
    assert [figure.unit for figure in figures] == [" tok/s", " tok/s", "%", " ms"]
    assert {length for _, length in scanned} == {17, 18, 19, 49, 50, 51}
    layers = [layer for layer, length in scanned if length > 48]
    assert layers.count(0) == 2 * layers.count(1)


def test_fp4_changes_more_selected_rows_than_fp8():
    sizes = replace(context.REHEARSAL, indexers=(("V4", 16, 64, 2048),))
    fp8, fp4 = (figure.value for figure in context.selection(worker_settings(), sizes))
    assert 0 < fp8 < 10 < fp4 < 40


@pytest.mark.parametrize(
    ("length", "ratio", "least"), [(65_536, None, 2), (65_536, 0.1, 5), (1024, 5, 0.95)]
)
def test_windows_let_more_long_requests_fit_and_a_ratio_suits_the_pools_to_a_length(
    length, ratio, least
):
    full = KVCacheGroup("full", FullAttentionSpec(), 1, 1, 128, "bfloat16", 16)
    window = replace(full, spec=SlidingWindowSpec(1024), num_layers=5)
    room = 2**30
    theirs = context.tokens_that_fit([replace(full, num_layers=6)], room, length)
    assert theirs == room // (6 * 512) // length * length
    assert context.tokens_that_fit([full, window], room, length, ratio) >= least * theirs
