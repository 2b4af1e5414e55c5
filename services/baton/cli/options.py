"""Exposes settings as flags, environment variables and config file keys, and merges the three.

Each value remembers where it came from, so that an error can name the flag, variable or line.
"""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click
import yaml
from pydantic import AliasChoices, BaseModel, TypeAdapter, ValidationError

from baton_common.errors import StartupError

ENV_PREFIX = "BATON_"
S = TypeVar("S", bound=BaseModel)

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
        """Returns a flag that only collects text. The settings class validates it later."""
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


def _switch(name: str, help_text: str) -> SettingOption:
    return SettingOption(name, help_text, kind="boolean")


def _only(name: str, value: str, help_text: str, *aliases: str) -> SettingOption:
    return SettingOption(name, help_text, aliases, choices=(value,))


# Flags of SGLang and vLLM that ask for what Baton always does. They are accepted so that existing
# launch scripts work, and any other value is rejected with the text given here.
COMPAT_OPTIONS = (
    _switch("enable_metrics", "Every process serves `/metrics`."),
    _switch("enable_cache_report", "`usage` always reports cached tokens."),
    _switch("enable_mixed_chunk", "Prefill and decode tokens always share batches."),
    _switch("disaggregation_decode_enable_radix_cache", "Decode workers keep a prefix cache."),
    _switch("enable_streaming_session", "`/open_session` always accepts `streaming`."),
    _switch("enable_session_radix_cache", "A request's `session_id` keeps its state cached."),
    _switch("trust_remote_code", "Baton never needs or runs code from a checkpoint."),
    _only("grammar_backend", "llguidance", "Grammars are enforced with llguidance."),
    _switch("constrained_json_disable_any_whitespace", "JSON has no extra whitespace by default."),
    _switch("enable_auto_tool_choice", "`tool_choice` may always be `auto`."),
    _only("dp_size", "1", "A router learns each worker's DP size from the worker.", "dp"),
    _only("nnodes", "1", "A router runs on one machine."),
    _only("node_rank", "0", "Only `baton worker` runs on a worker's other nodes."),
    SettingOption("disaggregate", "Routers decide this for workers.", choices=("always", "auto")),
)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def env_var_name(name: str) -> str:
    return ENV_PREFIX + name.upper()


def compat_options(settings: type[BaseModel]) -> list[SettingOption]:
    """Returns the `COMPAT_OPTIONS` that are not real fields of `settings`."""
    return [option for option in COMPAT_OPTIONS if option.name not in settings.model_fields]


def options_of(settings: type[BaseModel]) -> list[SettingOption]:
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
    return options


@dataclass(frozen=True)
class RawValue:
    """A setting's text as the user wrote it, and the flag, variable or line that it came from."""

    text: str
    source: str
    items: tuple[str, ...] = ()  # set for a list, whose `text` then has one item per line

    @classmethod
    def from_list(cls, items: Sequence[str], source: str) -> "RawValue":
        return cls("\n".join(items), source, tuple(items))


def resolve_settings(
    settings: type[S],
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    config: Path | None,
) -> S:
    """Returns validated `settings`. A flag overrides a variable, which overrides the file."""
    own, compat = options_of(settings), compat_options(settings)
    options = [*own, *compat]
    given = _from_file(config, options) if config else {}
    given |= _from_variables(environ, options)
    for name, value in flags.items():
        if isinstance(value, tuple) and value:
            given[name] = RawValue.from_list(value, flag_name(name))
        elif value not in (None, ()):
            given[name] = RawValue(str(value), flag_name(name))
    _check_compat_options(given, compat)
    by_name = {option.name: option for option in own}
    values = {name: given[name].items or given[name].text for name in by_name.keys() & given}
    try:
        return settings.model_validate(values)
    except ValidationError as error:
        raise StartupError("\n".join(_error_messages(error, by_name, given))) from None


def unknown_variable_warnings(environ: Mapping[str, str], known: Sequence[str]) -> Iterator[str]:
    """Yields a warning for each `BATON_*` variable that is not in `known`."""
    for name in sorted(baton_variables(environ).keys() - known):
        stems = [other.removeprefix(ENV_PREFIX) for other in known]
        hint = _did_you_mean(name.removeprefix(ENV_PREFIX), stems, ENV_PREFIX)
        yield f"{name} is not a setting, and is ignored.{hint}"


def baton_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the `BATON_*` variables that the user has set. An empty one counts as unset."""
    return {
        name: text
        for name, text in environ.items()
        if name.startswith(ENV_PREFIX) and text and not _KUBERNETES_VARIABLE.match(f"{name}={text}")
    }


def _from_variables(
    environ: Mapping[str, str], options: Sequence[SettingOption]
) -> dict[str, RawValue]:
    variables = baton_variables(environ)
    given: dict[str, RawValue] = {}
    for option in options:
        for name in map(env_var_name, option.names):
            # Keep a blank secret, so that it is rejected. Ignoring it would leave the server open.
            if name in variables or (option.secret and name in environ):
                _add(given, option.name, RawValue(environ[name], name))
    return given


def _from_file(path: Path, options: Sequence[SettingOption]) -> dict[str, RawValue]:
    # Read YAML nodes, which keep each value's text and line. `yaml.load` would turn an API key of
    # 0123 into 83, and silently drop the first of two duplicate keys.
    try:
        with path.expanduser().open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML: {error}") from None
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} must hold lines of the form `port: 30000`")
    names = {name.replace("_", "-"): option for option in options for name in option.names}
    given: dict[str, RawValue] = {}
    for key, value in root.value:
        source = f"{path}, line {key.start_mark.line + 1}: {key.value}"
        spelling = str(key.value).replace("_", "-")
        if spelling not in names:
            hint = _did_you_mean(spelling, names)
            raise StartupError(f"{source} is not a setting of this command.{hint}")
        option = names[spelling]
        if isinstance(value, yaml.MappingNode) and option.kind == "object":
            _add(given, option.name, RawValue(_as_json(value, source), source))
        elif isinstance(value, yaml.SequenceNode) and option.kind == "array":
            items = [_scalar_text(item, source, "a list of single values") for item in value.value]
            if items or option.secret:
                _add(given, option.name, RawValue.from_list(items, source))
        else:
            shape = {"object": "a mapping", "array": "a list"}.get(option.kind, "a single value")
            text = _scalar_text(value, source, shape)
            if option.secret or not value.tag.endswith(":null"):
                _add(given, option.name, RawValue(text, source))
    return given


def _scalar_text(node: yaml.Node, source: str, shape: str) -> str:
    """Returns a YAML scalar as it was written, or "" for a null."""
    if not isinstance(node, yaml.ScalarNode):
        raise StartupError(f"{source} takes {shape}")
    return "" if node.tag.endswith(":null") else str(node.value)


def _as_json(mapping: yaml.MappingNode, source: str) -> str:
    """Converts a YAML mapping to the JSON that the flag takes. Its keys may use dashes."""
    members = []
    for key, value in mapping.value:
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            raise StartupError(f"{source} takes a single value for each key")
        members.append(
            f"{json.dumps(key.value.replace('-', '_'))}: {json.dumps(_parse_scalar(value))}"
        )
    return f"{{{', '.join(members)}}}"


def _parse_scalar(node: yaml.ScalarNode) -> object:
    """Parses a decimal number or a boolean. The setting validates anything else as text."""
    if node.tag.endswith(":null"):
        return None
    if node.tag.endswith(":bool"):
        return yaml.safe_load(node.value)
    if node.style is None:  # unquoted
        for number in (int, float):
            with suppress(ValueError):
                return number(node.value)
    return node.value


def _add(given: dict[str, RawValue], name: str, value: RawValue) -> None:
    earlier = given.setdefault(name, value)
    if earlier.text != value.text:
        raise StartupError(f"{value.source} contradicts {earlier.source}")


def _check_compat_options(given: Mapping[str, RawValue], options: Sequence[SettingOption]) -> None:
    for option in options:
        value = given.get(option.name)
        if value and not (value.text in option.choices if option.choices else _is_true(value)):
            allowed = option.metavar if option.choices else "true"
            raise StartupError(
                f"{value.source} can only be {allowed}, not {value.text!r}. {option.help}"
            )
    cache = given.get("disaggregation_decode_enable_radix_cache")
    no_cache = given.get("disable_radix_cache")
    if cache and no_cache and _is_true(no_cache):
        raise StartupError(f"{cache.source} contradicts {no_cache.source}")


def _is_true(value: RawValue) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value.text)
    except ValidationError:
        return False


def _error_messages(
    error: ValidationError, options: Mapping[str, SettingOption], given: Mapping[str, RawValue]
) -> Iterator[str]:
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            yield reason
            continue
        option = options[str(problem["loc"][0])]
        if value := given.get(option.name):
            shown = "" if option.secret else f" {value.text!r}"
            hint = _did_you_mean(value.text, option.choices)
            stop = "" if reason.endswith("?") else "."
            yield f"{value.source}{shown}: {reason[0].lower()}{reason[1:]}{stop}{hint}"
        else:
            flag, variable = flag_name(option.name), env_var_name(option.name)
            yield f"{flag} (or {variable}) is required. {option.help}"


def _did_you_mean(word: str, spellings: Iterable[str], prefix: str = "") -> str:
    by_lower = {spelling.lower(): spelling for spelling in spellings}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {prefix}{by_lower[matches[0]]}?" if matches else ""
