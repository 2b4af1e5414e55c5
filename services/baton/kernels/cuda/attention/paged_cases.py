"""The cases on which paged attention and dense MLA are tried, and their reference in torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.cache.spec import KVCacheGroup
from baton.kernels.cuda.attention import split_kv
from baton.kernels.cuda.attention.metadata import (
    MAX_DECODE_TOKENS,
    AttentionBackend,
    AttentionFn,
    AttentionMetadata,
    max_decode_pages,
)
from baton.kernels.cuda.attention.triton_backend import TritonAttentionBackend
from baton.kernels.cuda.launch import cdiv, num_sms
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import Case, ErrorFn, Noise, matmul_tolerance, within
from baton.kernels.reference.kv_quantization import dequantize_kv, hadamard_rotate, quantize_kv

Span = tuple[int, int]  # its new tokens, and its sequence length

_MAX_CACHE_BYTES, _MAX_QUERY_BYTES = 2**28, 2**27  # of one case
_MAX_CHECKED_TOKENS, _MAX_CHECKED_QUERIES = 24, 768  # of one span and KV head
_MAX_CHECKED_SPANS = 12  # beside the longest; the results of the others must only be finite
_VALUE_SCALE = 0.25
_SCORE_SCALE = 2  # the standard deviation of the scores
_QUANTIZE_ROWS = 4096  # the reference takes hundreds of bytes for each feature


def attention_error(expected: Tensor, dtype: torch.dtype) -> ErrorFn:
    """Allows a head a matmul's error relative to its largest value, and at most that of a 1."""
    size = expected.float().abs().amax(-1, keepdim=True).clamp(max=1)
    allowed = (matmul_tolerance(dtype) * size).clamp(min=matmul_tolerance(torch.float32))
    return within(expected, atol=allowed)


@dataclass(frozen=True)
class AttentionShape:
    """What the cases of one KV group depend on."""

    group: KVCacheGroup
    num_heads: int
    value_dim: int
    scale: float
    window: int | None = None
    has_sinks: bool = False

    def describe(self, context: TrialContext) -> str:
        group, limits, dtype = self.group, context.limits, str(context.dtype).removeprefix("torch.")
        parts = [
            f"{self.num_heads} heads on {group.num_heads} of {group.num_features}",
            *([f"window {self.window}"] if self.window else []),
            *(["sinks"] if self.has_sinks else []),
            f"{dtype} on {codec.name}" if (codec := group.kv_codec) else dtype,
            f"pages of {group.page_size}",
            f"up to {limits.max_num_spans} x {limits.context_length} tokens",
            f"steps of {limits.max_num_tokens}",
            *(["graphs"] if context.max_decode_graph_size else []),
        ]
        return ", ".join(parts)


class Problem:
    """A batch on a cache of its own, with shuffled pages, and the result that it should give."""

    def __init__(
        self,
        context: TrialContext,
        shape: AttentionShape,
        spans: Sequence[Span],
        *,
        shared_pages: int = 0,
        has_finite_tails: bool = False,
    ) -> None:
        """Unwritten rows are NaN. With `has_finite_tails`, those in a span's page are large."""
        self._shape, self._dtype, device = shape, context.dtype, context.device
        self._noise, group = Noise(device, context.dtype), shape.group
        query_lens, seq_lens = np.array(spans, np.int32).T.copy()
        own_pages = -(-seq_lens // group.page_size) - shared_pages
        # Page 0 is never written. The tables are padded with it.
        pages = np.random.default_rng(0).permutation(shared_pages + own_pages.sum()) + 1
        table = np.zeros((len(spans), shared_pages + own_pages.max()), np.int32)
        rows, columns = split_kv.enumerate_runs(own_pages)
        table[:, :shared_pages] = pages[:shared_pages]
        table[rows, columns + shared_pages] = pages[shared_pages:]
        starts = split_kv.offsets(query_lens)
        self.metadata = AttentionMetadata(starts, seq_lens, table, group.page_size)

        self.cache = self._random_cache(len(pages) + 1)
        nan = 0xFF if group.kv_codec else math.nan
        self.cache[0] = nan
        for row, length in zip(table, seq_lens.tolist(), strict=True):
            last, offset = divmod(length - 1, group.page_size)
            self.cache[int(row[last]), :, :, offset + 1 :].fill_(1e4 if has_finite_tails else nan)

        q_scale = _SCORE_SCALE / (shape.scale * _VALUE_SCALE * group.num_features**0.5)
        self.q = self._noise(int(starts[-1]), shape.num_heads, group.num_features, scale=q_scale)
        sinks = torch.linspace(8, -1, shape.num_heads, device=device)
        self.sinks = sinks if shape.has_sinks else None
        solved = sorted({*_spread(0, len(spans), _MAX_CHECKED_SPANS), int(seq_lens.argmax())})
        checked, expected = zip(*map(self._solve, solved), strict=True)
        self._checked = torch.cat(checked)
        self._error = attention_error(torch.cat(expected), context.dtype)

    def error(self, found: Tensor) -> float:
        return self._error(found[self._checked]) if found.isfinite().all() else math.inf

    def _random_cache(self, num_pages: int) -> Tensor:
        group = self._shape.group
        size = num_pages, len(group.parts), group.num_heads, group.page_size
        values = self._noise(math.prod(size), group.num_features, scale=_VALUE_SCALE)
        if codec := group.kv_codec:
            chunks = torch.split(values, _QUANTIZE_ROWS)
            values = torch.cat([quantize_kv(each, codec) for each in chunks])
        return values.view(*size, -1)

    def _read(self, pages: Tensor, length: int, part: int, head: int) -> Tensor:
        """Returns a context's keys or values in float32, in the basis in which they are stored."""
        rows = self.cache[pages, part, head].flatten(0, 1)[:length]
        if codec := self._shape.group.kv_codec:
            return hadamard_rotate(dequantize_kv(rows, codec), codec)
        return rows.float()

    def _solve(self, span: int) -> tuple[Tensor, Tensor]:
        """Returns some of a span's tokens and their results, after pointing them at edge keys."""
        shape, metadata, device = self._shape, self.metadata, self.q.device
        start, stop = metadata.query_start_loc[span : span + 2].tolist()
        length, kv_heads = int(metadata.seq_lens[span]), shape.group.num_heads
        table = metadata.block_table[span, : cdiv(length, metadata.page_size)]
        pages = torch.from_numpy(table).to(device)
        most = min(_MAX_CHECKED_TOKENS, cdiv(_MAX_CHECKED_QUERIES * kv_heads, shape.num_heads))
        tokens = torch.tensor(_spread(start, stop, most)).to(device)
        positions = tokens + (length - stop)
        self._favor_edges(tokens, positions, self._read(pages, length, 0, 0))

        distance = positions[:, None, None] - torch.arange(length, device=device)
        is_hidden = (distance < 0) | (distance >= (shape.window or length))
        results = []
        for head, q in enumerate(self.q[tokens].float().chunk(kv_heads, dim=1)):
            keys = values = self._read(pages, length, 0, head)
            if len(shape.group.parts) > 1:
                values = self._read(pages, length, 1, head)
            scores = (q @ keys.T).mul_(shape.scale).masked_fill_(is_hidden, -math.inf)
            result = scores.softmax(-1) @ values[:, : shape.value_dim]
            if self.sinks is not None:
                kept = scores.logsumexp(-1) - self.sinks.chunk(kv_heads)[head]
                result *= kept.sigmoid()[..., None]
            results.append(result)
        return tokens, torch.cat(results, dim=1)

    def _favor_edges(self, tokens: Tensor, positions: Tensor, keys: Tensor) -> None:
        """Gives the first head high scores for the keys on both sides of each end of its context.

        A mask that is off by one then changes the result, however long the context is.
        """
        window = self._shape.window
        oldest = positions + 1 - window if window else torch.zeros_like(positions)
        edges = torch.stack([oldest - 1, oldest, positions, positions + 1], dim=1)
        exists = (edges >= 0) & (edges < len(keys))
        chosen = keys[edges.clamp(0, len(keys) - 1)] * exists[..., None]
        score = math.log(min(window or len(keys), len(keys))) + 1
        factor = score / (self._shape.scale * _VALUE_SCALE**2 * keys.shape[1])
        self.q[tokens, 0] = (self.q[tokens, 0] / 2 + factor * chosen.sum(1)).to(self._dtype)


class AttentionCases:
    """Builds one candidate's cases. Their sizes follow the GPU's, within the worker's limits."""

    def __init__(
        self,
        context: TrialContext,
        shape: AttentionShape,
        create: Callable[[Tensor, int, int], AttentionBackend],
        *,
        has_finite_tails: bool = False,
    ) -> None:
        """`create` takes a cache, the size of the largest graph, and a span's most pages."""
        self._context, self._shape, self._create = context, shape, create
        self._problem = partial(Problem, context, shape, has_finite_tails=has_finite_tails)
        group, limits, sm_count = shape.group, context.limits, num_sms(context.device)
        self._max_pages = max_decode_pages(group, limits.context_length)
        self._max_length = min(limits.context_length, self._max_pages * group.page_size)
        # An H100 gets 66 contexts of about 1,000 tokens, or one of 32K beside 65 of about 500.
        self._batch = min(max(sm_count // 2, 6), limits.max_num_spans)
        head_bytes = group.num_features * context.dtype.itemsize
        cache_tokens = _MAX_CACHE_BYTES // (len(group.parts) * group.num_heads * head_bytes)
        self._total = max(min(4 * sm_count**2, cache_tokens), 320)
        # A prompt has about 2,000 tokens, or more if there are too few heads to fill the GPU.
        filling = max(16 * sm_count, 2 * sm_count**2 // shape.num_heads)
        query_tokens = _MAX_QUERY_BYTES // (shape.num_heads * head_bytes)
        self._chunk = min(filling, query_tokens, limits.max_num_tokens)

    def for_decode(self) -> Iterator[Case]:
        batch, page_size = self._batch, self._shape.group.page_size
        mean, long = self._total // batch, self._total // 2
        skewed = [(1, mean // 2 + each) for each in range(batch - 1)]
        skewed.insert(batch // 2, (1, long))
        drafts = min(5, batch)
        edges = [(1, 1), (min(3, batch), page_size + 1), (1, page_size), (1, 3 * page_size - 1)]
        edges = edges[: max(batch - 2, 1)]
        yield self._decode("an even batch", [(1, mean)] * batch, batch)
        yield self._decode("a skewed batch", skewed, batch)
        yield self._decode("one request with drafts", [(drafts, long // 2)], drafts)
        yield self._decode("a padded batch", edges, batch, is_timed=False)
        yield self._decode("one short request", [(1, 5)], 1, is_timed=False)
        yield self._eager("a skewed batch without a graph", [*skewed, (7, mean)])
        if not self._shape.window and (pages := min(mean, self._max_length - 1) // page_size):
            shared = [(1, pages * page_size + 1 + each) for each in range(batch)]
            yield self._decode("a shared prefix", shared, batch, shared_pages=pages)

    def for_prompts(self) -> Iterator[Case]:
        chunk, page_size, few = self._chunk, self._shape.group.page_size, MAX_DECODE_TOKENS + 1
        context = min(4 * chunk, self._total // 2)
        yield self._eager("a whole prompt", [(chunk, chunk)], is_timed=True)
        yield self._eager("a later chunk", [(cdiv(chunk, 2), context + 1)], is_timed=True)
        yield self._eager("a short turn on a long context", [(few, self._total // 2)])
        third = max(chunk // 3, few)
        uneven = [(third + 1, third + 1), (1, 1), (third - 1, third + page_size), (2, third)]
        yield self._eager("uneven prompts", uneven)

    def for_hisparse(self) -> Iterator[Case]:
        """Tries Triton where every other span has pages of its own for each KV head."""
        length, size = self._total // 4, self._context.max_decode_graph_size and 4
        decodes = [(1, length), (1, 3), (1, length // 2)]
        for name, spans in ("decode", decodes), ("a prompt", [(1, length), (20, 33)]):
            problem = self._problem(self._limit(spans))
            whole, cache = problem.metadata, problem.cache
            metadata = whole.padded(size) if (in_graph := bool(size) and whole.is_decode) else whole
            heads, table = range(cache.shape[2]), metadata.block_table.copy()
            hot_cache = torch.stack([cache[:, :, each].roll(each, 0) for each in heads], dim=2)
            hot_pages = (table[:, None] + np.array(heads)[:, None]) % len(cache) + len(cache)
            is_buffered = np.arange(len(table)) % 2 == 0
            table[is_buffered] = 0
            arrays = np.where(is_buffered, 0, -1), hot_pages
            buffers, pages = (torch.from_numpy(each).to(cache.device).int() for each in arrays)
            backend = self._create(cache, size, table.shape[1])
            assert isinstance(backend, TritonAttentionBackend)
            starts, lengths = metadata.query_start_loc, metadata.seq_lens
            metadata = AttentionMetadata(starts, lengths, table, metadata.page_size)
            attend = backend.plan(metadata, None, for_graph=in_graph, hisparse=(buffers, pages))
            problem.cache = torch.cat([cache, hot_cache])
            run = _runner(problem, attend, metadata.num_tokens)
            yield Case(name, run, problem.error, in_graph=in_graph)

    def _decode(
        self,
        name: str,
        spans: Sequence[Span],
        size: int,
        *,
        shared_pages: int = 0,
        is_timed: bool = True,
    ) -> Case:
        """Captures a graph of `size` tokens on padding, as a worker does, and replays the batch."""
        problem = self._problem(self._limit(spans), shared_pages=shared_pages)
        backend = self._create(problem.cache, size, self._max_pages)
        whole, in_graph = problem.metadata, bool(self._context.max_decode_graph_size)
        size = size if in_graph else whole.num_tokens

        def plan(metadata: AttentionMetadata, pages: int) -> AttentionFn:
            pages *= backend.can_cascade
            suffix, prefix = metadata.suffix(pages), metadata.prefix(pages, size) if pages else None
            suffix = suffix.padded(size) if in_graph else suffix
            return backend.plan(suffix, prefix, for_graph=in_graph)

        follow = partial(plan, whole, shared_pages)
        if not in_graph:
            return Case(name, _runner(problem, follow(), size), problem.error, is_timed=is_timed)
        no_spans = np.zeros(1, np.int32), np.zeros(0, np.int32), np.zeros((0, 2), np.int32)
        captured = plan(AttentionMetadata(*no_spans, whole.page_size), min(shared_pages, 1))
        run = _runner(problem, captured, size)
        return Case(name, run, problem.error, follow, in_graph=True, is_timed=is_timed)

    def _eager(self, name: str, spans: Sequence[Span], *, is_timed: bool = False) -> Case:
        problem = self._problem(self._limit(spans))
        size = 0 if problem.metadata.has_prompts else len(problem.q)
        backend = self._create(problem.cache, size, self._max_pages)
        attend = backend.plan(problem.metadata, None, for_graph=False)
        return Case(name, _runner(problem, attend), problem.error, is_timed=is_timed)

    def _limit(self, spans: Sequence[Span]) -> list[Span]:
        """Shortens the contexts to what `AttentionMetadata` can hold of them in this worker."""
        limit, limited = self._context.limits.context_length, []
        for count, length in spans:
            longest = min(self._max_length + count - 1, limit)
            limited.append((min(count, limit), min(max(length, count), longest)))
        return limited


def _spread(start: int, stop: int, most: int) -> list[int]:
    """Returns evenly spaced members of a range, with its first and its last."""
    return [round(each) for each in np.linspace(start, stop - 1, min(stop - start, most))]


def _runner(problem: Problem, attend: AttentionFn, size: int = 0) -> Callable[[], Tensor]:
    """Returns a call of `attend` on the problem's queries, padded to `size`, for its real ones."""
    q, count = problem.q, len(problem.q)
    if size > count:
        q = torch.cat([q, q.new_zeros(size - count, *q.shape[1:])])
    return lambda: attend(q, problem.cache, problem.sinks)[:count]
