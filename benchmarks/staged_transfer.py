"""Compares staged and direct KV transfer over UCX, from a TP 4 worker to single-rank DP groups.

Each rank is a process. Requests go to the groups in turn, one at a time.
"""

import asyncio
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection, wait
from statistics import median
from time import perf_counter
from typing import cast

import torch

from baton.cache.spec import KVCacheGroup
from baton.engine.executor import Checksums, StagingExtent
from baton.startup.staging import use_staging_device
from baton.transfer import wire
from baton.transfer.select import open_transport
from baton.transfer.staging import StagingRing
from baton.transfer.transport import ByteRange, RemoteRank, Transport
from baton_common.settings import WorkerSettings
from benchmarks import direct_transfer
from benchmarks.figures import Figure
from benchmarks.ranks import BareRank, shuffled

SOURCES = 4
TARGET = 5
STAGED = "staged"
# A post is one `Transport.read` call. These numbers of pieces per post are tried.
_POSTS = (256, 2048, 16_384)
_KV, _OTHER_KV = range(2)  # the seeds of the KV to transfer, and of the KV that it overwrites


class WrongBytesError(Exception):
    """A transfer did not deliver what its sources hold."""


@dataclass(frozen=True)
class TransferSetup:
    """The settings and sizes that all ranks share.

    Each rank registers one region of memory: a staging buffer, followed by pages for direct reads.
    """

    settings: WorkerSettings
    group: KVCacheGroup
    tokens: int  # a multiple of the page size
    buffer_bytes: int

    def open(self, name: str, rank: int, ranks: int) -> tuple[BareRank, Transport]:
        size = self.buffer_bytes + self.tokens * self.group.token_bytes // ranks
        own = BareRank(
            self.settings,
            self.group,
            rank=rank,
            ranks=ranks,
            tokens=self.tokens,
            staging_bytes=size,
        )
        select = partial(use_staging_device, own.staging)
        return own, open_transport(self.settings, own.staging, name, "", select)


@dataclass(frozen=True)
class TransferTiming:
    """The time and the number of reads of one request's transfer."""

    seconds: float
    reads: int
    note: str
    lanes: frozenset[str]
    kernels: str


class SourceRank:
    """A prefill rank, which holds the same KV in its pool and in its pages for direct reads."""

    def __init__(self, setup: TransferSetup, rank: int) -> None:
        self._base = setup.buffer_bytes
        self.rank, self.transport = setup.open(f"source {rank}", rank, SOURCES)
        self.rank.fill(_KV)

    def respond(
        self, asked: direct_transfer.DirectLayout | Sequence[StagingExtent]
    ) -> Checksums | None:
        """Arranges its pages for a direct layout, or gathers a chunk into its staging buffer."""
        if not isinstance(asked, direct_transfer.DirectLayout):
            return self.rank.executor.gather(asked)
        order = torch.from_numpy(asked.slots(self.rank.pages)).argsort()
        for index, plane in enumerate(asked.arrange(self.rank.kv(_KV))):
            self.rank.write(self._base + index * plane.numel(), plane[order].flatten())
        return None


class ReaderRank:
    """A decode rank. It overwrites its destination before each transfer, and checks it after."""

    def __init__(self, setup: TransferSetup, index: int, links: Sequence[Connection]) -> None:
        self._setup, self._links = setup, links
        self.rank, self.transport = setup.open(f"group {index}", 0, 1)
        self._remotes = [
            RemoteRank(f"source {rank}", "127.0.0.1", link.recv())
            for rank, link in enumerate(links)
        ]
        self._their_pages = shuffled(len(self.rank.pages), seed=SOURCES)
        self._lanes: set[str] = set()

    async def staged(self) -> TransferTiming:
        """Pulls through one buffer. The sources gather a chunk while the last is scattered."""
        setup, spent, reads = self._setup, defaultdict[str, float](float), 0
        there, here = wire.ChunkLocation(SOURCES, 0), wire.ChunkLocation(1, 0)
        most = setup.buffer_bytes // setup.group.token_bytes
        chunks = [
            wire.KVChunk([setup.group], range(start, min(start + most, setup.tokens)), setup.tokens)
            for start in range(0, setup.tokens, most)
        ]
        self.rank.fill(_OTHER_KV)

        def ask_for(turn: int) -> None:
            for link in self._links if turn < len(chunks) else ():
                link.send(chunks[turn].extents([self._their_pages], there))

        began = perf_counter()
        ask_for(0)
        for turn, chunk in enumerate(chunks):
            with _timed(spent, "waiting for gathers"):
                sent: list[Checksums] = [link.recv() for link in self._links]
            with _timed(spent, "reading"):
                routes = chunk.reads(there, here, turn)
                await self._read([(source, spans) for (source, _), spans in routes.items()])
                reads += sum(map(len, routes.values()))
            with _timed(spent, "waiting for gathers"):  # a source that wakes may take this core
                ask_for(turn + 1)
            with _timed(spent, "scattering"):
                received = self.rank.executor.scatter(chunk.extents([self.rank.pages], here))
            if route := chunk.find_checksum_mismatch(sent, [received], turn):
                raise WrongBytesError(f"a chunk from rank {route.source} has the wrong checksum")
        seconds = perf_counter() - began
        if not self.rank.holds(_KV):
            raise WrongBytesError("the staged transfer left wrong bytes")
        shares = (f"{part / seconds:.0%} {name}" for name, part in spent.items())
        return self._run(seconds, reads, ", ".join(shares))

    async def piecewise(self, way: direct_transfer.DirectLayout, post: int) -> TransferTiming:
        base = self._setup.buffer_bytes
        spans = [
            way.spans(rank, self._their_pages, self.rank.pages, base) for rank in range(SOURCES)
        ]
        count = sum(map(len, spans))
        posts = [
            (source, cast(Sequence[ByteRange], spans[source][start : start + post]))
            for start in range(0, count // SOURCES, post)
            for source in range(SOURCES)
        ]
        self.rank.clear(base, len(self.rank.memory) - base)
        for link in self._links:
            link.send(way)
        for link in self._links:
            link.recv()

        began = perf_counter()
        for start in range(0, len(posts), 2 * SOURCES):
            await self._read(posts[start : start + 2 * SOURCES])
        seconds = perf_counter() - began

        slots = torch.from_numpy(way.slots(self.rank.pages))
        arrived = self.rank.memory[base:].cpu().view(way.planes, len(slots), -1)
        for found, expected in zip(arrived, way.arrange(self.rank.kv(_KV)), strict=True):
            if not torch.equal(found.index_select(0, slots), expected):
                raise WrongBytesError(f"pieces of {way.piece_bytes} B left wrong bytes")
        return self._run(seconds, count, f"{way.piece_bytes} B each, up to {post} in a post")

    def _run(self, seconds: float, reads: int, note: str) -> TransferTiming:
        return TransferTiming(seconds, reads, note, frozenset(self._lanes), self.rank.kernels)

    async def _read(self, posts: Sequence[tuple[int, Sequence[ByteRange]]]) -> None:
        reads = (self.transport.read(self._remotes[source], spans) for source, spans in posts)
        self._lanes.update(await asyncio.gather(*reads))


def compare(
    settings: WorkerSettings,
    group: KVCacheGroup,
    tokens: int,
    requests: int,
    readers: int,
    *,
    on_gpu: bool,
) -> Iterator[Figure]:
    """Transfers at least `requests` requests by each method, and equally many to each reader."""
    buffer_bytes = StagingRing(settings.staging_bytes(on_gpu=on_gpu)).buffer_bytes
    setup = TransferSetup(settings, group, group.pages_for(tokens) * group.page_size, buffer_bytes)
    ways, requests = (
        direct_transfer.direct_layouts(group, SOURCES),
        -(-requests // readers) * readers,
    )
    runs: defaultdict[str, list[TransferTiming]] = defaultdict(list)
    with _ranks(setup, readers) as links:
        for link in links:
            _transfer(link)  # connects, compiles, and touches all memory
        posts = {}
        for name, way in ways.items():
            tried = {post: _transfer(links[0], way, post).seconds for post in _POSTS}
            print(f"trying {name}: seconds by post size {tried}", file=sys.stderr, flush=True)
            posts[name] = min(tried, key=tried.__getitem__)
        for link in islice(cycle(links), requests):
            runs[STAGED].append(_transfer(link))
            for name, way in ways.items():
                runs[name].append(_transfer(link, way, posts[name]))

    size = setup.tokens * group.token_bytes
    seconds = {name: median(run.seconds for run in each) for name, each in runs.items()}
    lanes = {lane for each in runs.values() for run in each for lane in run.lanes}
    lane = f"UCX lane {', '.join(sorted(lanes))}"
    where = f"{requests} requests of {setup.tokens} tokens, {lane}, {runs[STAGED][0].kernels}"
    yield Figure(f"Transfer, TP {SOURCES} -> DP {readers}", size / 2**20, " MiB", where)
    for name, each in runs.items():
        each.sort(key=lambda run: run.seconds)
        middle = each[len(each) // 2]
        took = f"{seconds[name]:.4f} s ({each[0].seconds:.4f} to {each[-1].seconds:.4f})"
        detail = f"{middle.reads:,} operations a request in {took}; {middle.note}"
        yield Figure(f"  {name}", size / seconds[name] / 1e9, " GB/s", detail)
    for name in ways:
        least = TARGET if name == "tokens" else None
        yield Figure(f"Staged over {name}", seconds[name] / seconds[STAGED], "x", lane, least)


def _transfer(
    reader: Connection, way: direct_transfer.DirectLayout | None = None, post: int = 0
) -> TransferTiming:
    """Transfers one request, directly with the layout `way`, or else through staging."""
    reader.send((way, post))
    run: TransferTiming = reader.recv()
    return run


@contextmanager
def _timed(spent: defaultdict[str, float], name: str) -> Iterator[None]:
    began = perf_counter()
    yield
    spent[name] += perf_counter() - began


@contextmanager
def _ranks(setup: TransferSetup, readers: int) -> Iterator[list[Connection]]:
    """Starts all the processes, and links each source to each reader. Yields links to readers."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ExitStack() as stack:

        def start(main: Callable[..., None], index: int, links: Sequence[Connection]) -> None:
            process = context.Process(target=main, args=(setup, index, links), daemon=True)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            # Close this process's copies, so that the child's death raises EOFError in its peers.
            for link in links:
                link.close()

        pipes = [[context.Pipe() for _ in range(SOURCES + 1)] for _ in range(readers)]
        for index, own in enumerate(pipes):
            start(_reader, index, [near for near, _ in own])
        for rank in range(SOURCES):
            start(_source, rank, [own[rank][1] for own in pipes])
        yield [stack.enter_context(own[SOURCES][1]) for own in pipes]


def _source(setup: TransferSetup, rank: int, readers: Sequence[Connection]) -> None:
    async def serve() -> None:
        torch.set_num_threads(1)  # its idle threads would spin
        source = SourceRank(setup, rank)
        for link in readers:
            link.send(source.transport.metadata)
        while True:
            for link in cast(list[Connection], wait(readers)):
                link.send(source.respond(link.recv()))

    with suppress(EOFError):
        asyncio.run(serve())


def _reader(setup: TransferSetup, index: int, links: Sequence[Connection]) -> None:
    async def serve() -> None:
        torch.set_num_threads(1)
        *sources, requests = links
        reader = ReaderRank(setup, index, sources)
        with closing(reader.transport):
            while True:
                way, post = requests.recv()
                requests.send(await (reader.piecewise(way, post) if way else reader.staged()))

    with suppress(EOFError):
        asyncio.run(serve())
