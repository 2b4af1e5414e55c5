"""The device tensors that tell the kernels where a batch's tokens and pages are.

They are built on the host and uploaded in one copy for each step. For a CUDA graph, each token
becomes a span of its own, the batch is padded with more such spans, and the tensors go to the
addresses that the graph was captured with. All tensors are int32.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention.metadata import AttentionMetadata, max_decode_pages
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
    ) -> None:
        self._groups = groups
        self._context_length = context_length
        self._device = device
        self._attention = list(attention_groups)
        self._recurrent = [i for i, group in groups.items() if group.spec.is_recurrent]
        self._latent = [i for i in groups if i not in {*attention_groups, *self._recurrent}]
        self._graph_buffer: Tensor | None = None

    def allocate_graph_buffer(self, max_size: int) -> None:
        """Allocates the buffer from which graphs of up to `max_size` tokens read their metadata."""
        pages = sum(max_decode_pages(self._groups[i], self._context_length) for i in self._latent)
        # Apart from the pages, there is an array for each group and at most five more. None has
        # more than two int32 for each token.
        size = 4 * max_size * pages + (len(self._groups) + 5) * (8 * max_size + 2 * ALIGNMENT)
        self._graph_buffer = torch.empty(size, dtype=torch.uint8, device=self._device)

    def attention_metadata(self, batch: ForwardBatch) -> dict[int, AttentionMetadata]:
        """Returns the host-side metadata of each group that is not recurrent."""
        paged = *self._attention, *self._latent
        return {i: AttentionMetadata.from_batch(batch, i, self._groups[i]) for i in paged}

    def build(
        self,
        batch: ForwardBatch,
        by_group: Mapping[int, AttentionMetadata],
        graph_size: int | None,
        num_graph_logits: int | None,
    ) -> BatchMetadata:
        """Uploads a batch's metadata. With `graph_size`, it is padded for that graph.

        `num_graph_logits` is the number of logits rows that the graph selects, if it selects any.
        """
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

        starts = batch.query_start_loc
        if graph_size:
            if len(span_indices) > len(batch.seq_lens):
                assert not self._recurrent, "a graph advances a state by one token for each span"
                per_span = [array[span_indices] for array in per_span]
            starts = np.arange(graph_size + 1, dtype=np.int32)
            span_indices, max_query_len, max_seq_len = starts[:-1], 1, self._context_length
        else:
            max_query_len, max_seq_len = int(np.diff(starts).max()), int(batch.seq_lens.max())
        arrays = [pad_rows(positions, graph_size), span_indices, starts]
        arrays += [pad_rows(array, graph_size).ravel() for array in per_token + per_span]
        logits_indices = batch.logits_indices
        if num_graph_logits is not None:
            logits_indices = pad_rows(logits_indices, num_graph_logits).clip(min=0)
        keeps_all = num_graph_logits is None and batch.wants_all_logits
        # The graph size does not fix the number of pages, so they must come last.
        arrays += *([] if keeps_all else [logits_indices]), np.concatenate(page_lists)

        sent = iter(upload(arrays, self._device, self._graph_buffer if graph_size else None))
        bounds = max_query_len, max_seq_len
        tokens = TokenMetadata(next(sent), next(sent), next(sent), *bounds, bool(graph_size))
        return BatchMetadata(  # the arguments take the tensors in the order of `arrays`
            tokens=tokens,
            slot_mappings={i: next(sent) for i in self._attention},
            state_tables={i: StateBlockTable(next(sent).view(-1, 2)) for i in self._recurrent},
            page_offsets={i: next(sent) for i in self._latent},
            logits_indices=None if keeps_all else next(sent),
            pages=next(sent),
        )


def pad_rows(values: Ints, graph_size: int | None) -> Ints:
    """Returns `values` as int32, extended with rows of -1 to `graph_size` if there is one."""
    if graph_size is None:
        return values.astype(np.int32, copy=False)
    padded = np.full((graph_size, *values.shape[1:]), -1, np.int32)
    padded[: len(values)] = values
    return padded
