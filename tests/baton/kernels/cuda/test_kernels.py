"""Checks the embedding, norm, RoPE, page and checksum kernels against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.cache.spec import FullAttentionSpec, KVCacheGroup, RecurrentSpec, SlidingWindowSpec
from baton.kernels import checksum, reference
from baton.kernels.cuda import elementwise
from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.attention.rope import rope_and_write_kv
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.cuda.kv_cache.pool import CudaPool, checksums
from baton.kernels.params import AttentionParams, NormParams, RopeParams
from baton.kernels.reference.rowwise import apply_rope, rms_norm
from tests.support.cuda import DEVICE, ON_GPU, attend
from tests.support.noise import assert_rounded, ints

pytestmark = pytest.mark.gpu
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


def noise(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


@every_dtype
@pytest.mark.parametrize("width", [24, 2100])
def test_an_embedding_gives_zeros_for_the_tokens_of_other_ranks(dtype, width):
    table = noise(5, width, dtype=dtype)
    found = elementwise.embed(ints([7, 11, 6, 12, 0, 9]), table, first=7)
    assert torch.equal(found[[0, 1, 5]], table[[0, 4, 2]])
    assert not found[2:5].any()


@every_dtype
@pytest.mark.parametrize(("count", "width"), [(0, 8), (70, 40), (3, 2500)])
def test_norm_and_swiglu_match(dtype, count, width):
    x, norm = noise(count, 2 * width, dtype=dtype) * 30, NormParams(noise(2 * width), 0.5)
    assert_rounded(elementwise.rms_norm(x, norm), rms_norm(x.float(), norm))
    gate, up = x.float().chunk(2, dim=1)
    assert_rounded(elementwise.swiglu(x), torch.nn.functional.silu(gate) * up)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "width", "rotary_dim", "normed"),
    [
        (torch.float32, 7, 1, 6, 6, "qk"),
        (torch.float32, 2, 1, 7, 0, "qkv"),
        (torch.float32, 3, 3, 80, 20, "k"),
        (torch.float16, 4, 2, 64, 64, "q"),
        (torch.bfloat16, 9, 3, 128, 128, ""),
        (torch.bfloat16, 2, 1, 256, 64, "qk"),
        (torch.bfloat16, 2, 1, 512, 512, "qkv"),
        (torch.float16, 2, 2, 96, 96, "v"),
    ],
)
def test_rope_writes_each_slot_and_nothing_for_padding(
    dtype, heads, kv_heads, width, rotary_dim, normed
):
    q_norm = NormParams(noise(width), 0.1) if "q" in normed else None
    k_norm = NormParams(noise(width) + 1, 0.3) if "k" in normed else None
    layer = AttentionParams(0, 0, heads, kv_heads, width, 1, noise(50, rotary_dim), q_norm, k_norm)
    layer = replace(layer, v_norm=NormParams(noise(width) - 1, 0.2) if "v" in normed else None)
    positions, slots = ints([49, 0, 3, 17, 8]), [14, -1, 0, 7, -1]
    qkv = noise(5, heads + 2 * kv_heads, width, dtype=dtype)
    memory = noise(2, 3, 2, kv_heads, 5, width, dtype=dtype)  # slot -1 would be in layer 0
    expected = memory.to(torch.float32, copy=True)

    found = rope_and_write_kv(qkv.flatten(1), positions, ints(slots), layer, memory[1])
    q, k, v = qkv.float().split([heads, kv_heads, kv_heads], dim=1)
    q, k = (
        apply_rope(
            rms_norm(x, norm).flatten(1), positions, RopeParams(layer.cos_sin_cache, width)
        ).view(x.shape)
        for x, norm in ((q, q_norm), (k, k_norm))
    )
    assert_rounded(found, q)
    for row, slot in enumerate(slots):
        if slot >= 0:
            expected[1, slot // 5, :, :, slot % 5] = torch.stack(
                [k[row], rms_norm(v[row], layer.v_norm)]
            )
    assert_rounded(memory, expected)

    reader, written = replace(layer, writes_kv=False), memory.clone()
    only_q = qkv[:, :heads].flatten(1).contiguous()
    assert_rounded(rope_and_write_kv(only_q, positions, ints(slots), reader, memory[1]), q)
    assert torch.equal(memory, written)


@pytest.mark.parametrize(
    "group",
    [
        KVCacheGroup("odd", FullAttentionSpec(), 3, 2, 6, "float32", 5),
        KVCacheGroup("wide", FullAttentionSpec(), 3, 2, 320, "bfloat16", 16),
        KVCacheGroup("window", SlidingWindowSpec(9), 3, 2, 16, "float16", 3),
        KVCacheGroup(
            "compressed", FullAttentionSpec(), 2, 1, 10, "bfloat16", 12, ("row",), tokens_per_row=4
        ),
        KVCacheGroup("state", RecurrentSpec(), 1, 1, 4100, "float32", 1, ("state",)),
    ],
    ids=lambda group: group.name,
)
def test_pages_are_scattered_copied_and_gathered_as_the_reference_does(group):
    count = group.pages_for(48 * group.tokens_per_row)
    pages = np.random.default_rng(0).permutation(count).astype(np.int32)

    def staged(positions):
        shape = group.num_heads, group.num_layers, len(group.parts), len(positions), group.width
        return noise(*shape, dtype=getattr(torch, group.dtype))

    results = []
    for pool in (CudaPool(group, count, DEVICE), reference.ReferencePool(group, count, DEVICE)):
        for positions in (range(48), range(7, 29), range(40, 40), range(33, 34)):
            pool.scatter(pages, positions, staged(positions))
        pool.copy(int(pages[0]), int(pages[2]), max(1, group.page_rows - 2))
        results.append(staged(range(1, 47)))
        pool.gather(pages, range(1, 47), results[-1])
    assert torch.equal(*results)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2, 5), (2, 20_001)])
def test_checksums_match_even_when_they_wrap(shape):
    words = torch.from_numpy(np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32))
    found = checksums(words.to(DEVICE).view(torch.bfloat16))
    assert found.tolist() == checksum.checksums(words).tolist()


def test_an_empty_extent_has_checksums_of_zero():
    assert checksums(noise(2, 3, 0, 4)).tolist() == [0, 0]


def test_pages_beyond_two_billion_elements_are_reached(monkeypatch):
    if not ON_GPU:  # untouched memory costs a CPU nothing
        monkeypatch.setattr(torch, "zeros", torch.empty)
    last = 2**31 // (2 * 16 * 64) + 1
    pool = CudaPool(
        KVCacheGroup("full", FullAttentionSpec(), 1, 1, 64, "float16", 16), last + 1, DEVICE
    )
    no_rotation = torch.cat([torch.ones(3, 32), torch.ones(3, 32) * 0], dim=1).to(DEVICE)
    layer = AttentionParams(0, 0, 1, 1, 64, 0.1, no_rotation)
    qkv = noise(3, 3, 64, dtype=torch.float16)
    slots = ints([last * 16 + row for row in range(3)])
    q = rope_and_write_kv(qkv.flatten(1), ints([0, 1, 2]), slots, layer, pool.layers[0])
    pool.copy(last, last - 1, 3)

    table = np.array([[last - 1]], np.int32)
    staged = qkv.new_empty(1, 1, 2, 3, 64)
    pool.gather(table[0], range(3), staged)
    assert torch.equal(staged[0, 0], qkv[:, 1:].transpose(0, 1))
    metadata = AttentionMetadata(np.array([0, 3], np.int32), np.array([3], np.int32), table, 16)
    backend = TritonAttentionBackend(layer, pool.layers[0], 0, 1)
    found = backend.plan(metadata, None, for_graph=False)(q, pool.layers[0], None)
    expected, _ = attend(q, staged[0, :, 0], staged[0, :, 1], 0.1)
    torch.testing.assert_close(found.double(), expected, atol=4e-3, rtol=0)
