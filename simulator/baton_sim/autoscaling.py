"""Simulates the planner under a load that shifts from long prompts to long outputs and back.

The same load can run on pools of fixed sizes, to compare the GPU-hours that each needs.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from math import inf
from random import Random

import numpy as np

from baton.cluster.planner.loop import PlannerLoop
from baton.cluster.planner.observation import (
    POOL_ROLES,
    LatencyCounts,
    ObservedWorker,
    PoolResize,
    PoolRole,
    PoolStatus,
)
from baton.cluster.planner.policy import PlannerConfig
from baton.cluster.planner.queueing import ALLOWED_LATE_FRACTION
from baton.scheduler.plan import Drafts, Plan, StepResult
from baton_common.settings import AutoscalingSettings, WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.errors import RequestError
from baton_router.routing.interface import GenerationRequest
from baton_sim.clock import run_simulated
from baton_sim.cluster import FaultRates, SimCluster
from baton_sim.device import VOCAB_SIZE, CheckingDevice

# A step reads the weights, computes each token, and reads each request's context.
STEP_SECONDS, TOKEN_SECONDS, CONTEXT_SECONDS = 0.12, 0.002, 0.00002
NOISE = 0.1
DRAFT_PASS_SHARE = 0.05  # the time of a draft model's pass, as a share of `STEP_SECONDS`
DRAFT_ACCEPTANCE = 0.8  # the chance of a draft, if the one before it was accepted


class TimedDevice(CheckingDevice):
    """A device for long runs. Its steps only take time, and neither write nor check KV."""

    def run(self, plan: Plan) -> asyncio.Future[StepResult]:
        context = sum([span.end for span in plan.spans])
        seconds = STEP_SECONDS + plan.num_tokens * TOKEN_SECONDS + context * CONTEXT_SECONDS
        chains = [_chain_length(span.drafts) for span in plan.spans if span.drafts]
        counts = [(length, self._count_accepted(length)) for length in chains]
        num_samples = sum([span.samples_token for span in plan.spans]) + sum(n for _, n in counts)
        num_passes = max(chains, default=0)
        result = StepResult(
            [1] * num_samples,
            [None] * num_samples,
            draft_counts=counts,
            num_draft_passes=num_passes,
            draft_seconds=num_passes * DRAFT_PASS_SHARE * STEP_SECONDS,
        )
        seconds += sum(chains) * TOKEN_SECONDS
        noise = self._random.uniform(1 - NOISE, 1 + NOISE)
        return self._steps.submit(seconds * noise + result.draft_seconds, lambda: result)

    def _count_accepted(self, length: int) -> int:
        return next((n for n in range(length) if self._random.random() > DRAFT_ACCEPTANCE), length)


def _chain_length(drafts: Drafts) -> int:
    """Like a real draft model, it stops once a further draft is too unlikely."""
    depths = range(2, drafts.max_tokens + 1)
    return 1 + sum([DRAFT_ACCEPTANCE**depth >= drafts.min_chance for depth in depths])


@dataclass(eq=False)
class _Allocation:
    """One GPU's allocation, from when a worker is requested until that worker has exited."""

    role: PoolRole
    start_time: float
    worker: str = ""  # the worker's id, once it is ready
    end_time: float | None = None
    released: asyncio.Event = field(default_factory=asyncio.Event)


class SimPlatform:
    """The planner's `ScalingPlatform`, on which workers take time to start and to drain."""

    def __init__(self, cluster: SimCluster, settings: WorkerSettings, start_seconds: float) -> None:
        self.resizes: list[tuple[float, PoolRole, int]] = []
        self.peak_gpus = 0
        self._cluster, self._settings, self._start_seconds = cluster, settings, start_seconds
        self._clock = asyncio.get_running_loop().time
        self._allocations: list[_Allocation] = []

    async def open(self, sizes: Mapping[PoolRole, int]) -> None:
        """Starts the initial workers, without the start-up delay."""
        for role, size in sizes.items():
            for _ in range(size):
                self._add(role, 0)
        while not all(allocation.worker for allocation in self._allocations):
            await asyncio.sleep(0.01)

    @property
    def gpu_seconds(self) -> float:
        return sum((gpu.end_time or self._clock()) - gpu.start_time for gpu in self._allocations)

    async def pools(self) -> dict[PoolRole, PoolStatus]:
        return {
            role: PoolStatus(len(self._active(role, False)), len(self._active(role, True)))
            for role in POOL_ROLES
        }

    async def resize(self, resize: PoolResize) -> None:
        self.resizes.append((self._clock(), resize.role, resize.size))
        to_drain = {"", *(worker.id for worker in resize.workers_to_drain)}
        allocations = sorted(self._active(resize.role, False), key=lambda a: a.worker in to_drain)
        for allocation in allocations[resize.size :]:
            allocation.released.set()
        for _ in range(len(allocations), resize.size):
            self._add(resize.role, self._start_seconds)

    def _active(self, role: PoolRole, is_leaving: bool) -> list[_Allocation]:
        active = (a for a in self._allocations if a.role == role and a.end_time is None)
        return [allocation for allocation in active if allocation.released.is_set() == is_leaving]

    def _add(self, role: PoolRole, start_seconds: float) -> None:
        self._allocations.append(allocation := _Allocation(role, self._clock()))
        self.peak_gpus = max(self.peak_gpus, sum(a.end_time is None for a in self._allocations))
        self._cluster.spawn(self._run_worker(allocation, start_seconds))

    async def _run_worker(self, allocation: _Allocation, start_seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(allocation.released.wait(), start_seconds)
        if not allocation.released.is_set():
            settings = self._settings.model_copy(update={"role": allocation.role})
            worker = await self._cluster.add_worker(settings)
            allocation.worker = worker.info.id
            await allocation.released.wait()
            with suppress(TimeoutError):
                await asyncio.wait_for(worker.drain(), settings.drain_timeout)
            self._cluster.kill(allocation.worker)
        allocation.end_time = self._clock()


Split = tuple[int, int]  # the numbers of prefill and of decode workers, with one GPU each

# The mean prompt and output lengths of the two kinds of request. Each varies by up to half.
PREFILL_HEAVY, DECODE_HEAVY = (1000, 10), (60, 200)
DOMINANT_FRACTION = 0.95  # the fraction of a phase's requests that are of its own kind


@dataclass(frozen=True)
class ShiftingLoad:
    """A load that is prefill-heavy, then decode-heavy, then prefill-heavy again."""

    phase_seconds: float = 600
    change_seconds: float = 300
    start_seconds: float = 60  # for a new worker to become ready
    drain_seconds: float = 30
    rate: float = 1.5  # requests per second, with Poisson arrivals
    ttft_target: float = 5
    itl_target: float = 0.2
    seed: int = 0
    has_drafter: bool = False  # whether the workers have a draft model

    def planner_config(self, max_gpus: int, interval: float) -> PlannerConfig:
        """Returns a planner config with this load's targets, and otherwise the defaults."""
        targets = {"ttft_target": self.ttft_target, "itl_target": self.itl_target}
        given = targets | {"max_gpus": max_gpus, "interval": interval}
        return PlannerConfig.from_settings(AutoscalingSettings.model_validate(given), 1, 1)

    def requests(self) -> list[tuple[float, GenerationRequest]]:
        """Returns the requests with their arrival times. Their prompts share no useful prefix."""
        random, phase, change = Random(self.seed), self.phase_seconds, self.change_seconds
        corners = np.cumsum([phase, change, phase, change, phase])
        high, low = DOMINANT_FRACTION, 1 - DOMINANT_FRACTION
        fractions = [high, low, low, high, high]  # of prefill-heavy requests, at each corner
        requests, time = [], 0.0
        while (time := time + random.expovariate(self.rate)) < corners[-1]:
            is_prefill_heavy = random.random() < np.interp(time, corners, fractions)
            kind = PREFILL_HEAVY if is_prefill_heavy else DECODE_HEAVY
            prompt, output = (random.randint(mean // 2, mean * 3 // 2) for mean in kind)
            tokens = np.frombuffer(random.randbytes(prompt), np.uint8) % VOCAB_SIZE
            requests.append((time, GenerationRequest(tokens.astype(np.int32), Sampling(), output)))
        return requests


@dataclass(frozen=True)
class AutoscalingResult:
    """The latencies and GPU use of one run. "prefill" keys are for TTFT, and "decode" for ITL."""

    late: Mapping[PoolRole, float]  # the fraction of tokens that missed the target
    p90: Mapping[PoolRole, float]
    gpu_hours: float
    peak_gpus: int
    resizes: list[tuple[float, PoolRole, int]]
    migrations: int  # of requests that had had a token

    @property
    def meets_targets(self) -> bool:
        return max(self.late.values()) <= ALLOWED_LATE_FRACTION


def run_load(
    load: ShiftingLoad, split: Split, config: PlannerConfig | None = None
) -> AutoscalingResult:
    """Runs the load, starting with the pool sizes in `split`.

    With a `config`, the planner resizes the pools. Without one they stay fixed, and the run ends as
    soon as it has missed its targets.
    """

    async def run() -> AutoscalingResult:
        return await _Run(load).run(split, config)

    return run_simulated(run())


def best_split(
    load: ShiftingLoad,
    guess: Split,
    on_run: Callable[[Split, AutoscalingResult], None] = lambda *_: None,
) -> tuple[Split, AutoscalingResult]:
    """Returns a fixed split that meets the targets, such that no split with one GPU fewer does."""

    @cache
    def outcome(split: Split) -> AutoscalingResult:
        on_run(split, result := run_load(load, split))
        return result

    larger = ((guess[0] + more, guess[1] + more) for more in count())
    best = next(split for split in larger if outcome(split).meets_targets)
    while True:
        gpus, prefill = sum(best) - 1, best[0]
        nearest_first = sorted((abs(n + 0.5 - prefill), (n, gpus - n)) for n in range(1, gpus))
        fewer = next((split for _, split in nearest_first if outcome(split).meets_targets), None)
        if not fewer:
            return best, outcome(best)
        best = fewer


class _Run:
    """Sends the load's requests and records their latencies, as the planner's `MetricsSource`."""

    def __init__(self, load: ShiftingLoad) -> None:
        self._load, self._requests = load, load.requests()
        self._cluster = SimCluster(
            Random(load.seed),
            FaultRates(),
            ttft_target=load.ttft_target,
            itl_target=load.itl_target,
        )
        self._cluster.checks_matches, self._cluster.device_type = False, TimedDevice
        self._clock = asyncio.get_running_loop().time
        self._targets = dict(zip(POOL_ROLES, (load.ttft_target, load.itl_target), strict=True))
        gaps = sum(request.max_tokens - 1 for _, request in self._requests)
        self._totals = dict(zip(POOL_ROLES, (len(self._requests), gaps), strict=True))
        self._latencies: dict[PoolRole, list[float]] = {role: [] for role in POOL_ROLES}
        self._late, self._num_reported = dict.fromkeys(POOL_ROLES, 0), dict.fromkeys(POOL_ROLES, 0)
        self._migrations = 0

    async def run(self, split: Split, config: PlannerConfig | None) -> AutoscalingResult:
        settings = WorkerSettings(
            model_path="simulated",
            role="decode",
            max_total_tokens=32_768,
            page_size=64,
            chunked_prefill_size=1024,
            staging_size_mb=0.25,
            drain_timeout=self._load.drain_seconds,
            speculative_algorithm="NEXTN" if self._load.has_drafter else "none",
            ttft_target=self._load.ttft_target,
            itl_target=self._load.itl_target,
        )
        async with self._cluster as cluster:
            platform = SimPlatform(cluster, settings, self._load.start_seconds)
            await platform.open(dict(zip(POOL_ROLES, split, strict=True)))
            if config:
                cluster.spawn(PlannerLoop(config, self, platform).run())
            clients = []
            for time, request in self._requests:
                await asyncio.sleep(time - self._clock())
                if not config and max(self._late_fractions().values()) > ALLOWED_LATE_FRACTION:
                    break
                clients.append(cluster.spawn(self._send(request)))
            else:
                await asyncio.gather(*clients)
            quantile = 1 - ALLOWED_LATE_FRACTION
            p90 = {role: sorted(w)[int(len(w) * quantile)] for role, w in self._latencies.items()}
            hours = platform.gpu_seconds / 3600
            return AutoscalingResult(
                self._late_fractions(),
                p90,
                hours,
                platform.peak_gpus,
                platform.resizes,
                self._migrations,
            )

    async def read(self) -> tuple[list[ObservedWorker], dict[PoolRole, LatencyCounts]]:
        latencies = {}
        for role, observed in self._latencies.items():
            new, self._num_reported[role] = observed[self._num_reported[role] :], len(observed)
            num_late = sum(latency > self._targets[role] for latency in new)
            latencies[role] = LatencyCounts(len(new), num_late)
        return list(map(ObservedWorker.from_json, self._cluster.worker_pool.describe())), latencies

    async def _send(self, request: GenerationRequest) -> None:
        last, tokens = self._clock(), 0
        try:
            generation = self._cluster.worker_pool.start(request)
        except RequestError:
            self._record("prefill", inf)
            return
        async for output in generation:
            now = self._clock()
            if not tokens:
                # A prompt that is queued for prefill moves if its decode worker drains meanwhile.
                self._migrations -= generation.stats.num_failovers
            for _ in output.tokens:  # The tokens of one step share its gap, as in the router.
                if tokens:
                    self._record("decode", (now - last) / len(output.tokens))
                else:
                    self._record("prefill", now - last)
                    last = now
                tokens += 1
            last = now
        assert tokens == request.max_tokens
        self._migrations += generation.stats.num_failovers

    def _record(self, role: PoolRole, latency: float) -> None:
        self._latencies[role].append(latency)
        self._late[role] += latency > self._targets[role]

    def _late_fractions(self) -> dict[PoolRole, float]:
        """Returns the late tokens so far, as fractions of all the tokens in the whole run."""
        return {role: self._late[role] / self._totals[role] for role in POOL_ROLES}
