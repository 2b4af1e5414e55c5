"""Finds a model's matrices in a checkpoint, and reads slices of them in any format."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from baton.kernels.quantized import QuantizedWeight, Weight
from baton.models.config import ModelConfig
from baton.models.loading.hashing import TensorPart
from baton.models.loading.tensors import FLOAT_DTYPES, RandomTensorSource, TensorSource
from baton.models.quantization import online
from baton.models.quantization.dummy import INPUT_SCALE, random_slice
from baton.models.quantization.format import (
    CheckpointFormat,
    StoredModule,
    StoredSlice,
    WeightEncoding,
    checkpoint_names,
)
from baton.models.quantization.fp4 import Fp4Format
from baton.models.shard import Axis, OutAxis, ShardRange, full_size
from baton_common.errors import StartupError


@dataclass(frozen=True)
class Matrix:
    """A matrix that a model asks for, which may be some of the rows of a fused module."""

    name: str
    stored: StoredModule
    stored_rows: range
    format: CheckpointFormat | None  # None if the checkpoint holds floats
    encoding: WeightEncoding | None  # once it is loaded; None if it stays in floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.stored_rows), self.stored.shape[1]

    def check(self, columns: range) -> None:
        """Raises a `StartupError` unless the tensors are valid, and these columns can be read."""
        if not self.format:
            self.stored.check("weight", self.stored.shape, FLOAT_DTYPES)
        elif self.stored.has_files:
            self.format.check(self.stored)
        if self.encoding and self.encoding.layout.bits == 4 and (columns.start | columns.stop) % 2:
            raise StartupError(
                f"{self.name} has two 4-bit weights in a byte, so a rank cannot hold inputs "
                f"{columns.start} to {columns.stop - 1} of its {self.shape[1]}: use a TP size that "
                "gives every rank an even number of inputs"
            )

    def check_bias(self) -> None:
        self.stored.check("bias", self.stored.shape[:1], FLOAT_DTYPES)

    def block_rows(self, rows: range) -> int:
        """Returns the `block_rows` of the weight that `read` returns for these rows."""
        assert self.encoding
        rows = self._in_stored(rows) if self.format else rows
        return math.gcd(self.encoding.block_rows, rows.start, rows.stop) if rows.step == 1 else 1

    def read(self, rows: range, columns: range) -> tuple[Weight, list[TensorPart]]:
        """Reads a slice, and returns it with the parts of tensors that it adds to the hash."""
        module, encoding = self.stored, self.encoding
        if not encoding:
            floats = self.read_floats("weight", rows, columns)
            return floats.values, [floats]
        if not self.format and module.has_files:
            return self._read_and_quantize(encoding, rows, columns)
        rows = self._in_stored(rows)
        aligned = encoding.aligned_slice(module.shape, rows, columns)
        if isinstance(module.tensors, RandomTensorSource):
            found = random_slice(module.tensors, module.name, module.shape, encoding, *aligned)
        else:
            assert self.format
            found = self.format.read(module, *aligned)
        weight = _crop(found, encoding, module.shape, aligned, (rows, columns))
        assert weight.layout in (encoding.layout, replace(encoding.layout, group_size=None))
        return weight, list(self._parts_to_hash(weight, found.scales, aligned, (rows, columns)))

    def input_scale(self) -> float | None:
        """Returns the calibrated global scale of NVFP4 inputs, if the checkpoint has one."""
        if not isinstance(self.format, Fp4Format) or not self.format.has_input_scales:
            return None
        return self.format.input_scale(self.stored) if self.stored.has_files else INPUT_SCALE

    def read_floats(self, tensor: str, rows: range, *others: range) -> TensorPart:
        """Reads a slice of the unquantized `weight`, or of the `bias`."""
        module, rank = self.stored, 1 + len(others)
        part = self._in_stored(rows), *others
        values = module.tensors.read(f"{module.name}.{tensor}", module.shape[:rank], part)
        return TensorPart(f"{self.name}.{tensor}", self.shape[:rank], (rows, *others), values)

    def _in_stored(self, rows: range) -> range:
        return self.stored_rows[rows.start : rows.stop]

    def _read_and_quantize(
        self, encoding: WeightEncoding, rows: range, columns: range
    ) -> tuple[Weight, list[TensorPart]]:
        """Quantizes whole blocks and groups, so that the result is the same at every TP size."""
        aligned = encoding.aligned_slice(self.shape, rows, columns)
        floats = self.read_floats("weight", *aligned)
        found = online.quantize(floats.values, encoding)
        if not found.scales.isfinite().all():
            raise StartupError(
                f"--quantization cannot encode {floats.name}: a value is huge or not finite"
            )
        own = floats.values[_within(aligned[0], rows), _within(aligned[1], columns)]
        weight = _crop(found, encoding, self.shape, aligned, (rows, columns))
        return weight, [replace(floats, part=(rows, columns), values=own)]

    def _parts_to_hash(
        self,
        weight: QuantizedWeight,
        scales: Tensor,
        aligned: Sequence[range],
        part: Sequence[range],
    ) -> Iterator[TensorPart]:
        """Yields a slice's codes, and the scales and zeros of the blocks that begin inside it.

        A block can span two ranks' slices, and this way it counts once. `scales` are those of the
        `aligned` slice.
        """
        assert self.encoding
        encoding, name, shape, (rows, columns) = (
            self.encoding,
            self.stored.name,
            self.stored.shape,
            part,
        )
        per_byte, scale_shape = 8 // weight.bits, encoding.scale_shape(shape)
        in_bytes = range(columns.start // per_byte, columns.stop // per_byte)
        code_shape = shape[0], shape[1] // per_byte
        yield TensorPart(f"{name}.weight", code_shape, (rows, in_bytes), weight.codes)

        blocks = _blocks_begun(rows, encoding.block_rows)
        groups = _blocks_begun(columns, encoding.group_size(shape))
        if blocks and groups:
            read_blocks, read_groups = encoding.scale_slice(shape, *aligned)
            values = scales[_within(read_blocks, blocks), _within(read_groups, groups)]
            scale_name = self.format.scale_name if self.format else "scales"
            yield TensorPart(f"{name}.{scale_name}", scale_shape, (blocks, groups), values)
        if weight.zeros is not None and groups:
            zeros = weight.zeros[:, -len(groups) :]
            yield TensorPart(f"{name}.zeros", scale_shape, (rows, groups), zeros)
        if weight.row_scales is not None and columns.start == 0:
            yield TensorPart(f"{name}.row_scales", shape[:1], (rows,), weight.row_scales)


@dataclass(frozen=True)
class MatrixFinder:
    """Finds the module that holds a matrix, and chooses its format."""

    tensors: TensorSource
    config: ModelConfig

    def find(
        self, name: str, outputs: OutAxis, inputs: Axis, *, interleaved: bool = False
    ) -> Matrix:
        """Returns the matrix `name`. `interleaved` is as in `Weights.experts`."""
        module, rows = self._locate(name, full_size(outputs), full_size(inputs), interleaved)
        quant_config, quantization = self.config.quant_config, self.config.online_quantization
        stored_as = quant_config.format_of(module) if quant_config else None
        if stored_as and is_embedding(name) and stored_as.encoding.layout.element != "int8":
            stored_as = None  # no kernel looks rows up in such a table, so `check` refuses it
        encoding = online.encoding_for(quantization, name) if quantization else None
        return Matrix(name, module, rows, stored_as, stored_as.encoding if stored_as else encoding)

    def find_as_stored(self, name: str, outputs: OutAxis, inputs: Axis) -> Matrix:
        """Like `find`, but ignores `--quantization`. It is for a matrix that is used in floats."""
        matrix = self.find(name, outputs, inputs)
        return matrix if matrix.format else replace(matrix, encoding=None)

    def find_experts(
        self,
        name: str,
        experts: range,
        inner: ShardRange,
        hidden: int,
        *,
        gated: bool,
        interleaved: bool,
    ) -> Iterator[list[tuple[Matrix, Axis, Axis]]]:
        """Yields the gate (if any), up and down of each expert, with their output and input axes.

        Every rank takes the formats from expert 0, so that all agree.
        """
        axes: dict[str, tuple[Axis, Axis]] = {"gate_proj": (inner, hidden)} if gated else {}
        axes |= {"up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        firsts = [self.find(f"{name}.0.{k}", *axes[k], interleaved=interleaved) for k in axes]
        require_same_encoding(firsts)

        def of_expert(first: Matrix, expert: int) -> Matrix:
            old, new = f"{name}.0.", f"{name}.{expert}."
            stored = replace(first.stored, name=first.stored.name.replace(old, new))
            return replace(first, name=first.name.replace(old, new), stored=stored)

        for expert in experts:
            yield [
                (of_expert(m, expert), *each) for m, each in zip(firsts, axes.values(), strict=True)
            ]

    def has_distinct_weight(self, name: str, original: str) -> bool:
        """See `Weights.has_distinct_weight`. A quantized matrix counts as distinct."""
        if not self.tensors.stored_name(name):
            return False
        names = f"{name}.weight", f"{original}.weight"
        headers = map(self.tensors.header, names)
        are_floats = all(header and header.dtype in FLOAT_DTYPES for header in headers)
        return not are_floats or self.tensors.differs(*names)

    def _locate(
        self, name: str, outputs: int, inputs: int, interleaved: bool
    ) -> tuple[StoredModule, range]:
        """Returns the module that holds a matrix, and the matrix's rows in that module."""
        config, (parent, _, last) = self.config, name.rpartition(".")
        fused, sizes = name, {last: outputs}
        if last in ("gate_proj", "up_proj"):
            fused, sizes = f"{parent}.gate_up_proj", {"gate_proj": outputs, "up_proj": outputs}
        elif last in ("q_proj", "k_proj", "v_proj"):
            q, kv = (
                n * config.head_dim
                for n in (config.num_attention_heads, config.num_key_value_heads)
            )
            fused, sizes = f"{parent}.qkv_proj", {"q_proj": q, "k_proj": kv, "v_proj": kv} | sizes
        if self.tensors.stored_name(name) or not self.tensors.stored_name(fused):
            fused, sizes = name, {last: outputs}

        index, total = list(sizes).index(last), sum(sizes.values())
        start = sum(list(sizes.values())[:index])
        rows = range(index, total, len(sizes)) if interleaved else range(start, start + outputs)
        names = checkpoint_names(fused, config.checkpoint_renames)
        if (in_files := self.tensors.stored_name(fused)) and in_files not in names:
            names += (in_files,)
        return StoredModule(self.tensors, fused, (total, inputs), names), rows


def is_embedding(module: str) -> bool:
    return module.rpartition(".")[2].startswith("embed_tokens")


def require_same_encoding(matrices: Sequence[Matrix]) -> None:
    """Raises a `StartupError` unless the matrices of one fused kernel are encoded alike.

    They may differ in whether they allow 4-bit activations.
    """

    def stored_as(matrix: Matrix) -> WeightEncoding | None:
        return matrix.encoding and replace(matrix.encoding, allows_fp4_activations=False)

    quantized = next((each for each in matrices if each.encoding), matrices[0])
    for other in matrices:
        if quantized.encoding and stored_as(other) != stored_as(quantized):
            raise StartupError(
                f"{quantized.name} is quantized ({quantized.encoding.layout.element}), so "
                f"{other.name} must be present and quantized in the same way"
            )


def _crop(
    found: StoredSlice,
    encoding: WeightEncoding,
    shape: tuple[int, int],
    aligned: Sequence[range],
    part: Sequence[range],
) -> QuantizedWeight:
    """Cuts the slice `part` out of `found`, which is the `aligned` slice of a matrix."""
    rows, columns = _within(aligned[0], part[0]), _within(aligned[1], part[1])
    read_groups, groups = (encoding.scale_slice(shape, *each)[1] for each in (aligned, part))
    kept, size, per_byte = (
        _within(read_groups, groups),
        encoding.group_size(shape),
        8 // encoding.layout.bits,
    )
    weight = QuantizedWeight(
        encoding.layout.element,
        found.codes[:, columns.start // per_byte : columns.stop // per_byte],
        found.scales[:, kept],
        size,
        encoding.block_rows,
        column_offset=part[1].start % size if len(groups) > 1 else 0,
        zeros=None if found.zeros is None else found.zeros[:, kept],
        row_scales=found.row_scales,
        allows_fp4_activations=encoding.allows_fp4_activations,
    )
    return weight.slice_rows(rows.start, rows.stop, rows.step)


def _within(outer: range, inner: range) -> slice:
    """Returns the positions of `inner` in the contiguous range `outer`."""
    return slice(inner.start - outer.start, inner[-1] + 1 - outer.start, inner.step)


def _blocks_begun(indices: range, block_size: int) -> range:
    """Returns the blocks whose first index is one of `indices`, which have a step of 1 or 2."""
    if block_size == 1:
        return indices
    if indices.start % indices.step:
        return range(0)
    return range(-(-indices.start // block_size), indices[-1] // block_size + 1)
