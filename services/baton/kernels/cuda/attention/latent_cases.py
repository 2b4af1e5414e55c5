"""Batches over scratch latent pools, on which trials compare MLA kernels with plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.cache.quantization import KVCodec
from baton.kernels.cuda.attention.metadata import AttentionMetadata
from baton.kernels.cuda.attention.triton_mla import PagedLatentSource
from baton.kernels.cuda.batch_metadata import TokenMetadata
from baton.kernels.cuda.kv_cache.paged import PagedLayer
from baton.kernels.cuda.trials.trial import ErrorFn, Noise, within
from baton.kernels.reference.kv_quantization import dequantize_kv, quantize_kv
from baton.kernels.streams import upload

_DISTINCT_ROWS = 1021  # pools repeat this many rows, so that only those have to be quantized
_CHECKED_TOKENS = 24
# Scores of this standard deviation let a few keys dominate. With equal weights, every result would
# be close to zero, and so within the tolerance.
SCORE_SPREAD = 2.0


def latent_tolerance(dtype: torch.dtype) -> dict[str, float]:
    """Returns the `atol` and `rtol` of attention over values of about 1."""
    atol = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    return {"atol": atol, "rtol": atol / 3}


@dataclass(frozen=True)
class SourceShape:
    """What a `LatentSource` and its pool look like to a kernel."""

    width: int
    page_rows: int
    codec: KVCodec | None = None
    tokens_per_row: int = 1
    sliding_window: int | None = None
    top_k: int | None = None

    def __str__(self) -> str:
        parts = (
            f"{self.width} wide in pages of {self.page_rows}",
            self.codec and str(self.codec),
            self.tokens_per_row > 1 and f"{self.tokens_per_row} tokens a row",
            self.sliding_window and f"window {self.sliding_window}",
            self.top_k and f"top {self.top_k}",
        )
        return ", ".join(part for part in parts if part)


class TrialSpans:
    """Spans, each given as (query length, sequence length), and then some padding tokens."""

    def __init__(
        self, spans: Sequence[tuple[int, int]], device: torch.device, num_padding: int = 0
    ) -> None:
        self.device = device
        self.query_lens, self.seq_lens = np.array(spans, np.int32).T.copy()
        self.starts = np.cumsum([0, *self.query_lens], dtype=np.int32)
        self.num_real = int(self.starts[-1])
        counts = [*self.query_lens, num_padding]
        self.spans = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        real = [np.arange(length - count, length) for count, length in spans]
        self.positions = np.concatenate([*real, np.full(num_padding, -1)]).astype(np.int32)

    def tokens(self, graph_context_length: int | None = None) -> TokenMetadata:
        """Returns the metadata of an eager step, or that of a graph for such a context length."""
        positions, spans, starts = upload([self.positions, self.spans, self.starts], self.device)
        bounds = int(self.query_lens.max()), graph_context_length or int(self.seq_lens.max())
        return TokenMetadata(positions, spans, starts, *bounds, bool(graph_context_length))

    def error(self, expected: Callable[[int], Tensor], dtype: torch.dtype) -> ErrorFn:
        """Compares a sample of the tokens with `expected`. All others must at least be finite."""
        spread = np.linspace(0, self.num_real - 1, _CHECKED_TOKENS).astype(int)
        ends = [*self.starts[:-1][:4], *self.starts[1:][:4] - 1]
        sample = np.unique([*spread, *ends]).tolist()
        rows = torch.stack([expected(token).flatten() for token in sample])
        compare = within(rows, **latent_tolerance(dtype))
        return lambda found: compare(found[sample]) if found.isfinite().all() else float("inf")


class ScratchSource:
    """A pool with shuffled pages for a batch, with NaN in every row that no token may read."""

    def __init__(
        self, shape: SourceShape, batch: TrialSpans, dtype: torch.dtype, seed: int = 0
    ) -> None:
        self._shape, self._batch = shape, batch
        size, random = shape.page_rows, np.random.default_rng(seed)
        lengths = batch.seq_lens // shape.tokens_per_row
        oldest = (batch.seq_lens - batch.query_lens + 1) // shape.tokens_per_row
        firsts = np.maximum(oldest - (shape.sliding_window or oldest), 0)
        page_starts = np.cumsum([0, *(-(-lengths // size) - firsts // size)])
        # No span has page 0, so a kernel that reads it in place of a missing row finds NaN.
        self._pages = (random.permutation(page_starts[-1] + 1) + 1).astype(np.int32)
        self._offsets = np.append(page_starts[:-1] - firsts // size, -1).astype(np.int32)
        self._row_ids = np.full((len(self._pages) + 1) * size, _DISTINCT_ROWS)
        for span, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
            slots = self._slots(span, np.arange(first, length))
            self._row_ids[slots] = random.integers(_DISTINCT_ROWS, size=len(slots))

        values = Noise(torch.device("cpu"), dtype)(_DISTINCT_ROWS + 1, shape.width)
        stored = quantize_kv(values, shape.codec) if shape.codec else values
        values = dequantize_kv(stored, shape.codec) if shape.codec else values
        stored[-1] = 0xFF if shape.codec else torch.nan
        self._values = values.to(batch.device, torch.float64)
        row_ids, offsets, pages = upload([self._row_ids, self._offsets, self._pages], batch.device)
        memory = stored.to(batch.device)[row_ids].view(-1, 1, 1, size, stored.shape[1])
        paged = PagedLayer(memory, offsets, pages, shape.tokens_per_row, shape.codec)
        self.source = PagedLatentSource(paged, shape.sliding_window, self._select(seed))

    def keys(self, token: int) -> Tensor:
        """Returns the rows that a token attends to, dequantized and in float64."""
        count = (int(self._batch.positions[token]) + 1) // self._shape.tokens_per_row
        if self.source.selection is None:
            rows = np.arange(count)[-(self._shape.sliding_window or count) :]
        else:
            rows = self.source.selection[token, :count].cpu().numpy()
        row_ids = self._row_ids[self._slots(self._batch.spans[token], rows)]
        return self._values[torch.from_numpy(row_ids).to(self._batch.device)]

    def attention_metadata(self) -> AttentionMetadata:
        """Returns the host's view of a source that has all the rows of each span."""
        batch, size = self._batch, self._shape.page_rows
        columns = self._offsets[:-1, None] + np.arange(-(-batch.seq_lens.max() // size))
        table = self._pages.take(columns, mode="clip")
        return AttentionMetadata(batch.starts, batch.seq_lens, table, size)

    def _slots(self, span: int, rows: np.ndarray) -> np.ndarray:
        column, offset = np.divmod(rows, self._shape.page_rows)
        pages = self._pages[self._offsets[span] + column]
        slots: np.ndarray = pages * self._shape.page_rows + offset
        return slots

    def _select(self, seed: int) -> Tensor | None:
        """Selects rows at random. A token with too few then gets some that it must not read."""
        if not (top_k := self._shape.top_k):
            return None
        device, counts = (
            self._batch.device,
            (self._batch.positions + 1) // self._shape.tokens_per_row,
        )
        rows = torch.arange(max(top_k, int(counts.max())), device=device)
        generator = torch.Generator(device).manual_seed(seed)
        ranks = torch.rand(len(counts), len(rows), device=device, generator=generator)
        ranks += rows >= torch.from_numpy(counts).to(device)[:, None]
        return ranks.topk(top_k, largest=False).indices.sort().values.int()
