"""The routes of SGLang's native API."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from baton_router.api import response_schemas as schemas
from baton_router.api.body import JsonBody
from baton_router.api.cors import reject_browser_get
from baton_router.api.openai.chat_messages import ChatFields
from baton_router.api.responses import (
    STATUS_OK,
    json_response,
)
from baton_router.api.route import HttpContext, HttpRoute, StructField
from baton_router.api.sglang.generate import (
    AbortBody,
    GenerateBody,
    SglangSamplingParams,
    parse_generate,
)
from baton_router.api.sglang.sessions import CloseSessionBody, OpenSessionBody
from baton_router.api.sglang.tokenize import (
    DetokenizeBody,
    TokenizeBody,
    TokenizerTask,
    parse_detokenize,
    parse_tokenize,
)
from baton_router.input.request import SessionParams
from baton_router.pipeline import RequestPipeline


async def generate(context: HttpContext, request: web.Request) -> web.StreamResponse:
    """Continue one or more prompts, and report where they ran"""
    return await context.run_generation(request, parse_generate)


async def tokenize(context: HttpContext, request: web.Request) -> web.Response:
    """Convert text or a chat to token ids"""
    return await _run_tokenizer(context, parse_tokenize, request)


async def detokenize(context: HttpContext, request: web.Request) -> web.Response:
    """Convert token ids to text"""
    return await _run_tokenizer(context, parse_detokenize, request)


async def abort(context: HttpContext, request: web.Request) -> web.Response:
    """Abort one request, or all of them"""
    fields, headers = await context.reader.read(request, lambda body: body.parse(AbortBody))
    count = context.pipeline.abort(
        context.identify(request), fields.rid, abort_all=fields.abort_all
    )
    return json_response({"aborted": count}, headers)


async def open_session(context: HttpContext, request: web.Request) -> web.Response:
    """Open a session, and return its id"""
    with context.state.health.track_request():
        fields, headers = await context.reader.read(request, lambda b: b.parse(OpenSessionBody))
    sessions = context.pipeline.sessions.table_for(context.identify(request))
    id = sessions.open(fields.session_id, streaming=fields.streaming, timeout=fields.timeout)
    return json_response(id, headers)


async def close_session(context: HttpContext, request: web.Request) -> web.Response:
    """Close one session, or all of them"""
    fields, headers = await context.reader.read(request, lambda b: b.parse(CloseSessionBody))
    caller, sessions = context.identify(request), context.pipeline.sessions
    sessions.close(caller, fields.session_id, close_all=fields.close_all, owner=fields.owner)
    return web.Response(headers=headers)


async def flush_cache(context: HttpContext, request: web.Request) -> web.Response:
    """Empty the caller's prefix cache, or everyone's for the admin key"""
    reject_browser_get(request)
    await context.pipeline.flush_cache(context.identify(request))
    return json_response(STATUS_OK)


async def model_info(context: HttpContext, _: web.Request) -> web.Response:
    """Get the model's details, including its tool-call and reasoning parsers"""
    return json_response(context.state.model_info())


async def server_info(context: HttpContext, _: web.Request) -> web.Response:
    """Get the router's public settings and its workers"""
    return json_response(context.state.server_info())


async def _run_tokenizer(
    context: HttpContext,
    parse: Callable[[RequestPipeline, JsonBody], TokenizerTask],
    request: web.Request,
) -> web.Response:
    pipeline = context.pipeline
    with context.state.health.track_request():
        (cost, work), headers = await context.reader.read(request, partial(parse, pipeline))
        limits = pipeline.worker_pool.limits()
        result = await pipeline.text_pool.run(cost, partial(work, limits))
    return json_response(result, headers)


_GenerateResult = schemas.GenerateResponse | list[schemas.GenerateResponse]
_NESTED_TYPES: dict[StructField, Any] = {
    (GenerateBody, "sampling_params"): SglangSamplingParams | list[SglangSamplingParams],
    (GenerateBody, "session_params"): SessionParams,
}

ROUTES = (
    HttpRoute(
        "POST /generate", generate, _GenerateResult, (GenerateBody,), nested_types=_NESTED_TYPES
    ),
    HttpRoute(
        "POST /tokenize",
        tokenize,
        schemas.TokenizeResponse,
        (TokenizeBody,),
        optional_body=(ChatFields,),
    ),
    HttpRoute("POST /detokenize", detokenize, schemas.DetokenizeResponse, (DetokenizeBody,)),
    HttpRoute("POST /abort_request", abort, schemas.AbortResponse, (AbortBody,)),
    HttpRoute("POST /open_session", open_session, str, (OpenSessionBody,), also_get=True),
    HttpRoute("POST /close_session", close_session, None, (CloseSessionBody,), also_get=True),
    HttpRoute("POST /flush_cache", flush_cache, schemas.StatusResponse, also_get=True),
    HttpRoute("GET /model_info", model_info, dict[str, Any], alias="/get_model_info"),
    HttpRoute("GET /server_info", server_info, dict[str, Any], alias="/get_server_info"),
)
