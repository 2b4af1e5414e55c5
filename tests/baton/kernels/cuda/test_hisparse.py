"""Checks the hot buffers against a plain LRU, inside graphs and in mixed batches."""

import pytest
import torch
from msgspec.structs import replace

pytest.importorskip("triton")

from baton.kernels.cuda.attention import topk
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.launch import launch
from tests.baton.kernels.cpu.ops.test_attention_options import SharedKVRig
from tests.baton.kernels.cuda.test_speculation import verify
from tests.support.cuda import DEVICE, ON_GPU, load_cuda
from tests.support.families import family_checkpoint
from tests.support.hisparse import Rig
from tests.support.plans import ManualRequest, generate, load_small, random_tokens, step

pytestmark = pytest.mark.gpu
FULL = pytest.mark.full
STEPS = 80 if ON_GPU else 12


def play(kind, top_k, capacity, graphs, rig_type=Rig, **options):
    longest = capacity + 800 if ON_GPU else 40 if kind == "rows" else 120
    backend = CudaBackend(DEVICE, torch.float32, attention="triton")
    rig = rig_type(backend, kind, top_k, capacity, longest=longest, seed=1, **options)
    assert rig.play(STEPS if top_k < 1000 else 12).all()
    assert rig.draft_totals.all() or not rig.drafts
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
@pytest.mark.parametrize(
    ("kind", "top_k", "capacity", "rig_type"),
    [
        ("rows", 5, 6, Rig),
        ("heads", 4, 4, Rig),
        ("heads", 4, 4, SharedKVRig),
        ("latent", 4, 4, Rig),
        *[("rows", 1100, 2500, Rig)] * ON_GPU,
    ],
)
def test_drafts_attend_as_decodes_do_and_leave_no_trace(graphs, kind, top_k, capacity, rig_type):
    play(kind, top_k, capacity, graphs, rig_type, drafts=3)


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


@FULL
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("glm_moe_dsa", {"device_buffer_size": 24}),  # its layers share selections, and prefetch
        ("deepseek_v4", {"device_buffer_size": 8}),
        ("llama", {"top_k": 32, "device_buffer_size": 32}),
        ("qwen3_5_text", {"top_k": 32, "device_buffer_size": 32}),
    ],
)
def test_a_model_with_drafts_matches_the_cpu_without(tmp_path, graphs, family, config):
    folder, prompt = family_checkpoint(tmp_path, family), random_tokens(41)
    settings = {"enable_hisparse": True, "hisparse_config": config, "page_size": 16}
    settings |= {"max_running_requests": 1, "chunked_prefill_size": 64, "max_total_tokens": 2048}
    cpu = load_small(folder, "cpu", **settings)
    expected = ManualRequest(cpu, prompt)
    step(cpu, {expected: replace(expected.span(), is_first=True)})
    generate(cpu, expected, 11)

    drafting = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 3}
    loaded = load_cuda(folder, **settings, **drafting, state_memory_ratio=8)
    request = ManualRequest(loaded, prompt)
    step(loaded, {request: replace(request.span(), is_first=True)})
    for num_right in 1, 3, 0:  # the last chain's own token ends a page, which cuts a lossy one
        drafts = expected.output[len(request.output) :][:3]
        drafts[num_right:] = [token ^ 1 for token in drafts[num_right:]]
        assert verify(loaded, {request: drafts}) == [num_right]
    generate(loaded, request, 9)
    assert request.output == expected.output[:9]
    assert request.logprobs == pytest.approx(expected.logprobs[:9], abs=1e-3)
    assert graphs is None or graphs.replays >= 4
