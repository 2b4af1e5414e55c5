"""Makes the unwritten rows of each context's last page safe for kernels that read whole pages.

Such a kernel weights those rows by 0, which does not cancel a NaN or an infinity. A recycled page
can hold them, from a request whose values overflowed or from a transfer that failed its checksum.
Its next owner would then write NaN to all its own pages, and so pass the fault on.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.launch import launch
from baton.kernels.streams import upload

_BLOCK = 4096  # the elements that a program checks at a time


def clean_page_tails(memory: Tensor, metadata: AttentionMetadata) -> None:
    """Zeroes what is not finite after each context's end, in all layers of a pool's `memory`."""
    layers, num_pages, parts, heads, page_rows, width = memory.shape
    columns, first_rows = np.divmod(metadata.seq_lens, page_rows)
    spans = np.flatnonzero(first_rows)
    arrays = metadata.block_table[spans, columns[spans]], first_rows[spans]
    launch(
        _clean_tails,
        (len(spans), layers),
        *(memory, *upload(arrays, memory.device), num_pages),
        HEADS=parts * heads,
        PAGE_ROWS=page_rows,
        WIDTH=width,
        BLOCK=_BLOCK,
    )


@triton.jit(do_not_specialize=["num_pages"])
def _clean_tails(
    memory: tl.tensor, pages: tl.tensor, first_rows: tl.tensor, num_pages: tl.tensor,
    HEADS: tl.constexpr, PAGE_ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    SIZE: tl.constexpr = HEADS * PAGE_ROWS * WIDTH
    page = tl.program_id(1).to(tl.int64) * num_pages + tl.load(pages + tl.program_id(0))
    first_row = tl.load(first_rows + tl.program_id(0))
    for start in range(0, SIZE, BLOCK):
        index = start + tl.arange(0, BLOCK)
        is_tail = (index < SIZE) & (index // WIDTH % PAGE_ROWS >= first_row)
        values = tl.load(memory + page * SIZE + index, is_tail, other=0.0)
        is_finite = tl.abs(values.to(tl.float32)) < float("inf")
        tl.store(memory + page * SIZE + index, tl.zeros_like(values), is_finite == 0)
