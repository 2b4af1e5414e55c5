"""Runs a model on the GPU: a batch replays CUDA graphs if any fit it, or else runs eagerly."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton.distributed.moe_dispatch import RunEagerly, run_now
from baton.kernels.cuda.attention.metadata import AttentionFn, AttentionMetadata
from baton.kernels.cuda.attention.page_tails import clean_page_tails
from baton.kernels.cuda.attention.piecewise import PiecewiseAttention
from baton.kernels.cuda.batch_metadata import BatchMetadataBuilder
from baton.kernels.cuda.graph_shapes import GraphKey, GraphSet
from baton.kernels.cuda.graphs import GraphCapturer, Work
from baton.kernels.cuda.hisparse.forward import HiSparseForward, HiSparseWorkspace
from baton.kernels.cuda.kernel_choice import ChosenKernels
from baton.kernels.cuda.moe.layer import fused_moe
from baton.kernels.cuda.ops import AttentionWorkspace, CudaOps
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.selector import release_memory
from baton.kernels.idle import run_idle_forward
from baton.kernels.interface import ForwardBatch, Ops


class CudaForward:
    """The compiled forward function that `CudaBackend.compile` returns.

    Each call uploads the batch's metadata and plans its attention. If a graph was captured for the
    batch's size, the metadata goes to the fixed addresses that the graph reads, and the graph is
    replayed. Otherwise the model runs eagerly on a `CudaOps`.
    """

    def __init__(
        self,
        forward: Callable[[Ops], Tensor],
        context: TrialContext,
        kernels: ChosenKernels,
        hisparse: HiSparseWorkspace | None,
    ) -> None:
        trace, collectives = context.trace, context.collectives
        self._forward = forward
        self._trace = trace
        self._kernels = kernels
        self._attention_backends = backends = kernels.attention.backends  # by KV group
        self._hisparse = hisparse
        self._collectives = collectives
        self._dtype = context.dtype
        context_length = context.limits.context_length
        self._builder = BatchMetadataBuilder(
            {index: pool.group for index, pool in trace.pools.items()},
            *(trace.attention_layers, context_length, context.device),
            marks_logits_padding=trace.has_moe_on_logits_rows,
        )
        memory = torch.empty(trace.workspace_words, dtype=torch.float32, device=context.device)
        self._workspace = AttentionWorkspace(memory, context_length)
        dispatcher = (
            collectives.moe_dispatcher if collectives and trace.has_sharded_experts else None
        )
        # It is set if this model exchanges tokens with other DP groups.
        self._dispatcher = dispatcher if dispatcher and dispatcher.ep_group else None
        self._cascade_groups = [i for i, each in backends.items() if each.can_cascade]
        # Such groups must all replay the same graph, and a draft model has enough graphs already.
        if self._dispatcher or trace.is_draft_model:
            self._cascade_groups = []
        self._run_eagerly: RunEagerly = run_now
        self._graph_set = GraphSet()
        self._graphs: dict[GraphKey, Work] = {}
        self._input_ids = self._logits = torch.empty(0)  # the graphs' input and output buffers

    def capture(self, capturer: GraphCapturer, graph_set: GraphSet, num_kv_groups: int) -> None:
        """Captures the graphs, on batches of padding only, which write no KV."""
        self._graph_set = replace(graph_set, has_cascades=bool(self._cascade_groups))
        self._run_eagerly = capturer.run_eagerly
        keys = list(self._graph_set)
        max_size = max(key.size for key in keys)
        self._input_ids = self._workspace.memory.new_zeros(max_size, dtype=torch.int32)
        self._builder.allocate_graph_buffer(max_size, max(k.num_spans or k.size for k in keys))
        self._piecewise = PiecewiseAttention(capturer, self._value_dims())
        max_rows = max(key.num_logits_rows or key.size for key in keys)
        batch = ForwardBatch.empty(self._input_ids.device, num_kv_groups)

        def prepare(key: GraphKey) -> Work:
            if self._dispatcher:
                drops_rows = key.num_logits_rows is not None and self._trace.has_moe_on_logits_rows
                num_outputs = key.num_logits_rows if drops_rows else None
                self._dispatcher.pad_step_shape(key.size, num_outputs)
            return partial(self._forward_to_buffer, self._prepare(batch, key)[0], max_rows)

        for key in keys:
            self._graphs[key] = capturer.capture(prepare(key))
        if self._dispatcher:
            # No step that fits a graph runs eagerly here, so the warm-up runs' memory is not needed
            # again, and must not be taken from the KV pools.
            release_memory(self._input_ids.device)
        elif keys[0].is_prefill:
            # A step of this size can also run eagerly, with memory beside the graphs'. This makes
            # the worker's measurement include it, even if its largest step fits a graph.
            prepare(keys[0])()

    def __call__(self, batch: ForwardBatch) -> Tensor:
        num_tokens, graph = len(batch.input_ids), self._choose_graph(batch)
        if graph is None and not num_tokens:
            empty = batch.input_ids.to(self._dtype)
            return run_idle_forward(self._forward, self._idle_moe(batch), empty)
        ops, graph = self._prepare(batch, graph)
        if graph is None:
            try:
                return self._forward(ops)
            finally:
                if ops.hisparse:
                    ops.hisparse.wait_for_write_back()
        for pool in self._trace.pools.values():
            pool.layers.wait_for_loads()
        self._input_ids[:num_tokens].copy_(batch.input_ids)
        self._graphs[graph]()
        return self._logits[: len(batch.logits_indices)]

    def _choose_graph(self, batch: ForwardBatch) -> GraphKey | None:
        """Returns the graph to replay if there is no cascade, or None to run eagerly.

        DP groups that share experts all take the graph for the largest of their batches, so their
        choice must depend on nothing else.
        """
        if self._dispatcher:
            shape = self._dispatcher.step_shape
            num_tokens, has_logits = max(shape.num_tokens), any(shape.num_output_tokens)
            return self._graph_set.choose(
                num_tokens, is_decode=shape.is_decode, has_logits=has_logits
            )
        # An eager step starts on the first layer while the host tier still loads the later ones.
        if any(pool.layers.pending_loads for pool in self._trace.pools.values()):
            return None
        if any(each.prefers_eager(batch) for each in self._kernels.unabsorbed_mla.values()):
            return None
        num_tokens, has_logits = len(batch.input_ids), bool(len(batch.logits_indices))
        return self._graph_set.choose(num_tokens, is_decode=batch.is_decode, has_logits=has_logits)

    def _idle_moe(self, batch: ForwardBatch) -> Callable[..., Tensor]:
        """Returns `Ops.moe` for an empty batch, which only serves other DP groups' tokens."""
        return lambda x, logits, routing, weight, glu: fused_moe(
            *(x, logits, batch.input_ids, routing, weight, glu),
            collectives=self._collectives,
            exchange=self._kernels.token_exchange,
        )

    def _prepare(
        self, batch: ForwardBatch, graph: GraphKey | None
    ) -> tuple[CudaOps, GraphKey | None]:
        """Uploads the metadata and plans attention. Also returns the graph that fits that plan.

        With a `graph`, the batch is padded to its size and goes to the graphs' buffers.
        """
        by_group = self._builder.attention_metadata(batch)
        for index in self._kernels.attention.reads_whole_pages:
            clean_page_tails(self._trace.pools[index].memory, by_group[index])
        metadata = self._builder.build(batch, by_group, graph)
        num_tokens, unabsorbed = len(batch.input_ids), None
        if graph is None:
            for index, planner in self._kernels.unabsorbed_mla.items():
                if unabsorbed := planner.plan(by_group[index]):
                    del by_group[index]  # only the spans that stay absorbed need its plan
                    if unabsorbed.absorbed_metadata:
                        by_group[index] = unabsorbed.absorbed_metadata
            attn_fns, _ = self._plan_attention(by_group, num_tokens, None)
        elif graph.is_prefill:
            planned = self._plan_attention(by_group, num_tokens, None)[0] if num_tokens else {}
            self._piecewise.set_step(planned, num_tokens)
            attn_fns = self._piecewise.for_capture
        else:
            if metadata.state_tables:
                by_group = {index: each.merged() for index, each in by_group.items()}
            attn_fns, is_cascade = self._plan_attention(by_group, graph.size, graph)
            graph = graph._replace(is_cascade=is_cascade)
        graph_size = graph.size if graph else None
        input_ids = self._input_ids[:graph_size] if graph_size else batch.input_ids
        hisparse = HiSparseForward(self._hisparse, batch, graph_size) if self._hisparse else None
        ops = CudaOps(
            *(input_ids, metadata, attn_fns, self._workspace, self._collectives, self._dtype),
            *(self._kernels, hisparse, self._run_eagerly, unabsorbed),
        )
        return ops, graph

    def _plan_attention(
        self, by_group: Mapping[int, AttentionMetadata], num_tokens: int, graph: GraphKey | None
    ) -> tuple[dict[int, AttentionFn], bool]:
        """Plans each group, for a decode `graph` if given. Also returns whether it is a cascade.

        A graph with `is_cascade` is being captured, and gets a cascade over one dummy page.
        """
        prefix_pages = {
            index: 1 if graph and graph.is_cascade else by_group[index].num_cascade_pages()
            for index in self._cascade_groups
        }
        if not all(prefix_pages.values()):  # a graph has a cascade in all of these groups or none
            prefix_pages = {}
        attn_fns = {}
        for index, backend in self._attention_backends.items():
            if index not in by_group:
                continue
            num_pages = prefix_pages.get(index, 0)
            prefix = by_group[index].prefix(num_pages, num_tokens) if num_pages else None
            # Without a cascade no pages are shared, and the suffix is the whole context.
            suffix = by_group[index].suffix(num_pages)
            suffix = suffix.padded(graph.size) if graph else suffix
            attn_fns[index] = backend.plan(suffix, prefix, for_graph=bool(graph))
        return attn_fns, bool(prefix_pages)

    def _value_dims(self) -> dict[int, int]:
        """Returns the size of a head in the result of each group's planned attention."""
        sizes = {index: layer.head_dim for index, layer in self._trace.attention_layers.items()}
        sizes |= {index: layer.value_dim for index, layer in self._trace.dense_mla_layers.items()}
        return {index: sizes[index] for index in self._attention_backends}

    def _forward_to_buffer(self, ops: CudaOps, max_rows: int) -> None:
        logits = self._forward(ops)
        if not len(self._logits):  # the first call is the first graph's warm-up, and not captured
            self._logits = logits.new_empty(max_rows, logits.shape[1])
        self._logits[: len(logits)].copy_(logits)
