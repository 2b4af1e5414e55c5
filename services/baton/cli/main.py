"""The `baton` command. Each subcommand imports what it runs, so that none pays for another."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from baton.cli import sources
from baton.cli.hardware import SIZING_FLAGS, Hardware
from baton.cli.options import ALREADY_SO, already_so, options_of, variable
from baton.cli.sources import S
from baton_loadtest.workloads import WORKLOADS
from baton_proto import discovery, logs
from baton_proto.errors import StartupError
from baton_proto.settings import (
    DEFAULT_PORT,
    EngineSettings,
    PlannerSettings,
    ProcessSettings,
    RouterSettings,
    ServeSettings,
    WorkerSettings,
    parse_eviction_config,
)

log = logging.getLogger(__name__)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="baton-serve")
def baton() -> None:
    """Serves language models from a cluster of prefill and decode workers."""
    for warning in sources.unknown_variables(os.environ, _known_variables()):
        click.echo(f"Warning: {warning}", err=True)


def _known_variables() -> list[str]:
    """Those of every subcommand: one environment often serves several."""
    services = (ServeSettings, RouterSettings, WorkerSettings, PlannerSettings)
    options = [*(option for each in services for option in options_of(each)), *ALREADY_SO]
    return [*map(variable, ("config", "url", *(name for each in options for name in each.names)))]


_config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    envvar=variable("config"),
    metavar="FILE.yaml",
    help="A file of settings.",
)


def _service(settings: type[S]) -> Callable[[Callable[[S], None]], click.Command]:
    """Makes a subcommand whose flags are the fields of `settings`."""

    def register(run: Callable[[S], None]) -> click.Command:
        @baton.command(
            run.__name__,
            help=run.__doc__,
            params=[
                *(option.to_click() for option in options_of(settings)),
                *(option.to_click(hidden=True) for option in already_so(settings)),
            ],
            epilog="Each flag is also a variable (BATON_LOG_LEVEL) and a key of the config file "
            "(log-level). A flag overrides a variable, which overrides the file.",
        )
        @_config_option
        def command(config: Path | None, **flags: object) -> None:
            # Until a service installs its handlers there is nothing to tidy, and a
            # KeyboardInterrupt would wait for download threads or break an import.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
            os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it logs each closed connection
            # Its fork handlers start threads in a child, which then often crashes before its exec.
            os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
            run(sources.resolve(settings, flags, os.environ, config))

        return command

    return register


@_service(ServeSettings)
def serve(settings: ServeSettings) -> None:
    """Run a router and its workers, on this machine or on Ray."""
    logs.configure("launcher", settings.log_level, settings.log_format)
    _check_registration(settings)
    if settings.discovery and not settings.cluster_token:
        log.warning("no other router or worker can join without a shared BATON_CLUSTER_TOKEN")
    from baton.cache.storage import open_store
    from baton.cluster import launcher

    if not settings.ray_address:  # or the store is on the workers' machines
        open_store(settings)
    launcher.run(settings)


@_service(RouterSettings)
def router(settings: RouterSettings) -> None:
    """Run one router, for workers that are started separately."""
    _require_token(settings)
    logs.configure("router", settings.log_level, settings.log_format)
    discovery.check(settings.discovery)
    from baton_router.main import run

    run(settings)


@_service(WorkerSettings)
def worker(settings: WorkerSettings) -> None:
    """Run one worker, for a router that is started separately."""
    _require_token(settings)
    logs.configure(settings.role, settings.log_level, settings.log_format)
    _check_registration(settings)
    from baton.worker.main import run

    run(settings)


@_service(PlannerSettings)
def planner(settings: PlannerSettings) -> None:
    """Size the prefill and decode pools for latency targets."""
    logs.configure("planner", settings.log_level, settings.log_format)
    from baton.cluster.planner.main import run

    run(settings)


@baton.command("weight-cache")
@click.option(
    "--weight-cache-socket",
    "name",
    envvar=variable("weight_cache_socket"),
    show_envvar=True,
    help="A path, or @name for an abstract socket. Default: @baton-weights-UID.",
)
@click.option(
    "--max-size-mb",
    type=click.IntRange(min=1),
    help="The most host memory to hold, in MiB. Default: what is available now.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    envvar=variable("log_format"),
    show_envvar=True,
    help="`json` logs one object a line.",
)
def weight_cache(name: str | None, max_size_mb: int | None, log_format: str) -> None:
    """Hold weights for workers that have --weight-cache-mode client."""
    from baton.engine import host_memory
    from baton.weight_cache import daemon

    logs.configure("weight-cache", "info", log_format)
    daemon.run(name, max_size_mb << 20 if max_size_mb else host_memory.available())


def _require_token(settings: ProcessSettings) -> None:
    if settings.cluster_token is None:
        raise StartupError(
            "BATON_CLUSTER_TOKEN (or --cluster-token) is required: "
            "give the routers and the workers of a cluster the same secret."
        )


def _check_registration(settings: ServeSettings | WorkerSettings) -> None:
    """Here, so that a process that `baton serve` restarts serves whatever Redis says by then."""
    if isinstance(settings, ServeSettings) and settings.ray_address:
        pass  # each worker registers its node's address
    elif discovery.takes_registrations(settings.discovery):
        discovery.advertised(settings.host, settings.advertise_host, settings.grpc_listen_port)
    elif settings.advertise_host:
        raise StartupError("--advertise-host needs a --discovery to register in, such as redis://")
    if settings.discovery is not None:
        discovery.check(settings.discovery)


_url_option = click.option(
    "--url",
    envvar=variable("url"),
    default=f"http://127.0.0.1:{DEFAULT_PORT}",
    show_default=True,
    show_envvar=True,
    help="The server's address.",
)
_key_option = click.option(
    "--api-key", envvar=variable("api_key"), show_envvar=True, help="The server's key, if any."
)


@baton.command()
@_url_option
@_key_option
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
def status(url: str, api_key: str | None, watch: bool) -> None:
    """Show the workers, their load and their caches."""
    import uvloop

    from baton.cli.status import run

    with suppress(KeyboardInterrupt):
        uvloop.run(run(url, api_key, watch))


@baton.command()
@_url_option
@_key_option
@click.option("--system", help="The system message.")
@click.option("--temperature", type=float, default=0.7, show_default=True, help="0 is greedy.")
@click.option("--max-tokens", type=int, default=1024, show_default=True, help="Of each answer.")
def chat(**arguments: Any) -> None:
    """Chat in the terminal, and see each answer's TTFT, cache hit and workers."""
    from baton.cli.chat import Conversation

    sys.exit(not Conversation(**arguments).hold())


_MACHINE_FLAGS = "device", "dtype", "kernel_backend", "cpu_threads", "transport"


@baton.command(
    params=[
        replace(option, required=False).to_click(
            hidden=option.name not in (*Hardware.model_fields, *_MACHINE_FLAGS, *SIZING_FLAGS)
        )
        for option in (
            *options_of(Hardware),
            *options_of(ServeSettings),
            *already_so(ServeSettings),
        )
    ],
    epilog="With --gpu-memory-gb it takes every flag, variable and config file of `baton serve`.",
)
@_config_option
def doctor(config: Path | None, **flags: object) -> None:
    """Show what will be used on this machine and why, or whether a model would fit some GPUs."""
    described = {name: flags.pop(name) for name in Hardware.model_fields}
    hardware = sources.resolve(Hardware, described, {}, None)
    if hardware.gpu_memory_gb:
        cluster = sources.resolve(ServeSettings, flags, os.environ, config)
        from baton.cli import sizing

        sys.exit(not sizing.run(cluster, hardware))
    _refuse_flags({"config", *described, *flags} - {*_MACHINE_FLAGS}, "needs --gpu-memory-gb")
    own = {name: flags[name] for name in _MACHINE_FLAGS}
    settings = sources.resolve(EngineSettings, own | {"model_path": "none"}, os.environ, None)
    from baton.cli.doctor import run

    sys.exit(not run(settings))


@baton.command(epilog="\b\n" + "\n".join(f"{n:8}{w.__doc__}" for n, w in WORKLOADS.items()))
@_url_option
@_key_option
@click.option(
    "--endpoint",
    "endpoints",
    multiple=True,
    metavar="NAME=URL[,model=M][,key=VARIABLE]",
    help="In place of --url, one of several servers to compare. `key` names the variable that "
    "holds its API key.",
)
@click.option(
    "--peer",
    "peers",
    multiple=True,
    metavar="NAME",
    help="An endpoint with which the others are compared. May be given more than once. "
    "Default: all but the first.",
)
@click.option("--model", help="The model to ask for. Default: the first that the server lists.")
@click.option(
    "--workload",
    "names",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    help="May be given more than once. Default: all but `long`, or with --rate `unique`.",
)
@click.option("--repeat", type=click.IntRange(min=1), default=1, help="Runs of each workload.")
@click.option(
    "--rate",
    "rates",
    type=float,
    multiple=True,
    help="Requests arrive at random, this many a second, answered or not. Several make a sweep.",
)
@click.option(
    "--duration", type=float, default=30, show_default=True, help="Seconds of arrivals at a --rate."
)
@click.option("--seed", default=0, show_default=True, help="Of the arrivals, not of the prompts.")
@click.option("--ttft-target", type=float, help="For goodput: seconds to a request's first token.")
@click.option("--itl-target", type=float, help="For goodput: its mean seconds for each later one.")
@click.option("--json", "as_json", is_flag=True, help="Print every run as JSON, not a table.")
@click.option(
    "--output-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write that JSON to this file.",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a report with plots to this file.",
)
@click.option(
    "--trace",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Use no server: replay this trace of --record-trace, or of Mooncake, through every "
    "eviction policy. The flags below go with it.",
)
@click.option(
    "--pool-tokens",
    type=click.IntRange(min=1),
    multiple=True,
    help="A pool size to try. May be given more than once. Default: a range that suits the trace.",
)
@click.option(
    "--block-size",
    type=click.IntRange(min=1),
    help="The tokens for each hash, if the trace does not say. Default: Mooncake's 512.",
)
@click.option(
    "--radix-eviction-policy-config",
    "config",
    type=parse_eviction_config,
    metavar="JSON",
    help="As for a worker. Default half_life of the aged policies: a tenth of the requests.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw the hit rates in this .png, .svg or .pdf file.",
)
def bench(as_json: bool, **arguments: Any) -> None:
    """Load-test and compare OpenAI-compatible servers, or eviction policies on a trace."""
    names = "trace", "pool_tokens", "block_size", "config", "plot"
    of_replay = {name: arguments.pop(name) for name in names}
    if of_replay["trace"]:
        _refuse_flags(arguments, "does not go with --trace, which uses no server")
        from baton.cli import replay

        replay.run(**of_replay, as_json=as_json)
        return
    _refuse_flags(of_replay, "needs --trace")
    if arguments["endpoints"]:
        _refuse_flags(("url", "api_key"), "does not go with --endpoint, which has its own")
    if not arguments["rates"]:
        _refuse_flags(("duration", "seed"), "needs --rate")
    import uvloop

    from baton.cli.bench import run

    sys.exit(not uvloop.run(run(**arguments, as_json=as_json)))


def _refuse_flags(names: Collection[str], why: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name in names and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {why}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the locale cannot print
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        baton(prog_name="baton")
    except StartupError as error:
        if not logs.is_json():
            sys.exit(f"Error: {error}")
        log.error("%s", error)
        sys.exit(1)
