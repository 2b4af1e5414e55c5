"""The `baton` command, its subcommands and their flags.

Each subcommand imports its implementation only when it runs, so that the others start quickly and
the router's commands never load torch.
"""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from baton.cli import options
from baton.cli.arguments import Argument
from baton.cli.hardware import SIZING_FLAGS, TargetHardware
from baton.cli.options import SettingOption, env_var_name, options_of
from baton.cli.resolver import (
    CONFIG_OPTION,
    S,
    SettingsResolver,
    is_compat_variable,
    known_variables,
)
from baton_common import discovery, logs
from baton_common.errors import StartupError
from baton_common.settings import (
    DEFAULT_PORT,
    EngineSettings,
    PlannerSettings,
    ProcessSettings,
    RouterSettings,
    ServeSettings,
    WorkerSettings,
    parse_eviction_config,
)
from baton_loadtest.workloads import MAX_ARRIVALS, WORKLOADS

log = logging.getLogger(__name__)

_url_option = click.option(
    "--url",
    envvar=env_var_name("url"),
    default=f"http://127.0.0.1:{DEFAULT_PORT}",
    show_default=True,
    show_envvar=True,
    help="The server's address.",
)
_key_option = click.option(
    "--api-key",
    envvar=env_var_name("api_key"),
    show_envvar=True,
    callback=lambda _context, _option, keys: keys and keys.splitlines()[0],
    help="The server's API key, if any. If the variable has several lines, the first is used.",
)
_OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
# The flags of `baton doctor` that apply when it describes this machine.
_MACHINE_FLAGS = "device", "dtype", "kernel_backend", "cpu_threads", "transport"
# The flags with which it describes a model's chat formats too.
_CHAT_FLAGS = (
    *("model_path", "revision", "chat_template", "default_chat_template_kwargs"),
    *("tool_call_parser", "reasoning_parser"),
)
_DOCTOR_FLAGS = (*TargetHardware.model_fields, *_MACHINE_FLAGS, *_CHAT_FLAGS, *SIZING_FLAGS)
_JSON_OPTION = SettingOption("json", "Print the report as JSON.", kind="boolean")


class _SettingsCommand(click.Command):
    """A command that gets its command line as `words`, so that it can report all problems at once.

    Its `params` serve only `--help`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if {*args} & {*ctx.help_option_names}:
            return super().parse_args(ctx, ["--help"])
        ctx.params["words"] = args
        return []


class _StrictGroup(click.Group):
    """A command group that rejects two different values for one flag. Click would keep the last."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            _reject_repeated_flags(command, rest)
        return name, command, rest


def _reject_repeated_flags(command: click.Command, arguments: list[str]) -> None:
    """Parses the arguments with every flag made repeatable, to find flags with several values."""
    params = [copy(param) for param in command.params]
    single = [p for p in params if isinstance(p, click.Option) and not (p.multiple or p.is_flag)]
    for option in single:
        option.multiple = True
    collecting = click.Command(command.name, params=params)
    parser = collecting.make_parser(
        click.Context(collecting, resilient_parsing=True, ignore_unknown_options=True)
    )
    values, _, _ = parser.parse_args(list(arguments))
    for option in single:
        if len(set(values.get(option.name or "", ()))) > 1:
            raise click.UsageError(
                f"{option.opts[0]} is given several times with different values, but takes one."
            )


def _reject_flags(names: Collection[str], why: str) -> None:
    """Raises a usage error that ends with `why` if one of these flags is on the command line."""
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name in names and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {why}")


@click.group(
    cls=_StrictGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="baton-serve")
def baton() -> None:
    """Serve language models from a cluster of prefill and decode workers."""
    known = [*known_variables(), *filter(is_compat_variable, options.baton_variables(os.environ))]
    for warning in options.unknown_variable_warnings(os.environ, known):
        click.echo(f"Warning: {warning}", err=True)


def main() -> None:
    """Runs the command line, and turns a `StartupError` into a message and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may have characters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        baton(prog_name="baton")
    except StartupError as error:
        if not logs.is_json():
            sys.exit(f"Error: {error}")
        log.error("%s", error)
        sys.exit(1)


def _config_path(flags: dict[str, Argument]) -> Path | None:
    """Removes `--config` from `flags`, and returns the file that it or its variable names."""
    flag = flags.pop("config", None)
    name = flag.text if flag else os.environ.get(env_var_name("config"))
    return Path(name) if name else None


def _service(settings: type[S]) -> Callable[[Callable[[S, list[str]], None]], click.Command]:
    """Returns a decorator that makes a subcommand whose flags are the fields of `settings`.

    The decorated function also gets the lines to log about flags of SGLang and vLLM.
    """

    def register(run: Callable[[S, list[str]], None]) -> click.Command:
        @baton.command(
            run.__name__,
            cls=_SettingsCommand,
            help=run.__doc__,
            params=[option.to_click() for option in (*options_of(settings), CONFIG_OPTION)],
            options_metavar="[MODEL] " * ("model_path" in settings.model_fields) + "[OPTIONS]",
            epilog="Each flag can also be set as an environment variable (BATON_LOG_LEVEL) or in "
            "the config file (log-level). A flag overrides a variable, which overrides the file. "
            "The flags of SGLang and vLLM are accepted where Baton has an equivalent.",
        )
        def command(words: list[str]) -> None:
            # Exit at once on a signal until the service installs its own handlers. There is nothing
            # to clean up, and a KeyboardInterrupt would wait for downloads or break an import.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
            os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC logs every closed connection
            # gRPC's fork handlers start threads in a child, which then often crashes before exec.
            os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
            resolver = SettingsResolver(settings)
            flags = resolver.read_command_line(words)
            config = _config_path(flags)
            resolver.merge(flags, os.environ, config)
            run(resolver.validate(settings), resolver.notes)

        return command

    return register


def _start_logging(
    name: str, settings: ProcessSettings | PlannerSettings, notes: Sequence[str]
) -> None:
    logs.configure(name, settings.log_level, settings.log_format)
    for note in notes:
        log.info("%s", note)


@_service(ServeSettings)
def serve(settings: ServeSettings, notes: list[str]) -> None:
    """Run a router and its workers, on this machine or on Ray."""
    _start_logging("launcher", settings, notes)
    _check_discovery(settings)
    if settings.discovery and not settings.cluster_token:
        log.warning("no other router or worker can join without a shared BATON_CLUSTER_TOKEN")
    from baton.cache.storage import open_storage_backend
    from baton.cluster import launcher

    if not settings.ray_address:  # on Ray, the storage is on the workers' machines
        open_storage_backend(settings)
    launcher.run(settings)


@_service(RouterSettings)
def router(settings: RouterSettings, notes: list[str]) -> None:
    """Run one router, for workers that are started separately."""
    _require_token(settings)
    _start_logging("router", settings, notes)
    discovery.check(settings.discovery)
    from baton_router.main import run

    run(settings)


@_service(WorkerSettings)
def worker(settings: WorkerSettings, notes: list[str]) -> None:
    """Run one worker, for a router that is started separately."""
    _require_token(settings)
    _start_logging(settings.role, settings, notes)
    _check_discovery(settings)
    from baton.worker.main import run

    run(settings)


@_service(PlannerSettings)
def planner(settings: PlannerSettings, notes: list[str]) -> None:
    """Autoscale the prefill and decode pools to meet latency targets."""
    _start_logging("planner", settings, notes)
    from baton.cluster.planner.main import run

    run(settings)


@baton.command("weight-cache")
@click.option(
    "--weight-cache-socket",
    "name",
    envvar=env_var_name("weight_cache_socket"),
    show_envvar=True,
    help="A path, or @name for an abstract socket. Default: @baton-weights-UID.",
)
@click.option(
    "--max-size-mb",
    type=click.IntRange(min=1),
    help="The maximum host memory to use, in MiB. Default: all that is available at start-up.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    envvar=env_var_name("log_format"),
    show_envvar=True,
    help="`json` logs one JSON object per line.",
)
def weight_cache(name: str | None, max_size_mb: int | None, log_format: str) -> None:
    """Keep weights in shared memory for workers with --weight-cache-mode client."""
    from baton.startup import free_memory
    from baton.weight_cache import daemon

    logs.configure("weight-cache", "info", log_format)
    daemon.run(name, max_size_mb << 20 if max_size_mb else free_memory.available_host_bytes())


def _require_token(settings: ProcessSettings) -> None:
    if settings.cluster_token is None:
        raise StartupError(
            "BATON_CLUSTER_TOKEN (or --cluster-token) is required: "
            "give the routers and the workers of a cluster the same secret."
        )


def _check_discovery(settings: ServeSettings | WorkerSettings) -> None:
    """Validates the discovery settings, and checks that the discovery service can be used.

    This runs here and not in the service, so that a process that `baton serve` restarts comes up
    even if Redis is unavailable by then.
    """
    if isinstance(settings, ServeSettings) and settings.ray_address:
        pass  # each worker registers its node's address
    elif discovery.accepts_registrations(settings.discovery):
        port = settings.grpc_listen_port
        discovery.advertised_address(settings.host, settings.advertise_host, port)
    elif settings.advertise_host:
        raise StartupError("--advertise-host needs a --discovery to register in, such as redis://")
    if settings.discovery is not None:
        discovery.check(settings.discovery)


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
@click.option("--temperature", type=float, help="Sampling temperature. Default: the server's.")
@click.option("--max-tokens", default=1024, show_default=True, help="Maximum tokens per response.")
def chat(**arguments: Any) -> None:
    """Chat in the terminal, and see each response's TTFT, cache hit and workers."""
    from baton.cli.chat import Conversation

    sys.exit(not Conversation(**arguments).run())


@baton.command(
    cls=_SettingsCommand,
    params=[
        *(
            replace(option, required=False).to_click(hidden=option.name not in _DOCTOR_FLAGS)
            for option in (*options_of(TargetHardware), *options_of(ServeSettings))
        ),
        *(option.to_click() for option in (CONFIG_OPTION, _JSON_OPTION)),
    ],
    options_metavar="[MODEL] [OPTIONS]",
    epilog="With a model, all flags, variables and config files of `baton serve` apply.",
)
def doctor(words: list[str]) -> None:
    """Show what Baton would use on this machine, and whether a model loads, fits and chats."""
    resolver = SettingsResolver(ServeSettings, (*options_of(TargetHardware), _JSON_OPTION))
    flags = resolver.read_command_line(words)
    as_json = "json" in flags and bool(flags.pop("json").boolean)
    from baton.cli.doctor import print_refusal

    try:
        sys.exit(not _run_doctor(resolver, flags, as_json))
    except StartupError as error:
        if as_json:
            print_refusal(error)
        raise


def _run_doctor(resolver: SettingsResolver, flags: dict[str, Argument], as_json: bool) -> bool:
    from baton.cli.doctor import report_machine, report_model

    if flags.keys() <= {*_MACHINE_FLAGS}:  # no model is described, whatever the variables say
        resolver.merge(flags | {"model_path": Argument("model", "none", "")}, os.environ, None)
        kept = resolver.given.keys() & {"model_path", *_MACHINE_FLAGS}
        resolver.given = {name: resolver.given[name] for name in kept}
        return report_machine(resolver.validate(EngineSettings), as_json=as_json)
    config = _config_path(flags)
    resolver.merge(flags, os.environ, config)
    settings, hardware = resolver.validate(ServeSettings), resolver.validate(TargetHardware)
    if not hardware.gpu_memory_gb and (names := sorted(hardware.model_fields_set)):
        raise click.UsageError(f"{flags[names[0]].source} needs --gpu-memory-gb")
    for note in resolver.notes:
        click.echo(f"Note: {note}", err=True)
    return report_model(settings, hardware, as_json=as_json)


@baton.command(epilog="\b\n" + "\n".join(f"{n:8}{w.__doc__}" for n, w in WORKLOADS.items()))
@_url_option
@_key_option
@click.option(
    "--endpoint",
    "endpoints",
    multiple=True,
    metavar="NAME=URL[,model=M][,key=VARIABLE]",
    help="A server to compare, in place of --url. Repeat it for each server. `key` names the "
    "environment variable that holds the server's API key.",
)
@click.option(
    "--peer",
    "peers",
    multiple=True,
    metavar="NAME",
    help="An endpoint to compare the others against. Repeatable. Default: all but the first.",
)
@click.option("--model", help="The model to ask for. Default: the first that the server lists.")
@click.option(
    "--workload",
    "names",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    help="A workload to run. Repeatable. Default: the first five, or `unique` with --rate or "
    "--find-goodput, or none with --replay.",
)
@click.option("--repeat", type=click.IntRange(min=1), default=1, help="Runs of each workload.")
@click.option(
    "--rate",
    "rates",
    type=float,
    multiple=True,
    help="Send this many requests per second, at random times. Repeat it to sweep several rates.",
)
@click.option(
    "--find-goodput",
    is_flag=True,
    help="Search for the highest arrival rate at which 90% of requests meet both targets.",
)
@click.option(
    "--precision",
    default=0.1,
    show_default=True,
    help="The search ends when a rate this fraction above the goodput has failed.",
)
@click.option(
    "--duration",
    type=float,
    default=30,
    show_default=True,
    help="Seconds for which a workload arrives at each rate.",
)
@click.option("--seed", default=0, show_default=True, help="Seed for the arrival times only.")
@click.option(
    "--ttft-target",
    type=float,
    default=ProcessSettings.model_fields["ttft_target"].default,
    show_default=True,
    help="Goodput's limit on the time to first token, in seconds.",
)
@click.option(
    "--itl-target",
    type=float,
    default=ProcessSettings.model_fields["itl_target"].default,
    show_default=True,
    help="Goodput's limit on a request's mean seconds between tokens.",
)
@click.option(
    "--replay",
    "trace_file",
    type=click.Path(path_type=Path),
    metavar="TRACE",
    help="Send this trace's arrival times, lengths and shared prefixes to the server. It is from "
    "--record-trace, or in Mooncake's JSON Lines or Azure's CSV.",
)
@click.option("--speed", default=1.0, help="Replay this many times as fast as recorded.")
@click.option("--scale", default=1.0, help="Divide the replay's prompt and output lengths by this.")
@click.option(
    "--num-requests",
    type=click.IntRange(1, MAX_ARRIVALS),
    help="Replay only this many of the first requests.",
)
@click.option(
    "--context-length",
    type=click.IntRange(min=4),
    help="Cut replayed requests to this many tokens. Default: the least that a server lists.",
)
@click.option(
    "--flush-cache",
    is_flag=True,
    help="Empty the server's prefix cache before each run, which slows its other users. "
    "Without this flag, each run avoids cache hits by using new prompts.",
)
@click.option("--json", "as_json", is_flag=True, help="Print every run as JSON, not a table.")
@click.option("--output-file", type=_OUTPUT_FILE, help="Also write the JSON results to this file.")
@click.option("--html", type=_OUTPUT_FILE, help="Also write a report with plots to this file.")
@click.option(
    "--trace",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Run this trace, from --record-trace or in Mooncake's format, through every eviction "
    "policy. This uses no server. The flags below apply only to it, but --replay too takes "
    "--block-size.",
)
@click.option(
    "--pool-tokens",
    type=click.IntRange(min=1),
    multiple=True,
    help="A KV cache size to try, in tokens. Repeatable. Default: a range that suits the trace.",
)
@click.option(
    "--block-size",
    type=click.IntRange(min=1),
    help="Tokens per hash, for a trace that does not record it. Default: 512, as in Mooncake.",
)
@click.option(
    "--radix-eviction-policy-config",
    "config",
    type=parse_eviction_config,
    metavar="JSON",
    help="The policies' options, as for a worker. Default half_life: a tenth of the requests.",
)
@click.option("--plot", type=_OUTPUT_FILE, help="Also plot hit rates in this .png, .svg or .pdf.")
def bench(as_json: bool, **arguments: Any) -> None:
    """Load-test OpenAI-compatible servers, or compare eviction policies on a trace."""
    names = "trace", "pool_tokens", "config", "plot"
    eviction_flags = {name: arguments.pop(name) for name in names}
    block_size = arguments.pop("block_size")
    import uvloop

    from baton.cli.bench import compare_eviction_policies, run

    if eviction_flags["trace"]:
        _reject_flags(arguments, "cannot be used with --trace, which needs no server")
        return compare_eviction_policies(**eviction_flags, block_size=block_size, as_json=as_json)
    _reject_flags(eviction_flags, "needs --trace")
    if arguments["endpoints"]:
        _reject_flags(("url", "api_key"), "cannot be used with --endpoint, which replaces it")
    if arguments["find_goodput"]:
        _reject_flags(("rates", "speed"), "cannot be used with --find-goodput, which sets the rate")
    else:
        _reject_flags(("precision",), "needs --find-goodput")
    if arguments["rates"]:
        _reject_flags(("speed",), "cannot be used with --rate, which sets the speed")
    elif not arguments["find_goodput"]:
        _reject_flags(("duration", "seed"), "needs --rate or --find-goodput")
    if not arguments["trace_file"]:
        _reject_flags(("speed", "scale", "num_requests", "context_length"), "needs --replay")
        _reject_flags(("block_size",), "needs --trace or --replay")
    elif not arguments["names"]:
        _reject_flags(("duration", "seed"), "does not apply to --replay, which has its own times")
    sys.exit(not uvloop.run(run(**arguments, block_size=block_size, as_json=as_json)))
