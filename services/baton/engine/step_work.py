"""The work in one step, divided into decoding and prompts."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from baton.scheduler.plan import Plan, Span, StepResult
from baton_common.step_cost import StepSize


def step_size(spans: Sequence[Span]) -> StepSize:
    """Returns the amounts of work in a step."""
    ends = [span.end for span in spans]
    num_pairs = sum([span.end * span.end - span.start * span.start for span in spans]) / 2
    num_tokens = sum(ends) - sum([span.start for span in spans])
    return StepSize(1, len(spans), num_tokens, sum(ends), num_pairs)


class StepWork(NamedTuple):
    """A span of one token counts as decoding, and a longer one as a chunk of a prompt.

    A draft costs as much as a decode span, except that its context has been read already.
    """

    decode_tokens: int
    decode_context_tokens: int
    chunks: int
    chunk_tokens: int
    chunk_context_tokens: int
    chunk_attention_pairs: int
    draft_tokens: int = 0
    draft_attention_pairs: int = 0

    @classmethod
    def of(cls, plan: Plan, result: StepResult | None = None) -> Self:
        """Without a result, it counts the most drafts that the plan allows."""
        spans = plan.spans
        contexts = [span.end for span in spans if span.end - span.start == 1]
        has_chunks = len(contexts) < len(spans)
        chunks = [span for span in spans if span.end - span.start > 1] if has_chunks else ()
        work = cls(len(contexts), sum(contexts), *map(int, step_size(chunks)[1:]))
        if not plan.has_drafts:
            return work
        planned = [(span.drafts.max_tokens, span.end) for span in spans if span.drafts]
        counts = [count for count, _ in (result.draft_counts if result else planned)]
        num_pairs = sum([count * end for count, (_, end) in zip(counts, planned, strict=True)])
        return work._replace(draft_tokens=sum(counts), draft_attention_pairs=num_pairs)

    @property
    def size(self) -> StepSize:
        decode_rows = self.decode_tokens + self.draft_tokens
        decode_pairs = self.decode_context_tokens + self.draft_attention_pairs
        return StepSize(
            steps=1,
            spans=decode_rows + self.chunks,
            tokens=decode_rows + self.chunk_tokens,
            context_tokens=self.decode_context_tokens + self.chunk_context_tokens,
            attention_pairs=decode_pairs + self.chunk_attention_pairs,
        )
