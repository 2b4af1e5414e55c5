"""A fleet and its workers in this process: real models and UCX, without a cluster's start-up."""

import asyncio
import threading
from contextlib import AsyncExitStack
from random import Random

import numpy as np

from baton.worker.dp_group import DPGroup
from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.routing.interface import GenerationRequest
from baton_sim.cluster import FaultRates, SimCluster


class InProcess:
    """One worker for each of `roles`. `generate` answers as `SimCluster.generate` does."""

    def __init__(self, model, *, roles=("prefill", "decode"), prefill=(), decode=(), **settings):
        """`prefill` and `decode` have the settings of only that worker."""
        own = {"prefill": prefill, "decode": decode}
        self._by_role = {role: dict(own.get(role, ())) for role in roles}
        self._settings = {"model_path": str(model), "cluster_token": "secret", "device": "cpu"}
        self._settings |= settings
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._done = asyncio.Event()

    def __enter__(self):
        self._thread.start()
        ready = threading.Event()
        self._serving = asyncio.run_coroutine_threadsafe(self._serve(ready), self._loop)
        self._serving.add_done_callback(lambda _: ready.set())
        ready.wait()
        if self._serving.done():
            self.__exit__()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._done.set)
        try:
            self._serving.result(60)
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def generate(self, input_ids, max_new_tokens, **sampling):
        """`sampling` has fields of `Sampling`, which by default is greedy."""
        sampling = Sampling(**{"top_p": 1, "repetition_penalty": 1, "top_logprobs": 0} | sampling)
        job = GenerationRequest(np.array(input_ids, np.int32), sampling, max_new_tokens)
        return asyncio.run_coroutine_threadsafe(self._answer(job), self._loop).result(120)

    def settle(self):
        """Waits for the copies to the lower tiers."""
        asyncio.run_coroutine_threadsafe(self._written(), self._loop).result(120)

    async def _serve(self, ready):
        self._cluster = SimCluster(Random(0), FaultRates(), disaggregate="always")
        async with AsyncExitStack() as stack, self._cluster:
            for role, own in self._by_role.items():
                settings = WorkerSettings(role=role, **self._settings | own)
                group = await DPGroup.start(role, settings, stack, dial=self._cluster.dial)
                await self._cluster.join(group.core)
            ready.set()
            await self._done.wait()
            await self._written()

    async def _written(self):
        for node in self._cluster.workers.values():
            if node.tiers:
                await node.tiers.flush_writes()

    async def _answer(self, job):
        generation, tokens, logprobs = self._cluster.worker_pool.start(job), [], []
        async for progress in generation:
            tokens += progress.tokens
            logprobs += [[entry.logprob] for entry in progress.logprobs]
        stats = generation.stats
        fields = "tokens", "transport", "bytes"
        meta = {
            "output_token_logprobs": logprobs,
            "cached_tokens": stats.cached_tokens,
            "cached_tokens_details": stats.cached_by_tier,
            "kv_transfer": stats.transfer and {key: getattr(stats.transfer, key) for key in fields},
            "num_retractions": stats.num_preemptions,
        }
        meta["counters"] = stats.counters
        if "hisparse_hits" in stats.counters:
            meta["hisparse"] = {
                "hits": stats.counters["hisparse_hits"],
                "misses": stats.counters["hisparse_misses"],
            }
        return {"output_ids": tokens, "meta_info": meta}
