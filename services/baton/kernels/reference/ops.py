"""The reference implementation of `Ops`. `baton.kernels.interface` documents each operation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.distributed.collectives import Collectives, get_moe_dispatcher
from baton.distributed.moe_dispatch import RoutedTokens
from baton.kernels import params
from baton.kernels.interface import ForwardBatch, Ints, KVPool, LatentSource
from baton.kernels.mla import absorbed_mla
from baton.kernels.params import SWIGLU, CacheLayer, GluParams, NormParams, RecurrenceParams
from baton.kernels.quantized import Weight, dequantize
from baton.kernels.reference import recurrent, rowwise
from baton.kernels.reference.indexer_quantization import indexer_scores
from baton.kernels.reference.pool import SpanCacheView, span_views


@dataclass(frozen=True)
class ReferenceLinearWeight:
    """The weight and the bias of a linear layer, in their original layout."""

    weight: Weight  # [out_features, in_features], in the backend's dtype or FP8
    bias: Tensor | None  # float32


GateUpWeights = tuple[ReferenceLinearWeight, ReferenceLinearWeight]
# The gate, up and down projections.
ReferenceExpert = tuple[ReferenceLinearWeight | None, ReferenceLinearWeight, ReferenceLinearWeight]


class ReferenceOps:
    """Runs each operation on one batch when it is called.

    Activations are float32. Only the operands of matmuls and attention are converted to
    `matmul_dtype`.
    """

    def __init__(
        self, batch: ForwardBatch, matmul_dtype: torch.dtype, collectives: Collectives | None
    ) -> None:
        self._collectives = collectives
        self._batch = batch
        self._matmul_dtype = matmul_dtype
        self._positions = self._to_device(batch.locate_tokens()[1])

    def embed(self, table: ReferenceLinearWeight, *, first: int | None = None) -> Tensor:
        local_ids = self._batch.input_ids - (first or 0)
        clamped = local_ids.clamp(0, len(table.weight) - 1)
        if isinstance(table.weight, Tensor):
            rows = table.weight.index_select(0, clamped).float()
        else:
            rows = table.weight.map_tensors(lambda each: each.index_select(0, clamped)).dequantize()
        return rows if first is None else rows * (clamped == local_ids).unsqueeze(1)

    def linear(
        self,
        x: Tensor,
        weight: ReferenceLinearWeight,
        *,
        norm: NormParams | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = rowwise.rms_norm(x, norm).to(self._matmul_dtype)
        y = functional.linear(x, dequantize(weight.weight).to(self._matmul_dtype)).float()
        if weight.bias is not None:
            y = y + weight.bias
        return y if residual is None else y + residual

    linear_float32 = linear  # all activations are float32 here

    def gate_up_glu(
        self,
        x: Tensor,
        weight: GateUpWeights,
        *,
        norm: NormParams | None = None,
        glu: GluParams = SWIGLU,
    ) -> Tensor:
        x = rowwise.rms_norm(x, norm)
        gate, up = weight
        return rowwise.gated(self.linear(x, gate), self.linear(x, up), glu)

    def per_head_linear(self, x: Tensor, weight: ReferenceLinearWeight) -> Tensor:
        matrices = dequantize(weight.weight).to(self._matmul_dtype)
        heads = torch.unflatten(x, 1, (len(matrices), -1)).to(self._matmul_dtype)
        return torch.einsum("rhi,hoi->rho", heads, matrices).flatten(1).float()

    def split(self, x: Tensor, widths: Sequence[int], *, heads: int = 1) -> Sequence[Tensor]:
        parts = torch.split(torch.unflatten(x, 1, (heads, -1)), list(widths), dim=2)
        return [part.flatten(1).clone() for part in parts]

    def concat(self, parts: Sequence[Tensor], *, heads: int = 1) -> Tensor:
        by_head = [torch.unflatten(part, 1, (heads, -1)) for part in parts]
        return torch.cat(by_head, dim=2).flatten(1)

    def rms_norm(
        self, x: Tensor, norm: NormParams, *, heads: int = 1, residual: Tensor | None = None
    ) -> Tensor:
        return self.scale(rowwise.rms_norm(x, norm, heads), 1, residual=residual)

    def layer_norm(self, x: Tensor, norm: NormParams, bias: Tensor) -> Tensor:
        return rowwise.rms_norm(x - x.mean(-1, keepdim=True), norm) + bias

    def scale(self, x: Tensor, factor: float, *, residual: Tensor | None = None) -> Tensor:
        return factor * x if residual is None else residual + factor * x

    def activate(self, x: Tensor, activation: params.Activation) -> Tensor:
        return rowwise.ACTIVATIONS[activation](x)

    def gate(self, x: Tensor, gate: Tensor, activation: params.Activation) -> Tensor:
        return x * rowwise.ACTIVATIONS[activation](gate)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(logits / cap)

    def apply_rope(self, x: Tensor, rope: params.RopeParams) -> Tensor:
        return rowwise.apply_rope(x, self._positions, rope)

    def moe(
        self,
        x: Tensor,
        logits: Tensor,
        routing: params.MoERouting,
        weight: Sequence[ReferenceExpert],
        *,
        glu: GluParams = SWIGLU,
        residual: Tensor | None = None,
    ) -> Tensor:
        topk_ids, weights = rowwise.route(logits, self._batch.input_ids, routing)
        if not routing.local_experts:
            return self._run_experts(RoutedTokens(x, topk_ids, weights), weight, glu, residual)
        dispatcher = get_moe_dispatcher(self._collectives)
        routed = RoutedTokens(x, topk_ids, weights)
        received, combine = dispatcher.dispatch(routed, routing.local_experts)
        received = received._replace(topk_ids=dispatcher.to_local_ids(received.topk_ids))
        out = combine(self._run_experts(received, weight, glu))
        return out if residual is None else out + residual

    def attention(self, qkv: Tensor, layer: params.AttentionParams, pool: KVPool) -> Tensor:
        def norm_and_rope(x: Tensor, norm: NormParams | None) -> Tensor:
            rope = params.RopeParams(layer.cos_sin_cache, layer.head_dim)
            x = self.apply_rope(rowwise.rms_norm(x, norm).flatten(1), rope)
            return torch.unflatten(x, 1, (-1, layer.head_dim)).transpose(0, 1)

        q, kv = torch.unflatten(qkv, 1, (-1, layer.head_dim)).tensor_split([layer.num_heads], dim=1)
        q = norm_and_rope(q, layer.q_norm).to(self._matmul_dtype)  # [heads, rows, head_dim]
        scales = qkv.new_ones(())
        if layer.kv_scales:
            scales = torch.stack([layer.kv_scales.keys, layer.kv_scales.values], dim=1)[:, :, None]

        # All writes come first, because a span may read pages that another span fills.
        spans = list(span_views(self._batch, CacheLayer(layer.kv_group, layer.layer_index), pool))
        if layer.writes_kv:
            k, v = kv.chunk(2, dim=1)
            k, v = norm_and_rope(k, layer.k_norm), rowwise.rms_norm(v, layer.v_norm).transpose(0, 1)
            new_kv = torch.stack([k, v], dim=1) / scales
            for span in spans:
                span.write(span.positions, new_kv[:, :, span.rows])
        outputs = []
        for span in spans:
            context, visible = span.visible(layer.sliding_window)
            keys, values = (span.read(context) * scales).to(self._matmul_dtype).unbind(1)
            mask = visible
            if layer.sinks is not None:  # a sink is a key and a value of zeros, with its own bias
                keys, values = (functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
                sinks = layer.sinks[:, None, None].expand(-1, len(visible), 1)
                biases = visible.float().log().expand(layer.num_heads, -1, -1)
                mask = torch.cat([biases, sinks], dim=2).to(self._matmul_dtype)
            attended = functional.scaled_dot_product_attention(
                q[None, :, span.rows],
                keys[None],
                values[None],
                attn_mask=mask,
                scale=layer.scale,
                enable_gqa=True,
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs).float()

    def causal_conv1d(self, x: Tensor, layer: params.Conv1dParams, pool: KVPool) -> Tensor:
        return recurrent.causal_conv1d(x, layer, span_views(self._batch, layer.state, pool))

    def mamba(
        self, kq: Tensor, x: Tensor, dt: Tensor, layer: RecurrenceParams, skip: Tensor, pool: KVPool
    ) -> Tensor:
        return recurrent.mamba(kq, x, dt, layer, skip, span_views(self._batch, layer.state, pool))

    def gated_delta(
        self, qk: Tensor, v: Tensor, ba: Tensor, layer: RecurrenceParams, pool: KVPool
    ) -> Tensor:
        return recurrent.gated_delta(qk, v, ba, layer, span_views(self._batch, layer.state, pool))

    def write_cache(self, x: Tensor, cache_layer: CacheLayer, pool: KVPool) -> None:
        for span in span_views(self._batch, cache_layer, pool):
            span.write(span.positions, x[None, None, span.rows])

    def compress_kv(self, layer: params.CompressorParams, source: KVPool, target: KVPool) -> None:
        views_by_pool = (
            span_views(self._batch, layer.source, source),
            span_views(self._batch, layer.target, target),
        )
        for raw, compressed in zip(*views_by_pool, strict=True):
            block_size = compressed.pool.group.tokens_per_row
            for index in compressed.pool.group.rows_of(raw.positions):
                block = _read_block(raw, index, layer.bias)
                if layer.overlap:
                    block = block.chunk(2, dim=2)[1]
                    if index:
                        previous = _read_block(raw, index - 1, layer.bias).chunk(2, dim=2)[0]
                        block = torch.cat([previous, block], dim=1)
                row = rowwise.rms_norm((block[0] * block[1].softmax(0)).sum(0, True), layer.norm)
                start = torch.tensor([index * block_size], device=row.device)
                row = rowwise.apply_rope(row, start, layer.rotary)
                compressed.write(range(index, index + 1), row[None, None])

    def indexer_topk(
        self, q: Tensor, weights: Tensor, layer: params.IndexerParams, pool: KVPool
    ) -> list[Tensor]:
        """The selection is a `[tokens, rows]` mask for each span."""
        masks_by_span = []
        for span in span_views(self._batch, layer.key_cache, pool):
            rows, visible = span.visible()
            keys, codec = span.read(rows)[0, 0], span.pool.group.indexer_codec
            scores = indexer_scores(q[span.rows], weights[span.rows], keys, codec)
            best = rowwise.topk_indices(scores.masked_fill(~visible, -torch.inf), layer.top_k)
            masks_by_span.append(torch.zeros_like(visible).scatter(1, best, True) & visible)
        return masks_by_span

    def latent_attention(
        self, q: Tensor, layer: params.LatentAttentionParams, sources: Sequence[LatentSource]
    ) -> Tensor:
        outputs = []
        views = zip(
            *(span_views(self._batch, each.cache_layer, each.pool) for each in sources), strict=True
        )
        for index, spans in enumerate(views):
            parts, masks = [], []
            for source, span in zip(sources, spans, strict=True):
                rows, visible = span.visible(source.sliding_window)
                parts.append(span.read(rows)[0, 0])
                masks.append(visible if source.selection is None else source.selection[index])
            keys = torch.cat(parts)
            logits = (
                torch.unflatten(q[spans[0].rows], 1, (layer.num_heads, -1)) @ keys.T * layer.scale
            )
            logits = logits.masked_fill(~torch.cat(masks, dim=1)[:, None], -torch.inf)
            lse = logits.logsumexp(-1, keepdim=True)
            if layer.sinks is not None:
                lse = torch.logaddexp(lse, layer.sinks[:, None])
            outputs.append(((logits - lse).exp() @ keys[:, : layer.value_dim]).flatten(1))
        return torch.cat(outputs)

    mla = absorbed_mla

    def hyper_read(
        self, streams: Tensor, mix: Tensor, layer: params.HyperConnectionParams
    ) -> Tensor:
        return rowwise.hyper_read(streams, mix, layer)

    def hyper_write(
        self, streams: Tensor, mix: Tensor, x: Tensor, layer: params.HyperConnectionParams
    ) -> Tensor:
        return rowwise.hyper_write(streams, mix, x, layer)

    def keep_logits_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._to_device(self._batch.logits_indices))

    def write_rows(self, x: Tensor, buffer: Tensor) -> None:
        buffer[: len(x)].copy_(x)

    def read_rows(self, buffer: Tensor) -> Tensor:
        return buffer[: len(self._batch.input_ids)].clone()

    def all_reduce(self, x: Tensor) -> Tensor:
        assert self._collectives
        return self._collectives.all_reduce(x)

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        assert self._collectives
        return self._collectives.all_gather(x, features)

    def _run_experts(
        self,
        routed: RoutedTokens,
        weight: Sequence[ReferenceExpert],
        glu: GluParams,
        residual: Tensor | None = None,
    ) -> Tensor:
        x, topk_ids, weights = routed
        out = torch.zeros_like(x) if residual is None else residual
        for expert, (gate, up, down) in enumerate(weight):
            row, choice = torch.where(topk_ids == expert)
            if not len(row):
                continue
            if gate is None:
                inner = self.activate(self.linear(x[row], up), glu.activation)
            else:
                inner = self.gate_up_glu(x[row], (gate, up), glu=glu)
            out = out.index_add(0, row, self.linear(inner, down) * weights[row, choice, None])
        return out

    def _to_device(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self._batch.input_ids.device)


def _read_block(raw: SpanCacheView, index: int, bias: Tensor) -> Tensor:
    """Returns the values and the biased gates of one block, `[2, tokens, width]`."""
    rows = range(index * len(bias), (index + 1) * len(bias))
    values, gates = raw.read(rows)[0, 0].chunk(2, dim=1)
    return torch.stack([values, gates + bias])
