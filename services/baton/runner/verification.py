"""Verifies chains of drafts: lays out their rows for the model, and accepts a prefix of each.

The sampler's noise depends only on the request's seed, the position and the token. Each position is
therefore sampled just as it would be in a step of its own, and a draft is accepted exactly when it
equals that sample. This module has no tensors, so that the simulator can run it.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from msgspec.structs import replace

from baton.cache.pool import Ints
from baton.cache.spec import KVCacheGroup
from baton.runner.request_states import InputSpan
from baton.scheduler.plan import DraftMatcher, GrammarMasks, PageCopy, is_allowed

# A step waits this long for the grammar masks of drafts. A draft without one yields no token.
MASK_WAIT_SECONDS = 0.02
_NO_TOKEN = -1


@dataclass(frozen=True)
class ChainLayout:
    """What a `RunnerHook` needs of the rows of drafts."""

    has_span_per_draft: bool = False  # each draft is a span of its own, with its request's `drafts`
    # If this is not 0, a span's token and its drafts lie in one aligned block of so many positions.
    block_size: int = 0


@dataclass(slots=True)
class _Chain:
    """A span that samples, and its drafts, of which there may be none."""

    span: InputSpan
    drafts: Sequence[int]
    first_row: int  # among the logits rows
    pending_masks: Future[Sequence[Ints]] | None = None
    masks: Sequence[Ints] = ()  # for the position after each draft


@dataclass
class Acceptance:
    """The outcome of a step's verification."""

    rows: list[int] = field(default_factory=list)  # the logits rows whose samples are output
    draft_counts: list[tuple[int, int]] = field(default_factory=list)  # as in `StepResult`
    # Copies that make the recurrent state after the last accepted draft the request's own.
    page_copies: list[PageCopy] = field(default_factory=list)


class Verification:
    """One step's spans, with their drafts. All of their input tokens must be known on the host."""

    def __init__(
        self,
        spans: Sequence[InputSpan],
        sampled_drafts: Mapping[int, Sequence[int]],
        groups: Sequence[KVCacheGroup],
        layouts: Sequence[ChainLayout] = (),
    ) -> None:
        """`sampled_drafts` has a draft model's tokens, by `req_index`."""
        self.forward_spans: list[InputSpan] = []  # what the model computes
        self.sample_spans: list[InputSpan] = []  # one for each logits row
        self.sample_depths: list[int] = []  # for each logits row, the drafts up to its token
        self.first_forward_spans: list[int] = []  # for each of `spans`, its first of the former
        self._chains: list[_Chain] = []
        self._recurrent = [i for i, group in enumerate(groups) if group.spec.is_recurrent]
        self._has_span_per_draft = any(layout.has_span_per_draft for layout in layouts)
        block_sizes = [layout.block_size for layout in layouts if layout.block_size]
        for span in spans:
            self.first_forward_spans.append(len(self.forward_spans))
            drafts = _usable_drafts(span, sampled_drafts) if span.drafts else ()
            for size in block_sizes:
                drafts = drafts[: -span.end % size]
            if span.sampling is not None:
                self._chains.append(_Chain(span, drafts, len(self.sample_spans)))
                self.sample_spans.append(span)
                self.sample_depths += range(1 + len(drafts))
            if drafts:
                self._add_drafts(span, drafts)
            else:
                self.forward_spans.append(span)

    @property
    def num_drafts(self) -> list[int]:
        """For each span with `drafts`, how many of them the step verifies."""
        return [len(chain.drafts) for chain in self._chains if chain.span.drafts]

    def request_masks(self, matchers: Mapping[int, DraftMatcher]) -> None:
        """Starts the grammars' work on the drafts, so that it overlaps the forward pass."""
        for chain in self._chains if matchers else ():
            if chain.drafts and (matcher := matchers.get(chain.span.req_index)):
                chain.pending_masks = matcher.mask_drafts(chain.drafts)

    def masks(self, first_masks: GrammarMasks) -> GrammarMasks:
        """Returns the masks of all logits rows, given the plan's for the spans' own tokens."""
        rows = [self._chains[index].first_row for index in first_masks.indices]
        bits = list(first_masks.bits)
        pending = {each.pending_masks: each for each in self._chains if each.pending_masks}
        wait(pending, MASK_WAIT_SECONDS)
        for future, chain in pending.items():
            chain.masks = future.result() if future.done() else ()
            future.cancel()
            rows += range(chain.first_row + 1, chain.first_row + 1 + len(chain.masks))
            bits += chain.masks
        return GrammarMasks(rows, bits)

    def drop_unmasked(self, tokens: list[int]) -> None:
        """Marks the samples that lacked their grammar mask, or that it does not allow."""
        for chain in self._chains:
            for depth in range(len(chain.drafts)) if chain.pending_masks else ():
                token = tokens[row := chain.first_row + 1 + depth]
                has_mask = depth < len(chain.masks)
                if not (has_mask and is_allowed(chain.masks[depth], token)):
                    tokens[row] = _NO_TOKEN

    def accept(self, tokens: Sequence[int]) -> Acceptance:
        """Takes the sample of each logits row, and extends each span over its accepted drafts.

        Each span's `tokens` then also have the token that was sampled after its new end.
        """
        acceptance = Acceptance()
        for chain in self._chains:
            span, row = chain.span, chain.first_row
            for draft in chain.drafts:
                if tokens[row] != draft or tokens[row + 1] == _NO_TOKEN:
                    break
                row += 1
            acceptance.rows += range(chain.first_row, row + 1)
            if span.drafts:
                num_accepted = row - chain.first_row
                acceptance.draft_counts.append((len(chain.drafts), num_accepted))
                span.end += num_accepted
                for index in self._recurrent if num_accepted else ():
                    source = span.drafts.state_pages[index].item(num_accepted - 1)
                    target = span.pages[index].item(1)
                    acceptance.page_copies.append(PageCopy(index, source, target, num_rows=1))
            span.tokens[span.end] = tokens[row]
        return acceptance

    def _add_drafts(self, span: InputSpan, drafts: Sequence[int]) -> None:
        end = span.end + len(drafts)
        span.tokens[span.end : end] = drafts
        rows = [replace(span, start=n, end=n + 1, is_first=False) for n in range(span.end, end)]
        self.sample_spans += rows
        if not (self._recurrent or self._has_span_per_draft):
            self.forward_spans.append(replace(span, end=end, num_drafts=len(drafts)))
            return
        # A span writes only its final recurrent state. So each draft is a span of its own, which
        # reads the state before it and writes the state after it to another page.
        assert span.drafts
        pages = list(span.pages)
        for depth, row in enumerate(rows):
            for index in self._recurrent:
                target = span.drafts.state_pages[index][depth]
                pages[index] = np.array([pages[index][1], target], np.int32)
            row.pages = tuple(pages)
        self.forward_spans += span, *rows


def _usable_drafts(span: InputSpan, sampled_drafts: Mapping[int, Sequence[int]]) -> Sequence[int]:
    """Returns the drafts before the first stop token, so that no state advances past the output.

    The span's own token is a stop token if the span was planned before its request finished.
    """
    assert span.drafts
    assert span.sampling is not None
    drafts = span.drafts.tokens or sampled_drafts.get(span.req_index, ())
    stops = set(span.sampling.stop_tokens)
    if span.tokens.item(span.start) in stops:
        return ()
    return drafts if stops.isdisjoint(drafts) else [*takewhile(lambda t: t not in stops, drafts)]
