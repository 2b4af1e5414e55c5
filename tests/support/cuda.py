"""Lets the CUDA backend's tests run on a GPU, or on a CPU with stand-ins for what it lacks."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from baton.extension import Extension
from baton.hisparse.extension import HiSparseExtension, adapt_model_config, make_config
from baton.kernels.interface import BatchLimits
from baton.models.config import parse_config
from baton.models.families import find_family
from baton.models.loading.loader import WeightLoader
from baton.models.loading.tensors import RandomTensorSource
from baton.models.shard import Shard
from baton.runner.model_runner import ModelRunner
from baton.runner.request_states import InputSpan
from baton.speculative.drafters.standalone import StandaloneDraftModel
from baton.startup.load import load_model
from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling
from tests.support.checkpoints import SHAPE

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# Changes to a family's tiny shape that make it one that FlashInfer supports.
FOR_FLASHINFER = {
    "gemma3_text": {"head_dim": 256, "query_pre_attn_scalar": 256},
    "gpt_oss": {"head_dim": 64},
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64},
}


def load_cuda(model, **settings):
    """Loads a model on the CUDA backend, with small pools."""
    small = {"max_total_tokens": 1024, "max_running_requests": 8, "staging_size_mb": 4}
    small["speculative_algorithm"] = "none"  # drafts need more graphs, which are slow to interpret
    small["disable_prefill_cuda_graph"] = True  # and so are these
    where = {"role": "unified", "device": DEVICE.type, "kernel_backend": "cuda"}
    return load_model(WorkerSettings(model_path=str(model), **where, **small | settings))


def random_executor(
    backend,
    sampler,
    *,
    spans=2,
    rows=256,
    context_length=256,
    kv="auto",
    hisparse=False,
    drafts=False,
    **shape,
):
    """Returns a `ModelRunner` with random weights, by default for a Qwen3 with biases.

    Its pools hold 256 tokens, in pages of 16. With `drafts`, the model is also its own draft model.
    """
    written = SHAPE | {"model_type": "qwen3", "attention_bias": "model_type" not in shape} | shape
    family = find_family(written)
    settings = WorkerSettings(model_path="none", role="unified", enable_hisparse=hisparse)
    config = adapt_model_config(parse_config(written, family.DEFAULTS, kv), settings)
    loader = WeightLoader(
        RandomTensorSource(), config, Shard(), backend, context_length, lambda count: None
    )
    model = family.build(config, loader)
    groups = model.kv_groups(str(backend.dtype).removeprefix("torch."), 16)
    limits = BatchLimits(rows, spans, context_length)
    extension = Extension()
    if sparse := make_config(config, groups, settings, limits):
        sparse = replace(sparse, num_buffers=spans, prefill_scratch_tokens=spans * context_length)
        sparse = replace(sparse, max_drafts=spans)
        extension = HiSparseExtension(sparse, groups[sparse.group_index])
    draft_groups = [replace(each, drafter_id="same") for each in groups if drafts]
    return ModelRunner(
        model.forward,
        backend,
        sampler,
        groups=[*groups, *draft_groups],
        hooks=extension.runner_hooks(limits),
        pool_tokens=256,
        staging=torch.zeros(2**25, dtype=torch.uint8, device=backend.device),
        limits=limits,
        vocab_size=config.vocab_size,
        create_draft_model=partial(StandaloneDraftModel, model) if drafts else None,
    )


def idle_spans(executor, count, start, end):
    """Returns spans for a device that computes nothing. All their KV is in page 0."""
    pages = [np.zeros(2 if g.spec.is_recurrent else end, np.int32) for g in executor._groups]
    tokens, sampling = np.zeros(end, np.int32), Sampling(temperature=count)
    return [
        InputSpan(index, start, end, tokens, False, start, pages, sampling)
        for index in range(count)
    ]


def pretend_to_pin(monkeypatch):
    """Allocates ordinary memory in place of pinned memory, and returns a list of those tensors."""
    pinned, empty = [], torch.empty

    def unpinned(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        if pin_memory:
            pinned.append(tensor)
        return tensor

    monkeypatch.setattr(torch, "empty", unpinned)
    return pinned


def skip_launches(monkeypatch):
    """Makes Triton launches do nothing, for the `meta` device. Returns a list of their names."""
    seen = []

    def launcher(kernel, grid):
        def launch(*arguments, **constants):
            assert all(x.is_meta for x in arguments if torch.is_tensor(x))
            seen.append(kernel.__name__)

        return launch

    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", launcher)
    return seen


def replay_in_python(monkeypatch, replay=None):
    """Makes each replay of a graph run the captured function again, or else call `replay`."""
    from baton.kernels.cuda import graphs

    def capture(work):
        work()
        return replay or work

    capturer = SimpleNamespace(capture=capture, run_eagerly=lambda call: call())
    monkeypatch.setattr(graphs, "graph_capturer", lambda device: capturer)


class Traffic(TorchDispatchMode):
    """Fails on any operation that would synchronize with the GPU or that mixes devices.

    The `meta` device stands in for the GPU. Reading a value from it fails by itself, and an
    asynchronous copy from it gives zeros.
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
    """Stands in for the `GraphRecorder` of a GPU.

    Like a real graph, a replay runs none of the model's Python. It only repeats the same kernels,
    with the same memory and the same scalar arguments.
    """

    def __init__(self, monkeypatch):
        from triton.runtime.interpreter import InterpretedFunction

        from baton.kernels.cuda import graphs

        super().__init__()
        self.replays = 0
        self._kernels = None
        monkeypatch.setattr(graphs, "graph_capturer", lambda device: graphs.GraphCapturer(self))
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
            results = tree_leaves(func(*args, **kwargs or {})), tree_leaves(result)
            for fresh, old in zip(*results, strict=True):
                if torch.is_tensor(fresh) and fresh.data_ptr() != old.data_ptr():
                    old.copy_(fresh)

        self._kernels.append(again)
        return result

    on_stream = staticmethod(nullcontext)

    def begin(self):
        self._kernels = []
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)
        kernels, self._kernels = self._kernels, None

        def replay():
            self.replays += 1
            for kernel in kernels:
                kernel()

        return replay


def attend(q, keys, values, scale, is_causal=True, window=None):
    """Computes attention in float64, for q `[tokens, heads, dim]` and K, V `[kv_heads, len, dim]`.

    Returns the output, and the log-sum-exp of each query's scores.
    """
    keys, values = (x.double().repeat_interleave(q.shape[1] // len(x), 0) for x in (keys, values))
    scores = q.double().transpose(0, 1) @ keys.mT * scale
    if is_causal:
        future = torch.ones_like(scores, dtype=torch.bool).triu(keys.shape[1] - len(q) + 1)
        scores = scores.masked_fill(future, -torch.inf)
    if window:
        past = torch.ones_like(scores, dtype=torch.bool).tril(keys.shape[1] - len(q) - window)
        scores = scores.masked_fill(past, -torch.inf)
    return (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1).T
