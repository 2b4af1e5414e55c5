"""The contract between models and kernel backends.

A model is written against `Ops` and never names a backend. At start-up, the `KernelBackend` packs
the weights, creates one `KVPool` for each KV cache group, and compiles the model's forward
function. In each step, the `ModelRunner` calls the compiled function with a `ForwardBatch` and gets
logits.

Terms that the backends share:

- A *span* is consecutive tokens of one request that a step computes. Usually a request has one
  span, which is a prefill chunk or a single decode token.
- An activation has one *row* for each token of the batch. That is the meaning in `num_rows` of a
  batch and in *logits rows*, the tokens whose logits are wanted.
- A *cache row* is what a KV cache group stores for one token. In a compressed group it stands for
  `tokens_per_row` tokens, and in a recurrent group it is the whole state. Wherever a pool, a page
  or a block table is the subject, a row is this: `page_rows`, `num_skipped_rows`, `row_range`,
  `PageCopy.num_rows`.
- A row of a weight matrix is one output feature.
- A *part* is one of the tensors in a cache row, such as K or V. One head of one part in one layer
  is a *head vector*, or just a vector in the code that quantizes it. It is not a SIMD vector.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.cache.host.copies import HostCopyPlan
from baton.cache.host.pool import HostPool
from baton.cache.spec import KVCacheGroup
from baton.distributed.collectives import Collectives
from baton.hisparse.config import HiSparseConfig
from baton.kernels import params
from baton.kernels.hisparse import HiSparseState
from baton.kernels.params import SWIGLU, CacheLayer, GluParams, NormParams, RecurrenceParams
from baton.kernels.quantized import Weight

Ints = NDArray[np.int32]
# Models pass these two along unopened. Only the backend that made one knows its layout.
PackedWeight = Any  # the result of a `KernelBackend.pack*` method
IndexerSelection = Any  # the cache rows that `Ops.indexer_topk` selected for each token


@dataclass(frozen=True)
class ExpertWeights:
    """One expert's matrices on the host, each `[out_features, in_features]`."""

    gate: Weight | None  # None if the expert computes `down(activation(up(x)))`
    up: Weight
    down: Weight
    # The gate, up and down biases. Under tensor parallelism the ranks' results are added, so the
    # down bias must be zero on all ranks but one.
    biases: tuple[Tensor | None, Tensor, Tensor] | None = None
    # The global scales of the NVFP4 inputs of `up` and `down`, if they were calibrated.
    input_scales: tuple[float, float] | None = None


@dataclass(frozen=True)
class BatchLimits:
    """Upper bounds on every `ForwardBatch`, from which a backend sizes its buffers."""

    max_num_tokens: int
    max_num_spans: int  # vLLM's `max_num_seqs`: also bounds the requests and the logits rows
    context_length: int  # the largest value in `seq_lens`


@dataclass(frozen=True)
class ForwardBatch:
    """The input of one forward pass: the tokens of several spans, concatenated without padding.

    Span i has the tokens from `query_start_loc[i]` to `query_start_loc[i + 1]`, which are the last
    positions of a sequence of `seq_lens[i]` tokens. A span may read KV that an earlier span of the
    same batch writes. If a request has several spans, they are adjacent and in order.

    In a recurrent group (`CacheSpec.is_recurrent`), a span's block table has exactly two pages: the
    page to read the initial state from, or -1 to start from zeros, and the page to write the final
    state to. The two may be the same page.

    All fields but `input_ids` are on the host.
    """

    # [num_tokens] int32. It is on the device because, with overlapped steps, the previous step may
    # still be sampling some of these tokens.
    input_ids: Tensor
    query_start_loc: Ints  # [num_spans + 1]
    seq_lens: Ints  # [num_spans]
    block_tables: Sequence[Ints]  # for each KV group: [num_spans, max_num_pages], padded with 0
    logits_indices: Ints  # the tokens whose logits are wanted: from none to `max_num_spans`
    # For each KV group, [num_spans]: the number of cache rows before the block table's first page.
    # It is not 0 only in groups that free their old pages, such as sliding windows.
    num_skipped_rows: Sequence[Ints] = ()
    # With HiSparse, [num_spans]: the hot buffer of each decode span, and of the drafts that follow
    # it. Other spans have one of the negative `UNBUFFERED_*` markers of `baton.kernels.hisparse`.
    hisparse_buffers: Ints = field(default_factory=lambda: np.zeros(0, np.int32))
    num_drafts: int = 0  # the draft tokens that extend decode spans beyond their one token

    @classmethod
    def empty(cls, device: torch.device, num_kv_groups: int) -> "ForwardBatch":
        """Returns a batch without spans, for capturing CUDA graphs and for idle DP groups."""
        no_spans, block_tables = np.zeros(0, np.int32), [np.zeros((0, 2), np.int32)] * num_kv_groups
        input_ids = torch.zeros(0, dtype=torch.int32, device=device)
        return cls(input_ids, np.zeros(1, np.int32), no_spans, block_tables, no_spans)

    @property
    def wants_all_logits(self) -> bool:
        """Whether `logits_indices` lists every token of the batch, in order."""
        return np.array_equal(self.logits_indices, np.arange(len(self.input_ids)))

    @property
    def is_decode(self) -> bool:
        """Whether each span is one token and its drafts, and all logits are wanted.

        A CUDA graph can run such a batch. A prefill of one token counts too. With HiSparse, every
        span must also have a hot buffer.
        """
        has_no_chunks = len(self.input_ids) == len(self.seq_lens) + self.num_drafts
        return has_no_chunks and self.wants_all_logits and not (self.hisparse_buffers < 0).any()

    def locate_tokens(self) -> tuple[Ints, Ints]:
        """Returns each token's span index, and its position in its sequence: `[num_tokens]`."""
        query_lens = np.diff(self.query_start_loc)
        span_indices = np.repeat(np.arange(len(query_lens), dtype=np.int32), query_lens)
        offsets = self.seq_lens - self.query_start_loc[1:]
        return span_indices, np.arange(len(span_indices), dtype=np.int32) + offsets[span_indices]

    def skipped_rows(self, kv_group: int) -> Ints:
        """Returns one group's `num_skipped_rows`, or zeros if the batch has none."""
        skipped = self.num_skipped_rows
        return skipped[kv_group] if skipped else np.zeros_like(self.seq_lens)


class KVPool(Protocol):
    """The memory of one KV cache group on this rank, in a layout of the backend's choice.

    A page holds the group's `page_rows` cache rows in every layer. A row that was never written may
    hold anything, including NaN.

    These methods move the rows of a quantized group as opaque bytes. Only `Ops` quantizes and
    dequantizes them.
    """

    def copy(self, source: int, target: int, num_rows: int) -> None:
        """Copies the first `num_rows` rows of page `source` to page `target`, in every layer."""

    def gather(self, pages: Ints, row_range: range, out: Tensor) -> None:
        """Copies a range of one sequence's cache rows out of the pool.

        `pages` is the sequence's block table, and `row_range` counts cache rows from the start of
        its first page. `out` is contiguous, `[heads, layers, parts, len(row_range), width]`, which
        is the layout for transfers on every backend.

        Another thread may call `gather` and `scatter` while a step runs.
        """

    def scatter(self, pages: Ints, row_range: range, data: Tensor) -> None:
        """Copies `data` into the pool. The arguments have the same meaning as for `gather`."""


class HiSparsePool(KVPool, Protocol):
    """A `KVPool` whose pages are in host memory, with a hot buffer on the device for each request.

    `Ops` takes it like any other pool, and swaps rows into the hot buffers as attention needs them.
    """

    @property
    def state(self) -> HiSparseState:
        """The record of what each hot buffer holds."""


@dataclass(frozen=True)
class LatentSource:
    """Cache rows for `Ops.latent_attention` to attend to, in a group with one head and one part.

    By default, a token attends to all the rows that exist at its position.
    """

    cache_layer: CacheLayer
    pool: KVPool
    sliding_window: int | None = None  # restricts attention to this many of the latest rows
    selection: IndexerSelection | None = None  # restricts attention to the selected rows


@dataclass(frozen=True)
class MLAParams:
    """The part of an MLA layer between its queries and its output projection."""

    attention: params.LatentAttentionParams  # its `value_dim` is the size of the latent
    w_uk: PackedWeight  # the key half of `kv_b_proj`: `[num_heads, latent, nope_dim]`
    w_uv: PackedWeight  # its value half: `[num_heads, v_head_dim, latent]`
    kv_scale: float = 1  # the cache holds each row divided by this


class Ops(Protocol):
    """The operations from which a model builds its forward pass over one `ForwardBatch`.

    The object holds the batch, so token ids, positions and block tables are never arguments.
    Activations are `[num_tokens, features]`, with heads concatenated along the last axis, in a
    dtype of the backend's choice. The shapes below leave out the first axis.

    A backend may record the forward pass once and replay it for every batch. A model must therefore
    only pass activations from one operation to the next. It must not compute on them with torch, or
    branch on their values or on the number of tokens.

    No operation modifies its inputs, except that it may overwrite a `residual` or the input of
    `all_reduce`. The result of `attention` or `latent_attention` lasts only until the next call of
    either. An optional `norm`, `residual` or bias that is None is left out of the formula.
    """

    def embed(self, table: PackedWeight, *, first: int | None = None) -> Tensor:
        """Looks up the batch's tokens in a `[vocab_size, hidden]` table from `KernelBackend.pack`.

        If the vocabulary is sharded across TP ranks, `first` is the token id of the table's first
        row. Tokens outside this rank's shard get zeros.
        """

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        norm: NormParams | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns `residual + norm(x) @ weight.T + bias`: `[in_features]` to `[out_features]`."""

    def linear_float32(
        self, x: Tensor, weight: PackedWeight, *, norm: NormParams | None = None
    ) -> Tensor:
        """Returns `norm(x) @ weight.T + bias` in float32, for the LM head and for router logits."""

    def gate_up_glu(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        norm: NormParams | None = None,
        glu: GluParams = SWIGLU,
    ) -> Tensor:
        """Runs the gate and up projections of an MLP on `norm(x)`, and combines them with `glu`.

        `weight` comes from `KernelBackend.pack_gated`. The result is `[intermediate_size]`.
        """

    def per_head_linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Multiplies each head by its own matrix: `[heads * in_dim]` to `[heads * out_dim]`.

        `weight` comes from `KernelBackend.pack_heads`. MLA uses this for its absorbed projections.
        """

    def split(self, x: Tensor, widths: Sequence[int], *, heads: int = 1) -> Sequence[Tensor]:
        """Splits each head of `[heads * sum(widths)]`. Result i is `[heads * widths[i]]`."""

    def concat(self, parts: Sequence[Tensor], *, heads: int = 1) -> Tensor:
        """Concatenates `parts` within each head, which is the inverse of `split`."""

    def rms_norm(
        self, x: Tensor, norm: NormParams, *, heads: int = 1, residual: Tensor | None = None
    ) -> Tensor:
        """Returns `residual + norm(x)`, normalizing each head separately.

        The norm's weight is as wide as all of `x`.
        """

    def layer_norm(self, x: Tensor, norm: NormParams, bias: Tensor) -> Tensor:
        """Returns `norm(x - mean(x)) + bias`."""

    def scale(self, x: Tensor, factor: float, *, residual: Tensor | None = None) -> Tensor:
        """Returns `residual + factor * x`."""

    def activate(self, x: Tensor, activation: params.Activation) -> Tensor:
        """Returns `activation(x)`."""

    def gate(self, x: Tensor, gate: Tensor, activation: params.Activation) -> Tensor:
        """Returns `x * activation(gate)`. `gate` is as wide as `x`, or has a single column."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """Returns `cap * tanh(logits / cap)`, in float32."""

    def apply_rope(self, x: Tensor, rope: params.RopeParams) -> Tensor:
        """Applies the rotary embedding of each token's position to `[heads * head_dim]`."""

    def moe(
        self,
        x: Tensor,
        logits: Tensor,
        routing: params.MoERouting,
        weight: PackedWeight,
        *,
        glu: GluParams = SWIGLU,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Runs a mixture-of-experts layer on `[hidden]`, and adds `residual`.

        Each token gets the weighted sum of `down(glu(gate(x), up(x)))` over its top-k experts,
        where each projection includes its bias. `logits` are the router's, `[num_experts]` from
        `linear_float32`, and `weight` comes from `KernelBackend.pack_experts`. Routing by token id
        cannot come after `keep_logits_rows`.

        Under expert parallelism, `weight` has only `routing.local_experts`, and the `MoEDispatcher`
        exchanges tokens with the other DP groups. The result still lacks the experts of this
        group's other TP ranks, which the model's `all_reduce` adds.
        """

    def attention(self, qkv: Tensor, layer: params.AttentionParams, pool: KVPool) -> Tensor:
        """Applies the norms and RoPE, writes K and V to `pool`, and runs causal paged attention.

        `qkv` is the concatenation of Q, K and V, `[(num_heads + 2 * num_kv_heads) * head_dim]`. It
        is only Q if the layer writes no KV. The result is `[num_heads * head_dim]`.
        """

    def causal_conv1d(self, x: Tensor, layer: params.Conv1dParams, pool: KVPool) -> Tensor:
        """Convolves each span, continuing from its state in `pool`, and writes the new state."""

    def mamba(
        self, kq: Tensor, x: Tensor, dt: Tensor, layer: RecurrenceParams, skip: Tensor, pool: KVPool
    ) -> Tensor:
        """Runs the Mamba2 scan from each span's state in `pool`, and writes the new state.

        For each token and head, the state S decays as `RecurrenceParams` describes, and then:

            S += outer(k, dt * x)
            result = q @ S + skip * x

        `kq` is Mamba's B followed by its C, `[2 * num_key_heads * key_dim]`. `x` and the result are
        `[num_heads * value_dim]`, and `dt` is `[num_heads]`, before its bias and softplus. `skip`
        is Mamba's D, a float32 parameter with one value for each head.
        """

    def gated_delta(
        self, qk: Tensor, v: Tensor, ba: Tensor, layer: RecurrenceParams, pool: KVPool
    ) -> Tensor:
        """Runs the gated delta rule from each span's state in `pool`, and writes the new state.

        q and k are first divided by `sqrt(sum of squares + 1e-6)`, and q also by `sqrt(key_dim)`.
        For each token and head, the state S decays as `RecurrenceParams` describes, and then:

            S += outer(k, sigmoid(b) * (v - k @ S))
            result = q @ S

        `qk` is q followed by k, `[2 * num_key_heads * key_dim]`. `v` and the result are
        `[num_heads * value_dim]`. `ba` is b followed by the raw time step, `[2 * num_heads]`.
        """

    def write_cache(self, x: Tensor, cache_layer: CacheLayer, pool: KVPool) -> None:
        """Writes each token's `[width]` to the cache row of its position.

        The group must have one head, one part, and one row for each token.
        """

    def compress_kv(self, layer: params.CompressorParams, source: KVPool, target: KVPool) -> None:
        """Writes one compressed row to `target` for each block of tokens that ends in this batch.

        `write_cache` must have written the batch's tokens to `source` first.
        """

    def indexer_topk(
        self, q: Tensor, weights: Tensor, layer: params.IndexerParams, pool: KVPool
    ) -> IndexerSelection:
        """Selects for each token the `top_k` best-scoring cache rows that exist at its position.

        `q` is `[num_heads * width]`, `weights` is `[num_heads]`, and `pool` holds the indexer's
        keys. Ties go to the earlier row.
        """

    def latent_attention(
        self, q: Tensor, layer: params.LatentAttentionParams, sources: Sequence[LatentSource]
    ) -> Tensor:
        """Runs MLA-style attention, with a single softmax over the rows of one or two sources.

        The batch's own rows must have been written already. `q` is `[num_heads * width]`, and the
        result is `[num_heads * value_dim]`.
        """

    def mla(
        self,
        q_nope: Tensor,
        q_rope: Tensor,
        layer: MLAParams,
        source: LatentSource,
        *,
        only_logits_rows: bool = False,
    ) -> Tensor:
        """Runs MLA over rows that hold a latent and a RoPE key. See `baton.kernels.mla`.

        A backend may instead expand the latents into each head's keys and values. The result is
        `[num_heads * v_head_dim]`, after `keep_logits_rows` if `only_logits_rows` is set.
        """

    def hyper_read(
        self, streams: Tensor, mix: Tensor, layer: params.HyperConnectionParams
    ) -> Tensor:
        """Combines the residual streams, `[num_streams * hidden]`, into a layer's `[hidden]` input.

        The result is their sum, weighted by `sigmoid(read) + eps`. `HyperConnectionParams` explains
        `mix`, which here may end after its `read` columns.
        """

    def hyper_write(
        self, streams: Tensor, mix: Tensor, x: Tensor, layer: params.HyperConnectionParams
    ) -> Tensor:
        """Mixes the residual streams with each other, and adds a layer's output `x` to them.

        Stream j becomes `2 * sigmoid(write[j]) * x + sum(carry[i, j] * streams[i])`, after Sinkhorn
        iterations have made `carry` doubly stochastic. `mix` comes from `linear_float32`.
        """

    def keep_logits_rows(self, x: Tensor) -> Tensor:
        """Keeps only the rows in the batch's `logits_indices`.

        The operations that follow must use neither positions nor a pool.
        """

    def write_rows(self, x: Tensor, buffer: Tensor) -> None:
        """Copies `x` to the first rows of a buffer from `KernelBackend.create_row_buffer`."""

    def read_rows(self, buffer: Tensor) -> Tensor:
        """Returns a copy of such a buffer's first rows, one for each token of the batch."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` over the TP ranks, and may overwrite it."""

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        """Concatenates the TP ranks' columns into `[features]`. See `Collectives.all_gather`."""


class HostCopier(Protocol):
    """Copies this rank's KV heads between its device pools and the host tier, alongside a step."""

    def begin(self, plan: HostCopyPlan, *, by_layer: bool) -> Callable[[], float]:
        """Starts the copies of one step. The caller then launches the step, and calls `end`.

        With `by_layer`, the step may start early, and waits for each layer's loads when it reaches
        that layer. Otherwise it waits for all the loads first.

        Returns a function that waits for all the copies, and gives the seconds that the loads took.
        """

    def end(self) -> None:
        """Makes all later work on the device wait for the loads that the step did not wait for."""


class KernelBackend(Protocol):
    """Owns the layout of weights and KV on one kind of device, and runs forward passes on it."""

    @property
    def description(self) -> str:
        """A summary for the log and `baton doctor`, such as "cpu (AVX512-BF16, 2 threads)"."""

    @property
    def weight_layout(self) -> str:
        """The layout's name. Backends with the same layout and `dtype` can share packed weights."""

    @property
    def kernel_outcomes(self) -> Mapping[tuple[str, str, str], int]:
        """The results of the kernel trials: the number of shapes by operation, kernel, outcome."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of unquantized weights and KV."""

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PackedWeight:
        """Copies an `[out_features, in_features]` matrix from the host into the backend's layout.

        A float matrix is converted to `dtype`. A `QuantizedWeight` stays packed, and can be an
        embedding table only if it is int8. Matrices that are packed together are all float, or all
        have the same `WeightLayout`.
        """

    def pack_gated(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None
    ) -> PackedWeight:
        """Packs an MLP's gate and up projections together, for `Ops.gate_up_glu`."""

    def pack_heads(self, weight: Tensor) -> PackedWeight:
        """Packs `[heads, out_dim, in_dim]` matrices, for `Ops.per_head_linear`."""

    def pack_experts(self, num_experts: int, experts: Iterable[ExpertWeights]) -> PackedWeight:
        """Packs each expert's gate, up and down projections, for `Ops.moe`.

        `experts` is consumed one expert at a time, so that the host never holds all of them. All
        experts have the same shapes and formats, and either all or none have a gate, or biases.
        """

    def create_pool(self, group: KVCacheGroup, num_pages: int) -> KVPool:
        """Allocates the memory of one KV cache group on the device."""

    def create_row_buffer(self, num_rows: int, features: int) -> Tensor:
        """Allocates zeros in the activations' dtype, to carry activations between two models."""

    def create_hisparse_pool(
        self, group: KVCacheGroup, num_pages: int, config: HiSparseConfig, max_num_spans: int
    ) -> HiSparsePool:
        """Allocates a group's pages in host memory, and its hot buffers on the device."""

    def create_host_copier(
        self, pools: Sequence[KVPool], host_pool: HostPool, heads: Sequence[range]
    ) -> HostCopier:
        """Connects this backend's `pools` to the host tier.

        `host_pool` holds the heads of all TP ranks, and `heads` gives this rank's for each group.
        """

    def checksums(self, rows: Tensor) -> Tensor:
        """Returns one checksum for each head of gathered rows, as `baton.kernels.checksum` defines.

        Like `KVPool.gather`, it may be called from another thread while a step runs.
        """

    def compile(
        self,
        forward: Callable[[Ops], Tensor],
        limits: BatchLimits,
        collectives: Collectives | None = None,
    ) -> Callable[[ForwardBatch], Tensor]:
        """Turns a model's forward function into a function from a batch to its logits.

        No backend uses `torch.compile`. The CUDA backend makes a dry run, chooses its attention
        backend and captures graphs. The CPU backend records the operations on a tape.

        The logits are `[len(logits_indices), vocab_size]`, and the next call may overwrite them.
        `collectives` is needed under tensor or expert parallelism.
        """
