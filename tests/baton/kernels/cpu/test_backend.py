"""Compares the core kernels with the reference, on each instruction set that can run here."""

import functools
import threading

import numpy as np
import pytest
import torch

from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.kernels.cpu.backend import CpuBackend
from baton.kernels.cpu.isa import AVX2, AVX512_BF16
from baton.kernels.interface import BatchLimits, ForwardBatch
from baton.kernels.params import AttentionParams, NormParams
from baton_common.errors import StartupError
from tests.support.cpu import assert_close, filled, ints, random, rope, rows_of, spans, targets

LIMITS = BatchLimits(max_num_tokens=700, max_num_spans=8, context_length=1100)


@pytest.fixture(scope="module", params=targets(AVX512_BF16, AVX2))
def target(request):
    return request.param


def batch_of(tokens, counts=None, lengths=None, table=None, outputs=()):
    counts = counts or [len(tokens)]
    return ForwardBatch(
        input_ids=torch.tensor(tokens, dtype=torch.int32),
        query_start_loc=ints([0, *np.cumsum(counts)]),
        seq_lens=ints(lengths or counts),
        block_tables=[] if table is None else [table],
        logits_indices=ints(outputs),
    )


def group_of(backend, page_size, heads=2, width=6, layers=2):
    dtype = str(backend.dtype).removeprefix("torch.")
    return KVCacheGroup("full", FullAttentionSpec(), layers, heads, width, dtype, page_size)


@pytest.mark.parametrize(("vocabulary", "hidden"), [(1, 1), (37, 5), (100, 64), (65, 131)])
def test_embedding_returns_the_stored_rows_exactly(backends, vocabulary, hidden):
    backend, weight = backends[0], random(vocabulary, hidden)
    table = backend.pack(weight)
    run = backend.compile(lambda ops: ops.embed(table), LIMITS)
    tokens = list(reversed(range(vocabulary)))
    assert torch.equal(run(batch_of(tokens)), weight.to(backend.dtype).float()[tokens])


@pytest.mark.parametrize("form", ["plain", "norm-bias", "residual", "swiglu", "swiglu-norm-bias"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (64, 96), (75, 1101), (40, 1088)])
def test_matmuls_match_the_reference(backends, target, form, outputs, inputs):
    weight, up = (random(outputs, inputs, seed=seed) / inputs**0.5 for seed in (1, 2))
    biases = (random(outputs), random(outputs, seed=1)) if "bias" in form else None
    norm = NormParams(1 + random(inputs) / 4, 1e-2) if "norm" in form else None

    def compile_on(backend):
        table, other = backend.pack(random(50, inputs)), backend.pack(random(50, outputs, seed=3))
        if "swiglu" in form:
            gated = backend.pack_gated(weight, up, biases)
            return backend.compile(
                lambda s: s.gate_up_glu(s.embed(table), gated, norm=norm), LIMITS
            )
        packed = backend.pack(weight, biases and biases[0])

        def forward(ops):
            residual = ops.embed(other) if form == "residual" else None
            return ops.linear(ops.embed(table), packed, norm=norm, residual=residual)

        return backend.compile(forward, LIMITS)

    run, reference = map(compile_on, backends)
    for rows in (300, *range(1, 18), 32, 33):
        batch = batch_of([(7 * row + rows) % 50 for row in range(rows)])
        assert_close(run(batch), reference(batch), target.operand_dtype)


def test_swiglu_survives_huge_gates(backends, target):
    def run(backend):
        table = backend.pack(torch.tensor([[-1e4], [-95.0], [0.0], [95.0], [1e4]]))
        gated = backend.pack_gated(torch.ones(1, 1), torch.ones(1, 1))
        program = backend.compile(lambda ops: ops.gate_up_glu(ops.embed(table), gated), LIMITS)
        return program(batch_of(range(5)))

    assert_close(*map(run, backends), "float32")


def test_logits_are_computed_only_for_the_logits_indices(backends, target):
    def compile_on(backend):
        table, norm = backend.pack(random(45, 22)), NormParams(1 + random(22) / 4, 1e-5)
        return backend.compile(
            lambda ops: ops.linear_float32(
                ops.keep_logits_rows(ops.embed(table)), table, norm=norm
            ),
            LIMITS,
        )

    run, reference = map(compile_on, backends)
    batch = batch_of(range(40), outputs=[39, 0, 17])
    assert_close(run(batch), reference(batch), target.operand_dtype)
    assert run(batch_of(range(40))).shape == (0, 45)


def attention_on(backend, page_size, heads, kv_heads, width, normed=False):
    """Returns a program, its pool (filled with NaN), and shuffled pages for four contexts."""
    group = group_of(backend, page_size, kv_heads, width)
    pages = 4 * group.pages_for(600)
    pool = backend.create_pool(group, pages)
    poison = torch.full((kv_heads, 2, 2, pages * page_size, width), torch.nan, dtype=backend.dtype)
    pool.scatter(ints(range(pages)), range(pages * page_size), poison)
    angles = torch.outer(torch.arange(1100.0), 100 ** -torch.linspace(0, 1, width // 2))
    norms = [
        NormParams(1 + random(width, seed=seed) / 4, 1e-3) if normed else None for seed in (1, 2)
    ]
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    layer = AttentionParams(0, 1, heads, kv_heads, width, width**-0.5, rope, *norms)
    table = backend.pack(random(90, (heads + 2 * kv_heads) * width))
    run = backend.compile(lambda ops: ops.attention(ops.embed(table), layer, pool), LIMITS)
    return run, pool, ints(np.random.default_rng(0).permutation(pages).reshape(4, -1))


@pytest.mark.parametrize(
    "shape",
    [
        (16, 9, 3, 64),
        (16, 7, 1, 2),
        (16, 2, 2, 80, True),
        (1, 4, 2, 6),
        (5, 19, 1, 34, True),
        (48, 4, 2, 128),
        (1000, 2, 1, 16),
        (1024, 3, 3, 10),
    ],
    ids=str,
)
def test_attention_matches_the_reference_through_prefill_and_decode(backends, target, shape):
    (run, _, table), (reference, _, _) = (attention_on(backend, *shape) for backend in backends)
    lengths = np.zeros(4, int)
    for counts in ([1, 37, 250, 15], [1, 1, 290, 1], [30, 219, 1, 1], [1, 1, 1, 1]):
        lengths += counts
        tokens = np.random.default_rng(sum(counts)).integers(90, size=sum(counts))
        batch = batch_of(tokens, counts, list(lengths), table)
        assert_close(run(batch), reference(batch), target.dtype)


def test_a_span_reads_the_pages_that_another_fills_in_the_same_step(backends, target):
    def run(backend):
        program, _, table = attention_on(backend, 16, 4, 2, 32)
        table[0, :2] = table[1, :2]
        return program(batch_of(range(43), [3, 40], [35, 40], table[:2]))

    assert_close(*map(run, backends), target.dtype)


@pytest.mark.parametrize("page_size", [16, 5, 48])
def test_rows_that_share_prefixes_of_several_lengths_match_the_reference(
    backends, target, page_size
):
    def run(backend):
        group, limits = group_of(backend, page_size, 4, 32, 1), BatchLimits(700, 40, 1100)
        own = group.pages_for(600)
        pool = filled(backend, group, 40 * own)
        table = ints(np.arange(40 * own).reshape(40, own))
        lengths = [300 + 7 * span for span in range(40)]
        for span, length in enumerate(lengths):
            known = random(4, 1, 2, length - 1, 32, seed=span).to(backend.dtype)
            pool.scatter(table[span], range(length - 1), known)
            shared = (0, 70, 130, 299, 299, 299)[span % 6] // page_size
            table[span, :shared] = table[span % 2, :shared]
        pool.scatter(table[3], range(310, 311), torch.full_like(known[:, :, :, :1], torch.nan))
        layer = AttentionParams(0, 0, 12, 4, 32, 0.2, rope(32))
        rows = rows_of(backend, 20 * 32)
        program = backend.compile(lambda ops: ops.attention(rows(ops), layer, pool), limits)
        out = program(spans([1] * 38 + [17, 2], lengths, [table]))
        assert out[3].isnan().all()  # the NaN must not reach any other row
        return torch.cat([out[:3], out[4:]])

    assert_close(*map(run, backends), target.dtype)


@pytest.mark.parametrize("rise", [-2.0, 0.05, 2.0])
def test_scores_may_rise_or_fall_steeply_along_the_context(backends, target, rise):
    def run(backend):
        pool = filled(backend, group_of(backend, 16, 1, 32, 1), 40)
        known = random(1, 1, 2, 600, 32)
        known[0, 0, 0] = 0
        known[0, 0, 0, :, 0] = rise * (torch.arange(600) - 600)
        pool.scatter(ints(range(40)), range(600), known.to(backend.dtype))
        row = torch.zeros(1, 96)
        row[0, 0], row[0, 64:] = 1, 1  # a query that reads the ramp, a key of zeros, and a value
        table, layer = backend.pack(row), AttentionParams(0, 0, 1, 1, 32, 1.0, rope(0))
        program = backend.compile(lambda s: s.attention(s.embed(table), layer, pool), LIMITS)
        return program(batch_of([0], [1], [601], ints([range(40)])))

    assert_close(*map(run, backends), target.dtype)


def test_gathered_rows_are_those_that_attention_wrote(backends, target):
    def gathered(backend):
        run, pool, table = attention_on(backend, 16, 4, 2, 12, True)
        run(batch_of(range(41), table=table[:1]))
        rows = torch.empty(2, 2, 2, 38, 12, dtype=backend.dtype)
        pool.gather(table[0], range(3, 41), rows)
        assert rows[:, 0].isnan().all()
        return rows[:, 1].float().flatten(0, 2)

    assert_close(*map(gathered, backends), target.dtype)


@pytest.mark.parametrize("page_size", [1, 3, 16, 40])
def test_scatter_and_copy_change_only_their_rows(backends, page_size):
    def contents(backend):
        pool, everything = backend.create_pool(group_of(backend, page_size), 9), ints(range(9))
        rows = random(2, 2, 2, 9 * page_size, 6).to(backend.dtype)
        pool.scatter(everything, range(9 * page_size), rows)
        fresh = random(2, 2, 2, 3 * page_size - 2, 6).to(backend.dtype)
        pool.scatter(ints([7, 2, 5]), range(1, 3 * page_size - 1), fresh)
        pool.copy(2, 3, page_size // 2 | 1)
        pool.gather(everything, range(9 * page_size), rows)
        return rows

    assert torch.equal(*map(contents, backends))


@pytest.mark.parametrize("width", [16, 48, 128])
def test_copying_whole_blocks_equals_copying_single_rows(backends, target, width):
    backend, _ = backends
    pool = backend.create_pool(
        KVCacheGroup("full", FullAttentionSpec(), 2, 3, width, target.dtype, 32), 3
    )
    pages, positions = np.array([2, 0, 1], np.int32), range(5, 85)
    rows, out = torch.randn(2, 3, 2, 2, 80, width).to(backend.dtype)
    pool.scatter(pages, positions, rows)
    for index, position in enumerate(positions):
        one = torch.empty_like(rows[:, :, :, :1]).contiguous()
        pool.gather(pages, range(position, position + 1), one)
        assert torch.equal(one[:, :, :, 0], rows[:, :, :, index])
    pool.gather(pages, positions, out)
    assert torch.equal(out, rows)


def test_concurrent_transfers_and_steps_do_not_disturb_each_other(backends):
    backend = backends[0]
    run, pool, table = attention_on(backend, 16, 9, 3, 64)
    batch = batch_of(range(70), [3, 67], table=table[:2])
    expected, intact = run(batch).clone(), []

    def transfer():
        for seed in range(50):
            rows = random(3, 2, 2, 99, 64, seed=seed).to(backend.dtype)
            pool.scatter(table[3], range(99), rows)
            pool.gather(table[3], range(99), back := torch.empty_like(rows))
            intact.append(torch.equal(rows, back))

    thread = threading.Thread(target=transfer)
    thread.start()
    repeats = [torch.equal(run(batch), expected) for _ in range(500)]
    thread.join()
    assert all(repeats)
    assert intact == [True] * 50


def test_out_of_bounds_inputs_are_refused():
    run, pool, table = attention_on(CpuBackend(torch.bfloat16), 16, 2, 1, 8)
    rows = torch.empty(1, 2, 2, 17, 8, dtype=torch.bfloat16)
    refusals = {
        "vocabulary": functools.partial(run, batch_of([90], table=table)),
        "token": functools.partial(run, batch_of([-1], table=table)),
        "exceeds": functools.partial(run, batch_of([0] * 701, table=table)),
        "logits index": functools.partial(run, batch_of([0], table=table, outputs=[1])),
        "too small": functools.partial(run, batch_of([0], [1], [17], table[:, :1])),
        "cannot end": functools.partial(run, batch_of([0, 0], [2], [1], table)),
        "outside the pool": functools.partial(run, batch_of([0], table=table + 1000)),
        "a page is outside": functools.partial(pool.gather, ints([0, -1]), range(17), rows),
        "do not hold": functools.partial(pool.scatter, ints([0]), range(17), rows),
        "shape": functools.partial(pool.gather, table[0], range(18), rows),
        "17 rows": functools.partial(pool.copy, 0, 1, 17),
    }
    for reason, call in refusals.items():
        with pytest.raises(ValueError, match=reason):
            call()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [({"dtype": torch.int8}, "int8"), ({"isa": "MMX"}, "MMX"), ({"threads": 0}, "one thread")],
)
def test_invalid_settings_are_refused_with_a_message_that_names_them(arguments, reason):
    with pytest.raises(StartupError, match=reason):
        CpuBackend(**{"dtype": torch.float32, **arguments})
