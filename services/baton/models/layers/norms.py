"""Loads RMS norms, with the adjustments that a family's config calls for."""

from dataclasses import replace

from torch import Tensor

from baton.kernels.interface import Ops
from baton.kernels.params import NormParams
from baton.models.config import ModelConfig
from baton.models.loading.weights import Weights
from baton.models.shard import Shard


def load_rms_norm(config: ModelConfig, weights: Weights, name: str, size: int) -> NormParams:
    """Loads a norm, and adds the family's `norm_offset` to its weight."""
    norm = weights.norm(name, size)
    return replace(norm, weight=norm.weight + config.norm_offset) if config.norm_offset else norm


def load_residual_norm(config: ModelConfig, weights: Weights, name: str) -> NormParams:
    """Loads a norm whose input is the residual stream.

    That stream is stored divided by `config.residual_scale`. An RMS norm gives the same result on
    it if its epsilon is scaled to match.
    """
    norm = load_rms_norm(config, weights, name, config.hidden_size)
    return replace(norm, eps=norm.eps / config.residual_scale**2)


def load_block_norm(
    config: ModelConfig, weights: Weights, layer: int, name: str = "input_layernorm"
) -> NormParams:
    """Loads the norm `name` of a layer, whose input is the residual stream."""
    return load_residual_norm(config, weights, f"{config.layer_name(layer)}.{name}")


def scale_norm(norm: NormParams, factor: float) -> NormParams:
    """Returns a norm whose output is multiplied by `factor`."""
    return norm if factor == 1 else replace(norm, weight=norm.weight * factor)


def rms_norm_over_ranks(
    ops: Ops, shard: Shard, x: Tensor, norm: NormParams, *, heads: int = 1
) -> Tensor:
    """Normalizes all TP ranks' `x` as one row of `heads` heads, and returns this rank's part.

    The norm's weight is as wide as that row.
    """
    if shard.tp_size == 1:
        return ops.rms_norm(x, norm, heads=heads)
    width = len(norm.weight)
    y = ops.rms_norm(ops.all_gather(x, width), norm, heads=heads)
    return ops.split(y, [width // shard.tp_size] * shard.tp_size)[shard.tp_rank]
