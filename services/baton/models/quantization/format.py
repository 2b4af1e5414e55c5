"""The interface of a checkpoint format, which reads one module's tensors as a `QuantizedWeight`.

A format deals only with how its tensors are named and packed. Sharding, fused matrices, hashing,
sizes and random weights all follow from its `WeightEncoding`.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from baton.kernels.quantized import Element, WeightLayout
from baton.models.kv_key import KeyedConfig
from baton.models.loading.tensors import Shape, TensorHeader, TensorSource

_PREFIXES = "model.", "model.language_model.", "language_model."
_CODES_PER_WORD = 8  # the most codes that a format packs into one number


@dataclass(frozen=True)
class WeightEncoding:
    """A layout, and the number of rows that share a scale."""

    layout: WeightLayout
    block_rows: int = 1
    allows_fp4_activations: bool = False  # see `QuantizedWeight`

    def group_size(self, shape: Shape) -> int:
        """Returns the number of columns that share a scale in a matrix of this shape."""
        return self.layout.group_size or shape[1]

    def scale_shape(self, shape: Shape) -> tuple[int, int]:
        """Returns the shape of the scales of a whole matrix."""
        return -(-shape[0] // self.block_rows), -(-shape[1] // self.group_size(shape))

    def scale_slice(self, shape: Shape, rows: range, columns: range) -> tuple[range, range]:
        """Returns the slice of the scales that a contiguous slice of a matrix uses."""
        return _blocks(rows, self.block_rows), _blocks(columns, self.group_size(shape))

    def aligned_slice(self, shape: Shape, rows: range, columns: range) -> tuple[range, range]:
        """Widens a slice of a matrix to one that `CheckpointFormat.read` accepts."""

        def widen(indices: range, block_size: int, size: int) -> range:
            step = math.lcm(block_size, _CODES_PER_WORD)
            blocks = _blocks(indices, step)
            return range(blocks.start * step, min(blocks.stop * step, size))

        group_size = self.layout.group_size or 1
        return widen(rows, self.block_rows, shape[0]), widen(columns, group_size, shape[1])

    def nbytes(self, num_rows: int, columns: range) -> int:
        """Returns the bytes of a `QuantizedWeight` with these columns of `num_rows` rows."""
        layout = self.layout
        groups = len(_blocks(columns, layout.group_size)) if layout.group_size else 1
        row = len(columns) * layout.bits // 8 + groups * layout.has_zeros
        scales = num_rows // self.block_rows * groups * layout.scale_dtype.itemsize
        return num_rows * (row + 4 * layout.has_row_scales) + scales


@dataclass(frozen=True)
class StoredModule:
    """One linear module of a checkpoint. Its methods take a tensor's last name, such as `weight`.

    An expert appears as a module of its own, even if the files stack all experts in one tensor.
    """

    tensors: TensorSource
    name: str  # as the layers spell it
    shape: tuple[int, int]  # [out_features, in_features], as config.json implies
    # The names by which the checkpoint's config may know this module, in its lists of modules.
    checkpoint_names: tuple[str, ...]

    @property
    def has_files(self) -> bool:
        """False under `--load-format dummy` and in `baton doctor`, where only the config exists."""
        return self.tensors.has_files

    def header(self, tensor: str) -> TensorHeader | None:
        """Returns a tensor's dtype and shape, or None if there is no such tensor."""
        return self.tensors.header(f"{self.name}.{tensor}")

    def check(self, tensor: str, shape: Shape, dtypes: Sequence[str]) -> None:
        """Raises a `StartupError` unless a tensor has this shape and one of safetensors' dtypes."""
        self.tensors.check(f"{self.name}.{tensor}", shape, dtypes)

    def read(self, tensor: str, *part: range) -> Tensor:
        """Reads a slice of a tensor in its stored dtype. An axis without a range is read whole.

        The result may be a view of the file, and must not be modified.
        """
        header = self.header(tensor)
        assert header, "`check` has seen the tensor"
        part += tuple(map(range, header.shape[len(part) :]))
        return self.tensors.read(f"{self.name}.{tensor}", header.shape, part)


class CheckpointFormat(Protocol):
    """Reads the modules that a checkpoint stores in one way. It is only used with files."""

    @property
    def encoding(self) -> WeightEncoding:
        """The encoding of what `read` returns."""

    @property
    def scale_name(self) -> str:
        """The last name under which the scales are hashed, such as `weight_scale`."""

    def check(self, module: StoredModule) -> None:
        """Raises a `StartupError` if a tensor is missing, or has the wrong dtype or shape."""

    def read(self, module: StoredModule, rows: range, columns: range) -> "StoredSlice":
        """Reads a slice of the matrix.

        Each edge of the slice is either the end of the matrix, or a multiple of both 8 and the size
        of a block or group.
        """


@dataclass(frozen=True)
class StoredSlice:
    """The tensors of a `QuantizedWeight` for a slice that begins where a block and a group do."""

    codes: Tensor
    scales: Tensor  # the last block and the last group may be short
    zeros: Tensor | None = None
    row_scales: Tensor | None = None


class QuantizationConfig(KeyedConfig):
    """A parsed `quantization_config`, which chooses the format of each module."""

    @property
    def elements(self) -> Collection[Element]:
        """The kinds of codes in the checkpoint, of which `--quantization` may name one."""
        raise NotImplementedError

    def format_of(self, module: StoredModule) -> CheckpointFormat | None:
        """Returns the format of a module, or None if it is not quantized."""
        raise NotImplementedError


def checkpoint_names(module: str, renames: Sequence[tuple[str, str]] = ()) -> tuple[str, ...]:
    """Returns the names that a module may have in a checkpoint, given `checkpoint_renames`."""
    own = module
    for pattern, new in renames:
        own = re.sub(pattern, new, own)
    names, prefixes = [], _PREFIXES if module.startswith("model.") else ()
    for name in (module, own):  # transformers and multimodal models prefix the text model's names
        inner = name.removeprefix("model.")
        names += [name, f"language_model.{name}", *(prefix + inner for prefix in prefixes)]
    return tuple(dict.fromkeys(names))


def _blocks(indices: range, block_size: int) -> range:
    """Returns the indices of the blocks that a range overlaps."""
    return range(indices.start // block_size, indices[-1] // block_size + 1)
