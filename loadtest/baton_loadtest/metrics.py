"""The metrics by which benchmark runs are compared, and their spread over repeats."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from baton_loadtest.runner import RunResult
from baton_loadtest.timeline import mean_transfer_ms


@dataclass(frozen=True)
class Spread:
    """The median and range of a value over repeats."""

    median: float
    min: float
    max: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self | None:
        """Returns the spread of the values that are not None, or None if there are none."""
        known = [value for value in values if value is not None]
        return cls(statistics.median(known), min(known), max(known)) if known else None


@dataclass(frozen=True)
class BenchMetric:
    """A metric's name and unit, with the function `of` that reads it from a run."""

    key: str
    title: str
    unit: Literal["tok/s", "req/s", "ms", "%", "tok/step"]
    of: Callable[[RunResult], float | None]

    @property
    def less_is_better(self) -> bool:
        return self.unit == "ms"

    def spread(self, runs: Sequence[RunResult]) -> Spread | None:
        return Spread.of(map(self.of, runs))


def _latency(field: str, percentile: str, title: str) -> BenchMetric:
    def of(run: RunResult) -> float | None:
        return getattr(getattr(run, f"{field}_ms"), percentile, None)

    return BenchMetric(f"{field}_{percentile}", f"{title} {percentile}", "ms", of)


def _gaps_in_target(run: RunResult) -> float | None:
    share = run.attainment.gaps if run.attainment else None
    return None if share is None else 100 * share


THROUGHPUT = BenchMetric("throughput", "Throughput", "tok/s", lambda r: r.output_tokens_per_second)
GOODPUT = BenchMetric(
    "goodput", "Goodput", "req/s", lambda r: r.goodput.requests_per_second if r.goodput else None
)
IN_TARGET = BenchMetric(
    "in_target", "Within targets", "%", lambda r: 100 * r.goodput.share if r.goodput else None
)
GAPS_IN_TARGET = BenchMetric("gaps_in_target", "Gaps in target", "%", _gaps_in_target)
TRANSFER = BenchMetric(
    "transfer", "KV transfer", "ms", lambda r: mean_transfer_ms(r.timeline or ())
)
HIT_RATE = BenchMetric(
    "hit_rate", "Hit rate", "%", lambda run: None if run.hit_rate is None else 100 * run.hit_rate
)
ACCEPT_LENGTH = BenchMetric(
    "accept_length",
    "Accepted length",
    "tok/step",
    lambda run: run.speculation.accept_length if run.speculation else None,
)
LATENCIES = tuple(
    _latency(field, percentile, title)
    for field, title in (("ttft", "TTFT"), ("inter_token", "Inter-token"))
    for percentile in ("p50", "p99")
)
COMPARED = (THROUGHPUT, GOODPUT, *LATENCIES)
METRICS = (
    THROUGHPUT,
    GOODPUT,
    IN_TARGET,
    GAPS_IN_TARGET,
    HIT_RATE,
    *LATENCIES,
    TRANSFER,
    ACCEPT_LENGTH,
)


def format_number(value: float) -> str:
    """Formats a number with at least three significant digits and no exponent."""
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}" if value else "0"
