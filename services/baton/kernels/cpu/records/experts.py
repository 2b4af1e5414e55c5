"""The operations of a mixture of experts. An assignment is one row's choice of one expert."""

from dataclasses import dataclass

from baton.kernels.cpu.records import Floats, Ints, Operands, Words

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")  # a record has the index


@dataclass(frozen=True)
class Assignments:
    chosen: Ints  # [rows, top_k]: experts, or -1 for one that another rank holds
    weights: Floats  # [rows, top_k]
    ends: Ints  # [experts]: scratch for sorting
    # The rest is sorted by expert, and then by row.
    order: Ints  # indexes of `chosen`
    block_count: Ints
    block_experts: Ints  # a block is some of one expert's assignments
    block_starts: Ints  # [blocks + 1]
    inner: Operands  # [assignments, `Experts.inner_stride`]


@dataclass(frozen=True)
class Scratch:
    """One thread's."""

    scores: Floats  # [experts]
    merits: Floats  # [experts]
    group_merits: Floats  # [groups]
    offsets: Words  # [tile_rows]: where a tile's rows are
    sums: Floats  # [tile_rows, panel]


@dataclass(frozen=True)
class Mixture:
    """The fields that each begins with."""

    rows: Words
    experts: int
    top_k: int
    assignments: Words
    scratch: Words


@dataclass(frozen=True)
class Route(Mixture):
    logits: Floats
    logits_stride: int
    scoring: int
    normalise: int
    scale: float
    bias: Floats
    groups: int
    top_groups: int
    table: Ints
    tokens: Ints


@dataclass(frozen=True)
class Sort(Mixture):
    block_rows: int


@dataclass(frozen=True)
class Experts(Mixture):
    weights: Words  # [experts]: addresses
    panels: int
    depth: int
    # As a `NarrowLinear` has them. There are no blocks unless the weights are FP8.
    panel_bytes: int
    blocks: int
    offset: int
    widened: Words
    inner_stride: int


@dataclass(frozen=True)
class Up(Experts):
    x: Operands
    x_stride: int
    activation: int
    limit: float


@dataclass(frozen=True)
class Down(Experts):
    task_panels: int
    accumulate: int  # whether to add to what `out` holds
    out: Floats
    out_stride: int
