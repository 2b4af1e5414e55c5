"""The engine loop: commits finished steps, plans the next ones, and passes on the outputs."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence

from baton.cache.pool import Ints, Lease, PageRange
from baton.engine.dp_sync import DPStepSync
from baton.engine.executor import Executor, FatalStepError
from baton.engine.pacing import DecodePacer
from baton.engine.stats import EngineStats
from baton.engine.step_work import StepWork
from baton.scheduler.events import (
    FirstTokenArrived,
    MasksLate,
    PrefixRequested,
    SchedulerActions,
    SchedulerEvent,
    StepMeasured,
)
from baton.scheduler.grammar_masks import GrammarBackend
from baton.scheduler.kv_access import LeasedKV
from baton.scheduler.plan import Plan, StepResult
from baton.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

# The next step is queued while one runs, so the device never waits for the host.
STEPS_IN_FLIGHT = 2
# After this many consecutive failures the device is taken to be broken, and the worker exits.
MAX_FAILED_STEPS = 6
# Before it exits, the worker gives routers this long to learn which requests were in the last step.
EXIT_DELAY_SECONDS = 0.5
# A step waits for its grammar masks for as long as the last step took, within these bounds. The
# wait overlaps the forward pass, so it costs the other requests little.
MIN_MASK_WAIT_SECONDS, MAX_MASK_WAIT_SECONDS = 0.02, 0.1

# The step of a DP group that has no work, and only runs its experts for the other groups.
_IDLE_PLAN = Plan()


class Engine:
    """Runs the scheduler's plans on an executor. It also implements `KVAccess`.

    The scheduler and its cache are used only on the event loop's thread, so they have no locks.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        *,
        stats: EngineStats | None = None,
        grammar_backend: GrammarBackend | None = None,
        dp_sync: DPStepSync | None = None,
        pacer: DecodePacer | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.stats = stats or EngineStats()
        self.clock = self.stats.clock
        self.grammar_backend = grammar_backend
        self.kv_groups = scheduler.cache.groups
        self.needs_snapshots = scheduler.cache.tree.needs_snapshots
        self._dp_sync = dp_sync
        self._pacer = pacer
        self._pacer_timer: asyncio.TimerHandle | None = None
        self._in_flight: deque[tuple[asyncio.Future[StepResult], Plan]] = deque()
        self._step_start_time = 0.0  # of the oldest step in flight
        self._last_step_seconds = 0.0
        self._mask_deadline: asyncio.TimerHandle | None = None
        self._num_failed_steps = 0  # consecutive
        # The step behind a failed one is likely to fail too, which would interrupt any request that
        # had been admitted meanwhile. So nothing is planned until it has ended.
        self._is_recovering = False
        self._wake = asyncio.Event()
        self._iteration_done = asyncio.Event()

    async def run(self, apply_actions: Callable[[SchedulerActions], None]) -> None:
        """Runs until it is canceled, or until it raises `FatalStepError`."""
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                self._commit_finished_steps()
                self._launch_steps()
                actions = self.scheduler.take_actions()
                if actions.mask_requests:
                    assert self.grammar_backend
                    self.grammar_backend.submit(actions.mask_requests, self.handle)
                    self._set_mask_deadline()
                apply_actions(actions)
                self._iteration_done.set()
                self._iteration_done.clear()
        except FatalStepError:
            apply_actions(self.scheduler.take_actions())
            await asyncio.sleep(EXIT_DELAY_SECONDS)
            raise
        finally:
            for _, plan in self._in_flight:
                if plan.masks:
                    plan.masks.cancel()  # or the launch thread would wait for them forever

    def handle(self, event: SchedulerEvent) -> None:
        """Gives the scheduler an event, and wakes the loop."""
        self.scheduler.handle(event)
        if self._pacer and isinstance(event, FirstTokenArrived):
            self._pacer.on_first_token(event.attempt_id)
        if self._mask_deadline and not self.scheduler.awaits_masks:
            self._mask_deadline.cancel()
            self._mask_deadline = None
        self._wake.set()

    def observe_dp_steps(self, num_steps: int) -> bool:
        """Takes another DP group's step count, and returns whether it is a new maximum."""
        assert self._dp_sync
        if is_new := self._dp_sync.observe(num_steps):
            self._wake.set()
        return is_new

    @property
    def current_step_seconds(self) -> float:
        """How long the oldest step in flight has been running, or 0 if there is none."""
        return self.clock() - self._step_start_time if self._in_flight else 0.0

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Waits for a condition on the scheduler, which is checked after each loop iteration."""
        while not condition():
            await self._iteration_done.wait()

    # The methods of `KVAccess`, which documents them.

    def match_length(self, tokens: Ints, salt: str) -> int:
        return self.scheduler.cache.tree.match_length(tokens, salt)

    async def prepare_prefix(self, tokens: Ints, salt: str) -> int:
        awaited = set(self.scheduler.awaiting_insert)
        await self.wait_until(lambda: awaited.isdisjoint(self.scheduler.awaiting_insert))
        self.handle(PrefixRequested(tokens, salt))
        return self.match_length(tokens, salt)

    async def wait_for_kv(self, attempt_id: str, tokens: Ints, salt: str, position: int) -> None:
        def is_done() -> bool:
            length, is_growing = self.scheduler.kv_progress(attempt_id, tokens, salt)
            return length > position or not is_growing

        await self.wait_until(is_done)

    def available_length(self, attempt_id: str, tokens: Ints, salt: str) -> int:
        return self.scheduler.kv_progress(attempt_id, tokens, salt)[0]

    def lease_kv(
        self, attempt_id: str, tokens: Ints, salt: str, positions: Sequence[range]
    ) -> LeasedKV | None:
        return self.scheduler.lease_kv(attempt_id, tokens, salt, positions)

    def valid_draft_kv(
        self, attempt_id: str, tokens: Ints, salt: str, positions: range
    ) -> list[range]:
        return self.scheduler.valid_draft_kv(attempt_id, tokens, salt, positions)

    def mark_draft_kv(self, page_ranges: Sequence[PageRange], positions: range) -> None:
        self.scheduler.cache.draft_kv.mark_valid(page_ranges, positions)

    def release_lease(self, lease: Lease) -> None:
        lease.release()
        self._wake.set()

    # The parts of one loop iteration.

    def _commit_finished_steps(self) -> None:
        while self._in_flight and self._in_flight[0][0].done():
            step, plan = self._in_flight.popleft()
            start_time, self._step_start_time = self._step_start_time, self.clock()
            self._last_step_seconds = self._step_start_time - start_time
            if plan is _IDLE_PLAN:
                # This raises if the step has failed, which with several ranks is fatal.
                self._measure(plan, step.result())
                continue
            self.stats.num_steps += 1
            if self._pacer:
                self._pacer.on_step_ended(plan, self._last_step_seconds, self._plans_in_flight)
            if error := step.exception():
                self._fail(error)
            else:
                self._commit(plan, step.result())
        self._is_recovering &= bool(self._in_flight)

    def _commit(self, plan: Plan, result: StepResult) -> None:
        self._num_failed_steps = 0
        self._measure(plan, result)
        if (copies := plan.host_copies) and copies.loads:
            self.stats.host_load_latency.add(copies.num_loaded_tokens, result.load_seconds)
        self.scheduler.commit(result)

    def _measure(self, plan: Plan, result: StepResult) -> None:
        """Records the step that has just ended, and tells the scheduler what follows from it."""
        work, seconds = StepWork.of(plan, result), self._last_step_seconds
        if plan.spans:
            self.stats.work.add_step(work, result, seconds)
        draft_seconds = result.draft_seconds
        if self._dp_sync:
            work, draft_seconds = self._dp_sync.finish_step(result)
            self.scheduler.handle(self._dp_sync.others)
        if any(work):
            self.stats.step_cost.add(work.size, seconds - draft_seconds)
            if cost := self.stats.step_cost.cautious_cost:
                self.scheduler.handle(StepMeasured(seconds, cost))

    def _fail(self, error: BaseException) -> None:
        log.error("a step failed, so the running requests will fail over", exc_info=error)
        self._num_failed_steps += self.scheduler.fail(f"{type(error).__name__}: {error}")
        self._is_recovering = True
        if isinstance(error, FatalStepError):
            raise error
        if self._num_failed_steps == MAX_FAILED_STEPS:
            raise FatalStepError(f"{MAX_FAILED_STEPS} steps in a row have failed") from error

    def _launch_steps(self) -> None:
        while len(self._in_flight) < self._max_in_flight() and (plan := self._next_plan()):
            if not self._in_flight:
                self._step_start_time = self.clock()
            step = self.executor.run(self._share_with_dp_groups(plan))
            step.add_done_callback(lambda _: self._wake.set())
            self._in_flight.append((step, plan))
            if self._pacer:
                self._pacer.on_step_started(self._plans_in_flight)

    @property
    def _plans_in_flight(self) -> list[Plan]:
        return [plan for _, plan in self._in_flight]

    def _max_in_flight(self) -> int:
        if self._is_recovering:
            return 0
        return 1 if self._dp_sync and not self._dp_sync.may_plan_ahead else STEPS_IN_FLIGHT

    def _share_with_dp_groups(self, plan: Plan) -> Plan:
        if not self._dp_sync:
            return plan
        has_streams = self.scheduler.prefill.has_streams(self.scheduler.running.values())
        speculator = self.scheduler.speculator
        wants_drafts = bool(plan.spans and speculator and speculator.wants_drafts)
        return self._dp_sync.start_step(plan, has_streams=has_streams, wants_drafts=wants_drafts)

    def _next_plan(self) -> Plan | None:
        """Returns the scheduler's next plan, or an idle one if other DP groups are ahead."""
        if self._gives_way():
            return None
        if self._pacer and (cost := self.stats.step_cost.cautious_cost):
            self.scheduler.handle(StepMeasured(0, cost * self._pacer.unmeasured_slowdown()))
        if plan := self.scheduler.plan():
            return plan
        # A step in flight or an awaited mask may lead to real work, which an idle step would delay.
        is_idle = all(plan is _IDLE_PLAN for _, plan in self._in_flight)
        is_idle &= not self.scheduler.awaits_masks
        return _IDLE_PLAN if self._dp_sync and self._dp_sync.is_behind and is_idle else None

    def _gives_way(self) -> bool:
        """Returns whether the pacer delays the next step. If so, the loop will wake again."""
        if not self._pacer or (self._dp_sync and self._dp_sync.is_behind):
            return False
        if self._pacer_timer:
            self._pacer_timer.cancel()
        delay = self._pacer.delay(is_step_running=bool(self._in_flight))
        if delay and not self._in_flight:
            self._pacer_timer = asyncio.get_running_loop().call_later(delay, self._wake.set)
        return delay > 0

    def _set_mask_deadline(self) -> None:
        if self.scheduler.awaits_masks and not self._mask_deadline:
            delay = min(max(self._last_step_seconds, MIN_MASK_WAIT_SECONDS), MAX_MASK_WAIT_SECONDS)
            self._mask_deadline = asyncio.get_running_loop().call_later(delay, self._on_masks_late)

    def _on_masks_late(self) -> None:
        assert self.grammar_backend
        self.grammar_backend.stop_waiting()
        self.handle(MasksLate())
