"""The compilation units: which packages of kernels are compiled into the same object file.

A model compiles only the units that it uses. Each operation's argument struct names its unit, and
each package's `kernel.py` lists its `ENTRY_POINTS`.
"""

from pathlib import Path

KERNELS_ROOT = Path(__file__).parent.parent  # the directory of `baton.kernels`

# Every model needs this unit. A unit may import only its own modules and the core's.
CORE = "core"

# The packages of each unit, relative to this directory.
UNITS = {
    CORE: ("runtime/threads", "ops/linear", "ops/attention", "ops/checksum", "ops/roofline"),
    "sampler": ("ops/sampling",),
    "rowwise": ("ops/rowwise",),
    "moe": ("ops/moe",),
    "fp8_linear": ("ops/fp8_linear",),
    "int_linear": ("ops/int_linear",),
    "recurrent": ("ops/recurrent",),
    "latent": ("ops/latent",),
    "quantized_attention": ("ops/quantized_attention",),
    "hisparse": ("ops/hisparse",),
}

# Modules with these names run only in the worker, so editing them does not cause a recompile.
_WORKER_ONLY = ("record.py", "pool.py", "tasks.py")


def source_files(root: Path, unit: str) -> list[Path]:
    """Lists the files of `baton.kernels`, found at `root`, that a unit's code can depend on."""
    packages = {"compiler", "ops/common", *UNITS[CORE], *UNITS[unit]}
    files = [root / "cpu" / name for name in ("abi.py", "isa.py", "units.py")]
    files += [file for package in packages for file in (root / "cpu" / package).glob("*.py")]
    files.append(root / "constants.py")
    return sorted(file for file in files if file.name not in _WORKER_ONLY)
