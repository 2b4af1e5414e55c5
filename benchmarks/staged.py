"""Staged against piece-by-piece transfer over UCX, from four source processes into this one."""

import asyncio
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from statistics import median
from time import perf_counter
from typing import Any, cast

import torch

from baton.cache.groups import StateGroup
from baton.engine.plan import Checksums
from baton.transfer import wire
from baton.transfer.select import open_transport
from baton.transfer.staging import StagingRing
from baton.transfer.transport import ByteSpan, Remote, Transport
from baton_proto.settings import WorkerSettings
from benchmarks import pieces
from benchmarks.figures import Figure
from benchmarks.ranks import BareRank, noise, shuffled

SOURCES = 4
TARGET = 5
STAGED = "staged"
_POSTS = (256, 2048, 16_384)  # the numbers of pieces in one post that are tried
_KV, _OTHER_KV, _PIECES = range(3)  # seeds


class WrongBytes(Exception):
    """A transfer did not deliver what its sources hold."""


@dataclass(frozen=True)
class Setup:
    """Each rank registers one buffer: a slot of the staging ring, then pages for the pieces."""

    settings: WorkerSettings
    group: StateGroup
    tokens: int  # whole pages
    slot_bytes: int

    def open(self, rank: int, ranks: int) -> tuple[BareRank, Transport]:
        size = self.slot_bytes + self.tokens * self.group.token_bytes // ranks
        own = BareRank(
            self.settings,
            self.group,
            rank=rank,
            ranks=ranks,
            tokens=self.tokens,
            staging_bytes=size,
        )
        return own, open_transport(self.settings, own.staging, f"{rank} of {ranks}", token="")

    def source_pieces(self, rank: int) -> torch.Tensor:
        return noise(self.tokens * self.group.token_bytes // SOURCES, _PIECES, rank)


@dataclass(frozen=True)
class Run:
    seconds: float
    reads: int
    note: str


class Reader:
    """Each way first spoils its destination, and afterwards compares every byte of it."""

    def __init__(self, setup: Setup, links: Sequence[Connection]) -> None:
        self._setup, self._links = setup, links
        self.rank, self.transport = setup.open(0, 1)
        self._remotes = [
            Remote(f"{rank} of {SOURCES}", "127.0.0.1", link.recv())
            for rank, link in enumerate(links)
        ]
        self._their_pages = shuffled(len(self.rank.pages), seed=SOURCES)
        self.lanes: set[str] = set()

    async def staged(self) -> Run:
        """In a mover's order: the sources gather the next chunk while this one is scattered."""
        setup, spent, reads = self._setup, defaultdict[str, float](float), 0
        there, here = wire.Side(SOURCES, 0), wire.Side(1, 0)
        most = setup.slot_bytes // setup.group.token_bytes
        chunks = [
            wire.Chunk([setup.group], range(start, min(start + most, setup.tokens)), setup.tokens)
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
            if route := chunk.damage(sent, [received], turn):
                raise WrongBytes(f"a chunk from rank {route.source} has the wrong checksum")
        seconds = perf_counter() - began
        if not self.rank.holds(_KV):
            raise WrongBytes("the staged transfer left wrong bytes in the pages")
        shares = (f"{part / seconds:.0%} {name}" for name, part in spent.items())
        return Run(seconds, reads, ", ".join(shares))

    async def piecewise(self, way: pieces.Pieces, post: int) -> Run:
        base = self._setup.slot_bytes
        spans = [
            way.spans(rank, self._their_pages, self.rank.pages, base) for rank in range(SOURCES)
        ]
        count = sum(map(len, spans))
        posts = [
            (source, cast(Sequence[ByteSpan], spans[source][start : start + post]))
            for start in range(0, count // SOURCES, post)
            for source in range(SOURCES)
        ]
        self.rank.write(base, torch.zeros(len(self.rank.memory) - base, dtype=torch.uint8))

        began = perf_counter()
        for start in range(0, len(posts), 2 * SOURCES):
            await self._read(posts[start : start + 2 * SOURCES])
        seconds = perf_counter() - began

        arrived = self.rank.memory[base:].cpu().view(way.planes, -1, SOURCES, way.piece_bytes)
        ours, theirs = (
            torch.from_numpy(way.slots(p)) for p in (self.rank.pages, self._their_pages)
        )
        for source in range(SOURCES):
            held = self._setup.source_pieces(source).view(way.planes, -1, way.piece_bytes)
            found = arrived[:, :, source].index_select(1, ours)
            if not torch.equal(found, held.index_select(1, theirs)):
                raise WrongBytes(f"pieces of {way.piece_bytes} B from rank {source} are wrong")
        return Run(seconds, count, f"{way.piece_bytes} B each, up to {post} in a post")

    async def _read(self, posts: Sequence[tuple[int, Sequence[ByteSpan]]]) -> None:
        reads = (self.transport.read(self._remotes[source], spans) for source, spans in posts)
        self.lanes.update(await asyncio.gather(*reads))


async def compare(
    settings: WorkerSettings, group: StateGroup, tokens: int, repeats: int, *, on_gpu: bool
) -> AsyncIterator[Figure]:
    slot_bytes = StagingRing(settings.staging_bytes(on_gpu=on_gpu)).slot_bytes
    setup = Setup(settings, group, group.pages_for(tokens) * group.page_size, slot_bytes)
    ways = pieces.ways(group, SOURCES)
    runs: defaultdict[str, list[Run]] = defaultdict(list)
    torch.set_num_threads(1)
    with _sources(setup) as links:
        reader = Reader(setup, links)
        with closing(reader.transport):
            await reader.staged()  # connects, compiles, and touches all memory
            posts = {}
            for name, way in ways.items():
                tried = {post: (await reader.piecewise(way, post)).seconds for post in _POSTS}
                print(f"trying {name}: seconds by post size {tried}", file=sys.stderr, flush=True)
                posts[name] = min(tried, key=tried.__getitem__)
            for _ in range(repeats):
                runs[STAGED].append(await reader.staged())
                for name, way in ways.items():
                    runs[name].append(await reader.piecewise(way, posts[name]))

    size = setup.tokens * group.token_bytes
    seconds = {name: median(run.seconds for run in each) for name, each in runs.items()}
    lane = f"UCX lane {', '.join(sorted(reader.lanes))}"
    where = f"{setup.tokens} tokens, {lane}, {reader.rank.kernels}"
    yield Figure(f"Transfer, TP {SOURCES} -> 1", size / 2**20, " MiB", where)
    for name, each in runs.items():
        each.sort(key=lambda run: run.seconds)
        middle = each[len(each) // 2]
        took = f"{seconds[name]:.4f} s ({each[0].seconds:.4f} to {each[-1].seconds:.4f})"
        detail = f"{middle.reads:,} operations in {took}; {middle.note}"
        yield Figure(f"  {name}", size / seconds[name] / 1e9, " GB/s", detail)
    for name in ways:
        least = TARGET if name == "tokens" else None
        yield Figure(f"Staged over {name}", seconds[name] / seconds[STAGED], "x", lane, least)


def prepare(setup: Setup, source: BareRank, rank: int) -> None:
    source.fill(_KV)
    source.write(setup.slot_bytes, setup.source_pieces(rank))


@contextmanager
def _timed(spent: defaultdict[str, float], name: str) -> Iterator[None]:
    began = perf_counter()
    yield
    spent[name] += perf_counter() - began


@contextmanager
def _sources(setup: Setup) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        links: list[Any] = []
        for rank in range(SOURCES):
            ours, theirs = context.Pipe()
            process = context.Process(target=_source, args=(setup, rank, theirs), daemon=True)
            process.start()
            theirs.close()  # so that its death is an EOFError here
            stack.callback(process.join)
            stack.callback(process.kill)
            links.append(stack.enter_context(ours))
        yield links


def _source(setup: Setup, rank: int, link: Connection) -> None:
    async def serve() -> None:
        torch.set_num_threads(1)  # its idle threads would spin
        own, transport = setup.open(rank, SOURCES)
        prepare(setup, own, rank)
        link.send(transport.metadata)
        while True:
            try:
                extents = link.recv()
            except EOFError:
                return
            link.send(own.executor.gather(extents))

    asyncio.run(serve())
