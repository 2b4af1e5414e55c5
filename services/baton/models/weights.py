"""Hands a model its weights. A model is built twice: to survey what it needs, then to load it."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from baton.kernels.interface import Backend, Norm, Packed
from baton.models import identity
from baton.models.config import ModelConfig
from baton.models.shard import Cut, Shard
from baton.models.tensors import Part, Shape, Tensors

Axis = int | Cut  # an int is an axis that every rank has whole


class Weights(Protocol):
    """Names are those of a checkpoint's modules, without `.weight` or `.bias`."""

    shard: Shard

    def linear(self, outputs: Mapping[str, Axis], inputs: Axis, *, bias: bool = False) -> Packed:
        """One matrix from those of `outputs`, stacked in that order.

        If `inputs` is cut, the ranks' products will be added, so only rank 0 gets the bias.
        """

    def gated(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> Packed: ...

    def norm(self, name: str, size: int) -> Norm: ...

    def rope(self) -> Tensor:
        """The one table that all layers share."""

    def differs(self, name: str, original: str) -> bool:
        """Whether the checkpoint has a matrix `name` that is not a copy of `original`."""


class Survey:
    """Checks and counts the tensors, and hands out placeholders."""

    def __init__(self, tensors: Tensors, shard: Shard) -> None:
        self.shard = shard
        self.parameters = 0  # of this rank
        self._tensors = tensors

    def linear(self, outputs: Mapping[str, Axis], inputs: Axis, *, bias: bool = False) -> None:
        for name, rows in outputs.items():
            self._count(f"{name}.weight", rows, inputs)
            if _has_bias(self.shard, inputs, bias):
                self._count(f"{name}.bias", rows)

    def gated(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> None:
        self.linear({gate: outputs, up: outputs}, inputs, bias=bias)

    def norm(self, name: str, size: int) -> Norm:
        self._count(f"{name}.weight", size)
        return Norm(torch.empty(0), 0)

    def rope(self) -> Tensor:
        return torch.empty(0)

    def differs(self, name: str, original: str) -> bool:
        return self._tensors.differs(f"{name}.weight", f"{original}.weight")

    def _count(self, name: str, *axes: Axis) -> None:
        shape, part = _shape_and_part(axes)
        self._tensors.check(name, shape)
        self.parameters += math.prod(map(len, part))


class Loader:
    """Reads this rank's part of one tensor at a time, hashes it, and gives it to the backend."""

    def __init__(
        self,
        tensors: Tensors,
        config: ModelConfig,
        shard: Shard,
        backend: Backend,
        context_length: int,
        advance: Callable[[int], None],
    ) -> None:
        self.shard = shard
        self.contribution = 0  # to `identity.weights_id`
        self._tensors = tensors
        self._backend = backend
        self._advance = advance  # told each tensor's number of parameters
        self._eps = config.rms_norm_eps
        self._rope = config.rope_parameters.table(context_length, config.head_dim).to(
            backend.device
        )

    def linear(self, outputs: Mapping[str, Axis], inputs: Axis, *, bias: bool = False) -> Packed:
        weight = self._stack("weight", outputs, inputs)
        biased = _has_bias(self.shard, inputs, bias)
        return self._backend.pack(weight, self._stack("bias", outputs) if biased else None)

    def gated(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> Packed:
        weights = [self._read(f"{name}.weight", outputs, inputs) for name in (gate, up)]
        biases = None
        if bias:
            biases = self._read(f"{gate}.bias", outputs), self._read(f"{up}.bias", outputs)
        return self._backend.pack_gated(weights[0], weights[1], biases)

    def norm(self, name: str, size: int) -> Norm:
        weight = self._read(f"{name}.weight", size)
        return Norm(weight.to(self._backend.device, torch.float32, copy=True), self._eps)

    def rope(self) -> Tensor:
        return self._rope

    def differs(self, name: str, original: str) -> bool:
        return self._tensors.differs(f"{name}.weight", f"{original}.weight")

    def _stack(self, kind: str, outputs: Mapping[str, Axis], *inputs: Axis) -> Tensor:
        parts = [self._read(f"{name}.{kind}", rows, *inputs) for name, rows in outputs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _read(self, name: str, *axes: Axis) -> Tensor:
        shape, part = _shape_and_part(axes)
        tensor = self._tensors.read(name, shape, part)
        cuts = [axis.is_first_copy for axis in axes if isinstance(axis, Cut)]
        if all(cuts) if cuts else self.shard.rank == 0:  # what ranks share counts once
            own = identity.contribution(name, shape, part, tensor)
            self.contribution = identity.wrap(self.contribution + own)
        self._advance(tensor.numel())
        return tensor


def _shape_and_part(axes: tuple[Axis, ...]) -> tuple[Shape, Part]:
    cuts = [axis if isinstance(axis, Cut) else Cut(axis, range(axis)) for axis in axes]
    return tuple(cut.whole for cut in cuts), tuple(cut.part for cut in cuts)


def _has_bias(shard: Shard, inputs: Axis, bias: bool) -> bool:
    return bias and not (shard.rank and isinstance(inputs, Cut))
