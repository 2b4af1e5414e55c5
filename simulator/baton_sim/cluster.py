"""A simulated cluster: a real `WorkerPool` and real workers, joined by the simulated network."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random
from typing import Any

import numpy as np

from baton.cache.eviction import make_eviction_policy
from baton.cache.host.pool import HostPool, host_pool_pages
from baton.cache.manager import KVCacheManager
from baton.cache.sizing import pool_pages
from baton.engine.loop import Engine
from baton.engine.stats import EngineStats
from baton.scheduler.scheduler import Scheduler
from baton.transfer import wire
from baton.transfer.agent import KVTransferAgent
from baton.transfer.staging import StagingRing
from baton.transfer.transport import TransferRank, rank_name
from baton.worker.core import WorkerCore
from baton.worker.tiers import LowerTiers, make_tiers
from baton_common.settings import FrontendSettings, WorkerSettings
from baton_proto.rpc import StreamClosed
from baton_proto.v1.worker_pb2 import Peer, WorkerInfo
from baton_router.routing.connection import RETRY_SECONDS
from baton_router.routing.worker_pool import WorkerPool
from baton_sim import device, network
from baton_sim.checked_tree import CheckedTree
from baton_sim.drafters import create_draft_model, create_proposer, draft_kv_groups
from baton_sim.grammar import ToyGrammarBackend
from baton_sim.storage import MemoryStore


@dataclass(frozen=True)
class FaultRates:
    """The probability of each fault, for each operation that it can affect."""

    stalled_read: float = 0
    cut_pull: float = 0
    flipped_bit: float = 0
    bad_storage: float = 0


class SimCluster:
    """The cluster, as an async context manager. An error in any of its tasks is raised on exit.

    To freeze a worker, clear its entry in `gates`. To silence only its stream to the router, clear
    its entry in `link_gates`. To break that stream, cut its entry in `links`.
    """

    def __init__(self, random: Random, faults: FaultRates, **router_settings: Any) -> None:
        self._clock = asyncio.get_running_loop().time
        self.worker_pool = WorkerPool(
            FrontendSettings(model_path="simulated", **router_settings), self._clock
        )
        self.reconnects = False  # whether the router dials a worker again, as a real one does
        self.checks_matches = True
        self.device_type = device.CheckingDevice
        self.gates: dict[str, network.PauseGate] = defaultdict(network.PauseGate)
        self.link_gates: dict[str, network.PauseGate] = defaultdict(network.PauseGate)
        self._worker_numbers = count()
        self.workers: dict[str, WorkerCore] = {}
        self.links: dict[str, network.StreamEnd] = {}  # the router's end of each worker's stream
        self.fabric = network.Fabric(
            random, faults.stalled_read, faults.flipped_bit, stall_seconds=1
        )
        self.store = MemoryStore(random, faults.bad_storage)  # shared by all workers
        # The positions that draft models have "caught up" on or "zeroed", summed over all ranks.
        self.draft_counts: Counter[str] = Counter()
        self._random, self._faults = random, faults
        self._task_group = asyncio.TaskGroup()
        self._tasks: dict[asyncio.Task[None], str] = {}  # the id of each task's worker

    async def __aenter__(self) -> "SimCluster":
        await self._task_group.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        for task in list(self._tasks):
            task.cancel()
        await self._task_group.__aexit__(*error)

    async def add_worker(
        self,
        settings: WorkerSettings,
        page_sizes: Sequence[int] = (),
        weights: str = "",
        heads: int = 1,
        kinds: Sequence[device.KVGroupKind] = (),
    ) -> WorkerCore:
        """Starts a worker, and returns once the router has attached it.

        It has one KV group for each of `page_sizes` or `kinds`. Workers can exchange KV only if
        their `weights`, `heads` and `kinds` are equal.
        """
        id = f"{settings.role}-{next(self._worker_numbers)}"
        sizes = page_sizes or [settings.page_size] * max(1, len(kinds))
        shapes = enumerate(zip(sizes, kinds or [device.FULL] * len(sizes), strict=True))
        groups = [
            device.make_kv_group(str(index), size, heads, kind) for index, (size, kind) in shapes
        ]
        groups += draft_kv_groups(settings, sizes[0], heads)
        tokens, chunk = settings.max_total_tokens or 1024, settings.max_prefill_tokens(on_gpu=False)
        running, ratio = settings.max_running_requests, settings.state_memory_ratio
        pages = pool_pages(groups, tokens, running=running, chunk=chunk, ratio=ratio)
        staging = settings.staging_bytes(on_gpu=False)
        devices, ranks = [], []
        for rank in range(settings.tp_size):
            name = rank_name(id, rank)
            buffer = self.fabric.buffers[name] = np.zeros(staging, np.uint8)
            shard, gate = (rank, settings.tp_size), self.gates[id]
            devices.append(self.device_type(groups, shard, pages, buffer, self._random, gate))
            devices[-1].draft_model = create_draft_model(settings, devices[-1], self.draft_counts)
            ranks.append(TransferRank(devices[-1], network.FabricTransport(self.fabric, name)))
        proposer = create_proposer(settings)
        info = WorkerInfo(
            id=id,
            role=settings.role,
            fingerprint=wire.fingerprint(weights, groups, "simulated"),
            context_length=tokens,
            vocab_size=device.VOCAB_SIZE,
            pool_tokens=tokens,
            kv_bytes_per_token=sum(group.token_bytes for group in groups if group.is_full_attn),
            max_queued_requests=settings.max_queued_requests,
            max_running_requests=running,
            speculative_algorithm=settings.speculative_algorithm if proposer else None,
        )
        stats, tiers = EngineStats(self._clock), None
        if settings.enable_hierarchical_cache:
            host = HostPool(groups, host_pool_pages(pages, settings.hicache_ratio))
            storage = (self.store, self.store.run) if settings.hicache_storage else None
            tiers = make_tiers(
                tokens, stats, settings, host, storage, weights, device.TOKEN_SECONDS
            )
            for each in devices:
                each.host = host
        policy = make_eviction_policy(settings)
        on_evict = tiers.host.on_device_evict if tiers else None
        cache = KVCacheManager(groups, tokens, pages, policy, on_evict)
        if self.checks_matches:
            cache.tree = CheckedTree(cache.pools, devices, policy, tiers.host if tiers else None)
        scheduler = Scheduler(
            cache,
            settings,
            chunk,
            host=tiers.host if tiers else None,
            expects_streams=info.role == "decode",
            proposer=proposer,
        )
        executor, grammars = device.SimExecutor(devices), ToyGrammarBackend(self._random)
        engine = Engine(scheduler, executor, stats=stats, grammar_backend=grammars)
        ring, timeout = StagingRing(staging), settings.transfer_timeout
        dial = partial(self.dial, reader=id)
        agent = KVTransferAgent(
            id, info.fingerprint, engine, self._clock, ring, ranks, dial, timeout
        )
        lower_tiers = LowerTiers(engine, tiers, settings) if tiers else None
        return await self.join(
            WorkerCore(
                info, engine, agent, settings.handoff_lease, settings.watchdog_timeout, lower_tiers
            )
        )

    async def join(self, worker: WorkerCore) -> WorkerCore:
        """Runs a worker that was built with `dial` as its dialer, and connects the router to it."""
        id = worker.info.id
        self.workers[id] = worker
        self.spawn(worker.run(), id)
        await self.connect(id)
        return worker

    async def connect(self, id: str, worker_pool: WorkerPool | None = None) -> None:
        """Connects a router to a worker, either for the first time or after its link was cut."""
        worker_pool = worker_pool or self.worker_pool
        link = self.spawn(self._link(id, worker_pool))
        while not (link.done() or any(handle.dp_group_id == id for handle in worker_pool.handles)):
            await asyncio.sleep(network.LATENCY_SECONDS)

    def kill(self, id: str) -> None:
        """Stops a worker at once, as if its process had been killed."""
        del self.workers[id]
        self.gates[id].set()
        for task, owner in list(self._tasks.items()):
            if owner == id:
                task.cancel()

    @asynccontextmanager
    async def dial(self, peer: Peer, reader: str = "") -> AsyncIterator[network.StreamEnd]:
        """Opens a stream on which the worker `reader` pulls KV from `peer`."""
        if peer.id not in self.workers:
            raise StreamClosed("connection refused")
        gates = self.gates[peer.id], self.gates[reader]
        near, far = network.stream_pair(self._random, *gates, link=self.fabric.link)
        self._serve(self.workers[peer.id].transfer_agent.serve, far, peer.id)
        if self._random.random() < self._faults.cut_pull:
            self.fabric.faults["cuts"] += 1
            asyncio.get_running_loop().call_later(self._random.uniform(0, 0.02), near.cut)
        with closing(near):
            yield near

    async def _link(self, id: str, worker_pool: WorkerPool) -> None:
        while id in self.workers:
            near, far = network.stream_pair(self._random, self.gates[id], self.link_gates[id])
            self.links[id] = near
            self._serve(self.workers[id].attach, far, id)
            await asyncio.wait([self._serve(partial(worker_pool.attach, id), near)])
            if not self.reconnects:
                return
            await asyncio.sleep(RETRY_SECONDS)

    def _serve(
        self,
        handler: Callable[[network.StreamEnd], Awaitable[None]],
        end: network.StreamEnd,
        owner: str = "",
    ) -> asyncio.Task[None]:
        async def serve() -> None:
            with suppress(ConnectionError, TimeoutError):
                await handler(end)

        task = self.spawn(serve(), owner)
        task.add_done_callback(lambda _: end.close())
        return task

    def spawn(self, work: Coroutine[Any, Any, None], owner: str = "") -> asyncio.Task[None]:
        """Runs a task until the cluster exits, or until the worker `owner` is killed."""
        task = self._task_group.create_task(work)
        self._tasks[task] = owner
        task.add_done_callback(self._tasks.pop)
        return task
