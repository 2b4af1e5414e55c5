"""Gemma's per-layer embeddings (PLE), which give each layer its own small input for a token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from baton.kernels.interface import Ops, PackedWeight
from baton.kernels.params import Activation, NormParams
from baton.models.config import ModelConfig
from baton.models.layers.norms import load_block_norm, load_rms_norm
from baton.models.loading.weights import Weights
from baton.models.shard import Shard, ShardRange


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """Computes the inputs of all layers, from a second table and from the token's embedding."""

    table: PackedWeight
    vocab_range: ShardRange
    projection: PackedWeight
    norm: NormParams
    num_layers: int
    width: int  # of one layer's input
    shard: Shard

    def __call__(self, ops: Ops, embeddings: Tensor) -> Sequence[Tensor]:
        projected = ops.linear(embeddings, self.projection)
        projected = ops.rms_norm(projected, self.norm, heads=self.num_layers)
        looked_up = self.shard.embed(ops, self.table, self.vocab_range)
        inputs = ops.scale(looked_up, (self.width / 2) ** 0.5, residual=projected)
        return ops.split(inputs, [self.width] * self.num_layers)

    @property
    def num_lookup_parameters(self) -> int:
        return len(self.vocab_range.local) * self.num_layers * self.width


@dataclass(frozen=True)
class PerLayerInputBlock:
    """Adds a layer's input to the residual stream, gated by that stream."""

    gate: PackedWeight
    activation: Activation
    projection: PackedWeight
    post_norm: NormParams

    def __call__(self, ops: Ops, x: Tensor, layer_input: Tensor) -> Tensor:
        gated = ops.gate(layer_input, ops.linear(x, self.gate), self.activation)
        return ops.rms_norm(ops.linear(gated, self.projection), self.post_norm, residual=x)


def build_per_layer_embeddings(
    config: ModelConfig, weights: Weights, vocab_size: int, width: int
) -> PerLayerEmbeddings:
    """Loads the table and the projection. `width` is the size of one layer's input."""
    num_layers, hidden = config.num_hidden_layers, config.hidden_size
    vocab, total = weights.shard.split(vocab_size), num_layers * width
    # The model divides the norm's input by sqrt(hidden), and the sum of both terms by sqrt(2).
    norm = load_rms_norm(config, weights, "model.per_layer_projection_norm", width)
    norm = replace(norm, weight=norm.weight.repeat(num_layers) / 2**0.5, eps=norm.eps * hidden)
    return PerLayerEmbeddings(
        table=weights.linear({"model.embed_tokens_per_layer": vocab}, total),
        vocab_range=vocab,
        projection=weights.linear({"model.per_layer_model_projection": total}, hidden),
        norm=norm,
        num_layers=num_layers,
        width=width,
        shard=weights.shard,
    )


def build_per_layer_input(
    config: ModelConfig, weights: Weights, layer: int, width: int
) -> PerLayerInputBlock:
    """Loads one layer's block. Its matrices are small, so every TP rank holds them whole."""
    name, hidden = config.layer_name(layer), config.hidden_size
    return PerLayerInputBlock(
        gate=weights.linear({f"{name}.per_layer_input_gate": width}, hidden),
        activation=config.glu.activation,
        projection=weights.linear({f"{name}.per_layer_projection": hidden}, width),
        post_norm=load_block_norm(config, weights, layer, "post_per_layer_input_norm"),
    )
