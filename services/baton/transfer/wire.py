"""The wire format: how a chunk of KV is laid out in staging memory, and which bytes a rank reads.

Each rank stores the KV cache groups one after another, each as
`[heads, layers, parts, rows, width]` with only that rank's heads. Any range of heads is therefore
one contiguous range of bytes, which lets workers of different TP sizes exchange KV. The layout does
not depend on the page size or on the kernel backend.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import xxhash

from baton.cache.head_sharding import HeadRoute, head_routes, rank_heads
from baton.cache.pool import Ints
from baton.cache.spec import KVCacheGroup, drafter_groups, target_groups
from baton.engine.executor import StagingExtent
from baton.transfer.transport import ByteRange

FORMAT_VERSION = 3  # covers the layout of a chunk and the transports' metadata
ALIGNMENT = 16  # of each KV cache group within a chunk, in bytes, since their dtypes may differ


def fingerprint(weights_id: str, groups: Sequence[KVCacheGroup], transport: str) -> str:
    """Returns a hash that is equal for two workers exactly when one can use the other's KV.

    It leaves out the drafter's groups, so that workers with any drafter or none can be paired.
    """
    shapes = _shapes(target_groups(groups))
    return xxhash.xxh3_128_hexdigest(repr((FORMAT_VERSION, weights_id, shapes, transport)).encode())


def drafter_fingerprint(groups: Sequence[KVCacheGroup]) -> str:
    """Returns the same kind of hash for the drafter's groups, or "" if there are none."""
    if not (drafter := drafter_groups(groups)):
        return ""
    return xxhash.xxh3_128_hexdigest(repr((drafter[0].drafter_id, _shapes(drafter))).encode())


def _shapes(groups: Sequence[KVCacheGroup]) -> list[tuple[object, ...]]:
    return [
        (g.spec, g.num_layers, g.num_heads, g.width, g.dtype, g.codec_id, g.parts, g.tokens_per_row)
        for g in groups
    ]


def max_position_bytes(groups: Sequence[KVCacheGroup], tp_size: int) -> int:
    """Returns the most bytes that a chunk of one position can take on a rank."""
    return sum(_extent_bytes(group, 1, tp_size) for group in groups)


def _extent_bytes(group: KVCacheGroup, num_rows: int, tp_size: int) -> int:
    return -(-num_rows * group.per_rank(tp_size).row_bytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class ChunkLocation:
    """Where a worker has a chunk: at the same `offset` in the staging memory of all its ranks."""

    tp_size: int
    offset: int


@dataclass(frozen=True)
class _HeadLocation:
    """Where one head of one KV cache group is, in one rank's part of a chunk."""

    rank: int
    extent: int  # the group's index among those that are in the chunk
    head: int  # counted from the rank's first head
    offset: int  # in staging memory


@dataclass(frozen=True)
class KVChunk:
    """The KV of a range of positions, as far as a reader needs it to resume at `resume_at`.

    A sliding-window or recurrent group has rows only in the last chunks of a prefix.

    Where source ranks have copies of a KV head, the `replica` that several methods take selects
    the copy to read, modulo their number. Both workers pass the offer's id, so the choice rotates.
    """

    groups: Sequence[KVCacheGroup]  # unsharded, with the heads of all ranks
    positions: range
    resume_at: int  # the length of the whole prefix, from which the reader will continue
    starts: Sequence[int] = ()  # per group, the first position that the reader lacks

    def size(self, tp_size: int) -> int:
        """Returns the chunk's size in bytes on each rank of a worker."""
        return sum(_extent_bytes(group, len(rows), tp_size) for _, group, rows in self._rows())

    def truncate_to_fit(self, *buffers: tuple[int, int]) -> "KVChunk":
        """Returns the longest leading part that fits all `buffers`, given as (TP size, bytes)."""

        def is_too_large(length: int) -> bool:
            shorter = replace(self, positions=self.positions[:length])
            return any(shorter.size(tp_size) > capacity for tp_size, capacity in buffers)

        if not is_too_large(len(self.positions)):
            return self
        length = bisect_left(range(1, len(self.positions) + 1), True, key=is_too_large)
        return replace(self, positions=self.positions[:length])

    def positions_by_group(self) -> list[range]:
        """Returns the positions that are transferred for each group, which may be none."""
        ranges = []
        for group, start in zip(self.groups, self.starts or [0] * len(self.groups), strict=True):
            first = max(self.positions.start, group.spec.needed(self.resume_at).start, start)
            ranges.append(range(first, self.positions.stop))
        return ranges

    def extents(
        self, pages: Sequence[Ints], location: ChunkLocation, skipped: Sequence[int] = ()
    ) -> list[StagingExtent]:
        """Returns the copies between a worker's pages and its staging memory.

        `pages` has a block table for each group. `skipped` counts the leading pages that each
        table omits, as a sliding window's does.
        """
        extents, offset = [], location.offset
        for index, group, rows in self._rows():
            first = skipped[index] * group.page_rows if skipped else 0
            table_rows = range(rows.start - first, rows.stop - first)
            extents.append(StagingExtent(index, table_rows, pages[index], offset))
            offset += _extent_bytes(group, len(rows), location.tp_size)
        return extents

    def source_ranks(self, source_tp: int, reader_tp: int, replica: int) -> list[int]:
        """Returns the source's ranks that will be read from, and so must gather the chunk."""
        counts = (group.num_heads for _, group, _ in self._rows())
        routes = (head_routes(n, source_tp, reader_tp, replica) for n in counts)
        return sorted({route.source for of_group in routes for route in of_group})

    def reads(
        self, source: ChunkLocation, reader: ChunkLocation, replica: int
    ) -> dict[tuple[int, int], list[ByteRange]]:
        """Returns the ranges to read for each (source rank, reader rank), one for each group."""
        reads = defaultdict(list)
        for route, src, dst, head_bytes in self._routes(source, reader, replica):
            size = len(route.heads) * head_bytes
            reads[route.source, route.reader].append((src.offset, dst.offset, size))
        return reads

    def find_checksum_mismatch(
        self,
        sent: Sequence[Sequence[Sequence[int]]],
        received: Sequence[Sequence[Sequence[int]]],
        replica: int,
    ) -> HeadRoute | None:
        """Returns the first route whose checksums differ. Both are indexed [rank][extent][head]."""
        source, reader = ChunkLocation(len(sent), 0), ChunkLocation(len(received), 0)
        for route, src, dst, _ in self._routes(source, reader, replica):
            expected = sent[src.rank][src.extent][src.head :]
            actual = received[dst.rank][dst.extent][dst.head :]
            if actual[: len(route.heads)] != expected[: len(route.heads)]:
                return route
        return None

    def _rows(self) -> Iterator[tuple[int, KVCacheGroup, range]]:
        """Yields (index, group, rows) for each group that has rows in the chunk."""
        for index, positions in enumerate(self.positions_by_group()):
            if rows := self.groups[index].rows_of(positions):
                yield index, self.groups[index], rows

    def _routes(
        self, source: ChunkLocation, reader: ChunkLocation, replica: int
    ) -> Iterator[tuple[HeadRoute, _HeadLocation, _HeadLocation, int]]:
        """Yields each route, its first head at the source and at the reader, and a head's bytes."""
        sizes, offsets = (source.tp_size, reader.tp_size), [source.offset, reader.offset]
        for extent, (_, group, rows) in enumerate(self._rows()):
            head_bytes = len(rows) * group.row_bytes // group.num_heads
            for route in head_routes(group.num_heads, source.tp_size, reader.tp_size, replica):
                ends, ranks = [], (route.source, route.reader)
                for tp_size, offset, rank in zip(sizes, offsets, ranks, strict=True):
                    head = route.heads.start - rank_heads(group.num_heads, tp_size, rank).start
                    ends.append(_HeadLocation(rank, extent, head, offset + head * head_bytes))
                yield route, ends[0], ends[1], head_bytes
            for side, tp_size in enumerate(sizes):
                offsets[side] += _extent_bytes(group, len(rows), tp_size)
