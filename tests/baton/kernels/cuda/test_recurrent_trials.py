"""Checks the trials of recurrent layers, pools and HiSparse, and which delta rule they choose."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from baton.cache.spec import FullAttentionSpec, KVCacheGroup, RecurrentSpec
from baton.hisparse.config import HiSparseConfig
from baton.kernels.cuda.hisparse import trials as hisparse_trials
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.cuda.kv_cache import pool_trials
from baton.kernels.cuda.kv_cache.pool import CudaPool
from baton.kernels.cuda.launch import compute_capability
from baton.kernels.cuda.op_tracer import OpTracer, TracedTensor
from baton.kernels.cuda.recurrent import conv1d, flashinfer_gdn, scan, trials
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.interface import BatchLimits
from baton.kernels.params import CacheLayer, Conv1dParams, RecurrenceParams
from baton_common.errors import StartupError
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.gdn import GdnKernels

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("graphs")]
full = pytest.mark.full
needs_no_gpu = pytest.mark.skipif(ON_GPU, reason="it stands in for other GPUs")

STATE, X = CacheLayer(0, 0), TracedTensor(0)
# The heads, key heads, key dim and value dim. A GPU takes Qwen3.5's and Granite's.
DELTA = (32, 16, 128, 128) if ON_GPU else (2, 1, 128, 128)
MAMBA = (128, 1, 128, 64) if ON_GPU else (2, 1, 16, 8)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def new_context(dtype=torch.bfloat16, *, tokens=8192, **options):
    limits = BatchLimits(tokens, 8, 2**16)
    selector = KernelSelector(DEVICE, **{"repeats": 100 if ON_GPU else 1} | options)
    return TrialContext(selector, OpTracer(limits, 4), limits, dtype)


def state_pool(heads, width, parts=1):
    group = KVCacheGroup("state", RecurrentSpec(), 1, heads, width, "float32", 1, ("s",) * parts)
    return CudaPool(group, 1, DEVICE)


def with_scan(context, kind, shape):
    layer = RecurrenceParams(STATE, *shape, *torch.ones(2, shape[0], device=DEVICE))
    skip = [None] if kind == "mamba" else []
    getattr(context.trace, kind)(X, X, X, layer, *skip, state_pool(shape[0], shape[2] * shape[3]))
    return context


def outcomes(context):
    (record,) = context.selector.records
    return {name: result.outcome for name, result in record.results.items()}


def test_the_convolution_passes_unless_it_leaves_a_state_behind(monkeypatch):
    def check(activation):
        context, layer = new_context(), Conv1dParams(STATE, torch.empty(4, 24), None, activation)
        context.trace.causal_conv1d(X, layer, state_pool(2, 3 * 6, parts=2))
        trials.check_recurrent_layers(context)
        return outcomes(context)

    assert check("silu") == {"triton": "passed"}
    right = conv1d.causal_conv1d
    monkeypatch.setattr(conv1d, "causal_conv1d", lambda *args: right(*args[:-1], args[-1].clone()))
    with pytest.raises(StartupError, match=r"causal_conv1d .*decode with drafts: the error is inf"):
        check("relu")


@full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["mamba", "gated_delta"])
def test_tritons_scans_pass(kind, dtype):
    shape = DELTA if ON_GPU and kind == "gated_delta" else MAMBA
    context = with_scan(new_context(dtype), kind, shape)
    trials.check_recurrent_layers(context)
    trials.choose_gated_delta(context)
    assert outcomes(context)["triton"] == "passed"


@full
@pytest.mark.parametrize("is_transposed", [False, True])
def test_flashinfer_passes_unless_its_state_is_transposed(monkeypatch, is_transposed):
    pytest.importorskip("flashinfer")
    gpu = None if ON_GPU else Gpu("H100", 90, 132)
    context = with_scan(new_context(gpu=gpu), "gated_delta", DELTA)
    if not ON_GPU:
        GdnKernels(monkeypatch, 90, 132)
        monkeypatch.setattr(flashinfer_gdn, "MIN_SPAN_TOKENS", 66)
    elif compute_capability(DEVICE) < 90 or flashinfer_gdn.why_missing(context.capability):
        pytest.skip("needs Hopper or Blackwell, and the CuTe DSL")
    if is_transposed:
        wrapper = flashinfer_gdn.import_module("flashinfer.gdn_prefill")
        right = wrapper.chunk_gated_delta_rule

        def transposed(*args, initial_state, **options):
            return right(*args, initial_state=initial_state.mT.contiguous(), **options)

        monkeypatch.setattr(wrapper, "chunk_gated_delta_rule", transposed)
    trials.choose_gated_delta(context)
    expected = {"flashinfer": "wrong" if is_transposed else "passed", "triton": "passed"}
    assert outcomes(context) == expected


@needs_no_gpu
@pytest.mark.parametrize(
    ("capability", "changes", "outcome"),
    [
        *((chip, {}, "unsupported") for chip in (80, 89)),
        *((chip, {}, "passed") for chip in (90, 100, 120)),
        (90, {"dtype": torch.float32}, "unsupported"),
        (90, {"shape": (2, 1, 128, 64)}, "unsupported"),
        (90, {"tokens": 1}, "unsupported"),
        (90, {"cuda": "12.8"}, "passed"),
        (100, {"cuda": "12.8"}, "unsupported"),
        (90, {"has_kernel": False}, "missing"),
    ],
    ids=str,
)
def test_flashinfer_is_preferred_where_it_has_a_kernel(monkeypatch, capability, changes, outcome):
    pytest.importorskip("flashinfer")
    usual = {"dtype": torch.bfloat16, "shape": DELTA, "tokens": 8192, "cuda": "13.0"}
    given = SimpleNamespace(**usual | {"has_kernel": True} | changes)
    kernels = GdnKernels(monkeypatch, capability, 132)
    monkeypatch.setattr(flashinfer_gdn, "MIN_SPAN_TOKENS", 2)
    monkeypatch.setattr(torch.version, "cuda", given.cuda)
    if not given.has_kernel:
        wrapper = flashinfer_gdn.import_module("flashinfer.gdn_prefill")
        monkeypatch.setattr(wrapper, "chunk_gated_delta_rule_sm90", None)
    gpu = Gpu("a GPU", capability, 132)
    context = new_context(given.dtype, tokens=given.tokens, gpu=gpu, repeats=None)
    chosen = trials.choose_gated_delta(with_scan(context, "gated_delta", given.shape))
    assert outcomes(context)["flashinfer"] == outcome
    assert chosen == {0: flashinfer_gdn.gated_delta if outcome == "passed" else scan.scan}
    assert len(kernels.calls) == (outcome == "passed")  # it has been compiled, even without a trial


KV = KVCacheGroup("kv", FullAttentionSpec(), 3, 2, 24, "bfloat16", 4)
LATENTS = replace(KV, num_heads=1, dtype="uint8", page_size=8, parts=("c",), tokens_per_row=2)


@pytest.mark.parametrize("group", [KV, LATENTS, None], ids=["kv", "latents", "states"])
def test_the_pools_kernels_pass(group):
    context = new_context()
    context.trace.pools[0] = CudaPool(group, 1, DEVICE) if group else state_pool(2, 5)
    pool_trials.check_pools(context)
    assert outcomes(context) == {"triton": "passed"}


def test_a_copy_of_too_many_rows_is_found(monkeypatch):
    context, right = new_context(), CudaPool.copy
    context.trace.pools[0] = CudaPool(KV, 1, DEVICE)
    monkeypatch.setattr(CudaPool, "copy", lambda *args: right(*args[:-1], args[-1] + 1))
    with pytest.raises(StartupError, match=r"kv_pool .*copy: the error is inf"):
        pool_trials.check_pools(context)


@pytest.mark.parametrize("group", [pytest.param(KV, marks=full), LATENTS], ids=["pages", "rows"])
def test_the_swap_in_passes_unless_it_loses_the_new_row(monkeypatch, group):
    def check(top_k):
        context, is_exact = new_context(), group is LATENTS
        config = HiSparseConfig(1, is_exact, 1 if is_exact else 4, top_k, 2 * top_k, 2, 64)
        context.trace.hisparse_pool = CudaHiSparsePool(group, 1, DEVICE, config, 2, context.dtype)
        hisparse_trials.check_swap_in(context)
        return outcomes(context)

    assert check(2048 if ON_GPU else 4) == {"triton": "passed"}
    right = hisparse_trials.swap_in
    monkeypatch.setattr(hisparse_trials, "swap_in", lambda *args: right(*args, write=False))
    with pytest.raises(StartupError, match="No kernel is correct for hisparse_swap_in"):
        check(2)
