"""Compares the indexer's quantized keys and its selections with the reference."""

import pytest
import torch

from baton.cache.indexer_format import IndexerCodec
from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.kernels.interface import BatchLimits
from baton.kernels.params import CacheLayer, IndexerParams
from baton.kernels.reference.indexer_quantization import (
    dequantize_keys,
    indexer_scores,
    quantize_keys,
)
from baton.kernels.reference.kv_quantization import hadamard
from tests.support.cpu import LIMITS, VOCABULARY, contents, filled, random, spans
from tests.support.indexer import CODECS, awkward_keys

every_codec = pytest.mark.parametrize("codec", CODECS, ids=str)


def key_group(codec):
    plain = KVCacheGroup(
        "index", FullAttentionSpec(), 2, 1, codec.num_features, "float32", 64, ("key",)
    )
    return plain.quantized(codec)


def select(backend, codec, keys, q, weights, top_k):
    """Returns a function from a batch to the rows that its tokens select from `keys`."""
    pool = filled(backend, key_group(codec), len(keys) // 64, quantize_keys(keys, codec))
    tables, selections = [backend.pack(q), backend.pack(weights)], []

    def forward(ops):
        layer = IndexerParams(CacheLayer(0, 1), weights.shape[1], top_k)
        selections.append(ops.indexer_topk(*map(ops.embed, tables), layer, pool))
        return ops.embed(tables[1])

    run = backend.compile(forward, BatchLimits(64, 8, len(keys)))

    def selected(batch):
        run(batch)
        return selections[0].rows[: len(batch.input_ids)].long()

    return selected


def exact(x):
    """Rounds to values that every dtype of weights represents."""
    return (x * 16).round().clamp(-127, 127) / 16


@every_codec
def test_keys_get_the_bytes_of_the_reference(backends, target, codec):
    keys = awkward_keys(70, codec.num_features)
    backend, group = backends[0], key_group(codec)
    pool, buffer = filled(backend, group, 2, 255), backend.create_row_buffer(700, keys.shape[1])
    buffer[:70] = keys

    def forward(ops):
        ops.write_cache(x := ops.read_rows(buffer), CacheLayer(0, 1), pool)
        return x

    assert torch.equal(backend.compile(forward, LIMITS)(spans([70], [70], [[[0, 1]]])), keys)
    expected = torch.full((2, 128, codec.width), 255.0)
    expected[1, :70] = quantize_keys(keys, codec)
    assert torch.equal(contents(pool, 2)[0, :, 0], expected)


@every_codec
@pytest.mark.parametrize(("heads", "top_k"), [(5, 7), (64, 200)])
def test_the_best_rows_by_the_quantized_scores_are_selected(backends, codec, heads, top_k):
    width, length = codec.num_features, 2560
    keys = random(length, width) * 2 ** random(length, 1)
    q, weights = exact(random(VOCABULARY, heads * width)), exact(random(VOCABULARY, heads))
    run = select(backends[0], codec, keys, q, weights, top_k)
    stored = dequantize_keys(quantize_keys(keys, codec), codec)
    for counts, lengths in [([1], [length]), ([12, 1, 3], [top_k + 6, 1999, 401])]:
        batch = spans(counts, lengths, [[range(length // 64)] * len(counts)])
        scores = indexer_scores(q[batch.input_ids], weights[batch.input_ids], stored, codec)
        for rows, own, position in zip(run(batch), scores, batch.locate_tokens()[1], strict=True):
            own, rows = own[: position + 1], rows[: position + 1]
            best = own.topk(len(rows)).values
            assert (rows.diff() > 0).all()
            assert own[rows].min() >= best[-1] - 1e-5 * own.abs().max()


@pytest.mark.parametrize("name", ["fp8", "fp4"])
def test_equal_keys_tie_and_the_earliest_are_selected(backends, name):
    keys = random(128).expand(1280, -1)
    q, weights = exact(random(VOCABULARY, 64 * 128)), exact(random(VOCABULARY, 64))
    run = select(backends[0], IndexerCodec(name, 128), keys, q, weights, 9)
    assert run(spans([1], [1280], [[range(20)]])).tolist() == [list(range(9))]


def test_fp4_blocks_of_very_different_scales_stay_within_rounding(backends):
    codec = IndexerCodec("fp4", 128)
    uneven = lambda rows: hadamard(  # noqa: E731
        (random(rows, 4, 32) * 2 ** (3 * random(rows, 4, 1)).clamp(max=0)).flatten(1), 128
    )
    keys, q = uneven(1280), exact(4 * uneven(VOCABULARY * 16).view(VOCABULARY, -1))
    weights, batch = exact(random(VOCABULARY, 16)), spans([30], [1280], [[range(20)]])
    stored = dequantize_keys(quantize_keys(keys, codec), codec)
    scores = indexer_scores(q[batch.input_ids], weights[batch.input_ids], stored, codec)
    rows = select(backends[0], codec, keys, q, weights, 100)(batch)
    lowest, best = scores.gather(1, rows).amin(1), scores[:, :1251].topk(100).values
    assert (lowest >= best[:, -1] - 2**-6 * best[:, 0]).all()
