"""Receives and parses JSON request bodies, within limits on their size and time.

A known field that could change the output is used, or rejected as unsupported. A few that cannot,
such as `user`, are accepted and unused. Unknown fields are ignored, and the response's
`X-Baton-Ignored-Fields` header lists the first 16 of them.
"""

import asyncio
import gc
import logging
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from baton_router.errors import RequestError, invalid_value, unsupported_parameter
from baton_router.input.text_pool import PARSE_SPEEDUP, TextThreadPool
from baton_router.memory_budget import MemoryClaim, current_claim, timeout_error
from baton_router.routing.worker_pool import WorkerPool

log = logging.getLogger(__name__)

S = TypeVar("S", bound=msgspec.Struct)
T = TypeVar("T")

MAX_REQUEST_BYTES = 8 << 20  # for an HTTP body, after decompression, or a gRPC message
# A body may have this many JSON values, plus three for each token of the context length.
BASE_MAX_VALUES = 128 << 10
IGNORED_HEADER = "X-Baton-Ignored-Fields"
_MAX_IGNORED_LISTED = 16  # names in one header
_MAX_IGNORED_LOGGED = 256  # distinct names in the life of the process
_MIN_CHUNK_BYTES = 4096  # Smaller chunks are joined, since each object has an overhead.
_DECOMPRESS_COST = 64 << 10  # the `TextThreadPool` cost of a body that expands to the largest size
_MEASURE_BATCH_SIZE = 4096  # objects; other threads can take the GIL between two batches
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}  # by content encoding

# Maps each field that Baton knows but does not implement to the values that have no effect. Those
# values and null are accepted, and any other is rejected as unsupported.
NeutralValues = Mapping[str, tuple[Any, ...]]


@dataclass
class JsonBody:
    """A request's decoded JSON object, which a protocol's parser converts to typed structs."""

    fields: dict[str, Any]
    num_bytes: int
    ignored: dict[str, None]  # the unknown fields found so far, as an ordered set

    def parse(self, struct: type[S], neutral: NeutralValues | None = None) -> S:
        """Converts the whole body to a `struct`."""
        return self.parse_field(struct, self.fields, "", neutral)

    def extract(self, struct: type[S]) -> S:
        """Removes the fields of a `struct` from the body, and converts only those."""
        names = [name for name in struct.__struct_encode_fields__ if name in self.fields]
        return self.parse_field(struct, {name: self.fields.pop(name) for name in names}, "")

    def parse_field(
        self, struct: type[S], value: Any, path: str, neutral: NeutralValues | None = None
    ) -> S:
        """Converts the `value` at `path` in the body to a `struct`. A null field is unset."""
        if not isinstance(value, dict):
            raise invalid_value(path, "must be an object")
        prefix, known, given = path and f"{path}.", struct.__struct_encode_fields__, {}
        for name, item in value.items():
            if item is None:
                continue
            if name in known:
                given[name] = item
            elif neutral and name in neutral:
                if item not in neutral[name]:
                    raise unsupported_parameter(prefix + name)
            elif len(self.ignored) < _MAX_IGNORED_LISTED:
                self.ignored[re.sub(r"\[\d+\]", "", prefix) + _sanitize(name)] = None
        try:
            return msgspec.convert(given, struct, str_keys=True)
        except msgspec.ValidationError as error:
            raise _type_error(str(error), prefix) from None


class BodyReader:
    """Reads HTTP bodies. It parses small ones on the event loop, and larger ones on a thread."""

    def __init__(self, threads: TextThreadPool, worker_pool: WorkerPool) -> None:
        self._threads, self._worker_pool = threads, worker_pool
        self._logged_fields: set[str] = set()

    async def read(
        self, request: web.Request, parse: Callable[[JsonBody], T]
    ) -> tuple[T, dict[str, str]]:
        """Returns the result of `parse` on the body, and the headers to add to the response."""
        claim = current_claim.get()
        data = await _receive(request, claim)
        encoding = request.headers.get("Content-Encoding", "").lower()
        if encoding in ("br", "zstd"):
            message = f"The content encoding {encoding} is not supported. Use gzip, or none."
            raise RequestError(400, "invalid_body", message)
        if bits := _WINDOW_BITS.get(encoding):
            compressed_size = len(data)
            data = await self._threads.run(_DECOMPRESS_COST, partial(_decompress, data, bits))
            claim.grow(len(data) - compressed_size)
        max_values = BASE_MAX_VALUES
        if len(data) > max_values:  # `limits` needs a worker, so small bodies do without it.
            max_values += 3 * self._worker_pool.limits().context_length
        ignored: dict[str, None] = {}

        def decode_and_parse() -> tuple[T, int]:
            fields = _decode_json(data, max_values)
            size = _deep_size(fields)
            return parse(JsonBody(fields, len(data), ignored)), size

        # The first argument is the job's cost, as the number of characters to tokenize in its time.
        result, parsed_size = await self._threads.run(len(data) // PARSE_SPEEDUP, decode_and_parse)
        claim.grow(max(0, parsed_size - len(data)))  # The parsed objects replace the raw bytes.
        if not ignored:
            return result, {}
        new_fields = (name for name in ignored if name not in self._logged_fields)
        for name in list(islice(new_fields, _MAX_IGNORED_LOGGED - len(self._logged_fields))):
            self._logged_fields.add(name)
            log.warning("ignoring the unknown request field %s", name)
        return result, {IGNORED_HEADER: ", ".join(ignored)}


def ignored_tools_header(names: Iterable[str]) -> dict[str, str]:
    """Returns the response header that names the tools that are left out, if there are any."""
    value = ", ".join(map(_sanitize, islice(names, _MAX_IGNORED_LISTED)))
    return {"X-Baton-Ignored-Tools": value} if value else {}


async def _receive(request: web.Request, claim: MemoryClaim) -> bytes:
    """Reads the raw body. aiohttp's `request.read` would keep a copy until the next request."""
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise _too_large_error()
    limits, content = claim.budget.limits, request.content
    chunks: list[bytes] = []
    size, loop = 0, asyncio.get_running_loop()
    deadline = loop.time() + limits.body_seconds
    claim.begin_client_wait()
    try:
        while not content.at_eof():
            if not (chunk := content.read_nowait()):
                chunk_deadline = min(deadline, loop.time() + limits.body_silence_seconds)
                async with asyncio.timeout_at(chunk_deadline):
                    chunk = await content.readany()
            if (size := size + len(chunk)) > MAX_REQUEST_BYTES:
                raise _too_large_error()
            claim.grow(len(chunk))
            if chunks and len(chunks[-1]) < _MIN_CHUNK_BYTES:
                chunk = chunks.pop() + chunk
            chunks.append(chunk)
        return b"".join(chunks)
    except TimeoutError:
        raise timeout_error(
            f"The body arrived too slowly. Send all of it within {limits.body_seconds:g} s, "
            f"and do not pause for more than {limits.body_silence_seconds:g} s."
        ) from None
    except web.RequestPayloadError:
        raise _encoding_error() from None
    finally:
        claim.end_client_wait()
        chunks.clear()  # An error's traceback refers to this list, and can outlive the request.


def _decompress(data: bytes, window_bits: int) -> bytes:
    decompressor = zlib.decompressobj(window_bits)
    try:
        decompressed = decompressor.decompress(data, MAX_REQUEST_BYTES + 1)
    except zlib.error:
        raise _encoding_error() from None
    if len(decompressed) > MAX_REQUEST_BYTES:
        raise _too_large_error()
    if not decompressor.eof or decompressor.unused_data:
        raise _encoding_error()
    return decompressed


def _too_large_error() -> RequestError:
    message = f"The body is over {MAX_REQUEST_BYTES} bytes. Send fewer or shorter prompts."
    return RequestError(413, "request_too_large", message)


def _encoding_error() -> RequestError:
    message = "The body cannot be decoded. Check its Content-Encoding and Transfer-Encoding."
    return RequestError(400, "invalid_body", message)


def _deep_size(fields: dict[str, Any]) -> int:
    """Returns the bytes that decoded JSON takes, which can be twenty times the size of its text."""
    total = 0
    pending: list[Any] = [fields]
    while pending:
        values = pending[-_MEASURE_BATCH_SIZE:]
        del pending[-_MEASURE_BATCH_SIZE:]
        total += sum(map(sys.getsizeof, values))
        pending += gc.get_referents(*values)
        pending += [key for value in values if type(value) is dict for key in value]
    return total


def _decode_json(data: bytes, max_values: int) -> dict[str, Any]:
    # The decoder holds the GIL while it creates objects, even on a thread, so bound their number
    # first. Every value follows a comma or a bracket, and counting those is about 50 times faster.
    if len(data) > max_values and sum(map(data.count, (b",", b"[", b"{"))) > max_values:
        message = (
            f"The body has too many JSON values: it has over {max_values} commas and opening "
            "brackets. Send fewer or shorter prompts."
        )
        raise RequestError(413, "request_too_large", message)
    try:
        fields = msgspec.json.decode(data)
    except RecursionError:
        message = "The body is nested too deeply. Use fewer levels of objects and arrays."
        raise RequestError(400, "invalid_json", message) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = (
            f"The body is not valid JSON: {error}. Send one JSON object in UTF-8, without NaN, "
            "Infinity or unpaired surrogates."
        )
        raise RequestError(400, "invalid_json", message) from None
    if not isinstance(fields, dict):
        raise RequestError(400, "invalid_json", "The body must be a JSON object.")
    return fields


def _type_error(text: str, prefix: str) -> RequestError:
    """Converts msgspec's validation error, which gives the field's path only in its text."""
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", text):
        param = prefix + missing[1]
        return RequestError(400, "missing_required_parameter", f"`{param}` is required.", param)
    reason, _, location = text.rpartition(" - at ")
    param = prefix + location.partition("`$.")[2].rstrip("`").removesuffix("[...]")
    return RequestError(400, "invalid_type", f"`{param}` is not valid. {reason[:200]}.", param)


def _sanitize(name: str) -> str:
    """Makes a name that a client sent safe to put into a header or a log."""
    return re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII) or "?"
