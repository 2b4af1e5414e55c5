"""Packs weight matrices into panels, in the order in which a register tile reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.cpu.isa import CompileTarget
from baton.kernels.cpu.ops.common.args import (
    BLOCK_HEADER_BYTES,
    INT_ELEMENTS,
    SCALE_DTYPES,
    IntFormat,
)
from baton.kernels.cpu.runtime.memory import Arena, round_up
from baton.kernels.quantized import QuantizedWeight, Weight
from baton_common.errors import StartupError

_MIN_GROUP_SIZE = 16  # the widest vector
_CHUNK_BYTES = 8 << 20  # of codes that are rearranged at a time, which bounds the temporaries


@dataclass(frozen=True)
class PackedMatrix:
    """A weight matrix that is cut into panels, each of which a matmul task reads in sequence.

    A panel holds `2 * lanes` output features, so it is two SIMD vectors wide. In a gated matrix,
    one of those is from the gate projection, and the other has the same features of the up
    projection.

    An FP8 panel is a run of bytes. For each block of inputs, it has a float32 scale for each output
    feature, followed by the codes. Each block is padded with zeros to whole vectors of inputs.
    `IntFormat` describes the panels of the other quantized formats.
    """

    # [panels, depth / k_pack, 2, lanes, k_pack], zero-padded; if quantized, [panels, bytes].
    data: Tensor
    bias: Tensor | None  # [panels, 2, lanes] float32
    out_features: int
    in_features: int
    depth: int  # `in_features`, rounded up to whole vectors
    is_gated: bool
    num_fp8_blocks: int = 0  # 0 unless the matrix is FP8
    fp8_block_size: int = 0
    fp8_offset: int = 0  # the `column_offset` of the `QuantizedWeight`
    int_format: IntFormat | None = None  # None unless the matrix is int8, int4 or FP4

    @property
    def num_panels(self) -> int:
        return len(self.data)

    @property
    def format(self) -> tuple[object, ...]:
        """What must be equal for one operation to read several matrices of the same shape."""
        return self.num_fp8_blocks, self.fp8_block_size, self.fp8_offset, self.int_format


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
    shape = out_features, in_features, depth, len(weights) == 2
    if not isinstance(first := weights[0], QuantizedWeight):
        data = _pack_panels(target, arena, cast(Sequence[Tensor], weights), padded_out, depth)
        return PackedMatrix(data, bias, *shape)
    quantized, group_size = cast(Sequence[QuantizedWeight], weights), first.layout.group_size or 0
    if group_size % _MIN_GROUP_SIZE:
        raise StartupError(
            f"The CPU kernels need a group size that is a multiple of {_MIN_GROUP_SIZE}, but these "
            f"weights have {group_size}. Use a checkpoint with other groups."
        )
    if first.element == "fp8":
        data = _pack_fp8_panels(target, arena, quantized)
        num_blocks = first.scales.shape[1]
        return PackedMatrix(data, bias, *shape, num_blocks, group_size, first.column_offset)
    layout = _int_format(target, first)
    data = _pack_int_panels(target, arena, quantized, layout)
    return PackedMatrix(data, bias, *shape, int_format=layout)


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
    target: CompileTarget, arena: Arena, weights: Sequence[QuantizedWeight]
) -> Tensor:
    in_features, offset = weights[0].shape[1], weights[0].column_offset
    lanes, has_bf16_dot = target.isa.lanes, target.operand_dtype != "float32"
    codes = _by_panel(target, [weight.codes for weight in weights])
    scales = _by_panel(
        target, [w.scales_for_block_rows(1).float() * _row_scales(w) for w in weights]
    )
    if not has_bf16_dot:  # the kernel then reads a code as a float16, which is 256 times too small
        scales *= 256
    block_starts = [block * weights[0].group_size - offset for block in range(1, scales.shape[2])]
    parts = []
    for block, (start, stop) in enumerate(pairwise([0, *block_starts, in_features])):
        pairs = pad(codes[:, :, start:stop], (start % lanes, -stop % lanes)).view(torch.int16).mT
        if has_bf16_dot:  # the kernel takes its two vectors from the two halves of every 16 bytes
            pairs = torch.unflatten(pairs, 2, (2, 4, 4)).transpose(2, 3)
        parts += [scales[:, :, block], pairs]
    flat = [part.contiguous().flatten(1).view(torch.uint8) for part in parts]
    data = arena.zeros(len(codes), sum(part.shape[1] for part in flat), dtype=torch.uint8)
    return torch.cat(flat, dim=1, out=data)


def _int_format(target: CompileTarget, weight: QuantizedWeight) -> IntFormat:
    in_features, scale_dtype = weight.shape[1], weight.scales.dtype
    has_zeros = weight.zeros is not None
    group_size = weight.layout.group_size or round_up(in_features, 32)
    block_size = math.gcd(group_size, 32)
    skipped_blocks, padding = divmod(weight.column_offset, block_size)
    operand_bytes = weight.bits // 4 if target.has_int_dot else 4
    return IntFormat(
        element=INT_ELEMENTS.index(weight.element),
        scale_dtype=SCALE_DTYPES.index(str(scale_dtype).removeprefix("torch.")),
        has_zeros=has_zeros,
        group_header_bytes=(scale_dtype.itemsize + has_zeros) * target.panel_width,
        group_blocks=group_size // block_size,
        skipped_blocks=skipped_blocks,
        padding=padding,
        num_blocks=round_up(padding + in_features, block_size) // block_size,
        block_size=block_size,
        block_bytes=BLOCK_HEADER_BYTES + block_size * operand_bytes,
    )


def _pack_int_panels(
    target: CompileTarget, arena: Arena, weights: Sequence[QuantizedWeight], layout: IntFormat
) -> Tensor:
    first, width, header_bytes = weights[0], target.panel_width, layout.group_header_bytes
    (num_rows, row_bytes), num_groups = first.codes.shape, first.scales.shape[1]
    rows_each, block_bytes = width // len(weights), layout.block_size * first.bits // 8
    panel_bytes = (4 + layout.num_blocks * block_bytes) * width + num_groups * header_bytes
    data = arena.zeros(-(-num_rows // rows_each), panel_bytes, dtype=torch.uint8)
    # The codes are padded to whole groups here. The blocks that this rank lacks are then left out.
    before = first.column_offset * first.bits // 8
    after = num_groups * layout.group_blocks * block_bytes - before - row_bytes
    codes_start = header_bytes + layout.skipped_blocks * block_bytes * width
    codes_end = codes_start + panel_bytes - 4 * width - header_bytes
    chunk_panels = max(1, _CHUNK_BYTES // panel_bytes)
    for index, out in enumerate(torch.split(data, chunk_panels)):
        start = index * chunk_panels * rows_each
        parts = [w.slice_rows(start, min(start + len(out) * rows_each, num_rows)) for w in weights]
        headers = [_by_panel(target, [_as_integers(part.scales) for part in parts]).mT]
        if zeros := [part.zeros for part in parts if part.zeros is not None]:
            headers.append(_by_panel(target, zeros).mT)
        codes = _by_panel(target, [pad(part.codes, (before, after)) for part in parts])
        steps = codes.view(torch.int32).mT.reshape(len(out), num_groups, -1)
        groups = torch.cat([_as_bytes(each) for each in (*headers, steps)], dim=2).flatten(1)
        row_scales = _by_panel(target, [_row_scales(part) for part in parts]).flatten(1)
        if first.element == "fp4":  # the kernel doubles each value
            row_scales /= 2
        pieces = _as_bytes(row_scales), groups[:, :header_bytes], groups[:, codes_start:codes_end]
        torch.cat(pieces, dim=1, out=out)
    return data


def _by_panel(target: CompileTarget, matrices: Sequence[Tensor]) -> Tensor:
    """Arranges one matrix, or a gate and an up, as `[panels, panel_width, columns]`."""
    rows_each = target.panel_width // len(matrices)
    padded = [pad(each, (0, 0, 0, -len(each) % rows_each)) for each in matrices]
    return torch.cat([torch.unflatten(each, 0, (-1, rows_each)) for each in padded], dim=1)


def _row_scales(weight: QuantizedWeight) -> Tensor:
    return torch.ones(len(weight), 1) if weight.row_scales is None else weight.row_scales[:, None]


def _as_integers(scales: Tensor) -> Tensor:
    """Views 8-bit floats as bytes, because torch can pad only the latter."""
    return scales.view(torch.uint8) if scales.dtype.itemsize == 1 else scales


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)
