"""Works out on the host where each span of a batch finds the rows of the HiSparse group."""

from dataclasses import dataclass, fields

import numpy as np
from torch import Tensor

from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.batch_metadata import pad_rows
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.hisparse import UNBUFFERED_LATER_SPAN
from baton.kernels.interface import ForwardBatch
from baton.kernels.streams import upload


@dataclass(frozen=True)
class HiSparseMetadata:
    """The HiSparse kernels' view of a batch. Tensors are int32, and `[num_spans]` unless noted."""

    buffers: Tensor  # the span's hot buffer; negative if it is unbuffered or padding
    seq_lens: Tensor
    last_tokens: Tensor  # the index in the batch of the span's last token
    scratch_offsets: Tensor  # if the span's item i is in the scratch, it is at this offset plus i
    page_offsets: Tensor  # where the span's block table starts in `pages`
    # An unbuffered request gets the rows from before this batch in one of two ways. Its first span
    # loads all of them, or else each span fetches only those that the indexer selected. These are
    # the numbers of such rows, and 0 for the way that is not used.
    num_rows_to_load: Tensor
    num_rows_to_pick_from: Tensor
    first_new_rows: Tensor  # the first cache row that the span writes
    draft_slots: Tensor  # a draft's place in the draft scratch; -1 for any other span
    first_draft_items: Tensor  # for a draft: the items from this one on have only drafts' rows
    # These two are for latent attention over selected pages.
    page_list_offsets: Tensor  # where the span's pages start in `HiSparseWorkspace.item_table`
    positions: Tensor  # [num_tokens]: each token's position, not counting the unselected pages
    slot_mapping: Tensor  # [num_tokens]: the slot in the scratch to which each token is written
    pages: Tensor  # the spans' block tables in the host pool, concatenated

    @property
    def kernel_args(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The arguments that every kernel takes to copy rows between the host and the GPU."""
        return self.buffers, self.page_offsets, self.pages, self.scratch_offsets


NUM_METADATA_FIELDS = len(fields(HiSparseMetadata))


def build_hisparse_metadata(
    pool: CudaHiSparsePool, batch: ForwardBatch, graph_size: int | None, graph_buffer: Tensor
) -> tuple[HiSparseMetadata, AttentionMetadata]:
    """Divides the prefill scratch among the batch's requests, and uploads the metadata.

    The second result describes the contexts as attention over pages sees them: an unbuffered span
    has its pages in the scratch, and a buffered span has only its selected pages.
    """
    config, tokens_per_row = pool.state.config, pool.group.tokens_per_row
    item_rows, top_k = config.item_rows, config.top_k_items
    is_buffered, query_lens = batch.hisparse_buffers >= 0, np.diff(batch.query_start_loc)
    first_new_rows = (batch.seq_lens - query_lens) // tokens_per_row
    num_items = -(-(batch.seq_lens // tokens_per_row) // item_rows)

    is_draft = is_buffered & (np.diff(batch.hisparse_buffers, prepend=-1) == 0)
    if is_draft.sum() > config.max_drafts:
        raise ValueError(f"the batch has more than {config.max_drafts} drafts")

    # Each request gets one region of the scratch, as long as the context of its last span. Buffered
    # spans need room only for the items that they write.
    starts_request = (batch.hisparse_buffers != UNBUFFERED_LATER_SPAN) & ~is_draft
    request, first_spans = np.cumsum(starts_request) - 1, np.flatnonzero(starts_request)
    last_spans = np.append(first_spans, len(starts_request))[1:] - 1
    first_items = ((num_items - 1) * is_buffered)[first_spans]
    regions = num_items[last_spans] - first_items
    if regions.sum() > pool.num_scratch_items:
        raise ValueError(f"the batch's contexts exceed {config.prefill_scratch_tokens} tokens")
    scratch_offsets = (np.cumsum(regions) - regions - first_items)[request]

    # If all of a request's tokens together select fewer rows than it has, only those are fetched.
    old_rows = first_new_rows[first_spans][request] * ~is_buffered
    picks = config.is_exact & (np.bincount(request, query_lens)[request] * top_k < old_rows)

    unselected_rows = np.maximum(num_items - top_k, 0) * is_buffered * item_rows
    span_indices, positions = batch.locate_tokens()
    selected_lists = pool.num_scratch_items + np.arange(len(query_lens)) * top_k
    host_metadata = AttentionMetadata.from_batch(batch, config.group_index, pool.group)
    page_starts, pages = host_metadata.page_lists()
    columns = {
        "buffers": batch.hisparse_buffers,
        "seq_lens": batch.seq_lens,
        "last_tokens": batch.query_start_loc[1:] - 1,
        "scratch_offsets": scratch_offsets,
        "page_offsets": page_starts[:-1],
        "num_rows_to_load": old_rows * (starts_request & ~picks),
        "num_rows_to_pick_from": old_rows * picks,
        "first_new_rows": first_new_rows,
        "draft_slots": np.where(is_draft, np.cumsum(is_draft) - 1, -1),
        "first_draft_items": num_items[first_spans][request],
        "page_list_offsets": np.where(is_buffered, selected_lists, scratch_offsets),
        "positions": positions - unselected_rows[span_indices],
        "slot_mapping": scratch_offsets[span_indices] * item_rows + positions,
    }
    arrays = [pad_rows(column, graph_size) for column in columns.values()]
    arrays.append(np.append(pages, np.int32(0)))  # an empty tensor has no address for a graph
    *tensors, device_pages = upload(arrays, pool.device, graph_buffer if graph_size else None)
    metadata = HiSparseMetadata(**dict(zip(columns, tensors, strict=True)), pages=device_pages)

    max_pages = 0 if config.is_exact else (num_items - unselected_rows // item_rows).max(initial=1)
    table = (scratch_offsets[:, None] + np.arange(max_pages)) * ~is_buffered[:, None]
    seq_lens, table = (batch.seq_lens - unselected_rows).astype(np.int32), table.astype(np.int32)
    return metadata, AttentionMetadata(batch.query_start_loc, seq_lens, table, item_rows)
