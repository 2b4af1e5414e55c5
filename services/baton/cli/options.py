"""Describes each setting as a flag and as an environment variable."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from typing import Any

import click
from pydantic import AliasChoices, BaseModel

ENV_PREFIX = "BATON_"

# Kubernetes defines these in every pod for each Service whose name starts with "baton".
_KUBERNETES_VARIABLE = re.compile(
    r"\w+_SERVICE_(HOST|PORT\w*)=|\w+_PORT_\d+_(TCP|UDP|SCTP)\w*=|\w+_PORT=(tcp|udp|sctp)://"
)


@dataclass(frozen=True)
class SettingOption:
    """The name, type and help text of one setting that users can give."""

    name: str
    help: str = ""
    aliases: tuple[str, ...] = ()
    kind: str = "string"  # a JSON Schema type
    choices: tuple[str, ...] = ()
    default: object = None
    required: bool = False
    secret: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def metavar(self) -> str:
        by_kind = {"integer": "N", "number": "X", "object": "JSON"}
        return "|".join(self.choices) or by_kind.get(self.kind, "TEXT")

    def to_click(self, *, hidden: bool = False) -> click.Option:
        """Returns the flag as `--help` shows it."""
        declarations = [*map(flag_name, self.names), self.name]
        text = self.help.replace("`", "")
        if self.kind == "boolean":
            return click.Option(declarations, is_flag=True, default=None, help=text, hidden=hidden)
        if self.kind == "array":
            return click.Option(declarations, metavar=self.metavar, help=text, multiple=True)
        if self.required:
            text += " Required."
        elif self.default is not None:
            text += f" Default: {self.default}."
        return click.Option(declarations, metavar=self.metavar, help=text, hidden=hidden)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def env_var_name(name: str) -> str:
    return ENV_PREFIX + name.upper().replace("-", "_")


@cache
def options_of(settings: type[BaseModel]) -> tuple[SettingOption, ...]:
    """Returns an option for each field of `settings` that users may set."""
    properties: dict[str, dict[str, Any]] = settings.model_json_schema(by_alias=False)["properties"]
    options = []
    for name, schema in properties.items():
        field = settings.model_fields[name]
        value = schema.get("anyOf", [schema])[0]  # an optional field lists its type before null
        alias = field.validation_alias
        spellings = alias.choices if isinstance(alias, AliasChoices) else []
        options.append(
            SettingOption(
                name=name,
                help=" ".join(schema["description"].split()),
                aliases=tuple(str(other) for other in spellings if other != name),
                kind=value["type"],
                choices=tuple(value.get("enum") or ([value["const"]] if "const" in value else [])),
                default=None if value["type"] == "array" else schema.get("default"),
                required=field.is_required(),
                secret=value.get("items", value).get("format") == "password",
            )
        )
    return tuple(options)


def unknown_variable_warnings(environ: Mapping[str, str], known: Sequence[str]) -> Iterator[str]:
    """Yields a warning for each `BATON_*` variable that is not in `known`."""
    for name in sorted(baton_variables(environ).keys() - known):
        stems = [other.removeprefix(ENV_PREFIX) for other in known]
        hint = did_you_mean(name.removeprefix(ENV_PREFIX), stems, ENV_PREFIX)
        yield f"{name} is not a setting, and is ignored.{hint}"


def baton_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the `BATON_*` variables that the user has set. An empty one counts as unset."""
    return {
        name: text
        for name, text in environ.items()
        if name.startswith(ENV_PREFIX) and text and not _KUBERNETES_VARIABLE.match(f"{name}={text}")
    }


def did_you_mean(word: str, spellings: Iterable[str], prefix: str = "") -> str:
    """Returns a question that names the spelling of which `word` is a typo, or "" if none is."""
    similarity, nearest = max(
        ((_similarity(word, each), each) for each in spellings), default=(0, "")
    )
    return f" Did you mean {prefix}{nearest}?" if similarity >= 0.75 else ""


def _similarity(given: str, known: str) -> float:
    """Compares the one word in which two names differ. Names that differ more are unrelated.

    So are those that differ in a short word or a number, as `prefill-pp` and `prefill-tp` do.
    """
    ours, theirs = (re.split("[-_]", name.lower()) for name in (given, known))
    if "".join(ours) == "".join(theirs):
        return 1
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]
    if len(ours) != len(theirs) or len(pairs) != 1:
        return 0
    typo, word = pairs[0]
    if len(word) < 4 or re.findall(r"\d+", typo) not in ([], re.findall(r"\d+", word)):
        return 0
    return SequenceMatcher(None, typo, word).ratio()
