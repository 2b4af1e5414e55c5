"""The kernels of the row-wise operations. In each, `x` and `out` point at the current row."""

import math
from collections.abc import Callable

import numpy as np

from baton.kernels.cpu.compiler.jit import Address, Fields, emits_ir, jitted
from baton.kernels.cpu.compiler.target import LANES
from baton.kernels.cpu.compiler.vector import F32, CodeGen, Pointer, Value, Variable
from baton.kernels.cpu.ops.common import activations
from baton.kernels.cpu.ops.common.rows import add_scaled, apply_rope, locate_row, row_entry_point
from baton.kernels.cpu.ops.rowwise import args


@emits_ir
def copy_features(code: CodeGen, op: Fields, row: Value, x: Pointer, out: Pointer) -> None:
    for head in code.range(op.num_heads):
        source = x + op.x_offset + head * op.x_head_dim
        target = out + op.out_offset + head * op.out_head_dim
        for k, remaining in code.vectors(op.width):
            (target + k).store((source + k).load(), remaining)


@emits_ir
def norm(code: CodeGen, op: Fields, row: Value, x: Pointer, out: Pointer) -> None:
    size = op.width.cast("sitofp", F32)
    for head in code.range(op.num_heads):
        first = head * op.width
        total, squares = Variable(code.constant(0.0)), Variable(code.constant(0.0))
        for k, remaining in code.vectors(op.width * op.subtract_mean):  # or else the mean is 0
            total.value += (x + first + k).load().keep_first(remaining, 0.0)
        mean = total.value.reduce_sum() / size
        for k, remaining in code.vectors(op.width):
            vector = ((x + first + k).load() - mean).keep_first(remaining, 0.0)
            squares.value = vector.fma(vector, squares.value)
        factor = code.constant(1.0) / (squares.value.reduce_sum() / size + op.eps).sqrt()
        for k, remaining in code.vectors(op.width):
            vector = ((x + first + k).load() - mean) * factor * (op.weight + first + k).load()
            (out + first + k).store(_plus_addend(op, row, first + k, vector), remaining)


@emits_ir
def scale(code: CodeGen, op: Fields, row: Value, x: Pointer, out: Pointer) -> None:
    for k in code.range(op.width, step=LANES):
        (out + k).store(_plus_addend(op, row, k, (x + k).load() * op.factor))


def _plus_addend(op: Fields, row: Value, column: Value, vector: Value) -> Value:
    total = Variable(vector)
    addend: Pointer = op.addend.data + row * op.addend.stride + column
    with vector.code.when(op.addend.data.not_null):
        total.value = vector + addend.load()
    return total.value


@emits_ir
def activate(code: CodeGen, op: Fields, row: Value, x: Pointer, out: Pointer) -> None:
    for k in code.range(op.width, step=LANES):
        (out + k).store(activations.activate((x + k).load(), op.activation))


@emits_ir
def gate(code: CodeGen, op: Fields, row: Value, x: Pointer, out: Pointer) -> None:
    gates = op.gate.data + row * op.gate.stride
    for k in code.range(op.width, step=LANES):
        logits = gates.read(F32).splat().where(op.is_scalar_gate > 0, (gates + k).load())
        (out + k).store((x + k).load() * activations.activate(logits, op.activation))


@emits_ir
def glu(code: CodeGen, op: Fields, row: Value, x: Pointer, out: Pointer) -> None:
    for k in code.range(op.width, step=LANES):
        gates, ups = (x + k * 2).load(), (x + k * 2 + LANES).load()
        (out + k).store(activations.glu(gates, ups, op.glu))


@emits_ir
def soft_cap(code: CodeGen, op: Fields, row: Value, x: Pointer, out: Pointer) -> None:
    for k in code.range(op.width, step=LANES):
        scaled = (x + k).load() / op.cap
        tanh = activations.sigmoid(scaled * 2.0).fma(2.0, -1.0)
        # That subtraction loses precision near zero, so small inputs use the Taylor series.
        square = scaled * scaled
        series = square.fma(-17 / 315, 2 / 15).fma(square, -1 / 3).fma(square, 1.0) * scaled
        (out + k).store(series.where(square < 0.04, tanh) * op.cap)


@jitted
def rope(op: args.ApplyRopeArgs, row: int, x: Address, out: Address) -> None:
    for k in range(op.width):
        out[k] = x[k]
    apply_rope(op.rope, out, op.width, locate_row(op.spans, row)[1])


@jitted
def hyper_read(op: args.HyperReadArgs, row: int, streams: Address, out: Address) -> None:
    mix, width = op.mix.data + row * op.mix.stride, op.width
    for i in range(op.num_streams):
        weight = 1 / (1 + math.exp(-(mix[i] * op.scale[i] + op.bias[i]))) + op.eps
        add_scaled(streams + i * width, weight, out, width, i)


@jitted
def hyper_write(op: args.HyperWriteArgs, row: int, streams: Address, out: Address) -> None:
    n, width = op.num_streams, op.width
    mix, carry = op.mix.data + row * op.mix.stride, op.carry.data + row * op.carry.stride
    for i in range(n * n):
        carry[i] = mix[2 * n + i] * op.scale[2 * n + i] + op.bias[2 * n + i]
    for i in range(n):
        _softmax(carry + i * n, n, op.eps)
    # Sinkhorn's algorithm normalizes columns and rows in turn, and begins and ends with columns.
    for half_step in range(max(1, 2 * op.sinkhorn_iterations - 1)):
        line_stride, element_stride = (n, 1) if half_step % 2 else (1, n)
        for i in range(n):
            line, total = carry + i * line_stride, np.float32(op.eps)
            for j in range(n):
                total += line[j * element_stride]
            for j in range(n):
                line[j * element_stride] /= total
    layer_output = op.layer_output.data + row * op.layer_output.stride
    for j in range(n):
        weight = 2 / (1 + math.exp(-(mix[n + j] * op.scale[n + j] + op.bias[n + j])))
        add_scaled(layer_output, weight, out + j * width, width, 0)
        for i in range(n):
            add_scaled(streams + i * width, carry[i * n + j], out + j * width, width, 1)


@jitted
def _softmax(x: Address, size: int, eps: float) -> None:
    """Replaces `x` with `softmax(x) + eps`."""
    largest, total = x[0], 0.0
    for i in range(size):
        largest = max(largest, x[i])
    for i in range(size):
        x[i] = math.exp(x[i] - largest)
        total += x[i]
    for i in range(size):
        x[i] = x[i] / total + eps


def _entry_point(
    args_type: type[args.RowwiseArgs], compute: Callable[..., None]
) -> Callable[..., int]:
    def run_row(op: args.RowwiseArgs, row: int, thread: int) -> None:
        compute(op, row, op.x.data + row * op.x.stride, op.out.data + row * op.out.stride)

    return row_entry_point(args_type, jitted(run_row))


ENTRY_POINTS = (
    _entry_point(args.CopyFeaturesArgs, copy_features),
    _entry_point(args.NormArgs, norm),
    _entry_point(args.ScaleArgs, scale),
    _entry_point(args.ActivateArgs, activate),
    _entry_point(args.GateArgs, gate),
    _entry_point(args.GluArgs, glu),
    _entry_point(args.SoftCapArgs, soft_cap),
    _entry_point(args.ApplyRopeArgs, rope),
    _entry_point(args.HyperReadArgs, hyper_read),
    _entry_point(args.HyperWriteArgs, hyper_write),
)
