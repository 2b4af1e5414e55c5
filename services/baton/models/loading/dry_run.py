"""`DryRunLoader`, which validates a checkpoint and sizes a model without loading its weights."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.cache.spec import DTYPE_BYTES
from baton.kernels.params import NormParams
from baton.models.config import ModelConfig
from baton.models.layers.rope import RopeConfig
from baton.models.loading.matrices import Matrix, MatrixFinder, is_embedding, require_same_encoding
from baton.models.loading.tensors import Shape, TensorSource
from baton.models.loading.weights import ArrangeHeads, Bias, ReadTensor
from baton.models.shard import Axis, OutAxis, Shard, ShardRange, full_size, local_range, local_size
from baton_common.errors import StartupError

# The size of some weights: all "parameters", the "floats" among them that are held in the model's
# dtype, and the "bytes" that the others take, together with their scales.
_Size = Counter[str]


class DryRunLoader:
    """Implements `Weights` by checking each tensor's name, dtype and shape, and counting its size.

    It returns placeholders, so the model that is built on it cannot run. All sizes are those of
    one rank.
    """

    def __init__(self, tensors: TensorSource, config: ModelConfig, shard: Shard) -> None:
        self.shard = shard
        self.rope_tables: set[tuple[RopeConfig, int]] = set()  # each with its head size
        self.local_experts: range | None = None  # the same in every MoE layer; None without one
        self._total: _Size = Counter()
        self._inactive: _Size = Counter()  # the experts that a token is not routed to, on average
        self._embeddings: _Size = Counter()
        self._matrix_sizes: dict[str, _Size] = {}  # of the matrices that are not stacked
        self._tensors = tensors
        self._config = config
        self._matrices = MatrixFinder(tensors, config)

    @property
    def num_parameters(self) -> int:
        return self._total["parameters"]

    def packed_bytes(self, dtype: str) -> int:
        """Returns the bytes that the weights take once they are loaded."""
        return _num_bytes(self._total, dtype)

    def rope_bytes(self, context_length: int) -> int:
        """Returns the bytes of the RoPE tables."""
        width = sum(rope.rotary_dim(size) for rope, size in self.rope_tables)
        return context_length * width * DTYPE_BYTES["float32"]

    def lm_head_bytes(self, dtype: str) -> int:
        """Returns the bytes of the LM head, which is the embedding if the two are tied."""
        sizes = self._matrix_sizes
        return _num_bytes(sizes.get("lm_head") or sizes["model.embed_tokens"], dtype)

    def decode_step_bytes(self, dtype: str, num_lookup_parameters: int) -> int:
        """Returns the bytes of weights that a decode step of one token reads."""
        table_bytes, table_parameters = (
            _num_bytes(self._embeddings, dtype),
            self._embeddings["parameters"],
        )
        lookup_bytes = table_bytes * num_lookup_parameters // max(1, table_parameters)
        return _num_bytes(self._total - self._inactive, dtype) - lookup_bytes

    def linear(self, outputs: Mapping[str, OutAxis], inputs: Axis, *, bias: Bias = False) -> None:
        found = [(self._matrices.find(name, rows, inputs), rows) for name, rows in outputs.items()]
        for encoding in dict.fromkeys(matrix.encoding for matrix, _ in found):
            size = _check_stack([each for each in found if each[0].encoding == encoding], inputs)
            self._total += size
            if any(map(is_embedding, outputs)):
                self._embeddings += size
            if len(found) == 1:
                self._matrix_sizes[next(iter(outputs))] = size
        for matrix, rows in found:
            if matrix.name in self.shard.biased_names(outputs, inputs, bias):
                matrix.check_bias()
                self._total += _floats(local_size(rows))

    def gate_up(self, gate: str, up: str, outputs: Axis, inputs: int, *, bias: bool) -> None:
        require_same_encoding([self._matrices.find(name, outputs, inputs) for name in (gate, up)])
        self.linear({gate: outputs, up: outputs}, inputs, bias=bias)

    def per_head(self, name: str, outputs: Axis, inputs: Axis, *views: ArrangeHeads) -> list[None]:
        self._matrices.find_as_stored(name, outputs, inputs).check(local_range(inputs))
        self._total += _floats(local_size(outputs) * local_size(inputs))
        return [None] * len(views)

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
    ) -> None:
        self.local_experts = experts = self.shard.local_experts(count)
        # All experts have the same size, so without files to validate, one is enough to measure.
        checked = experts if self._tensors.has_files else experts[:1]
        found = self._matrices.find_experts(
            name, checked, inner, hidden, gated=gated, interleaved=interleaved
        )
        for expert, matrices in zip(checked, found, strict=True):
            try:
                size = sum((_check_expert_matrix(*each, bias) for each in matrices), _Size())
            except StartupError as error:
                if not expert or not matrices[0][0].format:
                    raise
                raise StartupError(
                    f"{error}: the experts of a layer must be stored alike"
                ) from error
        for key, amount in size.items():
            self._total[key] += amount * len(experts)
            self._inactive[key] += amount * len(experts) * (count - top_k) // count

    def norm(self, name: str, size: int) -> NormParams:
        return NormParams(self.parameter(f"{name}.weight", size), 0)

    def parameter(self, name: str, rows: OutAxis, *axes: Axis) -> Tensor:
        self._tensors.check(name, tuple(map(full_size, (rows, *axes))))
        self._total += _floats(math.prod(map(local_size, (rows, *axes))))
        return torch.zeros(()).expand(*map(local_size, (rows, *axes)))

    def indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        self._tensors.check(name, shape, ["I32", "I64"])
        return torch.empty(0)

    def rope(self, rope: RopeConfig | None = None, head_dim: int | None = None) -> Tensor:
        config = self._config
        self.rope_tables.add((rope or config.rope_parameters, head_dim or config.head_dim))
        return torch.empty(0)

    def has_distinct_weight(self, name: str, original: str) -> bool:
        return self._matrices.has_distinct_weight(name, original)

    def optional_values(self, name: str) -> tuple[float, ...]:
        values = self._tensors.read_optional(name)
        return () if values is None else tuple(values.tolist())

    def derived_parameter(
        self, label: str, shape: Shape, compute: Callable[[ReadTensor], Tensor]
    ) -> Tensor:
        return torch.zeros(()).expand(shape)


def _floats(count: int) -> _Size:
    return Counter(parameters=count, floats=count)


def _check_stack(stack: Sequence[tuple[Matrix, OutAxis]], inputs: Axis) -> _Size:
    """Validates matrices of one encoding that will be stacked, and returns this rank's size."""
    columns, encoding = local_range(inputs), stack[0][0].encoding
    for matrix, _ in stack:
        matrix.check(columns)
    num_rows = sum(local_size(rows) for _, rows in stack)
    if not encoding:
        return _floats(num_rows * len(columns))
    block_rows = [
        matrix.block_rows(local_range(axis))
        for matrix, rows in stack
        for axis in (rows if isinstance(rows, tuple) else (rows,))
    ]
    nbytes = replace(encoding, block_rows=math.gcd(*block_rows)).nbytes(num_rows, columns)
    return Counter(parameters=num_rows * len(columns), bytes=nbytes)


def _check_expert_matrix(matrix: Matrix, outputs: Axis, inputs: Axis, has_bias: bool) -> _Size:
    size = _check_stack([(matrix, outputs)], inputs)
    if has_bias:
        matrix.check_bias()
        count, is_read = local_size(outputs), local_range(inputs).start == 0
        size.update(parameters=count * is_read, bytes=count * DTYPE_BYTES["float32"])
    return size


def _num_bytes(size: _Size, dtype: str) -> int:
    return size["floats"] * DTYPE_BYTES[dtype] + size["bytes"]
