"""Checks the hot buffers against a plain LRU, inside graphs and in mixed batches."""

import pytest
import torch

pytest.importorskip("triton")

from baton.kernels.cuda.attention import topk
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.launch import launch
from tests.baton.kernels.cpu.ops.test_attention_options import SharedKVRig
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.hisparse import Rig

pytestmark = pytest.mark.gpu
FULL = pytest.mark.full
STEPS = 80 if ON_GPU else 12


def play(kind, top_k, capacity, graphs, rig_type=Rig, **options):
    longest = capacity + 800 if ON_GPU else 40 if kind == "rows" else 120
    backend = CudaBackend(DEVICE, torch.float32, attention="triton")
    rig = rig_type(backend, kind, top_k, capacity, longest=longest, seed=1, **options)
    assert rig.play(STEPS if top_k < 1000 else 12).all()
    assert graphs is None or graphs.replays > 0


@pytest.mark.parametrize(
    ("top_k", "capacity"),
    [(5, 8), pytest.param(7, 7, marks=FULL), *[(1, 1), (1100, 2500)] * ON_GPU],
)
def test_rows_are_swapped_as_a_plain_lru_would(graphs, top_k, capacity):
    play("rows", top_k, capacity, graphs)


@pytest.mark.parametrize("kind", ["heads", pytest.param("latent", marks=FULL)])
def test_the_best_pages_are_selected_and_swapped_in(graphs, kind):
    play(kind, 4, 4 + ON_GPU, graphs)


@FULL
def test_layers_that_share_kv_share_its_hot_buffers(graphs):
    play("heads", 4, 5, graphs, SharedKVRig)


@FULL
def test_pages_are_selected_among_more_than_a_program_holds(graphs, monkeypatch):
    monkeypatch.setattr("baton.kernels.cuda.hisparse.page_selection._MAX_BLOCK_RANKS", 2)
    play("heads", 4, 4, graphs)


@pytest.mark.parametrize("spread", [1, 3, 2**31 - 1])
@pytest.mark.parametrize(("count", "top_k"), [(5, 1), (16, 15), (50, 20)])
def test_top_k_over_many_tiles_gives_ties_to_the_lowest_index(spread, count, top_k):
    seed = torch.Generator().manual_seed(0)
    ranks = -torch.randint(spread, [count], generator=seed, dtype=torch.int32)
    out = torch.full([top_k + 1], -1, dtype=torch.int32, device=DEVICE)
    launch(topk.topk_from_memory, (1,), ranks.to(DEVICE), count, 1, out, top_k, 8)
    best = ranks.argsort(descending=True, stable=True)[:top_k]
    assert out.tolist() == [*sorted(best.tolist()), -1]


@FULL
@pytest.mark.parametrize(("kind", "codec"), [("rows", "fp8_e4m3"), ("heads", "turboquant")])
def test_quantized_items_are_swapped_too(graphs, kind, codec):
    play(kind, 4, 4, graphs, codec=codec)
