"""The plans that a worker runs before its first request."""

from collections.abc import Sequence

import numpy as np

from baton.cache.groups import StateGroup
from baton.engine.plan import Executor, Extent, PageCopy, Plan, Span
from baton.kernels.interface import Limits
from baton_proto.v1.worker_pb2 import Sampling

_EVERY_OPTION = Sampling(
    temperature=1, top_k=8, top_p=0.9, presence_penalty=1, logit_bias={0: 1}, top_logprobs=1
)


def largest_plan(limits: Limits, groups: Sequence[StateGroup]) -> Plan:
    """The step that takes the most memory. All its KV goes to page 0, so its answers are noise."""
    even, extra = divmod(limits.rows, limits.spans)
    tokens = np.zeros(even + 1, np.int32)
    pages = [np.zeros(group.pages_for(even + 1), np.int32) for group in groups]
    spans = []
    for slot in range(limits.spans):
        length = min(even + (slot < extra), limits.context_length)
        spans.append(Span(slot, 0, length, tokens, False, length, pages, _EVERY_OPTION))
    return Plan((), spans)


def warm_up(
    executor: Executor,
    groups: Sequence[StateGroup],
    pool_tokens: int,
    longest_span: int,
    staging_bytes: int,
) -> None:
    """Takes each path once, so that no request waits for a kernel to be compiled or loaded."""
    length = min(32, longest_span, pool_tokens)
    tokens = np.zeros(length, np.int32)
    pages = [np.arange(group.pages_for(length), dtype=np.int32) for group in groups]
    for start, pending in ((0, False), (length - 1, True)):
        span = Span(0, start, length, tokens, pending, length, pages, _EVERY_OPTION)
        executor.launch(Plan((), [span]))()
    for index, group in enumerate(groups):
        if pool_tokens > group.page_size:
            executor.launch(Plan([PageCopy(index, source=0, target=1, rows=1)], ()))()
        if group.token_bytes <= staging_bytes:
            extents = [Extent(index, range(1), pages[index], offset=0)]
            executor.gather(extents)
            executor.scatter(extents)
