"""Stand-ins for the compiled parts of FlashInfer's all-reduce and for DeepEP, on thread ranks."""

import inspect
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from tests.support.ranks import ThreadGroup, in_graph


class FlashInferComm:
    """Stands in for the peer memory and the kernel beneath FlashInfer's installed Python wrapper.

    `fail(stage, rank)` is called at each stage of the set-up, and may raise.
    """

    def __init__(self, monkeypatch):
        if "cuda" not in sys.modules and not find_spec("cuda"):  # it comes with torch for CUDA
            for name in (
                "",
                ".cudart",
                ".nvrtc",
                ".bindings",
                ".bindings.driver",
                ".bindings.runtime",
            ):
                monkeypatch.setitem(sys.modules, f"cuda{name}", MagicMock(__spec__=MagicMock()))
        from flashinfer.comm import allreduce, trtllm_ar

        self.fail, self.distort = lambda stage, rank: None, lambda summed: summed
        self.patterns, self.num_workspaces = [], 0
        create = "trtllm_create_ipc_workspace_for_all_reduce_fusion"
        self._signature = inspect.signature(getattr(trtllm_ar, create))
        monkeypatch.setattr(allreduce, create, self._create)
        monkeypatch.setattr(allreduce, "is_confidential_compute", lambda: False)
        monkeypatch.setattr(trtllm_ar, "get_trtllm_comm_module", lambda: self)

    def _create(self, **arguments):
        given = SimpleNamespace(**self._signature.bind(**arguments).arguments)
        peers = given.comm_backend
        assert (peers.Get_rank(), peers.Get_size()) == (given.tp_rank, given.tp_size)
        self.fail("allocate", given.tp_rank)
        threads = peers.allgather(ThreadGroup(given.tp_size))[0]
        self.fail("map", given.tp_rank)
        peers.barrier()
        self.fail("end", given.tp_rank)
        self.num_workspaces += given.tp_rank == 0
        return [], threads, [], arguments

    def trtllm_allreduce_fusion(self, **arguments):
        self.patterns.append(arguments["pattern_code"])
        in_graph(self._kernel)(SimpleNamespace(**arguments))

    def _kernel(self, args):
        x, shape = args.allreduce_in, (args.token_num, args.hidden_dim)
        assert args.fp32_acc
        summed = args.workspace_ptrs.exchange(args.world_rank, x.float(), sum)
        summed = self.distort(summed).to(x.dtype)
        if args.pattern_code == 0:
            args.allreduce_out.copy_(summed)
            return
        assert args.pattern_code == 1
        assert args.rms_gamma.dtype == args.residual_in.dtype == x.dtype  # it casts their pointers
        rows = args.residual_out.copy_(summed + args.residual_in).view(shape).float()
        weight = args.weight_bias + args.rms_gamma.float()
        args.norm_out.copy_(torch.rms_norm(rows, shape[1:], weight, args.rms_eps).flatten())


class DeepEP:
    """Stands in for the package `deep_ep`, and keeps the arguments of all calls in `calls`."""

    topk_idx_t = torch.int64

    def __init__(self, monkeypatch, cuda_home):
        (cuda_home / "bin").mkdir()
        (cuda_home / "bin/nvcc").touch()
        self.find_cuda_home = lambda: cuda_home
        self.calls, self.buffers = [], []
        self.__spec__ = None
        monkeypatch.setitem(sys.modules, "deep_ep", self)

    def ElasticBuffer(self, group, **options):
        self.calls.append(("__init__", (group,), options))
        self.buffers.append(buffer := _ElasticBuffer(self.calls, *group, options))
        return buffer


class _ElasticBuffer:
    """Follows the kernels' layout without expansion and without a CPU sync."""

    num_bytes = 2**21

    def __init__(self, calls, rank, threads, options):
        self._calls, self._rank, self._threads = calls, rank, threads
        self._options, self.is_destroyed = SimpleNamespace(**options), False

    def destroy(self):
        assert self._options.explicitly_destroy
        self.is_destroyed = True

    def dispatch(self, x, **options):
        self._calls.append(("dispatch", (x,), options))
        ids, weights, size = options["topk_idx"], options["topk_weights"], self._threads.size
        assert not self.is_destroyed
        assert options["do_cpu_sync"] is False
        assert (x.dtype, ids.dtype, weights.dtype) == (torch.bfloat16, torch.int64, torch.float32)
        assert all(each.is_contiguous() for each in (x, ids, weights))
        assert 0 < len(x) <= self._options.num_max_tokens_per_rank
        assert (x.shape[1], ids.shape[1]) == (self._options.hidden, self._options.num_topk)
        capacity, per_rank = (
            size * self._options.num_max_tokens_per_rank,
            options["num_experts"] // size,
        )
        out = [each.new_empty(capacity, each.shape[1]) for each in (x, ids, weights)]
        handle = SimpleNamespace(count=len(x), sources=[])
        handle.psum_num_recv_tokens_per_scaleup_rank = torch.zeros(1, dtype=torch.int32)

        def receive(sent):
            for each, junk in zip(out, (torch.nan, 0, torch.nan), strict=True):
                each.fill_(junk)
            handle.sources.clear()
            for source, (x, ids, weights) in reversed(list(enumerate(sent))):  # in no fixed order
                is_mine = ids // per_rank == self._rank
                for token in is_mine.any(1).nonzero().flatten().tolist():
                    chosen = ids[token][is_mine[token]]
                    assert len(chosen.unique()) == len(chosen), "the kernel would trap"
                    row, local_ids = len(handle.sources), torch.where(is_mine, ids % per_rank, -1)
                    out[0][row], out[1][row], out[2][row] = (
                        x[token],
                        local_ids[token],
                        weights[token],
                    )
                    handle.sources.append((source, token))
            handle.psum_num_recv_tokens_per_scaleup_rank[-1] = len(handle.sources)

        in_graph(self._threads.exchange)(self._rank, (x, ids, weights), receive)
        return *out, handle, None

    def combine(self, x, handle):
        self._calls.append(("combine", (x, handle), {}))
        assert len(x) == self._threads.size * self._options.num_max_tokens_per_rank
        out = x.new_empty(handle.count, x.shape[1])

        def add(sent):
            total = torch.zeros(out.shape)
            for results, theirs in sent:
                for row, (source, token) in enumerate(theirs.sources):
                    if source == self._rank:
                        total[token] += results[row]
            out.copy_(total)

        in_graph(self._threads.exchange)(self._rank, (x, handle), add)
        return out, None, None
