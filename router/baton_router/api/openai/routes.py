"""The routes of OpenAI's chat completions, completions and models."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from baton_router.api import response_schemas as schemas
from baton_router.api.openai import chat_messages, structured_outputs
from baton_router.api.openai.chat_messages import ChatFields
from baton_router.api.openai.other_fields import UnusedFields
from baton_router.api.openai.requests import ChatBody, CompletionBody, parse_chat, parse_completion
from baton_router.api.openai.responses import StreamOptions
from baton_router.api.openai.structured_outputs import ConstraintFields
from baton_router.api.reasoning_controls import ReasoningParam, ThinkingParam
from baton_router.api.responses import json_response
from baton_router.api.route import HttpContext, HttpRoute, StructField
from baton_router.input.request import REASONING_EFFORTS, SessionParams
from baton_router.input.validation import ROLES


async def chat(context: HttpContext, request: web.Request) -> web.StreamResponse:
    """Create a chat completion"""
    return await context.run_generation(request, parse_chat)


async def complete(context: HttpContext, request: web.Request) -> web.StreamResponse:
    """Create completions for one or more prompts"""
    return await context.run_generation(request, parse_completion)


async def models(context: HttpContext, _: web.Request) -> web.Response:
    """List the served model"""
    card = _model_card(context)
    page = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
    return json_response({"object": "list", "data": [card], **page})


async def model(context: HttpContext, request: web.Request) -> web.Response:
    """Get the served model by its name"""
    context.pipeline.check_model(request.match_info["name"])
    return json_response(_model_card(context))


def _model_card(context: HttpContext) -> dict[str, Any]:
    return {
        "id": context.pipeline.model_name,
        "object": "model",
        "created": context.start_time,
        "owned_by": "baton",
        "max_model_len": context.state.context_length,
        # Anthropic's clients read these.
        "type": "model",
        "display_name": context.pipeline.model_name,
        "created_at": datetime.fromtimestamp(context.start_time, UTC),
        "lifecycle": "active",
        "max_input_tokens": context.state.context_length,
    }


_NESTED_TYPES: dict[StructField, Any] = {
    (ChatFields, "messages"): list[chat_messages.ChatMessageParam],
    (ChatFields, "reasoning"): ReasoningParam,
    (ChatFields, "thinking"): bool | ThinkingParam,
    (ChatFields, "tools"): list[chat_messages.FunctionWrapper],
    (chat_messages.ChatMessageParam, "content"): (
        str | None,
        [chat_messages.TextPart, chat_messages.AssistantPart],
    ),
    (chat_messages.ChatMessageParam, "tool_calls"): list[chat_messages.FunctionWrapper],
    (chat_messages.FunctionWrapper, "function"): (
        chat_messages.FunctionDefinition,
        chat_messages.FunctionCall,
    ),
    (ConstraintFields, "response_format"): structured_outputs.ResponseFormat,
    (ConstraintFields, "structured_outputs"): structured_outputs.StructuredOutputs,
    (structured_outputs.ResponseFormat, "json_schema"): structured_outputs.NamedSchema,
    **{(body, "stream_options"): StreamOptions for body in (ChatBody, CompletionBody)},
    **{(body, "session_params"): SessionParams for body in (ChatBody, CompletionBody)},
}
_ENUMS: dict[StructField, tuple[str, ...]] = {
    (chat_messages.ChatMessageParam, "role"): ROLES,
    (ChatFields, "reasoning_effort"): REASONING_EFFORTS,
    (chat_messages.AssistantPart, "type"): ("refusal", "thinking", "reasoning"),
    (chat_messages.TextPart, "type"): ("text",),
    (chat_messages.FunctionWrapper, "type"): ("function",),
    (structured_outputs.ResponseFormat, "type"): ("text", "json_object", "json_schema"),
}

ROUTES = (
    HttpRoute(
        "POST /v1/chat/completions",
        chat,
        schemas.ChatCompletionResponse,
        (ChatFields, ChatBody, ConstraintFields, UnusedFields),
        nested_types=_NESTED_TYPES,
        enums=_ENUMS,
    ),
    HttpRoute(
        "POST /v1/completions",
        complete,
        schemas.CompletionResponse,
        (CompletionBody, ConstraintFields, UnusedFields),
        nested_types=_NESTED_TYPES,
        enums=_ENUMS,
    ),
    HttpRoute("GET /v1/models", models, schemas.ModelList),
    HttpRoute("GET /v1/models/{name:.+}", model, schemas.ModelCard),
)
