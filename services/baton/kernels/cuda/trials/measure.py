"""Runs one candidate's cases: checks each result, compares the repeats, and times them."""

import statistics
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from baton.kernels.cuda import graphs
from baton.kernels.cuda.trials.results import Result
from baton.kernels.cuda.trials.trial import Case

# Runs the work once, and returns the seconds that it took on the device.
Timer = Callable[[graphs.Work], float]

_FLUSH_BYTES = 2**28  # more than the L2 cache of any GPU


def measure(
    cases: Iterable[Case], device: torch.device, repeats: int, timer: Timer, *, same_bits: bool
) -> Result:
    """Returns a candidate's result. With `same_bits`, repeats of a case must not differ at all.

    All cases run even after a wrong one, because other ranks may be waiting in their collectives.
    """
    defects, times = [], []
    for case in cases:
        defect, seconds = _repeat(case, device, repeats, timer, same_bits)
        defects += [defect] if defect else []
        times += [max(seconds, 1e-9)] if case.is_timed else []
    if defects:
        return defects[0]
    return Result("passed", seconds=statistics.geometric_mean(times) if times else 0)


def device_timer(device: torch.device) -> Timer:
    """Returns a timer that starts from an empty L2 cache, as each layer of a model does."""

    def on_host(work: graphs.Work) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def on_gpu(work: graphs.Work) -> float:
        # The GPU is busy with this while Python queues the work, so that launches are not timed.
        torch.zeros(_FLUSH_BYTES, dtype=torch.uint8, device=device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        milliseconds: float = start.elapsed_time(end)
        return milliseconds / 1000

    return on_gpu if device.type == "cuda" else on_host


def _raise_if_it_waits(work: graphs.Work) -> None:
    """Finds a wait for the GPU before a capture does, which torch may not recover from."""
    work()  # a first call may wait, to build or to tune its kernels
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def _repeat(
    case: Case, device: torch.device, repeats: int, timer: Timer, same_bits: bool
) -> tuple[Result | None, float]:
    """Returns the case's defect if it shows one, and its shortest time."""
    output: list[Tensor] = []

    def call() -> None:
        output[:] = [case.run()]

    capturer = graphs.graph_capturer(device) if case.in_graph else None
    if capturer and device.type == "cuda":
        _raise_if_it_waits(call)
    run = capturer.capture(call) if capturer else call
    errors: list[float] = []
    times, first, num_different = [], None, 0
    for _ in range(repeats):
        if case.reset:
            case.reset()
        times.append(timer(run))
        (found,) = output
        bits = found.flatten().contiguous().view(torch.uint8)
        is_same = first is not None and torch.equal(bits, first)
        num_different += first is not None and not is_same
        errors.append(errors[0] if is_same else case.error(found))
        first = bits.clone() if first is None else first
        # The next result may get this memory, and must not pass by leaving it as it is.
        found.fill_(torch.nan if found.is_floating_point() else -1)

    defect, wrong = None, [each for each in errors if not each <= 1]  # NaN is wrong too
    if wrong:
        reason = f"{case.name}: the error is {wrong[0]:.3g} times the tolerance"
        is_always = len(wrong) == repeats
        reason += "" if is_always else f" in {len(wrong)} of {repeats} runs"
        defect = Result("wrong" if is_always else "flaky", reason)
    elif same_bits and num_different:
        reason = f"{case.name}: {num_different} of {repeats} runs differ from the first"
        defect = Result("flaky", reason)
    return defect, min(times)
