"""Flattens a step's spans into the `ForwardBatch` that a compiled model takes."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from baton.cache.pool import Ints
from baton.cache.spec import KVCacheGroup
from baton.kernels.interface import ForwardBatch
from baton.kernels.streams import upload
from baton.runner.request_states import InputSpan


def build_forward_batch(
    spans: Sequence[InputSpan], groups: Sequence[KVCacheGroup], last_sampled: Tensor
) -> ForwardBatch:
    """Returns a batch with a row for each token of the spans.

    `last_sampled` has the tokens that are in flight, by `req_index`. The logits rows of the samples
    come before those of the prompt logprobs.
    """
    query_start_loc = [0, *accumulate(span.end - span.start for span in spans)]
    known_ids = np.zeros(query_start_loc[-1], np.int32)
    inflight_rows, inflight_req_indices = [], []
    sample_rows: list[int] = []
    prompt_logprob_rows: list[int] = []
    num_drafts = 0
    for span, row, end_row in zip(spans, query_start_loc, query_start_loc[1:], strict=False):
        if span.input_in_flight:
            inflight_rows.append(end_row - 1)
            inflight_req_indices.append(span.req_index)
        if num_known := end_row - row - span.input_in_flight:
            known_ids[row : row + num_known] = span.tokens[span.start : span.start + num_known]
        if span.num_drafts:
            num_drafts += span.num_drafts
            sample_rows += range(end_row - 1 - span.num_drafts, end_row)
        elif span.sampling is not None:
            sample_rows.append(end_row - 1)
        if positions := span.prompt_logprob_positions:
            prompt_logprob_rows += (position - span.start + row for position in positions)
    inflight = np.array([inflight_rows, inflight_req_indices], np.int64)
    input_ids, rows, req_indices = upload([known_ids, *inflight], last_sampled.device)
    if inflight_rows:
        input_ids.index_copy_(0, rows, last_sampled.index_select(0, req_indices))
    tables = [stack_block_tables(spans, *each) for each in enumerate(groups)]
    return ForwardBatch(
        input_ids=input_ids,
        query_start_loc=np.array(query_start_loc, np.int32),
        seq_lens=np.array([span.end for span in spans], np.int32),
        block_tables=[table for table, _ in tables],
        logits_indices=np.array(sample_rows + prompt_logprob_rows, np.int32),
        num_skipped_rows=[num_skipped for _, num_skipped in tables],
        num_drafts=num_drafts,
    )


def stack_block_tables(
    spans: Sequence[InputSpan], index: int, group: KVCacheGroup
) -> tuple[Ints, Ints]:
    """Returns the spans' pages in KV cache group `index`, and the cache rows that each skips.

    The first is `[spans, pages]`, padded with page 0. The second is `[spans]`.
    """
    if group.spec.is_recurrent:
        return np.array([span.pages[index] for span in spans]), np.zeros(len(spans), np.int32)
    page_size = group.page_size
    skipped = [span.num_skipped_pages[index] if span.num_skipped_pages else 0 for span in spans]
    counts = [-(-span.end // page_size) - n for span, n in zip(spans, skipped, strict=True)]
    table = np.zeros((len(spans), max(counts)), np.int32)
    for span_pages, span, count in zip(table, spans, counts, strict=True):
        span_pages[:count] = span.pages[index][:count]
    return table, np.array(skipped, np.int32) * group.page_rows
