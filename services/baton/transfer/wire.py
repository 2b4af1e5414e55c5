"""How a chunk of KV lies in the ranks' staging. It does not depend on page size or backend."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xxhash

from baton.cache.groups import StateGroup
from baton.cache.heads import Route, heads_of, routes
from baton.engine.plan import Extent, Ints
from baton.transfer.transport import ByteSpan

FORMAT = 1


def fingerprint(weights_id: str, groups: Sequence[StateGroup], transport: str) -> str:
    """Equal for two workers exactly when one can use the other's KV."""
    shapes = [(g.retention, g.layers, g.heads, g.width, g.dtype, g.parts) for g in groups]
    return xxhash.xxh3_128_hexdigest(repr((FORMAT, weights_id, shapes, transport)).encode())


def token_bytes(groups: Sequence[StateGroup], ranks: int) -> int:
    """On each of `ranks`."""
    return sum(group.on_one_of(ranks).token_bytes for group in groups)


@dataclass(frozen=True)
class Side:
    """Where one worker has a chunk: at the same offset of each of its ranks' buffers."""

    ranks: int
    offset: int


@dataclass(frozen=True)
class Block:
    """One head of one group, in one rank's buffer."""

    rank: int
    extent: int  # with `head`, its place among that rank's checksums
    head: int  # counted from the rank's first
    offset: int


@dataclass(frozen=True)
class Chunk:
    """What each group needs of some positions, in order to resume at `resume_at`.

    A rank has the groups one after another, and within each its heads. Any run of heads is
    therefore one span of bytes, whichever ranks it lies on.
    """

    groups: Sequence[StateGroup]  # with the heads of all ranks
    positions: range
    resume_at: int

    def extents(self, pages: Sequence[Ints], side: Side) -> list[Extent]:
        extents, offset = [], side.offset
        for index, group, rows in self._needed():
            extents.append(Extent(index, rows, pages[index], offset))
            offset += len(rows) * group.on_one_of(side.ranks).token_bytes
        return extents

    def senders(self, sources: int, targets: int, turn: int) -> list[int]:
        """The source ranks that will be read from."""
        every = (routes(group.heads, sources, targets, turn) for _, group, _ in self._needed())
        return sorted({route.source for found in every for route in found})

    def reads(self, source: Side, target: Side, turn: int) -> dict[tuple[int, int], list[ByteSpan]]:
        """One transfer for each (source rank, target rank), with a span per group."""
        reads = defaultdict(list)
        for route, there, here, head_bytes in self._moves(source, target, turn):
            size = len(route.heads) * head_bytes
            reads[route.source, route.target].append((there.offset, here.offset, size))
        return reads

    def damage(
        self,
        sent: Sequence[Sequence[Sequence[int]]],
        received: Sequence[Sequence[Sequence[int]]],
        turn: int,
    ) -> Route | None:
        """Compares both sides' checksums, each by rank, extent and head."""
        for route, there, here, _ in self._moves(Side(len(sent), 0), Side(len(received), 0), turn):
            ours = received[here.rank][here.extent][here.head :]
            theirs = sent[there.rank][there.extent][there.head :]
            if ours[: len(route.heads)] != theirs[: len(route.heads)]:
                return route
        return None

    def _needed(self) -> Iterator[tuple[int, StateGroup, range]]:
        start, stop = self.positions.start, self.positions.stop
        for index, group in enumerate(self.groups):
            needed = group.retention.needed(self.resume_at)
            if rows := range(max(start, needed.start), min(stop, needed.stop)):
                yield index, group, rows

    def _moves(
        self, source: Side, target: Side, turn: int
    ) -> Iterator[tuple[Route, Block, Block, int]]:
        """Each route, its first head on either side, and the bytes of one head."""
        sides, bases = (source, target), [source.offset, target.offset]
        for extent, (_, group, rows) in enumerate(self._needed()):
            head_bytes = len(rows) * group.token_bytes // group.heads
            for route in routes(group.heads, source.ranks, target.ranks, turn):
                blocks = []
                for side, base, rank in zip(
                    sides, bases, (route.source, route.target), strict=True
                ):
                    head = route.heads.start - heads_of(group.heads, side.ranks, rank).start
                    blocks.append(Block(rank, extent, head, base + head * head_bytes))
                yield route, blocks[0], blocks[1], head_bytes
            for index, side in enumerate(sides):
                bases[index] += len(rows) * group.on_one_of(side.ranks).token_bytes
