"""Merges flags, environment variables and a config file into a command's validated settings.

Everything that is wrong with them is reported in one message, which names each flag, variable or
line as the user wrote it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from baton.cli import compat_flags
from baton.cli.arguments import Argument, Arity, read_config_file, split_command_line, with_dashes
from baton.cli.attention_flags import split_attention_config
from baton.cli.compat_flags import Equivalent, Ignored, Rule, Unsupported, look_up, matches
from baton.cli.options import (
    ENV_PREFIX,
    SettingOption,
    baton_variables,
    did_you_mean,
    env_var_name,
    flag_name,
    options_of,
)
from baton.cli.parallel_flags import PARALLEL_OPTIONS, convert_parallel_flags
from baton.cli.speculative_flags import (
    SPECULATIVE_OPTIONS,
    convert_speculative_flags,
    split_speculative_config,
)
from baton_common.errors import StartupError
from baton_common.settings import PlannerSettings, RouterSettings, ServeSettings, WorkerSettings

S = TypeVar("S", bound=BaseModel)

COMMANDS: dict[str, type[BaseModel]] = {
    "serve": ServeSettings,
    "router": RouterSettings,
    "worker": WorkerSettings,
    "planner": PlannerSettings,
}
CONFIG_OPTION = SettingOption("config", "A YAML file of settings.")
_MAX_JSON_KEYS = 16  # in one dotted flag


class SettingsResolver:
    """Collects the arguments of one command. `extras` are flags of its own that are no settings."""

    def __init__(self, settings: type[BaseModel], extras: Sequence[SettingOption] = ()) -> None:
        self.given: dict[str, Argument] = {}  # by the setting's name
        self._options, self._extras = _by_spelling(settings), _spellings((*extras, CONFIG_OPTION))
        self._notes: list[str] = []
        self._problems: list[str] = []
        self._sources: dict[Ignored | Unsupported, list[str]] = {}

    def read_command_line(self, words: Sequence[str]) -> dict[str, Argument]:
        """Returns the settings and the extras on a command line, by name."""
        arguments = split_command_line(words, self._arity)
        return self._translate(arguments, self._options | self._extras)

    def merge(
        self, flags: Mapping[str, Argument], environ: Mapping[str, str], config: Path | None
    ) -> None:
        """Sets `given`. A flag overrides a variable, which overrides the file."""
        in_file = self._translate(read_config_file(config) if config else (), self._options)
        self.given = in_file | self._translate(self._variables(environ), self._options) | {**flags}
        self._notes += convert_parallel_flags(self.given)
        with self._collecting_problem():
            self._notes += convert_speculative_flags(self.given)

    def validate(self, settings: type[S]) -> S:
        """Returns the `settings` that `given` has, or raises with every problem found so far."""
        options = {option.name: option for option in options_of(settings)}
        values = {name: each.items or each.text for name, each in self.given.items()}
        problems = [
            f"{', '.join(sources)}: {rule.advice}"
            for rule, sources in self._sources.items()
            if isinstance(rule, Unsupported)
        ] + self._problems
        try:
            valid = settings.model_validate(
                {name: values[name] for name in options.keys() & values}
            )
            if not problems:
                return valid
        except ValidationError as error:
            problems += _error_messages(error, options, self.given)
        if len(problems) > 1:
            problems.insert(0, f"the settings have {len(problems)} problems:")
        raise StartupError("\n  ".join(problems))

    @property
    def notes(self) -> list[str]:
        """The lines to log about flags of SGLang and vLLM. One of them names all ignored flags."""
        ignored = [
            f"{', '.join(sources)} ({rule.reason.removesuffix('.')})"
            for rule, sources in self._sources.items()
            if isinstance(rule, Ignored)
        ]
        return self._notes + [f"these settings change nothing: {'; '.join(ignored)}"] * bool(
            ignored
        )

    def _arity(self, name: str) -> Arity:
        options = self._options | self._extras
        rule = look_up(name, compat_flags.FLAGS)
        option = options.get(name.partition(".")[0])
        if not option and isinstance(rule, Equivalent):
            option = options.get(rule.setting.partition(".")[0])
        if not option:
            return "none" if matches(name, compat_flags.SWITCHES) else "any"
        if option.kind == "array" or option.name == "served_model_name":  # vLLM takes several names
            return "several"
        return "none" if option.kind == "boolean" else "one"

    def _variables(self, environ: Mapping[str, str]) -> Iterator[Argument]:
        """Yields the variables that this command takes. Others may be meant for another command."""
        variables = baton_variables(environ)
        for name, option in self._options.items():
            variable = env_var_name(name)
            # A blank secret is kept, so that it is refused. Otherwise the server would be open.
            if variables.pop(variable, None) or (option.secret and variable in environ):
                yield Argument(name, environ[variable], variable)
        for variable in filter(is_compat_variable, variables):
            argument = Argument(_name_of(variable), variables[variable], variable)
            rule = _rule_for(argument)
            if _base_name(rule.setting) in self._options if isinstance(rule, Equivalent) else rule:
                yield argument

    def _translate(
        self, arguments: Iterable[Argument], options: Mapping[str, SettingOption]
    ) -> dict[str, Argument]:
        """Returns the arguments of one origin under Baton's names, and records all the others."""
        found: dict[str, Argument] = {}
        for written in self._split(arguments):
            with self._collecting_problem():
                if argument := self._rename(written, options):
                    option = options[_base_name(argument.name)]
                    if argument := self._convert_value(argument, option):
                        earlier = found.get(option.name)
                        found[option.name] = _combine(earlier, argument, option)
        return found

    def _split(self, arguments: Iterable[Argument]) -> Iterator[Argument]:
        for argument in arguments:
            with self._collecting_problem():
                for part in split_speculative_config(argument):
                    yield from split_attention_config(part)

    @contextmanager
    def _collecting_problem(self) -> Iterator[None]:
        """Keeps the message of a `StartupError` for `validate`, which reports them all at once."""
        try:
            yield
        except StartupError as problem:
            self._problems.append(str(problem))

    def _rename(self, argument: Argument, options: Mapping[str, SettingOption]) -> Argument | None:
        """Returns the argument under the name of one of `options`, or None if it sets nothing."""
        if argument.name.startswith("no-") and argument.boolean is not None:
            if not argument.boolean:
                return None
            argument = replace(argument, name=argument.name.removeprefix("no-"), text="false")
        if _base_name(argument.name) in options:
            return argument
        rule = _rule_for(argument)
        if isinstance(rule, Equivalent):
            if rule.value:
                argument = Argument(argument.name, rule.value, argument.source)
            keys = argument.name.removeprefix(_base_name(argument.name))
            argument = replace(argument, name=rule.setting + keys)
            if _base_name(argument.name) in options:
                return argument
        elif rule:
            if argument.shape != "null":
                self._record(rule, argument.source)
            return None
        raise StartupError(_unknown_message(argument, options))

    def _convert_value(self, argument: Argument, option: SettingOption) -> Argument | None:
        """Returns the argument with a value as Baton spells it, or None if it sets nothing."""
        is_empty = argument.shape == "null" or (argument.shape == "list" and not argument.items)
        if is_empty and not option.secret:
            return None
        if argument.shape == "bare" and option.kind != "boolean":
            raise StartupError(f"{argument.source} needs a value.")
        if "." in argument.name and option.kind == "object":
            return _nest(argument)
        own_shape = {"object": "mapping", "array": "list"}.get(option.kind)
        if "." in argument.name or argument.shape not in ("scalar", "bare", "null", own_shape):
            expected = f"a {own_shape}" if own_shape else "a single value"
            raise StartupError(f"{argument.source} takes {expected}.")
        if option.kind == "boolean":
            if argument.boolean is None:
                raise StartupError(f"{argument.source} takes true or false.")
            return replace(argument, text=str(argument.boolean).lower())
        if (text := argument.text.lower()) in option.choices:
            return replace(argument, text=text)
        value = look_up(text, compat_flags.VALUES.get(with_dashes(option.name), {}))
        if isinstance(value, Ignored):
            self._record(value, f"{argument.source} {argument.text}")
            return None
        return replace(argument, text=value) if value else argument

    def _record(self, rule: Ignored | Unsupported, source: str) -> None:
        self._sources.setdefault(rule, []).append(source)


def resolve_settings(
    settings: type[S], flags: Mapping[str, object], environ: Mapping[str, str], config: Path | None
) -> S:
    """Returns validated `settings`. `flags` has each flag's value or tuple of values, by name."""
    words = [
        f"{flag_name(name)}={each}"
        for name, value in flags.items()
        for each in (value if isinstance(value, tuple) else [value])
        if each is not None
    ]
    resolver = SettingsResolver(settings)
    resolver.merge(resolver.read_command_line(words), environ, config)
    return resolver.validate(settings)


def known_variables() -> list[str]:
    """Returns the variables of all commands, since one environment often serves several."""
    names = {name for settings in COMMANDS.values() for name in _by_spelling(settings)}
    return [env_var_name(name) for name in ("config", "url", *sorted(names))]


def is_compat_variable(variable: str) -> bool:
    """Whether the variable is named for a flag of SGLang or vLLM that Baton accepts."""
    rule = look_up(_name_of(variable), compat_flags.FLAGS)
    return rule is not None and not isinstance(rule, Unsupported)


def _name_of(variable: str) -> str:
    return with_dashes(variable.removeprefix(ENV_PREFIX).lower())


def _spellings(options: Iterable[SettingOption]) -> dict[str, SettingOption]:
    return {with_dashes(name): option for option in options for name in option.names}


def _by_spelling(settings: type[BaseModel]) -> dict[str, SettingOption]:
    has_workers = "tp_size" in settings.model_fields
    converted = (*PARALLEL_OPTIONS, *SPECULATIVE_OPTIONS) if has_workers else ()
    return _spellings((*options_of(settings), *converted))


def _base_name(name: str) -> str:
    return name.partition(".")[0]


def _rule_for(argument: Argument) -> Rule | None:
    rule = look_up(_base_name(argument.name), compat_flags.FLAGS)
    if isinstance(rule, dict):
        text = str(argument.boolean) if "true" in rule else argument.text
        return look_up(text.lower() or "null", rule)
    if isinstance(rule, Unsupported) and argument.boolean is False and "." not in argument.name:
        return Ignored("That feature is off.")
    return rule


def _unknown_message(argument: Argument, options: Iterable[str]) -> str:
    name, source = _base_name(argument.name), argument.source
    owners = [f"`baton {key}`" for key, each in COMMANDS.items() if name in _by_spelling(each)]
    if owners:
        return f"{source} is not a setting of this command. Give --{name} to {' or '.join(owners)}."
    hint = did_you_mean(name, options, "--" * source.startswith("-"))
    return f"{source} is not a setting of this command.{hint or ' Remove it, or see --help.'}"


def _nest(argument: Argument) -> Argument:
    """Turns `--name.a.b VALUE` into the JSON object `{"a": {"b": VALUE}}`."""
    name, *keys = argument.name.split(".")
    if len(keys) > _MAX_JSON_KEYS:
        raise StartupError(f"{argument.source} has more than {_MAX_JSON_KEYS} keys.")
    text = argument.text.lower() if argument.text in ("True", "False") else argument.text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        text = json.dumps(text)
    for key in reversed(keys):
        text = f"{{{json.dumps(key)}: {text}}}"
    return Argument(name, text, argument.source, "mapping")


def _combine(earlier: Argument | None, later: Argument, option: SettingOption) -> Argument:
    """Returns the one value that two arguments of the same origin give a setting."""
    if earlier is None or earlier.text == later.text:
        return later
    if option.kind == "array" and later.source.startswith("-"):  # a repeated flag
        items = [item for each in (earlier, later) for item in each.items or [each.text]]
        return Argument.from_list(later.name, items, later.source)
    if option.kind == "object" and earlier.source != later.source:
        try:
            merged = _merge_objects(json.loads(earlier.text), json.loads(later.text))
            return replace(later, text=json.dumps(merged))
        except (ValueError, RecursionError):
            pass
    raise StartupError(f"{later.source} contradicts {earlier.source}")


def _merge_objects(first: Any, second: Any) -> Any:
    """Joins two JSON objects, and raises `ValueError` if they disagree on a key."""
    if isinstance(first, dict) and isinstance(second, dict):
        shared = {key: _merge_objects(first[key], second[key]) for key in first if key in second}
        return first | second | shared
    if first != second:
        raise ValueError
    return first


def _error_messages(
    error: ValidationError, options: Mapping[str, SettingOption], given: Mapping[str, Argument]
) -> Iterator[str]:
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            yield reason
            continue
        option = options[str(problem["loc"][0])]
        if value := given.get(option.name):
            shown = "" if option.secret else f" {value.text!r}"
            hint = did_you_mean(value.text, option.choices)
            stop = "" if reason.endswith("?") else "."
            yield f"{value.source}{shown}: {reason[0].lower()}{reason[1:]}{stop}{hint}"
        else:
            flag, variable = flag_name(option.name), env_var_name(option.name)
            yield f"{flag} (or {variable}) is required. {option.help}"
