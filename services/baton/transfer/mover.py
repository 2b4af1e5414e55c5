"""Both ends of a handoff.

    reader                                 source
    open: tokens, what it has  ──────▶     waits for the next chunk, gathers it into a slot
                               ◀──────     offer
    reads into a slot of its own  ◀══▶
    read                       ──────▶     frees the slot
                               ◀──────     confirmed
    scatters into its pages

A one-sided read cannot tell that its source was reused, so nothing reaches a page unconfirmed.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from baton.cache.pool import Lease
from baton.engine.loop import Engine
from baton.engine.request import Request
from baton.transfer import wire
from baton.transfer.staging import StagingRing
from baton.transfer.transport import Transport
from baton_proto.rpc import Stream
from baton_proto.v1.worker_pb2 import Offer, Open, Peer, PullReply, PullRequest, Transfer

log = logging.getLogger(__name__)

PullStream = Stream[PullRequest, PullReply]
Dial = Callable[[Peer], AbstractAsyncContextManager[PullStream]]


class Refused(ConnectionError):
    """The other side of a handoff is not who, or not what, it should be."""


@dataclass
class Mover:
    worker_id: str
    fingerprint: str
    engine: Engine
    ring: StagingRing
    transport: Transport
    dial: Dial
    timeout: float  # for one chunk

    def __post_init__(self) -> None:
        self._groups = self.engine.scheduler.cache.groups

    async def pull(self, request: Request) -> Transfer:
        """Fetches what the request lacks of its prompt. A failure only makes the result shorter."""
        peer, start = request.source, request.scheduled
        assert peer
        done = Transfer(transport=self.transport.name)
        if start == request.prompt_length:
            return done
        opening = Open(
            request_id=request.id,
            reader_id=self.worker_id,
            source_id=peer.id,
            fingerprint=self.fingerprint,
            tokens=request.prompt.astype("<i4", copy=False).tobytes(),
            cache_salt=request.salt,
            start=start,
            slot_bytes=self.ring.slot_bytes,
        )
        try:
            async with self.dial(peer) as stream:
                await stream.send(PullRequest(open=opening))
                while start + done.tokens < request.prompt_length:
                    offer = (await stream.receive()).offer
                    await self._take(request, offer, stream, done)
        except (ConnectionError, TimeoutError) as error:
            done.recomputed_tokens = request.prompt_length - start - done.tokens
            log.warning(
                "recomputing %d tokens that did not come from %s: %s",
                done.recomputed_tokens,
                peer.id,
                str(error) or f"a chunk took over {self.timeout:g} s",
            )
        return done

    async def serve(self, stream: Stream[PullReply, PullRequest]) -> None:
        """Offers a reader what it lacks, each chunk as soon as it has been computed."""
        opening = (await stream.receive()).open
        if (opening.source_id, opening.fingerprint) != (self.worker_id, self.fingerprint):
            raise Refused(f"{self.worker_id} is not the worker, or has not the model, asked for")
        prefix = opening.request_id, np.frombuffer(opening.tokens, "<i4"), opening.cache_salt
        total = len(prefix[1])
        most = min(self.ring.slot_bytes, opening.slot_bytes) // wire.token_bytes(self._groups)
        position = opening.start
        while position < total:
            await self.engine.wait_for_kv(*prefix, beyond=position)
            async with self.ring.slot(opening.reader_id) as slot:
                lease, length, _ = self.engine.scheduler.find_kv(*prefix)
                chunk = range(position, min(length, position + most))
                if not chunk:
                    lease.release()
                    return
                began = perf_counter()
                extents, _ = wire.lay_out(self._groups, lease, chunk, total, slot.offset)
                await slot.during(self._releasing(lease, self.engine.device.gather(extents)))
                offer = Offer(
                    end=chunk.stop,
                    offset=slot.offset,
                    generation=slot.generation,
                    gather_seconds=perf_counter() - began,
                    transport_metadata=self.transport.metadata,
                )
                async with asyncio.timeout(self.timeout):
                    await stream.send(PullReply(offer=offer))
                    if (await stream.receive()).read != slot.generation:
                        raise Refused("the reader answered for another chunk")
            await stream.send(PullReply(confirmed=slot.generation))
            position = chunk.stop

    async def _take(
        self, request: Request, offer: Offer, stream: PullStream, done: Transfer
    ) -> None:
        peer, lease, total = request.source, request.lease, request.prompt_length
        assert peer
        assert lease
        chunk = range(request.scheduled + done.tokens, offer.end)
        began = perf_counter()
        async with asyncio.timeout(self.timeout) as deadline, self.ring.slot(peer.id) as slot:
            extents, size = wire.lay_out(self._groups, lease, chunk, total, slot.offset)
            if not chunk or chunk.stop > total or size > self.ring.slot_bytes:
                raise Refused(f"it offered positions {chunk.start} to {chunk.stop} of {total}")
            lane = await slot.during(
                self.transport.read(peer, offer.transport_metadata, offer.offset, slot.offset, size)
            )
            await stream.send(PullRequest(read=offer.generation))
            if (await stream.receive()).confirmed != offer.generation:
                raise Refused("it confirmed another chunk")
            # Recomputing must not begin while a scatter is still writing the same rows.
            deadline.reschedule(None)
            await slot.during(self._releasing(lease.hold(), self.engine.device.scatter(extents)))
        done.tokens += len(chunk)
        done.bytes += size
        done.seconds += offer.gather_seconds + perf_counter() - began
        done.lane = lane

    def _releasing(self, lease: Lease, copy: asyncio.Future[None]) -> asyncio.Future[None]:
        copy.add_done_callback(lambda _: self.engine.release(lease))
        return copy
