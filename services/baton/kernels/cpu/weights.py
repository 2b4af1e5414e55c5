"""Packs matrices in the order in which a register tile reads them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.cpu.isa import Target
from baton.kernels.cpu.memory import Arena, round_up
from baton.kernels.fp8 import Weight, widened


@dataclass(frozen=True)
class Matrix:
    """A panel is two vectors of outputs or, if gated, a vector of gates and one of ups."""

    data: Tensor  # [panels, depth / pair, 2, lanes, pair], padded with zeros
    bias: Tensor | None  # [panels, 2, lanes] float32
    outputs: int
    inputs: int
    depth: int
    gated: bool

    @property
    def panels(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class Heads:
    matrix: Matrix  # the heads' one below the other, each padded to whole panels
    count: int
    outputs: int  # of each


Expert = tuple[Matrix, Matrix]  # its gate and up, and its down


def pack_heads(target: Target, arena: Arena, weight: Tensor) -> Heads:
    count, outputs, _ = weight.shape
    stacked = pad(weight, (0, 0, 0, -outputs % target.panel)).flatten(0, 1)
    return Heads(pack(target, arena, (stacked,), None), count, outputs)


def pack_experts(
    target: Target, arena: Arena, experts: Iterable[tuple[Weight, Weight, Weight]]
) -> list[Expert]:
    return [
        (pack(target, arena, (gate, up), None), pack(target, arena, (down,), None))
        for gate, up, down in experts
    ]


def pack(
    target: Target, arena: Arena, weights: tuple[Weight, ...], biases: tuple[Tensor, ...] | None
) -> Matrix:
    """Packs one `[outputs, inputs]` matrix, or a gate and an up."""
    outputs, inputs = weights[0].shape
    lanes, pair, dtype = target.isa.lanes, target.pair, getattr(torch, target.dtype)
    vectors = 2 // len(weights)  # of each matrix in a panel
    padded, depth = round_up(outputs, vectors * lanes), round_up(inputs, lanes)
    panels = padded // (vectors * lanes)

    data = arena.zeros(panels, depth // pair, 2, lanes, pair, dtype=dtype)
    for weight, part in zip(weights, data.chunk(len(weights), dim=2), strict=True):
        source = widened(weight).detach().to(dtype).contiguous()
        if (padded, depth) != (outputs, inputs):
            source = pad(source, (0, depth - inputs, 0, padded - outputs))
        source = source.view(panels, vectors, lanes, depth // pair, pair).permute(0, 3, 1, 2, 4)
        if pair == 2 and source.storage_offset() % 2 == 0:  # whole pairs copy much faster
            source, part = source.view(torch.int32), part.view(torch.int32)
        part.copy_(source)

    bias = None
    if biases:
        halves = [pad(b.detach().float(), (0, padded - outputs)) for b in biases]
        bias = torch.cat([half.view(panels, vectors, lanes) for half in halves], dim=1)
    return Matrix(data, bias, outputs, inputs, depth, gated=len(weights) == 2)
