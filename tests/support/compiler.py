"""Makes Triton compile kernels for a GPU that is not present.

Triton runs as an interpreter in the test process, so a test that compiles runs its own file again
as a script.
"""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler.code_generator import CodeGenerator

from baton.kernels.cuda import launch
from baton.kernels.cuda.launch import GpuProperties

CHIPS = {
    80: GpuProperties(80, 108, 163 * 1024),  # A100
    86: GpuProperties(86, 72, 99 * 1024),  # A10
    89: GpuProperties(89, 142, 99 * 1024),  # L40S
    90: GpuProperties(90, 132, 227 * 1024),  # H100
    100: GpuProperties(100, 148, 227 * 1024),  # B200
    120: GpuProperties(120, 188, 99 * 1024),  # RTX PRO 6000
}
_TENSOR_MEMORY_COLUMNS = 512
# Triton has had races in tensor memory where a loop carries its state through several matmuls.
_NO_TENSOR_MEMORY = {"_scan_chunks", "_prepare_chunks"}

# The accumulator is a list of registers. A second list, in place of a descriptor, is the operand.
WGMMA_FROM_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{")
# These match machine code, in which a `wgmma` is an HGMMA, or a QGMMA or IGMMA for 8-bit operands.
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?(\S+?)(\s[^;]*)?;")
_REGISTER = re.compile(r"\s*R(\d+)\b")
# With C75xx, which it prints as mere information, ptxas says that it has serialized the `wgmma`s.
_PTXAS_WARNING = re.compile(r"^.*(?:\bwarning\b|\(C\d{4}\)).*$", re.MULTILINE)


def run_as_script(file, *arguments):
    """Runs `file` without the interpreter, and returns the JSON on its last line of output."""
    paths = [str(Path(__file__).parents[2]), *sys.path]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, file, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def compile_launches(patch, chip):
    """Makes every later launch only compile, with the tiles and grids that it has on that chip.

    Returns a dict of the binaries, by their hashes. Give its values to `find_defects`.
    """
    compiled = {}

    def compiler(kernel, grid):
        def compile_only(*arguments, **constants):
            binary = kernel.warmup(*arguments, grid=grid, **constants)
            assert binary.asm["cubin"]
            compiled[binary.hash] = binary

        return compile_only

    gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", chip, 32),
    )
    triton.runtime.driver.set_active(gpu)
    patch.setattr(triton.JITFunction, "__getitem__", compiler)
    patch.setattr(launch, "gpu_properties", lambda device: CHIPS[chip])
    _keep_ptxas_logs(patch)
    _refuse_plain_strings(patch)
    return compiled


def find_defects(binaries):
    """Returns a line for each reason why a binary would not load, or would be wrong or slow."""
    return sorted({f"{each.name}: {defect}" for each in binaries for defect in _defects(each)})


def spilled_bytes(binary):
    """Returns the size of a thread's stack, which holds what does not fit in its registers."""
    return int(re.search(r"(\d+) bytes stack frame", binary.metadata.ptxas_log)[1])


def has_wgmma_race(sass):
    """Whether any path writes to a `wgmma`'s register operand before a wait has retired it.

    The result is then undefined. It can happen when Triton leaves a `wgmma` in flight at the end of
    a loop iteration. Only machine code shows it, because ptxas decides which registers are reused.
    """
    code = _INSTRUCTION.findall(sass)
    index_of = {int(each[0], 16): index for index, each in enumerate(code)}
    for start, (_, _, name, operands) in enumerate(code):
        if "GMMA" not in name or not (first := _REGISTER.match(operands.split(",")[1])):
            continue
        read = set(range(int(first[1]), int(first[1]) + 4))
        seen, paths = set(), [(start + 1, int("gsb0" in operands))]
        while paths:
            index, commits = path = paths.pop()
            if path in seen:
                continue
            seen.add(path)
            _, condition, name, operands = code[index]
            if read.intersection(_written_registers(name, operands)):
                return True
            if name.startswith("BRA"):
                paths.append((index_of[int(operands.split()[-1], 16)], commits))
            is_retired = "WARPGROUP.DEPBAR" in name and int(operands.split()[-1], 16) < commits
            always_leaves = name in ("BRA", "EXIT") and not condition and "," not in operands
            if not (is_retired or always_leaves):
                paths.append((index + 1, min(commits + ("GMMA" in name and "gsb0" in operands), 8)))
    return False


def _written_registers(name, operands):
    """An instruction's destination is its first operand, or follows a predicate that it sets."""
    if not (
        first := _REGISTER.match(
            re.sub(r"^\s*P\w+,", "", operands) if name.startswith(("LOP3", "SHFL")) else operands
        )
    ):
        return ()
    widths = {"128": 4, "4": 4, "64": 2, "2": 2, "WIDE": 2}
    count = max(widths.get(suffix, 1) for suffix in name.split("."))
    return range(int(first[1]), int(first[1]) + count)


def _disassemble(binary):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        tools = {"PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
        options = {"env": os.environ | tools, "stderr": subprocess.DEVNULL}
        return subprocess.check_output(command, text=True, **options)


def _defects(binary):
    metadata, ptx = binary.metadata, binary.asm["ptx"]
    if metadata.shared > (limit := CHIPS[metadata.target.arch].shared_memory):
        yield f"it needs {metadata.shared} bytes of shared memory, of {limit}"
    if (metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        yield f"it needs {metadata.tmem_size} columns of tensor memory"
    if binary.name in _NO_TENSOR_MEMORY and "tcgen05" in ptx:
        yield "it uses tensor memory"
    if ".tf32" in ptx:
        yield "it rounds to TF32"
    if len(binary.asm["cubin"]) >= 2**20:
        yield "it has over 1 MiB of code, which takes minutes to compile"
    if WGMMA_FROM_REGISTERS.search(ptx) and has_wgmma_race(_disassemble(binary)):
        yield "it overwrites the register operand of a wgmma before waiting for it"
    yield from _PTXAS_WARNING.findall(metadata.ptxas_log)


def _refuse_plain_strings(patch):
    """Makes any version of Triton refuse the calls that 3.6, the oldest allowed, fails on."""
    call = CodeGenerator.call_JitFunction

    def checked(generator, function, args, kwargs, **options):
        strings = [each for each in (*args, *kwargs.values()) if isinstance(each, str)]
        assert not strings, f"Triton 3.6 needs {strings} to be a tl.constexpr"
        return call(generator, function, args, kwargs, **options)

    patch.setattr(CodeGenerator, "call_JitFunction", checked)


def _keep_ptxas_logs(patch):
    """Stores ptxas's log, which Triton discards, in each binary's metadata and so in the cache."""
    make_cubin, backend_hash = CUDABackend.make_cubin, CUDABackend.hash

    def with_log(backend, ptx, metadata, *rest):
        with redirect_stdout(io.StringIO()) as log:
            cubin = make_cubin(backend, ptx, metadata, *rest)
        metadata["ptxas_log"] = log.getvalue()
        return cubin

    patch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    patch.setattr(CUDABackend, "make_cubin", with_log)
    patch.setattr(CUDABackend, "hash", lambda backend: f"{backend_hash(backend)}-with-log")
