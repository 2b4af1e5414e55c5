"""Compares the benchmark results of several endpoints, as tables for the terminal and for HTML.

Each repeat gives one ratio, between runs that were close in time and had the same prompts, so that
drift in the machine's speed cancels out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table

from baton_loadtest import report
from baton_loadtest.metrics import COMPARED, METRICS, BenchMetric, Spread, format_number
from baton_loadtest.plan import BenchPlan
from baton_loadtest.report import BenchReport
from baton_loadtest.runner import RunResult


@dataclass(frozen=True)
class Ratio:
    """One metric of an endpoint, relative to a peer. Above 1 is better, for latencies too."""

    workload: str
    figure: str  # the key of a `BenchMetric`
    endpoint: str
    peer: str
    is_best_peer: bool  # by the median of this metric in this workload
    by_repeat: list[float | None]  # None if a run lacks the metric, or the divisor is 0
    spread: Spread | None
    failed: int  # the endpoint's failed requests, in all repeats
    peer_failed: int


def compute_ratios(reports: Mapping[str, BenchReport], peers: Sequence[str]) -> Iterator[Ratio]:
    """Compares each endpoint that is not a peer with each peer, on every workload and metric."""
    for name in (name for name in reports if name not in peers):
        for workload, runs in reports[name].workloads.items():
            peer_runs = {peer: reports[peer].workloads[workload] for peer in peers}
            for metric in COMPARED:
                best = _best_peer(metric, peer_runs)
                if best is None and not metric.spread(runs):
                    continue
                for peer, others in peer_runs.items():
                    by_repeat = [_ratio(metric, *pair) for pair in zip(runs, others, strict=True)]
                    yield Ratio(
                        workload,
                        metric.key,
                        name,
                        peer,
                        is_best_peer=peer == (best or peers[0]),
                        by_repeat=by_repeat,
                        spread=Spread.of(by_repeat),
                        failed=count_failures(runs),
                        peer_failed=count_failures(others),
                    )


def count_failures(runs: Sequence[RunResult]) -> int:
    """Returns the number of failed requests in all the runs."""
    return sum(len(run.errors) for run in runs)


def _ratio(metric: BenchMetric, run: RunResult, peer: RunResult) -> float | None:
    numerator, denominator = map(metric.of, (peer, run) if metric.less_is_better else (run, peer))
    return numerator / denominator if numerator is not None and denominator else None


def _best_peer(metric: BenchMetric, runs: Mapping[str, Sequence[RunResult]]) -> str | None:
    medians = {name: s.median for name, each in runs.items() if (s := metric.spread(each))}
    return (min if metric.less_is_better else max)(medians, key=medians.__getitem__, default=None)


HOW_TO_READ = (
    "Each ratio is the median of the repeats, with their range below it. "
    "Above 1 is better than the peer, for latencies too."
)
FAILURES = (
    "* Requests failed, or a repeat gave no ratio because a metric was missing or 0. A failed "
    "request adds no tokens and misses the targets, and is left out of the latencies."
)


@dataclass(frozen=True)
class Comparison:
    """The reports of all endpoints, and the ratios between them."""

    plan: BenchPlan
    endpoints: dict[str, BenchReport]
    ratios: list[Ratio]

    @property
    def processor(self) -> str:
        return next(iter(self.endpoints.values())).processor

    @property
    def cases(self) -> list[str]:
        """The labels of the workloads, at each of their rates."""
        return list(next(iter(self.endpoints.values())).workloads)

    def metrics(self) -> list[BenchMetric]:
        """Returns the metrics for which any run has a value."""
        runs = [r for each in self.endpoints.values() for rs in each.workloads.values() for r in rs]
        return [metric for metric in METRICS if metric.spread(runs)]


@dataclass(frozen=True)
class TableCell:
    """A table's cell. `verdict` says how a ratio compares with the peer, and sets its color."""

    text: str
    details: Sequence[str] = ()
    verdict: Literal["", "ahead", "behind", "doubtful"] = ""


_NO_VALUE = TableCell("-")


@dataclass(frozen=True)
class ResultTable:
    """A table of results, which the terminal and the HTML report both render."""

    title: str
    headings: list[str]
    rows: list[list[TableCell]]

    @property
    def is_doubtful(self) -> bool:
        return any(cell.verdict == "doubtful" for row in self.rows for cell in row)


def metric_tables(result: Comparison) -> Iterator[ResultTable]:
    """Yields a table for each workload, with a row of metrics for each endpoint."""
    metrics = result.metrics()
    headings = ["Endpoint", *(f"{each.title}, {each.unit}" for each in metrics), "Failed"]
    for workload in result.cases:
        rows = []
        for name, each in result.endpoints.items():
            runs = each.workloads[workload]
            spreads = (metric.spread(runs) for metric in metrics)
            row = [
                TableCell(format_number(s.median), range_details(s)) if s else _NO_VALUE
                for s in spreads
            ]
            failed, sent = count_failures(runs), sum(run.requests for run in runs)
            counted = TableCell(str(failed), [f"of {sent}"], "doubtful" if failed else "")
            rows.append([TableCell(name), *row, counted])
        yield ResultTable(workload, headings, rows)


def ratio_tables(result: Comparison) -> Iterator[ResultTable]:
    """Yields a table for each endpoint and peer, and one against the best peer of several."""
    for name in dict.fromkeys(ratio.endpoint for ratio in result.ratios):
        own = [ratio for ratio in result.ratios if ratio.endpoint == name]
        peers = dict.fromkeys(ratio.peer for ratio in own)
        if len(peers) > 1:
            yield _ratio_table(f"{name} against the best peer", list(_with_best_peer(own)))
        for peer in peers:
            yield _ratio_table(f"{name} against {peer}", [r for r in own if r.peer == peer], peer)


def _with_best_peer(ratios: Sequence[Ratio]) -> Iterator[Ratio]:
    """Yields the ratios against the best peer, with the failures of all peers added up.

    A peer that had failures might otherwise have been the best.
    """
    for best in (ratio for ratio in ratios if ratio.is_best_peer):
        alike = (r for r in ratios if (r.workload, r.figure) == (best.workload, best.figure))
        yield replace(best, peer_failed=sum(ratio.peer_failed for ratio in alike))


def _ratio_table(title: str, ratios: Sequence[Ratio], peer: str | None = None) -> ResultTable:
    found = {(ratio.workload, ratio.figure): ratio for ratio in ratios}
    metrics = [each for each in COMPARED if any(each.key == key for _, key in found)]
    rows = [
        [TableCell(workload), *(_ratio_cell(found.get((workload, f.key)), peer) for f in metrics)]
        for workload in dict.fromkeys(workload for workload, _ in found)
    ]
    return ResultTable(title, ["Workload", *(metric.title for metric in metrics)], rows)


def _ratio_cell(ratio: Ratio | None, known_peer: str | None) -> TableCell:
    if not ratio:
        return _NO_VALUE
    spread, doubts = ratio.spread, []
    text = f"{format_number(spread.median)}x" if spread else "-"
    details = [*(range_details(spread) if spread else ()), *([] if known_peer else [ratio.peer])]
    if failed := ratio.failed + ratio.peer_failed:
        doubts.append(f"{failed} failed")
    if missing := ratio.by_repeat.count(None):
        doubts.append(f"{len(ratio.by_repeat) - missing} of {len(ratio.by_repeat)} repeats")
    if doubts or not spread:
        return TableCell(f"{text}*", [*details, *doubts], "doubtful")
    is_ahead, is_behind = spread.min > 1, spread.max < 1
    return TableCell(text, details, "ahead" if is_ahead else "behind" if is_behind else "")


def range_details(spread: Spread) -> list[str]:
    """Returns the range of the repeats as a cell's details, which are empty if all are equal."""
    low, high = format_number(spread.min), format_number(spread.max)
    return [f"{low}-{high}"] if spread.min < spread.max else []


def notes(result: Comparison) -> Iterator[str]:
    """Yields the caveats of every endpoint's results."""
    if result.ratios and result.plan.repeat == 1:
        yield "One repeat shows no spread: give --repeat 3 or more."
    for name, each in result.endpoints.items():
        yield from (f"{name}: {note}" for note in report.notes(each))


def warnings(result: Comparison) -> Iterator[str]:
    """Yields the problems that make any endpoint's results unreliable."""
    for name, each in result.endpoints.items():
        yield from (f"{name}: {warning}" for warning in report.warnings(each))


def show(result: Comparison, console: Console) -> None:
    """Prints the comparison to the terminal."""
    if not console.is_terminal:
        console.width = 200  # Do not wrap values when the output is piped.
    for name, each in result.endpoints.items():
        console.print(f"{name}: {each.model} at {each.url}", soft_wrap=True)
    console.print(f"This machine: {result.processor}", soft_wrap=True)
    ratios = list(ratio_tables(result))
    for table in (*map(_transposed, metric_tables(result)), *ratios):
        print_table(table, console)
    legend = [HOW_TO_READ] * bool(ratios) + [FAILURES] * any(s.is_doubtful for s in ratios)
    targets = f"Goodput counts the requests with {result.plan.targets.describe()}."
    for note in ("", targets, *legend, *notes(result), *warnings(result)):
        console.print(note, soft_wrap=True)


def _transposed(table: ResultTable) -> ResultTable:
    """Transposes a table to one row per metric, because a terminal is too narrow otherwise."""
    names, *columns = zip(*table.rows, strict=True)
    rows = [
        [
            TableCell(heading),
            *(TableCell(c.text + "".join(f" ({d})" for d in c.details)) for c in cells),
        ]
        for heading, cells in zip(table.headings[1:], columns, strict=True)
    ]
    return ResultTable(table.title, ["", *(name.text for name in names)], rows)


def print_table(table: ResultTable, console: Console) -> None:
    """Prints a table to the terminal, below its title."""
    rich_table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column, heading in enumerate(table.headings):
        justify: Literal["left", "right"] = "right" if column else "left"
        rich_table.add_column(heading.replace(" ", "\n", 1), justify=justify, overflow="fold")
    for row in table.rows:
        rich_table.add_row(*("\n".join((cell.text, *cell.details)) for cell in row))
    console.print(f"\n{table.title}", style="bold", soft_wrap=True)
    console.print(rich_table)
