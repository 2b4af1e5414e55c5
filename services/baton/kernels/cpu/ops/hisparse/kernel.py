"""The kernels that select pages by their summaries, and that swap items into the hot buffers."""

import math

from baton.kernels.cpu.compiler import jit
from baton.kernels.cpu.compiler.jit import Address, ceil_div, emits_ir, jitted, not_null
from baton.kernels.cpu.compiler.target import LANES
from baton.kernels.cpu.compiler.vector import F32, I8, INTS, CodeGen, Pointer, Value, Variable
from baton.kernels.cpu.ops.attention.kernel import norm_and_rope
from baton.kernels.cpu.ops.common.activations import LOG2_E
from baton.kernels.cpu.ops.common.rows import keep_top_k
from baton.kernels.cpu.ops.hisparse import args

_VECTOR_BYTES = 4 * LANES
_PREFETCH_PAGES = 8


@jitted
def count_tasks(op: args.HiSparseArgs) -> int:
    return int(op.spans.num_spans[0] * op.num_kv_heads)


@jitted
def _locate_task(op: args.HiSparseArgs, span: int, head: int) -> tuple[int, Address, Address]:
    """Returns the span's number of items, the head's list of selected items, and the host pages."""
    num_items = ceil_div(op.spans.seq_lens[span] // op.tokens_per_row, op.item_rows)
    row, table = op.spans.query_start_loc[span], op.block_table
    selected = op.selected.data + (row * op.selected.stride + head * op.top_k)
    return num_items, selected, table.pages + span * table.stride


@jitted
def select_pages(op: args.SelectPagesArgs, task: int, thread: int) -> None:
    span, head = divmod(task, op.num_kv_heads)
    if op.buffers[span] < 0:
        return
    num_pages, selected, pages = _locate_task(op, span, head)
    if num_pages <= op.top_k:
        for page in range(num_pages):
            selected[page] = page
        return

    work, num_full, size = op.workspaces[thread], num_pages - 1, 2 * op.head_dim
    for query in range(op.gqa_ratio):
        _prepare_query(op, span, head, query, work.queries + query * op.pitch)
    for page in range(num_full):  # the last page has no summary yet
        summary = op.summaries + (pages[page] * op.num_kv_heads + head) * size
        later_page = pages[min(page + _PREFETCH_PAGES, num_full)]
        ahead = op.summaries + (later_page * op.num_kv_heads + head) * size
        for query in range(op.gqa_ratio):
            score = work.scores + (query * num_full + page)
            _dot(work.queries + query * op.pitch, summary, ahead, size, score)
    for query in range(op.gqa_ratio):
        scores = work.scores + query * num_full
        _max_log_softmax(scores, num_full, jit.as_floats(work.priorities), query)
    for page in range(num_pages):
        # A log-probability is at most 0, so the negated bits of its magnitude sort as it does.
        is_always_kept = page == 0 or page >= num_pages - op.num_recent
        work.priorities[page] = 1 if is_always_kept else -(work.priorities[page] & 0x7FFFFFFF)
        work.pages[page] = page
    keep_top_k(work.priorities, work.pages, num_pages, op.top_k)
    for index in range(op.top_k):
        selected[index] = work.pages[index]


@jitted
def _prepare_query(
    op: args.SelectPagesArgs, span: int, head: int, query: int, out: Address
) -> None:
    """Writes `[q | abs(q)]` for one query head, scaled so that the softmax can use base 2."""
    row, dim, layer = op.spans.query_start_loc[span], op.head_dim, op.attention
    q = op.q.data + (row * op.q.stride + (head * op.gqa_ratio + query) * dim)
    if not_null(layer):
        position = op.spans.seq_lens[span] - 1
        norm_and_rope(layer, q, layer.q_norm, position, out)
        q = out
    has_key_scales = not_null(layer) and not_null(layer.key_scales)
    for d in range(dim):
        out[d] = q[d] * op.scale * LOG2_E
        if has_key_scales:
            out[d] *= layer.key_scales[head * dim + d]
        out[dim + d] = abs(out[d])


@emits_ir
def _dot(
    code: CodeGen, q: Pointer, summary: Pointer, ahead: Pointer, size: Value, out: Pointer
) -> None:
    total = Variable(code.constant(0.0))
    for k, remaining in code.vectors(size):
        (ahead + k).prefetch()
        more = (q + k).load().fma((summary + k).load(), total.value)
        total.value = more.keep_first(remaining, total.value)
    out.write(total.value.reduce_sum().scalar())


@emits_ir
def _max_log_softmax(
    code: CodeGen, scores: Pointer, count: Value, out: Pointer, query: Value
) -> None:
    """Raises `out` to the base-2 log-softmax of one query's scores. Query 0 overwrites `out`."""
    lane_max, total = Variable(code.constant(-math.inf)), Variable(code.constant(0.0))
    for k, remaining in code.vectors(count):
        lane_max.value = lane_max.value.max((scores + k).load().keep_first(remaining, -math.inf))
    max_score = lane_max.value.reduce_max()
    for k, remaining in code.vectors(count):
        total.value += ((scores + k).load() - max_score).exp2(exact=True).keep_first(remaining, 0.0)
    log_total = code.call("llvm.log2.f32", F32, total.value.reduce_sum().scalar())
    for k, _ in code.vectors(count):
        log_prob = (scores + k).load() - max_score - log_total
        (out + k).store(log_prob.where(query.equals(0), log_prob.max((out + k).load())))


@jitted
def swap_in(op: args.SwapInArgs, task: int, thread: int) -> None:
    """Serves one head of a decode span, and then of its drafts, whose own tasks do nothing."""
    span, head = divmod(task, op.num_kv_heads)
    buffer = op.buffers[span]
    if buffer < 0 or (span > 0 and op.buffers[span - 1] == buffer):
        return
    _update_buffer(op, span, head, thread)
    num_items, draft = _locate_task(op, span, head)[0], span + 1
    while draft < op.spans.num_spans[0] and op.buffers[draft] == buffer:
        _locate_draft_items(op, draft, head, thread, num_items)
        draft += 1


@jitted
def _update_buffer(op: args.SwapInArgs, span: int, head: int, thread: int) -> None:
    """Updates one head's LRU order in a single pass over its buffer, and fetches the misses."""
    buffer, length = op.buffers[span], op.spans.seq_lens[span]
    num_items, selected, pages = _locate_task(op, span, head)
    num_selected = min(num_items, op.top_k)
    # `newest` is the item that received a row in this step, or -1 if none did. If it is not
    # selected, it still enters the buffer as the most recent item, provided that there is room.
    newest = -1 if length % op.tokens_per_row else num_items - 1
    is_newest_selected = newest >= 0 and selected[num_selected - 1] == newest
    appends_newest = newest >= 0 and not is_newest_selected and num_selected < op.capacity
    offset, work = (buffer * op.num_kv_heads + head) * op.capacity, op.workspaces[thread]
    items, locations, buffer_start = op.items + offset, op.locations + offset, buffer * op.capacity
    out = op.out.pages + (span * op.out.stride + head * op.out.head_stride)

    # Take the hits out of the LRU order, and close the gaps that they leave.
    for index in range(num_selected):
        work.ranks[selected[index]] = index + 1
    num_hits = num_others = 0
    for index in range(op.capacity):
        item, location = items[index], locations[index]
        if item >= 0 and work.ranks[item]:
            out[work.ranks[item] - 1] = op.first_hot_item + buffer_start + location
            work.ranks[item], work.items[num_hits], work.locations[num_hits] = 0, item, location
            num_hits += 1
        else:
            items[num_others], locations[num_others] = item, location
            num_others += 1

    # Evict the oldest items. The new order is the survivors, the hits, and the freed locations.
    num_evicted = num_selected - num_hits + appends_newest
    num_survivors = num_others - num_evicted
    for index in range(num_evicted):
        work.locations[num_hits + index] = locations[index]
    for index in range(num_survivors):
        items[index], locations[index] = items[num_evicted + index], locations[num_evicted + index]
    for index in range(num_hits + num_evicted):
        items[num_survivors + index] = work.items[index] if index < num_hits else newest
        locations[num_survivors + index] = work.locations[index]

    # Fetch the misses into the freed locations. They are the items whose rank is still set.
    free, is_newest_missing = op.capacity - num_evicted, newest >= 0 and work.ranks[newest] > 0
    for index in range(num_selected):
        item = selected[index]
        if work.ranks[item]:
            out[index] = op.first_hot_item + buffer_start + locations[free]
            items[free], work.ranks[item] = item, 0
            free += 1
            _fetch(op.layout, pages, head, item, out[index] - op.first_hot_item)
        elif item == newest:  # this step wrote its row only to the host page
            _fetch(op.layout, pages, head, item, out[index] - op.first_hot_item)
    if appends_newest:
        _fetch(op.layout, pages, head, newest, buffer_start + locations[free])
    # An item that this step's row begins had nothing to fetch, so it does not count as a miss. It
    # is a hit instead if an earlier layer that shares this KV has swapped it in.
    begins_item = is_newest_missing and (length // op.tokens_per_row - 1) % op.item_rows == 0
    num_misses = num_selected - num_hits - begins_item
    _count(op, span, head, num_selected, num_misses)


@jitted
def _locate_draft_items(
    op: args.SwapInArgs, span: int, head: int, thread: int, first_draft_item: int
) -> None:
    """Points a draft at its hits in the buffer, and at its other items in the host pages."""
    num_items, selected, pages = _locate_task(op, span, head)
    num_selected, ranks = min(num_items, op.top_k), op.workspaces[thread].ranks
    buffer, num_misses = op.buffers[span], 0
    offset = (buffer * op.num_kv_heads + head) * op.capacity
    out = op.out.pages + (span * op.out.stride + head * op.out.head_stride)
    for index in range(num_selected):
        ranks[selected[index]] = index + 1
    for entry in range(offset, offset + op.capacity):
        item = op.items[entry]
        if item >= 0 and ranks[item]:
            out[ranks[item] - 1] = op.first_hot_item + buffer * op.capacity + op.locations[entry]
            ranks[item] = 0
    for index in range(num_selected):
        item = selected[index]
        if ranks[item]:
            out[index], ranks[item] = pages[item] if op.item_rows > 1 else -1, 0
            num_misses += item < first_draft_item
    _count(op, span, head, num_selected, num_misses)


@jitted
def _count(op: args.SwapInArgs, span: int, head: int, num_selected: int, num_misses: int) -> None:
    counts = op.hit_miss_counts + 2 * (span * op.num_kv_heads + head)
    counts[0] += num_selected - num_misses
    counts[1] += num_misses


@jitted
def _fetch(layout: args.ItemLayout, pages: Address, head: int, item: int, hot_item: int) -> None:
    """Copies one head's part of an item from its host page into the hot buffers."""
    page, index = divmod(item, layout.items_per_page)
    source = layout.host_memory + pages[page] * layout.page_bytes + index * layout.run_bytes
    for run in range(layout.num_runs):
        offset = head * layout.head_bytes + run * layout.run_stride_bytes
        target = layout.hot_memory + hot_item * layout.hot_item_bytes + offset
        _copy_bytes(jit.as_bytes(source + offset), jit.as_bytes(target), layout.run_bytes)


@emits_ir
def _copy_bytes(code: CodeGen, source: Pointer, target: Pointer, size: Value) -> None:
    vectorized = size // _VECTOR_BYTES * _VECTOR_BYTES
    for byte in code.range(vectorized, step=_VECTOR_BYTES):
        (target + byte).write((source + byte).read(INTS))
    for byte in code.range(size - vectorized):
        (target + vectorized + byte).write((source + vectorized + byte).read(I8))


ENTRY_POINTS = (
    jit.entry_point(args.SelectPagesArgs, count_tasks, select_pages),
    jit.entry_point(args.SwapInArgs, count_tasks, swap_in),
)
