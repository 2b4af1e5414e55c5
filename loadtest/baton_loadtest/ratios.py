"""How many times better one endpoint is than another. Each repeat gives one ratio, between runs
that were close in time and had the same prompts, so that a machine's drift cancels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from baton_loadtest.figures import COMPARED, Figure, Spread
from baton_loadtest.report import Report
from baton_loadtest.runner import Run


@dataclass(frozen=True)
class Ratio:
    """Above 1 the endpoint is better than the peer, so a latency is the peer's over its own."""

    workload: str
    figure: str
    endpoint: str
    peer: str
    is_best_peer: bool  # by the median of this figure in this workload
    by_repeat: list[float | None]  # None where a run lacks the figure, or the divisor is 0
    spread: Spread | None
    failed: int  # requests of the endpoint, in all repeats
    peer_failed: int


def ratios(reports: Mapping[str, Report], peers: Sequence[str]) -> Iterator[Ratio]:
    for name in (name for name in reports if name not in peers):
        for workload, runs in reports[name].workloads.items():
            theirs = {peer: reports[peer].workloads[workload] for peer in peers}
            for figure in COMPARED:
                best = _best(figure, theirs)
                if best is None and not figure.spread(runs):
                    continue
                for peer, others in theirs.items():
                    each = [_ratio(figure, *pair) for pair in zip(runs, others, strict=True)]
                    yield Ratio(
                        workload,
                        figure.key,
                        name,
                        peer,
                        is_best_peer=peer == (best or peers[0]),
                        by_repeat=each,
                        spread=Spread.of(each),
                        failed=failures(runs),
                        peer_failed=failures(others),
                    )


def failures(runs: Sequence[Run]) -> int:
    return sum(len(run.errors) for run in runs)


def _ratio(figure: Figure, run: Run, peer: Run) -> float | None:
    above, below = map(figure.of, (peer, run) if figure.less_is_better else (run, peer))
    return above / below if above is not None and below else None


def _best(figure: Figure, runs: Mapping[str, Sequence[Run]]) -> str | None:
    medians = {name: s.median for name, each in runs.items() if (s := figure.spread(each))}
    return (min if figure.less_is_better else max)(medians, key=medians.__getitem__, default=None)
