"""Records a forward pass as a list of operations, and replays it in one native call."""

import ctypes
import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton.kernels.collectives import Collectives
from baton.kernels.cpu import records
from baton.kernels.cpu.inputs import Inputs
from baton.kernels.cpu.isa import Target
from baton.kernels.cpu.memory import Arena, round_up
from baton.kernels.cpu.pool import CpuPool
from baton.kernels.cpu.records import BLOCK, CHUNK, PIECE
from baton.kernels.cpu.team import Team
from baton.kernels.cpu.weights import Matrix
from baton.kernels.interface import Attention, Batch, KvPool, Limits, Norm, Step


class Program:
    """Under tensor parallelism it is several native calls, with a collective after each."""

    def __init__(self, team: Team, recorder: "Recorder", forward: Callable[[Step], Tensor]) -> None:
        self._team = team
        self._recorder = recorder
        self._result = forward(recorder)
        self._stages: list[tuple[Any, Callable[[], object]]] = []
        start = 0
        for end, collective in [*recorder.collectives, (len(recorder.ops), lambda: None)]:
            self._stages.append((records.assemble(recorder.ops[start:end]), collective))
            start = end

    def __call__(self, batch: Batch) -> Tensor:
        self._recorder.inputs.load(batch)
        for code, collective in self._stages:
            self._team.run(code)
            collective()
        return self._result[: self._recorder.rows(self._result)].contiguous()


class Recorder:
    """A `Step` that computes nothing. Activations are float32, with rows padded to whole panels."""

    def __init__(
        self, target: Target, threads: int, limits: Limits, ranks: Collectives | None
    ) -> None:
        self.inputs = Inputs(limits)
        self.ops: list[Any] = []
        self.collectives: list[tuple[int, Callable[[], object]]] = []  # after so many ops
        self._ranks = ranks
        self._target = target
        self._threads = threads
        self._operand: torch.dtype = getattr(torch, target.operand)
        self._capacity = {
            self.inputs.row_count: limits.rows,
            self.inputs.output_count: limits.spans,
        }
        self._arena = Arena()
        self._free: dict[object, list[Tensor]] = defaultdict(list)
        self._counts: dict[int, int] = {}
        self._workspaces: dict[tuple[int, int], int] = {}
        self._last_linear: int | None = None
        self._kept: list[object] = []  # whatever an operation holds the address of

    def count(self, x: Tensor) -> int:
        """The address of the number of rows that `x` has in a batch."""
        return self._counts[x.data_ptr()]

    def rows(self, x: Tensor) -> int:
        """That number, in the batch that was last loaded."""
        return ctypes.c_int64.from_address(self.count(x)).value

    def embed(self, table: Matrix, *, first: int | None = None) -> Tensor:
        inputs = self.inputs
        if first is None:
            inputs.vocabulary = min(inputs.vocabulary, table.outputs)
        out = self._activation(inputs.row_count, table.inputs)
        tokens = inputs.row_count, inputs.tokens.ctypes.data, first or 0, table.outputs
        self.ops.append(records.Embed(*tokens, self._address(table.data), table.depth, *_rows(out)))
        return out

    def linear(
        self, x: Tensor, weight: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows = self.count(x)
        out = self._activation(rows, weight.outputs) if residual is None else residual
        if (x.shape[1], out.shape[1], self.count(out)) != (weight.inputs, weight.outputs, rows):
            raise ValueError(f"a {weight.outputs} x {weight.inputs} matrix does not fit its rows")
        # One more panel of padding keeps a tile's rows out of each other's cache sets.
        operands = self._activation(rows, weight.depth + self._target.panel, self._operand)
        self.ops.append(
            records.Prepare(rows, *_rows(x), weight.inputs, *self._norm(norm), *_rows(operands))
        )
        data = self._address(weight.data)
        if self._last_linear is not None:
            self.ops[self._last_linear] = dataclasses.replace(
                self.ops[self._last_linear],
                next_weight=data,
                next_panels=weight.panels,
                next_depth=weight.depth,
            )
        self._last_linear = len(self.ops)
        self.ops.append(
            records.Linear(
                rows,
                *_rows(operands),
                weight=data,
                panels=weight.panels,
                depth=weight.depth,
                bias=0 if weight.bias is None else self._address(weight.bias),
                gated=weight.gated,
                accumulate=residual is not None,
                out=out.data_ptr(),
                out_stride=out.stride(0),
            )
        )
        return out

    def swiglu(self, x: Tensor, weight: Matrix, *, norm: Norm | None = None) -> Tensor:
        return self.linear(x, weight, norm=norm)

    def logits(self, x: Tensor, weight: Matrix, *, norm: Norm) -> Tensor:
        return self.linear(x, weight, norm=norm)

    def attention(self, qkv: Tensor, layer: Attention, pool: KvPool) -> Tensor:
        assert isinstance(pool, CpuPool)
        inputs, group = self.inputs, pool.group
        if (
            (layer.kv_heads, layer.head_dim) != (group.heads, group.width)
            or not 0 <= layer.layer < group.layers
            or qkv.shape[1] != (layer.heads + 2 * layer.kv_heads) * layer.head_dim
            or self.count(qkv) != inputs.row_count
        ):
            raise ValueError(f"attention layer {layer.layer} does not fit its pool or its input")
        inputs.context_length = min(inputs.context_length, len(layer.rope))
        out = self._activation(inputs.row_count, layer.heads * layer.head_dim)
        fields = (
            inputs.piece_count,
            inputs.pieces.ctypes.data,
            inputs.page_table(layer.group, pool),
            pool.address,
            self._workspace(PIECE * layer.heads // layer.kv_heads, pool.padded_width),
            layer.layer,
            layer.heads,
            layer.kv_heads,
            layer.scale,
            self._address(layer.rope.float().contiguous()),
            *self._norm(layer.q_norm),
            *self._norm(layer.k_norm),
            *_rows(qkv),
            *_rows(out),
        )
        self.ops += [records.WriteKv(*fields), records.Attend(*fields)]
        return out

    def output_rows(self, x: Tensor) -> Tensor:
        rows, chosen = self.inputs.output_count, self.inputs.output_rows.ctypes.data
        out = self._activation(rows, x.shape[1])
        self.ops.append(records.Select(rows, chosen, x.data_ptr(), *_rows(out)))
        return out

    def all_reduce(self, x: Tensor) -> Tensor:
        assert self._ranks
        return self._collective(self._ranks.all_reduce, x, x)

    def all_gather(self, x: Tensor, features: int) -> Tensor:
        assert self._ranks
        join = partial(self._ranks.all_gather, features=features)
        return self._collective(join, x, self._activation(self.count(x), features))

    def _collective(self, combine: Callable[[Tensor], Tensor], x: Tensor, out: Tensor) -> Tensor:
        source, target = x.detach(), out.detach()  # views that do not keep a buffer from reuse
        count = ctypes.c_int64.from_address(self.count(x))
        self.collectives.append(
            (len(self.ops), lambda: target[: count.value].copy_(combine(source[: count.value])))
        )
        return out

    def _activation(self, count: int, features: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A buffer that is reused once the model drops it, so all layers share a few."""
        shape = (self._capacity[count], round_up(features, self._target.panel))
        free = self._free[shape, dtype]
        buffer = free.pop() if free else self._arena.zeros(*shape, dtype=dtype)
        self._counts[self._address(buffer)] = count
        activation = buffer[:, :features]
        weakref.finalize(activation, free.append, buffer)
        return activation

    def _address(self, tensor: Tensor) -> int:
        self._kept.append(tensor)
        return tensor.data_ptr()

    def _norm(self, norm: Norm | None) -> tuple[int, float]:
        if norm is None:
            return 0, 0.0
        gain = self._arena.zeros(round_up(len(norm.weight), self._target.panel))
        gain[: len(norm.weight)] = norm.weight.detach()
        return self._address(gain), norm.eps

    def _workspace(self, queries: int, width: int) -> int:
        def array(size: int, dtype: torch.dtype = torch.float32) -> int:
            return self._address(self._arena.zeros(size, dtype=dtype))

        if (queries, width) not in self._workspaces:
            tile = self._target.isa.tile_rows * CHUNK
            workspaces = [
                records.Workspace(
                    rotated=array(width),
                    queries=array(queries * width, self._operand),
                    sums=array(queries * width),
                    peaks=array(queries),
                    totals=array(queries),
                    scores=array(tile),
                    weights=array(tile, self._operand),
                    blocks=array(CHUNK // BLOCK + 1, torch.int64),
                    upcoming=array(CHUNK // BLOCK, torch.int64),
                    staged=array(2 * CHUNK * width, getattr(torch, self._target.dtype)),
                )
                for _ in range(self._threads)
            ]
            words = torch.from_numpy(records.encode(*workspaces))
            self._workspaces[queries, width] = self._address(words)
        return self._workspaces[queries, width]


def _rows(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.stride(0)
