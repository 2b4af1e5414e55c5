"""`baton bench`, which load-tests servers, or runs a trace through the eviction policies."""

import json
import os
import resource
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from baton.cli import roofline
from baton.cli.terminal import plain_console, progress_bar
from baton_common.errors import StartupError
from baton_loadtest import comparison, report
from baton_loadtest.bench import benchmark, benchmark_servers
from baton_loadtest.client import BenchClient, connect
from baton_loadtest.comparison import Comparison, compute_ratios
from baton_loadtest.endpoints import Endpoint, connect_all, parse, select_peers
from baton_loadtest.goodput import report as goodput
from baton_loadtest.goodput.search import search_servers
from baton_loadtest.goodput.trial import GoodputTrial
from baton_loadtest.plan import BenchPlan
from baton_loadtest.replay.arrivals import read_arrivals
from baton_loadtest.replay.workload import REPLAY, ScaledTrace, scale_trace
from baton_loadtest.runner import LatencyTargets
from baton_loadtest.workloads import STANDARD

_Servers = Mapping[str, tuple[BenchClient, str]]

_ONLY_SERVER = "server"  # the name of the server at `--url`
_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


@dataclass(frozen=True)
class _Output:
    """Where the results go."""

    as_json: bool
    file: Path | None
    html: Path | None

    def check(self) -> None:
        _check_output("--output-file", self.file)
        _check_output("--html", self.html, has_plots=True)
        if self.file and self.html and self.file.resolve() == self.html.resolve():
            raise StartupError(f"--output-file and --html both name {self.html}")

    def write_json(self, fields: Mapping[str, Any], warnings: Iterable[str]) -> None:
        text = json.dumps(fields, indent=2)
        if self.as_json:
            print(text)
            for warning in warnings:
                click.echo(f"Warning: {warning}", err=True)
        if self.file:
            _write(self.file, text + "\n")


async def run(
    url: str,
    api_key: str | None,
    model: str | None,
    names: Sequence[str],
    repeat: int,
    as_json: bool,
    *,
    endpoints: Sequence[str] = (),
    peers: Sequence[str] = (),
    rates: Sequence[float] = (),
    duration: float = BenchPlan.duration,
    seed: int = BenchPlan.seed,
    ttft_target: float = LatencyTargets.ttft,
    itl_target: float = LatencyTargets.itl,
    trace_file: Path | None = None,
    speed: float = BenchPlan.speed,
    scale: float = 1.0,
    num_requests: int | None = None,
    context_length: int | None = None,
    block_size: int | None = None,
    find_goodput: bool = False,
    precision: float = BenchPlan.precision,
    flush_cache: bool = False,
    output_file: Path | None = None,
    html: Path | None = None,
) -> bool:
    """Benchmarks `url`, or all `endpoints` if any are given. Returns whether that succeeded."""
    default_names = [] if trace_file else ["unique"] if rates or find_goodput else STANDARD
    plan = BenchPlan(
        [*dict.fromkeys(names or default_names), *([REPLAY] if trace_file else [])],
        repeat,
        sorted(set(rates)),
        duration,
        seed,
        LatencyTargets(ttft_target, itl_target),
        speed=speed,
        find_goodput=find_goodput,
        precision=precision,
    )
    if not 0.001 <= scale <= 1e6:
        raise StartupError(f"--scale must be from 0.001 to 1,000,000, not {scale:g}")
    named = parse(endpoints, os.environ)
    peers = select_peers(named, peers)
    output = _Output(as_json, output_file, html)
    output.check()
    requests = read_arrivals(trace_file, num_requests, block_size) if trace_file else None
    _raise_open_file_limit()

    async with _connect(named, url, api_key, model) as servers:
        trace = None
        if requests:
            context_length = context_length or await _shortest_context(servers)
            trace = scale_trace(str(trace_file), requests, scale, context_length)
            plan = replace(plan, trace=trace.summary)
            click.echo(f"{REPLAY}: {plan.describe(REPLAY)}", err=True)
        if find_goodput:
            return await _search(servers, peers, plan, trace, output, flush_cache=flush_cache)
        return await _load_test(
            servers, peers, plan, trace, output, flush_cache=flush_cache, is_single=not named
        )


@asynccontextmanager
async def _connect(
    endpoints: Sequence[Endpoint], url: str, api_key: str | None, model: str | None
) -> AsyncIterator[_Servers]:
    if endpoints:
        async with connect_all(endpoints, model) as servers:
            yield servers
    else:
        async with connect(url, api_key) as client:
            yield {_ONLY_SERVER: (client, model or await client.first_model())}


async def _shortest_context(servers: _Servers) -> int | None:
    """Returns the least context length that any server states, so that all get the same trace."""
    lengths = [await client.context_length(model) for client, model in servers.values()]
    return min(filter(None, lengths), default=None)


async def _load_test(
    servers: _Servers,
    peers: Sequence[str],
    plan: BenchPlan,
    trace: ScaledTrace | None,
    output: _Output,
    *,
    flush_cache: bool,
    is_single: bool,
) -> bool:
    """Runs the plan's workloads, and reports them. Returns whether no request failed."""
    cases = plan.cases(trace)
    with progress_bar() as progress:
        options: dict[str, Any] = {"repeat": plan.repeat, "targets": plan.targets}
        options |= {"watch": bool(output.html), "flush_cache": flush_cache, "progress": progress}
        if is_single:
            client, model = servers[_ONLY_SERVER]
            single = await benchmark(client, model, cases, measure=roofline.measure, **options)
            reports = {_ONLY_SERVER: single}
        else:
            reports = await benchmark_servers(servers, cases, **options)
    result = Comparison(plan, reports, list(compute_ratios(reports, peers)))
    if is_single and not output.as_json:
        report.show(single, plan.targets, plain_console())
    elif not output.as_json:
        comparison.show(result, plain_console())
    fields = asdict(single) | {"plan": asdict(plan)} if is_single else asdict(result)
    output.write_json(fields, comparison.warnings(result))
    if output.html:
        from baton_loadtest.html_report.document import render

        _write(output.html, render(result))
    return not any(each.errors() for each in reports.values())


async def _search(
    servers: _Servers,
    peers: Sequence[str],
    plan: BenchPlan,
    trace: ScaledTrace | None,
    output: _Output,
    *,
    flush_cache: bool,
) -> bool:
    """Searches for each server's goodput, and reports it. Returns whether that succeeded."""
    with progress_bar() as progress:

        def log(label: str, trial: GoodputTrial) -> None:
            progress.console.out(f"{label}: {goodput.describe_trial(trial)}", highlight=False)

        reports = await search_servers(
            servers, plan, trace, progress=progress, on_trial=log, flush_cache=flush_cache
        )
    result = goodput.compare_goodput(plan, reports, peers)
    if not output.as_json:
        goodput.show(result, plain_console())
    output.write_json(asdict(result), goodput.warnings(result))
    if output.html:
        from baton_loadtest.html_report.document import render_goodput

        _write(output.html, render_goodput(result))
    return not result.is_spoiled_by_errors


def compare_eviction_policies(
    trace: Path,
    pool_tokens: Sequence[int],
    block_size: int | None,
    config: Mapping[str, int] | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replays a trace through every eviction policy, and shows their hit rates."""
    # A load test needs neither of these, and they bring in numpy and the simulator.
    from baton_loadtest.replay import curves, traces
    from baton_sim.eviction_replay import compare_policies

    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise StartupError(f"--plot {plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    _check_output("--plot", plot, has_plots=True)
    with progress_bar() as progress:
        requests = traces.read_trace(trace, block_size)
        hit_rates = compare_policies(requests, pool_tokens, config or {}, progress)
    if as_json:
        print(json.dumps(asdict(hit_rates), indent=2))
    else:
        curves.show(hit_rates, plain_console())
    if plot:
        from baton_loadtest.replay.chart import draw

        draw(hit_rates, plot)


def _check_output(flag: str, path: Path | None, *, has_plots: bool = False) -> None:
    """Checks that a file can be produced before the run starts, since that may take an hour."""
    if path and not path.parent.is_dir():
        raise StartupError(f"{flag} {path}: there is no folder {path.parent}")
    if path and not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StartupError(f"{flag} {path} cannot be written")
    if path and has_plots and not find_spec("matplotlib"):
        raise StartupError(f"{flag} needs matplotlib: pip install matplotlib")


def _raise_open_file_limit() -> None:
    """Allows more connections. Each open request has one, and they pile up if the server lags."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # requests beyond the limit then fail with a clear error
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
