"""A worker's entry point for KV transfers. Every worker can be both a reader and a source."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from baton.cache.pool import Ints
from baton.cache.spec import target_groups
from baton.engine.stats import LatencyEstimator
from baton.scheduler.kv_access import KVAccess
from baton.scheduler.request import Request
from baton.transfer import wire
from baton.transfer.chunk_sizer import HandoffChunkSizer
from baton.transfer.protocol import PullDialer, PullEndpoint, PullFailed, ServeStream
from baton.transfer.reader import PullReader, WrongChecksum
from baton.transfer.source import PullSource
from baton.transfer.staging import MAX_BUFFERS_PER_PULL, StagingRing
from baton.transfer.transport import TCP, TransferRank
from baton_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

QUERY_TIMEOUT_SECONDS = 1  # short, because a prefix can be computed instead
SMALL_TRANSFER_BYTES = 2**20  # up to this size, a transfer's time is taken to be all fixed latency
# The source may learn of an aborted request before the reader does, which then sees a failed pull.
# So the reader waits this long for an abort before it counts and logs a failure.
_ABORT_GRACE_SECONDS = 0.1


@dataclass
class KVTransferAgent:
    """Pulls KV from other workers, and serves their pulls, for all TP ranks of one replica."""

    dp_group_id: str
    fingerprint: str  # from `wire.fingerprint`; the peer's must be equal
    kv: KVAccess
    clock: Callable[[], float]
    ring: StagingRing
    ranks: Sequence[TransferRank]
    dial: PullDialer
    timeout: float  # in seconds, for one chunk and for any message from a peer
    max_chunks_in_flight: int = MAX_BUFFERS_PER_PULL  # on each side of this worker's pulls
    counts: Counter[str] = field(default_factory=Counter)  # totals of all pulls, for the metrics

    def __post_init__(self) -> None:
        # The time of a transfer by its bytes, as a reader and as a source.
        self.latency = LatencyEstimator(SMALL_TRANSFER_BYTES, self.clock)
        self.serve_latency = LatencyEstimator(SMALL_TRANSFER_BYTES, self.clock)

    @property
    def _endpoint(self) -> PullEndpoint:
        return PullEndpoint(self.kv, self.clock, self.ring, self.ranks, self.timeout)

    # The reader's side.

    async def pull(self, request: Request) -> pb.TransferStats:
        """Fills an admitted request's pages with the KV that it lacks, from `request.pull_source`.

        A failure does not raise. The result counts the tokens that must be computed here instead.
        """
        peer, reservation = request.pull_source, request.pull_reservation
        position = total = request.num_prompt_tokens
        assert peer
        assert reservation
        stats = pb.TransferStats(transport=self.ranks[0].transport.name)
        header = self._header(peer, request, request.prompt_tokens)
        num_own = len(target_groups(self.kv.kv_groups))
        header.drafter_fingerprint = wire.drafter_fingerprint(self.kv.kv_groups)
        header.draft_start = min(reservation.first_missing[num_own:], default=total)
        # A model with only windows or states needs no early position, but its drafter does.
        header.starts.extend(
            min(n, header.draft_start) for n in reservation.first_missing[:num_own]
        )
        reader = PullReader(self._endpoint, request, header, self.latency)
        try:
            if reader.position < total:
                await reader.run(self.dial)
        except (ConnectionError, TimeoutError) as error:
            self.counts["damaged"] += isinstance(error, WrongChecksum)
            await asyncio.sleep(_ABORT_GRACE_SECONDS)
            # A snapshot comes last, and what arrived before it is useless without it.
            position = reservation.match.length if self.kv.needs_snapshots else reader.position
            stats.recomputed_tokens = total - position
            reason = str(error) or f"a chunk took over {self.timeout:g} s"
            message = "recomputing %d tokens that did not come from %s: %s"
            log.warning(message, stats.recomputed_tokens, peer.id, reason)
        if lanes := reader.lanes:  # different ranks and chunks may have used different ones
            transports = {TCP if lane == TCP else stats.transport for lane in lanes}
            stats.transport, stats.lane = ", ".join(sorted(transports)), ", ".join(sorted(lanes))
        stats.bytes, stats.seconds = reader.num_bytes, reader.timer.seconds
        tokens = stats.tokens = max(0, position - reservation.num_hit_tokens)
        self.counts.update(tokens=tokens, bytes=stats.bytes, recomputed=stats.recomputed_tokens)
        self.counts["fetched"] += tokens * request.is_prefix_fetch
        return stats

    async def query_match_length(self, peer: pb.Peer, request: Request) -> int:
        """Asks a peer how many of the request's tokens it has cached. Any failure counts as 0."""
        tokens, timeout = request.reusable_tokens, min(self.timeout, QUERY_TIMEOUT_SECONDS)
        try:
            async with self.dial(peer) as stream, asyncio.timeout(timeout):
                await stream.send(pb.PullRequest(query_length=self._header(peer, request, tokens)))
                return min((await stream.receive()).length, len(tokens))
        except (ConnectionError, TimeoutError) as error:
            reason = str(error) or "the peer did not respond in time"
            log.warning("computing a prefix that could not be fetched from %s: %s", peer.id, reason)
            return 0

    def _header(self, peer: pb.Peer, request: Request, tokens: Ints) -> pb.PullHeader:
        return pb.PullHeader(
            attempt_id=request.id,
            reader_id=self.dp_group_id,
            source_id=peer.id,
            fingerprint=self.fingerprint,
            tokens=tokens.astype("<i4", copy=False).tobytes(),
            cache_salt=request.cache_salt,
            buffer_bytes=self.ring.buffer_bytes,
            tp_size=len(self.ranks),
            timeout_seconds=self.timeout,
            max_chunks_in_flight=self.max_chunks_in_flight,
        )

    # The source's side.

    def chunk_sizer(self) -> HandoffChunkSizer | None:
        """Returns the sizer of a prompt that a peer will pull, or None without recent transfers."""
        token_bytes = sum(group.token_bytes for group in self.kv.kv_groups if group.is_full_attn)
        per_token = self.serve_latency.estimate()[1] * token_bytes
        return HandoffChunkSizer(per_token) if per_token else None

    async def serve(self, stream: ServeStream) -> None:
        """Serves one `Pull` call, and offers each chunk as soon as it has been computed."""
        first = await stream.receive()
        header = first.query_length if first.HasField("query_length") else first.open
        if (header.source_id, header.fingerprint) != (self.dp_group_id, self.fingerprint):
            raise PullFailed(f"{self.dp_group_id} is not the expected worker or model")
        if first.HasField("query_length"):
            tokens = np.frombuffer(header.tokens, "<i4")
            length = await self.kv.prepare_prefix(tokens, header.cache_salt)
            await stream.send(pb.PullResponse(length=length))
            return
        if len(header.starts) != len(target_groups(self.kv.kv_groups)) or not header.tp_size:
            raise PullFailed(f"{header.reader_id} sent no TP size, or not one start per KV group")
        await PullSource(self._endpoint, stream, header, self.serve_latency).run()
