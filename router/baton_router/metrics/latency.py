"""Latency histograms for Prometheus, and recent percentiles for the status page.

`observe` takes a count, because the tokens that arrive together share one inter-token latency.
These classes are not thread-safe, and only the event loop uses them.
"""

import math
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from prometheus_client.utils import floatToGoString

_BUCKET_BOUNDS = [
    0.00025,
    0.0005,
    *(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)),
    math.inf,
]

INTERVAL_SECONDS = 2
HISTORY_SECONDS = 300
SUMMARY_SECONDS = 60
# Percentiles use this many log-spaced buckets per factor of e, so their error is at most 2%.
_BUCKETS_PER_E = 25
_MIN_SECONDS = 1e-6


class LatencyHistogram:
    """A histogram of seconds with fixed buckets, which is cheaper than prometheus_client's."""

    def __init__(self) -> None:
        self.sum = 0.0
        self._counts = [0] * len(_BUCKET_BOUNDS)

    def observe(self, seconds: float, count: int = 1) -> None:
        self._counts[bisect_left(_BUCKET_BOUNDS, seconds)] += count
        self.sum += seconds * count

    @property
    def count(self) -> int:
        return sum(self._counts)

    def buckets(self) -> list[tuple[str, float]]:
        """Returns each bucket's upper bound and cumulative count, as Prometheus takes them."""
        bounds = map(floatToGoString, _BUCKET_BOUNDS)
        return list(zip(bounds, accumulate(self._counts), strict=True))


@dataclass
class _Interval:
    """The latencies that were observed in one interval of `INTERVAL_SECONDS`."""

    index: int
    counts: Counter[int] = field(default_factory=Counter)  # keyed by log(seconds)
    misses: int = 0
    longest_wait: float = 0  # for a token that had not yet come
    summary: dict[str, float] | None = None  # cached until the next observation


class LatencyTracker(LatencyHistogram):
    """A histogram that also keeps recent percentiles, and counts values above a target."""

    def __init__(
        self, target: float | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__()
        self.target = target
        self.misses = 0
        self._clock = clock
        self._intervals = deque[_Interval](maxlen=HISTORY_SECONDS // INTERVAL_SECONDS)

    def observe(self, seconds: float, count: int = 1) -> None:
        super().observe(seconds, count)
        index = int(self._clock() // INTERVAL_SECONDS)
        if not self._intervals or (interval := self._intervals[-1]).index != index:
            self._intervals.append(interval := _Interval(index))
        if self.target and seconds > self.target:
            self.misses += count
            interval.misses += count
        interval.counts[round(_BUCKETS_PER_E * math.log(max(seconds, _MIN_SECONDS)))] += count
        interval.summary = None

    def observe_wait(self, seconds: float) -> None:
        """Records how long a client has so far waited for a token. Only `longest` reflects it.

        A stall is thereby visible while it lasts, and even if its token never comes.
        """
        index = int(self._clock() // INTERVAL_SECONDS)
        if not self._intervals or (interval := self._intervals[-1]).index != index:
            self._intervals.append(interval := _Interval(index))
        if seconds > interval.longest_wait:
            interval.longest_wait, interval.summary = seconds, None

    def recent(self) -> dict[str, Any]:
        """Returns a summary of each recent interval that has data, and of the last minute.

        A point's `age` is the seconds since its interval began.
        """
        now, points, latest = self._clock(), [], []
        for interval in self._intervals:
            age = now - interval.index * INTERVAL_SECONDS
            if age <= HISTORY_SECONDS:
                interval.summary = interval.summary or _summary([interval])
                points.append({"age": round(age, 2), **interval.summary})
            if age <= SUMMARY_SECONDS:
                latest.append(interval)
        last_minute = _summary(latest) if latest else None
        return {"target": self.target, "points": points, "last_minute": last_minute}


def _summary(intervals: Sequence[_Interval]) -> dict[str, float]:
    """Returns exact counts, the longest latency, and percentiles if any token has come."""
    counts = Counter[int]()
    for interval in intervals:
        counts.update(interval.counts)
    ordered = sorted(counts)
    cumulative = list(accumulate(counts[bucket] for bucket in ordered))

    def percentile(n: int) -> float:
        bucket = ordered[bisect_left(cumulative, cumulative[-1] * n / 100)]
        return round(math.exp(bucket / _BUCKETS_PER_E), 7)

    longest_wait = round(max(interval.longest_wait for interval in intervals), 7)
    return {
        "count": counts.total(),
        "misses": sum(interval.misses for interval in intervals),
        "longest": max(longest_wait, percentile(100) if counts else 0),
        **{f"p{n}": percentile(n) for n in (50, 90, 99) if counts},
    }
