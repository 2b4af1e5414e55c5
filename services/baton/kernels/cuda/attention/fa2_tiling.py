"""How FlashInfer's FA2 planner tiles a batch, as far as split-KV and the workspace depend on it.

The planner is `PrefillSplitQOKVIndptr` in FlashInfer's `scheduler.cuh`. By itself, it splits
contexts only until each SM has two programs.
"""

import numpy as np

from baton.kernels.cuda.attention import split_kv
from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.launch import cdiv
from baton.kernels.interface import Ints
from baton.kernels.params import AttentionParams

_MAX_TILE = 128  # in queries
_MIN_SPLIT = 512  # in tokens


class Fa2Tiling:
    """Chooses the length of the splits for batches that FA2's planner would leave unbalanced."""

    def __init__(self, layer: AttentionParams, sm_count: int) -> None:
        self._layer = layer
        self._gqa_ratio = layer.num_heads // layer.num_kv_heads
        self._graph_tile = self._tile(self._gqa_ratio)
        self._planner_tiles = cdiv(2 * sm_count, layer.num_kv_heads)
        self._num_spare = split_kv.num_spare_tiles(layer.num_kv_heads, sm_count)

    def workspace_bytes(self, max_graph_size: int) -> int:
        """Returns the most memory that the planner asks for, to hold split-KV results."""
        num_spans = self.graph_spans(max_graph_size)
        graph_queries = num_spans * (self._gqa_ratio + self._graph_tile) + _MAX_TILE
        return self._bytes(max(self._planner_tiles * _MAX_TILE, graph_queries))

    def graph_spans(self, size: int) -> int:
        """Returns the number of spans to plan a graph of `size` tokens with.

        A graph's grid has a tile for each span, and room for as many tokens again. Spans beyond
        `size` stay empty, and so leave their tiles to the splits.
        """
        num_tiles, tile = size * cdiv(self._gqa_ratio, self._graph_tile), self._graph_tile
        if self._planner_suffices(num_tiles):
            return size
        return max(cdiv((num_tiles + self._num_spare + 1) * tile, tile + self._gqa_ratio), size + 1)

    def graph_split_pages(self, metadata: AttentionMetadata) -> int:
        """Returns the pages in a split, for a graph that has more spans than tokens."""
        return self._split_pages(metadata, self._count_tiles(metadata, self._graph_tile))

    def eager_split_pages(self, metadata: AttentionMetadata, workspace_bytes: int) -> int | None:
        """Returns the pages in a split, or None to leave that to the planner."""
        tile = self._tile(metadata.num_tokens * self._gqa_ratio // len(metadata.seq_lens))
        tiles = self._count_tiles(metadata, tile)
        num_tiles = int(tiles.sum())
        fits = self._bytes((num_tiles + self._num_spare) * tile) <= workspace_bytes
        if self._planner_suffices(num_tiles) or not fits:
            return None
        return self._split_pages(metadata, tiles)

    def _planner_suffices(self, num_tiles: int) -> bool:
        """Whether the planner has most of its tiles left for splits, or a window bounds them."""
        return 4 * num_tiles <= self._planner_tiles or self._layer.sliding_window is not None

    def _split_pages(self, metadata: AttentionMetadata, tiles: Ints) -> int:
        pages = -(-metadata.seq_lens // metadata.page_size)
        minimum = cdiv(_MIN_SPLIT, metadata.page_size)
        return min(split_kv.split_length(pages, tiles, self._num_spare, minimum), int(pages.max()))

    def _count_tiles(self, metadata: AttentionMetadata, tile: int) -> Ints:
        tiles: Ints = -(-np.diff(metadata.query_start_loc) * self._gqa_ratio // tile)
        return tiles

    def _tile(self, mean_queries: int) -> int:
        """Returns the planner's tile for spans with this many queries for each KV head."""
        if mean_queries > 64 and self._layer.head_dim < 256:
            return _MAX_TILE
        return 64 if mean_queries > 16 else 16

    def _bytes(self, num_queries: int) -> int:
        return self._layer.num_heads * num_queries * (self._layer.head_dim + 1) * 4 + 2**20
