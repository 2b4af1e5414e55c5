"""DeepSeek V4's hyper-connections, which replace the residual stream with several parallel ones.

Each block reads a weighted sum of the streams, and its output is written back to all of them. The
mixing weights are computed for each token from the streams themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.kernels.interface import KVPool, Ops, PackedWeight
from baton.kernels.params import HyperConnectionParams, NormParams
from baton.models.config import ModelConfig
from baton.models.layers.compressed_attention import CompressedAttention
from baton.models.layers.decoder import DecoderModel, build_decoder, keep_logits_rows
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


def build_hyper_decoder(
    config: ModelConfig,
    weights: Weights,
    build_attention: Callable[[int], CompressedAttention],
    build_moe: Callable[[int], MoEBlock],
    *,
    num_streams: int,
    eps: float,
    sinkhorn_iterations: int,
    can_drop_rows: bool,
) -> DecoderModel:
    """Like `build_decoder`, but wraps each block in a hyper-connection.

    Unless `can_drop_rows` is set, the rows that need no logits are dropped only after the last MoE
    block.
    """

    def load(name: str, widths: Sequence[int]) -> _HyperConnection:
        """`widths` are the sizes of the parts of the mix, each of which has one stored scale."""
        scales = weights.parameter(f"{name}.scale", len(widths))
        scale = torch.cat([each.expand(width) for each, width in zip(scales, widths, strict=True)])
        bias = weights.parameter(f"{name}.base", sum(widths))
        params = HyperConnectionParams(num_streams, scale, bias, eps, sinkhorn_iterations)
        inputs = num_streams * config.hidden_size
        norm = NormParams(scale.new_ones(inputs), config.rms_norm_eps)
        return _HyperConnection(norm, weights.linear({f"{name}.fn": sum(widths)}, inputs), params)

    widths = [num_streams, num_streams, num_streams**2]  # the read, write and carry weights

    def attention(layer: int) -> _HyperAttention:
        connection = load(f"model.layers.{layer}.attn_hc", widths)
        return _HyperAttention(connection, build_attention(layer))

    def moe(layer: int) -> _HyperMoE:
        return _HyperMoE(load(f"model.layers.{layer}.ffn_hc", widths), build_moe(layer))

    model = build_decoder(config, weights, attention, moe)
    head = load("model.hc_head", [num_streams])

    def merge_streams(ops: Ops, x: Tensor) -> Tensor:
        return head.read(ops, x)[0]

    def copy_to_streams(ops: Ops, x: Tensor) -> Tensor:
        return ops.concat([x] * num_streams)

    model = replace(model, after_embedding=copy_to_streams, before_final_norm=merge_streams)
    return replace(model, can_drop_rows=can_drop_rows)
