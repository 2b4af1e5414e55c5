"""Compares routing policies on questions about documents that no single prefill cache can hold.

`python -m baton_sim.document_qa WORKERS` prints each policy's hit rate, with peer pulls turned off.
"""

import asyncio
import sys
from random import Random

import numpy as np

from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.routing.interface import GenerationRequest
from baton_router.routing.policies import ROUTING_POLICIES
from baton_sim.clock import run_simulated
from baton_sim.cluster import FaultRates, SimCluster
from baton_sim.device import VOCAB_SIZE
from baton_sim.scenario import run_request

# Lengths in tokens. The documents nearly fill the KV pools of all prefill workers together.
POOL, PREAMBLE, DOCUMENT, QUESTION = 8192, 16, 1024, 16
DOCUMENTS_PER_WORKER, QUESTIONS_PER_DOCUMENT, CLIENTS_PER_WORKER = 7, 12, 2


def hit_rate(policy: str, workers: int, *, pulls: bool = False) -> float:
    """Returns the fraction of all prompt tokens that hit the cache, starting with cold caches."""
    return run_simulated(_run(policy, workers, pulls, Random(0)))


async def _run(policy: str, workers: int, pulls: bool, random: Random) -> float:
    def text(length: int) -> list[int]:
        return random.choices(range(VOCAB_SIZE), k=length)

    preamble = text(PREAMBLE)
    documents = [preamble + text(DOCUMENT) for _ in range(DOCUMENTS_PER_WORKER * workers)]
    prompts = [each + text(QUESTION) for each in documents * QUESTIONS_PER_DOCUMENT]
    unsent = iter(random.sample(prompts, len(prompts)))

    async def client() -> int:
        requests = (GenerationRequest(np.array(p, np.int32), Sampling(), 2) for p in unsent)
        return sum([(await run_request(cluster, request)).cached_tokens for request in requests])

    async with SimCluster(
        random,
        FaultRates(),
        router_policy=policy,
        disable_peer_pulls=not pulls,
        disaggregate="always",
    ) as cluster:
        cluster.checks_matches = False
        for role, count in ("prefill", workers), ("decode", max(1, workers // 4)):
            options = {"role": role, "max_total_tokens": POOL, "staging_size_mb": 0.1}
            options["speculative_algorithm"] = "none"
            for _ in range(count):
                await cluster.add_worker(WorkerSettings.model_validate(options | {"model": "-"}))
        cached = await asyncio.gather(*(client() for _ in range(CLIENTS_PER_WORKER * workers)))
    return sum(cached) / sum(map(len, prompts))


if __name__ == "__main__":
    for name in ROUTING_POLICIES:
        print(f"{name:<14}{hit_rate(name, int(sys.argv[1])):.1%}")
