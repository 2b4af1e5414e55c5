"""Checks latent attention in Triton against the reference."""

# ruff: noqa: E402

import pytest
import torch

triton = pytest.importorskip("triton")

from baton.cache.spec import FullAttentionSpec, SlidingWindowSpec
from baton.kernels.cuda.attention import triton_mla
from baton.kernels.interface import LatentSource
from baton.kernels.params import (
    CacheLayer,
    IndexerParams,
    LatentAttentionParams,
)
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.latent import (
    Problem,
    every_batch,
    latent_group,
    noise,
    on_device,
    small_integers,
)

pytestmark = pytest.mark.gpu


def check_attention(spans, dtype, heads, width, values, kind):
    window = latent_group(SlidingWindowSpec(21), width, dtype, 5)
    groups = {
        "dense": [latent_group(FullAttentionSpec(), width, dtype, 16)],
        "window": [window],
        "sparse": [
            latent_group(FullAttentionSpec(), width, dtype, 3),
            latent_group(FullAttentionSpec(), 4, dtype, 7),
        ],
        "compressed": [window, latent_group(FullAttentionSpec(), width, dtype, 6, stride=3)],
        "both": [
            window,
            latent_group(FullAttentionSpec(), width, dtype, 8, 4),
            latent_group(FullAttentionSpec(), 4, dtype, 12, 4),
        ],
    }[kind]
    problem = Problem(
        spans, *groups, fill=lambda *s, dtype: (small_integers if s[-1] == 4 else noise)(*s)
    )
    selections = [(None, None)] * len(groups)
    if kind in ("sparse", "both"):
        layer = IndexerParams(CacheLayer(len(groups) - 1, 0), 2, 70)
        operands = small_integers(problem.count, 8), small_integers(problem.count, 2), layer
        selections[-2:] = [
            (
                problem.select(*operands),
                problem.reference.indexer_topk(*operands, problem.pools[-1]),
            )
        ]
    ours, theirs = [], []
    for index, (our, their) in enumerate(selections):
        size = getattr(groups[index].spec, "size", None)
        ours.append(triton_mla.PagedLatentSource(problem.paged[index], size, our))
        theirs.append(LatentSource(CacheLayer(index, 0), problem.pools[index], size, their))

    sinks = noise(heads) * 3 if groups[0] is window else None
    layer = LatentAttentionParams(heads, values, 1.3 / width**0.5, sinks)
    q = noise(problem.count, heads * width, dtype=dtype)
    workspace = torch.full([triton_mla.workspace_words(layer, 8, 132)], torch.nan, device=DEVICE)
    found = triton_mla.latent_attention(
        problem.ours(q), problem.rows, on_device(layer), ours, workspace
    )
    problem.check(found[:-1], problem.reference.latent_attention(q, layer, theirs))
    assert not found[-1].any()


@every_batch
@pytest.mark.parametrize(
    "shape",
    [
        ("float32", 3, 13, 9, "dense"),
        ("float32", 18, 20, 20, "window"),
        ("bfloat16", 5, 40, 32, "sparse"),
        ("float16", 2, 24, 24, "compressed"),
        ("float32", 4, 10, 10, "both"),
    ],
    ids=str,
)
def test_latent_attention_takes_any_shape(monkeypatch, spans, shape):
    if not ON_GPU:  # otherwise no context would be split
        monkeypatch.setattr(triton_mla, "num_sms", lambda device: 8)
    check_attention(spans, *shape)


@pytest.mark.full
@pytest.mark.parametrize(
    "shape",
    [
        ("bfloat16", 128, 576, 512, "dense"),
        ("bfloat16", 128, 576, 512, "sparse"),
        ("bfloat16", 64, 512, 512, "compressed"),
        ("bfloat16", 64, 512, 512, "both"),
    ],
    ids=str,
)
def test_latent_attention_matches_at_a_real_shape(shape):
    batches = [[(1, 30_000)], [(150, 700), (1, 30_000)]] if ON_GPU else [[(1, 90)]]
    for spans in batches:
        check_attention(spans, *shape)


def test_a_tile_that_the_gpu_has_no_room_for_gives_way_to_a_smaller_one(monkeypatch, caplog):
    real_launch, tried = triton_mla._launch, []

    def launch(*arguments):
        tried.append(arguments[-1].keys)
        if len(tried) == 1:
            raise triton.OutOfResources(353_840, 232_448, "shared memory")
        return real_launch(*arguments)

    monkeypatch.setattr(triton_mla, "_launch", launch)
    check_attention([(2, 40)], "float32", 3, 13, 9, "dense")
    assert tried == [64, 32]
    assert "takes a smaller tile" in caplog.text
