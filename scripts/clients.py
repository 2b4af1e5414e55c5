"""Runs third-party clients against `baton serve`, with no network but loopback.

Usage: clients.py [arguments of pytest]

The clients and the models are fetched first. The clients then run in a network namespace.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

from environment import install_cpu_torch, locked, run, succeeds

from baton_common.checkpoint import locate_checkpoint

ROOT = Path(__file__).resolve().parent.parent
CHECKS = ROOT / "tests/clients"
MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WITHOUT_TORCH = {"agents"}
INSIDE = "--inside-namespace"

SIOCSIFFLAGS, IFF_UP = 0x8914, 1  # netdevice(7)


def find_unshare() -> list[str]:
    """Returns the command prefix that runs a program in a network namespace of its own."""
    if not shutil.which("unshare"):
        sys.exit("The clients run only in a network namespace, which needs Linux and `unshare`.")
    for command in ["unshare", "--net"], ["unshare", "--map-root-user", "--net"]:
        trial = subprocess.run([*command, "true"], capture_output=True, text=True)
        if trial.returncode == 0:
            return command
    sys.exit(
        f"The clients run only in a network namespace, and none can be made here:\n{trial.stderr}"
        "Allow unprivileged user namespaces, or run as root with CAP_SYS_ADMIN."
    )


def install(pins: Path) -> None:
    """Installs the packages of `NAME.txt` in `.venv-NAME`, with torch if they need it."""
    folder = ROOT / f".venv-{pins.stem}"
    python, stamp = folder / "bin/python", folder / ".installed"
    needs_torch = pins.stem not in WITHOUT_TORCH
    wanted = pins.read_text() + (locked("torch") if needs_torch else "")
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {pins.stem} in {folder.name}", flush=True)
    uv = Path(sys.executable).with_name("uv")
    run(sys.executable, "-m", "venv", "--clear", folder)
    if needs_torch:
        install_cpu_torch(python, uv)
        if not succeeds(python, "-m", "pip", "show", "torch"):
            run(uv, "pip", "install", "--quiet", "--python", python, locked("torch"))
    run(uv, "pip", "install", "--quiet", "--python", python, "--no-deps", "--requirements", pins)
    stamp.write_text(wanted)


def bring_up_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def main(arguments: list[str]) -> None:
    if arguments[:1] == [INSIDE]:
        bring_up_loopback()
        checks = map(str, sorted(CHECKS.glob("check_*.py")))
        command = [sys.executable, "-m", "pytest", *checks, *arguments[1:]]
        os.execve(sys.executable, command, os.environ | {"HF_HUB_OFFLINE": "1"})
    unshare = find_unshare()
    for pins in sorted(CHECKS.glob("requirements/*.txt")):
        install(pins)
    for model in MODELS:
        locate_checkpoint(model, weights=True)
    os.execvp(unshare[0], [*unshare, sys.executable, __file__, INSIDE, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
