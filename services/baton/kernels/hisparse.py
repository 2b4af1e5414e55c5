"""The definition of HiSparse's swap-in, and the bookkeeping that the CPU and CUDA backends share.

With HiSparse, one KV cache group's pages are in host memory, and each decoding request has a small
LRU *hot buffer* on the device. A buffer holds *items*, separately for each layer and KV head. An
item is a single cache row if the model has an indexer, and a whole page otherwise.

For each span that has a buffer, and for each layer and KV head, the swap-in does the following:

1. Selected items that are in the buffer (hits) become the most recently used, in their old order.
2. The other selected items (misses) are fetched from the host. In ascending order, they replace the
   least recently used items.
3. The row that the step has just computed is written to its item. If that item was not selected, it
   enters the buffer as the most recently used, unless the selected items fill the buffer. An item
   that starts with this row has nothing on the host, so it is never fetched.

A span that has the same buffer as the span before it is a *draft*. It selects like any other, after
its request's first span has been swapped in. But all of a chain's spans attend at once, and their
selections together may exceed the buffer. So a draft admits and evicts nothing:

1. It reads its hits from the buffer, and leaves the LRU order as it is.
2. Items that hold only the rows of drafts are read where this step has written them, and count as
   hits. Its other misses are read from the host, on a GPU by way of the *draft scratch*.
3. If items are pages, all of the chain's rows must lie in one page. They are written to that page's
   copy in the buffer too, where those of rejected drafts lie beyond the end of the sequence.

Without an indexer, the selected items are the first page, the latest pages, and the pages of the
highest importance. Each query head scores a page as `dot(concat(q, abs(q)), summary)`, and takes a
softmax over the pages. A page's importance is its largest probability among the query heads that
share the KV head.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.hisparse.config import HiSparseConfig

# These mark the spans in `ForwardBatch.hisparse_buffers` that use no hot buffer, such as prefill
# chunks. They tell a request's first span in the batch from its later ones.
UNBUFFERED_FIRST_SPAN, UNBUFFERED_LATER_SPAN = -1, -2


@dataclass(frozen=True)
class HiSparseState:
    """The device tensors that record what each hot buffer holds, and the summaries of the pages."""

    config: HiSparseConfig
    # [layers, num_buffers, heads, buffer_items] int32: each item's index within its sequence, from
    # the least to the most recently used. An empty entry is -1.
    items: Tensor
    locations: Tensor  # the same shape: where in the buffer each of `items` is stored
    hit_miss_counts: Tensor  # [max_num_spans, heads, 2] int32: a step adds its hit and missed items
    summaries: Tensor  # [layers, pages, heads, 2 * features]; empty if the model has an indexer
    # `fill(location, rows)` stores gathered rows as consecutive items of the hot buffers. Buffer b
    # starts at location `b * buffer_items`.
    fill: Callable[[int, Tensor], None]

    @staticmethod
    def allocate(
        group: KVCacheGroup,
        num_pages: int,
        config: HiSparseConfig,
        max_num_spans: int,
        dtype: torch.dtype,
        zeros: Callable[..., Tensor],
        fill: Callable[[int, Tensor], None],
    ) -> "HiSparseState":
        """Allocates the tensors with the backend's `zeros`. `dtype` is that of the summaries."""
        layers, heads = group.num_layers, group.num_heads
        num_summaries = 0 if config.is_exact else num_pages
        lru_shape = layers, config.num_buffers, heads, config.buffer_items
        return HiSparseState(
            config=config,
            items=zeros(*lru_shape, dtype=torch.int32),
            locations=zeros(*lru_shape, dtype=torch.int32),
            hit_miss_counts=zeros(max_num_spans, heads, 2, dtype=torch.int32),
            summaries=zeros(layers, num_summaries, heads, 2 * group.num_features, dtype=dtype),
            fill=fill,
        )
