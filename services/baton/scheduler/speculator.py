"""The scheduler's part of speculative decoding: which decode spans get drafts, and how many.

A span with drafts is planned as if all of them will be accepted. When its step is committed, the
request is *rolled back* by those that were not. Their KV stays in the request's own pages, beyond
its committed end, where no one reads it and the next step overwrites it.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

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
_MAX_FRUITLESS_SHARE, _MAX_SKIPPED = 0.004, 100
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
        self.last_step_seconds = 0.0
        # Whether the latest step would have had drafts, but for other schedulers' streams.
        self.wants_drafts = False
        self._cache, self._prefill = cache, prefill
        self._max_tokens = settings.speculative_num_draft_tokens
        self._is_adaptive = not settings.disable_adaptive_speculation
        self._own_rows = settings.max_logits_rows - settings.max_running_requests
        self._max_drafts = limits.max_drafts or settings.max_logits_rows
        self._has_model = proposer.model_share > 0
        self._num_steps_to_skip = 0
        self._fit = DraftCostFit(proposer.model_share)

    def add_drafts(self, builder: BatchBuilder, *, has_prompts: bool) -> None:
        """Adds drafts to a batch that has all its decode spans, and no other spans yet."""
        batch, self.wants_drafts = builder.batch, False
        batch.num_decodes = len(batch.spans)
        if self._num_steps_to_skip:
            self._num_steps_to_skip -= 1
            return
        # Admissions and prompts need logits rows too, so drafts leave them half.
        max_drafts = self._own_rows + builder.spare_logits_rows // (1 + has_prompts)
        max_drafts = min(max_drafts, self._max_drafts)
        lengths = [span.end for span in batch.spans] if max_drafts else ()
        if not (costs := self._costs(lengths, has_prompts=has_prompts)):
            return
        indices, proposals, num_asked = [], [], 0
        for index, (request, span) in enumerate(zip(batch.requests, batch.spans, strict=True)):
            if self._may_draft(request, span):
                num_asked += 1
                if proposal := self._propose(request, span.end):
                    indices.append(index)
                    proposals.append(proposal)
        if not proposals:
            self._back_off(num_asked, costs)
            return
        choice = self._choose(proposals, costs, max_drafts)
        self.wants_drafts = any(choice.lengths)
        if self.wants_drafts and (delayed_streams := self._prefill.peers.delayed_streams):
            costs = replace(costs, delayed_streams=delayed_streams)
            choice = self._choose(proposals, costs, max_drafts)
        min_expected = choice.min_expected_tokens(costs.batch_size)
        # Drafts that lower every stream's time per token leave prompts a larger share of the time.
        if has_prompts and choice.seconds > costs.plain_step * (min_expected - 1):
            max_seconds = _MAX_SHARE_OF_PROMPT_TIME * self._prefill.budget(batch, ()).seconds
            choice = self._choose(proposals, costs, max_drafts, max_seconds)
        if any(choice.lengths):
            num_drafts = self._add_chosen(builder, indices, proposals, choice, costs, max_drafts)
            builder.spare_logits_rows -= max(0, num_drafts - self._own_rows)
        elif not self.wants_drafts:
            self._back_off(num_asked, costs)

    def is_worth_waiting(self, running: Collection[Request], max_drafts: int) -> bool:
        """Returns whether the next step should be planned only after the one in flight has ended.

        That is for requests whose drafts depend on their last token. If they could have drafts
        after the token before it, they probably can after that one too.
        """
        if self._num_steps_to_skip or not (max_drafts or self._own_rows):
            return False
        if not any(map(self._needs_commit, running)):
            return False
        decoding = [request for request in running if request.is_streaming]
        costs = self._costs([request.scheduled_end for request in decoding])
        if not (costs and (max_drafts := min(max_drafts + self._own_rows, self._max_drafts))):
            return False
        waiting = [
            each for each in decoding if each.num_inflight_tokens and self._needs_commit(each)
        ]
        host_seconds = _host_seconds(len(decoding))
        if not self._is_adaptive or host_seconds < _NEGLIGIBLE_HOST_SHARE * costs.plain_step:
            return bool(waiting)
        # A large batch is judged by a sample, so that it has no step with a proposal for each.
        stride = -(-len(waiting) // _MAX_SAMPLE) or 1
        proposals = [each for r in waiting[::stride] if (each := self._propose(r, r.scheduled_end))]
        # Overlap is lost now, and again after the step with the drafts.
        costs = replace(costs, lost_overlap=2 * host_seconds)
        if proposals and any(self._choose(proposals * stride, costs, max_drafts).lengths):
            return True
        self._back_off(len(waiting), costs)
        return False

    def roll_back(
        self,
        request: Request,
        span: Span,
        counts: tuple[int, int],
        next_batch: ScheduledBatch | None,
    ) -> None:
        """Takes back the positions that a span has not filled. `counts` is from `draft_counts`."""
        assert span.drafts
        num_unused = span.drafts.max_tokens - counts[1]
        request.scheduled_end -= num_unused
        request.num_inflight_tokens -= span.drafts.max_tokens
        if next_batch:
            next_batch.num_rolled_back[request] = num_unused
        if request.status is RequestStatus.RUNNING:
            assert request.block_table
            request.block_table.truncate(request.scheduled_end)
            self.proposer.on_verified(request, *counts)

    def record_step(self, batch: ScheduledBatch, result: StepResult) -> None:
        """Learns the costs of drafts from a step that had no prompts."""
        if batch.num_decodes and batch.num_decodes == len(batch.spans):
            draft_share = costs.per_draft / costs.plain_step if (costs := batch.draft_costs) else 0
            self._fit.add(batch.num_decodes, result, self.last_step_seconds, draft_share)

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
            wasted_steps = num_proposals * _PROPOSAL_SECONDS / costs.plain_step
            self._num_steps_to_skip = min(int(wasted_steps / _MAX_FRUITLESS_SHARE), _MAX_SKIPPED)

    def _needs_commit(self, request: Request) -> bool:
        """Returns whether a request can have drafts only while no step of it is in flight."""
        return bool(request.matcher) or not self._has_model

    def _may_draft(self, request: Request, span: Span) -> bool:
        if span.start < request.num_prompt_tokens or request.hold_kv:
            return False
        # The state at the span's end is about to be saved, so accepted drafts must not advance it.
        if (positions := request.snapshot_positions) and positions[-1] >= span.end:
            return False
        return not (span.input_in_flight and self._needs_commit(request))

    def _propose(self, request: Request, end: int) -> Proposal | None:
        max_tokens = min(self._max_tokens, request.max_kv_len - end)
        matcher = request.matcher
        if matcher and not (matcher.can_mask_drafts and request.is_worth_waiting_for_mask):
            return None
        return self.proposer.propose(request, max_tokens) if max_tokens > 0 else None

    def _choose(
        self, proposals: Sequence[Proposal], costs: DraftCosts, max_drafts: int, *max_seconds: float
    ) -> DraftChoice:
        chances = [proposal.chances for proposal in proposals]
        if not self._is_adaptive:
            return all_drafts(chances, costs, max_drafts)
        return choose_drafts(chances, costs, max_drafts, *max_seconds)

    def _add_chosen(
        self,
        builder: BatchBuilder,
        indices: Sequence[int],
        proposals: Sequence[Proposal],
        choice: DraftChoice,
        costs: DraftCosts,
        max_drafts: int,
    ) -> int:
        """Adds the chosen drafts, as far as their pages allow, and returns their number."""
        batch, num_chosen = builder.batch, sum(choice.lengths)
        factor, min_chance = 1, 0.0
        if self._has_model and self._is_adaptive:
            factor = min(_MODEL_LENGTH_FACTOR, max_drafts // num_chosen)
            # One more draft must save more time than it takes to sample and to verify.
            num_tokens = costs.batch_size - len(proposals) + sum(choice.expected_tokens)
            num_tokens += costs.delayed_streams
            num_chains = len(proposals) - choice.lengths.count(0)
            draft_seconds = costs.per_draft + costs.per_pass / num_chains
            min_chance = draft_seconds * num_tokens / (costs.plain_step + choice.seconds)
        # Drafts take at most half of the pages that no request needs for its next token.
        spare_pages = [(pool.num_available + len(batch.spans)) // 2 for pool in self._cache.pools]
        num_drafts, is_as_chosen = 0, True
        for index, proposal, length in zip(indices, proposals, choice.lengths, strict=True):
            if not length:
                continue
            wanted = min(factor * length, len(proposal.chances))
            drafts = Drafts(wanted, proposal.tokens[:wanted], min_chance)
            num_drafts += (num_added := builder.add_drafts(index, drafts, spare_pages))
            is_as_chosen &= num_added >= length
            request = batch.requests[index]
            # A request that may have reached its last token could not join a step planned ahead.
            is_at_end = request.scheduled_end == request.max_kv_len
            batch.needs_commit |= bool(num_added) and (is_at_end or self._needs_commit(request))
        if num_drafts:
            batch.draft_costs, batch.draft_seconds = costs, choice.seconds
        if is_as_chosen:
            batch.min_expected_tokens = choice.min_expected_tokens(costs.batch_size)
        return num_drafts


def _host_seconds(batch_size: int) -> float:
    """Returns how long the device waits for a step that is not planned ahead."""
    return _HOST_SECONDS + (_HOST_SECONDS_PER_REQUEST + _PROPOSAL_SECONDS) * batch_size
