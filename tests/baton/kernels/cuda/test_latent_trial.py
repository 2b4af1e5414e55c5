"""Checks the kernels of sparse latent attention, and the trial that chooses among them."""

import importlib.util
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace as replace_span

pytest.importorskip("triton")

from baton.cache.quantization import KVCodec
from baton.kernels.cuda.attention import latent_trial, sparse_mla, triton_mla
from baton.kernels.cuda.attention.latent_cases import SourceShape, latent_tolerance
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.interface import BatchLimits
from baton.kernels.params import LatentAttentionParams
from baton.runner import warmup
from tests.support import mla_libraries
from tests.support.cuda import DEVICE, ON_GPU, load_cuda
from tests.support.families import family_checkpoint
from tests.support.mla_launches import empty, ints, meta_pool
from tests.support.plans import ManualRequest, generate, random_tokens, step

WINDOW = SourceShape(512, 16, sliding_window=128)
TOP_K = 512 if ON_GPU else 20
SHAPES = {
    "v32": [SourceShape(576, 16, top_k=4 * TOP_K)],
    "v4-window": [WINDOW],
    "v4-sparse": [WINDOW, SourceShape(512, 4, tokens_per_row=4, top_k=TOP_K)],
    "v4-heavy": [WINDOW, SourceShape(512, 1, tokens_per_row=128)],
}
without_gpu = pytest.mark.skipif(ON_GPU, reason="it pretends to have a certain GPU")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def libraries(monkeypatch, graphs):
    """On a CPU, it installs the stand-ins and returns that of FlashMLA."""
    if ON_GPU:
        return None
    pytest.importorskip("flashinfer")
    mla_libraries.TrtllmSparseKernels(monkeypatch, graphs)
    monkeypatch.setattr(latent_trial, "_why_trtllm_missing", lambda context: None)
    return mla_libraries.install_flash_mla(monkeypatch, graphs)


def trial_record(shapes, capability, *, heads=16, dtype=torch.bfloat16, many=False, **options):
    """Runs one layer's trial. Without `repeats`, a CPU takes the first usable candidate."""
    gpu = None if ON_GPU else Gpu("some GPU", capability, 132)
    selector = KernelSelector(DEVICE, gpu=gpu, **options)
    limits = BatchLimits(2048, 8, 2**17 if ON_GPU else 140)
    context = TrialContext(selector, None, limits, dtype, max_decode_graph_size=8)
    sinks = torch.zeros(heads) if shapes[0].sliding_window else None
    layer = LatentAttentionParams(heads, min(shapes[0].width, 512), 0.07, sinks)
    context.choose(latent_trial.latent_trial(context, layer, shapes, has_many_tokens=many))
    (record,) = selector.records
    return record


@without_gpu
@pytest.mark.parametrize("name", SHAPES)
def test_each_gpu_prefers_the_library_that_is_built_for_it(libraries, name):
    found = {chip: trial_record(SHAPES[name], chip).winner for chip in (80, 89, 90, 100, 120)}
    expected = dict.fromkeys((80, 89, 120), "triton") | {90: "flash_mla", 100: "flashinfer.trtllm"}
    assert found == expected


@without_gpu
def test_what_no_library_can_read_goes_to_triton(libraries):
    (v32,) = SHAPES["v32"]
    fp8 = replace(v32, codec=KVCodec.for_head("fp8_e4m3", 576, 512))
    for shape in fp8, replace(v32, top_k=None), replace(v32, width=544), replace(v32, top_k=9000):
        assert trial_record([shape], 100).winner == "triton"
    assert trial_record([v32], 100, dtype=torch.float16).winner == "triton"
    assert trial_record([v32], 100, heads=256).winner == "triton"
    assert trial_record([v32], 100, heads=20).winner == "flash_mla"
    assert trial_record([replace(WINDOW, sliding_window=64)], 100).winner == "flash_mla"


@without_gpu
def test_a_library_that_is_not_installed_is_reported_as_missing(monkeypatch):
    mla_libraries.install_flash_mla(monkeypatch)
    monkeypatch.setitem(sys.modules, "flash_mla", None)
    results = trial_record(SHAPES["v32"], 100).results
    assert [each.outcome for each in results.values()] == ["missing", "missing", "passed"]
    assert "extra `flash-mla`" in results["flash_mla"].reason


@pytest.mark.parametrize("many", [False, True], ids=["few", "many"])
def test_the_warm_up_loads_all_that_triton_needs_if_it_wins_only_one_trial(monkeypatch, many):
    launched, spans = set(), []

    def launch(kernel, grid, *arguments, **constants):
        launched.add((kernel, arguments[-5] if constants else None))  # the heads in a tile

    def kernels_for(steps):
        launched.clear()
        for count, length in steps:
            if (count >= triton_mla.MANY_TOKENS) == many:
                tokens = TokenMetadata(ints(count), ints(count), ints(2), count, length)
                source = triton_mla.PagedLatentSource(meta_pool(576), None, ints(count, 2048))
                layer, q = LatentAttentionParams(128, 512, 0.1), empty(count, 128 * 576)
                triton_mla.latent_attention(q, tokens, layer, [source], empty(2**26))
        return set(launched)

    monkeypatch.setattr(triton_mla, "launch", launch)
    monkeypatch.setattr(triton_mla, "num_sms", lambda device: 132)
    monkeypatch.setattr(warmup, "plan_from_spans", spans.extend)
    warmup.warm_up(SimpleNamespace(launch=lambda plan: list), [], 4096, 4096, 0)
    warm = kernels_for((span.end - span.start, span.end) for span in spans)
    assert warm == kernels_for((count, 4096) for count in range(1, 100))


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("many", [False, True], ids=["few", "many"])
@pytest.mark.parametrize("name", SHAPES)
def test_every_candidate_passes_the_trial(libraries, name, many):
    for heads in (8, 64, 128) if ON_GPU else (8,):
        results = trial_record(SHAPES[name], 100, heads=heads, many=many, repeats=2).results
        allowed = {"passed", "unsupported", "missing"} if ON_GPU else {"passed"}
        assert {each.outcome for each in results.values()} <= allowed, results


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("kv", ["fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "turboquant"])
def test_triton_passes_the_trial_on_a_quantized_cache(kv):
    width = 512 if ON_GPU else 64
    codec = KVCodec.for_head(kv, width)
    shapes = [replace(each, width=width, codec=codec) for each in SHAPES["v4-sparse"]]
    for dtype in torch.bfloat16, torch.float32:
        assert trial_record(shapes, 90, dtype=dtype, repeats=1).winner == "triton"


@without_gpu
@pytest.mark.parametrize("fault", ["lse in base 2", "no last key", "a stray row"])
def test_the_trial_notices_a_subtle_fault(libraries, monkeypatch, fault):
    real = libraries.flash_mla_sparse_fwd

    def faulty(q, kv, indices, *rest, topk_length, use_legacy):
        if fault != "lse in base 2":
            last = (topk_length - 1).long()[:, None, None]
            indices = indices.scatter(2, last, -1 if fault == "no last key" else 0)
        out, _, lse = real(q, kv, indices, *rest, topk_length=topk_length, use_legacy=use_legacy)
        return out, None, lse * 1.4427 if fault == "lse in base 2" else lse

    monkeypatch.setattr(libraries, "flash_mla_sparse_fwd", faulty)
    context = SimpleNamespace(device=DEVICE, dtype=torch.bfloat16, max_decode_graph_size=0)
    layer = LatentAttentionParams(8, 512, 0.07, torch.zeros(8))
    kernel = sparse_mla.FlashMlaSparse(140)
    case = latent_trial.latent_case(
        context, layer, SHAPES["v4-sparse"], kernel, "prompts", [(5, 9)]
    )
    assert case.error(case.run()) > 1


@without_gpu
@pytest.mark.full
def test_the_call_fits_flash_mlas_own_wrapper(monkeypatch, graphs):
    if not (package := importlib.util.find_spec("flash_mla")):
        pytest.skip("sgl-flash-mla is not installed")
    module = mla_libraries.install_flash_mla(monkeypatch)
    kernel = mla_libraries.recorded_with_results(mla_libraries.sparse_prefill_fwd, graphs)
    loader = SimpleNamespace(get_ops={True: SimpleNamespace(sparse_prefill_fwd=kernel)}.get)
    monkeypatch.setitem(sys.modules, "flash_mla._loader", loader)
    exec(Path(package.origin).with_name("flash_mla_interface.py").read_text(), vars(module))
    record = trial_record(SHAPES["v4-sparse"], 90, repeats=1, excluded=["triton"])
    assert record.winner == "flash_mla"


REAL_WIDTHS = {
    "deepseek_v32": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64},
    "deepseek_v4": {"head_dim": 512, "partial_rotary_factor": 0.125, "sliding_window": 128},
}


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("hisparse", [False, True], ids=["on the GPU", "HiSparse"])
@pytest.mark.parametrize("family", REAL_WIDTHS)
@pytest.mark.parametrize("library", ["flash_mla", "flashinfer"])
def test_a_model_gets_from_a_library_what_triton_would_give(
    libraries, monkeypatch, tmp_path, library, family, hisparse
):
    """It compares each call of a prompt in two chunks, and of two decode steps."""
    kind = sparse_mla.FlashMlaSparse if library == "flash_mla" else sparse_mla.TrtllmSparse
    real_call, calls = kind.__call__, []

    def compared(kernel, *arguments):
        calls.append([real_call(kernel, *arguments), latent_trial.triton_kernel(*arguments)])
        return calls[-1][0].clone()

    real_trial = latent_trial.latent_trial

    def only_this_library(*arguments, **options):
        trial = real_trial(*arguments, **options)
        (candidate,) = (each for each in trial.candidates if isinstance(each.kernel, kind))
        if reason := candidate.why_unsupported or candidate.why_missing:
            (pytest.skip if ON_GPU else pytest.fail)(reason)
        return replace(trial, candidates=[candidate])

    monkeypatch.setattr(latent_trial, "latent_trial", only_this_library)
    monkeypatch.setattr(kind, "__call__", compared)
    if not ON_GPU:
        monkeypatch.setattr(TrialContext, "capability", 100)
    shape = {
        "index_head_dim": 64,
        "num_attention_heads": 8,
        "num_key_value_heads": 8 if family == "deepseek_v32" else 1,
    }
    folder = family_checkpoint(tmp_path / "model", family, **REAL_WIDTHS[family] | shape)
    settings = {"dtype": "bfloat16", "max_running_requests": 1, "chunked_prefill_size": 32}
    settings |= {"enable_hisparse": hisparse, "context_length": 256}
    loaded = load_cuda(
        folder, **settings, disable_prefill_cuda_graph=True, disable_decode_cuda_graph=True
    )
    calls.clear()
    request = ManualRequest(loaded, random_tokens(41))
    step(loaded, {request: replace_span(request.span(32), is_first=True)})
    generate(loaded, request, 3, pending=True)
    assert {len(found) for found, _ in calls} == {1, 9, 32}
    for found, expected in calls:
        torch.testing.assert_close(found, expected, **latent_tolerance(torch.bfloat16))
