"""Spaces out a worker's decode steps while another worker on the same device has prompts.

A prompt's work is the same whenever it is done. Streams differ: a decode step costs about the same
for few of them as for many, so fewer and fuller steps free the device. A worker that has only
streams therefore starts each step as late as the gap target allows, for as long as another worker
claims the device for prompts. That is the rhythm of a unified worker, which computes a chunk of a
prompt between two tokens.

The wait comes before a step is planned, so it is no part of any step's measured duration. A worker
with a prompt never waits, so the scheduler's time misses no second that counts toward a deadline.
"""

from collections import deque
from collections.abc import Callable, Iterable
from math import inf
from typing import Protocol

from baton.scheduler.plan import Plan
from baton.scheduler.scheduler import Scheduler
from baton_common.step_cost import HasLatencyTargets

# A delayed step ends within this share of the gap target, even if it takes this many times as long
# as expected. The rest of the target is for the tokens' way to their clients.
GAP_SHARE, STEP_MARGIN = 0.9, 1.5
# A waiting worker checks this often whether the other workers still have prompts.
POLL_SECONDS = 0.004
# The cost model reflects another worker's prompts once so many of the latest steps with chunks ran
# beside them. Until then, a step beside them is taken to get half of the device.
_MIN_CONTENDED_STEPS, _RECENT_CHUNK_STEPS = 4, 24


class SharedDevice(Protocol):
    """One worker's view of a device on which other workers compute too."""

    def claim(self, seconds: float) -> None:
        """Tells the others that this worker computes prompts. The claim ends after `seconds`."""

    def is_claimed_by_others(self) -> bool:
        """Returns whether this worker's steps would slow down another worker's prompts."""


class DecodePacer:
    """Claims a shared device for an engine's prompts, and delays its steps that have none."""

    def __init__(
        self,
        scheduler: Scheduler,
        device: SharedDevice,
        targets: HasLatencyTargets,
        clock: Callable[[], float],
    ) -> None:
        self._scheduler = scheduler
        self._device = device
        self._targets = targets
        self._clock = clock
        self._last_step_end, self._last_step_seconds = -inf, 0.0
        self._is_contended = False  # whether the device was claimed when the latest step started
        self._is_computing_prompt = False
        self._contended_chunks: deque[bool] = deque(maxlen=_RECENT_CHUNK_STEPS)
        # When each handed-off request had its first token, until it joins a step here.
        self._first_token_times: dict[str, float] = {}

    def on_first_token(self, attempt_id: str) -> None:
        """Records that the client of a request has had its first token from a prefill worker."""
        self._first_token_times[attempt_id] = self._clock()

    def on_step_started(self, in_flight: Iterable[Plan]) -> None:
        self._is_contended = self._device.is_claimed_by_others()
        requests = self._scheduler.requests
        self._first_token_times = {
            id: time
            for id, time in self._first_token_times.items()
            if id in requests and not requests[id].is_runnable
        }
        self._update_claim(in_flight)

    def on_step_ended(self, plan: Plan, seconds: float, in_flight: Iterable[Plan]) -> None:
        self._last_step_end, self._last_step_seconds = self._clock(), seconds
        if _has_chunk(plan):
            self._contended_chunks.append(self._device.is_claimed_by_others())
        self._update_claim(in_flight)

    def unmeasured_slowdown(self) -> float:
        """Returns the factor by which the next step is expected to exceed the fitted costs."""
        is_measured = sum(self._contended_chunks) >= _MIN_CONTENDED_STEPS
        return 2 if not is_measured and self._device.is_claimed_by_others() else 1

    def delay(self, *, is_step_running: bool) -> float:
        """Returns the seconds after which to ask again, or 0 if the next step may be planned.

        The first step beside another worker's prompts is not delayed. It measures how long a step
        takes on a share of the device.
        """
        scheduler = self._scheduler
        if is_step_running and self._is_computing_prompt and scheduler.prefill.expects_streams:
            return POLL_SECONDS  # A stream that is handed off meanwhile would wait for two chunks.
        if scheduler.waiting or not (self._is_contended and self._device.is_claimed_by_others()):
            return 0
        lengths = [each.num_tokens for each in scheduler.running.values() if each.is_runnable]
        if not lengths or any(each.needs_prefill for each in scheduler.running.values()):
            return 0
        predicted = scheduler.prefill.cost.decode_seconds(len(lengths), sum(lengths))
        expected = max(predicted, self._last_step_seconds)
        slack = GAP_SHARE * self._targets.itl_target - STEP_MARGIN * expected
        if not is_step_running:
            slack -= self._clock() - min([self._last_step_end, *self._first_token_times.values()])
        return min(slack, POLL_SECONDS) if slack > POLL_SECONDS / 4 else 0

    def _update_claim(self, in_flight: Iterable[Plan]) -> None:
        """A claim outlasts a normal step, and expires by itself if the worker freezes or dies."""
        self._is_computing_prompt = any(map(_has_chunk, in_flight))
        lifetime = max(self._targets.ttft_target, 2 * self._last_step_seconds)
        self._device.claim(lifetime if self._is_computing_prompt else 0)


def _has_chunk(plan: Plan) -> bool:
    return plan.num_tokens > len(plan.spans)
