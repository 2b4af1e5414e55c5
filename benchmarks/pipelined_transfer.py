"""Compares a handoff of 8 staging buffers over a delayed link with each of its stages alone.

The source, the reader and the link are three processes. The two workers have real transfer agents,
KV pools and kernels, but no model. Their gRPC messages and Baton's TCP transport both cross the
link. The messages only see its delay, as they would behind Linux's default fair queue.

A *stage alone* is the time for all 8 chunks while nothing else runs: the gathers or the scatters
one after another, with their checksums, or the reads all started at once, with one round trip.
The *handoff* is `KVTransferAgent.pull`, from its first message to its last checksum.
"""

import asyncio
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from math import inf
from multiprocessing.connection import Connection
from statistics import median
from time import perf_counter
from typing import Any, cast

import grpc
import numpy as np
import psutil
import torch

from baton.cache.manager import KVCacheManager
from baton.cache.pool import Lease
from baton.cache.spec import KVCacheGroup
from baton.engine.executor import LocalRankExecutor, StagingExtent
from baton.scheduler.kv_access import KVAccess, LeasedKV
from baton.scheduler.request import Request
from baton.transfer.agent import KVTransferAgent
from baton.transfer.staging import MAX_BUFFERS_PER_PULL, NUM_BUFFERS, StagingRing
from baton.transfer.tcp import TcpTransport
from baton.transfer.transport import RemoteRank, TransferRank
from baton.worker.core import WorkerCore
from baton.worker.service import PeerDialer, WorkerService
from baton_common.settings import WorkerSettings
from baton_proto.v1.worker_pb2 import Peer, Submit
from baton_proto.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from benchmarks.delayed_link import DelayedLink
from benchmarks.figures import Figure
from benchmarks.ranks import BareRank
from benchmarks.staged_transfer import WrongBytesError

TARGET = 1.3
DELAY_SECONDS = 0.002  # each way
_STAGES = "gather", "read", "scatter"
_HOST, _TOKEN, _TIMEOUT_SECONDS = "127.0.0.1", "benchmark", 60
_KV, _OTHER_KV = range(2)  # the seeds of the KV to transfer, and of the KV that it overwrites


@dataclass(frozen=True)
class HandoffSetup:
    """The settings and sizes that both workers share."""

    settings: WorkerSettings
    group: KVCacheGroup
    staging_bytes: int


class OneSequenceWorker:
    """A worker without a model, whose pool has one sequence that fills all staging buffers.

    It is its own agent's `KVAccess`, and has every token computed.
    """

    needs_snapshots = False

    def __init__(self, setup: HandoffSetup, id: str) -> None:
        torch.set_num_threads(1)  # its idle threads would spin
        group, ring = setup.group, StagingRing(setup.staging_bytes)
        length = ring.buffer_bytes // group.token_bytes
        self.tokens = np.zeros(NUM_BUFFERS * length, np.int32)
        total = len(self.tokens)
        self.kv_groups = [group]
        reservation = KVCacheManager([group], total).reserve(self.tokens, "", total, 0)
        assert reservation
        self.reservation = reservation
        self.rank = BareRank(
            setup.settings, group, rank=0, ranks=1, tokens=total, staging_bytes=setup.staging_bytes
        )
        pages = self.rank.pages = reservation.block_table.pages[0]
        self.chunk_bytes = length * group.token_bytes
        self.extents = [
            StagingExtent(0, range(i * length, (i + 1) * length), pages, i * ring.buffer_bytes)
            for i in range(NUM_BUFFERS)
        ]
        self.copier = LocalRankExecutor(self.rank.executor, is_synchronous=True)
        self.transport = TcpTransport(self.rank.staging, _HOST, _TOKEN, _TIMEOUT_SECONDS)
        ranks, dial = [TransferRank(self.copier, self.transport)], PeerDialer(_TOKEN)
        self.transfer_agent = KVTransferAgent(
            id, "", cast(KVAccess, self), perf_counter, ring, ranks, dial, _TIMEOUT_SECONDS
        )

    async def wait_for_kv(self, *_: object) -> None:
        """Returns at once."""

    def available_length(self, *_: object) -> int:
        return len(self.tokens)

    def lease_kv(self, *_: object) -> LeasedKV:
        table = self.reservation.block_table
        return LeasedKV(table.page_ranges(len(self.tokens)), table.retain())

    def release_lease(self, lease: Lease) -> None:
        lease.release()


def compare(setup: HandoffSetup, gigabits: Sequence[float], repeats: int) -> Iterator[Figure]:
    """Measures a link of each speed in Gb/s. One of infinite speed only delays."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ExitStack() as stack:
        processes = [psutil.Process()]

        def start(main: Callable[..., None], *args: object) -> Connection:
            near, far = context.Pipe()
            process = context.Process(target=main, args=(far, *args), daemon=True)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            processes.append(psutil.Process(process.pid))
            far.close()
            return stack.enter_context(near)

        source, links = start(_run_source, setup), start(_run_links)
        ports = source.recv()

        async def measure() -> list[Figure]:
            reader, figures = OneSequenceWorker(setup, "reader"), []
            with closing(reader.transport), closing(reader.copier):
                for speed in gigabits:
                    links.send((speed * 1e9 / 8, *ports))
                    seconds = await _measure(reader, source, links.recv(), processes, repeats)
                    figures += _figures(seconds, speed, NUM_BUFFERS * reader.chunk_bytes)
            return figures

        yield from asyncio.run(measure())


async def _measure(
    reader: OneSequenceWorker,
    source: Connection,
    ports: tuple[int, int],
    processes: Sequence[psutil.Process],
    repeats: int,
) -> dict[str, float]:
    """Returns the median seconds of each stage and handoff, and a handoff's mean CPU time."""
    agent, metadata = reader.transfer_agent, ports[1].to_bytes(2, "little")
    peer = Peer(id="source", address=f"{_HOST}:{ports[0]}")
    request = Request.from_submit("", 0, Submit(tokens=reader.tokens.tobytes(), prefill_peer=peer))
    request.pull_reservation = reader.reservation
    request.block_table = reader.reservation.block_table
    remote = RemoteRank("source", _HOST, metadata)
    ranges = [(each.offset, each.offset, reader.chunk_bytes) for each in reader.extents]
    runs, cpu_seconds = defaultdict(list), []
    for _ in range(1 + repeats):  # the first round connects, and touches all memory
        source.send(metadata)
        runs["gather"].append(source.recv())
        runs["read"].append(await _time(reader.transport.read(remote, [each]) for each in ranges))
        runs["scatter"].append(await _time(reader.copier.scatter([e]) for e in reader.extents))
        for name, depth in ("serial", 1), ("pipelined", MAX_BUFFERS_PER_PULL):
            reader.rank.fill(_OTHER_KV)
            agent.max_chunks_in_flight, cpu_before = depth, _cpu_seconds(processes)
            runs[name].append(await _time(iter([agent.pull(request)])))
            cpu_used = _cpu_seconds(processes) - cpu_before
            if agent.counts["recomputed"] or not reader.rank.holds(_KV):
                raise WrongBytesError(f"the {name} handoff left wrong bytes")
        cpu_seconds.append(cpu_used)
    seconds = {name: median(each[1:]) for name, each in runs.items()}
    return seconds | {"cpu": sum(cpu_seconds[1:]) / repeats}


def _figures(seconds: dict[str, float], gigabits: float, num_bytes: int) -> list[Figure]:
    link = f"{gigabits:g} Gb/s" if gigabits < inf else "unlimited speed"
    slowest, cores = max(seconds[stage] for stage in _STAGES), len(os.sched_getaffinity(0))
    ms = {name: f"{value * 1e3:.1f} ms" for name, value in seconds.items()}
    alone = ", ".join(f"{stage} {ms[stage]}" for stage in _STAGES)
    used = f"{ms['pipelined']}, with {ms['cpu']} of CPU time on {cores} cores"
    return [
        Figure(f"Slowest stage, {num_bytes / 2**20:.3g} MiB, {link}", slowest * 1e3, " ms", alone),
        Figure("  the handoff takes", seconds["pipelined"] / slowest, "x", used, most=TARGET),
        Figure("  with one chunk in flight", seconds["serial"] / slowest, "x", ms["serial"]),
    ]


async def _time(work: Iterator[Awaitable[Any]]) -> float:
    began = perf_counter()
    await asyncio.gather(*work)
    return perf_counter() - began


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _run_source(parent: Connection, setup: HandoffSetup) -> None:
    """Serves pulls. For each message, it offers the given address, and times its gathers alone."""

    async def serve() -> None:
        source, server = OneSequenceWorker(setup, "source"), grpc.aio.server()
        source.rank.fill(_KV)
        add_WorkerServicer_to_server(WorkerService(cast(WorkerCore, source), _TOKEN), server)
        port = server.add_insecure_port(f"{_HOST}:0")
        await server.start()
        parent.send((port, int.from_bytes(source.transport.metadata, "little")))
        while True:
            source.transport.metadata = await asyncio.to_thread(parent.recv)
            parent.send(await _time(source.copier.gather([each]) for each in source.extents))

    with suppress(EOFError):
        asyncio.run(serve())


def _run_links(parent: Connection) -> None:
    """For each message, opens a link to the source's gRPC port and to its transport's."""
    with suppress(EOFError):
        while True:
            bytes_per_second, grpc_port, data_port = parent.recv()
            control, data = (DelayedLink(DELAY_SECONDS, each) for each in (inf, bytes_per_second))
            parent.send((control.relay(grpc_port), data.relay(data_port)))
