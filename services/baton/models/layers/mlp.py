"""Feed-forward blocks: the dense MLP, and the mixture of experts (MoE)."""

from dataclasses import dataclass, replace

from torch import Tensor

from baton.kernels.interface import Ops, PackedWeight
from baton.kernels.params import GluParams, LocalExperts, MoERouting, NormParams
from baton.models.config import ModelConfig
from baton.models.layers.norms import load_block_norm
from baton.models.loading.weights import Weights
from baton.models.shard import Shard, ShardRange
from baton_common.errors import StartupError


@dataclass(frozen=True)
class UpProjection:
    """The first half of an MLP: the up projection, its gate if it has one, and the activation."""

    weight: PackedWeight
    glu: GluParams
    is_gated: bool

    def __call__(self, ops: Ops, x: Tensor, norm: NormParams | None = None) -> Tensor:
        if self.is_gated:
            return ops.gate_up_glu(x, self.weight, norm=norm, glu=self.glu)
        return ops.activate(ops.linear(x, self.weight, norm=norm), self.glu.activation)


@dataclass(frozen=True)
class DenseMlp:
    """A dense MLP block, from the input norm to the residual addition."""

    norm: NormParams
    up: UpProjection
    down: PackedWeight
    shard: Shard
    post_norm: NormParams | None  # applied to the output, before the residual addition

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.forward(ops, x, residual=x)

    def forward(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns the MLP's output, plus `residual` if one is given."""
        inner, post_norm = self.up(ops, x, self.norm), self.post_norm
        return self.shard.row_parallel_linear(ops, inner, self.down, residual, post_norm=post_norm)


@dataclass(frozen=True)
class SharedExpert:
    """The expert of an MoE layer that every token uses."""

    up: UpProjection
    down: PackedWeight
    gate: PackedWeight | None  # has one output, whose sigmoid scales this expert's result

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns `residual` plus this rank's term of the output, which an all-reduce completes."""
        inner = self.up(ops, x)
        if self.gate is not None:
            inner = ops.gate(inner, ops.linear(x, self.gate), "sigmoid")
        return ops.linear(inner, self.down, residual=residual)


@dataclass(frozen=True)
class RoutedExperts:
    """The experts of an MoE layer among which a router chooses.

    Under tensor parallelism a rank holds a slice of every expert's intermediate size. Under expert
    parallelism it holds a few whole experts.
    """

    routing: MoERouting
    weight: PackedWeight
    glu: GluParams

    def __call__(
        self, ops: Ops, x: Tensor, logits: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Returns `residual` plus this rank's term of the output, which an all-reduce completes."""
        return ops.moe(x, logits, self.routing, self.weight, glu=self.glu, residual=residual)


@dataclass(frozen=True)
class MoEBlock:
    """An MoE block, from the input norm to the residual addition."""

    norm: NormParams
    router: PackedWeight  # computes a logit for each expert
    experts: RoutedExperts
    shared: SharedExpert | None
    shard: Shard

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.forward(ops, x, residual=x)

    def forward(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns the experts' combined output, plus `residual` if one is given."""
        x, residual = ops.rms_norm(x, self.norm), self.shard.on_first_rank(residual)
        if self.shared:
            residual = self.shared(ops, x, residual)
        partial = self.experts(ops, x, ops.linear_float32(x, self.router), residual)
        return self.shard.all_reduce(ops, partial)


def build_mlp(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    *,
    bias: bool = False,
    gated: bool = True,
    name: str = "mlp",
    width: int | None = None,
    norm: str = "post_attention_layernorm",
    post_norm: str | None = None,
) -> DenseMlp:
    """Loads one layer's dense MLP. `name`, `norm` and `post_norm` name modules of that layer."""
    module, width = f"{config.layer_name(layer)}.{name}", width or config.intermediate_size
    input_norm = load_block_norm(config, weights, layer, norm)
    up, down = _load_matrices(config, weights, module, width, bias=bias, gated=gated)
    output_norm = load_block_norm(config, weights, layer, post_norm) if post_norm else None
    return DenseMlp(input_norm, up, down, weights.shard, output_norm)


def build_shared_expert(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    name: str,
    width: int,
    *,
    bias: bool = False,
    gated: bool = True,
    gate: str | None = None,
) -> SharedExpert | None:
    """Loads one layer's shared expert, or returns None if `width` is 0.

    `gated` says whether it has a gate projection. `gate` names the module that scales its output.
    """
    if not width:
        return None
    prefix = config.layer_name(layer)
    up, down = _load_matrices(config, weights, f"{prefix}.{name}", width, bias=bias, gated=gated)
    gate_weight = weights.linear({f"{prefix}.{gate}": 1}, config.hidden_size) if gate else None
    return SharedExpert(up, down, gate_weight)


def build_experts(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    routing: MoERouting,
    width: int,
    *,
    name: str = "mlp.experts",
    hidden: int | None = None,
    **layout: bool,
) -> RoutedExperts:
    """Loads one layer's routed experts. `width` is an expert's intermediate size.

    `hidden` is the size of their input and output, by default the model's. `layout` holds the
    options of `Weights.experts`, such as `gated` and `bias`.
    """
    _check_routing(routing)
    module, hidden = f"{config.layer_name(layer)}.{name}", hidden or config.hidden_size
    count, shard, inner = routing.num_experts, weights.shard, weights.shard.split(width)
    if shard.ep_size > 1:
        # The last layer gets only the rows that need logits, unless it routes by token id.
        is_pruned = layer == config.num_hidden_layers - 1 and routing.token_to_experts is None
        local = LocalExperts(shard.local_experts(count), hidden, only_logits_rows=is_pruned)
        routing, inner = replace(routing, local_experts=local), ShardRange(width, range(width))
    weight = weights.experts(module, count, inner, hidden, top_k=routing.top_k, **layout)
    return RoutedExperts(routing, weight, config.glu)


def build_moe(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    routing: MoERouting,
    width: int,
    shared: SharedExpert | None = None,
) -> MoEBlock:
    """Loads one layer's router and routed experts. `width` is an expert's intermediate size."""
    router = {f"{config.layer_name(layer)}.mlp.gate": routing.num_experts}
    return MoEBlock(
        norm=load_block_norm(config, weights, layer, "post_attention_layernorm"),
        router=weights.linear(router, config.hidden_size),
        experts=build_experts(config, weights, layer, routing, width),
        shared=shared,
        shard=weights.shard,
    )


def _load_matrices(
    config: ModelConfig, weights: Weights, name: str, width: int, *, bias: bool, gated: bool
) -> tuple[UpProjection, PackedWeight]:
    hidden, inner = config.hidden_size, weights.shard.split(width)
    if gated:
        up = weights.gate_up(f"{name}.gate_proj", f"{name}.up_proj", inner, hidden, bias=bias)
    else:
        up = weights.linear({f"{name}.up_proj": inner}, hidden, bias=bias)
    down = weights.linear({f"{name}.down_proj": hidden}, inner, bias=bias)
    return UpProjection(up, config.glu, gated), down


def _check_routing(routing: MoERouting) -> None:
    num_groups, topk_groups = routing.num_expert_groups, routing.topk_groups
    group_size, remainder = divmod(routing.num_experts, num_groups)
    if remainder or topk_groups > num_groups or (topk_groups < num_groups and group_size < 2):
        raise StartupError(
            f"config.json: {routing.num_experts} experts do not form n_group ({num_groups}) equal "
            f"groups of two or more, from which to choose topk_group ({topk_groups})"
        )
    if routing.top_k > group_size * topk_groups:
        raise StartupError(
            f"config.json: num_experts_per_tok is {routing.top_k}, but a token has only "
            f"{group_size * topk_groups} experts to choose from"
        )
