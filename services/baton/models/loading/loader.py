"""`WeightLoader`, which reads a rank's weights from a checkpoint and packs them for a backend."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from baton.kernels import quantized
from baton.kernels.interface import ExpertWeights, KernelBackend, PackedWeight
from baton.kernels.params import NormParams
from baton.kernels.quantized import QuantizedWeight, Weight
from baton.models.config import ModelConfig
from baton.models.layers.projection import MixedPrecisionWeight
from baton.models.layers.rope import RopeConfig
from baton.models.loading import hashing
from baton.models.loading.hashing import TensorPart
from baton.models.loading.matrices import Matrix, MatrixFinder
from baton.models.loading.tensors import Shape, TensorSlice, TensorSource
from baton.models.loading.weights import ArrangeHeads, Bias, ReadTensor
from baton.models.shard import (
    Axis,
    OutAxis,
    Shard,
    ShardRange,
    local_range,
    local_size,
    shape_and_slice,
)

_PARAMETERS_PER_TRIM = 2**24


class WeightLoader:
    """Implements `Weights` by reading, hashing and packing one tensor's local slice at a time.

    `on_read` is called with the number of parameters in each slice, for a progress bar.
    """

    def __init__(
        self,
        tensors: TensorSource,
        config: ModelConfig,
        shard: Shard,
        backend: KernelBackend,
        context_length: int,
        on_read: Callable[[int], None],
    ) -> None:
        self.shard = shard
        self.partial_hash = 0  # this rank's term of the sum that `hashing.weights_id` takes
        # The part of `partial_hash` that comes from KV scales, which only an FP8 KV cache reads.
        self.kv_scales_hash = 0
        self._tensors = tensors
        self._matrices = MatrixFinder(tensors, config)
        self._config = config
        self._backend = backend
        self._context_length = context_length
        self._on_read = on_read
        self._parameters_since_trim = 0
        self._cos_sin_caches: dict[tuple[RopeConfig, int], Tensor] = {}

    def linear(
        self, outputs: Mapping[str, OutAxis], inputs: Axis, *, bias: Bias = False
    ) -> PackedWeight:
        biased = self.shard.biased_names(outputs, inputs, bias)
        matrices = {name: self._matrices.find(name, rows, inputs) for name, rows in outputs.items()}
        encodings = list(dict.fromkeys(matrix.encoding for matrix in matrices.values()))
        index = {name: encodings.index(matrix.encoding) for name, matrix in matrices.items()}

        def pack(stack: Sequence[str]) -> PackedWeight:
            parts = [self._read_matrix(matrices[name], outputs[name], inputs) for name in stack]
            if not any(name in biased for name in stack):
                return self._backend.pack(_stack(parts), None)
            biases = [
                self._read_bias(matrices[name], outputs[name])
                if name in biased
                else _zero_bias(part)
                for name, part in zip(stack, parts, strict=True)
            ]
            return self._backend.pack(_stack(parts), torch.cat(biases))

        packed = [
            pack([name for name in outputs if index[name] == i]) for i in range(len(encodings))
        ]
        segments = [(index[name], local_size(rows)) for name, rows in outputs.items()]
        return packed[0] if len(packed) == 1 else MixedPrecisionWeight(packed, segments)

    def gate_up(
        self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool
    ) -> PackedWeight:
        matrices = [self._matrices.find(name, outputs, inputs) for name in (gate, up)]
        weights = [self._read_matrix(matrix, outputs, inputs) for matrix in matrices]
        if not bias:
            return self._backend.pack_gated(weights[0], weights[1])
        gate_bias, up_bias = (self._read_bias(matrix, outputs) for matrix in matrices)
        return self._backend.pack_gated(weights[0], weights[1], (gate_bias, up_bias))

    def per_head(
        self, name: str, outputs: Axis, inputs: Axis, *views: ArrangeHeads
    ) -> list[PackedWeight]:
        matrix = self._matrices.find_as_stored(name, outputs, inputs)
        floats = quantized.dequantize(self._read_matrix(matrix, outputs, inputs))
        return [self._backend.pack_heads(view(floats).contiguous()) for view in views]

    def experts(
        self,
        name: str,
        count: int,
        inner: ShardRange,
        hidden: int,
        *,
        top_k: int,
        gated: bool = True,
        bias: bool = False,
        interleaved: bool = False,
    ) -> PackedWeight:
        # No other rank holds the same part of an expert, so this rank hashes all that it reads.
        def read_weight(matrix: Matrix, outputs: Axis, inputs: Axis) -> Weight:
            return self._take(*matrix.read(local_range(outputs), local_range(inputs)), True)

        def read_bias(matrix: Matrix, outputs: Axis, inputs: Axis, weight: Weight) -> Tensor:
            if local_range(inputs).start:  # the ranks' results are added, so one has the bias
                return _zero_bias(weight)
            return self._take_floats(matrix.read_floats("bias", local_range(outputs)), True)

        def read(matrices: Sequence[tuple[Matrix, Axis, Axis]]) -> ExpertWeights:
            weights = [read_weight(*each) for each in matrices]
            expert = ExpertWeights(weights[0] if gated else None, weights[-2], weights[-1])
            up_scale, down_scale = (matrix.input_scale() for matrix, _, _ in matrices[-2:])
            if up_scale and down_scale:
                expert = replace(expert, input_scales=(up_scale, down_scale))
            if not bias:
                return expert
            biases = [
                read_bias(*each, weight) for each, weight in zip(matrices, weights, strict=True)
            ]
            return replace(expert, biases=(biases[0] if gated else None, biases[-2], biases[-1]))

        local = self.shard.local_experts(count)
        found = self._matrices.find_experts(
            name, local, inner, hidden, gated=gated, interleaved=interleaved
        )
        return self._backend.pack_experts(len(local), map(read, found))

    def norm(self, name: str, size: int) -> NormParams:
        return NormParams(self.parameter(f"{name}.weight", size), self._config.rms_norm_eps)

    def parameter(self, name: str, rows: OutAxis, *axes: Axis) -> Tensor:
        def read(axis: Axis) -> Tensor:
            shape, part = shape_and_slice((axis, *axes))
            floats = TensorPart(name, shape, part, self._tensors.read(name, shape, part))
            return self._take_floats(floats, self._should_hash((axis, *axes)))

        values = cast(Tensor, _read_rows(rows, read))
        return values.to(self._backend.device, torch.float32, copy=True)

    def indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        table = self._tensors.read_indices(name, shape, bound)
        if self._should_hash(shape):
            self._add_to_hash(name, *shape_and_slice(shape), table)
        return table.to(self._backend.device)

    def rope(self, rope: RopeConfig | None = None, head_dim: int | None = None) -> Tensor:
        key = rope, head_dim = (
            rope or self._config.rope_parameters,
            head_dim or self._config.head_dim,
        )
        if key not in self._cos_sin_caches:
            table = rope.cos_sin_cache(self._context_length, head_dim)
            self._cos_sin_caches[key] = table.to(self._backend.device)
        return self._cos_sin_caches[key]

    def has_distinct_weight(self, name: str, original: str) -> bool:
        return self._matrices.has_distinct_weight(name, original)

    def optional_values(self, name: str) -> tuple[float, ...]:
        if (values := self._tensors.read_optional(name)) is None:
            return ()
        if self._should_hash(shape := (len(values),)):
            term = self._add_to_hash(name, *shape_and_slice(shape), values)
            self.kv_scales_hash = hashing.wrap_int64(self.kv_scales_hash + term)
        return tuple(values.tolist())

    def derived_parameter(
        self, label: str, shape: Shape, compute: Callable[[ReadTensor], Tensor]
    ) -> Tensor:
        return compute(self._read_dequantized).to(self._backend.device, torch.float32)

    def _read_dequantized(self, name: str, shape: Shape, part: TensorSlice) -> Tensor:
        module, _, tensor = name.rpartition(".")
        if tensor == "bias":
            matrix = self._matrices.find_as_stored(module, shape[0], self._config.hidden_size)
            return matrix.read_floats("bias", *part).values
        if tensor == "weight" and len(shape) == 2:
            weight, _ = self._matrices.find_as_stored(module, *shape).read(*part)
            return quantized.dequantize(weight)
        return self._tensors.read(name, shape, part)

    def _read_matrix(self, matrix: Matrix, rows: OutAxis, inputs: Axis) -> Weight:
        def read(axis: Axis) -> Weight:
            weight, parts = matrix.read(local_range(axis), local_range(inputs))
            return self._take(weight, parts, self._should_hash((axis, inputs)))

        return _read_rows(rows, read)

    def _read_bias(self, matrix: Matrix, rows: OutAxis) -> Tensor:
        def read(axis: Axis) -> Tensor:
            floats = matrix.read_floats("bias", local_range(axis))
            return self._take_floats(floats, self._should_hash((axis,)))

        return cast(Tensor, _read_rows(rows, read))

    def _take(self, weight: Weight, parts: Sequence[TensorPart], should_hash: bool) -> Weight:
        """Adds a slice that has been read to the hash and to the progress, and returns it."""
        for each in parts if should_hash else ():
            self._add_to_hash(each.name, each.shape, each.part, each.values)
        self._on_read(count := weight.shape.numel())
        self._parameters_since_trim += count
        if self._parameters_since_trim >= _PARAMETERS_PER_TRIM:
            self._parameters_since_trim = 0
            _trim_heap()
        return weight

    def _take_floats(self, floats: TensorPart, should_hash: bool) -> Tensor:
        self._take(floats.values, [floats], should_hash)
        return floats.values

    def _should_hash(self, axes: tuple[Axis, ...]) -> bool:
        """Whether this rank hashes a slice. A replicated slice is hashed by its first holder."""
        sharded = [axis.is_first_copy for axis in axes if isinstance(axis, ShardRange)]
        is_first_copy = all(sharded) if sharded else self.shard.tp_rank == 0
        return is_first_copy and self.shard.is_in_first_dp_group

    def _add_to_hash(self, name: str, shape: Shape, part: TensorSlice, values: Tensor) -> int:
        term = hashing.hash_tensor_part(name, shape, part, values)
        self.partial_hash = hashing.wrap_int64(self.partial_hash + term)
        return term


def _trim_heap() -> None:
    """Returns freed memory to the system.

    glibc keeps the temporary copies of a matrix resident when small, lasting tensors lie between.
    """
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _read_rows(rows: OutAxis, read: Callable[[Axis], Weight]) -> Weight:
    """Reads a tensor whose first axis may have several ranges, and stacks those in order."""
    if not isinstance(rows, tuple):
        return read(rows)
    reads = [(axis.local, read(axis)) for axis in _merge_adjacent(rows)]
    parts = [
        _narrow(tensor, covered.index(wanted.local.start), len(wanted.local))
        for wanted in rows
        for covered, tensor in reads
        if wanted.local.start in covered
    ]
    return _stack(parts)


def _merge_adjacent(ranges: tuple[ShardRange, ...]) -> list[ShardRange]:
    """Merges ranges that touch, so that they take one read."""
    merged: list[ShardRange] = []
    for axis in sorted(ranges, key=lambda axis: axis.local.start):
        last = merged[-1] if merged else None
        if last and (last.local.stop, last.is_first_copy) == (axis.local.start, axis.is_first_copy):
            merged[-1] = replace(last, local=range(last.local.start, axis.local.stop))
        else:
            merged.append(axis)
    return merged


def _zero_bias(weight: Weight) -> Tensor:
    values = weight.codes if isinstance(weight, QuantizedWeight) else weight
    return torch.zeros(len(values), device=values.device)


def _narrow(weight: Weight, start: int, count: int) -> Weight:
    if isinstance(weight, QuantizedWeight):
        return weight.slice_rows(start, start + count)
    return weight.narrow(0, start, count)


def _stack(parts: list[Weight]) -> Weight:
    """Concatenates the rows of weights that all have the same layout, or are all floats."""
    if isinstance(parts[0], QuantizedWeight):
        return quantized.concat_rows(cast(list[QuantizedWeight], parts))
    return parts[0] if len(parts) == 1 else torch.cat(cast(list[Tensor], parts))
