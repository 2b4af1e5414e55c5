"""Checks that the trials of attention pass right kernels, drop wrong ones, and choose well."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from baton.cache.quantization import KVCodec
from baton.cache.spec import FullAttentionSpec, KVCacheGroup, SlidingWindowSpec
from baton.kernels.cuda.attention import flashinfer_trtllm, kv_write_trial, mixed, split_kv
from baton.kernels.cuda.attention.flashinfer_backend import FlashInferBackend
from baton.kernels.cuda.attention.paged_cases import AttentionCases, AttentionShape, Problem
from baton.kernels.cuda.attention.paged_choice import choose_attention
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.cuda.kv_cache.pool import CudaPool
from baton.kernels.cuda.op_tracer import OpTracer
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import DEFECTS, Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.interface import BatchLimits, LatentSource
from baton.kernels.params import AttentionParams, CacheLayer, LatentAttentionParams, NormParams
from baton_common.errors import StartupError
from tests.support.cuda import DEVICE, ON_GPU

FULL = pytest.mark.full
LIMITS = BatchLimits(8192, 256, 2**17) if ON_GPU else BatchLimits(48, 6, 256)
without_gpu = pytest.mark.skipif(ON_GPU, reason="it pretends to be on another GPU")


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def group_of(heads, width, *, window=None, kv=None, dtype=torch.bfloat16, page_size=16, **more):
    spec = SlidingWindowSpec(window) if window else FullAttentionSpec()
    group = KVCacheGroup("kv", spec, 1, heads, width, str(dtype)[6:], page_size, **more)
    if kv:
        codec = KVCodec.for_head(kv, width)
        group = replace(group, width=codec.width, dtype="uint8", codec_id=str(codec))
    return group


def paged(heads=2, kv_heads=1, width=128, *, has_sinks=False, **options):
    """Returns a function that traces one attention layer."""
    group, window = group_of(kv_heads, width, **options), options.get("window")
    angles = torch.arange(64.0, device=DEVICE)[:, None] * torch.linspace(0, 1, width // 4).to(
        DEVICE
    )
    layer = AttentionParams(
        *(0, 0, heads, kv_heads, width, width**-0.5, torch.cat([angles.cos(), angles.sin()], 1)),
        k_norm=NormParams(torch.ones(width, device=DEVICE), 1e-6),
        sliding_window=window,
        sinks=torch.zeros(heads, device=DEVICE) if has_sinks else None,
    )
    return lambda trace: trace.attention(None, layer, CudaPool(group, 2, DEVICE))


def latent(heads=2, value_dim=512, rope_dim=64, **options):
    pool = CudaPool(group_of(1, value_dim + rope_dim, parts=("latent",), **options), 2, DEVICE)
    layer = LatentAttentionParams(heads, value_dim, 0.1)

    def model(trace):
        trace.write_cache(None, CacheLayer(0, 0), pool)
        trace.latent_attention(None, layer, [LatentSource(CacheLayer(0, 0), pool)])

    return model


def context_of(model, capability=None, *, dtype=torch.bfloat16, backend="auto", **options):
    trace = OpTracer(LIMITS, 4)
    model(trace)
    gpu = Gpu(f"sm_{capability}", capability, 4) if capability and not ON_GPU else None
    selector = KernelSelector(DEVICE, gpu=gpu, **options)
    size = LIMITS.max_num_spans
    return TrialContext(selector, trace, LIMITS, dtype, None, size, attention_backend=backend)


def tried(model, capability=None, **options):
    """Returns a context that runs trials. In the interpreter, all candidates take equally long."""
    timing = {} if ON_GPU else {"repeats": 1, "timer": lambda work: (work(), 1.0)[1]}
    return context_of(model, capability, **timing | options)


def winners(context):
    return [record.winner.removeprefix("flashinfer.") for record in context.selector.records]


def assert_no_defects(context):
    for record in context.selector.records:
        assert not {each.outcome for each in record.results.values()} & {*DEFECTS}, (
            record.describe()
        )


@without_gpu
@pytest.mark.parametrize(
    ("capability", "model", "expected"),
    [
        (80, paged(), ["fa2", "fa2"]),
        (89, paged(), ["fa2", "fa2"]),
        (90, paged(), ["fa2", "fa3"]),
        (100, paged(), ["trtllm", "trtllm"]),
        (120, paged(), ["fa2", "fa2"]),
        (90, paged(kv="fp8_e4m3"), ["fa2", "fa2"]),
        (100, paged(kv="fp8_e4m3"), ["fa2", "fa2"]),
        (100, paged(page_size=1), ["fa2", "fa2"]),
        (90, paged(kv="turboquant"), ["triton", "triton"]),
        (90, paged(width=96), ["triton", "triton"]),
        (80, latent(), ["fa2"]),
        (89, latent(), ["fa2"]),
        (90, latent(), ["fa3"]),
        (100, latent(), ["fa2"]),
        (120, latent(), ["fa2"]),
        (90, latent(heads=20), ["triton"]),
        (90, latent(heads=96), ["triton"]),
    ],
)
def test_each_gpu_prefers_its_own_kernels(flashinfer, capability, model, expected):
    choose_attention(context := context_of(model, capability))
    assert winners(context) == expected


@without_gpu
def test_trtllm_is_missing_without_its_binaries_and_nothing_is_downloaded(
    flashinfer, monkeypatch, caplog
):
    monkeypatch.setattr(flashinfer_trtllm, "find_spec", lambda name: None)
    choose_attention(context := context_of(paged(), 100))
    assert winners(context) == ["fa2", "fa2"]
    assert "trtllm-gen needs the package flashinfer-cubin" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("capability", "model"),
    [
        pytest.param(90, paged(*(32, 8) if ON_GPU else ()), marks=FULL),
        pytest.param(100, paged(3, 1, has_sinks=True), marks=FULL),
        pytest.param(90, paged(4, 2, window=40, has_sinks=True), marks=FULL),
        pytest.param(100, paged(window=40, page_size=32), marks=FULL),
        pytest.param(90, paged(32, 1, kv="fp8_e4m3", page_size=1), marks=FULL),
        (90, latent(16 if ON_GPU else 2)),
    ],
    ids=["llama", "sinks", "window-sinks", "window", "fp8", "mla"],
)
def test_flashinfers_kernels_pass_their_trials(flashinfer, capability, model):
    context = tried(model, capability, backend="flashinfer")
    assert choose_attention(context).describe().startswith("FlashInfer 0.")
    assert_no_defects(context)
    if flashinfer:
        assert all(
            any(each in name for name, _ in flashinfer.launches) for each in winners(context)
        )


@FULL
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "model"),
    [
        (torch.float32, paged(7, 1, 24, dtype=torch.float32, page_size=5, has_sinks=True)),
        (torch.float16, paged(4, 2, 32, dtype=torch.float16, window=21, page_size=1)),
        (torch.float16, paged(2, 1, 32, kv="turboquant")),
        (torch.bfloat16, paged(2, 1, 32, kv="fp4_e2m1", window=40)),
        (torch.float32, paged(2, 1, 32, kv="fp8_e5m2")),
        (torch.bfloat16, latent(2, 32, 16)),
        (torch.bfloat16, latent(2, 32, 16, kv="fp8_e4m3")),
    ],
    ids=["float32", "window", "turboquant", "fp4", "fp8", "mla", "mla-fp8"],
)
def test_tritons_kernels_pass_their_trials(graphs, dtype, model):
    context = tried(model, dtype=dtype, backend="triton")
    assert choose_attention(context).describe().startswith("Triton attention: --attention-backend")
    kv_write_trial.check_kv_writes(context)
    assert_no_defects(context)


@FULL
@pytest.mark.gpu
def test_triton_passes_its_trial_for_hisparse_only_if_it_reads_each_heads_own_pages(
    graphs, monkeypatch
):
    def check(width):
        context = tried(paged(4, 2, width))
        trace = context.trace
        trace.hisparse_pool, trace.hisparse_attention = (
            trace.pools[0],
            trace.attention_layers.pop(0),
        )
        choose_attention(context)
        assert winners(context) == ["triton"]

    check(32)
    plan = TritonAttentionBackend.plan

    def with_first_heads_pages(backend, *args, hisparse, **options):
        pages = hisparse[1][:, :1].repeat(1, 2, 1)
        return plan(backend, *args, hisparse=(hisparse[0], pages), **options)

    monkeypatch.setattr(TritonAttentionBackend, "plan", with_first_heads_pages)
    with pytest.raises(StartupError, match="No kernel is correct for attention for HiSparse"):
        check(16)


@FULL
@pytest.mark.gpu
def test_the_winners_together_serve_a_step_with_decodes_and_prompts(flashinfer):
    context = context_of(paged(), 90)
    backend, layer = choose_attention(context).backends[0], context.trace.attention_layers[0]
    shape = AttentionShape(context.trace.pools[0].group, 2, 128, layer.scale)
    for chunk in 20, 256:
        problem = Problem(context, shape, [(1, 200), (4, 9), (chunk, 256)])
        attend = backend.plan(problem.metadata, None, for_graph=False)
        assert problem.error(attend(problem.q, problem.cache, None)) <= 1
    assert not flashinfer or flashinfer.launches[-4:] == [
        ("fa2", 5),
        ("fa2", 20),
        ("fa2", 5),
        ("fa3", 256),
    ]


@FULL
@without_gpu
def test_kernels_for_prompts_are_loaded_at_start_even_if_their_trials_are_cached(flashinfer):
    for _ in range(2):
        flashinfer.launches.clear()
        choose_attention(tried(paged(width=64), 90, backend="flashinfer"))
    assert flashinfer.launches == [("fa3", 1), ("fa3", 17), ("fa2", 1), ("fa2", 17)]


@without_gpu
def test_a_long_mixed_step_with_sinks_keeps_the_fastest_kernels(flashinfer, monkeypatch):
    context = context_of(paged(has_sinks=True), 90)
    backend = choose_attention(context).backends[0]
    shape = AttentionShape(context.trace.pools[0].group, 2, 128, 128**-0.5, has_sinks=True)
    problem = Problem(context, shape, [(1, 200), (20, 20)])
    scores = 2 * 32 * (200 + 20)
    for limit, expected in (scores, []), (scores - 1, [("fa2", 1), ("fa2", 20)]):
        monkeypatch.setattr(mixed, "_MAX_LIGHT_SCORES", limit)
        attend = backend.plan(problem.metadata, None, for_graph=False)
        assert problem.error(attend(problem.q, problem.cache, problem.sinks)) <= 1
        assert flashinfer.launches == expected


def unbuildable(monkeypatch):
    def build(*variant):
        raise RuntimeError("Ninja build failed")

    monkeypatch.setattr("flashinfer.prefill.get_batch_prefill_module", build)
    return "flashinfer.fa2 failed (RuntimeError: Ninja build failed)"


def without_the_prefix(monkeypatch):
    merge = split_kv.merge_attention_states

    def merge_last(partials, lse, out, sinks=None, starts=None):
        first = len(partials) - 1 if starts is None else 0
        return merge(partials[first:], lse[first:], out, sinks, starts)

    monkeypatch.setattr(split_kv, "merge_attention_states", merge_last)
    return "flashinfer.fa2 wrong (a shared prefix: the error is"


@FULL
@without_gpu
@pytest.mark.parametrize("fault", [unbuildable, without_the_prefix])
def test_triton_takes_over_from_a_faulty_kernel_and_says_why(
    flashinfer, monkeypatch, caplog, fault
):
    reason = fault(monkeypatch)
    context = tried(paged(width=64), 80)
    assert reason in choose_attention(context).describe()
    assert winners(context)[0] == "triton"
    assert f"a slower path: {reason}" in caplog.text
    with pytest.raises(StartupError, match=f"flashinfer was asked for, but {re.escape(reason)}"):
        choose_attention(tried(paged(width=64), 80, backend="flashinfer"))


@FULL
@without_gpu
def test_the_description_names_the_winners_when_triton_is_faster_in_part(flashinfer, caplog):
    def timer(work):
        flashinfer.launches.clear()
        work()
        return {"fa2": 3.0, "fa3": 1.0}[flashinfer.launches[0][0]] if flashinfer.launches else 2.0

    description = choose_attention(tried(paged(width=64), 90, timer=timer)).describe()
    assert "attention: fa3 for prompts, fa2 for short prompts, and in part Triton" in description
    assert "a slower path" not in caplog.text


@without_gpu
def test_short_prompts_go_only_to_a_kernel_that_may_be_used(flashinfer):
    description = choose_attention(context_of(paged(), 90, excluded=["flashinfer.fa2"])).describe()
    assert "attention: fa3 for prompts, and in part Triton: flashinfer.fa2 excluded" in description


@without_gpu
@pytest.mark.parametrize("offset", [-1, 1])
def test_the_cases_show_a_window_that_is_off_by_one_key(flashinfer, offset):
    context = context_of(paged(window=150))
    layer = replace(context.trace.attention_layers[0], sliding_window=150 + offset)
    shape = AttentionShape(context.trace.pools[0].group, 2, 128, layer.scale, 150)
    cases = AttentionCases(context, shape, lambda *sizes: FlashInferBackend(layer, *sizes))
    assert max(case.error(case.run()) for case in cases.for_prompts()) > 3


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["rope_and_write_kv", "write_quantized_kv", "change_basis"])
def test_a_wrong_kernel_before_attention_stops_the_worker(monkeypatch, kernel):
    def shifted(x, *args, **options):
        return right(x.roll(1, -1), *args, **options)

    right = getattr(kv_write_trial, kernel)
    monkeypatch.setattr(kv_write_trial, kernel, shifted)
    case = {"rope_and_write_kv": "norms", "write_quantized_kv": "quantizing"}.get(kernel, "queries")
    with pytest.raises(StartupError, match=f"rope and KV write .* triton: {case}"):
        kv_write_trial.check_kv_writes(tried(paged(width=32, kv="fp8_e4m3")))
