"""HiSparse's part in a forward pass: where each layer writes its rows, and what it attends to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton.kernels.cuda.attention.metadata import max_decode_pages
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.cuda.attention.triton_mla import PagedLatentSource
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.hisparse import page_selection, prefill_scratch
from baton.kernels.cuda.hisparse.metadata import NUM_METADATA_FIELDS, build_hisparse_metadata
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.cuda.hisparse.swap import locate_draft_items, swap_in
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.interface import BatchLimits, ForwardBatch
from baton.kernels.params import AttentionParams
from baton.kernels.streams import ALIGNMENT, SideStream


class HiSparseWorkspace:
    """The buffers and the side stream that HiSparse keeps from one step to the next.

    `layer` is one of the group's attention layers, or None if the group holds latents. `sharers` is
    `OpTracer.selection_sharers`.
    """

    def __init__(
        self,
        pool: CudaHiSparsePool,
        layer: AttentionParams | None,
        sharers: Mapping[int, Sequence[int]],
        limits: BatchLimits,
        max_graph_size: int,
        dtype: torch.dtype,
    ) -> None:
        self.pool, self.sharers, self.side_stream = pool, sharers, SideStream(pool.device)
        group, config = pool.group, pool.state.config
        self.attention_backend = layer and TritonAttentionBackend(
            layer, pool.device_items, max_graph_size, config.top_k_items, group.kv_codec, dtype
        )
        # `item_table` is a block table into `pool.device_items`. It starts with the identity for
        # the scratch, and ends with `selected_pages`, which each layer's swap-in fills.
        shape = limits.max_num_spans * (not config.is_exact), group.num_heads, config.top_k_items
        num_entries = pool.num_scratch_items + math.prod(shape)
        self.item_table = torch.arange(num_entries, dtype=torch.int32, device=pool.device)
        self.selected_pages = self.item_table[pool.num_scratch_items :].view(shape).zero_()
        self.zero_offsets = self.item_table.new_zeros(limits.max_num_spans)
        words_per_span = NUM_METADATA_FIELDS + max_decode_pages(group, limits.context_length)
        size = 4 * max_graph_size * words_per_span + 2 * NUM_METADATA_FIELDS * ALIGNMENT
        self.graph_buffer = pool.device_items.new_empty(size, dtype=torch.uint8)


class HiSparseForward:
    """Moves the HiSparse group's rows between the host and the GPU during one forward pass.

    For each layer, `CudaOps` first asks for a write target and writes the new rows there. It then
    calls `attention` or one of the `swap_in_*` methods, which also send those rows to the host.
    """

    def __init__(
        self, workspace: HiSparseWorkspace, batch: ForwardBatch, graph_size: int | None
    ) -> None:
        self._workspace, self._pool = workspace, workspace.pool
        self._has_buffered = bool(graph_size or (batch.hisparse_buffers >= 0).any())
        self._has_unbuffered = bool((batch.hisparse_buffers < 0).any())
        self._may_have_drafts = self._has_buffered and self._pool.state.config.max_drafts > 0
        self._metadata, contexts = build_hisparse_metadata(
            self._pool, batch, graph_size, workspace.graph_buffer
        )
        if backend := workspace.attention_backend:
            contexts = contexts.padded(graph_size) if graph_size else contexts
            hot = self._metadata.buffers, workspace.selected_pages
            self._attend = backend.plan(contexts, None, for_graph=bool(graph_size), hisparse=hot)
        # By layer: the locations of its prefetched rows, and a function that waits for them.
        self._prefetched: dict[int, tuple[Tensor, Callable[[], None]]] = {}
        self._pending_write_back: Callable[[], None] | None = None

    def wait_for_write_back(self) -> None:
        """Makes the current stream wait until the latest layer's new rows are on the host."""
        if wait := self._pending_write_back:
            self._pending_write_back = None
            wait()

    def wait_for_prefetches(self) -> None:
        """Makes the current stream wait now for the rows that later layers will use."""
        for layer, (locations, wait) in self._prefetched.items():
            wait()
            self._prefetched[layer] = locations, lambda: None

    def kv_write_target(self, layer: AttentionParams) -> tuple[Tensor, Tensor]:
        """Starts an attention layer. Returns the cache and the slot mapping for its K and V.

        A layer that writes no KV reads the latest writer's, which is still in the scratch.
        """
        if layer.writes_kv:
            self._load_scratch(layer.layer_index)
        return self._pool.device_items, self._metadata.slot_mapping

    def latent_write_target(self, layer: int) -> PagedLayer:
        """Starts a latent layer. Returns the place to write its new rows."""
        self._load_scratch(layer)
        return self._paged(self._pool.device_items, self._metadata.scratch_offsets)

    def attention(self, layer: AttentionParams, q: Tensor, cache_basis_q: Tensor) -> Tensor:
        """Selects pages with `q`, swaps them in, and attends to them with `cache_basis_q`.

        The two differ only for a quantized cache. See `quantization.change_basis`.
        """
        key_scales = layer.kv_scales.keys if layer.kv_scales else None
        self._swap_in_pages(layer.layer_index, q, layer.scale, key_scales, not layer.writes_kv)
        return self._attend(cache_basis_q, self._pool.device_items, layer.sinks)

    def swap_in_latent_pages(
        self, layer: int, q: Tensor, scale: float, tokens: TokenMetadata
    ) -> tuple[PagedLatentSource, TokenMetadata]:
        """Selects and swaps in the pages of a dense MLA layer.

        Returns those pages as a source, and `tokens` with their positions within that source.
        """
        self._swap_in_pages(layer, q, scale, None)
        pages = self._paged(self._pool.device_items, self._metadata.page_list_offsets)
        return PagedLatentSource(pages), replace(tokens, positions=self._metadata.positions)

    def swap_in_latent_rows(
        self, layer: int, selection: Tensor, tokens: TokenMetadata
    ) -> PagedLatentSource:
        """Swaps in the rows that an indexer selected, and returns them as a source.

        If later layers share the selection, their misses are prefetched on the side stream.
        """
        pool, metadata, workspace = self._pool, self._metadata, self._workspace
        locations, wait = self._prefetched.pop(layer, None) or (torch.empty_like(selection), None)
        if wait:
            wait()
        if self._has_buffered:
            swap_in(pool, layer, metadata, selection, locations, fetch=not wait)
            for later in workspace.sharers.get(layer, ()):
                out = torch.empty_like(selection)
                prefetch = partial(swap_in, pool, later, metadata, selection, out, write=False)
                self._prefetched[later] = out, workspace.side_stream.run(prefetch)
        if self._may_have_drafts:
            locate_draft_items(pool, layer, metadata, selection, locations)
        if self._has_unbuffered:
            prefill_scratch.fetch_selected(pool, layer, metadata, tokens, selection, locations)
        self._start_write_back(layer)
        # Viewed as a single page, the items are addressed directly by their locations.
        one_page = pool.device_items.view(1, 1, 1, -1, pool.group.width)
        return PagedLatentSource(self._paged(one_page, workspace.zero_offsets), selection=locations)

    def _load_scratch(self, layer: int) -> None:
        self.wait_for_write_back()  # the previous layer's rows must leave the scratch first
        if self._has_unbuffered:
            prefill_scratch.load_contexts(self._pool, layer, self._metadata)

    def _start_write_back(self, layer: int) -> None:
        if self._has_unbuffered:
            copy = partial(prefill_scratch.write_back, self._pool, layer, self._metadata)
            self._pending_write_back = self._workspace.side_stream.run(copy)

    def _swap_in_pages(
        self, layer: int, q: Tensor, scale: float, scales: Tensor | None, is_repeat: bool = False
    ) -> None:
        pool, metadata, out = self._pool, self._metadata, self._workspace.selected_pages
        if self._has_buffered:
            pages = page_selection.select_pages(pool, layer, metadata, q, scale, scales)
            swap_in(pool, layer, metadata, pages, out, is_repeat=is_repeat)
            if self._may_have_drafts:
                locate_draft_items(pool, layer, metadata, pages, out, is_repeat=is_repeat)
        if not is_repeat:
            self._start_write_back(layer)

    def _paged(self, memory: Tensor, page_offsets: Tensor) -> PagedLayer:
        group, table = self._pool.group, self._workspace.item_table
        return PagedLayer(memory, page_offsets, table, group.tokens_per_row, group.kv_codec)
