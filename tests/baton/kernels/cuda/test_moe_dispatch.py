"""Checks expert parallelism on the CUDA backend. Two NCCL ranks cannot share one GPU."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import distributed

pytest.importorskip("triton")

from baton.distributed.collectives import Collectives
from baton.distributed.moe_dispatch import EPGroup, MoEDispatcher
from baton.kernels.cuda.graphs import GraphCapturer, graph_capturer
from baton.kernels.cuda.hisparse.swap import swap_in
from baton.kernels.cuda.moe import routing
from baton.kernels.cuda.moe.layer import fused_moe
from baton.kernels.params import LocalExperts
from baton.kernels.streams import SideStream
from baton.models.shard import Shard
from baton.scheduler.plan import Plan
from baton.startup import load as loading
from tests.baton.kernels.cuda.test_moe import ROUTERS, mixture
from tests.support.cuda import DEVICE, ON_GPU
from tests.support.experts import check_uneven_groups, settings_of
from tests.support.families import family_checkpoint
from tests.support.noise import Noise, ints
from tests.support.oracle import Oracle
from tests.support.plans import ManualRequest, random_tokens, step

pytestmark = pytest.mark.gpu

CUDA = {"device": DEVICE.type, "kernel_backend": "cuda", "attention_backend": "triton"}
CUDA["speculative_algorithm"] = "none"


def test_padding_goes_to_no_expert():
    assigned = routing.route(Noise()(4, 7), ints([0] * 4), ROUTERS["softmax"], ints([5, -1, 0, -1]))
    assert (assigned.topk_ids >= 0).all(1).tolist() == [True, False, True, False]
    assert assigned.counts.sum() == 2 * 3


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4"] if ON_GPU else ["qwen3_moe"])
@pytest.mark.parametrize("is_routed", [False, True], ids=["broadcast", "routed"])
def test_groups_with_unequal_work_or_none_match(tmp_path, monkeypatch, family, is_routed):
    monkeypatch.setattr(EPGroup, "is_sparse", lambda group, top_k: is_routed)
    sizes = {"length": 40, "tp_size": 2, "ep_size": 4} if ON_GPU else {"length": 3, "ep_size": 2}
    eager = CUDA | {"disable_decode_cuda_graph": True, "dp_size": 2}
    eager["exclude_kernels"] = "nccl.broadcast" if is_routed else "nccl.routed"
    _, loads, _ = check_uneven_groups(family_checkpoint(tmp_path, family), steps=5, **eager | sizes)
    assert all(sum(load.values()) for load in loads)


@dataclass(frozen=True)
class SilentEPGroup(EPGroup):
    """A fake second DP group. It reports tokens, but sends only padding and returns zeros."""

    claims: list
    sizes: list

    def all_gather(self, values):
        return [values, self.claims[-1] if self.claims else values]

    def all_to_all(self, rows, sent, received, out):
        self.sizes.append(tuple(received))
        filler = 255 if rows.dtype == torch.uint8 else 0  # as int32, an expert id of -1
        out.fill_(filler)[: sent[0]].copy_(rows[: sent[0]])


def test_all_groups_replay_the_graph_of_the_largest_batch_or_none_does(
    tmp_path, graphs, monkeypatch
):
    ep_group, model = (
        SilentEPGroup(0, 2, None, None, [], []),
        family_checkpoint(tmp_path, "qwen3_moe"),
    )
    alone = Collectives(0, 1, DEVICE, moe_dispatcher=MoEDispatcher(range(4), DEVICE, ep_group))
    monkeypatch.setattr(Shard, "local_experts", lambda shard, count: range(count))
    monkeypatch.setattr(Collectives, "join", lambda *args: alone)
    monkeypatch.setattr(Collectives, "all_gather_ints", lambda ranks, values: [values])
    settings = settings_of(model, **CUDA, dp_size=2, ep_size=2, max_running_requests=2)
    settings = settings.model_copy(update={"disable_prefill_cuda_graph": True})
    # With two nodes, this one needs only one GPU.
    loaded = loading.load_model(settings.model_copy(update={"nnodes": 2}))
    assert set(ep_group.sizes) >= {(1, 1), (2, 2)}
    request = ManualRequest(loaded, random_tokens(3))

    def exchanged(claim, is_idle=False):
        """Returns the sizes of a step's exchanges. A replay runs no Python, so it gives none."""
        ep_group.claims.append([0, *claim])  # a pass of the target model
        ep_group.sizes.clear()
        if is_idle:
            loaded.runner.launch(Plan())()
        else:
            step(loaded, {request: request.span()})
        return ep_group.sizes[::2]

    assert exchanged([2, 2, 1]) == [(3, 2), (1, 2)]
    assert exchanged([2, 2, 1]) == exchanged([2, 2, 1], is_idle=True) == []
    assert exchanged([5, 1, 0]) == [(1, 5), (1, 1)]
    assert exchanged([5, 0, 0], is_idle=True) == [(0, 5)]
    request.assert_matches(Oracle(model))
    assert sum(loaded.runner.expert_load().values()) == 2 * ((3 + 1) + 2 + 2)


@pytest.mark.skipif(not ON_GPU, reason="NCCL needs a GPU")
@pytest.mark.parametrize("name", ["broadcast", "routed"])
def test_graphs_replay_the_all_to_all_of_nccl(name):
    distributed.init_process_group(
        "nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=DEVICE
    )
    whole = ROUTERS["groups"]
    case, results = mixture(torch.bfloat16, 6, whole, 64, 32), []
    dispatch = MoEDispatcher(range(15), DEVICE, EPGroup(0, 1, None, None))
    dispatch.pad_step_shape(6)
    router = replace(whole, local_experts=LocalExperts(range(15), 64, False))
    ranks = Collectives(0, 1, DEVICE, moe_dispatcher=dispatch)
    operands = case.x, case.logits, case.tokens
    capturer = graph_capturer(DEVICE)
    options = {"collectives": ranks, "exchange": getattr(dispatch, name)}
    options["run_eagerly"] = capturer.run_eagerly
    replay = capturer.capture(
        lambda: results.append(fused_moe(*operands, router, case.weight, **options))
    )
    case.logits.neg_()
    replay()
    assert torch.equal(results[-1], fused_moe(*operands, whole, case.weight))
    assert dispatch.expert_load.sum() == 2 * 6 * whole.top_k
    del replay  # NCCL would wait for the graph
    distributed.destroy_process_group()


class LoopbackEPGroup(EPGroup):
    """An EP group of one rank, which follows the routes as one of many ranks would."""

    def all_gather(self, values):
        return [values]

    def all_to_all(self, rows, sent, received, out):
        assert sent == list(received)
        out.copy_(rows)

    def is_sparse(self, top_k):
        return True


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "glm_moe_dsa"])
def test_graphs_break_at_a_routed_exchange_with_no_side_stream_forked(
    tmp_path, graphs, monkeypatch, family
):
    """GLM's second layer shares the first one's selection, so HiSparse prefetches its rows."""
    forks, breaks, fork, run_eagerly = {}, [], SideStream.run, GraphCapturer.run_eagerly

    def tracked_fork(stream, work):
        wait = fork(stream, work)
        if work.func is not swap_in:  # only eager steps write back
            return wait
        forks[work] = "open"
        return lambda: (wait(), forks.update({work: "joined"}))

    def tracked_break(capturer, call):
        assert "open" not in forks.values()
        breaks.append(getattr(call, "__name__", "attention"))
        run_eagerly(capturer, call)

    def join(dist_init, parallel, device, local_experts):
        dispatcher = MoEDispatcher(local_experts, device, LoopbackEPGroup(0, 1, None, None))
        return Collectives(0, 1, DEVICE, moe_dispatcher=dispatcher)

    monkeypatch.setattr(SideStream, "run", tracked_fork)
    monkeypatch.setattr(GraphCapturer, "run_eagerly", tracked_break)
    monkeypatch.setattr(Shard, "local_experts", lambda shard, count: range(count))
    monkeypatch.setattr(Collectives, "join", join)
    monkeypatch.setattr(Collectives, "all_gather_ints", lambda ranks, values: [values])
    has_hisparse = family == "glm_moe_dsa"
    shape = {"mlp_layer_types": ["sparse", "dense", "dense"]} if has_hisparse else {}
    model = family_checkpoint(tmp_path, family, **shape)
    sizes = {"max_running_requests": 1, "chunked_prefill_size": 16, "max_total_tokens": 256}
    sizes |= {"dp_size": 2, "ep_size": 2, "enable_hisparse": has_hisparse}
    sizes["exclude_kernels"] = "nccl.broadcast"
    loaded = loading.load_model(
        settings_of(model, **CUDA, **sizes).model_copy(update={"nnodes": 2})
    )
    assert {"send_tokens", "return_results"} <= set(breaks)
    assert bool(forks) == has_hisparse
    if not has_hisparse:
        request, replays = ManualRequest(loaded, random_tokens(3)), graphs and graphs.replays
        for _ in range(3):
            step(loaded, {request: request.span()})
        request.assert_matches(Oracle(model))
        assert ON_GPU or graphs.replays >= replays + 3 * 5
