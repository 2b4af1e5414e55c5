"""The result of a benchmark, and how it is shown."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from baton_loadtest.floor import Floor
from baton_loadtest.runner import Latency, Run

_ERRORS_SHOWN = 5


@dataclass(frozen=True)
class Report:
    url: str
    model: str
    processor: str  # of the machine that sent the requests
    cache_flushed: bool
    workloads: dict[str, list[Run]]
    floor: Floor | None = None  # of `single`
    share_of_floor: float | None = None

    def errors(self) -> Counter[str]:
        return Counter(e for runs in self.workloads.values() for run in runs for e in run.errors)


def median_run(runs: Sequence[Run]) -> Run:
    """By throughput; the slower of the middle two."""
    return sorted(runs, key=lambda run: run.output_tokens_per_second)[(len(runs) - 1) // 2]


def show(report: Report, console: Console) -> None:
    console.print(
        f"{report.model} at {report.url}\nThis machine: {report.processor}", soft_wrap=True
    )
    console.print(_table(report))
    for note in _notes(report):
        console.print(note, soft_wrap=True)


def _table(report: Report) -> Table:
    table = Table("workload", box=box.SIMPLE_HEAD, pad_edge=False)
    latencies = ("TTFT, ms\np50 / p99", "inter-token, ms\np50 / p99")
    for heading in ("output\ntok/s", *latencies, "hit\nrate", "errors"):
        table.add_column(heading, justify="right")
    for name, runs in report.workloads.items():
        run = median_run(runs)
        table.add_row(
            name,
            f"{run.output_tokens_per_second:.1f}",
            _percentiles(run.ttft_ms, digits=0),
            _percentiles(run.inter_token_ms, digits=1),
            "-" if run.hit_rate is None else f"{run.hit_rate:.0%}",
            str(sum(len(each.errors) for each in runs)),
        )
    return table


def _percentiles(latency: Latency | None, digits: int) -> str:
    return f"{latency.p50:.{digits}f} / {latency.p99:.{digits}f}" if latency else "-"


def _notes(report: Report) -> Iterator[str]:
    for name, runs in report.workloads.items():
        if len(runs) > 1:
            rates = ", ".join(f"{run.output_tokens_per_second:.1f}" for run in runs)
            yield f"{name}: the median run is shown, of {rates} tok/s."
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
        yield "The server did not flush its cache; every run used new prompts."
    for error, count in report.errors().most_common(_ERRORS_SHOWN):
        yield f"{count} failed: {error}"
