"""Runs a model on the GPU: decode batches replay a CUDA graph, and other batches run eagerly."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from baton.distributed.collectives import Collectives
from baton.kernels.cuda.attention.metadata import CASCADE_MIN_SPANS, AttentionBackend
from baton.kernels.cuda.batch_metadata import BatchMetadataBuilder
from baton.kernels.cuda.graphs import GraphCapturer, Work
from baton.kernels.cuda.hisparse.forward import HiSparseForward, HiSparseWorkspace
from baton.kernels.cuda.kernel_choice import ChosenKernels
from baton.kernels.cuda.moe.layer import fused_moe
from baton.kernels.cuda.ops import AttentionWorkspace, CudaOps
from baton.kernels.idle import run_idle_forward
from baton.kernels.interface import ForwardBatch, Ops

_MAX_CAPTURE_SIZE = 512  # a larger batch takes longer to compute than its kernels take to launch


class GraphKey(NamedTuple):
    """Says which batches a graph runs."""

    size: int  # in tokens
    is_cascade: bool
    has_logits: bool


def capture_sizes(max_num_spans: int) -> list[int]:
    """Returns the batch sizes that get a graph, ascending. A batch is padded to the next one."""
    largest = min(max_num_spans, _MAX_CAPTURE_SIZE)
    sizes = 1, 2, 4, 8, 16, 24, 32, 48, *range(64, _MAX_CAPTURE_SIZE, 32)
    return [*(size for size in sizes if size < largest), largest]


class CudaForward:
    """The compiled forward function that `CudaBackend.compile` returns.

    Each call uploads the batch's metadata and plans its attention. If a graph was captured for the
    batch's size, the metadata goes to the fixed addresses that the graph reads, and the graph is
    replayed. Otherwise the model runs eagerly on a `CudaOps`.

    A graph's size counts tokens, so steps with drafts replay the same graphs as those without. A
    draft model's graphs run any batch that fits, and it has a second set for those without logits.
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
        kernels: ChosenKernels,
        *,
        is_draft_model: bool,
        has_sharded_experts: bool,
    ) -> None:
        self._forward = forward
        self._builder = builder
        self._attention_backends = attention_backends  # by KV group
        self._workspace = workspace
        self._collectives = collectives
        self._hisparse = hisparse
        self._dtype = dtype
        self._kernels = kernels
        self._is_draft_model = is_draft_model
        dispatcher = collectives.moe_dispatcher if collectives and has_sharded_experts else None
        # It is set if this model exchanges tokens with other DP groups.
        self._dispatcher = dispatcher if dispatcher and dispatcher.ep_group else None
        self._cascade_groups = [i for i, each in attention_backends.items() if each.can_cascade]
        # Such groups must all replay the same graph, and a draft model has enough graphs already.
        if self._dispatcher or is_draft_model:
            self._cascade_groups = []
        self._graph_sizes: list[int] = []
        self._graphs: dict[GraphKey, Work] = {}
        self._input_ids = self._logits = torch.empty(0)  # the graphs' input and output buffers

    def capture(self, capturer: GraphCapturer, graph_sizes: list[int], num_kv_groups: int) -> None:
        """Captures the decode graphs, on batches of padding only, which write no KV."""
        self._graph_sizes, largest = graph_sizes, graph_sizes[-1]
        self._input_ids = self._workspace.memory.new_zeros(largest, dtype=torch.int32)
        self._builder.allocate_graph_buffer(largest)
        batch = ForwardBatch.empty(self._input_ids.device, num_kv_groups)
        for size in reversed(graph_sizes):  # smaller graphs then reuse the larger ones' memory
            keys = [GraphKey(size, is_cascade=False, has_logits=True)]
            if self._cascade_groups and size >= CASCADE_MIN_SPANS:
                keys.append(GraphKey(size, is_cascade=True, has_logits=True))
            if self._is_draft_model:
                keys.append(GraphKey(size, is_cascade=False, has_logits=False))
            for key in keys:
                if self._dispatcher:
                    self._dispatcher.pad_step_shape(size, has_logits=key.has_logits)
                ops, _ = self._prepare(batch, key)
                self._graphs[key] = capturer.capture(partial(self._forward_to_buffer, ops))

    def __call__(self, batch: ForwardBatch) -> Tensor:
        num_tokens, graph = len(batch.input_ids), self._choose_graph(batch)
        if graph is None and not num_tokens:
            empty = batch.input_ids.to(self._dtype)
            return run_idle_forward(self._forward, self._idle_moe(batch), empty)
        ops, is_cascade = self._prepare(batch, graph)
        if graph is None:
            try:
                return self._forward(ops)
            finally:
                if ops.hisparse:
                    ops.hisparse.wait_for_write_back()
        self._input_ids[:num_tokens].copy_(batch.input_ids)
        self._graphs[graph._replace(is_cascade=is_cascade)]()
        return self._logits[: len(batch.logits_indices)]

    def _choose_graph(self, batch: ForwardBatch) -> GraphKey | None:
        """Returns the graph to replay if there is no cascade, or None to run eagerly.

        DP groups that share experts all take the graph for the largest of their batches. If any of
        them cannot use a graph, none does.
        """
        dp_shape = self._dispatcher.step_shape if self._dispatcher else None
        num_tokens = max(dp_shape.num_tokens) if dp_shape else len(batch.input_ids)
        index = bisect_left(self._graph_sizes, num_tokens)
        if not num_tokens or index == len(self._graph_sizes):
            return None
        if self._is_draft_model:
            has_logits = any(
                dp_shape.num_output_tokens if dp_shape else [len(batch.logits_indices)]
            )
            return GraphKey(self._graph_sizes[index], is_cascade=False, has_logits=has_logits)
        if not (dp_shape or batch).is_decode:
            return None
        return GraphKey(self._graph_sizes[index], is_cascade=False, has_logits=True)

    def _idle_moe(self, batch: ForwardBatch) -> Callable[..., Tensor]:
        """Returns `Ops.moe` for an empty batch, which only serves other DP groups' tokens."""
        return lambda x, logits, routing, weight, glu: fused_moe(
            x, logits, batch.input_ids, routing, weight, glu, collectives=self._collectives
        )

    def _prepare(self, batch: ForwardBatch, graph: GraphKey | None) -> tuple[CudaOps, bool]:
        """Uploads the metadata and plans attention. Also returns whether the plan is a cascade.

        With a `graph`, the batch is padded to its size and goes to the graphs' buffers. A graph
        with `is_cascade` is being captured, and gets a cascade over one dummy page.
        """
        graph_size, num_graph_logits = graph.size if graph else None, None
        if graph and self._is_draft_model:
            num_graph_logits = graph.size if graph.has_logits else 0
        by_group = self._builder.attention_metadata(batch)
        metadata = self._builder.build(batch, by_group, graph_size, num_graph_logits)
        if graph and metadata.state_tables:
            by_group = {index: each.merged() for index, each in by_group.items()}
        prefix_pages = {
            index: 1 if graph and graph.is_cascade else by_group[index].num_cascade_pages()
            for index in self._cascade_groups
        }
        if not all(prefix_pages.values()):  # a graph has a cascade in all of these groups or none
            prefix_pages = {}
        num_tokens, attn_fns = graph_size or len(batch.input_ids), {}
        for index, backend in self._attention_backends.items():
            num_pages = prefix_pages.get(index, 0)
            prefix = by_group[index].prefix(num_pages, num_tokens) if num_pages else None
            # Without a cascade no pages are shared, and the suffix is the whole context.
            suffix = by_group[index].suffix(num_pages)
            suffix = suffix.padded(graph_size) if graph_size else suffix
            attn_fns[index] = backend.plan(suffix, prefix, for_graph=bool(graph_size))
        input_ids = self._input_ids[:graph_size] if graph_size else batch.input_ids
        hisparse = HiSparseForward(self._hisparse, batch, graph_size) if self._hisparse else None
        ops = CudaOps(
            *(input_ids, metadata, attn_fns, self._workspace, self._collectives, self._dtype),
            *(self._kernels, hisparse),
        )
        return ops, bool(prefix_pages)

    def _forward_to_buffer(self, ops: CudaOps) -> None:
        logits = self._forward(ops)
        if not len(self._logits):  # the first call is the largest graph's warm-up, and not captured
            self._logits = torch.empty_like(logits)
        self._logits[: len(logits)].copy_(logits)
