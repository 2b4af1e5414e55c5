"""Captures CUDA graphs, and chooses the batch sizes that get one."""

from collections.abc import Callable

import torch

_LARGEST = 512  # beyond this, a step takes longer than launching its kernels does

Work = Callable[[], object]
Capture = Callable[[Work], Work]  # runs the work, then records it, and returns its replay


def buckets(spans: int) -> list[int]:
    """In ascending order. A decode batch is padded to the next."""
    largest = min(spans, _LARGEST)
    sizes = 1, 2, 4, 8, 16, 24, 32, 48, *range(64, _LARGEST, 32)
    return [*(size for size in sizes if size < largest), largest]


def capturer(device: torch.device) -> Capture | None:
    """Its graphs share their memory, so they must run one at a time. A CPU has none."""
    if device.type != "cuda":
        return None
    stream, memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(work: Work) -> Work:
        # Compiling, loading and cuBLAS's workspace for this stream must all come before a capture.
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            work()
        torch.cuda.synchronize(device)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a call from NCCL's watchdog thread would spoil the capture.
        with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return capture
