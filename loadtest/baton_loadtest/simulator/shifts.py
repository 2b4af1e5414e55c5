"""A load that shifts from long prompts to long answers and back, on planned or fixed pools."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import count
from math import inf
from random import Random

import numpy as np

from baton.cluster.planner.loop import Loop
from baton.cluster.planner.models import LATE_SHARE
from baton.cluster.planner.policy import Rules
from baton.cluster.planner.reading import SIDES, Latencies, Side, Worker
from baton_loadtest.simulator.clock import VirtualLoop
from baton_loadtest.simulator.cluster import Cluster, Faults
from baton_loadtest.simulator.device import VOCABULARY
from baton_loadtest.simulator.elastic import Elastic
from baton_loadtest.simulator.timed import TimedDevice
from baton_proto.settings import PlanningSettings, WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.errors import RequestError
from baton_router.fleet.job import Job

Split = tuple[int, int]  # prefill and decode workers, of one GPU each

# The mean tokens of a prompt and of its answer. Each varies by half of that, either way.
READING, WRITING = (1000, 10), (60, 200)
MOST_SHARE = 0.95  # of the requests, that are of a phase's own kind


@dataclass(frozen=True)
class Shifts:
    """Three phases, with a gradual change between each two."""

    phase_seconds: float = 600
    change_seconds: float = 300
    start_seconds: float = 60  # of a worker
    drain_seconds: float = 30
    rate: float = 1.5  # of requests, which come at random
    ttft_target: float = 5
    itl_target: float = 0.2
    seed: int = 0

    def rules(self, max_gpus: int, interval: float) -> Rules:
        """With the defaults of `baton planner` for all else."""
        targets = {"ttft_target": self.ttft_target, "itl_target": self.itl_target}
        given = targets | {"max_gpus": max_gpus, "interval": interval}
        return Rules.of(PlanningSettings.model_validate(given), 1, 1)

    def jobs(self) -> list[tuple[float, Job]]:
        """With their times. No two prompts share a prefix of any length that matters."""
        random, phase, change = Random(self.seed), self.phase_seconds, self.change_seconds
        corners = np.cumsum([phase, change, phase, change, phase])
        shares = [MOST_SHARE, 1 - MOST_SHARE, 1 - MOST_SHARE, MOST_SHARE, MOST_SHARE]
        jobs, time = [], 0.0
        while (time := time + random.expovariate(self.rate)) < corners[-1]:
            kind = READING if random.random() < np.interp(time, corners, shares) else WRITING
            prompt, answer = (random.randint(mean // 2, mean * 3 // 2) for mean in kind)
            tokens = np.frombuffer(random.randbytes(prompt), np.uint8) % VOCABULARY
            jobs.append((time, Job(tokens.astype(np.int32), Sampling(), answer)))
        return jobs


@dataclass(frozen=True)
class Outcome:
    late: Mapping[Side, float]  # the shares of first tokens, and of later ones
    p90: Mapping[Side, float]
    gpu_hours: float
    most_gpus: int
    resizes: list[tuple[float, Side, int]]
    migrations: int

    @property
    def meets_targets(self) -> bool:
        return max(self.late.values()) <= LATE_SHARE


def play(shifts: Shifts, split: Split, rules: Rules | None = None) -> Outcome:
    """With `rules`, the planner takes over from `split`. A fixed run ends once it has failed."""

    async def run() -> Outcome:
        return await _Run(shifts).play(split, rules)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(run())


def best_split(
    shifts: Shifts, guess: Split, on_run: Callable[[Split, Outcome], None] = lambda *_: None
) -> tuple[Split, Outcome]:
    """One that meets the targets, while every split of one GPU fewer has been seen to miss them."""

    @cache
    def outcome(split: Split) -> Outcome:
        on_run(split, result := play(shifts, split))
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
    """The clients, and what they see. It is also where the planner reads."""

    def __init__(self, shifts: Shifts) -> None:
        self._shifts, self._jobs = shifts, shifts.jobs()
        self._cluster = Cluster(Random(shifts.seed), Faults())
        self._cluster.checks_matches, self._cluster.device_type = False, TimedDevice
        self._clock = asyncio.get_running_loop().time
        self._targets = dict(zip(SIDES, (shifts.ttft_target, shifts.itl_target), strict=True))
        gaps = sum(job.max_tokens - 1 for _, job in self._jobs)
        self._totals = dict(zip(SIDES, (len(self._jobs), gaps), strict=True))
        self._waits: dict[Side, list[float]] = {side: [] for side in SIDES}
        self._late, self._unread = dict.fromkeys(SIDES, 0), dict.fromkeys(SIDES, 0)
        self._migrations = 0

    async def play(self, split: Split, rules: Rules | None) -> Outcome:
        settings = WorkerSettings(
            model_path="simulated",
            role="decode",
            max_total_tokens=32_768,
            page_size=64,
            chunked_prefill_size=1024,
            staging_size_mb=0.25,
            drain_timeout=self._shifts.drain_seconds,
        )
        async with self._cluster as cluster:
            platform = Elastic(cluster, settings, self._shifts.start_seconds)
            await platform.open(dict(zip(SIDES, split, strict=True)))
            if rules:
                cluster.spawn(Loop(rules, self, platform).run())
            clients = []
            for time, job in self._jobs:
                await asyncio.sleep(time - self._clock())
                if not rules and max(self._late_shares().values()) > LATE_SHARE:
                    break
                clients.append(cluster.spawn(self._ask(job)))
            else:
                await asyncio.gather(*clients)
            p90 = {
                side: sorted(w)[int(len(w) * (1 - LATE_SHARE))] for side, w in self._waits.items()
            }
            hours = platform.gpu_seconds / 3600
            return Outcome(
                self._late_shares(),
                p90,
                hours,
                platform.most_gpus,
                platform.resizes,
                self._migrations,
            )

    async def read(self) -> tuple[list[Worker], dict[Side, Latencies]]:
        latencies = {}
        for side, waits in self._waits.items():
            new, self._unread[side] = waits[self._unread[side] :], len(waits)
            latencies[side] = Latencies(len(new), sum(wait > self._targets[side] for wait in new))
        return list(map(Worker.of, self._cluster.fleet.describe())), latencies

    async def _ask(self, job: Job) -> None:
        last, tokens = self._clock(), 0
        try:
            generation = self._cluster.fleet.start(job)
        except RequestError:
            self._record("prefill", inf)
            return
        async for progress in generation:
            now = self._clock()
            for _ in progress.tokens:
                self._record("decode" if tokens else "prefill", now - last)
                last, tokens = now, tokens + 1
        assert tokens == job.max_tokens
        self._migrations += generation.trace.migrations

    def _record(self, side: Side, wait: float) -> None:
        self._waits[side].append(wait)
        self._late[side] += wait > self._targets[side]

    def _late_shares(self) -> dict[Side, float]:
        """Of the whole run, so they only grow."""
        return {side: self._late[side] / self._totals[side] for side in SIDES}
