"""Which CUDA graphs a model gets, and which of them a batch replays."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton.kernels.cuda.attention.metadata import CASCADE_MIN_SPANS

_MAX_DECODE_SIZE = 512  # a larger batch takes longer to compute than its kernels take to launch
_SMALLEST_PREFILL_SIZE = 16


class GraphKey(NamedTuple):
    """Says which batches a graph runs, and what they are padded to.

    In a *decode graph* every token is a span. A *prefill graph* runs a step with prompts. It keeps
    the spans as they are, and leaves their attention out, to run eagerly between its pieces.
    """

    size: int  # in tokens
    is_cascade: bool = False
    num_logits_rows: int | None = None  # None if the logits of all tokens are computed
    num_spans: int | None = None  # only a prefill graph has this

    @property
    def is_prefill(self) -> bool:
        return self.num_spans is not None


def decode_sizes(max_num_spans: int) -> list[int]:
    """Returns the sizes that get a decode graph, ascending. A batch is padded to the next one."""
    largest = min(max_num_spans, _MAX_DECODE_SIZE)
    sizes = 1, 2, 4, 8, 16, 24, 32, 48, *range(64, _MAX_DECODE_SIZE, 32)
    return [*(size for size in sizes if size < largest), largest]


def prefill_sizes(largest: int) -> list[int]:
    """Returns the sizes that get a prefill graph, ascending. There are none for a tiny limit."""
    if largest < _SMALLEST_PREFILL_SIZE:
        return []
    small = *range(_SMALLEST_PREFILL_SIZE, 64, 16), *range(64, 256, 32), *range(256, 1024, 64)
    sizes = *small, *range(1024, 2048, 128), *range(2048, largest, 256)
    return [*(size for size in sizes if size < largest), largest]


@dataclass(frozen=True)
class GraphSet:
    """The graphs of one model. A size counts tokens, so drafts need no graphs of their own."""

    decode_sizes: Sequence[int] = ()
    prefill_sizes: Sequence[int] = ()
    max_num_spans: int = 0
    has_cascades: bool = False
    # A draft model's decode graphs run any batch that fits, and come with and without logits.
    is_draft_model: bool = False

    def __iter__(self) -> Iterator[GraphKey]:
        """Yields the graphs with the largest first, so that the others reuse its memory."""
        yield from map(self._prefill_key, reversed(self.prefill_sizes))
        for size in reversed(self.decode_sizes):
            if self.is_draft_model:
                yield from (GraphKey(size, num_logits_rows=rows) for rows in (size, 0))
                continue
            yield GraphKey(size)
            if self.has_cascades and size >= CASCADE_MIN_SPANS:
                yield GraphKey(size, is_cascade=True)

    def choose(self, num_tokens: int, *, is_decode: bool, has_logits: bool) -> GraphKey | None:
        """Returns the smallest graph without a cascade that can run such a batch, if any."""
        if size := _next_size(self.decode_sizes, num_tokens):
            if self.is_draft_model:
                return GraphKey(size, num_logits_rows=size if has_logits else 0)
            if is_decode:
                return GraphKey(size)
        size = _next_size(self.prefill_sizes, num_tokens)
        return self._prefill_key(size) if size else None

    def _prefill_key(self, size: int) -> GraphKey:
        rows = min(size, self.max_num_spans)
        return GraphKey(size, num_logits_rows=rows, num_spans=rows + 1)  # one is for the padding


def _next_size(sizes: Sequence[int], num_tokens: int) -> int | None:
    index = bisect_left(sizes, num_tokens)
    return sizes[index] if num_tokens and index < len(sizes) else None
