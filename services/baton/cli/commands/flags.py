"""The flags that several subcommands share, and the refusal of those that do not go together."""

from collections.abc import Collection
from pathlib import Path

import click
from click.core import ParameterSource

from baton.cli.options import variable
from baton_proto.settings import DEFAULT_PORT

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    envvar=variable("config"),
    metavar="FILE.yaml",
    help="A file of settings.",
)
url_option = click.option(
    "--url",
    envvar=variable("url"),
    default=f"http://127.0.0.1:{DEFAULT_PORT}",
    show_default=True,
    show_envvar=True,
    help="The server's address.",
)
key_option = click.option(
    "--api-key", envvar=variable("api_key"), show_envvar=True, help="The server's key, if any."
)


def refuse_flags(names: Collection[str], why: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name in names and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {why}")
