"""Compares the goodput of several endpoints, as tables for the terminal and for HTML."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console

from baton_loadtest import report
from baton_loadtest.comparison import ResultTable, TableCell, print_table, range_details
from baton_loadtest.goodput.idle import DRAIN_SECONDS
from baton_loadtest.goodput.search import GoodputReport, GoodputSearch
from baton_loadtest.goodput.trial import GOAL_PERCENT, GoodputTrial
from baton_loadtest.metrics import Spread, format_number
from baton_loadtest.plan import BenchPlan
from baton_loadtest.report import BenchReport


@dataclass(frozen=True)
class GoodputRatio:
    """An endpoint's goodput on one workload, divided by that of the best peer."""

    workload: str
    endpoint: str
    peer: str
    by_repeat: list[float | None]  # None where the peer's goodput is 0
    spread: Spread | None


@dataclass(frozen=True)
class GoodputComparison:
    """The searches of all endpoints, and the ratios between them."""

    plan: BenchPlan
    endpoints: dict[str, GoodputReport]
    ratios: list[GoodputRatio]

    @property
    def processor(self) -> str:
        return next(iter(self.endpoints.values())).processor

    @property
    def is_spoiled_by_errors(self) -> bool:
        """Whether a search had failed requests and found no rate. Overload alone may fail some."""
        reports = self.endpoints.values()
        searches = (s for each in reports for repeats in each.workloads.values() for s in repeats)
        return any(not search.goodput and _count_errors(search) for search in searches)


def compare_goodput(
    plan: BenchPlan, reports: Mapping[str, GoodputReport], peers: Sequence[str]
) -> GoodputComparison:
    """Compares each endpoint that is not a peer with the peer of the highest median goodput."""
    ratios = []
    for workload in plan.workloads if peers else ():
        rates = {name: [s.goodput for s in r.workloads[workload]] for name, r in reports.items()}
        _, best = max(
            ((statistics.median(rates[peer]), peer) for peer in peers), key=lambda each: each[0]
        )
        for name in (name for name in reports if name not in peers):
            pairs = zip(rates[name], rates[best], strict=True)
            by_repeat = [ours / theirs if theirs else None for ours, theirs in pairs]
            ratios.append(GoodputRatio(workload, name, best, by_repeat, Spread.of(by_repeat)))
    return GoodputComparison(plan, dict(reports), ratios)


def definition(plan: BenchPlan) -> str:
    """Returns the sentences that say what the search measured."""
    return (
        f"Goodput is the highest rate, in arrivals a second, at which {GOAL_PERCENT}% of requests "
        f"had {plan.targets.describe()}. It is searched to within {plan.precision:.0%}."
    )


def describe_trial(trial: GoodputTrial) -> str:
    """Returns a trial's outcome in one line."""
    return (
        f"{trial.rate:.3g}/s {'passed' if trial.passed else 'failed'}: {trial.met} met the targets "
        f"and {trial.missed} missed, of {trial.requests}, in {trial.seconds:.1f} s"
    )


def median_search(searches: Sequence[GoodputSearch]) -> GoodputSearch:
    """Returns the search with the median goodput, or the lower of the middle two."""
    return sorted(searches, key=lambda search: search.goodput)[(len(searches) - 1) // 2]


def goodput_tables(result: GoodputComparison) -> Iterator[ResultTable]:
    """Yields a table for each workload, with a row for each endpoint."""
    headings = ["Endpoint", "Goodput, arrivals/s", "Failed at", "Within targets"]
    headings += ["Against best peer"] * bool(result.ratios)
    ratios = {(ratio.workload, ratio.endpoint): ratio for ratio in result.ratios}
    for workload in result.plan.workloads:
        rows = []
        for name, each in result.endpoints.items():
            search = median_search(each.workloads[workload])
            spread = Spread.of(repeat.goodput for repeat in each.workloads[workload])
            assert spread
            bound = ["or more"] * bool(search.goodput and not search.failed_rate)
            basis = [] if search.goodput else ["at best" if search.trials else "one at a time"]
            row = [
                TableCell(name),
                TableCell(f"{spread.median:.3g}", [*bound, *range_details(spread)]),
                TableCell(f"{search.failed_rate:.3g}" if search.failed_rate else "-"),
                TableCell(f"{search.attainment:.0%}", basis),
            ]
            rows.append(row + [_ratio_cell(ratios.get((workload, name)))] * bool(ratios))
        yield ResultTable(workload, headings, rows)


def _ratio_cell(ratio: GoodputRatio | None) -> TableCell:
    if not ratio:
        return TableCell("-")
    if not (spread := ratio.spread):
        return TableCell("-", [f"{ratio.peer} has 0"])
    text, details = f"{format_number(spread.median)}x", [*range_details(spread), ratio.peer]
    if missing := ratio.by_repeat.count(None):
        return TableCell(text, [*details, f"has 0 in {missing} repeats"], "doubtful")
    is_ahead, is_behind = spread.min > 1, spread.max < 1
    return TableCell(text, details, "ahead" if is_ahead else "behind" if is_behind else "")


def trial_tables(result: GoodputComparison) -> Iterator[ResultTable]:
    """Yields a table of the rates that each search tried."""
    headings = ["Arrivals/s", "Outcome", "Within targets", "Met", "Missed", "Planned"]
    headings += ["Gaps in target", "Took, s"]
    for workload in result.plan.workloads:
        for name, each in result.endpoints.items():
            for number, search in enumerate(each.workloads[workload], 1):
                title = f"{workload} on {name}" + f", repeat {number}" * (result.plan.repeat > 1)
                if trials := sorted(search.trials, key=lambda trial: trial.rate):
                    yield ResultTable(title, headings, list(map(_trial_row, trials)))


def _trial_row(trial: GoodputTrial) -> list[TableCell]:
    attainment = trial.finished.attainment if trial.finished else None
    gaps = attainment.gaps if attainment else None
    return [
        TableCell(f"{trial.rate:.3g}"),
        TableCell("passed", verdict="ahead") if trial.passed else TableCell("failed", (), "behind"),
        TableCell(f"{trial.attainment:.0%}"),
        *(TableCell(str(count)) for count in (trial.met, trial.missed, trial.requests)),
        TableCell("-" if gaps is None else f"{gaps:.1%}"),
        TableCell(f"{trial.seconds:.1f}"),
    ]


def notes(result: GoodputComparison) -> Iterator[str]:
    """Yields the caveats that a reader of the results needs."""
    for name, each in result.endpoints.items():
        for workload, searches in each.workloads.items():
            if any(not search.trials for search in searches):
                yield (
                    f"{name}: no rate of {workload} can pass, because too many of its requests "
                    "miss the targets even alone. Their share is estimated from single requests."
                )
            if any(search.goodput and not search.failed_rate for search in searches):
                yield (
                    f"{name}: {workload} passed at the highest rate that a trial can offer, so its "
                    "goodput is a lower bound. A longer trace or a shorter --duration allows more."
                )
        yield from (f"{name}: {note}" for note in report.notes(_as_bench_report(each)))


def warnings(result: GoodputComparison) -> Iterator[str]:
    """Yields the problems that make any endpoint's results unreliable."""
    for name, each in result.endpoints.items():
        searches = [search for repeats in each.workloads.values() for search in repeats]
        if count := sum(search.failed_drains for search in searches):
            yield (
                f"{name}: after {count} hang-ups, the server was not idle again within "
                f"{DRAIN_SECONDS} s, so later trials may have had less than all of it."
            )
        for error, count in Counter(e for s in searches for e in s.probe_errors).most_common(3):
            yield f"{name}: {count} single requests failed: {error}"
        yield from (f"{name}: {warning}" for warning in report.warnings(_as_bench_report(each)))


def _as_bench_report(each: GoodputReport) -> BenchReport:
    """Returns the finished requests of all trials, whose caveats are those of any other run."""
    runs = {
        workload: [t.finished for search in searches for t in search.trials if t.finished]
        for workload, searches in each.workloads.items()
    }
    runs = {workload: found for workload, found in runs.items() if found}
    return BenchReport(each.url, each.model, each.processor, each.cache_flushed, runs)


def _count_errors(search: GoodputSearch) -> int:
    runs = (trial.finished for trial in search.trials if trial.finished)
    return len(search.probe_errors) + sum(len(run.errors) for run in runs)


def show(result: GoodputComparison, console: Console) -> None:
    """Prints the comparison to the terminal."""
    if not console.is_terminal:
        console.width = 200  # Do not wrap values when the output is piped.
    for name, each in result.endpoints.items():
        console.print(f"{name}: {each.model} at {each.url}", soft_wrap=True)
    console.print(f"This machine: {result.processor}", soft_wrap=True)
    console.print(definition(result.plan), soft_wrap=True)
    for table in (*goodput_tables(result), *trial_tables(result)):
        print_table(table, console)
    for note in ("", *notes(result), *warnings(result)):
        console.print(note, soft_wrap=True)
