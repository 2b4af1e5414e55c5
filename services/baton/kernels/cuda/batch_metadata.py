"""The device tensors that tell the kernels where a batch's tokens and pages are.

They are built on the host and uploaded in one copy for each step. For a CUDA graph, the batch is
padded as `GraphKey` says, and the tensors go to the addresses that the graph was captured with. All
tensors are int32.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention.metadata import AttentionMetadata, max_decode_pages
from baton.kernels.cuda.graph_shapes import GraphKey
from baton.kernels.interface import ForwardBatch, Ints
from baton.kernels.streams import ALIGNMENT, upload


@dataclass(frozen=True)
class TokenMetadata:
    """Each token's position and span. Kernels must write no KV for a padding token."""

    positions: Tensor  # [num_tokens]; -1 for padding
    span_indices: Tensor  # [num_tokens]
    query_start_loc: Tensor  # [num_spans + 1]
    # Upper bounds, for sizing grids and workspaces. In a graph they hold for all its batches.
    max_query_len: int
    max_seq_len: int
    in_graph: bool = False  # if so, the host does not know the lengths that a replay will have


@dataclass(frozen=True)
class StateBlockTable:
    """The block table of a recurrent group: each span's source page and target page."""

    pages: Tensor  # [num_spans, 2]; a graph needs its stride to stay the same between steps
    on_host: tuple[Ints, Ints] | None = None  # `query_start_loc` and `pages`; None in a graph


@dataclass(frozen=True)
class BatchMetadata:
    """Everything that `CudaOps` needs to know about a batch, on the device.

    The mappings are keyed by KV group, and each group is in exactly one of them.
    """

    tokens: TokenMetadata
    logits_indices: Tensor | None  # None if the logits of all tokens are wanted
    slot_mappings: Mapping[int, Tensor]  # for groups with K and V: [num_tokens]; -1 for padding
    state_tables: Mapping[int, StateBlockTable]  # for recurrent groups
    page_offsets: Mapping[int, Tensor]  # for latent groups: [num_spans]; see `PagedLayer`
    # The block tables of all latent groups and spans, concatenated so that no padding is uploaded.
    pages: Tensor
    # For an MoE layer that has only a graph's logits rows: negative for the rows that are padding.
    logits_padding: Tensor | None = None


class BatchMetadataBuilder:
    """Builds and uploads the `BatchMetadata` of each step.

    `attention_groups` are the KV groups that `Ops.attention` uses. Every other group that is not
    recurrent is a *latent* group, which has one head and one part.
    """

    def __init__(
        self,
        groups: Mapping[int, KVCacheGroup],
        attention_groups: Collection[int],
        context_length: int,
        device: torch.device,
        *,
        marks_logits_padding: bool = False,
    ) -> None:
        self._marks_logits_padding = marks_logits_padding
        self._groups = groups
        self._context_length = context_length
        self._device = device
        self._attention = list(attention_groups)
        self._recurrent = [i for i, group in groups.items() if group.spec.is_recurrent]
        self._latent = [i for i in groups if i not in {*attention_groups, *self._recurrent}]
        self._graph_buffer: Tensor | None = None

    def allocate_graph_buffer(self, max_tokens: int, max_spans: int) -> None:
        """Allocates the buffer from which graphs of up to these sizes read their metadata."""
        per_span = (max_decode_pages(self._groups[i], self._context_length) for i in self._latent)
        pages = sum(max_spans * (each + 1) + max_tokens for each in per_span)
        # Apart from the pages, there is an array for each group and at most six more. None has more
        # than two int32 for each token or span.
        array_bytes = 8 * max(max_tokens, max_spans) + 2 * ALIGNMENT
        size = 4 * pages + (len(self._groups) + 6) * array_bytes
        self._graph_buffer = torch.empty(size, dtype=torch.uint8, device=self._device)

    def attention_metadata(self, batch: ForwardBatch) -> dict[int, AttentionMetadata]:
        """Returns the host-side metadata of each group that is not recurrent."""
        paged = *self._attention, *self._latent
        return {i: AttentionMetadata.from_batch(batch, i, self._groups[i]) for i in paged}

    def build(
        self, batch: ForwardBatch, by_group: Mapping[int, AttentionMetadata], graph: GraphKey | None
    ) -> BatchMetadata:
        """Uploads a batch's metadata. With a `graph`, it is padded for that graph."""
        span_indices, positions = batch.locate_tokens()
        per_token = [by_group[i].slot_mapping(span_indices, positions) for i in self._attention]
        per_span = [batch.block_tables[i] for i in self._recurrent]
        page_lists = [np.zeros(1, np.int32)]  # an empty tensor has no address for a graph to keep
        for index in self._latent:
            metadata = by_group[index]
            page_starts, pages = metadata.page_lists()
            skipped_pages = metadata.skipped_rows // metadata.page_size
            per_span.append(page_starts[:-1] + sum(map(len, page_lists)) - skipped_pages)
            page_lists.append(pages)

        starts, num_spans = batch.query_start_loc, len(batch.seq_lens)
        size = graph.size if graph else None
        if graph is None:
            bounds = int(np.diff(starts).max()), int(batch.seq_lens.max())
        elif graph.num_spans:  # one more span has all the padding tokens, and the rest are empty
            span_indices = pad_rows(span_indices, size, num_spans)
            starts = pad_rows(starts, graph.num_spans + 1, graph.size)
            bounds = graph.size, self._context_length
        else:
            if len(span_indices) > num_spans:
                assert not self._recurrent, "a graph advances a state by one token for each span"
                per_span = [array[span_indices] for array in per_span]
            starts = np.arange(graph.size + 1, dtype=np.int32)
            span_indices, bounds = starts[:-1], (1, self._context_length)
        arrays = [pad_rows(positions, size), span_indices, starts]
        arrays += [pad_rows(array, size) for array in per_token]
        arrays += [pad_rows(array, len(starts) - 1).ravel() for array in per_span]
        logits_arrays = self._logits_arrays(batch, graph)
        # A graph does not fix the number of pages, so they must come last.
        arrays += *logits_arrays, np.concatenate(page_lists)

        sent = iter(upload(arrays, self._device, self._graph_buffer if graph else None))
        return BatchMetadata(  # the arguments take the tensors in the order of `arrays`
            tokens=TokenMetadata(next(sent), next(sent), next(sent), *bounds, bool(graph)),
            slot_mappings={i: next(sent) for i in self._attention},
            state_tables={
                i: StateBlockTable(
                    next(sent).view(-1, 2), None if graph else (starts, batch.block_tables[i])
                )
                for i in self._recurrent
            },
            page_offsets={i: next(sent) for i in self._latent},
            logits_indices=next(sent) if logits_arrays else None,
            logits_padding=next(sent) if len(logits_arrays) > 1 else None,
            pages=next(sent),
        )

    def _logits_arrays(self, batch: ForwardBatch, graph: GraphKey | None) -> list[Ints]:
        """Returns `logits_indices` and `logits_padding`, as far as the batch needs them."""
        if graph is None or graph.num_logits_rows is None:
            return [] if batch.wants_all_logits else [batch.logits_indices]
        padded = pad_rows(batch.logits_indices, graph.num_logits_rows)
        return [padded.clip(min=0), padded] if self._marks_logits_padding else [padded.clip(min=0)]


def pad_rows(values: Ints, size: int | None, fill: int = -1) -> Ints:
    """Returns `values` as int32, extended with rows of `fill` to `size` if there is one."""
    if size is None or size == len(values):
        return values.astype(np.int32, copy=False)
    padded = np.full((size, *values.shape[1:]), fill, np.int32)
    padded[: len(values)] = values
    return padded
