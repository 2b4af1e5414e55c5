"""How a batch's attention is divided into query segments and cascades."""

import numpy as np
import pytest

from baton.cache.spec import FullAttentionSpec, KVCacheGroup
from baton.kernels.cpu.ops.attention.tasks import group_segments, split_into_segments

GROUP = KVCacheGroup("full", FullAttentionSpec(), 1, 8, 64, "bfloat16", 16)


def cascades_of(prefixes, threads=1, rows=None, position=500):
    """Returns each cascade's spans and prefix length. After its prefix, a span's pages differ."""
    pages = 1000 + np.arange(len(prefixes) * 40, dtype=np.int32).reshape(-1, 40)
    for own, prefix in zip(pages, prefixes, strict=True):
        own[: len(prefix)] = prefix
    starts = [0, *np.cumsum(rows or [1] * len(prefixes)).tolist()]
    segments = split_into_segments(pages, starts, [position] * len(prefixes), 1, 1)
    return sorted(
        (sorted(segment[0] for segment in segments[first : first + count]), prefix_len)
        for first, count, prefix_len in group_segments(segments, pages, GROUP, threads)
    )


def test_two_long_prefixes_are_preferred_to_a_short_one_that_all_spans_share():
    one, other = [*range(5), *range(10, 30)], [*range(5), *range(50, 70)]
    assert cascades_of([one, other, one, other, []]) == [([0, 2], 400), ([1, 3], 400), ([4], 0)]


def test_a_short_prefix_or_a_span_of_several_rows_forms_no_cascade():
    assert cascades_of([range(3)] * 2) == [([0], 0), ([1], 0)]
    assert cascades_of([range(9)] * 2, rows=[1, 2]) == [([0], 0), ([1], 0)]


def test_a_shared_prefix_ends_before_the_queries():
    assert cascades_of([range(40)] * 2, position=100) == [([0, 1], 96)]


def test_cascades_leave_every_thread_several_tasks():
    sizes = {
        n: sorted(len(spans) for spans, _ in cascades_of([range(9)] * 20, n)) for n in (1, 8, 40)
    }
    assert sizes == {1: [4, 16], 8: [5] * 4, 40: [1] * 20}


@pytest.mark.parametrize(
    ("rows", "position", "threads", "heights"),
    [
        (32, 4000, 1, [32]),
        (32, 4000, 2, [8] * 4),
        (52, 4000, 2, [16, 16, 16, 4]),
        (512, 0, 2, [32] * 16),
        (512, 0, 64, [8] * 64),
    ],
)
def test_a_chunk_is_cut_into_enough_segments_for_the_threads(rows, position, threads, heights):
    pages = np.array([[0], [1]], np.int32)
    decode, *chunk = split_into_segments(pages, [0, 1, 1 + rows], [300, position], 3, threads)
    assert decode == (0, 0, 1, 300)
    offsets = np.cumsum([0, *heights[:-1]])
    assert chunk == [(1, 1 + at, n, position + at) for at, n in zip(offsets, heights, strict=True)]
