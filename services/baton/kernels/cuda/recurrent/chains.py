"""How the recurrent kernels handle spans that depend on each other.

The scheduler cuts a request into several spans to save snapshots of its state. A *chain* is a run
of adjacent spans, each of which reads the state from the page that the previous one writes. The
same programs process a whole chain, so no program ever waits for another.

It follows that a span may continue only from the span directly before it in the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.batch_metadata import StateBlockTable, TokenMetadata
from baton.kernels.cuda.launch import launch

# The names that a kernel gives to `chain_args`, for its `do_not_specialize`. Even the
# alignment of the pointers changes between batches. They cannot be passed as one tuple, because
# Triton specializes a tuple's elements regardless.
CHAIN_ARG_NAMES = ("positions", "starts", "pages", "stride", "spans")
# As a span's target page, this tells the scan that another kernel has already processed the span.
DONE = tl.constexpr(-2)
_BLOCK_SPANS = 512


def chain_args(tokens: TokenMetadata, table: StateBlockTable) -> tuple[object, ...]:
    """Returns the kernel arguments that describe the chains.

    A kernel collects them into the tuple `batch` that the Triton functions below take.
    """
    starts, pages = tokens.query_start_loc, table.pages
    return tokens.positions, starts, pages, pages.stride(0), num_spans(tokens)


def num_spans(tokens: TokenMetadata) -> int:
    return len(tokens.query_start_loc) - 1


def list_long_chains(tokens: TokenMetadata, table: StateBlockTable) -> Tensor:
    """Returns the number of chains with several tokens, followed by the first span of each."""
    out = torch.empty(1 + num_spans(tokens), dtype=torch.int32, device=table.pages.device)
    launch(_list_long_chains, (1,), out, *chain_args(tokens, table), BLOCK=_BLOCK_SPANS)
    return out


@triton.jit(do_not_specialize=CHAIN_ARG_NAMES)
def _list_long_chains(
    out: tl.tensor, positions: tl.tensor, starts: tl.tensor, pages: tl.tensor, stride: tl.tensor,
    spans: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    batch, count = (positions, starts, pages, stride, spans), 0
    for first in range(0, spans, BLOCK):
        index = first + tl.arange(0, BLOCK)
        span = tl.minimum(index, spans - 1)
        has_tokens = (index < spans) & (tl.load(starts + span) < tl.load(starts + span + 1))
        is_other = _continues(batch, span) | is_single_token(batch, span) | is_done(batch, span)
        is_listed = has_tokens & (is_other == 0)
        tl.store(out + count + tl.cumsum(is_listed.to(tl.int32), 0), span, is_listed)
        count += tl.sum(is_listed.to(tl.int32), 0)
    tl.store(out, count)


@triton.jit
def state_pages(batch: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Returns a span's source page and target page, or -1 for padding, empty and invalid spans."""
    positions, starts, pages, stride, spans = batch
    clamped = tl.minimum(tl.maximum(span, 0), spans - 1)
    first = tl.load(starts + clamped)
    has_tokens = (clamped == span) & (first < tl.load(starts + clamped + 1))
    is_real = tl.load(positions + first, has_tokens, other=-1) >= 0
    source, target = tl.load(pages + clamped * stride), tl.load(pages + clamped * stride + 1)
    return tl.where(is_real, source, -1).to(tl.int64), tl.where(is_real, target, -1).to(tl.int64)


@triton.jit
def chain_end(batch: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Returns the span after the chain that `span` starts, or `span` if it starts none."""
    is_first = _continues(batch, span) == 0
    end, has_more = span + 1, is_first & _continues(batch, span + 1)
    while has_more:
        end += 1
        has_more = _continues(batch, end)
    return tl.where(is_first, end, span)


@triton.jit
def is_single_token(batch: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Whether the span is a whole chain of one token, as a decoding request is."""
    starts = batch[1]
    is_chained = _continues(batch, span) | _continues(batch, span + 1)
    return (tl.load(starts + span + 1) - tl.load(starts + span) == 1) & (is_chained == 0)


@triton.jit
def is_done(batch: tl.tensor, span: tl.tensor) -> tl.tensor:
    return state_pages(batch, span)[1] == DONE


@triton.jit
def _continues(batch: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Whether the span continues from the state that the previous span writes."""
    source = state_pages(batch, span)[0]
    return (source >= 0) & (source == state_pages(batch, span - 1)[1])
