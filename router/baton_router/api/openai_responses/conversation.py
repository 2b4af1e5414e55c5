"""Turns a conversation's items into chat messages, and shortens it for `truncation: "auto"`."""

from collections.abc import Iterable, Sequence
from typing import Any

from baton_router.api.openai.chat_messages import tool_call_dict
from baton_router.api.openai_responses.custom_input import custom_arguments
from baton_router.api.openai_responses.input_items import Item
from baton_router.api.openai_responses.tools import ToolTable
from baton_router.input.chat_template import as_content
from baton_router.input.request import Message

_INSTRUCTION_ROLES = ("system", "developer")
_DROPPED_SHARE = 4  # Each round of truncation drops one in this many of the turns.


def to_messages(items: Iterable[Item], tools: ToolTable) -> list[Message]:
    """Returns the messages that a chat completion request would have for the same conversation.

    The reasoning, text and calls of one answer are separate items, and become one message.
    """
    messages: list[Message] = []
    answer: list[Item] = []
    for item in items:
        kind, role = item["type"], item.get("role")
        is_answer = role == "assistant" or kind in (
            "reasoning",
            "function_call",
            "custom_tool_call",
        )
        # One answer never has two messages in a row.
        if answer and (not is_answer or kind == answer[-1]["type"] == "message"):
            messages.append(_assistant_message(answer, tools))
            answer = []
        if is_answer:
            answer.append(item)
        elif kind == "message":
            messages.append({"role": role, "content": _content(item["content"])})
        elif kind != "additional_tools":
            content = _content(item["output"])
            messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
    return [*messages, _assistant_message(answer, tools)] if answer else messages


def drop_oldest(messages: Sequence[Message]) -> list[Message] | None:
    """Returns the conversation without its oldest turns, or None if nothing more can go.

    Whole turns, from one user message to the next, go first. Then the oldest answers of the last
    turn go, each with its calls' results. System and developer messages always stay.
    """
    roles = [message["role"] for message in messages]
    for role in ("user", "assistant"):
        starts = [index for index, each in enumerate(roles) if each == role]
        if len(starts) > 1:
            end = starts[max(1, len(starts) // _DROPPED_SHARE)]
            kept = _INSTRUCTION_ROLES if role == "user" else (*_INSTRUCTION_ROLES, "user")
            return [each for i, each in enumerate(messages) if i >= end or roles[i] in kept]
    return None


def _assistant_message(items: list[Item], tools: ToolTable) -> Message:
    def text_of(kind: str) -> str:
        return "".join(p["text"] for item in items if item["type"] == kind for p in item["content"])

    message: dict[str, Any] = {"role": "assistant", "content": text_of("message")}
    if reasoning := text_of("reasoning"):
        message["reasoning_content"] = reasoning
    if calls := [_tool_call(item, tools) for item in items if "call_id" in item]:
        message["tool_calls"] = calls
    return message


def _tool_call(item: Item, tools: ToolTable) -> dict[str, Any]:
    name = tools.flat_name(item.get("namespace", ""), item["name"])
    arguments = custom_arguments(item["input"]) if "input" in item else item["arguments"]
    return tool_call_dict(item["call_id"], name, arguments)


def _content(parts: str | list[dict[str, Any]]) -> str | list[dict[str, str]]:
    return parts if isinstance(parts, str) else as_content(part["text"] for part in parts)
