"""The `baton` command. Each subcommand imports what it runs, so that none pays for another."""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import click

from baton.cli import sources
from baton.cli.options import ALREADY_SO, options_of, variable
from baton.cli.sources import S
from baton_proto import logs
from baton_proto.errors import StartupError
from baton_proto.settings import ProcessSettings, RouterSettings, ServeSettings, WorkerSettings


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="baton-serve")
def baton() -> None:
    """Serves language models from a cluster of prefill and decode workers."""
    for warning in sources.unknown_variables(os.environ, _known_variables()):
        click.echo(f"Warning: {warning}", err=True)


def _known_variables() -> list[str]:
    """Those of every subcommand: one environment often serves several."""
    return [
        variable(spelling.removeprefix("--").replace("-", "_"))
        for command in baton.commands.values()
        for parameter in command.params
        for spelling in parameter.opts
    ]


def _service(settings: type[S]) -> Callable[[Callable[[S], None]], click.Command]:
    """Makes a subcommand whose flags are the fields of `settings`."""

    def register(run: Callable[[S], None]) -> click.Command:
        @baton.command(
            run.__name__,
            help=run.__doc__,
            params=[
                *(option.to_click() for option in options_of(settings)),
                *(option.to_click(hidden=True) for option in ALREADY_SO),
            ],
            epilog="Each flag is also a variable (BATON_MODEL_PATH) and a key of the config file "
            "(model-path). A flag overrides a variable, which overrides the file.",
        )
        @click.option(
            "--config",
            type=click.Path(path_type=Path),
            envvar=variable("config"),
            metavar="FILE.yaml",
            help="A file of settings.",
        )
        def command(config: Path | None, **flags: object) -> None:
            # Until a service installs its handlers there is nothing to tidy, and a
            # KeyboardInterrupt would wait for download threads or break an import.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            run(sources.resolve(settings, flags, os.environ, config))

        return command

    return register


@_service(ServeSettings)
def serve(settings: ServeSettings) -> None:
    """Run a router and its workers on this machine."""
    logs.configure("launcher", settings.log_level)
    from baton.cluster import launcher

    launcher.run(settings)


@_service(RouterSettings)
def router(settings: RouterSettings) -> None:
    """Run one router, for workers that are started separately."""
    _require_token(settings)
    logs.configure("router", settings.log_level)
    from baton_router.main import run

    run(settings)


@_service(WorkerSettings)
def worker(settings: WorkerSettings) -> None:
    """Run one worker, for a router that is started separately."""
    _require_token(settings)
    logs.configure(settings.role, settings.log_level)
    from baton.worker.main import run

    run(settings)


def _require_token(settings: ProcessSettings) -> None:
    if settings.cluster_token is None:
        raise StartupError(
            "BATON_CLUSTER_TOKEN (or --cluster-token) is required: "
            "give the routers and the workers of a cluster the same secret."
        )


def main() -> None:
    try:
        baton(prog_name="baton")
    except StartupError as error:
        sys.exit(f"Error: {error}")
