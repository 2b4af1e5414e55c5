"""Runs a model on the GPU: decode batches replay a CUDA graph, and other batches run eagerly."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from baton.distributed.collectives import Collectives
from baton.kernels.cuda.attention.metadata import CASCADE_MIN_SPANS, AttentionBackend
from baton.kernels.cuda.batch_metadata import BatchMetadataBuilder
from baton.kernels.cuda.hisparse.forward import HiSparseForward, HiSparseWorkspace
from baton.kernels.cuda.moe.experts import fused_moe
from baton.kernels.cuda.ops import AttentionWorkspace, CudaOps
from baton.kernels.idle import run_idle_forward
from baton.kernels.interface import ForwardBatch, Ops

_MAX_CAPTURE_SIZE = 512  # a larger batch takes longer to compute than its kernels take to launch

Work = Callable[[], object]
# Runs the work once, captures it in a graph, and returns the function that replays the graph.
CaptureFn = Callable[[Work], Work]


def capture_sizes(max_num_spans: int) -> list[int]:
    """Returns the batch sizes that get a graph, ascending. A batch is padded to the next one."""
    largest = min(max_num_spans, _MAX_CAPTURE_SIZE)
    sizes = 1, 2, 4, 8, 16, 24, 32, 48, *range(64, _MAX_CAPTURE_SIZE, 32)
    return [*(size for size in sizes if size < largest), largest]


def graph_capturer(device: torch.device) -> CaptureFn | None:
    """Returns a function that captures CUDA graphs, or None on a CPU.

    Its graphs share one memory pool, so they must run one at a time.
    """
    if device.type != "cuda":
        return None
    stream, memory_pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(work: Work) -> Work:
        # A capture cannot compile or load kernels, or allocate cuBLAS's workspace for this stream.
        # A warm-up run does all that first.
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            work()
        torch.cuda.synchronize(device)
        graph = torch.cuda.CUDAGraph()
        # In the default error mode, a call from NCCL's watchdog thread would abort the capture.
        with torch.cuda.graph(graph, memory_pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return capture


class CudaForward:
    """The compiled forward function that `CudaBackend.compile` returns.

    Each call uploads the batch's metadata and plans its attention. If a graph was captured for the
    batch's size, the metadata goes to the fixed addresses that the graph reads, and the graph is
    replayed. Otherwise the model runs eagerly on a `CudaOps`.
    """

    def __init__(
        self,
        forward: Callable[[Ops], Tensor],
        builder: BatchMetadataBuilder,
        attention_backends: Mapping[int, AttentionBackend],
        workspace: AttentionWorkspace,
        collectives: Collectives | None,
        hisparse: HiSparseWorkspace | None,
        dtype: torch.dtype,
    ) -> None:
        self._forward = forward
        self._builder = builder
        self._attention_backends = attention_backends  # by KV group
        self._workspace = workspace
        self._collectives = collectives
        self._hisparse = hisparse
        self._dtype = dtype
        self._dispatcher = collectives.moe_dispatcher if collectives else None
        self._cascade_groups = [i for i, each in attention_backends.items() if each.can_cascade]
        if self._dispatcher and self._dispatcher.ep_group:
            self._cascade_groups = []  # DP groups that share experts must all replay the same graph
        self._graph_sizes: list[int] = []
        self._graphs: dict[tuple[int, bool], Work] = {}  # by (batch size, uses cascade attention)
        self._input_ids = self._logits = torch.empty(0)  # the graphs' input and output buffers

    def capture(self, capture: CaptureFn, graph_sizes: list[int], num_kv_groups: int) -> None:
        """Captures the decode graphs, on batches of padding only, which write no KV."""
        self._graph_sizes, largest = graph_sizes, graph_sizes[-1]
        self._input_ids = self._workspace.memory.new_zeros(largest, dtype=torch.int32)
        self._builder.allocate_graph_buffer(largest)
        batch = ForwardBatch.empty(self._input_ids.device, num_kv_groups)
        for size in reversed(graph_sizes):  # smaller graphs then reuse the larger ones' memory
            if self._dispatcher:
                self._dispatcher.pad_step_shape(size)
            may_cascade = self._cascade_groups and size >= CASCADE_MIN_SPANS
            for is_cascade in (False, True) if may_cascade else (False,):
                ops, _ = self._prepare(batch, size, capture_cascade=is_cascade)
                self._graphs[size, is_cascade] = capture(partial(self._forward_to_buffer, ops))

    def __call__(self, batch: ForwardBatch) -> Tensor:
        num_tokens, graph_size = len(batch.input_ids), self._graph_size(batch)
        if graph_size is None and not num_tokens:
            empty = batch.input_ids.to(self._dtype)
            return run_idle_forward(self._forward, self._idle_moe(batch), empty)
        ops, is_cascade = self._prepare(batch, graph_size)
        if graph_size is None:
            try:
                return self._forward(ops)
            finally:
                if ops.hisparse:
                    ops.hisparse.wait_for_write_back()
        self._input_ids[:num_tokens].copy_(batch.input_ids)
        self._graphs[graph_size, is_cascade]()
        return self._logits[:num_tokens]

    def _graph_size(self, batch: ForwardBatch) -> int | None:
        """Returns the size of the graph to replay, or None to run eagerly.

        DP groups that share experts all take the graph for the largest of their batches. If any of
        them cannot use a graph, none does.
        """
        dp_shape = self._dispatcher.step_shape if self._dispatcher else None
        num_tokens = max(dp_shape.num_tokens) if dp_shape else len(batch.input_ids)
        index = bisect_left(self._graph_sizes, num_tokens)
        if index == len(self._graph_sizes) or not (dp_shape or batch).is_decode:
            return None
        return self._graph_sizes[index]

    def _idle_moe(self, batch: ForwardBatch) -> Callable[..., Tensor]:
        """Returns `Ops.moe` for an empty batch, which only serves other DP groups' tokens."""
        return lambda x, logits, routing, weight, glu: fused_moe(
            x, logits, batch.input_ids, routing, weight, glu, collectives=self._collectives
        )

    def _prepare(
        self, batch: ForwardBatch, graph_size: int | None, *, capture_cascade: bool = False
    ) -> tuple[CudaOps, bool]:
        """Uploads the metadata and plans attention. Also returns whether the plan is a cascade.

        With a `graph_size`, the batch is padded to that size and goes to the graphs' buffers.
        `capture_cascade` plans a cascade over one dummy page, so that its kernels can be captured.
        """
        by_group = self._builder.attention_metadata(batch)
        prefix_pages = {
            index: 1 if capture_cascade else by_group[index].num_cascade_pages()
            for index in self._cascade_groups
        }
        if not all(prefix_pages.values()):  # a graph has a cascade in all of these groups or none
            prefix_pages = {}
        metadata = self._builder.build(batch, by_group, graph_size)
        num_tokens, attn_fns = graph_size or len(batch.input_ids), {}
        for index, backend in self._attention_backends.items():
            num_pages = prefix_pages.get(index, 0)
            prefix = by_group[index].prefix(num_pages, num_tokens) if num_pages else None
            # Without a cascade no pages are shared, and the suffix is the whole context.
            suffix = by_group[index].suffix(num_pages).padded(num_tokens)
            attn_fns[index] = backend.plan(suffix, prefix, for_graph=bool(graph_size))
        input_ids = self._input_ids[:graph_size] if graph_size else batch.input_ids
        hisparse = HiSparseForward(self._hisparse, batch, graph_size) if self._hisparse else None
        ops = CudaOps(
            input_ids, metadata, attn_fns, self._workspace, self._collectives, self._dtype, hisparse
        )
        return ops, bool(prefix_pages)

    def _forward_to_buffer(self, ops: CudaOps) -> None:
        logits = self._forward(ops)
        if not len(self._logits):  # the first call is the largest graph's warm-up, and not captured
            self._logits = torch.empty_like(logits)
        self._logits[: len(logits)].copy_(logits)
