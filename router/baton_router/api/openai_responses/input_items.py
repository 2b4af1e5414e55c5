"""Parses the `input` of the Responses API into items.

An *item* is one entry of a conversation: a message, reasoning, a tool call or a call's output. A
parsed item is a dict in the form in which OpenAI's API lists it, which is also how it is stored.
"""

from base64 import b64decode, b64encode
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import encode

from baton_router.api.body import JsonBody
from baton_router.api.openai_responses.tools import ToolParser, type_of
from baton_router.errors import invalid_value, unsupported_parameter

Item = dict[str, Any]

_REASONING_PREFIX = "baton1:"  # It marks an `encrypted_content` that Baton wrote.
# The field that holds the text, for each type of content part. Codex labels one agent's plain text
# to another as `encrypted_content`.
_TEXT_FIELDS = {
    **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text"), "text"),
    "summary_text": "text",
    "refusal": "refusal",
    "encrypted_content": "encrypted_content",
}
_BUILT_IN_SUFFIXES = ("_call", "_call_output")
_BUILT_IN_PREFIXES = ("mcp_", "program")


class _ItemParam(Struct, kw_only=True):
    id: str = ""
    status: str = ""  # Clients send this back with an output item, and it changes nothing.


class MessageItemParam(_ItemParam, kw_only=True):
    """A message. Its `content` is a string or a list of text parts."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]
    phase: str = ""


class AgentMessageItemParam(_ItemParam, kw_only=True):
    """A message from another agent, which the model reads as a user message."""

    type: Literal["agent_message"]
    content: str | list[Any]
    author: str = ""
    recipient: str = ""


class ReasoningItemParam(_ItemParam, kw_only=True):
    """Earlier reasoning, from its `content`, or else its `encrypted_content` or its `summary`."""

    type: Literal["reasoning"]
    content: list[Any] = []
    encrypted_content: str = ""
    summary: list[Any] = []


class CallItemParam(_ItemParam, kw_only=True):
    """An earlier call. A function's has `arguments`, and a custom tool's has `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str | dict[str, Any] = "{}"
    input: str = ""


class CallOutputItemParam(_ItemParam, kw_only=True):
    """The result of a call. Its `output` is a string or a list of text parts."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | list[Any]
    name: str = ""
    namespace: str = ""


class ToolsItemParam(_ItemParam, kw_only=True):
    """Tools that the conversation adds to the request's own."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: list[Any]
    role: str = ""


class ItemReferenceParam(Struct, kw_only=True):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


def parse_input(body: JsonBody, value: str | list[Any], tools: ToolParser) -> list[Item]:
    """Returns the items of an `input`. `tools` collects the tools that they add or leave out."""
    if isinstance(value, str):
        return [_message("user", [value]) | {"id": "", "status": "completed"}]
    items = (_parse_item(body, each, f"input[{i}]", tools) for i, each in enumerate(value))
    return [item for item in items if item is not None]


def pack_reasoning(text: bytes | bytearray) -> str:
    """Returns the `encrypted_content` of reasoning in UTF-8. It is encoded, and not secret."""
    return _REASONING_PREFIX + b64encode(text).decode()


def text_part(kind: str, text: str) -> dict[str, Any]:
    """Returns a content part of the type `kind`."""
    if kind == "output_text":
        return {"type": kind, "text": text, "annotations": []}
    return {"type": kind, "text": text}


def _parse_item(body: JsonBody, value: Any, path: str, tools: ToolParser) -> Item | None:
    is_reference = isinstance(value, dict) and value.keys() in ({"id"}, {"id", "type"})
    param: _ItemParam
    match kind := type_of(value, path, "item_reference" if is_reference else "message"):
        case "message":
            param = message = body.parse_field(MessageItemParam, value, path)
            item = _message(message.role, _texts(message.content, f"{path}.content"))
        case "agent_message":
            param = agent = body.parse_field(AgentMessageItemParam, value, path)
            heading = f"Message from {agent.author}:\n" if agent.author else ""
            item = _message("user", [heading + "".join(_texts(agent.content, f"{path}.content"))])
        case "reasoning":
            param = reasoning = body.parse_field(ReasoningItemParam, value, path)
            if not (text := _reasoning_text(body, reasoning, path)):
                return None
            item = {"type": kind, "summary": [], "content": [text_part("reasoning_text", text)]}
        case "function_call" | "custom_tool_call":
            param = call = body.parse_field(CallItemParam, value, path)
            item = _call(call)
        case "function_call_output" | "custom_tool_call_output":
            param = result = body.parse_field(CallOutputItemParam, value, path)
            if not isinstance(output := result.output, str):
                output = [text_part("input_text", t) for t in _texts(output, f"{path}.output")]
            item = {"type": kind, "call_id": result.call_id, "output": output}
        case "additional_tools" | "tool_search_output":
            param = added = body.parse_field(ToolsItemParam, value, path)
            listed = tools.parse(added.tools, f"{path}.tools")
            item = {"type": "additional_tools", "role": "developer", "tools": listed}
        case "item_reference":
            return {"type": kind, "id": body.parse_field(ItemReferenceParam, value, path).id}
        case _ if kind.endswith(_BUILT_IN_SUFFIXES) or kind.startswith(_BUILT_IN_PREFIXES):
            tools.left_out[kind] = None
            return None
        case _:
            reason = f"Items of the type {kind[:64]!r} are not supported. Remove `{path}`."
            raise unsupported_parameter(f"{path}.type", reason)
    return item | {"id": param.id, "status": "completed"}


def _message(role: str, texts: list[str]) -> Item:
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [text_part(kind, text) for text in texts]}


def _call(call: CallItemParam) -> Item:
    item = {"type": call.type, "call_id": call.call_id, "name": call.name}
    if call.namespace:
        item["namespace"] = call.namespace
    if call.type == "custom_tool_call":
        return item | {"input": call.input}
    if isinstance(call.arguments, str):
        return item | {"arguments": call.arguments}
    return item | {"arguments": encode(call.arguments).decode()}


def _reasoning_text(body: JsonBody, item: ReasoningItemParam, path: str) -> str:
    if text := "".join(_texts(item.content, f"{path}.content")):
        return text
    if item.encrypted_content.startswith(_REASONING_PREFIX):
        try:
            packed = item.encrypted_content.removeprefix(_REASONING_PREFIX)
            return b64decode(packed, validate=True).decode()
        except ValueError:
            rule = "is damaged. Send it exactly as it was received, or remove it"
            raise invalid_value(f"{path}.encrypted_content", rule) from None
    if item.encrypted_content:  # Another server wrote it, and only that server can read it.
        body.ignored["input.encrypted_content"] = None
    return "\n\n".join(_texts(item.summary, f"{path}.summary"))


def _texts(content: str | list[Any], path: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_part_text(part, f"{path}[{index}]") for index, part in enumerate(content)]


def _part_text(part: Any, path: str) -> str:
    if not (name := _TEXT_FIELDS.get(kind := type_of(part, path, "text"))):
        reason = f"Only text content is supported, and `{path}` is {kind[:64]!r}. Remove it."
        raise unsupported_parameter(f"{path}.type", reason)
    if not isinstance(text := part.get(name), str):
        raise invalid_value(f"{path}.{name}", "must be a string")
    return text
