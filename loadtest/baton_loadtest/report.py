"""The benchmark result of one server, and its table for the terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from baton_loadtest.roofline import LatencyFloor
from baton_loadtest.runner import LatencyPercentiles, LatencyTargets, RunResult

_MAX_ERRORS_SHOWN = 5
_MAX_SEND_LAG_MS = 50  # A client that is later than this is not offering the planned load.
_MAX_TOKENS_PER_CHUNK = 1.1  # Above this, gaps between chunks are not inter-token latency.

_MAX_ACCEPT_LENGTH = 1.02  # Above this, drafts have changed the figures.


@dataclass(frozen=True)
class BenchReport:
    """All runs of all workloads on one server."""

    url: str
    model: str
    processor: str  # the processor of the machine that sent the requests
    cache_flushed: bool
    workloads: dict[str, list[RunResult]]
    floor: LatencyFloor | None = None  # the roofline limit for the `single` workload
    share_of_floor: float | None = None  # `single`'s output rate, as a fraction of that limit

    def errors(self) -> Counter[str]:
        """Counts the failed requests of all runs, by error message."""
        return Counter(e for runs in self.workloads.values() for run in runs for e in run.errors)


def median_run(runs: Sequence[RunResult]) -> RunResult:
    """Returns the run with the median throughput, or the slower of the middle two."""
    return sorted(runs, key=lambda run: run.output_tokens_per_second)[(len(runs) - 1) // 2]


def show(report: BenchReport, targets: LatencyTargets, console: Console) -> None:
    """Prints the report to the terminal."""
    console.print(f"{report.model} at {report.url}", soft_wrap=True)
    console.print(f"This machine: {report.processor}", soft_wrap=True)
    console.print(_table(report))
    console.print(f"Goodput counts the requests with {targets.describe()}.", soft_wrap=True)
    for note in (*_repeats(report), *notes(report), *warnings(report)):
        console.print(note, soft_wrap=True)


def _table(report: BenchReport) -> Table:
    table = Table("workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    latencies = ("TTFT, ms\np50 / p99", "gap, ms\np50 / p99")
    targets = ("goodput,\nreq/s", "gaps in\ntarget")
    for heading in ("output\ntok/s", *targets, *latencies, "hit\nrate", "errors"):
        table.add_column(heading, justify="right")
    for name, runs in report.workloads.items():
        run = median_run(runs)
        goodput, gaps = run.goodput, run.attainment.gaps if run.attainment else None
        table.add_row(
            name,
            f"{run.output_tokens_per_second:.1f}",
            f"{goodput.requests_per_second:.2f} ({goodput.share:.0%})" if goodput else "-",
            "-" if gaps is None else f"{gaps:.1%}",
            _percentiles(run.ttft_ms, digits=0),
            _percentiles(run.inter_token_ms, digits=1),
            "-" if run.hit_rate is None else f"{run.hit_rate:.0%}",
            str(sum(len(each.errors) for each in runs)),
        )
    return table


def _percentiles(latency: LatencyPercentiles | None, digits: int) -> str:
    return f"{latency.p50:.{digits}f} / {latency.p99:.{digits}f}" if latency else "-"


def _repeats(report: BenchReport) -> Iterator[str]:
    for name, runs in report.workloads.items():
        if len(runs) > 1:
            rates = ", ".join(f"{run.output_tokens_per_second:.1f}" for run in runs)
            yield f"{name}: the median run is shown, of {rates} tok/s."


def notes(report: BenchReport) -> Iterator[str]:
    """Yields the caveats that a reader of the results needs, and the comparison with the floor."""
    all_runs = [run for runs in report.workloads.values() for run in runs]
    per_chunk = (run.tokens_per_chunk or 0 for run in all_runs if not run.gaps_are_per_token)
    if (merged := max(per_chunk, default=0)) > _MAX_TOKENS_PER_CHUNK:
        yield f"One run had {merged:.1f} tokens a chunk; inter-token latency is between chunks."
    for name, runs in report.workloads.items():
        if drafts := median_run(runs).speculation:
            yield (
                f"{name}: the accepted length was {drafts.accept_length:.2f} tokens a step, and "
                f"{drafts.accept_rate:.0%} of the drafts were accepted."
            )
        if miscounted := sum(run.miscounted_prompts for run in runs):
            yield (
                f"{name}: {miscounted} prompts were not one token a word for this model, "
                "so these figures are not those of the standard workload."
            )
    if floor := report.floor:
        yield (
            f"single reached {report.share_of_floor:.0%} of this machine's floor, "
            f"{floor.output_tokens_per_second:.1f} tok/s. A request takes at least\n"
            f"    {floor.output_tokens:.0f} output tokens * {floor.step_bytes / 1e6:.1f} MB of "
            f"weights / {floor.roofline.bandwidth / 1e9:.1f} GB/s\n"
            f"  + {floor.prompt_tokens:.0f} prompt tokens * {floor.flop_per_prompt_token / 1e6:.1f}"
            f" MFLOP / {floor.roofline.matrix_rate / 1e9:.0f} GFLOP/s\n"
            "where the bandwidth is what was sustained just before and after that run. At the "
            f"peak of {floor.roofline.peak_bandwidth / 1e9:.1f} GB/s the floor would be "
            f"{floor.at_peak_bandwidth:.1f} tok/s."
        )
    if not report.cache_flushed:
        yield "The server's cache was not flushed; every run used new prompts."


def warnings(report: BenchReport) -> Iterator[str]:
    """Yields the problems that make the results unreliable."""
    drafts = (run.speculation for runs in report.workloads.values() for run in runs)
    if (longest := max((d.accept_length for d in drafts if d), default=1)) > _MAX_ACCEPT_LENGTH:
        yield (
            f"Speculative decoding gave up to {longest:.2f} tokens a step. Answers to random words "
            "repeat themselves, so these figures overstate its gain on real text. To measure "
            "without it, start the server with --speculative-algorithm none."
        )
    for name, runs in report.workloads.items():
        lag = max(run.send_lag_ms.p99 if run.send_lag_ms else 0 for run in runs)
        if lag > _MAX_SEND_LAG_MS:
            yield (
                f"{name}: this client could not keep up, and sent requests {lag:.0f} ms "
                "late (p99). That time is part of TTFT. Give it a core of its own."
            )
    errors = report.errors().most_common()
    for error, count in errors[:_MAX_ERRORS_SHOWN]:
        yield f"{count} failed: {error}"
    if others := sum(count for _, count in errors[_MAX_ERRORS_SHOWN:]):
        yield f"{others} more failed for other reasons."
