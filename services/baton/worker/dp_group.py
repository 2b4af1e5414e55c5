"""Starts one attention-DP group, and assembles its cache, scheduler, engine and transfer agent.

A *DP group* is one data-parallel replica with its TP ranks, which vLLM calls a DP rank. To a router
it is a worker of its own. Unless `--dp-size` is set, it is the whole worker.
"""

import asyncio
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol, Self

import grpc
from prometheus_client.core import Metric

from baton.cache.eviction import make_eviction_policy
from baton.cache.host.pool import create_shared_file
from baton.cache.manager import KVCacheManager
from baton.cache.storage import StorageBackend, open_storage_backend
from baton.distributed import rank_process
from baton.distributed.dist_init import SINGLE_RANK, DistInitInfo
from baton.distributed.rank_process import RankProcess
from baton.engine.dp_sync import DPStepSync
from baton.engine.executor import Executor
from baton.engine.loop import Engine
from baton.engine.pacing import DecodePacer, SharedDevice
from baton.engine.stats import EngineStats
from baton.engine.structured_output import LLGuidanceBackend
from baton.kernels.select import select_shared_device
from baton.scheduler.scheduler import Scheduler
from baton.startup.load import LoadedModel
from baton.transfer import wire
from baton.transfer.agent import KVTransferAgent
from baton.transfer.protocol import PullDialer
from baton.transfer.staging import ALIGNMENT, NUM_BUFFERS, StagingRing
from baton.transfer.transport import TransferRank
from baton.worker import metrics
from baton.worker.core import WorkerCore
from baton.worker.ranks import module_of
from baton.worker.ranks.local_rank import LocalRank
from baton.worker.ranks.messages import GetExpertLoad
from baton.worker.ranks.tp_leader import FollowerProxy, MultiRankExecutor, ping
from baton.worker.service import PeerDialer, WorkerService
from baton.worker.storage_tier import threaded_executor
from baton.worker.tiers import LowerTiers, make_tiers
from baton_common.errors import StartupError
from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import WorkerInfo
from baton_proto.v1.worker_pb2_grpc import add_WorkerServicer_to_server

_GPU_MASK_THREADS = 8  # for grammar masks. A CPU worker has one, as its steps need the cores.
# Rough speeds, which weigh loading a prefix against computing it until a step has been measured.
_CPU_FLOPS, _GPU_FLOPS = 1e11, 3e14


class OtherDPGroups(Protocol):
    """A DP group's link to the other groups of its worker."""

    async def ping_all(self) -> None:
        """Returns once all of their ranks have responded."""

    def announce_step(self, num_steps: int) -> None:
        """Tells them that this group has started `num_steps` steps."""


@dataclass(frozen=True)
class DPGroup:
    """A running DP group, as seen from the process of its leader."""

    core: WorkerCore
    local_rank: LocalRank
    followers: Sequence[FollowerProxy]
    token: str

    @classmethod
    async def start(
        cls,
        worker_id: str,
        settings: WorkerSettings,
        stack: AsyncExitStack,
        dist_init: DistInitInfo = SINGLE_RANK,
        other_groups: OtherDPGroups | None = None,
        remote_ranks: Mapping[int, RankProcess] = MappingProxyType({}),
        dial: PullDialer | None = None,
    ) -> Self:
        """Loads the model on this process, which is the group's leader, and on its followers.

        Followers are spawned here, except for `remote_ranks`, which other nodes have started.
        """
        assert settings.cluster_token
        token, parallel = settings.cluster_token.get_secret_value(), settings.parallel_config
        dp_rank = dist_init.rank // parallel.tp_size
        id = f"{worker_id}.{dp_rank}" if parallel.dp_size > 1 else worker_id
        storage = await asyncio.to_thread(open_storage_backend, settings)
        local, followers = await _start_ranks(id, settings, stack, dist_init, remote_ranks)
        ranks = [TransferRank(local.executor, local.transport)]
        ranks += [TransferRank(follower, follower, follower.host) for follower in followers]
        if len(names := {rank.transport.name for rank in ranks}) > 1:
            raise StartupError(f"the ranks got different transports: {', '.join(sorted(names))}")

        async def ping_all() -> None:
            await ping(followers)
            if other_groups:
                await other_groups.ping_all()

        executor: Executor = local.executor
        if parallel.has_collectives:
            executor = MultiRankExecutor(executor, followers, ping_all)
        dp_sync = None
        if other_groups and parallel.needs_dp_sync:
            dp_sync = DPStepSync(dp_rank, other_groups.announce_step)
        info = _worker_info(id, settings, local)
        info.worker_id, info.dp_rank = worker_id, dp_rank
        shared = select_shared_device(settings, dist_init.rank)
        engine, lower_tiers = _build_engine(
            settings, local.loaded, executor, storage, dp_sync, shared
        )
        agent = KVTransferAgent(
            dp_group_id=id,
            fingerprint=info.fingerprint,
            kv=engine,
            clock=engine.clock,
            ring=_build_staging_ring(settings, local.loaded),
            ranks=ranks,
            dial=dial or PeerDialer(token),
            timeout=settings.transfer_timeout,
        )
        hold, watchdog = settings.handoff_lease, settings.watchdog_timeout
        core = WorkerCore(info, engine, agent, hold, watchdog, lower_tiers)
        return cls(core, local, followers, token)

    async def serve(self, server: grpc.aio.Server, stack: AsyncExitStack) -> None:
        """Adds the group's service to `server`, and starts that. Closing `stack` stops it."""
        add_WorkerServicer_to_server(WorkerService(self.core, self.token), server)
        await server.start()
        stack.push_async_callback(server.stop, None)

    async def metrics(self) -> list[Metric]:
        calls = (follower.call(GetExpertLoad()) for follower in self.followers)
        loads = await asyncio.gather(self.local_rank.expert_load(), *calls)
        first_rank = self.core.info.dp_rank * self.core.info.tp_size
        loaded = self.local_rank.loaded
        return [
            *metrics.core_metrics(self.core, loaded.extension),
            *metrics.kernel_metrics({} if first_rank else loaded.kernel_outcomes),  # ranks agree
            *metrics.expert_metrics(dict(enumerate(loads, first_rank))),
        ]


async def find_or_spawn(
    ranks: range,
    remote_ranks: Mapping[int, RankProcess],
    settings: WorkerSettings,
    leader: DistInitInfo,
    stack: AsyncExitStack,
) -> list[RankProcess]:
    """Returns the process of each rank, after spawning those that are not on another node."""
    processes = []
    for rank in ranks:
        module = module_of(rank, settings.tp_size)
        spawn = rank_process.spawn(module, rank, settings, leader.interface)
        processes.append(remote_ranks.get(rank) or await stack.enter_async_context(spawn))
    return processes


async def _start_ranks(
    id: str,
    settings: WorkerSettings,
    stack: AsyncExitStack,
    leader: DistInitInfo,
    remote_ranks: Mapping[int, RankProcess],
) -> tuple[LocalRank, list[FollowerProxy]]:
    if settings.tp_size > 1 and settings.enable_hierarchical_cache:  # all ranks map one host pool
        settings = settings.model_copy(update={"host_pool_fd": create_shared_file()})
    ranks = range(leader.rank + 1, leader.rank + settings.tp_size)
    processes = await find_or_spawn(ranks, remote_ranks, settings, leader, stack)
    local, followers = await asyncio.gather(
        LocalRank.start(settings, id, leader),
        asyncio.gather(*(FollowerProxy.start(process, id, leader) for process in processes)),
    )
    stack.push_async_callback(local.close)
    return local, followers


def _worker_info(id: str, settings: WorkerSettings, local: LocalRank) -> WorkerInfo:
    loaded, kv_groups, transport = local.loaded, local.loaded.kv_groups, local.transport.name
    algorithm = loaded.speculative_algorithm
    return WorkerInfo(
        id=id,
        role=settings.role,
        host=settings.host,
        pid=os.getpid(),
        tp_size=settings.tp_size,
        dp_size=settings.dp_size,
        ep_size=settings.ep_size,
        num_nodes=settings.nnodes,
        fingerprint=wire.fingerprint(loaded.weights_id, kv_groups, transport),
        model=loaded.model_identity,
        context_length=loaded.context_length,
        vocab_size=loaded.vocab_size,
        eos_tokens=loaded.eos_tokens,
        pool_tokens=loaded.pool_tokens,
        max_queued_requests=settings.max_queued_requests,
        max_running_requests=settings.max_running_requests,
        backend=loaded.backend,
        transport=transport,
        dtype=loaded.dtype,
        step_bytes=loaded.step_bytes * settings.tp_size,
        kv_bytes_per_token=sum(group.token_bytes for group in kv_groups if group.is_full_attn),
        state_bytes=sum(group.row_bytes * (group.spec.lookback or 0) for group in kv_groups),
        request_resources=loaded.extension.request_resources(),
        ttft_target=settings.ttft_target,
        itl_target=settings.itl_target,
        speculative_algorithm=None if algorithm == "none" else algorithm,
        draft_model=settings.draft_model_name,
    )


def _build_engine(
    settings: WorkerSettings,
    loaded: LoadedModel,
    executor: Executor,
    backend: StorageBackend | None,
    dp_sync: DPStepSync | None,
    shared_device: SharedDevice | None,
) -> tuple[Engine, LowerTiers | None]:
    """Builds the engine, and its `LowerTiers` if there are cache tiers below the device."""
    stats, tiers, on_gpu = EngineStats(), None, loaded.staging.gpu is not None
    capacity = loaded.pool_tokens
    if pool := loaded.host_pool:
        storage = (backend, threaded_executor()) if backend else None
        # A weight takes about two bytes, and two FLOPs for each token.
        seconds_per_token = loaded.step_bytes / (_GPU_FLOPS if on_gpu else _CPU_FLOPS)
        weights_id = loaded.weights_id
        tiers = make_tiers(capacity, stats, settings, pool, storage, weights_id, seconds_per_token)
    host, limits = tiers.host if tiers else None, loaded.extension.scheduler_limits()
    policy, on_evict = make_eviction_policy(settings), host.on_device_evict if host else None
    cache = KVCacheManager(
        loaded.kv_groups, capacity, loaded.pool_pages, policy=policy, on_evict=on_evict
    )
    scheduler = Scheduler(
        cache,
        settings,
        loaded.max_prefill_tokens,
        host=host,
        limits=limits,
        expects_streams=settings.role == "decode",
        proposer=loaded.create_proposer(settings),
    )
    num_threads = _GPU_MASK_THREADS if on_gpu else 1
    grammars = LLGuidanceBackend(loaded.folder, loaded.vocab_size, loaded.eos_tokens, num_threads)
    pacer = DecodePacer(scheduler, shared_device, settings, stats.clock) if shared_device else None
    engine = Engine(
        scheduler, executor, stats=stats, grammar_backend=grammars, dp_sync=dp_sync, pacer=pacer
    )
    return engine, LowerTiers(engine, tiers, settings) if tiers else None


def _build_staging_ring(settings: WorkerSettings, loaded: LoadedModel) -> StagingRing:
    ring = StagingRing(loaded.staging.host.nbytes)
    token_bytes = wire.max_position_bytes(loaded.kv_groups, settings.tp_size)
    if ring.buffer_bytes < token_bytes:
        min_mib = math.ceil(1000 * NUM_BUFFERS * (token_bytes + ALIGNMENT) / 2**20) / 1000
        raise StartupError(
            f"--staging-size-mb {settings.staging_size_mb} is too small: each of the {NUM_BUFFERS} "
            f"buffers must hold a token's {token_bytes} bytes, so it must be at least {min_mib}"
        )
    return ring
