"""Chooses a collective's kernel for each size of step, and sets up its buffers on all ranks."""

import faulthandler
import logging
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from baton.distributed.collectives import Collectives, CommBuffer
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.trial import K, Trial

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SET_UP_SECONDS = 300


class SetUpError(RuntimeError):
    """A library's buffers could not be set up. It is raised on all ranks or on none."""


def choose_and_set_up(context: TrialContext, trial: Trial[Callable[[], K]], fallback: K) -> K:
    """Returns the winner of a trial whose candidates are functions that set up a kernel.

    A cached result does not show that the set-up still works. If it fails, `fallback` serves.
    """
    try:
        return context.choose(trial)()
    except SetUpError as error:
        logger.warning(
            "using NCCL for %s (%s), a slower path: %s", trial.operation, trial.shape, error
        )
        return fallback


def for_size(kernels: Mapping[int, K], num_tokens: int) -> K:
    """Returns the kernel of the next size in ascending `kernels`, or else that of the largest."""
    sizes = list(kernels)
    return kernels[sizes[min(bisect_left(sizes, num_tokens), len(sizes) - 1)]]


def shared_buffer(
    collectives: Collectives,
    key: Hashable,
    *,
    prepare: Callable[[], object],
    create: Callable[[], CommBuffer],
) -> Any:
    """Returns the handle of the buffer `key`, which the first call creates on all ranks.

    `prepare` does all that a rank can do alone, such as a build. The ranks go on to `create`, which
    may have collectives, only if it has worked on all of them. A failure is not tried again.
    """
    buffers = collectives.comm_buffers
    if key not in buffers:
        try:
            _on_all_ranks(collectives, prepare)
            logger.info("setting up %s; this rank exits if that takes %d s", key, _SET_UP_SECONDS)
            with _time_limit():
                buffers[key] = _on_all_ranks(collectives, create)
        except SetUpError as error:
            buffers[key] = CommBuffer(SetUpError(str(error)), num_bytes=0)
    if isinstance(handle := buffers[key].handle, SetUpError):
        raise SetUpError(str(handle))
    return handle


def _on_all_ranks(collectives: Collectives, work: Callable[[], T]) -> T:
    try:
        result = work()
    except Exception as error:  # a library can raise anything
        collectives.all_gather_int(1)
        raise SetUpError(f"its set-up raised {type(error).__name__}: {error}") from error
    if any(failures := collectives.all_gather_int(0)):
        raise SetUpError(f"its set-up failed on rank {failures.index(1)}")
    return result


@contextmanager
def _time_limit() -> Iterator[None]:
    """Ends the process with a traceback if the block hangs, even in C code that holds the GIL.

    Nothing can reach a rank that waits inside a library for a peer that has failed. The selector
    counts such a trial as unfinished, and leaves the candidate out after the second time.
    """
    faulthandler.dump_traceback_later(_SET_UP_SECONDS, file=2, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
