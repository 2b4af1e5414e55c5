"""Real engines of DP groups that share their experts, on simulated time."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial
from itertools import count, pairwise

import numpy as np
import pytest

from baton.cache.manager import KVCacheManager
from baton.engine.dp_sync import DPStepSync, with_real_drafts
from baton.engine.loop import Engine
from baton.engine.stats import EngineStats
from baton.scheduler.events import RequestArrived
from baton.scheduler.plan import Drafts, Plan, Span, StepResult
from baton.scheduler.request import Request
from baton.scheduler.scheduler import Scheduler
from baton_proto.v1.worker_pb2 import Submit
from baton_sim.device import make_kv_group
from tests.support.simulation import random_tokens, settings, simulated

PER_STEP, PER_TOKEN, PER_EXPERT_TOKEN = 0.01, 0.0008, 0.0002
ITL_TARGET, MAX_CHUNK = 0.05, 256


class Worker:
    """A step waits for all groups, for the largest batch's attention, and for all their tokens."""

    def __init__(self, dp_size):
        self.clock = asyncio.get_running_loop().time
        self.steps = []  # the tokens of each group
        self.token_times = defaultdict(list)
        self._plans = [asyncio.Queue() for _ in range(dp_size)]
        self._ids = count()
        self.engines = [self._build_engine(rank) for rank in range(dp_size)]

    def add(self, rank, prompt_length, max_tokens):
        id = next(self._ids)
        prompt = np.array(random_tokens(prompt_length, id), "<i4").tobytes()
        request = Request.from_submit(str(id), 0, Submit(tokens=prompt, max_tokens=max_tokens))
        self.engines[rank].handle(RequestArrived(request))
        return self.token_times[str(id)]

    async def finish(self):
        for engine in self.engines:
            await engine.wait_until(lambda engine=engine: not engine.scheduler.requests)

    def record(self, actions):
        for output in actions.reports[0].outputs:
            self.token_times[output.attempt_id] += [self.clock()] * len(output.tokens)

    async def run_steps(self):
        while True:
            waiting = [await queue.get() for queue in self._plans]
            self.steps.append(sizes := [plan.num_tokens for plan, _ in waiting])
            await asyncio.sleep(PER_STEP + PER_TOKEN * max(sizes) + PER_EXPERT_TOKEN * sum(sizes))
            shared = [plan.shared_values for plan, _ in waiting]
            for plan, result in waiting:
                n = sum(span.samples_token for span in plan.spans)
                result.set_result(StepResult([1] * n, [None] * n, shared_values=shared))

    def _build_engine(self, rank):
        queue = self._plans[rank]

        class Executor:
            def run(self, plan):
                queue.put_nowait((plan, result := asyncio.Future()))
                return result

        def announce(num_steps):
            for engine in self.engines:
                engine.observe_dp_steps(num_steps)

        cache = KVCacheManager([make_kv_group("kv", 16)], 16_384)
        scheduler = Scheduler(cache, settings(ttft_target=2, itl_target=ITL_TARGET), MAX_CHUNK)
        stats = EngineStats(self.clock)
        return Engine(scheduler, Executor(), stats=stats, dp_sync=DPStepSync(rank, announce))


@asynccontextmanager
async def warm_worker(dp_size=2):
    """Yields a worker whose group 0 has computed a prompt and an output."""
    worker = Worker(dp_size)
    jobs = [worker.run_steps, *(partial(each.run, worker.record) for each in worker.engines)]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job()) for job in jobs]
        worker.add(0, 600, 8)
        await worker.finish()
        worker.steps.clear()
        yield worker
        for task in tasks:
            task.cancel()


def longest_gap(times):
    return max(later - earlier for earlier, later in pairwise(times))


@pytest.mark.parametrize("num_streams", [1, 20])
@simulated
async def test_a_group_without_streams_keeps_the_gap_target_of_another(num_streams):
    async with warm_worker() as worker:
        streams = [worker.add(0, 2, 100) for _ in range(num_streams)]
        await asyncio.sleep(0.3)
        prompt = worker.add(1, 1000, 1)
        await worker.finish()
        assert prompt[0] < streams[0][-1]
        assert 0.7 * ITL_TARGET < max(map(longest_gap, streams)) < 1.1 * ITL_TARGET


@simulated
async def test_a_streams_first_gap_is_kept_and_chunks_are_large_before_and_after_it():
    async with warm_worker() as worker:
        worker.add(1, 4000, 1)
        await asyncio.sleep(0.6)
        stream = worker.add(0, 5, 10)
        await worker.finish()
        assert longest_gap(stream) < 1.1 * ITL_TARGET
        chunks = [sizes[1] for sizes in worker.steps]
        assert chunks[0] == chunks[-2] == MAX_CHUNK


@simulated
async def test_groups_that_all_have_prompts_learn_what_the_experts_add():
    async with warm_worker(4) as worker:
        stream = worker.add(0, 2, 60)
        await asyncio.sleep(0.1)
        for rank in range(4):
            worker.add(rank, 2000, 1)
        await worker.finish()
        assert 0.7 * ITL_TARGET < longest_gap(stream[20:]) < 1.1 * ITL_TARGET


@simulated
async def test_waiting_for_another_groups_chunks_does_not_distort_a_cost_model():
    async with warm_worker() as worker:
        worker.add(0, 2, 50)
        worker.add(1, 3000, 1)
        await worker.finish()
        costs = [engine.stats.step_cost.reported_cost() for engine in worker.engines]
        for cost in costs:
            assert cost.decode_seconds(1, 30) == pytest.approx(0.011, rel=0.1)
            assert cost.span_seconds(0, 200) == pytest.approx(0.2, rel=0.1)


@simulated
async def test_idle_groups_take_no_steps():
    async with warm_worker() as worker:
        await asyncio.sleep(60)
        assert not worker.steps


def joint_step(*groups):
    """Takes each group's streams, whether it wants drafts, and its real drafts and their seconds.

    Returns each group's `DPStepSync` after the step, and what the last one has measured.
    """
    syncs, shared = [DPStepSync(rank, lambda _: None) for rank in range(len(groups))], []
    for sync, (num_streams, wants_drafts, *real) in zip(syncs, groups, strict=True):
        drafts = Drafts(8) if real else None
        spans = [Span(i, 99, 100, False, True, (), drafts=drafts) for i in range(num_streams)]
        plan = Plan(spans=spans, has_drafts=bool(real))
        plan = sync.start_step(plan, has_streams=True, wants_drafts=wants_drafts)
        shared.append((with_real_drafts(plan, *real) if real else plan).shared_values)
    measured = [sync.finish_step(StepResult((), (), shared_values=shared)) for sync in syncs]
    return syncs, measured[-1]


def test_the_joint_step_has_the_drafts_that_were_verified_and_the_longest_draft_time():
    _, (work, seconds) = joint_step((2, True, [3, 0], 0.004), (1, True, [2], 0.003), (5, False))
    assert (work.decode_tokens, work.draft_tokens, work.draft_attention_pairs) == (5, 3, 300)
    assert seconds == 0.004


def test_groups_that_want_drafts_divide_the_streams_of_those_that_do_not():
    syncs, _ = joint_step((2, True), (1, True), (30, False), (6, False))
    assert [sync.others.delayed_streams for sync in syncs] == [18, 18, 2, 10]
