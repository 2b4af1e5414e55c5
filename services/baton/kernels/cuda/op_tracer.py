"""Finds out which operations, shapes and pools a model uses, by a dry run of its forward pass."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from baton.kernels import params
from baton.kernels.cuda.attention import indexer, triton_mla
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.cuda.kv_cache.pool import CudaPool
from baton.kernels.interface import BatchLimits, LatentSource, Ops, PackedWeight
from baton.kernels.mla import absorbed_mla
from baton.kernels.params import CacheLayer, IndexerParams, LatentAttentionParams, RecurrenceParams


def is_dense_mla(layer: LatentAttentionParams, sources: Sequence[LatentSource]) -> bool:
    """Whether a layer is plain MLA, in which a token attends to every position up to its own."""
    (source, *others), pool = sources, sources[0].pool
    assert isinstance(pool, CudaPool)
    sees_all = source.sliding_window is None and source.selection is None
    return sees_all and pool.group.tokens_per_row == 1 and not others and layer.sinks is None


@dataclass(frozen=True)
class TracedTensor:
    """Stands for an activation in the dry run."""

    width: int
    is_float32: bool = False  # otherwise it has the backend's dtype


def _returns_x(tracer: object, x: TracedTensor, **_: object) -> TracedTensor:
    return x


def _traced(method: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """Records each call in `OpTracer.calls`, and passes all its arguments on by their names."""
    operation = name or method.__name__
    signature = inspect.signature(getattr(Ops, operation))

    def record(tracer: "OpTracer", *args: object, **kwargs: object) -> Any:
        bound = signature.bind(tracer, *args, **kwargs)
        bound.apply_defaults()
        del bound.arguments["self"]
        tracer.calls[operation].append(call := SimpleNamespace(**bound.arguments))
        tracer.sequence.append((operation, call))
        return method(tracer, **bound.arguments)

    return record


class OpTracer:
    """An `Ops` that computes nothing, and records what `CudaBackend.compile` has to set up.

    The dictionaries that are keyed by KV group leave out HiSparse's.
    """

    def __init__(self, limits: BatchLimits, num_sms: int) -> None:
        self._limits = limits
        self._num_sms = num_sms
        # The calls of each operation in order, with the arguments as `Ops` names them.
        self.calls: dict[str, list[SimpleNamespace]] = defaultdict(list)
        self.sequence: list[tuple[str, SimpleNamespace]] = []  # the calls of all operations
        self.pools: dict[int, CudaPool] = {}
        self.attention_layers: dict[int, params.AttentionParams] = {}  # one layer of each group
        self.dense_mla_layers: dict[int, LatentAttentionParams] = {}
        self.has_sparse_latents = False  # whether any latent attention is not dense MLA
        self.has_sharded_experts = False
        self.has_moe_on_logits_rows = False  # whether experts run after `keep_logits_rows`
        self.workspace_words = 0  # the float32 elements that `AttentionWorkspace` needs
        self.hisparse_pool: CudaHiSparsePool | None = None
        self.hisparse_attention: params.AttentionParams | None = None
        # For each indexer, the HiSparse layers that attend to its selection.
        self._selection_readers: dict[CacheLayer, list[int]] = defaultdict(list)

    @property
    def selection_sharers(self) -> dict[int, list[int]]:
        """Maps the first HiSparse layer that uses a selection to the later layers that reuse it."""
        return {first: others for first, *others in self._selection_readers.values()}

    @property
    def is_draft_model(self) -> bool:
        """Whether the model's KV cache groups are a drafter's."""
        return any(pool.group.drafter_id for pool in self.pools.values())

    @_traced
    def embed(self, table: PackedWeight, **_: object) -> TracedTensor:
        return TracedTensor(table.shape[1])

    @_traced
    def linear(self, weight: PackedWeight, **_: object) -> TracedTensor:
        return TracedTensor(weight.shape[0])

    @_traced
    def linear_float32(self, weight: PackedWeight, **_: object) -> TracedTensor:
        return TracedTensor(weight.shape[0], is_float32=True)

    @_traced
    def gate_up_glu(self, weight: PackedWeight, **_: object) -> TracedTensor:
        return TracedTensor(weight.shape[0] // 2)

    @_traced
    def per_head_linear(self, weight: PackedWeight, **_: object) -> TracedTensor:
        return TracedTensor(weight.shape[0] * weight.shape[1])

    @_traced
    def split(
        self, x: TracedTensor, widths: Sequence[int], heads: int, **_: object
    ) -> list[TracedTensor]:
        return [TracedTensor(heads * width, x.is_float32) for width in widths]

    @_traced
    def concat(self, parts: Sequence[TracedTensor], **_: object) -> TracedTensor:
        return TracedTensor(sum(part.width for part in parts), parts[0].is_float32)

    @_traced
    def soft_cap(self, logits: TracedTensor, **_: object) -> TracedTensor:
        return logits

    @_traced
    def hyper_read(
        self, streams: TracedTensor, layer: params.HyperConnectionParams, **_: object
    ) -> TracedTensor:
        return TracedTensor(streams.width // layer.num_streams)

    @_traced
    def hyper_write(self, streams: TracedTensor, **_: object) -> TracedTensor:
        return streams

    @_traced
    def read_rows(self, buffer: Tensor, **_: object) -> TracedTensor:
        return TracedTensor(buffer.shape[1])

    @_traced
    def all_gather(self, x: TracedTensor, features: int, **_: object) -> TracedTensor:
        return TracedTensor(features, x.is_float32)

    # These return an activation like `x`, or nothing. They are listed by name, so that a new
    # operation fails here until it is traced or added.
    rms_norm = _traced(_returns_x, "rms_norm")
    layer_norm = _traced(_returns_x, "layer_norm")
    scale = _traced(_returns_x, "scale")
    activate = _traced(_returns_x, "activate")
    gate = _traced(_returns_x, "gate")
    apply_rope = _traced(_returns_x, "apply_rope")
    keep_logits_rows = _traced(_returns_x, "keep_logits_rows")
    write_rows = _traced(_returns_x, "write_rows")
    all_reduce = _traced(_returns_x, "all_reduce")

    @_traced
    def moe(self, x: TracedTensor, routing: params.MoERouting, **_: object) -> TracedTensor:
        self.has_sharded_experts |= routing.local_experts is not None
        self.has_moe_on_logits_rows |= bool(self.calls["keep_logits_rows"])
        return x

    @_traced
    def attention(self, layer: params.AttentionParams, pool: CudaPool, **_: object) -> TracedTensor:
        if isinstance(pool, CudaHiSparsePool):
            latest = self.hisparse_attention
            is_in_scratch = latest and latest.layer_index == layer.layer_index
            assert layer.writes_kv or is_in_scratch, "HiSparse can share only the latest layer's KV"
            self.hisparse_pool, self.hisparse_attention = pool, layer
        else:
            self.pools[layer.kv_group] = pool
            first = self.attention_layers.setdefault(layer.kv_group, layer)
            plans = {(each.num_heads, each.scale, each.sliding_window) for each in (first, layer)}
            assert len(plans) == 1, "all layers of a KV group must share one attention plan"
        return TracedTensor(layer.num_heads * layer.head_dim)

    @_traced
    def causal_conv1d(
        self, x: TracedTensor, layer: params.Conv1dParams, pool: CudaPool, **_: object
    ) -> TracedTensor:
        self.pools[layer.state.kv_group] = pool
        return x

    @_traced
    def mamba(
        self, x: TracedTensor, layer: RecurrenceParams, pool: CudaPool, **_: object
    ) -> TracedTensor:
        self.pools[layer.state.kv_group] = pool
        return x

    @_traced
    def gated_delta(
        self, v: TracedTensor, layer: RecurrenceParams, pool: CudaPool, **_: object
    ) -> TracedTensor:
        self.pools[layer.state.kv_group] = pool
        return v

    @_traced
    def write_cache(self, cache_layer: CacheLayer, pool: CudaPool, **_: object) -> None:
        self._add_pool(cache_layer, pool)

    @_traced
    def compress_kv(
        self, layer: params.CompressorParams, source: CudaPool, target: CudaPool
    ) -> None:
        self._add_pool(layer.source, source)
        self._add_pool(layer.target, target)

    @_traced
    def indexer_topk(self, layer: IndexerParams, pool: CudaPool, **_: object) -> IndexerParams:
        """Returns the indexer itself as the selection, so that its readers can be identified."""
        max_keys = self._limits.context_length // pool.group.tokens_per_row
        self._reserve(indexer.workspace_words(self._limits.max_num_tokens, max_keys))
        return layer

    @_traced
    def latent_attention(
        self, layer: LatentAttentionParams, sources: Sequence[LatentSource], **_: object
    ) -> TracedTensor:
        self._reserve(triton_mla.workspace_words(layer, self._limits.max_num_spans, self._num_sms))
        if isinstance((last := sources[-1]).pool, CudaHiSparsePool):
            self.hisparse_pool = last.pool
            if isinstance(last.selection, IndexerParams):
                readers = self._selection_readers[last.selection.key_cache]
                readers.append(last.cache_layer.layer_index)
        elif is_dense_mla(layer, sources):
            first = self.dense_mla_layers.setdefault(sources[0].cache_layer.kv_group, layer)
            assert first == layer, "all layers of a KV group must share one attention plan"
        else:
            self.has_sparse_latents = True
        return TracedTensor(layer.num_heads * layer.value_dim)

    mla = _traced(absorbed_mla, "mla")

    def _add_pool(self, cache_layer: CacheLayer, pool: CudaPool) -> None:
        if not isinstance(pool, CudaHiSparsePool):
            self.pools[cache_layer.kv_group] = pool

    def _reserve(self, words: int) -> None:
        self.workspace_words = max(self.workspace_words, words)
