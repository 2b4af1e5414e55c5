"""The arguments of the four operations of a mixture of experts.

An *assignment* is one row's choice of one expert. Its index is `row * top_k + choice`.
"""

from baton.kernels.cpu import abi
from baton.kernels.cpu.abi import F32Ptr, F32Rows, I32Ptr, I64Ptr, Struct, StructArray, StructPtr
from baton.kernels.cpu.ops.common.args import BatchOpArgs, GluParamsArgs, PanelFormat

SCORING_FUNCS = ("softmax", "sigmoid", "sqrtsoftplus")  # `RouteArgs` holds an index into this


class MoEBuffers(Struct):
    """The results that the four operations pass on to each other."""

    topk_ids: I32Ptr  # [rows, top_k]: -1 stands for an expert of another rank
    topk_weights: F32Ptr  # [rows, top_k]
    cursors: I32Ptr  # [experts]: scratch memory for the sort
    sorted_ids: I32Ptr  # the assignments' indexes, sorted by expert and then by row
    # A block is a run of `sorted_ids` that have the same expert.
    num_blocks: I32Ptr
    block_experts: I32Ptr  # [blocks]
    block_starts: I32Ptr  # [blocks + 1]
    hidden: abi.OperandPtr  # [assignments, hidden_stride]: the activations, in sorted order


class MoEWorkspace(Struct):
    """One thread's scratch memory for a mixture of experts."""

    scores: F32Ptr  # [experts]
    biased_scores: F32Ptr  # [experts]: the scores by which experts are chosen
    group_scores: F32Ptr  # [expert groups]
    row_offsets: I64Ptr  # [tile_rows]: where each of a tile's input rows starts
    tile: F32Ptr  # [tile_rows, panel_width]: a tile's results


class MoEArgs(BatchOpArgs):
    """The fields that all four operations have."""

    unit = "moe"
    num_experts: int
    top_k: int
    buffers: StructPtr[MoEBuffers]
    workspaces: StructArray[MoEWorkspace]


class RouteArgs(MoEArgs):
    """Chooses each row's experts and their weights, as `MoERouting` describes."""

    logits: F32Rows
    scoring_func: int
    renormalize: int
    scale: float
    correction_bias: F32Ptr  # may be null
    expert_scales: F32Ptr  # may be null
    num_expert_groups: int
    topk_groups: int
    token_to_experts: I32Ptr  # [vocabulary, top_k] if the token chooses the experts, or else null
    input_ids: I32Ptr


class SortAssignmentsArgs(MoEArgs):
    """Sorts the assignments by expert, and divides each expert's evenly into blocks."""

    max_block_rows: int


class GroupedMatmulArgs(MoEArgs):
    """The fields that both grouped matmuls have."""

    weights: I64Ptr  # [experts]: the address of each expert's packed matrix
    biases: I64Ptr  # [experts]: the address of each expert's packed bias; null if there are none
    num_panels: int
    depth: int
    format: PanelFormat
    x: abi.OperandRows  # with an `IntFormat`, these are blocks, and the stride is in bytes


class GateUpArgs(GroupedMatmulArgs):
    """Computes `glu(x @ gate.T, x @ up.T)` for each assignment, into `MoEBuffers.hidden`."""

    hidden_stride: int
    glu: GluParamsArgs
    is_gated: int  # if not, a panel has only ups, and the result is `activation(x @ up.T)`


class DownArgs(GroupedMatmulArgs):
    """Adds `topk_weights[i] * x[i] @ down.T` of each assignment i to its row of `out`."""

    panels_per_task: int
    accumulate: int  # whether `out` holds a residual; if not, it is zeroed first
    out: F32Rows
