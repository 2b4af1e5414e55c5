"""A simulated model whose KV at each position is the hash of the prefix up to there.

The right content of every row is therefore known, and each read of the KV cache is checked. The
next token is a function of that hash too, so the right output of every request is known.
"""

import asyncio
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from baton.cache.head_sharding import rank_heads
from baton.cache.host.copies import HostCopy, HostCopyPlan
from baton.cache.host.pool import HostPool
from baton.cache.pool import Ints
from baton.cache.spec import CacheSpec, FullAttentionSpec, KVCacheGroup, target_groups
from baton.engine.executor import Checksums, StagingExtent
from baton.runner.request_states import InputSpan, RequestStates
from baton.runner.verification import Verification
from baton.scheduler.plan import GrammarMasks, PageCopy, Plan, StepResult
from baton_proto.prefix import Hashes, prefix_hashes
from baton_proto.v1.worker_pb2 import Logprobs, Sampling
from baton_sim.draft_models import SimDraftModel
from baton_sim.network import PauseGate

T = TypeVar("T")

VOCAB_SIZE = 32  # so that a grammar mask is one int32
ANY_TOKEN = -1
STEP_SECONDS, TOKEN_SECONDS, COPY_SECONDS = 0.004, 0.0002, 0.001
LOAD_SECONDS = TOKEN_SECONDS / 20


@dataclass(frozen=True)
class KVGroupKind:
    """The properties of a KV group that all workers must share. Page sizes may differ."""

    spec: CacheSpec = field(default_factory=FullAttentionSpec)
    tokens_per_row: int = 1
    heads: int | None = None  # None uses the model's number of KV heads.


FULL = KVGroupKind()


def make_kv_group(
    name: str, page_rows: int, heads: int = 1, kind: KVGroupKind = FULL
) -> KVCacheGroup:
    """Returns a KV group with 8 bytes per row and head: the prefix hash plus the head's index."""
    page_size = 1 if kind.spec.is_recurrent else page_rows * kind.tokens_per_row
    heads = kind.heads or heads
    return KVCacheGroup(
        name, kind.spec, 1, heads, 1, "float32", page_size, tokens_per_row=kind.tokens_per_row
    )


def next_token(tokens: Ints, sampling: Sampling, mask: int = ANY_TOKEN) -> int:
    """Returns the token that the simulated model samples after `tokens`."""
    return _sample(int(prefix_hashes(tokens, "")[-1]), sampling, mask)


def guess_tokens(tokens: Ints, sampling: Sampling, count: int) -> list[int]:
    """Returns up to `count` drafts, of which about three in four equal the model's own samples.

    They depend only on the arguments, so that all ranks of a worker have the same.
    """
    sequence = tokens.tolist()
    for _ in range(count):
        prefix_hash = int(prefix_hashes(np.array(sequence, np.int32), "")[-1])
        if (luck := prefix_hash >> 8 & 15) == 15:
            break
        sequence.append((_sample(prefix_hash, sampling, ANY_TOKEN) + (luck < 3)) % VOCAB_SIZE)
    return sequence[len(tokens) :]  # type: ignore[no-any-return]


def prompt_logprobs(hashes: Hashes) -> list[Logprobs]:
    """Returns the simulated logprob of the token that follows each of these prefixes."""
    return [Logprobs(logprob=-(each >> 44)) for each in hashes.tolist()]


def _sample(prefix_hash: int, sampling: Sampling, mask: int) -> int:
    """Picks a token from the hash and the seed, or the next one after it that `mask` allows."""
    first = (prefix_hash >> 20) + sampling.seed + sampling.sample_index
    tokens = ((first + step) % VOCAB_SIZE for step in range(VOCAB_SIZE))
    return next(token for token in tokens if mask >> token & 1)


class _Thread:
    """A simulated thread that runs jobs in order. Each takes effect at the end of its duration."""

    def __init__(self, gate: PauseGate) -> None:
        self._gate = gate
        self._lock = asyncio.Lock()

    def submit(
        self, seconds: float, job: Callable[[], T], needs: Future[Any] | None = None
    ) -> asyncio.Future[T]:
        async def work() -> T:
            async with self._lock:
                await asyncio.sleep(seconds)
                while needs and not needs.done():
                    await asyncio.sleep(COPY_SECONDS)
                await self._gate.wait()
                return job()

        return asyncio.ensure_future(work())


class CheckingDevice:
    """One simulated rank, which asserts that every KV row that it reads has the right content.

    Each group's pool has the shape `[heads, pages, page_rows]`. `shard` is the TP rank and the TP
    size.
    """

    def __init__(
        self,
        groups: Sequence[KVCacheGroup],
        shard: tuple[int, int],
        pages: Sequence[int],
        staging: NDArray[np.uint8],
        random: Random,
        gate: PauseGate,
    ) -> None:
        rank, tp_size = shard
        self.computed_tokens = 0
        self.draft_model: SimDraftModel | None = None
        self._groups, self._target_groups = groups, target_groups(groups)
        self._draft_indices = range(len(self._target_groups), len(groups))
        self._heads = [
            np.array(rank_heads(g.num_heads, tp_size, rank), np.uint64)[:, None] for g in groups
        ]
        self._pools = [
            np.ones((len(heads), count, group.page_rows), np.uint64)
            for group, heads, count in zip(groups, self._heads, pages, strict=True)
        ]
        self.host: HostPool | None = None
        self._staging = staging
        self._random = random
        self._states = RequestStates()
        self._last_tokens: dict[int, int] = {}
        self._steps, self._copies = _Thread(gate), _Thread(gate)

    def run(self, plan: Plan) -> asyncio.Future[StepResult]:
        self.computed_tokens += (rows := plan.num_tokens)
        rows += sum([span.drafts.max_tokens for span in plan.spans if span.drafts])
        seconds = (STEP_SECONDS + rows * TOKEN_SECONDS) * self._random.uniform(0.5, 1.5)
        # The spans are resolved when the step begins, since they depend on the step before it.
        return self._steps.submit(
            seconds, lambda: self._step(plan, self._states.update(plan)), plan.masks
        )

    def gather(self, extents: Sequence[StagingExtent]) -> asyncio.Future[Checksums]:
        """Copies KV from the pools to the staging buffer."""

        def copy() -> Checksums:
            for extent in extents:
                self._staged(extent)[:] = self._pools[extent.kv_group][self._rows(extent)]
            return self._checksums(extents)

        return self._copies.submit(self._copy_seconds(), copy)

    def scatter(self, extents: Sequence[StagingExtent]) -> asyncio.Future[Checksums]:
        """Copies KV from the staging buffer to the pools."""

        def copy() -> Checksums:
            for extent in extents:
                self._pools[extent.kv_group][self._rows(extent)] = self._staged(extent)
            return self._checksums(extents)

        return self._copies.submit(self._copy_seconds(), copy)

    def check(
        self, index: int, positions: range, pages: Ints, skipped: int, hashes: Hashes
    ) -> None:
        """Asserts that the rows at `positions` in KV group `index` match the prefix `hashes`."""
        where, values = self._locate(index, positions, pages, skipped, hashes)
        wrong = np.flatnonzero((self._pools[index][where] != values).any(axis=0))
        assert not len(wrong), f"group {index} has wrong rows {wrong} of positions {positions}"

    def write_draft_kv(self, span: InputSpan, positions: range, *, zeros: bool = False) -> None:
        hashes = prefix_hashes(span.tokens[: positions.stop], "")
        for index in self._draft_indices:
            where, values = self._locate(index, positions, span.pages[index], 0, hashes)
            self._pools[index][where] = 0 if zeros else values

    def check_draft_kv(self, span: InputSpan, end: int, zeros: Sequence[range] = ()) -> None:
        hashes = prefix_hashes(span.tokens[:end], "")
        for index in self._draft_indices:
            where, values = self._locate(index, range(end), span.pages[index], 0, hashes)
            for rows in map(self._groups[index].rows_of, zeros):
                values[:, rows.start : rows.stop] = 0
            assert (self._pools[index][where] == values).all(), f"draft group {index} is wrong"

    def _checksums(self, extents: Sequence[StagingExtent]) -> Checksums:
        return [[zlib.crc32(head.data) for head in self._staged(extent)] for extent in extents]

    def _copy_seconds(self) -> float:
        """Returns a copy's duration. Some outlast a step, so that both orders get tested."""
        return COPY_SECONDS * self._random.lognormvariate(0, 1.2)

    def _step(self, plan: Plan, spans: Sequence[InputSpan]) -> StepResult:
        # Apply each copy at the latest moment that a real step might, to expose ordering bugs.
        host_copies = plan.host_copies or HostCopyPlan()
        self._apply_host_copies(host_copies.write_backs)
        self._copy_pages(plan.page_copies)
        self._apply_host_copies(host_copies.loads)
        for span in spans:
            if span.input_in_flight:
                span.tokens[span.end - 1] = self._last_tokens[span.req_index]
        if plan.has_drafts:
            result = self._verify(plan, spans)
        else:
            tokens, logprobs = self._forward(spans, plan.masks.result() if plan.masks else None)
            result = StepResult(tokens, [None] * len(tokens), logprobs)
        if self.draft_model:
            result = replace(result, draft_kv=self.draft_model.after_step(spans))
        self._apply_host_copies(host_copies.stores)
        return replace(result, load_seconds=host_copies.num_loaded_tokens * LOAD_SECONDS)

    def _verify(self, plan: Plan, spans: Sequence[InputSpan]) -> StepResult:
        """Runs a step with drafts. Its draft model is `guess_tokens`, which may stop early."""
        for span in spans:
            span.input_in_flight = False  # as in the real runner, which has waited for the token
        sampled = self._sample_drafts(spans, self.draft_model) if self.draft_model else {}
        verification = Verification(spans, sampled, self._target_groups)
        verification.request_masks(plan.draft_matchers)
        masks = verification.masks(plan.masks.result()) if plan.masks else None
        tokens, logprobs = self._forward(verification.forward_spans, masks)
        verification.drop_unmasked(tokens)
        acceptance = verification.accept(tokens)
        self._states.on_verified(spans)
        self._copy_pages(acceptance.page_copies)
        tokens = [tokens[row] for row in acceptance.rows]
        counts = acceptance.draft_counts
        return StepResult(tokens, [None] * len(tokens), logprobs, draft_counts=counts)

    def _sample_drafts(
        self, spans: Sequence[InputSpan], model: SimDraftModel
    ) -> dict[int, list[int]]:
        sampled = {}
        for span in model.prepare_drafts(spans):
            assert span.drafts
            assert span.sampling is not None
            tokens = guess_tokens(span.tokens[: span.end], span.sampling, span.drafts.max_tokens)
            span.tokens[span.end : span.end + len(tokens)] = sampled[span.req_index] = tokens
            model.on_sampled(span, len(tokens))
        return sampled

    def _forward(
        self, spans: Sequence[InputSpan], masks: GrammarMasks | None
    ) -> tuple[list[int], list[Logprobs]]:
        """Returns the sample of each logits row, and the prompt logprobs."""
        # All writes come before all reads, so two spans that wrongly share a page cannot both pass.
        written = [(span, self._write(span)) for span in spans]
        allowed = (
            dict(zip(masks.indices, map(np.ndarray.item, masks.bits), strict=True)) if masks else {}
        )
        tokens: list[int] = []
        logprobs = []
        for span, hashes in written:
            for index, group in enumerate(self._target_groups):
                if not group.spec.is_recurrent:
                    read = range(group.spec.needed(span.start).start, span.end)
                    skipped = span.num_skipped_pages[index]
                    self.check(index, read, span.pages[index], skipped, hashes)
            if wanted := span.prompt_logprob_positions:
                assert span.start <= wanted.start < wanted.stop <= span.end
                logprobs += prompt_logprobs(hashes[wanted.start : wanted.stop])
            if span.sampling is not None:
                for prefix_hash in hashes[-1 - span.num_drafts :].tolist():
                    mask = allowed.get(len(tokens), ANY_TOKEN)
                    tokens.append(_sample(prefix_hash, span.sampling, mask))
                self._last_tokens[span.req_index] = tokens[-1]
        return tokens, logprobs

    def _copy_pages(self, copies: Sequence[PageCopy]) -> None:
        for copy in copies:
            pool = self._pools[copy.kv_group]
            pool[:, copy.target, : copy.num_rows] = pool[:, copy.source, : copy.num_rows]

    def _apply_host_copies(self, host_copies: Sequence[HostCopy]) -> None:
        for copy in host_copies:
            assert self.host
            positions = range(copy.num_rows)
            where = self._rows(StagingExtent(copy.group, positions, copy.device_pages, 0))
            _, pages, rows = self._rows(StagingExtent(copy.group, positions, copy.host_pages, 0))
            pool, host = self._pools[copy.group], self.host.arrays[copy.group]
            on_host = pages, self._heads[copy.group].astype(int), slice(None), rows
            if copy.is_load:  # [heads, rows, 2 parts, 4 bytes]
                pool[where] = host[on_host].reshape(len(pool), -1).view(np.uint64)
            else:
                host[on_host] = pool[where].copy().view(np.uint8).reshape(len(pool), -1, 2, 4)

    def _write(self, span: InputSpan) -> Hashes:
        """Writes a span's KV, and returns the hashes of all its request's prefixes."""
        hashes = prefix_hashes(span.tokens[: span.end], "")
        for index, (group, pool) in enumerate(zip(self._target_groups, self._pools, strict=False)):
            pages, skipped, start = span.pages[index], span.num_skipped_pages[index], span.start
            if group.spec.is_recurrent:
                assert (pages[0] < 0) == (start == 0)
                self.check(index, group.spec.needed(start), pages, start - 1, hashes)
                pages, skipped, start = pages[1:], span.end - 1, span.end - 1
            where, values = self._locate(index, range(start, span.end), pages, skipped, hashes)
            pool[where] = values
        return hashes

    def _locate(
        self, index: int, positions: range, pages: Ints, skipped: int, hashes: Hashes
    ) -> tuple[tuple[Any, ...], Hashes]:
        """Returns the pool index of the rows at `positions`, and their correct values."""
        group = self._groups[index]
        rows, first = group.rows_of(positions), skipped * group.page_rows
        assert rows.start >= first or not rows, f"group {index} has released {positions}"
        extent = StagingExtent(index, range(rows.start - first, rows.stop - first), pages, 0)
        values = hashes[group.tokens_per_row - 1 :: group.tokens_per_row][rows.start : rows.stop]
        drafter = np.uint64(zlib.crc32(group.drafter_id.encode()))  # 0 for the target model
        return self._rows(extent), values + self._heads[index] + drafter

    def _rows(self, extent: StagingExtent) -> tuple[Any, ...]:
        positions = np.arange(extent.row_range.start, extent.row_range.stop)
        pages, rows = np.divmod(positions, self._groups[extent.kv_group].page_rows)
        return slice(None), extent.pages[pages], rows

    def _staged(self, extent: StagingExtent) -> NDArray[np.uint64]:
        shape = len(self._heads[extent.kv_group]), len(extent.row_range)
        return np.ndarray(shape, np.uint64, self._staging, extent.offset)


class SimExecutor:
    """Runs each step on all ranks. Each takes its own time, and the step ends with the last."""

    def __init__(self, devices: Sequence[CheckingDevice]) -> None:
        self._devices = devices

    def run(self, plan: Plan) -> asyncio.Future[StepResult]:
        steps = [device.run(plan) for device in self._devices]

        async def wait() -> StepResult:
            return (await asyncio.gather(*steps))[0]

        return asyncio.ensure_future(wait())
