"""`ScalingPolicy`, which decides the size of both pools.

It uses no clock and no I/O, so the simulator runs it unchanged.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Self

from baton.cluster.planner import queueing
from baton.cluster.planner.load import ClusterLoad, LoadEstimator
from baton.cluster.planner.observation import (
    POOL_ROLES,
    ClusterObservation,
    LatencyCounts,
    PoolResize,
    PoolRole,
    ScalingDecision,
)
from baton.cluster.planner.queueing import TypicalWorker
from baton_common.settings import AutoscalingSettings

_Model = Callable[[ClusterLoad, TypicalWorker], int]  # predicts the workers that a pool needs

_DELAY_INTERVALS = 12  # the default scale-down delay, in planning intervals
_HEADROOM = 1.1  # a worker is removed only if the others could take this multiple of the load
# When both pools lack workers, one takes a worker from the other only if its shortage (workers
# needed over workers held) is larger by this factor.
_TRANSFER_THRESHOLD = 1.25
# When a target is missed although the model predicts that it is met, the load is multiplied by a
# margin. The margin grows by a step each time, up to a cap. Its half-life is in scale-down delays.
_MARGIN_STEP, _MAX_MARGIN, _MARGIN_HALF_LIFE_DELAYS = 1.15, 2, 10
# A target counts as missed only after `_MIN_LATE` late tokens. The counts are multiplied by
# `_DECAY` at each observation, so they cover about the last ten.
_MIN_LATE, _DECAY = 5, 0.9


@dataclass(frozen=True)
class PoolConfig:
    """The latency target and the limits of one pool."""

    latency_target: float  # seconds: TTFT for prefill, and inter-token latency for decode
    gpus_per_worker: int
    min_workers: int = 1


@dataclass(frozen=True)
class PlannerConfig:
    """The planner's targets, GPU budget and timing. Times are in seconds."""

    pools: Mapping[PoolRole, PoolConfig]
    max_gpus: int
    interval: float
    scale_down_delay: float
    advise_only: bool = False

    @classmethod
    def from_settings(
        cls, settings: AutoscalingSettings, prefill_gpus: int, decode_gpus: int
    ) -> Self:
        ttft, itl, interval = settings.ttft_target, settings.itl_target, settings.planner_interval
        assert settings.max_gpus
        pools: dict[PoolRole, PoolConfig] = {
            "prefill": PoolConfig(ttft, prefill_gpus, settings.min_prefill),
            "decode": PoolConfig(itl, decode_gpus, settings.min_decode),
        }
        delay = settings.scale_down_delay or _DELAY_INTERVALS * interval
        return cls(pools, settings.max_gpus, interval, delay, settings.advise_only)

    @property
    def latency_targets(self) -> dict[PoolRole, float]:
        return {role: pool.latency_target for role, pool in self.pools.items()}

    @property
    def ttft_target(self) -> float:
        return self.pools["prefill"].latency_target

    @property
    def itl_target(self) -> float:
        return self.pools["decode"].latency_target

    def total_gpus(self, sizes: Mapping[PoolRole, int]) -> int:
        return sum(size * self.pools[role].gpus_per_worker for role, size in sizes.items())


class ScalingPolicy:
    """Sizes each pool for its load, and then fits both into the GPU budget."""

    def __init__(self, config: PlannerConfig) -> None:
        self.config = config
        self._sizers = {role: _PoolSizer(role, config) for role in POOL_ROLES}

    def decide(self, observed: ClusterObservation) -> ScalingDecision:
        config, decode = self.config, self._sizers["decode"]
        needed, kept = dict.fromkeys(POOL_ROLES, 0), dict.fromkeys(POOL_ROLES, 0)
        model: _Model = partial(queueing.decode_workers_needed, targets=config)
        needed["decode"], kept["decode"] = decode.update(observed, model)
        # Only the decode workers that are needed count here, because any others are about to go.
        spare = 0.0
        if decode.load and decode.worker:
            spare = queueing.spare_prompt_tokens(
                decode.load, decode.worker, config, needed["decode"]
            )
        model = partial(queueing.prefill_workers_needed, targets=config, spare_tokens=spare)
        needed["prefill"], kept["prefill"] = self._sizers["prefill"].update(observed, model)
        wanted = self._divide_budget(needed, kept)
        resizes = [] if self.config.advise_only else self._plan_resizes(observed, wanted)
        return ScalingDecision(needed, wanted, resizes)

    def _divide_budget(
        self, needed: Mapping[PoolRole, int], kept: Mapping[PoolRole, int]
    ) -> dict[PoolRole, int]:
        """Returns pool sizes within the budget, starting from the workers that each pool keeps.

        Each further worker goes to the pool with the larger shortage, and is taken from the other
        pool if no GPUs are free.
        """
        config, sizes = self.config, dict(kept)

        def shortage(role: PoolRole, fewer: int = 0) -> float:
            return needed[role] / (sizes[role] - fewer)

        while config.total_gpus(sizes) > config.max_gpus:
            above = [role for role in POOL_ROLES if sizes[role] > config.pools[role].min_workers]
            sizes[min(above, key=lambda role: shortage(role, 1))] -= 1
        short = [role for role in POOL_ROLES if shortage(role) > 1]
        while short:
            role = max(short, key=shortage)
            other = POOL_ROLES[role == "prefill"]
            missing_gpus = config.total_gpus(sizes | {role: sizes[role] + 1}) - config.max_gpus
            taken = max(0, ceil(missing_gpus / config.pools[other].gpus_per_worker))
            may_grow = not taken or (
                sizes[other] - taken >= config.pools[other].min_workers
                and shortage(other, taken) <= max(1, shortage(role) / _TRANSFER_THRESHOLD)
            )
            if may_grow:
                sizes[role] += 1
                sizes[other] -= taken
            if not may_grow or shortage(role) <= 1:
                short.remove(role)
        return sizes

    def _plan_resizes(
        self, observed: ClusterObservation, wanted: Mapping[PoolRole, int]
    ) -> list[PoolResize]:
        """Returns the resizes to make now. A pool cannot grow into GPUs that are still draining."""
        held = {role: pool.size + pool.num_leaving for role, pool in observed.pools.items()}
        free, resizes = max(0, self.config.max_gpus - self.config.total_gpus(held)), []
        for role in POOL_ROLES:
            size, gpus = observed.pools[role].size, self.config.pools[role].gpus_per_worker
            if wanted[role] < size:
                busiest_first = sorted(observed.ready_workers(role), key=lambda w: -w.used_tokens)
                spare = [] if observed.pools[role].is_ordered else busiest_first[wanted[role] :]
                resizes.append(PoolResize(role, wanted[role], tuple(spare)))
            elif more := min(wanted[role] - size, free // gpus):
                resizes.append(PoolResize(role, size + more))
                free -= more * gpus
        return resizes


class _PoolSizer:
    """Sizes one pool, ignoring the GPU budget."""

    def __init__(self, role: PoolRole, config: PlannerConfig) -> None:
        self.load: ClusterLoad | None = None  # None while it is unknown
        self.worker: TypicalWorker | None = None  # None until a worker has reported its costs
        self._role = role
        self._pool, self._delay = config.pools[role], config.scale_down_delay
        self._estimator = LoadEstimator(role)
        self._margin = 1.0
        self._had_enough = False
        self._recent = LatencyCounts()  # counted only while the pool had enough workers
        self._now = 0.0
        # Each round within the scale-down delay has an entry: its time, the workers needed, and the
        # workers needed with headroom.
        self._history: deque[tuple[float, int, int]] = deque()

    def update(self, observed: ClusterObservation, model: _Model) -> tuple[int, int]:
        """Returns how many workers the pool needs, and how many of its current ones to keep."""
        role, pool = self._role, self._pool
        size = observed.pools[role].size
        workers = [worker for worker in observed.workers if worker.role in POOL_ROLES]
        load = self._estimator.update(workers, observed.seconds)
        # While a role has no ready worker, requests may be failing or waiting at the routers.
        self.load = load = load if all(map(observed.ready_workers, POOL_ROLES)) else None
        own = TypicalWorker.of([worker for worker in workers if worker.role == role])
        self.worker = own or self.worker
        # A pool that has had no work yet is taken to be like the other one.
        if load and (worker := self.worker or TypicalWorker.of(workers)):
            self._update_margin(load, observed, model(load.scaled(self._margin), worker))
            needed = model(load.scaled(self._margin), worker)
            with_headroom = model(load.scaled(self._margin * _HEADROOM), worker)
        else:
            needed = with_headroom = pool.min_workers if load else size
        self._now += observed.seconds
        self._history.append((self._now, needed if load else 0, with_headroom))
        while self._history[0][0] < self._now - self._delay:
            self._history.popleft()
        kept = min(size, max(with_headroom for _, _, with_headroom in self._history))
        # Use the recent peak, so that noise does not move a worker back and forth between pools.
        recent = (past for time, past, _ in self._history if time >= self._now - self._delay / 2)
        needed = max(needed, *recent)
        return max(pool.min_workers, needed), max(pool.min_workers, kept)

    def _update_margin(self, load: ClusterLoad, observed: ClusterObservation, needed: int) -> None:
        """Raises the margin if the target was missed with enough workers, or lets it decay."""
        has_enough = needed <= len(observed.ready_workers(self._role))
        seen = observed.latencies.get(self._role, LatencyCounts())
        late = seen.num_late - (_excused_gaps(load, observed) if self._role == "decode" else 0)
        if has_enough and self._had_enough:
            count, past = self._recent.total * _DECAY + seen.total, self._recent.num_late * _DECAY
            self._recent = LatencyCounts(count, past + max(0, late))
        allowed = max(_MIN_LATE, queueing.ALLOWED_LATE_FRACTION * self._recent.total)
        if self._recent.num_late >= allowed:
            self._margin = min(_MAX_MARGIN, self._margin * _MARGIN_STEP)
            self._recent = LatencyCounts(self._recent.total)
        else:
            self._margin **= 0.5 ** (observed.seconds / (_MARGIN_HALF_LIFE_DELAYS * self._delay))
        self._had_enough = has_enough


def _excused_gaps(load: ClusterLoad, observed: ClusterObservation) -> float:
    """Returns how many of the observed gaps may have been late with any number of decode workers.

    Each request's first gap includes the KV transfer. A step with a prompt chunk is sized to end
    just inside the target, however small its batch is, so noise can make it late.
    """
    first, gaps = (observed.latencies.get(role, LatencyCounts()).total for role in POOL_ROLES)
    work = load.work_on_decode
    return first + gaps * (min(1, work.chunks / work.steps) if work.steps else 0)
