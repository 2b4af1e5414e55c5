"""`WeightLoader`, which reads a rank's weights from a checkpoint and packs them for a backend."""

from collections.abc import Callable, Mapping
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
from baton.models.loading.tensors import Shape, TensorSlice, TensorSource
from baton.models.loading.weights import ArrangeHeads, Bias, ReadTensor, expert_matrices
from baton.models.quantization.reader import Fp8Reader
from baton.models.shard import Axis, OutAxis, Shard, ShardRange, local_size, shape_and_slice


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
        self._fp8 = Fp8Reader(tensors, config.quant_config)
        self._config = config
        self._backend = backend
        self._context_length = context_length
        self._on_read = on_read
        self._cos_sin_caches: dict[RopeConfig, Tensor] = {}

    def linear(
        self, outputs: Mapping[str, OutAxis], inputs: Axis, *, bias: Bias = False
    ) -> PackedWeight:
        biased = self.shard.biased_names(outputs, inputs, bias)
        is_fp8 = {name: self._fp8.is_fp8(f"{name}.weight") for name in outputs}

        def pack(in_fp8: bool) -> PackedWeight:
            stack = {name: rows for name, rows in outputs.items() if is_fp8[name] == in_fp8}
            parts = [self._read_rows(f"{n}.weight", stack[n], inputs, is_fp8=in_fp8) for n in stack]
            if not any(name in biased for name in stack):
                return self._backend.pack(_stack(parts), None)
            biases = [
                self._read_floats(f"{name}.bias", rows) if name in biased else _zero_bias(part)
                for (name, rows), part in zip(stack.items(), parts, strict=True)
            ]
            return self._backend.pack(_stack(parts), torch.cat(biases))

        packed = [pack(in_fp8) for in_fp8 in sorted(set(is_fp8.values()))]
        segments = [(int(is_fp8[name]), local_size(rows)) for name, rows in outputs.items()]
        return packed[0] if len(packed) == 1 else MixedPrecisionWeight(packed, segments)

    def gate_up(
        self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool
    ) -> PackedWeight:
        names = f"{gate}.weight", f"{up}.weight"
        is_fp8 = self._fp8.are_fp8(names)
        weights = [self._read(name, outputs, inputs, is_fp8=is_fp8) for name in names]
        if not bias:
            return self._backend.pack_gated(weights[0], weights[1])
        gate_bias, up_bias = (self._read_floats(f"{name}.bias", outputs) for name in (gate, up))
        return self._backend.pack_gated(weights[0], weights[1], (gate_bias, up_bias))

    def per_head(
        self, name: str, outputs: Axis, inputs: Axis, *views: ArrangeHeads
    ) -> list[PackedWeight]:
        is_fp8 = self._fp8.is_fp8(f"{name}.weight")
        matrix = quantized.dequantize(self._read(f"{name}.weight", outputs, inputs, is_fp8=is_fp8))
        return [self._backend.pack_heads(view(matrix).contiguous()) for view in views]

    def experts(
        self, name: str, count: int, inner: ShardRange, hidden: int, *, top_k: int
    ) -> PackedWeight:
        is_fp8 = self._fp8.has_fp8_experts(name)

        def read(expert: int) -> ExpertWeights:
            matrices = expert_matrices(f"{name}.{expert}", inner, hidden)
            gate, up, down = (self._read(*each, is_fp8=is_fp8, is_expert=True) for each in matrices)
            return ExpertWeights(gate, up, down)

        experts = self.shard.local_experts(count)
        return self._backend.pack_experts(len(experts), map(read, experts))

    def norm(self, name: str, size: int) -> NormParams:
        return NormParams(self.parameter(f"{name}.weight", size), self._config.rms_norm_eps)

    def parameter(self, name: str, rows: OutAxis, *axes: Axis) -> Tensor:
        values = self._read_floats(name, rows, *axes)
        return values.to(self._backend.device, torch.float32, copy=True)

    def indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        table = self._tensors.read_indices(name, shape, bound)
        if self._should_hash(shape):
            self._add_to_hash(name, *shape_and_slice(shape), table)
        return table.to(self._backend.device)

    def rope(self, rope: RopeConfig | None = None) -> Tensor:
        rope = rope or self._config.rope_parameters
        if rope not in self._cos_sin_caches:
            table = rope.cos_sin_cache(self._context_length, self._config.head_dim)
            self._cos_sin_caches[rope] = table.to(self._backend.device)
        return self._cos_sin_caches[rope]

    def has_distinct_weight(self, name: str, original: str) -> bool:
        return self._tensors.differs(f"{name}.weight", f"{original}.weight")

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
        return compute(self._fp8.read_dequantized).to(self._backend.device, torch.float32)

    def _read_floats(self, name: str, rows: OutAxis, *axes: Axis) -> Tensor:
        return cast(Tensor, self._read_rows(name, rows, *axes, is_fp8=False))

    def _read_rows(self, name: str, rows: OutAxis, *axes: Axis, is_fp8: bool) -> Weight:
        """Reads a tensor whose first axis may have several ranges, and stacks those in order."""
        if not isinstance(rows, tuple):
            return self._read(name, rows, *axes, is_fp8=is_fp8)
        merged = _merge_adjacent(rows)
        reads = [(axis.local, self._read(name, axis, *axes, is_fp8=is_fp8)) for axis in merged]
        parts = [
            _narrow(tensor, covered.index(wanted.local.start), len(wanted.local))
            for wanted in rows
            for covered, tensor in reads
            if wanted.local.start in covered
        ]
        return _stack(parts)

    def _read(self, name: str, *axes: Axis, is_fp8: bool, is_expert: bool = False) -> Weight:
        """Reads one contiguous slice of a tensor, and adds it to the hash."""
        (shape, part), should_hash = shape_and_slice(axes), self._should_hash(axes, is_expert)
        weight: Weight
        if is_fp8:
            weight, scales = self._fp8.read_fp8(name, shape, part)
            values = weight.codes
            if should_hash:
                self._add_to_hash(scales.name, scales.shape, scales.part, scales.values)
        else:
            weight = values = self._tensors.read(name, shape, part)
        if should_hash:
            self._add_to_hash(name, shape, part, values)
        self._on_read(values.numel())
        return weight

    def _should_hash(self, axes: tuple[Axis, ...], is_expert: bool = False) -> bool:
        """Whether this rank hashes a slice. A replicated slice is hashed by its first holder."""
        sharded = [axis.is_first_copy for axis in axes if isinstance(axis, ShardRange)]
        is_first_copy = all(sharded) if sharded else self.shard.tp_rank == 0
        return is_first_copy and (is_expert or self.shard.is_in_first_dp_group)

    def _add_to_hash(self, name: str, shape: Shape, part: TensorSlice, values: Tensor) -> int:
        term = hashing.hash_tensor_part(name, shape, part, values)
        self.partial_hash = hashing.wrap_int64(self.partial_hash + term)
        return term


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
    """Concatenates the rows of weights that are all FP8 or all unquantized."""
    if isinstance(parts[0], QuantizedWeight):
        return quantized.concat_rows(cast(list[QuantizedWeight], parts))
    return parts[0] if len(parts) == 1 else torch.cat(cast(list[Tensor], parts))
