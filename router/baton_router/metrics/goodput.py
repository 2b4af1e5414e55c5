"""Counts the requests that meet both latency targets.

As in vLLM's goodput, a request meets the gap target if its mean time per output token does, so one
long gap in a long output is not a miss.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable

from baton_router.metrics.latency import INTERVAL_SECONDS, SUMMARY_SECONDS

# The keys say whether a request missed the TTFT target and the gap target.
_RESULT_BY_MISSES = {
    (False, False): "met",
    (True, False): "missed_ttft",
    (False, True): "missed_itl",
    (True, True): "missed_both",
}
RESULTS = *_RESULT_BY_MISSES.values(), "failed"


class GoodputTracker:
    """Counts ended requests by their result in `RESULTS`, in total and over the last minute."""

    def __init__(
        self,
        ttft_target: float | None,
        itl_target: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.totals = dict.fromkeys(RESULTS, 0)
        self._ttft_target, self._itl_target = ttft_target or math.inf, itl_target or math.inf
        self._clock = clock
        # Each entry has the start time of an interval, and the results in it.
        self._intervals = deque[tuple[float, Counter[str]]](
            maxlen=SUMMARY_SECONDS // INTERVAL_SECONDS
        )

    def record(
        self,
        outcome: str,
        *,
        num_tokens: int,
        first_token: float | None,
        last_token: float,
        end: float,
    ) -> None:
        """Records a request that has ended. The three times are in seconds since its arrival.

        An aborted request is judged by how long its client waited, because clients give up on
        exactly the requests that are slow.
        """
        if outcome == "error":
            self._count("failed")
        elif first_token is not None:
            mean_gap = (last_token - first_token) / max(1, num_tokens - 1)
            if outcome == "abort":  # The next token would have come at `end` or later.
                mean_gap = max(mean_gap, (end - first_token) / num_tokens)
            misses = first_token > self._ttft_target, mean_gap > self._itl_target
            self._count(_RESULT_BY_MISSES[misses])
        elif outcome == "abort" and end > self._ttft_target:
            self._count("missed_ttft")

    def last_minute(self) -> dict[str, int]:
        """Returns how many requests had each result in the last minute."""
        oldest = self._clock() - SUMMARY_SECONDS
        recent = [counts for start, counts in self._intervals if start >= oldest]
        return {result: sum(counts[result] for counts in recent) for result in RESULTS}

    def _count(self, result: str) -> None:
        self.totals[result] += 1
        start = self._clock() // INTERVAL_SECONDS * INTERVAL_SECONDS
        if not self._intervals or self._intervals[-1][0] != start:
            self._intervals.append((start, Counter()))
        self._intervals[-1][1][result] += 1
