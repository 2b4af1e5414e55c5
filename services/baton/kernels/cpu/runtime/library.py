"""Loads the kernels' machine code from the disk cache, and has it compiled if it is missing."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from baton.kernels.cpu.abi import OP_WORDS, OpArgs, pack_array
from baton.kernels.cpu.isa import CompileTarget
from baton.kernels.cpu.units import CORE, KERNELS_ROOT, source_files
from baton_common.cache_folder import cache_folder
from baton_common.errors import StartupError

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32
# Without it, two threads could each link a unit, and the cache would keep only one of the engines.
_LINK_LOCK = threading.Lock()


class KernelLibrary:
    """The compiled kernels of one target. It loads each unit when an operation first needs it."""

    def __init__(self, target: CompileTarget) -> None:
        self.target = target
        self._units = {CORE: load_unit(target, CORE)}
        self._entry_points: dict[type[OpArgs], Any] = {}
        # The functions of `threads/kernel.py`.
        self.run_stage = c_function(self._units[CORE], "run_stage", num_arguments=2)
        self.run_helper = c_function(self._units[CORE], "run_helper", num_arguments=2)
        self.stop_helpers = c_function(self._units[CORE], "stop_helpers", num_arguments=1)

    def load(self, ops: Iterable[OpArgs]) -> None:
        """Loads the entry points of these operations. Missing units are compiled in parallel."""
        op_types = {type(op) for op in ops} - {*self._entry_points}
        missing = sorted({op_type.unit for op_type in op_types} - {*self._units})
        with ThreadPoolExecutor() as executor:
            loaded = executor.map(functools.partial(load_unit, self.target), missing)
            self._units.update(list(zip(missing, loaded, strict=True)))
        for each in op_types:
            self._entry_points[each] = c_function(self._units[each.unit], each.__name__, 4)

    def assemble(self, ops: Sequence[OpArgs]) -> NDArray[np.int64]:
        """Encodes operations as one stage of a program, for `CpuThreadPool.run`.

        Each row has an entry point's address and then its arguments. A row of zeros ends it.
        """
        self.load(ops)
        program = np.zeros((len(ops) + 1, OP_WORDS), np.int64)
        for row, op in zip(program, ops, strict=False):
            row[0] = self._units[op.unit].get_function_address(f"baton_{type(op).__name__}")
            row[1 : 1 + len(op.word_format)] = pack_array(op)
        return program

    def run(self, op: OpArgs) -> None:
        """Runs an operation that has a single task on the calling thread, with the GIL released."""
        if type(op) not in self._entry_points:
            self.load([op])
        self._entry_points[type(op)](op.pack(), 0, 0, 1)


def c_function(unit: Any, name: str, num_arguments: int) -> Callable[..., None]:
    """Wraps a unit's entry point. It takes integers or `bytes`, and releases the GIL."""
    address = unit.get_function_address(f"baton_{name}")
    assert address, f"{name} is not among the ENTRY_POINTS of its unit"
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * num_arguments)(address)


def load_unit(target: CompileTarget, unit: str) -> Any:
    """Links a unit into this process, and compiles it first if it is not in the disk cache."""
    code = read_or_build(cache_path(target, unit), lambda: compile_unit(target, unit))
    with _LINK_LOCK:
        return _link(code)


@functools.cache
def _link(object_file: bytes) -> Any:
    """Returns an LLVM engine that holds the code.

    The cache keeps every engine alive until the process ends, because a helper thread may still be
    running its code while the interpreter exits.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    return engine


def cache_path(target: CompileTarget, unit: str, root: Path = KERNELS_ROOT) -> Path:
    """Returns a unit's cache file, named by a hash of everything that its code depends on."""
    versions = sys.platform, version("numba"), version("llvmlite")
    key = hashlib.sha256(repr((target, versions)).encode())
    for source in source_files(root, unit):
        key.update(source.read_bytes())
    name = f"{unit}-{target.isa.name}-{target.dtype}-{key.hexdigest()[:20]}"
    return Path(cache_folder(), "kernels", name)


def read_or_build(path: Path, build: Callable[[], bytes]) -> bytes:
    """Returns the bytes cached at `path`. If several processes miss, only one calls `build`."""
    if code := _read_cached(path):
        return code
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the write below will then fail too, and report it
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        if code := _read_cached(path):
            return code
        code = build()
        try:
            path.write_bytes(hashlib.sha256(code).digest() + code)
        except OSError as error:
            log.warning("Cannot cache the CPU kernels, so each start compiles them: %s", error)
        return code


def _read_cached(path: Path) -> bytes | None:
    """Returns a cache file's contents, or None if it is missing, damaged or still being written."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    digest, code = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def compile_unit(target: CompileTarget, unit: str) -> bytes:
    """Compiles a unit in a child process, so that the worker never holds Numba in its memory."""
    log.info("Compiling the CPU %s kernels for %s, %s (once)", unit, target.isa.name, target.dtype)
    started = time.monotonic()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
    environment["BATON_KERNEL_TARGET"] = f"{target.isa.name}:{target.dtype}"
    environment["NUMBA_OPT"] = "0"  # the build optimizes once, after linking
    command = [sys.executable, "-P", "-m", "baton.kernels.cpu.compiler.build", unit]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
        ) as child,
    ):
        assert child.stdout
        code = child.stdout.read()
        if child.wait():
            errors.seek(0)
            reason = errors.read().decode(errors="replace")[-4000:]
            raise StartupError(
                f"Cannot compile the {unit} kernels for {target.isa.name}:\n{reason}"
            )
    log.info("Compiled the CPU %s kernels in %.0f s", unit, time.monotonic() - started)
    return code
