"""Checks the graphs of steps with prompts under expert parallelism, on ranks that are threads."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

from baton.distributed.moe_dispatch import EPGroup
from baton.kernels.cuda import graph_shapes, graphs
from baton.kernels.cuda.compiled import CudaForward
from tests.support.cuda import ON_GPU, Graphs
from tests.support.experts import check_uneven_groups
from tests.support.families import family_checkpoint
from tests.support.ranks import in_graph

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(ON_GPU, reason="a real graph cannot capture the threads' collectives"),
]


@pytest.fixture
def steps(monkeypatch):
    """Gives each thread graphs of its own, and records each step's tokens and graph."""
    seen, choose = [], CudaForward._choose_graph
    lock, interpret = threading.Lock(), InterpretedFunction.run

    def capturer(device):
        return graphs.GraphCapturer(Graphs(SimpleNamespace(setattr=lambda *args: None)))

    def locked(*args, **options):  # a replay does not go through `launch`, which has a lock too
        with lock, np.errstate(all="ignore"):
            return interpret(*args, **options)

    def recording(forward, batch):
        seen.append((len(batch.input_ids), graph := choose(forward, batch)))
        return graph

    monkeypatch.setattr(graphs, "graph_capturer", capturer)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *a, **k: in_graph(locked)(*a, **k))
    monkeypatch.setattr(graph_shapes, "decode_sizes", lambda max_num_spans: [1])
    monkeypatch.setattr(CudaForward, "_choose_graph", recording)
    return seen


@pytest.mark.parametrize("is_routed", [False, True], ids=["broadcast", "routed"])
def test_busy_and_idle_groups_replay_one_prefill_graph(tmp_path, monkeypatch, steps, is_routed):
    monkeypatch.setattr(EPGroup, "is_sparse", lambda group, top_k: is_routed)
    settings = {"kernel_backend": "cuda", "attention_backend": "triton", "dp_size": 2, "ep_size": 2}
    settings |= {"speculative_algorithm": "none", "cuda_graph_max_bs_prefill": 16}
    check_uneven_groups(family_checkpoint(tmp_path, "qwen3_moe"), length=3, steps=4, **settings)
    assert {num_tokens for num_tokens, graph in steps if not graph} == {32}  # the warm-up
    assert {0, 2, 4} <= {num_tokens for num_tokens, graph in steps if graph and graph.is_prefill}
