"""The protocol by which a reader pulls a prefix from a source, and what both of its sides use.

In a handoff the reader is the decode worker, and the source is the prefill worker. In a prefix
fetch they can be any two workers. After the opening message, each chunk takes these steps:

    reader                                       source
    open: the tokens, and what it lacks  ────▶   waits until the next chunk is computed
                                                 gathers it into a staging buffer
                                         ◀────   offer: its address and checksums
    reads it into a buffer of its own    ◀═══▶   (the transport)
    read_done                            ────▶   frees the buffer
                                         ◀────   confirmed
    scatters it into its pages, and compares the checksums

The steps form a pipeline, so one chunk is gathered while earlier ones are read and scattered. Each
*stage* is a coroutine that takes chunks from a queue, in order, until it gets None. Only the stage
that takes a staging buffer ever waits for one, so a chunk that has its buffers always finishes.

A one-sided read cannot detect that the source timed out and reused its buffer. The reader therefore
scatters nothing before the source has confirmed the read.

If both workers have the same drafter, a chunk also carries the drafter's KV, provided that the
source has it. A chunk ends where that changes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from math import inf
from typing import Any, TypeVar

from baton.cache.pool import Lease, PageRange
from baton.engine.executor import Checksums, StagingExtent
from baton.engine.stats import LatencyEstimator
from baton.scheduler.kv_access import KVAccess
from baton.transfer.staging import StagingBuffer, StagingRing
from baton.transfer.transport import TransferRank
from baton.transfer.wire import ChunkLocation, KVChunk
from baton_proto.rpc import DuplexStream
from baton_proto.v1 import worker_pb2 as pb

T = TypeVar("T")

PullStream = DuplexStream[pb.PullRequest, pb.PullResponse]  # the reader's end
ServeStream = DuplexStream[pb.PullResponse, pb.PullRequest]  # the source's end
PullDialer = Callable[[pb.Peer], AbstractAsyncContextManager[PullStream]]


class PullFailed(ConnectionError):
    """A pull cannot continue, because of a wrong peer, missing or corrupt KV, or a bad message."""


@dataclass
class PullEndpoint:
    """The parts of a worker that either side of a pull uses."""

    kv: KVAccess
    clock: Callable[[], float]
    ring: StagingRing
    ranks: Sequence[TransferRank]
    timeout: float  # in seconds, for one chunk and for any message from a peer

    def deadline(self) -> float:
        """Returns the event loop's time at which a chunk that starts now has timed out."""
        return asyncio.get_running_loop().time() + self.timeout

    def chunk(self, header: pb.PullHeader, positions: range, *, has_draft_kv: bool) -> KVChunk:
        """Returns a chunk of the pull that `header` has opened, in this worker's own groups."""
        groups, total = self.kv.kv_groups, len(header.tokens) // 4
        draft_start = header.draft_start if has_draft_kv else total
        starts = [*header.starts, *[draft_start] * (len(groups) - len(header.starts))]
        return KVChunk(groups, positions, total, starts)

    def extents(
        self, chunk: KVChunk, ranges: Sequence[PageRange], buffer: StagingBuffer
    ) -> list[StagingExtent]:
        """Returns each rank's copies between the pages `ranges` and `buffer`."""
        location = ChunkLocation(len(self.ranks), buffer.offset)
        skipped = [page_range.num_skipped_pages for page_range in ranges]
        return chunk.extents([page_range.pages for page_range in ranges], location, skipped)

    def await_copies(
        self, copies: Iterable[Awaitable[Checksums]], buffer: StagingBuffer, lease: Lease
    ) -> Awaitable[list[Checksums]]:
        """Holds the buffer and the lease until all copies end, even if the caller is canceled."""
        ended = asyncio.ensure_future(wait_for_all(copies))
        ended.add_done_callback(lambda _: self.kv.release_lease(lease))
        return buffer.track_copy(ended)


class BusyTimer:
    """Measures the time during which a pull has any chunk in flight.

    Each run of overlapping chunks is one sample for `latency`. The estimate therefore counts the
    round trips once, and each byte at the speed of the slowest stage.
    """

    def __init__(self, latency: LatencyEstimator) -> None:
        self.seconds = 0.0
        self._latency = latency
        self._run_bytes, self._run_seconds, self._run_end = 0, 0.0, -inf

    def add(self, num_bytes: int, start_time: float, end_time: float) -> None:
        """Records a finished chunk. Chunks finish in order."""
        if start_time > self._run_end:
            self.close()
        seconds = end_time - max(start_time, self._run_end)
        self.seconds += seconds
        self._run_bytes += num_bytes
        self._run_seconds += seconds
        self._run_end = end_time

    def close(self) -> None:
        """Ends the current run."""
        if self._run_bytes:
            self._latency.add(self._run_bytes, self._run_seconds)
        self._run_bytes, self._run_seconds = 0, 0.0


async def run_stages(*stages: Coroutine[Any, Any, None]) -> None:
    """Runs the stages until all have ended. The first error cancels the rest, and is raised.

    Python 3.11's `TaskGroup` would lose an abort that coincides with an error.
    """
    tasks = [asyncio.create_task(stage) for stage in stages]
    try:
        await asyncio.gather(*tasks)
    finally:
        if canceled := [task for task in tasks if task.cancel()]:
            await asyncio.wait(canceled)


async def wait_for_all(copies: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but raises only after every copy has ended, and so stopped writing."""
    futures = [asyncio.ensure_future(copy) for copy in copies]
    await asyncio.gather(*futures, return_exceptions=True)
    return [future.result() for future in futures]
