"""The per-layer parameters that a model passes to `Ops`, apart from its packed weights.

All tensors are on the device, and are float32 unless a comment says otherwise. Head counts and
other sizes are those of one TP rank.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Activation = Literal["silu", "sigmoid", "gelu", "gelu_tanh", "relu", "relu2"]  # relu2 is relu ** 2


@dataclass(frozen=True)
class CacheLayer:
    """Identifies one layer of one KV cache group."""

    kv_group: int  # an index into `ForwardBatch.block_tables`
    layer_index: int  # counts the layers of that group, not of the model


@dataclass(frozen=True)
class NormParams:
    """RMSNorm over the last axis: `x / sqrt(mean(x ** 2) + eps) * weight`."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class GluParams:
    """A gated linear unit, which computes:

        activation(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + up_offset)

    With SiLU, the first factor is `gate * sigmoid(alpha * gate)`, as in gpt-oss. An expert that has
    no gate computes `activation(up)`, and uses no other field.
    """

    activation: Activation = "silu"
    limit: float = float("inf")
    alpha: float = 1.0
    up_offset: float = 0.0


SWIGLU = GluParams()


@dataclass(frozen=True)
class KVScales:
    """Per-channel scales by which keys and values are divided before they are quantized."""

    keys: Tensor  # [num_kv_heads, head_dim]
    values: Tensor  # [num_kv_heads, head_dim]


@dataclass(frozen=True)
class AttentionParams:
    """One layer of causal grouped-query attention, with its norms and rotary embedding."""

    kv_group: int  # an index into `ForwardBatch.block_tables`
    layer_index: int  # counts the layers of that group, not of the model
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores before the softmax
    # [context_length, rotary_dim]: the cosines, then the sines. The first `rotary_dim` features of
    # each head are rotated in NeoX style, and the others are not. `rotary_dim` may be 0.
    cos_sin_cache: Tensor
    q_norm: NormParams | None = None  # the norms apply to each head, before RoPE
    k_norm: NormParams | None = None
    sliding_window: int | None = None  # how many positions a token attends to, including its own
    kv_scales: KVScales | None = None  # present if and only if the group is quantized
    v_norm: NormParams | None = None
    sinks: Tensor | None = None  # [num_heads]: an extra logit in the softmax, whose value is zero
    # A layer that writes no KV has only queries. It attends to the KV that an earlier layer of the
    # same forward pass wrote to `layer_index`, and must have that layer's `kv_scales`.
    writes_kv: bool = True


@dataclass(frozen=True)
class RopeParams:
    """A rotary embedding of the `rotary_dim` features of each head that start at `offset`."""

    cos_sin_cache: Tensor  # [context_length, rotary_dim]: the cosines, then the sines
    head_dim: int
    offset: int = 0
    interleaved: bool = False  # pairs are adjacent (GPT-J style), not `rotary_dim / 2` apart (NeoX)
    inverse: bool = False  # negates the sines, which undoes the rotation


@dataclass(frozen=True)
class LocalExperts:
    """The experts of one MoE layer that this rank holds under expert parallelism."""

    expert_ids: range
    hidden_size: int  # an idle DP group has no activations from which to learn it
    # Whether the layer comes after `Ops.keep_logits_rows`, if no `HiddenStateTap` keeps all rows.
    only_logits_rows: bool


@dataclass(frozen=True)
class MoERouting:
    """How an MoE layer turns router logits into `top_k` experts and weights for each token.

    `scoring_func` turns the logits into scores. The best-scoring experts are selected, with ties
    going to the lower id, and their scores become their weights.
    """

    num_experts: int
    top_k: int
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    renormalize: bool = True  # divides a token's weights by their sum plus 1e-20
    routed_scaling_factor: float = 1.0  # multiplies the weights after that
    correction_bias: Tensor | None = None  # [num_experts]: affects the selection, not the weights
    # Grouped top-k: the experts form `num_expert_groups` equal groups of consecutive ids. A group
    # scores the sum of its two best experts, and only the best `topk_groups` can be selected from.
    num_expert_groups: int = 1
    topk_groups: int = 1
    # Hash routing, [vocab_size, top_k] int32: the token id selects the experts, in place of the
    # scores. A row may name the same expert twice.
    token_to_experts: Tensor | None = None
    local_experts: LocalExperts | None = None  # None without expert parallelism
    expert_scales: Tensor | None = None  # [num_experts]: multiplies the final weight of each expert


@dataclass(frozen=True)
class Conv1dParams:
    """The causal depthwise convolution before a recurrent layer, followed by an activation.

    The input's columns are ordered `[parts, heads, channels]`, with the parts and heads of the
    state's float32 group. For each part and head, the state is `[kernel_size - 1, channels]`: the
    latest inputs, oldest first.
    """

    state: CacheLayer
    weight: Tensor  # [kernel_size, columns], with the oldest input's tap first; kernel_size >= 2
    bias: Tensor | None = None  # [columns]
    activation: Activation = "silu"


@dataclass(frozen=True)
class RecurrenceParams:
    """The shape and the decay of a Mamba2 or gated delta rule layer.

    Each head's state S is a `[key_dim, value_dim]` matrix, stored in a float32 group with one part.
    As in grouped-query attention, `num_heads / num_key_heads` consecutive heads share q and k.

    At each token, S is first multiplied by `exp(-decay_rate * dt)`. The time step `dt` is
    `softplus(raw_dt + dt_bias)`, clamped to `dt_limits`.
    """

    state: CacheLayer
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    decay_rate: Tensor  # [num_heads]: `exp(A_log)`
    dt_bias: Tensor  # [num_heads]
    dt_limits: tuple[float, float] = (0.0, float("inf"))


@dataclass(frozen=True)
class CompressorParams:
    """DeepSeek-V4's KV compressor, which pools each block of tokens into one cache row.

    A block has the `tokens_per_row` of the target's group. For each token, `source` holds its
    values followed by its gates. Each feature of the result is the sum of the block's values,
    weighted by the softmax of `gates + bias` over the block. The result is then normalized, and
    RoPE is applied at the block's first position.

    With `overlap`, values and gates are twice as wide as the result. The softmax then covers the
    second halves of this block's tokens and the first halves of the previous block's, if any.
    """

    source: CacheLayer
    target: CacheLayer
    overlap: bool
    bias: Tensor  # [tokens_per_row, width of the gates], indexed by the position within the block
    norm: NormParams
    rotary: RopeParams


@dataclass(frozen=True)
class IndexerParams:
    """The lightning indexer of DeepSeek's sparse attention, which selects the rows to attend to.

    For a query token, a cache row scores the sum over heads of `weight * relu(dot(q, key))`.
    """

    key_cache: CacheLayer
    num_heads: int
    top_k: int


@dataclass(frozen=True)
class LatentAttentionParams:
    """Attention in the absorbed form of MLA, in which all heads share each cache row.

    The whole row is the key, and its first `value_dim` features are the value.
    """

    num_heads: int
    value_dim: int
    scale: float  # multiplies the scores before the softmax
    sinks: Tensor | None = None  # [num_heads]: an extra logit in the softmax, whose value is zero


@dataclass(frozen=True)
class HyperConnectionParams:
    """Hyper-connections, which widen the residual into several streams that each layer remixes.

    The model computes a `mix` for each token. With n streams, the columns of `mix * scale + bias`
    are n `read` weights, n `write` weights, and an n by n `carry` matrix, in that order.
    """

    num_streams: int
    scale: Tensor  # as wide as `mix`
    bias: Tensor  # as wide as `mix`
    eps: float
    sinkhorn_iterations: int = 0  # used to make `carry` doubly stochastic
