"""Checks steps with drafts on the CUDA backend, in graphs and eagerly, against transformers."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

pytest.importorskip("triton")

from baton.kernels.cuda import graph_shapes
from baton.kernels.cuda.attention import metadata
from baton.kernels.cuda.compiled import CudaForward
from baton.runner.request_states import plan_from_spans
from baton.scheduler.plan import Drafts, PageCopy
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cuda import FOR_FLASHINFER, ON_GPU, load_cuda
from tests.support.eagle3 import TorchHead, Variant
from tests.support.families import family_checkpoint
from tests.support.mtp import mtp_checkpoint
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, load_small, random_tokens, step
from tests.support.speculation import perturbed_copy

pytestmark = [pytest.mark.gpu, pytest.mark.full]
SETTINGS = {
    "max_running_requests": 4,
    "speculative_num_draft_tokens": 3,
    "page_size": 8,
    "chunked_prefill_size": 512,
    "max_total_tokens": 2048,
}
NGRAM = SETTINGS | {"speculative_algorithm": "NGRAM"}
# These have full attention, windows, sinks, both recurrences, and each kind of latent attention.
KINDS = [
    *("llama", "gemma3_text", "gpt_oss", "qwen3_5_text", "granitemoehybrid"),
    *("deepseek_v3", "deepseek_v32", "deepseek_v4"),
]
MTP_KINDS = "deepseek_v32", "deepseek_v4", "qwen3_5_moe_text"
# The drafts of the first request cross a page, and also the end of a compressed block.
LENGTHS = [254 if ON_GPU else 30, 3]
with_and_without_graphs = pytest.mark.parametrize(
    "has_graphs", [True, False] if ON_GPU else [True], ids=["graphs", "eager"][: 1 + ON_GPU]
)


@pytest.fixture
def passes(monkeypatch, graphs):
    """Records the graph of each forward pass, which is None for an eager one."""
    seen, call, capture = [], CudaForward.__call__, CudaForward.capture

    def recording_call(forward, batch):
        seen.append(None)
        return call(forward, batch)

    def recording_capture(forward, *arguments):
        capture(forward, *arguments)
        for key, replay in forward._graphs.items():
            forward._graphs[key] = lambda key=key, run=replay: (seen.__setitem__(-1, key), run())

    monkeypatch.setattr(CudaForward, "__call__", recording_call)
    monkeypatch.setattr(CudaForward, "capture", recording_capture)
    if not ON_GPU:  # each capture takes the interpreter seconds
        monkeypatch.setattr(graph_shapes, "decode_sizes", lambda max_num_spans: [8])
    return seen


def start(loaded, lengths=LENGTHS, **sampling):
    """Fills every pool with NaN, and returns requests that have sampled their first token."""
    for pool in loaded.runner._pools if loaded.backend.startswith("cuda") else ():
        pool.memory.view(torch.uint8).fill_(0xFF)
    requests = [
        ManualRequest(loaded, random_tokens(length, seed=i), i, seed=i, **sampling)
        for i, length in enumerate(lengths)
    ]
    step(loaded, {request: replace(request.span(), is_first=True) for request in requests})
    return requests


def verify(loaded, drafts):
    """Runs a decode step with `{request: its drafts, or how many to sample}`.

    Returns the number of drafts that each request with any has accepted.
    """
    spans = []
    for request, own in drafts.items():
        span, (count, tokens) = request.span(), (own, ()) if type(own) is int else (len(own), own)
        span.pages, span.num_skipped_pages = zip(
            *request.tables_for(span.start, span.end + count), strict=True
        )
        state_pages = [table[1 : 1 + count] for table in request.tables]
        span.drafts = Drafts(count, tokens, state_pages=state_pages) if count else None
        spans.append(span)
    result = loaded.runner.launch(plan_from_spans(spans))()
    accepted = [num_accepted for _, num_accepted in result.draft_counts]
    counts, outputs = iter(accepted), zip(result.tokens, result.logprobs, strict=True)
    for request, span in zip(drafts, spans, strict=True):
        num_accepted = next(counts) if span.drafts else 0
        request.computed += num_accepted
        for _ in range(1 + num_accepted):
            token, logprobs = next(outputs)
            request.output.append(token)
            request.logprobs.append(logprobs.logprob)
    return accepted


def guess(oracle, request, num_right, num_wrong):
    """Returns the next greedy tokens, followed by some that are not."""
    tokens = list(request.output)
    for index in range(num_right + num_wrong):
        logprobs = oracle.logprobs(request.prompt, [*tokens, 0])[-1]
        tokens.append(int(logprobs.argmax() if index < num_right else logprobs.argmin()))
    return tokens[len(request.output) :]


def verify_ragged_chains(loaded, oracle):
    """Returns two requests after three steps, and the drafts that they accepted."""
    first, second = requests = start(loaded)
    accepted = verify(loaded, {first: guess(oracle, first, 3, 0), second: []})
    accepted += verify(
        loaded, {second: guess(oracle, second, 1, 2), first: guess(oracle, first, 0, 2)}
    )
    verify(loaded, {first: [], second: []})
    return requests, accepted


def assert_rounded_match(oracle, requests):
    """Rounding to bfloat16 moves these logprobs by up to 0.08, and a wrong context by over 2."""
    for request in requests:
        rows = oracle.logprobs(request.prompt, request.output)
        expected = rows[range(len(rows)), request.output]
        np.testing.assert_allclose(request.logprobs, expected, atol=0.2, rtol=0)


@with_and_without_graphs
@pytest.mark.parametrize("family", KINDS)
def test_chains_of_different_lengths_match(tmp_path, passes, family, has_graphs):
    oracle = Oracle(folder := family_checkpoint(tmp_path, family))
    loaded = load_cuda(folder, **NGRAM, disable_decode_cuda_graph=not has_graphs)
    requests, accepted = verify_ragged_chains(loaded, oracle)
    assert accepted == [3, 1, 0]
    assert [bool(graph) for graph in passes[-3:]] == [has_graphs] * 3
    for request in requests:
        request.assert_matches(oracle)


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3"])
def test_flashinfer_verifies_chains_in_its_decode_graphs(tmp_path, passes, flashinfer, family):
    dense = {"first_k_dense_replace": 2} if family == "deepseek_v3" else {}  # no router to upset
    oracle = Oracle(
        folder := family_checkpoint(tmp_path, family, **FOR_FLASHINFER[family], **dense)
    )
    loaded = load_cuda(folder, **NGRAM, dtype="bfloat16", attention_backend="flashinfer")
    requests, accepted = verify_ragged_chains(loaded, oracle)
    assert sum(accepted) > 0
    assert all(passes[-3:])
    assert_rounded_match(oracle, requests)


def test_a_cascade_verifies_chains(tmp_path, passes, flashinfer, monkeypatch):
    monkeypatch.setattr(metadata, "CASCADE_MIN_PREFIX_TOKENS", 16)
    monkeypatch.setattr(metadata, "CASCADE_MIN_SAVED_TOKENS", 48)
    oracle = Oracle(folder := tiny_checkpoint(tmp_path, head_dim=128))
    loaded = load_cuda(folder, **NGRAM, dtype="bfloat16", attention_backend="flashinfer")
    requests = (first,) = start(loaded, [19])
    copies = []
    for index in range(1, 4):
        requests.append(own := ManualRequest(loaded, [*first.prompt[:18], 3 + index], index))
        own.pages[:2], own.computed = first.pages[:2], 18
        copies.append(PageCopy(0, int(first.pages[2]), int(own.pages[2]), num_rows=2))
    step(loaded, {request: request.span() for request in requests[1:]}, copies)
    counts = zip(requests, [2, 0, 1, 0], strict=True)
    assert sum(verify(loaded, {each: guess(oracle, each, n, 0) for each, n in counts})) > 0
    assert passes[-1].is_cascade
    assert_rounded_match(oracle, requests)


@pytest.mark.parametrize(("family", "kv"), [("llama", "fp8_e4m3"), ("deepseek_v3", "turboquant")])
def test_quantized_kv_gives_the_same_answer_with_drafts(tmp_path, passes, family, kv):
    loaded = load_cuda(family_checkpoint(tmp_path, family), **NGRAM, kv_cache_dtype=kv)
    (plain,) = start(loaded, [14])
    for _ in range(3):
        verify(loaded, {plain: []})
    (request,) = start(loaded, [14])
    assert verify(loaded, {request: [*plain.output[1:3], plain.output[3] ^ 1]}) == [2]
    assert passes[-1]
    assert request.output == plain.output
    np.testing.assert_allclose(request.logprobs, plain.logprobs, atol=1e-3, rtol=0)


def standalone(folder, family):
    model = family_checkpoint(folder / "model", family)
    draft = perturbed_copy(model, folder / "draft", scale=0.1)
    return model, {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": str(draft),
    }


def eagle3(folder, family):
    head = TorchHead(Variant(window=8)).save(folder / "head")
    return family_checkpoint(folder / "model", family), {
        "speculative_algorithm": "EAGLE3",
        "speculative_draft_model_path": str(head),
    }


def nextn(folder, family):
    mtp_checkpoint(folder, family)
    return folder, {"speculative_algorithm": "NEXTN"}


def sample_drafts(loaded, monkeypatch):
    """Runs steps with a draft model. Returns the requests, their drafts and its confidences."""
    runner, chains = loaded.runner._draft_model._runner, []
    after_step = runner.after_step
    monkeypatch.setattr(runner, "after_step", lambda: (chains.extend(runner._chains), after_step()))
    # The penalties need each draft before the next one, and these tokens make them matter.
    options = {"logit_bias": dict.fromkeys((10, 11, 12), 30), "frequency_penalty": 0.7}
    first, second = requests = start(loaded, temperature=1, **options)
    for counts in {first: 3, second: 1}, {second: 0}, {second: 2, first: 3}:
        verify(loaded, counts)
    confidences = [each for chain in chains for each in chain.confidences]
    return requests, [chain.tokens for chain in chains], confidences


@with_and_without_graphs
@pytest.mark.parametrize(
    ("write", "family"),
    [
        (standalone, "llama"),
        (standalone, "gemma3_text"),
        (eagle3, "llama"),
        *((nextn, each) for each in MTP_KINDS),
    ],
)
def test_a_draft_model_samples_the_drafts_of_the_reference(
    tmp_path, passes, monkeypatch, write, family, has_graphs
):
    folder, drafter = write(tmp_path, family)
    loaded = load_cuda(folder, **SETTINGS, **drafter, disable_decode_cuda_graph=not has_graphs)
    loaded.runner._draft_model._runner._max_unread = 1  # as on a GPU
    passes.clear()
    requests, drafts, confidences = sample_drafts(loaded, monkeypatch)
    expected = sample_drafts(load_small(folder, **SETTINGS, **drafter), monkeypatch)
    assert [len(each) for each in drafts] == [3, 1, 2, 3]
    assert drafts == expected[1]
    np.testing.assert_allclose(np.log(confidences), np.log(expected[2]), atol=1e-3, rtol=0)
    assert {bool(graph) for graph in passes[2:]} == {has_graphs}  # all passes but the prompts'
    for request, plain in zip(requests, expected[0], strict=True):
        assert request.output == plain.output
        request.assert_matches(Oracle(folder), greedy=False)


def test_a_draft_model_that_flashinfer_lacks_leaves_it_to_the_target(tmp_path, flashinfer, caplog):
    draft = tiny_checkpoint(tmp_path / "draft")
    loaded = load_cuda(
        tiny_checkpoint(tmp_path / "model", head_dim=128),
        **SETTINGS | {"speculative_algorithm": "STANDALONE", "disable_decode_cuda_graph": True},
        speculative_draft_model_path=str(draft),
        dtype="bfloat16",
    )
    assert "Triton attention" not in loaded.backend
    assert "in the draft model, FlashInfer has no kernel for a head size of 16" in caplog.text
