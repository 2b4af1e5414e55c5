"""DeepSeek V4's hyper-connections, which replace the residual stream with several parallel ones.

Each block reads a weighted sum of the streams, and its output is written back to all of them. The
mixing weights are computed for each token from the streams themselves.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.interface import KVPool, Ops, PackedWeight
from baton.kernels.params import HyperConnectionParams, NormParams
from baton.models.config import ModelConfig
from baton.models.layers.compressed_attention import CompressedAttention
from baton.models.layers.decoder import RowwiseBlock, TokenMixer, keep_logits_rows
from baton.models.layers.mlp import MoEBlock
from baton.models.loading.weights import Weights


@dataclass(frozen=True)
class _HyperConnection:
    norm: NormParams
    weight: PackedWeight
    params: HyperConnectionParams

    def read(self, ops: Ops, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a block's input, and the mixing weights with which to write its output."""
        mix = ops.linear_float32(streams, self.weight, norm=self.norm)
        return ops.hyper_read(streams, mix, self.params), mix


@dataclass(frozen=True)
class _HyperAttention:
    connection: _HyperConnection
    attention: CompressedAttention

    def __call__(self, ops: Ops, x: Tensor, pools: Sequence[KVPool], *, is_last: bool) -> Tensor:
        inputs, mix = self.connection.read(ops, x)
        y = self.attention.attend(ops, inputs, pools)
        if is_last:
            y, x = keep_logits_rows(ops, is_last, y, x)
            # `mix` is float32, and only activations can be pruned, so it is computed again.
            mix = ops.linear_float32(x, self.connection.weight, norm=self.connection.norm)
        output = self.attention.project_output(ops, y)
        return ops.hyper_write(x, mix, output, self.connection.params)


@dataclass(frozen=True)
class _HyperMoE:
    connection: _HyperConnection
    moe: MoEBlock

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        inputs, mix = self.connection.read(ops, x)
        return ops.hyper_write(x, mix, self.moe.forward(ops, inputs), self.connection.params)


@dataclass(frozen=True)
class HyperShape:
    """The settings of all hyper-connections of a model."""

    num_streams: int
    eps: float
    sinkhorn_iterations: int


def build_hyper_attention(
    config: ModelConfig, weights: Weights, layer: int, shape: HyperShape, block: CompressedAttention
) -> TokenMixer:
    """Loads the hyper-connection around a layer's attention block."""
    name = f"{config.layer_name(layer)}.attn_hc"
    return _HyperAttention(_load_connection(config, weights, name, shape), block)


def build_hyper_moe(
    config: ModelConfig, weights: Weights, layer: int, shape: HyperShape, block: MoEBlock
) -> RowwiseBlock:
    """Loads the hyper-connection around a layer's MoE block."""
    name = f"{config.layer_name(layer)}.ffn_hc"
    return _HyperMoE(_load_connection(config, weights, name, shape), block)


def build_hyper_head(
    config: ModelConfig, weights: Weights, name: str, shape: HyperShape
) -> RowwiseBlock:
    """Loads the block that merges the streams into one after the last layer."""
    head = _load_connection(config, weights, name, shape, writes=False)
    return lambda ops, streams: head.read(ops, streams)[0]


def _load_connection(
    config: ModelConfig, weights: Weights, name: str, shape: HyperShape, *, writes: bool = True
) -> _HyperConnection:
    num_streams = shape.num_streams
    # The sizes of the read, write and carry parts of the mix, each of which has one stored scale.
    widths = [num_streams, num_streams, num_streams**2] if writes else [num_streams]
    scales = weights.parameter(f"{name}.scale", len(widths))
    scale = torch.cat([each.expand(width) for each, width in zip(scales, widths, strict=True)])
    bias = weights.parameter(f"{name}.base", sum(widths))
    params = HyperConnectionParams(num_streams, scale, bias, shape.eps, shape.sinkhorn_iterations)
    inputs = num_streams * config.hidden_size
    norm = NormParams(scale.new_ones(inputs), config.rms_norm_eps)
    return _HyperConnection(norm, weights.linear({f"{name}.fn": sum(widths)}, inputs), params)
