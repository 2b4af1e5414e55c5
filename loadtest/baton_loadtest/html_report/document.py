"""Renders a benchmark's tables and plots as one self-contained HTML document, without scripts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import jinja2

from baton_loadtest import comparison
from baton_loadtest.comparison import Comparison
from baton_loadtest.goodput import report as goodput
from baton_loadtest.goodput.report import GoodputComparison
from baton_loadtest.goodput.trial import GOAL_PERCENT
from baton_loadtest.html_report import plots
from baton_loadtest.metrics import HIT_RATE
from baton_loadtest.plan import case_label
from baton_loadtest.report import median_run
from baton_loadtest.timeline import TimelinePoint


@dataclass(frozen=True)
class _Plot:
    title: str
    unit: str
    image: str | None
    note: str = ""  # why there is no image


def _render(template: str, result: Comparison | GoodputComparison, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["color"] = plots.color
    date = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    page = templates.get_template(template)
    return page.render(result=result, plan=result.plan, date=date, **values)


def render_goodput(result: GoodputComparison) -> str:
    """Returns the HTML document for a goodput search."""
    return _render(
        "goodput.html",
        result,
        definition=goodput.definition(result.plan),
        notes=list(goodput.notes(result)),
        warnings=list(goodput.warnings(result)),
        goodput_tables=list(goodput.goodput_tables(result)),
        trial_tables=list(goodput.trial_tables(result)),
        plots=[_attainment_plot(result, workload) for workload in result.plan.workloads],
    )


def _attainment_plot(result: GoodputComparison, workload: str) -> _Plot:
    searches = (goodput.median_search(r.workloads[workload]) for r in result.endpoints.values())
    curves = [sorted((t.rate, 100 * t.attainment) for t in search.trials) for search in searches]
    image = plots.attainment(curves, GOAL_PERCENT) if any(curves) else None
    return _Plot(f"{workload}, within targets", "%", image, "No rate could pass.")


def render(result: Comparison) -> str:
    """Returns the HTML document for a benchmark."""
    return _render(
        "document.html",
        result,
        how_to_read=comparison.HOW_TO_READ,
        failures=comparison.FAILURES,
        notes=list(comparison.notes(result)),
        warnings=list(comparison.warnings(result)),
        ratio_tables=list(comparison.ratio_tables(result)),
        metric_tables=list(comparison.metric_tables(result)),
        galleries=dict(_galleries(result)),
        without_hit_rate=[
            name
            for name, report in result.endpoints.items()
            if not any(map(HIT_RATE.spread, report.workloads.values()))
        ],
        timelines={
            name: {
                workload: list(_timeline_plots(points))
                for workload, runs in report.workloads.items()
                if (points := median_run(runs).timeline)
            }
            for name, report in result.endpoints.items()
        },
    )


def _galleries(result: Comparison) -> Iterator[tuple[str, list[_Plot]]]:
    """Yields titled groups of plots: one for all workloads, or one per workload in a rate sweep."""
    plan = result.plan
    if len(plan.rates) < 2:
        yield "By workload", list(_metric_plots(result, result.cases))
        return
    for name in plan.workloads:
        cases = [case_label(name, rate) for rate in plan.rates]
        yield f"{name}, by load", list(_metric_plots(result, cases, plan.rates))


def _metric_plots(
    result: Comparison, cases: Sequence[str], rates: Sequence[float] = ()
) -> Iterator[_Plot]:
    for metric in result.metrics():
        series = [
            [metric.spread(report.workloads[case]) for case in cases]
            for report in result.endpoints.values()
        ]
        if rates:
            image = plots.by_rate(rates, series, metric.less_is_better)
        else:
            image = plots.by_workload(cases, series, metric.less_is_better)
        yield _Plot(metric.title, metric.unit, image)


def _timeline_plots(points: Sequence[TimelinePoint]) -> Iterator[_Plot]:
    """Yields the plots of a Baton cluster's state during one run."""

    def plot(title: str, unit: str, lines: plots.Lines, note: str) -> _Plot:
        if all(value is None for values in lines.values() for value in values):
            return _Plot(title, unit, None, note)
        return _Plot(title, unit, plots.over_time([point.seconds for point in points], lines))

    def percent(share: float | None) -> float | None:
        return None if share is None else 100 * share

    roles = dict.fromkeys(role for point in points for role in point.queued)
    hits = {"": [percent(point.hit_rate) for point in points]}
    pools = {role: [percent(point.pool_in_use.get(role)) for point in points] for role in roles}
    transfers = {"": [point.transfer_ms for point in points]}
    queues = {role: [point.queued.get(role) for point in points] for role in roles}
    yield plot("Hit rate so far", "%", hits, "No request finished.")
    yield plot("Pool in use", "%", pools, "There were no workers.")
    yield plot("Transfer time", "ms a request", transfers, "No KV was transferred.")
    yield plot("Queues", "requests", queues, "There were no workers.")
