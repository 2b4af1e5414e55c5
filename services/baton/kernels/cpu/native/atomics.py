"""Atomic words, all sequentially consistent, and the system calls that put a thread to sleep."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from baton.kernels.cpu.native.bridge import emitted
from baton.kernels.cpu.native.target import TARGET
from baton.kernels.cpu.native.vector import FOREIGN, I32, I64, Code, Pointer, Value


@emitted
def load(code: Code, word: Pointer) -> Value:
    return Value(code, code.builder.load_atomic(word.ir, "seq_cst", 8))


@emitted
def swap(code: Code, word: Pointer, value: Value) -> Value:
    return Value(code, code.builder.atomic_rmw("xchg", word.ir, value.ir, "seq_cst"))


@emitted
def add(code: Code, word: Pointer, amount: Value) -> Value:
    """Returns the new value."""
    return Value(code, code.builder.atomic_rmw("add", word.ir, amount.ir, "seq_cst")) + amount


@emitted
def replace(code: Code, word: Pointer, old: Value, new: Value) -> Value:
    """Stores `new` if the word is still `old`, and says whether it was."""
    outcome = code.builder.cmpxchg(word.ir, old.ir, new.ir, "seq_cst")
    return Value(code, code.builder.extract_value(outcome, 1)).cast("zext", I64)


@emitted
def pause(code: Code) -> None:
    if TARGET.isa.machine == "x86_64":
        code.call(f"{FOREIGN}llvm.x86.sse2.pause", ir.VoidType())
    else:
        code.call(f"{FOREIGN}llvm.aarch64.isb", ir.VoidType(), code.constant(15, I32))


def _libc(name: str) -> Callable[..., Any]:
    def call(code: Code, target: Pointer) -> None:
        code.call(name, I32, Value(code, target.ir))

    return emitted(call)


lock, unlock = _libc("pthread_mutex_lock"), _libc("pthread_mutex_unlock")
signal = _libc("pthread_cond_signal")


@emitted
def wait(code: Code, condition: Pointer, mutex: Pointer) -> None:
    code.call("pthread_cond_wait", I32, Value(code, condition.ir), Value(code, mutex.ir))
