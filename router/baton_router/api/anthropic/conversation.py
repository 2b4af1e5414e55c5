"""Converts the `system` and `messages` of a Messages request to the messages of a chat."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from baton_router.api.anthropic.content import (
    Content,
    ContentBlockParam,
    RawBlock,
    as_block,
    block_text,
    json_text,
    plain_text,
    split_blocks,
)
from baton_router.api.anthropic.signatures import unpack_reasoning
from baton_router.api.anthropic.tools import Toolset
from baton_router.api.body import JsonBody
from baton_router.api.openai.chat_messages import tool_call_dict
from baton_router.errors import invalid_value
from baton_router.input.chat_template import as_content
from baton_router.input.conversation import without_billing_header
from baton_router.input.request import Message

_CALL_TYPES = "tool_use", "server_tool_use", "mcp_tool_use"
_OPAQUE_TYPES = "redacted_thinking", "fallback", "mcp_tool_listing"  # Only Anthropic reads these.

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class MessageParam(Struct):
    """One message of a conversation. Only a system message uses the last two fields."""

    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: dict[str, Any] | None = None


class ThinkingBlockParam(ContentBlockParam, kw_only=True):
    """The reasoning of an earlier assistant message."""

    thinking: str = ""
    signature: str = ""


class ToolUseBlockParam(ContentBlockParam, kw_only=True):
    """A tool call in an earlier assistant message."""

    id: str
    name: str
    input: dict[str, Any]
    caller: dict[str, Any] | None = None
    server_name: str = ""


class ToolResultBlockParam(ContentBlockParam, kw_only=True):
    """The result of a tool call. Only a server tool's `content` is a single object."""

    tool_use_id: str
    content: str | list[Any] | dict[str, Any] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"
    caller: dict[str, Any] | None = None


class _ToolReferenceBlock(ContentBlockParam, kw_only=True):
    tool_name: str


class _ToolChangeBlock(ContentBlockParam, kw_only=True):
    tool: dict[str, Any]


class _TurnConfig(Struct):
    effort: Effort | None = None


class ConversationParser:
    """Converts one request's conversation. It applies the changes of tools in it to `toolset`."""

    def __init__(self, body: JsonBody, toolset: Toolset) -> None:
        self._body, self._toolset = body, toolset
        self.effort: Effort | None = None  # the latest effort that a system message has set

    def parse(self, system: Content, values: list[Any]) -> list[Message]:
        """Returns the chat's messages. The last is an assistant's only if it is to be continued."""
        if not values:
            raise invalid_value("messages", "must not be empty")
        messages = list(self._system(split_blocks(system, "system")))
        for role, group in groupby(self._turns(values), key=lambda turn: turn[0]):
            blocks = (block for _, turn_blocks in group for block in turn_blocks)
            convert = {"system": self._system, "user": self._user, "assistant": self._assistant}
            messages += convert[role](blocks)
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        if messages and "tool_calls" in messages[-1]:
            rule = "has a `tool_use` block, so a user message with its `tool_result` must follow"
            raise invalid_value(f"messages[{len(values) - 1}]", rule)
        return messages

    def _turns(self, values: list[Any]) -> Iterator[tuple[str, Iterator[RawBlock]]]:
        """Yields the role and the blocks of each message that the model is to see."""
        parse = self._body.parse_field
        params = [parse(MessageParam, value, f"messages[{i}]") for i, value in enumerate(values)]
        last_user = max((i for i, each in enumerate(params) if each.role == "user"), default=0)
        for index, param in enumerate(params):
            path = f"messages[{index}]"
            if param.role == "system" and param.output_config:
                config = parse(_TurnConfig, param.output_config, f"{path}.output_config")
                self.effort = config.effort or self.effort
            elif param.content is None:
                raise invalid_value(f"{path}.content", "is required")
            is_cleared = param.clear_at == "next_user_message" and index < last_user
            if param.role != "system" or (param.content and not is_cleared):
                yield param.role, split_blocks(param.content or "", f"{path}.content")

    def _system(self, blocks: Iterable[RawBlock]) -> Iterator[Message]:
        if content := as_content(map(self._system_text, blocks)):
            yield {"role": "system", "content": content}

    def _system_text(self, block: RawBlock) -> str:
        if block.type in ("tool_addition", "tool_removal"):
            tool = self._body.parse_field(_ToolChangeBlock, block.value, block.path).tool
            return self._toolset.change(block.type, tool, f"{block.path}.tool")
        return without_billing_header(plain_text(self._body, block))

    def _user(self, blocks: Iterable[RawBlock]) -> Iterator[Message]:
        """Yields the tool results before the text, since templates expect them after the calls."""
        texts, has_results = [], False
        for block in blocks:
            if block.type == "tool_result":
                has_results = True
                yield self._tool_message(block)
            else:
                texts.append(block_text(self._body, block))
        if (content := as_content(texts)) or not has_results:
            yield {"role": "user", "content": content}

    def _assistant(self, blocks: Iterable[RawBlock]) -> Iterator[Message]:
        """Yields one message, unless the results of server tools divide it into several."""
        for is_result, run in groupby(blocks, key=lambda b: b.type.endswith("_tool_result")):
            if is_result:
                yield from map(self._tool_message, run)
            else:
                yield self._assistant_message(run)

    def _assistant_message(self, blocks: Iterable[RawBlock]) -> Message:
        texts, thoughts, calls = [], [], []
        for block in blocks:
            if block.type == "thinking":
                thought = self._body.parse_field(ThinkingBlockParam, block.value, block.path)
                thoughts.append(thought.thinking or unpack_reasoning(thought.signature))
            elif block.type in _CALL_TYPES:
                call = self._body.parse_field(ToolUseBlockParam, block.value, block.path)
                arguments = json_text(call.input, f"{block.path}.input")
                calls.append(tool_call_dict(call.id, call.name, arguments))
            elif block.type not in _OPAQUE_TYPES:
                texts.append(plain_text(self._body, block))
        optional = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
        given = {name: value for name, value in optional.items() if value}
        return {"role": "assistant", "content": as_content(texts), **given}

    def _tool_message(self, block: RawBlock) -> Message:
        result = self._body.parse_field(ToolResultBlockParam, block.value, block.path)
        value, path = result.content, f"{block.path}.content"
        parts = [as_block(value, path)] if isinstance(value, dict) else split_blocks(value, path)
        is_client = block.type in ("tool_result", "mcp_tool_result")
        texts = list(map(self._result_text if is_client else self._server_result_text, parts))
        if result.is_error or result.status == "failed":  # Chat templates have no such flag.
            texts[:1] = ["Error: " + "".join(texts[:1]).removeprefix("Error: ")]
        return {"role": "tool", "content": as_content(texts), "tool_call_id": result.tool_use_id}

    def _result_text(self, block: RawBlock) -> str:
        if block.type != "tool_reference":
            return block_text(self._body, block)
        reference = self._body.parse_field(_ToolReferenceBlock, block.value, block.path)
        return self._toolset.load(reference.tool_name)

    def _server_result_text(self, block: RawBlock) -> str:
        if block.type == "web_fetch_result":
            document = as_block(block.value.get("content"), f"{block.path}.content")
            return block_text(self._body, document)
        if block.type == "text":
            return plain_text(self._body, block)
        shown = {
            name: value
            for name, value in block.value.items()
            if value is not None and name != "cache_control" and not name.startswith("encrypted_")
        }
        return json_text(shown, block.path)
