"""Divides each step between decoding and prompts, and the prompts' part among the prompts.

The scheduler has no clock. Its time is the sum of the durations in `StepMeasured` events, which is
enough for deadlines, because a worker does not idle while a prompt can run.
"""

import logging
from bisect import insort
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import inf

from baton.scheduler.batch_builder import ScheduledBatch
from baton.scheduler.events import PeerLoad
from baton.scheduler.plan import Span
from baton.scheduler.prefill_order import PrefillOrder, Prompt
from baton.scheduler.request import Request
from baton.scheduler.step_budget import StepBudget
from baton_common.settings import EngineSettings
from baton_common.step_cost import STEP_SHARE_OF_TTFT, TYPICAL_PROPORTIONS, StepCost

log = logging.getLogger(__name__)

# A worker warns, once, when this many steps in a row could not keep the gap target.
_STEPS_OVER_TARGET_TO_WARN = 32
# Until a step has been measured, the costs are so low that only the token limit binds.
_UNMEASURED_COST = TYPICAL_PROPORTIONS * 1e-12


class PromptLineup:
    """The admitted prompts of one step, in the order in which they get its budget."""

    def __init__(
        self, budget: StepBudget, places: Mapping[Request, int], running: Iterable[Request]
    ) -> None:
        """A prompt that is not in `places` goes behind all that were admitted before it."""
        self.places = places
        self.requests = sorted(running, key=self._place)
        self._budget = budget
        self._last_place = self._find_last_place()

    def has_room(self, request: Request) -> bool:
        """Returns whether a waiting prompt would get some of the budget if it were admitted."""
        return self._last_place is None or self._place(request) < self._last_place

    def add(self, request: Request) -> None:
        insort(self.requests, request, key=self._place)
        self._last_place = self._find_last_place()

    def _place(self, request: Request) -> float:
        # Tokens that a grammar has forced go first, because a stream is waiting for them.
        return -1 if request.is_streaming else self.places.get(request, inf)

    def _find_last_place(self) -> float | None:
        """Returns the place of the prompt that uses up the budget, or None if some is left."""
        cost, tokens, seconds = self._budget.cost, self._budget.tokens, self._budget.seconds
        for request in self.requests:
            tokens -= request.num_tokens - request.scheduled_end
            seconds -= cost.span_seconds(request.scheduled_end, request.num_tokens)
            if tokens <= 0 or seconds <= 0:
                return self._place(request)
        return None


class PrefillPolicy:
    """Gives each step its `StepBudget` and its `PromptLineup`, from the latency targets."""

    def __init__(self, settings: EngineSettings, max_tokens: int, *, expects_streams: bool) -> None:
        """With `expects_streams`, every step keeps the gap target, even if nothing is decoding."""
        self.cost: StepCost = _UNMEASURED_COST
        self.now = 0.0
        self.peers = PeerLoad()
        self.max_tokens = max_tokens
        self.expects_streams = expects_streams
        self._settings = settings
        self._steps_over_target = 0
        self.orders_by_deadline = settings.schedule_policy == "deadline"
        self._order = PrefillOrder(settings.ttft_target) if self.orders_by_deadline else None

    def has_streams(self, running: Iterable[Request]) -> bool:
        """Returns whether this scheduler's own requests need its steps to keep the gap target."""
        return self.expects_streams or any(each.is_streaming for each in running)

    def decode_seconds(self, batch_size: int, context_tokens: int) -> float:
        """Returns the duration of a step that has only these decode spans, without drafts."""
        peers = self.peers
        return self.cost.decode_seconds(
            max(batch_size, peers.batch_size), max(context_tokens, peers.context_tokens)
        )

    def budget(self, batch: ScheduledBatch, running: Iterable[Request]) -> StepBudget:
        """Returns the budget of a step that has only decode spans and their drafts so far."""
        decodes = batch.spans
        plain_seconds = self.decode_seconds(len(decodes), sum([span.end for span in decodes]))
        return StepBudget(
            self.cost,
            self._settings,
            tokens_per_step=batch.min_expected_tokens,
            max_tokens=self.max_tokens,
            decode_seconds=plain_seconds + batch.draft_seconds,
            # A request no longer counts as streaming once its last token is in `decodes`.
            has_streams=bool(decodes) or self.peers.has_streams or self.has_streams(running),
        )

    def lineup(
        self,
        budget: StepBudget,
        running: Collection[Request],
        waiting: Iterable[tuple[Request, int, int]],
        seconds_in_flight: float,
    ) -> PromptLineup:
        """Ranks the prompts. Each waiting one comes with its turn and its cached length."""
        if not self._order:
            return PromptLineup(budget, {}, running)
        cost, share = self.cost, budget.prefill_share
        admitted = [(r, r.turn, r.scheduled_end) for r in running if not r.is_streaming]
        prompts = [
            Prompt(request, turn, cost.span_seconds(start, request.num_tokens) / share)
            for request, turn, start in (*admitted, *waiting)
        ]
        places = self._order.rank(prompts, self.now + seconds_in_flight)
        return PromptLineup(budget, places, running)

    def seconds_to_deadline(self, request: Request) -> float:
        return request.arrival_time + self._settings.ttft_target - self.now

    def record_step(
        self, budget: StepBudget, requests: Sequence[Request], chunks: Sequence[Span]
    ) -> None:
        """Takes the spent budget, the spans that the step's lineup got, and the request of each."""
        if chunks and budget.has_streams and self._steps_over_target < _STEPS_OVER_TARGET_TO_WARN:
            is_over = budget.step_seconds > budget.target_seconds
            self._steps_over_target = self._steps_over_target + 1 if is_over else 0
            if self._steps_over_target == _STEPS_OVER_TARGET_TO_WARN:
                log.warning(
                    "steps take %.0f ms, because --itl-target (%.0f ms) leaves prompts too little "
                    "time; raise it, lower --max-running-requests, or add workers",
                    *(1000 * budget.step_seconds, 1000 * self._settings.itl_target),
                )
        if self._order and self._order.oldest and chunks:
            lengths = [span.end - span.start for span in chunks]
            pairs = zip(requests, lengths, strict=True)
            to_oldest = sum([n for request, n in pairs if request is self._order.oldest])
            self._order.record_step(to_oldest / sum(lengths))

    def is_too_long_to_overlap(self, budget: StepBudget) -> bool:
        """Returns whether the next step should be planned only when this one has ended.

        Planning ahead saves next to nothing on a long step, and a request that arrives meanwhile
        would have to wait for both steps.
        """
        longest = STEP_SHARE_OF_TTFT * self._settings.ttft_target / 2
        return not budget.has_streams and budget.step_seconds > longest
