"""The KV pool on the GPU, and the kernels that copy and checksum its rows, in one launch each."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.cache.indexer_format import SCALE_BYTES
from baton.cache.spec import KVCacheGroup
from baton.kernels.checksum import WEIGHT_MASK, WEIGHT_MULTIPLIER, as_words
from baton.kernels.cuda.kv_cache.paged import page_offset
from baton.kernels.cuda.launch import cdiv, launch, tile_shape
from baton.kernels.interface import Ints
from baton.kernels.streams import upload

_BLOCK = 4096  # the elements that one program handles
_CHECKSUM_BLOCK = 8192  # the words that one program adds


class PoolLayers:
    """Gives access to a pool's layers, each once its load from the host tier has arrived.

    Indexing a layer that is in `pending_loads` makes the current stream, not the host, wait for it.
    """

    def __init__(self, memory: Tensor) -> None:
        self.pending_loads: dict[int, Callable[[], None]] = {}
        self._layers = memory.unbind()

    def __getitem__(self, layer: int) -> Tensor:
        if wait := self.pending_loads.pop(layer, None):
            wait()
        return self._layers[layer]

    def wait_for_loads(self) -> None:
        """Makes the current stream wait for all layers, as a graph's replay indexes none."""
        while self.pending_loads:
            self.pending_loads.popitem()[1]()


class CudaPool:
    """A `KVPool` whose `memory` is `[layers, num_pages, parts, heads, page_rows, width]`.

    One layer of it is a paged cache in FlashInfer's "HND" layout. The exception is an indexer's
    quantized keys, whose scales come after all the codes of their page.
    """

    def __init__(
        self,
        group: KVCacheGroup,
        num_pages: int,
        device: torch.device,
        zeros: Callable[[tuple[int, ...], torch.dtype], Tensor] | None = None,
    ) -> None:
        """Allocates on `device`, or with `zeros` in other memory that the device can access."""
        self.group, self.device = group, device
        page_shape = len(group.parts), group.num_heads, group.page_rows, group.width
        shape, dtype = (group.num_layers, num_pages, *page_shape), getattr(torch, group.dtype)
        self.memory = (
            zeros(shape, dtype) if zeros else torch.zeros(shape, dtype=dtype, device=device)
        )
        self.layers = PoolLayers(self.memory)
        self.tail = SCALE_BYTES if group.indexer_codec else 0  # see `page_offset`

    def copy(self, source: int, target: int, num_rows: int) -> None:
        layers, num_pages, parts, heads, page_rows, width = self.memory.shape
        grid = cdiv(num_rows * width, _BLOCK), parts * heads, layers
        args = self.memory, num_pages, source, target, num_rows
        launch(_copy_page, grid, *args, parts * heads, page_rows, width, self.tail, _BLOCK)

    def gather(self, pages: Ints, row_range: range, out: Tensor) -> None:
        move_rows(self.memory, pages, row_range, out, is_gather=True, tail=self.tail)

    def scatter(self, pages: Ints, row_range: range, data: Tensor) -> None:
        move_rows(self.memory, pages, row_range, data, is_gather=False, tail=self.tail)
        page, offset = divmod(row_range.start, self.group.page_rows)
        is_kv_window = self.group.parts == ("k", "v") and not self.group.is_full_attn
        if offset and row_range and is_kv_window:
            # A transferred window lacks the rows before it in its first page. FlashInfer reads them
            # with a weight of 0, which would not cancel a NaN.
            self.memory[:, int(pages[page]), :, :, :offset].nan_to_num_(0, 0, 0)


def move_rows(
    memory: Tensor, pages: Ints, row_range: range, staged: Tensor, *, is_gather: bool, tail: int = 0
) -> None:
    """Copies cache rows between a pool's `memory` and `staged`, as `KVPool.gather` describes."""
    layers, num_pages, parts, heads, page_rows, width = memory.shape
    first_page, first_row = divmod(row_range.start, page_rows)
    used = pages[first_page : cdiv(row_range.stop, page_rows)]
    (table,) = upload([used], staged.device)
    rows, columns = tile_shape(width, _BLOCK)  # a recurrent state is much wider than one tile
    launch(
        _move_rows,
        (cdiv(len(row_range), rows) * cdiv(width, columns), layers * parts, heads),
        *(memory, staged, table, num_pages, first_row, len(row_range)),
        IS_GATHER=is_gather,
        PARTS=parts,
        PAGE_ROWS=page_rows,
        WIDTH=width,
        TAIL=tail,
        BLOCK_M=rows,
        BLOCK_N=columns,
    )


@triton.jit(do_not_specialize=["num_pages", "source", "target", "rows"])
def _copy_page(
    pool: tl.tensor,
    num_pages: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    PLANES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies a block of one plane of a page. A *plane* is the rows of one part of one head."""
    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first_page = tl.program_id(2).to(tl.int64) * num_pages  # the layer's first page
    source_plane = (first_page + source) * PLANES + tl.program_id(1)
    target_plane = (first_page + target) * PLANES + tl.program_id(1)
    mask = element < rows * WIDTH
    element = page_offset(element, PAGE_ROWS, WIDTH, TAIL)
    values = tl.load(pool + source_plane * (PAGE_ROWS * WIDTH) + element, mask)
    tl.store(pool + target_plane * (PAGE_ROWS * WIDTH) + element, values, mask)


@triton.jit(do_not_specialize=["num_pages", "first_row", "num_rows"])
def _move_rows(
    pool: tl.tensor,
    staged: tl.tensor,
    pages: tl.tensor,
    num_pages: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    IS_GATHER: tl.constexpr,
    PARTS: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column_blocks = tl.cdiv(WIDTH, BLOCK_N)
    row = tl.program_id(0) // column_blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    layer = (tl.program_id(1) // PARTS).to(tl.int64)
    part = tl.program_id(1) % PARTS
    head = tl.program_id(2).to(tl.int64)

    page = tl.load(pages + (first_row + row) // PAGE_ROWS, row < num_rows, other=0)
    plane = ((layer * num_pages + page) * PARTS + part) * tl.num_programs(2) + head
    element = page_offset((first_row + row) % PAGE_ROWS * WIDTH + column, PAGE_ROWS, WIDTH, TAIL)
    pool_ptrs = pool + plane * (PAGE_ROWS * WIDTH) + element
    staged_plane = head * tl.num_programs(1) + tl.program_id(1)
    staged_ptrs = staged + (staged_plane * num_rows + row) * WIDTH + column
    if IS_GATHER:
        tl.store(staged_ptrs, tl.load(pool_ptrs, mask), mask)
    else:
        tl.store(pool_ptrs, tl.load(staged_ptrs, mask), mask)


def checksums(rows: Tensor) -> Tensor:
    """Returns the `[heads]` checksums of gathered rows, as `baton.kernels.checksum` defines."""
    sums = torch.zeros(len(rows), dtype=torch.int64, device=rows.device)
    if rows.numel():
        words = as_words(rows)
        heads, num_words = words.shape
        args = words, sums, num_words, WEIGHT_MULTIPLIER, WEIGHT_MASK, _CHECKSUM_BLOCK
        launch(_add_words, (cdiv(num_words, _CHECKSUM_BLOCK), heads), *args, num_warps=8)
    return sums


@triton.jit(do_not_specialize=["num_words"])
def _add_words(
    words: tl.tensor,
    sums: tl.tensor,
    num_words: tl.tensor,
    MULTIPLIER: tl.constexpr,
    WEIGHT_MASK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(words + head * num_words + index, index < num_words, other=0).to(tl.int64)
    weight = index * MULTIPLIER & WEIGHT_MASK | 1
    tl.atomic_add(sums + head, tl.sum(word * weight, 0), sem="relaxed")
