"""Checks the indexer's quantized keys, and the trials of the indexer and the cache's writes."""

import ast
import inspect
import json
import sys
from collections import defaultdict
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.cache.host.copies import HostCopy, HostCopyPlan
from baton.cache.host.pool import HostPool
from baton.cache.indexer_format import IndexerCodec
from baton.cache.quantization import KVCodec
from baton.cache.spec import FullAttentionSpec, OpenBlockSpec
from baton.kernels.cuda.attention import compressor, indexer, indexer_trial, mqa_logits, topk
from baton.kernels.cuda.attention.indexer import IndexerKernels, TritonScores
from baton.kernels.cuda.attention.indexer_trial import choose_indexers, selection_error
from baton.kernels.cuda.kv_cache import write_trials
from baton.kernels.cuda.kv_cache.host_memory import CudaHostCopier
from baton.kernels.cuda.kv_cache.indexer_keys import quantize_queries
from baton.kernels.cuda.kv_cache.pool import CudaPool
from baton.kernels.cuda.kv_cache.pool_trials import check_pools
from baton.kernels.cuda.kv_cache.scratch import PaddedBatch
from baton.kernels.cuda.kv_cache.write import write_cache
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.cuda.trials.trial import why_not_importable
from baton.kernels.host_copier import host_pool_tensors
from baton.kernels.interface import BatchLimits
from baton.kernels.params import CacheLayer, CompressorParams, IndexerParams, NormParams, RopeParams
from baton.kernels.reference.indexer_quantization import quantize_keys
from baton_common.errors import StartupError
from tests.support.compiler import compile_launches, find_defects, run_as_script, spilled_bytes
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.indexer import CODECS, awkward_keys
from tests.support.latent import latent_group
from tests.support.mqa_logits import DeepGemmLogits, stand_in_for_flashinfer_logits

pytestmark = pytest.mark.gpu
full = pytest.mark.full
without_gpu = pytest.mark.skipif(ON_GPU, reason="it pretends to have other GPUs")


@pytest.fixture(autouse=True)
def own_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    why_not_importable.cache_clear()


def key_group(kind, width=32, stride=1):
    if kind in ("fp8", "fp4"):
        plain = latent_group(FullAttentionSpec(), width, "float32", 64 * stride, stride)
        return plain.quantized(IndexerCodec(kind, width))
    return latent_group(FullAttentionSpec(), width, kind, 16 * stride, stride)


def context_for(calls, capability=80, *, length=150, dtype=torch.bfloat16, tries=True, graphs=8):
    """Returns a context in which all kernels take equally long, unless there is a real GPU."""
    pretended = {"gpu": Gpu("test", capability, 4), "timer": lambda work: work() or 1e-3}
    options = {} if ON_GPU else pretended | {"repeats": int(tries)}
    trace = SimpleNamespace(calls=defaultdict(list, calls))
    limits = BatchLimits(64, 8, length)
    return TrialContext(KernelSelector(DEVICE, **options), trace, limits, dtype, None, graphs)


def indexer_calls(group, heads=3, top_k=5):
    layer = IndexerParams(CacheLayer(0, 0), heads, top_k)
    return {"indexer_topk": [SimpleNamespace(layer=layer, pool=SimpleNamespace(group=group))]}


def compressor_of(group, device=DEVICE):
    """Returns a compressor into `group`, which overlaps blocks of 4, and its source's group."""
    size, width, overlap = group.tokens_per_row, group.num_features, group.tokens_per_row == 4
    gates, zeros = width * (1 + overlap), lambda *shape: torch.zeros(shape, device=device)
    rope = RopeParams(zeros(1, width // 2), width, width // 2, interleaved=True)
    layers = CacheLayer(0, 0), CacheLayer(1, 0)
    layer = CompressorParams(
        *layers, overlap, zeros(size, gates), NormParams(zeros(width), 1e-6), rope
    )
    return layer, latent_group(OpenBlockSpec(size, overlap), 2 * gates, "bfloat16", 16)


def write_calls(group):
    target = SimpleNamespace(group=group)
    if group.tokens_per_row == 1:
        return {"write_cache": [SimpleNamespace(pool=target)]}
    layer, source = compressor_of(group)
    call = SimpleNamespace(layer=layer, source=SimpleNamespace(group=source), target=target)
    return {"compress_kv": [call]}


def outcomes(context):
    records = context.selector.records
    return [{name: each.outcome for name, each in record.results.items()} for record in records]


@pytest.mark.parametrize("codec", CODECS, ids=str)
def test_keys_and_queries_get_the_bytes_of_the_reference(codec):
    x, batch = awkward_keys(12, codec.num_features), PaddedBatch([(10, 70)], 70, DEVICE)
    keys, expected = batch.create_layer(key_group(codec.name, x.shape[1])), quantize_keys(x, codec)
    write_cache(x.to(DEVICE, torch.bfloat16), batch.tokens, keys.paged)
    rows = keys.read_all().cpu().view(2, 64, -1)[keys.block_table[0]].flatten(0, 1)
    assert torch.equal(rows[60:70], expected[:10])
    assert (rows[:60] == 255).all()
    assert (rows[70:] == 255).all()

    weights = torch.full((4, 3), 3.0, device=DEVICE)
    queries = quantize_queries(x.view(4, -1).to(DEVICE), weights, codec)
    assert torch.equal(queries.values.flatten(0, 1).cpu(), expected[:, :-4])
    scales = queries.scale_words if codec.is_fp4 else queries.weights / 3
    assert torch.equal(scales.view(12, 1).view(torch.uint8).cpu(), expected[:, -4:])


def test_a_pool_of_quantized_keys_passes_its_trial():
    context = context_for({})
    context.trace.pools = {0: SimpleNamespace(group=key_group("fp4"))}
    context.trace.hisparse_pool = None
    check_pools(context)
    assert outcomes(context) == [{"triton": "passed"}]


def test_pages_keep_their_scales_last_through_copies_and_the_host_tier():
    group = replace(key_group("fp4"), num_layers=2)
    pool, host, pages = CudaPool(group, 4, DEVICE), HostPool([group], [1]), np.int32([0, 1, 2, 3])
    rows = torch.randint(1, 256, (1, 2, 1, 64, 20), dtype=torch.uint8).to(DEVICE)
    pool.scatter(pages, range(64), rows)
    codes, scales = rows[0, 1, 0].split([16, 4], dim=1)
    assert torch.equal(pool.layers[1][0].flatten(), torch.cat([codes.flatten(), scales.flatten()]))

    pool.copy(0, 1, 5)
    copier, first = CudaHostCopier([pool], host, [range(1)]), pages[:1]
    store = HostCopy(group=0, device_pages=first, host_pages=first, num_rows=9, is_load=False)
    copier.begin(HostCopyPlan(stores=[store]), by_layer=False)()
    load = replace(store, device_pages=pages[2:3], num_rows=7, is_load=True)
    copier.begin(HostCopyPlan(loads=[load]), by_layer=False)()
    assert torch.equal(host_pool_tensors(host)[0][0, ..., :9, :], rows[..., :9, :].cpu())
    found = rows.new_empty(1, 2, 1, 256, 20)
    pool.gather(pages, range(256), found)
    expected = torch.zeros_like(found)
    for start, count in (0, 64), (64, 5), (128, 7):
        expected[..., start : start + count, :] = rows[..., :count, :]
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("kind", "width", "stride", "capability"),
    [
        ("fp4", 64, 4, 80),
        pytest.param("fp8", 32, 1, 89, marks=full),
        pytest.param("bfloat16", 24, 1, 80, marks=full),
        pytest.param("float32", 16, 4, 80, marks=full),
        pytest.param("fp4", 128, 1, 80, marks=full),
    ],
)
def test_the_triton_kernels_pass_their_trials(kind, width, stride, capability):
    dtype = torch.float32 if kind == "float32" else torch.bfloat16
    calls = indexer_calls(key_group(kind, width, stride))
    context = context_for(calls, capability, length=140 * stride, dtype=dtype)
    choose_indexers(context)
    for results in outcomes(context):
        assert results["triton"] == "passed"
        assert ON_GPU or results.get("triton.fp8", "passed") == "passed"


@full
@pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")
@pytest.mark.parametrize("kind", ["bfloat16", "fp8", "fp4"])
@pytest.mark.parametrize(
    ("heads", "top_k", "stride", "length"),
    [(64, 512, 4, 2**20), (64, 2048, 1, 163_840), (32, 2048, 1, 202_752)],
    ids=["V4", "V3.2", "GLM-5"],
)
def test_every_candidate_is_right_at_a_real_shape(kind, heads, top_k, stride, length):
    group = key_group(kind, 128, stride)
    context = context_for(indexer_calls(group, heads, top_k) | write_calls(group), length=length)
    choose_indexers(context)
    write_trials.check_cache_writes(context)
    for results in outcomes(context):
        assert set(results.values()) <= {"passed", "unsupported", "missing"}, results


@without_gpu
@pytest.mark.parametrize(
    ("library", "capability", "kind"),
    [
        ("deep_gemm", 90, "fp8"),
        pytest.param("deep_gemm", 120, "fp4", marks=full),
        pytest.param("flashinfer", 100, "fp8", marks=full),
        pytest.param("flashinfer", 100, "fp4", marks=full),
    ],
)
def test_a_library_gets_arguments_from_which_the_right_rows_follow(
    monkeypatch, library, capability, kind
):
    if library == "flashinfer":
        pytest.importorskip("flashinfer")
    (DeepGemmLogits if library == "deep_gemm" else stand_in_for_flashinfer_logits)(monkeypatch)
    context, group = context_for({}, capability, length=300), key_group(kind, 128)
    layer = IndexerParams(CacheLayer(0, 0), 64 if kind == "fp4" else 32, 5)
    trial = indexer_trial._trial(context, layer, group, is_decode=True)
    (candidate,) = (each for each in trial.candidates if each.name == library)
    assert (candidate.why_unsupported, candidate.why_missing) == (None, None)
    (case,) = trial.cases(candidate.kernel)
    assert case.error(case.run()) <= 1


@full
@pytest.mark.skipif(not find_spec("deep_gemm"), reason="it needs the extra deep-gemm")
def test_the_stand_in_has_the_parameters_of_deep_gemm():
    source = ast.parse(Path(find_spec("deep_gemm").origin).read_text())
    real = {node.name: node.args for node in ast.walk(source) if isinstance(node, ast.FunctionDef)}
    for name in ("get_paged_mqa_logits_metadata", "fp8_fp4_paged_mqa_logits"):
        _, *ours = inspect.signature(getattr(DeepGemmLogits, name)).parameters
        theirs = [each.arg for each in real[name].args]
        assert theirs[: len(ours)] == ours
        assert len(theirs) - len(real[name].defaults) <= len(ours)


@without_gpu
@pytest.mark.parametrize(
    ("kind", "heads", "graphs", "winners"),
    [
        ("fp8", 64, 8, ["triton", "triton.fp8", "deep_gemm", "flashinfer", "deep_gemm"]),
        ("fp8", 64, 0, ["triton", *["triton.fp8"] * 4]),
        ("fp4", 64, 8, ["triton", "triton", "triton", "flashinfer", "deep_gemm"]),
        ("fp4", 32, 8, ["triton", "triton", "triton", "triton", "deep_gemm"]),
        ("bfloat16", 64, 8, ["triton"] * 5),
    ],
)
def test_each_gpu_prefers_its_kernel_for_decode(monkeypatch, kind, heads, graphs, winners):
    monkeypatch.setattr(indexer_trial, "why_not_importable", lambda *library: None)
    for capability, winner in zip([80, 89, 90, 100, 120], winners, strict=True):
        calls = indexer_calls(key_group(kind, 128), heads)
        context = context_for(calls, capability, tries=False, graphs=graphs)
        choose_indexers(context)
        decode, prefill = context.selector.records
        assert decode.winner == winner
        assert prefill.winner.startswith("triton")


def test_a_library_runs_only_in_decode_graphs():
    kernels = IndexerKernels(decode=mqa_logits.PagedMqaScores(mqa_logits.deep_gemm_logits))
    decode, prompt = (PaddedBatch([(count, 9)], 9, DEVICE).tokens for count in (1, 2))
    assert kernels.for_step(decode) is kernels.decode
    assert kernels.for_step(replace(decode, in_graph=False)) is kernels.prefill
    assert kernels.for_step(prompt) is kernels.prefill


@pytest.mark.parametrize(
    ("selected", "is_right"),
    [
        ([1, 2], True),
        ([1, 3], True),
        ([0, 1], False),
        ([2, 1], False),
        ([1, 1], False),
        ([1, 5], False),
    ],
)
def test_a_selection_may_differ_only_at_a_near_tie(selected, is_right):
    scores = torch.tensor([3.9, 8, 4, 3.999, -1])
    assert (selection_error(torch.tensor(selected), scores, 2) <= 1) == is_right
    assert (selection_error(torch.tensor(selected), 0 * scores, 2) <= 1) == (selected == [0, 1])


@full
def test_a_kernel_that_ignores_the_scales_of_queries_stops_the_start(monkeypatch):
    def wrong(q, weights, codec):
        return replace(quantize_queries(q, weights, codec), weights=weights.float())

    monkeypatch.setattr(indexer, "quantize_queries", wrong)
    with pytest.raises(StartupError, match="No kernel is correct for indexer_topk"):
        choose_indexers(context_for(indexer_calls(key_group("fp8"), heads=16, top_k=9)))


def kv_group(name, stride):
    return key_group("bfloat16", 32, stride).quantized(KVCodec.for_head(name, 32))


@pytest.mark.parametrize(
    "group",
    [
        key_group("bfloat16", 40),
        key_group("fp4", 64, 4),
        *[
            pytest.param(group, marks=full)
            for group in (
                *(key_group(kind, 128, stride) for kind in ("fp8", "fp4") for stride in (1, 4)),
                *(key_group("bfloat16", 32, stride) for stride in (4, 128)),
                *(
                    kv_group(name, stride)
                    for name in ("fp8_e4m3", "turboquant")
                    for stride in (1, 4)
                ),
                *(kv_group(name, 1) for name in ("fp8_e5m2", "fp4_e2m1")),
            )
        ],
    ],
    ids=lambda group: f"{group.codec_id or group.dtype}-{group.tokens_per_row}",
)
def test_the_writes_pass_their_trials(group):
    write_trials.check_cache_writes(context := context_for(write_calls(group)))
    assert outcomes(context) == [{"triton": "passed"}]


@pytest.mark.parametrize("defect", ["writes padding", "scales"])
def test_a_wrong_write_stops_the_start(monkeypatch, defect):
    def wrong(x, tokens, target):
        if defect == "writes padding":
            tokens = replace(tokens, span_indices=tokens.span_indices.clamp(max=3))
            tokens = replace(tokens, positions=tokens.positions.abs())
        write_cache(x * 1.2 if defect == "scales" else x, tokens, target)

    monkeypatch.setattr(write_trials, "write_cache", wrong)
    with pytest.raises(StartupError, match="No kernel is correct for write_cache"):
        write_trials.check_cache_writes(context_for(write_calls(key_group("fp8"))))


@full
@pytest.mark.parametrize("chip", [80, 89, 90, 100, 120])
def test_the_kernels_compile_without_defects_or_spills(chip):
    found = run_as_script(__file__, chip)
    assert not found["defects"]
    # On Blackwell, the top-k of 2,048 still spills about 48 bytes, and on sm_120 a scan spills 8.
    allowed = {"_select_topk": 64, "_score": 8 * (chip == 120)} if chip >= 100 else {}
    assert not [(name, size) for name, size in found["spills"] if size > allowed.get(name, 0)]
    assert not found["late"]


def compile_all(chip):
    """Compiles the kernels at the shapes of DeepSeek V4 and GLM-5."""
    compiled, meta = compile_launches(pytest.MonkeyPatch(), chip), torch.device("meta")
    library = mqa_logits.PagedMqaScores(
        lambda inputs: inputs.weights.new_empty(len(inputs.weights), inputs.max_keys)
    )

    def step(kind, heads, top_k, stride, limit, spans):
        group, batch = key_group(kind, 128, stride), PaddedBatch(spans, limit, meta)
        keys, layer = batch.create_layer(group).paged, IndexerParams(CacheLayer(0, 0), heads, top_k)
        q, weights, x = (
            torch.empty(batch.num_tokens, width, dtype=torch.bfloat16, device=meta)
            for width in (heads * 128, heads, 128)
        )
        if stride == 1:
            write_cache(x, batch.tokens, keys)
        else:
            params, source = compressor_of(group, meta)
            compressor.compress_kv(batch.tokens, params, batch.create_layer(source).paged, keys)
        workspace = torch.empty(21 * topk.words_per_row(limit // stride), device=meta)
        is_decode = batch.tokens.max_query_len == 1
        kernels = [TritonScores(is_decode), *[library] * (is_decode and kind != "bfloat16")]
        for each in kernels + [TritonScores(is_decode, True)] * (kind == "fp8" and chip >= 89):
            both = IndexerKernels(each, each)
            indexer.indexer_topk(q, weights, batch.tokens, layer, keys, limit, workspace, both)

    shapes = (64, 512, 4, 2**20), (32, 2048, 1, 202_752)
    for kind in ("bfloat16", "fp8", "fp4"):
        for shape in shapes:
            for spans in [(1, 9)], [(14, 5000)]:
                step(kind, *shape, spans)
    warm = set(compiled)
    for spans in [(1, 99)] * 41, [(62, 99), (1, 1)]:
        step("fp4", *shapes[0], spans)
    binaries = compiled.values()
    return {
        "defects": find_defects(binaries),
        "spills": [(each.name, spilled_bytes(each)) for each in binaries],
        "late": [each.name for key, each in compiled.items() if key not in warm],
    }


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]))))
