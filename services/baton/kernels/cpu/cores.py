"""Counts the usable CPU cores, and shares them among the workers of one machine."""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from baton.kernels.cpu.runtime.threads.args import MAX_BUSY_FLAGS
from baton_common import cgroups

# The file that one machine's workers share. Each rank owns one entry of each array.
_SHARED_FILE = np.dtype(
    [
        ("busy_flags", np.uint8, MAX_BUSY_FLAGS),
        ("claim_ends", np.float64, MAX_BUSY_FLAGS),  # in `time.monotonic`, which processes share
        ("claim_threads", np.int64, MAX_BUSY_FLAGS),
    ]
)
SHARED_FILE_BYTES = _SHARED_FILE.itemsize


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of cores that this process may use, given its affinity and CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *cgroups.cpu_limits(root)])


class BusyWorkers:
    """Busy flags in shared memory, through which one machine's workers divide its cores.

    Each worker owns one byte of the file, and sets it to 1 while it computes. The thread pool
    reads all flags as it runs, and limits itself to an equal share among the busy workers.
    """

    def __init__(self, fd: int, index: int) -> None:
        self.busy_flags = _map_shared_file(fd, index)["busy_flags"]
        self._index = index

    @contextmanager
    def mark_busy(self) -> Iterator[None]:
        """Sets this worker's flag for the duration of the block. Calls may be nested."""
        before = self.busy_flags[self._index]
        self.busy_flags[self._index] = 1
        try:
            yield
        finally:
            self.busy_flags[self._index] = before


class CoreClaims:
    """The CPU's `SharedDevice`: through it, a worker with prompts asks the others to give way.

    A claim takes no core from anyone. `DecodePacer` decides how far a worker can heed it.
    """

    def __init__(self, fd: int, index: int, *, num_threads: int, num_cores: int) -> None:
        """`num_threads` counts the threads of all ranks that run this worker's steps."""
        shared = _map_shared_file(fd, index)
        self._ends, self._threads = shared["claim_ends"], shared["claim_threads"]
        self._index = index
        self._num_spare_cores = max(0, num_cores - num_threads)
        self._ends[index], self._threads[index] = 0, num_threads

    def claim(self, seconds: float) -> None:
        self._ends[self._index] = time.monotonic() + seconds if seconds else 0

    def is_claimed_by_others(self) -> bool:
        """Returns whether others claim more cores than this worker's threads leave free."""
        is_live = self._ends > time.monotonic()
        is_live[self._index] = False
        return bool(self._threads[is_live].sum() > self._num_spare_cores)


def _map_shared_file(fd: int, index: int) -> np.void:
    if not 0 <= index < MAX_BUSY_FLAGS:
        raise ValueError(f"the busy flag's index must be below {MAX_BUSY_FLAGS}, not {index}")
    os.ftruncate(fd, SHARED_FILE_BYTES)  # the file is empty until the first worker opens it
    shared: np.void = np.frombuffer(mmap.mmap(fd, SHARED_FILE_BYTES), _SHARED_FILE)[0]
    return shared
