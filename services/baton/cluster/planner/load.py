"""Estimates the cluster's load from successive observations of its workers.

The estimator keeps a short-term and a long-term moving average. While their difference is within
random noise, it uses the long-term one. Otherwise it uses the short-term one, and extrapolates a
rise, because new workers take time to start.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt

from baton.cluster.planner.observation import ObservedWorker, PoolRole, WorkCounters

_SHORT_WEIGHT, _LONG_WEIGHT = 0.4, 0.1  # the newest observation's weight in each moving average
# The two averages may differ by this much through noise alone, in standard deviations of one
# observation. That is two standard deviations of their difference.
_NOISE_BAND = 0.7
_RISE_GAIN = 2.5  # multiplies the part of a rise that noise does not explain
_MAX_EXTRAPOLATION = 1.75  # caps the extrapolated load, as a multiple of the short-term average
_IDLE_STEPS = 1e-6  # A load whose average falls below this many steps per second counts as zero.


@dataclass(frozen=True)
class ClusterLoad:
    """The load on both pools together, since decode workers compute some of the prompts."""

    # These are per second.
    work: WorkCounters
    work_on_decode: WorkCounters  # the part of `work` that decode workers did
    admission_rate: float  # of prompts; below their arrival rate while the queue grows

    # These are from the latest observation.
    num_queued_prompts: int
    num_streams: float  # the mean number of requests that were decoding
    num_on_decode: int  # the requests that have pages on a decode worker, or wait for them
    max_batch_size: float  # how many requests of their average size one decode worker can run

    def scaled(self, factor: float) -> "ClusterLoad":
        return self._mixed(factor, self, 0)

    def averaged_with(self, past: "ClusterLoad", weight: float) -> "ClusterLoad":
        """Returns this load with each rate set to `weight * own + (1 - weight) * past`."""
        average = self._mixed(weight, past, 1 - weight)
        return average.scaled(average.work.steps >= _IDLE_STEPS)

    def _mixed(self, weight: float, other: "ClusterLoad", other_weight: float) -> "ClusterLoad":
        return replace(
            self,
            work=self.work * weight + other.work * other_weight,
            work_on_decode=self.work_on_decode * weight + other.work_on_decode * other_weight,
            admission_rate=self.admission_rate * weight + other.admission_rate * other_weight,
        )


class LoadEstimator:
    """Estimates the load to size one pool for, by following the trend of its role's tokens."""

    def __init__(self, role: PoolRole) -> None:
        self._role = role
        self._last: dict[str, ObservedWorker] = {}
        self._averages: tuple[ClusterLoad, ClusterLoad] | None = None
        self._count = 0

    def update(self, workers: Sequence[ObservedWorker], seconds: float) -> ClusterLoad | None:
        """Returns the load to plan for, or None if this or the last observation had no workers."""
        last, self._last = self._last, {worker.id: worker for worker in workers}
        if not (last and workers):
            return None
        now = _load_since(last, workers, seconds)
        self._count += 1
        short, long = self._averages or (now, now)
        short = now.averaged_with(short, max(_SHORT_WEIGHT, 1 / self._count))
        long = now.averaged_with(long, max(_LONG_WEIGHT, 1 / self._count))
        self._averages = short, long
        if not (requests := long.work.requests * seconds) or not self._tokens(long):
            return short
        # A prompt's work arrives all at once, so varying lengths add noise. Decode work is spread
        # over time, which smooths it.
        cv = long.work.prompt_length_cv if self._role == "prefill" else 0
        noise = _NOISE_BAND * sqrt((1 + cv**2) / requests)
        change = self._tokens(short) / self._tokens(long) - 1
        if change <= noise:
            return long if change >= -noise else short
        factor = (1 + _RISE_GAIN * (change - noise)) / (1 + change)
        return short.scaled(min(factor, _MAX_EXTRAPOLATION))

    def _tokens(self, load: ClusterLoad) -> float:
        return load.work.chunk_tokens if self._role == "prefill" else load.work.output_tokens


def _load_since(
    last: dict[str, ObservedWorker], workers: Sequence[ObservedWorker], seconds: float
) -> ClusterLoad:
    """Returns the load since `last`. Rates use each worker's own clock, as its report may lag."""
    work = on_decode = WorkCounters()
    admitted = streams = 0.0
    for worker in workers:
        before = last.get(worker.id)
        done = worker.work - before.work if before else worker.work
        elapsed = done.seconds if before else max(done.seconds, seconds)
        if elapsed <= 0:  # The router has had no new report from this worker.
            continue
        rates = done * (1 / elapsed)
        work += rates
        streams += rates.busy * done.decode_tokens / done.steps if done.steps else 0
        if worker.role == "decode":
            on_decode += rates
            admitted += rates.requests
        else:
            queue_growth = worker.num_queued - (before.num_queued if before else 0)
            admitted += max(0, done.requests - queue_growth) / elapsed
    decode = [worker for worker in workers if worker.role == "decode"]
    num_running = sum(worker.num_running for worker in decode)
    per_request = max(1, sum(worker.used_tokens for worker in decode) / max(1, num_running))
    batch_sizes = (min(each.max_batch_size, each.pool_tokens / per_request) for each in decode)
    return ClusterLoad(
        work=work,
        work_on_decode=on_decode,
        admission_rate=admitted,
        num_queued_prompts=sum(each.num_queued for each in workers if each.role == "prefill"),
        num_streams=streams,
        num_on_decode=num_running + sum(worker.num_queued for worker in decode),
        max_batch_size=max(1, min(batch_sizes, default=1)),
    )
