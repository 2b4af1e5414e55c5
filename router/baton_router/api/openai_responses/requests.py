"""Parses the body of `/v1/responses`, and joins it with its stored history into a `ParsedRequest`.

The two are separate steps, because the store is read on the event loop in between, and because the
history can be large when the body is small.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import Raw, Struct, field
from msgspec.json import decode, encode

from baton_router.api.body import JsonBody, NeutralValues
from baton_router.api.openai.other_fields import CHAT_NEUTRAL, UnusedFields
from baton_router.api.openai.structured_outputs import parse_constraints
from baton_router.api.openai_responses.conversation import to_messages
from baton_router.api.openai_responses.input_items import Item, parse_input
from baton_router.api.openai_responses.store import StoredTurn, item_id, new_response_id
from baton_router.api.openai_responses.tools import (
    ClientTool,
    ToolChoice,
    ToolParser,
    ToolTable,
    built_in_tool_error,
    parse_tool_choice,
)
from baton_router.api.reasoning_controls import parse_reasoning_controls
from baton_router.errors import check_at_most, invalid_value, unsupported_parameter
from baton_router.input.grammar.spec import ANY_OBJECT, Constraint
from baton_router.input.request import ChatPrompt, Message, ParsedRequest, SamplingOptions
from baton_router.pipeline import RequestPipeline

MAX_ITEMS = 16384  # in a conversation, with its stored history
MAX_ITEM_REFERENCES = 4096
_MAX_METADATA_KEYS, _MAX_METADATA_KEY_CHARS, _MAX_METADATA_VALUE_CHARS = 16, 64, 512
_LOGPROBS = "message.output_text.logprobs"

# Fields that Baton does not implement, with the values that change nothing. Null always is one.
_NEUTRAL: NeutralValues = {
    **CHAT_NEUTRAL,
    **dict.fromkeys(("background", "continue_final_message", "return_token_ids"), (False,)),
    **dict.fromkeys(("context_management", "documents", "previous_input_messages"), ([],)),
    **dict.fromkeys(("prompt", "session_params"), ()),
}


class ResponsesBody(SamplingOptions, kw_only=True):
    """A request for a response, apart from its reasoning controls."""

    model: str | None = None
    input: str | list[Any] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    tools: list[Any] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = field(default_factory=dict)
    max_output_tokens: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = field(default_factory=list)
    top_logprobs: int = 0
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    cache_salt: str = ""
    priority: int = 0
    # These are only repeated in the response.
    metadata: dict[str, str] = field(default_factory=dict)
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
    # These are accepted and not used, since they do not affect the output.
    client_metadata: dict[str, Any] | None = None
    max_tool_calls: int | None = None  # It limits only built-in tools.
    stream_options: dict[str, Any] | None = None


class TextConfig(Struct):
    """The `text` of a request, whose `format` constrains the answer."""

    format: dict[str, Any] | None = None


class TextFormat(Struct):
    """Plain text, any JSON object, or JSON that matches a schema, whether or not it is `strict`."""

    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str = ""
    description: str = ""
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class ParsedResponsesBody:
    """A parsed body, whose `previous_response_id` and item references are still to be looked up."""

    fields: ResponsesBody
    request: ParsedRequest  # Its `ChatPrompt` lacks the messages and the tools.
    items: list[Item]
    references: list[str]  # the ids of the item references among the `items`
    declared_tools: list[ClientTool]  # those in `tools`
    added_tools: list[ClientTool]  # those in the `items`
    left_out: list[str]  # the types of built-in tools and of their items
    tool_choice: ToolChoice
    echo: Mapping[str, object]  # the request's settings, as the response repeats them


@dataclass(frozen=True, kw_only=True)
class ResponsesCall:
    """One call to `/v1/responses` with its whole conversation, which is ready to run."""

    request: ParsedRequest
    tools: ToolTable
    echo: Mapping[str, object]
    previous: StoredTurn | None
    encoded_inputs: list[bytes]  # the call's own items, if the response is to be stored


def parse_body(pipeline: RequestPipeline, body: JsonBody) -> ParsedResponsesBody:
    try:
        return _parse_body(pipeline, body)
    except RecursionError:  # Encoding a value can take more stack than decoding it did.
        raise invalid_value("tools", "or another field is nested too deeply") from None


def join_history(
    parsed: ParsedResponsesBody, previous: StoredTurn | None, referenced: Mapping[str, bytes]
) -> ResponsesCall:
    """Builds the call's prompt. `referenced` has the stored item for each of the references."""
    try:
        return _join_history(parsed, previous, referenced)
    except RecursionError:
        raise invalid_value("input", "has tools that are nested too deeply") from None


def _parse_body(pipeline: RequestPipeline, body: JsonBody) -> ParsedResponsesBody:
    if body.fields.get("conversation") is not None:
        message = (
            "`conversation` is not supported. Use `previous_response_id`, or resend the items."
        )
        raise unsupported_parameter("conversation", message)
    reasoning, constraints = parse_reasoning_controls(body), parse_constraints(body)
    fields = body.extract(ResponsesBody)
    body.parse(UnusedFields, _NEUTRAL)
    pipeline.check_model(fields.model)
    _check_options(fields)
    limit_param = "max_tokens"
    if fields.max_output_tokens is not None or fields.max_tokens is None:
        limit_param, fields.max_tokens = "max_output_tokens", fields.max_output_tokens
    if fields.max_tokens is not None and fields.max_tokens < 1:
        raise invalid_value(limit_param, "must be at least 1")

    tools = ToolParser(body)
    listed_tools = tools.parse(fields.tools, "tools")
    num_declared = len(tools.tools)
    items = parse_input(body, fields.input, tools)
    references = [item["id"] for item in items if item["type"] == "item_reference"]
    check_at_most("input", len(references), MAX_ITEM_REFERENCES, "item references")
    text_format = _parse_text_format(body, fields.text)
    if text_format.type != "text":
        schema = ANY_OBJECT if text_format.schema is None else text_format.schema
        constraints.append(Constraint.from_schema(schema, "text.format"))

    request = ParsedRequest(
        api="responses",
        id=new_response_id(),
        prompt=ChatPrompt([], fields.chat_template_kwargs, reasoning=reasoning),
        options=fields,
        body_bytes=body.num_bytes,
        top_logprobs=fields.top_logprobs or (0 if _LOGPROBS in fields.include else None),
        cache_salt=fields.cache_salt,
        priority=fields.priority,
        constraints=constraints,
        param_names={"prompt": "input", "max_tokens": limit_param},
    )
    effort = "none" if reasoning.enabled is False else reasoning.effort
    return ParsedResponsesBody(
        fields=fields,
        request=request,
        items=items,
        references=references,
        declared_tools=tools.tools[:num_declared],
        added_tools=tools.tools[num_declared:],
        left_out=list(tools.left_out),
        tool_choice=parse_tool_choice(body, fields.tool_choice),
        echo=_echo(pipeline, fields, listed_tools, text_format, effort),
    )


def _check_options(fields: ResponsesBody) -> None:
    if isinstance(fields.input, list):
        check_at_most("input", len(fields.input), MAX_ITEMS, "items")
    if fields.n != 1:
        raise unsupported_parameter("n", "A response has one output. Remove `n`.")
    check_at_most("metadata", len(fields.metadata), _MAX_METADATA_KEYS, "keys")
    for key, value in fields.metadata.items():
        check_at_most("metadata", len(key), _MAX_METADATA_KEY_CHARS, "characters in a key")
        check_at_most("metadata", len(value), _MAX_METADATA_VALUE_CHARS, "characters in a value")


def _parse_text_format(body: JsonBody, text: dict[str, Any]) -> TextFormat:
    if (value := body.parse_field(TextConfig, text, "text").format) is None:
        return TextFormat("text")
    text_format = body.parse_field(TextFormat, value, "text.format")
    if text_format.type == "json_schema" and text_format.schema is None:
        raise invalid_value("text.format.schema", "is required")
    return text_format


def _echo(
    pipeline: RequestPipeline,
    fields: ResponsesBody,
    tools: list[object],
    text_format: TextFormat,
    effort: str | None,
) -> dict[str, object]:
    """Encodes the settings that a response repeats, once for all the events that have them."""
    sampling = pipeline.input_processor.sampling_defaults.overridden_by(fields)
    tool_choice = fields.tool_choice
    if isinstance(tool_choice, dict) and tool_choice["type"] == "allowed_tools":
        tool_choice = tool_choice | {"mode": tool_choice.get("mode") or "auto"}
    has_schema = text_format.type == "json_schema"
    echo = {
        "model": pipeline.model_name,
        "instructions": fields.instructions,
        "previous_response_id": fields.previous_response_id,
        "store": fields.store,
        "background": False,
        "tools": tools,
        "tool_choice": tool_choice,
        "parallel_tool_calls": fields.parallel_tool_calls,
        "text": {"format": text_format if has_schema else {"type": text_format.type}},
        "reasoning": {"effort": effort, "summary": None},
        "max_output_tokens": fields.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_logprobs": fields.top_logprobs,
        "truncation": fields.truncation,
        "metadata": fields.metadata,
        "prompt_cache_key": fields.prompt_cache_key,
        "safety_identifier": fields.safety_identifier,
        "user": fields.user,
    }
    return {name: Raw(encode(value)) for name, value in echo.items()}


def _join_history(
    parsed: ParsedResponsesBody, previous: StoredTurn | None, referenced: Mapping[str, bytes]
) -> ResponsesCall:
    fields, request = parsed.fields, parsed.request
    stored = previous.history() if previous else []
    unit = "items, with those of the previous responses"
    check_at_most("input", len(stored) + len(parsed.items), MAX_ITEMS, unit)
    history: list[Item] = [decode(item) for item in stored]
    inputs: list[Item] = [
        decode(referenced[item["id"]]) if item["type"] == "item_reference" else item
        for item in parsed.items
    ]
    earlier = ToolParser(JsonBody({}, 0, {}))
    for item in history:
        if item["type"] == "additional_tools":
            earlier.parse(item["tools"], "previous_response_id.tools")
    tools = ToolTable(parsed.declared_tools, [*earlier.tools, *parsed.added_tools])
    if parsed.tool_choice.mode == "required" and parsed.left_out and not tools.by_flat_name:
        raise built_in_tool_error(parsed.left_out[0])

    messages: list[Message] = to_messages([*history, *inputs], tools)
    if fields.instructions:
        messages.insert(0, {"role": "system", "content": fields.instructions})
    if not messages:
        raise invalid_value("input", "must have at least one message")
    assert isinstance(request.prompt, ChatPrompt)
    prompt = replace(
        request.prompt,
        messages=messages,
        tool_config=tools.config(parsed.tool_choice, is_parallel=fields.parallel_tool_calls),
        disabled_tools=tools.definitions(),
    )
    num_bytes = request.body_bytes + stored_bytes(parsed, previous, referenced)
    encoded_inputs = [
        encode(item | {"id": item["id"] or item_id("item", request.id, f"in{index}")})
        for index, item in enumerate(inputs if fields.store else ())
    ]
    return ResponsesCall(
        request=replace(request, prompt=prompt, body_bytes=num_bytes),
        tools=tools,
        echo=parsed.echo,
        previous=previous,
        encoded_inputs=encoded_inputs,
    )


def stored_bytes(
    parsed: ParsedResponsesBody, previous: StoredTurn | None, referenced: Mapping[str, bytes]
) -> int:
    """Returns the size of what a call takes from the store."""
    history_bytes = previous.history_bytes if previous else 0
    return history_bytes + sum(len(referenced[id]) for id in parsed.references)
