"""Checks the whole CUDA backend, through the `ModelRunner`, against transformers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.engine.executor import StagingExtent
from baton.kernels.cuda import graph_shapes
from baton.kernels.cuda.attention import metadata
from baton.kernels.cuda.compiled import CudaForward
from baton.runner.request_states import plan_from_spans
from baton.scheduler.plan import PageCopy
from baton_common.errors import StartupError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cuda import ON_GPU, load_cuda
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, generate, load_small, random_tokens, step

pytestmark = pytest.mark.gpu
# Rounding to bfloat16 moves these models' logprobs by up to 0.08, and a wrong context by over 2.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint with a head size that FlashInfer supports, QK norms, and biases."""
    shape = {"head_dim": 128, "num_attention_heads": 4, "attention_bias": True}
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", **shape)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(params=["triton", "flashinfer"])
def loaded(request, folder, graphs):
    """The loaded model, with graphs, and with NaN in every row of the pool."""
    dtype = "float32"
    if request.param == "flashinfer":
        dtype = "bfloat16"
        request.getfixturevalue("flashinfer")
    pool = {"max_total_tokens": 512, "page_size": 8}  # trtllm-gen, which reads NaN, needs 16
    loaded = load_cuda(folder, attention_backend=request.param, dtype=dtype, **pool)
    loaded.staging.host[:] = 0xFF
    loaded.staging.upload(0, len(loaded.staging.host))
    loaded.runner.scatter([whole_pool(loaded)])
    return loaded


@pytest.fixture
def replays(monkeypatch):
    """Records the (batch size, is a cascade) of each graph that is replayed."""
    seen, capture = [], CudaForward.capture

    def recording(runner, *arguments):
        capture(runner, *arguments)
        for key, replay in runner._graphs.items():
            runner._graphs[key] = lambda key=key, replay=replay: (seen.append(key[:2]), replay())

    monkeypatch.setattr(CudaForward, "capture", recording)
    return seen


def whole_pool(loaded):
    pages = np.arange(loaded.kv_groups[0].pages_for(loaded.pool_tokens), dtype=np.int32)
    return StagingExtent(0, range(loaded.pool_tokens), pages, 0)


def written_slots(loaded):
    """Returns the slots in which layer 0's key is no longer the initial NaN."""
    loaded.runner.gather([whole_pool(loaded)])
    loaded.staging.download(0, len(loaded.staging.host))
    group = loaded.kv_groups[0]
    row_bytes = group.token_bytes // (group.num_heads * group.num_layers * 2)
    keys = loaded.staging.host[: loaded.pool_tokens * row_bytes].reshape(-1, row_bytes)
    return set(np.flatnonzero((keys != 0xFF).any(axis=1)).tolist())


def assert_close(loaded, oracle, request):
    rows = oracle.logprobs(request.prompt, request.output)
    expected = rows[range(len(rows)), request.output]
    np.testing.assert_allclose(request.logprobs, expected, atol=TOLERANCES[loaded.dtype], rtol=0)


def decode(loaded, requests):
    step(loaded, {request: request.span(pending=True) for request in requests})


def test_prompts_mixed_batches_and_padded_graphs_match(replays, loaded, oracle):
    requests = [
        ManualRequest(
            loaded, random_tokens(length, seed=index), index, temperature=index % 2, seed=index
        )
        for index, length in enumerate([3, 38, 1, 15])
    ]
    step(loaded, {requests[1]: requests[1].span(1)})  # one token, but nothing to sample
    while not all(request.output for request in requests):
        step(loaded, {r: r.span(19, pending=bool(r.output)) for r in requests})
    replays.clear()
    for batch in (requests, requests[:0:-1], requests[1:2], requests[:3]):
        decode(loaded, batch)
    assert replays == [(4, False), (4, False), (1, False), (4, False)]
    for request in requests:
        assert_close(loaded, oracle, request)
    slots = {int(r.pages[at // 8]) * 8 + at % 8 for r in requests for at in range(r.computed)}
    assert written_slots(loaded) == slots


@pytest.mark.parametrize("loaded", ["flashinfer"], indirect=True)
def test_a_batch_that_shares_a_prefix_runs_as_a_cascade(replays, loaded, oracle, monkeypatch):
    monkeypatch.setattr(metadata, "CASCADE_MIN_PREFIX_TOKENS", 32)
    monkeypatch.setattr(metadata, "CASCADE_MIN_SAVED_TOKENS", 96)
    first = generate(loaded, ManualRequest(loaded, random_tokens(37)), 1)
    requests, copies = [first], []
    spare = ManualRequest(loaded, [], req_index=1).pages
    for index in range(1, 5):
        request = ManualRequest(loaded, first.prompt[:35] + random_tokens(index, seed=index))
        request.req_index, request.computed = index, 35
        request.pages = np.concatenate([first.pages[:4], spare[2 * index : 2 * index + 2]])
        copies.append(PageCopy(0, int(first.pages[4]), int(request.pages[4]), num_rows=3))
        requests.append(request)
    replays.clear()
    step(loaded, {request: request.span() for request in requests}, copies)
    for batch in (requests, requests[1:], requests[:3], requests):
        decode(loaded, batch)
    assert replays == [(8, True), (4, True), (4, False), (8, True)]
    for request in requests:
        assert_close(loaded, oracle, request)


def test_steps_may_be_launched_before_the_last_has_run(loaded, oracle):
    """On a GPU the steps queue behind a delay, which exposes a wait or a reused pinned buffer."""
    options = {"temperature": 1, "top_k": 9, "top_p": 0.9, "presence_penalty": 1}
    requests = [
        generate(
            loaded, ManualRequest(loaded, random_tokens(length), index, **options), 2, pending=True
        )
        for index, length in enumerate([6, 21])
    ]

    def launch(batch):
        spans = [request.span(pending=True) for request in batch]
        for request in batch:
            request.output.append(0)  # a pending token is not read from here
        return loaded.runner.launch(plan_from_spans(spans))

    # The first round leaves torch enough pinned memory: allocating more may wait for the device.
    for is_checked in (False, True):
        if ON_GPU:
            torch.cuda._sleep(2 * 10**9)
            delay = torch.cuda.current_stream().record_event()
        batches = [requests[:1], requests[1:]]
        results = [launch(batch) for batch in batches]
        assert not (ON_GPU and is_checked and delay.query()), "a launch waited for the device"
        for (request,), result in zip(batches, results, strict=True):
            request.output[len(request.logprobs)] = result().tokens[0]
            request.logprobs.append(result().logprobs[0].logprob)
    for request in requests:
        assert_close(loaded, oracle, request)


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float32"), ("qwen2", "float16")])
def test_other_families_and_types_match_without_graphs(tmp_path, family, dtype):
    shape = {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 84, "head_dim": 12}
    folder = tiny_checkpoint(tmp_path, family, mlp_bias=True, **shape)
    loaded = load_cuda(folder, dtype=dtype, disable_decode_cuda_graph=True, page_size=5)
    assert "no graphs, Triton attention" in loaded.backend
    request = generate(loaded, ManualRequest(loaded, random_tokens(41)), 3, chunk=30)
    assert_close(loaded, Oracle(folder), request)


def test_kv_arrives_from_the_reference_with_each_call_on_another_thread(folder, oracle):
    def on_new_thread(function, *arguments):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments).result()

    sender, receiver = load_small(folder, page_size=5), on_new_thread(load_cuda, folder)
    source = generate(sender, ManualRequest(sender, random_tokens(23)), 1)
    target = ManualRequest(receiver, source.prompt, req_index=3)
    sums = sender.runner.gather([StagingExtent(0, range(23), source.pages, 0)])
    size = 23 * sender.kv_groups[0].token_bytes
    receiver.staging.host[64 : 64 + size] = sender.staging.host[:size]
    on_new_thread(receiver.staging.upload, 64, size)
    assert (
        on_new_thread(receiver.runner.scatter, [StagingExtent(0, range(23), target.pages, 64)])
        == sums
    )
    assert (
        on_new_thread(receiver.runner.gather, [StagingExtent(0, range(23), target.pages, 2**20)])
        == sums
    )

    target.output, target.logprobs, target.computed = source.output, source.logprobs, 23
    result = on_new_thread(on_new_thread(receiver.runner.launch, plan_from_spans([target.span()])))
    target.output.append(result.tokens[0])
    target.logprobs.append(result.logprobs[0].logprob)
    target.assert_matches(oracle)


def test_triton_takes_over_from_a_missing_flashinfer_and_says_why(
    flashinfer, folder, oracle, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    reason = "FlashInfer cannot be imported"
    settings = {"dtype": "bfloat16", "disable_decode_cuda_graph": True}
    loaded = load_cuda(folder, **settings)
    assert f"Triton attention: {reason}" in loaded.backend
    assert f"a slower path: {reason}" in caplog.text
    assert_close(loaded, oracle, generate(loaded, ManualRequest(loaded, random_tokens(9)), 2))
    with pytest.raises(StartupError, match=f"flashinfer was asked for, but {reason}"):
        load_cuda(folder, attention_backend="flashinfer", **settings)


def test_flashinfer_is_not_tried_on_a_head_size_that_it_lacks(flashinfer, tmp_path):
    with pytest.raises(StartupError, match="head size of 16"):
        load_cuda(tiny_checkpoint(tmp_path), attention_backend="flashinfer", dtype="bfloat16")


def test_graph_sizes_end_at_the_largest_batch():
    assert graph_shapes.decode_sizes(1) == [1]
    assert graph_shapes.decode_sizes(20) == [1, 2, 4, 8, 16, 20]
    assert graph_shapes.decode_sizes(5000)[-2:] == [480, 512]
