"""The wheels that an offline GPU host lacks: lists them, fetches them, and unpacks them there.

The host has Python 3.12 on x86-64, with `HOST_PACKAGES` and what they depend on.
"""

import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from environment import locked

LIMIT = 64 * 2**20  # the maximum total bytes of the wheels for one part of the GPU check
HOST_PACKAGES = (
    *("torch", "triton", "transformers", "numba", "grpcio", "protobuf", "aiohttp", "uvloop"),
    *("click", "rich", "psutil", "prometheus-client", "xxhash", "sentencepiece", "matplotlib"),
    *("einops", "nvidia-ml-py", "requests", "tabulate", "pytest"),
)
_HOST = [
    *("--python-version", "3.12", "--implementation", "cp", "--only-binary=:all:"),
    *(f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_17", "_2_28", "_2_27", "_2_31")),
]


@dataclass(frozen=True)
class WheelBundle:
    """A set of wheels that are downloaded together, into a folder of this name."""

    name: str
    modules: tuple[str, ...]  # the modules whose presence shows that the bundle is installed
    requirements: tuple[str, ...]


_PYDANTIC = "pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"
_SMALL = "msgspec", "llguidance", "cachetools", "aiohttp-cors", "plotille"
BASE = WheelBundle(
    "base",
    (*(name.replace("-", "_") for name in _SMALL), "pydantic", "grpc_health", "grpc_reflection"),
    (
        *map(locked, (*_PYDANTIC, *_SMALL)),
        # Later versions need a newer grpcio than the host's, and grpcio with NIXL would exceed
        # `LIMIT`.
        "grpcio-health-checking==1.62.3",
        "grpcio-reflection==1.62.3",
    ),
)
# Later versions of FlashInfer exceed `LIMIT` by themselves.
FLASHINFER = WheelBundle(
    "flashinfer", ("flashinfer",), ("flashinfer-python==0.7.0.post1", "apache-tvm-ffi==0.1.16")
)
# The model families are compared with the locked transformers, because older versions lack some.
_HUB = "huggingface-hub", "httpx2", "httpcore2", "truststore"
TRANSFORMERS = WheelBundle(
    "transformers", ("transformers",), tuple(map(locked, ("transformers", *_HUB)))
)
NIXL = WheelBundle("nixl", ("nixl_cu13",), (locked("nixl-cu13"),))


def download(bundle: WheelBundle, folder: Path) -> int:
    """Downloads a bundle, and returns its size in bytes."""
    target = folder / bundle.name
    for old in target.glob("*.whl"):  # two versions of one package would stop the install
        old.unlink()
    _pip("download", *_HOST, "--dest", target, *bundle.requirements)
    return sum(wheel.stat().st_size for wheel in target.glob("*.whl"))


def unpack(bundles: Iterable[WheelBundle], folder: Path) -> list[Path]:
    """Unpacks the bundles that were downloaded, and returns their folders for PYTHONPATH.

    The folders are kept between runs, because FlashInfer would otherwise rebuild its kernels.
    """
    sites = []
    for bundle in bundles:
        if wheels := sorted((folder / bundle.name).glob("*.whl")):
            digest = hashlib.sha256(" ".join(wheel.name for wheel in wheels).encode()).hexdigest()
            site = Path.home() / ".cache/baton/wheels" / f"{bundle.name}-{digest[:12]}"
            if not site.exists():
                site.parent.mkdir(parents=True, exist_ok=True)
                partial = Path(tempfile.mkdtemp(dir=site.parent))
                _pip("install", "--no-index", "--no-compile", "--target", partial, *wheels)
                partial.rename(site)
            sites.append(site)
    return sites


def _pip(verb: str, *arguments: object) -> None:
    command = [sys.executable, "-m", "pip", verb, "--no-deps", "--disable-pip-version-check"]
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"pip {verb} failed:\n{done.stderr}")
