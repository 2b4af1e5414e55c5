"""A real engine beside another worker's prompts, on simulated time."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager

import numpy as np
import pytest

from baton.cache.manager import KVCacheManager
from baton.engine.dp_sync import DPStepSync
from baton.engine.loop import Engine
from baton.engine.pacing import POLL_SECONDS, DecodePacer
from baton.engine.stats import EngineStats
from baton.scheduler.events import FirstTokenArrived, PullFinished, RequestArrived
from baton.scheduler.plan import StepResult
from baton.scheduler.request import Request
from baton.scheduler.scheduler import Scheduler
from baton_proto.v1.worker_pb2 import Peer, Submit, TransferStats
from baton_sim.device import make_kv_group
from tests.support.simulation import random_tokens, settings, simulated

TARGET, STEP, TOKEN = 0.1, 0.005, 0.0005


class Worker:
    """An engine with its executor and its device, whose steps take longer while it is claimed."""

    def __init__(self, slowdown, dp_sync):
        self.clock = asyncio.get_running_loop().time
        self.is_claimed, self.own_claim_end = False, 0
        self.token_times = defaultdict(list)
        self._slowdown, self._busy_until = slowdown, 0
        targets = settings(itl_target=TARGET)
        cache = KVCacheManager([make_kv_group("kv", 16)], 16384)
        scheduler = Scheduler(cache, targets, 512, expects_streams=True)
        pacer = DecodePacer(scheduler, self, targets, self.clock)
        stats = EngineStats(self.clock)
        self.engine = Engine(scheduler, self, stats=stats, dp_sync=dp_sync, pacer=pacer)

    def claim(self, seconds):
        self.own_claim_end = self.clock() + seconds

    def is_claimed_by_others(self):
        return self.is_claimed

    def run(self, plan):
        seconds = (STEP + TOKEN * plan.num_tokens) * (self._slowdown if self.is_claimed else 1)
        self._busy_until = max(self._busy_until, self.clock()) + seconds
        count = sum(span.samples_token for span in plan.spans)
        result = StepResult([1] * count, [None] * count, shared_values=[plan.shared_values] * 2)
        return asyncio.ensure_future(asyncio.sleep(self._busy_until - self.clock(), result))

    def receive(self, actions):
        for output in actions.reports[0].outputs:
            self.token_times[output.attempt_id] += [self.clock()] * len(output.tokens)

    def submit(self, id, length=4, max_tokens=2000, **fields):
        tokens = np.array(random_tokens(length, sum(id.encode())), "<i4").tobytes()
        submit = Submit(tokens=tokens, max_tokens=max_tokens, **fields)
        self.engine.handle(RequestArrived(Request.from_submit(id, 0, submit)))

    async def gaps(self, seconds):
        """Returns the gaps of the first stream that end within the next `seconds`."""
        times = self.token_times["stream"]
        first = len(times) - 1
        await asyncio.sleep(seconds)
        return np.diff(times[first:])


@asynccontextmanager
async def streaming_worker(slowdown=2, dp_sync=None):
    worker = Worker(slowdown, dp_sync)
    loop = asyncio.create_task(worker.engine.run(worker.receive))
    worker.submit("stream")
    await asyncio.sleep(0.1)
    yield worker
    assert loop.cancel()


@pytest.mark.parametrize("slowdown", [1, 2, 8])
@simulated
async def test_streams_slow_down_to_the_gap_target_only_beside_other_prompts(slowdown):
    async with streaming_worker(slowdown) as worker:
        assert await worker.gaps(0.2) == pytest.approx(STEP + TOKEN)

        worker.is_claimed = True
        gaps = await worker.gaps(2)
        assert gaps.max() < TARGET
        assert np.median(gaps) > 0.65 * TARGET

        worker.is_claimed = False
        await asyncio.sleep(POLL_SECONDS + (slowdown + 1) * (STEP + TOKEN))
        assert await worker.gaps(0.2) == pytest.approx(STEP + TOKEN)


@simulated
async def test_a_worker_that_barely_keeps_its_target_does_not_wait():
    async with streaming_worker(slowdown=15) as worker:
        worker.is_claimed = True
        await asyncio.sleep(0.2)
        assert await worker.gaps(1) == pytest.approx(15 * (STEP + TOKEN))


@simulated
async def test_the_wait_is_not_counted_as_the_cost_of_a_step():
    async with streaming_worker(slowdown=1) as worker:
        worker.is_claimed = True
        await asyncio.sleep(30)
        cost = worker.engine.stats.step_cost.cost
        assert cost.decode_seconds(1, 300) == pytest.approx(STEP + TOKEN, rel=0.1)


@simulated
async def test_a_worker_claims_the_device_for_its_own_prompt_and_does_not_delay_it():
    async with streaming_worker(slowdown=1) as worker:
        worker.is_claimed = True
        await asyncio.sleep(0.5)
        assert worker.own_claim_end <= worker.clock()

        start, steps = worker.clock(), worker.engine.stats.num_steps
        worker.submit("prompt", length=1000, max_tokens=1)
        await asyncio.sleep(0.3)
        assert worker.clock() < worker.own_claim_end <= worker.clock() + settings().ttft_target
        await worker.engine.wait_until(lambda: worker.token_times["prompt"])
        steps = worker.engine.stats.num_steps - steps
        assert worker.clock() - start < 1000 * TOKEN + steps * (STEP + TOKEN) + 1e-6
        assert worker.own_claim_end <= worker.clock()


@simulated
async def test_chunks_shrink_before_the_first_step_beside_other_prompts_is_measured():
    async with streaming_worker() as worker:
        worker.submit("alone", length=6000, max_tokens=1)
        await worker.engine.wait_until(lambda: worker.token_times["alone"])
        worker.is_claimed = True
        worker.submit("beside", length=4000, max_tokens=1)
        gaps = await worker.gaps(3)
        assert gaps.max() < 1.05 * TARGET
        assert np.median(gaps) > 0.8 * TARGET


@simulated
async def test_a_handed_off_stream_does_not_wait_for_a_chunk_that_has_yet_to_start():
    async with streaming_worker() as worker:
        worker.submit("handed", length=64, prefill_peer=Peer(id="prefill"))
        worker.submit("prompt", length=4000, max_tokens=1)
        await asyncio.sleep(1)
        worker.engine.handle(FirstTokenArrived("handed", [1]))
        worker.engine.handle(PullFinished("handed", TransferStats(tokens=64)))
        steps = worker.engine.stats.num_steps
        await worker.engine.wait_until(lambda: worker.token_times["handed"])
        assert worker.engine.stats.num_steps == steps + 2  # the one in flight, and its own


@pytest.mark.parametrize("phase", np.arange(0, TARGET, 0.02))
@simulated
async def test_the_gap_after_a_handoff_counts_from_the_first_token(phase):
    async with streaming_worker() as worker:
        worker.is_claimed = True
        worker.submit("handed", length=64, prefill_peer=Peer(id="prefill"))
        await asyncio.sleep(0.5 + phase)
        first_token_time = worker.clock()
        worker.engine.handle(FirstTokenArrived("handed", [1]))
        await asyncio.sleep(TARGET / 2)
        worker.engine.handle(PullFinished("handed", TransferStats(tokens=64)))
        await asyncio.sleep(0.3)
        assert worker.token_times["handed"][0] - first_token_time < TARGET
        assert np.median(await worker.gaps(0.5)) > 0.65 * TARGET


@simulated
async def test_a_dp_group_does_not_keep_waiting_once_another_needs_its_experts():
    announced = []
    async with streaming_worker(dp_sync=DPStepSync(0, announced.append)) as worker:
        worker.is_claimed = True
        await asyncio.sleep(0.5)
        worker.engine.observe_dp_steps(announced[-1] + 50)
        assert (await worker.gaps(0.3))[1:] == pytest.approx(2 * (STEP + TOKEN))
