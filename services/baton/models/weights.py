"""Hands a model its weights. A model is built twice: to survey what it needs, then to load it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from baton.cache.groups import DTYPE_BYTES
from baton.kernels.interface import Backend, Norm, Packed
from baton.models import identity
from baton.models.config import ModelConfig
from baton.models.rope import Rope
from baton.models.shard import Cut, Runs, Shard
from baton.models.tensors import Part, Shape, Tensors

Axis = int | Cut  # an int is an axis that every rank has whole
Rows = Axis | Runs  # a tensor's first axis
Bias = bool | Collection[str]  # whether all of some matrices have one, or those that do
Arrange = Callable[[Tensor], Tensor]


class Weights(Protocol):
    """Names are those of a checkpoint's modules, without `.weight` or `.bias`."""

    shard: Shard

    def linear(self, outputs: Mapping[str, Rows], inputs: Axis, *, bias: Bias = False) -> Packed:
        """One matrix from those of `outputs`, stacked in that order.

        If `inputs` is cut, the ranks' products will be added, so only rank 0 gets the bias.
        """

    def gated(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> Packed: ...

    def headwise(self, name: str, outputs: Axis, inputs: Axis, *ways: Arrange) -> Sequence[Packed]:
        """For `Step.headwise`. Each way makes `[heads, outputs, inputs]` from the matrix."""

    def experts(self, name: str, count: int, inner: Cut, hidden: int, *, active: int) -> Packed:
        """Those of `count` gated MLPs that the shard holds. A token uses `active` of them all."""

    def norm(self, name: str, size: int) -> Norm: ...

    def parameter(self, name: str, rows: Rows, *axes: Axis) -> Tensor:
        """A small tensor, by its full name: float32, and on the device."""

    def indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        """Likewise an int32 table, whose values lie in `range(bound)`."""

    def rope(self, rope: Rope | None = None) -> Tensor:
        """The table of `rope_parameters`, or of another. Layers share it."""

    def differs(self, name: str, original: str) -> bool:
        """Whether the checkpoint has a matrix `name` that is not a copy of `original`."""

    def optional(self, name: str) -> tuple[float, ...]:
        """The values of a small tensor, by its full name, or none if the checkpoint lacks it."""

    def derived(self, label: str, shape: Shape, compute: Callable[[Tensors], Tensor]) -> Tensor:
        """A `parameter` that is worked out from any part of tensors that the model also loads."""


class Survey:
    """Checks and counts the tensors, and hands out placeholders."""

    def __init__(self, tensors: Tensors, shard: Shard) -> None:
        self.shard = shard
        self.parameters = 0  # of this rank
        self.idle_parameters = 0  # those among them that a token is routed past
        self.ropes: set[Rope | None] = set()
        self.held: range | None = None  # of each layer's experts, if there are any
        self._tensors = tensors

    def packed_bytes(self, dtype: str) -> int:
        return self.parameters * DTYPE_BYTES[dtype]

    def step_bytes(self, dtype: str, lookup_parameters: int) -> int:
        """What a step of one token reads."""
        return (self.parameters - self.idle_parameters - lookup_parameters) * DTYPE_BYTES[dtype]

    def linear(self, outputs: Mapping[str, Rows], inputs: Axis, *, bias: Bias = False) -> None:
        biased = _biased(self.shard, outputs, inputs, bias)
        for name, rows in outputs.items():
            self._count(f"{name}.weight", rows, inputs)
            if name in biased:
                self._count(f"{name}.bias", rows)

    def gated(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> None:
        self.linear({gate: outputs, up: outputs}, inputs, bias=bias)

    def headwise(self, name: str, outputs: Axis, inputs: Axis, *ways: Arrange) -> list[None]:
        self.linear({name: outputs}, inputs)
        return [None] * len(ways)

    def experts(self, name: str, count: int, inner: Cut, hidden: int, *, active: int) -> None:
        self.held = self.shard.experts(count)
        for expert in self.held:
            for matrix in _expert(f"{name}.{expert}", inner, hidden):
                self._count(*matrix)
        whole = (count - active) * 3 * len(inner.part) * hidden
        self.idle_parameters += whole // self.shard.holders

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.parameter(f"{name}.weight", size), 0)

    def parameter(self, name: str, rows: Rows, *axes: Axis) -> Tensor:
        return torch.zeros(()).expand(self._count(name, rows, *axes))

    def indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        self._tensors.check(name, shape, indices=True)
        return torch.empty(0)

    def rope(self, rope: Rope | None = None) -> Tensor:
        self.ropes.add(rope)
        return torch.empty(0)

    def differs(self, name: str, original: str) -> bool:
        return self._tensors.differs(f"{name}.weight", f"{original}.weight")

    def optional(self, name: str) -> tuple[float, ...]:
        values = self._tensors.optional(name)
        return () if values is None else tuple(values.tolist())

    def derived(self, label: str, shape: Shape, compute: Callable[[Tensors], Tensor]) -> Tensor:
        return torch.zeros(()).expand(shape)

    def _count(self, name: str, rows: Rows, *axes: Axis) -> Shape:
        first = rows[0] if isinstance(rows, tuple) else rows
        shape, part = _shape_and_part((first, *axes))
        self._tensors.check(name, shape)
        own = (length(rows), *map(len, part[1:]))
        self.parameters += math.prod(own)
        return own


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
        self._config = config
        self._backend = backend
        self._context_length = context_length
        self._advance = advance  # told each tensor's number of parameters
        self._ropes: dict[Rope, Tensor] = {}

    def linear(self, outputs: Mapping[str, Rows], inputs: Axis, *, bias: Bias = False) -> Packed:
        weight = _cat(
            [self._rows(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        )
        if not (biased := _biased(self.shard, outputs, inputs, bias)):
            return self._backend.pack(weight, None)
        biases = [
            self._rows(f"{name}.bias", rows) if name in biased else weight.new_zeros(length(rows))
            for name, rows in outputs.items()
        ]
        return self._backend.pack(weight, _cat(biases))

    def gated(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> Packed:
        weights = [self._read(f"{name}.weight", outputs, inputs) for name in (gate, up)]
        biases = None
        if bias:
            biases = self._read(f"{gate}.bias", outputs), self._read(f"{up}.bias", outputs)
        return self._backend.pack_gated(weights[0], weights[1], biases)

    def headwise(self, name: str, outputs: Axis, inputs: Axis, *ways: Arrange) -> list[Packed]:
        matrix = self._read(f"{name}.weight", outputs, inputs)
        return [self._backend.pack_heads(arrange(matrix).contiguous()) for arrange in ways]

    def experts(self, name: str, count: int, inner: Cut, hidden: int, *, active: int) -> Packed:
        def read(expert: int) -> tuple[Tensor, Tensor, Tensor]:
            matrices = _expert(f"{name}.{expert}", inner, hidden)
            gate, up, down = (self._read(*each, is_expert=True) for each in matrices)
            return gate, up, down

        held = self.shard.experts(count)
        return self._backend.pack_experts(len(held), map(read, held))

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.parameter(f"{name}.weight", size), self._config.rms_norm_eps)

    def parameter(self, name: str, rows: Rows, *axes: Axis) -> Tensor:
        return self._rows(name, rows, *axes).to(self._backend.device, torch.float32, copy=True)

    def indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        table = self._tensors.indices(name, shape, bound)
        self._hash(name, shape, table)
        return table.to(self._backend.device)

    def rope(self, rope: Rope | None = None) -> Tensor:
        rope = rope or self._config.rope_parameters
        if rope not in self._ropes:
            table = rope.table(self._context_length, self._config.head_dim)
            self._ropes[rope] = table.to(self._backend.device)
        return self._ropes[rope]

    def differs(self, name: str, original: str) -> bool:
        return self._tensors.differs(f"{name}.weight", f"{original}.weight")

    def optional(self, name: str) -> tuple[float, ...]:
        if (values := self._tensors.optional(name)) is None:
            return ()
        self._hash(name, (len(values),), values)
        return tuple(values.tolist())

    def derived(self, label: str, shape: Shape, compute: Callable[[Tensors], Tensor]) -> Tensor:
        return compute(self._tensors).to(self._backend.device, torch.float32)

    def _rows(self, name: str, rows: Rows, *axes: Axis) -> Tensor:
        if not isinstance(rows, tuple):
            return self._read(name, rows, *axes)
        read = [(cut.part, self._read(name, cut, *axes)) for cut in _merged(rows)]
        return _cat(
            [
                tensor.narrow(0, part.index(run.part.start), len(run.part))
                for run in rows
                for part, tensor in read
                if run.part.start in part
            ]
        )

    def _read(self, name: str, *axes: Axis, is_expert: bool = False) -> Tensor:
        tensor = self._tensors.read(name, *_shape_and_part(axes))
        self._hash(name, axes, tensor, is_expert=is_expert)
        self._advance(tensor.numel())
        return tensor

    def _hash(
        self, name: str, axes: tuple[Axis, ...], tensor: Tensor, *, is_expert: bool = False
    ) -> None:
        """What ranks share counts once."""
        cuts = [axis.is_first_copy for axis in axes if isinstance(axis, Cut)]
        is_first = all(cuts) if cuts else self.shard.rank == 0
        if is_first and (is_expert or self.shard.is_in_first_group):
            own = identity.contribution(name, *_shape_and_part(axes), tensor)
            self.contribution = identity.wrap(self.contribution + own)


def length(rows: Rows) -> int:
    """On this rank."""
    if isinstance(rows, tuple):
        return sum(map(length, rows))
    return len(rows.part) if isinstance(rows, Cut) else rows


def _shape_and_part(axes: tuple[Axis, ...]) -> tuple[Shape, Part]:
    cuts = [axis if isinstance(axis, Cut) else Cut(axis, range(axis)) for axis in axes]
    return tuple(cut.whole for cut in cuts), tuple(cut.part for cut in cuts)


def _merged(runs: Runs) -> list[Cut]:
    """Runs that touch are read at once."""
    merged: list[Cut] = []
    for run in sorted(runs, key=lambda run: run.part.start):
        last = merged[-1] if merged else None
        if last and (last.part.stop, last.is_first_copy) == (run.part.start, run.is_first_copy):
            merged[-1] = replace(last, part=range(last.part.start, run.part.stop))
        else:
            merged.append(run)
    return merged


def _expert(name: str, inner: Cut, hidden: int) -> Iterator[tuple[str, Axis, Axis]]:
    yield f"{name}.gate_proj.weight", inner, hidden
    yield f"{name}.up_proj.weight", inner, hidden
    yield f"{name}.down_proj.weight", hidden, inner


def _biased(shard: Shard, names: Collection[str], inputs: Axis, bias: Bias) -> Collection[str]:
    if not bias or (shard.rank and isinstance(inputs, Cut)):
        return ()
    return names if bias is True else bias


def _cat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
