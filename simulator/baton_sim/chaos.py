"""A long simulation that kills, freezes, disconnects and drains workers, and loses no request.

To replay a failure: `python -m baton_sim.chaos SEED [REQUESTS]`.
"""

import asyncio
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from random import Random

import numpy as np

from baton.cache.spec import RecurrentSpec, SlidingWindowSpec
from baton_common.settings import Role, WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.errors import RequestError
from baton_router.routing.interface import GenerationRequest
from baton_sim.clock import run_simulated
from baton_sim.cluster import FaultRates, SimCluster
from baton_sim.device import FULL, VOCAB_SIZE, KVGroupKind
from baton_sim.grammar import maybe_add_grammar
from baton_sim.scenario import check_no_leaks, expected_output, random_tiers, run_request

ROLES: tuple[Role, ...] = "prefill", "prefill", "decode", "decode", "unified"
FAULTS = "kills", "freezes", "cut links", "silent links", "drains"
NUM_CLIENTS = 16
MEAN_FAULT_INTERVAL = 2  # the mean time between the faults of one worker


def simulate(seed: int, requests: int) -> Counter[str]:
    """Runs one seed and returns counts of its events. An `AssertionError` names a failing seed."""
    try:
        return run_simulated(_Run(Random(seed), requests).run())
    except Exception as error:
        raise AssertionError(f"the chaos simulation failed with seed {seed}") from error


class _Run:
    def __init__(self, random: Random, requests: int) -> None:
        self._random = random
        self._unsent = iter(range(requests))
        self._counts: Counter[str] = Counter()
        window, recurrent = KVGroupKind(SlidingWindowSpec(8)), KVGroupKind(RecurrentSpec())
        self._kinds = random.choice([[FULL], [FULL, window], [FULL, recurrent]])
        self._is_over = False

    async def run(self) -> Counter[str]:
        random = self._random
        disaggregate = random.choice(["always", "auto"])
        faults = FaultRates(stalled_read=0.002, cut_pull=0.01, flipped_bit=0.002, bad_storage=0.02)
        async with SimCluster(random, faults, disaggregate=disaggregate) as cluster:
            cluster.reconnects, cluster.checks_matches = True, False
            async with asyncio.TaskGroup() as workers:
                for role in random.sample(ROLES, len(ROLES)):
                    workers.create_task(self._run_worker(cluster, role))
                await asyncio.gather(*(self._client(cluster) for _ in range(NUM_CLIENTS)))
                self._is_over = True
            await asyncio.sleep(15)  # Wait until the workers have timed out their silent streams.
            await check_no_leaks(cluster)
            assert len(cluster.workers) == len(ROLES)
            self._counts["takeovers"] += cluster.worker_pool.takeovers.count
        return self._counts

    async def _run_worker(self, cluster: SimCluster, role: Role) -> None:
        """Runs a worker, injects faults into it, and replaces it whenever it is killed."""
        random = self._random
        settings = WorkerSettings(
            model_path="simulated",
            role=role,
            max_total_tokens=512,
            page_size=random.choice([4, 16]),
            staging_size_mb=0.01,
            **random_tiers(random),
        )
        worker = await cluster.add_worker(settings, kinds=self._kinds)
        while not await asyncio.sleep(random.expovariate(1 / MEAN_FAULT_INTERVAL), self._is_over):
            id, fault = worker.info.id, random.choice(FAULTS)
            self._counts[fault] += 1
            if fault == "cut links":
                cluster.links[id].cut()
            elif fault in ("freezes", "silent links"):
                gate = (cluster.gates if fault == "freezes" else cluster.link_gates)[id]
                gate.clear()
                await asyncio.sleep(random.choice([0.5, 3.1, 6, 12]))
                gate.set()
            else:
                if fault == "drains":
                    with suppress(TimeoutError):
                        await asyncio.wait_for(worker.drain(), random.choice([0.05, 10]))
                cluster.kill(id)
                await asyncio.sleep(random.uniform(0.2, 5))
                worker = await cluster.add_worker(settings, kinds=self._kinds)

    async def _client(self, cluster: SimCluster) -> None:
        """Sends a chat's turns. It waits for capacity, but never retries an accepted request."""
        random = self._random
        history: list[int] = []
        for _ in self._unsent:
            history = history if len(history) < 100 else history[: random.randint(0, 20)]
            history += random.choices(range(VOCAB_SIZE), k=random.randint(1, 30))
            sampling = Sampling(seed=random.randrange(4), stop_tokens=[0])
            max_tokens = random.choice([1, 2, 6, 12])
            request = GenerationRequest(np.array(history, np.int32), sampling, max_tokens)
            start = random.randrange(len(history)) if random.random() < 0.1 else 0
            request = maybe_add_grammar(replace(request, prompt_logprobs_start=start), random)
            await asyncio.sleep(random.expovariate(1 / 0.05))
            while not _has_capacity(cluster):
                await asyncio.sleep(1)
            trace = await run_request(cluster, request, samples=random.choice([1] * 19 + [3]))
            self._counts.update(completed=1, migrations=trace.num_failovers)
            history += expected_output(request)


def _has_capacity(cluster: SimCluster) -> bool:
    with suppress(RequestError):
        cluster.worker_pool.check_capacity()
        return True
    return False


if __name__ == "__main__":
    print(dict(simulate(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 2500)))
