"""The simulated network: streams and one-sided reads with seeded delays and injected faults."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.transfer.transport import ByteRange, RemoteRank
from baton_proto.rpc import StreamClosed

LATENCY_SECONDS = 0.0005


class PauseGate(asyncio.Event):
    """Blocks whatever passes through it while it is clear, to simulate a frozen process or link."""

    def __init__(self) -> None:
        super().__init__()
        self.set()


@dataclass
class SteadyLink:
    """A link with a fixed one-way delay and speed, for runs that measure time."""

    delay: float
    bytes_per_second: float
    _busy_until: float = 0

    def read_seconds(self, num_bytes: int) -> float:
        """Queues a read behind the earlier ones, and returns how long it takes from now."""
        now = asyncio.get_running_loop().time()
        start = max(now + self.delay, self._busy_until)
        self._busy_until = start + num_bytes / self.bytes_per_second
        return self._busy_until + self.delay - now


class StreamEnd:
    """One end of a simulated `DuplexStream`. Messages are serialized, and keep their order."""

    other: "StreamEnd"

    def __init__(self, random: Random, gates: Sequence[PauseGate], link: SteadyLink | None) -> None:
        self._random, self._gates, self._link = random, gates, link
        self._inbox: asyncio.Queue[tuple[float, Any]] = asyncio.Queue()
        self._closed = False

    async def send(self, message: Any) -> None:
        if self._closed:
            raise StreamClosed("closed")
        self._post(type(message).FromString(message.SerializeToString()))

    async def receive(self) -> Any:
        due, message = await self._inbox.get()
        await asyncio.sleep(due - asyncio.get_running_loop().time())
        for gate in self._gates:
            await gate.wait()
        if message is None:
            raise StreamClosed("closed")
        return message

    def close(self) -> None:
        self._closed = True
        self._post(None)

    def cut(self) -> None:
        """Breaks the connection in both directions."""
        self.close()
        self.other.close()

    def _post(self, message: Any) -> None:
        delay = self._link.delay if self._link else self._random.expovariate(1 / LATENCY_SECONDS)
        self.other._inbox.put_nowait((asyncio.get_running_loop().time() + delay, message))


def stream_pair(
    random: Random, *gates: PauseGate, link: SteadyLink | None = None
) -> tuple[StreamEnd, StreamEnd]:
    """Returns both ends of a new stream. Its messages wait while any of `gates` is clear."""
    near, far = StreamEnd(random, gates, link), StreamEnd(random, gates, link)
    near.other, far.other = far, near
    return near, far


@dataclass
class Fabric:
    """The simulated RDMA fabric: every rank's staging buffer, and the fault rates of reads."""

    random: Random
    stall_rate: float
    damage_rate: float
    stall_seconds: float
    link: SteadyLink | None = None  # between all workers; without it, delays are random
    buffers: dict[str, NDArray[np.uint8]] = field(default_factory=dict)
    faults: Counter[str] = field(default_factory=Counter)
    # the source and target rank of each read
    reads: list[tuple[str, str]] = field(default_factory=list)
    overlaps: int = 0  # the reads that began while an earlier read into the same target was pending


@dataclass
class FabricTransport:
    """One rank's KV transport over the `Fabric`."""

    fabric: Fabric
    rank_name: str
    name: str = "simulated"
    metadata: bytes = b""
    _pending_reads: dict[int, asyncio.Event] = field(default_factory=dict)

    async def read(self, remote: RemoteRank, ranges: Sequence[ByteRange]) -> str:
        """Copies from a remote buffer. A stalled read ends late, with the source's content by then.

        If a second read has the same target meanwhile, the stalled one completes just after it,
        which is the worst case.
        """
        fabric, (_, target, _) = self.fabric, ranges[0]
        fabric.overlaps += target in self._pending_reads
        completed = self._pending_reads.setdefault(target, asyncio.Event())
        if fabric.link:
            delay = fabric.link.read_seconds(sum(size for _, _, size in ranges))
        else:
            delay = fabric.random.expovariate(1 / LATENCY_SECONDS)
        if fabric.random.random() < fabric.stall_rate:
            fabric.faults["stalls"] += 1
            delay += fabric.stall_seconds * fabric.random.random() ** 3
        with suppress(TimeoutError):
            await asyncio.wait_for(completed.wait(), delay)
        completed.set()
        self._pending_reads.pop(target, None)
        local, remote_buffer = fabric.buffers[self.rank_name], fabric.buffers[remote.name]
        for source, target, size in ranges:
            local[target : target + size] = remote_buffer[source : source + size]
        if fabric.random.random() < fabric.damage_rate:
            fabric.faults["flips"] += 1
            local[target + fabric.random.randrange(size)] ^= 1 << fabric.random.randrange(8)
        fabric.reads.append((remote.name, self.rank_name))
        return self.name
