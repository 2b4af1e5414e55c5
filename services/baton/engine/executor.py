"""Runs plans: spans become one batch, and its logits become tokens."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.cache.groups import StateGroup
from baton.engine.plan import Extent, Ints, Plan, Span, StepResult
from baton.engine.sampling import SlotRules, step_result
from baton.kernels.interface import Backend, Batch, KvPool, Limits, Step
from baton.kernels.sampling import Sampler


class ModelExecutor:
    """The `Executor` of one model on one device."""

    def __init__(
        self,
        forward: Callable[[Step, Sequence[KvPool]], Tensor],
        backend: Backend,
        sampler: Sampler,
        *,
        groups: Sequence[StateGroup],
        pool_tokens: int,
        staging: NDArray[np.uint8],
        limits: Limits,
        vocab_size: int,
    ) -> None:
        self._device = backend.device
        self._groups = groups
        self._pools = [backend.pool(group, group.pages_for(pool_tokens)) for group in groups]
        self._staging = staging
        self._forward = backend.compile(lambda step: forward(step, self._pools), limits)
        self._sampler = sampler
        self._rules = SlotRules(limits.spans, vocab_size)
        self._last_draws = torch.zeros(limits.spans, dtype=torch.int32, device=self._device)

    def run(self, plan: Plan) -> StepResult:
        for copy in plan.copies:
            self._pools[copy.group].copy(copy.source, copy.target, copy.rows)
        if not plan.spans:
            return StepResult((), ())
        batch = self._batch(plan.spans)
        logits = self._forward(batch)
        drawing = [span for span in plan.spans if span.sampling is not None]
        if not drawing:
            return StepResult((), ())
        draws = self._rules.draws(
            drawing, latest=batch.tokens.index_select(0, self._index(batch.output_rows))
        )
        drawn = self._sampler(logits, draws)
        self._last_draws.index_copy_(0, self._index([span.slot for span in drawing]), drawn.tokens)
        return step_result(draws, drawn)

    def gather(self, extents: Sequence[Extent]) -> None:
        for extent in extents:
            if extent.positions:
                self._pools[extent.group].gather(
                    extent.pages, extent.positions, self._staged(extent)
                )

    def scatter(self, extents: Sequence[Extent]) -> None:
        for extent in extents:
            if extent.positions:
                self._pools[extent.group].scatter(
                    extent.pages, extent.positions, self._staged(extent)
                )

    def _batch(self, spans: Sequence[Span]) -> Batch:
        row_starts = [0, *accumulate(span.end - span.start for span in spans)]
        lengths = [span.end for span in spans]
        known = np.zeros(row_starts[-1], np.int32)
        pending_rows, pending_slots, output_rows = [], [], []
        for span, row, end_row in zip(spans, row_starts, row_starts[1:], strict=False):
            if span.pending:
                pending_rows.append(end_row - 1)
                pending_slots.append(span.slot)
            if count := end_row - row - span.pending:
                known[row : row + count] = span.tokens[span.start : span.start + count]
            if span.sampling is not None:
                output_rows.append(end_row - 1)
        tokens = torch.from_numpy(known).to(self._device)
        if pending_rows:
            pending = self._last_draws.index_select(0, self._index(pending_slots))
            tokens.index_copy_(0, self._index(pending_rows), pending)
        return Batch(
            tokens=tokens,
            row_starts=np.array(row_starts, np.int32),
            lengths=np.array(lengths, np.int32),
            page_tables=[
                _page_table(spans, index, group.page_size, group.pages_for(max(lengths)))
                for index, group in enumerate(self._groups)
            ],
            output_rows=np.array(output_rows, np.int32),
        )

    def _index(self, values: Sequence[int] | Ints) -> Tensor:
        return torch.from_numpy(np.array(values, np.int64)).to(self._device)

    def _staged(self, extent: Extent) -> Tensor:
        group = self._groups[extent.group]
        shape = group.heads, group.layers, len(group.parts), len(extent.positions), group.width
        return torch.frombuffer(
            self._staging,
            dtype=getattr(torch, group.dtype),
            count=math.prod(shape),
            offset=extent.offset,
        ).view(shape)


def _page_table(spans: Sequence[Span], group: int, page_size: int, width: int) -> Ints:
    table = np.zeros((len(spans), width), np.int32)
    for row, span in enumerate(spans):
        pages = -(-span.end // page_size)
        table[row, :pages] = span.pages[group][:pages]
    return table
