"""Hands a model its weights. A model is built twice: to survey what it needs, then to load it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, cast

import torch
from torch import Tensor

from baton.cache.groups import DTYPE_BYTES
from baton.kernels import fp8
from baton.kernels.fp8 import Fp8, Weight
from baton.kernels.interface import Backend, Norm, Packed
from baton.models import identity
from baton.models.config import ModelConfig
from baton.models.projection import Mixed
from baton.models.quantisation import Scheme
from baton.models.rope import Rope
from baton.models.shard import Cut, Runs, Shard
from baton.models.storage import Storage
from baton.models.tensors import Part, Shape, Tensors

Axis = int | Cut  # an int is an axis that every rank has whole
Rows = Axis | Runs  # a tensor's first axis
Bias = bool | Collection[str]  # whether all of some matrices have one, or those that do
Arrange = Callable[[Tensor], Tensor]
Read = Callable[[str, Shape, Part], Tensor]  # a part of any tensor, in floats


class Weights(Protocol):
    """Names are those of a checkpoint's modules, without `.weight` or `.bias`."""

    shard: Shard

    def linear(self, outputs: Mapping[str, Rows], inputs: Axis, *, bias: Bias = False) -> Packed:
        """One matrix from those of `outputs`, stacked in that order.

        If `inputs` is cut, the ranks' products will be added, so only rank 0 gets the bias.
        Several matrices may come as `Mixed`, and so are for a `Projection`.
        """

    def gated(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> Packed: ...

    def headwise(self, name: str, outputs: Axis, inputs: Axis, *ways: Arrange) -> Sequence[Packed]:
        """For `Step.headwise`. Each way makes `[heads, outputs, inputs]` from the matrix.

        That cuts across the scales of an FP8 matrix, which is therefore widened.
        """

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

    def derived(self, label: str, shape: Shape, compute: Callable[[Read], Tensor]) -> Tensor:
        """A `parameter` that is worked out from any part of tensors that the model also loads."""


class Survey:
    """Checks and counts the tensors, and hands out placeholders."""

    def __init__(self, tensors: Tensors, shard: Shard, scheme: Scheme | None = None) -> None:
        """`scheme` is the config's `quantisation`."""
        self.shard = shard
        self.parameters = 0  # of this rank
        self.idle_parameters = 0  # those among them that a token is routed past
        self.fp8_parameters = 0  # those among them that stay in 8 bits
        self.fp8_bytes = 0  # what these take, with their scales
        self.ropes: set[Rope | None] = set()
        self.held: range | None = None  # of each layer's experts, if there are any
        self._idle_fp8_parameters = self._idle_fp8_bytes = 0
        self._tensors = tensors
        self._storage = Storage(tensors, scheme)

    def packed_bytes(self, dtype: str) -> int:
        return (self.parameters - self.fp8_parameters) * DTYPE_BYTES[dtype] + self.fp8_bytes

    def step_bytes(self, dtype: str, lookup_parameters: int) -> int:
        """What a step of one token reads."""
        unread = self.idle_parameters - self._idle_fp8_parameters + lookup_parameters
        return self.packed_bytes(dtype) - unread * DTYPE_BYTES[dtype] - self._idle_fp8_bytes

    def linear(self, outputs: Mapping[str, Rows], inputs: Axis, *, bias: Bias = False) -> None:
        biased, narrow = _biased(self.shard, outputs, inputs, bias), {}
        for name, rows in outputs.items():
            if self._storage.is_fp8(f"{name}.weight"):
                narrow[f"{name}.weight"] = rows
            else:
                self._count(f"{name}.weight", rows, inputs)
            if name in biased:
                self._count(f"{name}.bias", rows)
        if narrow:
            self._count_fp8(narrow, inputs)

    def gated(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> None:
        self._storage.are_fp8([f"{gate}.weight", f"{up}.weight"])
        self.linear({gate: outputs, up: outputs}, inputs, bias=bias)

    def headwise(self, name: str, outputs: Axis, inputs: Axis, *ways: Arrange) -> list[None]:
        if self._storage.is_fp8(f"{name}.weight"):
            self._storage.check_fp8(f"{name}.weight", _shape_and_part((outputs, inputs))[0])
            self.parameters += length(outputs) * length(inputs)
        else:
            self._count(f"{name}.weight", outputs, inputs)
        return [None] * len(ways)

    def experts(self, name: str, count: int, inner: Cut, hidden: int, *, active: int) -> None:
        self.held, before = self.shard.experts(count), self.fp8_bytes
        is_fp8 = _has_fp8_experts(self._storage, name)
        for expert in self.held:
            for matrix, rows, inputs in _expert(f"{name}.{expert}", inner, hidden):
                if is_fp8:
                    self._count_fp8({matrix: rows}, inputs)
                else:
                    self._count(matrix, rows, inputs)
        idle = (count - active) * 3 * len(inner.part) * hidden // self.shard.holders
        self.idle_parameters += idle
        self._idle_fp8_parameters += idle * is_fp8
        self._idle_fp8_bytes += (self.fp8_bytes - before) * (count - active) // count

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.parameter(f"{name}.weight", size), 0)

    def parameter(self, name: str, rows: Rows, *axes: Axis) -> Tensor:
        return torch.zeros(()).expand(self._count(name, rows, *axes))

    def indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        self._tensors.check(name, shape, kind="indices")
        return torch.empty(0)

    def rope(self, rope: Rope | None = None) -> Tensor:
        self.ropes.add(rope)
        return torch.empty(0)

    def differs(self, name: str, original: str) -> bool:
        return self._tensors.differs(f"{name}.weight", f"{original}.weight")

    def optional(self, name: str) -> tuple[float, ...]:
        values = self._tensors.optional(name)
        return () if values is None else tuple(values.tolist())

    def derived(self, label: str, shape: Shape, compute: Callable[[Read], Tensor]) -> Tensor:
        return torch.zeros(()).expand(shape)

    def _count(self, name: str, rows: Rows, *axes: Axis) -> Shape:
        first = rows[0] if isinstance(rows, tuple) else rows
        shape, part = _shape_and_part((first, *axes))
        self._tensors.check(name, shape)
        own = (length(rows), *map(len, part[1:]))
        self.parameters += math.prod(own)
        return own

    def _count_fp8(self, stack: Mapping[str, Rows], inputs: Axis) -> None:
        runs = []
        for name, rows in stack.items():
            for run in rows if isinstance(rows, tuple) else (rows,):
                shape, (own, columns) = _shape_and_part((run, inputs))
                runs.append(own)
            self._storage.check_fp8(name, shape)
        count = sum(map(len, runs)) * len(columns)
        self.parameters += count
        self.fp8_parameters += count
        self.fp8_bytes += count + self._storage.scale_count(runs, columns) * DTYPE_BYTES["float32"]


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
        self._storage = Storage(tensors, config.quantisation)
        self._config = config
        self._backend = backend
        self._context_length = context_length
        self._advance = advance  # told each tensor's number of parameters
        self._ropes: dict[Rope, Tensor] = {}

    def linear(self, outputs: Mapping[str, Rows], inputs: Axis, *, bias: Bias = False) -> Packed:
        biased = _biased(self.shard, outputs, inputs, bias)
        kinds = {name: self._storage.is_fp8(f"{name}.weight") for name in outputs}

        def pack(is_fp8: bool) -> Packed:
            own = {name: rows for name, rows in outputs.items() if kinds[name] == is_fp8}
            parts = [self._rows(f"{name}.weight", own[name], inputs, is_fp8=is_fp8) for name in own]
            if not any(name in biased for name in own):
                return self._backend.pack(_stack(parts), None)
            biases = [
                self._floats(f"{name}.bias", rows) if name in biased else _zeros(parts[0], rows)
                for name, rows in own.items()
            ]
            return self._backend.pack(_stack(parts), torch.cat(biases))

        packed = [pack(kind) for kind in sorted(set(kinds.values()))]
        if len(packed) == 1:
            return packed[0]
        return Mixed(packed, [(int(kinds[name]), length(rows)) for name, rows in outputs.items()])

    def gated(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> Packed:
        names = f"{gate}.weight", f"{up}.weight"
        is_fp8 = self._storage.are_fp8(names)
        weights = [self._read(name, outputs, inputs, is_fp8=is_fp8) for name in names]
        biases = None
        if bias:
            biases = self._floats(f"{gate}.bias", outputs), self._floats(f"{up}.bias", outputs)
        return self._backend.pack_gated(weights[0], weights[1], biases)

    def headwise(self, name: str, outputs: Axis, inputs: Axis, *ways: Arrange) -> list[Packed]:
        is_fp8 = self._storage.is_fp8(f"{name}.weight")
        matrix = fp8.widened(self._read(f"{name}.weight", outputs, inputs, is_fp8=is_fp8))
        return [self._backend.pack_heads(arrange(matrix).contiguous()) for arrange in ways]

    def experts(self, name: str, count: int, inner: Cut, hidden: int, *, active: int) -> Packed:
        is_fp8 = _has_fp8_experts(self._storage, name)

        def read(expert: int) -> tuple[Weight, Weight, Weight]:
            matrices = _expert(f"{name}.{expert}", inner, hidden)
            gate, up, down = (self._read(*each, is_fp8=is_fp8, is_expert=True) for each in matrices)
            return gate, up, down

        held = self.shard.experts(count)
        return self._backend.pack_experts(len(held), map(read, held))

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.parameter(f"{name}.weight", size), self._config.rms_norm_eps)

    def parameter(self, name: str, rows: Rows, *axes: Axis) -> Tensor:
        return self._floats(name, rows, *axes).to(self._backend.device, torch.float32, copy=True)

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

    def derived(self, label: str, shape: Shape, compute: Callable[[Read], Tensor]) -> Tensor:
        return compute(self._storage.floats).to(self._backend.device, torch.float32)

    def _floats(self, name: str, rows: Rows, *axes: Axis) -> Tensor:
        return cast(Tensor, self._rows(name, rows, *axes))

    def _rows(self, name: str, rows: Rows, *axes: Axis, is_fp8: bool = False) -> Weight:
        if not isinstance(rows, tuple):
            return self._read(name, rows, *axes, is_fp8=is_fp8)
        read = [(cut.part, self._read(name, cut, *axes, is_fp8=is_fp8)) for cut in _merged(rows)]
        return _stack(
            [
                _narrow(tensor, part.index(run.part.start), len(run.part))
                for run in rows
                for part, tensor in read
                if run.part.start in part
            ]
        )

    def _read(self, name: str, *axes: Axis, is_fp8: bool, is_expert: bool = False) -> Weight:
        where, is_counted = _shape_and_part(axes), self._is_counted(axes, is_expert)
        weight: Weight
        if is_fp8:
            weight, scales = self._storage.read_fp8(name, *where)
            values = weight.codes
            if is_counted:
                self._add(scales.name, scales.shape, scales.part, scales.values)
        else:
            weight = values = self._tensors.read(name, *where)
        if is_counted:
            self._add(name, *where, values)
        self._advance(values.numel())
        return weight

    def _hash(self, name: str, shape: Shape, tensor: Tensor) -> None:
        if self._is_counted(shape, is_expert=False):
            self._add(name, *_shape_and_part(shape), tensor)

    def _is_counted(self, axes: tuple[Axis, ...], is_expert: bool) -> bool:
        """In the weights' id, what ranks share counts once."""
        cuts = [axis.is_first_copy for axis in axes if isinstance(axis, Cut)]
        is_first = all(cuts) if cuts else self.shard.rank == 0
        return is_first and (is_expert or self.shard.is_in_first_group)

    def _add(self, name: str, shape: Shape, part: Part, values: Tensor) -> None:
        own = identity.contribution(name, shape, part, values)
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


def _has_fp8_experts(storage: Storage, name: str) -> bool:
    """The first speaks for all, on every rank."""
    return storage.are_fp8(f"{name}.0.{part}_proj.weight" for part in ("gate", "up", "down"))


def _zeros(like: Weight, rows: Rows) -> Tensor:
    return torch.zeros(length(rows), device=(like.codes if isinstance(like, Fp8) else like).device)


def _narrow(weight: Weight, start: int, count: int) -> Weight:
    if isinstance(weight, Fp8):
        return weight.rows(start, start + count)
    return weight.narrow(0, start, count)


def _stack(parts: list[Weight]) -> Weight:
    """Of one kind."""
    if isinstance(parts[0], Fp8):
        return fp8.stack(cast(list[Fp8], parts))
    return parts[0] if len(parts) == 1 else torch.cat(cast(list[Tensor], parts))
