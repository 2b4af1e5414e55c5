"""Lets one test run on a GPU if there is one, and otherwise on stand-ins for what a CPU lacks."""

import math
from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from baton.engine.executor import ModelExecutor
from baton.engine.loading import load
from baton.kernels.interface import Limits
from baton.models.config import parse_config
from baton.models.families import qwen3
from baton.models.shard import Shard
from baton.models.tensors import RandomTensors
from baton.models.weights import Loader
from baton_proto.settings import WorkerSettings
from tests.support.checkpoints import SHAPE

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


def load_cuda(model, **settings):
    small = {"max_total_tokens": 1024, "max_running_requests": 8, "staging_size_mb": 4}
    where = {"role": "unified", "device": DEVICE.type, "kernel_backend": "cuda"}
    return load(WorkerSettings(model_path=str(model), **where, **small | settings))


def random_executor(backend, sampler, *, spans=2, **shape):
    """Of a Qwen3 with biases, which has every operation. Its pool has 16 pages of 16."""
    written = SHAPE | {"model_type": "qwen3", "attention_bias": True} | shape
    config = parse_config(written, qwen3.DEFAULTS)
    loader = Loader(RandomTensors(), config, Shard(), backend, 256, lambda count: None)
    model = qwen3.build(config, loader)
    return ModelExecutor(
        model.forward,
        backend,
        sampler,
        groups=model.state_groups(str(backend.dtype).removeprefix("torch."), 16),
        pool_tokens=256,
        staging=torch.zeros(2**20, dtype=torch.uint8, device=backend.device),
        limits=Limits(256, spans, 256),
        vocab_size=config.vocab_size,
    )


def pretend_to_pin(monkeypatch):
    """Returns the list of the tensors that are to count as pinned."""
    pinned, empty = [], torch.empty

    def unpinned(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        if pin_memory:
            pinned.append(tensor)
        return tensor

    monkeypatch.setattr(torch, "empty", unpinned)
    return pinned


def skip_launches(monkeypatch):
    """For `meta`, where no kernel can run. Returns the list of their names."""
    seen = []

    def launcher(kernel, grid):
        def launch(*arguments, **constants):
            assert all(x.is_meta for x in arguments if torch.is_tensor(x))
            seen.append(kernel.__name__)

        return launch

    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", launcher)
    return seen


class Traffic(TorchDispatchMode):
    """With `meta` for the GPU, fails on all that would wait for one or that mixes devices.

    Reading a value from `meta` fails by itself. What is copied back is zeros.
    """

    def __init__(self, pinned, *, uploads_may_wait=False):
        super().__init__()
        self.pinned = pinned
        self.uploads_may_wait = uploads_may_wait
        self.downloads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten.copy_.default:
            source, target, queued = args[1], args[0].device, args[2:] == (True,)
        elif func is torch.ops.aten._to_copy.default:
            source, queued = args[0], kwargs.get("non_blocking")
            target = kwargs.get("device", source.device)
        else:
            devices = {x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
            assert len(devices) <= 1, f"{func} mixes devices"
            return func(*args, **kwargs)
        if source.device != target and (source.is_meta or not self.uploads_may_wait):
            assert queued, "a copy waits for the device"
            if source.is_meta:
                self.downloads += 1
                return torch.zeros(source.shape, dtype=source.dtype)
            pinned = {x.untyped_storage().data_ptr() for x in self.pinned}
            assert source.untyped_storage().data_ptr() in pinned, "an upload is not pinned"
        return func(*args, **kwargs)


class Graphs(TorchDispatchMode):
    """Stands in for capture. A replay runs no Python of the model: only the same kernels, on the
    same memory and with the same numbers.
    """

    def __init__(self, monkeypatch):
        from triton.runtime.interpreter import InterpretedFunction

        from baton.kernels.cuda import graphs

        super().__init__()
        self.replays = 0
        self._kernels = None
        monkeypatch.setattr(graphs, "capturer", lambda device: self._capture)
        monkeypatch.setattr(InterpretedFunction, "run", self.kernel(InterpretedFunction.run))

    def kernel(self, function):
        def recorded(*args, **kwargs):
            if self._kernels is not None:
                self._kernels.append(lambda: function(*args, **kwargs))
            with _disable_current_modes():
                return function(*args, **kwargs)

        return recorded

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a graph reads a value"
        result = func(*args, **kwargs or {})

        def again():
            fresh = func(*args, **kwargs or {})
            if torch.is_tensor(fresh) and fresh.data_ptr() != result.data_ptr():
                result.copy_(fresh)

        self._kernels.append(again)
        return result

    def _capture(self, work):
        work()
        kernels = self._kernels = []
        with self:
            work()
        self._kernels = None

        def replay():
            self.replays += 1
            for kernel in kernels:
                kernel()

        return replay


class FlashInferKernels:
    """Stands in for FlashInfer's compiled module, beneath its installed Python wrapper.

    It computes attention in torch from exactly the arguments that the kernel would get.
    """

    def __init__(self, monkeypatch, graphs=None):
        import flashinfer.prefill

        from baton.kernels.cuda import flash

        self.pinned = pretend_to_pin(monkeypatch)
        self.plan_buffers = []
        if graphs:
            self.paged_run = graphs.kernel(self.paged_run)
        monkeypatch.setattr(flash, "_why_no_build", lambda device: None)
        monkeypatch.setattr(flashinfer.prefill, "get_batch_prefill_module", self._module)

    def _module(self, backend, *variant):
        assert backend == "fa2"
        return self

    def plan(self, floats, ints, pinned, qo_indptr, kv_indptr, lengths, rows, spans, heads, *rest):
        kv_heads, page_size, in_graph, width = rest[:4]
        assert len(qo_indptr) == len(kv_indptr) == spans + 1
        assert rows == qo_indptr[-1]
        assert (kv_indptr.diff() == -(-lengths // page_size)).all()
        if in_graph:  # the tiles for which the planner takes room, however few the processors
            queries = (rows - spans + 1) * heads // kv_heads
            tile = 16 if queries <= 16 else 64 if queries <= 64 else 128
            tiles = -(-rows * heads // kv_heads // tile) + spans - 1
            assert heads * tiles * tile * (width + 1) * 4 <= len(floats)
        self.plan_buffers.append(pinned)
        schedule = torch.cat([qo_indptr, kv_indptr]).view(torch.uint8)
        pinned[: len(schedule)] = schedule
        ints[: len(schedule)].copy_(pinned[: len(schedule)], non_blocking=True)
        return [heads, kv_heads, page_size]

    def paged_run(self, floats, ints, plan, q, k, v, qo_indptr, kv_indptr, pages, last, *rest):
        out, lse, is_causal, layout, window = rest[:5]
        scale = rest[13]
        assert (layout, window) == (1, -1)  # HND, and no window
        assert plan == [q.shape[1], k.shape[1], k.shape[2]]
        assert {x.dtype for x in (qo_indptr, kv_indptr, pages, last)} == {torch.int32}
        assert {x.device for x in (k, v, qo_indptr, kv_indptr, pages, last, out)} == {q.device}
        if q.is_meta:
            return
        schedule = torch.cat([qo_indptr, kv_indptr]).view(torch.uint8)
        assert torch.equal(ints[: len(schedule)], schedule), "the plan is of another batch"
        spans = zip(pairwise(qo_indptr), pairwise(kv_indptr), last, strict=True)
        for (start, end), (first, stop), last_rows in spans:
            assert 1 <= last_rows <= k.shape[2]
            length = (stop - first - 1) * k.shape[2] + last_rows
            keys, values = (
                x[pages[first:stop]].transpose(0, 1).flatten(1, 2)[:, :length] for x in (k, v)
            )
            attended, mass = attend(q[start:end], keys, values, scale, is_causal)
            out[start:end] = attended
            if lse is not None:
                lse[start:end] = mass / math.log(2)


def attend(q, keys, values, scale, is_causal=True):
    """In float64, from `[rows, heads, width]` and two `[kv_heads, length, width]`.

    Returns the result, and the logarithm of each softmax's denominator.
    """
    keys, values = (x.double().repeat_interleave(q.shape[1] // len(x), 0) for x in (keys, values))
    scores = q.double().transpose(0, 1) @ keys.mT * scale
    if is_causal:
        future = torch.ones_like(scores, dtype=torch.bool).triu(keys.shape[1] - len(q) + 1)
        scores = scores.masked_fill(future, -torch.inf)
    return (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1).T
