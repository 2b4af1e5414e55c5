"""The plan of one step, which the scheduler gives to every rank, and the step's result.

A plan is incremental. It carries a request's tokens and sampling parameters once, as a
`NewRequest`, and after that each `Span` carries only what has changed. Every rank keeps the rest in
its `RequestStates`, so it must see every plan, in order. Neither plans nor results contain tensors.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec import Struct

from baton.cache.host.copies import HostCopyPlan
from baton.cache.pool import Ints
from baton_proto.v1.worker_pb2 import Logprobs, Sampling


class NewRequest(Struct, array_like=True):
    """A request that the runner has not seen. It replaces the previous one at its `req_index`."""

    req_index: int
    tokens: Ints  # all that are known so far
    max_num_tokens: int  # the length that the request may grow to
    output_start: int  # the position of its first output token
    sampling: Sampling
    # The positions before its first span at which the drafter's KV cache groups hold garbage.
    missing_draft_kv: Sequence[range] = ()


class Drafts(Struct, array_like=True, omit_defaults=True, gc=False):
    """Guesses of the tokens after a decode span, which its step verifies.

    The span then yields the drafts that were accepted, and one more token. Its pages have room for
    all of them.
    """

    max_tokens: int
    tokens: Sequence[int] = ()  # empty if the runner's draft model samples them
    # The draft model stops once a further draft is less likely than this to be accepted.
    min_chance: float = 0
    # For each KV cache group, if any is recurrent: a page for the state after each draft.
    state_pages: Sequence[Ints] = ()


class Span(Struct, array_like=True, omit_defaults=True, gc=False):
    """Consecutive tokens of one request that a step computes: positions `start` to `end`.

    Usually a request has one span in a step, which is a prefill chunk or one decode token. A span
    has several output tokens after a preemption, or if a grammar has forced them. A span is split
    where a sliding-window or recurrent model saves its state (a *snapshot*) for the prefix cache.
    The lengths of a request's spans add up to vLLM's `num_scheduled_tokens`.
    """

    req_index: int
    start: int
    end: int
    # Whether the previous step is still sampling the token at `end - 1`. The runner then takes that
    # token from the device, which lets the scheduler plan one step ahead. If that step has drafts,
    # `start` and `end` assume that all are accepted, and the runner corrects them.
    input_in_flight: bool
    samples_token: bool  # whether to sample the token at position `end`
    new_tokens: Sequence[int]  # appended to the request since its previous span
    # The request's block table, or None if that is unchanged. For each KV cache group it lists the
    # page of every `page_size` positions, at least up to `end`. A recurrent group lists two pages
    # instead: the one to read, or -1 at position 0, and the one to write.
    pages: Sequence[Ints] | None = None
    # For each KV cache group, the leading pages that `pages` omits because a window has left them.
    num_skipped_pages: Sequence[int] = ()
    prompt_logprob_positions: range = range(0)  # each gives the logprob of the token after it
    # Whether it is the request's first span since its admission, or since a late grammar mask made
    # it compute a position again.
    is_first: bool = False
    drafts: Drafts | None = None


@dataclass(frozen=True, slots=True)
class PageCopy:
    """A copy of the first `num_rows` cache rows (tokens' KV) of a page. No other row may change."""

    kv_group: int
    source: int
    target: int
    num_rows: int


@dataclass(frozen=True, slots=True)
class GrammarMasks:
    """The tokens that grammars allow in one step. Token t is bit `t % 32` of word `t // 32`."""

    indices: Sequence[int]  # among the spans that sample
    bits: Sequence[Ints]  # the bitmask of each of those spans


def is_allowed(mask: Ints, token: int) -> bool:
    """Returns whether a row of `GrammarMasks` allows the token."""
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


class DraftMatcher(Protocol):
    """The part of a request's grammar matcher that serves drafts. Any thread may call it."""

    @property
    def can_mask_drafts(self) -> bool:
        """Whether the grammar is fast enough for a step to wait for the masks of drafts."""

    def mask_drafts(self, drafts: Sequence[int]) -> Future[Sequence[Ints]]:
        """Starts computing the mask after each draft, and leaves the matcher where it is.

        The result ends before the first draft that the grammar forbids, or earlier, and is never an
        exception. The caller cancels the future if it stops waiting.
        """


class Plan(Struct, array_like=True, frozen=True, kw_only=True):
    """One step, like vLLM's `SchedulerOutput`: page copies, then a forward pass over the spans.

    The scheduler keeps its own record of the step in a `ScheduledBatch`, and the runner flattens
    the plan into a `ForwardBatch`. FlashInfer's `plan` and the autoscaling planner are unrelated.
    """

    new_requests: Sequence[NewRequest] = ()
    spans: Sequence[Span] = ()  # a request may have several, which are then adjacent
    page_copies: Sequence[PageCopy] = ()
    host_copies: HostCopyPlan | None = None  # between the device and the host tier
    # The masks depend on the previous step's tokens, so they arrive during this step's forward
    # pass. The future resolves by a deadline, without the masks that are late. The tokens that
    # were sampled without their masks are discarded.
    masks: Future[GrammarMasks] | None = None
    # The `DraftMatcher` of each span that has drafts and a grammar, by `req_index`.
    draft_matchers: Mapping[int, Any] = {}
    has_drafts: bool = False
    # Numbers for the other engines that take part in this step. All must give equally many.
    shared_values: Sequence[int] = ()

    @property
    def num_tokens(self) -> int:
        return sum([span.end - span.start for span in self.spans])


@dataclass(frozen=True, slots=True)
class StepResult:
    """The output of one step, in the order of the plan's spans."""

    tokens: Sequence[int]  # for each span that samples: its accepted drafts, and one more token
    logprobs: Sequence[Logprobs | None]  # one for each of `tokens`
    prompt_logprobs: Sequence[Logprobs] = ()  # one for each of the `prompt_logprob_positions`
    load_seconds: float = 0  # spent loading KV from the host tier
    # Named counters from the runner's hooks, each with one value for every span.
    stats: Mapping[str, Sequence[int]] = field(default_factory=dict)
    shared_values: Sequence[Sequence[int]] = ()  # from the plan of each engine in the step
    # For each span with `drafts`: how many were verified, and how many of those were accepted.
    draft_counts: Sequence[tuple[int, int]] = ()
    num_draft_passes: int = 0  # the draft model's forward passes
    draft_seconds: float = 0  # spent in those
    # With a draft model, for each span: positions at which its request now has that model's KV.
    # They include all that was reported since the request's `NewRequest`.
    draft_kv: Sequence[range] = ()
