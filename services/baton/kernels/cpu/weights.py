"""Packs weight matrices into panels, in the order in which a register tile reads them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.constants import FP8_BLOCK_SIZE
from baton.kernels.cpu.isa import CompileTarget
from baton.kernels.cpu.runtime.memory import Arena, round_up
from baton.kernels.quantized import QuantizedWeight, Weight


@dataclass(frozen=True)
class PackedMatrix:
    """A weight matrix that is cut into panels, each of which a matmul task reads in sequence.

    A panel holds `2 * lanes` output features, so it is two SIMD vectors wide. In a gated matrix,
    one of those is from the gate projection, and the other has the same features of the up
    projection.

    An FP8 panel is a run of bytes. For each block of inputs, it has a float32 scale for each output
    feature, followed by the codes. Each block is padded with zeros to whole vectors of inputs.
    """

    # [panels, depth / k_pack, 2, lanes, k_pack], zero-padded; for FP8, [panels, bytes].
    data: Tensor
    bias: Tensor | None  # [panels, 2, lanes] float32
    out_features: int
    in_features: int
    depth: int  # `in_features`, rounded up to whole vectors
    is_gated: bool
    num_fp8_blocks: int = 0  # 0 unless the matrix is FP8
    fp8_offset: int = 0  # the `column_offset` of the `QuantizedWeight`

    @property
    def num_panels(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class PackedHeads:
    """One matrix for each head, stacked into a single packed matrix."""

    matrix: PackedMatrix  # each head's output features are padded to whole panels
    num_heads: int
    out_features: int  # of one head, without the padding


PackedExpert = tuple[PackedMatrix, PackedMatrix]  # the gate and up matrix, and the down matrix


def pack_matrix(
    target: CompileTarget, arena: Arena, weights: Sequence[Weight], biases: Sequence[Tensor] | None
) -> PackedMatrix:
    """Packs one `[out_features, in_features]` matrix, or a gate and an up matrix together."""
    out_features, in_features = weights[0].shape
    lanes, num_vectors = target.isa.lanes, 2 // len(weights)  # of each matrix in one panel
    padded_out, depth = round_up(out_features, num_vectors * lanes), round_up(in_features, lanes)
    bias = None
    if biases:
        padded = [pad(each.detach().float(), (0, padded_out - out_features)) for each in biases]
        bias = torch.cat([each.view(-1, num_vectors, lanes) for each in padded], dim=1)
    if isinstance(first := weights[0], QuantizedWeight):
        data = _pack_fp8_panels(target, arena, cast(Sequence[QuantizedWeight], weights), padded_out)
        fp8 = {"num_fp8_blocks": first.scales.shape[1], "fp8_offset": first.column_offset}
    else:
        data = _pack_panels(target, arena, cast(Sequence[Tensor], weights), padded_out, depth)
        fp8 = {}
    return PackedMatrix(data, bias, out_features, in_features, depth, len(weights) == 2, **fp8)


def _pack_panels(
    target: CompileTarget, arena: Arena, weights: Sequence[Tensor], padded_out: int, depth: int
) -> Tensor:
    (out_features, in_features), num_vectors = weights[0].shape, 2 // len(weights)
    lanes, k_pack, dtype = target.isa.lanes, target.k_pack, getattr(torch, target.dtype)
    data = arena.zeros(
        padded_out // (num_vectors * lanes), depth // k_pack, 2, lanes, k_pack, dtype=dtype
    )
    for weight, part in zip(weights, data.chunk(len(weights), dim=2), strict=True):
        source = weight.detach().to(dtype).contiguous()
        if (padded_out, depth) != (out_features, in_features):
            source = pad(source, (0, depth - in_features, 0, padded_out - out_features))
        source = source.view(len(data), num_vectors, lanes, depth // k_pack, k_pack)
        source = source.permute(0, 3, 1, 2, 4)
        if k_pack == 2 and source.storage_offset() % 2 == 0:  # whole pairs copy much faster
            source, part = source.view(torch.int32), part.view(torch.int32)
        part.copy_(source)
    return data


def _pack_fp8_panels(
    target: CompileTarget, arena: Arena, weights: Sequence[QuantizedWeight], padded_out: int
) -> Tensor:
    (out_features, in_features), offset = weights[0].shape, weights[0].column_offset
    lanes, has_bf16_dot = target.isa.lanes, target.operand_dtype != "float32"

    def by_panel(matrices: Iterable[Tensor]) -> Tensor:
        """Arranges one matrix, or a gate and an up, as `[panels, panel_width, columns]`."""
        padded = [pad(each, (0, 0, 0, padded_out - out_features)) for each in matrices]
        rows_each = target.panel_width // len(padded)
        return torch.cat([torch.unflatten(each, 0, (-1, rows_each)) for each in padded], dim=1)

    codes = by_panel(weight.codes for weight in weights)
    scales = by_panel(weight.scales_for_block_rows(1) for weight in weights)
    if not has_bf16_dot:  # the kernel then reads a code as a float16, which is 256 times too small
        scales *= 256
    block_starts = [block * FP8_BLOCK_SIZE - offset for block in range(1, scales.shape[2])]
    parts = []
    for block, (start, stop) in enumerate(pairwise([0, *block_starts, in_features])):
        pairs = pad(codes[:, :, start:stop], (start % lanes, -stop % lanes)).view(torch.int16).mT
        if has_bf16_dot:  # the kernel takes its two vectors from the two halves of every 16 bytes
            pairs = torch.unflatten(pairs, 2, (2, 4, 4)).transpose(2, 3)
        parts += [scales[:, :, block], pairs]
    flat = [part.contiguous().flatten(1).view(torch.uint8) for part in parts]
    data = arena.zeros(len(codes), sum(part.shape[1] for part in flat), dtype=torch.uint8)
    return torch.cat(flat, dim=1, out=data)
