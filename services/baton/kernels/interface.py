"""What a backend must provide. Models are written against this, and name no backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.cache.groups import StateGroup
from baton.kernels.collectives import Collectives

Ints = NDArray[np.int32]
Packed = Any  # weights in a backend's own layout; only that backend looks inside


@dataclass(frozen=True)
class Limits:
    """The largest batch that a backend will be given."""

    rows: int
    spans: int
    context_length: int


@dataclass(frozen=True)
class Batch:
    """One step's input. Span i has rows `row_starts[i]` to `row_starts[i + 1]`.

    Those are the last positions of a context of `lengths[i]` tokens.
    """

    tokens: Tensor  # [rows] int32, on the device: some were drawn by the previous step
    row_starts: Ints  # [spans + 1]
    lengths: Ints  # [spans]
    page_tables: Sequence[Ints]  # per group: [spans, pages of the longest], padded with 0
    output_rows: Ints  # the rows whose logits are wanted: at most `Limits.spans`, perhaps none


@dataclass(frozen=True)
class Norm:
    """RMS normalisation over the last axis."""

    weight: Tensor  # float32, on the device
    eps: float


class KvPool(Protocol):
    """The memory of one state group. Rows that were never written may hold anything, NaN too."""

    def copy(self, source: int, target: int, rows: int) -> None:
        """Copies the first `rows` rows of a page, in every layer."""

    def gather(self, pages: Ints, positions: range, out: Tensor) -> None:
        """Fills `out`, contiguous `[heads, layers, parts, positions, width]`.

        Like `scatter`, it may be called from another thread while a step runs.
        """

    def scatter(self, pages: Ints, positions: range, rows: Tensor) -> None:
        """The reverse of `gather`."""


@dataclass(frozen=True)
class Attention:
    """One layer's causal, grouped-query attention."""

    group: int  # which of the batch's page tables
    layer: int  # within the group
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Tensor  # [context_length, head_dim] float32: cosines then sines, for half-split pairs
    q_norm: Norm | None = None  # per head, before RoPE
    k_norm: Norm | None = None


class Step(Protocol):
    """The operations of one forward pass over a batch.

    Activations are `[rows, features]`, in a type of the backend's choice. A backend may record
    a pass once and replay it, so a model only hands them from one operation to the next: it
    never computes on them itself, or branches on their values or their number of rows.
    """

    def embed(self, table: Packed, *, first: int | None = None) -> Tensor:
        """The rows of a `Backend.pack` matrix for the batch's tokens.

        With `first`, the matrix has only the tokens from there on, and all others get zeros.
        """

    def linear(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + norm(x) @ weight.T + bias`. May overwrite `residual`."""

    def swiglu(self, x: Tensor, weight: Packed, *, norm: Norm | None = None) -> Tensor:
        """`silu(gate) * up` of `norm(x)`, with a `Backend.pack_gated` weight."""

    def attention(self, qkv: Tensor, layer: Attention, pool: KvPool) -> Tensor:
        """Rotates `[q | k | v]`, writes k and v into the pages, and attends over each context."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the batch's `output_rows`. Row-wise operations may follow, but not attention."""

    def logits(self, x: Tensor, weight: Packed, *, norm: Norm) -> Tensor:
        """Like `linear`, but always float32."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """`Collectives.all_reduce`. May overwrite `x`."""

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        """`Collectives.all_gather`."""


class Backend(Protocol):
    @property
    def description(self) -> str:
        """What runs, for the log and `baton doctor`: "cpu (AVX512-BF16, 2 threads)"."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of weights and KV."""

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Packed:
        """Takes over a `[outputs, inputs]` matrix of any float type, from the host."""

    def pack_gated(
        self, gate: Tensor, up: Tensor, biases: tuple[Tensor, Tensor] | None = None
    ) -> Packed: ...

    def pool(self, group: StateGroup, pages: int) -> KvPool: ...

    def checksums(self, rows: Tensor) -> Tensor:
        """As `baton.kernels.checksum` defines them. Called like `KvPool.gather`."""

    def compile(
        self, forward: Callable[[Step], Tensor], limits: Limits, ranks: Collectives | None = None
    ) -> Callable[[Batch], Tensor]:
        """Makes `forward` runnable. Its `[output_rows, vocab]` result lasts until the next run."""
