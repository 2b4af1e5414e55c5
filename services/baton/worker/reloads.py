"""What a request waits for before it is queued: its prefix from storage, and others like it."""

import asyncio
from contextlib import suppress

from baton.cache.host_tier import HostTier
from baton.cache.storage.format import BLOCK
from baton.engine.loop import Engine
from baton.engine.request import Request
from baton.worker.storage_tier import StorageTier
from baton_proto.prefix import HOST, STORAGE, in_tier
from baton_proto.settings import EngineSettings

# A read may fall this share of the time of computing its prefix behind that computing.
LAG = 0.25
MOST_PREFETCHES = 256
SHORTEST_DELAY = 1 / 16  # of `--prefill-delay`


class Reloads:
    """Weighs loading against computing, by the worker's own measurements."""

    def __init__(
        self,
        engine: Engine,
        host: HostTier,
        storage: StorageTier | None,
        settings: EngineSettings,
        token_seconds: float,
    ) -> None:
        """`token_seconds` is a guess, until a prompt has been computed."""
        self.host, self.storage = host, storage
        self.delayed = 0
        self._engine, self._patience = engine, settings.hicache_patience
        self._token_seconds = token_seconds
        self._delay = self._longest_delay = settings.prefill_delay
        self._gatherings: dict[int, asyncio.Task[None]] = {}  # by a hash of the offloaded prefix
        self._prefetches: set[asyncio.Task[None]] = set()
        host.is_worth_loading = lambda tokens: self._pays(tokens, engine.load_meter.read()[1])
        if storage:
            host.on_offload = storage.write

    @property
    def rates(self) -> dict[str, float]:
        from_storage = self.storage.meter.read()[1] if self.storage else 0
        return {"host": self._engine.load_meter.read()[1], "storage": from_storage}

    def snapshot(self) -> list[int]:
        stored = self.storage.snapshot() if self.storage else []
        return in_tier(HOST, self.host.cache.tree.snapshot()) + in_tier(STORAGE, stored)

    def take_events(self) -> list[tuple[bool, list[int]]]:
        events = [
            (stored, in_tier(HOST, each)) for stored, each in self.host.cache.tree.take_events()
        ]
        for stored, hashes in self.storage.take_events() if self.storage else ():
            events.append((stored, in_tier(STORAGE, hashes)))
        return events

    def locate(self, request: Request) -> None:
        """Notes where its prefix lies as it arrives."""
        prefix = request.reusable, request.salt
        on_device = self._engine.scheduler.cache.tree.match_length(*prefix)
        on_host = max(on_device, self.host.length(*prefix))
        request.tier_ends = [on_device, on_host, on_host]

    async def wait(self, request: Request) -> None:
        if self.storage and len(self._prefetches) < MOST_PREFETCHES:
            await self._prefetch(request, self.storage)
        on_device, _, anywhere = request.tier_ends
        if anywhere - on_device >= BLOCK and self._delay and self._engine.scheduler.is_busy:
            await self._gather(int(request.hashes[on_device + BLOCK - 1]))

    async def written(self) -> None:
        await self._engine.until(lambda: not self._engine.scheduler.is_busy and self.host.is_idle)
        if self.storage:
            self.storage.catch_up()
        while self.storage and self.storage.writes:
            await asyncio.wait(self.storage.writes)

    def _computing(self, tokens: int) -> float:
        self._token_seconds = self._engine.meter.read()[1] or self._token_seconds
        return tokens * self._token_seconds

    def _pays(self, tokens: int, seconds_each: float) -> bool:
        return tokens * seconds_each <= self._computing(tokens) + self._patience

    async def _prefetch(self, request: Request, storage: StorageTier) -> None:
        """Waits only while the read keeps up. After that it goes on by itself."""
        tokens, salt, have = request.reusable, request.salt, request.tier_ends[HOST]
        now = asyncio.get_running_loop().time
        began, is_awaited = now(), True
        # A part of a prefix that resumes only at its end is worth nothing, so that read earns
        # time only once it has shown itself faster than computing.
        earns = not self.host.cache.tree.needs_checkpoints
        if len(tokens) - have < BLOCK:
            return

        def allow(length: int) -> None:
            nonlocal earns
            earns |= length > have and now() - began <= self._computing(length - have)
            earned = earns * (length - have) + LAG * (request.tier_ends[STORAGE] - have)
            if is_awaited and not deadline.expired():
                deadline.reschedule(began + self._patience + self._computing(int(earned)))

        async def prefetch() -> None:
            length = await storage.find(tokens, salt)
            if length > have and self._pays(length - have, storage.meter.read()[1]):
                request.tier_ends[STORAGE] = length
                allow(have)
                await storage.read(tokens[:length], salt, allow)

        self._prefetches.add(task := asyncio.create_task(prefetch()))
        task.add_done_callback(self._prefetches.discard)
        try:
            async with asyncio.timeout(self._patience) as deadline:
                await asyncio.shield(task)
        except TimeoutError:
            storage.counts["late"] += 1
        finally:
            is_awaited = False

    async def _gather(self, prefix: int) -> None:
        """The delay shrinks while nobody joins those that wait, and comes back when one does."""

        async def wait() -> None:
            seconds = self._delay
            self._delay = max(seconds / 2, SHORTEST_DELAY * self._longest_delay)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._engine.until(lambda: not self._engine.scheduler.is_busy)
            del self._gatherings[prefix]

        self.delayed += 1
        if prefix in self._gatherings:
            self._delay = self._longest_delay
        else:
            self._gatherings[prefix] = asyncio.create_task(wait())
        await asyncio.shield(self._gatherings[prefix])
