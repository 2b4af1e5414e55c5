"""The scaling policy's decisions, for model workers whose speed and load each test sets."""

from dataclasses import replace
from itertools import pairwise
from math import ceil

import numpy as np
import pytest

from baton.cluster.planner.observation import (
    POOL_ROLES,
    ClusterObservation,
    LatencyCounts,
    ObservedWorker,
    PoolStatus,
    WorkCounters,
)
from baton.cluster.planner.policy import PlannerConfig, PoolConfig, ScalingPolicy
from baton_common.step_cost import StepCost

INTERVAL, DELAY = 10, 120
PROMPT_TOKENS, PROMPT_SECONDS = 480, 0.48
FIXED, PER_TOKEN = 0.02, 0.001  # so a batch of 30 just meets the target
COST = StepCost(FIXED, 0, PER_TOKEN, 0, 0)
CONFIG = PlannerConfig(
    {"prefill": PoolConfig(2, 1), "decode": PoolConfig(0.05, 1)}, 40, INTERVAL, DELAY
)
BLANK = ObservedWorker("", "", "", False, 0, 0, 256, 0, 10**6, WorkCounters(), COST, 1, 8192)


class FakeCluster:
    """Pools that resize at once. A removed worker holds its GPUs for one more round."""

    def __init__(self, prefill, decode, config=CONFIG, **worker):
        self.sizes = {"prefill": prefill, "decode": decode}
        self.history, self.late, self.late_gaps = [], 0, 0
        self.prompts_on_decode = self.tokens_on_prefill = 0  # as fractions of the whole load
        self._policy, self._config = ScalingPolicy(config), config
        self._blank = replace(BLANK, **worker)
        self._totals, self._leaving = {}, dict.fromkeys(POOL_ROLES, 0)

    def run(self, rounds, prompts=0, tokens=0):
        """Runs with this many prompts and decode tokens per second, and returns the final sizes."""
        for _ in range(rounds):
            local, kept = prompts * self.prompts_on_decode, tokens * self.tokens_on_prefill
            workers = [
                *self._workers("prefill", prompts - local, kept),
                *self._workers("decode", local, tokens - kept),
            ]
            pools = {role: PoolStatus(self.sizes[role], self._leaving[role]) for role in POOL_ROLES}
            seen = {
                "prefill": LatencyCounts(prompts * INTERVAL, self.late * prompts * INTERVAL),
                "decode": LatencyCounts(tokens * INTERVAL, self.late_gaps * tokens * INTERVAL),
            }
            self.decision = self._policy.decide(ClusterObservation(INTERVAL, workers, pools, seen))
            held = {role: pool.size + pool.num_leaving for role, pool in pools.items()}
            before, self._leaving = self._config.total_gpus(held), dict.fromkeys(POOL_ROLES, 0)
            for resize in self.decision.resizes:
                more = resize.size - self.sizes[resize.role]
                held[resize.role] += max(0, more)
                self.sizes[resize.role], self._leaving[resize.role] = resize.size, max(0, -more)
            assert self._config.total_gpus(held) <= max(before, self._config.max_gpus)
            self.history.append(tuple(self.sizes.values()))
        return self.history[-1]

    def _workers(self, role, prompts, tokens):
        size, dp_size = self.sizes[role], self._blank.dp_size
        group = work_per_second(prompts / size / dp_size, tokens / size / dp_size)
        work = replace(group * dp_size, seconds=1, steps=group.steps, busy=group.busy)
        for number in range(size):
            id = f"{role}-{number}"
            total = self._totals[id] = self._totals.get(id, WorkCounters()) + work * INTERVAL
            running = round(work.spans / work.steps) if work.steps else 0
            used = 1000 * running + number
            yield replace(
                self._blank, id=id, role=role, work=total, num_running=running, used_tokens=used
            )


def work_per_second(prompts, tokens):
    """A worker that decodes is always stepping, and its chunks then keep the gap target."""
    tokens = min(tokens, 0.9 / PER_TOKEN)
    busy = PROMPT_SECONDS * prompts + PER_TOKEN * tokens
    steps = max((1 - busy) / FIXED, 1 / 0.05 if prompts else 0) if tokens else prompts
    chunk_tokens = PROMPT_TOKENS * prompts
    return WorkCounters(
        seconds=1,
        requests=prompts,
        prompt_tokens=chunk_tokens,
        prompt_tokens_squared=chunk_tokens * PROMPT_TOKENS,
        steps=steps,
        busy=1 if tokens else busy + FIXED * steps,
        spans=tokens + (steps if prompts else 0),
        tokens=tokens + chunk_tokens,
        decode_tokens=tokens,
        decode_context_tokens=1000 * tokens,
        chunk_attention_pairs=chunk_tokens * PROMPT_TOKENS / 2,
    )


def test_each_pool_is_sized_for_its_own_load():
    # Eleven prompts a second keep 5.5 workers busy. A worker decodes 600 tokens at the target.
    assert FakeCluster(1, 1).run(60, prompts=11, tokens=300) == (6, 1)
    assert FakeCluster(1, 1).run(60, prompts=0.5, tokens=2400) == (1, 5)


def test_tighter_targets_take_more_workers_and_impossible_ones_not_all():
    def sizes(ttft, itl):
        config = replace(
            CONFIG, pools={"prefill": PoolConfig(ttft, 1), "decode": PoolConfig(itl, 1)}
        )
        return np.array(FakeCluster(1, 1, config).run(60, prompts=11, tokens=2400))

    assert (sizes(2, 0.05) < sizes(0.6, 0.03)).all()
    assert (sizes(0.001, 0.001) < 20).all()


@pytest.mark.parametrize("limit", [{"max_batch_size": 10}, {"pool_tokens": 10_000}])
def test_decode_sizing_respects_the_batch_and_kv_limits(limit):
    assert FakeCluster(1, 1, **limit).run(60, prompts=0.5, tokens=2400)[1] >= 8


def test_a_pool_grows_at_once_but_shrinks_only_after_the_delay_and_to_its_minimum():
    cluster = FakeCluster(
        2,
        2,
        replace(CONFIG, pools={"prefill": PoolConfig(2, 1, 2), "decode": PoolConfig(0.05, 1, 2)}),
    )
    assert cluster.run(20, prompts=1, tokens=400) == (2, 2)
    assert cluster.run(1, prompts=11, tokens=400)[0] > 2
    busy = cluster.run(60, prompts=11, tokens=2400)
    assert cluster.run(DELAY // INTERVAL) == busy
    assert cluster.run(200) == (2, 2)


def test_a_new_planner_removes_nothing_before_the_delay_and_then_the_emptiest_workers():
    cluster = FakeCluster(3, 1)
    assert cluster.run(DELAY // INTERVAL + 1, prompts=0.5) == (3, 1)
    assert cluster.run(1, prompts=0.5) == (1, 1)
    (resize,) = cluster.decision.resizes
    assert {worker.id for worker in resize.workers_to_drain} == {"prefill-0", "prefill-1"}


@pytest.mark.parametrize("is_ordered", [False, True])
def test_no_worker_is_chosen_to_drain_if_the_platform_removes_the_last(is_ordered):
    workers = [replace(BLANK, id=f"{n}", role="decode") for n in range(2)]
    pools = {"prefill": PoolStatus(1), "decode": PoolStatus(2, is_ordered=is_ordered)}
    [resize] = (
        ScalingPolicy(replace(CONFIG, max_gpus=2))
        .decide(ClusterObservation(0, workers, pools))
        .resizes
    )
    assert (resize.size, len(resize.workers_to_drain)) == (1, 0 if is_ordered else 1)


@pytest.mark.parametrize("max_gpus", [40, 8])
@pytest.mark.parametrize("prompts", [9, 10, 11])
def test_random_noise_in_the_load_does_not_make_the_pools_flap(prompts, max_gpus):
    cluster, random = (
        FakeCluster(4, 4, replace(CONFIG, max_gpus=max_gpus)),
        np.random.default_rng(0),
    )
    for _ in range(200):
        rates = random.poisson([prompts * INTERVAL, 24 * INTERVAL]) / INTERVAL
        cluster.run(1, prompts=rates[0], tokens=100 * rates[1])
    assert sum(before != after for before, after in pairwise(cluster.history[20:])) <= 4


def test_a_full_budget_moves_to_the_pool_that_needs_it_once_the_gpus_are_free():
    pools = {"prefill": PoolConfig(2, 4), "decode": PoolConfig(0.05, 1)}
    cluster = FakeCluster(1, 8, replace(CONFIG, pools=pools, max_gpus=12, scale_down_delay=10_000))
    cluster.run(5, prompts=3, tokens=300)
    assert cluster.history == [(1, 8), (1, 4), (1, 4), (2, 4), (2, 4)]


def test_pools_beyond_the_budget_shrink_into_it():
    assert FakeCluster(9, 9, replace(CONFIG, max_gpus=6)).run(30, prompts=11, tokens=300) == (5, 1)


def test_missed_targets_correct_an_optimistic_model_up_to_a_cap():
    cluster = FakeCluster(7, 1)
    cluster.late = 0.05
    assert cluster.run(40, prompts=11) == (7, 1)
    cluster.late = 0.5
    assert 7 < cluster.run(100, prompts=11)[0] <= 14


def test_advise_only_changes_nothing():
    cluster = FakeCluster(1, 1, replace(CONFIG, advise_only=True))
    assert cluster.run(30, prompts=1.9, tokens=700) == (1, 1)
    assert cluster.decision.wanted == {"prefill": 2, "decode": 2}


def test_nothing_changes_while_a_role_has_no_worker():
    planner = ScalingPolicy(CONFIG)
    for _ in range(30):
        decision = planner.decide(
            ClusterObservation(INTERVAL, [], {"prefill": PoolStatus(3), "decode": PoolStatus(2)})
        )
        assert not decision.resizes


def test_the_pools_follow_the_costs_that_the_workers_report():
    def sizes(**changes):
        return FakeCluster(8, 8, **changes).run(60, prompts=11, tokens=2400)

    prefill, decode = sizes()
    assert sizes(step_cost=replace(COST, per_context_token=1e-6))[1] >= 1.6 * decode
    assert sizes(step_cost=replace(COST, per_attention_pair=4e-6))[0] > 11 * 2 * PROMPT_SECONDS
    assert sizes(max_prefill_tokens=20)[0] > 11 * 2 * PROMPT_SECONDS
    assert sizes(dp_size=2) == (ceil(prefill / 2), ceil(decode / 2))


def test_workers_that_have_reported_no_costs_shrink_to_the_minimum():
    assert FakeCluster(3, 3, step_cost=None).run(20) == (1, 1)


def test_tokens_that_prefill_workers_decode_count_for_the_decode_pool():
    cluster = FakeCluster(8, 8)
    cluster.tokens_on_prefill = 0.5
    load = {"prompts": 11, "tokens": 2400}
    assert cluster.run(60, **load) == FakeCluster(8, 8).run(60, **load)


def test_prompts_on_decode_workers_count_for_the_prefill_pool_beyond_their_spare_time():
    def prefill_workers(min_decode, prompts_on_decode):
        pools = {"prefill": PoolConfig(2, 1), "decode": PoolConfig(0.05, 1, min_decode)}
        cluster = FakeCluster(8, 12, replace(CONFIG, pools=pools, scale_down_delay=10_000))
        cluster.prompts_on_decode = prompts_on_decode
        cluster.run(30, prompts=11, tokens=2400)
        assert cluster.decision.needed["decode"] == max(5, min_decode)
        return cluster.decision.needed["prefill"]

    # Five decode workers have no time to spare, and twelve have enough for half of the prompts.
    assert prefill_workers(1, 0.5) == prefill_workers(1, 0) == prefill_workers(12, 0) == 6
    assert prefill_workers(12, 0.5) == 4


@pytest.mark.parametrize(("prompts_on_decode", "grows"), [(0, True), (0.5, False)])
def test_late_gaps_add_decode_workers_unless_prompts_have_filled_the_steps(
    prompts_on_decode, grows
):
    cluster = FakeCluster(4, 3)
    cluster.prompts_on_decode, cluster.late_gaps = prompts_on_decode, 0.2
    assert (cluster.run(100, prompts=2, tokens=1200)[1] > 3) == grows
