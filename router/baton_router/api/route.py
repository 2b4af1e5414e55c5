"""The declaration of an HTTP route, and the context that its handler gets."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

from aiohttp import web
from msgspec import Struct

from baton_router.api.body import BodyReader, JsonBody
from baton_router.api.responses import OPENAI_ERRORS, ErrorEncoder, ParsedCall, send_response
from baton_router.api.state import ApiState
from baton_router.caller import Caller
from baton_router.pipeline import RequestPipeline

T = TypeVar("T")

StructField = tuple[type[Struct], str]  # a struct, and the name of one of its fields in JSON


class HttpContext:
    """What the handlers of all protocols share. An application has one."""

    def __init__(self, state: ApiState) -> None:
        self.state, self.pipeline = state, state.pipeline
        self.reader = BodyReader(state.pipeline.text_pool, state.pipeline.worker_pool)
        self.start_time = int(time.time())
        self._protocol_states: dict[object, object] = {}

    def identify(self, request: web.Request) -> Caller:
        """Returns the caller whose API key the request carries, or raises a 401."""
        headers = request.headers
        return self.state.keys.identify(headers.get("Authorization"), headers.get("X-Api-Key"))

    def protocol_state(self, create: Callable[[ApiState], T]) -> T:
        """Returns a protocol's own state. `create` runs once in the life of the application."""
        if create not in self._protocol_states:
            self._protocol_states[create] = create(self.state)
        return cast(T, self._protocol_states[create])

    async def run_generation(
        self, request: web.Request, parse: Callable[[RequestPipeline, JsonBody], ParsedCall]
    ) -> web.StreamResponse:
        """Serves a generation request, from its first byte in to its last byte out.

        `parse` runs on a thread if the body is large. If it needs the caller, the handler binds
        that first: `partial(parse, context.identify(request))`.
        """
        with self.state.health.track_request():
            # `request` is the HTTP request, and `call` is its parsed body.
            call, headers = await self.reader.read(request, partial(parse, self.pipeline))
            caller = self.identify(request)
            stream = await self.pipeline.start(call.client_request_id, call.requests, caller)
            return await send_response(request, stream, call, headers, self.pipeline.metrics)


@dataclass(frozen=True, eq=False)
class HttpRoute:
    """One HTTP route: its handler, and the types that describe it in the OpenAPI document.

    The handler's docstring is the route's summary in that document.
    """

    endpoint: str  # a method and an aiohttp path, such as "DELETE /v1/responses/{id}"
    handler: Callable[[HttpContext, web.Request], Awaitable[web.StreamResponse]]
    response: Any  # the type of its JSON response, or None if the response is not JSON
    body: tuple[type[Struct], ...] = ()  # The body has the fields of all these types together.
    optional_body: tuple[type[Struct], ...] = ()  # It may also have the fields of these.
    # A parser reads some fields in a second pass, so their structs say only `dict` or `list`. These
    # are their full types. msgspec has no unions of untagged structs, so the tuple `(A, B)` stands
    # for a union, and the list `[A, B]` for an array of that union, as in `(str, [A, B])`.
    nested_types: Mapping[StructField, Any] = field(default_factory=dict)
    enums: Mapping[StructField, tuple[str, ...]] = field(default_factory=dict)  # allowed strings
    errors: ErrorEncoder = OPENAI_ERRORS  # It encodes every error on this path and below it.
    needs_key: bool = True
    # These two serve SGLang's clients, and are left out of the OpenAPI document.
    also_get: bool = False  # whether a POST route also accepts GET
    alias: str = ""  # a second path

    @property
    def method(self) -> str:
        return self.endpoint.split()[0]

    @property
    def path(self) -> str:
        return self.endpoint.split()[1]
