"""The source's side of a pull, which `protocol` describes."""

import asyncio
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from baton.engine.stats import LatencyEstimator
from baton.scheduler.kv_access import LeasedKV
from baton.transfer.protocol import BusyTimer, PullEndpoint, PullFailed, ServeStream, run_stages
from baton.transfer.staging import PullBuffers, StagingBuffer
from baton.transfer.wire import KVChunk, drafter_fingerprint
from baton_proto.v1 import worker_pb2 as pb


@dataclass(frozen=True)
class _OfferedChunk:
    """A chunk that waits in its buffer until the reader has read it."""

    buffer: StagingBuffer
    num_bytes: int  # with one copy of each KV head
    start_time: float  # of its gather
    deadline: float


class PullSource:
    """Serves one pull in two stages: one gathers and offers chunks, and one confirms reads."""

    def __init__(
        self,
        local: PullEndpoint,
        stream: ServeStream,
        header: pb.PullHeader,
        latency: LatencyEstimator,
    ) -> None:
        self._local, self._stream, self._header = local, stream, header
        self._tokens = np.frombuffer(header.tokens, "<i4")
        self._kv_key = header.attempt_id, self._tokens, header.cache_salt
        self._position = min(header.starts)  # where the next chunk begins
        drafter = drafter_fingerprint(local.kv.kv_groups)
        self._has_same_drafter = bool(drafter) and drafter == header.drafter_fingerprint
        limit = max(1, header.max_chunks_in_flight)
        self._buffers = PullBuffers(local.ring, "offer", header.reader_id, limit)
        self._offered: asyncio.Queue[_OfferedChunk | None] = asyncio.Queue()
        self._timer = BusyTimer(latency)
        self._send_lock = asyncio.Lock()

    async def run(self) -> None:
        """Returns once the reader has read everything. If KV is missing, it gets what precedes."""
        with closing(self._buffers), closing(self._timer):
            await run_stages(self._offer_chunks(), self._confirm_reads())
        if self._position < len(self._tokens):
            raise PullFailed(f"the source no longer has KV from position {self._position}")

    async def _offer_chunks(self) -> None:
        local = self._local
        while self._position < len(self._tokens):
            await self._wait_for_kv()
            buffer = await self._buffers.acquire()
            positions, has_draft_kv = self._next_positions()
            chunk, start_time = self._cut_chunk(positions, has_draft_kv), local.clock()
            leased = chunk.positions and local.kv.lease_kv(
                *self._kv_key, chunk.positions_by_group()
            )
            if not leased:
                break
            offer = await self._gather(chunk, leased, buffer)
            offer.gather_seconds, offer.has_draft_kv = local.clock() - start_time, has_draft_kv
            offered = _OfferedChunk(buffer, chunk.size(1), start_time, local.deadline())
            self._offered.put_nowait(offered)
            await self._send(pb.PullResponse(offer=offer))
            self._position = offer.end
        self._offered.put_nowait(None)

    async def _confirm_reads(self) -> None:
        while offered := await self._offered.get():
            async with asyncio.timeout_at(offered.deadline):
                if (await self._stream.receive()).read_done != offered.buffer.id:
                    raise PullFailed("the reader acknowledged a different chunk")
            self._timer.add(offered.num_bytes, offered.start_time, self._local.clock())
            self._buffers.release(offered.buffer)
            await self._send(pb.PullResponse(confirmed=offered.buffer.id))

    async def _wait_for_kv(self) -> None:
        """Waits for the next position's KV, with heartbeats so that the reader does not give up."""
        task = asyncio.ensure_future(self._local.kv.wait_for_kv(*self._kv_key, self._position))
        try:
            while (await asyncio.wait([task], timeout=self._header.timeout_seconds / 3 or None))[1]:
                await self._send(pb.PullResponse(computing=True))
            task.result()
        finally:
            task.cancel()

    def _next_positions(self) -> tuple[range, bool]:
        """Returns computed positions that all have draft KV to send, or all lack it, and which."""
        kv, start = self._local.kv, self._position
        end = kv.available_length(*self._kv_key)
        wanted = range(max(start, self._header.draft_start), end)
        runs = kv.valid_draft_kv(*self._kv_key, wanted) if self._has_same_drafter and wanted else ()
        if runs and runs[0].start == wanted.start:
            return range(start, runs[0].stop), True
        return range(start, runs[0].start if runs else end), False

    def _cut_chunk(self, positions: range, has_draft_kv: bool) -> KVChunk:
        """Returns as much of `positions` as fits the staging buffers of both workers."""
        local, header = self._local, self._header
        return local.chunk(header, positions, has_draft_kv=has_draft_kv).truncate_to_fit(
            (len(local.ranks), local.ring.buffer_bytes), (header.tp_size, header.buffer_bytes)
        )

    async def _gather(
        self, chunk: KVChunk, leased: LeasedKV, buffer: StagingBuffer
    ) -> pb.ChunkOffer:
        """Gathers a chunk into `buffer` on the ranks that will be read, and returns its offer."""
        local = self._local
        extents = local.extents(chunk, leased.page_ranges, buffer)
        # The buffer's id is the offer's, so the reader chooses the same copy of each KV head.
        source_ranks = chunk.source_ranks(len(local.ranks), self._header.tp_size, replica=buffer.id)
        gathers = [local.ranks[rank].copier.gather(extents) for rank in source_ranks]
        results = await local.await_copies(gathers, buffer, leased.lease)
        checksums = dict(zip(source_ranks, results, strict=True))
        offer = pb.ChunkOffer(end=chunk.positions.stop, offset=buffer.offset, id=buffer.id)
        for index, rank in enumerate(local.ranks):
            source = offer.sources.add()
            if index in checksums:
                source.transport_metadata, source.host = rank.transport.metadata, rank.host
                for heads in checksums[index]:
                    source.checksums.add(heads=heads)
        return offer

    async def _send(self, response: pb.PullResponse) -> None:
        async with asyncio.timeout(self._local.timeout), self._send_lock:
            await self._stream.send(response)
