"""Finds out which pools and attention layers a model uses, by a dry run of its forward pass."""

from collections import defaultdict
from collections.abc import Sequence

from baton.kernels import params
from baton.kernels.cuda.attention import indexer, triton_mla
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.cuda.kv_cache.pool import CudaPool
from baton.kernels.interface import BatchLimits, LatentSource
from baton.kernels.params import CacheLayer, IndexerParams, LatentAttentionParams, RecurrenceParams


def is_dense_mla(layer: LatentAttentionParams, sources: Sequence[LatentSource]) -> bool:
    """Whether a layer is plain MLA, in which a token attends to every position up to its own."""
    (source, *others), pool = sources, sources[0].pool
    assert isinstance(pool, CudaPool)
    sees_all = source.sliding_window is None and source.selection is None
    return sees_all and pool.group.tokens_per_row == 1 and not others and layer.sinks is None


class OpTracer:
    """An `Ops` that computes nothing, and records what `CudaBackend.compile` has to set up.

    Every activation is None. The dictionaries are keyed by KV group, and leave out HiSparse's.
    """

    def __init__(self, limits: BatchLimits, num_sms: int) -> None:
        self._limits = limits
        self._num_sms = num_sms
        self.pools: dict[int, CudaPool] = {}
        self.attention_layers: dict[int, params.AttentionParams] = {}  # one layer of each group
        self.dense_mla_layers: dict[int, LatentAttentionParams] = {}
        self.has_sparse_latents = False  # whether any latent attention is not dense MLA
        self.has_sharded_experts = False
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

    def _ignore(self, *args: object, **kwargs: object) -> None:
        """Stands for an operation that uses neither a pool nor the workspace."""

    # These are listed by name, so that a new operation fails here until it is traced or added.
    embed = linear = linear_float32 = gate_up_glu = per_head_linear = _ignore
    concat = rms_norm = layer_norm = scale = activate = gate = soft_cap = apply_rope = _ignore
    hyper_read = hyper_write = keep_logits_rows = all_reduce = all_gather = _ignore
    write_rows = read_rows = _ignore

    def split(self, x: None, widths: Sequence[int], *, heads: int = 1) -> list[None]:
        return [None] * len(widths)

    def moe(
        self, x: None, logits: None, routing: params.MoERouting, weight: object, **options: object
    ) -> None:
        self.has_sharded_experts |= routing.local_experts is not None

    def attention(self, qkv: None, layer: params.AttentionParams, pool: CudaPool) -> None:
        if isinstance(pool, CudaHiSparsePool):
            latest = self.hisparse_attention
            is_in_scratch = latest and latest.layer_index == layer.layer_index
            assert layer.writes_kv or is_in_scratch, "HiSparse can share only the latest layer's KV"
            self.hisparse_pool, self.hisparse_attention = pool, layer
            return
        self.pools[layer.kv_group] = pool
        first = self.attention_layers.setdefault(layer.kv_group, layer)
        plans = {(each.num_heads, each.scale, each.sliding_window) for each in (first, layer)}
        assert len(plans) == 1, "all layers of a KV group must share one attention plan"

    def causal_conv1d(self, x: None, layer: params.Conv1dParams, pool: CudaPool) -> None:
        self.pools[layer.state.kv_group] = pool

    def mamba(
        self, kq: None, x: None, dt: None, layer: RecurrenceParams, skip: object, pool: CudaPool
    ) -> None:
        self.pools[layer.state.kv_group] = pool

    def gated_delta(
        self, qk: None, v: None, ba: None, layer: RecurrenceParams, pool: CudaPool
    ) -> None:
        self.pools[layer.state.kv_group] = pool

    def write_cache(self, x: None, cache_layer: CacheLayer, pool: CudaPool) -> None:
        if not isinstance(pool, CudaHiSparsePool):
            self.pools[cache_layer.kv_group] = pool

    def compress_kv(
        self, layer: params.CompressorParams, source: CudaPool, target: CudaPool
    ) -> None:
        self.write_cache(None, layer.source, source)
        self.write_cache(None, layer.target, target)

    def indexer_topk(
        self, q: None, weights: None, layer: IndexerParams, pool: CudaPool
    ) -> IndexerParams:
        """Returns the indexer itself as the selection, so that its readers can be identified."""
        max_keys = self._limits.context_length // pool.group.tokens_per_row
        self._reserve(indexer.workspace_words(self._limits.max_num_tokens, max_keys))
        return layer

    def latent_attention(
        self, q: None, layer: LatentAttentionParams, sources: Sequence[LatentSource]
    ) -> None:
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

    def _reserve(self, words: int) -> None:
        self.workspace_words = max(self.workspace_words, words)
