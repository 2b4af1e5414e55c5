"""Judges a backend's quantised kernels by the reference.

A value near the middle of two codes may round either way, and that is no small difference. So the
bytes are compared first, and then the reference attends over those that the backend wrote.
"""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from baton.cache.codecs import Codec
from baton.cache.groups import Full, OpenBlock, StateGroup, Window
from baton.kernels.interface import Limits, Source
from baton.kernels.operands import (
    Attention,
    Compressor,
    KvScales,
    LatentAttention,
    Norm,
    Place,
    Rotary,
)
from baton.kernels.reference import ReferenceBackend
from baton.kernels.reference.packing import pack
from baton.kernels.reference.pool import Context
from baton.models.config import parse_config, read_json
from baton.models.families import find_family
from baton.models.loader import Loader
from baton.models.shard import Shard
from baton.models.tensors import Safetensors
from tests.support.cpu import VOCABULARY, assert_close, ints, random, rope, rows_of, spans

FORMATS = ["fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "turboquant"]
POISON = 0xFF  # a NaN in both 8-bit formats, and as a scale of two bytes
CPU = torch.device("cpu")
REFERENCE, WHOLE = ReferenceBackend(CPU, torch.float32), Shard()


def rows_like(pool, count, device):
    group = pool.group
    shape = group.heads, group.layers, len(group.parts), count, group.width
    return torch.full(shape, POISON, dtype=getattr(torch, group.dtype), device=device)


def contents(pool, pages, device=CPU):
    rows = rows_like(pool, pages * pool.group.page_rows, device)
    pool.gather(ints(range(pages)), range(rows.shape[3]), rows)
    return rows.cpu()


def fill(pool, rows):
    count = rows.shape[3]
    pool.scatter(ints(range(count // pool.group.page_rows)), range(count), rows)


def compare(backend, groups, build, steps, rounded_to, *, exact_parts=slice(None)):
    """`build(backend, pools)` makes a forward pass, and `steps` has each one's rows by span.

    The backend packs `exact_parts` from the same numbers as the reference, but for float32's
    rounding.
    """
    totals = np.sum(steps, axis=0)
    limits = Limits(int(totals.sum()), len(totals), int(totals.max()))
    pages = [len(totals) * group.pages_for(limits.context_length) for group in groups]
    tables = [np.random.default_rng(0).permutation(n).reshape(len(totals), -1) for n in pages]

    def prepared(backend):
        pools = [backend.pool(*each) for each in zip(groups, pages, strict=True)]
        for pool, count in zip(pools, pages, strict=True):
            fill(pool, rows_like(pool, count * pool.group.page_rows, backend.device))
        return pools, backend.compile(build(backend, pools), limits)

    reference = ReferenceBackend(CPU, backend.dtype)
    (ours, run), (theirs, judge) = prepared(backend), prepared(reference)
    for counts, lengths in zip(steps, np.cumsum(steps, axis=0), strict=True):
        batch = spans(counts, lengths, tables)
        found = run(replace(batch, tokens=batch.tokens.to(backend.device))).float().cpu()
        judge(batch)
        for pool, other, count in zip(ours, theirs, pages, strict=True):
            written, expected = contents(pool, count, backend.device), contents(other, count)
            if pool.group.codec:
                assert torch.equal((written == POISON).all(-1), (expected == POISON).all(-1))
                differing = (written != expected)[:, :, exact_parts].sum()
                assert differing <= 2 + (expected != POISON).sum() // 1000
            fill(other, written)
        with patch.object(Context, "write"):
            assert_close(found, judge(batch), rounded_to)


def check_attention(backend, name, shape, steps, rounded_to, **options):
    heads, kv_heads, width, page_size, window = shape
    rule = Window(window) if window else Full()
    group = StateGroup("kv", rule, 2, kv_heads, width, "float32", page_size)

    def build(backend, pools):
        qkv, device = rows_of(backend, (heads + 2 * kv_heads) * width), backend.device
        scales = KvScales(*(random(2, kv_heads, width) / 2).exp().to(device))
        norm = Norm((1 + random(width) / 4).to(device), 1e-3)
        sizes = heads, kv_heads, width, width**-0.5, rope(width).to(device)
        layer = Attention(0, 1, *sizes, norm, norm, window, scales)
        return lambda step: step.attention(qkv(step), layer, pools[0])

    groups = [group.packed(Codec.fitted(name, width))]
    compare(backend, groups, build, steps, rounded_to, **options)


def check_latent(backend, name, shape, steps, rounded_to):
    heads, width, value_dim, page_size = shape
    group = StateGroup("latent", Full(), 2, 1, width, "float32", page_size, ("latent",))
    layer, place = LatentAttention(heads, value_dim, width**-0.5), Place(0, 1)

    def build(backend, pools):
        x, q = rows_of(backend, width), rows_of(backend, heads * width, 1)

        def forward(step):
            step.store(x(step), place, pools[0])
            return step.attend_latent(q(step), layer, [Source(place, pools[0])])

        return forward

    compare(backend, [group.packed(Codec.fitted(name, width, value_dim))], build, steps, rounded_to)


def check_compressed(backend, name, steps, rounded_to, *, width=96, **options):
    """A window and compressed blocks in one softmax, with sinks."""
    codec, dtype = Codec.fitted(name, width), str(backend.dtype).removeprefix("torch.")
    groups = [
        StateGroup("window", Window(9), 1, 1, width, dtype, 4, ("latent",)).packed(codec),
        StateGroup("blocks", Full(), 1, 1, width, dtype, 12, ("latent",), 4).packed(codec),
        StateGroup("open", OpenBlock(4), 1, 1, 2 * width, dtype, 4, ("raw",)),
    ]
    window, blocks, raw = (Place(index, 0) for index in range(3))

    def build(backend, pools):
        x, inputs, q = (rows_of(backend, n * width, n) for n in (1, 2, 3))
        bias, gain, sinks, table = (
            each.to(backend.device)
            for each in (random(4, width), 1 + random(width) / 4, random(3), rope(8))
        )
        compressor = Compressor(raw, blocks, False, bias, Norm(gain, 1e-3), Rotary(table, width))
        layer = LatentAttention(3, width, width**-0.5, sinks)

        def forward(step):
            step.store(x(step), window, pools[0])
            step.store(inputs(step), raw, pools[2])
            step.compress(compressor, pools[2], pools[1])
            sources = [Source(window, pools[0], window=9), Source(blocks, pools[1])]
            return step.attend_latent(q(step), layer, sources)

        return forward

    compare(backend, groups, build, steps, rounded_to, **options)


def check_extremes(backend, name):
    """Zeros, ties, subnormal numbers and overflow become the reference's very bytes."""
    codec, place = Codec.fitted(name, 64), Place(0, 0)
    group = StateGroup("latent", Full(), 1, 1, 64, "float32", 128, ("latent",)).packed(codec)
    # Small integers times a power of two, whose sums are exact in any order.
    table = (random(VOCABULARY, 64) * 12).round() * 2.0 ** torch.arange(-60, 37)[:, None].div(
        2
    ).floor()
    table[0] = 0
    pool, packed = backend.pool(group, 1), backend.pack(table)

    def forward(step):
        step.store(x := step.embed(packed), place, pool)
        return x

    batch = spans([VOCABULARY], tables=[[[0]]])
    tokens = torch.arange(VOCABULARY, dtype=torch.int32, device=backend.device)
    backend.compile(forward, Limits(VOCABULARY, 1, 128))(replace(batch, tokens=tokens))
    written = contents(pool, 1, backend.device)[0, 0, 0, :VOCABULARY]
    assert torch.equal(written, pack(table, codec))


def check_moves(backend, name, page_size):
    """Gather, scatter, copy and the checksum treat rows as bytes, of any width."""
    group = StateGroup("kv", Full(), 3, 2, 48, "float32", page_size).packed(Codec.fitted(name, 48))
    reference = ReferenceBackend(CPU, backend.dtype)
    generator, pages, count = torch.Generator().manual_seed(0), ints([3, 0, 2]), 3 * page_size - 2
    shape = rows_like(reference.pool(group, 1), 4 * page_size, CPU).shape
    before, after = torch.randint(256, (2, *shape), dtype=torch.uint8, generator=generator)

    def moved(backend):
        pool = backend.pool(group, 4)
        fill(pool, before.to(backend.device))
        pool.scatter(
            pages, range(1, count), after[:, :, :, 1:count].contiguous().to(backend.device)
        )
        pool.copy(0, 1, page_size - 1)
        rows = rows_like(pool, count, backend.device)
        pool.gather(pages, range(2, count + 2), rows)
        odd = rows[:, :, :1, :1].contiguous()
        return contents(pool, 4, backend.device), rows.cpu(), backend.checksums(odd).cpu()

    for found, expected in zip(moved(backend), moved(reference), strict=True):
        assert torch.equal(found, expected)


def build_model(folder, backend, kv, shard=WHOLE):
    written = read_json(folder / "config.json")
    family = find_family(written)
    config = parse_config(written, family.DEFAULTS, kv)
    tensors = Safetensors(folder, config.renames)
    loader = Loader(tensors, config, shard, backend, 512, lambda count: None)
    return family.build(config, loader)


def logprobs(folder, kv, tokens):
    """The reference's, after each of the tokens."""
    backend = REFERENCE
    model, count = build_model(folder, backend, kv), len(tokens)
    groups = model.state_groups("float32", 16)
    pools = [backend.pool(group, group.pages_for(count)) for group in groups]
    tables = [[[-1, 0] if g.retention.in_place else range(g.pages_for(count))] for g in groups]
    batch = spans([count], tables=tables, outputs=range(count))
    run = backend.compile(lambda step: model.forward(step, pools), Limits(count, count, count))
    return run(replace(batch, tokens=torch.tensor(tokens, dtype=torch.int32))).log_softmax(-1)


def assert_answers_as_the_reference(folder, kv, prompt, output, found):
    """Far closer to the reference in that format than the format is to the truth.

    Medians, since a code that rounds the other way may move a router or an indexer.
    """
    chosen = range(len(prompt) - 1, len(prompt) + len(output) - 1), output
    expected, exact = (logprobs(folder, each, [*prompt, *output])[chosen] for each in (kv, "auto"))
    assert (torch.tensor(found) - expected).abs().median() < (exact - expected).abs().median() / 10
