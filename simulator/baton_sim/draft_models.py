"""Simulated draft models, which assert that each row of their KV is right before they rely on it.

Their drafts come from `guess_tokens`. What they simulate is which rows get written, and when.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from baton.runner.request_states import InputSpan
from baton.speculative.catch_up import CatchUpTracker, DraftChunk


class DraftRows(Protocol):
    """The rows of a span's request, in all of the drafter's KV cache groups on one rank."""

    def write_draft_kv(self, span: InputSpan, positions: range, *, zeros: bool = False) -> None: ...

    def check_draft_kv(self, span: InputSpan, end: int, zeros: Sequence[range] = ()) -> None:
        """Asserts that the rows before `end` are right, but for those that must be `zeros`."""


class SimDraftModel(Protocol):
    """Like `DraftModel`, without tensors."""

    def prepare_drafts(self, spans: Sequence[InputSpan]) -> Sequence[InputSpan]:
        """Returns the spans that can have drafts in this step."""

    def on_sampled(self, span: InputSpan, num_drafts: int) -> None:
        """Writes the rows that sampling takes. The drafts are in the span's `tokens`."""

    def after_step(self, spans: Sequence[InputSpan]) -> list[range]:
        """Returns `StepResult.draft_kv`."""


class SimStandalone:
    """A draft model that computes what a real `CatchUpTracker` tells it to."""

    def __init__(
        self, rows: DraftRows, counts: Counter[str], *, max_prefill_tokens: int, max_num_spans: int
    ) -> None:
        self._rows, self._counts = rows, counts
        self._limits = max_prefill_tokens + max_num_spans, max_num_spans
        self._tracker = CatchUpTracker(*self._limits)

    def prepare_drafts(self, spans: Sequence[InputSpan]) -> Sequence[InputSpan]:
        chunks, ready = self._tracker.before_drafts(spans)
        self._compute(chunks)
        self._run([DraftChunk(span, self._tracker.advance(span, span.end)) for span in ready])
        return ready

    def on_sampled(self, span: InputSpan, num_drafts: int) -> None:
        if num_drafts > 1:
            self._rows.write_draft_kv(span, self._tracker.advance(span, span.end + num_drafts - 1))

    def after_step(self, spans: Sequence[InputSpan]) -> list[range]:
        self._compute(self._tracker.after_step(spans))
        return self._tracker.computed(spans)

    def _compute(self, chunks: Sequence[DraftChunk]) -> None:
        for batch in self._tracker.split_into_passes(chunks):
            self._run(batch)

    def _run(self, chunks: Sequence[DraftChunk]) -> None:
        assert sum([len(chunk.positions) for chunk in chunks]) <= self._limits[0]
        assert len(chunks) <= self._limits[1]
        for span, positions in chunks:
            assert positions
            assert positions.stop <= span.end - span.input_in_flight
            self._rows.write_draft_kv(span, positions)
            self._counts["caught up"] += len(range(positions.start, span.start)[: len(positions)])
        for span, positions in chunks:
            self._rows.check_draft_kv(span, positions.stop)


class SimHead:
    """A draft model that follows every step, and zeroes the rows that a prefix lacks."""

    def __init__(self, rows: DraftRows, counts: Counter[str]) -> None:
        self._rows, self._counts = rows, counts
        self._starts: dict[int, int] = {}  # by `req_index`

    def prepare_drafts(self, spans: Sequence[InputSpan]) -> Sequence[InputSpan]:
        return [span for span in spans if span.drafts and not span.is_first]

    def on_sampled(self, span: InputSpan, num_drafts: int) -> None:
        self._rows.write_draft_kv(span, range(span.start, span.end + num_drafts - 1))

    def after_step(self, spans: Sequence[InputSpan]) -> list[range]:
        for span in spans:
            if span.is_first:
                self._starts[span.req_index] = span.start
                for gap in span.missing_draft_kv:
                    self._rows.write_draft_kv(span, gap, zeros=True)
                    self._counts["zeroed"] += len(gap)
            self._rows.write_draft_kv(span, range(span.start, span.end))
        for span in spans:
            if span.is_first or span.drafts:
                self._rows.check_draft_kv(span, span.end, zeros=span.missing_draft_kv)
        return [range(self._starts[span.req_index], span.end) for span in spans]
