"""Runs one trial of a goodput search: a workload at one rate, until its outcome is known."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from baton_loadtest.client import BenchClient, RequestResult
from baton_loadtest.runner import (
    LatencyPercentiles,
    LatencyTargets,
    RunResult,
    is_miscounted,
    summarize,
)
from baton_loadtest.workloads import ClientGroup, Conversation, turns_of

GOAL_PERCENT = 90
_SETTLE_SECONDS = 0.05  # Skipping idle time leaves this much, for the server to finish cleaning up.


def allowed_misses(num_requests: int) -> int:
    """Returns how many of a trial's requests may miss the targets."""
    return num_requests * (100 - GOAL_PERCENT) // 100


@dataclass(frozen=True)
class GoodputTrial:
    """The outcome of a workload at one arrival rate."""

    rate: float
    passed: bool
    attainment: float  # `met` as a share of `met` and `missed`
    requests: int  # as planned. A trial that was stopped early has fewer that met or missed.
    met: int
    missed: int
    overlapped: bool  # whether an arrival found an earlier one in flight
    seconds: float  # the time that the trial took
    skipped_seconds: float  # the idle time that it left out
    finished: RunResult | None  # the summary of the requests that ended, if any did


async def run_trial(
    client: BenchClient,
    model: str,
    groups: Sequence[ClientGroup],
    *,
    rate: float,
    targets: LatencyTargets,
    on_result: Callable[[], None],
) -> GoodputTrial:
    """Sends each conversation at its group's `delay`, without waiting for the earlier ones.

    Time in which no request is in flight is skipped. Once too many requests have missed a target,
    the trial hangs up on the others, and the caller must wait until the server has dropped them.
    """
    return await _TrialRunner(client, model, groups, targets, on_result).run(rate)


class _TrialRunner:
    def __init__(
        self,
        client: BenchClient,
        model: str,
        groups: Sequence[ClientGroup],
        targets: LatencyTargets,
        on_result: Callable[[], None],
    ) -> None:
        self._client, self._model = client, model
        self._targets, self._on_result = targets, on_result
        self._arrivals = [(group.delay, each) for group in groups for each in group.conversations]
        self._num_requests = len(turns_of(groups))
        self._results: list[RequestResult] = []
        self._lags: list[float] = []
        self._num_met = self._num_missed = self._num_miscounted = self._num_in_flight = 0
        self._is_idle = asyncio.Event()
        self._is_idle.set()
        self._has_overlapped = False
        self._skipped_seconds = 0.0
        self._stop = asyncio.timeout(None)

    async def run(self, rate: float) -> GoodputTrial:
        started = time.perf_counter()
        with suppress(TimeoutError):
            async with self._stop, asyncio.TaskGroup() as tasks:
                previous = 0.0
                for delay, conversation in self._arrivals:
                    await self._wait_until(started + delay)
                    # Arrivals with equal times overlap at any rate, so they are not counted.
                    self._has_overlapped |= self._num_in_flight > 0 and delay > previous
                    previous = delay
                    self._num_in_flight += 1
                    self._is_idle.clear()
                    due = started + delay - self._skipped_seconds
                    tasks.create_task(self._converse(conversation, due))
        seconds = time.perf_counter() - started
        return GoodputTrial(
            rate,
            passed=self._num_missed <= allowed_misses(self._num_requests),
            attainment=self._num_met / (self._num_met + self._num_missed),
            requests=self._num_requests,
            met=self._num_met,
            missed=self._num_missed,
            overlapped=self._has_overlapped,
            seconds=seconds,
            skipped_seconds=self._skipped_seconds,
            finished=self._summarize(seconds + self._skipped_seconds),
        )

    def _summarize(self, seconds: float) -> RunResult | None:
        if not self._results:
            return None
        run = summarize(self._results, seconds, self._num_miscounted, self._targets)
        return replace(run, send_lag_ms=LatencyPercentiles.from_seconds(self._lags))

    async def _wait_until(self, planned: float) -> None:
        """Waits for an arrival's time, which moves forward if the server becomes idle before it."""

        def remaining() -> float:
            return planned - self._skipped_seconds - time.perf_counter()

        if remaining() <= 0:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(remaining()):
                await self._is_idle.wait()
            self._skipped_seconds += max(0.0, remaining() - _SETTLE_SECONDS)
            await asyncio.sleep(max(0.0, remaining()))

    async def _converse(self, conversation: Conversation, due: float) -> None:
        self._lags.append(lag := max(0.0, time.perf_counter() - due))
        history = ""
        for turn in conversation:
            prompt = history + "".join(turn.words)
            result = await self._request(prompt, turn.output_tokens, lag)
            self._num_miscounted += not history and is_miscounted(turn, result)
            history, lag = prompt + result.text, 0.0
        self._num_in_flight -= 1
        if not self._num_in_flight:
            self._is_idle.set()

    async def _request(self, prompt: str, output_tokens: int, lag: float) -> RequestResult:
        """Sends one request. It counts as a miss as soon as its first token is overdue."""
        is_overdue = False

        def on_overdue() -> None:
            nonlocal is_overdue
            is_overdue = True
            self._count_miss()

        timer = asyncio.get_running_loop().call_later(self._targets.ttft - lag, on_overdue)
        try:
            result = await self._client.complete(self._model, prompt, output_tokens, timer.cancel)
        finally:
            timer.cancel()
        self._results.append(result := result.delayed_by(lag))
        if not is_overdue:
            if self._targets.are_met(result):
                self._num_met += 1
            else:
                self._count_miss()
        self._on_result()
        return result

    def _count_miss(self) -> None:
        self._num_missed += 1
        if self._num_missed == allowed_misses(self._num_requests) + 1:
            self._stop.reschedule(0)
