"""The routes that probe and monitor the router."""

from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton_router.api import response_schemas as schemas
from baton_router.api.operations.generation_probe import GenerationProbe
from baton_router.api.responses import (
    STATUS_OK,
    error_response,
    json_response,
)
from baton_router.api.route import HttpContext, HttpRoute
from baton_router.api.state import version
from baton_router.metrics.workers import scrape_targets
from baton_router.status import page
from baton_router.status.report import collect_status


async def sessions(context: HttpContext, request: web.Request) -> web.Response:
    """List the caller's sessions, or everyone's for the admin key"""
    return json_response(
        {"sessions": context.pipeline.sessions.describe(context.identify(request))}
    )


async def workers(context: HttpContext, _: web.Request) -> web.Response:
    """List each worker's role, state, load and KV cache usage"""
    return json_response({"workers": context.pipeline.worker_pool.describe()})


async def health(context: HttpContext, _: web.Request) -> web.Response:
    """Check that the router and its workers can serve a request"""
    return _probe_response(context, context.state.health.is_healthy())


async def health_generate(context: HttpContext, _: web.Request) -> web.Response:
    """Check that the workers generate tokens"""
    error = await context.protocol_state(GenerationProbe).check()
    return error_response(error) if error else json_response(STATUS_OK)


async def ready(context: HttpContext, _: web.Request) -> web.Response:
    """Check that the router accepts new requests"""
    return _probe_response(context, context.state.health.is_ready())


async def live(context: HttpContext, _: web.Request) -> web.Response:
    """Check that the router's event loop is running"""
    return _probe_response(context, True)


async def metrics(context: HttpContext, _: web.Request) -> web.Response:
    """Get the router's Prometheus metrics"""
    text = generate_latest(context.pipeline.metrics.registry)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def metrics_targets(context: HttpContext, _: web.Request) -> web.Response:
    """List the workers for Prometheus's HTTP service discovery"""
    return json_response(scrape_targets(context.pipeline.worker_pool))


async def status_page(context: HttpContext, _: web.Request) -> web.Response:
    """Get the status page, which asks for the API key"""
    html, headers = page.render_page()
    return web.Response(text=html, content_type="text/html", headers=headers)


async def to_status_page(context: HttpContext, request: web.Request) -> web.Response:
    """Go to the status page"""
    # The location is relative, so that it also works behind a proxy that adds a path prefix.
    location = "status" if request.path == "/" else "../status"
    return web.Response(status=302, headers={"Location": location})


async def status(context: HttpContext, _: web.Request) -> web.Response:
    """Get the data that the status page shows"""
    status = collect_status(context.pipeline, context.state.health, version())
    return json_response(status, {"Cache-Control": "no-store"})


def _probe_response(context: HttpContext, is_ok: bool) -> web.Response:
    return (
        json_response(STATUS_OK)
        if is_ok
        else error_response(context.state.health.unavailable_error())
    )


ROUTES = (
    HttpRoute("GET /sessions", sessions, dict[str, Any]),
    HttpRoute("GET /workers", workers, schemas.WorkerList),
    HttpRoute("GET /health", health, schemas.StatusResponse, needs_key=False),
    HttpRoute("GET /health_generate", health_generate, schemas.StatusResponse, needs_key=False),
    HttpRoute("GET /ready", ready, schemas.StatusResponse, needs_key=False),
    HttpRoute("GET /live", live, schemas.StatusResponse, needs_key=False),
    HttpRoute("GET /metrics", metrics, None, needs_key=False),
    HttpRoute("GET /metrics/targets", metrics_targets, list[dict[str, Any]]),
    HttpRoute("GET /status", status_page, None, needs_key=False),
    HttpRoute("GET /", to_status_page, None, needs_key=False),
    HttpRoute("GET /status/", to_status_page, None, needs_key=False),
    HttpRoute("GET /status.json", status, dict[str, Any]),
)
