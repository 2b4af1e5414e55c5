"""Compares layouts of H100 workers under a load whose mix of prompts and answers shifts.

The router and the schedulers are the real ones. The step times are modeled, and not measured: they
follow from the shape of Llama-3.1-8B in bfloat16 and from the published rates of an H100 SXM.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import log
from random import Random
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from baton.engine.executor import Checksums, StagingExtent
from baton.engine.step_work import step_size
from baton.scheduler.plan import Plan, StepResult
from baton_common.settings import Role, WorkerSettings
from baton_common.step_cost import StepCost
from baton_proto.v1.worker_pb2 import Sampling
from baton_router.errors import RequestError
from baton_router.routing.interface import GenerationRequest
from baton_sim.clock import run_simulated
from baton_sim.cluster import FaultRates, SimCluster
from baton_sim.device import VOCAB_SIZE, CheckingDevice

T = TypeVar("T")

# Kernels are taken to reach 80% of the card's 3.35 TB/s, and 60% of its 989 TFLOP/s.
BYTES_PER_SECOND, FLOPS = 0.8 * 3.35e12, 0.6 * 989e12
LINK_BYTES_PER_SECOND = 0.8 * 400e9 / 8  # one 400 Gb/s adapter for each card
LAYERS, HIDDEN_SIZE, KV_BYTES_PER_TOKEN = 32, 4096, 131_072
LAYER_WEIGHTS, HEAD_WEIGHTS = 6.98e9, 0.525e9
POOL_TOKENS = 409_600  # 50 GiB
H100_STEP = StepCost(
    per_step=2 * (LAYER_WEIGHTS + HEAD_WEIGHTS) / BYTES_PER_SECOND,
    per_span=2 * HEAD_WEIGHTS / FLOPS,
    per_token=2 * LAYER_WEIGHTS / FLOPS,
    per_context_token=KV_BYTES_PER_TOKEN / BYTES_PER_SECOND,
    per_attention_pair=4 * LAYERS * HIDDEN_SIZE / FLOPS,
)
NOISE = 0.05


class H100Device(CheckingDevice):
    """A device whose steps and transfers only take an H100's time, and touch no KV."""

    _steps_end = _link_end = 0.0  # when the work that is queued so far ends

    def run(self, plan: Plan) -> asyncio.Future[StepResult]:
        seconds = H100_STEP.seconds(step_size(plan.spans))
        seconds *= self._random.uniform(1 - NOISE, 1 + NOISE)
        self._steps_end = max(self._steps_end, asyncio.get_running_loop().time()) + seconds
        num_samples = sum([span.samples_token for span in plan.spans])
        return _result_at(self._steps_end, StepResult([1] * num_samples, [None] * num_samples))

    def gather(self, extents: Sequence[StagingExtent]) -> asyncio.Future[Checksums]:
        """Takes the time that the real KV of these tokens needs on the link."""
        num_bytes = KV_BYTES_PER_TOKEN * sum(len(extent.row_range) for extent in extents)
        start = max(self._link_end, asyncio.get_running_loop().time())
        self._link_end = start + num_bytes / LINK_BYTES_PER_SECOND
        return _result_at(self._link_end, [[0] for _ in extents])

    def scatter(self, extents: Sequence[StagingExtent]) -> asyncio.Future[Checksums]:
        return _result_at(0, [[0] for _ in extents])


def _result_at(time: float, result: T) -> asyncio.Future[T]:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    loop.call_at(time, lambda: None if future.done() else future.set_result(result))
    return future


class RequestShape(NamedTuple):
    """The mean lengths of one kind of request."""

    prompt: int
    output: int

    def sample(self, random: Random) -> tuple[int, int]:
        """Draws a log-normal prompt length, and an output length within half of the mean."""
        prompt = random.lognormvariate(log(self.prompt) - PROMPT_SIGMA**2 / 2, PROMPT_SIGMA)
        output = random.randint(self.output // 2, self.output * 3 // 2)
        return min(round(prompt), 3 * self.prompt), output

    @property
    def work_seconds(self) -> float:
        """The time that a request of the mean lengths adds to steps."""
        context = self.prompt + self.output // 2
        decode = self.output * H100_STEP.span_seconds(context, context + 1)
        return H100_STEP.span_seconds(0, self.prompt) + decode


DOCUMENTS, CHATS = RequestShape(6000, 100), RequestShape(1500, 400)
PROMPT_SIGMA = 0.5
DOMINANT_SHARE = 0.9  # of a phase's work, which comes from requests of its own kind


@dataclass(frozen=True)
class MixedLoad:
    """Poisson arrivals of constant work, from documents, then chats, and then documents again."""

    num_workers: int = 64
    # The share of the workers' time that the requests add to steps. Reading the weights takes
    # 28% of a step of 20 ms, so this is all that unified workers could do within the gap target.
    utilization: float = 0.72
    phase_seconds: float = 6
    ttft_target: float = 1
    itl_target: float = 0.02
    seed: int = 0

    def arrivals(self) -> list[tuple[float, int, int]]:
        """Returns the time, the prompt length and the output length of each request."""
        return sorted(self._arrivals(Random(self.seed)))

    def _arrivals(self, random: Random) -> Iterator[tuple[float, int, int]]:
        for phase, dominant in enumerate((DOCUMENTS, CHATS, DOCUMENTS)):
            for kind in DOCUMENTS, CHATS:
                share = DOMINANT_SHARE if kind is dominant else 1 - DOMINANT_SHARE
                rate = share * self.utilization * self.num_workers / kind.work_seconds
                time, end = phase * self.phase_seconds, (phase + 1) * self.phase_seconds
                while (time := time + random.expovariate(rate)) < end:
                    yield time, *kind.sample(random)


class Layout(NamedTuple):
    """The number of prefill workers, and how they are used. With none, all workers are unified."""

    num_prefill: int = 0
    disaggregate: Literal["always", "auto"] = "always"


@dataclass
class LayoutResult:
    """The counts of one run. A request's gap is its mean, as in the goodput of `baton bench`."""

    num_requests: int
    num_missed: int = 0  # requests that missed either target, or were refused
    num_late_first_tokens: int = 0
    num_late_gaps: int = 0
    num_local_prefills: int = 0  # prompts that decode workers computed, with the takeovers
    num_takeovers: int = 0

    @property
    def share_in_targets(self) -> float:
        return 1 - self.num_missed / self.num_requests


def run_layout(load: MixedLoad, layout: Layout) -> LayoutResult:
    """Runs the load on the layout, until every request has ended."""
    return run_simulated(_run(load, layout))


async def _run(load: MixedLoad, layout: Layout) -> LayoutResult:
    random, arrivals, clock = Random(load.seed), load.arrivals(), asyncio.get_running_loop().time
    prompts = np.random.default_rng(load.seed)
    targets = {"ttft_target": load.ttft_target, "itl_target": load.itl_target}
    cluster = SimCluster(random, FaultRates(), disaggregate=layout.disaggregate, **targets)
    cluster.checks_matches, cluster.device_type = False, H100Device
    result = LayoutResult(len(arrivals))
    async with cluster:
        await asyncio.gather(*map(cluster.add_worker, _worker_settings(load, layout)))
        start, clients = clock(), []
        for time, prompt_len, output_len in arrivals:
            await asyncio.sleep(start + time - clock())
            tokens = prompts.integers(VOCAB_SIZE, size=prompt_len, dtype=np.int32)
            request = GenerationRequest(tokens, Sampling(), output_len)
            clients.append(cluster.spawn(_send(cluster, request, load, result)))
        await asyncio.gather(*clients)
        result.num_takeovers = cluster.worker_pool.takeovers.count
    return result


def _worker_settings(load: MixedLoad, layout: Layout) -> Iterator[WorkerSettings]:
    for index in range(load.num_workers):
        role: Role = "prefill" if index < layout.num_prefill else "decode"
        yield WorkerSettings(
            speculative_algorithm="none",
            model_path="simulated",
            role=role if layout.num_prefill else "unified",
            max_total_tokens=POOL_TOKENS,
            max_running_requests=256,
            page_size=64,
            chunked_prefill_size=8192,
            staging_size_mb=0.25,
            ttft_target=load.ttft_target,
            itl_target=load.itl_target,
        )


async def _send(
    cluster: SimCluster, request: GenerationRequest, load: MixedLoad, result: LayoutResult
) -> None:
    try:
        generation = cluster.worker_pool.start(request)
    except RequestError:
        result.num_missed += 1
        return
    await generation.wait()
    is_late = sum(generation.timings()[:2]) > load.ttft_target
    result.num_late_first_tokens += is_late
    result.num_missed += is_late
    # Waking for each token would double the cost of the simulation, and only the last one matters.
    while not (output := generation.take()) or not output.finish:
        await asyncio.sleep(1)
    is_slow = sum(generation.timings()[2:]) / (request.max_tokens - 1) > load.itl_target
    result.num_late_gaps += is_slow
    result.num_missed += is_slow and not is_late
    result.num_local_prefills += generation.stats.prefill_role == "decode"
