"""Divides each batch's attention into tasks: spans into segments, and segments into groups."""

import operator
from collections.abc import Sequence

import numpy as np

from baton.cache.spec import KVCacheGroup
from baton.kernels.cpu.ops.attention.args import SEGMENT_ROWS, SLAB
from baton.kernels.cpu.runtime.inputs import BatchCount, BatchInputs, BlockTableInput
from baton.kernels.interface import ForwardBatch, Ints

# These are built for every step, so they are plain tuples and not structs.
SegmentTuple = tuple[int, int, int, int]  # the fields of a `QuerySegment`
SegmentGroupTuple = tuple[int, int, int]  # the fields of a `SegmentGroup`

_MAX_CASCADE_SEGMENTS = SEGMENT_ROWS // 2  # with more, reading the prefix is a minor cost anyway
_MIN_PREFIX_LEN = 4 * SLAB
# A segment's rows are a multiple of this, except at a span's end, so that its tiles are full.
_ROW_MULTIPLE = 8
_MIN_TASKS_PER_THREAD = 4  # with fewer, threads would sit idle during another's last task


class AttentionTasks:
    """The segments and segment groups that a program's attention layers read, built per batch."""

    def __init__(self, inputs: BatchInputs, num_threads: int) -> None:
        capacity = inputs.limits.max_num_spans + inputs.limits.max_num_tokens // _ROW_MULTIPLE
        self.num_segments, self.num_segment_groups = BatchCount(capacity), BatchCount(capacity)
        self.segments = np.zeros((capacity, 4), np.int64)
        self._segment_groups = np.zeros((capacity, 3), np.int64)
        self._num_threads = num_threads
        self._table: BlockTableInput | None = None  # its pages decide which spans share a prefix
        self._has_cascades = False
        inputs.on_load.append(self._load)

    def add_layer(self, table: BlockTableInput, *, cascade: bool) -> int:
        """Registers a layer. Returns the address of the segment groups, or 0 if it has none.

        Segment groups are computed from one block table, that of the first layer that asks for
        `cascade`. So only the layers that use that table can cascade. Without a cascade, `_load`
        still needs a table to sort the spans, and a full-attention one is preferred.
        """
        if not self._has_cascades:
            tables = [table] if cascade else [self._table or table, table]
            self._table = max(tables, key=lambda each: each.pool.group.is_full_attn)
            self._has_cascades = cascade
        return self._segment_groups.ctypes.data if cascade and table is self._table else 0

    def _load(self, batch: ForwardBatch, row_starts: list[int], positions: list[int]) -> None:
        assert self._table
        pages, kv_group = self._table.pages, self._table.pool.group
        segments = split_into_segments(
            pages, row_starts, positions, kv_group.num_heads, self._num_threads
        )
        self.segments[: len(segments)] = segments or 0
        self.num_segments.value = len(segments)
        if self._has_cascades:
            segment_groups = group_segments(segments, pages, kv_group, self._num_threads)
            self._segment_groups[: len(segment_groups)] = segment_groups or 0
            self.num_segment_groups.value = len(segment_groups)


def split_into_segments(
    pages: Ints, starts: Sequence[int], positions: Sequence[int], num_heads: int, num_threads: int
) -> list[SegmentTuple]:
    """Cuts each span into segments. Span i begins at row `starts[i]` and at `positions[i]`.

    Spans are sorted by their pages. Those with a common prefix then run one after another, so only
    the first reads it from memory and the others find it in the processor's cache.
    """
    heights = _segment_heights(starts, positions, num_heads, num_threads)
    return [
        (
            span,
            row,
            min(heights[span], starts[span + 1] - row),
            positions[span] + row - starts[span],
        )
        for span in sorted(range(len(positions)), key=lambda span: pages[span].tobytes())
        for row in range(starts[span], starts[span + 1], heights[span])
    ]


def _segment_heights(
    starts: Sequence[int], positions: Sequence[int], num_heads: int, num_threads: int
) -> list[int]:
    """Returns the most rows in a segment of each span, so that the threads finish together.

    Tall segments read the context least often. But a short chunk of a long prompt is most of a
    step's attention, and would make too few tasks: 32 rows with 3 KV heads make only 3.
    """
    num_rows = list(map(operator.sub, starts[1:], starts))
    # Decode steps and most steps with drafts return here, before the slower calls into NumPy.
    if num_threads == 1 or max(num_rows, default=0) <= _ROW_MULTIPLE:
        return [SEGMENT_ROWS] * len(positions)
    contexts = np.maximum(np.add(num_rows, positions), 1)
    max_task_pairs = num_heads * (contexts @ num_rows) // (_MIN_TASKS_PER_THREAD * num_threads)
    heights = max_task_pairs // contexts // _ROW_MULTIPLE * _ROW_MULTIPLE
    return [int(each) for each in heights.clip(_ROW_MULTIPLE, SEGMENT_ROWS)]


def group_segments(
    segments: Sequence[SegmentTuple], pages: Ints, kv_group: KVCacheGroup, num_threads: int
) -> list[SegmentGroupTuple]:
    """Groups consecutive one-row segments that have a common prefix.

    A new member may shorten a group's prefix, so it joins only if that saves reads overall. Three
    segments that share 256 positions save 2 * 256 reads. A fourth that shares only 128 of them
    would make that 3 * 128, so it starts a new group.
    """
    num_tasks = len(segments) * kv_group.num_heads
    max_size = min(_MAX_CASCADE_SEGMENTS, num_tasks // (_MIN_TASKS_PER_THREAD * num_threads))
    if max_size < 2:
        return [(index, 1, 0) for index in range(len(segments))]
    segment_groups = [(0, 1, 0)]
    for index, common in enumerate(_common_prefix_lens(segments, pages, kv_group.page_size), 1):
        first, size, old_len = segment_groups[-1]
        new_len = min(old_len or common, common)
        if size < max_size and new_len >= _MIN_PREFIX_LEN and new_len * size > old_len * (size - 1):
            segment_groups[-1] = first, size + 1, new_len
        else:
            segment_groups.append((index, 1, 0))
    return segment_groups


def _common_prefix_lens(segments: Sequence[SegmentTuple], pages: Ints, page_size: int) -> list[int]:
    """Returns the prefix that each segment shares with the next, or 0 unless both have one row."""
    spans, _, num_rows, positions = np.array(segments).T
    same_first_page = np.diff(pages[spans, 0]) == 0
    pairs = np.flatnonzero((num_rows[:-1] == 1) & (num_rows[1:] == 1) & same_first_page)
    same = np.logical_and.accumulate(pages[spans[pairs]] == pages[spans[pairs + 1]], axis=1)
    before_both = np.minimum(positions[pairs], positions[pairs + 1])
    lengths = np.zeros(len(segments) - 1, np.int64)
    lengths[pairs] = np.minimum(same.sum(axis=1) * page_size, before_both) // SLAB * SLAB
    return [int(length) for length in lengths]
