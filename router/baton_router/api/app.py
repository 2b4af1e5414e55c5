"""The HTTP application: the routes of all protocols, and the middleware around them."""

from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_common.http_server import header_bytes, is_server_full
from baton_router.api.anthropic.routes import ROUTES as ANTHROPIC_ROUTES
from baton_router.api.body import MAX_REQUEST_BYTES
from baton_router.api.cors import add_cors, check_origin
from baton_router.api.openai.routes import ROUTES as OPENAI_ROUTES
from baton_router.api.openai_responses.routes import ROUTES as RESPONSES_ROUTES
from baton_router.api.openapi import openapi_document
from baton_router.api.operations.routes import ROUTES as OPERATIONS_ROUTES
from baton_router.api.responses import (
    CHUNK_BYTES,
    OPENAI_ERRORS,
    ErrorEncoder,
    error_response,
    json_response,
    record_error,
    send_document,
)
from baton_router.api.route import HttpContext, HttpRoute
from baton_router.api.sglang.routes import ROUTES as SGLANG_ROUTES
from baton_router.api.state import ApiState, version
from baton_router.errors import RequestError
from baton_router.memory_budget import MemoryBudget, MemoryClaim, current_caller_id


async def openapi(context: HttpContext, _: web.Request) -> web.Response:
    """Get this OpenAPI document"""
    return json_response(openapi_document(ROUTES, version() or "unknown"))


# Both `make_app` and `/openapi.json` are built from this table.
ROUTES = (
    *OPENAI_ROUTES,
    *ANTHROPIC_ROUTES,
    *RESPONSES_ROUTES,
    *SGLANG_ROUTES,
    *OPERATIONS_ROUTES,
    HttpRoute("GET /openapi.json", openapi, dict[str, Any]),
)
OPEN_PATHS = {route.path for route in ROUTES if not route.needs_key}
# Health checks are not charged to the memory budget, so they are served even when it is full.
_PROBE_PATHS = {"/live", "/ready", "/health"}
# These calls monitor the router or free its memory, so they may exceed the budget a little.
_URGENT_PATHS = {
    *("/metrics", "/workers", "/health_generate"),
    *("/abort_request", "/close_session", "/flush_cache"),
}


def make_app(state: ApiState) -> web.Application:
    """Returns the application that serves `ROUTES`."""
    context = HttpContext(state)
    metrics, origins = state.pipeline.metrics, state.settings.allowed_origins

    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        """The outer middleware. It checks the origin and the API key, and writes errors."""
        try:
            check_origin(request, origins, has_keys=not state.keys.is_open)
            # A browser's CORS preflight carries no key, and runs no handler.
            needs_key = request.path not in OPEN_PATHS and request.method != "OPTIONS"
            current_caller_id.set(context.identify(request).name if needs_key else "")
            return await handler(request)
        except web.HTTPException as error:  # aiohttp's own, such as a 404 or a 405
            route = f"{request.method} {request.raw_path[:200]!a}"
            message = f"{error.reason}: {route}. /openapi.json lists the routes and their methods."
            converted = RequestError(error.status, error.reason.lower().replace(" ", "_"), message)
            response = error_response(record_error(converted, metrics), _error_encoder(request))
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
            return response
        except ConnectionError:
            return web.Response(status=499)  # The client has disconnected, and will not read this.
        except Exception as error:
            response = error_response(record_error(error, metrics), _error_encoder(request))
            if not state.health.is_ready():
                response.force_close()  # The client's retry can then reach another router.
            return response

    app = web.Application(middlewares=[authenticate], client_max_size=MAX_REQUEST_BYTES + 1)
    app.middlewares.append(web.middleware(partial(_claim_memory, state.budget)))
    for route in ROUTES:
        handler = partial(route.handler, context)
        for path in filter(None, [route.path, route.alias]):
            if route.method != "GET":
                app.router.add_route(route.method, path, handler)
            if route.method == "GET" or route.also_get:
                app.router.add_get(path, handler, allow_head=route.method == "GET")
    add_cors(app, origins)
    return app


async def _claim_memory(
    budget: MemoryBudget, request: web.Request, handler: Handler
) -> web.StreamResponse:
    """The inner middleware. It runs the handler inside the request's `MemoryClaim`."""
    if request.path in _PROBE_PATHS:
        return await handler(request)
    if is_server_full(request):
        raise RequestError(429, "overloaded", "The router has too many connections. Try again.")
    try:
        with MemoryClaim(budget, is_urgent=request.path in _URGENT_PATHS) as claim:
            claim.grow(2 * header_bytes(request))  # aiohttp keeps headers as bytes and as text.
            response = await handler(request)
            if not isinstance(response, web.Response) or response.prepared:
                return response
            # Send a large body while the claim is open. aiohttp would otherwise hold it, uncounted,
            # for as long as the client reads slowly or stays idle.
            body = response.body
            if not isinstance(body, bytes) or len(body) <= CHUNK_BYTES or request.method == "HEAD":
                return response
            claim.grow(len(body))
            return await send_document(request, [body], response.headers, response.status)
    except RequestError as error:
        if request.writer.output_size and request.transport:  # It is too late to send a status.
            request.transport.abort()
            raise ConnectionError from error
        raise


def _error_encoder(request: web.Request) -> ErrorEncoder:
    """Returns the encoder of the route at or above the request's path, whatever the method."""
    path = f"{request.path}/"
    encoders = (route.errors for route in ROUTES if path.startswith(_prefix(route)))
    return next(encoders, OPENAI_ERRORS)


def _prefix(route: HttpRoute) -> str:
    """Returns the route's path up to its first parameter, with a slash at the end."""
    return f"{route.path}/".partition("{")[0]
