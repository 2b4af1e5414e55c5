"""`FormatRule`, into which every `quantization_config` is parsed, and the checks of its keys."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol, Self, TypeVar

from baton.models.quantization.format import CheckpointFormat, StoredModule
from baton_common.errors import StartupError

_T = TypeVar("_T")

LINEAR_MODULES = r"(?!.*embed_tokens)"  # every matrix but the embedding tables
ROUTED_EXPERTS = r".*\.experts\."
_GROUP_SIZE_STEP = 16  # the kernels take groups that are multiples of this


class DeclaredFormat(CheckpointFormat, Protocol):
    """A format as a config declares it, which leaves details such as the scales' dtype open."""

    def as_stored(self, module: StoredModule) -> Self | None:
        """Returns the format with the files' details, or None if they hold no such codes."""


@dataclass(frozen=True)
class FormatRule:
    """Gives a format to some modules. The first rule of a config that matches a module applies."""

    format: DeclaredFormat | None  # None if the modules are not quantized
    pattern: re.Pattern[str] | None = None  # matches the start of a module's name
    # Modules, or their parents. A config can list tens of thousands, too many for a pattern.
    names: frozenset[str] = frozenset()
    suffixes: tuple[str, ...] = ()

    def matches(self, name: str) -> bool:
        if name.endswith(self.suffixes) or (self.pattern and self.pattern.match(name)):
            return True
        while name and name not in self.names:
            name = name.rpartition(".")[0]
        return bool(name)


def pattern_rule(stored_as: DeclaredFormat | None, patterns: Iterable[str]) -> FormatRule:
    """Returns the rule for the modules that match any of these regular expressions."""
    listed = list(patterns)
    try:
        for source in listed:  # alone first, so that the error can name the pattern
            re.compile(source)
        source = "|".join(f"(?:{each})" for each in listed)
        return FormatRule(stored_as, re.compile(source) if listed else None)
    except re.error as error:
        raise StartupError(
            f"config.json: quantization_config has a bad pattern, {source[:200]!r}: {error}"
        ) from error


def skipping_rule(names: Sequence[str]) -> FormatRule:
    """Returns the rule for `modules_to_not_convert`.

    transformers reads an entry as a pattern for a module or its parent, or as a name's suffix.
    """
    return replace(pattern_rule(None, map(parent_pattern, names)), suffixes=tuple(names))


def parent_pattern(name: str) -> str:
    return rf"(?:{name})(?:(?<=\.)|\.|$)"


def name_part_patterns(listed: object) -> list[str]:
    """Returns regular expressions for the modules that have a listed name as a part of theirs."""
    return [rf"(?:.*\.)?{re.escape(name.strip('.'))}(?:\.|$)" for name in name_list(listed)]


def name_list(listed: object) -> list[str]:
    listed = listed or []
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise StartupError(
            f"config.json: quantization_config has {listed!r:.200} for a list of names"
        )
    return listed


def one_of(method: str, raw: Mapping[str, Any], key: str, supported: Sequence[_T]) -> _T:
    """Returns a key's value, and refuses one that is not `supported`. The first is the default."""
    if (value := raw.get(key)) is None:
        return supported[0]
    if value not in supported:
        refuse(method, f"{key} {value}")
    return supported[supported.index(value)]


def parse_group_size(method: str, size: object) -> int | None:
    """Validates a `group_size`. It returns None for -1, which means one group for a whole row."""
    if size == -1:
        return None
    if not isinstance(size, int) or size <= 0 or size % _GROUP_SIZE_STEP:
        refuse(method, f"group_size {size} (not -1 or a multiple of {_GROUP_SIZE_STEP})")
    return size


def refuse(method: str, detail: str = "") -> NoReturn:
    raise StartupError(
        f"the checkpoint is quantized ({method:.80}){detail and f' with {detail:.200}'}, which is "
        "not supported. Use an unquantized checkpoint, or one with 4-bit or 8-bit weights in a "
        "format that docs/reference/models.md lists: fp8, awq, gptq, compressed-tensors, modelopt "
        "or mxfp4"
    )
