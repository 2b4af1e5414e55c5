"""The arguments of the operations on int8, int4 and FP4 weights."""

from baton.kernels.cpu.abi import (
    BytePtr,
    ByteRows,
    F32Ptr,
    I64Ptr,
    OperandRows,
    Struct,
    StructArray,
    StructPtr,
)
from baton.kernels.cpu.ops.common.args import BatchOpArgs, IntFormat, PanelFormat
from baton.kernels.cpu.ops.linear.args import EmbedArgs, MatmulArgs

_UNIT = "int_linear"


class PrepareBlocksArgs(BatchOpArgs):
    """Cuts a matmul's operands into the blocks that an `IntFormat` asks for."""

    unit = _UNIT
    x: OperandRows
    width: int
    repeats: int  # the rows of `x` for each row of the batch
    layout: StructPtr[IntFormat]
    out: ByteRows


class IntWorkspace(Struct):
    """One thread's scratch memory for a dense matmul."""

    row_offsets: I64Ptr  # [tile_rows]: where each of a tile's input rows starts
    tile: F32Ptr  # [tile_rows, panel_width]: a tile's results


class IntLinearArgs(MatmulArgs):
    """Computes `out = x @ weight.T + bias`, where `x` is a result of `PrepareBlocksArgs`."""

    unit = _UNIT
    x: ByteRows
    weight: BytePtr
    format: PanelFormat
    workspaces: StructArray[IntWorkspace]


class IntEmbedArgs(EmbedArgs):
    """Looks up each token's row in an int8 matrix. Tokens outside the matrix get zeros."""

    unit = _UNIT
    table: BytePtr
    format: PanelFormat
