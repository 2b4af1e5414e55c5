"""The results of kernel trials, and their cache on disk.

The cache has a folder for each kind of GPU and set of versions, and in it a JSON file for each
operation and shape.
"""

import fcntl
import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Literal
from uuid import uuid4

import msgspec
import torch

from baton.kernels import driver
from baton_common.cache_folder import cache_folder

logger = logging.getLogger(__name__)

Outcome = Literal[
    "passed",
    "unsupported",  # it is not meant for this GPU, dtype or shape
    "excluded",  # by a setting
    "missing",  # its library is not installed
    "failed",  # it raised an error, which may not happen again
    "wrong",
    "flaky",  # its repeats disagree
    "crashed",  # it left the GPU or the process unusable
]
DEFECTS: tuple[Outcome, ...] = "failed", "wrong", "flaky", "crashed"

# A later candidate must be this much faster than an earlier one, so that noise does not decide.
_MIN_SPEEDUP = 1.03
_PACKAGES = (
    *("torch", "triton", "flashinfer-python", "flashinfer-jit-cache", "flashinfer-cubin"),
    *("nvidia-cutlass-dsl", "sgl-flash-mla", "sgl-deep-gemm", "sgl-deep-ep", "deep-ep"),
)


@dataclass(frozen=True)
class Gpu:
    """A kind of GPU. The default stands for Triton's interpreter."""

    name: str = "Triton's interpreter"
    capability: int = 0  # 90 for sm_90
    num_sms: int = 0  # this tells the MIG slices of one GPU apart

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls()
        found = torch.cuda.get_device_properties(device)
        return cls(found.name, 10 * found.major + found.minor, found.multi_processor_count)


class Result(msgspec.Struct, frozen=True):
    """How one candidate did in a trial."""

    outcome: Outcome
    reason: str = ""
    seconds: float = 0  # 0 if no case was timed
    # The number of times that this trial was begun without coming to an end.
    num_unfinished: int = 0


class TrialRecord(msgspec.Struct):
    """The results of one trial, by candidate and in order of preference."""

    operation: str
    shape: str
    results: dict[str, Result]

    @property
    def winner(self) -> str | None:
        """The fastest candidate that passed."""
        best = None
        for name, result in self.results.items():
            if result.outcome == "passed" and (
                best is None or result.seconds * _MIN_SPEEDUP < self.results[best].seconds
            ):
                best = name
        return best

    def describe(self) -> str:
        """Returns each candidate's time or the reason why it has none, with the winner first."""
        parts = []
        for name in sorted(self.results, key=lambda name: name != self.winner):
            result = self.results[name]
            took = f"{result.seconds * 1e6:.0f} us" if result.seconds else ""
            outcome = "chosen" if name == self.winner else result.outcome
            parts.append(f"{name} {outcome} ({result.reason or took})".removesuffix(" ()"))
        return ", ".join(parts)


class ResultCache:
    """The trial records of one kind of GPU under the installed versions. Workers may share it."""

    def __init__(self, gpu: Gpu) -> None:
        key = _digest(gpu, driver.find_driver(), installed_versions(), _kernel_sources())
        self.folder = Path(cache_folder(), "kernel-trials", key)
        self._has_warned = False

    def records(self) -> list[TrialRecord]:
        """Returns all records, sorted by operation and shape."""
        found = filter(None, map(_read, self.folder.glob("*.json")))
        return sorted(found, key=lambda record: (record.operation, record.shape))

    def read(self, operation: str, shape: str) -> Mapping[str, Result]:
        """Returns a trial's results, or none if its file is missing or damaged."""
        record = _read(self._path(operation, shape))
        return record.results if record else {}

    def write(self, record: TrialRecord) -> None:
        path = self._path(record.operation, record.shape)
        temporary = path.with_suffix(f".{uuid4().hex}")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(msgspec.json.encode(record))
            temporary.replace(path)
        except OSError as error:
            if not self._has_warned:
                logger.warning("cannot cache kernel trials, so each start repeats them: %s", error)
            self._has_warned = True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lets one process at a time run trials, so that the others reuse its results.

        Workers that share a GPU then also do not disturb each other's timings.
        """
        with ExitStack() as stack:
            with suppress(OSError):  # `write` will then fail too, and report it
                self.folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((self.folder / "lock").open("w")), fcntl.LOCK_EX)
            yield

    def _path(self, operation: str, shape: str) -> Path:
        return self.folder / f"{_digest(operation, shape)}.json"


def installed_versions() -> dict[str, str]:
    """Returns the versions of the installed packages that have kernels."""
    found = (each for name in _PACKAGES for each in list(metadata.distributions(name=name))[:1])
    return {each.name: each.version for each in found}


@cache
def _kernel_sources() -> str:
    """Returns a hash of Baton's own kernels, which can change without a new version."""
    return _digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))))


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:20]


def _read(path: Path) -> TrialRecord | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=TrialRecord)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
