"""Captures GPU work in CUDA graphs, whole or in pieces with eager calls between them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Protocol

import torch

Work = Callable[[], object]


class GraphRecorder(Protocol):
    """Records single graphs. They share one memory pool, so they must run one at a time."""

    def on_stream(self) -> AbstractContextManager[None]:
        """Returns the context in which to record. It waits for the GPU at both ends."""

    def begin(self) -> None:
        """Starts recording. From here on, kernels are not run."""

    def end(self) -> Work:
        """Stops recording, and returns the function that replays the graph."""


class GraphCapturer:
    """Turns work into a function that replays it.

    The work may call `run_eagerly`, which ends one graph and begins the next, as in vLLM's
    piecewise graphs.
    """

    def __init__(self, recorder: GraphRecorder) -> None:
        self._recorder = recorder
        self._pieces: list[Work] | None = None  # set while work is being captured

    def capture(self, work: Work) -> Work:
        """Runs `work` once, captures a second call, and returns the function that replays that."""
        # A capture cannot compile or load kernels, so a warm-up run does that first.
        with self._recorder.on_stream():
            work()
        pieces = self._pieces = []
        with _without_gc(), self._recorder.on_stream():
            self._recorder.begin()
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):  # the stream must leave capture mode in any case
                    self._recorder.end()
                raise
            finally:
                self._pieces = None
            pieces.append(self._recorder.end())

        def replay() -> None:
            for piece in pieces:
                piece()

        return replay

    def run_eagerly(self, call: Work) -> None:
        """Makes each replay call `call` from Python at this point. Outside a capture, it calls it.

        `call` must use only tensors that were allocated before the capture.
        """
        if self._pieces is None:
            call()
        else:
            self._pieces += self._recorder.end(), call
            self._recorder.begin()


def graph_capturer(device: torch.device) -> GraphCapturer | None:
    """Returns a capturer with a memory pool of its own, or None on a CPU."""
    return GraphCapturer(_CudaGraphRecorder(device)) if device.type == "cuda" else None


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All captures share a stream, because torch has only 32 and then hands out the same again."""
    return torch.cuda.Stream(device)


class _CudaGraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self._stream = _capture_stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        self._drop_cublas_workspaces()
        torch.cuda.empty_cache()  # the graphs' pool cannot reuse what a warm-up run has cached
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._drop_cublas_workspaces()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # In the default error mode, a call from NCCL's watchdog thread would abort the capture.
        self._graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")

    def end(self) -> Work:
        self._graph.capture_end()
        return self._graph.replay

    def _drop_cublas_workspaces(self) -> None:
        """Makes each capture allocate cuBLAS's workspace in the graphs' own memory pool.

        torch frees a stream's workspace when any graph that was captured on it is destroyed, such
        as a trial's. Graphs that shared the workspace would then write to freed memory.
        """
        torch.cuda.synchronize(self._stream.device)
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _without_gc() -> Iterator[None]:
    """Keeps finalizers out of a capture, which one that frees a graph or pinned memory aborts."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
