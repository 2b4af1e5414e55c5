"""The reference backend's KV pool, and a view through which one span reads and writes it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.interface import ForwardBatch, Ints, KVPool
from baton.kernels.params import CacheLayer
from baton.kernels.reference.indexer_quantization import dequantize_keys, quantize_keys
from baton.kernels.reference.kv_quantization import dequantize_kv, quantize_kv


class ReferencePool:
    """A `KVPool` in one tensor, `[heads, layers, parts, num_pages * page_rows, width]`."""

    def __init__(self, group: KVCacheGroup, pages: int, device: torch.device) -> None:
        self.group = group
        self.page_rows = group.page_rows
        shape = group.num_heads, group.num_layers, len(group.parts), pages * group.page_rows
        self.rows = torch.empty(
            *shape, group.width, dtype=getattr(torch, group.dtype), device=device
        )

    def locate(self, pages: Ints, positions: range) -> Tensor:
        """Returns the slots of a range of cache rows, given their sequence's block table."""
        page, row = np.divmod(np.arange(positions.start, positions.stop), self.page_rows)
        index = pages[page].astype(np.int64) * self.page_rows + row
        return torch.from_numpy(index).to(self.rows.device)

    def copy(self, source: int, target: int, num_rows: int) -> None:
        start = source * self.page_rows
        copied = self.rows.narrow(3, start, num_rows).clone()
        self.rows.narrow(3, target * self.page_rows, num_rows).copy_(copied)

    def gather(self, pages: Ints, row_range: range, out: Tensor) -> None:
        out.copy_(self.rows.index_select(3, self.locate(pages, row_range)))

    def scatter(self, pages: Ints, row_range: range, data: Tensor) -> None:
        self.rows.index_copy_(3, self.locate(pages, row_range), data.to(self.rows.device))


@dataclass(frozen=True)
class SpanCacheView:
    """One span's view of one layer of a pool. It quantizes and dequantizes as the group needs."""

    rows: slice  # the span's tokens within the batch
    positions: range
    pool: ReferencePool
    layer: int
    pages: Ints
    skipped: int  # the number of cache rows before the first of `pages`

    @property
    def memory(self) -> Tensor:
        """The whole layer, `[heads, parts, num_pages * page_rows, width]`."""
        return self.pool.rows[:, self.layer]

    def read(self, rows: range) -> Tensor:
        """Returns a range of cache rows as float32, `[heads, parts, rows, features]`."""
        return decode_rows(self.memory.index_select(2, self._slots(rows)), self.pool.group)

    def write(self, rows: range, values: Tensor) -> None:
        """Stores `values`, which have the shape that `read` returns."""
        self.memory.index_copy_(2, self._slots(rows), encode_rows(values, self.pool.group))

    def read_state(self) -> Tensor:
        """Returns the span's initial recurrent state, `[heads, parts, width]`."""
        state = self.memory[:, :, int(self.pages[0])]
        return state.clone() if self.pages[0] >= 0 else torch.zeros_like(state)

    def write_state(self, state: Tensor) -> None:
        """Stores the span's final recurrent state."""
        target = self.memory[:, :, int(self.pages[1])]
        target.copy_(state.reshape(target.shape))

    def visible(self, window: int | None = None) -> tuple[range, Tensor]:
        """Returns the cache rows that the span attends to, and its `[tokens, rows]` causal mask."""
        tokens_per_row = self.pool.group.tokens_per_row
        first, end = self.positions.start, self.positions.stop
        rows = range(max(0, first + 1 - window) if window else 0, end // tokens_per_row)
        row = torch.arange(rows.start, rows.stop, device=self.memory.device)
        num_existing = (
            torch.arange(first + 1, end + 1, device=row.device)[:, None] // tokens_per_row
        )
        return rows, (row < num_existing) & (row >= num_existing - (window or end))

    def _slots(self, rows: range) -> Tensor:
        assert rows.start >= self.skipped or not rows
        rebased = range(rows.start - self.skipped, rows.stop - self.skipped)
        return self.pool.locate(self.pages, rebased)


def encode_rows(values: Tensor, group: KVCacheGroup) -> Tensor:
    """Converts `[..., features]` to the `[..., width]` that the group stores."""
    if group.indexer_codec:
        return quantize_keys(values, group.indexer_codec)
    codec = group.kv_codec
    return quantize_kv(values, codec) if codec else values.to(getattr(torch, group.dtype))


def decode_rows(stored: Tensor, group: KVCacheGroup) -> Tensor:
    """Converts what the group stores to float32. An indexer's quantized keys stay rotated."""
    if group.indexer_codec:
        return dequantize_keys(stored, group.indexer_codec)
    return dequantize_kv(stored, group.kv_codec) if group.kv_codec else stored.float()


def span_views(
    batch: ForwardBatch, cache_layer: CacheLayer, pool: KVPool
) -> Iterator[SpanCacheView]:
    """Yields a view of `cache_layer` for each span of the batch."""
    assert isinstance(pool, ReferencePool)
    starts, skipped = (
        batch.query_start_loc.tolist(),
        batch.skipped_rows(cache_layer.kv_group).tolist(),
    )
    for span, length in enumerate(batch.seq_lens.tolist()):
        first, end = starts[span : span + 2]
        positions = range(length - (end - first), length)
        pages = batch.block_tables[cache_layer.kv_group][span]
        yield SpanCacheView(
            slice(first, end), positions, pool, cache_layer.layer_index, pages, skipped[span]
        )
