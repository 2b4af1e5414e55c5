"""How kernels address and write the rows of a latent group, which has one head and one part."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from baton.cache.indexer_format import IndexerCodec
from baton.cache.quantization import KVCodec
from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.launch import cdiv, launch, tile_shape

_BLOCK = 2048  # the elements that one program handles


@dataclass(frozen=True)
class PagedLayer:
    """One layer of a latent group, together with the batch's block tables.

    Cache row i of span s is in page `pages[page_offsets[s] + i // page_rows]`. If the span's oldest
    pages have been freed, its offset is lowered to match, and their rows must not be accessed.
    """

    memory: Tensor  # [num_pages, 1, 1, page_rows, pitch]
    page_offsets: Tensor  # [num_spans] int32
    pages: Tensor  # int32: the block tables of all spans, concatenated
    tokens_per_row: int = 1
    codec: KVCodec | None = None  # None unless the rows are quantized KV
    # None unless they are an indexer's quantized keys, whose pages `indexer_keys` lays out.
    indexer_codec: IndexerCodec | None = None

    @staticmethod
    def of(
        group: KVCacheGroup, memory: Tensor, page_offsets: Tensor, pages: Tensor
    ) -> "PagedLayer":
        formats = group.kv_codec, group.indexer_codec
        return PagedLayer(memory, page_offsets, pages, group.tokens_per_row, *formats)

    @property
    def kernel_args(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.memory, self.page_offsets, self.pages

    @property
    def page_rows(self) -> int:
        return self.memory.shape[3]

    @property
    def pitch(self) -> int:
        """The elements of `memory` in one row. They are bytes if the row is quantized."""
        return self.memory.shape[4]

    @property
    def width(self) -> int:
        """The features in one row."""
        return codec.num_features if (codec := self.codec or self.indexer_codec) else self.pitch


def write_rows(x: Tensor, tokens: TokenMetadata, target: PagedLayer) -> None:
    """Implements `Ops.write_cache` for a group that is not quantized."""
    rows, columns = tile_shape(target.width, _BLOCK)
    launch(
        _write_rows,
        (cdiv(len(x), rows), cdiv(target.width, columns)),
        *(x, tokens.positions, tokens.span_indices, *target.kernel_args, len(x)),
        PAGE_ROWS=target.page_rows,
        WIDTH=target.width,
        BLOCK_M=rows,
        BLOCK_N=columns,
    )


@triton.jit
def find_slots(
    table: tl.tensor, index: tl.tensor, mask: tl.tensor, PAGE_ROWS: tl.constexpr
) -> tl.tensor:
    """Returns the slots of a span's cache rows `index`. `table` points to its block table."""
    page = tl.load(table + index // PAGE_ROWS, mask, other=0).to(tl.int64)
    return page * PAGE_ROWS + index % PAGE_ROWS


@triton.jit
def page_offset(
    element: tl.tensor, PAGE_ROWS: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """Returns where a page keeps the element that is number `element` in row-major order.

    The last `TAIL` elements of each row, which are an indexer's scales, come after all the others.
    """
    if TAIL:
        row, column = element // WIDTH, element % WIDTH
        in_tail = (PAGE_ROWS - 1) * (WIDTH - TAIL) + row * TAIL + column
        element = tl.where(column < WIDTH - TAIL, element - row * TAIL, in_tail)
    return element


@triton.jit
def token_slots(batch: tl.tensor, token: tl.tensor, PAGE_ROWS: tl.constexpr) -> tl.tensor:
    """Returns the slots to which tokens are written, and a mask that leaves out padding."""
    positions, spans, page_offsets, pages, num_tokens = batch
    position = tl.load(positions + token, token < num_tokens, other=-1)
    table = pages + tl.load(page_offsets + tl.load(spans + token, token < num_tokens, other=0))
    return find_slots(table, position, position >= 0, PAGE_ROWS), position >= 0


@triton.jit(do_not_specialize=["num_tokens"])
def _write_rows(
    x: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    memory: tl.tensor,
    page_offsets: tl.tensor,
    pages: tl.tensor,
    num_tokens: tl.tensor,
    PAGE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    slot, is_real = token_slots((positions, spans, page_offsets, pages, num_tokens), row, PAGE_ROWS)
    mask = is_real & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, mask)
    tl.store(memory + slot * WIDTH + column, values.to(memory.dtype.element_ty), mask)
