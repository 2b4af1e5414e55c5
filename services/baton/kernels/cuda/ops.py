"""The CUDA implementation of `Ops`. `baton.kernels.interface` documents each operation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.distributed.collectives import Collectives
from baton.distributed.moe_dispatch import RunEagerly, run_now
from baton.kernels import params
from baton.kernels.cuda import elementwise, hyper_connections, quantized_matmul
from baton.kernels.cuda.attention import compressor, indexer, triton_mla
from baton.kernels.cuda.attention.metadata import AttentionFn
from baton.kernels.cuda.attention.rope import apply_rope, rope_and_write_kv
from baton.kernels.cuda.attention.unabsorbed_mla import UnabsorbedStep
from baton.kernels.cuda.batch_metadata import BatchMetadata, StateBlockTable, TokenMetadata
from baton.kernels.cuda.graphs import Work
from baton.kernels.cuda.hisparse.forward import HiSparseForward
from baton.kernels.cuda.hisparse.pool import CudaHiSparsePool
from baton.kernels.cuda.kernel_choice import ChosenKernels
from baton.kernels.cuda.kv_cache import paged, quantization
from baton.kernels.cuda.kv_cache.pool import CudaPool
from baton.kernels.cuda.kv_cache.write import write_cache
from baton.kernels.cuda.linear import CudaLinearWeight, linear, linear_float32, per_head_linear
from baton.kernels.cuda.moe.experts import CudaExpertWeights
from baton.kernels.cuda.moe.layer import fused_moe
from baton.kernels.cuda.op_tracer import is_dense_mla
from baton.kernels.cuda.quantized_weight import CudaQuantizedWeight
from baton.kernels.cuda.recurrent import conv1d, scan
from baton.kernels.interface import KVPool, LatentSource, MLAParams
from baton.kernels.mla import absorbed_mla
from baton.kernels.params import SWIGLU, CacheLayer, GluParams, NormParams, RecurrenceParams


@dataclass(frozen=True)
class AttentionWorkspace:
    """Scratch memory for the indexer's scores and for the partial results of split-KV MLA.

    All layers share it, since they run one after another.
    """

    memory: Tensor  # float32
    context_length: int  # the longest sequence that it was sized for


@dataclass(frozen=True)
class CudaOps:
    """Launches the kernels of one forward pass.

    An operation waits for the GPU only through `run_eagerly`, so CUDA graphs can capture the rest.
    Activations are contiguous and have the backend's dtype, except those from `linear_float32`.
    """

    input_ids: Tensor
    metadata: BatchMetadata
    attention_fns: Mapping[int, AttentionFn]  # this step's planned attention, by KV group
    workspace: AttentionWorkspace
    collectives: Collectives | None
    dtype: torch.dtype
    kernels: ChosenKernels
    hisparse: HiSparseForward | None = None
    run_eagerly: RunEagerly = run_now  # that of the capturer, if there is one
    unabsorbed: UnabsorbedStep | None = None  # set if dense MLA has such spans in this step

    # These operations need nothing from the batch.
    split = staticmethod(elementwise.split)
    concat = staticmethod(elementwise.concat)
    layer_norm = staticmethod(elementwise.layer_norm)
    scale = staticmethod(elementwise.scale)
    activate = staticmethod(elementwise.activation_of)
    gate = staticmethod(elementwise.gate)
    soft_cap = staticmethod(elementwise.soft_cap)
    hyper_read = staticmethod(hyper_connections.read)
    hyper_write = staticmethod(hyper_connections.write)

    def embed(self, table: CudaLinearWeight, *, first: int | None = None) -> Tensor:
        if isinstance(table.weight, CudaQuantizedWeight):
            return quantized_matmul.embed(self.input_ids, table.weight, first or 0, self.dtype)
        assert isinstance(table.weight, Tensor)
        return elementwise.embed(self.input_ids, table.weight, first or 0)

    def linear(
        self,
        x: Tensor,
        weight: CudaLinearWeight,
        *,
        norm: NormParams | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return linear(self._norm(x, norm), weight, residual)

    def linear_float32(
        self, x: Tensor, weight: CudaLinearWeight, *, norm: NormParams | None = None
    ) -> Tensor:
        return linear_float32(self._norm(x, norm), weight)

    def gate_up_glu(
        self,
        x: Tensor,
        weight: CudaLinearWeight,
        *,
        norm: NormParams | None = None,
        glu: GluParams = SWIGLU,
    ) -> Tensor:
        gate_up = self.linear(x, weight, norm=norm)
        return elementwise.swiglu(gate_up) if glu == SWIGLU else elementwise.glu(gate_up, glu)

    def per_head_linear(self, x: Tensor, weight: CudaLinearWeight) -> Tensor:
        assert isinstance(weight.weight, Tensor)
        return per_head_linear(x, weight.weight)

    def rms_norm(
        self, x: Tensor, norm: NormParams, heads: int = 1, residual: Tensor | None = None
    ) -> Tensor:
        if heads == 1 and residual is None:
            return self._norm(x, norm)
        return elementwise.rms_norm_per_head(x, norm, heads, residual)

    def apply_rope(self, x: Tensor, rope: params.RopeParams) -> Tensor:
        return apply_rope(x, self.metadata.tokens.positions, rope)

    def moe(
        self,
        x: Tensor,
        logits: Tensor,
        routing: params.MoERouting,
        weight: CudaExpertWeights,
        *,
        glu: GluParams = SWIGLU,
        residual: Tensor | None = None,
    ) -> Tensor:
        ids, positions = self.input_ids, self.metadata.tokens.positions
        collectives, logits_padding = self.collectives, self.metadata.logits_padding
        if logits_padding is not None and (local := routing.local_experts):
            positions = logits_padding if local.only_logits_rows else positions
        return fused_moe(
            *(x, logits, ids, routing, weight, glu, residual, positions, collectives),
            *(self.kernels.token_exchange, self._break_graph),
        )

    def attention(self, qkv: Tensor, layer: params.AttentionParams, pool: KVPool) -> Tensor:
        positions, hisparse = self.metadata.tokens.positions, self._hisparse_for(pool)
        if hisparse:
            cache, slot_mapping = hisparse.kv_write_target(layer)
        else:
            cache = _cuda_pool(pool).layers[layer.layer_index]
            slot_mapping = self.metadata.slot_mappings[layer.kv_group]

        def attend(q: Tensor, cache_basis_q: Tensor) -> Tensor:
            # `cache_basis_q` is `q` itself, unless the cache is quantized. Then it is scaled and
            # Hadamard-transformed to match the stored keys.
            if hisparse:
                return hisparse.attention(layer, q, cache_basis_q)
            return self.attention_fns[layer.kv_group](cache_basis_q, cache, layer.sinks)

        if not (codec := _cuda_pool(pool).group.kv_codec):
            q = rope_and_write_kv(qkv, positions, slot_mapping, layer, cache)
            return attend(q, q).flatten(1)

        # For a quantized cache, K and V first go to a temporary one with a page for each token.
        scales = layer.kv_scales
        assert scales
        kv = qkv.new_empty(len(qkv), 2, layer.num_kv_heads, 1, layer.head_dim)
        q = rope_and_write_kv(qkv, positions, None, layer, kv)
        if layer.writes_kv:
            quantization.write_quantized_kv(kv, slot_mapping, scales, cache, codec)
        out = attend(q, quantization.change_basis(q, codec, scales.keys, inverse=False))
        return quantization.change_basis(out, codec, scales.values, inverse=True).flatten(1)

    def causal_conv1d(self, x: Tensor, layer: params.Conv1dParams, pool: KVPool) -> Tensor:
        return conv1d.causal_conv1d(x, layer, *self._state_args(layer.state, pool))

    def mamba(
        self, kq: Tensor, x: Tensor, dt: Tensor, layer: RecurrenceParams, skip: Tensor, pool: KVPool
    ) -> Tensor:
        inputs = scan.ScanInputs(qk=kq, values=x, gates=dt, skip=skip)
        return scan.scan(inputs, layer, *self._state_args(layer.state, pool))

    def gated_delta(
        self, qk: Tensor, v: Tensor, ba: Tensor, layer: RecurrenceParams, pool: KVPool
    ) -> Tensor:
        inputs = scan.ScanInputs(qk=qk, values=v, gates=ba, skip=None)
        kernel = self.kernels.gated_delta[layer.state.kv_group]
        return kernel(inputs, layer, *self._state_args(layer.state, pool))

    def write_cache(self, x: Tensor, cache_layer: CacheLayer, pool: KVPool) -> None:
        write_cache(x, self.metadata.tokens, self._write_target(cache_layer, pool))

    def compress_kv(self, layer: params.CompressorParams, source: KVPool, target: KVPool) -> None:
        layers = self._paged_layer(layer.source, source), self._write_target(layer.target, target)
        compressor.compress_kv(self.metadata.tokens, layer, *layers)

    def indexer_topk(
        self, q: Tensor, weights: Tensor, layer: params.IndexerParams, pool: KVPool
    ) -> Tensor:
        tokens, keys = self.metadata.tokens, self._paged_layer(layer.key_cache, pool)
        workspace = self.workspace.context_length, self.workspace.memory
        kernels = self.kernels.indexers[layer.key_cache.kv_group]
        return indexer.indexer_topk(q, weights, tokens, layer, keys, *workspace, kernels)

    def latent_attention(
        self, q: Tensor, layer: params.LatentAttentionParams, sources: Sequence[LatentSource]
    ) -> Tensor:
        resolved, tokens = [], self.metadata.tokens
        for source in sources:
            index = source.cache_layer.layer_index
            if not (hisparse := self._hisparse_for(source.pool)):
                cache = self._paged_layer(source.cache_layer, source.pool)
                keys = triton_mla.PagedLatentSource(cache, source.sliding_window, source.selection)
            elif source.selection is None:
                keys, tokens = hisparse.swap_in_latent_pages(index, q, layer.scale, tokens)
            else:
                keys = hisparse.swap_in_latent_rows(index, source.selection, tokens)
            resolved.append(keys)
        flashinfer_mla = self.attention_fns.get(sources[0].cache_layer.kv_group)
        if flashinfer_mla and is_dense_mla(layer, sources):
            q = q.view(len(q), layer.num_heads, -1)
            return flashinfer_mla(q, resolved[0].paged.memory, None).flatten(1)
        kernel = self.kernels.latent_attention.for_call(sources, len(q))
        return kernel(q, tokens, layer, resolved, self.workspace.memory)

    def mla(
        self,
        q_nope: Tensor,
        q_rope: Tensor,
        layer: MLAParams,
        source: LatentSource,
        *,
        only_logits_rows: bool = False,
    ) -> Tensor:
        if not (step := self.unabsorbed):
            return absorbed_mla(
                self, q_nope, q_rope, layer, source, only_logits_rows=only_logits_rows
            )

        def other_spans(q_nope: Tensor, q_rope: Tensor) -> Tensor:
            assert step.absorbed_tokens
            ops = replace(self, metadata=replace(self.metadata, tokens=step.absorbed_tokens))
            return absorbed_mla(ops, q_nope, q_rope, layer, source)

        cache = self._paged_layer(source.cache_layer, source.pool)
        out = step.attend(q_nope, q_rope, layer, cache, other_spans)
        return self.keep_logits_rows(out) if only_logits_rows else out

    def keep_logits_rows(self, x: Tensor) -> Tensor:
        indices = self.metadata.logits_indices
        return x if indices is None else x.index_select(0, indices)

    def write_rows(self, x: Tensor, buffer: Tensor) -> None:
        buffer[: len(x)].copy_(x)

    def read_rows(self, buffer: Tensor) -> Tensor:
        return buffer[: len(self.input_ids)].clone()

    def all_reduce(self, x: Tensor) -> Tensor:
        assert self.collectives
        return (self.kernels.all_reduce or self.collectives.all_reduce)(x)

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        assert self.collectives
        return self.collectives.all_gather(x, features)

    def _norm(self, x: Tensor, norm: NormParams | None) -> Tensor:
        """Normalizes whole rows, unless the all-reduce that produced `x` has already done so."""
        all_reduce = self.kernels.all_reduce if norm else None
        normed = all_reduce.take_normed(x, norm) if all_reduce else None
        return elementwise.rms_norm(x, norm) if normed is None else normed

    def _break_graph(self, call: Work) -> None:
        if self.hisparse:  # a graph cannot end while the side stream is forked from it
            self.hisparse.wait_for_prefetches()
        self.run_eagerly(call)

    def _state_args(
        self, state: CacheLayer, pool: KVPool
    ) -> tuple[TokenMetadata, StateBlockTable, Tensor]:
        """Returns the arguments with which a recurrent kernel finds each span's state."""
        table = self.metadata.state_tables[state.kv_group]
        return self.metadata.tokens, table, _cuda_pool(pool).layers[state.layer_index]

    def _hisparse_for(self, pool: KVPool) -> HiSparseForward | None:
        return self.hisparse if isinstance(pool, CudaHiSparsePool) else None

    def _write_target(self, cache_layer: CacheLayer, pool: KVPool) -> paged.PagedLayer:
        if hisparse := self._hisparse_for(pool):
            return hisparse.latent_write_target(cache_layer.layer_index)
        return self._paged_layer(cache_layer, pool)

    def _paged_layer(self, cache_layer: CacheLayer, pool: KVPool) -> paged.PagedLayer:
        group, memory = _cuda_pool(pool).group, _cuda_pool(pool).layers[cache_layer.layer_index]
        offsets, pages = self.metadata.page_offsets[cache_layer.kv_group], self.metadata.pages
        return paged.PagedLayer.of(group, memory, offsets, pages)


def _cuda_pool(pool: KVPool) -> CudaPool:
    assert isinstance(pool, CudaPool)
    return pool
