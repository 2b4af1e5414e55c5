"""The arguments of the row-wise operations."""

from baton.kernels.cpu.abi import F32Ptr, F32Rows, StructPtr
from baton.kernels.cpu.ops.common.args import BatchOpArgs, GluParamsArgs, RopeArgs, SpansArgs


class RowwiseArgs(BatchOpArgs):
    """The fields that all row-wise operations have."""

    unit = "rowwise"
    x: F32Rows
    out: F32Rows
    width: int  # the features of a row, or of each head or stream if the operation has those


class CopyFeaturesArgs(RowwiseArgs):
    """Copies `width` consecutive features of each head of `x` into the same head of `out`."""

    num_heads: int
    x_offset: int  # of the first copied feature within its head
    x_head_dim: int
    out_offset: int
    out_head_dim: int


class NormArgs(RowwiseArgs):
    """Computes the RMS norm or the layer norm of each head, plus `addend`."""

    num_heads: int
    weight: F32Ptr
    eps: float
    subtract_mean: int
    addend: F32Rows  # a residual, a bias with a stride of 0, or null


class ScaleArgs(RowwiseArgs):
    """Computes `factor * x + addend`."""

    factor: float
    addend: F32Rows  # may be null


class ActivateArgs(RowwiseArgs):
    """Computes `activation(x)`."""

    activation: int


class GateArgs(RowwiseArgs):
    """Computes `x * activation(gate)`."""

    gate: F32Rows
    is_scalar_gate: int  # whether `gate` has one column, which applies to the whole row
    activation: int


class GluArgs(RowwiseArgs):
    """Combines gates and ups. A row of `x` alternates between a vector of each."""

    glu: GluParamsArgs


class SoftCapArgs(RowwiseArgs):
    """Computes `cap * tanh(x / cap)`."""

    cap: float


class ApplyRopeArgs(RowwiseArgs):
    """Applies the rotary embedding of each row's position."""

    spans: StructPtr[SpansArgs]
    rope: StructPtr[RopeArgs]


class HyperReadArgs(RowwiseArgs):
    """Computes a weighted sum of the hyper-connection streams in `x`. See `Ops.hyper_read`."""

    num_streams: int
    mix: F32Rows
    scale: F32Ptr
    bias: F32Ptr
    eps: float


class HyperWriteArgs(HyperReadArgs):
    """Mixes the streams in `x` and adds a layer's output to each. See `Ops.hyper_write`."""

    layer_output: F32Rows
    carry: F32Rows  # scratch memory for each row's `[num_streams, num_streams]` matrix
    sinkhorn_iterations: int
