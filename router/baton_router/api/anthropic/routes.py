"""The routes of Anthropic's Messages API."""

from functools import partial
from typing import Any

from aiohttp import web
from msgspec import Struct

from baton_router.api.anthropic.content import TextBlockParam
from baton_router.api.anthropic.conversation import (
    MessageParam,
    ThinkingBlockParam,
    ToolResultBlockParam,
    ToolUseBlockParam,
)
from baton_router.api.anthropic.errors import ANTHROPIC_ERRORS
from baton_router.api.anthropic.requests import (
    CountTokensBody,
    MessagesBody,
    OutputConfigParam,
    OutputFormatParam,
    parse_count_tokens,
    parse_messages,
)
from baton_router.api.anthropic.responses import MessageResponse
from baton_router.api.anthropic.tools import ToolChoiceParam, ToolParam
from baton_router.api.reasoning_controls import ReasoningFields
from baton_router.api.responses import json_response, send_response
from baton_router.api.route import HttpContext, HttpRoute, StructField
from baton_router.api.token_count import count_prompt_tokens


class TokenCountResponse(Struct):
    """The number of tokens in a request's prompt, cached or not."""

    input_tokens: int


async def create_message(context: HttpContext, request: web.Request) -> web.StreamResponse:
    """Create the next message of a conversation"""
    pipeline, caller = context.pipeline, context.identify(request)
    with context.state.health.track_request():
        parse = partial(parse_messages, pipeline)
        (call, own_headers), headers = await context.reader.read(request, parse)
        stream = await pipeline.start(call.client_request_id, call.requests, caller)
        return await send_response(request, stream, call, headers | own_headers, pipeline.metrics)


async def count_tokens(context: HttpContext, request: web.Request) -> web.Response:
    """Count the tokens of a conversation's prompt"""
    pipeline = context.pipeline
    with context.state.health.track_request():
        parse = partial(parse_count_tokens, pipeline)
        (parsed, own_headers), headers = await context.reader.read(request, parse)
        count = await count_prompt_tokens(pipeline, parsed)
    return json_response(TokenCountResponse(count), headers | own_headers)


_BLOCKS = [TextBlockParam, ThinkingBlockParam, ToolUseBlockParam, ToolResultBlockParam, dict]
_BODY_TYPES = {
    "messages": list[MessageParam],
    "system": str | list[TextBlockParam],
    "tools": [ToolParam, dict],
    "tool_choice": ToolChoiceParam,
    "output_config": OutputConfigParam,
    "output_format": OutputFormatParam,
}
_NESTED_TYPES: dict[StructField, Any] = {
    **{(CountTokensBody, name): kind for name, kind in _BODY_TYPES.items()},
    **{(MessagesBody, name): kind for name, kind in _BODY_TYPES.items()},
    (MessageParam, "content"): (str, _BLOCKS),
    (OutputConfigParam, "format"): OutputFormatParam,
}
_route = partial(HttpRoute, nested_types=_NESTED_TYPES, errors=ANTHROPIC_ERRORS)

ROUTES = (
    _route("POST /v1/messages", create_message, MessageResponse, (MessagesBody, ReasoningFields)),
    _route(
        "POST /v1/messages/count_tokens",
        count_tokens,
        TokenCountResponse,
        (CountTokensBody, ReasoningFields),
    ),
)
