"""Runs the collectives' trials on processes: for real on 2 to 8 GPUs, and over gloo on a CPU."""

import socket
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

pytest.importorskip("triton")

from baton.distributed.collectives import Collectives
from baton.distributed.dist_init import DistInitInfo
from baton.kernels.cuda.comm.all_reduce import choose_all_reduce
from baton.kernels.cuda.comm.token_exchange import choose_token_exchange
from baton.kernels.cuda.op_tracer import OpTracer, TracedTensor
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import DEFECTS
from baton.kernels.cuda.trials.selector import KernelSelector
from baton.kernels.interface import BatchLimits
from baton.kernels.params import LocalExperts, MoERouting
from baton_common.parallel_config import ParallelConfig
from tests.support.cuda import ON_GPU

pytestmark = [pytest.mark.gpu, pytest.mark.full]

NUM_RANKS = min(2 ** (torch.cuda.device_count().bit_length() - 1), 8) if ON_GPU else 2
WIDTH, TOKENS = (7168, 256) if ON_GPU else (64, 4)
LAYOUTS = {
    "all_reduce": ParallelConfig(tp_size=NUM_RANKS),
    # A worker of several nodes also tries DeepEP, which works within one machine too.
    "token_exchange": ParallelConfig(dp_size=NUM_RANKS, ep_size=NUM_RANKS, nnodes=2),
}


def try_on_rank(operation, rank, listener):
    device = torch.device("cuda", rank) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    local = LocalExperts(range(8 * rank, 8 * rank + 8), WIDTH, only_logits_rows=False)
    experts = local.expert_ids if operation == "token_exchange" else None
    port, fd = listener.getsockname()[1], None if rank else listener.detach()
    where = DistInitInfo(rank, port=port, listener_fd=fd)
    collectives = Collectives.join(where, LAYOUTS[operation], device, experts)
    limits, selector = BatchLimits(TOKENS, TOKENS, 64), KernelSelector(device, repeats=5)
    trace = OpTracer(limits, 4)
    context = TrialContext(selector, trace, limits, torch.bfloat16, collectives, TOKENS)
    if experts:
        routing = MoERouting(8 * NUM_RANKS, NUM_RANKS // 2, local_experts=local)
        trace.moe(TracedTensor(WIDTH), None, routing, None)
        choose_token_exchange(context)
    else:
        trace.all_reduce(TracedTensor(WIDTH))
        choose_all_reduce(context)
        assert collectives.all_gather_object(str(rank)) == [*map(str, range(NUM_RANKS))]
        assert collectives.meet_on_host(60)
    return selector.records


@pytest.mark.parametrize("operation", LAYOUTS)
def test_every_usable_candidate_is_correct(tmp_path, monkeypatch, operation):
    if NUM_RANKS < 2:
        pytest.skip("NCCL takes a GPU for each of 2 ranks, and there is one")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ProcessPoolExecutor(NUM_RANKS, get_context("spawn")) as processes,
    ):
        jobs = [processes.submit(try_on_rank, operation, n, listener) for n in range(NUM_RANKS)]
        records = jobs[0].result()
    assert records
    for record in records:
        print(f"{record.shape}: {record.describe()}")
        for name, result in record.results.items():
            assert result.outcome not in DEFECTS, f"{name}: {result.reason}"
            assert result.outcome == "passed" or not name.startswith("nccl")
