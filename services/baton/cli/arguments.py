"""Reads a command line or a config file into `Argument`s, in any spelling of SGLang or vLLM."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Literal

import yaml
from pydantic import TypeAdapter, ValidationError

from baton.cli.compat_flags import SHORT_FLAGS
from baton_common.errors import StartupError

# How many of the following words a flag takes. "one" takes even a word that begins with a dash.
Arity = Literal["none", "one", "several", "any"]
# A flag without a value is "bare". A list that holds more than single values is "nested".
Shape = Literal["scalar", "bare", "null", "list", "mapping", "nested"]

_FLAG = re.compile("--?[A-Za-z]")
_BOOLEAN = TypeAdapter(bool)


@dataclass(frozen=True)
class Argument:
    """A setting as the user wrote it, and the flag, variable or line that it came from."""

    name: str  # with dashes. Dots lead to a key of a JSON object.
    text: str
    source: str
    shape: Shape = "scalar"
    items: tuple[str, ...] = ()  # set for a list, whose `text` then has one item per line

    @classmethod
    def from_list(cls, name: str, items: Sequence[str], source: str) -> "Argument":
        return cls(name, "\n".join(items), source, "list", tuple(items))

    @property
    def boolean(self) -> bool | None:
        """The truth value that the text spells, if any."""
        try:
            return _BOOLEAN.validate_python(self.text)
        except ValidationError:
            return None


def with_dashes(spelling: str) -> str:
    """Returns a setting's name with dashes. The JSON keys after a dot keep their underscores."""
    name, dot, keys = spelling.partition(".")
    return name.replace("_", "-") + dot + keys


def split_command_line(words: Sequence[str], arity_of: Callable[[str], Arity]) -> list[Argument]:
    """Returns an argument for each flag. A word that no flag takes is the model."""
    arguments: list[Argument] = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not _FLAG.match(word):
            # The word is not shown in messages, because it may be the rest of an unquoted secret.
            source = f"the word after {arguments[-1].source}" if arguments else "the model"
            arguments.append(Argument("model-path", word, source))
            continue
        flag, equals, attached = word.partition("=")
        base, dot, keys = flag.partition(".")
        name = with_dashes(SHORT_FLAGS.get(base, base.removeprefix("--")) + dot + keys)
        count = 0 if equals else _count_values(arity_of(name), rest)
        values, rest = [attached] if equals else rest[:count], rest[count:]
        if len(values) > 1:
            arguments.append(Argument.from_list(name, values, flag))
        elif values:
            arguments.append(Argument(name, values[0], flag))
        else:
            arguments.append(Argument(name, "true", flag, "bare"))
    return arguments


def _count_values(arity: Arity, rest: Sequence[str]) -> int:
    if arity == "none":
        return int(bool(rest) and rest[0].lower() in ("true", "false"))
    first = int(arity != "any" and bool(rest))
    others = takewhile(lambda word: not _FLAG.match(word), rest[first:])
    return first if arity == "one" else first + len(list(others))


def read_config_file(path: Path) -> Iterator[Argument]:
    """Yields an argument for each key of a YAML file."""
    # Read YAML nodes, which keep each value's text and line. `yaml.load` would turn an API key of
    # 0123 into 83, and silently drop the first of two duplicate keys.
    try:
        with path.expanduser().open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise StartupError(f"{path} is not valid YAML: {error}") from None
    if root is None or _is_null(root):
        return
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} must hold lines of the form `port: 30000`")
    for key, node in root.value:
        source = f"{path}, line {key.start_mark.line + 1}: {key.value}"
        name = with_dashes(str(key.value))
        if isinstance(node, yaml.ScalarNode):
            yield Argument(name, _text(node), source, "null" if _is_null(node) else "scalar")
        elif isinstance(node, yaml.MappingNode):
            yield Argument(name, _as_json(node, source, set()), source, "mapping")
        elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
            yield Argument.from_list(name, list(map(_text, node.value)), source)
        else:
            yield Argument(name, _as_json(node, source, set()), source, "nested")


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag.endswith(":null"))


def _text(node: yaml.ScalarNode) -> str:
    """Returns a YAML scalar as it was written, or "" for a null."""
    return "" if _is_null(node) else str(node.value)


def _as_json(node: yaml.Node, source: str, seen: set[yaml.Node]) -> str:
    """Converts a YAML node to the JSON that the flag takes. The outer keys may use dashes."""
    if isinstance(node, yaml.ScalarNode):
        return json.dumps(_parse_scalar(node))
    if node in seen:  # aliases could make the text endless
        raise StartupError(f"{source} repeats a list or a mapping through an alias. Write it out")
    is_outer = not seen
    seen.add(node)
    if isinstance(node, yaml.SequenceNode):
        return f"[{', '.join(_as_json(item, source, seen) for item in node.value)}]"
    members = []
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise StartupError(f"{source} has a key that is not text")
        name = key.value.replace("-", "_") if is_outer else key.value
        members.append(f"{json.dumps(name)}: {_as_json(value, source, seen)}")
    return f"{{{', '.join(members)}}}"


def _parse_scalar(node: yaml.ScalarNode) -> object:
    """Parses a decimal number or a boolean. The setting validates anything else as text."""
    if _is_null(node):
        return None
    if node.tag.endswith(":bool"):
        return yaml.safe_load(node.value)
    if node.style is None:  # unquoted
        for number in (int, float):
            with suppress(ValueError):
                return number(node.value)
    return node.value
