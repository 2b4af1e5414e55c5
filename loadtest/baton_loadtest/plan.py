"""The plan of a benchmark: its workloads, and the request rates at which they run, if any."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from baton_common.errors import StartupError
from baton_loadtest.replay.workload import REPLAY, ScaledTrace, TraceSummary
from baton_loadtest.runner import LatencyTargets
from baton_loadtest.workloads import MAX_ARRIVALS, WORKLOADS, ClientGroup, Workload

_MAX_REPLAY_SECONDS = 24 * 3600


@dataclass(frozen=True)
class BenchPlan:
    """The options of `baton bench` that say what to run."""

    workloads: Sequence[str]  # `REPLAY` stands for the trace
    repeat: int = 1
    rates: Sequence[float] = ()  # arrivals per second; if empty, clients run in a closed loop
    duration: float = 30.0
    seed: int = 0
    targets: LatencyTargets = field(default_factory=LatencyTargets)
    trace: TraceSummary | None = None
    speed: float = 1.0  # how many times as fast as recorded the trace plays, if no rate is set
    find_goodput: bool = False
    precision: float = 0.1  # The search ends when a rate this much above the goodput has failed.

    def __post_init__(self) -> None:
        for flag, value in (
            *(("--rate", rate) for rate in self.rates),
            ("--duration", self.duration),
            ("--ttft-target", self.targets.ttft),
            ("--itl-target", self.targets.itl),
            ("--speed", self.speed),
        ):
            if not 0 < value < math.inf:
                raise StartupError(f"{flag} must be a finite number above 0, not {value:g}")
        if not 0.01 <= self.precision <= 1:
            raise StartupError(f"--precision must be from 0.01 to 1, not {self.precision:g}")
        if "behind" in self.workloads and (self.rates or self.find_goodput):
            flag = "--rate" if self.rates else "--find-goodput"
            raise StartupError(f"--workload behind has its own times, so it cannot take {flag}")
        for rate in self.rates if {*self.workloads} - {REPLAY} else ():
            if not 1 <= rate * self.duration <= MAX_ARRIVALS:
                raise StartupError(
                    f"--rate {rate:g} for a --duration of {self.duration:g} s makes "
                    f"{rate * self.duration:g} arrivals; a run takes 1 to {MAX_ARRIVALS:,}"
                )
        if self.trace and not self.find_goodput:
            speed = min(self.rates) / self.trace.rate if self.rates else self.speed
            if self.trace.seconds > speed * _MAX_REPLAY_SECONDS:
                raise StartupError(
                    f"{self.trace.file} would play for more than a day. Lower --num-requests, or "
                    f"raise {'--rate' if self.rates else '--speed'}."
                )

    def cases(self, trace: ScaledTrace | None = None) -> dict[str, Workload]:
        """Returns each workload at each rate, by label, in the order in which they run."""
        if not self.rates:
            known = {**WORKLOADS, REPLAY: trace.at_speed(self.speed)} if trace else WORKLOADS
            return {name: known[name] for name in self.workloads}
        return {
            case_label(name, rate): trace.at_rate(rate)
            if trace and name == REPLAY
            else with_poisson_arrivals(WORKLOADS[name], rate, self.duration, self.seed)
            for name, rate in itertools.product(self.workloads, self.rates)
        }

    def describe(self, workload: str) -> str:
        """Returns the description of one of the plan's workloads."""
        if self.trace and workload == REPLAY:
            speed = f" They play {self.speed:g} times as fast." * (self.speed != 1)
            return self.trace.describe() + speed
        return WORKLOADS[workload].__doc__ or ""


def case_label(workload: str, rate: float) -> str:
    """Returns the name under which a workload at a given rate is reported."""
    return f"{workload}@{rate:g}"


def with_poisson_arrivals(workload: Workload, rate: float, seconds: float, seed: int) -> Workload:
    """Turns a workload into an open loop, repeating its conversations as often as needed.

    Given their number, Poisson arrivals are independent uniform times. That number is fixed, so
    every run offers the same load. Each call of the returned workload samples new arrival times,
    in a sequence that `seed` determines.
    """
    arrival_rng = random.Random(seed)

    def make(rng: random.Random) -> list[ClientGroup]:
        times = sorted(arrival_rng.uniform(0, seconds) for _ in range(round(rate * seconds)))
        groups = (group for _ in itertools.count() for group in workload(rng))
        conversations = (each for group in groups for each in group.conversations)
        arrivals = [ClientGroup([next(conversations)], 1, t, is_open_loop=True) for t in times]
        # An empty group keeps the run going until `seconds`. A run that ended early would show more
        # throughput than was offered.
        return [*arrivals, ClientGroup([], concurrency=0, delay=seconds)]

    return make
