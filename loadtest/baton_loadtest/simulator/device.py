"""A model whose KV is the hash of its prefix, so that every read can be checked."""

import asyncio
import zlib
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from baton.cache.groups import Full, StateGroup
from baton.cache.heads import heads_of
from baton.engine.plan import Checksums, Extent, Ints, Plan, Span, StepResult
from baton_proto.prefix import prefix_hashes

T = TypeVar("T")

VOCABULARY = 32
STEP_SECONDS, TOKEN_SECONDS, COPY_SECONDS = 0.004, 0.0002, 0.001


def group(name: str, page_size: int, heads: int = 1) -> StateGroup:
    """Eight bytes for a token and head: the hash, plus the head's number."""
    return StateGroup(name, Full(), 1, heads, width=1, dtype="float32", page_size=page_size)


def next_token(tokens: Ints, seed: int) -> int:
    return _draw(int(prefix_hashes(tokens, "")[-1]), seed)


def _draw(prefix_hash: int, seed: int) -> int:
    return ((prefix_hash >> 20) + seed) % VOCABULARY


class _Thread:
    """Does jobs one after another, each at the end of its time."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    def submit(self, seconds: float, job: Callable[[], T]) -> asyncio.Future[T]:
        async def work() -> T:
            async with self._turn:
                await asyncio.sleep(seconds)
                return job()

        return asyncio.ensure_future(work())


class CheckingDevice:
    """One rank. Its pools are `[heads, pages, page_size]`."""

    def __init__(
        self,
        groups: Sequence[StateGroup],
        seat: tuple[int, int],
        tokens: int,
        staging: NDArray[np.uint8],
        random: Random,
    ) -> None:
        rank, ranks = seat
        self.computed_tokens = 0
        self._groups = groups
        self._heads = [np.array(heads_of(g.heads, ranks, rank), np.uint64)[:, None] for g in groups]
        self._pools = [
            np.zeros((len(heads), tokens // group.page_size, group.page_size), np.uint64)
            for group, heads in zip(groups, self._heads, strict=True)
        ]
        self._staging = staging
        self._random = random
        self._last_draws: dict[int, int] = {}
        self._steps, self._copies = _Thread(), _Thread()

    def run(self, plan: Plan) -> asyncio.Future[StepResult]:
        rows = sum(span.end - span.start for span in plan.spans)
        self.computed_tokens += rows
        seconds = (STEP_SECONDS + rows * TOKEN_SECONDS) * self._random.uniform(0.5, 1.5)
        return self._steps.submit(seconds, lambda: self._step(plan))

    def gather(self, extents: Sequence[Extent]) -> asyncio.Future[Checksums]:
        def copy() -> Checksums:
            for extent in extents:
                self._staged(extent)[:] = self._pools[extent.group][self._rows(extent)]
            return self._checksums(extents)

        return self._copies.submit(self._copy_seconds(), copy)

    def scatter(self, extents: Sequence[Extent]) -> asyncio.Future[Checksums]:
        def copy() -> Checksums:
            for extent in extents:
                self._pools[extent.group][self._rows(extent)] = self._staged(extent)
            return self._checksums(extents)

        return self._copies.submit(self._copy_seconds(), copy)

    def _checksums(self, extents: Sequence[Extent]) -> Checksums:
        return [[zlib.crc32(head.data) for head in self._staged(extent)] for extent in extents]

    def _copy_seconds(self) -> float:
        """Now and then longer than a step, so that copies and steps cross in either order."""
        return COPY_SECONDS * self._random.lognormvariate(0, 1.2)

    def _step(self, plan: Plan) -> StepResult:
        for copy in plan.copies:
            pool = self._pools[copy.group]
            pool[:, copy.target, : copy.rows] = pool[:, copy.source, : copy.rows]
        # All writes come before all reads, so that two spans with one page cannot both pass.
        written = [(span, self._write(span)) for span in plan.spans]
        tokens = []
        for span, hashes in written:
            for index, pool in enumerate(self._pools):
                wrong = pool[self._rows(Extent(index, range(span.end), span.pages[index], 0))]
                wrong = np.flatnonzero((wrong != hashes + self._heads[index]).any(axis=0))
                assert not len(wrong), f"group {index} has wrong KV at positions {wrong}"
            if span.sampling is not None:
                token = self._last_draws[span.slot] = _draw(int(hashes[-1]), span.sampling.seed)
                tokens.append(token)
        return StepResult(tokens, [None] * len(tokens))

    def _write(self, span: Span) -> NDArray[np.uint64]:
        tokens = span.tokens[: span.end].copy()
        if span.pending:
            tokens[-1] = self._last_draws[span.slot]
        hashes = prefix_hashes(tokens, "")
        for index, pool in enumerate(self._pools):
            extent = Extent(index, range(span.start, span.end), span.pages[index], 0)
            pool[self._rows(extent)] = hashes[span.start :] + self._heads[index]
        return hashes

    def _rows(self, extent: Extent) -> tuple[Any, ...]:
        positions = np.arange(extent.positions.start, extent.positions.stop)
        pages, rows = np.divmod(positions, self._groups[extent.group].page_size)
        return slice(None), extent.pages[pages], rows

    def _staged(self, extent: Extent) -> NDArray[np.uint64]:
        shape = len(self._heads[extent.group]), len(extent.positions)
        return np.ndarray(shape, np.uint64, self._staging, extent.offset)


class AllRanks:
    """Each rank takes its own time over a step, which is done when all are."""

    def __init__(self, devices: Sequence[CheckingDevice]) -> None:
        self._devices = devices

    def run(self, plan: Plan) -> asyncio.Future[StepResult]:
        steps = [device.run(plan) for device in self._devices]

        async def wait() -> StepResult:
            return (await asyncio.gather(*steps))[0]

        return asyncio.ensure_future(wait())
