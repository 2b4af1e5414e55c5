"""The instruction sets (ISAs) that kernels are compiled for, and the tile shapes of each."""

import ctypes
import platform
import sys
from dataclasses import dataclass, replace

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Isa:
    """An instruction set, with the vector width and register tile that the kernels use on it."""

    name: str
    machine: str
    cpu: str  # LLVM's name for the oldest processor that runs the code
    features: tuple[str, ...]
    lanes: int  # float32 values in a vector
    tile_rows: int  # how many rows of two accumulator vectors fit in the registers


_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Dequantizing FP8 weights needs VBMI. Cooper Lake is the only processor with BF16 that lacks it.
# All of them have VNNI.
_BF16 = (*_V4, "avx512bf16", "avx512vbmi", "avx512vnni")
AVX512_BF16 = Isa("AVX512-BF16", "x86_64", "x86-64-v4", _BF16, 16, 8)
AMX = replace(AVX512_BF16, name="AMX", features=(*AVX512_BF16.features, "amx-tile", "amx-bf16"))
AVX512 = Isa("AVX-512", "x86_64", "x86-64-v4", _V4, 16, 8)
AVX2 = Isa("AVX2", "x86_64", "x86-64-v3", _V3, 8, 6)
SSE2 = Isa("SSE2", "x86_64", "x86-64", (), 8, 2)
NEON = Isa("NEON", "aarch64", "generic", (), 8, 6)  # a vector takes two registers
ISAS = {isa.name: isa for isa in (AMX, AVX512_BF16, AVX512, AVX2, SSE2, NEON)}  # fastest first

# The arguments of Linux's system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_REQUEST_AMX_SYSCALL = 158, 0x1023, 18


def host_machine() -> str:
    """Returns this processor's architecture, spelled as in `Isa.machine`."""
    machine = platform.machine()
    return "aarch64" if machine == "arm64" else machine


def supported_isas() -> list[Isa]:
    """Lists the instruction sets that this processor can run, fastest first."""
    present = llvm.get_host_cpu_features() if host_machine() == "x86_64" else {}
    return [
        isa
        for isa in ISAS.values()
        if isa.machine == host_machine()
        and all(present.get(name) for name in isa.features)
        and (isa != AMX or _request_amx_permission())
    ]


def bf16_slowdown_warning() -> str | None:
    """Returns a warning if this processor has bfloat16 instructions that cannot be used."""
    present = llvm.get_host_cpu_features() if host_machine() == "x86_64" else {}
    if present.get("avx512bf16") and AVX512_BF16 not in supported_isas():
        return "This processor has BF16 but no VBMI, so matmuls use float32, which is slower"
    if present.get("amx-bf16") and AMX not in supported_isas():
        return "The system refuses this processor's AMX, so matmuls use the slower AVX512-BF16"
    return None


def _request_amx_permission() -> bool:
    """Asks Linux to let this process use AMX, which every process must do before its first use."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*_REQUEST_AMX_SYSCALL)


@dataclass(frozen=True)
class CompileTarget:
    """The instruction set and the dtype for which the kernels are compiled."""

    isa: Isa
    dtype: str  # of weights and KV

    @property
    def panel_width(self) -> int:
        """The number of output columns in a panel of packed weights, and in a register tile."""
        return 2 * self.isa.lanes

    @property
    def k_pack(self) -> int:
        """How many consecutive terms of a dot product are stored side by side (VNNI layout)."""
        return 2 if self.dtype == "bfloat16" else 1

    @property
    def operand_dtype(self) -> str:
        """The dtype in which activations are multiplied. Accumulators are always float32."""
        has_bf16_dot = self.dtype == "bfloat16" and "avx512bf16" in self.isa.features
        return "bfloat16" if has_bf16_dot else "float32"

    @property
    def has_int_dot(self) -> bool:
        """Whether matmuls with int8, int4 or FP4 weights quantize their activations."""
        return self.dtype != "float32" and "avx2" in self.isa.features

    @property
    def has_amx(self) -> bool:
        """Whether matmuls use AMX, which they do only in bfloat16."""
        return (self.isa, self.dtype) == (AMX, "bfloat16")

    @property
    def query_rows(self) -> int:
        """The number of queries that attention scores at a time."""
        return 16 if self.has_amx else self.isa.tile_rows
