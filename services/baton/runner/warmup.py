"""Dummy steps that a worker runs at startup, to measure memory and to compile its kernels."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from baton.cache.spec import KVCacheGroup
from baton.engine.executor import RankRunner, StagingExtent
from baton.kernels.interface import BatchLimits
from baton.runner.request_states import InputSpan, plan_from_spans
from baton.scheduler.plan import Drafts, PageCopy, Plan
from baton_proto.v1.worker_pb2 import Sampling

_options = partial(Sampling, temperature=1, top_k=8, top_p=0.9, logit_bias={0: 1}, top_logprobs=1)
_SAMPLING, _WITH_PENALTIES = _options(), _options(presence_penalty=1)
_NUM_DRAFTS = 2  # a draft model's first pass differs from its later ones


def largest_plan(limits: BatchLimits, groups: Sequence[KVCacheGroup]) -> Plan:
    """Returns the step that needs the most activation memory. It uses only page 0 of each pool."""
    base, extra = divmod(limits.max_num_tokens, limits.max_num_spans)
    ends = (min(base + (i < extra), limits.context_length) for i in range(limits.max_num_spans))
    return plan_from_spans([_dummy_span(groups, i, 0, end) for i, end in enumerate(ends)])


def warm_up(
    runner: RankRunner,
    groups: Sequence[KVCacheGroup],
    pool_tokens: int,
    max_span_tokens: int,
    staging_bytes: int,
    max_drafts: int = 0,
    *,
    on_gpu: bool = True,
) -> None:
    """Runs each kind of step and of copy, so that no request waits for a kernel to load."""
    end = min(32, max_span_tokens, pool_tokens)
    decode = _dummy_span(groups, 0, end - 1, end, in_flight=True)
    spans = [_dummy_span(groups, 0, 0, end), decode]
    if on_gpu and end > 2:  # latent attention has other kernels for fewer than 32 tokens
        spans.insert(0, _dummy_span(groups, 0, 0, end - 1))
    if (num_drafts := min(_NUM_DRAFTS, max_drafts, end - 2)) > 0:
        spans += _spans_with_drafts(groups, end, num_drafts)
    # A CPU has no kernels to load for penalties, and their token counts would take its memory.
    sampling = _WITH_PENALTIES if on_gpu else _SAMPLING
    for span in spans:
        runner.launch(plan_from_spans([replace(span, sampling=sampling)]))()
    for index, group in enumerate(groups):
        if pool_tokens > group.page_size or not group.is_full_attn:  # it has a second page
            runner.launch(Plan(page_copies=[PageCopy(index, source=0, target=1, num_rows=1)]))()
        if group.row_bytes <= staging_bytes:
            extents = [StagingExtent(index, range(1), np.zeros(1, np.int32), offset=0)]
            runner.gather(extents)
            runner.scatter(extents)


def _spans_with_drafts(
    groups: Sequence[KVCacheGroup], end: int, num_drafts: int
) -> tuple[InputSpan, InputSpan]:
    """Returns a prompt, and a decode span after it whose drafts reach `end`.

    The drafts are given, so that they are verified even if a draft model samples none.
    """
    start = end - 1 - num_drafts
    state_pages = [np.zeros(num_drafts, np.int32)] * len(groups)
    drafts = Drafts(num_drafts, [0] * num_drafts, state_pages=state_pages)
    prompt = replace(_dummy_span(groups, 0, 0, start), is_first=True)
    return prompt, replace(_dummy_span(groups, 0, start, end), end=start + 1, drafts=drafts)


def _dummy_span(
    groups: Sequence[KVCacheGroup], req_index: int, start: int, end: int, *, in_flight: bool = False
) -> InputSpan:
    """Returns a span with all its KV in page 0, so its output is meaningless."""
    pages = [
        np.array([0 if start else -1, 0], np.int32)
        if group.spec.is_recurrent
        else np.zeros(group.pages_for(end), np.int32)
        for group in groups
    ]
    return InputSpan(
        req_index=req_index,
        start=start,
        end=end,
        tokens=np.zeros(end, np.int32),
        input_in_flight=in_flight,
        output_start=start or end,
        pages=pages,
        sampling=_SAMPLING,
    )
