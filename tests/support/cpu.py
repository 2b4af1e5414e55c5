"""Helpers for running the same operations on the CPU backend and on the reference."""

import numpy as np
import pytest
import torch

from baton.kernels.cpu.isa import AMX, AVX512_BF16, SSE2, CompileTarget, supported_isas
from baton.kernels.interface import BatchLimits, ExpertWeights, ForwardBatch

LIMITS = BatchLimits(max_num_tokens=700, max_num_spans=40, context_length=1100)
VOCABULARY = 97


def targets(*tuned):
    """Yields the targets to test. Only the default ISA, and `tuned` in bfloat16, run by default."""
    for isa in supported_isas():
        for dtype in ("bfloat16", "float32", "float16"):
            plain = (dtype == "bfloat16" and isa in tuned) or (
                dtype != "float16" and isa == supported_isas()[0]
            )
            # Except in bfloat16, these have the code of plain AVX-512.
            is_repeat = isa in (AMX, AVX512_BF16) and dtype != "bfloat16" and not plain
            if (isa, dtype) != (SSE2, "float16") and not is_repeat:
                marks = () if plain else pytest.mark.full
                yield pytest.param(CompileTarget(isa, dtype), id=f"{isa.name}-{dtype}", marks=marks)


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def ints(values):
    return np.array(values, np.int32)


def rope(width, positions=1100):
    angles = torch.outer(torch.arange(float(positions)), 100 ** -torch.linspace(0, 1, width // 2))
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def expert_of(gate, up, down, seed, *, gated=True, biased=False):
    """Makes an expert of three matrices, with random biases if it is `biased`."""
    sizes = enumerate(each.shape[0] for each in (gate, up, down))
    gate_bias, *biases = (random(size, seed=seed + part) for part, size in sizes)
    gate, gate_bias = (gate, gate_bias) if gated else (None, None)
    return ExpertWeights(gate, up, down, (gate_bias, *biases) if biased else None)


def rows_of(backend, width, seed=0, scale=1):
    """Returns a function that embeds each token of a batch as a random row."""
    table = backend.pack(random(VOCABULARY, width, seed=seed) * scale)
    return lambda step: step.embed(table)


def spans(counts, lengths=None, tables=(), skipped=(), outputs=()):
    """Builds a batch of random tokens, with `counts[i]` rows in span i."""
    lengths = counts if lengths is None else lengths
    tokens = np.random.default_rng(sum(lengths)).integers(VOCABULARY, size=sum(counts))
    return ForwardBatch(
        input_ids=torch.from_numpy(ints(tokens)),
        query_start_loc=ints([0, *np.cumsum(counts)]),
        seq_lens=ints(lengths),
        block_tables=[ints(table) for table in tables],
        logits_indices=ints(outputs),
        num_skipped_rows=[ints(rows) for rows in skipped],
    )


def _shape(group, rows):
    return group.num_heads, group.num_layers, len(group.parts), rows, group.width


def filled(backend, group, pages, values=torch.nan):
    pool, rows = backend.create_pool(group, pages), pages * group.page_rows
    everything = torch.empty(_shape(group, rows), dtype=getattr(torch, group.dtype))
    everything[:] = values
    pool.scatter(ints(range(pages)), range(rows), everything)
    return pool


def contents(pool, pages):
    group, rows = pool.group, pages * pool.group.page_rows
    everything = torch.empty(_shape(group, rows), dtype=getattr(torch, group.dtype))
    pool.gather(ints(range(pages)), range(rows), everything)
    return everything.float()


def windowed(pool, table, counts, lengths):
    """Returns each span's block table and skipped rows, and sets rows outside the window to NaN."""
    group, tables, skipped = pool.group, np.zeros_like(table), []
    for row, pages, count, length in zip(tables, table, counts, lengths, strict=True):
        start = group.spec.needed(length - count).start
        gone = torch.full(_shape(group, start), torch.nan, dtype=getattr(torch, group.dtype))
        pool.scatter(pages, range(start), gone)
        kept = pages[start // group.page_rows :]
        row[: len(kept)] = kept
        skipped.append(start - start % group.page_rows)
    return tables, skipped


def assert_close(actual, expected, rounded_to):
    """Asserts that each row is within a few roundings, relative to its largest value."""
    assert actual.shape == expected.shape
    tolerance = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2e-5}[rounded_to]
    size = expected.abs().amax(dim=1, keepdim=True).clamp(min=1)
    assert ((actual - expected).abs() / size).max() <= tolerance


def assert_same_state(actual, expected, rounded_to):
    """Asserts that two pools' `contents` have the same rows written, with close values."""
    assert torch.equal(actual.isnan(), expected.isnan())
    assert not expected.isnan().all()
    assert_close(*(each.nan_to_num().flatten(0, 3) for each in (actual, expected)), rounded_to)
