"""Finds an operation's kernel: here by its kind, or in another unit by its address."""

from llvmlite import ir

from baton.kernels.cpu import records
from baton.kernels.cpu.native import attention, linear, probes, rows
from baton.kernels.cpu.native.bridge import Address, emitted, kernel, reader
from baton.kernels.cpu.native.vector import I64, Code, Pointer, Value


def _declare(record: type) -> tuple[int, Address]:
    return records.OPS.index(record) + 1, reader(record)


EMBED, as_embed = _declare(records.Embed)
SELECT, as_select = _declare(records.Select)
PREPARE, as_prepare = _declare(records.Prepare)
LINEAR, as_linear = _declare(records.Linear)
WRITE_KV, as_write_kv = _declare(records.WriteKv)
ATTEND, as_attend = _declare(records.Attend)
STREAM, as_stream = _declare(records.Stream)
MULTIPLY, as_multiply = _declare(records.Multiply)


@emitted
def _call(code: Code, address: Value, fields: Pointer, task: Value, thread: Value) -> Value:
    """Calls a `bridge.entry`."""
    signature = ir.FunctionType(I64, [fields.ir.type, I64, I64])
    function = address.cast("inttoptr", signature.as_pointer())
    return Value(code, code.builder.call(function.ir, [fields.ir, task.ir, thread.ir]))


@kernel
def count_tasks(op: Address) -> int:
    """How many independent tasks the operation has in this batch."""
    kind, fields = op[0], op + 1
    if kind == EMBED:
        return rows.count(as_embed(fields).rows)
    if kind == SELECT:
        return rows.count(as_select(fields).rows)
    if kind == PREPARE:
        return rows.count(as_prepare(fields).rows)
    if kind == LINEAR:
        return linear.count(as_linear(fields))
    if kind == WRITE_KV:
        return attention.count(as_write_kv(fields))
    if kind == ATTEND:
        return attention.count_bundles(as_attend(fields))
    if kind == STREAM:
        return int(as_stream(fields).tasks)
    if kind == MULTIPLY:
        return int(as_multiply(fields).tasks)
    return int(_call(kind, fields, -1, 0))


@kernel
def run_task(op: Address, task: int, thread: int, threads: int) -> None:
    kind, fields = op[0], op + 1
    if kind == EMBED:
        rows.embed(as_embed(fields), task)
    elif kind == SELECT:
        rows.select(as_select(fields), task)
    elif kind == PREPARE:
        rows.prepare(as_prepare(fields), task)
    elif kind == LINEAR:
        linear.run(as_linear(fields), task, thread, threads)
    elif kind == WRITE_KV:
        attention.write(as_write_kv(fields), task, thread)
    elif kind == ATTEND:
        attention.attend(as_attend(fields), task, thread)
    elif kind == STREAM:
        probes.stream(as_stream(fields), task)
    elif kind == MULTIPLY:
        probes.multiply(as_multiply(fields), task)
    else:
        _call(kind, fields, task, thread)
