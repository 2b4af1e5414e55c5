"""The memory of a HiSparse group: its pages on the host, and its hot buffers on the GPU."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.hisparse.config import HiSparseConfig
from baton.kernels.cuda.kv_cache import host_memory
from baton.kernels.cuda.kv_cache.pool import CudaPool, move_rows
from baton.kernels.hisparse import HiSparseState


class CudaHiSparsePool(CudaPool):
    """A `HiSparsePool` whose `memory` is pinned on the host, where kernels access it directly.

    `device_items` is `[num_items, parts, heads, item_rows, width]`, which the attention kernels
    read like one layer of an ordinary pool. It starts with the prefill scratch, which all layers
    share, and continues with the hot buffers of each layer. It ends with the draft scratch, which
    all layers share too, and in which each draft has room for its whole selection.

    A layer writes its new rows to the prefill scratch, from where they are copied to the host and
    to the hot buffers. An unbuffered span also reads its whole context from there.
    """

    def __init__(
        self,
        group: KVCacheGroup,
        num_pages: int,
        device: torch.device,
        config: HiSparseConfig,
        max_num_spans: int,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(group, num_pages, device, host_memory.host_zeros)
        setting = "host_to_device_ratio in --hisparse-config"
        host_memory.pin_memory(self, self.memory, device, setting)
        item_tokens = group.tokens_per_row * config.item_rows
        self.num_scratch_items = config.prefill_scratch_tokens // item_tokens + max_num_spans
        self._items_per_layer = config.num_buffers * config.buffer_items
        item_shape = len(group.parts), group.num_heads, config.item_rows, group.width
        zeros = partial(torch.zeros, device=device)
        self.first_draft_item = self.first_buffer_item(group.num_layers)
        num_items = self.first_draft_item + config.max_drafts * config.top_k_items
        self.device_items = zeros(num_items, *item_shape, dtype=self.memory.dtype)
        buffers = self.device_items[self.num_scratch_items : self.first_draft_item]
        fill = partial(_fill, buffers.view(group.num_layers, self._items_per_layer, *item_shape))
        # Each draft lists the items that it must fetch here.
        shape = config.max_drafts, group.num_heads, config.top_k_items
        self.draft_misses = zeros(*shape, dtype=torch.int32)
        self.state = HiSparseState.allocate(
            group, num_pages, config, max_num_spans, dtype, zeros, fill
        )

    def first_buffer_item(self, layer: int) -> int:
        """Returns the index in `device_items` at which a layer's hot buffers start."""
        return self.num_scratch_items + layer * self._items_per_layer

    @property
    def kernel_constants(self) -> dict[str, int]:
        """The shapes of `memory` and `device_items`, as constexpr arguments for the kernels."""
        group = self.group
        shape = {"PARTS": len(group.parts), "HEADS": group.num_heads, "WIDTH": group.width}
        return shape | {"PAGE_ROWS": group.page_rows, "ITEM_ROWS": self.state.config.item_rows}


def _fill(buffers: Tensor, location: int, rows: Tensor) -> None:
    locations = np.arange(location, location + rows.shape[3], dtype=np.int32)
    move_rows(buffers, locations, range(rows.shape[3]), rows, is_gather=False)
