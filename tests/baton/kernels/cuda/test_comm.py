"""The trials of the all-reduce and of the token exchange, on ranks that are threads of a CPU."""

import inspect
import subprocess
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

pytest.importorskip("triton")

from baton.distributed.moe_dispatch import RoutedExchange
from baton.kernels.cuda import elementwise, graphs
from baton.kernels.cuda.comm import choice, flashinfer_all_reduce
from baton.kernels.cuda.comm.all_reduce import choose_all_reduce
from baton.kernels.cuda.comm.flashinfer_all_reduce import FusedNorm
from baton.kernels.cuda.comm.token_exchange import choose_token_exchange
from baton.kernels.cuda.op_tracer import OpTracer, TracedTensor
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Gpu
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.cuda.trials.trial import why_not_importable
from baton.kernels.interface import BatchLimits
from baton.kernels.params import LocalExperts, MoERouting, NormParams
from tests.support.comm import DeepEP, FlashInferComm
from tests.support.cuda import ON_GPU, Graphs
from tests.support.experts import check_uneven_groups
from tests.support.families import family_checkpoint
from tests.support.ranks import ThreadRanks

# FlashInfer's `allreduce_fusion` calls a function that FlashInfer has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:use the unified API")

CPU, WIDTH = torch.device("cpu"), 256
NORMS = [NormParams(1 + torch.arange(WIDTH) / each, 1e-6) for each in (128, 64)]


def rms_norm(x, norm):
    return torch.rms_norm(x.float(), x.shape[1:], norm.weight, norm.eps).to(x.dtype) if norm else x


@pytest.fixture(autouse=True)
def _on_threads(tmp_path, monkeypatch):
    def capturer(device):  # each thread records its own graphs, which have no Triton kernels
        return graphs.GraphCapturer(Graphs(SimpleNamespace(setattr=lambda *args: None)))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(graphs, "graph_capturer", capturer)
    monkeypatch.setattr(elementwise, "rms_norm", rms_norm)
    why_not_importable.cache_clear()
    yield
    why_not_importable.cache_clear()


@pytest.fixture
def flashinfer_comm(monkeypatch):
    pytest.importorskip("flashinfer")
    return FlashInferComm(monkeypatch)


@pytest.fixture
def deep_ep(monkeypatch, tmp_path):
    return DeepEP(monkeypatch, tmp_path)


def context_of(
    collectives, forward, *, tokens=4, capability=90, dtype=torch.bfloat16, repeats=2, times=None
):
    """Candidates take equally long, unless `times` yields the time of each run."""

    def timer(work):
        work()
        return next(times) if times else 1.0

    limits = BatchLimits(tokens, tokens, 64)
    forward(trace := OpTracer(limits, 4))
    selector = KernelSelector(CPU, gpu=Gpu("G", capability, 132), repeats=repeats, timer=timer)
    return TrialContext(selector, trace, limits, dtype, collectives, max_decode_graph_size=tokens)


def outcomes(context):
    return {name: each.outcome for name, each in context.selector.records[-1].results.items()}


def winners(context):
    return [record.winner for record in context.selector.records]


def three_all_reduces(ops):
    weight = SimpleNamespace(shape=(WIDTH, WIDTH))
    x = ops.linear(ops.all_reduce(TracedTensor(WIDTH)), weight, norm=NORMS[0])
    x = ops.rms_norm(ops.all_reduce(x), NORMS[0], residual=x)
    ops.rms_norm(ops.all_reduce(x), NORMS[1])


def try_all_reduce(*, tp_size=2, dp_size=1, is_on_one_node=True, then=None, **options):
    """Returns each rank's context after the trial, or else `then(context, all_reduce)`."""
    ranks = ThreadRanks(tp_size, dp_size, is_on_one_node=is_on_one_node)

    def job(rank):
        context = context_of(ranks.join(rank, CPU), three_all_reduces, **options)
        all_reduce = choose_all_reduce(context)
        return then(context, all_reduce) if then else context

    return ranks.run(job)


def test_the_all_reduce_computes_the_norm_that_the_next_operation_asks_for(flashinfer_comm):
    def serve(context, all_reduce):
        assert outcomes(context) == {"flashinfer": "passed", "nccl": "passed"}
        ramp, is_fused = (torch.arange(5.0 * WIDTH).view(5, WIDTH) % 7).bfloat16(), []
        for rows in (3, 5, 4):  # the workspace has room for 4
            for norm in (NORMS[0], NORMS[0], NORMS[1]):
                summed = all_reduce(ramp[:rows] * (1 + context.collectives.rank))
                assert torch.equal(summed, 3 * ramp[:rows])
                normed = all_reduce.take_normed(summed, norm)
                assert normed is None or torch.equal(normed, rms_norm(summed, norm))
                is_fused.append(normed is not None)
        assert is_fused == [True, False, True, False, False, False, True, False, True]
        assert all_reduce.take_normed(all_reduce(ramp[:1]), NORMS[1]) is None
        assert choose_all_reduce(context)  # as for a second runner, or a draft model
        return context.collectives.comm_buffer_bytes

    assert try_all_reduce(then=serve) == [4 * 2 * (4 * WIDTH * 2)] * 2
    assert flashinfer_comm.num_workspaces == 1


@pytest.mark.full
@pytest.mark.skipif(ON_GPU, reason="it needs Triton's interpreter")
def test_a_model_with_fused_norms_matches(tmp_path, monkeypatch, flashinfer_comm):
    def count_norm(x, norm):
        unfused.append(norm)
        return rms_norm(x, norm)

    unfused = []
    monkeypatch.setattr(elementwise, "rms_norm", count_norm)
    monkeypatch.setattr(flashinfer_all_reduce, "why_unsupported", lambda *args: None)
    eager = {"disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True}
    eager |= {"kernel_backend": "cuda", "speculative_algorithm": "none"}
    model = family_checkpoint(tmp_path, "qwen3_moe")
    check_uneven_groups(model, length=3, steps=5, tp_size=2, **eager)
    # Only the norm after `keep_logits_rows` does not follow an all-reduce at once.
    num_fused = flashinfer_comm.patterns.count(1)
    assert num_fused >= 3 * sum(map(bool, unfused)) > 0


@pytest.mark.parametrize("bias", [0, 1])
def test_a_fused_norm_keeps_a_checkpoints_weight_exact(bias):
    stored = torch.tensor([0.001, -0.37, 0.0123]).bfloat16()
    fused = FusedNorm.of(NormParams(stored.float() + bias, 1e-6), torch.bfloat16)
    assert fused.bias == bias
    assert torch.equal(fused.gamma, stored)


@pytest.mark.parametrize(
    ("options", "winner"),
    [
        *[({"capability": each}, "nccl") for each in (80, 89, 120)],
        *[({"capability": each}, "flashinfer") for each in (90, 100)],
        ({"dtype": torch.float32}, "nccl"),
        ({"tp_size": 3}, "nccl"),
        ({"is_on_one_node": False}, "nccl"),
    ],
    ids=str,
)
def test_flashinfer_sums_only_where_it_is_supported(flashinfer_comm, options, winner):
    assert all(winners(each) == [winner] for each in try_all_reduce(repeats=None, **options))
    assert flashinfer_comm.num_workspaces == (winner == "flashinfer")


def test_a_wrong_all_reduce_is_dropped(flashinfer_comm):
    flashinfer_comm.distort = lambda summed: summed * 1.1
    for context in try_all_reduce():
        assert outcomes(context) == {"flashinfer": "wrong", "nccl": "passed"}


@pytest.mark.parametrize("stage", ["allocate", "map", "end"])
def test_a_set_up_that_fails_on_one_rank_leaves_all_with_nccl(flashinfer_comm, stage):
    failures = [MemoryError("no peer memory")]

    def fail(at, rank):
        if at == stage and rank == 1 and failures:
            raise failures.pop()

    flashinfer_comm.fail = fail
    for context in try_all_reduce(dp_size=2, repeats=1):
        assert outcomes(context) == {"flashinfer": "failed", "nccl": "passed"}


def test_a_cached_winner_that_cannot_be_set_up_falls_back(flashinfer_comm, caplog):
    assert all(try_all_reduce(repeats=1, then=lambda context, all_reduce: all_reduce))
    flashinfer_comm.fail = lambda stage, rank: 1 / rank
    assert try_all_reduce(repeats=1, then=lambda context, all_reduce: all_reduce) == [None, None]
    assert "using NCCL for all_reduce" in caplog.text
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.full
def test_a_set_up_that_hangs_ends_the_process():
    script = (
        f"import time, {choice.__name__} as choice; choice._SET_UP_SECONDS = 0.1\n"
        "from types import SimpleNamespace as Ranks\n"
        "ranks = Ranks(comm_buffers={}, all_gather_int=lambda value: [value])\n"
        "choice.shared_buffer(ranks, 'key', prepare=list, create=lambda: time.sleep(600))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "in shared_buffer" in done.stderr


def try_exchange(*, tp_size=1, dp_size=4, spans_nodes=True, width=WIDTH, table=None, **options):
    ranks = ThreadRanks(tp_size, dp_size, spans_nodes=spans_nodes)
    times = options.pop("times", lambda: None)

    def job(rank):
        local = LocalExperts(range(2 * rank, 2 * rank + 2), width, only_logits_rows=False)
        routing = MoERouting(2 * tp_size * dp_size, 2, token_to_experts=table, local_experts=local)
        context = context_of(
            ranks.join(rank, CPU, local.expert_ids),
            lambda ops: ops.moe(TracedTensor(width), None, routing, None),
            times=times(),
            **options,
        )
        choose_token_exchange(context)
        return context

    return ranks.run(job)


@pytest.mark.parametrize(("tp_size", "dp_size"), [(1, 4), (2, 2)])
def test_every_exchange_follows_new_routes_in_a_graph(deep_ep, tp_size, dp_size):
    for context in try_exchange(tp_size=tp_size, dp_size=dp_size):
        assert outcomes(context) == dict.fromkeys(
            ("deep_ep", "nccl.routed", "nccl.broadcast"), "passed"
        )
        assert winners(context) == ["deep_ep"]
        assert context.collectives.comm_buffer_bytes == 2**21
    assert len(deep_ep.buffers) == 4


def test_an_exchange_that_mixes_up_tokens_is_dropped(monkeypatch):
    plan = RoutedExchange._plan_sends
    monkeypatch.setattr(RoutedExchange, "_plan_sends", lambda *args: plan(*args).sort(1).values)
    for context in try_exchange(spans_nodes=False, repeats=1):
        assert outcomes(context)["nccl.routed"] == "wrong"
        assert winners(context) == ["nccl.broadcast"]


def test_each_size_of_step_gets_its_fastest_exchange_and_deep_ep_is_freed_if_it_lost(deep_ep):
    def times():  # of DeepEP, the routed exchange and the broadcast, each with three cases
        return iter([each for each in (3, 2, 1, 3, 1, 2) for _ in range(3)])

    for context in try_exchange(tokens=9, repeats=1, times=times):
        assert winners(context) == ["nccl.broadcast", "nccl.routed"]
        assert context.collectives.comm_buffer_bytes == 0
    assert [each.is_destroyed for each in deep_ep.buffers] == [True] * 4
    assert [choice.for_size({8: "a", 9: "b"}, size) for size in (1, 8, 9, 500)] == [*"aabb"]


@pytest.mark.parametrize(
    ("options", "winner"),
    [
        *[({"capability": each}, "nccl.routed") for each in (80, 89, 120)],
        *[({"capability": each}, "deep_ep") for each in (90, 100)],
        ({"spans_nodes": False}, "nccl.routed"),
        ({"spans_nodes": False, "dp_size": 2}, "nccl.broadcast"),
        ({"dtype": torch.float16}, "nccl.routed"),
        ({"width": 2880}, "nccl.routed"),
        ({"table": torch.tensor([[0, 1], [2, 3]])}, "deep_ep"),
        ({"table": torch.tensor([[0, 1], [2, 2]])}, "nccl.routed"),
    ],
    ids=lambda value: " ".join(str(value).split()),
)
def test_deep_ep_exchanges_only_where_it_is_supported(deep_ep, options, winner):
    assert all(winners(each) == [winner] for each in try_exchange(repeats=None, **options))


def test_deep_ep_is_not_set_up_without_its_package_or_its_compiler(deep_ep, monkeypatch, tmp_path):
    (tmp_path / "bin/nvcc").unlink()
    result = try_exchange(dp_size=2, repeats=1)[0].selector.records[0].results["deep_ep"]
    assert result.outcome == "failed"
    assert "set CUDA_HOME" in result.reason
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    why_not_importable.cache_clear()
    assert outcomes(try_exchange(dp_size=2, repeats=1)[0])["deep_ep"] == "missing"
    assert not deep_ep.buffers


@pytest.mark.full
def test_the_calls_fit_the_installed_deep_ep(deep_ep, monkeypatch):
    if not (spec := PathFinder.find_spec("deep_ep")):
        pytest.skip("DeepEP is not installed")
    try_exchange(dp_size=2, repeats=1)
    package = ModuleType("deep_ep")  # its own `__init__` needs a GPU
    package.__path__, package._C = spec.submodule_search_locations, MagicMock()
    monkeypatch.setitem(sys.modules, "deep_ep", package)
    monkeypatch.setitem(sys.modules, "deep_ep._C", package._C)
    elastic = import_module("deep_ep.buffers.elastic")
    assert {name for name, _, _ in deep_ep.calls} == {"__init__", "dispatch", "combine"}
    for name, arguments, options in deep_ep.calls:
        inspect.signature(getattr(elastic.ElasticBuffer, name)).bind(None, *arguments, **options)
    assert "psum_num_recv_tokens_per_scaleup_rank" in inspect.signature(elastic.EPHandle).parameters
