"""Gated MLPs: one for every token, or a few of many experts."""

from dataclasses import dataclass, replace

from torch import Tensor

from baton.kernels.interface import Norm, Packed, Step
from baton.kernels.operands import SWIGLU, Glu, Held, Router
from baton.models.config import ModelConfig
from baton.models.norms import block_norm
from baton.models.shard import Cut, Shard
from baton.models.weights import Weights
from baton_proto.errors import StartupError


@dataclass(frozen=True)
class GatedMlp:
    norm: Norm
    gate_up: Packed
    down: Packed
    shard: Shard
    glu: Glu = SWIGLU
    post_norm: Norm | None = None

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        inner = step.swiglu(x, self.gate_up, norm=self.norm, glu=self.glu)
        return self.shard.add_product(step, inner, self.down, x, post_norm=self.post_norm)


@dataclass(frozen=True)
class SharedExpert:
    """The one that every token uses."""

    gate_up: Packed
    down: Packed
    gate: Packed | None  # of one output, whose sigmoid weighs this expert


@dataclass(frozen=True)
class Experts:
    """A rank has a slice of each expert's inner width or, under expert parallelism, a few whole."""

    norm: Norm
    scores: Packed
    router: Router
    routed: Packed
    shared: SharedExpert | None
    glu: Glu
    shard: Shard

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        return self.mixture(step, x, residual=x)

    def mixture(self, step: Step, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x, residual = step.normalise(x, self.norm), self.shard.once(residual)
        if shared := self.shared:
            inner = step.swiglu(x, shared.gate_up, glu=self.glu)
            if shared.gate is not None:
                inner = step.gate(inner, step.linear(x, shared.gate), "sigmoid")
            residual = step.linear(inner, shared.down, residual=residual)
        logits = step.logits(x, self.scores)
        own = step.experts(x, logits, self.router, self.routed, glu=self.glu, residual=residual)
        return self.shard.total(step, own)


def gated_mlp(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    *,
    bias: bool = False,
    name: str = "mlp",
    width: int | None = None,
    norm: str = "post_attention_layernorm",
    post_norm: str | None = None,
) -> GatedMlp:
    module, width = f"model.layers.{layer}.{name}", width or config.intermediate_size
    return GatedMlp(
        block_norm(config, weights, layer, norm),
        *_matrices(config, weights, module, width, bias),
        weights.shard,
        config.glu,
        block_norm(config, weights, layer, post_norm) if post_norm else None,
    )


def shared_expert(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    name: str,
    width: int,
    *,
    bias: bool = False,
    gate: str | None = None,
) -> SharedExpert | None:
    if not width:
        return None
    prefix = f"model.layers.{layer}"
    return SharedExpert(
        *_matrices(config, weights, f"{prefix}.{name}", width, bias),
        weights.linear({f"{prefix}.{gate}": 1}, config.hidden_size) if gate else None,
    )


def experts(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    router: Router,
    width: int,
    shared: SharedExpert | None = None,
) -> Experts:
    _check(router)
    name, hidden = f"model.layers.{layer}.mlp", config.hidden_size
    count, inner = router.experts, weights.shard.split(width)
    if weights.shard.holders > 1:
        is_last = layer == config.num_hidden_layers - 1  # a table there has kept all rows
        held = Held(weights.shard.experts(count), hidden, is_last and router.table is None)
        router, inner = replace(router, held=held), Cut(width, range(width))
    return Experts(
        norm=block_norm(config, weights, layer, "post_attention_layernorm"),
        scores=weights.linear({f"{name}.gate": count}, hidden),
        router=router,
        routed=weights.experts(f"{name}.experts", count, inner, hidden, active=router.top_k),
        shared=shared,
        glu=config.glu,
        shard=weights.shard,
    )


def _matrices(
    config: ModelConfig, weights: Weights, name: str, width: int, bias: bool
) -> tuple[Packed, Packed]:
    hidden, inner = config.hidden_size, weights.shard.split(width)
    return (
        weights.gated(f"{name}.gate_proj", f"{name}.up_proj", inner, hidden, bias=bias),
        weights.linear({f"{name}.down_proj": hidden}, inner, bias=bias),
    )


def _check(router: Router) -> None:
    size, rest = divmod(router.experts, router.groups)
    if (
        rest
        or router.top_groups > router.groups
        or (router.top_groups < router.groups and size < 2)
    ):
        raise StartupError(
            f"config.json: {router.experts} experts do not form n_group ({router.groups}) equal "
            f"groups of two or more, from which to choose topk_group ({router.top_groups})"
        )
    if router.top_k > size * router.top_groups:
        raise StartupError(
            f"config.json: num_experts_per_tok is {router.top_k}, but a token has only "
            f"{size * router.top_groups} experts to choose from"
        )
