"""The product with a matrix of FP8 weights."""

from dataclasses import dataclass

from baton.kernels.cpu.records import Bytes, Floats, Operands, Words


@dataclass(frozen=True)
class Widened:
    """One thread's."""

    panel: Bytes


@dataclass(frozen=True)
class NarrowLinear:
    """Like a `Linear`."""

    rows: Words
    x: Operands
    x_stride: int
    weight: Bytes
    panels: int
    depth: int
    bias: Floats
    gated: int
    accumulate: int
    out: Floats
    out_stride: int
    # As `weights.Matrix` has them.
    panel_bytes: int
    blocks: int
    offset: int
    widened: Words  # [threads]: addresses
