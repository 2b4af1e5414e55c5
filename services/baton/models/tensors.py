"""Where tensors come from: a checkpoint's safetensors files, or a random generator."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.models.config import read_json
from baton_proto.errors import StartupError

Shape = tuple[int, ...]
Part = tuple[range, ...]  # of each axis

_FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Tensors(Protocol):
    @property
    def dtype(self) -> str:
        """The type in which the largest tensor is stored."""

    def check(self, name: str, shape: Shape) -> None:
        """Raises a `StartupError` if `read` could not deliver this. Reads no data."""

    def read(self, name: str, shape: Shape, part: Part) -> Tensor:
        """A part of the tensor, on the host."""

    def differs(self, name: str, original: str) -> bool:
        """Whether `name` is stored, and is not a copy of `original`."""


@dataclass(frozen=True)
class _Entry:
    file: Path
    shape: Shape
    dtype: str


class Safetensors:
    """One file or several shards."""

    def __init__(self, folder: Path) -> None:
        self._entries: dict[str, _Entry] = {}
        for file in _shards(folder):
            with _opened(file) as shard:
                for name in shard.keys():  # noqa: SIM118 (it is not iterable)
                    header = shard.get_slice(name)
                    self._entries[name] = _Entry(
                        file, tuple(header.get_shape()), header.get_dtype()
                    )
        if not self._entries:
            raise StartupError(f"the weights in {folder} hold no tensors")

    @property
    def dtype(self) -> str:
        largest = max(self._entries.values(), key=lambda entry: math.prod(entry.shape))
        return _FLOAT_TYPES.get(largest.dtype, "float32")

    def check(self, name: str, shape: Shape) -> None:
        entry = self._entries.get(name)
        if entry is None:
            raise StartupError(f"the checkpoint lacks the tensor {name}, of shape {list(shape)}")
        if entry.dtype not in _FLOAT_TYPES:
            raise StartupError(
                f"the tensor {name} is {entry.dtype}, not one of {', '.join(_FLOAT_TYPES)}: "
                "quantised checkpoints are not supported"
            )
        if entry.shape != shape:
            raise StartupError(
                f"the tensor {name} has shape {list(entry.shape)}, "
                f"but config.json implies {list(shape)}"
            )

    def read(self, name: str, shape: Shape, part: Part) -> Tensor:
        # A mapping for each tensor: its pages leave this process as soon as it has been packed.
        with _opened(self._entries[name].file) as shard:
            tensor: Tensor = shard.get_slice(name)[_slices(part)]
        return tensor

    def differs(self, name: str, original: str) -> bool:
        if name not in self._entries:
            return False
        shape = self._entries[original].shape
        whole = tuple(map(range, shape))
        return not torch.equal(self.read(name, shape, whole), self.read(original, shape, whole))


@dataclass(frozen=True)
class RandomTensors:
    """A function of each tensor's name and shape, so that all workers have the same model."""

    dtype: str = "bfloat16"

    def check(self, name: str, shape: Shape) -> None:
        """Any tensor can be made."""

    def read(self, name: str, shape: Shape, part: Part) -> Tensor:
        # Integers, because torch's random floats depend on the processor's vector width.
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        values = torch.randint(-127, 128, shape, generator=generator, dtype=torch.int8)
        values = values[_slices(part)].bfloat16()
        if len(shape) == 1 and name.endswith("weight"):
            return values / 1024 + 1
        return values.div_(64 * math.isqrt(shape[-1]))

    def differs(self, name: str, original: str) -> bool:
        return False


def _slices(part: Part) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in part)


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise StartupError(
            f"{folder} has neither {single.name} nor {index.name}; no other format is read"
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise StartupError(
            f"{folder} lacks {len(missing)} of its {len(names)} shards: {', '.join(missing)}"
        )
    return [folder / name for name in names]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as shard:
            yield shard
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{file} is corrupt or unreadable: {error}") from error
