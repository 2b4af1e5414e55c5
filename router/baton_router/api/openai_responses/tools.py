"""Parses the tools of the Responses API, and presents each of them to the model as a function.

A custom tool becomes a function with one string parameter. The tools of a namespace get flat names.
Built-in tools, such as `web_search`, are left out.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, Literal

from msgspec import Struct, structs

from baton_router.api.body import JsonBody
from baton_router.errors import RequestError, check_at_most, invalid_value, unsupported_parameter
from baton_router.input.tools import MAX_TOOLS, ToolConfig, ToolDefinition, make_tool_config

CUSTOM_PARAMETER = "input"
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_PARAMETER: {"type": "string", "description": "The tool's raw input."}},
    "required": [CUSTOM_PARAMETER],
    "additionalProperties": False,
}
_DEFAULT_NAMESPACE = "functions"  # OpenAI's models call plain tools in this namespace.
_MAX_FLAT_NAME_CHARS = 120  # This leaves room for the number that makes a name unique.
_CLIENT_TOOL_TYPES = ("function", "custom", "namespace")


class FunctionToolParam(Struct, kw_only=True):
    """A function that the model may call. With `strict`, its arguments match `parameters`."""

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class CustomToolParam(Struct, kw_only=True):
    """A tool whose input is free text. The model is shown its `format`, which is not enforced."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: dict[str, Any] | None = None


class NamespaceToolParam(Struct, kw_only=True):
    """A named group of function and custom tools."""

    type: Literal["namespace"]
    name: str
    tools: list[Any]
    description: str = ""


class _Grammar(Struct):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class _NamedChoice(Struct):
    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str = ""


class _AllowedToolsChoice(Struct):
    type: str
    tools: list[Any]
    mode: Literal["auto", "required"] = "auto"


@dataclass(frozen=True)
class ClientTool:
    """A function or custom tool, which the client runs."""

    definition: ToolDefinition  # It has the client's name for the tool, without the namespace.
    is_custom: bool
    namespace: str = ""


@dataclass
class ToolParser:
    """Parses lists of tools, and collects what they offer."""

    body: JsonBody
    tools: list[ClientTool] = field(default_factory=list)
    left_out: dict[str, None] = field(default_factory=dict)  # built-in types, as an ordered set

    def parse(self, values: list[Any], path: str) -> list[object]:
        """Collects the tools in `values`, and returns them as a response repeats them."""
        parsed = (self._parse_tool(value, f"{path}[{i}]") for i, value in enumerate(values))
        return [tool for tool in parsed if tool is not None]

    def _parse_tool(self, value: Any, path: str) -> object | None:
        if (kind := type_of(value, path)) not in _CLIENT_TOOL_TYPES:
            self.left_out[kind] = None
            return None
        if kind != "namespace":
            return self._parse_callable(value, path)
        group, first = self.body.parse_field(NamespaceToolParam, value, path), len(self.tools)
        members = enumerate(group.tools)
        tools = [self._parse_callable(v, f"{path}.tools[{i}]", group.name) for i, v in members]
        if tools and group.description:  # The model reads it once, before the group's first tool.
            tool = self.tools[first]
            text = _paragraphs(f"{group.name}: {group.description}", tool.definition.description)
            self.tools[first] = replace(tool, definition=replace(tool.definition, description=text))
        return structs.replace(group, tools=tools)

    def _parse_callable(self, value: Any, path: str, namespace: str = "") -> object:
        check_at_most("tools", len(self.tools) + 1, MAX_TOOLS, "tools")
        tool: FunctionToolParam | CustomToolParam
        if is_custom := type_of(value, path) == "custom":
            tool = self.body.parse_field(CustomToolParam, value, path)
            text = _paragraphs(tool.description, self._describe_format(tool.format, path))
            definition = ToolDefinition(tool.name, text, _CUSTOM_SCHEMA, False, path)
        else:
            tool = self.body.parse_field(FunctionToolParam, value, path)
            details = tool.description, tool.parameters, tool.strict
            definition = ToolDefinition(tool.name, *details, path)
        self.tools.append(ClientTool(definition, is_custom, namespace))
        return tool

    def _describe_format(self, value: dict[str, Any] | None, path: str) -> str:
        if value is None or value.get("type") == "text":
            return ""
        grammar = self.body.parse_field(_Grammar, value, f"{path}.format")
        rule = f"`{CUSTOM_PARAMETER}` must match this {grammar.syntax} grammar"
        return f"{rule}:\n{grammar.definition}"


@dataclass(frozen=True)
class ToolChoice:
    """A request's `tool_choice`, which names tools as the client knows them."""

    mode: str
    names: list[_NamedChoice] | None = None  # None allows every tool.
    is_single: bool = False  # whether it demands exactly one call


def parse_tool_choice(body: JsonBody, value: str | dict[str, Any]) -> ToolChoice:
    if isinstance(value, str):
        return ToolChoice(value)
    if (kind := type_of(value, "tool_choice")) in _CLIENT_TOOL_TYPES:
        return ToolChoice("required", [body.parse_field(_NamedChoice, value, "tool_choice")], True)
    if kind != "allowed_tools":
        raise built_in_tool_error(kind)
    allowed, names = body.parse_field(_AllowedToolsChoice, value, "tool_choice"), []
    check_at_most("tool_choice.tools", len(allowed.tools), MAX_TOOLS, "tools")
    for index, each in enumerate(allowed.tools):
        if type_of(each, path := f"tool_choice.tools[{index}]") in _CLIENT_TOOL_TYPES:
            names.append(body.parse_field(_NamedChoice, each, path))
    if allowed.mode == "required" and allowed.tools and not names:
        raise built_in_tool_error(allowed.tools[0]["type"])
    return ToolChoice(allowed.mode, names)


class ToolTable:
    """Maps a conversation's tools to the flat, unique names that the model sees, and back."""

    def __init__(self, declared: Iterable[ClientTool], added: Iterable[ClientTool] = ()) -> None:
        """`declared` is the request's `tools`. The items of a conversation bring the `added`."""
        tools: dict[tuple[str, str], ClientTool] = {}
        for tool in declared:
            if tools.setdefault((tool.namespace, tool.definition.name), tool) is not tool:
                rule = "must differ from every other tool's name"
                raise invalid_value(f"{tool.definition.param}.name", rule)
        tools |= {(tool.namespace, tool.definition.name): tool for tool in added}
        check_at_most("tools", len(tools), MAX_TOOLS, "tools")
        plain_names = {name for namespace, name in tools if not namespace}
        self.by_flat_name: dict[str, ClientTool] = {}
        self._flat_names: dict[tuple[str, str], str] = {}
        for (namespace, name), tool in tools.items():
            flat = base = _join_name(namespace, name)
            if namespace:  # A plain tool always keeps its name.
                names = chain([base], (f"{base}_{number}" for number in count(2)))
                flat = next(n for n in names if n not in plain_names and n not in self.by_flat_name)
            self.by_flat_name[flat], self._flat_names[namespace, name] = tool, flat

    def flat_name(self, namespace: str, name: str) -> str:
        """Returns the model's name for a tool, even for one that the request no longer offers."""
        return self._flat_names.get((namespace, name)) or _join_name(namespace, name)

    def definitions(self) -> list[ToolDefinition]:
        """Returns the tools as the model sees them."""
        return [replace(tool.definition, name=flat) for flat, tool in self.by_flat_name.items()]

    def config(self, choice: ToolChoice, *, is_parallel: bool) -> ToolConfig | None:
        names = None
        if choice.names is not None:
            names = [flat for each in choice.names for flat in self._matches(each)]
        is_parallel = is_parallel and not choice.is_single
        return make_tool_config(self.definitions(), choice.mode, names, is_parallel)

    def _matches(self, choice: _NamedChoice) -> list[str]:
        """Returns the flat names of the tools that `choice` names, or else its own name."""
        names = self._flat_names.items()
        if choice.type == "namespace":
            found = [flat for (namespace, _), flat in names if namespace == choice.name]
        elif choice.namespace or ("", choice.name) in self._flat_names:
            found = [self.flat_name(choice.namespace, choice.name)]
        else:
            found = [flat for (_, name), flat in names if name == choice.name]
        return found or [choice.name]


def type_of(value: Any, path: str, default: str | None = None) -> str:
    """Returns the `type` of the object at `path`."""
    if not isinstance(value, dict):
        raise invalid_value(path, "must be an object")
    if not isinstance(kind := value.get("type") or default, str):
        raise invalid_value(f"{path}.type", "must be a string that names the object's type")
    return kind


def built_in_tool_error(kind: str) -> RequestError:
    """Returns the 400 for a `tool_choice` that only a built-in tool could satisfy."""
    message = (
        f"`tool_choice` demands the built-in tool {kind[:64]!r}, which Baton cannot run. "
        "Set it to `auto`, or offer a function or custom tool."
    )
    return unsupported_parameter("tool_choice", message)


def _join_name(namespace: str, name: str) -> str:
    if namespace in ("", _DEFAULT_NAMESPACE):
        return name
    return f"{namespace[:_MAX_FLAT_NAME_CHARS].rstrip('_')}__{name}"[-_MAX_FLAT_NAME_CHARS:]


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
