"""The swap-in kernels for decode spans and for their drafts, as `baton.kernels.hisparse` defines.

A program takes one KV head of one span. It reads and writes the pinned host pool directly, so a
CUDA graph can capture it.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.hisparse.metadata import HiSparseMetadata
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.cuda.launch import launch, next_pow2

_BYTES_IN_FLIGHT = 2**15  # the bytes that a program requests over PCIe before it waits
_NONE = tl.constexpr(2**31 - 1)  # greater than any item


def swap_in(
    pool: CudaHiSparsePool,
    layer: int,
    metadata: HiSparseMetadata,
    selected: Tensor,
    out: Tensor,
    *,
    fetch: bool = True,
    write: bool = True,
    is_repeat: bool = False,
) -> None:
    """Brings the `selected` items into the hot buffers, and writes the step's new rows.

    `out` gets the index in `pool.device_items` of each selected item. Both tensors have a row for
    each token if an indexer made the selection, and for each span otherwise.

    The two halves can be separate calls: `fetch` may run before the layer has computed its new
    rows, which a later call with `write` stores in the buffer and on the host.

    With `is_repeat`, an earlier call in this step has stored this layer's new rows, and the item
    that holds them must be selected again.
    """
    launch(
        _swap_in,
        (len(metadata.buffers), pool.group.num_heads),
        *_shared_args(pool, layer, metadata, selected, out),
        FETCH=fetch,
        WRITE=write and not is_repeat,
        IS_REPEAT=is_repeat,
        **_shared_constants(pool),
    )


def locate_draft_items(
    pool: CudaHiSparsePool,
    layer: int,
    metadata: HiSparseMetadata,
    selected: Tensor,
    out: Tensor,
    *,
    is_repeat: bool = False,
) -> None:
    """Fills the drafts' rows of `out`, which `swap_in` has skipped, and writes their new rows.

    Their misses are fetched into the draft scratch, where they stay until the next call.
    """
    launch(
        _locate_draft_items,
        (len(metadata.buffers), pool.group.num_heads),
        *_shared_args(pool, layer, metadata, selected, out),
        *(metadata.first_draft_items, pool.draft_misses, pool.first_draft_item),
        WRITE=not is_repeat,
        **_shared_constants(pool),
    )


def _shared_args(
    pool: CudaHiSparsePool, layer: int, metadata: HiSparseMetadata, selected: Tensor, out: Tensor
) -> tuple[Tensor | int | None, ...]:
    state = pool.state
    last_tokens = metadata.last_tokens if state.config.is_exact else None
    return (
        *(pool.memory[layer], pool.device_items, selected, out),
        *(state.items[layer], state.locations[layer], state.hit_miss_counts),
        *(metadata.seq_lens, last_tokens, *metadata.kernel_args, metadata.draft_slots),
        pool.first_buffer_item(layer),
    )


def _shared_constants(pool: CudaHiSparsePool) -> dict[str, int]:
    config = pool.state.config
    return {
        "TOKENS_PER_ROW": pool.group.tokens_per_row,
        "TOP_K": config.top_k_items,
        "CAPACITY": config.buffer_items,
        "BLOCK_TOP_K": next_pow2(max(config.top_k_items, 2)),
        "SEARCH_STEPS": (config.top_k_items - 1).bit_length(),
        "BLOCK_ITEMS": next_pow2(max(config.buffer_items, 2)),
        "BLOCK_N": next_pow2(pool.group.width),
        **pool.kernel_constants,
        **copy_tiling(pool, pool.group.width * config.item_rows),
        "num_warps": 8 if config.buffer_items <= 2048 else 16,
    }


def copy_tiling(pool: CudaHiSparsePool, size: int) -> dict[str, int]:
    """Cuts `size` contiguous elements into `UNIT`s, of which a program copies `TILE` at a time."""
    unit = math.gcd(size, 256)
    unit_bytes = unit * pool.device_items.itemsize
    return {"UNIT": unit, "TILE": min(_BYTES_IN_FLIGHT // unit_bytes, 1024)}


@triton.jit
def host_row(
    table: tl.tensor,
    row: tl.tensor,
    plane: tl.tensor,
    mask: tl.tensor,
    PLANES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
) -> tl.tensor:
    """Returns the index of a sequence's row among all rows of one layer of the host pool.

    A plane is one part of one head, and `table` points to the sequence's block table.
    """
    page = tl.load(table + row // PAGE_ROWS, mask, other=0).to(tl.int64)
    return (page * PLANES + plane) * PAGE_ROWS + row % PAGE_ROWS


@triton.jit(do_not_specialize=["first_item"], do_not_specialize_on_alignment=["items", "locations"])
def _swap_in(
    host: tl.tensor, device_items: tl.tensor, selected: tl.tensor, out: tl.tensor, items: tl.tensor,
    locations: tl.tensor, hit_miss_counts: tl.tensor, seq_lens: tl.tensor, last_tokens: tl.tensor,
    buffers: tl.tensor, page_offsets: tl.tensor, pages: tl.tensor, scratch_offsets: tl.tensor,
    draft_slots: tl.tensor, first_item: tl.tensor,
    FETCH: tl.constexpr, WRITE: tl.constexpr, TOKENS_PER_ROW: tl.constexpr, TOP_K: tl.constexpr,
    CAPACITY: tl.constexpr, BLOCK_TOP_K: tl.constexpr, SEARCH_STEPS: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr, BLOCK_N: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, PAGE_ROWS: tl.constexpr, ITEM_ROWS: tl.constexpr, UNIT: tl.constexpr,
    TILE: tl.constexpr, IS_REPEAT: tl.constexpr,
) -> None:  # fmt: skip
    """Swaps in the selection of one KV head of one span. `CAPACITY` is the items in a buffer.

    The item of the step's new row is either the last of the selection (`is_selected`), or is
    admitted in addition to it (`is_extra`), or stays out of the buffer.
    """
    span, head = tl.program_id(0), tl.program_id(1)
    buffer = tl.load(buffers + span)
    if (buffer < 0) | (tl.load(draft_slots + span) >= 0):
        return
    end = tl.load(seq_lens + span)
    num_rows = end // TOKENS_PER_ROW
    num_items = tl.cdiv(num_rows, ITEM_ROWS)
    count, new_item = tl.minimum(num_items, TOP_K), num_items - 1
    selection_row = span
    if last_tokens is not None:
        selection_row = tl.load(last_tokens + span)
    selected += (selection_row.to(tl.int64) * HEADS + head) * TOP_K
    out += (selection_row.to(tl.int64) * HEADS + head) * TOP_K
    items += (buffer * HEADS + head) * CAPACITY
    locations += (buffer * HEADS + head) * CAPACITY
    table, buffer_start = pages + tl.load(page_offsets + span), first_item + buffer * CAPACITY
    has_new_row = (end % TOKENS_PER_ROW == 0) & (not IS_REPEAT)
    is_selected = has_new_row & (tl.load(selected + count - 1, count > 0, other=-1) == new_item)
    is_extra = has_new_row & ~is_selected & (count < CAPACITY)

    if FETCH:
        admitted = _reorder(
            selected, out, items, locations, count, buffer_start, tl.where(is_extra, new_item, -1),
            CAPACITY, BLOCK_TOP_K, SEARCH_STEPS, BLOCK_ITEMS,
        )  # fmt: skip
        skips_fetch = is_extra | is_selected & ((num_rows - 1) % ITEM_ROWS == 0)
        misses = admitted - skips_fetch.to(tl.int32)
        tl.atomic_add(hit_miss_counts + 2 * (span * HEADS + head), count - misses)
        tl.atomic_add(hit_miss_counts + 2 * (span * HEADS + head) + 1, misses)
        first = CAPACITY - admitted
        _fetch(
            host, device_items, table, head, items + first, locations + first, buffer_start, misses,
            PARTS, HEADS, WIDTH, PAGE_ROWS, ITEM_ROWS, UNIT, TILE,
        )  # fmt: skip
        tl.debug_barrier()

    if WRITE:  # the layer goes on while its new row crosses PCIe to the host
        location = tl.where(is_selected, tl.load(out + count - 1, is_selected, 0), buffer_start)
        location += tl.load(locations + CAPACITY - 1, is_extra, other=0)
        _write_new_row(
            host, device_items, table, head, num_rows - 1, tl.load(scratch_offsets + span),
            location, has_new_row, is_selected | is_extra,
            PARTS, HEADS, WIDTH, PAGE_ROWS, ITEM_ROWS, BLOCK_N,
        )  # fmt: skip


@triton.jit(do_not_specialize=["first_item"], do_not_specialize_on_alignment=["items", "locations"])
def _locate_draft_items(
    host: tl.tensor, device_items: tl.tensor, selected: tl.tensor, out: tl.tensor, items: tl.tensor,
    locations: tl.tensor, hit_miss_counts: tl.tensor, seq_lens: tl.tensor, last_tokens: tl.tensor,
    buffers: tl.tensor, page_offsets: tl.tensor, pages: tl.tensor, scratch_offsets: tl.tensor,
    draft_slots: tl.tensor, first_item: tl.tensor, first_draft_items: tl.tensor, missed: tl.tensor,
    draft_scratch: tl.tensor,
    WRITE: tl.constexpr, TOKENS_PER_ROW: tl.constexpr, TOP_K: tl.constexpr, CAPACITY: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr, SEARCH_STEPS: tl.constexpr, BLOCK_ITEMS: tl.constexpr,
    BLOCK_N: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    PAGE_ROWS: tl.constexpr, ITEM_ROWS: tl.constexpr, UNIT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Serves one KV head of one draft. A chain's drafts run in parallel, as none evicts anything.

    A selected item is in the hot buffer, or in the prefill scratch if the drafts have begun it, or
    is fetched into the draft scratch.
    """
    span, head = tl.program_id(0), tl.program_id(1)
    slot = tl.load(draft_slots + span)
    if slot < 0:
        return
    buffer, end = tl.load(buffers + span), tl.load(seq_lens + span)
    num_rows = end // TOKENS_PER_ROW
    count = tl.minimum(tl.cdiv(num_rows, ITEM_ROWS), TOP_K)
    selection_row = span
    if last_tokens is not None:
        selection_row = tl.load(last_tokens + span)
    selected += (selection_row.to(tl.int64) * HEADS + head) * TOP_K
    out += (selection_row.to(tl.int64) * HEADS + head) * TOP_K
    missed += (slot * HEADS + head) * TOP_K
    table, scratch_offset = pages + tl.load(page_offsets + span), tl.load(scratch_offsets + span)
    lru, own_scratch = (buffer * HEADS + head) * CAPACITY, draft_scratch + slot * TOP_K

    _find_hits(
        selected, out, items + lru, locations + lru, count, first_item + buffer * CAPACITY,
        CAPACITY, BLOCK_TOP_K, SEARCH_STEPS, BLOCK_ITEMS,
    )  # fmt: skip
    key = tl.arange(0, BLOCK_TOP_K)
    item = tl.load(selected + key, key < count, other=0)
    is_absent = tl.load(out + key, key < count, other=0) < 0
    is_miss = is_absent & (item < tl.load(first_draft_items + span))
    rank, misses = tl.cumsum(is_miss.to(tl.int32), 0) - 1, tl.sum(is_miss.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(out + key, tl.where(is_miss, own_scratch + rank, scratch_offset + item), is_absent)
    tl.store(missed + rank, item, is_miss)
    tl.debug_barrier()
    tl.atomic_add(hit_miss_counts + 2 * (span * HEADS + head), count - misses)
    tl.atomic_add(hit_miss_counts + 2 * (span * HEADS + head) + 1, misses)
    _fetch(
        host, device_items, table, head, missed, None, own_scratch, misses,
        PARTS, HEADS, WIDTH, PAGE_ROWS, ITEM_ROWS, UNIT, TILE,
    )  # fmt: skip

    if WRITE:  # if items are pages, the last selected one is the chain's, which is in the buffer
        has_new_row = end % TOKENS_PER_ROW == 0
        _write_new_row(
            host, device_items, table, head, num_rows - 1, scratch_offset,
            tl.load(out + count - 1, count > 0, other=0), has_new_row, ITEM_ROWS > 1,
            PARTS, HEADS, WIDTH, PAGE_ROWS, ITEM_ROWS, BLOCK_N,
        )  # fmt: skip


@triton.jit
def _fetch(
    host: tl.tensor, device_items: tl.tensor, table: tl.tensor, head: tl.tensor, items: tl.tensor,
    locations: tl.tensor, base: tl.tensor, count: tl.tensor,
    PARTS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE_ROWS: tl.constexpr,
    ITEM_ROWS: tl.constexpr, UNIT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Copies one head of `count` items from the host to `base + locations`, or from `base` on."""
    UNITS: tl.constexpr = ITEM_ROWS * WIDTH // UNIT
    for start in range(0, count * (PARTS * UNITS), TILE):
        unit = start + tl.arange(0, TILE)[:, None]
        mask = unit < count * (PARTS * UNITS)
        location = unit // (PARTS * UNITS)
        plane = unit // UNITS % PARTS * HEADS + head
        row = tl.load(items + location, mask, other=0) * ITEM_ROWS
        if locations is not None:
            location = tl.load(locations + location, mask, other=0)
        item = base + location.to(tl.int64)
        element = unit % UNITS * UNIT + tl.arange(0, UNIT)[None, :]
        source = host + host_row(table, row, plane, mask, PARTS * HEADS, PAGE_ROWS) * WIDTH
        target = device_items + (item * (PARTS * HEADS) + plane) * (ITEM_ROWS * WIDTH)
        tl.store(target + element, tl.load(source + element, mask), mask)


@triton.jit
def _write_new_row(
    host: tl.tensor, device_items: tl.tensor, table: tl.tensor, head: tl.tensor, row: tl.tensor,
    scratch_offset: tl.tensor, location: tl.tensor, has_new_row: tl.tensor, is_buffered: tl.tensor,
    PARTS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE_ROWS: tl.constexpr,
    ITEM_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Copies one head of a row from the prefill scratch to the host, and to item `location`."""
    column = tl.arange(0, BLOCK_N)
    mask = has_new_row & (column < WIDTH)
    scratch_item = (scratch_offset + row // ITEM_ROWS).to(tl.int64)
    ITEM_SIZE: tl.constexpr = PARTS * HEADS * ITEM_ROWS * WIDTH
    for part in tl.static_range(PARTS):
        plane = part * HEADS + head
        within = (plane * ITEM_ROWS + row % ITEM_ROWS) * WIDTH + column
        values = tl.load(device_items + scratch_item * ITEM_SIZE + within, mask)
        index = host_row(table, row, plane, has_new_row, PARTS * HEADS, PAGE_ROWS)
        tl.store(host + index * WIDTH + column, values, mask)
        buffer_ptrs = device_items + location.to(tl.int64) * ITEM_SIZE
        tl.store(buffer_ptrs + within, values, mask & is_buffered)


@triton.jit
def _find_hits(
    selected: tl.tensor, out: tl.tensor, items: tl.tensor, locations: tl.tensor, count: tl.tensor,
    buffer_start: tl.tensor, CAPACITY: tl.constexpr, BLOCK_TOP_K: tl.constexpr,
    SEARCH_STEPS: tl.constexpr, BLOCK_ITEMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fills `out` with the location of each selected item that is in the buffer, and else with -1.

    Returns the buffer's items, their locations, and whether each is selected.
    """
    key, entries = tl.arange(0, BLOCK_TOP_K), tl.arange(0, BLOCK_ITEMS)
    old_items = tl.load(items + entries, entries < CAPACITY, other=-1)
    old_locations = tl.load(locations + entries, entries < CAPACITY, other=0)
    # Each buffered item looks for itself in the ascending selection, by binary search.
    found = tl.zeros([BLOCK_ITEMS], tl.int32)
    for step in tl.static_range(SEARCH_STEPS):
        probe = found + (1 << (SEARCH_STEPS - 1 - step))
        found = tl.where(tl.load(selected + probe, probe < count, _NONE) <= old_items, probe, found)
    is_hit = tl.load(selected + found, found < count, other=_NONE) == old_items
    tl.store(out + key, tl.full([BLOCK_TOP_K], -1, tl.int32), key < count)
    tl.debug_barrier()
    tl.store(out + found, buffer_start + old_locations, is_hit)
    tl.debug_barrier()
    return old_items, old_locations, is_hit


@triton.jit
def _reorder(
    selected: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    locations: tl.tensor,
    count: tl.tensor,
    buffer_start: tl.tensor,
    extra: tl.tensor,
    CAPACITY: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
) -> tl.tensor:
    """Updates a buffer's LRU order, and fills `out` with the selected items' locations.

    `extra` is one more item to admit, or -1. Returns the number of admitted items, which are then
    the last entries of `items`, and still have to be fetched. The threads pass values to each other
    through memory, with barriers in between.
    """
    key, entries = tl.arange(0, BLOCK_TOP_K), tl.arange(0, BLOCK_ITEMS)
    old_items, old_locations, is_hit = _find_hits(
        selected, out, items, locations, count, buffer_start,
        CAPACITY, BLOCK_TOP_K, SEARCH_STEPS, BLOCK_ITEMS,
    )  # fmt: skip
    is_miss = tl.load(out + key, key < count, other=0) < 0
    misses = tl.sum(is_miss.to(tl.int32), 0)
    admitted = misses + (extra >= 0).to(tl.int32)
    age = tl.cumsum((~is_hit).to(tl.int32), 0) - 1  # the LRU order of the items that were not hit
    is_victim = ~is_hit & (age < admitted)
    target = tl.where(is_victim, CAPACITY - admitted + age, age - admitted)
    target = tl.where(is_hit, CAPACITY - admitted - (count - misses) + entries - age - 1, target)
    entry = CAPACITY - admitted + tl.cumsum(is_miss.to(tl.int32), 0) - 1
    tl.store(locations + target, old_locations, entries < CAPACITY)
    tl.store(items + target, old_items, (entries < CAPACITY) & ~is_victim)
    tl.store(items + entry, tl.load(selected + key, is_miss), is_miss)
    tl.store(items + CAPACITY - 1, extra, extra >= 0)
    tl.debug_barrier()
    tl.store(out + key, buffer_start + tl.load(locations + entry, is_miss, other=0), is_miss)
    return admitted
