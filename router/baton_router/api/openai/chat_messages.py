"""Parses the messages and tools of an OpenAI chat request into a `ChatPrompt`."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from baton_router.api.body import JsonBody, NeutralValues
from baton_router.api.reasoning_controls import ReasoningFields, parse_reasoning_controls
from baton_router.errors import invalid_value, unsupported_parameter
from baton_router.input.chat_template import join_text_parts, text_parts
from baton_router.input.request import ChatPrompt, Message
from baton_router.input.tools import ToolConfig, ToolDefinition, make_tool_config

_NEUTRAL: NeutralValues = {"annotations": ([],), "function_call": (), "audio": ()}


class ChatFields(ReasoningFields, kw_only=True):
    """The request fields that determine a chat's prompt."""

    messages: list[Any]
    tools: list[Any] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    documents: list[dict[str, Any]] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


class ChatMessageParam(Struct):
    """One message of a chat. Its reasoning may come under SGLang's name or under vLLM's."""

    role: str
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    tool_calls: list[Any] = field(default_factory=list)


class TextPart(Struct):
    """One part of a message whose content is a list."""

    type: str
    text: str


class AssistantPart(Struct):
    """A part that only an assistant's content may have: a refusal, or its reasoning."""

    type: str
    refusal: str = ""
    thinking: str = ""
    text: str = ""
    signature: str = ""  # Anthropic's, which a proxy passes on
    closed: bool = True  # Mistral's


class FunctionWrapper(Struct):
    """The object that holds a `function` in a tool, in a tool call and in `tool_choice`."""

    function: dict[str, Any]
    type: str = "function"
    id: str = ""
    index: int = 0  # Clients send this back with a call that they assembled from a stream.


class FunctionDefinition(Struct):
    """A function that the model may call. With `strict`, its arguments match `parameters`."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionCall(Struct):
    """A function call in an earlier assistant message. Its `arguments` are JSON, or an object."""

    name: str
    arguments: str | dict[str, Any] = "{}"
    parsed_arguments: Any = None  # OpenAI's SDK adds this copy to the calls that it parses.


class _AllowedToolsChoice(Struct):
    type: str
    allowed_tools: dict[str, Any]


class _AllowedTools(Struct):
    tools: list[Any]
    mode: str = "auto"


def parse_chat_prompt(body: JsonBody) -> ChatPrompt:
    """Removes the `ChatFields` from the body, and returns the prompt that they describe."""
    thinking, kwargs = body.fields.get("thinking"), {}
    if isinstance(thinking, dict) and isinstance(thinking.get("clear_thinking"), bool):
        kwargs["clear_thinking"] = thinking.pop("clear_thinking")  # GLM's API takes it there.
    reasoning, fields = parse_reasoning_controls(body), body.extract(ChatFields)
    if fields.continue_final_message and fields.add_generation_prompt:
        rule = "cannot be true together with `add_generation_prompt`. Choose one"
        raise invalid_value("continue_final_message", rule)
    messages = [_parse_message(body, m, f"messages[{i}]") for i, m in enumerate(fields.messages)]
    tools = [_parse_tool(body, each, f"tools[{index}]") for index, each in enumerate(fields.tools)]
    return ChatPrompt(
        messages,
        template_kwargs=kwargs | fields.chat_template_kwargs,
        add_generation_prompt=not (
            fields.add_generation_prompt is False or fields.continue_final_message
        ),
        tool_config=_parse_tool_config(body, fields, tools),
        continue_final_message=fields.continue_final_message,
        documents=fields.documents,
        reasoning=reasoning,
        disabled_tools=tools,
    )


def tool_call_dict(id: str, name: str, arguments: str) -> dict[str, Any]:
    """Returns a tool call in OpenAI's form, which chat templates take too."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _parse_message(body: JsonBody, value: Any, path: str) -> Message:
    """Returns the message as chat templates take it, without the keys that are unset."""
    message = body.parse_field(ChatMessageParam, value, path, _NEUTRAL)
    if message.content is None and message.role not in ("assistant", "tool", "function"):
        raise invalid_value(f"{path}.content", "is required")
    content, reasoning = message.content or "", ""
    if isinstance(content, list):
        texts, reasoning = _parse_parts(body, content, message.role, f"{path}.content")
        content = text_parts(*texts) or ""
    if message.refusal:
        content = f"{join_text_parts(content)}\n{message.refusal}" if content else message.refusal
    calls = enumerate(message.tool_calls)
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": (
            message.reasoning_content or message.thinking or message.reasoning or reasoning
        ),
        "tool_calls": [_parse_call(body, call, f"{path}.tool_calls[{i}]") for i, call in calls],
    }
    given = {name: item for name, item in optional.items() if item}
    return {"role": message.role, "content": content} | given


def _parse_parts(
    body: JsonBody, parts: Sequence[dict[str, Any]], role: str, path: str
) -> tuple[list[str], str]:
    """Returns the texts of a message's parts, and the reasoning that they hold."""
    texts, reasoning = [], []
    for index, value in enumerate(parts):
        if role == "assistant" and value.get("type") in ("refusal", "thinking", "reasoning"):
            part = body.parse_field(AssistantPart, value, f"{path}[{index}]")
            if part.type == "refusal":
                texts.append(part.refusal)
            else:
                reasoning.append(part.thinking or part.text)
        else:
            texts.append(_parse_text(body, value, f"{path}[{index}]"))
    return texts, "\n".join(reasoning)


def _parse_call(body: JsonBody, value: Any, path: str) -> dict[str, Any]:
    wrapper = _parse_wrapper(body, value, path)
    call = body.parse_field(FunctionCall, wrapper.function, f"{path}.function")
    if isinstance(call.arguments, str):
        return tool_call_dict(wrapper.id, call.name, call.arguments)
    try:
        return tool_call_dict(wrapper.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
    except RecursionError:
        raise invalid_value(f"{path}.function.arguments", "is nested too deeply") from None


def _parse_text(body: JsonBody, part: dict[str, Any], path: str) -> str:
    if part.get("type", "text") != "text":
        message = f"Only text content is supported. Remove `{path}`, or give it the type `text`."
        raise unsupported_parameter(f"{path}.type", message)
    return body.parse_field(TextPart, part, path).text


def _parse_tool_config(
    body: JsonBody, fields: ChatFields, tools: Sequence[ToolDefinition]
) -> ToolConfig | None:
    choice, is_parallel = fields.tool_choice, fields.parallel_tool_calls
    if isinstance(choice, str):
        return make_tool_config(tools, choice, names=None, is_parallel=is_parallel)
    if choice.get("type") != "allowed_tools":  # It names one function, which must be called once.
        name = _parse_tool(body, choice, "tool_choice").name
        return make_tool_config(tools, "required", names=[name], is_parallel=False)
    path = "tool_choice.allowed_tools"
    value = body.parse_field(_AllowedToolsChoice, choice, "tool_choice").allowed_tools
    allowed = body.parse_field(_AllowedTools, value, path)
    names = [_parse_tool(body, t, f"{path}.tools[{i}]").name for i, t in enumerate(allowed.tools)]
    return make_tool_config(tools, allowed.mode, names=names, is_parallel=is_parallel)


def _parse_tool(body: JsonBody, value: Any, path: str) -> ToolDefinition:
    param = f"{path}.function"
    tool = body.parse_field(FunctionDefinition, _parse_wrapper(body, value, path).function, param)
    return ToolDefinition(tool.name, tool.description, tool.parameters, tool.strict, param)


def _parse_wrapper(body: JsonBody, value: Any, path: str) -> FunctionWrapper:
    if isinstance(value, dict) and value.get("type") not in (None, "function"):
        message = f"Only function tools are supported. Give `{path}` the type `function`."
        raise unsupported_parameter(f"{path}.type", message)
    return body.parse_field(FunctionWrapper, value, path)
