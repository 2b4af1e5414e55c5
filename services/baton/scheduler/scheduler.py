"""The scheduler: a deterministic state machine that decides what each step computes.

It has no tensors, sockets or clock. The engine drives it by five methods. `handle` takes an event,
and `plan` returns the next step. `commit` takes the result of the oldest step in flight, or `fail`
its error. `take_actions` returns the new output tokens and the work to start. A second step may be
planned while one is in flight, so a result can arrive for a request that has finished.

    NEW --> WAITING --> (PULLING) --> RUNNING --> (HELD) --> FINISHED
               ^            |            |
               +---- (*) ---+            |
               +------- preemption ------+

(*) An incomplete pull on a sliding-window or recurrent model. On other models the request goes on
to RUNNING, and computes what did not arrive.

A request can finish from any status but NEW. The dict `running` has the requests that are PULLING
or RUNNING. When a request leaves it, the KV that it has computed goes into the prefix cache, if
prefix caching is on.

A *call* is one API call from a client, like vLLM's parent request. It has one request for each of
the `n` samples of each of its prompts. Calls share the worker fairly, by the rules in `queue.py`.

A *lease* is a reference that keeps pages from being reused. It never expires, and is unrelated to
`--handoff-lease`, which times a hold. A *snapshot* is the saved state of a sliding-window or
recurrent model, from which a cached prefix can continue. Full-attention models need none.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import count, islice
from math import inf

import numpy as np

from baton.cache.host.tier import HostTier
from baton.cache.manager import KVCacheManager, Reservation
from baton.cache.pool import Ints, Lease, PageRange
from baton.scheduler import events
from baton.scheduler.batch_builder import BatchBuilder, ScheduledBatch
from baton.scheduler.cache_writer import PrefixCacheWriter
from baton.scheduler.grammar_masks import MaskTracker
from baton.scheduler.kv_access import LeasedKV
from baton.scheduler.limits import NO_LIMITS, SchedulerLimits
from baton.scheduler.plan import Plan, StepResult, is_allowed
from baton.scheduler.preemption import choose_victim, precedence, surplus_requests
from baton.scheduler.prefill_policy import PrefillPolicy, PromptLineup
from baton.scheduler.proposer import Proposer
from baton.scheduler.queue import WaitingQueue
from baton.scheduler.request import Request, RequestStatus
from baton.scheduler.speculator import STATS, Speculator
from baton.scheduler.step_budget import StepBudget
from baton_common.settings import EngineSettings
from baton_proto.v1 import worker_pb2 as pb

# An API call that has waited too long for its next admission (`queue.py` calls it *starved*) gets
# one request admitted beyond its fair share. That request generates this many tokens before it can
# be preempted for a smaller call. Otherwise the next step would undo the admission.
PROTECTED_TOKENS = 64
# Admission keeps pages free for a fraction of the tokens that running requests may still generate,
# the *new token ratio*. It is usually low, because most outputs end long before their `max_tokens`.
# Running out of pages shows that it was too low, so it then jumps to 1 and decays with each step.
MIN_NEW_TOKEN_RATIO, NEW_TOKEN_RATIO_DECAY = 0.25, 1 / 2000
# The ratio applies to at most this many tokens of each request, like SGLang's CLIP_MAX_NEW_TOKENS.
# At a ratio of 0.25, a request that may generate 10,000 more tokens thus has 512 kept free for it.
MAX_HEADROOM_TOKENS = 2048


@dataclass(frozen=True)
class _Blocked:
    """The request at the front of the queue, which found no free pages or no free `req_index`."""

    request: Request
    # How many tokens must be available for it to fit. Larger calls are preempted until they are.
    # It is 0 if the request's call already has its fair share, and so may not preempt other calls.
    num_tokens_needed: int


class Scheduler:
    """Owns a worker's requests, and makes every change to their status."""

    def __init__(
        self,
        cache: KVCacheManager,
        settings: EngineSettings,
        max_prefill_tokens: int,
        *,
        host: HostTier | None = None,
        limits: SchedulerLimits = NO_LIMITS,
        expects_streams: bool = False,
        proposer: Proposer | None = None,
    ) -> None:
        """`max_prefill_tokens` is the most prompt tokens that one step may compute.

        It comes from `--chunked-prefill-size`, and is not SGLang's `--max-prefill-tokens`.
        `expects_streams` is for a decode worker, to which a stream may be handed at any moment.
        A `proposer` turns on speculative decoding.
        """
        self.cache = cache
        self.host_tier = host
        self.prefix_caching_enabled = not settings.disable_radix_cache
        self.prefill = PrefillPolicy(settings, max_prefill_tokens, expects_streams=expects_streams)
        self._max_running = settings.max_running_requests
        self._has_priorities = settings.enable_priority_scheduling
        self._resources = limits.resources
        self._can_rewind = not any(kv_group.spec.is_recurrent for kv_group in cache.groups)

        self.requests: dict[str, Request] = {}  # every request that has not finished
        self.waiting = WaitingQueue(cache.tree, settings)
        # PULLING or RUNNING, in order of admission. Only those with `is_runnable` can join a step.
        self.running: dict[str, Request] = {}
        self._free_req_indices = list(reversed(range(limits.max_batch_size or self._max_running)))
        self._in_flight: deque[ScheduledBatch] = deque()
        self._last_step_was_solo = False
        self._arrival_indices = count()

        # Fairness between API calls, which `queue.py` describes.
        self._num_admitted: Counter[str] = Counter()  # the requests of each call that have pages
        self._protected_until: dict[Request, int] = {}  # the length at which protection ends
        self._blocked: _Blocked | None = None  # the next plan may preempt for it
        # The request for which others have just been preempted. It has first claim to their pages.
        self._preempted_for: Request | None = None

        self._actions = events.SchedulerActions()
        self._new_token_ratio = MIN_NEW_TOKEN_RATIO
        self._masks = MaskTracker(self._in_flight, self._actions)
        self._cache_writer = PrefixCacheWriter(cache, host, settings)
        self.speculator = proposer and Speculator(proposer, cache, self.prefill, settings, limits)
        self.num_preemptions = 0
        self.stats: Counter[str] = Counter()  # the totals of the outputs' `stats`

    # The methods that the engine drives.

    def handle(self, event: events.SchedulerEvent) -> None:
        """Applies an event. An event about a request that has already finished is ignored."""
        match event:
            case events.StepMeasured(seconds, cost):
                self.prefill.now += seconds
                self.prefill.cost = cost
                if self.speculator:
                    self.speculator.last_step_seconds = seconds
            case events.PeerLoad():
                self.prefill.peers = event
            case events.RequestArrived(request):
                self._add(request)
            case events.FirstTokenArrived(id, tokens) if id in self.requests:
                self.requests[id].start_decode(tokens)
                self._masks.request_mask(self.requests[id])
            case events.PullFinished(id, transfer) if id in self.requests:
                self._on_pull_finished(self.requests[id], transfer)
            case events.ReleaseCommand(id) if id in self.requests:
                self._finish(request := self.requests[id])
                self._masks.awaited.discard(request)
                self._masks.deliver()
            case events.MasksReady(results):
                self._on_masks_ready(results)
            case events.MasksLate():
                self._masks.stop_waiting()
                self._masks.deliver()
            case events.SessionClosed(router_id, session):
                self._cache_writer.close_sessions(router_id, session, self.requests.values())
            case events.PrefixRequested(tokens, salt) if self.host_tier:
                num_remaining = _remaining_output_tokens(self.running.values())
                headroom = int(self._new_token_ratio * num_remaining)
                self.host_tier.load(self.cache, tokens, salt, headroom)
            case events.FlushCommand(namespace):
                self._cache_writer.flush(namespace)
                if self.speculator:
                    self.speculator.proposer.flush(namespace)

    def plan(self) -> Plan | None:
        """Returns the next step, or None if nothing can run before an event or a commit.

        Every plan must be run, in order, and then passed to `commit` or `fail`.
        """
        if self.awaits_masks or (self._in_flight and self._must_await(self._in_flight[-1])):
            return None
        while not (batch := self._build_batch()):
            if not (self._drop_held_request() or self._unpin_session()):
                return None
        self._in_flight.append(batch)
        self._masks.deliver()
        return batch.to_plan()

    def commit(self, result: StepResult) -> None:
        """Applies the result of the oldest step in flight."""
        batch = self._in_flight.popleft()
        if self.speculator:
            self.speculator.commit(batch, result, self._in_flight[0] if self._in_flight else None)
        self._update_from_output(batch, result)
        pulls = batch.deferred_pulls
        self._actions.pulls += [each for each in pulls if each.status is RequestStatus.PULLING]
        self._release_batch(batch, has_failed=False)
        ratio = self._new_token_ratio - NEW_TOKEN_RATIO_DECAY if self.requests else 0
        self._new_token_ratio = max(MIN_NEW_TOKEN_RATIO, ratio)

    def fail(self, error: str) -> bool:
        """Takes the place of `commit` when the oldest step has raised an error.

        KV that the steps in flight wrote cannot be trusted, so every running request is
        interrupted, and its router fails it over. Committed KV is still cached. Only the requests
        that were in the step are given `error`.

        Returns whether the failure suggests a broken device. It does not if the step had only a
        request with `solo_tokens`, or only requests that an earlier failure had interrupted.
        """
        blamed = set(self._in_flight[0].requests)
        suggests_broken_device = any(
            request.status is RequestStatus.RUNNING and not request.solo_tokens
            for request in blamed
        )
        for request in list(self.running.values()):
            if not request.is_prefix_fetch:
                own_error = error if request in blamed else ""
                self._actions.emit(request, finish=pb.FINISH_INTERRUPTED, error=own_error)
            self._actions.interrupted_ids.append(request.id)
            self._finish(request)
        self._masks.awaited.clear()
        self._masks.deliver()
        self._cache_writer.awaiting_insert.clear()
        self._release_batch(self._in_flight.popleft(), has_failed=True)
        return suggests_broken_device

    def take_actions(self) -> events.SchedulerActions:
        """Returns the outputs, pulls and mask requests that have built up since the last call."""
        return self._actions.take()

    # Status transitions.

    def _add(self, request: Request) -> None:
        request.set_status(RequestStatus.WAITING)
        if not self._has_priorities:
            request.priority = 0
        request.can_rewind = self._can_rewind
        request.arrival_index, request.arrival_time = next(self._arrival_indices), self.prefill.now
        self.requests[request.id] = request
        self.waiting.add(request)

    def _admit(self, request: Request, reservation: Reservation) -> None:
        """Moves a waiting request to `running`, with the pages that were reserved for it."""
        request.set_status(RequestStatus.PULLING if request.pull_source else RequestStatus.RUNNING)
        if self.waiting.is_starved(request.call_id, self._num_admitted):
            self._protected_until[request] = request.num_tokens + PROTECTED_TOKENS
        self.waiting.remove(request, admitted=True)
        self.running[request.id] = request
        request.turn = self._num_admitted[request.call_id]
        self._num_admitted[request.call_id] += 1
        request.req_index, request.is_known_to_runner = self._free_req_indices.pop(), False
        request.block_table = reservation.block_table
        request.scheduled_end = reservation.num_hit_tokens
        # The hit's whole pages are valid already. Its last partial page has yet to be copied.
        request.committed_end = reservation.num_shared_page_tokens
        self._cache_writer.on_admitted(request, reservation, self.waiting)
        if not (request.was_admitted or request.is_prefix_fetch):
            self._report_cache_hit(request, reservation.num_hit_tokens)
        request.was_admitted = True

    def _on_last_token(self, request: Request, output: pb.RequestOutput, reason: pb.Finish) -> None:
        """Ends a request that has produced its last token. A prefill request is held instead."""
        output.finish, output.preemptions = reason, request.num_preemptions
        if request.hold_kv:
            request.set_status(RequestStatus.HELD)
            self._remove_from_running(request)
        else:
            self._finish(request)

    def _requeue(self, request: Request) -> None:
        """Frees a running request's pages, and returns it to the waiting queue."""
        request.set_status(RequestStatus.WAITING)
        # Hide the session while the request leaves, so that the session does not pin its pages.
        session, request.session = request.session, None
        self._remove_from_running(request)
        self._free_pages(request)
        request.session, request.pull_reservation = session, None
        self.waiting.add(request)

    def _finish(self, request: Request) -> None:
        previous = request.status
        request.set_status(RequestStatus.FINISHED)
        del self.requests[request.id]
        if request.matcher:
            request.matcher.close()
        if self.speculator:
            self.speculator.proposer.on_finished(request)
        if previous is RequestStatus.WAITING:
            self.waiting.remove(request, admitted=False)
            return
        if previous is not RequestStatus.HELD:
            self._remove_from_running(request)
        self._free_pages(request)

    def _remove_from_running(self, request: Request) -> None:
        """Frees the request's `req_index`, and caches the KV that it has computed."""
        del self.running[request.id]
        self._protected_until.pop(request, None)
        self._free_req_indices.append(request.req_index)
        request.req_index = -1
        batches = self._in_flight
        is_in_flight = any(request in b.requests and request not in b.discarded for b in batches)
        self._cache_writer.on_left_running(request, is_in_flight=is_in_flight)

    def _free_pages(self, request: Request) -> None:
        """Releases the request's lease. Steps and copies in flight have leases of their own."""
        assert request.block_table
        request.block_table.release()
        request.block_table = None
        self._num_admitted[request.call_id] -= 1
        if not self._num_admitted[request.call_id]:
            del self._num_admitted[request.call_id]

    # Planning a step.

    def _must_await(self, batch: ScheduledBatch) -> bool:
        """Returns whether the next step is planned only after this one has been committed."""
        if batch.disables_overlap:
            return True
        if self.speculator and batch.is_worth_awaiting is None:
            running, spare_rows = self.running.values(), self._max_running - len(self.running)
            batch.is_worth_awaiting = self.speculator.is_worth_waiting(running, spare_rows)
        return bool(batch.is_worth_awaiting)

    def _build_batch(self) -> ScheduledBatch | None:
        """Preempts if necessary, adds the decoding requests and their drafts, then the prompts."""
        if not self._preempt_for_blocked():
            return None
        num_preemptions = self.num_preemptions
        if not self._allocate_decode_pages():
            return None
        running = self.running.values()
        spare_rows = self._max_running - len(running)
        builder = BatchBuilder(self.cache, spare_logits_rows=spare_rows, resources=self._resources)
        batch = builder.batch
        # A request from a failed step runs in *solo* steps, which have no other request, so that a
        # second failure identifies it. Solo steps alternate with those of the other requests.
        is_solo = not self._last_step_was_solo and self._add_solo(builder)
        if not is_solo:
            prefills = builder.add_decodes(running)
            if self.speculator:
                has_prompts = bool(prefills or (self.waiting and self._free_req_indices))
                self.speculator.add_drafts(builder, running, has_prompts=has_prompts)
            if prefills or self.waiting:
                has_pages = self.num_preemptions == num_preemptions  # they have not just run out
                self._add_prompts(builder, prefills, may_admit=has_pages)
            is_solo = not batch.spans and self._add_solo(builder)
        self._last_step_was_solo = is_solo
        if host := self.host_tier:
            copies = batch.page_copies
            batch.page_copies = [c for c in copies if not host.absorb_page_copy(*astuple(c))]
            num_tokens = sum(span.end - span.start for span in batch.spans)
            batch.host_copies = host.take_batch(self.cache.tree, num_tokens)
        return batch if batch.spans or batch.page_copies or batch.host_copies else None

    def _add_solo(self, builder: BatchBuilder) -> bool:
        running = self.running.values()
        solos = [request for request in running if request.solo_tokens]
        return bool(solos) and builder.add_solo(solos, self.prefill.budget(builder.batch, running))

    def _add_prompts(
        self, builder: BatchBuilder, prefills: Sequence[Request], *, may_admit: bool
    ) -> None:
        """Admits the waiting requests that would get some of the budget, and then spends it."""
        batch = builder.batch
        budget = self.prefill.budget(batch, self.running.values())
        if batch.new_requests:  # A handed-off stream has spent a part of its first gap elsewhere.
            budget.shrink_to_min_share()
        may_preempt = self._has_priorities or self._has_multi_request_call
        may_admit &= bool(self.waiting and (self._free_req_indices or may_preempt))
        waiting = self.waiting.prompts(self._num_admitted) if may_admit else ()
        seconds_in_flight = sum([each.predicted_seconds for each in self._in_flight])
        lineup = self.prefill.lineup(budget, prefills, waiting, seconds_in_flight)
        if may_admit:
            self._admit_waiting(builder, budget, lineup)
        first = len(batch.spans)
        for request in lineup.requests:
            if request.chunk_sizer and request is lineup.requests[-1] and not self.waiting:
                remaining = request.scheduled_end, request.num_tokens
                wanted = request.chunk_sizer.max_tokens(budget.cost, *remaining)
                budget.tokens = min(budget.tokens, wanted)
            builder.add(request, budget)
            if not request.needs_prefill:  # the prompts behind it must not make its token late
                budget.end_within(self.prefill.seconds_to_deadline(request) - seconds_in_flight)
        self.prefill.record_step(budget, batch.requests[first:], batch.spans[first:])
        batch.predicted_seconds = budget.step_seconds
        batch.needs_commit |= self.prefill.is_too_long_to_overlap(budget)

    # Admission.

    def _admit_waiting(
        self, builder: BatchBuilder, budget: StepBudget, lineup: PromptLineup
    ) -> None:
        """Admits waiting requests until one does not fit.

        If that one may be entitled to preempt others, by its priority or by its call's fair share,
        it is kept in `_blocked`, and the next plan makes room for it.

        Starved API calls, which are partly running and overdue for more, are tried first. The
        exception is right after a preemption, when they would take the room that was made for
        another request. If a starved call's request does not fit, the queue is tried again in its
        normal order.
        """
        starved_first = bool(self._free_req_indices) and not self._preempted_for
        blocked = self._admit_until_blocked(builder, budget, lineup, starved_first=starved_first)
        if (
            blocked
            and starved_first
            and self.waiting.is_starved(blocked.request.call_id, self._num_admitted)
            and self._has_multi_request_call
        ):
            blocked = self._admit_until_blocked(builder, budget, lineup, starved_first=False)
        self._preempted_for = None
        if blocked and (self._has_priorities or self._is_below_fair_share(blocked.request)):
            self._blocked = blocked

    def _admit_until_blocked(
        self,
        builder: BatchBuilder,
        budget: StepBudget,
        lineup: PromptLineup,
        *,
        starved_first: bool,
    ) -> _Blocked | None:
        """Admits requests in the queue's order, and returns the first that does not fit.

        Smaller requests behind that one are not tried, because a steady stream of them could keep
        a large request waiting forever.
        """
        running = self.running.values()
        num_remaining = _remaining_output_tokens(running)
        for request in self.waiting.candidates(
            running=running,
            awaiting_insert=self.awaiting_insert,
            num_admitted=self._num_admitted,
            lineup=lineup,
            starved_first=starved_first,
        ):
            if self._free_req_indices and not builder.spare_logits_rows:
                return None  # The step has no place for another span, which an admission may add.
            num_remaining += _remaining_output_tokens([request])
            headroom = int(self._new_token_ratio * num_remaining) if running else 0
            is_below_share = self._has_multi_request_call and self._is_below_fair_share(request)
            if is_below_share or request is self._preempted_for:
                headroom = min(headroom, self._fair_share_headroom(request))
            if not (self._free_req_indices and (reservation := self._reserve(request, headroom))):
                needed = self._num_tokens_to_fit(request) + headroom if is_below_share else 0
                self.waiting.mark_blocked(request)
                return _Blocked(request, needed)
            builder.spare_logits_rows -= 1
            builder.copy_partial_pages(reservation)
            self._admit(request, reservation)
            if request.pull_source:
                request.pull_reservation = reservation
                self._schedule_pull(request, builder.batch)
            if request.solo_tokens:
                continue
            if request.needs_prefill:
                lineup.add(request)
            else:
                builder.add(request, budget)
        return None

    def _reserve(self, request: Request, headroom: int) -> Reservation | None:
        """Reserves pages for all of the request's known tokens, if `headroom` tokens stay free."""
        if self.host_tier:
            self.host_tier.load(self.cache, request.reusable_tokens, request.cache_salt, headroom)
        # A request that is not yet runnable awaits a pull or `StartDecode`. It also needs room for
        # the first output token, which the router sends.
        min_capacity = request.num_prompt_tokens + (not request.is_runnable)
        return self.cache.reserve(
            request.reusable_tokens,
            request.cache_salt,
            num_tokens=max(request.num_tokens, min_capacity),
            spare_pages=len(self.running),  # leaves a page for each running request's next token
            headroom_tokens=headroom,
            max_length=len(request.token_buffer),
            max_prefill_tokens=0 if request.pull_source else self.prefill.max_tokens,
            external_kv=request.pull_source is not None,
        )

    def _report_cache_hit(self, request: Request, hit: int) -> None:
        output = self._actions.emit(request, cached_tokens=hit)
        if host := self.host_tier:
            by_tier = request.split_hit_by_tier(hit)
            output.host_hit_tokens, output.storage_hit_tokens = by_tier
            host.on_reused(request.token_buffer[:hit], request.cache_salt, request.priority)

    def _schedule_pull(self, request: Request, batch: ScheduledBatch) -> None:
        """Starts the request's pull now, or after the last step that writes back evicted pages.

        A pull writes outside the order of steps, and its pages may be the very ones that a step has
        yet to copy to the host tier.
        """
        if self.host_tier and self.host_tier.has_write_backs:
            batch.deferred_pulls.append(request)
            return
        for earlier in reversed(self._in_flight):
            if earlier.host_copies and earlier.host_copies.copies.write_backs:
                earlier.deferred_pulls.append(request)
                return
        self._actions.pulls.append(request)

    @property
    def _has_multi_request_call(self) -> bool:
        """Whether any call has pages for more than one request."""
        return len(self.requests) - len(self.waiting) > len(self._num_admitted)

    def _is_below_fair_share(self, request: Request) -> bool:
        """Returns whether some call has at least two more admitted requests than this one's.

        With 3 against 1, moving one request evens them out. With 2 against 1, it only swaps them.
        """
        largest = max(self._num_admitted.values(), default=0)
        return largest >= self._num_admitted[request.call_id] + 2

    def _fair_share_headroom(self, request: Request) -> int:
        """Returns the tokens to keep free for growth if all API calls were as small as this one.

        The usual headroom grows with every running request, so one call with 100 of them could keep
        out a call with none. That is needless, because the larger call is the first to be preempted
        if pages do run out. So this assumes that each call has as many admitted requests as
        `request`'s call, and that each of those has as much output left as `request`.
        """
        num_requests = self._num_admitted[request.call_id] * len(self._num_admitted) + 1
        return int(MIN_NEW_TOKEN_RATIO * num_requests * _remaining_output_tokens([request]))

    def _num_tokens_to_fit(self, request: Request) -> int:
        """Returns how many of the available (free or evictable) tokens the request would take.

        A cached prefix that another request is using takes none. One that nobody is using does
        count, because its pages are evictable now, and would no longer be.
        """
        tokens, is_pulled = request.reusable_tokens, request.pull_source is not None
        match = self.cache.tree.match(tokens, request.cache_salt, ignore_snapshots=is_pulled)
        num_leased = []
        for pool, cached in zip(self.cache.pools, match.page_ranges, strict=True):
            if pool.group.is_full_attn:
                filled_pages = cached.pages[: cached.positions.stop // cached.page_size]
                num_pages = int(np.count_nonzero(pool.lease_counts[filled_pages]))
                num_leased.append(num_pages * cached.page_size)
        return request.num_tokens - min(num_leased, default=0)

    # Preemption. No request is preempted while a step is in flight, because the step's lease would
    # keep the pages.

    def _allocate_decode_pages(self) -> bool:
        """Gives each decoding request a KV slot for its next token, and preempts to make room.

        Returns False if planning must wait for the step in flight, and True if it may go on.
        """
        for request in list(self.running.values()):
            while (
                (table := request.block_table)
                and table.full_attn_capacity == request.scheduled_end
                and request.scheduled_end < request.max_kv_len
                and not self.cache.allocate_full_attn(table, request.scheduled_end + 1)
            ):
                if self._in_flight:
                    return False
                self._new_token_ratio = 1
                self._preempt_one(self._preemptible() or [request])
        return True

    def _preempt_for_blocked(self) -> bool:
        """Makes room for the blocked request, from lower priorities or else from larger calls.

        Returns False if planning must wait for the step in flight, and True if it may go on.
        """
        blocked = self._blocked
        if blocked and blocked.request.status is not RequestStatus.FINISHED:
            candidates = self._preemptible()
            if lower := [each for each in candidates if each.priority < blocked.request.priority]:
                if not self._drop_held_request():
                    if self._in_flight:
                        return False
                    self._preempt_one(lower)
            elif surplus := self._surplus_requests(blocked, candidates):
                if self._in_flight:
                    return False
                self._preempted_for = blocked.request
                surplus.remove(self._preempt_one(surplus))
                while surplus and self._num_available_tokens() < blocked.num_tokens_needed:
                    surplus.remove(self._preempt_one(surplus))
        self._blocked = None
        return True

    def _preempt_one(self, candidates: Sequence[Request]) -> Request:
        victim = choose_victim(candidates, self._num_admitted)
        self._requeue(victim)
        victim.num_preemptions += 1
        self.num_preemptions += 1
        return victim

    def _preemptible(self) -> list[Request]:
        """Returns the running requests that neither await a handoff nor will be held for one."""
        return [each for each in self.running.values() if each.is_runnable and not each.hold_kv]

    def _surplus_requests(self, blocked: _Blocked, candidates: Sequence[Request]) -> list[Request]:
        """Returns the candidates that larger calls can spare, if that lets the blocked one fit."""
        protected = [each for each, n in self._protected_until.items() if each.num_tokens < n]
        surplus = surplus_requests(blocked.request, candidates, self._num_admitted, protected)
        num_leaving = sum(request.id in self.running for request in surplus)
        num_tokens = self._num_available_tokens(num_leaving) + sum(surplus.values())
        if num_tokens < blocked.num_tokens_needed:
            return []
        return [request for request in candidates if request in surplus]

    def _num_available_tokens(self, num_leaving: int = 0) -> float:
        """Returns the room that admission could use once `num_leaving` running requests have left.

        Admission keeps a page free for each running request, and may need one for a page copy.
        """
        num_spare = len(self.running) - num_leaving + 1
        pools = [pool for pool in self.cache.pools if pool.group.is_full_attn]
        return min(((p.num_available - num_spare) * p.group.page_size for p in pools), default=inf)

    def _drop_held_request(self) -> bool:
        """Finishes one held request to make room for the blocked one, and returns whether it did.

        This happens if the blocked request has a higher priority than the held one, or if its call
        has nothing admitted and the held request's call has more than its fair share. The held
        pages become ordinary cache, where the decode worker may still find them.
        """
        if not (self._blocked and self._free_req_indices):
            return False
        request = self._blocked.request
        held = [each for each in self.requests.values() if each.status is RequestStatus.HELD]
        victims = [each for each in held if each.priority < request.priority]
        if not (victims or self._num_admitted[request.call_id]):
            victims = self._surplus_requests(self._blocked, held)
        if victims:
            self._finish(min(reversed(victims), key=lambda v: precedence(v, self._num_admitted)))
        return bool(victims)

    def _unpin_session(self) -> bool:
        """Unpins the oldest session if nothing else will free pages, and returns whether it did."""
        if self._in_flight:
            return False
        all_are_waiting = 0 < len(self.waiting) == len(self.requests)
        is_stuck = all_are_waiting or any(
            request.is_runnable and not request.lacks_mask for request in self.running.values()
        )
        return is_stuck and self._cache_writer.sessions.release_oldest()

    # The results of steps, pulls and grammar work.

    def _update_from_output(self, batch: ScheduledBatch, result: StepResult) -> None:
        """Appends a step's tokens to their requests, and finishes the requests that are done."""
        cache_writer = self._cache_writer
        discarded, rolled_back = batch.discarded, batch.num_rolled_back
        running = RequestStatus.RUNNING  # looking up an enum member is slow for this loop
        unread_logprobs, draft_counts = iter(result.prompt_logprobs), iter(result.draft_counts)
        stop = 0  # of the span's part of `result.tokens`
        for index, (request, span) in enumerate(zip(batch.requests, batch.spans, strict=True)):
            num_drafts, num_accepted = next(draft_counts) if span.drafts else (0, 0)
            start, stop = stop, stop + num_accepted + span.samples_token
            tokens = result.tokens[start:stop]
            positions = span.prompt_logprob_positions
            prompt_logprobs = list(islice(unread_logprobs, len(positions))) if positions else None
            if discarded and request in discarded:
                continue
            span_end = span.end - rolled_back.get(request, 0) if rolled_back else span.end
            end = span_end + num_accepted
            if request.status is not running:  # it left `running` while the step was in flight
                cache_writer.on_late_result(request, end, tokens)
                continue
            # If the request has grown past the span, its grammar has forced the next tokens
            # (jump-forward decoding), and the sampled token is dropped.
            if span_end != request.num_tokens:
                tokens = ()
            for token in tokens:
                request.append(token)
            cache_writer.on_computed(request, end)
            if prompt_logprobs:
                self._actions.emit(request, prompt_logprobs=prompt_logprobs)
            if not tokens:
                if not request.max_tokens and end == request.max_kv_len:
                    self._on_last_token(request, self._actions.emit(request), pb.FINISH_LENGTH)
            elif output := self._emit_tokens(request, tokens):
                if result.logprobs[start] is not None:
                    output.logprobs.extend(filter(None, result.logprobs[start:stop]))
                if result.stats:
                    self._add_stats(output, [(name, n[index]) for name, n in result.stats.items()])
                if num_drafts:
                    self._add_stats(output, zip(STATS, (1, num_drafts, num_accepted), strict=True))

    def _emit_tokens(self, request: Request, tokens: Sequence[int]) -> pb.RequestOutput | None:
        """Emits a span's accepted drafts and its sample, which have been appended to the request.

        Only the last of them can end the request. Returns None if its grammar forbids the first.
        The runner has checked the others.
        """
        request.num_inflight_tokens -= 1
        if request.solo_tokens:
            request.solo_tokens -= 1
        if request.mask is not None and not is_allowed(request.mask, tokens[0]):
            self._fail_grammar(request, "the sampling parameters forbid every token that it allows")
            return None
        output = self._actions.emit(request, tokens=tokens)
        if tokens[-1] in request.stop_tokens:
            self._on_last_token(request, output, pb.FINISH_STOP)
        elif request.num_tokens == len(request.token_buffer):
            self._on_last_token(request, output, pb.FINISH_LENGTH)
        elif request.matcher:
            self._masks.request_mask(request)
        return output

    def _add_stats(self, output: pb.RequestOutput, stats: Iterable[tuple[str, int]]) -> None:
        for name, value in stats:
            output.stats[name] = value
            self.stats[name] += value

    def _release_batch(self, batch: ScheduledBatch, *, has_failed: bool) -> None:
        for lease in batch.leases:
            lease.release()
        if self.host_tier and batch.host_copies:
            self.host_tier.finish_batch(batch.host_copies, has_failed=has_failed)
            if has_failed:  # both radix trees already list the prefixes that were not copied
                self._cache_writer.flush()
        self._masks.deliver()

    def _on_pull_finished(self, request: Request, transfer: pb.TransferStats) -> None:
        request.scheduled_end += transfer.tokens
        request.pull_source = None
        # A model that resumes only from a snapshot cannot use an incomplete pull.
        is_usable = not (transfer.recomputed_tokens and self.cache.tree.needs_snapshots)
        if request.is_prefix_fetch:
            if is_usable:
                self._cache_writer.on_computed(request, request.scheduled_end)
            self._finish(request)
            return
        self._actions.emit(request, transfer=transfer)
        if is_usable:
            request.set_status(RequestStatus.RUNNING)
        else:
            self._requeue(request)
        self._masks.request_mask(request)

    def _on_masks_ready(self, results: Sequence[tuple[Request, events.MaskResult]]) -> None:
        for request, result in results:
            if request.status is not RequestStatus.FINISHED:
                self._masks.receive(request, result)
                if result.error:
                    self._fail_grammar(request, result.error)
        self._masks.deliver()

    def _fail_grammar(self, request: Request, error: str) -> None:
        self._actions.emit(request, finish=pb.FINISH_BAD_GRAMMAR, error=error)
        self._finish(request)

    # Queries.

    @property
    def is_busy(self) -> bool:
        return bool(self.running)

    @property
    def awaits_masks(self) -> bool:
        """Whether nothing is planned until grammar masks arrive or are reported late."""
        return bool(self._masks.awaited)

    @property
    def awaiting_insert(self) -> Collection[Request]:
        """The requests whose KV will enter the radix tree once a step in flight is committed.

        They have already left `running`.
        """
        return self._cache_writer.awaiting_insert.keys()

    def load_report(self) -> pb.WorkerLoad:
        """Returns the request counts and the KV cache usage that routers are told."""
        num_free, num_cached, num_in_use = self.cache.usage()
        return pb.WorkerLoad(
            admitted=len(self.requests) - len(self.waiting),
            queued=len(self.waiting),
            running=len(self.running),
            free_tokens=num_free,
            evictable_tokens=num_cached,
            in_use_tokens=num_in_use,
            sessions=len(self._cache_writer.sessions),
            host_cached_tokens=sum(self.host_tier.cache.usage()[1:]) if self.host_tier else 0,
        )

    def cached_prefix_hashes(self) -> list[int]:
        """Returns the hashes under which routers index the device's cached prefixes."""
        return self.cache.tree.all_hashes()

    def take_prefix_events(self) -> list[tuple[bool, list[int]]]:
        """Returns the hashes that were stored (True) or evicted (False) since the last call."""
        return self.cache.tree.take_events()

    def is_copying_page(self, request: Request) -> bool:
        """Returns whether a step in flight has yet to copy a cached page for a pulled request."""
        return any(request.block_table in batch.leases for batch in self._in_flight)

    def kv_progress(self, attempt_id: str, tokens: Ints, salt: str) -> tuple[int, bool]:
        """Returns how many of `tokens` have readable KV, and whether more is on its way."""
        return self._find_kv(attempt_id, tokens, salt)[1:]

    def lease_kv(
        self, attempt_id: str, tokens: Ints, salt: str, positions: Sequence[range]
    ) -> LeasedKV | None:
        """Implements `KVAccess.lease_kv`."""
        found, length, _ = self._find_kv(attempt_id, tokens, salt)
        pairs = list(zip(found, positions, strict=True))
        if not length or not all(have.covers(wanted) for have, wanted in pairs if wanted):
            return None
        leased = [have.intersect(wanted) for have, wanted in pairs]
        return LeasedKV(leased, Lease(self.cache.pools, [each.pages for each in leased]))

    def valid_draft_kv(
        self, attempt_id: str, tokens: Ints, salt: str, positions: range
    ) -> list[range]:
        """Implements `KVAccess.valid_draft_kv`."""
        if (request := self.requests.get(attempt_id)) and request.block_table:
            request.mark_draft_kv(self.cache.draft_kv, request.block_table)
        return self.cache.draft_kv.valid(self._find_kv(attempt_id, tokens, salt)[0], positions)

    def _find_kv(
        self, attempt_id: str, tokens: Ints, salt: str
    ) -> tuple[Sequence[PageRange], int, bool]:
        """Returns (pages per group, readable length, whether more is coming). It takes no lease."""
        request = self.requests.get(attempt_id)
        # With a `pull_reservation` it has not run since its pull, so its pages may be incomplete.
        table = request.block_table if request and not request.pull_reservation else None
        found: Sequence[PageRange]
        if request and table and request.has_prompt(tokens, salt):
            length = min(request.committed_end, len(tokens))
            found, is_growing = table.page_ranges(length), length < len(tokens)
        else:
            match = self.cache.tree.match(tokens, salt)
            found, length, is_growing = match.page_ranges, match.length, False
        if self.host_tier and self.host_tier.is_loading(found):
            return found, 0, True
        return found, length, is_growing


def _remaining_output_tokens(requests: Iterable[Request]) -> int:
    """Returns the positions that the requests can still add, each up to `MAX_HEADROOM_TOKENS`."""
    remaining = [request.max_kv_len - request.num_tokens for request in requests]
    return sum([n if n < MAX_HEADROOM_TOKENS else MAX_HEADROOM_TOKENS for n in remaining if n > 0])
