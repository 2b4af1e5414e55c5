"""Draws the HTML report's plots, each as an SVG image in a `data:` URL.

No text from the user is drawn. Endpoints are told apart by color, and the document has the legend.
"""

import base64
import io
import math
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from baton_loadtest.metrics import Spread

_COLORS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555", "#b5a900"
_ROLE_COLORS = {"prefill": "#7b3294", "decode": "#00838f"}
_LINE_COLOR = "#44505c"

# For each endpoint, the value of a metric at each position on the x axis.
Series = Sequence[Sequence[Spread | None]]
Lines = Mapping[str, Sequence[float | None]]


def color(endpoint: int) -> str:
    """Returns the color of the endpoint with this index."""
    return _COLORS[endpoint % len(_COLORS)]


def by_workload(labels: Sequence[str], series: Series, is_latency: bool) -> str:
    """Plots a metric by workload: as bars, or as dots for latencies, which vary much more."""
    axes = _axes()
    width = min(0.8 / len(series), 0.25)
    for index, spreads in enumerate(series):
        positions = [n + width * (index - (len(series) - 1) / 2) for n in range(len(labels))]
        medians, errors = _with_errors(spreads)
        if is_latency:
            axes.errorbar(positions, medians, errors, fmt="o", color=color(index), capsize=2)
        else:
            axes.bar(positions, medians, 0.9 * width, yerr=errors, color=color(index), capsize=2)
    axes.set_xticks(range(len(labels)), [label.replace("@", "\n@") for label in labels])
    axes.set_xlim(-0.5, len(labels) - 0.5)
    axes.set_xticks([n + 0.5 for n in range(len(labels) - 1)], minor=True)
    axes.grid(axis="x", which="minor", color="#eef0f3")
    return _image(axes, series if is_latency else ())


def by_rate(rates: Sequence[float], series: Series, is_latency: bool) -> str:
    """Plots a metric against the arrival rate, with a line for each endpoint."""
    axes = _axes()
    for index, spreads in enumerate(series):
        axes.errorbar(rates, *_with_errors(spreads), fmt="o-", color=color(index), capsize=2)
    axes.set_xscale("log")
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("arrivals a second")
    return _image(axes, series if is_latency else ())


def attainment(curves: Sequence[Sequence[tuple[float, float]]], goal: float) -> str:
    """Plots each endpoint's `(rate, percent within the targets)`, with a line at the goal."""
    axes = _axes()
    for index, points in enumerate(curves):
        axes.plot([x for x, _ in points], [y for _, y in points], "o-", color=color(index))
    axes.axhline(goal, color=_LINE_COLOR, linestyle="--", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.3g}"))
    axes.set_xlabel("arrivals a second")
    return _image(axes)


def over_time(seconds: Sequence[float], lines: Lines) -> str:
    """Plots values against time. `lines` has a line for each role, or one line with no name."""
    axes = _axes()
    for name, values in lines.items():
        known = [math.nan if value is None else value for value in values]
        # Dashes keep prefill visible where both are equal.
        style = "--" if name == "decode" else "-"
        marker = "." if None in values else ""
        line_color = _ROLE_COLORS.get(name, _LINE_COLOR)
        axes.plot(seconds, known, marker + style, color=line_color, label=name)
    if any(lines):
        axes.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 0.95))
    axes.set_xlim(0, 1.02 * seconds[-1] or 1)
    axes.set_xlabel("seconds")
    return _image(axes)


def _with_errors(spreads: Sequence[Spread | None]) -> tuple[list[float], list[list[float]]]:
    known = [spread or Spread(math.nan, math.nan, math.nan) for spread in spreads]
    below, above = [s.median - s.min for s in known], [s.max - s.median for s in known]
    return [s.median for s in known], [below, above]


def _axes() -> Axes:
    axes = Figure(figsize=(3.9, 2.6)).add_axes((0.15, 0.19, 0.82, 0.71))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color("#aab2bb")
    axes.tick_params(which="both", length=0, pad=5, labelcolor=_LINE_COLOR)
    axes.xaxis.label.set_color(_LINE_COLOR)
    axes.grid(axis="y", color="#e1e5e9")
    axes.set_axisbelow(True)
    return axes


def _image(axes: Axes, latencies: Series = ()) -> str:
    """Sets the y axis and returns the image. It is logarithmic if `latencies` span over 10x."""
    known = [spread for spreads in latencies for spread in spreads if spread]
    low, high = min((s.min for s in known), default=0), max((s.max for s in known), default=0)
    if 0 < 10 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        top = 1.08 * max(1, axes.dataLim.ymax)  # The minimum keeps tiny values looking tiny.
        axes.set_ylim(-0.02 * top, top)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10), integer=top > 2))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    svg, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
