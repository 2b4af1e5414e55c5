"""Writes responses and errors over HTTP, as one JSON document or as server-sent events (SSE).

A *claim* is a call's share of the router's memory budget. While a write waits for the client, the
claim is marked, so that the budget can evict a stalled client first.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

from aiohttp import web
from msgspec.json import encode

from baton_proto.v1.worker_pb2 import Logprobs
from baton_router.api.json_chunks import encode_chunks
from baton_router.api.keep_alive import KeepAliveTimer
from baton_router.api.response_schemas import ErrorResponse
from baton_router.errors import RequestError
from baton_router.input.request import ParsedRequest
from baton_router.memory_budget import current_claim
from baton_router.metrics.requests import RouterMetrics
from baton_router.output.choice_stream import ChoiceDelta
from baton_router.output.response_stream import ResponseStream

log = logging.getLogger(__name__)

CHUNK_BYTES = 64 << 10  # A longer response or event is written in chunks of this size.
STATUS_OK = {"status": "ok"}  # the response of a call that has no other result

_JSON_HEADERS = {"Content-Type": "application/json"}
_SSE_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Without this, nginx buffers the events.
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_DONE = b"data: [DONE]\n\n"
_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot represent


class ResponseFormatter(Protocol):
    """Formats one response for one HTTP protocol.

    With streaming, `stream_events` gets each delta. Without streaming, `accumulate` gets each
    delta, and `full_response` runs last. A formatter must pass the size of whatever it buffers to
    `ResponseStream.charge_memory`.

    A formatter names this protocol as its base. It then has OpenAI's events for the start, the end,
    an error and a keep-alive, unless it defines its own.
    """

    def start_events(self) -> bytes | Iterator[bytes]:
        """Returns the events that open a stream, before the first delta."""
        return b""

    def stream_events(self, delta: ChoiceDelta) -> bytes | Iterator[bytes]:
        """Returns the delta's server-sent events. A large event may come as chunks."""

    def end_events(self) -> bytes | Iterator[bytes]:
        """Returns the events that follow the last delta of a stream that has not failed."""
        return _DONE

    def error_events(self, error: RequestError) -> bytes | Iterator[bytes]:
        """Returns the events that end a stream that has failed, in place of `end_events`."""
        return sse_event(_encode_openai_error(error)[1]) + _DONE

    def keep_alive_event(self) -> bytes:
        """Returns the event that a stream sends when it has been silent for a while."""
        return b": keep-alive\n\n"

    def accumulate(self, delta: ChoiceDelta) -> None: ...

    def full_response(self) -> object:
        """Returns the JSON document, in a form that `encode_chunks` takes."""


@dataclass(frozen=True)
class ParsedCall:
    """One parsed HTTP call: a `ParsedRequest` for each prompt, and how to format the response."""

    client_request_id: str
    requests: Sequence[ParsedRequest]
    stream: bool
    make_formatter: Callable[[ResponseStream], ResponseFormatter]


@dataclass(frozen=True)
class ErrorEncoder:
    """How one protocol reports an error before its response has begun."""

    encode: Callable[[RequestError], tuple[int, object]]  # It returns the status and the JSON body.
    body_type: Any  # the type of that body, for the OpenAPI document
    headers: Callable[[Any], Mapping[str, str]] = lambda _: {}  # It gets that body.


def _encode_openai_error(error: RequestError) -> tuple[int, object]:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, default_type)
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return error.status, {"error": details}


OPENAI_ERRORS = ErrorEncoder(_encode_openai_error, ErrorResponse)


async def send_response(
    request: web.Request,
    stream: ResponseStream,
    call: ParsedCall,
    headers: Mapping[str, str],
    metrics: RouterMetrics,
) -> web.StreamResponse:
    """Consumes `stream`, and returns once the last byte of the response has been written."""
    if not call.stream:
        with stream:
            formatter = call.make_formatter(stream)
            async for delta in stream:
                formatter.accumulate(delta)
        chunks = encode_chunks(formatter.full_response())
        return await send_document(request, chunks, {**_JSON_HEADERS, **headers})

    # `write` waits for a slow client. Meanwhile its tokens pile up in `stream`, as compact ids.
    response = web.StreamResponse(headers={**_SSE_HEADERS, **headers})
    last = b""  # The last delta's events share one write with the events that end the stream.
    try:
        with stream:
            formatter = call.make_formatter(stream)
            await asyncio.sleep(0)  # Let the `Submit`s go to the workers before the HTTP headers.
            await response.prepare(request)
            if opening := formatter.start_events():
                chunks = iter([opening]) if isinstance(opening, bytes) else opening
                await _write_chunks(response, _rechunk(chunks))
            with KeepAliveTimer(request, response, formatter.keep_alive_event) as keep_alive:
                async for delta in stream:
                    events = formatter.stream_events(delta)
                    if not isinstance(events, bytes):
                        with keep_alive.paused():
                            await _write_chunks(response, _rechunk(events), stream)
                    elif stream.has_ended:
                        last = events
                    elif events:
                        await response.write(events)
        ending = formatter.end_events()
    except ConnectionError:
        return response
    except Exception as error:
        if not response.prepared:
            raise
        # The status has been sent, so the error becomes the last event.
        ending = formatter.error_events(record_error(error, metrics))
    if not isinstance(ending, bytes):
        await _write_chunks(response, _rechunk(chain([last], ending)))
        last = ending = b""
    current_claim.get().begin_client_wait()
    await response.write_eof(last + ending)
    return response


async def send_document(
    request: web.Request, chunks: Iterable[bytes], headers: Mapping[str, str], status: int = 200
) -> web.StreamResponse:
    """Writes a short body at once, and a long one only as fast as the client reads it."""
    response: web.StreamResponse
    chunks = _rechunk(chunks)
    first = next(chunks, b"")
    if len(first) < CHUNK_BYTES:
        response = web.Response(body=first, status=status, headers=headers)
        await response.prepare(request)
    else:
        response = web.StreamResponse(status=status, headers=headers)
        await response.prepare(request)
        await _write_chunks(response, chain([first], chunks))
    await response.write_eof()
    return response


def sse_event(value: object, name: str = "") -> bytes:
    """Returns one server-sent event with JSON data, and with an `event:` line if it has a name."""
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), encode(value))
    return b"data: %b\n\n" % encode(value)


def sse_event_chunks(value: object, name: str = "") -> Iterator[bytes]:
    """Returns the same as `sse_event` in chunks, for a large value that `encode_chunks` takes."""
    head = b"event: %b\ndata: " % name.encode() if name else b"data: "
    return chain([head], encode_chunks(value), [b"\n\n"])


def json_response(
    value: object, headers: Mapping[str, str] | None = None, status: int = 200
) -> web.Response:
    return web.Response(
        body=encode(value), status=status, headers=headers, content_type="application/json"
    )


def error_response(error: RequestError, encoder: ErrorEncoder = OPENAI_ERRORS) -> web.Response:
    status, body = encoder.encode(error)
    headers = {**_ERROR_HEADERS.get(error.status, {}), **encoder.headers(body)}
    return json_response(body, headers, status)


def record_error(error: Exception, metrics: RouterMetrics) -> RequestError:
    """Counts an error in the metrics, and returns what the client is to see of it.

    An unexpected exception is logged, and the client gets a 500 without its details.
    """
    if not isinstance(error, RequestError):
        log.error("a request failed", exc_info=error)
        message = "The router had an internal error. Its log has the cause."
        error = RequestError(500, "internal_error", message)
    metrics.errors.labels(error.status, error.code).inc()
    return error


def clamp_logprobs(logprobs: Iterable[float]) -> list[float]:
    """Replaces minus infinity with a finite value that JSON can represent."""
    return [logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB for logprob in logprobs]


def token_logprobs(entries: Iterable[Logprobs | None]) -> list[float | None]:
    """Returns each token's own logprob, and None for the token at `logprob_start_len`."""
    return [clamp_logprobs([entry.logprob])[0] if entry else None for entry in entries]


async def _write_chunks(
    response: web.StreamResponse, chunks: Iterable[bytes], stream: ResponseStream | None = None
) -> None:
    claim = current_claim.get()
    for chunk in chunks:
        claim.begin_client_wait()
        await response.write(chunk)
        claim.end_client_wait()
        if stream:
            stream.record_client_read()
        if len(chunk) == CHUNK_BYTES:
            await claim.budget.yield_to_event_loop()


def _rechunk(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the same bytes in chunks of exactly `CHUNK_BYTES`, except for the last."""
    buffer = bytearray()
    for chunk in chunks:
        view = memoryview(chunk)
        while len(view) >= (num_free := CHUNK_BYTES - len(buffer)):
            buffer += view[:num_free]
            yield bytes(buffer)
            buffer.clear()
            view = view[num_free:]
        buffer += view
    if buffer:
        yield bytes(buffer)
