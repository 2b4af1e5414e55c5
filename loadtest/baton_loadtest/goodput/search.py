"""Searches for each server's goodput on each workload.

The search starts high, because an overloaded trial stops within seconds, while a trial that passes
must run to its end.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from random import Random

from rich.progress import Progress

from baton_loadtest import machine
from baton_loadtest.bench import warm_up
from baton_loadtest.client import BenchClient
from baton_loadtest.goodput.idle import IdleProbe
from baton_loadtest.goodput.trial import GoodputTrial, run_trial
from baton_loadtest.plan import BenchPlan, with_poisson_arrivals
from baton_loadtest.replay.workload import REPLAY, ScaledTrace
from baton_loadtest.workloads import MAX_ARRIVALS, WORKLOADS, Turn, Workload, turns_of

_MAX_TRIALS = 24
_MAX_FIRST_RATE = 64.0


@dataclass(frozen=True)
class GoodputSearch:
    """The result of one search. Rates are in arrivals a second."""

    goodput: float  # the highest rate that passed, or 0 if none did
    failed_rate: float | None  # the lowest rate that failed, if any did
    # The attainment at `goodput`. If no rate passed, it is the best that was seen or estimated.
    attainment: float
    trials: list[GoodputTrial]  # in the order in which they ran; none if no rate could pass
    probe_errors: list[str]  # the errors of the single requests outside the trials
    failed_drains: int  # how often the server did not become idle after a hang-up


@dataclass(frozen=True)
class GoodputReport:
    """All searches on one server."""

    url: str
    model: str
    processor: str  # the processor of the machine that sent the requests
    cache_flushed: bool
    workloads: dict[str, list[GoodputSearch]]  # one search for each repeat


@dataclass(frozen=True)
class _Load:
    """A workload whose arrival rate can be set."""

    at_rate: Callable[[float], Workload]
    max_rate: float
    turns: Sequence[Turn]  # a sample of its requests
    num_arrivals: int  # in that sample


def next_rate(trials: Sequence[GoodputTrial], max_rate: float, precision: float) -> float | None:
    """Returns the rate to try after `trials`, or None if the search is over."""
    passed, failed = _bracket(trials)
    if len(trials) >= _MAX_TRIALS:
        return None
    if failed is None:
        return min(2 * passed, max_rate) if passed < max_rate else None
    if passed:
        return math.sqrt(passed * failed) if failed > passed * (1 + precision) else None
    last = trials[-1]
    if not last.overlapped:  # A lower rate would only add idle time.
        return None
    # A mostly idle trial changes little with the rate, so a larger step saves trials.
    return failed / (4 if last.skipped_seconds > last.seconds else 2)


def _bracket(trials: Sequence[GoodputTrial]) -> tuple[float, float | None]:
    """Returns the highest rate that passed or else 0, and the lowest rate that failed."""
    return (
        max((trial.rate for trial in trials if trial.passed), default=0.0),
        min((trial.rate for trial in trials if not trial.passed), default=None),
    )


async def search_servers(
    servers: Mapping[str, tuple[BenchClient, str]],
    plan: BenchPlan,
    trace: ScaledTrace | None,
    *,
    progress: Progress,
    on_trial: Callable[[str, GoodputTrial], None],
    flush_cache: bool = False,
) -> dict[str, GoodputReport]:
    """Searches every workload of the plan on every server, one server at a time.

    `on_trial` gets each trial as it ends, after the names of its workload and server.
    """
    task = progress.add_task("warming up", total=None)
    await warm_up(servers)
    names = list(servers)
    found: dict[str, dict[str, list[GoodputSearch]]] = {
        name: {workload: [] for workload in plan.workloads} for name in names
    }
    flushed = dict.fromkeys(names, flush_cache)

    async def try_rate(name: str, label: str, load: _Load, rate: float) -> GoodputTrial:
        client, model = servers[name]
        groups = load.at_rate(rate)(Random())  # It has no seed, so that the cache starts cold.
        progress.reset(task, total=len(turns_of(groups)), description=f"{label} at {rate:.3g}/s")
        if flush_cache:
            flushed[name] &= await client.flush_cache()
        if await client.supports_cache_salt():
            client = client.with_new_salt()
        advance = partial(progress.advance, task)
        trial = await run_trial(
            client, model, groups, rate=rate, targets=plan.targets, on_result=advance
        )
        on_trial(label, trial)
        return trial

    async def search(name: str, label: str, load: _Load) -> GoodputSearch:
        progress.reset(task, total=0, description=f"{label} alone")
        probe = IdleProbe(*servers[name], plan.targets)
        await probe.calibrate()
        limits = await probe.find_limits(load.turns)
        speed = limits.prompt_tokens_per_second
        rate = _first_rate(load, speed) if speed else None
        trials: list[GoodputTrial] = []
        while rate:
            trials.append(await try_rate(name, label, load, rate))
            if not trials[-1].passed:
                await probe.drain()
            rate = next_rate(trials, load.max_rate, plan.precision)
        goodput, failed_rate = _bracket(trials)
        shares = (trial.attainment for trial in trials if goodput in (0, trial.rate))
        attainment = max(shares, default=limits.attainment or 0.0)
        return GoodputSearch(
            goodput, failed_rate, attainment, trials, probe.errors, probe.failed_drains
        )

    for repetition in range(plan.repeat):
        loads = {workload: _load(plan, workload, trace, repetition) for workload in plan.workloads}
        first = repetition % len(names)  # Rotate the order, so that no server always goes first.
        for workload, name in product(loads, names[first:] + names[:first]):
            found[name][workload].append(await search(name, f"{workload} {name}", loads[workload]))
    return {
        name: GoodputReport(
            str(client.url.with_user(None)),
            model,
            machine.describe_processor(),
            flushed[name],
            found[name],
        )
        for name, (client, model) in servers.items()
    }


def _load(plan: BenchPlan, name: str, trace: ScaledTrace | None, repetition: int) -> _Load:
    if trace and name == REPLAY:
        # Once the whole trace arrives within the TTFT target, it is a burst and no longer a rate.
        max_rate = trace.summary.rate * trace.summary.seconds / plan.targets.ttft
        turns = turns_of(trace.at_speed(1)(Random()))
        return _Load(trace.at_rate, max_rate, turns, len(turns))
    groups = WORKLOADS[name](Random())
    num_arrivals = sum(len(group.conversations) for group in groups)

    def at_rate(rate: float) -> Workload:
        seconds = max(plan.duration, num_arrivals / rate)
        return with_poisson_arrivals(WORKLOADS[name], rate, seconds, plan.seed + repetition)

    return _Load(at_rate, MAX_ARRIVALS / plan.duration, turns_of(groups), num_arrivals)


def _first_rate(load: _Load, prompt_tokens_per_second: float) -> float:
    """Returns about the rate at which prompts alone would fill one worker's time.

    It is a power of two, so that all servers are tried at the same rates.
    """
    tokens_per_arrival = sum(turn.new_tokens for turn in load.turns) / load.num_arrivals
    rate = 2.0 ** round(math.log2(prompt_tokens_per_second / tokens_per_arrival))
    return min(rate, _MAX_FIRST_RATE, load.max_rate)
