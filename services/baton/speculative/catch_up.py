"""Decides which positions a standalone draft model computes, as it may lag behind its requests.

It computes each prompt along with the target model. It skips a request that decodes without drafts,
and a cached or pulled prefix may lack some of its KV. It *catches up* on such positions in order,
while the request has a prompt or drafts. This module has no tensors, so the simulator can run it.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.runner.request_states import InputSpan

MAX_CATCH_UP_TOKENS = 256  # in one forward pass, of which a step has at most two that catch up


class DraftChunk(NamedTuple):
    """Positions for the draft model to compute, in the request of one of the target's spans."""

    span: InputSpan
    positions: range


@dataclass(slots=True)
class _Progress:
    """One request's KV in the draft model, which is valid up to `end` but for the `gaps`."""

    end: int = 0
    gaps: deque[range] = field(default_factory=deque)

    def take(self, stop: int, max_tokens: int) -> list[range]:
        """Returns the first `max_tokens` missing positions before `stop`, which then have KV."""
        taken = []
        while self.gaps and max_tokens:
            gap = self.gaps.popleft()
            taken.append(gap[:max_tokens])
            if rest := gap[max_tokens:]:
                self.gaps.appendleft(rest)
            max_tokens -= len(taken[-1])
        if tail := range(self.end, stop)[:max_tokens]:
            taken.append(tail)
            self.end = tail.stop
        return taken


class CatchUpTracker:
    """Tracks the draft model's KV of each running request. The caller computes what it returns."""

    def __init__(self, max_num_tokens: int, max_num_spans: int) -> None:
        """The arguments are the limits of one forward pass."""
        self._max_num_tokens, self._max_num_spans = max_num_tokens, max_num_spans
        self._requests = [_Progress() for _ in range(max_num_spans)]  # by `req_index`

    def before_drafts(self, spans: Sequence[InputSpan]) -> tuple[list[DraftChunk], list[InputSpan]]:
        """Returns the chunks to compute first, and the spans that can then have their drafts.

        The first pass of each chain must `advance` over whatever its request still lacks.
        """
        chunks: list[DraftChunk] = []
        ready = []
        # A chain takes at least two of `max_num_spans`, so this leaves two tokens for each.
        budget = min(MAX_CATCH_UP_TOKENS, self._max_num_tokens - self._max_num_spans)
        for span in spans:
            if not span.drafts:
                continue
            progress = self._progress(span)
            if progress.gaps:
                budget -= self._take(span, span.start, budget, chunks)
            # The last draft of a fully accepted chain is always missing, and needs no budget.
            num_missing = max(0, span.start - progress.end - 1)
            if progress.gaps or num_missing > budget:
                budget -= self._take(span, span.start, budget, chunks)
            else:
                ready.append(span)
                budget -= num_missing
        return chunks, ready

    def advance(self, span: InputSpan, end: int) -> range:
        """Returns the positions that bring a request without gaps up to `end`."""
        progress = self._requests[span.req_index]
        start, progress.end = progress.end, end
        return range(start, end)

    def after_step(self, spans: Sequence[InputSpan]) -> list[DraftChunk]:
        """Forgets the rejected drafts, and returns the chunks that follow the step's prompts."""
        prompts = []
        for span in spans:
            if span.drafts:
                progress = self._requests[span.req_index]
                progress.end = min(progress.end, span.end)
                continue
            self._progress(span)
            if span.start < span.output_start:
                prompts.append(span)
        chunks: list[DraftChunk] = []
        room = self._max_num_tokens - sum([span.end - span.start for span in prompts])
        budget = min(MAX_CATCH_UP_TOKENS, room)
        for span in prompts:
            budget += span.end - span.start
            budget -= self._take(span, span.end, budget, chunks)
        return chunks

    def split_into_passes(self, chunks: Sequence[DraftChunk]) -> list[Sequence[DraftChunk]]:
        """Returns the chunks of each forward pass. Only very many gaps need more than one."""
        size = self._max_num_spans
        return [chunks[first : first + size] for first in range(0, len(chunks), size)]

    def computed(self, spans: Sequence[InputSpan]) -> list[range]:
        """Returns the positions before the first that each span's request lacks."""
        requests = [self._requests[span.req_index] for span in spans]
        return [range(each.gaps[0].start if each.gaps else each.end) for each in requests]

    def _progress(self, span: InputSpan) -> _Progress:
        """Returns the progress of a span's request, which its first span starts."""
        if span.is_first:
            gaps, end = deque(span.missing_draft_kv), span.start
            if gaps and gaps[-1].stop == end:
                end = gaps.pop().start
            self._requests[span.req_index] = _Progress(end, gaps)
        return self._requests[span.req_index]

    def _take(self, span: InputSpan, stop: int, max_tokens: int, chunks: list[DraftChunk]) -> int:
        """Adds the request's next missing positions to `chunks`, and returns their number."""
        taken = self._requests[span.req_index].take(stop, max_tokens)
        chunks += [DraftChunk(span, positions) for positions in taken]
        return sum(map(len, taken))
