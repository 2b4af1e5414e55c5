"""Builds the cache tiers below the device, and prefetches new requests' prefixes from them."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from baton.cache.eviction import make_eviction_policy
from baton.cache.host.pool import HostPool
from baton.cache.host.tier import HostPrefix, HostTier
from baton.cache.manager import KVCacheManager
from baton.cache.storage import StorageBackend
from baton.cache.storage.format import BLOCK_TOKENS, EntryCodec
from baton.engine.loop import Engine
from baton.engine.stats import EngineStats
from baton.scheduler.request import Request
from baton.worker.storage_tier import StorageExecutor, StorageTier
from baton_common.settings import EngineSettings
from baton_common.step_cost import TYPICAL_PROPORTIONS, StepCost
from baton_proto.prefix import HOST, STORAGE, tag_with_tier

# A request waits for a read until it lags behind recomputing by this fraction of the time that
# recomputing the whole prefix would take.
MAX_LAG_FRACTION = 0.25
MAX_PREFETCHES = 256  # in progress at once; further requests skip storage
MIN_DELAY_FRACTION = 1 / 16  # of `--prefill-delay`


@dataclass
class LoadCostModel:
    """Weighs loading a prefix against computing it, by the worker's own measurements."""

    stats: EngineStats
    max_wait_seconds: float  # a load may take this much longer than computing the same tokens
    step_cost: StepCost  # a guess until steps have been measured

    def compute_seconds(self, num_tokens: int, start: int = 0) -> float:
        """Returns the time to compute `num_tokens` tokens that follow `start` cached ones."""
        self.step_cost = self.stats.step_cost.reported_cost() or self.step_cost
        return self.step_cost.span_seconds(start, start + num_tokens)

    def is_worth_loading(self, num_tokens: int, seconds_per_token: float, start: int = 0) -> bool:
        limit = self.compute_seconds(num_tokens, start) + self.max_wait_seconds
        return num_tokens * seconds_per_token <= limit


@dataclass(frozen=True)
class CacheTiers:
    """The cache tiers below the device."""

    host: HostTier
    storage: StorageTier | None
    costs: LoadCostModel


def make_tiers(
    device_capacity: int,
    stats: EngineStats,
    settings: EngineSettings,
    pool: HostPool,
    storage: tuple[StorageBackend, StorageExecutor] | None,
    weights_id: str,
    seconds_per_token: float,
) -> CacheTiers:
    """Builds the tiers below the device. Its cache and the scheduler then take the host tier."""

    def is_worth_loading(num_tokens: int) -> bool:
        return costs.is_worth_loading(num_tokens, stats.host_load_latency.estimate()[1])

    def on_offload(prefix: HostPrefix) -> None:
        if storage_tier:
            storage_tier.write(prefix)
        else:
            prefix.lease.release()

    costs = LoadCostModel(stats, settings.hicache_patience, TYPICAL_PROPORTIONS * seconds_per_token)
    tokens = int(device_capacity * settings.hicache_ratio)
    cache = KVCacheManager(pool.groups, tokens, pool.pages, policy=make_eviction_policy(settings))
    policy = settings.hicache_write_policy
    host = HostTier(cache, policy, is_worth_loading=is_worth_loading, on_offload=on_offload)
    storage_tier = None
    if storage:
        codec = EntryCodec(weights_id, pool)
        storage_tier = StorageTier(storage[0], codec, host, storage[1], stats.clock)
    return CacheTiers(host, storage_tier, costs)


class LowerTiers:
    """A worker's access to the cache tiers below the device: host memory and, optionally, storage.

    It brings prefixes from storage to the host. The scheduler loads them from there to the device.
    """

    def __init__(self, engine: Engine, tiers: CacheTiers, settings: EngineSettings) -> None:
        self.host, self.storage, self._costs = tiers.host, tiers.storage, tiers.costs
        self.num_delayed_prefills = 0
        self._engine, self._timeout = engine, settings.hicache_patience
        self._delay = self._max_delay = settings.prefill_delay
        self._delays: dict[int, asyncio.Task[None]] = {}  # by a hash of the offloaded prefix
        self._prefetches: set[asyncio.Task[None]] = set()

    def seconds_per_token(self) -> tuple[float, float]:
        """Returns the measured load times of the host tier and of storage."""
        storage = self.storage.latency.estimate()[1] if self.storage else 0
        return self._engine.stats.host_load_latency.estimate()[1], storage

    def prefix_hashes(self) -> list[int]:
        """Returns the hashes of the prefixes in both tiers, each tagged with its tier."""
        stored = self.storage.all_hashes() if self.storage else []
        return tag_with_tier(HOST, self.host.tree.all_hashes()) + tag_with_tier(STORAGE, stored)

    def take_events(self) -> list[tuple[bool, list[int]]]:
        """Returns both tiers' changes since the last call, as (was stored, tagged hashes)."""
        events = [
            (stored, tag_with_tier(HOST, each)) for stored, each in self.host.tree.take_events()
        ]
        for stored, hashes in self.storage.take_events() if self.storage else ():
            events.append((stored, tag_with_tier(STORAGE, hashes)))
        return events

    def record_tier_matches(self, request: Request) -> None:
        """Notes how much of an arriving request's prefix the device and the host have."""
        prefix = request.reusable_tokens, request.cache_salt
        on_device = self._engine.match_length(*prefix)
        on_host = max(on_device, self.host.match_length(*prefix))
        request.tier_match_lengths = [on_device, on_host, on_host]

    async def wait(self, request: Request) -> None:
        """Waits for the request's prefix from storage, and then for any `--prefill-delay`."""
        if self.storage and len(self._prefetches) < MAX_PREFETCHES:
            await self._prefetch(request, self.storage)
        on_device, _, in_any_tier = request.tier_match_lengths
        if in_any_tier - on_device >= BLOCK_TOKENS and self._delay and not self._is_idle():
            await self._delay_prefill(int(request.prompt_hashes[on_device + BLOCK_TOKENS - 1]))

    async def flush_writes(self) -> None:
        """Waits until the engine is idle and all pending copies and storage writes have ended."""
        await self._engine.wait_until(lambda: self._is_idle() and self.host.is_idle)
        if self.storage:
            self.storage.retry_deferred_writes()
        while self.storage and self.storage.writes:
            await asyncio.wait(self.storage.writes)

    def _is_idle(self) -> bool:
        return not self._engine.scheduler.is_busy

    async def _prefetch(self, request: Request, storage: StorageTier) -> None:
        """Starts a read, and waits for it while it keeps pace with recomputing the prefix.

        A read that falls behind continues in the background, for the benefit of later requests.
        """
        tokens, salt = request.reusable_tokens, request.cache_salt
        matches, costs = request.tier_match_lengths, self._costs
        on_host, now = matches[HOST], asyncio.get_running_loop().time
        start_time, is_waiting = now(), True
        # Sliding-window and recurrent models can resume only from a snapshot, so a partly loaded
        # prefix is useless to them. Progress extends their deadline only after the read has proved
        # faster than recomputing.
        counts_progress = not self.host.needs_snapshots
        if len(tokens) - on_host < BLOCK_TOKENS:
            return

        def extend_deadline(length: int) -> None:
            nonlocal counts_progress
            num_read, elapsed = length - on_host, now() - start_time
            counts_progress |= num_read > 0 and elapsed <= costs.compute_seconds(num_read, on_host)
            credit = counts_progress * num_read + MAX_LAG_FRACTION * (matches[STORAGE] - on_host)
            if is_waiting and not deadline.expired():
                saved_seconds = costs.compute_seconds(int(credit), on_host)
                deadline.reschedule(start_time + self._timeout + saved_seconds)

        async def prefetch() -> None:
            length = await storage.match_length(tokens, salt)
            gain = length - on_host
            if gain > 0 and costs.is_worth_loading(gain, storage.latency.estimate()[1], on_host):
                matches[STORAGE] = length
                extend_deadline(on_host)
                await storage.read(tokens[:length], salt, extend_deadline)

        self._prefetches.add(task := asyncio.create_task(prefetch()))
        task.add_done_callback(self._prefetches.discard)
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                await asyncio.shield(task)
        except TimeoutError:
            storage.counts["late"] += 1
        finally:
            is_waiting = False

    async def _delay_prefill(self, prefix_hash: int) -> None:
        """Holds requests for one offloaded prefix briefly, so that they share a step and one load.

        The delay ends early if the engine runs out of work. It halves each time that it is used,
        and returns to its maximum when a second request joins a waiting one.
        """

        async def wait() -> None:
            seconds = self._delay
            self._delay = max(seconds / 2, MIN_DELAY_FRACTION * self._max_delay)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._engine.wait_until(self._is_idle)
            del self._delays[prefix_hash]

        self.num_delayed_prefills += 1
        if prefix_hash in self._delays:
            self._delay = self._max_delay
        else:
            self._delays[prefix_hash] = asyncio.create_task(wait())
        await asyncio.shield(self._delays[prefix_hash])
