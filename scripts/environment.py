"""Makes or updates a virtual environment at the locked versions, with only the standard library.

Usage: environment.py FOLDER [arguments of `uv pip install`]
"""

import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

LOCK = Path(__file__).resolve().parent.parent / "requirements.lock"
# These are the CUDA version of the locked torch's default build, and the first driver release that
# supports it.
TORCH_CUDA, FIRST_DRIVER = 13, 580


def locked(package: str) -> str:
    """Returns the lock file's requirement for `package`, such as `torch==2.13.0`."""
    requirement: str = re.findall(rf"^{package}==\S+", LOCK.read_text(), re.MULTILINE)[0]
    return requirement


def succeeds(*command: object) -> bool:
    return subprocess.run([str(word) for word in command], capture_output=True).returncode == 0


def run(*command: object) -> None:
    if status := subprocess.run([str(word) for word in command]).returncode:
        sys.exit(status)


def has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None and succeeds("nvidia-smi", "-L")


def driver_problem() -> str | None:
    """Returns a warning if NVIDIA's driver is too old for the locked torch's default build."""
    version = ctypes.c_int()
    try:
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)):
            return None
    except OSError:
        return None
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major >= TORCH_CUDA:
        return None
    return (
        f"The NVIDIA driver supports CUDA {major}.{minor}, but the default build of "
        f"{locked('torch')} is for CUDA {TORCH_CUDA}. Baton will refuse to start without "
        f"--device cpu until you upgrade the driver to {FIRST_DRIVER} or later, or install a "
        f"build of torch for CUDA {major}."
    )


def install_cpu_torch(python: Path, uv: Path) -> None:
    """Installs torch's CPU build, because the default build brings gigabytes of CUDA libraries."""
    torch = locked("torch")
    pip_install = (python, "-m", "pip", "install", "--no-deps")
    if succeeds(*pip_install, "--no-index", torch):  # already installed, or a wheel is at hand
        return
    print(f"No GPU found: installing the CPU build of {torch}", flush=True)
    if not (
        succeeds(*pip_install, f"{torch}+cpu")  # from the sources in pip's configuration
        or succeeds(uv, "pip", "install", "-p", python, "--no-deps", "--torch-backend=cpu", torch)
    ):
        print("The CPU build is unavailable, so the far larger default build is used.", flush=True)


def install_prebuilt_kernels(folder: Path) -> None:
    """Installs FlashInfer's kernels for this machine's GPUs. nvcc would take long to build them."""
    if not (program := folder / "bin/flashinfer").exists():
        return
    print("Installing FlashInfer's prebuilt kernels", flush=True)
    command = [str(program), "install-jit-cache-wheel", "--mode", "minimal"]
    if subprocess.run(command).returncode:
        print(
            f"`{' '.join(command)}` failed. Until that succeeds, Baton builds some kernels with "
            "nvcc at its first start, and uses its slower Triton kernels for the others.",
            file=sys.stderr,
        )


def main(folder: Path, arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before anything has checked
        sys.exit("Baton needs Python 3.11 or later. Name one: make PYTHON=python3.12")
    if has_gpu() and (problem := driver_problem()):  # Warn before the large download starts.
        print(problem, file=sys.stderr, flush=True)
    python, uv = folder / "bin/python", folder / "bin/uv"
    if not (folder / "bin/pip").exists():
        run(sys.executable, "-m", "venv", folder)
    if not uv.exists():
        run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", locked("uv"))
    if sys.platform == "linux" and not has_gpu():
        install_cpu_torch(python, uv)
    run(uv, "pip", "install", "--python", python, "--constraints", LOCK, *arguments)
    if has_gpu() and any(word.endswith("[cuda]") for word in arguments):
        install_prebuilt_kernels(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
