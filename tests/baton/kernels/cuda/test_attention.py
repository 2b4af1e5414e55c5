"""Checks Triton and FlashInfer attention against float64, on shuffled pages padded with NaN."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.cache.spec import KVCacheGroup, SlidingWindowSpec
from baton.kernels.cuda.attention.flashinfer_backend import FlashInferBackend
from baton.kernels.cuda.attention.flashinfer_trtllm import TrtllmDecodeBackend
from baton.kernels.cuda.attention.metadata import AttentionMetadata, max_decode_pages
from baton.kernels.cuda.attention.mixed import MixedAttention
from baton.kernels.cuda.attention.paged_cases import attention_error
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.interface import ForwardBatch
from baton.kernels.params import AttentionParams
from tests.support.cuda import DEVICE, ON_GPU, attend

# Each span is (query length, sequence length).
BATCHES = {
    "prefill": [(70, 70)],
    "mixed": [(1, 1), (19, 100), (1, 80), (2, 33)],
    "decode": [(1, 200), (1, 1), (1, 64)],
}
every_batch = pytest.mark.parametrize("spans", BATCHES.values(), ids=BATCHES)


class Problem:
    """A random batch with its paged cache, and the expected output of attention."""

    def __init__(
        self,
        spans,
        dtype,
        heads,
        kv_heads,
        width,
        page_size,
        shared_pages=0,
        window=None,
        *,
        has_sinks=False,
    ):
        counts, lengths = np.array(spans, np.int32).T.copy()
        columns = -(-lengths.max() // page_size)
        order = np.random.default_rng(0).permutation(len(spans) * columns)
        table = order.astype(np.int32).reshape(len(spans), columns)
        table[:, :shared_pages] = table[0, :shared_pages]
        row_starts = np.cumsum([0, *counts], dtype=np.int32)
        self.metadata = AttentionMetadata(row_starts, lengths, table, page_size)
        scale = 1.3 / width**0.5
        self.layer = AttentionParams(
            0, 0, heads, kv_heads, width, scale, torch.empty(0), sliding_window=window
        )

        torch.manual_seed(0)
        q = torch.randn(row_starts[-1], heads, width).to(dtype)
        values = torch.randn(table.size, 2, kv_heads, page_size, width).to(dtype)
        cache, expected = torch.full_like(values, torch.nan), []
        sinks = torch.linspace(6, -1, heads)
        for pages, length, own in zip(table, lengths, q.split(counts.tolist()), strict=True):
            column, row = np.divmod(np.arange(length), page_size)
            context = cache[pages[column], :, :, row] = values[pages[column], :, :, row]
            attended, lse = attend(own, *context.permute(1, 2, 0, 3), scale, window=window)
            expected.append(
                attended * (lse - sinks).sigmoid()[..., None] if has_sinks else attended
            )
        self.sinks = sinks.to(DEVICE) if has_sinks else None
        self.q, self.cache, self.expected = q.to(DEVICE), cache.to(DEVICE), torch.cat(expected)

    def backend(self, kind):
        return kind(self.layer, self.cache, *self.metadata.block_table.shape)

    def check(self, plan):
        found = plan(self.q, self.cache, self.sinks)
        assert attention_error(self.expected, self.q.dtype)(found) <= 1


@pytest.mark.gpu
@every_batch
@pytest.mark.parametrize(
    "shape",
    [
        (torch.float32, 7, 1, 6, 5),
        (torch.float32, 2, 2, 80, 1),
        (torch.float16, 18, 1, 32, 48),
        (torch.bfloat16, 4, 2, 128, 16),
        pytest.param((torch.bfloat16, 8, 1, 512, 16), marks=pytest.mark.full),
        pytest.param((torch.float16, 2, 2, 96, 16), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_triton_takes_any_shape(spans, shape):
    problem = Problem(spans, *shape)
    problem.check(
        problem.backend(TritonAttentionBackend).plan(problem.metadata, None, for_graph=False)
    )


@pytest.mark.gpu
@every_batch
@pytest.mark.parametrize(
    ("window", "shape"), [(1, (torch.float32, 3, 1, 6, 5)), (21, (torch.bfloat16, 2, 1, 256, 16))]
)
def test_triton_sees_only_the_window(spans, window, shape):
    problem = Problem(spans, *shape, window=window)
    problem.check(
        problem.backend(TritonAttentionBackend).plan(problem.metadata, None, for_graph=False)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "window"), [("mixed", 21), ("decode", None)])
def test_triton_counts_each_sink_once_however_a_context_is_split(batch, window):
    problem = Problem(BATCHES[batch], torch.float32, 6, 2, 8, 5, window=window, has_sinks=True)
    problem.check(
        problem.backend(TritonAttentionBackend).plan(problem.metadata, None, for_graph=False)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("spans", [[(1, 1300), (1, 3)], [(1, 1100), (17, 1100), (1, 5)]], ids=str)
def test_triton_splits_only_the_long_contexts(spans):
    problem = Problem(spans, torch.float32, 1, 1, 8, 16, has_sinks=True)
    backend, metadata = problem.backend(TritonAttentionBackend), problem.metadata
    _, partial_starts = backend.schedule(metadata, 64, is_decode=not metadata.has_prompts)
    assert np.diff(partial_starts)[0] > 1
    assert np.diff(partial_starts)[-1] == 0
    problem.check(backend.plan(metadata, None, for_graph=False))


# FlashInfer builds a module for each type and head size, which takes minutes. These tests use one.
@pytest.mark.gpu
@every_batch
@pytest.mark.parametrize("shape", [(7, 1, 128, 5), (8, 2, 128, 16), (2, 2, 128, 1)], ids=str)
def test_flashinfer_reads_the_pool_in_place(flashinfer, spans, shape):
    problem = Problem(spans, torch.bfloat16, *shape)
    metadata = problem.metadata
    problem.check(problem.backend(FlashInferBackend).plan(metadata, None, for_graph=False))
    if metadata.is_decode:
        problem.check(problem.backend(FlashInferBackend).plan(metadata, None, for_graph=True))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None] if ON_GPU else [None, 21])
@pytest.mark.parametrize("kind", [TritonAttentionBackend, FlashInferBackend])
def test_a_graphs_plan_serves_spans_of_any_lengths(flashinfer, kind, window):
    """The function of the first plan stands for a captured graph, which follows the later plans."""
    batches = [(1, 9)] * 8, [(5, 150), (1, 64)], [(8, 8)], [(2, 17), (1, 1), (4, 33)]
    problems = [Problem(each, torch.bfloat16, 4, 1, 128, 16, window=window) for each in batches]
    backend, captured = kind(problems[0].layer, problems[0].cache, 8, 10), None
    for problem in problems:
        planned = backend.plan(problem.metadata.padded(8), None, for_graph=True)
        captured = captured or planned
        q = torch.cat([problem.q, problem.q.new_zeros(8 - len(problem.q), 4, 128)])
        found = captured(q, problem.cache, None)[: len(problem.q)]
        problem.check(lambda *inputs, found=found: found)


@pytest.mark.gpu
@pytest.mark.parametrize("spans", [[(1, 49), (1, 200), (1, 64)], [(30, 78), (1, 49), (2, 90)]])
def test_a_cascade_gives_what_plain_attention_does(flashinfer, spans):
    problem = Problem(spans, torch.bfloat16, 8, 2, 128, 16, shared_pages=3)
    whole = problem.metadata
    own, prefix = whole.suffix(3), whole.prefix(3, whole.num_tokens)
    problem.check(problem.backend(FlashInferBackend).plan(own, prefix, for_graph=whole.is_decode))


@pytest.mark.gpu
@pytest.mark.parametrize("is_cascade", [False, True])
def test_sinks_are_added_to_what_flashinfer_returns(flashinfer, is_cascade):
    spans = [(3, 78), (1, 49)]
    problem = Problem(spans, torch.bfloat16, 8, 2, 128, 16, shared_pages=3, has_sinks=True)
    whole = problem.metadata
    levels = (whole.suffix(3), whole.prefix(3, whole.num_tokens)) if is_cascade else (whole, None)
    problem.check(problem.backend(FlashInferBackend).plan(*levels, for_graph=False))


@pytest.mark.gpu
@pytest.mark.parametrize("shared_pages", [0, 3])
@pytest.mark.parametrize("prompts", [FlashInferBackend, TritonAttentionBackend])
def test_a_mixed_step_gives_its_decodes_and_prompts_to_two_kernels(
    flashinfer, prompts, shared_pages
):
    spans = [(1, 49), (5, 90), (1, 64), (1, 50), (17, 70), (1, 49)]
    problem = Problem(spans, torch.bfloat16, 2, 1, 128, 16, shared_pages=shared_pages)
    backend = MixedAttention(problem.backend(FlashInferBackend), problem.backend(prompts))
    whole = problem.metadata
    prefix = whole.prefix(shared_pages, whole.num_tokens) if shared_pages else None
    problem.check(backend.plan(whole.suffix(shared_pages), prefix, for_graph=False))
    if flashinfer:  # only the decodes are enough spans for a cascade
        expected = [8] * (2 if shared_pages else 1) + [18] * (prompts is FlashInferBackend)
        assert [count for _, count in flashinfer.launches] == expected


@pytest.mark.skipif(ON_GPU, reason="its trial covers this where trtllm-gen can run")
@pytest.mark.parametrize("for_graph", [False, True])
def test_trtllm_merges_the_sequences_of_a_long_context(flashinfer, for_graph):
    spans = [(1, 20), (2, 1300), (1, 1), (3, 33)]
    problem = Problem(spans, torch.bfloat16, 2, 1, 128, 16, has_sinks=True)
    backend = TrtllmDecodeBackend(problem.layer, problem.cache.nan_to_num_(9), 7, 100)
    metadata = problem.metadata.padded(7) if for_graph else problem.metadata
    splits = np.diff(backend.sequences(metadata, for_graph=for_graph).starts)
    assert splits.tolist() == [1, 3, 3, 1, 1, 1, 1]
    problem.check(backend.plan(metadata, None, for_graph=for_graph))


@pytest.mark.gpu
@pytest.mark.parametrize("fixed", [False, True])
def test_a_plan_does_not_reuse_the_pinned_buffer_of_a_queued_plan(flashinfer, fixed):
    problems = [
        Problem([(1, length) for length in lengths], torch.bfloat16, 2, 2, 128, 16)
        for lengths in ([900, 1, 64], [5, 300, 900])
    ]
    backend = problems[0].backend(FlashInferBackend)
    for _ in range(2):  # in the first round, building and allocating may wait out the delay
        if ON_GPU:
            torch.cuda._sleep(10**9)
        results = [
            backend.plan(p.metadata, None, for_graph=fixed)(p.q, p.cache, None) for p in problems
        ]
        for problem, result in zip(problems, results, strict=True):
            problem.check(lambda *inputs, result=result: result)
    if flashinfer:
        assert len({buffer.data_ptr() for buffer in flashinfer.plan_buffers[-2:]}) == 2


def test_metadata_leaves_out_the_pages_before_a_window():
    group = KVCacheGroup("window", SlidingWindowSpec(6), 1, 1, 8, "float32", 4)
    table, skipped = np.arange(10, dtype=np.int32).reshape(2, 5), np.array([8, 0], np.int32)
    lengths, starts = np.array([25, 3], np.int32), np.array([0, 1, 2], np.int32)
    metadata = AttentionMetadata.from_batch(
        ForwardBatch(None, starts, lengths, [table], starts, [skipped]), 0, group
    )
    assert metadata.seq_lens.tolist() == [9, 3]
    assert [each.tolist() for each in metadata.page_lists()] == [[0, 3, 4], [2, 3, 4, 5]]
    assert metadata.slot_mapping(starts[:2], lengths - 1).tolist() == [4 * 4, 5 * 4 + 2]
    assert max_decode_pages(group, 1000) == 3


def test_padding_gives_a_graph_as_many_spans_as_tokens():
    starts, lengths = np.array([0, 3, 4], np.int32), np.array([9, 2], np.int32)
    padded = AttentionMetadata(starts, lengths, np.array([[5, 6], [7, 0]], np.int32), 8).padded(6)
    assert padded.query_start_loc.tolist() == [0, 3, 4, 5, 6, 6, 6]
    assert padded.seq_lens.tolist() == [9, 2, 1, 1, 0, 0]
    assert [each.tolist() for each in padded.page_lists()] == [
        [0, 2, 3, 4, 5, 5, 5],
        [5, 6, 7, 0, 0],
    ]


def test_only_the_spans_of_one_context_are_merged():
    table = np.array([[1, 0], [1, 0], [1, 2], [1, 3], [4, 0]], np.int32)
    lengths = np.array([3, 4, 5, 6, 2], np.int32)  # the fourth span is another request's
    merged = AttentionMetadata(np.arange(6, dtype=np.int32), lengths, table, 4).merged()
    assert merged.query_start_loc.tolist() == [0, 3, 4, 5]
    assert merged.seq_lens.tolist() == [5, 6, 2]
    assert merged.block_table.tolist() == [[1, 2], [1, 3], [4, 0]]


def test_a_wide_table_gives_only_the_pages_in_use():
    table = np.arange(2000, dtype=np.int32).reshape(2, 1000)
    metadata = AttentionMetadata(np.arange(3), np.array([3, 2000], np.int32), table, 2)
    assert metadata.page_lists()[1].tolist() == [0, 1, *range(1000, 2000)]


def sharing(spans, pages, *, rows=1, length=None):
    table = np.arange(spans * 300, dtype=np.int32).reshape(spans, 300)
    table[:, :pages] = table[0, :pages]
    lengths = np.full(spans, length or 300 * 16, np.int32)
    return AttentionMetadata(np.arange(spans + 1, dtype=np.int32) * rows, lengths, table, 16)


def test_a_cascade_is_for_a_long_prefix_that_all_of_many_spans_share():
    assert sharing(32, 64).num_cascade_pages() == 64
    assert sharing(256, 15).num_cascade_pages() == 0
    assert sharing(8, 64).num_cascade_pages() == 0
    assert sharing(3, 299).num_cascade_pages() == 0
    one_differs = sharing(32, 64)
    one_differs.block_table[31, 40] = 9999
    assert one_differs.num_cascade_pages() == 40


def test_a_shared_prefix_ends_before_any_new_token():
    assert sharing(32, 64, length=64 * 16).num_cascade_pages() == 63
    assert sharing(32, 64, length=64 * 16 + 1).num_cascade_pages() == 64
    assert sharing(32, 64, length=64 * 16 + 1, rows=18).num_cascade_pages() == 62
