"""Recurrent token mixers, which carry a fixed-size state: Mamba2 and the gated delta rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional

from baton.cache.spec import RecurrentSpec
from baton.kernels.interface import KVPool, Ops, PackedWeight
from baton.kernels.params import Activation, Conv1dParams, NormParams, RecurrenceParams
from baton.models.config import FULL_ATTENTION, LINEAR_ATTENTION, ModelConfig, ShardedDims
from baton.models.kv_groups import KVGroupSpec
from baton.models.layers.decoder import keep_logits_rows
from baton.models.layers.norms import load_block_norm, rms_norm_over_ranks
from baton.models.layers.projection import FusedProjection
from baton.models.loading.weights import Weights
from baton.models.shard import (
    OutAxis,
    Shard,
    ShardRange,
    ShardRanges,
    concat_ranges,
    local_size,
    split_head_ranges,
)


@dataclass(frozen=True)
class RecurrentShape:
    """The sizes of a recurrent layer over all ranks, in the terms of linear attention.

    For Mamba2, B is the key, C is the query, and each of its groups is a key head.
    """

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int

    def kv_groups(self, config: ModelConfig) -> list[KVGroupSpec]:
        """Returns the groups for the recurrent state and for the convolution's latest inputs.

        The convolution has two groups, because values and keys are sharded by different heads.
        """
        common = RecurrentSpec(), config.layers_of_type(LINEAR_ATTENTION)
        key_dim, value_dim = self.key_dim, self.value_dim
        history = max(1, self.conv_kernel_size - 1)  # the earlier inputs that the convolution reads
        key_parts = "first", "second"  # keys and queries, in the order that the family stores them
        return [
            KVGroupSpec("recurrent", *common, self.num_heads, key_dim * value_dim, ("state",)),
            KVGroupSpec("conv_values", *common, self.num_heads, history * value_dim, ("values",)),
            KVGroupSpec("conv_keys", *common, self.num_key_heads, history * key_dim, key_parts),
        ]

    def sharded_dims(self, config: ModelConfig, attention: ShardedDims) -> ShardedDims:
        """Combines the recurrent heads with those of the attention layers, if there are any."""
        if not config.layers_of_type(LINEAR_ATTENTION):
            return attention
        heads = {"recurrent heads": self.num_heads}
        replicable = {"recurrent key heads": self.num_key_heads}
        if config.layers_of_type(FULL_ATTENTION):
            heads, replicable = attention.heads | heads, attention.replicable_heads | replicable
        return ShardedDims(heads, replicable, attention.mlp_widths)

    def shard_ranges(self, shard: Shard) -> tuple[ShardRange, ShardRange, ShardRange]:
        """Returns this rank's range of the values, of the keys or queries, and of the heads."""
        values = shard.split_heads(self.num_heads, self.value_dim)
        keys = shard.split_heads(self.num_key_heads, self.key_dim)
        return values, keys, shard.split_heads(self.num_heads, 1)


@dataclass(frozen=True)
class _InputStage:
    """The input projection, followed by a causal convolution of the values, keys and queries."""

    in_proj: FusedProjection  # its outputs are the gate, values, keys and queries, and time steps
    value_conv: Conv1dParams
    key_conv: Conv1dParams

    def __call__(self, ops: Ops, x: Tensor, pools: Sequence[KVPool]) -> Sequence[Tensor]:
        gate, values, keys, dt = self.in_proj(ops, x)
        values = ops.causal_conv1d(values, self.value_conv, pools[self.value_conv.state.kv_group])
        keys = ops.causal_conv1d(keys, self.key_conv, pools[self.key_conv.state.kv_group])
        return gate, values, keys, dt


@dataclass(frozen=True)
class Mamba2Mixer:
    """A Mamba2 block, from the input norm to the residual addition."""

    inputs: _InputStage
    recurrence: RecurrenceParams
    skip: Tensor  # Mamba's D
    num_groups: int  # over all ranks; the output is normalized over each group's heads
    out_norm: NormParams  # has all ranks' weights if a group spans several ranks
    out_proj: PackedWeight
    shard: Shard

    def __call__(self, ops: Ops, x: Tensor, pools: Sequence[KVPool], *, is_last: bool) -> Tensor:
        params, shard = self.recurrence, self.shard
        gate, values, kq, dt = self.inputs(ops, x, pools)
        y = ops.mamba(kq, values, dt, params, self.skip, pools[params.state.kv_group])
        y, x = keep_logits_rows(ops, is_last, ops.gate(y, gate, "silu"), x)
        if self.num_groups == shard.tp_size:  # one group per rank: the norm fuses into the matmul
            return shard.row_parallel_linear(ops, y, self.out_proj, x, norm=self.out_norm)
        if self.num_groups > shard.tp_size:
            y = ops.rms_norm(y, self.out_norm, heads=params.num_key_heads)
        else:  # a group spans several ranks, so the norm needs their outputs too
            y = rms_norm_over_ranks(ops, shard, y, self.out_norm, heads=self.num_groups)
        return shard.row_parallel_linear(ops, y, self.out_proj, x)


@dataclass(frozen=True)
class GatedDeltaMixer:
    """A Gated DeltaNet block, from the input norm to the residual addition."""

    inputs: _InputStage
    recurrence: RecurrenceParams
    out_norm: NormParams
    gate_activation: Activation
    out_proj: PackedWeight
    shard: Shard

    def __call__(self, ops: Ops, x: Tensor, pools: Sequence[KVPool], *, is_last: bool) -> Tensor:
        params = self.recurrence
        gate, values, qk, ba = self.inputs(ops, x, pools)
        y = ops.gated_delta(qk, values, ba, params, pools[params.state.kv_group])
        y = ops.rms_norm(y, self.out_norm, heads=params.num_heads)
        y, x = keep_logits_rows(ops, is_last, ops.gate(y, gate, self.gate_activation), x)
        return self.shard.row_parallel_linear(ops, y, self.out_proj, x)


def build_mamba2(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    shape: RecurrentShape,
    *,
    bias: bool,
    conv_bias: bool,
    dt_limits: tuple[float, float],
    activation: Activation,
) -> Mamba2Mixer:
    """Loads one layer's Mamba2 block. `activation` follows its convolution."""
    name, hidden, shard = f"{config.layer_name(layer)}.mamba", config.hidden_size, weights.shard
    values, keys, heads = shape.shard_ranges(shard)
    rows = concat_ranges(values, values, keys, keys, heads)  # the gate, x, B, C and dt
    channels = concat_ranges(values, keys, keys)
    norm_rows = values if shape.num_key_heads >= shard.tp_size else values.full_size
    in_proj = FusedProjection(
        load_block_norm(config, weights, layer),
        weights.linear({f"{name}.in_proj": rows}, hidden, bias=bias),
        [local_size(values), local_size(values), 2 * local_size(keys), local_size(heads)],
    )
    convs = _load_convs(config, weights, layer, name, shape, channels, activation, bias=conv_bias)
    recurrence = _load_recurrence(config, weights, layer, name, shape)
    return Mamba2Mixer(
        inputs=_InputStage(in_proj, *convs),
        recurrence=replace(recurrence, dt_limits=dt_limits),
        skip=weights.parameter(f"{name}.D", heads),
        num_groups=shape.num_key_heads,
        out_norm=NormParams(
            weights.parameter(f"{name}.norm.weight", norm_rows), config.rms_norm_eps
        ),
        out_proj=weights.linear({f"{name}.out_proj": hidden}, values, bias=bias),
        shard=shard,
    )


def build_gated_delta(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    shape: RecurrentShape,
    *,
    gate_activation: Activation,
    interleaved: bool = False,
) -> GatedDeltaMixer:
    """Loads one layer's Gated DeltaNet block.

    With `interleaved`, the checkpoint has Qwen3-Next's two input projections, whose rows are
    ordered by key head.
    """
    name, hidden = f"{config.layer_name(layer)}.linear_attn", config.hidden_size
    values, keys, heads = shape.shard_ranges(weights.shard)
    q, k, v = concat_ranges(keys, keys, values)
    rows: dict[str, OutAxis] = {"z": values, "qkv": (v, q, k), "b": heads, "a": heads}
    if interleaved:
        rows = _interleaved_rows(shape, weights.shard)
    in_proj = FusedProjection(
        load_block_norm(config, weights, layer),
        weights.linear({f"{name}.in_proj_{part}": axis for part, axis in rows.items()}, hidden),
        [local_size(values), local_size(values), 2 * local_size(keys), 2 * local_size(heads)],
    )
    activation = config.glu.activation
    convs = _load_convs(config, weights, layer, name, shape, (v, q, k), activation, bias=False)
    norm = weights.norm(f"{name}.norm", shape.value_dim)
    return GatedDeltaMixer(
        inputs=_InputStage(in_proj, *convs),
        recurrence=_load_recurrence(config, weights, layer, name, shape),
        out_norm=replace(norm, weight=norm.weight.repeat(local_size(heads))),
        gate_activation=gate_activation,
        out_proj=weights.linear({f"{name}.out_proj": hidden}, values),
        shard=weights.shard,
    )


def _interleaved_rows(shape: RecurrentShape, shard: Shard) -> dict[str, OutAxis]:
    """Returns this rank's rows of `in_proj_qkvz` and `in_proj_ba`, in `_InputStage`'s order.

    For each key head, the first matrix holds q, k, and the v and z of all its value heads. The
    second holds their b and a.
    """
    num_key_heads, group = shape.num_key_heads, shape.num_heads // shape.num_key_heads
    heads = shard.split_heads(shape.num_heads, 1).local

    def of_value_heads(offset: int, width: int, stride: int) -> ShardRanges:
        starts = (head // group * stride + offset + head % group * width for head in heads)
        return tuple(ShardRange(num_key_heads * stride, range(n, n + width)) for n in starts)

    key_dim, value_dim = shape.key_dim, shape.value_dim
    stride = 2 * key_dim + 2 * group * value_dim
    keys = shard.split_heads(num_key_heads, stride)
    q, k, _ = split_head_ranges(keys, [key_dim, key_dim, 2 * group * value_dim])
    v, z = (of_value_heads(2 * key_dim + n * value_dim, value_dim, stride) for n in (0, group))
    b, a = (of_value_heads(offset, 1, 2 * group) for offset in (0, group))
    return {"qkvz": z + v + q + k, "ba": b + a}


def _load_convs(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    name: str,
    shape: RecurrentShape,
    channels: ShardRanges,
    activation: Activation,
    *,
    bias: bool,
) -> tuple[Conv1dParams, Conv1dParams]:
    """Splits `conv1d` in two: `channels[0]` for the values, and the rest for keys and queries."""

    def load(group_name: str, rows: ShardRanges) -> Conv1dParams:
        taps = weights.parameter(f"{name}.conv1d.weight", rows, 1, shape.conv_kernel_size)[:, 0]
        return Conv1dParams(
            state=config.cache_layer(group_name, layer),
            # The kernels need at least two taps.
            weight=functional.pad(taps, (max(0, 2 - shape.conv_kernel_size), 0)).T.contiguous(),
            bias=weights.parameter(f"{name}.conv1d.bias", rows) if bias else None,
            activation=activation,
        )

    return load("conv_values", channels[:1]), load("conv_keys", channels[1:])


def _load_recurrence(
    config: ModelConfig, weights: Weights, layer: int, name: str, shape: RecurrentShape
) -> RecurrenceParams:
    _, keys, heads = shape.shard_ranges(weights.shard)
    return RecurrenceParams(
        state=config.cache_layer("recurrent", layer),
        num_heads=local_size(heads),
        num_key_heads=local_size(keys) // shape.key_dim,
        key_dim=shape.key_dim,
        value_dim=shape.value_dim,
        decay_rate=weights.parameter(f"{name}.A_log", heads).exp(),
        dt_bias=weights.parameter(f"{name}.dt_bias", heads),
    )
