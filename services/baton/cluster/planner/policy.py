"""Decides both pools' sizes from readings. It has no clock and no socket."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

from baton.cluster.planner.load import Load, LoadMeter
from baton.cluster.planner.models import LATE_SHARE, decode_workers, prefill_workers
from baton.cluster.planner.reading import SIDES, Decision, Latencies, Reading, Resize, Side
from baton_proto.settings import PlanningSettings

_DELAY_INTERVALS = 12
_SLACK = 1.1  # a worker is spare only if the others could take so many times the load
_CLEARLY = 1.25  # when both pools are short, one must be so many times shorter to take a worker
# Where the targets are missed although a model says that they are met, it is given more load.
_MARGIN_STEP, _MOST_MARGIN, _MARGIN_HALF_LIFE_DELAYS = 1.15, 2, 10
_FEWEST_LATE, _FADE = 5, 0.9  # a miss takes that many, over about ten readings


@dataclass(frozen=True)
class Aim:
    """For one pool."""

    target: float
    gpus: int  # of each worker
    least: int = 1


@dataclass(frozen=True)
class Rules:
    aims: Mapping[Side, Aim]
    max_gpus: int
    interval: float
    scale_down_delay: float
    advise_only: bool = False

    @classmethod
    def of(cls, settings: PlanningSettings, prefill_gpus: int, decode_gpus: int) -> Self:
        ttft, itl, interval = settings.ttft_target, settings.itl_target, settings.planner_interval
        assert settings.max_gpus
        aims: dict[Side, Aim] = {
            "prefill": Aim(ttft, prefill_gpus, settings.min_prefill),
            "decode": Aim(itl, decode_gpus, settings.min_decode),
        }
        delay = settings.scale_down_delay or _DELAY_INTERVALS * interval
        return cls(aims, settings.max_gpus, interval, delay, settings.advise_only)

    @property
    def targets(self) -> dict[Side, float]:
        return {side: aim.target for side, aim in self.aims.items()}

    def gpus(self, sizes: Mapping[Side, int]) -> int:
        return sum(size * self.aims[side].gpus for side, size in sizes.items())


class Planner:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._sizers = {
            side: _Sizer(side, model, rules.aims[side], rules.scale_down_delay)
            for side, model in zip(SIDES, (prefill_workers, decode_workers), strict=True)
        }

    def decide(self, reading: Reading) -> Decision:
        needed, kept = {}, {}
        for side, sizer in self._sizers.items():
            needed[side], kept[side] = sizer.update(reading)
        wanted = self._divide(needed, kept)
        resizes = [] if self.rules.advise_only else self._resizes(reading, wanted)
        return Decision(needed, wanted, resizes)

    def _divide(self, needed: Mapping[Side, int], kept: Mapping[Side, int]) -> dict[Side, int]:
        """Each further worker goes to the pool that is shorter, if need be from the other."""
        rules, sizes = self.rules, dict(kept)

        def shortage(side: Side, fewer: int = 0) -> float:
            return needed[side] / (sizes[side] - fewer)

        while rules.gpus(sizes) > rules.max_gpus:
            above = [side for side in SIDES if sizes[side] > rules.aims[side].least]
            sizes[min(above, key=lambda side: shortage(side, 1))] -= 1
        short = [side for side in SIDES if shortage(side) > 1]
        while short:
            side = max(short, key=shortage)
            other = SIDES[side == "prefill"]
            lacking = rules.gpus(sizes) + rules.aims[side].gpus - rules.max_gpus
            taken = max(0, ceil(lacking / rules.aims[other].gpus))
            may_grow = not taken or (
                sizes[other] - taken >= rules.aims[other].least
                and shortage(other, taken) <= max(1, shortage(side) / _CLEARLY)
            )
            if may_grow:
                sizes[side] += 1
                sizes[other] -= taken
            if not may_grow or shortage(side) <= 1:
                short.remove(side)
        return sizes

    def _resizes(self, reading: Reading, wanted: Mapping[Side, int]) -> list[Resize]:
        """A pool grows only into GPUs that are free, which those of a draining worker are not."""
        held = {side: pool.size + pool.leaving for side, pool in reading.pools.items()}
        free, resizes = max(0, self.rules.max_gpus - self.rules.gpus(held)), []
        for side in SIDES:
            size, gpus = reading.pools[side].size, self.rules.aims[side].gpus
            if wanted[side] < size:
                busiest_first = sorted(reading.ready(side), key=lambda each: -each.used_tokens)
                spare = [] if reading.pools[side].is_ordered else busiest_first[wanted[side] :]
                resizes.append(Resize(side, wanted[side], tuple(spare)))
            elif more := min(wanted[side] - size, free // gpus):
                resizes.append(Resize(side, size + more))
                free -= more * gpus
        return resizes


class _Sizer:
    """One pool, as if there were no budget."""

    def __init__(
        self, side: Side, model: Callable[[Load, float], int], aim: Aim, delay: float
    ) -> None:
        self._side, self._model, self._aim, self._delay = side, model, aim, delay
        self._meter = LoadMeter(side)
        self._margin = 1.0
        self._had_enough = False
        self._seen = Latencies()  # lately, and while it had enough workers
        self._age = 0.0
        self._history: deque[tuple[float, int, int]] = deque()  # the age, needed and useful

    def update(self, reading: Reading) -> tuple[int, int]:
        """How many workers it needs, and how many of its present ones it should keep."""
        side, aim = self._side, self._aim
        size = reading.pools[side].size
        load = self._meter.update([w for w in reading.workers if w.role == side], reading.seconds)
        # While a role is missing, the other does its work too, or nobody does.
        is_known = load and all(map(reading.ready, SIDES))
        if load and is_known:
            load = replace(load, in_prefill=sum(w.running for w in reading.ready("prefill")))
            self._correct(load, reading)
            needed = self._model(load.times(self._margin), aim.target)
            useful = self._model(load.times(self._margin * _SLACK), aim.target)
        else:
            needed = useful = size
        self._age += reading.seconds
        self._history.append((self._age, needed if is_known else 0, useful))
        while self._history[0][0] < self._age - self._delay:
            self._history.popleft()
        kept = min(size, max(useful for _, _, useful in self._history))
        # Or noise would pass a worker to and fro between pools that are both short.
        lately = (then for age, then, _ in self._history if age >= self._age - self._delay / 2)
        needed = max(needed, *lately)
        return max(aim.least, needed), max(aim.least, kept)

    def _correct(self, load: Load, reading: Reading) -> None:
        """A miss is the model's fault only if the pool has had what it asked for throughout."""
        needed = self._model(load.times(self._margin), self._aim.target)
        has_enough = needed <= len(reading.ready(self._side))
        first, seen = (reading.latencies.get(each, Latencies()) for each in ("prefill", self._side))
        # An answer's first gap has the handoff in it, which further workers would not shorten.
        late = seen.late - (first.count if self._side == "decode" else 0)
        if has_enough and self._had_enough:
            count, past = self._seen.count * _FADE + seen.count, self._seen.late * _FADE
            self._seen = Latencies(count, past + max(0, late))
        if self._seen.late >= max(_FEWEST_LATE, LATE_SHARE * self._seen.count):
            self._margin = min(_MOST_MARGIN, self._margin * _MARGIN_STEP)
            self._seen = Latencies(self._seen.count)
        else:
            self._margin **= 0.5 ** (reading.seconds / (_MARGIN_HALF_LIFE_DELAYS * self._delay))
        self._had_enough = has_enough
