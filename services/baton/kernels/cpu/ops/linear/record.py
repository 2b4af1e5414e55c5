"""Records the matmuls, the embedding lookup and the row gather. `Ops` documents each of them."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.kernels.cpu.abi import Rows
from baton.kernels.cpu.ops.common.args import INT_ELEMENTS, Fp8Workspace, PanelFormat
from baton.kernels.cpu.ops.fp8_linear.args import Fp8LinearArgs
from baton.kernels.cpu.ops.int_linear import args as int_args
from baton.kernels.cpu.ops.linear import args
from baton.kernels.cpu.ops.rowwise import record as rowwise
from baton.kernels.cpu.runtime.inputs import BatchCount
from baton.kernels.cpu.runtime.tape import Tape
from baton.kernels.cpu.weights import PackedHeads, PackedMatrix
from baton.kernels.params import SWIGLU, GluParams, NormParams


def embed(tape: Tape, table: PackedMatrix, *, first: int | None = None) -> Tensor:
    layout = table.int_format
    is_whole_int8 = (
        layout
        and INT_ELEMENTS[layout.element] == "int8"
        and not (layout.padding or layout.skipped_blocks)
    )
    if table.num_fp8_blocks or (layout and not is_whole_int8):
        raise ValueError("an embedding table must be a float matrix, or whole rows of an int8 one")
    inputs = tape.inputs
    if first is None:
        inputs.vocab_size = min(inputs.vocab_size, table.out_features)
    out = tape.activation(inputs.num_rows, table.in_features)
    op = args.EmbedArgs(
        num_rows=inputs.num_rows.address,
        input_ids=inputs.input_ids.ctypes.data,
        vocab_start=first or 0,
        vocab_size=table.out_features,
        table=tape.address(table.data),
        depth=table.depth,
        out=Rows.of(out),
    )
    tape.append(
        int_args.IntEmbedArgs(**vars(op), format=panel_format(tape, table)) if layout else op
    )
    return out


def keep_logits_rows(tape: Tape, x: Tensor) -> Tensor:
    tape.check_shape(x, x.shape[1])
    count, indices = tape.inputs.num_logits_rows, tape.inputs.logits_indices.ctypes.data
    out = tape.activation(count, x.shape[1])
    op = args.GatherRowsArgs(
        num_rows=count.address, indices=indices, x=Rows.of(x), out=Rows.of(out)
    )
    tape.append(op)
    return out


def linear(
    tape: Tape,
    x: Tensor,
    weight: PackedMatrix,
    *,
    norm: NormParams | None = None,
    residual: Tensor | None = None,
    heads: int = 1,
) -> Tensor:
    """Records a matmul. With `heads`, each head of `x` multiplies its own share of the panels."""
    count = tape.row_count(x)
    out = tape.activation(count, weight.out_features) if residual is None else residual
    tape.check_shape(out, weight.out_features, count)
    operands = prepare_input(tape, x, weight, norm, heads)
    matmul = args.MatmulArgs(
        num_rows=count.address,
        x=Rows.of(operands),
        weight=tape.address(weight.data),
        num_panels=weight.num_panels,
        depth=weight.depth,
        bias=0 if weight.bias is None else tape.address(weight.bias),
        is_gated=weight.is_gated,
        accumulate=residual is not None,
        out=Rows.of(out),
    )
    if weight.num_fp8_blocks:
        tape.append(Fp8LinearArgs(**vars(matmul), format=panel_format(tape, weight)))
    elif weight.int_format:
        rows, width = tape.target.isa.tile_rows, tape.target.panel_width
        work = tape.workspaces(int_args.IntWorkspace, row_offsets=rows, tile=rows * width)
        panels = panel_format(tape, weight)
        tape.append(int_args.IntLinearArgs(**vars(matmul), format=panels, workspaces=work))
    else:
        _prefetch_in_previous_matmul(tape, matmul)
        tape.append(args.LinearArgs(**vars(matmul), panels_per_head=weight.num_panels // heads))
    return out


def _prefetch_in_previous_matmul(tape: Tape, matmul: args.MatmulArgs) -> None:
    """Makes the previous matmul prefetch `matmul`'s weight. Only a plain matmul does that."""
    for index in reversed(range(len(tape.ops))):
        op = tape.ops[index]
        if isinstance(op, args.LinearArgs):
            op = replace(op, next_weight=matmul.weight, next_num_panels=matmul.num_panels)
            tape.ops[index] = replace(op, next_depth=matmul.depth)
        if isinstance(op, args.MatmulArgs):
            return


def gate_up_glu(
    tape: Tape,
    x: Tensor,
    weight: PackedMatrix,
    *,
    norm: NormParams | None = None,
    glu: GluParams = SWIGLU,
) -> Tensor:
    """Fuses plain SwiGLU into the matmul. Any other GLU becomes a second operation."""
    if glu == SWIGLU:
        return linear(tape, x, weight, norm=norm)
    num_columns = weight.num_panels * tape.target.panel_width
    ungated = replace(weight, out_features=num_columns, is_gated=False)
    return rowwise.glu(tape, linear(tape, x, ungated, norm=norm), weight.out_features, glu)


def per_head_linear(tape: Tape, x: Tensor, weight: PackedHeads) -> Tensor:
    padded = linear(tape, x, weight.matrix, heads=weight.num_heads)
    if weight.out_features % tape.target.panel_width == 0:
        return padded
    return rowwise.slice_heads(tape, padded, weight.num_heads, 0, weight.out_features)


def prepare_input(
    tape: Tape, x: Tensor, weight: PackedMatrix, norm: NormParams | None = None, heads: int = 1
) -> Tensor:
    """Records the conversion of `x` into the left operand of a matmul with `weight`."""
    count = tape.row_count(x)
    tape.check_shape(x, heads * weight.in_features, count)
    # An extra panel of padding keeps a tile's rows from mapping to the same cache sets.
    out = tape.activation(count, heads * weight.depth + tape.target.panel_width, tape.operand_dtype)
    op = args.PrepareInputArgs(
        num_rows=count.address,
        x=Rows.of(x),
        width=weight.in_features,
        norm=tape.rms_norm_args(norm, weight.in_features),
        out=Rows.of(out),
        num_heads=heads,
    )
    tape.append(op)
    return prepare_blocks(tape, count, Rows.of(out), weight) if weight.int_format else out


def prepare_blocks(
    tape: Tape, count: BatchCount, x: Rows, weight: PackedMatrix, repeats: int = 1
) -> Tensor:
    """Records the conversion of operands into the blocks that a matrix with an `IntFormat` takes.

    `x` has `repeats` rows for each row of the batch. A row of the result holds them end to end.
    """
    layout = weight.int_format
    assert layout
    out = tape.activation(count, repeats * layout.row_bytes, torch.uint8)
    op = int_args.PrepareBlocksArgs(
        num_rows=count.address,
        x=x,
        width=weight.in_features,
        repeats=repeats,
        layout=tape.struct_address(layout),
        out=Rows(data=out.data_ptr(), stride=layout.row_bytes),
    )
    tape.append(op)
    return out


def panel_format(tape: Tape, weight: PackedMatrix) -> PanelFormat:
    """Describes a matrix's panels. For FP8 it also allocates room to convert one panel."""
    panel_bytes, workspaces = weight.data[0].nbytes, 0
    if weight.num_fp8_blocks:
        workspaces = tape.workspaces(Fp8Workspace, panel=panel_bytes * tape.operand_dtype.itemsize)
    return PanelFormat(
        panel_bytes=panel_bytes,
        num_fp8_blocks=weight.num_fp8_blocks,
        fp8_block_size=weight.fp8_block_size,
        fp8_offset=weight.fp8_offset,
        workspaces=workspaces,
        integers=tape.struct_address(weight.int_format) if weight.int_format else 0,
    )
