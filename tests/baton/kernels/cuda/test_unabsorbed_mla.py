"""Checks dense MLA's unabsorbed form: its chunks, its choice of spans, its trial and its steps."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.cache.quantization import KVCodec
from baton.kernels.cuda.attention import flashinfer_backend, unabsorbed_mla
from baton.kernels.cuda.attention.latent_cases import ScratchSource, SourceShape, TrialSpans
from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.attention.ragged_prefill import FlashAttentionPrefill
from baton.kernels.cuda.attention.unabsorbed_mla import MLADims, UnabsorbedMLA, UnabsorbedStep
from baton.kernels.cuda.attention.unabsorbed_trial import UnabsorbedTrial
from baton.kernels.cuda.linear import CudaLinearWeight
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.cuda.trials.trial import Noise
from baton.kernels.interface import BatchLimits, ForwardBatch, MLAParams
from tests.support.cuda import DEVICE, ON_GPU, Traffic, load_cuda
from tests.support.families import family_checkpoint
from tests.support.mla_libraries import RaggedKernels
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, random_tokens, step

V3 = MLADims(num_heads=16, kv_lora_rank=512, rope_dim=64, nope_dim=128, value_dim=128)
META = torch.device("meta")
without_gpu = pytest.mark.skipif(ON_GPU, reason="it needs the stand-ins of the kernels")


@pytest.fixture
def ragged(monkeypatch, tmp_path, flashinfer):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return None if ON_GPU else RaggedKernels(monkeypatch)


class RecordedPlans:
    def __init__(self, layer):
        self.max_spans, self.indices = layer.max_num_spans, []

    def plan(self, index, qo_indptr, kv_indptr, *, causal):
        assert len(qo_indptr) - 1 <= self.max_spans[index]
        self.indices.append(index)
        return causal


def planner_for(create=RecordedPlans, device=META):
    return UnabsorbedMLA(create, V3, 0.1, BatchLimits(8192, 64, 2**17), torch.bfloat16, device)


def metadata_for(spans):
    """Each span is (query length, prefix length)."""
    query_lens, prefix_lens = np.array(spans, np.int32).T
    starts = np.cumsum([0, *query_lens], dtype=np.int32)
    table = np.arange(len(spans), dtype=np.int32)[:, None]
    return AttentionMetadata(starts, query_lens + prefix_lens, table, 2**18)


def test_a_span_is_unabsorbed_if_it_pays_for_expanding_its_prefix():
    assert [replace(V3, num_heads=heads).min_query_len for heads in (128, 16)] == [256, 492]
    spans = [(1, 0), (2, 0), (1, 9000), (255, 9000), (256, 9000), (300, 20_000)]
    query_lens, prefix_lens = np.array(spans, np.int32).T
    chosen, saved = replace(V3, num_heads=128).choose_spans(query_lens, prefix_lens)
    assert chosen.tolist() == [5, 4, 1]
    pairs = 300 * 20_150 + 256 * 9128 + 2
    assert saved == 2 * 128 * (pairs * (1088 - 320) - 29_000 * 1.5 * 512 * 256)


@pytest.mark.parametrize(
    ("spans", "is_unabsorbed", "prefers_eager"),
    [
        ([(1, 100_000)] * 8, False, False),
        ([(200, 100_000)], False, False),
        ([(300, 0), (300, 500)], False, False),
        ([(2048, 0)], True, False),
        ([(2048, 8192), (1, 50)], True, True),
    ],
)
def test_only_a_large_saving_is_worth_more_launches_or_leaving_the_graph(
    spans, is_unabsorbed, prefers_eager
):
    planner, metadata = planner_for(device=torch.device("cpu")), metadata_for(spans)
    starts, ids = metadata.query_start_loc, torch.zeros(metadata.num_tokens)
    batch = ForwardBatch(ids, starts, metadata.seq_lens, [], starts[1:] - 1)
    assert (planner.plan(metadata) is not None) == is_unabsorbed
    assert planner.prefers_eager(batch) == prefers_eager


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_each_context_once_within_the_memory_and_the_plans_reserved(seed):
    random = np.random.default_rng(seed)
    count = int(random.choice([1, 3, 16]))
    spans = [(8192 // count, int(random.choice([0, 1, 1, 1]) * random.integers(120_000)))]
    spans += [(8192 // count, int(random.integers(120_000))) for _ in range(count - 1)]
    planner = planner_for(device=torch.device("cpu"))
    planned = planner.plan(metadata_for(spans))
    pieces, ends = planned.pieces.view(-1, 4).tolist(), [sum(span) for span in spans]
    for index, chunk in enumerate(planned.chunks):
        assert chunk.attend == (index == 0)  # only the first is causal
        assert chunk.piece_lens.sum() * 16 * 320 * 2 <= unabsorbed_mla.CHUNK_BYTES
        for span, first, _, length in pieces[chunk.first_piece :][: len(chunk.piece_lens)]:
            assert first + length == ends[span]
            assert length >= (1 if index else spans[span][0])
            ends[span] = first
    assert ends == [0] * count
    assert planner._prefill.indices == list(range(len(planner._prefill.indices)))


@without_gpu
@pytest.mark.gpu
def test_expanded_heads_undo_the_scale_of_a_checkpoints_fp8_cache():
    batch, noise, span = TrialSpans([(3, 7)], DEVICE), Noise(DEVICE), np.zeros(1, np.int32)
    shape = SourceShape(48, 4, KVCodec.for_head("fp8_e4m3", 48, 32))
    scratch, dims = ScratchSource(shape, batch, torch.float32), MLADims(2, 32, 16, 8, 8)
    planner = UnabsorbedMLA(RecordedPlans, dims, 0.1, BatchLimits(8, 1, 8), torch.float32, DEVICE)
    step = planner.plan_spans(scratch.attention_metadata(), span)
    w_uk, w_uv = noise(2, 32, 8), noise(2, 8, 32)
    layer = MLAParams(None, CudaLinearWeight(w_uk, None), CudaLinearWeight(w_uv, None), 0.3)
    keys, values = step.expand(step.chunks[0], layer, scratch.source.paged)
    latents, rope_keys = (0.3 * scratch.keys(2).float()).split([32, 16], dim=1)
    torch.testing.assert_close(keys[:, 1], torch.cat([latents @ w_uk[1], rope_keys], dim=1))
    torch.testing.assert_close(values[:, 1], latents @ w_uv[1].T)


@pytest.mark.full
def test_a_long_prefix_takes_three_plans_and_none_waits_for_the_gpu(ragged, flashinfer):
    planner = planner_for(partial(FlashAttentionPrefill, backend="fa3"))
    with Traffic(flashinfer.pinned):
        planned = planner.plan(metadata_for([(1, 70), (4096, 120_000)]))
    assert len(planned.chunks) == 5
    assert [(keys, causal) for _, _, keys, causal in ragged.plans] == [
        ([0, 26_214], True),
        ([0, 26_214], False),
        ([0, 19_240], False),
    ]
    assert planned.absorbed_metadata.seq_lens.tolist() == [71]


def trial_record(capability, *, heads=1, kv=None, dtype=torch.bfloat16, setting="auto", **options):
    gpu = None if ON_GPU else Gpu("some GPU", capability, 132)
    selector = KernelSelector(DEVICE, gpu=gpu, **options)
    limits = BatchLimits(2048, 8, 2**17)
    context = TrialContext(selector, None, limits, dtype, attention_backend=setting)
    shape = SourceShape(576, 16, kv and KVCodec.for_head(kv, 576, 512))
    dims = MLADims(heads, 512, 64, 128, 128)
    context.choose(UnabsorbedTrial(context, dims, 0.1, shape, None).trial)
    (record,) = selector.records
    return record


@without_gpu
def test_each_gpu_prefers_the_kernel_that_is_built_for_it(ragged):
    found = {chip: trial_record(chip).winner for chip in (80, 89, 90, 100, 120)}
    expected = dict.fromkeys((80, 89, 120), "fa2") | {90: "fa3", 100: "cutlass"}
    assert found == {chip: f"flashinfer.{name}" for chip, name in expected.items()}
    assert trial_record(90, excluded=["flashinfer"]).winner == "absorbed"
    assert trial_record(90, setting="triton").winner == "absorbed"


@without_gpu
def test_without_nvcc_only_fa2_is_missing(ragged, monkeypatch):
    monkeypatch.setattr(flashinfer_backend, "has_nvcc", lambda: False)
    assert trial_record(80).results["flashinfer.fa2"].outcome == "missing"
    assert trial_record(90).winner == "flashinfer.fa3"


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("capability", "kv", "dtype"),
    [
        (90, None, torch.bfloat16),
        (100, "fp8_e4m3", torch.bfloat16),
        (80, "turboquant", torch.float16),
        (90, "fp4_e2m1", torch.bfloat16),
    ],
)
def test_both_forms_pass_the_trial(ragged, capability, kv, dtype):
    for heads in (16, 128) if ON_GPU else (2,):
        record = trial_record(capability, heads=heads, kv=kv, dtype=dtype, repeats=1)
        outcomes = sorted(each.outcome for each in record.results.values())
        assert outcomes == ["passed"] * 2 + ["unsupported"] * 2, record.results


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("attention", ["auto", "triton"])
def test_a_model_answers_alike_with_unabsorbed_prompts_beside_absorbed_spans(
    ragged, graphs, monkeypatch, tmp_path, attention
):
    """Chunks are made tiny, and spans gain from 8 tokens on. The absorbed kernel is `attention`."""
    monkeypatch.setattr(unabsorbed_mla, "CHUNK_BYTES", 0)
    monkeypatch.setattr(unabsorbed_mla, "_EXPANSION_WEIGHT", 1.5 / 32)
    monkeypatch.setattr(unabsorbed_mla, "_FILLING_QUERIES", 0)
    monkeypatch.setattr(unabsorbed_mla, "MIN_SAVED_FLOPS", 0)
    monkeypatch.setattr(unabsorbed_mla, "MIN_SAVED_FLOPS_OVER_GRAPH", 1)
    real_trial, real_attend, steps = UnabsorbedTrial.trial.fget, UnabsorbedStep.attend, set()

    def only_unabsorbed(self):
        context = replace(self.context, attention_backend="auto")
        if not ON_GPU:
            context = replace(context, selector=KernelSelector(DEVICE, gpu=Gpu("H100", 90, 132)))
        trial = real_trial(replace(self, context=context))
        return replace(trial, candidates=trial.candidates[:-1])

    def attend(self, *arguments):
        steps.add((len(self.chunks), len(self.absorbed_indices)))
        return real_attend(self, *arguments)

    monkeypatch.setattr(UnabsorbedTrial, "trial", property(only_unabsorbed))
    shape = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    shape |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
    folder = family_checkpoint(tmp_path / "model", "deepseek_v3", **shape)
    settings = {"dtype": "float16", "max_running_requests": 4, "chunked_prefill_size": 16}
    loaded = load_cuda(folder, **settings, attention_backend=attention)
    monkeypatch.setattr(UnabsorbedStep, "attend", attend)
    requests = [
        ManualRequest(loaded, random_tokens(length, seed=i), i, temperature=1, seed=i)
        for i, length in enumerate([3, 41, 6])
    ]
    short, long, late = requests
    step(loaded, {short: short.span(3), long: long.span(13)})
    step(loaded, {short: short.span(pending=True), long: long.span(12), late: late.span(3)})
    step(loaded, {long: long.span(12), late: late.span(3)})
    step(loaded, {long: long.span(4), late: late.span(pending=True)})  # this one takes a graph
    assert steps == {(1, 0), (2, 1), (2, 3)}
    oracle = Oracle(folder)
    for request in requests:
        rows = oracle.logprobs(request.prompt, request.output)
        expected = rows[range(len(rows)), request.output]
        # The other tests allow bfloat16 0.2, and float16 has three more bits.
        np.testing.assert_allclose(request.logprobs, expected, atol=0.2 / 8, rtol=0)
