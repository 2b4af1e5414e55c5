"""A made-up batch over scratch pools, for the trials of the kernels that use latent groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.cuda.kv_cache.pool import CudaPool
from baton.kernels.interface import ForwardBatch, Ints

UNWRITTEN_BYTE = 0xFF  # a row of these is NaN in every float format, and in the scales of most
_NUM_PADDING = 2


@dataclass(frozen=True)
class ScratchLayer:
    """One layer of a group, in which each span of a `PaddedBatch` has shuffled pages."""

    pool: CudaPool
    block_table: Ints  # [num_spans, max_num_pages]
    paged: PagedLayer

    def clear(self) -> None:
        self.pool.memory.view(torch.uint8).fill_(UNWRITTEN_BYTE)

    def write(self, span: int, first: int, rows: Tensor) -> None:
        """Stores `[rows, width]`, in the group's dtype, from a span's cache row `first` on."""
        where = range(first, first + len(rows))
        self.pool.scatter(self.block_table[span], where, rows[None, None, None])

    def read_all(self) -> Tensor:
        """Returns the rows of all slots, `[num_slots, width]`."""
        pages = np.arange(len(self.paged.memory), dtype=np.int32)
        out = self.pool.memory.new_empty(len(pages) * self.paged.page_rows, self.paged.pitch)
        self.pool.gather(pages, range(len(out)), out[None, None, None])
        return out


class PaddedBatch:
    """The tokens of some spans, followed by padding as in a CUDA graph."""

    def __init__(
        self, spans: Sequence[tuple[int, int]], context_length: int, device: torch.device
    ) -> None:
        """Each span is its number of tokens and the length of its sequence."""
        counts, self.seq_lens = np.array(spans, np.int32).T.copy()
        self._starts, self._device = np.cumsum([0, *counts], dtype=np.int32), device
        self.span_indices, self.positions = self.forward_batch().locate_tokens()
        self.num_tokens = len(self.positions) + _NUM_PADDING
        self.tokens = TokenMetadata(
            positions=self._upload([*self.positions, *[-1] * _NUM_PADDING]),
            span_indices=self._upload([*self.span_indices, *[len(spans)] * _NUM_PADDING]),
            query_start_loc=self._upload([*self._starts, self.num_tokens]),
            max_query_len=1 if counts.max() == 1 else self.num_tokens,
            max_seq_len=context_length,
            in_graph=True,
        )

    def create_layer(self, group: KVCacheGroup) -> ScratchLayer:
        """Returns one layer of `group` with room for all spans, in which no row is written."""
        counts = [group.pages_for(length) for length in self.seq_lens.tolist()]
        pages = np.random.default_rng(0).permutation(sum(counts)).astype(np.int32)
        offsets = np.cumsum([0, *counts])
        table = np.zeros((len(counts), max(counts)), np.int32)
        for row, first, count in zip(table, offsets, counts, strict=False):
            row[:count] = pages[first : first + count]
        pool = CudaPool(replace(group, num_layers=1), len(pages), self._device)
        paged = PagedLayer.of(group, pool.layers[0], self._upload(offsets), self._upload(pages))
        layer = ScratchLayer(pool, table, paged)
        layer.clear()
        return layer

    def forward_batch(self, *layers: ScratchLayer) -> ForwardBatch:
        """Returns the batch for the reference, without padding. Each layer is one of its groups."""
        ids = torch.zeros(int(self._starts[-1]), dtype=torch.int32, device=self._device)
        tables = [layer.block_table for layer in layers]
        return ForwardBatch(ids, self._starts, self.seq_lens, tables, self._starts[1:] - 1)

    def _upload(self, values: Sequence[int] | Ints) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(self._device)


def describe_rows(group: KVCacheGroup) -> str:
    """Returns the part of a `Trial.shape` that a latent group determines."""
    kind = codec.name if (codec := group.kv_codec or group.indexer_codec) else group.dtype
    return f"{group.num_features} features of {kind}, in pages of {group.page_rows}"
