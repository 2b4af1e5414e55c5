"""Compares the hot buffers with a plain LRU, and attention through them with a plain softmax."""

import pytest
import torch

from baton.kernels.cpu.backend import CpuBackend
from tests.support.hisparse import Rig


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(torch.float32, threads=2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("wanted", "capacity"), [(1, 1), (7, 7), (7, 8), (16, 45)])
def test_rows_are_swapped_as_a_plain_lru_would(backend, wanted, capacity, seed):
    hits, misses = Rig(backend, "rows", wanted, capacity, longest=150, seed=seed).play(60)
    assert hits > 0
    assert misses > 0


@pytest.mark.parametrize(("wanted", "capacity"), [(2, 2), (5, 5), (6, 9)])
@pytest.mark.parametrize("kind", ["heads", "latent"])
def test_the_best_pages_are_chosen_and_swapped(backend, kind, wanted, capacity):
    hits, misses = Rig(backend, kind, wanted, capacity, longest=330).play(60)
    assert hits > 0
    assert misses > 0


@pytest.mark.parametrize("codec", ["fp8_e4m3", "turboquant"])
@pytest.mark.parametrize("kind", ["rows", "heads", "latent"])
def test_quantized_items_are_swapped_too(backend, kind, codec):
    assert Rig(backend, kind, 5, 7, longest=250, codec=codec).play(30).all()


@pytest.mark.parametrize(("kind", "capacity"), [("rows", 160), ("heads", 10)])
def test_a_context_that_fits_its_buffer_misses_nothing(backend, kind, capacity):
    rig = Rig(backend, kind, 4, capacity, longest=160)
    rig.random.choice = lambda among: among[0]  # and never jumps
    hits, misses = rig.play(50)
    assert (hits > 0, misses) == (True, 0)


@pytest.mark.parametrize(
    ("kind", "wanted", "capacity", "codec"),
    [
        ("rows", 1, 1, ""),
        ("rows", 7, 7, ""),
        ("rows", 16, 45, "fp8_e4m3"),
        ("heads", 5, 5, ""),
        ("heads", 5, 7, "turboquant"),
        ("latent", 6, 9, ""),
    ],
)
def test_drafts_attend_as_decodes_do_and_leave_no_trace(backend, kind, wanted, capacity, codec):
    rig = Rig(backend, kind, wanted, capacity, longest=330, codec=codec, drafts=6)
    rig.play(40)
    assert rig.draft_totals.all()
