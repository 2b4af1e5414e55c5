"""What a layer tells an operation about itself. Tensors here are on the device.

They are float32 unless a comment says otherwise. Sizes are those of one rank.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Activation = Literal["silu", "sigmoid", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Norm:
    """RMS normalisation over the last axis."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Glu:
    """`activation(min(gate, limit)) * clamp(up, -limit, limit)`."""

    activation: Activation = "silu"
    limit: float = float("inf")


SWIGLU = Glu()


@dataclass(frozen=True)
class KvScales:
    """Keys and values are divided by these before they are quantised: `[kv_heads, head_dim]`."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Attention:
    """One layer's causal, grouped-query attention."""

    group: int  # which of the batch's page tables
    layer: int  # within the group
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # [context_length, r]: cosines then sines, for the half-split pairs of a head's first r
    # features. The others are not rotated, and r may be 0.
    rope: Tensor
    q_norm: Norm | None = None  # per head, before RoPE
    k_norm: Norm | None = None
    window: int | None = None  # how many positions a row sees, its own among them
    scales: KvScales | None = None  # exactly if its group is quantised


@dataclass(frozen=True)
class Rotary:
    """Turns the features from `first` to `first + r` of each head, and leaves the others."""

    table: Tensor  # [context_length, r]: cosines, then sines
    head_dim: int
    first: int = 0
    interleaved: bool = False  # pairs are neighbours, and not r / 2 apart
    inverse: bool = False  # with the sines negated


@dataclass(frozen=True)
class Held:
    """Under expert parallelism, the experts of a layer that this rank has."""

    experts: range
    hidden: int
    has_output_rows: bool  # and not all of the batch's


@dataclass(frozen=True)
class Router:
    """Chooses `top_k` experts for a row, and weighs them by their scores."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalise: bool = True  # the weights are divided by their sum, plus 1e-20
    scale: float = 1.0  # and then multiplied by this
    bias: Tensor | None = None  # [experts], added to the scores for choosing only
    # Only the `top_groups` of `groups` equal runs of experts count, by their best two's sum.
    groups: int = 1
    top_groups: int = 1
    table: Tensor | None = None  # [vocabulary, top_k] int32: the token chooses, perhaps one twice
    held: Held | None = None


@dataclass(frozen=True)
class Place:
    """One layer of one state group."""

    group: int
    layer: int


@dataclass(frozen=True)
class Convolution:
    """Causal and depthwise, followed by the activation. Columns are `[parts, heads, channels]`.

    A row of its float32 group has those heads and parts, and `[taps - 1, channels]` for a width:
    the latest inputs, oldest first.
    """

    state: Place
    weight: Tensor  # [taps, columns], oldest first; there are at least two taps
    bias: Tensor | None = None
    activation: Activation = "silu"


@dataclass(frozen=True)
class Recurrence:
    """Each head's state S is `[key_dim, value_dim]`: the width of its float32, one-part group.

    Runs of `heads / key_heads` heads share a query and a key. With `dt = softplus(raw + dt_bias)`
    within `dt_limits`, S first decays by `exp(-rate * dt)` at each position.
    """

    state: Place
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    rate: Tensor  # [heads]
    dt_bias: Tensor  # [heads]
    dt_limits: tuple[float, float] = (0.0, float("inf"))


@dataclass(frozen=True)
class Compressor:
    """Makes one row of `target` from each block of positions, as many as that group's stride.

    `source` has `[values | gates]` for each position. Feature by feature, the values are weighted
    by the softmax of `gates + bias` over the block. With `overlap`, both are twice as wide as the
    target: the softmax is then over the second halves in this block and the first halves in the
    one before, if there is one. The result is normalised, and rotated to the block's start.
    """

    source: Place
    target: Place
    overlap: bool
    bias: Tensor  # [stride, width of the gates], by the position in its block
    norm: Norm
    rotary: Rotary


@dataclass(frozen=True)
class Indexer:
    """A row's score is the sum over heads of `weight * relu(query . row)`."""

    keys: Place
    heads: int
    top_k: int


@dataclass(frozen=True)
class LatentAttention:
    """All heads share each cached row as their key, and its first `value_dim` as their value."""

    heads: int
    value_dim: int
    scale: float
    sinks: Tensor | None = None  # [heads]: one more logit in the softmax, which has no value


@dataclass(frozen=True)
class Hyper:
    """Hyper-connections: the residual is `streams` rows side by side, mixed anew at each layer.

    With n streams, `mix * scale + bias` is `[read: n | write: n | carry: n * n]`.
    """

    streams: int
    scale: Tensor  # as wide as the mix
    bias: Tensor
    eps: float
    iterations: int = 0  # of Sinkhorn's, for the carry
