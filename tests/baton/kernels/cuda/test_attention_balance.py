"""Checks how attention divides its work among an H100's SMs, from the plans alone."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda import launch
from baton.kernels.cuda.attention.flashinfer_backend import FlashInferBackend
from baton.kernels.cuda.attention.flashinfer_trtllm import TrtllmDecodeBackend
from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.attention.mixed import MixedAttention, WideOrSplitAttention
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.cuda.graph_shapes import decode_sizes
from baton.kernels.params import AttentionParams
from tests.support.compiler import CHIPS
from tests.support.cuda import ON_GPU, skip_launches
from tests.support.flashinfer_attention import plan_fa2

pytestmark = pytest.mark.skipif(ON_GPU, reason="it needs the model of FlashInfer's planner")
NUM_SMS, MAX_PAGES = 132, 2**17 // 16
# Each span is (query length, sequence length).
SKEWED = {
    "64": [*[(1, 2048)] * 63, (1, 2**17)],
    "256": [(1, 2**17), *[(1, 300)] * 255],
    "4": [(1, 2**17), *[(1, 100)] * 3],
    "drafts": [*[(2, 2048)] * 29, (4, 2**17)],
}
every_batch = pytest.mark.parametrize("spans", SKEWED.values(), ids=SKEWED)
every_layer = pytest.mark.parametrize("heads", [(32, 8), (8, 1), (32, 1)], ids=str)


@pytest.fixture(autouse=True)
def _on_an_h100(flashinfer, monkeypatch):
    flashinfer.num_sms = NUM_SMS
    monkeypatch.setattr(launch, "gpu_properties", lambda device: CHIPS[90])
    skip_launches(monkeypatch)


def create(kind, heads=(32, 8), max_graph_size=256, **options):
    layer = AttentionParams(0, 0, *heads, 128, 0.1, torch.empty(0))
    cache = torch.empty(2, 2, heads[1], 16, 128, dtype=torch.bfloat16, device="meta")
    return kind(layer, cache, max_graph_size, MAX_PAGES, **options)


def batch(spans, for_graph=False):
    counts, lengths = np.array(spans, np.int32).T.copy()
    table = np.zeros((len(spans), -(-lengths.max() // 16)), np.int32)
    metadata = AttentionMetadata(np.cumsum([0, *counts], dtype=np.int32), lengths, table, 16)
    size = next(each for each in decode_sizes(1024) if each >= counts.sum()) if for_graph else 0
    return metadata.padded(size) if size else metadata


def longest_share(keys, kv_heads):
    """Returns the longest program's keys, as a multiple of an even share for two on each SM.

    With one KV head, the limit of 128 splits leaves a lone context only one program on each SM.
    """
    return keys.max() / (keys.sum() / min(2 * NUM_SMS / kv_heads, 128))


def test_left_to_itself_fa2s_planner_stalls_on_one_long_context():
    pages = -(-batch(SKEWED["64"]).seq_lens // 16)
    plan = plan_fa2(np.ones(64, int), pages, 64, (32, 8, 128, 16, -1), NUM_SMS, True, -1)
    assert longest_share(plan.pages, 8) > 16


@every_layer
@every_batch
@pytest.mark.parametrize("for_graph", [False, True])
def test_fa2_gives_no_program_much_more_than_its_share(flashinfer, spans, heads, for_graph):
    create(FlashInferBackend, heads).plan(batch(spans, for_graph), None, for_graph=for_graph)
    assert longest_share(flashinfer.fa2_plans[-1].pages, heads[1]) < 4 / 3


@every_layer
@every_batch
def test_triton_gives_no_program_more_than_its_share(spans, heads):
    metadata = batch(spans)
    (tile_spans, first_queries, _), _ = create(TritonAttentionBackend, heads).schedule(
        metadata, 16, is_decode=True
    )
    splits = np.bincount(tile_spans[first_queries == 0])
    assert longest_share((metadata.seq_lens / splits)[tile_spans], heads[1]) <= 1


@every_layer
@every_batch
def test_trtllm_gives_no_program_more_than_its_share(spans, heads):
    found = create(TrtllmDecodeBackend, heads).sequences(batch(spans, True), for_graph=True)
    assert longest_share(found.lengths, heads[1]) <= 1


@every_layer
@pytest.mark.parametrize("size", [1, 8, 16, 96, 512])
def test_every_plan_of_an_fa2_graph_fits_the_grid_that_was_captured(flashinfer, heads, size):
    backend, random = create(FlashInferBackend, heads, 512), np.random.default_rng(size)
    batches = [[(1, 1)], [(1, 2**17)] * min(size, 16), [(min(size, 16), 2**17)]]
    batches += [[(1, length) for length in random.integers(1, 2000, size)]]
    for spans in batches:
        backend.plan(batch(spans).padded(size), None, for_graph=True)
    assert len({plan[:3] for plan in flashinfer.fa2_plans}) == 1


def run(backend, metadata):
    q = torch.empty(metadata.num_tokens, 32, 128, dtype=torch.bfloat16, device="meta")
    backend.plan(metadata, None, for_graph=False)(q, q.new_empty(2, 2, 8, 16, 128), None)


def test_a_chunk_beside_many_decodes_keeps_its_large_tiles(flashinfer):
    backend = MixedAttention(create(FlashInferBackend), create(FlashInferBackend, max_graph_size=0))
    run(backend, batch([*[(1, 2048)] * 250, (512, 4096)]))
    assert flashinfer.launches == [("fa2", 250), ("fa2", 512)]
    assert sorted(plan.tile for plan in flashinfer.fa2_plans) == [16, 128]


@pytest.mark.parametrize(
    ("spans", "kernel"),
    [
        ([(8192, 8192)], "fa3"),
        ([(512, 2**17)], "fa3"),
        ([(100, 2**17)], "fa2"),  # 32 programs would read it all
        ([(20, 4000)] * 50, "fa2"),  # most of each tile would be empty
    ],
)
def test_fa3_takes_only_the_prompts_that_fill_the_gpu(flashinfer, spans, kernel):
    kernels = create(FlashInferBackend, kernel="fa3"), create(FlashInferBackend)
    backend = WideOrSplitAttention(*kernels, speedup=2, num_heads=32, window=None, sm_count=NUM_SMS)
    run(backend, metadata := batch(spans))
    assert flashinfer.launches == [(kernel, metadata.num_tokens)]
