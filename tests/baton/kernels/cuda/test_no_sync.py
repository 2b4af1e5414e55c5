"""Checks that a step neither waits for the GPU nor mixes devices. `meta` stands in for a GPU."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

pytest.importorskip("triton")
pytest.importorskip("flashinfer")

from baton.kernels.cuda import quantized_matmul
from baton.kernels.cuda.attention import metadata
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.moe.layer import fused_moe
from baton.kernels.cuda.ops import CudaOps
from baton.kernels.cuda.sampling import sample
from baton.kernels.interface import ExpertWeights
from baton.kernels.params import MoERouting
from baton.kernels.streams import DeviceStream
from baton.runner.request_states import InputSpan, plan_from_spans
from baton.scheduler.plan import Drafts, PageCopy
from baton_proto.v1.worker_pb2 import Sampling
from tests.support.cuda import (
    FOR_FLASHINFER,
    Traffic,
    idle_spans,
    random_executor,
    replay_in_python,
    skip_launches,
)
from tests.support.families import FAMILIES
from tests.support.flashinfer_attention import FlashInferKernels
from tests.support.quantized import LAYOUTS, random_quantized

META = torch.device("meta")
EVERY_OPTION = Sampling(
    temperature=1, top_k=5, top_p=0.9, presence_penalty=1, logit_bias={3: 1}, top_logprobs=2
)


def plan(rows, sampling):
    tokens, pages = np.zeros(40, np.int32), [np.arange(3, dtype=np.int32)]
    spans = [InputSpan(i, 40 - rows, 40, tokens, True, 30, pages, sampling) for i in range(5)]
    return plan_from_spans(spans, page_copies=[PageCopy(0, 0, 1, 3)])


@pytest.mark.parametrize("attention", ["triton", "flashinfer"])
@pytest.mark.parametrize("cascade", [False, True])
def test_a_launch_only_queues_work(monkeypatch, attention, cascade):
    launches = skip_launches(monkeypatch)
    pinned = FlashInferKernels(monkeypatch).pinned
    replay_in_python(monkeypatch)
    if cascade:
        monkeypatch.setattr(metadata, "CASCADE_MIN_PREFIX_TOKENS", 1)
        monkeypatch.setattr(metadata, "CASCADE_MIN_SAVED_TOKENS", 1)
    backend = CudaBackend(META, torch.bfloat16, attention=attention)
    executor = random_executor(backend, sample, spans=8, head_dim=128)

    launches.clear()
    with Traffic(pinned) as traffic:
        decoded = executor.launch(plan(1, Sampling(temperature=1, top_k=5, top_p=0.9)))
        assert (traffic.downloads, launches.count("_sample")) == (1, 1)
        assert ("_merge" in launches) == (cascade or attention == "triton")
        executor.launch(plan(1, EVERY_OPTION))
        prefilled = executor.launch(plan(7, EVERY_OPTION))
    assert len(decoded().tokens) == len(prefilled().logprobs) == 5


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"llama", "qwen2", "qwen3"}))
def test_a_launch_of_any_family_only_queues_work(monkeypatch, family):
    launches = skip_launches(monkeypatch)
    pinned = FlashInferKernels(monkeypatch).pinned
    replay_in_python(monkeypatch)
    backend = CudaBackend(META, torch.bfloat16)
    shape = FAMILIES[family] | FOR_FLASHINFER.get(family, {})
    executor = random_executor(backend, sample, spans=8, model_type=family, **shape)
    assert ("FlashInfer 0" in backend.description) == (family in FOR_FLASHINFER)

    launches.clear()
    with Traffic(pinned) as traffic:
        for rows in (1, 7):
            executor.launch(plan_from_spans(idle_spans(executor, 5, 40 - rows, 40)))
    assert (traffic.downloads, launches.count("_sample")) == (2, 2)


@pytest.mark.parametrize("attention", ["triton", "flashinfer"])
def test_a_draft_pass_is_queued_before_the_host_waits_for_the_last(monkeypatch, attention):
    events = skip_launches(monkeypatch)
    pinned = FlashInferKernels(monkeypatch).pinned
    replay_in_python(monkeypatch, lambda: events.append("replay"))
    monkeypatch.setattr(DeviceStream, "record_for_host", lambda _: lambda: events.append("wait"))
    backend = CudaBackend(META, torch.bfloat16, attention=attention)
    executor = random_executor(backend, sample, spans=8, head_dim=128, drafts=True)
    spans = [
        replace(span, sampling=EVERY_OPTION, is_first=True, drafts=Drafts(count))
        for span, count in zip(idle_spans(executor, 2, 39, 40), (3, 2), strict=True)
    ]
    for span in spans:
        span.tokens = np.zeros(48, np.int32)

    events.clear()
    with Traffic(pinned):
        read_result = executor.launch(plan_from_spans(spans))
    run = ["replay", "_scan_tiles", "_sample"]
    assert events == [*run, *run, "wait", *run, "wait", "wait", *run, "wait"]
    assert read_result().draft_counts == [(3, 3), (2, 2)]  # every download gives zeros


@pytest.mark.parametrize("name", LAYOUTS)
def test_quantized_weights_only_queue_work(monkeypatch, name):
    launches, backend = (
        skip_launches(monkeypatch),
        CudaBackend(META, torch.bfloat16, attention="triton"),
    )
    matrix, _ = random_quantized(LAYOUTS[name], 256, 256)
    dense, gated = backend.pack(matrix), backend.pack_gated(matrix, matrix)
    experts = backend.pack_experts(2, [ExpertWeights(matrix, matrix, matrix)] * 2)
    for count in (1, quantized_matmul.MAX_FUSED_ROWS + 1):
        tokens = torch.empty(count, dtype=torch.int32, device=META)
        ops = CudaOps(tokens, None, {}, None, None, backend.dtype, None)
        with Traffic([]) as traffic:
            x = ops.gate_up_glu(ops.embed(dense), gated)
            logits = ops.linear_float32(ops.linear(x, dense, residual=x), dense)
            fused_moe(x, logits[:, :2], tokens, MoERouting(2, 1), experts)
        assert not traffic.downloads
    assert {"_matmul", "_dequantize", "_grouped_matmul"} <= set(launches)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(2), "mixes devices"),
        (lambda x: x.cpu(), "waits"),
        (lambda x: x.copy_(torch.ones(2)), "waits"),
        (lambda x: x.copy_(torch.ones(2), non_blocking=True), "not pinned"),
        (lambda x: x.sum().item(), "meta"),
    ],
)
def test_the_sync_detector_catches_each_kind_of_fault(fault, message):
    with Traffic([]), pytest.raises((AssertionError, RuntimeError), match=message):
        fault(torch.ones(2, device="meta"))
