"""Checks every model family on the CUDA backend, with its graphs, against transformers."""

from random import Random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

pytest.importorskip("triton")

from baton.engine.executor import StagingExtent
from baton.runner.request_states import plan_from_spans
from baton.startup.load import load_model
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings
from tests.baton.models.test_shapes import DRAWN, random_shape
from tests.support.cuda import FOR_FLASHINFER, ON_GPU, load_cuda
from tests.support.families import family_checkpoint
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, generate, random_tokens, step

pytestmark = [pytest.mark.gpu, pytest.mark.full]
SETTINGS = {"max_running_requests": 4, "page_size": 8, "chunked_prefill_size": 512}

# These have sinks, shared KV, experts with biases or without a gate, and other norms or scales.
FURTHER = ["gpt_oss", "gemma4_text", "nemotron_h", "minimax_m2", "ministral3"]


def load_poisoned(folder, **settings):
    """Loads a model, and fills every pool with NaN."""
    loaded = load_cuda(folder, **SETTINGS | settings)
    for pool in loaded.runner._pools:
        pool.memory.fill_(torch.nan)
    return loaded


def decode(loaded, requests):
    """Runs a decode step, and checks that it changes only each request's last pages."""
    pools = loaded.runner._pools
    before = [pool.memory.clone() for pool in pools]
    spans = {request: request.span(pending=True) for request in requests}
    step(loaded, spans)
    for index, (pool, old) in enumerate(zip(pools, before, strict=True)):
        changed = pool.memory.view(torch.uint8) != old.view(torch.uint8)
        ends = [
            (
                span.pages[index],
                (span.end - 1) // pool.group.page_size - span.num_skipped_pages[index],
            )
            for span in spans.values()
        ]
        allowed = {int(pages[1 if pool.group.spec.is_recurrent else at]) for pages, at in ends}
        assert set(changed.nonzero()[:, 1].tolist()) <= allowed, pool.group.name


@pytest.mark.parametrize("family", dict.fromkeys(DRAWN + FURTHER))
def test_chunks_mixed_batches_and_padded_graphs_match(tmp_path, graphs, family):
    folder = family_checkpoint(tmp_path, family)
    loaded = load_poisoned(folder, max_total_tokens=2048)
    # The next decode token then completes a compressed block of 128. In the slow interpreter, only
    # the family that has such blocks gets so long a prompt.
    longest = 255 if ON_GPU else 127 if family == "deepseek_v4" else 39
    requests = [
        ManualRequest(loaded, random_tokens(length, seed=i), i, temperature=1, seed=i)
        for i, length in enumerate([longest, 3, 30])
    ]
    while not all(request.output for request in requests):
        step(loaded, {r: r.span(longest // 2 + 1, pending=bool(r.output)) for r in requests})
    for batch in (requests, requests[:1]):
        decode(loaded, batch)
    assert graphs is None or graphs.replays == 3  # one was the warm-up
    oracle = Oracle(folder)
    for request in requests:
        request.assert_matches(oracle, greedy=False)


@pytest.mark.parametrize("family", ["granitemoehybrid", "qwen3_5_text"])
def test_a_chain_of_single_tokens_saves_the_state_after_each(tmp_path, family):
    folder = family_checkpoint(tmp_path, family)
    loaded = load_poisoned(folder, disable_decode_cuda_graph=True, max_running_requests=16)
    request = ManualRequest(loaded, random_tokens(8))
    step(loaded, {request: request.span(5)})

    def between(span, source, target):
        tables = zip(loaded.kv_groups, span.pages, request.tables, strict=True)
        pages = [own[[source, target]] if g.spec.is_recurrent else old for g, old, own in tables]
        return replace(span, pages=pages)

    chain = [between(request.span(1), turn, turn + 1) for turn in range(3)]
    whole = loaded.runner.launch(plan_from_spans(chain))()
    resumed = loaded.runner.launch(plan_from_spans([between(chain[-1], 2, 0)]))()
    oracle = Oracle(folder)
    for result in (whole, resumed):
        oracle.assert_matches(request.prompt, result.tokens, [result.logprobs[0].logprob])


@pytest.mark.parametrize("family", DRAWN)
def test_a_random_shape_matches(tmp_path, family):
    folder = family_checkpoint(tmp_path, family, **random_shape(family, Random(family)))
    loaded = load_poisoned(folder, disable_decode_cuda_graph=True, page_size=5)
    request = generate(loaded, ManualRequest(loaded, random_tokens(29)), 2, chunk=17)
    request.assert_matches(Oracle(folder))


def test_a_model_without_attention_matches(tmp_path, graphs):
    folder = family_checkpoint(tmp_path, "granitemoehybrid", layer_types=["linear_attention"] * 3)
    loaded = load_poisoned(folder, max_running_requests=4)
    request = generate(loaded, ManualRequest(loaded, random_tokens(9)), 3, pending=True)
    request.assert_matches(Oracle(folder))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text"])
def test_hisparse_is_exact_while_it_selects_every_page(tmp_path, graphs, family):
    folder = family_checkpoint(tmp_path, family)
    hisparse = {"enable_hisparse": True, "hisparse_config": {"top_k": 32}, "page_size": 16}
    loaded = load_cuda(folder, max_running_requests=1, chunked_prefill_size=16, **hisparse)
    request = ManualRequest(loaded, random_tokens(15))  # the second decode token begins a page
    step(loaded, {request: replace(request.span(9), is_first=True)})
    generate(loaded, request, 3, pending=True)
    request.assert_matches(Oracle(folder))


def test_weights_that_are_quantized_at_load_match_the_reference_in_graphs(tmp_path, graphs):
    folder = family_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1, mlp_only_layers=[])
    loaded = load_poisoned(folder, quantization="int4", max_running_requests=1)
    settings = {"role": "unified", "device": "cpu", "kernel_backend": "reference"}
    settings |= {"quantization": "int4", "max_total_tokens": 1024, "staging_size_mb": 4}
    reference = load_model(WorkerSettings(model_path=str(folder), **settings))
    found, expected = (
        generate(each, ManualRequest(each, random_tokens(9)), 3, pending=True)
        for each in (loaded, reference)
    )
    assert graphs is None or graphs.replays > 1
    assert found.output == expected.output
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-3, rtol=0)


def check_flashinfer(folder, family, **shape):
    """Checks decoding after a KV transfer, which leaves NaN in a window's first page."""
    folder = family_checkpoint(folder, family, **FOR_FLASHINFER[family] | shape)
    sender, loaded = (
        load_poisoned(folder, dtype="bfloat16", attention_backend="flashinfer", **more)
        for more in ({"disable_decode_cuda_graph": True}, {})
    )
    requests = [
        ManualRequest(sender, random_tokens(n, seed=n), i) for i, n in enumerate([45, 3, 9])
    ]
    while not all(request.output for request in requests):
        step(sender, {r: r.span(26, pending=bool(r.output)) for r in requests})
    for request in requests:
        end = request.computed
        for index, (pages, skipped) in enumerate(request.tables_for(end, end)):
            group = loaded.kv_groups[index]
            needed, base = group.spec.needed(end), skipped * group.page_size
            extents = [StagingExtent(index, range(needed.start - base, end - base), pages, 0)]
            sender.runner.gather(extents)
            loaded.runner._staging.copy_(sender.runner._staging)
            loaded.runner._step_stream.synchronize()
            loaded.runner.scatter(extents)
    step(loaded, {request: request.span() for request in requests})
    for batch in (requests[:1], requests):
        step(loaded, {request: request.span() for request in batch})
    oracle = Oracle(folder)
    for request in requests:
        rows = oracle.logprobs(request.prompt, request.output)
        expected = rows[range(len(rows)), request.output]
        # as in test_backend
        np.testing.assert_allclose(request.logprobs, expected, atol=0.2, rtol=0)


def test_flashinfer_attends_over_a_window(tmp_path, flashinfer):
    check_flashinfer(tmp_path, "gemma3_text")


def test_flashinfer_attends_over_a_latent(tmp_path, flashinfer):
    # no router for rounding to upset
    check_flashinfer(tmp_path, "deepseek_v3", first_k_dense_replace=2)


def test_one_group_with_heads_of_512_rules_out_flashinfer(tmp_path, flashinfer):
    folder = family_checkpoint(tmp_path, "gemma4_text", head_dim=256, global_head_dim=512)
    with pytest.raises(StartupError, match="no kernel for a head size of 512"):
        load_cuda(folder, attention_backend="flashinfer", dtype="bfloat16")


def test_flashinfer_is_not_used_for_heads_that_straddle_its_mla_tiles(tmp_path, flashinfer):
    heads = {"num_attention_heads": 20, "num_key_value_heads": 20, "hidden_size": 80}
    folder = family_checkpoint(tmp_path, "deepseek_v3", **FOR_FLASHINFER["deepseek_v3"], **heads)
    with pytest.raises(StartupError, match="not exact for 20 heads"):
        load_cuda(folder, attention_backend="flashinfer", dtype="bfloat16")


@pytest.mark.parametrize(
    ("family", "reason"),
    [("deepseek_v3", "latent of 32 \\+ 16"), ("deepseek_v32", "no kernel for sparse")],
)
def test_flashinfer_says_which_latents_it_does_not_support(tmp_path, flashinfer, family, reason):
    with pytest.raises(StartupError, match=reason):
        load_cuda(
            family_checkpoint(tmp_path, family), attention_backend="flashinfer", dtype="bfloat16"
        )
