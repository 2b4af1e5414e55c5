"""Checks the CUDA graphs of steps with prompts: their answers, padding and launches."""

from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from baton.kernels.cuda import graph_shapes
from baton.kernels.cuda import graphs as cuda_graphs
from baton.kernels.cuda.backend import CudaBackend
from baton.kernels.cuda.compiled import CudaForward
from baton.kernels.cuda.graph_shapes import GraphKey, GraphSet
from baton.kernels.cuda.sampling import sample
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.runner.request_states import plan_from_spans
from tests.support.cuda import (
    ON_GPU,
    idle_spans,
    load_cuda,
    pretend_to_pin,
    random_executor,
    skip_launches,
)
from tests.support.families import FAMILIES, family_checkpoint
from tests.support.flashinfer_attention import FlashInferKernels
from tests.support.mtp import mtp_checkpoint
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, load_small, random_tokens, step

META = torch.device("meta")
SETTINGS = {
    "disable_prefill_cuda_graph": False,
    "cuda_graph_max_bs_prefill": 32,
    "max_running_requests": 4,
    "max_total_tokens": 2048,
    "page_size": 8,
}
KINDS = [
    *("gemma3_text", "gpt_oss", "qwen3_moe", "qwen3_5_text", "granitemoehybrid"),
    *("deepseek_v3", "deepseek_v32", "deepseek_v4"),
]


@pytest.fixture
def sizes(monkeypatch, graphs):
    """Records the size of each step's prefill graph, or None if the step had none."""
    seen, choose = [], CudaForward._choose_graph

    def recording(forward, batch):
        graph = choose(forward, batch)
        seen.append(graph.size if graph and graph.is_prefill else None)
        return graph

    monkeypatch.setattr(CudaForward, "_choose_graph", recording)
    if not ON_GPU:  # each capture takes the interpreter seconds
        monkeypatch.setattr(graph_shapes, "decode_sizes", lambda max_num_spans: [1])
    return seen


def run_prompts(loaded):
    """Runs prompts in chunks beside each other and beside decodes, and returns the requests."""
    long, short, single = requests = [
        ManualRequest(loaded, random_tokens(length, seed=i), i, temperature=1, seed=i)
        for i, length in enumerate([38, 5, 1])
    ]
    step(loaded, {long: replace(long.span(16), is_first=True)})  # no padding, and no logits
    first = {each: replace(each.span(), is_first=True) for each in (short, single)}
    step(loaded, {long: long.span(19), **first})
    step(loaded, {short: short.span(pending=True), long: long.span()})
    return requests


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(each, marks=pytest.mark.full) for each in KINDS)]
)
def test_padded_steps_with_prompts_match_and_write_only_their_own_pages(tmp_path, sizes, family):
    folder = family_checkpoint(tmp_path, family)
    loaded = load_cuda(folder, **SETTINGS)
    for pool in loaded.runner._pools:
        pool.memory.fill_(torch.nan)
    sizes.clear()
    requests = run_prompts(loaded)
    assert sizes == [16, 32, 16]
    oracle = Oracle(folder)
    for request in requests:
        request.assert_matches(oracle, greedy=False)
    for index, pool in enumerate(loaded.runner._pools):
        written = (~pool.memory.isnan()).nonzero()[:, 1].unique().tolist()
        num_used = 1 if pool.group.spec.is_recurrent else pool.group.pages_for(38)
        assert set(written) <= {page for r in requests for page in r.tables[index][:num_used]}


@pytest.mark.gpu
@pytest.mark.full
def test_an_mtp_layer_gets_the_hidden_states_of_a_padded_step(tmp_path, sizes):
    mtp_checkpoint(tmp_path, "deepseek_v3")
    settings = SETTINGS | {"speculative_algorithm": "NEXTN", "cuda_graph_max_bs_prefill": 16}
    settings["speculative_num_draft_tokens"] = 1
    stored = []
    for loaded in load_cuda(tmp_path, **settings), load_small(tmp_path, **settings):
        request = ManualRequest(loaded, random_tokens(11))
        step(loaded, {request: replace(request.span(), is_first=True)})
        index, group = len(loaded.kv_groups) - 1, loaded.kv_groups[-1]
        assert group.drafter_id
        shape = group.num_heads, group.num_layers, len(group.parts), 10, group.width
        rows = torch.empty(shape, device=loaded.runner._device)
        loaded.runner._pools[index].gather(request.tables[index], range(10), rows)
        stored.append(rows.cpu())
    assert sizes[-2:] == [16, None]  # the target model's pass, and the MTP layer's
    torch.testing.assert_close(*stored, atol=1e-3, rtol=0)


class Launches(TorchDispatchMode):
    """Records the torch operations that start a kernel, and stands in for a `GraphRecorder`."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or "empty" in func.__name__):
            self.seen.append(func.__name__)
        return func(*args, **kwargs or {})

    def on_stream(self):
        return self

    def begin(self):
        pass

    def end(self):
        return lambda: self.seen.append("replay")


def count_launches(monkeypatch, seen, family, spans, shape=None, **options):
    """Returns the launches of a step from Python, after its planning, for each layer.

    Each of `spans` is its start and its end. `seen` gets an entry for each kernel's launch.
    """
    launches = Launches(seen)
    monkeypatch.setattr(
        cuda_graphs, "graph_capturer", lambda _: cuda_graphs.GraphCapturer(launches)
    )
    monkeypatch.setattr(graph_shapes, "decode_sizes", lambda max_num_spans: [1])
    monkeypatch.setattr(graph_shapes, "prefill_sizes", lambda largest: [largest] * bool(largest))
    backend = CudaBackend(META, torch.bfloat16, **options)
    runner = random_executor(backend, sample, model_type=family, **FAMILIES[family] | (shape or {}))
    forward, plan = runner._forward, CudaForward._prepare

    def planned(*args):
        result = plan(*args)
        seen.clear()  # the uploads do not grow with the layers
        return result

    def counted(batch):
        with launches, monkeypatch.context() as patch:
            patch.setattr(CudaForward, "_prepare", planned)
            forward(batch)
        raise StopIteration

    runner._forward = counted
    inputs = [idle_spans(runner, 2, *span)[i] for i, span in enumerate(spans)]
    with pytest.raises(StopIteration):
        runner.launch(plan_from_spans(inputs))
    calls = forward._trace.calls
    num_layers = sum(
        len(calls[name]) for name in ("attention", "latent_attention", "causal_conv1d")
    )
    return (len(seen) - 2) / num_layers  # without the token ids and the last graph


@pytest.mark.parametrize("family", ["llama", *KINDS])
def test_a_step_with_a_prompt_takes_at_most_three_launches_for_each_layer(monkeypatch, family):
    seen = skip_launches(monkeypatch)
    pretend_to_pin(monkeypatch)
    count = partial(count_launches, monkeypatch, seen, family, [(33, 40)] * 2, attention="triton")
    assert count(max_prefill_graph_size=16) <= 3
    assert count(max_prefill_graph_size=0) > 8


@pytest.mark.skipif(ON_GPU, reason="it pretends to be on other GPUs")
@pytest.mark.parametrize(
    "spans", [[(0, 40), (0, 20)], [(199, 200), (0, 40)]], ids=["prompts", "mixed"]
)
@pytest.mark.parametrize(
    ("family", "capability", "excluded"),
    [
        ("llama", 90, []),
        ("llama", 90, ["flashinfer.fa2"]),  # Triton decodes, and FA3 runs prompts
        ("gpt_oss", 90, []),
        *(
            pytest.param(family, capability, [], marks=pytest.mark.full)
            for family in ("llama", "gpt_oss")
            for capability in (80, 100)
        ),
    ],
)
def test_flashinfers_kernels_take_no_more_launches(
    monkeypatch, family, capability, excluded, spans
):
    pytest.importorskip("flashinfer")
    seen, kernels = skip_launches(monkeypatch), FlashInferKernels(monkeypatch)
    kernels.launches = seen
    selector = KernelSelector(META, gpu=Gpu("other", capability, 4), excluded=excluded)
    options = {"selector": selector, "max_prefill_graph_size": 64}
    assert count_launches(monkeypatch, seen, family, spans, {"head_dim": 64}, **options) <= 3
    assert any(record.winner.startswith("flashinfer") for record in selector.records)


def test_a_step_is_padded_by_at_most_an_eighth_beyond_512_tokens():
    sizes = np.array(graph_shapes.prefill_sizes(8200))
    assert (sizes[0], sizes[-1]) == (16, 8200)
    assert (np.diff(sizes) <= np.maximum(sizes[:-1] // 8, 64)).all()
    assert graph_shapes.prefill_sizes(15) == []


def test_each_batch_takes_the_smallest_graph_that_can_run_it():
    graphs = GraphSet([1, 4], [16, 32], max_num_spans=20, has_cascades=True)

    def choose(num_tokens, is_decode):
        return graphs.choose(num_tokens, is_decode=is_decode, has_logits=True)

    assert choose(3, True) == GraphKey(4)
    assert choose(3, False) == choose(5, True) == GraphKey(16, num_logits_rows=16, num_spans=17)
    assert choose(17, False) == GraphKey(32, num_logits_rows=20, num_spans=21)
    assert choose(33, False) is choose(0, True) is None
    assert [key.size for key in graphs] == [32, 16, 4, 4, 1]
