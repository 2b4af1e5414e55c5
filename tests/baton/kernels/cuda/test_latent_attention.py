"""Checks RoPE, the compressor and the indexer against the reference."""

import pytest

pytest.importorskip("triton")

from baton.cache.spec import FullAttentionSpec, OpenBlockSpec, SlidingWindowSpec
from baton.kernels.cuda.attention import compressor, rope
from baton.kernels.cuda.kv_cache import paged
from baton.kernels.params import (
    CacheLayer,
    CompressorParams,
    IndexerParams,
    NormParams,
    RopeParams,
)
from tests.support.cuda import ON_GPU
from tests.support.latent import (
    BATCHES,
    Problem,
    every_batch,
    latent_group,
    noise,
    on_device,
    small_integers,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("head", "first", "rotary_dim", "interleaved", "inverse"),
    [(10, 0, 10, False, False), (13, 3, 6, True, True), (24, 7, 10, False, True), (5, 5, 0, 0, 0)],
)
def test_rope_rotates_only_its_features(head, first, rotary_dim, interleaved, inverse):
    problem = Problem(BATCHES["mixed"])
    x, layer = (
        noise(10, 3 * head),
        RopeParams(noise(150, rotary_dim), head, first, interleaved, inverse),
    )
    found = rope.apply_rope(problem.ours(x), problem.rows.positions, on_device(layer))
    problem.check(found[:-1], problem.reference.apply_rope(x, layer))


@pytest.mark.parametrize(("dtype", "width"), [("float32", 7), ("bfloat16", 2100)])
def test_rows_are_stored_past_skipped_pages_and_padding_is_not(dtype, width):
    problem = Problem(BATCHES["mixed"], latent_group(SlidingWindowSpec(9), width, dtype, 5))
    x = noise(10, width, dtype=dtype)
    paged.write_rows(problem.ours(x), problem.rows, problem.paged[0])
    problem.reference.write_cache(x, CacheLayer(0, 0), problem.pools[0])
    problem.check_pool(0)


@pytest.mark.parametrize(
    ("dtype", "stride", "overlap", "width", "interleaved"),
    [
        ("float32", 4, True, 12, True),
        ("float32", 3, True, 10, False),
        ("bfloat16", 37, False, 512, True),
    ],
)
def test_blocks_that_end_in_the_batch_are_compressed(dtype, stride, overlap, width, interleaved):
    gates = width * (1 + overlap)
    problem = Problem(
        [(9, 9), (1, 4 * stride), (1, 4 * stride + 1), (4, 38)],
        latent_group(OpenBlockSpec(stride, overlap), 2 * gates, dtype, 5),
        latent_group(FullAttentionSpec(), width, dtype, 2 * stride, stride),
    )
    rope_params = RopeParams(noise(160, 6), width, width - 6, interleaved)
    norm = NormParams(noise(width), 0.01)
    layer = CompressorParams(
        CacheLayer(0, 0), CacheLayer(1, 0), overlap, noise(stride, gates), norm, rope_params
    )
    compressor.compress_kv(problem.rows, on_device(layer), *problem.paged)
    problem.reference.compress_kv(layer, *problem.pools)
    problem.check_pool(1)


def check_selection(problem, heads, width, top_k, **options):
    q, weights = small_integers(problem.count, heads * width), small_integers(problem.count, heads)
    layer = IndexerParams(CacheLayer(0, 0), heads, top_k)
    found = problem.select(q, weights, layer, **options).tolist()
    masks = problem.reference.indexer_topk(q, weights, layer, problem.pools[0])
    expected = [row.nonzero().flatten().tolist() for mask in masks for row in mask]
    assert [row[: len(it)] for row, it in zip(found, expected, strict=False)] == expected


@every_batch
@pytest.mark.parametrize(
    ("dtype", "heads", "width", "stride", "top_k"),
    [("float32", 1, 3, 1, 1), ("bfloat16", 3, 20, 1, 3), ("float16", 17, 16, 4, 9)],
)
def test_the_best_rows_are_selected_and_ties_go_to_the_earliest(
    spans, dtype, heads, width, stride, top_k
):
    problem = Problem(
        spans,
        latent_group(FullAttentionSpec(), width, dtype, 3 * stride, stride),
        fill=small_integers,
    )
    check_selection(problem, heads, width, top_k, workspace_rows=7)


@pytest.mark.full
@pytest.mark.parametrize(("stride", "top_k"), [(4, 512), (1, 2048)])
def test_selection_is_exact_at_a_real_shape(stride, top_k):
    lengths = (900_001, 100_000, 20_000, 4100) if ON_GPU else (4100, 2500)
    for new in (1, 3):
        group = latent_group(FullAttentionSpec(), 128, "bfloat16", 16, stride)
        problem = Problem([(new, length) for length in lengths], group, fill=small_integers)
        check_selection(problem, 64, 128, top_k)
