"""Mixers that carry a fixed state from position to position: Mamba2 and gated delta."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional

from baton.cache.groups import Recurrent
from baton.kernels.interface import KvPool, Norm, Packed, Step
from baton.kernels.operands import Convolution, Recurrence
from baton.models.config import LINEAR, Divided, ModelConfig
from baton.models.decoder import wanted_rows
from baton.models.norms import block_norm
from baton.models.projection import Projection
from baton.models.shard import Cut, Runs, Shard, stacked
from baton.models.state import State
from baton.models.weights import Rows, Weights, length


@dataclass(frozen=True)
class RecurrentShape:
    """Of all ranks. Mamba2's B and C are keys and queries, and its groups are key heads."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int

    def states(self, config: ModelConfig) -> list[State]:
        """The convolution's is in two groups, so that ranks divide each by its own heads."""
        rule = Recurrent(), config.layers_of(LINEAR)
        inputs = max(1, self.taps - 1)
        return [
            State("recurrent", *rule, self.heads, self.key_dim * self.value_dim, ("state",)),
            State("conv_values", *rule, self.heads, inputs * self.value_dim, ("values",)),
            State("conv_keys", *rule, self.key_heads, inputs * self.key_dim, ("first", "second")),
        ]

    def divided(self, config: ModelConfig, attention: Divided) -> Divided:
        layers = len(config.layers_of(LINEAR))
        if not layers:
            return attention
        heads, shared = {"recurrent heads": self.heads}, {"recurrent key heads": self.key_heads}
        if layers < config.num_hidden_layers:
            heads, shared = attention.heads | heads, attention.shared | shared
        return Divided(heads, shared, attention.widths)

    def cuts(self, shard: Shard) -> tuple[Cut, Cut, Cut]:
        """Of the values, of the keys or the queries, and of what has one number for a head."""
        keys = shard.heads(self.key_heads, self.key_dim)
        return shard.heads(self.heads, self.value_dim), keys, shard.heads(self.heads, 1)


@dataclass(frozen=True)
class _Inputs:
    """One projection, whose values and whose keys and queries are then convolved."""

    projection: Projection  # of the gate, the values, the keys and queries, and the time steps
    values: Convolution
    keys: Convolution

    def __call__(self, step: Step, x: Tensor, pools: Sequence[KvPool]) -> Sequence[Tensor]:
        gate, values, keys, dt = self.projection(step, x)
        values = step.convolve(values, self.values, pools[self.values.state.group])
        return gate, values, step.convolve(keys, self.keys, pools[self.keys.state.group]), dt


@dataclass(frozen=True)
class Mamba:
    inputs: _Inputs
    recurrence: Recurrence
    skip: Tensor
    groups: int  # of all ranks; the norm spans each one's heads
    out_norm: Norm  # of all ranks too, if a group spans several
    out: Packed
    shard: Shard

    def __call__(self, step: Step, x: Tensor, pools: Sequence[KvPool], *, last: bool) -> Tensor:
        layer, shard = self.recurrence, self.shard
        gate, values, kq, dt = self.inputs(step, x, pools)
        y = step.mamba(kq, values, dt, layer, self.skip, pools[layer.state.group])
        y, x = wanted_rows(step, last, step.gate(y, gate, "silu"), x)
        if self.groups == shard.size:
            return shard.add_product(step, y, self.out, x, norm=self.out_norm)
        if self.groups > shard.size:
            y = step.normalise(y, self.out_norm, heads=layer.key_heads)
        else:
            width = layer.heads * layer.value_dim
            y = step.all_gather(y, width * shard.size)
            y = step.normalise(y, self.out_norm, heads=self.groups)
            y = step.split(y, [width] * shard.size)[shard.rank]
        return shard.add_product(step, y, self.out, x)


@dataclass(frozen=True)
class GatedDelta:
    inputs: _Inputs
    recurrence: Recurrence
    out_norm: Norm
    out: Packed
    shard: Shard

    def __call__(self, step: Step, x: Tensor, pools: Sequence[KvPool], *, last: bool) -> Tensor:
        layer = self.recurrence
        gate, values, qk, ba = self.inputs(step, x, pools)
        y = step.gated_delta(qk, values, ba, layer, pools[layer.state.group])
        y = step.gate(step.normalise(y, self.out_norm, heads=layer.heads), gate, "silu")
        y, x = wanted_rows(step, last, y, x)
        return self.shard.add_product(step, y, self.out, x)


def mamba(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    shape: RecurrentShape,
    *,
    bias: bool,
    conv_bias: bool,
    dt_limits: tuple[float, float],
) -> Mamba:
    name, hidden, shard = f"model.layers.{layer}.mamba", config.hidden_size, weights.shard
    values, keys, each = shape.cuts(shard)
    rows = stacked(values, values, keys, keys, each)
    convolved = stacked(values, keys, keys)
    normalised = values if shape.key_heads >= shard.size else values.whole
    projection = Projection(
        block_norm(config, weights, layer),
        weights.linear({f"{name}.in_proj": rows}, hidden, bias=bias),
        [length(values), length(values), 2 * length(keys), length(each)],
    )
    inputs = _Inputs(
        projection, *_convolutions(config, weights, layer, name, shape, convolved, bias=conv_bias)
    )
    return Mamba(
        inputs,
        replace(_recurrence(config, weights, layer, name, shape), dt_limits=dt_limits),
        weights.parameter(f"{name}.D", each),
        shape.key_heads,
        Norm(weights.parameter(f"{name}.norm.weight", normalised), config.rms_norm_eps),
        weights.linear({f"{name}.out_proj": hidden}, values, bias=bias),
        shard,
    )


def gated_delta(
    config: ModelConfig, weights: Weights, layer: int, shape: RecurrentShape
) -> GatedDelta:
    name, hidden = f"model.layers.{layer}.linear_attn", config.hidden_size
    values, keys, each = shape.cuts(weights.shard)
    q, k, v = stacked(keys, keys, values)
    rows: dict[str, Rows] = {"z": values, "qkv": (v, q, k), "b": each, "a": each}
    projection = Projection(
        block_norm(config, weights, layer),
        weights.linear({f"{name}.in_proj_{part}": cut for part, cut in rows.items()}, hidden),
        [length(values), length(values), 2 * length(keys), 2 * length(each)],
    )
    inputs = _Inputs(
        projection, *_convolutions(config, weights, layer, name, shape, (v, q, k), bias=False)
    )
    norm = weights.norm(f"{name}.norm", shape.value_dim)
    return GatedDelta(
        inputs,
        _recurrence(config, weights, layer, name, shape),
        replace(norm, weight=norm.weight.repeat(length(each))),
        weights.linear({f"{name}.out_proj": hidden}, values),
        weights.shard,
    )


def _convolutions(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    name: str,
    shape: RecurrentShape,
    channels: Runs,
    *,
    bias: bool,
) -> tuple[Convolution, Convolution]:
    """The first run of `channels` has the values, and the others the keys and queries."""

    def convolution(state: str, runs: Runs) -> Convolution:
        taps = weights.parameter(f"{name}.conv1d.weight", runs, 1, shape.taps)[:, 0]
        return Convolution(
            config.place(state, layer),
            functional.pad(taps, (max(0, 2 - shape.taps), 0)).T.contiguous(),
            weights.parameter(f"{name}.conv1d.bias", runs) if bias else None,
            config.glu.activation,
        )

    return convolution("conv_values", channels[:1]), convolution("conv_keys", channels[1:])


def _recurrence(
    config: ModelConfig, weights: Weights, layer: int, name: str, shape: RecurrentShape
) -> Recurrence:
    _, keys, each = shape.cuts(weights.shard)
    return Recurrence(
        state=config.place("recurrent", layer),
        heads=length(each),
        key_heads=length(keys) // shape.key_dim,
        key_dim=shape.key_dim,
        value_dim=shape.value_dim,
        rate=weights.parameter(f"{name}.A_log", each).exp(),
        dt_bias=weights.parameter(f"{name}.dt_bias", each),
    )
