"""The routes of the Responses API."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import web
from msgspec import Raw, Struct
from msgspec.json import decode

from baton_router.api.body import MAX_REQUEST_BYTES, ignored_tools_header
from baton_router.api.openai.structured_outputs import ConstraintFields
from baton_router.api.openai_responses import input_items, schemas, tools
from baton_router.api.openai_responses.conversation import drop_oldest
from baton_router.api.openai_responses.formatter import ResponsesFormatter
from baton_router.api.openai_responses.requests import (
    ResponsesBody,
    ResponsesCall,
    TextConfig,
    TextFormat,
    join_history,
    parse_body,
    stored_bytes,
)
from baton_router.api.openai_responses.store import ResponseStore, StoredTurn
from baton_router.api.reasoning_controls import ReasoningFields
from baton_router.api.responses import ParsedCall, json_response, send_document, send_response
from baton_router.api.route import HttpContext, HttpRoute, StructField
from baton_router.api.state import ApiState
from baton_router.api.token_count import count_prompt_tokens
from baton_router.caller import Caller
from baton_router.errors import RequestError, invalid_value, unsupported_parameter
from baton_router.input.request import ChatPrompt, ParsedRequest
from baton_router.input.text_pool import PARSE_SPEEDUP
from baton_router.memory_budget import current_claim
from baton_router.output.response_stream import ResponseStream
from baton_router.pipeline import RequestPipeline

MAX_HISTORY_BYTES = MAX_REQUEST_BYTES  # of the stored items that one call may use
_DECODED_BYTES_PER_BYTE = 4  # the approximate memory of decoded items, for each byte of their JSON
_DEFAULT_PAGE_ITEMS, _MAX_PAGE_ITEMS = 20, 100


async def create(context: HttpContext, request: web.Request) -> web.StreamResponse:
    """Create a response"""
    pipeline, caller = context.pipeline, context.identify(request)
    with context.state.health.track_request(), _errors_about_input():
        call, fields, headers = await _read_call(context, request)
        id = call.request.id
        store = partial(_store(context).put, caller, id) if fields.store else None
        make_formatter = partial(ResponsesFormatter, pipeline.tokenizer, call, store)
        parsed_call = ParsedCall(id, [call.request], fields.stream, make_formatter)
        stream = await _start(pipeline, call.request, caller, truncate=fields.truncation == "auto")
        return await send_response(request, stream, parsed_call, headers, pipeline.metrics)


async def count_input_tokens(context: HttpContext, request: web.Request) -> web.Response:
    """Count the input tokens of a request for a response"""
    with context.state.health.track_request(), _errors_about_input():
        call, _, headers = await _read_call(context, request)
        count = await count_prompt_tokens(context.pipeline, call.request)
    return json_response(schemas.InputTokenCount("response.input_tokens", count), headers)


async def retrieve(context: HttpContext, request: web.Request) -> web.StreamResponse:
    """Get a stored response"""
    if request.query.get("stream", "false").lower() != "false":
        raise unsupported_parameter("stream", "A stored response has no events. Remove `stream`.")
    stored = _store(context).get(context.identify(request), request.match_info["id"])
    current_claim.get().grow(stored.document_bytes)  # It may be evicted while the client reads it.
    return await send_document(request, stored.document, {"Content-Type": "application/json"})


async def delete(context: HttpContext, request: web.Request) -> web.Response:
    """Delete a stored response"""
    _store(context).delete(context.identify(request), id := request.match_info["id"])
    return json_response(schemas.DeletedResponse(id, "response.deleted", True))


async def list_input_items(context: HttpContext, request: web.Request) -> web.Response:
    """List the items from which a stored response was made"""
    turn = _store(context).get(context.identify(request), request.match_info["id"]).turn
    current_claim.get().grow(turn.history_bytes)
    list_page = partial(_input_item_page, turn, request.query)
    return await context.pipeline.text_pool.run(turn.history_bytes // PARSE_SPEEDUP, list_page)


@contextmanager
def _errors_about_input() -> Iterator[None]:
    """Renames the field in an error about the chat's `messages`, which the client calls `input`."""
    try:
        yield
    except RequestError as error:
        if error.param != "messages":
            raise
        message = error.message.replace("`messages`", "`input`")
        raise RequestError(error.status, error.code, message, "input") from error


def _create_store(_: ApiState) -> ResponseStore:
    return ResponseStore()


def _store(context: HttpContext) -> ResponseStore:
    return context.protocol_state(_create_store)


async def _read_call(
    context: HttpContext, request: web.Request
) -> tuple[ResponsesCall, ResponsesBody, dict[str, str]]:
    """Returns the request with its stored history, its fields, and the headers for its response."""
    pipeline, store, caller = context.pipeline, _store(context), context.identify(request)
    parsed, headers = await context.reader.read(request, partial(parse_body, pipeline))
    previous, param = None, "input"
    if previous_id := parsed.fields.previous_response_id:
        previous = store.get(caller, previous_id, param := "previous_response_id").turn
    referenced = {id: store.get_item(caller, id) for id in parsed.references}
    if (num_stored_bytes := stored_bytes(parsed, previous, referenced)) > MAX_HISTORY_BYTES:
        rule = f"refers to over {MAX_HISTORY_BYTES} bytes of items. Start a shorter conversation"
        raise invalid_value(param, rule)
    body_bytes = parsed.request.body_bytes
    current_claim.get().grow(body_bytes + _DECODED_BYTES_PER_BYTE * num_stored_bytes)
    cost = (body_bytes + num_stored_bytes) // PARSE_SPEEDUP
    call = await pipeline.text_pool.run(cost, partial(join_history, parsed, previous, referenced))
    return call, parsed.fields, headers | ignored_tools_header(parsed.left_out)


async def _start(
    pipeline: RequestPipeline, request: ParsedRequest, caller: Caller, *, truncate: bool
) -> ResponseStream:
    """Starts generating. With `truncate`, it drops the oldest turns until the prompt fits."""
    while True:
        try:
            return await pipeline.start(request.id, [request], caller)
        except RequestError as error:
            if not truncate or error.code != "context_length_exceeded":
                raise
            prompt = request.prompt
            assert isinstance(prompt, ChatPrompt)
            cost = request.body_bytes // PARSE_SPEEDUP
            messages = await pipeline.text_pool.run(cost, partial(drop_oldest, prompt.messages))
            if messages is None:
                raise
            request = replace(request, prompt=replace(prompt, messages=messages))


class _ItemId(Struct):
    id: str


def _input_item_page(turn: StoredTurn, query: Mapping[str, str]) -> web.Response:
    limit, order = query.get("limit", str(_DEFAULT_PAGE_ITEMS)), query.get("order", "desc")
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= _MAX_PAGE_ITEMS):
        raise invalid_value("limit", f"must be between 1 and {_MAX_PAGE_ITEMS}")
    if order not in ("asc", "desc"):
        raise invalid_value("order", "must be `asc` or `desc`")
    items = [*(turn.previous.history() if turn.previous else ()), *turn.inputs]
    if order == "desc":
        items.reverse()
    ids, start = [decode(item, type=_ItemId).id for item in items], 0
    if after := query.get("after"):
        if after not in ids:
            raise invalid_value("after", "must be the id of one of the response's input items")
        start = len(ids) - ids[::-1].index(after)  # A client may give several items one id.
    end = start + int(limit)
    page_ids = ids[start:end] or [""]
    page = {"object": "list", "data": list(map(Raw, items[start:end])), "has_more": end < len(ids)}
    return json_response(page | {"first_id": page_ids[0], "last_id": page_ids[-1]})


_CALLABLE_TOOLS = [tools.FunctionToolParam, tools.CustomToolParam]
_ITEMS = [
    input_items.MessageItemParam,
    input_items.AgentMessageItemParam,
    input_items.ReasoningItemParam,
    input_items.CallItemParam,
    input_items.CallOutputItemParam,
    input_items.ToolsItemParam,
    input_items.ItemReferenceParam,
]
_NESTED_TYPES: dict[StructField, Any] = {
    (ResponsesBody, "input"): (str, _ITEMS),
    (ResponsesBody, "tools"): [*_CALLABLE_TOOLS, tools.NamespaceToolParam],
    (ResponsesBody, "text"): TextConfig,
    (tools.NamespaceToolParam, "tools"): _CALLABLE_TOOLS,
    (TextConfig, "format"): TextFormat,
}
_BODY = ResponsesBody, ReasoningFields, ConstraintFields

ROUTES = (
    HttpRoute(
        "POST /v1/responses", create, schemas.ResponseObject, _BODY, nested_types=_NESTED_TYPES
    ),
    HttpRoute(
        "POST /v1/responses/input_tokens", count_input_tokens, schemas.InputTokenCount, _BODY
    ),
    HttpRoute("GET /v1/responses/{id}", retrieve, schemas.ResponseObject),
    HttpRoute("DELETE /v1/responses/{id}", delete, schemas.DeletedResponse),
    HttpRoute("GET /v1/responses/{id}/input_items", list_input_items, schemas.InputItemList),
)
