"""Prints a benchmark's measurements beside their targets, as text and as JSON."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import wraps
from pathlib import Path

import click

from baton_common.errors import StartupError

rehearse_option = click.option("--rehearse", is_flag=True, help="Use tiny sizes, on the CPU.")


@dataclass(frozen=True)
class Figure:
    """One measurement, with an optional lower (`least`) or upper (`most`) target."""

    name: str
    value: float
    unit: str
    detail: str = ""
    least: float | None = None
    most: float | None = None

    @property
    def target(self) -> str:
        """Describes the target and whether it was met, or is empty if there is no target."""
        if self.least is not None:
            bound, is_met = f">= {self.least:g}", self.value >= self.least
        elif self.most is not None:
            bound, is_met = f"<= {self.most:g}", self.value <= self.most
        else:
            return ""
        return f"{bound}{self.unit}: {'met' if is_met else 'MISSED'}"

    def as_json(self) -> dict[str, object]:
        """Returns its fields, and its printed form as `row`."""
        return asdict(self) | {"row": str(self)}

    def __str__(self) -> str:
        value = f"{self.value:,.{0 if abs(self.value) >= 1000 else 2}f}{self.unit}"
        return f"{self.name:<44}{value:>15}  {self.target:<17}{self.detail}".rstrip()


def benchmark_command(measure: Callable[..., Iterable[Figure]]) -> click.Command:
    """Turns a function that yields figures into a command that prints them, and adds `--json`.

    Each figure is printed and saved as soon as it is yielded, so a later crash does not lose it.
    """

    @click.command(context_settings={"show_default": True})
    @click.option("--json", "path", type=Path, help="Also append each figure to this file.")
    @wraps(measure)
    def command(path: Path | None, **options: object) -> None:
        try:
            for figure in measure(**options):
                print(figure, flush=True)
                if path:
                    with path.open("a") as file:
                        file.write(json.dumps(figure.as_json()) + "\n")
        except StartupError as error:
            raise click.ClickException(str(error)) from error

    return command
