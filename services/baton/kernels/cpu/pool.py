"""The memory of a state group. `native.pages` describes its layout."""

import numpy as np
import torch
from torch import Tensor

from baton.cache.groups import StateGroup
from baton.kernels.cpu.isa import Target
from baton.kernels.cpu.library import Library
from baton.kernels.cpu.memory import reserve, round_up
from baton.kernels.cpu.records import BLOCK, Pool, encode
from baton.kernels.interface import Ints
from baton_proto.errors import StartupError


def outside(values: Ints, limit: int) -> bool:
    """Whether any is negative, or not below `limit`."""
    unsigned = values.view(np.uint32)
    # A step leaves every cache cold, and `max` then takes several times as long as `argmax`.
    return bool(values.size) and unsigned.item(unsigned.argmax()) >= limit


class CpuPool:
    def __init__(self, target: Target, library: Library, group: StateGroup, pages: int) -> None:
        if group.dtype != target.dtype or len(group.parts) != 2:
            raise StartupError(
                f"The CPU kernels keep {target.dtype} keys and values, "
                f"but state group {group.name} has {group.dtype} {', '.join(group.parts)}."
            )
        self.group = group
        self.pages = pages
        self.padded_width = round_up(group.width, target.panel)
        self._library = library
        self._dtype: torch.dtype = getattr(torch, group.dtype)
        # An odd multiple, or one head's blocks would all compete for a few sets of the cache.
        stride = (group.layers * group.heads | 1) * 2 * BLOCK * self.padded_width
        size = -(-pages * group.page_size // BLOCK) * stride * self._dtype.itemsize
        try:
            self._memory = reserve(size)
        except OSError as error:
            raise StartupError(f"Cannot reserve {size / 1e9:.1f} GB for KV: {error}") from error
        self._record = encode(
            Pool(
                memory=self._memory.data_ptr(),
                page_size=group.page_size,
                layers=group.layers,
                heads=group.heads,
                width=group.width,
                padded_width=self.padded_width,
                block_stride=stride,
            )
        )
        self.address = self._record.ctypes.data

    def copy(self, source: int, target: int, rows: int) -> None:
        self.check(np.array([source, target], np.int32))
        if not 0 <= rows <= self.group.page_size:
            raise ValueError(f"cannot copy {rows} rows of a page of {self.group.page_size}")
        self._library.copy_page(self.address, source, target, rows)

    def gather(self, pages: Ints, positions: range, out: Tensor) -> None:
        self._exchange(pages, positions, out, inward=False)

    def scatter(self, pages: Ints, positions: range, rows: Tensor) -> None:
        self._exchange(pages, positions, rows.contiguous(), inward=True)

    def check(self, pages: Ints) -> None:
        """The kernels trust their addresses."""
        if outside(pages, self.pages):
            raise ValueError(f"a page is outside the pool of {self.pages}")

    def _exchange(self, pages: Ints, positions: range, rows: Tensor, *, inward: bool) -> None:
        group = self.group
        shape = (group.heads, group.layers, 2, len(positions), group.width)
        if (rows.shape, rows.dtype) != (shape, self._dtype) or not rows.is_contiguous():
            raise ValueError(f"expected contiguous {group.dtype} rows of shape {shape}")
        if not positions:
            return
        last = group.pages_for(positions.stop)
        if positions.step != 1 or positions.start < 0 or last > len(pages):
            raise ValueError(f"{len(pages)} pages do not hold {positions}")
        pages = np.ascontiguousarray(pages, np.int32)
        self.check(pages[positions.start // group.page_size : last])
        self._library.exchange(
            self.address,
            pages.ctypes.data,
            positions.start,
            len(positions),
            rows.data_ptr(),
            inward,
        )
