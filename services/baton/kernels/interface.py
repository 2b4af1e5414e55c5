"""What a backend must provide. Models are written against this, and name no backend."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.cache.groups import StateGroup
from baton.cache.host_pool import HostPool
from baton.cache.moves import Moves
from baton.cache.offload import Offload
from baton.kernels.collectives import Collectives
from baton.kernels.fp8 import Weight
from baton.kernels.hot import Hot
from baton.kernels.operands import (
    SWIGLU,
    Activation,
    Compressor,
    Convolution,
    Glu,
    Hyper,
    Indexer,
    LatentAttention,
    Place,
    Recurrence,
    Rotary,
    Router,
)
from baton.kernels.operands import Attention as Attention
from baton.kernels.operands import Norm as Norm

Ints = NDArray[np.int32]
Packed = Any  # weights in a backend's own layout; only that backend looks inside
Selection = Any  # likewise: the rows that an indexer chose for each of the batch's


@dataclass(frozen=True)
class Limits:
    """The largest batch that a backend will be given."""

    rows: int
    spans: int
    context_length: int


@dataclass(frozen=True)
class Batch:
    """One step's input. Span i has rows `row_starts[i]` to `row_starts[i + 1]`.

    Those are the last positions of a context of `lengths[i]` tokens. A span may read what an
    earlier span of the batch writes, and a request's spans follow one another directly.

    A group that is rewritten in place has two pages in its table: the one to read the state from,
    or -1 to start from zeros, and the one to leave it in. They may be the same.
    """

    tokens: Tensor  # [rows] int32, on the device: some were drawn by the previous step
    row_starts: Ints  # [spans + 1]
    lengths: Ints  # [spans]
    page_tables: Sequence[Ints]  # per group: [spans, pages of the longest], padded with 0
    output_rows: Ints  # the rows whose logits are wanted: at most `Limits.spans`, perhaps none
    # Per group: [spans], the rows before its table's first page. Only windows leave any out.
    skipped_rows: Sequence[Ints] = ()
    # With a cold group: [spans], the hot buffer of a span of one row, or else a mark of `hot`'s.
    buffers: Ints = field(default_factory=lambda: np.zeros(0, np.int32))

    @classmethod
    def empty(cls, device: torch.device, groups: int) -> "Batch":
        """Nothing but a graph's padding, or the step of a group that only serves its experts."""
        nothing, tables = np.zeros(0, np.int32), [np.zeros((0, 2), np.int32)] * groups
        tokens = torch.zeros(0, dtype=torch.int32, device=device)
        return cls(tokens, np.zeros(1, np.int32), nothing, tables, nothing)

    @property
    def wants_all(self) -> bool:
        return np.array_equal(self.output_rows, np.arange(len(self.tokens)))

    @property
    def is_decode(self) -> bool:
        """Whether a graph could run it."""
        is_hot = not (self.buffers < 0).any()
        return len(self.tokens) == len(self.lengths) and self.wants_all and is_hot

    def skipped(self, group: int) -> Ints:
        return self.skipped_rows[group] if self.skipped_rows else np.zeros_like(self.lengths)


class KvPool(Protocol):
    """The memory of one state group. Rows that were never written may hold anything, NaN too.

    A page has the group's `page_rows` rows, and `positions` here count rows. A quantised group's
    rows come and go as bytes here. A `Step` packs what it writes, and unpacks what it reads.
    """

    def copy(self, source: int, target: int, rows: int) -> None:
        """Copies the first `rows` rows of a page, in every layer."""

    def gather(self, pages: Ints, positions: range, out: Tensor) -> None:
        """Fills `out`, contiguous `[heads, layers, parts, positions, width]`.

        Like `scatter`, it may be called from another thread while a step runs.
        """

    def scatter(self, pages: Ints, positions: range, rows: Tensor) -> None:
        """The reverse of `gather`."""


class ColdPool(KvPool, Protocol):
    """Its pages are on the host. A `Step` takes it like any other, and swaps as it attends."""

    @property
    def hot(self) -> Hot: ...


@dataclass(frozen=True)
class Source:
    """Rows of a one-head, one-part group to attend to: by default all that exist at a position."""

    place: Place
    pool: KvPool
    window: int | None = None  # only so many of the latest
    selection: Selection | None = None  # only these


class Step(Protocol):
    """The operations of one forward pass over a batch.

    Activations are `[rows, features]`, in a type of the backend's choice. A backend may record
    a pass once and replay it, so a model only hands them from one operation to the next: it
    never computes on them itself, or branches on their values or their number of rows.
    An operation leaves its inputs as they are, except that it may overwrite a `residual`.
    """

    def embed(self, table: Packed, *, first: int | None = None) -> Tensor:
        """The rows of a `Backend.pack` matrix for the batch's tokens.

        With `first`, the matrix has only the tokens from there on, and all others get zeros.
        """

    def linear(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + norm(x) @ weight.T + bias`. May overwrite `residual`."""

    def swiglu(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, glu: Glu = SWIGLU
    ) -> Tensor:
        """`glu` of the gate and the up of `norm(x)`, with a `Backend.pack_gated` weight."""

    def headwise(self, x: Tensor, weight: Packed) -> Tensor:
        """Each head of `x` times its own matrix, of a `Backend.pack_heads` weight."""

    def split(self, x: Tensor, widths: Sequence[int], *, heads: int = 1) -> Sequence[Tensor]:
        """Cuts each head into parts of these widths. A result has one part of every head."""

    def join(self, parts: Sequence[Tensor], *, heads: int = 1) -> Tensor:
        """The reverse of `split`."""

    def normalise(
        self, x: Tensor, norm: Norm, *, heads: int = 1, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + norm(x)`, each head apart. The weight is as wide as `x`."""

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        """`norm(x - mean(x)) + bias`."""

    def scale(self, x: Tensor, factor: float, *, residual: Tensor | None = None) -> Tensor:
        """`residual + factor * x`."""

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        """`x * activation(gate)`. The gate is as wide as `x`, or has one column."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap * tanh(logits / cap)`, in float32."""

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        """To each row's position."""

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        router: Router,
        weight: Packed,
        *,
        glu: Glu = SWIGLU,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`residual` plus the weighted sum of the chosen experts' `down(glu(gate, up))`.

        `logits` come from `Step.logits`. A router with a table cannot follow `output_rows`.
        With `router.held`, `weight` has only those experts. Rows then travel by `Dispatch`, and
        the sum lacks the experts of the other TP indices.
        """

    def attention(self, qkv: Tensor, layer: Attention, pool: KvPool) -> Tensor:
        """Rotates `[q | k | v]`, writes k and v into the pages, and attends over each context."""

    def convolve(self, x: Tensor, layer: Convolution, pool: KvPool) -> Tensor:
        """Goes on from each span's state, and leaves the next."""

    def mamba(
        self, kq: Tensor, x: Tensor, dt: Tensor, layer: Recurrence, skip: Tensor, pool: KvPool
    ) -> Tensor:
        """Mamba2, with `kq = [B | C]`: `S += outer(k, dt * x)`, and `q @ S + skip * x` comes out.

        `skip` is a float32 parameter, `[heads]`.
        """

    def gated_delta(
        self, qk: Tensor, v: Tensor, ba: Tensor, layer: Recurrence, pool: KvPool
    ) -> Tensor:
        """With `ba = [b | raw dt]`: `S += outer(k, sigmoid(b) * (v - k @ S))`; `q @ S` comes out.

        q and k are first divided by `sqrt(sum of squares + 1e-6)`, and q also by `sqrt(key_dim)`.
        """

    def store(self, x: Tensor, place: Place, pool: KvPool) -> None:
        """Writes each row at its position, in a group of one head and part, and a stride of 1."""

    def compress(self, layer: Compressor, source: KvPool, target: KvPool) -> None:
        """For the blocks that end in this batch, once `store` has filled `source`."""

    def select(self, q: Tensor, weights: Tensor, layer: Indexer, pool: KvPool) -> Selection:
        """The best `top_k` of the rows that exist at each position; of equals, the earliest."""

    def attend_latent(self, q: Tensor, layer: LatentAttention, sources: Sequence[Source]) -> Tensor:
        """One softmax over the rows of one or two sources, which have been written already."""

    def hyper_read(self, streams: Tensor, mix: Tensor, layer: Hyper) -> Tensor:
        """The sum of the streams, weighted by `sigmoid(read) + eps`. `mix` may end after `read`."""

    def hyper_write(self, streams: Tensor, mix: Tensor, x: Tensor, layer: Hyper) -> Tensor:
        """Stream j becomes `2 * sigmoid(write[j]) * x + sum(carry[i, j] * streams[i])`.

        `mix` comes from `Step.logits`, and `carry` is first made doubly stochastic.
        """

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the batch's `output_rows`. What follows may use no position and no pool."""

    def logits(self, x: Tensor, weight: Packed, *, norm: Norm | None = None) -> Tensor:
        """Like `linear`, but always float32."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """`Collectives.all_reduce`. May overwrite `x`."""

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        """`Collectives.all_gather`."""


class HostCopies(Protocol):
    """One rank's heads, between its pools and the host's."""

    def begin(self, moves: Moves, *, by_layer: bool) -> Callable[[], float]:
        """The step may be launched next. With `by_layer`, it takes its layers one by one.

        The result waits for all the moves, and returns the seconds that the loads took.
        """

    def end(self) -> None:
        """The step has been launched."""


class Backend(Protocol):
    @property
    def description(self) -> str:
        """What runs, for the log and `baton doctor`: "cpu (AVX512-BF16, 2 threads)"."""

    @property
    def weight_layout(self) -> str:
        """Backends that agree in this and in `dtype` can use each other's packed weights."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of KV, and of weights that are not FP8."""

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Packed:
        """Takes over a `[outputs, inputs]` matrix of any float type, from the host.

        An `Fp8` stays in 8 bits, and is no table for `Step.embed`. Matrices that are given
        together, here and below, are all of one kind.
        """

    def pack_gated(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None
    ) -> Packed: ...

    def pack_heads(self, weight: Tensor) -> Packed:
        """Likewise for `[heads, outputs, inputs]`."""

    def pack_experts(self, count: int, experts: Iterable[tuple[Weight, Weight, Weight]]) -> Packed:
        """Takes each expert's gate, up and down in turn, so that the host never holds them all."""

    def pool(self, group: StateGroup, pages: int) -> KvPool: ...

    def cold_pool(self, group: StateGroup, pages: int, offload: Offload, spans: int) -> ColdPool:
        """For batches of up to so many spans."""

    def host_copies(
        self, pools: Sequence[KvPool], host: HostPool, heads: Sequence[range]
    ) -> HostCopies:
        """For pools of its own, which have these of each group's heads."""

    def checksums(self, rows: Tensor) -> Tensor:
        """As `baton.kernels.checksum` defines them. Called like `KvPool.gather`."""

    def compile(
        self, forward: Callable[[Step], Tensor], limits: Limits, ranks: Collectives | None = None
    ) -> Callable[[Batch], Tensor]:
        """Makes `forward` runnable. Its `[output_rows, vocab]` result lasts until the next run."""
