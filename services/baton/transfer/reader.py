"""The reader's side of a pull, which `protocol` describes."""

import asyncio
from collections import deque
from contextlib import closing
from dataclasses import dataclass

from baton.engine.stats import LatencyEstimator
from baton.scheduler.request import Request
from baton.transfer.protocol import (
    BusyTimer,
    PullDialer,
    PullEndpoint,
    PullFailed,
    PullStream,
    run_stages,
    wait_for_all,
)
from baton.transfer.staging import PullBuffers, StagingBuffer, may_go_unawaited
from baton.transfer.transport import RemoteRank, rank_name
from baton.transfer.wire import ChunkLocation, KVChunk
from baton_proto.v1 import worker_pb2 as pb


class WrongChecksum(PullFailed):
    """A chunk was damaged between the source's pages and the reader's."""


@dataclass(frozen=True)
class _ChunkToRead:
    """A chunk that the source has offered."""

    chunk: KVChunk
    offer: pb.ChunkOffer
    start_time: float  # of its gather on the source
    deadline: float


@dataclass(frozen=True)
class _ChunkRead:
    """A chunk whose read into `buffer` has started."""

    offered: _ChunkToRead
    buffer: StagingBuffer
    num_bytes: int
    lanes: asyncio.Future[list[str]]  # done when the read has ended


class PullReader:
    """Pulls one request's KV in four stages: receive, read, acknowledge and scatter."""

    def __init__(
        self,
        local: PullEndpoint,
        request: Request,
        header: pb.PullHeader,
        latency: LatencyEstimator,
    ) -> None:
        assert request.pull_source
        assert request.block_table
        self.position = min(header.starts)  # up to which the pages have verified KV
        self.num_bytes = 0
        self.lanes: set[str] = set()
        self.timer = BusyTimer(latency)
        self._local, self._header = local, header
        self._peer, self._table = request.pull_source, request.block_table
        self._total = request.num_prompt_tokens
        self._buffers = PullBuffers(local.ring, "read", self._peer.id, header.max_chunks_in_flight)
        # A chunk passes through these queues in this order.
        self._offered: asyncio.Queue[_ChunkToRead | None] = asyncio.Queue()
        self._reading: asyncio.Queue[_ChunkRead | None] = asyncio.Queue()
        self._acknowledged: deque[_ChunkRead] = deque()
        self._confirmed: asyncio.Queue[_ChunkRead | None] = asyncio.Queue()

    async def run(self, dial: PullDialer) -> None:
        """Advances `position` to the prompt's end, or raises `ConnectionError` or `TimeoutError`.

        A scatter cannot be canceled, and the recompute after a failure writes the same rows. So
        scatters run in the caller's task, where neither a timeout nor a lost peer interrupts them.
        """
        exchange = may_go_unawaited(asyncio.create_task(self._exchange(dial)))
        exchange.add_done_callback(lambda _: self._confirmed.put_nowait(None))
        try:
            with closing(self.timer):
                while read := await self._confirmed.get():
                    await self._scatter(read)
            await exchange
        finally:
            exchange.cancel()
            # Its stages may use the buffers until they have stopped.
            exchange.add_done_callback(lambda _: self._buffers.close())

    async def _exchange(self, dial: PullDialer) -> None:
        """Runs the stages that involve the source."""
        async with dial(self._peer) as stream:
            async with asyncio.timeout(self._local.timeout):
                await stream.send(pb.PullRequest(open=self._header))
            await run_stages(self._receive(stream), self._start_reads(), self._acknowledge(stream))

    async def _receive(self, stream: PullStream) -> None:
        offered_end = confirmed_end = self.position
        while confirmed_end < self._total:
            async with asyncio.timeout(self._local.timeout):
                response = await stream.receive()
            if response.HasField("confirmed"):
                read = self._acknowledged.popleft() if self._acknowledged else None
                if not read or read.offered.offer.id != response.confirmed:
                    raise PullFailed("the source confirmed a different chunk than the one read")
                self._confirmed.put_nowait(read)
                confirmed_end = read.offered.offer.end
            elif not response.computing:
                self._offered.put_nowait(self._accept(response.offer, offered_end))
                offered_end = response.offer.end
        self._offered.put_nowait(None)

    async def _start_reads(self) -> None:
        """Starts each read without waiting for the last, so the link is busy during round trips."""
        while offered := await self._offered.get():
            async with asyncio.timeout_at(offered.deadline):
                buffer = await self._buffers.acquire()
            self._reading.put_nowait(self._start_read(offered, buffer))
        self._reading.put_nowait(None)

    def _start_read(self, offered: _ChunkToRead, buffer: StagingBuffer) -> _ChunkRead:
        offer, ranks = offered.offer, self._local.ranks
        at_source = ChunkLocation(len(offer.sources), offer.offset)
        at_reader = ChunkLocation(len(ranks), buffer.offset)
        # `replica` is not a DP replica. It selects among the source ranks that have copies of a
        # KV head, modulo their number, so passing the growing offer id rotates among them.
        reads = offered.chunk.reads(at_source, at_reader, replica=offer.id)
        transfers = (
            ranks[reader].transport.read(_remote_rank(self._peer, offer, source), ranges)
            for (source, reader), ranges in reads.items()
        )
        num_bytes = sum(size for ranges in reads.values() for _, _, size in ranges)
        lanes = buffer.track_copy(wait_for_all(transfers))
        return _ChunkRead(offered, buffer, num_bytes, lanes)

    async def _acknowledge(self, stream: PullStream) -> None:
        while read := await self._reading.get():
            async with asyncio.timeout_at(read.offered.deadline):
                await read.lanes
                self._acknowledged.append(read)
                await stream.send(pb.PullRequest(read_done=read.offered.offer.id))

    async def _scatter(self, read: _ChunkRead) -> None:
        """Copies a confirmed chunk into the request's pages, and verifies it."""
        local, chunk, offer = self._local, read.offered.chunk, read.offered.offer
        page_ranges = self._table.page_ranges(self._total)
        extents = local.extents(chunk, page_ranges, read.buffer)
        scatters = [rank.copier.scatter(extents) for rank in local.ranks]
        received = await local.await_copies(scatters, read.buffer, self._table.retain())
        self._buffers.release(read.buffer)
        sent = [[list(group.heads) for group in source.checksums] for source in offer.sources]
        if route := chunk.find_checksum_mismatch(sent, received, replica=offer.id):
            raise WrongChecksum(f"a chunk from source rank {route.source} has the wrong checksum")
        if offer.has_draft_kv:
            local.kv.mark_draft_kv(page_ranges, chunk.positions_by_group()[-1])
        self.position = offer.end
        self.num_bytes += read.num_bytes
        self.lanes.update(read.lanes.result())
        self.timer.add(read.num_bytes, read.offered.start_time, local.clock())

    def _accept(self, offer: pb.ChunkOffer, start: int) -> _ChunkToRead:
        """Checks the offer of the chunk that begins at `start`."""
        local, total = self._local, self._total
        chunk = local.chunk(self._header, range(start, offer.end), has_draft_kv=offer.has_draft_kv)
        fits = chunk.size(len(local.ranks)) <= local.ring.buffer_bytes
        if not (start < offer.end <= total and fits and offer.sources):
            raise PullFailed(f"invalid offer of positions {start} to {offer.end} of {total}")
        return _ChunkToRead(chunk, offer, local.clock() - offer.gather_seconds, local.deadline())


def _remote_rank(peer: pb.Peer, offer: pb.ChunkOffer, rank: int) -> RemoteRank:
    source, name = offer.sources[rank], rank_name(peer.id, rank)
    host, _, port = peer.address.rpartition(":")
    host = host.strip("[]")
    address = (host, int(port)) if port.isdecimal() else None
    return RemoteRank(name, source.host or host, source.transport_metadata, address)
