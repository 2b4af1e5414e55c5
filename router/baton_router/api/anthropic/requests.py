"""Parses the bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from msgspec import Struct, field

from baton_router.api.anthropic.content import Content
from baton_router.api.anthropic.conversation import ConversationParser, Effort
from baton_router.api.anthropic.responses import MessageFormatter
from baton_router.api.anthropic.tools import Toolset
from baton_router.api.body import JsonBody, NeutralValues, ignored_tools_header
from baton_router.api.openai.other_fields import CHAT_NEUTRAL, UnusedFields
from baton_router.api.openai.structured_outputs import parse_constraints
from baton_router.api.reasoning_controls import parse_reasoning_controls
from baton_router.api.responses import ParsedCall
from baton_router.errors import invalid_value
from baton_router.input.grammar.spec import Constraint
from baton_router.input.request import (
    ChatPrompt,
    ParsedRequest,
    ReasoningControls,
    SamplingOptions,
    new_id,
)
from baton_router.pipeline import RequestPipeline

_NEUTRAL: NeutralValues = {**CHAT_NEUTRAL, "compaction": (), "thread": ()}
# Claude Code sends this with every request. It asks for no edit.
_KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}

Headers = dict[str, str]  # to add to the response


class CountTokensBody(SamplingOptions, kw_only=True):
    """A request to count the tokens of a conversation. It may have any field of a message's."""

    messages: list[Any]
    model: str | None = None
    system: Content = ""
    tools: list[Any] = field(default_factory=list)
    tool_choice: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: dict[str, Any] | None = None  # the older place of `output_config.format`
    stop_sequences: list[str] = field(default_factory=list)
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    cache_salt: str = ""
    priority: int = 0
    session_id: str = ""
    # These are accepted and not used, since they do not affect the output.
    cache_control: dict[str, Any] | None = None
    speed: str = ""
    inference_geo: str = ""


class MessagesBody(CountTokensBody, kw_only=True):
    """A request for the next message of a conversation."""

    max_tokens: int


class OutputConfigParam(Struct):
    """How much the model is to reason, and the format of its answer."""

    effort: Effort | None = None
    format: dict[str, Any] | None = None


class OutputFormatParam(Struct):
    """The JSON schema that the answer must match."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


def parse_messages(pipeline: RequestPipeline, body: JsonBody) -> tuple[ParsedCall, Headers]:
    omits_thinking = _adapt_thinking(body)
    fields, request, headers = _parse_request(pipeline, body, MessagesBody)
    max_tokens = fields.max_tokens or 0
    if max_tokens < 0:
        raise invalid_value("max_tokens", "must not be negative")
    if fields.min_tokens > max_tokens:
        raise invalid_value("min_tokens", "must not exceed `max_tokens`")
    if fields.n != 1:
        raise invalid_value("n", "must be 1, since a response has one message")
    if max_tokens:  # Clients ask for more than may fit, and a default shrinks to fit the context.
        fields.max_tokens, request = None, replace(request, default_max_tokens=max_tokens)
    make_formatter = partial(
        MessageFormatter,
        model=pipeline.model_name,
        max_tokens=max_tokens,
        omits_thinking=omits_thinking,
    )
    return ParsedCall(request.id, [request], fields.stream, make_formatter), headers


def parse_count_tokens(pipeline: RequestPipeline, body: JsonBody) -> tuple[ParsedRequest, Headers]:
    _adapt_thinking(body)
    return _parse_request(pipeline, body, CountTokensBody)[1:]


def _parse_request(
    pipeline: RequestPipeline, body: JsonBody, struct: type[CountTokensBody]
) -> tuple[CountTokensBody, ParsedRequest, Headers]:
    if body.fields.get("context_management") in ({}, {"edits": []}, _KEEP_THINKING):
        del body.fields["context_management"]  # Other edits are reported as an ignored field.
    reasoning, constraints = parse_reasoning_controls(body), parse_constraints(body)
    body.extract(UnusedFields)
    fields = body.parse(struct, _NEUTRAL)
    pipeline.check_model(fields.model)
    config = body.parse_field(OutputConfigParam, fields.output_config or {}, "output_config")
    formats = {"output_config.format": config.format, "output_format": fields.output_format}
    for path, value in formats.items():
        if value is not None:
            schema = body.parse_field(OutputFormatParam, value, path).schema
            constraints.append(Constraint.from_schema(schema, f"{path}.schema"))
    fields.stop = [*fields.stop_sequences, *fields.stop_strings]
    toolset = Toolset(body, fields.tools)
    request = ParsedRequest(
        api="messages",
        prompt=_parse_prompt(body, fields, toolset, _with_effort(reasoning, config.effort)),
        options=fields,
        body_bytes=body.num_bytes,
        cache_salt=fields.cache_salt,
        priority=fields.priority,
        param_names={"prompt": "messages", "stop": "stop_sequences"},
        id=new_id("msg_"),
        session_id=fields.session_id,
        constraints=constraints,
    )
    return fields, request, {"request-id": request.id, **ignored_tools_header(toolset.ignored)}


def _parse_prompt(
    body: JsonBody, fields: CountTokensBody, toolset: Toolset, reasoning: ReasoningControls
) -> ChatPrompt:
    conversation = ConversationParser(body, toolset)
    messages = conversation.parse(fields.system, fields.messages)
    is_prefill = bool(messages) and messages[-1]["role"] == "assistant"
    return ChatPrompt(
        messages,
        template_kwargs=fields.chat_template_kwargs,
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        tool_config=toolset.make_config(fields.tool_choice),
        reasoning=replace(reasoning, effort=conversation.effort or reasoning.effort),
        disabled_tools=toolset.listed,
    )


def _with_effort(reasoning: ReasoningControls, effort: Effort | None) -> ReasoningControls:
    if effort and reasoning.effort not in (None, effort):
        rule = "contradicts the request's other reasoning effort. Send only one of them"
        raise invalid_value("output_config.effort", rule)
    return replace(reasoning, effort=effort or reasoning.effort)


def _adapt_thinking(body: JsonBody) -> bool:
    """Removes what only this API has from `thinking`. Returns whether to omit the reasoning."""
    if not isinstance(thinking := body.fields.get("thinking"), dict):
        return False
    if thinking.get("type") == "between_tools":  # It asks for no reasoning before the answer.
        thinking["type"] = "disabled"
    display = thinking.pop("display", None)
    if display not in (None, "summarized", "omitted", "updates", "titles"):
        rule = "must be `summarized`, `omitted`, `updates` or `titles`"
        raise invalid_value("thinking.display", rule)
    return display not in (None, "summarized")
