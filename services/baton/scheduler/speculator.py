"""The scheduler's part of speculative decoding: which decode spans get drafts, and how many.

A span with drafts is planned as if all of them will be accepted. When its step is committed, the
request is *rolled back* by those that were not. Their KV stays in the request's own pages, beyond
its committed end, where no one reads it and the next step overwrites it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf

from baton.cache.manager import KVCacheManager
from baton.scheduler.batch_builder import BatchBuilder, ScheduledBatch
from baton.scheduler.draft_budget import (
    MIN_GAIN,
    DraftChoice,
    DraftCosts,
    all_drafts,
    choose_drafts,
)
from baton.scheduler.draft_cost_fit import DraftCostFit
from baton.scheduler.limits import SchedulerLimits
from baton.scheduler.plan import Drafts, Span, StepResult
from baton.scheduler.prefill_policy import PrefillPolicy
from baton.scheduler.proposer import Proposal, Proposer
from baton.scheduler.request import Request, RequestStatus
from baton_common.settings import EngineSettings

# The counters that an output has if its step verified drafts. The router knows them by these names.
STATS = {
    "spec_verify_ct": "Chains of drafts that were verified.",
    "spec_draft_tokens": "Draft tokens that were verified.",
    "spec_accepted_tokens": "Draft tokens that were accepted.",
}
# Drafts that delay some streams may take this share of the time that prompts have in a step.
_MAX_SHARE_OF_PROMPT_TIME = 0.05
# The host needs about this long between two steps that do not overlap, and for each request.
_HOST_SECONDS, _HOST_SECONDS_PER_REQUEST = 8e-4, 1e-5
# It needs about this long for a proposal, and then for a chain of drafts that a step verifies.
_PROPOSAL_SECONDS, _CHAIN_SECONDS = 1e-5, 2e-5
# Proposals that lead to no drafts take at most this share of the time, because steps are skipped.
_MAX_FRUITLESS_SHARE, _MAX_SKIPPED = 0.001, 100
_MAX_SAMPLE = 16  # the requests whose proposals decide whether overlap is given up
# Overlap is given up for the sake of drafts even without a proposal, if it saves under this share.
_NEGLIGIBLE_HOST_SHARE = 0.02
# A draft model stops when it becomes unsure, so it may draft this many times the chosen length.
_MODEL_LENGTH_FACTOR = 3


class Speculator:
    """Adds a `Proposer`'s drafts to decode steps, and takes back those that are rejected."""

    def __init__(
        self,
        proposer: Proposer,
        cache: KVCacheManager,
        prefill: PrefillPolicy,
        settings: EngineSettings,
        limits: SchedulerLimits,
    ) -> None:
        self.proposer = proposer
        self.last_step_seconds = 0.0  # as measured, for the step that is about to be committed
        # Whether the latest step would have had drafts, but for other schedulers' streams.
        self.wants_drafts = False
        self._cache, self._prefill = cache, prefill
        self._max_chain_length = settings.speculative_num_draft_tokens
        self._is_adaptive = not settings.disable_adaptive_speculation
        # Only drafts use these logits rows. They also get those that the requests leave spare.
        self._num_extra_rows = settings.max_logits_rows - settings.max_running_requests
        self._max_drafts = limits.max_drafts or settings.max_logits_rows
        self._has_lossy_decode = limits.has_lossy_decode
        self._has_model = proposer.model_share > 0
        self._num_steps_to_skip = 0
        # Whether the latest step with drafts verified none for some span that should have had them.
        # A draft model that is catching up does that for many steps.
        self._had_empty_chain = False
        self._fit = DraftCostFit(proposer.model_share)

    def add_drafts(
        self, builder: BatchBuilder, running: Iterable[Request], *, has_prompts: bool
    ) -> None:
        """Adds drafts to a batch that has all its decode spans, and no other spans yet."""
        batch, self.wants_drafts = builder.batch, False
        batch.num_decodes = len(batch.spans)
        if self._num_steps_to_skip:
            self._num_steps_to_skip -= 1
            return
        # Admissions and prompts need logits rows too, so drafts leave them half.
        if not (max_drafts := self._draft_limit(builder.spare_logits_rows // (1 + has_prompts))):
            return
        if not (costs := self._costs([span.end for span in batch.spans], has_prompts=has_prompts)):
            return
        asked = {
            index: self._propose(request, span.end)
            for index, (request, span) in enumerate(zip(batch.requests, batch.spans, strict=True))
            if self._may_draft(request, span)
        }
        proposals = {index: proposal for index, proposal in asked.items() if proposal}
        chances = [proposal.chances for proposal in proposals.values()]
        if not (chances and (choice := self._choose(chances, costs, max_drafts)).num_drafts):
            self._back_off(len(asked), costs)
            return

        self.wants_drafts = True
        if delayed_streams := self._prefill.peers.delayed_streams:
            costs = replace(costs, delayed_streams=delayed_streams)
            choice = self._choose(chances, costs, max_drafts)
        # Drafts that lower the time per token of the whole batch are allowed beside prompts too.
        min_expected = choice.min_expected_tokens(costs.batch_size)
        if has_prompts and choice.seconds > costs.plain_step * (min_expected - 1):
            max_seconds = _MAX_SHARE_OF_PROMPT_TIME * self._prefill.budget(batch, ()).seconds
            choice = self._choose(chances, costs, max_drafts, max_seconds)
        if not choice.num_drafts:
            return
        found_pages = self._add_chosen(builder, proposals, choice, costs, max_drafts)
        if has_prompts and found_pages and self._may_lengthen_step(batch, running):
            batch.min_expected_tokens = choice.min_expected_tokens(costs.batch_size)

    def is_worth_waiting(self, running: Collection[Request], spare_logits_rows: int) -> bool:
        """Returns whether the next step should be planned only after the one in flight has ended.

        That is for requests whose drafts depend on their last token. If they could have drafts
        after the token before it, they probably can after that one too.
        """
        if self._num_steps_to_skip or not (max_drafts := self._draft_limit(spare_logits_rows)):
            return False
        if not any(map(self._needs_last_token, running)):
            return False
        streams = [request for request in running if request.is_streaming]
        if not (costs := self._costs([request.scheduled_end for request in streams])):
            return False
        awaited = [r for r in streams if r.num_inflight_tokens and self._needs_last_token(r)]
        host_seconds = _host_seconds(len(streams))
        if not self._is_adaptive or host_seconds < _NEGLIGIBLE_HOST_SHARE * costs.plain_step:
            return bool(awaited)
        # A large batch is judged by a sample, so that it has no step with a proposal for each.
        stride = -(-len(awaited) // _MAX_SAMPLE) or 1
        proposals = [self._propose(request, request.scheduled_end) for request in awaited[::stride]]
        chances = [proposal.chances for proposal in proposals if proposal] * stride
        # Overlap is lost now, and again after the step with the drafts.
        costs = replace(costs, lost_overlap=2 * host_seconds)
        if chances and self._choose(chances, costs, max_drafts).num_drafts:
            return True
        self._back_off(len(awaited), costs)
        return False

    def commit(
        self, batch: ScheduledBatch, result: StepResult, next_batch: ScheduledBatch | None
    ) -> None:
        """Rolls back a step's rejected drafts, and learns from it, before its tokens are appended.

        `next_batch` is the step that has been planned ahead, if any.
        """
        for request, positions in zip(batch.requests, result.draft_kv, strict=False):
            if request not in batch.discarded:
                request.unmarked_draft_kv = positions
        if result.draft_counts:
            self._roll_back(batch, result.draft_counts, next_batch)
            self._had_empty_chain = (0, 0) in result.draft_counts
        if batch.num_decodes and batch.num_decodes == len(batch.spans):  # it had no prompts
            draft_share = costs.per_draft / costs.plain_step if (costs := batch.draft_costs) else 0
            self._fit.add(batch.num_decodes, result, self.last_step_seconds, draft_share)

    def _roll_back(
        self,
        batch: ScheduledBatch,
        draft_counts: Sequence[tuple[int, int]],
        next_batch: ScheduledBatch | None,
    ) -> None:
        """Takes back the positions that were planned for drafts, and have not been filled."""
        pairs = zip(batch.requests, batch.spans, strict=True)
        planned = [(request, span.drafts.max_tokens) for request, span in pairs if span.drafts]
        for (request, num_planned), counts in zip(planned, draft_counts, strict=True):
            num_verified, num_accepted = counts
            request.scheduled_end -= num_planned - num_accepted
            request.num_inflight_tokens -= num_planned
            if next_batch:
                next_batch.num_rolled_back[request] = num_planned - num_accepted
            if request.status is RequestStatus.RUNNING:
                assert request.block_table
                request.block_table.truncate(request.scheduled_end)
                self.proposer.on_verified(request, num_verified, num_accepted)

    def _may_lengthen_step(self, batch: ScheduledBatch, running: Iterable[Request]) -> bool:
        """Returns whether every stream that waits for the step can have its drafts verified."""
        if self._had_empty_chain or self._prefill.peers.has_streams:
            return False
        return {request for request in running if request.is_streaming}.issubset(batch.requests)

    def _draft_limit(self, spare_logits_rows: int) -> int:
        """Returns the most drafts that a step can have."""
        return min(self._num_extra_rows + spare_logits_rows, self._max_drafts)

    def _costs(self, lengths: Sequence[int], *, has_prompts: bool = False) -> DraftCosts | None:
        """Returns the costs for decoding contexts of these lengths, or None if no draft can pay."""
        if not lengths:
            return None
        cost, batch_size, context_tokens = self._prefill.cost, len(lengths), sum(lengths)
        plain_step = self._prefill.decode_seconds(batch_size, context_tokens)
        attention = cost.per_attention_pair * context_tokens / batch_size
        share = self._fit.pass_share(batch_size)
        per_draft = cost.per_span + cost.per_token + attention
        if not has_prompts:  # A step with prompts is no small one.
            per_draft = plain_step * self._fit.draft_share(batch_size, per_draft / plain_step)
        costs = DraftCosts(
            batch_size,
            plain_step,
            per_draft,
            per_pass=share * plain_step,
            per_chain=_CHAIN_SECONDS,
            lost_overlap=0 if self._has_model else _host_seconds(batch_size),
        )
        least_share = costs.min_chance + share + _CHAIN_SECONDS / plain_step
        return costs if least_share < 1 - MIN_GAIN or not self._is_adaptive else None

    def _back_off(self, num_proposals: int, costs: DraftCosts) -> None:
        """Asks for no proposals until the time that these have wasted has become negligible."""
        if self._is_adaptive:
            # One proposal is always worth its time, since a lone request gains most from drafts.
            wasted_steps = max(0, num_proposals - 1) * _PROPOSAL_SECONDS / costs.plain_step
            self._num_steps_to_skip = min(int(wasted_steps / _MAX_FRUITLESS_SHARE), _MAX_SKIPPED)

    def _needs_last_token(self, request: Request) -> bool:
        """Returns whether a request can have drafts only while no step of it is in flight."""
        return bool(request.matcher) or not self._has_model

    def _may_draft(self, request: Request, span: Span) -> bool:
        """Returns whether drafts may follow this span of the request."""
        if span.start < request.num_prompt_tokens or request.hold_kv:
            return False
        # The state at the span's end is about to be saved, so accepted drafts must not advance it.
        if (positions := request.snapshot_positions) and positions[-1] >= span.end:
            return False
        return not (span.input_in_flight and self._needs_last_token(request))

    def _propose(self, request: Request, end: int) -> Proposal | None:
        """Returns the drafts that the request's length and its grammar allow after `end`."""
        max_tokens = min(self._max_chain_length, request.max_kv_len - end)
        if (matcher := request.matcher) and (
            not (matcher.can_mask_drafts and request.is_worth_waiting_for_mask)
            or (matcher.jump_forward and self._has_lossy_decode)
        ):
            return None
        return self.proposer.propose(request, max_tokens) if max_tokens > 0 else None

    def _choose(
        self,
        chances: Sequence[Sequence[float]],
        costs: DraftCosts,
        max_drafts: int,
        max_seconds: float = inf,
    ) -> DraftChoice:
        if not self._is_adaptive:
            return all_drafts(chances, costs, max_drafts)
        return choose_drafts(chances, costs, max_drafts, max_seconds)

    def _add_chosen(
        self,
        builder: BatchBuilder,
        proposals: Mapping[int, Proposal],
        choice: DraftChoice,
        costs: DraftCosts,
        max_drafts: int,
    ) -> bool:
        """Adds the chosen drafts of each span's proposal, and returns whether all found pages."""
        batch = builder.batch
        factor, min_chance = 1, 0.0
        if self._has_model and self._is_adaptive:
            factor = min(_MODEL_LENGTH_FACTOR, max_drafts // choice.num_drafts)
            min_chance = choice.break_even_chance(costs)
        # Drafts take at most half of the pages that no request needs for its next token.
        spare_pages = [(pool.num_available + len(batch.spans)) // 2 for pool in self._cache.pools]
        num_drafts, found_pages = 0, True
        for (index, proposal), length in zip(proposals.items(), choice.lengths, strict=True):
            if not length:
                continue
            wanted = min(factor * length, len(proposal.chances))
            drafts = Drafts(wanted, proposal.tokens[:wanted], min_chance)
            num_added = builder.add_drafts(index, drafts, spare_pages)
            num_drafts += num_added
            found_pages &= num_added >= length
            request = batch.requests[index]
            # A request that may have reached its last token could not join a step planned ahead.
            is_at_end = request.scheduled_end == request.max_kv_len
            if num_added and (is_at_end or self._needs_last_token(request)):
                batch.needs_commit = True
        if num_drafts:
            batch.draft_costs, batch.draft_seconds = costs, choice.seconds
            builder.spare_logits_rows -= max(0, num_drafts - self._num_extra_rows)
        return found_pages


def _host_seconds(batch_size: int) -> float:
    """Returns how long the device waits for a step that is not planned ahead."""
    return _HOST_SECONDS + (_HOST_SECONDS_PER_REQUEST + _PROPOSAL_SECONDS) * batch_size
