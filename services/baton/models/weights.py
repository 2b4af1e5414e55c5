"""Hands a model its weights. A model is built twice: to survey what it needs, then to load it."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
import xxhash
from torch import Tensor

from baton.kernels.interface import Backend, Norm, Packed
from baton.models.config import ModelConfig
from baton.models.tensors import Shape, Tensors


class Weights(Protocol):
    """Names are those of a checkpoint's modules, without `.weight` or `.bias`."""

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Packed:
        """One matrix from those of `outputs`, each with so many rows, stacked in that order."""

    def gated(self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool) -> Packed: ...

    def norm(self, name: str, size: int) -> Norm: ...

    def rope(self) -> Tensor:
        """The one table that all layers share."""

    def differs(self, name: str, original: str) -> bool:
        """Whether the checkpoint has a matrix `name` that is not a copy of `original`."""


class Survey:
    """Checks and counts the tensors, and hands out placeholders."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self.parameters = 0

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> None:
        for name, rows in outputs.items():
            self._count(f"{name}.weight", (rows, inputs))
            if bias:
                self._count(f"{name}.bias", (rows,))

    def gated(self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool) -> None:
        self.linear({gate: outputs, up: outputs}, inputs, bias=bias)

    def norm(self, name: str, size: int) -> Norm:
        self._count(f"{name}.weight", (size,))
        return Norm(torch.empty(0), 0)

    def rope(self) -> Tensor:
        return torch.empty(0)

    def differs(self, name: str, original: str) -> bool:
        return self._tensors.differs(f"{name}.weight", f"{original}.weight")

    def _count(self, name: str, shape: Shape) -> None:
        self._tensors.check(name, shape)
        self.parameters += math.prod(shape)


class Loader:
    """Reads the tensors one at a time, hashes them, and gives them to the backend."""

    def __init__(
        self,
        tensors: Tensors,
        config: ModelConfig,
        backend: Backend,
        context_length: int,
        advance: Callable[[int], None],
    ) -> None:
        self._tensors = tensors
        self._backend = backend
        self._advance = advance  # told each tensor's number of parameters
        self._eps = config.rms_norm_eps
        self._rope = config.rope_parameters.table(context_length, config.head_dim).to(
            backend.device
        )
        self._hash = xxhash.xxh3_128(config.model_dump_json().encode())

    @property
    def weights_id(self) -> str:
        """Of the config and all that has been read, however it was split into files."""
        return self._hash.hexdigest()

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Packed:
        weight = self._stack("weight", outputs, inputs)
        return self._backend.pack(weight, self._stack("bias", outputs) if bias else None)

    def gated(self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool) -> Packed:
        weights = [self._read(f"{name}.weight", (outputs, inputs)) for name in (gate, up)]
        biases = None
        if bias:
            biases = self._read(f"{gate}.bias", (outputs,)), self._read(f"{up}.bias", (outputs,))
        return self._backend.pack_gated(weights[0], weights[1], biases)

    def norm(self, name: str, size: int) -> Norm:
        weight = self._read(f"{name}.weight", (size,))
        return Norm(weight.to(self._backend.device, torch.float32, copy=True), self._eps)

    def rope(self) -> Tensor:
        return self._rope

    def differs(self, name: str, original: str) -> bool:
        return self._tensors.differs(f"{name}.weight", f"{original}.weight")

    def _stack(self, kind: str, outputs: Mapping[str, int], *inputs: int) -> Tensor:
        parts = [self._read(f"{name}.{kind}", (rows, *inputs)) for name, rows in outputs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _read(self, name: str, shape: Shape) -> Tensor:
        tensor = self._tensors.read(name, shape)
        self._hash.update(f"{name} {tensor.dtype}".encode())
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        self._advance(tensor.numel())
        return tensor
