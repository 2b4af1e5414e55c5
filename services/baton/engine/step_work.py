"""The work in one step, divided into decoding and prompts."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from baton.scheduler.plan import Span
from baton_common.step_cost import StepSize


def step_size(spans: Sequence[Span]) -> StepSize:
    """Returns the amounts of work in a step."""
    ends = [span.end for span in spans]
    num_pairs = sum([span.end * span.end - span.start * span.start for span in spans]) / 2
    num_tokens = sum(ends) - sum([span.start for span in spans])
    return StepSize(1, len(spans), num_tokens, sum(ends), num_pairs)


class StepWork(NamedTuple):
    """A span of one token counts as decoding, and a longer one as a chunk of a prompt."""

    decode_tokens: int
    decode_context_tokens: int
    chunks: int
    chunk_tokens: int
    chunk_context_tokens: int
    chunk_attention_pairs: int

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        contexts = [span.end for span in spans if span.end - span.start == 1]
        has_chunks = len(contexts) < len(spans)
        chunks = [span for span in spans if span.end - span.start > 1] if has_chunks else ()
        return cls(len(contexts), sum(contexts), *map(int, step_size(chunks)[1:]))

    @property
    def size(self) -> StepSize:
        return StepSize(
            steps=1,
            spans=self.decode_tokens + self.chunks,
            tokens=self.decode_tokens + self.chunk_tokens,
            context_tokens=self.decode_context_tokens + self.chunk_context_tokens,
            attention_pairs=self.decode_context_tokens + self.chunk_attention_pairs,
        )
