"""The arguments of HiSparse's operations. An *item* is a row if an indexer selects, else a page."""

from baton.kernels.cpu import abi
from baton.kernels.cpu.abi import F32Ptr, I32Ptr, OpArgs, Struct, StructArray, StructPtr
from baton.kernels.cpu.ops.attention.args import AttentionArgs
from baton.kernels.cpu.ops.common.args import BlockTableArgs, SpansArgs


class HiSparseArgs(OpArgs):
    """The fields that both operations have. A task is one span and one KV head."""

    unit = "hisparse"
    spans: StructPtr[SpansArgs]
    buffers: I32Ptr  # [spans]: each span's hot buffer, or a negative number if it has none
    block_table: StructPtr[BlockTableArgs]  # of the host pages
    num_kv_heads: int
    tokens_per_row: int
    item_rows: int
    top_k: int
    selected: abi.I32Rows  # for each row of the batch, `top_k` ascending items for each KV head


class ItemLayout(Struct):
    """Where one layer's items lie. One head's part of an item is one or more runs of bytes."""

    host_memory: int
    page_bytes: int
    items_per_page: int
    hot_memory: int
    hot_item_bytes: int
    # The remaining fields hold for both the host pool and the hot buffers.
    head_bytes: int
    num_runs: int
    run_stride_bytes: int
    run_bytes: int


class SwapWorkspace(Struct):
    """One thread's scratch memory for a swap-in."""

    ranks: I32Ptr  # by item: 1 + its index among the selected items, or 0. All are 0 between tasks.
    items: I32Ptr  # [capacity]: the hits, while they move to the end of the LRU order
    locations: I32Ptr  # [2 * capacity]: those of the hits, followed by those of the evicted items


class SwapInArgs(HiSparseArgs):
    """Brings the selected items into each span's hot buffer, evicting the least recently used."""

    workspaces: StructArray[SwapWorkspace]
    capacity: int  # the items in a buffer
    items: I32Ptr  # [buffers, heads, capacity], least recently used first
    locations: I32Ptr  # likewise: where in its buffer each item lies
    hit_miss_counts: I32Ptr  # [spans, heads, 2]
    layout: StructPtr[ItemLayout]
    # Each selected item's entry becomes `first_hot_item + buffer * capacity + location`. That of
    # a draft's miss becomes the host page if items are pages, and otherwise -1.
    out: StructPtr[BlockTableArgs]
    first_hot_item: int


class PageSelectionWorkspace(Struct):
    """One thread's scratch memory for selecting pages."""

    queries: F32Ptr  # [gqa_ratio, pitch]
    scores: F32Ptr  # [gqa_ratio, pages]
    priorities: I32Ptr  # [pages]: first as floats, then as integers that sort in the same order
    pages: I32Ptr  # [pages]


class SelectPagesArgs(HiSparseArgs):
    """Selects the pages that each KV head attends to, by their summaries."""

    workspaces: StructArray[PageSelectionWorkspace]
    num_recent: int  # this many of the latest pages are always selected, as is the first page
    summaries: abi.StoredPtr  # [pages, heads, 2 * head_dim]
    head_dim: int
    pitch: int
    gqa_ratio: int  # query heads for each KV head
    scale: float
    q: abi.F32Rows
    attention: StructPtr[AttentionArgs]  # if the queries still need its norm and RoPE; or null
