"""Records the row-wise operations. `Ops` documents what each one computes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from baton.kernels.cpu.abi import NO_ROWS, Rows
from baton.kernels.cpu.ops.common.args import ACTIVATIONS, GluParamsArgs, RopeArgs
from baton.kernels.cpu.ops.rowwise import args
from baton.kernels.cpu.runtime.tape import Tape
from baton.kernels.params import (
    Activation,
    GluParams,
    HyperConnectionParams,
    NormParams,
    RopeParams,
)


def slice_heads(tape: Tape, x: Tensor, heads: int, offset: int, width: int) -> Tensor:
    """Keeps the features from `offset` to `offset + width` of each head."""
    out = tape.activation(tape.row_count(x), heads * width)
    _copy_features(tape, x, out, heads, x_offset=offset)
    return out


def split(tape: Tape, x: Tensor, widths: Sequence[int], *, heads: int = 1) -> Sequence[Tensor]:
    tape.check_shape(x, heads * sum(widths), tape.row_count(x))
    parts = zip(accumulate(widths, initial=0), widths, strict=False)
    return [slice_heads(tape, x, heads, offset, width) for offset, width in parts]


def concat(tape: Tape, parts: Sequence[Tensor], *, heads: int = 1) -> Tensor:
    widths = [_head_dim(part, heads) for part in parts]
    out = tape.activation(tape.row_count(parts[0]), heads * sum(widths))
    for part, width, offset in zip(parts, widths, accumulate(widths, initial=0), strict=False):
        tape.check_shape(part, heads * width, tape.row_count(out))
        _copy_features(tape, part, out, heads, out_offset=offset)
    return out


def write_rows(tape: Tape, x: Tensor, buffer: Tensor) -> None:
    tape.check_shape(x, buffer.shape[1], tape.row_count(x))
    _copy_features(tape, x, tape.wrap(buffer, tape.row_count(x)), heads=1)


def read_rows(tape: Tape, buffer: Tensor) -> Tensor:
    return slice_heads(tape, tape.wrap(buffer, tape.inputs.num_rows), 1, 0, buffer.shape[1])


def _copy_features(
    tape: Tape, x: Tensor, out: Tensor, heads: int, x_offset: int = 0, out_offset: int = 0
) -> None:
    """Copies as many features of each head as the narrower of `x` and `out` has."""
    x_head_dim, out_head_dim = _head_dim(x, heads), _head_dim(out, heads)
    op = args.CopyFeaturesArgs(
        **_base(tape, x, out, min(x_head_dim, out_head_dim)),
        num_heads=heads,
        x_offset=x_offset,
        x_head_dim=x_head_dim,
        out_offset=out_offset,
        out_head_dim=out_head_dim,
    )
    tape.append(op)


def rms_norm(
    tape: Tape, x: Tensor, norm: NormParams, *, heads: int = 1, residual: Tensor | None = None
) -> Tensor:
    return _norm(tape, x, norm, heads, _residual_rows(tape, x, residual), subtract_mean=False)


def layer_norm(tape: Tape, x: Tensor, norm: NormParams, bias: Tensor) -> Tensor:
    addend = Rows(data=tape.parameter(bias, x.shape[1]), stride=0)
    return _norm(tape, x, norm, 1, addend, subtract_mean=True)


def _norm(
    tape: Tape, x: Tensor, norm: NormParams, heads: int, addend: Rows, *, subtract_mean: bool
) -> Tensor:
    out, weight = tape.activation_like(x), tape.parameter(norm.weight, x.shape[1])
    op = args.NormArgs(
        **_base(tape, x, out, _head_dim(x, heads)),
        num_heads=heads,
        weight=weight,
        eps=norm.eps,
        subtract_mean=subtract_mean,
        addend=addend,
    )
    tape.append(op)
    return out


def scale(tape: Tape, x: Tensor, factor: float, *, residual: Tensor | None = None) -> Tensor:
    out, addend = tape.activation_like(x), _residual_rows(tape, x, residual)
    tape.append(args.ScaleArgs(**_base(tape, x, out), factor=factor, addend=addend))
    return out


def activate(tape: Tape, x: Tensor, activation: Activation) -> Tensor:
    out, index = tape.activation_like(x), ACTIVATIONS.index(activation)
    tape.append(args.ActivateArgs(**_base(tape, x, out), activation=index))
    return out


def gate(tape: Tape, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    out, is_scalar = tape.activation_like(x), gate.shape[1] == 1
    tape.check_shape(gate, 1 if is_scalar else x.shape[1], tape.row_count(x))
    base, index = _base(tape, x, out), ACTIVATIONS.index(activation)
    op = args.GateArgs(**base, gate=Rows.of(gate), is_scalar_gate=is_scalar, activation=index)
    tape.append(op)
    return out


def glu(tape: Tape, x: Tensor, width: int, params: GluParams) -> Tensor:
    """Combines the gates and ups in `x`, the result of a plain matmul with a gated weight."""
    out = tape.activation(tape.row_count(x), width)
    tape.append(args.GluArgs(**_base(tape, x, out), glu=glu_args(params)))
    return out


def glu_args(params: GluParams) -> GluParamsArgs:
    return GluParamsArgs(**vars(params) | {"activation": ACTIVATIONS.index(params.activation)})


def soft_cap(tape: Tape, logits: Tensor, cap: float) -> Tensor:
    out = tape.activation_like(logits)
    tape.append(args.SoftCapArgs(**_base(tape, logits, out), cap=cap))
    return out


def apply_rope(tape: Tape, x: Tensor, rope: RopeParams) -> Tensor:
    tape.check_shape(x, x.shape[1])
    out, address = tape.activation_like(x), rope_args(tape, rope, x.shape[1])
    tape.append(args.ApplyRopeArgs(**_base(tape, x, out), spans=tape.inputs.spans(), rope=address))
    return out


def rope_args(tape: Tape, rope: RopeParams, width: int) -> int:
    """Returns the address of a `RopeArgs` for rows of `width` features."""
    if width % rope.head_dim or rope.offset < 0:
        raise ValueError(f"cannot rotate {width} features as heads of {rope.head_dim}")
    struct = RopeArgs(
        table=tape.rope_table(rope.cos_sin_cache, rope.head_dim - rope.offset),
        num_pairs=rope.cos_sin_cache.shape[1] // 2,
        head_dim=rope.head_dim,
        first_feature=rope.offset,
        is_interleaved=rope.interleaved,
        sin_sign=-1 if rope.inverse else 1,
    )
    return tape.struct_address(struct)


def hyper_read(tape: Tape, streams: Tensor, mix: Tensor, layer: HyperConnectionParams) -> Tensor:
    count = tape.row_count(streams)
    out = tape.activation(count, _head_dim(streams, layer.num_streams))
    tape.check_shape(mix, max(layer.num_streams, mix.shape[1]), count)
    tape.append(_hyper_args(tape, streams, mix, layer, out))
    return out


def hyper_write(
    tape: Tape, streams: Tensor, mix: Tensor, x: Tensor, layer: HyperConnectionParams
) -> Tensor:
    out, count, n = tape.activation_like(streams), tape.row_count(streams), layer.num_streams
    tape.check_shape(x, _head_dim(streams, n), count)
    tape.check_shape(mix, (2 + n) * n, count)
    carry = tape.activation(count, n * n)
    op = args.HyperWriteArgs(
        **vars(_hyper_args(tape, streams, mix, layer, out)),
        layer_output=Rows.of(x),
        carry=Rows.of(carry),
        sinkhorn_iterations=layer.sinkhorn_iterations,
    )
    tape.append(op)
    return out


def _hyper_args(
    tape: Tape, streams: Tensor, mix: Tensor, layer: HyperConnectionParams, out: Tensor
) -> args.HyperReadArgs:
    return args.HyperReadArgs(
        **_base(tape, streams, out, _head_dim(streams, layer.num_streams)),
        num_streams=layer.num_streams,
        mix=Rows.of(mix),
        scale=tape.parameter(layer.scale, mix.shape[1]),
        bias=tape.parameter(layer.bias, mix.shape[1]),
        eps=layer.eps,
    )


def _base(tape: Tape, x: Tensor, out: Tensor, width: int | None = None) -> dict[str, Any]:
    """Returns the fields of `RowwiseArgs`, by name. The default width is that of `out`."""
    count, width = tape.row_count(x).address, out.shape[1] if width is None else width
    return vars(args.RowwiseArgs(num_rows=count, x=Rows.of(x), out=Rows.of(out), width=width))


def _residual_rows(tape: Tape, x: Tensor, residual: Tensor | None) -> Rows:
    if residual is None:
        return NO_ROWS
    tape.check_shape(residual, x.shape[1], tape.row_count(x))
    return Rows.of(residual)


def _head_dim(x: Tensor, heads: int) -> int:
    if heads < 1 or x.shape[1] % heads:
        raise ValueError(f"{x.shape[1]} features cannot be divided into {heads} heads")
    return x.shape[1] // heads
