"""Shows on simulated time what cutting a prompt gains for its handoff between two GPUs.

The router, the schedulers and the transfer agents are the real ones, and measure their own costs.
The times of steps and copies are assumptions for Llama-3.1-8B on an H100, and not measurements.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import numpy as np

from baton.engine.stats import LatencyEstimator
from baton.engine.step_work import step_size
from baton.scheduler.plan import Plan, StepResult
from baton.transfer.agent import SMALL_TRANSFER_BYTES
from baton_common.settings import Role, WorkerSettings
from baton_common.step_cost import StepCost
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.routing.interface import GenerationRequest
from baton_sim.clock import run_simulated
from baton_sim.cluster import FaultRates, SimCluster
from baton_sim.device import VOCAB_SIZE, CheckingDevice
from baton_sim.network import SteadyLink
from baton_sim.scenario import check_no_leaks, expected_output
from benchmarks import shapes
from benchmarks.figures import Figure

# 16 GB of weights and 128 KiB of KV for each token are read at 2.7 TB/s. Matrix products run at
# 600 TFLOP/s, and attention at 500.
H100_STEPS = StepCost(6e-3, 2e-5, 2.5e-5, 5e-8, 1e-9)
_COPY_SECONDS = 0.0003  # to gather or scatter a buffer of 128 MiB
_DELAY_SECONDS = 0.0001
_SCALE = shapes.kv_of(shapes.LLAMA_8B).token_bytes // 8  # a simulated token has 8 bytes of KV
_WARM_UP_TOKENS = 20, 6000, 500, 3000, 100, 8000


@dataclass(frozen=True)
class SimulatedHandoff:
    """What happened to one prompt on an idle cluster. Times are from its arrival."""

    chunks: list[int]  # the tokens of each prefill step
    first_token_seconds: float
    second_token_seconds: float  # which the decode worker computes once it has the KV
    transfer_seconds: float


class _H100Device(CheckingDevice):
    chunks: list[int]

    def run(self, plan: Plan) -> asyncio.Future[StepResult]:
        seconds = H100_STEPS.seconds(step_size(plan.spans))
        self.chunks += [span.end - span.start for span in plan.spans]
        return self._steps.submit(seconds, lambda: self._step(plan, self._states.update(plan)))

    def _copy_seconds(self) -> float:
        return _COPY_SECONDS


def hand_off(tokens: int, gigabits: float, *, may_cut: bool) -> SimulatedHandoff:
    """Sends a prompt through workers that have already handed off a few others."""
    return run_simulated(_hand_off(tokens, gigabits, may_cut))


async def _hand_off(tokens: int, gigabits: float, may_cut: bool) -> SimulatedHandoff:
    random, clock = Random(0), asyncio.get_running_loop().time
    async with SimCluster(random, FaultRates(), disaggregate="always") as cluster:
        cluster.device_type, cluster.checks_matches = _H100Device, False
        cluster.fabric.link = SteadyLink(_DELAY_SECONDS, gigabits * 1e9 / 8 / _SCALE)
        workers = [await cluster.add_worker(_settings(role)) for role in ("prefill", "decode")]
        agent, chunks = workers[0].transfer_agent, list[int]()
        agent.serve_latency = LatencyEstimator(SMALL_TRANSFER_BYTES // _SCALE, clock)
        for worker, record in zip(workers, (chunks, []), strict=True):
            device = worker.transfer_agent.ranks[0].copier
            assert isinstance(device, _H100Device)
            device.chunks = record
        for index, length in enumerate([*_WARM_UP_TOKENS, tokens]):
            if not may_cut:  # it forgets the link's speed
                agent.serve_latency = LatencyEstimator(0, clock)
            prompt = np.array([index, *random.choices(range(VOCAB_SIZE), k=length - 1)], np.int32)
            request, began = GenerationRequest(prompt, Sampling(), max_tokens=2), clock()
            chunks.clear()
            generation = cluster.worker_pool.start(request)
            output = [(t, clock() - began) async for delta in generation for t in delta.tokens]
            generation.close()
            assert [token for token, _ in output] == expected_output(request)
        await check_no_leaks(cluster)
    assert generation.stats.transfer
    return SimulatedHandoff(chunks, output[0][1], output[1][1], generation.stats.transfer.seconds)


def _settings(role: Role) -> WorkerSettings:
    """Returns a GPU's defaults, with its staging memory scaled like the KV."""
    defaults = WorkerSettings(
        model_path="simulated", role=role, max_total_tokens=65_536, speculative_algorithm="none"
    )
    sizes = {
        "chunked_prefill_size": defaults.max_prefill_tokens(on_gpu=True),
        "staging_size_mb": defaults.staging_bytes(on_gpu=True) / _SCALE / 2**20,
    }
    return defaults.model_copy(update=sizes)


def compare(tokens: int) -> Iterator[Figure]:
    for gigabits in 400, 100, 25:
        for name, may_cut in ("uncut", False), ("cut", True):
            run = hand_off(tokens, gigabits, may_cut=may_cut)
            first, second = run.first_token_seconds * 1e3, run.second_token_seconds * 1e3
            detail = f"first token at {first:.0f} ms; transfer {run.transfer_seconds * 1e3:.0f} ms"
            title = f"Second token, simulated {gigabits} Gb/s, {name}"
            yield Figure(title, second, " ms", f"{detail}; chunks {run.chunks}")
