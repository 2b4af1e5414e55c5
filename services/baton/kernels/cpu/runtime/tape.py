"""The tape on which a forward pass is recorded, and the memory that its operations point at."""

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast, get_args

import torch
from torch import Tensor

from baton.distributed.collectives import Collectives
from baton.kernels.cpu.abi import OpArgs, Struct, pack_array
from baton.kernels.cpu.isa import CompileTarget
from baton.kernels.cpu.ops.common.args import RmsNormArgs
from baton.kernels.cpu.runtime.inputs import BatchCount, BatchInputs
from baton.kernels.cpu.runtime.memory import Arena, round_up
from baton.kernels.interface import BatchLimits
from baton.kernels.params import NormParams

T = TypeVar("T")


class Tape:
    """The operations recorded so far. It allocates their memory and keeps it alive.

    The forward function runs once to record them, and each step replays them, as with a CUDA graph.

    Operations hold raw addresses. So each method here that returns an address also keeps a
    reference to the memory, for as long as the tape exists.
    """

    def __init__(
        self,
        target: CompileTarget,
        num_threads: int,
        limits: BatchLimits,
        collectives: Collectives | None,
    ) -> None:
        dispatcher = collectives.moe_dispatcher if collectives else None
        self.inputs = BatchInputs(limits, dispatcher.dp_size if dispatcher else 0)
        self.target = target
        self.num_threads = num_threads
        self.collectives = collectives
        self.operand_dtype: torch.dtype = getattr(torch, target.operand_dtype)
        self.ops: list[OpArgs] = []
        # A stage is a run of operations. Each entry has the index at which one ends, and the
        # collective that Python then runs.
        self.stage_ends: list[tuple[int, Callable[[], object]]] = []
        self.expert_stages: list[int] = []  # the stages between an MoE dispatch and its combine
        # Maps a workspace's address, as `workspaces` returned it, to thread 0's scratch tensors.
        self.workspace_tensors: dict[object, dict[str, Tensor]] = {}
        self._arena = Arena()
        self._free_buffers: dict[object, list[Tensor]] = defaultdict(list)
        self._row_counts: dict[int, BatchCount] = {}  # by the `id` of an activation
        self._shared: dict[Hashable, Any] = {}
        self._keep_alive: list[Tensor] = []

    def append(self, *ops: OpArgs) -> None:
        self.ops += ops

    def append_collective(self, collective: Callable[[], object]) -> None:
        """Ends the current stage. The program will call `collective` before the next operation."""
        self.stage_ends.append((len(self.ops), collective))

    def row_count(self, x: Tensor) -> BatchCount:
        """Returns the count that says how many of an activation's rows the current batch uses."""
        return self._row_counts[id(x)]

    def check_shape(self, x: Tensor, features: int, count: BatchCount | None = None) -> None:
        """Checks an activation's width and row count. By default it must have a row per token."""
        if x.shape[1] != features:
            raise ValueError(f"an operation on {features} features was given {x.shape[1]}")
        if self.row_count(x) is not (self.inputs.num_rows if count is None else count):
            raise ValueError("an operation mixes the logits rows with all rows of the batch")

    def activation(
        self, count: BatchCount, features: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Allocates `[count.capacity, features]`. Rows have uninitialized padding to whole panels.

        The buffer becomes free for later operations as soon as the returned tensor is garbage
        collected, so all layers share a few buffers. Hold the tensor until its last reader has been
        recorded. To refer to the memory for longer without blocking its reuse, hold `x.detach()`.
        """
        shape = (count.capacity, round_up(features or 1, self.target.panel_width))
        free = self._free_buffers[shape, dtype]
        buffer = free.pop() if free else self._arena.zeros(*shape, dtype=dtype)
        self._keep_alive.append(buffer)
        activation = buffer[:, :features]
        self._row_counts[id(activation)] = count
        weakref.finalize(activation, free.append, buffer)
        return activation

    def wrap(self, buffer: Tensor, count: BatchCount) -> Tensor:
        """Returns an activation in a buffer that the tape does not own, and that has no padding."""
        if buffer.dtype != torch.float32 or len(buffer) < count.capacity or buffer.stride(1) != 1:
            raise ValueError(f"expected a float32 buffer of at least {count.capacity} rows")
        self._keep_alive.append(activation := buffer.detach())
        self._row_counts[id(activation)] = count
        return activation

    def activation_like(self, x: Tensor) -> Tensor:
        return self.activation(self.row_count(x), x.shape[1])

    def address(self, tensor: Tensor) -> int:
        """Keeps a tensor alive, and returns its address."""
        self._keep_alive.append(tensor)
        return tensor.data_ptr()

    def struct_address(self, *structs: Struct) -> int:
        """Packs a struct or an array of structs, and returns its address."""
        return self.address(torch.from_numpy(pack_array(*structs)))

    def parameter(self, values: Tensor | None, *shape: int) -> int:
        """Returns the address of a float32 copy that is readable in whole vectors, or 0."""
        if values is None:
            return 0
        if values.shape != shape:
            raise ValueError(f"expected a parameter of shape {shape}, not {tuple(values.shape)}")
        return self.address(self._arena.zeros(*shape).copy_(values.detach()))

    def rms_norm_args(self, norm: NormParams | None, features: int) -> RmsNormArgs:
        if norm is None:
            return RmsNormArgs(weight=0, eps=0.0)
        return RmsNormArgs(weight=self.parameter(norm.weight, features), eps=norm.eps)

    def rope_table(self, table: Tensor, max_features: int) -> int:
        """Returns the address of a RoPE table, and limits contexts to the positions that it has."""
        num_positions, width = table.shape
        if width % 2 or width > max_features:
            raise ValueError(f"cannot rotate {width} of {max_features} features")
        if width:
            self.inputs.context_length = min(self.inputs.context_length, num_positions)
        return self.address(table.float().contiguous())

    def shared(self, key: Hashable, create: Callable[[], T]) -> T:
        """Returns the object that all layers share under `key`. The first call creates it."""
        if key not in self._shared:
            self._shared[key] = create()
        return cast(T, self._shared[key])

    def zeros(self, size: int) -> int:
        """Returns the address of `size` float32 zeros, which no kernel may write."""
        return self.shared(size, lambda: self.address(self._arena.zeros(size)))

    def workspaces(self, struct: Any, /, *, count: int = 0, **sizes: int) -> int:
        """Returns the address of `count` structs of scratch arrays, by default one per thread.

        `sizes` has the number of elements for each field, and the field's annotation gives their
        dtype. Layers that ask for the same sizes share the memory.
        """
        tags = {field.name: get_args(field.type)[1] for field in dataclasses.fields(struct)}
        aliases = {"stored": self.target.dtype, "operand": self.target.operand_dtype}
        dtypes = {name: getattr(torch, aliases.get(tag, tag)) for name, tag in tags.items()}

        def allocate() -> int:
            copies = [
                {name: self._arena.zeros(size, dtype=dtypes[name]) for name, size in sizes.items()}
                for _ in range(count or self.num_threads)
            ]
            structs = [struct(**{k: self.address(v) for k, v in each.items()}) for each in copies]
            address = self.struct_address(*structs)
            self.workspace_tensors[address] = copies[0]
            return address

        return self.shared((struct, count, *sizes.items()), allocate)
