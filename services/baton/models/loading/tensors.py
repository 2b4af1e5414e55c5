"""Tensor sources: a checkpoint's safetensors files, or random values for `--load-format dummy`."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton_common.checkpoint import read_json_object
from baton_common.errors import StartupError

Shape = tuple[int, ...]
TensorSlice = tuple[range, ...]  # a range for each axis

_TORCH_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
FLOAT_DTYPES = tuple(_TORCH_DTYPES)  # under safetensors' names
# A file is closed after this many bytes have been read from it, which unmaps its pages. Closing it
# after every tensor would be slow: parsing the header takes longer than reading an expert.
_MAX_MAPPED_BYTES = 64 * 2**20
# Strips the prefixes under which multimodal checkpoints keep their text model.
_MULTIMODAL_RENAMES = [
    (r"^(model\.language_model|language_model\.model)\.(model\.)?", "model."),
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.(?=layers\.|embed_tokens\.|norm\.)", "model."),
]
# A tensor that stacks the experts of a layer, such as `experts.up_proj` or `experts.up_proj_bias`.
_STACKED = re.compile(r"(.*\.experts\.[a-z_]+?_proj)(?:[._](\w+))?")
_EXPERT_INDEX = re.compile(r"(?<=\.experts\.)(\d+)\.")


@dataclass(frozen=True)
class TensorHeader:
    """What is known of a stored tensor without reading it."""

    dtype: str  # under safetensors' name, such as "BF16", "I32" or "F8_E4M3"
    shape: Shape


class TensorSource(Protocol):
    """Provides a model's tensors by name. `shape` is the full shape that the config implies."""

    @property
    def dtype(self) -> str:
        """The dtype of the largest unquantized tensor."""

    @property
    def has_files(self) -> bool:
        """False if the source makes up any tensor that it is asked for."""

    def header(self, name: str) -> TensorHeader | None:
        """Returns a tensor's dtype and shape, or None if no file holds it."""

    def stored_name(self, module: str) -> str | None:
        """Returns a module's name in the files, or None if no file holds a tensor of it."""

    def check(self, name: str, shape: Shape, dtypes: Sequence[str] = FLOAT_DTYPES) -> None:
        """Raises a `StartupError` if the tensor is missing, or has the wrong dtype or shape.

        It reads no tensor data.
        """

    def read(self, name: str, shape: Shape, part: TensorSlice) -> Tensor:
        """Reads a slice of a tensor into host memory, in its stored dtype."""

    def read_indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        """Reads a whole integer tensor as int32. Its values must lie in `range(bound)`."""

    def differs(self, name: str, original: str) -> bool:
        """Whether two stored tensors differ."""

    def read_optional(self, name: str) -> Tensor | None:
        """Reads a small tensor of any shape and flattens it, or returns None if it is absent."""


@dataclass(frozen=True)
class _Entry:
    """The location of one tensor, which may be one expert's part of a tensor in the file."""

    file: Path
    key: str  # the name in the file
    shape: Shape
    dtype: str
    expert: tuple[int, ...] = ()  # the expert's index, if the stored tensor holds all experts
    is_transposed: bool = False  # whether the file has the last two axes of `shape` swapped


class SafetensorsSource:
    """Reads tensors from a checkpoint of one or several safetensors files.

    Tensors get the same names whichever way the checkpoint stores them. `renames` are regular
    expressions and replacements, which are applied in order. A tensor that stacks a layer's experts
    appears as one tensor for each expert: `experts.down_proj` gives `experts.0.down_proj.weight`,
    and `experts.down_proj_bias` gives `experts.0.down_proj.bias`.
    """

    has_files = True

    def __init__(self, folder: Path, renames: Sequence[tuple[str, str]] = ()) -> None:
        rename = make_renamer(renames)
        self._entries: dict[str, _Entry] = {}
        self._open_file: dict[Path, Any] = {}  # has at most one entry
        self._mapped_bytes = 0  # an upper bound on the bytes of the open file that reads touched
        for file in safetensors_files(folder):
            with _translate_errors(file), safe_open(file, framework="pt") as shard:
                for key in shard.keys():  # noqa: SIM118 (it is not iterable)
                    header = shard.get_slice(key)
                    entry = _Entry(file, key, tuple(header.get_shape()), header.get_dtype())
                    self._entries[_name_stacked(rename(key))] = entry
        if not self._entries:
            raise StartupError(f"the weights in {folder} hold no tensors")
        self._entries |= dict(_transposed_experts(self._entries))
        self._modules = {_module(name): _module(entry.key) for name, entry in self._entries.items()}

    @property
    def dtype(self) -> str:
        plain = (entry for entry in self._entries.values() if entry.dtype in FLOAT_DTYPES)
        largest = max(plain, key=lambda entry: math.prod(entry.shape), default=None)
        return _TORCH_DTYPES[largest.dtype] if largest else "float32"

    def header(self, name: str) -> TensorHeader | None:
        entry = self._find(name)
        return TensorHeader(entry.dtype, entry.shape) if entry else None

    def stored_name(self, module: str) -> str | None:
        return self._modules.get(module) or self._modules.get(_EXPERT_INDEX.sub("", module))

    def check(self, name: str, shape: Shape, dtypes: Sequence[str] = FLOAT_DTYPES) -> None:
        entry = self._find(name)
        if entry is None:
            raise StartupError(f"the checkpoint lacks the tensor {name}, of shape {list(shape)}")
        if entry.dtype not in dtypes:
            message = f"the tensor {entry.key} is {entry.dtype}, not {' or '.join(dtypes)}"
            if dtypes == FLOAT_DTYPES and name.endswith(".weight"):
                message += (
                    ": Baton reads quantized weights only of linear layers, and only with a "
                    "quantization_config that covers them"
                )
            raise StartupError(message)
        if entry.shape != shape:
            raise StartupError(
                f"the tensor {name} has shape {list(entry.shape)}, "
                f"but config.json implies {list(shape)}"
            )

    def read(self, name: str, shape: Shape, part: TensorSlice) -> Tensor:
        entry = self._find(name)
        assert entry, "the dry run has checked the tensor"
        with _translate_errors(entry.file):
            if entry.file not in self._open_file:
                self._open_file = {entry.file: safe_open(entry.file, framework="pt")}
                self._mapped_bytes = 0
            # This maps the tensor. Only the pages of the slice are read from the file.
            tensor: Tensor = self._open_file[entry.file].get_tensor(entry.key)[entry.expert]
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._open_file = {}
        return (
            tensor.T[_slices(part)].contiguous() if entry.is_transposed else tensor[_slices(part)]
        )

    def read_indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        values = self.read(name, shape, tuple(map(range, shape)))
        if values.min() < 0 or values.max() >= bound:
            raise StartupError(f"the tensor {name} has values outside 0 to {bound - 1}")
        return values.to(torch.int32, copy=True)

    def differs(self, name: str, original: str) -> bool:
        shape = self._entries[original].shape
        whole = tuple(map(range, shape))
        return not torch.equal(self.read(name, shape, whole), self.read(original, shape, whole))

    def read_optional(self, name: str) -> Tensor | None:
        if (entry := self._entries.get(name)) is None:
            return None
        self.check(name, entry.shape)
        with _translate_errors(entry.file), safe_open(entry.file, framework="pt") as shard:
            values: Tensor = shard.get_tensor(entry.key)
            return values.flatten().clone()

    def _find(self, name: str) -> _Entry | None:
        if name in self._entries or not (index := _EXPERT_INDEX.search(name)):
            return self._entries.get(name)
        stacked, expert = self._entries.get(_EXPERT_INDEX.sub("", name)), int(index[1])
        if stacked is None or stacked.shape in ((), (1,)):  # one scale may serve all experts
            return stacked
        one = replace(stacked, shape=stacked.shape[1:], expert=(expert,))
        return one if expert < stacked.shape[0] else None


@dataclass(frozen=True)
class RandomTensorSource:
    """Generates each tensor from its name and shape, so that all workers get the same model."""

    dtype: str = "bfloat16"
    _expert_values: dict[Shape, Tensor] = field(default_factory=dict, compare=False, repr=False)

    has_files = False

    def header(self, name: str) -> TensorHeader | None:
        return None

    def stored_name(self, module: str) -> str | None:
        return None

    def check(self, name: str, shape: Shape, dtypes: Sequence[str] = FLOAT_DTYPES) -> None:
        """Accepts every tensor, since any can be generated."""

    def read(self, name: str, shape: Shape, part: TensorSlice) -> Tensor:
        # Start from integers, because torch's random floats depend on the CPU's vector width.
        values = self.integers(name, shape, part).bfloat16()
        if len(shape) == 1 and name.endswith("weight"):
            return values / 1024 + 1
        return values.div_(64 * math.isqrt(shape[-1]))

    def integers(self, name: str, shape: Shape, part: TensorSlice) -> Tensor:
        """Returns a slice of a tensor of random int8 from -127 to 127. It must not be modified."""
        if ".experts." not in name:
            return _random_integers(name, shape)[_slices(part)]
        # Generating thousands of experts would take minutes, so each is a window of one buffer.
        if shape not in self._expert_values:
            twice = (2 * shape[0], *shape[1:])
            self._expert_values[shape] = _random_integers("experts", twice).flatten()
        size = math.prod(shape)
        start = xxhash.xxh32_intdigest(name.encode()) % size
        return self._expert_values[shape][start : start + size].view(shape)[_slices(part)]

    def read_indices(self, name: str, shape: Shape, bound: int) -> Tensor:
        first = torch.randint(bound, (*shape[:-1], 1), generator=_generator(name))
        return ((first + torch.arange(shape[-1])) % bound).int()

    def differs(self, name: str, original: str) -> bool:
        return False

    def read_optional(self, name: str) -> Tensor | None:
        return None


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))


def _random_integers(name: str, shape: Shape) -> Tensor:
    return torch.randint(-127, 128, shape, generator=_generator(name), dtype=torch.int8)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _name_stacked(name: str) -> str:
    """Names a tensor that stacks a layer's experts as a linear module's tensor would be named."""
    if not (match := _STACKED.fullmatch(name)):
        return name
    tensor = match[2] or "weight"
    return f"{match[1]}.weight_{tensor}" if tensor == "scale_inv" else f"{match[1]}.{tensor}"


def _transposed_experts(entries: dict[str, _Entry]) -> Iterator[tuple[str, _Entry]]:
    """Yields corrected entries for stacked experts that are stored as `[experts, in, out]`.

    Either matrix alone can be square, but the shapes of both together tell the two forms apart.
    """
    for name, gate_up in entries.items():
        if not name.endswith(".experts.gate_up_proj.weight") or len(gate_up.shape) != 3:
            continue
        experts, (count, hidden, width) = _module(_module(name)), gate_up.shape
        down = entries.get(f"{experts}.down_proj.weight")
        if not down or down.shape != (count, width // 2, hidden):
            continue
        tensors = "weight", "weight_scale", "weight_scale_inv"
        for key in (f"{experts}.{m}_proj.{t}" for m in ("gate_up", "down") for t in tensors):
            if (entry := entries.get(key)) and len(entry.shape) == 3:
                shape = count, entry.shape[2], entry.shape[1]
                yield key, replace(entry, shape=shape, is_transposed=True)


def _slices(part: TensorSlice) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in part)


def make_renamer(renames: Sequence[tuple[str, str]]) -> Callable[[str], str]:
    """Returns a function that maps a tensor's name in the file to the name that the model uses."""
    rules = [(re.compile(pattern), new) for pattern, new in (*_MULTIMODAL_RENAMES, *renames)]

    def rename(name: str) -> str:
        for pattern, new in rules:
            name = pattern.sub(new, name)
        return name

    return rename


def safetensors_files(folder: Path) -> list[Path]:
    """Returns a checkpoint's weight files, and raises a `StartupError` if any is missing."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise StartupError(
            f"{folder} has neither {single.name} nor {index.name}; Baton reads only safetensors"
        )
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise StartupError(
            f"{folder} lacks {len(missing)} of its {len(names)} shards: {', '.join(missing)}"
        )
    return [folder / name for name in names]


@contextmanager
def _translate_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{file} is corrupt or unreadable: {error}") from error
