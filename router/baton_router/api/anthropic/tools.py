"""Parses the `tools` and `tool_choice` of a Messages request into a `ToolConfig`."""

from dataclasses import replace
from typing import Any, Literal

from msgspec import Struct, field

from baton_router.api.anthropic.content import as_block, json_text
from baton_router.api.body import JsonBody
from baton_router.errors import check_at_most, invalid_value, unsupported_parameter
from baton_router.input.tools import MAX_TOOLS, ToolConfig, ToolDefinition, make_tool_config

_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class ToolParam(Struct, kw_only=True):
    """A tool that the client runs. With `strict`, a call's input matches `input_schema`."""

    name: str
    input_schema: dict[str, Any]
    type: str = "custom"
    description: str = ""
    strict: bool = False
    defer_loading: bool = False
    input_examples: list[Any] = field(default_factory=list)
    allowed_callers: list[str] | None = None
    # These two are accepted and not used.
    cache_control: dict[str, Any] | None = None
    eager_input_streaming: bool = True


class ToolChoiceParam(Struct):
    """Whether the model may call a tool, must call any tool, or must call the named one."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Toolset:
    """A request's tools, as its conversation loads, adds and removes them.

    The prompt lists the tools at its start, so a change to that list would change every later
    token. A tool that is deferred or added is therefore described where the conversation loads it.
    """

    def __init__(self, body: JsonBody, values: list[Any]) -> None:
        check_at_most("tools", len(values), MAX_TOOLS, "tools")
        self._body = body
        self._tools: list[ToolDefinition] = []
        self._undescribed: dict[str, ToolDefinition] = {}
        self._removed: set[str] = set()
        self.ignored: dict[str, None] = {}  # the tools that are left out, as an ordered set
        for index, value in enumerate(values):
            self._parse_tool(value, f"tools[{index}]", is_deferred=False)
        # Only a tool of the client's can load a deferred tool, since Baton runs no tool search.
        has_server_search = any(kind.startswith("tool_search") for kind in self.ignored)
        if has_server_search or len(self._undescribed) == len(self._tools):
            self._undescribed.clear()
        # The prompt starts with these.
        self.listed = [tool for tool in self._tools if tool.name not in self._undescribed]

    def load(self, name: str) -> str:
        """Returns the text that offers a tool to the model. It has the definition only once."""
        self._removed.discard(name)
        text = f"The tool {name} is available."
        if tool := self._undescribed.pop(name, None):
            return f"{text}\n{json_text(tool.for_template()['function'], tool.param)}"
        return text

    def change(self, kind: str, value: Any, path: str) -> str:
        """Applies a `tool_addition` or `tool_removal`, and returns the text that announces it."""
        match kind, as_block(value, path).value:
            case "tool_addition", {"type": "tool_reference", "name": str(name)}:
                return self.load(name)
            case "tool_addition", {"type": "tool_definition", "definition": definition}:
                tool = self._parse_tool(definition, f"{path}.definition", is_deferred=True)
                return self.load(tool.name) if tool else ""
            case "tool_removal", {"type": "tool_reference", "name": str(name)}:
                self._removed.add(name)
                return f"The tool {name} is no longer available."
        message = f"`{path}` must be a `tool_reference` with a `name`, or add a `tool_definition`."
        raise unsupported_parameter(path, message)

    def make_config(self, value: dict[str, Any] | None) -> ToolConfig | None:
        """Returns the tools as they are at the end of the conversation, given `tool_choice`."""
        choice = self._body.parse_field(ToolChoiceParam, value or {"type": "auto"}, "tool_choice")
        names = [tool.name for tool in self._tools if tool.name not in self._removed]
        listed = self.listed
        if choice.type == "tool":
            if choice.name not in names:
                rule = "must name a tool that has an `input_schema`. Baton runs no server tools"
                raise invalid_value("tool_choice.name", rule)
            names = [choice.name]
            if tool := self._undescribed.get(choice.name):
                listed = [*listed, tool]
        # A named tool is called once, as in a chat completion.
        is_parallel = choice.type != "tool" and not choice.disable_parallel_tool_use
        config = make_tool_config(self._tools, _MODES[choice.type], names, is_parallel)
        return config and replace(config, tools=listed)

    def _parse_tool(self, value: Any, path: str, *, is_deferred: bool) -> ToolDefinition | None:
        """Adds a tool, unless only Anthropic can run it or knows its schema."""
        kind = value.get("type") if isinstance(value, dict) else None
        if isinstance(kind, str) and kind != "custom":
            self.ignored[kind] = None
            return None
        param = self._body.parse_field(ToolParam, value, path)
        if param.allowed_callers is not None and "direct" not in param.allowed_callers:
            self.ignored[param.name] = None
            return None
        description = param.description
        if param.input_examples:
            examples = json_text(param.input_examples, f"{path}.input_examples")
            description = f"{description}\n\nExample inputs: {examples}".lstrip()
        tool = ToolDefinition(param.name, description, param.input_schema, param.strict, path)
        self._tools.append(tool)
        if is_deferred or param.defer_loading:
            self._undescribed[tool.name] = tool
        return tool
