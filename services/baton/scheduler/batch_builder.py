"""Builds the batch of one step: decides how many tokens of each running request it computes."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import gt, sub

from baton.cache.block_table import BlockTable
from baton.cache.host.tier import HostCopyBatch
from baton.cache.manager import KVCacheManager, Reservation
from baton.cache.pool import Lease
from baton.scheduler.draft_budget import DraftCosts
from baton.scheduler.limits import StepResource
from baton.scheduler.plan import (
    DraftMatcher,
    Drafts,
    GrammarMasks,
    NewRequest,
    PageCopy,
    Plan,
    Span,
)
from baton.scheduler.request import Request, RequestStatus
from baton.scheduler.step_budget import StepBudget

# Up to this batch size, jump-forward decoding saves more time than overlapping steps does.
_MAX_JUMP_FORWARD_BATCH = 32


@dataclass(slots=True)
class ScheduledBatch:
    """The scheduler's record of one step, from when it is planned until it is committed."""

    new_requests: list[NewRequest] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)  # the request of each span
    page_copies: list[PageCopy] = field(default_factory=list)
    host_copies: HostCopyBatch | None = None
    # These keep the step's pages allocated, even if a request finishes while the step is running.
    leases: list[Lease] = field(default_factory=list)
    masks: Future[GrammarMasks] | None = None
    # The requests whose masks were late. The results of their spans are ignored.
    discarded: set[Request] = field(default_factory=set)
    # Pulls that must wait until this step has copied evicted pages to the host tier.
    deferred_pulls: list[Request] = field(default_factory=list)
    predicted_seconds: float = 0
    needs_commit: bool = False  # whether the next step must not be planned ahead
    # Speculative decoding. `draft_costs` is set if any span has drafts.
    num_decodes: int = 0  # the spans that were added before any prompt's
    draft_costs: DraftCosts | None = None
    draft_seconds: float = 0  # that the drafts are predicted to add
    min_expected_tokens: float = 1  # that the step yields for any of its streams
    draft_matchers: dict[int, DraftMatcher] = field(default_factory=dict)
    is_worth_awaiting: bool | None = None  # for the next step's drafts; None until that is asked
    # By how much a request's span starts too late, because the step before it rejected drafts.
    num_rolled_back: dict[Request, int] = field(default_factory=dict)

    def to_plan(self) -> Plan:
        return Plan(
            new_requests=self.new_requests,
            spans=self.spans,
            page_copies=self.page_copies,
            host_copies=self.host_copies.copies if self.host_copies else None,
            masks=self.masks,
            draft_matchers=self.draft_matchers,
            has_drafts=self.draft_costs is not None,
        )

    def requests_to_mask(self) -> dict[int, Request]:
        """Returns the requests that need a grammar mask, by their index among the sampling spans.

        It leaves out requests that have finished, and those whose grammar has forced the token that
        the span would sample. All earlier steps must have been committed.
        """
        return {
            index: request
            for index, (request, span) in enumerate(self._sampling_spans())
            if request.matcher
            and request.status is RequestStatus.RUNNING
            and span.end == request.num_tokens
        }

    @property
    def disables_overlap(self) -> bool:
        """Whether the next step should be planned only after this one has been committed.

        Usually the next step is planned while this one runs. A very long step is a reason to
        wait, and so are drafts that depend on its tokens. Grammars give two more:

        - A request that cannot be rewound (see `Request.can_rewind`) needs its mask before it is
          scheduled. The mask depends on this step's token, so a step planned ahead would omit it.
        - The tokens that a grammar forces (jump-forward decoding) are known only after this step
          has sampled, so a step planned ahead cannot include them. Waiting for them is faster if
          the batch is small and every request in it uses jump-forward.
        """
        if self.needs_commit or not self.masks:
            return self.needs_commit
        if any(
            request.matcher and not request.can_rewind and request.is_worth_waiting_for_mask
            for request in self.requests
        ):
            return True
        if len(sampling := self._sampling_spans()) > _MAX_JUMP_FORWARD_BATCH:
            return False
        return all(request.matcher and request.matcher.jump_forward for request, _ in sampling)

    def _sampling_spans(self) -> list[tuple[Request, Span]]:
        pairs = zip(self.requests, self.spans, strict=True)
        return [(request, span) for request, span in pairs if span.samples_token]


class BatchBuilder:
    """Adds requests to a `ScheduledBatch` until the step's budgets are spent."""

    def __init__(
        self, cache: KVCacheManager, *, spare_logits_rows: int, resources: Sequence[StepResource]
    ) -> None:
        self.batch = ScheduledBatch()
        # The runner's buffers have `--max-running-requests` places in each step, for spans and for
        # rows of logits alike, so one counter budgets both. Each span and each prompt logprob takes
        # a place. One is set aside for each running or newly admitted request, even if it is still
        # pulling. This counts the rest: with a limit of 256 and 200 running, 56.
        self.spare_logits_rows = spare_logits_rows
        self._cache = cache
        self._resources = resources
        self._resources_left = [resource.capacity for resource in resources]

    def add_decodes(self, requests: Iterable[Request]) -> list[Request]:
        """Adds the requests with one token to compute, and returns those with more.

        Decoding requests go first, because prompts take whatever time and pages are left. Requests
        that must run solo are left out.
        """
        prefills = []
        for request in requests:
            if request.solo_tokens or self._try_add_decode_token(request):
                continue
            if request.needs_prefill:
                prefills.append(request)
            else:
                self.add(request, None)
        return prefills

    def add_drafts(self, index: int, drafts: Drafts, spare_pages: Sequence[int]) -> int:
        """Gives the decode span at `index` as many of the drafts as fit, and returns their number.

        `spare_pages` must stay available in each KV cache group.
        """
        batch = self.batch
        request, span = batch.requests[index], batch.spans[index]
        table = request.block_table
        assert table
        end = span.end + drafts.max_tokens
        count, states = self._cache.allocate_for_drafts(table, span.end, end, spare_pages)
        if not count:
            return 0
        span.drafts = Drafts(count, drafts.tokens[:count], drafts.min_chance)
        if states:
            span.drafts.state_pages = states.pages
            batch.leases.append(states)
        self._update_pages(request, table, span)
        request.scheduled_end += count
        request.num_inflight_tokens += count
        if request.matcher:
            batch.draft_matchers[request.req_index] = request.matcher
        return count

    def add_solo(self, requests: Iterable[Request], budget: StepBudget) -> bool:
        """Adds one solo request to the empty batch, and returns whether one could run."""
        for request in requests:
            self.add(request, budget)
            if self.batch.spans:
                return True
        return False

    def copy_partial_pages(self, reservation: Reservation) -> None:
        """Copies the page in which a cache hit ends, unless the hit ends at a page boundary.

        A request writes only to pages that it allocated. With pages of 16 tokens and a hit of 40,
        it shares two pages, and gets a copy of the third page's first 8 rows to continue in.
        """
        table, partial = reservation.block_table, reservation.partial_pages
        for index, kv_group in enumerate(self._cache.groups):
            page, offset = divmod(reservation.first_missing[index], kv_group.page_size)
            if len(partial.pages[index]) and (num_rows := offset // kv_group.tokens_per_row):
                source = int(partial.pages[index][0])
                target = int(table.pages[index][page - table.num_skipped_pages[index]])
                self.batch.page_copies.append(PageCopy(index, source, target, num_rows))
                self.batch.leases += partial.retain(), table.retain()
        partial.release()
        if flags := self._cache.draft_kv:
            end = reservation.first_missing[-1]  # which is the same in all the drafter's groups
            tails = [
                r.intersect(range(end - end % r.page_size, end)) for r in table.page_ranges(end)
            ]
            flags.copy_from(flags, reservation.match.page_ranges, tails)

    def _try_add_decode_token(self, request: Request) -> bool:
        """The fast path for nearly every span: one output token that no limit of `add` affects."""
        table, end = request.block_table, request.scheduled_end + 1
        if (
            table
            and request.is_known_to_runner
            and request.num_prompt_tokens < end <= request.max_kv_len
            and end == request.num_tokens + request.num_inflight_tokens <= table.capacity
            and not (request.snapshot_positions or request.matcher)
        ):
            self._append_span(request, table, end, True)
            return True
        return False

    def add(self, request: Request, budget: StepBudget | None) -> None:
        """Adds as many of the request's tokens as the budget and the free pages allow.

        A request with one token to compute needs no budget.
        """
        batch, table, start = self.batch, request.block_table, request.scheduled_end
        if not (table and request.is_runnable):
            return
        sample_at = request.num_tokens + request.num_inflight_tokens
        end = min(sample_at, request.max_kv_len)
        # A decode token does not count against the budget, so it runs even if that is spent.
        num_exempt_tokens = int(end - start == 1 or start >= request.num_prompt_tokens)
        if budget and end > (first := start + num_exempt_tokens):
            end = first + budget.max_tokens(first, end)
        end = self._limit_span(request, end)
        if end == sample_at and request.lacks_mask:  # stop short of the position that samples
            end -= 1

        # Unlike `ForwardBatch.is_decode`, this is false for a single token of the prompt.
        is_decode = sample_at - start <= 1 and start >= request.output_start
        is_continuation = bool(batch.requests) and batch.requests[-1] is request
        costs = [
            resource.cost(start, end, is_decode=is_decode, is_continuation=is_continuation)
            for resource in self._resources
        ]
        if any(map(gt, costs, self._resources_left)):
            return
        if end > table.capacity:
            end = self._cache.allocate_for_span(table, start, end)
        if end <= start:
            return
        self._resources_left = list(map(sub, self._resources_left, costs))
        if budget:
            budget.charge(
                start,
                end,
                num_tokens=end - start - num_exempt_tokens,
                is_prompt=start < request.num_prompt_tokens,
                samples=end == sample_at,
            )

        if is_first := not request.is_known_to_runner:
            self._append_new_request(request, table)
        span = self._append_span(request, table, end, end == sample_at and request.max_tokens > 0)
        span.is_first = is_first
        if (positions := request.prompt_logprob_positions) and end > positions.start:
            span.prompt_logprob_positions = positions[: end - positions.start]
            request.prompt_logprob_positions = positions[end - positions.start :]
            self.spare_logits_rows -= len(span.prompt_logprob_positions) + span.samples_token - 1
        if span.samples_token and request.matcher and not batch.masks:
            batch.masks = Future()
        if end in request.snapshot_positions:
            table.freeze_state(end)
            # A snapshot saves the state at the end of a span. The tokens after it can still run in
            # this step, as a second span of the same request.
            if end < sample_at and self.spare_logits_rows:
                self.spare_logits_rows -= 1
                self.add(request, budget)

    def _limit_span(self, request: Request, end: int) -> int:
        """Ends a span early at the next snapshot, or when its prompt logprobs fill the batch."""
        if positions := request.prompt_logprob_positions:
            end = min(end, positions.start + 1 + self.spare_logits_rows)
        for position in request.snapshot_positions:
            if position > request.scheduled_end:
                return min(end, position)
        return end

    def _append_new_request(self, request: Request, table: BlockTable) -> None:
        missing_draft_kv: Sequence[range] = ()
        if flags := self._cache.draft_kv:
            request.mark_draft_kv(flags, table)  # After a rewind it has some KV of its own.
            start = request.scheduled_end
            missing_draft_kv = flags.missing(table.page_ranges(start), range(start))
        self.batch.new_requests.append(
            NewRequest(
                req_index=request.req_index,
                tokens=request.token_buffer[: request.num_tokens],
                max_num_tokens=len(request.token_buffer),
                output_start=request.output_start,
                sampling=request.sampling,
                missing_draft_kv=missing_draft_kv,
            )
        )
        request.is_known_to_runner, request.unsent_tokens, request.sent_table_version = True, [], -1

    def _append_span(self, request: Request, table: BlockTable, end: int, samples: bool) -> Span:
        """Schedules the request up to `end`, with whatever the runner does not know yet."""
        span = Span(
            req_index=request.req_index,
            start=request.scheduled_end,
            end=end,
            input_in_flight=end > request.num_tokens,
            samples_token=samples,
            new_tokens=request.unsent_tokens,
        )
        request.unsent_tokens = []
        self._update_pages(request, table, span)
        request.scheduled_end = end
        request.num_inflight_tokens += samples
        batch = self.batch
        batch.spans.append(span)
        batch.requests.append(request)
        batch.leases.append(table.retain())
        return span

    def _update_pages(self, request: Request, table: BlockTable, span: Span) -> None:
        """Gives the span the request's block table, unless the runner has it already."""
        if request.sent_table_version != table.version:
            request.sent_table_version = table.version
            span.pages, span.num_skipped_pages = table.pages, table.num_skipped_pages
