"""A request's `tools` and `tool_choice`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from baton_router.errors import check_at_most, invalid_value
from baton_router.input.grammar.spec import Constraint

MAX_TOOLS = 512
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolDefinition:
    """One function that a request offers to the model."""

    name: str
    description: str | None
    parameters: dict[str, Any] | None  # a JSON schema
    strict: bool
    param: str  # its path in the request, for error messages

    def for_template(self) -> dict[str, Any]:
        """Returns the tool as chat templates take it.

        Templates print these keys in this order, and some fail if one is missing.
        """
        parameters = self.parameters or {"type": "object", "properties": {}}
        details = {"description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": {"name": self.name, **details}}


@dataclass(frozen=True)
class ToolConfig:
    """The tools of a request in which the model may call at least one."""

    tools: Sequence[ToolDefinition]  # All of these are shown in the prompt.
    allowed: Sequence[ToolDefinition]  # Only these may be called.
    is_required: bool  # whether the output must be tool calls
    is_parallel: bool  # whether the output may have several calls

    @property
    def is_enforced(self) -> bool:
        """Whether the request restricts tool calls in a way that only a grammar can guarantee."""
        is_limited = not self.is_parallel or len(self.allowed) < len(self.tools)
        return self.is_required or is_limited or any(tool.strict for tool in self.allowed)

    def schema_of(self, tool: ToolDefinition) -> Constraint | None:
        """Returns the schema that the tool's arguments must meet, or None if any will do."""
        if not (self.is_required or tool.strict):
            return None
        schema = {**(tool.parameters or _NO_PARAMETERS), "type": "object"}
        return Constraint.from_schema(schema, f"{tool.param}.parameters")


def make_tool_config(
    tools: Sequence[ToolDefinition], mode: str, names: Sequence[str] | None, is_parallel: bool
) -> ToolConfig | None:
    """Validates a request's tools. Returns None if the model may call none of them.

    `mode` is `none`, `auto` or `required`. If `names` is given, only those tools may be called.
    """
    check_at_most("tools", len(tools), MAX_TOOLS, "tools")
    by_name: dict[str, ToolDefinition] = {}
    for tool in tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            rule = "must have 1 to 128 characters, each a letter, a digit or one of `_-.:/`"
            raise invalid_value(f"{tool.param}.name", rule)
        if by_name.setdefault(tool.name, tool) is not tool:
            raise invalid_value(f"{tool.param}.name", "must differ from every other tool's name")
        types = (tool.parameters or {}).get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            raise invalid_value(f"{tool.param}.parameters", "must be a schema of type `object`")
    if mode not in ("none", "auto", "required"):
        raise invalid_value("tool_choice", "must be `none`, `auto` or `required`, or name a tool")
    if unknown := [name for name in names or () if name not in by_name]:
        raise invalid_value("tool_choice", f"must name one of `tools`, not {unknown[0][:128]!r}")
    allowed = tools if names is None else [by_name[name] for name in dict.fromkeys(names)]
    if mode == "required" and not allowed:
        raise invalid_value("tool_choice", "can require a call only if there is a tool to call")
    if mode == "none" or not allowed:
        return None
    return ToolConfig(tools, allowed, is_required=mode == "required", is_parallel=is_parallel)
