"""`FusedProjection`, which runs several projections of one input as a single matmul."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch import Tensor

from baton.kernels.interface import Ops, PackedWeight
from baton.kernels.params import NormParams


@dataclass(frozen=True)
class MixedPrecisionWeight:
    """Stacked projections in different formats, packed as one matrix for each format."""

    matrices: Sequence[PackedWeight]
    # For each projection in stacking order: its index in `matrices`, and its number of rows.
    segments: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class FusedProjection:
    """Normalizes its input, applies stacked projections, and splits the result by `widths`."""

    norm: NormParams | None
    weight: PackedWeight | MixedPrecisionWeight
    widths: Sequence[int]

    def __call__(self, ops: Ops, x: Tensor) -> Sequence[Tensor]:
        if isinstance(self.weight, MixedPrecisionWeight):
            x = ops.rms_norm(x, self.norm) if self.norm else x
            return _apply_mixed(ops, x, self.weight, self.widths)
        return _split(ops, ops.linear(x, self.weight, norm=self.norm), self.widths)


def _apply_mixed(
    ops: Ops, x: Tensor, weight: MixedPrecisionWeight, widths: Sequence[int]
) -> list[Tensor]:
    """Runs one matmul for each format, and reassembles the outputs in stacking order.

    The results are split wherever a projection or an output ends. An output that spans several
    projections is concatenated from its pieces.
    """
    ends = list(accumulate(widths))
    segments = list(zip(accumulate(n for _, n in weight.segments), weight.segments, strict=True))
    matrix_of = {
        range(start, stop): next(index for end, (index, _) in segments if stop <= end)
        for start, stop in pairwise(sorted({0, *ends, *(end for end, _ in segments)}))
    }
    pieces: dict[range, Tensor] = {}
    for index, matrix in enumerate(weight.matrices):
        ranges = [piece for piece in matrix_of if matrix_of[piece] == index]
        results = _split(ops, ops.linear(x, matrix), list(map(len, ranges)))
        pieces |= zip(ranges, results, strict=True)
    outputs = [
        [pieces[piece] for piece in matrix_of if start <= piece.start < stop]
        for start, stop in pairwise([0, *ends])
    ]
    return [ops.concat(parts) if len(parts) > 1 else parts[0] for parts in outputs]


def _split(ops: Ops, y: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return ops.split(y, widths) if len(widths) > 1 else [y]
