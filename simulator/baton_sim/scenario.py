"""The randomized simulation: a random cluster with tiny KV pools, under random requests.

Every output is checked token by token, and the cluster is checked for leaks at the end. To replay a
failure: `python -m baton_sim.scenario SEED`.
"""

import asyncio
import sys
from collections import Counter
from dataclasses import replace
from random import Random
from typing import Any, get_args

import numpy as np

from baton.cache.head_sharding import can_shard
from baton.cache.pool import PagePool
from baton.cache.spec import FullAttentionSpec, OpenBlockSpec, RecurrentSpec, SlidingWindowSpec
from baton.worker.core import WorkerCore
from baton_common.settings import EVICTION_KEYS, EvictionPolicyName, Role, WorkerSettings
from baton_common.settings.field_types import SpeculativeAlgorithm
from baton_proto.prefix import prefix_hashes
from baton_proto.v1.worker_pb2 import FINISH_LENGTH, FINISH_STOP, Sampling
from baton_router.routing.generation import Generation
from baton_router.routing.interface import GenerationRequest, GenerationStats
from baton_sim.clock import run_simulated
from baton_sim.cluster import FaultRates, SimCluster
from baton_sim.device import ANY_TOKEN, VOCAB_SIZE, KVGroupKind, next_token, prompt_logprobs
from baton_sim.grammar import ToyGrammarBackend, allowed_tokens, maybe_add_grammar

SESSIONS = "a", "b", "c", "d"
DRAFTERS: list[tuple[SpeculativeAlgorithm, str | None]] = [  # each with its draft model
    ("none", None),
    ("auto", None),
    ("NGRAM", None),
    ("NEXTN", None),
    ("NEXTN", "large"),
    ("STANDALONE", "small"),
    ("STANDALONE", "large"),
]


def simulate(seed: int, requests: int = 100) -> Counter[str]:
    """Runs one seed and returns counts of its events. An `AssertionError` names a failing seed."""
    try:
        return run_simulated(_Run(Random(seed)).run(requests))
    except Exception as error:
        raise AssertionError(f"the simulation failed with seed {seed}") from error


def expected_output(request: GenerationRequest) -> list[int]:
    """Returns the tokens that the simulated model must generate for a request."""
    tokens = request.tokens.tolist()
    for _ in range(request.max_tokens):
        mask = allowed_tokens(tokens[len(request.tokens) :]) if request.grammar else ANY_TOKEN
        tokens.append(next_token(np.array(tokens, np.int32), request.sampling, mask))
        if tokens[-1] in request.sampling.stop_tokens:
            break
    return tokens[len(request.tokens) :]  # type: ignore[no-any-return]


async def run_request(
    cluster: SimCluster, request: GenerationRequest, samples: int = 1
) -> GenerationStats:
    """Runs `samples` samples of a request and checks their outputs. Returns the first's stats."""
    started = [(request, first := cluster.worker_pool.start(request))]
    for index in range(1, samples):
        sampling = Sampling(sample_index=index)
        sampling.MergeFrom(request.sampling)
        other = replace(request, sampling=sampling, prompt_logprobs_start=0)
        started.append((other, cluster.worker_pool.start(other, never_reject=True, sibling=first)))
    try:
        for each in started:
            await _check_output(*each)
    finally:
        for _, generation in started:
            generation.close()
    return first.stats


async def _check_output(request: GenerationRequest, generation: Generation) -> None:
    expected, output, finish = expected_output(request), [], None
    async for delta in generation:
        output += delta.tokens
        finish = delta.finish
        assert output == expected[: len(output)]
    stopped = bool(expected) and expected[-1] in request.sampling.stop_tokens
    assert (output, finish) == (expected, FINISH_STOP if stopped else FINISH_LENGTH)
    hashes = prefix_hashes(request.tokens, "")[request.prompt_logprobs_start - 1 : -1]
    assert generation.prompt_logprobs == prompt_logprobs(hashes)


async def check_no_leaks(cluster: SimCluster) -> None:
    """Asserts that an idle cluster holds no resources, and that the router's view is right."""
    await asyncio.sleep(cluster.fabric.stall_seconds + 1)
    # A write to storage holds its host pages, and the simulated store may stall several in a row.
    tiers = [worker.tiers.storage for worker in cluster.workers.values() if worker.tiers]
    async with asyncio.timeout(100):
        while writes := [write for storage in tiers if storage for write in storage.writes]:
            await asyncio.wait(writes)
            await asyncio.sleep(1)
    assert not cluster.fabric.overlaps, "a staging buffer was reused while a read still had it"
    assert len(cluster.worker_pool.handles) == len(cluster.workers)
    for handle in cluster.worker_pool.handles:
        worker = cluster.workers[id := handle.dp_group_id]
        scheduler = worker.engine.scheduler
        assert len(scheduler.requests) == worker.transfer_agent.ring.num_in_use == 0, id
        pools = _all_pools(worker)
        assert not any(pool.num_in_use or pool.num_quota_pages for pool in pools), id
        assert len(handle.listeners) == len(handle.waiting) == 0, id
        assert handle.total_backlog == len(handle.prompts) == handle.num_prompt_tokens == 0, id
        assert handle.decode_batch == (0, 0), id
        assert handle.load == scheduler.load_report(), id
        assert handle.prefix_index.hashes == set(worker.prefix_hashes()), id


def _all_pools(worker: WorkerCore) -> list[PagePool]:
    """Returns a worker's page pools, on the device and on the host."""
    scheduler = worker.engine.scheduler
    return scheduler.cache.pools + (scheduler.host_tier.cache.pools if scheduler.host_tier else [])


def random_tiers(random: Random) -> dict[str, Any]:
    """Returns random settings for no lower cache tier, the host tier, or host and storage."""
    if random.random() < 0.4:
        return {}
    writes = "write_through", "write_through", "write_through_selective", "write_back"
    return {
        "enable_hierarchical_cache": True,
        "hicache_ratio": random.choice([1, 1.5, 4]),
        "hicache_write_policy": random.choice(writes),
        "hicache_storage": random.choice([None, "simulated", "simulated"]),
    }


class _Run:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._counts: Counter[str] = Counter()
        self._targets: dict[str, Any] = {
            "ttft_target": random.choice([0.1, 2]),
            "itl_target": random.choice([0.006, 0.02, 0.1]),
        }
        self._history: list[list[int]] = [[]]  # earlier prompts with their outputs

    async def run(self, requests: int) -> Counter[str]:
        random = self._random
        faults = FaultRates(*map(random.choice, ([0, 0.05, 0.4], [0, 0.1], [0, 0.02], [0, 0.1])))
        async with SimCluster(
            random,
            faults,
            router_policy=random.choice(
                ["cache_aware", "cache_aware", "round_robin", "least_loaded"]
            ),
            disaggregate=random.choice(["always", "auto"]),
            **self._targets,
            disable_peer_pulls=random.random() < 0.2,
        ) as cluster:
            await self._add_workers(cluster)
            mean_interval = random.choice([0.002, 0.02, 0.1])
            async with asyncio.TaskGroup() as clients:
                for _ in range(requests):
                    await asyncio.sleep(random.expovariate(1 / mean_interval))
                    clients.create_task(self._client(cluster))
                    if random.random() < 0.01:
                        clients.create_task(cluster.worker_pool.flush())
                    if random.random() < 0.01:
                        cluster.worker_pool.close_session(random.choice(SESSIONS))
            self._counts["sessions"] += sum(h.load.sessions for h in cluster.worker_pool.handles)
            self._counts["takeovers"] += cluster.worker_pool.takeovers.count

            limit = cluster.worker_pool.limits().context_length
            longest = GenerationRequest(self._random_prompt(limit - 2), Sampling(), max_tokens=2)
            await run_request(cluster, longest)
            for session in SESSIONS:
                cluster.worker_pool.close_session(session)
            await check_no_leaks(cluster)
            await cluster.worker_pool.flush()
            for worker in cluster.workers.values():
                assert all(pool.num_free == pool.num_pages for pool in _all_pools(worker))
                # Only injected bit flips may fail a checksum. Otherwise the checksum could hide a
                # late write into a reused staging buffer.
                assert worker.transfer_agent.counts["damaged"] <= cluster.fabric.faults["flips"]
                self._counts.update(worker.transfer_agent.counts)
                self._counts.update(worker.engine.scheduler.stats)
                self._counts["preemptions"] += worker.engine.scheduler.num_preemptions
                assert isinstance(worker.engine.grammar_backend, ToyGrammarBackend)
                self._counts["late masks"] += worker.engine.grammar_backend.late
        return self._counts + cluster.fabric.faults + cluster.draft_counts

    async def _add_workers(self, cluster: SimCluster) -> None:
        random = self._random
        roles: list[Role] = ["unified"] * random.randint(1, 2)
        if random.random() < 0.8:
            roles = ["prefill", "decode", *random.choices(get_args(Role), k=2)]
            del roles[random.randint(2, 4) :]
        kinds = [self._random_kind() for _ in range(random.randint(1, 4))]
        heads = random.choice([1, 2, 6])
        usual_drafter = random.choice(DRAFTERS)
        for role in roles:
            algorithm, draft_model = random.choice([usual_drafter] * 2 + [random.choice(DRAFTERS)])
            is_uncached = random.random() < 0.1
            eviction: EvictionPolicyName = random.choice(get_args(EvictionPolicyName))
            settings = WorkerSettings(
                model_path="simulated",
                role=role,
                tp_size=random.choice([n for n in (1, 1, 1, 2, 3, 4) if can_shard(heads, n)]),
                max_total_tokens=16 * random.choice([*range(6, 15), 40, 40]),
                max_running_requests=random.choice([2, 8, 64]),
                max_queued_requests=10**6,
                chunked_prefill_size=random.choice([1, 7, 32, 512]),
                schedule_policy=random.choice(["deadline", "deadline", "lpm", "fcfs"]),
                enable_priority_scheduling=random.random() < 0.3 or eviction == "priority",
                radix_eviction_policy=eviction,
                radix_eviction_policy_config={
                    key: random.choice([2, 3, 20]) for key in EVICTION_KEYS[eviction]
                },
                disable_radix_cache=is_uncached,
                staging_size_mb=random.choice([2, 16]) * heads / 1024,
                transfer_timeout=random.choice([0.02, 0.1, 0.5]),
                handoff_lease=random.choice([0.01, 30]),
                state_memory_ratio=random.choice([None, 0.001, 0.02, 0.5]),
                session_pool_share=random.choice([0.3, 1]),
                speculative_algorithm=algorithm,
                speculative_draft_model_path=draft_model,
                speculative_num_draft_tokens=random.choice([1, 4, 12]),
                disable_adaptive_speculation=random.random() < 0.5,
                **self._targets,
                **({} if is_uncached else random_tiers(random)),
            )
            page_rows = random.choices([1, 3, 4, 16], k=len(kinds))
            worker = await cluster.add_worker(settings, page_rows, heads=heads, kinds=kinds)
            # These pools are too small to measure a link's speed, by which prompts are cut.
            per_byte = random.choice([0, 1e-5, 1e-4])
            for _ in range(3 if per_byte else 0):
                worker.transfer_agent.serve_latency.add(2**30, 2**30 * per_byte)

    def _random_kind(self) -> KVGroupKind:
        random = self._random
        heads = random.choice([None, None, 1])
        return random.choice(
            [
                *[KVGroupKind(FullAttentionSpec(), 1, heads)] * 3,
                KVGroupKind(FullAttentionSpec(), random.choice([2, 4, 7]), heads),
                KVGroupKind(SlidingWindowSpec(random.choice([1, 2, 9, 32, 500])), 1, heads),
                KVGroupKind(
                    OpenBlockSpec(random.choice([1, 4, 20]), random.randint(0, 1)), 1, heads
                ),
                KVGroupKind(RecurrentSpec(), 1, heads),
            ]
        )

    async def _client(self, cluster: SimCluster) -> None:
        random = self._random
        limit = cluster.worker_pool.limits().context_length
        prompt = self._random_prompt(random.randint(1, min(limit - 2, 90)))
        max_tokens = min(random.choice([0, 1, 2, 10, 30, 60, 90]), limit - len(prompt))
        stops = random.sample(range(VOCAB_SIZE), random.randint(0, 1))
        sampling = Sampling(seed=random.randrange(2), stop_tokens=stops)
        session = random.choice(SESSIONS) if random.random() < 0.4 else ""
        request = GenerationRequest(
            prompt,
            sampling,
            max_tokens,
            cache_salt=random.choice(["", "", "", "tenant"]),
            session=session,
            priority=random.randint(0, 2),
            prompt_logprobs_start=random.randrange(len(prompt)) if random.random() < 0.15 else 0,
        )
        request, samples = maybe_add_grammar(request, random), random.choice([1] * 8 + [2, 4])
        request = replace(request, call_id=random.choice(["", "", "one call", "another"]))
        abort_after = random.expovariate(1 / 0.1) if random.random() < 0.25 else None
        try:
            async with asyncio.timeout(abort_after):
                stats = await run_request(cluster, request, samples)
        except TimeoutError:
            self._counts["aborts"] += 1
        else:
            self._counts.update(stats.cached_by_tier, completed=1, cached=stats.cached_tokens)
            if stats.prefill_worker == stats.decode_worker:
                self._counts[f"served by {stats.prefill_worker.partition('-')[0]}"] += 1
            self._counts["forced"] += len(stats.forced_positions)
            assert not stats.num_failovers, "a step has failed its checks"
            self._history.append([*prompt, *expected_output(request)])

    def _random_prompt(self, length: int) -> np.typing.NDArray[np.int32]:
        """Returns a prompt that starts with all or part of an earlier conversation."""
        random = self._random
        earlier = random.choice(self._history[-random.choice([8, 40]) :])
        start = earlier[: random.randint(0, 2 * length)]
        if random.random() < 0.4:  # Continue a whole conversation, if one is short enough.
            short_enough = (turns for turns in self._history[-8:] if len(turns) < length)
            start = max(short_enough, key=len, default=[])
        new = random.choices(range(VOCAB_SIZE), k=length)
        return np.array((start + new)[:length], np.int32)


if __name__ == "__main__":
    print(dict(simulate(int(sys.argv[1]))))
