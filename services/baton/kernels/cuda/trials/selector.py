"""Chooses each operation's kernel by a trial, and has all ranks agree on it."""

import gc
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, get_args

import torch

from baton.distributed.collectives import Collectives
from baton.kernels.cuda.trials.measure import Timer, device_timer, measure
from baton.kernels.cuda.trials.results import (
    DEFECTS,
    Gpu,
    Outcome,
    Result,
    ResultCache,
    TrialRecord,
)
from baton.kernels.cuda.trials.trial import Candidate, K, Trial
from baton_common.errors import StartupError

logger = logging.getLogger(__name__)

REPEATS = {"cuda": 20}  # by the type of device
# A trial can also end early because the worker is stopped, so a candidate gets a second chance.
_MAX_UNFINISHED = 2
_PEER_SECONDS = 120  # how long a rank whose collective has raised an error waits for the others
_OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
_CACHED: tuple[Outcome, ...] = "passed", "wrong", "flaky", "crashed"


class KernelSelector:
    """Runs the trials of one rank, and remembers what it has chosen.

    On a GPU, every candidate is tried unless its result is cached. Triton's interpreter would take
    too long, so there the first usable candidate is taken, unless a test gives `repeats`.
    """

    def __init__(
        self,
        device: torch.device,
        *,
        excluded: Collection[str] = (),
        quantizes_activations: bool = True,
        gpu: Gpu | None = None,
        repeats: int | None = None,
        timer: Timer | None = None,
    ) -> None:
        """`excluded` has the names of candidates, or of their libraries, to leave out.

        An operation still falls back on its last candidate if no other can run it.
        """
        self.device = device
        self.gpu = gpu or Gpu.of(device)
        self._excluded = excluded
        self._quantizes_activations = quantizes_activations
        self._repeats = repeats or REPEATS.get(device.type, 0)
        self._timer = timer or device_timer(device)
        self._cache = ResultCache(self.gpu) if self._repeats else None
        self._own_results: dict[tuple[str, str, bool], dict[str, Result]] = {}
        self._records: dict[tuple[str, str], TrialRecord] = {}
        self._warnings: set[tuple[str, str, str]] = set()

    @property
    def runs_trials(self) -> bool:
        return self._repeats > 0

    @property
    def records(self) -> list[TrialRecord]:
        """The results of all trials so far, as the ranks have agreed on them."""
        return list(self._records.values())

    @property
    def outcomes(self) -> Counter[tuple[str, str, str]]:
        """The number of shapes by operation, candidate and outcome, for the metrics."""
        counts: Counter[tuple[str, str, str]] = Counter()
        for record in self._records.values():
            for name, result in record.results.items():
                place = "chosen" if name == record.winner else "slower"
                outcome = place if result.outcome == "passed" else result.outcome
                counts[record.operation, name, outcome] += 1
        return counts

    def choose(self, trial: Trial[K], collectives: Collectives | None = None) -> Candidate[K]:
        """Returns the fastest candidate that is correct on all ranks, or raises `StartupError`.

        All ranks must make the same sequence of calls. Shapes can differ between ranks, so call
        this for every layer, and not for every distinct shape. A shape is tried only once.
        """
        key, last = (trial.operation, trial.shape), trial.candidates[-1].name
        record = self._agreed_record(trial, collectives, allows_last=False)
        if not record.winner and record.results[last].outcome == "excluded":
            self._warn_once(
                (trial.operation, last, "excluded"),
                f"--exclude-kernels names {last}, but no other kernel can run {trial.operation} "
                f"({trial.shape}), so it is not left out there",
            )
            record = self._agreed_record(trial, collectives, allows_last=True)
        if key not in self._records:
            self._log(record)
        self._records[key] = record
        if (winner := record.winner) is None:
            reasons = "; ".join(f"{name}: {each.reason}" for name, each in record.results.items())
            raise StartupError(
                f"No kernel is correct for {trial.operation} ({trial.shape}) on {self.gpu.name}. "
                f"{reasons}. To report this, attach the output of `baton doctor`. "
                "--kernel-backend reference serves without the CUDA kernels, far more slowly."
            )
        return next(each for each in trial.candidates if each.name == winner)

    def _agreed_record(
        self, trial: Trial[Any], collectives: Collectives | None, *, allows_last: bool
    ) -> TrialRecord:
        """Returns all ranks' results. With `allows_last`, the last candidate is never excluded."""
        key = trial.operation, trial.shape, allows_last
        if key not in self._own_results:
            excluded = {*self._excluded}
            if not self._quantizes_activations:
                excluded |= {each.name for each in trial.candidates if each.quantizes_activations}
            results = {each.name: _result_untried(each, excluded) for each in trial.candidates}
            if allows_last:
                results[trial.candidates[-1].name] = _result_untried(trial.candidates[-1], ())
            together = collectives if trial.is_collective else None
            self._own_results[key] = self._run(trial, results, together)
        results = self._own_results[key]
        if collectives and len(trial.candidates) > 1:
            results = _agree(results, collectives)
        return TrialRecord(trial.operation, trial.shape, results)

    def _run(
        self, trial: Trial[Any], results: dict[str, Result], together: Collectives | None
    ) -> dict[str, Result]:
        """Replaces the `passed` results, which are untried, from the cache or by a run."""
        if not self._cache:
            return results
        # The lock keeps another worker from counting a trial that is running as unfinished.
        with self._cache.locked() if _takes_the_lock(together) else nullcontext():
            if together:  # this also makes the other ranks wait for the lock
                results = _agree(results, together)
            cached = self._cache.read(trial.operation, trial.shape)
            # The file keeps the results of candidates that only this worker cannot use.
            kept = {name: each for name, each in cached.items() if each.outcome in _CACHED}
            record = TrialRecord(trial.operation, trial.shape, results | kept)
            usable = [each for each in trial.candidates if results[each.name].outcome == "passed"]
            for each in usable:
                record.results[each.name] = cached.get(each.name, Result("failed", "not tried"))
            if usable and all(record.results[each.name].outcome != "passed" for each in usable):
                # A faulty GPU or an interrupted start must not stop all that share the cache.
                record.results[usable[-1].name] = Result("failed", "not tried")
            for each in usable:
                results[each.name] = self._result_tried(trial, each, record, together)
            if record.results != cached:
                self._cache.write(record)
        return results

    def _result_tried(
        self,
        trial: Trial[K],
        candidate: Candidate[K],
        record: TrialRecord,
        together: Collectives | None,
    ) -> Result:
        """Returns the candidate's result in `record` if it is final, and otherwise replaces it."""
        assert self._cache
        name, result = candidate.name, record.results[candidate.name]
        if result.num_unfinished >= _MAX_UNFINISHED:
            result = Result("crashed", f"the process ended in {result.num_unfinished} trials of it")
        needs_run = result.outcome not in _CACHED
        if together:
            states = together.all_gather_ints([needs_run, result.outcome == "crashed"])
            if any(has_crashed for _, has_crashed in states):
                result = Result("crashed", result.reason or "it crashed on another rank")
            needs_run = result.outcome != "crashed" and any(needs for needs, _ in states)
        if needs_run:
            logger.info("trying %s for %s (%s)", name, trial.operation, trial.shape)
            unfinished = result.num_unfinished + 1
            record.results[name] = Result("failed", "its trial did not end", 0, unfinished)
            self._cache.write(record)
            result = self._measure(trial, candidate, record, together)
        record.results[name] = result
        return result

    def _measure(
        self,
        trial: Trial[K],
        candidate: Candidate[K],
        record: TrialRecord,
        together: Collectives | None,
    ) -> Result:
        try:
            # No variable holds the cases, so that their memory is freed after an error too.
            result = measure(
                trial.cases(candidate.kernel),
                *(self.device, self._repeats, self._timer),
                same_bits=candidate.is_deterministic,
            )
        except Exception as error:  # a failed build or an unsupported shape can raise anything
            logger.debug("the trial of %s failed", candidate.name, exc_info=True)
            result = Result("failed", f"{type(error).__name__}: {_one_line(error)}")
            if "FLASHINFER_NO_DOWNLOAD" in str(error) and not together:  # it lacks a cubin
                result = Result("missing", _one_line(error))
        try:
            release_memory(self.device)
        except RuntimeError as error:  # after an illegal access, every CUDA call fails
            self._stop(record, candidate.name, _one_line(error))
        if not together:
            return result
        # The others may be inside a collective that this rank has left, and can never return.
        has_raised = result.outcome == "failed"
        if not together.meet_on_host(_PEER_SECONDS * has_raised) and has_raised:
            reason = f"this rank raised {result.reason}, and left other ranks waiting for it"
            self._stop(record, candidate.name, reason)
        # The ranks of a node write one file, so all must write the same. The shortest time is that
        # of the rank that started last, and so has the least waiting in it.
        return _agree({candidate.name: result}, together, combine_times=min)[candidate.name]

    def _stop(self, record: TrialRecord, name: str, reason: str) -> NoReturn:
        """Records that a candidate has left the worker unusable, and raises `StartupError`."""
        assert self._cache
        record.results[name] = Result("crashed", reason)
        self._cache.write(record)
        raise StartupError(
            f"The kernel {name} for {record.operation} ({record.shape}) crashed on "
            f"{self.gpu.name}: {reason}. Start the worker again, and it will leave that kernel out."
        )

    def _log(self, record: TrialRecord) -> None:
        where = f"{record.operation} ({record.shape})"
        for name, result in record.results.items():
            if result.outcome in (*DEFECTS, "missing"):
                self._warn_once(
                    (record.operation, name, result.reason),
                    f"dropping the kernel {name} for {where}: {result.outcome}: {result.reason}",
                )
        if len(record.results) > 1 and record.winner:
            logger.info("%s: %s", where, record.describe())

    def _warn_once(self, key: tuple[str, str, str], message: str) -> None:
        if key not in self._warnings:
            self._warnings.add(key)
            logger.warning("%s", message)


def _result_untried(candidate: Candidate[Any], excluded: Collection[str]) -> Result:
    if candidate.why_unsupported:
        return Result("unsupported", candidate.why_unsupported)
    if {candidate.name, candidate.name.partition(".")[0]} & {*excluded}:
        return Result("excluded", "a setting excludes it")
    if candidate.why_missing:
        return Result("missing", candidate.why_missing)
    return Result("passed")


def _takes_the_lock(together: Collectives | None) -> bool:
    """Draws one of the ranks that run a trial together, once none needs the lock for itself."""
    ticket = secrets.randbits(63)
    return not together or ticket == max(together.all_gather_int(ticket))


def _agree(
    results: dict[str, Result],
    collectives: Collectives,
    combine_times: Callable[[list[int]], int] = max,
) -> dict[str, Result]:
    """Gives each candidate the worst of the ranks' results, so that all ranks choose alike."""
    own: list[int] = []
    for result in results.values():
        own += _OUTCOMES.index(result.outcome), round(result.seconds * 1e9)
    by_rank, agreed = collectives.all_gather_ints(own), {}
    for index, (name, result) in enumerate(results.items()):
        outcomes: Sequence[int] = [values[2 * index] for values in by_rank]
        worst = _OUTCOMES[max(outcomes)]
        if worst == "passed":
            nanoseconds = combine_times([values[2 * index + 1] for values in by_rank])
            result = Result(worst, seconds=nanoseconds / 1e9)
        elif worst != result.outcome:
            result = Result(worst, f"see the log of rank {outcomes.index(max(outcomes))}")
        agreed[name] = result
    return agreed


def release_memory(device: torch.device) -> None:
    """Frees a trial's memory, which must not count as part of what a step needs."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        gc.collect(1)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400]
