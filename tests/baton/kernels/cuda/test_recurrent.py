"""Checks the outputs and states of the convolution, Mamba2 and the gated delta rule."""

from itertools import accumulate

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.cache.spec import KVCacheGroup, RecurrentSpec
from baton.kernels.cuda.batch_metadata import StateBlockTable, TokenMetadata
from baton.kernels.cuda.launch import compute_capability
from baton.kernels.cuda.recurrent import chains, conv1d, flashinfer_gdn, scan
from baton.kernels.interface import ForwardBatch
from baton.kernels.params import CacheLayer, Conv1dParams, RecurrenceParams
from baton.kernels.reference import recurrent as reference
from baton.kernels.reference.pool import ReferencePool, span_views
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.gdn import GdnKernels
from tests.support.noise import Noise, assert_near, assert_rounded, ints

pytestmark = pytest.mark.gpu
full = pytest.mark.full

LAYER, PAGES = CacheLayer(0, 0), 10
# A batch is its spans and then its padding, each as (tokens, source page, target page). The padding
# has pages that look like a chain.
BATCHES = {
    "decode": ([(1, 3, 3), (1, -1, 0), (1, 0, 1), (1, 1, 1), (1, 4, 5)], [(1, 5, 6), (1, 7, 7)]),
    "mixed": ([(1, 3, 3), (18, -1, 0), (1, 0, 1), (2, 1, 2), (1, 4, 5), (4, 4, 6)], []),
    # A prefill graph has one span with all the padding tokens, and then empty ones.
    "padded": ([(1, 3, 3), (5, -1, 0), (2, 0, 1)], [(6, -1, -1), (0, -1, -1), (0, -1, -1)]),
    # If 4 tokens are long, FlashInfer can take all long spans but the one after a short one.
    "several long": (
        [(1, 3, 3), (5, -1, 0), (4, 0, 1), (1, 1, 2), (2, 4, 5), (6, 5, 6), (7, 7, 7), (2, 7, 8)],
        [],
    ),
    "long": ([(1, 7, 7), (70, 7, 8), (66, 2, 2)], []),
    "longest": ([(3, 9, 9), (64, -1, 0), (200, 0, 1), (128, 1, 2), (1, 2, 3), (1, 5, 5)], []),
}


class Case:
    """A batch, and a pool of random states in each backend's layout."""

    def __init__(self, name, heads, parts, width):
        spans, padding = BATCHES[name]
        counts, *pages = zip(*spans, *padding, strict=True)
        starts = list(accumulate(counts, initial=0))
        self.count, self.real = starts[-1], starts[len(spans)]
        positions = [row if row < self.real else -1 for row in range(self.count)]
        span_indices = np.repeat(np.arange(len(counts)), counts).tolist()
        rows = TokenMetadata(
            ints(positions), ints(span_indices), ints(starts), max(counts), self.count
        )
        on_host = np.array(starts), np.array(pages).T
        table = StateBlockTable(ints([*pages, pages[0]]).T.contiguous()[:, :2], on_host)

        group = KVCacheGroup(
            "state", RecurrentSpec(), 1, heads, width, "float32", 1, ("a",) * parts
        )
        self._pool = ReferencePool(group, PAGES, DEVICE)
        self._pool.rows.copy_(Noise()(*self._pool.rows.shape))
        self.memory = self.expected_memory.clone(memory_format=torch.contiguous_format)
        self.where = rows, table, self.memory
        ends = np.array(starts[: len(spans) + 1])
        batch = ForwardBatch(None, ends, ends[1:], [np.array(pages).T], None)
        self.spans = span_views(batch, LAYER, self._pool)

    @property
    def expected_memory(self):
        return self._pool.rows.permute(3, 2, 0, 1, 4)

    def plain(self, *operands):
        return [operand[: self.real].float() for operand in operands]


@pytest.mark.parametrize("batch", ["decode", "mixed", "padded"])
@pytest.mark.parametrize(
    ("dtype", "taps", "parts", "heads", "channels", "activation"),
    [
        (torch.float32, 2, 1, 1, 5, "relu"),
        (torch.float16, 6, 2, 3, 7, "silu"),
        (torch.bfloat16, 4, 2, 2, 144, "silu"),
    ],
)
def test_the_convolution_matches(batch, dtype, taps, parts, heads, channels, activation):
    case, noise = Case(batch, heads, parts, (taps - 1) * channels), Noise()
    width = parts * heads * channels
    layer = Conv1dParams(LAYER, noise(taps, width), noise(width) if taps > 2 else None, activation)
    x = noise(case.count, width, dtype=dtype)
    found = conv1d.causal_conv1d(x, layer, *case.where)
    assert_rounded(found[: case.real], reference.causal_conv1d(*case.plain(x), layer, case.spans))
    assert torch.equal(case.memory, case.expected_memory)


def check(kind, batch, dtype, shape, *, rate=0.1, spread=1.0, kernel=scan.scan):
    """Compares one scan with the reference. Keys and queries vary between tokens by `spread`."""
    heads, key_heads, key_dim, value_dim = shape
    case, noise = Case(batch, heads, 1, key_dim * value_dim), Noise()
    limits = (0.2, 1.5) if kind == "mamba" else (0, float("inf"))
    layer = RecurrenceParams(LAYER, *shape, (noise(heads).abs() + 0.1) * rate, noise(heads), limits)
    width = 2 * key_heads * key_dim
    pairs = (noise(case.count, width, scale=spread) + noise(width) / 2).to(dtype)
    values = noise(case.count, heads * value_dim, dtype=dtype)
    gates = noise(case.count, heads if kind == "mamba" else 2 * heads, dtype=dtype, scale=2)
    skip = [noise(heads)] if kind == "mamba" else []

    inputs = scan.ScanInputs(pairs, values, gates, skip[0] if skip else None)
    found = kernel(inputs, layer, *case.where)
    expected = getattr(reference, kind)(*case.plain(pairs, values, gates), layer, *skip, case.spans)
    if batch == "decode":  # decode keeps the state in float32, and rounds only its output
        dtype = torch.float32
    assert found.isfinite().all()
    assert_near(found[: case.real].flatten(), expected.flatten(), found.dtype)
    assert_near(case.memory, case.expected_memory, dtype)


both_kinds = pytest.mark.parametrize("kind", ["mamba", "gated_delta"])


@both_kinds
@pytest.mark.parametrize(
    ("batch", "dtype", "shape"),
    [
        ("decode", torch.float32, (4, 2, 6, 5)),
        ("decode", torch.bfloat16, (1, 1, 24, 70)),
        ("mixed", torch.float32, (2, 1, 6, 5)),
        ("padded", torch.float32, (1, 1, 6, 5)),
        ("long", torch.float16, (1, 1, 24, 70)),
        pytest.param("mixed", torch.bfloat16, (6, 2, 20, 9), marks=full),
        pytest.param("long", torch.float32, (2, 2, 128, 64), marks=full),
        pytest.param("long", torch.bfloat16, (1, 1, 256, 16), marks=full),
        pytest.param("decode", torch.bfloat16, (2, 1, 128, 128), marks=full),
        pytest.param("longest", torch.bfloat16, (2, 1, 128, 128), marks=full),
        pytest.param("longest", torch.float16, (2, 1, 128, 64), marks=full),
    ],
    ids=str,
)
def test_a_scan_matches_and_writes_every_target_page(kind, batch, dtype, shape):
    check(kind, batch, dtype, shape)


@both_kinds
@full
def test_the_tile_that_avoids_tensor_memory_and_programs_with_several_chains(monkeypatch, kind):
    monkeypatch.setattr(scan, "compute_capability", lambda device: 100)
    monkeypatch.setattr(scan, "num_sms", lambda device: 1)
    check(kind, "long", torch.bfloat16, (2, 1, 32, 64))


def test_only_chains_of_several_tokens_are_listed(monkeypatch):
    monkeypatch.setattr(chains, "_BLOCK_SPANS", 2)
    for batch, firsts in ("mixed", [1, 5]), ("padded", [1, 3]), ("several long", [1, 4, 6]):
        count, *listed = chains.list_long_chains(*Case(batch, 1, 1, 1).where[:2]).tolist()
        assert listed[:count] == firsts


@pytest.mark.parametrize(
    ("capability", "num_sms", "name"),
    [
        (90, 132, "cp"),
        *(pytest.param(chip, 1, "plain", marks=full) for chip in (90, 100, 120)),
        *(pytest.param(chip, 148, "cp", marks=full) for chip in (100, 120)),
    ][: 1 if ON_GPU else None],
)
def test_flashinfer_takes_the_long_spans_that_no_short_one_precedes(
    monkeypatch, capability, num_sms, name
):
    pytest.importorskip("flashinfer")
    monkeypatch.setattr(flashinfer_gdn, "MIN_SPAN_TOKENS", 4)
    kernels = None if ON_GPU else GdnKernels(monkeypatch, capability, num_sms)
    if ON_GPU and ((own := compute_capability(DEVICE)) < 90 or flashinfer_gdn.why_missing(own)):
        pytest.skip("needs Hopper or Blackwell, and the CuTe DSL")
    shape = (1, 1, 128, 128) if name == "cp" and not ON_GPU else (6, 2, 128, 128)
    check("gated_delta", "several long", torch.bfloat16, shape, kernel=flashinfer_gdn.gated_delta)
    assert ON_GPU or kernels.calls == [(name, 5), (name, 4), (name, 7)]


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=full)], ids=str)
def test_repeated_keys_without_decay_do_not_upset_the_solver(dtype):
    check("gated_delta", "long", dtype, (1, 1, 16, 16), rate=0, spread=0)


@both_kinds
@full
def test_a_state_that_decays_at_once_overflows_nothing(kind):
    check(kind, "long", torch.float16, (1, 1, 16, 16), rate=100)


@pytest.mark.parametrize("longest", [1, 2])
def test_states_beyond_two_billion_elements_are_reached(longest):
    last, noise = 2**31 // 256 + 1, Noise()
    if ON_GPU and torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("the pool takes 8 GiB")
    memory = torch.empty(last + 1, 1, 1, 1, 256, device=DEVICE)  # untouched, it costs a CPU nothing
    memory[[0, last]] = 1
    rows = TokenMetadata(ints([5] * longest), ints([0] * longest), ints([0, longest]), longest, 9)
    x, layer = noise(longest, 256), RecurrenceParams(LAYER, 1, 1, 16, 16, noise(1).abs(), noise(1))
    pairs, values, gates = noise(longest, 32), noise(longest, 16), noise(longest, 2)
    taps = Conv1dParams(LAYER, noise(2, 256))
    results = []
    for page in (0, last):
        where = rows, StateBlockTable(ints([[page, page]])), memory
        convolved = conv1d.causal_conv1d(x, taps, *where)
        inputs = scan.ScanInputs(pairs, values, gates, skip=None)
        results.append((convolved, scan.scan(inputs, layer, *where)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(memory[0], memory[last])
