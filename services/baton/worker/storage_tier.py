"""The storage tier: writes new prefixes from the host tier to storage, and reads them back.

All I/O runs off the event loop, on pages that a lease protects. Any failure is only a cache miss.
"""

import asyncio
import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np

from baton.cache.host.tier import HostPrefix, HostTier
from baton.cache.pool import Ints, PageRange
from baton.cache.storage import StorageBackend
from baton.cache.storage.format import BLOCK_TOKENS, EntryCodec, KeyChain
from baton.cache.storage.prefix_store import PrefixStore
from baton.engine.stats import LatencyEstimator
from baton_proto.prefix import hash_boundaries, prefix_hashes

log = logging.getLogger(__name__)

T = TypeVar("T")

# A long prefix is read in stages of this size, so that a request can use the part that has arrived.
STAGE_TOKENS = 4 * BLOCK_TOKENS
MAX_PINNED_FRACTION = 0.5  # no read or write starts while others pin more of the host's pages
MAX_WRITES = 256  # in progress; as many more can be deferred
BACKOFF_SECONDS = 1  # after a failed read or write, no other of its kind is tried for this long
MAX_ANNOUNCED_PREFIXES = 2**17  # routers are told of only the most recently used ones


class StorageExecutor(Protocol):
    """Runs blocking storage I/O off the event loop. Writes must not delay reads."""

    def __call__(self, work: Callable[[], T], is_write: bool) -> Awaitable[T]: ...


def threaded_executor() -> StorageExecutor:
    """Returns an executor that has separate threads for reads and for writes."""
    threads = ThreadPoolExecutor(4, "storage-read"), ThreadPoolExecutor(1, "storage-write")

    def run(work: Callable[[], T], is_write: bool) -> Awaitable[T]:
        return asyncio.wrap_future(threads[is_write].submit(work))

    return run


@dataclass(frozen=True)
class _Read:
    """A read in progress, which every request that lacks the same block waits for."""

    tokens: Ints  # the prefix that the host will have afterwards
    task: asyncio.Task[bool]  # whether it succeeded
    progress_callbacks: list[Callable[[int], None]]


class StorageTier:
    """Schedules the reads and writes between the host tier and a storage backend."""

    def __init__(
        self,
        backend: StorageBackend,
        codec: EntryCodec,
        host: HostTier,
        executor: StorageExecutor,
        clock: Callable[[], float],
    ) -> None:
        self.counts: Counter[str] = Counter()  # totals for the metrics
        self.latency = LatencyEstimator(0, clock)  # of reads, by tokens
        self.writes: set[asyncio.Task[bool]] = set()  # in progress
        self._store, self._codec = PrefixStore(backend, codec), codec
        self._host, self._executor, self._clock = host, executor, clock
        self._deferred: deque[tuple[Ints, str]] = deque(maxlen=MAX_WRITES)  # these pin no pages
        self._reads: dict[int, _Read] = {}  # by the prefix hash at the first missing position
        # These two are indexed by `is_write`.
        self._backoff_until = {False: 0.0, True: 0.0}
        self._is_failing = {False: False, True: False}
        self._announced: OrderedDict[int, None] = OrderedDict()  # prefix hashes, in LRU order
        self._events: list[tuple[bool, list[int]]] = []

    def all_hashes(self) -> list[int]:
        """Returns the hashes of the prefixes that this worker has recently written or found."""
        return list(self._announced)

    def take_events(self) -> list[tuple[bool, list[int]]]:
        """Returns the changes to `all_hashes` since the last call, as (was added, hashes)."""
        events, self._events = self._events, []
        return events

    def write(self, prefix: HostPrefix) -> None:
        """Starts or defers the write of a prefix, and takes over its lease."""
        if self._can_start_write():
            self._start_write(prefix, is_retry=False)
        else:
            prefix.lease.release()
            self._defer(prefix)

    def retry_deferred_writes(self) -> None:
        """Tries each deferred write once more, because the host never offers a prefix twice."""
        for _ in range(len(self._deferred)):
            if not self._can_start_write():
                return
            if not (prefix := self._host.lease_prefix(*self._deferred[0])):
                # A step is still copying it to the host. That copy's write will call this again.
                self._deferred.rotate(-1)
                continue
            self._deferred.popleft()
            if len(prefix.tokens):
                self._start_write(prefix, is_retry=True)
            else:
                prefix.lease.release()

    async def match_length(self, tokens: Ints, salt: str) -> int:
        """Returns the length of the longest prefix whose entries exist, without reading them."""
        lookup = partial(self._store.match_length, tokens, salt)
        length = await self._run_io(lookup, is_write=False) or 0
        self._announce(tokens, salt, length)
        return length

    async def read(self, tokens: Ints, salt: str, on_progress: Callable[[int], None]) -> None:
        """Reads a stored prefix into the host tier. Concurrent calls share the reads they can.

        `on_progress` gets the length that has been read so far. A failure just ends the call early.
        """
        hashes, keys = prefix_hashes(tokens, salt), KeyChain(self._codec, tokens, salt)
        while (on_host := self._host.match_length(tokens, salt)) < len(tokens):
            if not (read := self._reads.get(read_id := int(hashes[on_host]))):
                end = len(tokens) if self._host.needs_snapshots else on_host + STAGE_TOKENS
                end = len(tokens) if end >= len(tokens) else end - end % BLOCK_TOKENS
                task = asyncio.create_task(self._read(read_id, keys, salt, on_host))
                read = self._reads[read_id] = _Read(tokens[:end], task, [])
            if np.array_equal(read.tokens, tokens[: len(read.tokens)]):
                read.progress_callbacks.append(on_progress)
            if not await asyncio.shield(read.task):
                return
            on_progress(self._host.match_length(tokens, salt))

    async def _read(self, read_id: int, keys: KeyChain, salt: str, on_host: int) -> bool:
        read = self._reads[read_id]
        try:
            if self._pins_too_much():
                return False
            if not (incoming := self._host.reserve(read.tokens, salt)).fits:
                return False
            start_time, num_resets = self._clock(), self._host.num_resets
            fault = await self._load_in_stages(read, keys, incoming.missing, on_host)
            # The prefix begins with pages that the host already had. If the host has been reset
            # meanwhile, a failed step may have left those unfilled.
            if fault != "" or num_resets != self._host.num_resets:
                incoming.cancel()
                self.counts.update([fault] if fault else [])
                if fault == "damaged":
                    log.warning("deleted a damaged entry from storage; its tokens are computed")
                return False
            incoming.publish().release()
            num_tokens = len(read.tokens) - on_host
            if num_tokens >= BLOCK_TOKENS:  # fewer take a whole block's time, and would skew it
                self.latency.add(num_tokens, self._clock() - start_time)
            self.counts["read"] += num_tokens
            return True
        finally:
            del self._reads[read_id]

    async def _load_in_stages(
        self, read: _Read, keys: KeyChain, missing: Sequence[PageRange], on_host: int
    ) -> str | None:
        """Fills the `missing` pages. Returns "" on success, a fault's kind, or None on an error.

        A prefix that needs a snapshot is a single read, whose stages only report progress.
        """
        total, pairs = len(read.tokens), zip(self._host.groups, missing, strict=True)
        first = min((r.positions.start for g, r in pairs if g.is_full_attn), default=total)
        ends = range(max(first, on_host) + STAGE_TOKENS, total, STAGE_TOKENS)
        for start, end in pairwise([first, *ends, total]):
            load = partial(self._load_stage, keys, range(start, end), missing)
            fault, draft_kv = await self._run_io(load, is_write=False) or (None, ())
            if fault != "":
                return fault
            for positions in draft_kv:
                self._host.tree.draft_kv.mark_valid(missing, positions)
            for callback in read.progress_callbacks if end < total else ():
                callback(on_host + (total - on_host) * (end - first) // (total - first))
        return ""

    def _load_stage(
        self, keys: KeyChain, positions: range, missing: Sequence[PageRange]
    ) -> tuple[str, Sequence[range]]:
        """Returns the result of `PrefixStore.load`, and the positions whose draft KV it found."""
        fault = self._store.load(keys, positions, missing)
        return fault, () if fault else self._store.load_draft_kv(keys, positions, missing)

    def _can_start_write(self) -> bool:
        return len(self.writes) < MAX_WRITES and not self._pins_too_much()

    def _pins_too_much(self) -> bool:
        has_other_io = self.writes or len(self._reads) > 1  # a single one may have any size
        return bool(has_other_io) and self._host.pinned_fraction > MAX_PINNED_FRACTION

    def _defer(self, prefix: HostPrefix) -> None:
        self.counts["dropped"] += 1
        self._deferred.append((prefix.tokens, prefix.salt))

    def _start_write(self, prefix: HostPrefix, *, is_retry: bool) -> None:
        def on_done(task: asyncio.Task[bool]) -> None:
            self.writes.remove(task)
            if task.cancelled():
                return
            if task.result():
                self.retry_deferred_writes()
            elif not is_retry:  # endless retries of a bad entry would keep all writes in backoff
                self._defer(prefix)

        self.writes.add(task := asyncio.create_task(self._write(prefix)))
        task.add_done_callback(on_done)

    async def _write(self, prefix: HostPrefix) -> bool:
        num_bytes = await self._run_io(lambda: self._store.save(prefix), is_write=True)
        prefix.lease.release()
        if num_bytes is None:
            return False
        self.counts["written"] += num_bytes
        length = len(prefix.tokens)
        length -= 0 if self._host.needs_snapshots else length % BLOCK_TOKENS
        self._announce(prefix.tokens[:length], prefix.salt, length)
        return True

    async def _run_io(self, work: Callable[[], T], is_write: bool) -> T | None:
        """Returns the result of `work`, or None if it raises or is skipped during a backoff."""

        def unless_backing_off() -> T | None:
            return None if self._clock() < self._backoff_until[is_write] else work()

        try:
            result = await self._executor(unless_backing_off, is_write)
        except Exception as error:  # not even a `MemoryError` may end the worker or leak pages
            self.counts["errors"] += 1
            self._backoff_until[is_write] = self._clock() + BACKOFF_SECONDS
            if not self._is_failing[is_write]:
                action = "written to" if is_write else "read"
                message = "storage cannot be %s, so prefixes are computed: %s"
                log.warning(message, action, error, exc_info=not isinstance(error, OSError))
            self._is_failing[is_write] = True
            return None
        self._is_failing[is_write] &= result is None
        return result

    def _announce(self, tokens: Ints, salt: str, length: int) -> None:
        """Records for the routers that storage has exactly the first `length` of `tokens`."""
        lengths = np.array(hash_boundaries(0, len(tokens)), np.intp)
        hashes = prefix_hashes(tokens, salt)[lengths - 1]
        present, announced = hashes[lengths <= length].tolist(), self._announced
        # Hashes within the first missing block are kept, since a stored sequence may share them.
        absent = hashes[lengths >= length + BLOCK_TOKENS].tolist()
        removed = [each for each in absent if each in announced]
        self._events.append((True, [each for each in present if each not in announced]))
        for each in removed:
            del announced[each]
        for each in reversed(present):  # so that the shortest prefix is the last to be forgotten
            announced[each] = None
            announced.move_to_end(each)
        excess = len(announced) - MAX_ANNOUNCED_PREFIXES
        removed += [announced.popitem(last=False)[0] for _ in range(excess)]
        self._events.append((False, removed))
