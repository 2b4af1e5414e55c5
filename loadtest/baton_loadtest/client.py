"""A client for OpenAI-compatible servers. It is light, because it may share the server's CPU."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from baton_common.errors import StartupError

_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=600)
_QUERY_TIMEOUT = aiohttp.ClientTimeout(total=10)
_FAILURES = (aiohttp.ClientError, TimeoutError)


class DraftCounts(msgspec.Struct):
    """The part of SGLang's `spec_tokens_details` that can be added up over requests."""

    spec_verify_ct: int = 0
    spec_num_proposed_drafts: int = 0
    spec_num_correct_drafts: int = 0


@dataclass(frozen=True)
class RequestResult:
    """The outcome of one request. Times are in seconds since it was sent."""

    text: str = ""
    token_times: list[float] = field(default_factory=list)  # one per streamed chunk
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not report it
    error: str | None = None
    token_counts: list[int] | None = None  # of each chunk, if the server counts them as it streams
    drafts: DraftCounts | None = None  # if the server reports speculative decoding

    def gaps(self) -> list[float]:
        """Returns the time before each token but the first. A chunk's tokens share its gap.

        If the server does not count a chunk's tokens, the whole chunk has one gap.
        """
        counts = (self.token_counts or [1] * len(self.token_times))[1:]
        chunks = zip(pairwise(self.token_times), counts, strict=True)
        return [(end - start) / n for (start, end), n in chunks for _ in range(n)]

    def delayed_by(self, seconds: float) -> Self:
        """Returns the result with its times counted from `seconds` before it was sent."""
        return replace(self, token_times=[seconds + each for each in self.token_times])


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(msgspec.Struct):
    cache_n: int | None = None  # llama.cpp's cached tokens, which older versions omit from `usage`


class _Extension(msgspec.Struct):
    spec_tokens_details: DraftCounts | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    sglext: _Extension | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


@dataclass(frozen=True)
class FlagNames:
    """The flags that supplied a server's URL and API key, for error messages."""

    url: str = "--url"
    key: str = "--api-key"


@dataclass(frozen=True)
class BenchClient:
    """A connection pool for one server. Create it with `connect`."""

    url: URL
    session: aiohttp.ClientSession
    flags: FlagNames = FlagNames()
    cache_salt: str | None = None  # It is sent only if it is set, as some servers reject the field.

    async def get(self, path: str) -> Any:
        """Returns the JSON at `path`, or None if the server does not return any."""
        try:
            async with self.session.get(self.url / path, timeout=_QUERY_TIMEOUT) as response:
                if response.status in (401, 403):
                    raise StartupError(f"{self.url} refused the request; check {self.flags.key}")
                return msgspec.json.decode(await response.read()) if response.ok else None
        except msgspec.DecodeError:
            return None
        except _FAILURES as error:
            raise self._connection_error(error) from None

    async def metrics(self) -> str:
        """Returns the text of `/metrics`, or an empty string if that fails."""
        with suppress(*_FAILURES):
            async with self.session.get(self.url / "metrics", timeout=_QUERY_TIMEOUT) as response:
                return await response.text(errors="replace") if response.ok else ""
        return ""

    async def post(self, path: str, body: object) -> AsyncIterator[Any]:
        """Yields a stream's events, or the one JSON response. Raises `StartupError` on errors."""
        try:
            async with self.session.post(self.url / path, json=body) as response:
                if response.content_type != "text/event-stream":
                    yield _decode_or_raise(await response.read())
                    return
                partial = b""
                async for data in response.content.iter_any():
                    *lines, partial = (partial + data).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            yield _decode_or_raise(line[5:])
        except (*_FAILURES, msgspec.DecodeError) as error:
            raise self._connection_error(error) from None

    async def first_model(self) -> str:
        """Returns the first model that the server lists."""
        match await self.get("v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        raise StartupError(f"{self.url / 'v1/models'} lists no model; name one with --model")

    async def context_length(self, model: str) -> int | None:
        """Returns the most tokens that a request may have, if the server lists that."""
        match await self.get("v1/models"):
            case {"data": [*models]}:
                # llama.cpp answers to any name, so a server's only model counts whatever it is.
                for each in models:
                    match each:
                        case {"max_model_len": int(length)} | {"meta": {"n_ctx": int(length)}} if (
                            length > 0 and (len(models) == 1 or each.get("id") == model)
                        ):
                            return length
        return None

    def with_new_salt(self) -> Self:
        """Returns a client whose requests share no cached KV with any earlier ones."""
        return replace(self, cache_salt=f"bench-{secrets.token_hex(8)}")

    async def supports_cache_salt(self) -> bool:
        """Whether the server is Baton, which keeps the KV of different cache salts apart."""
        with suppress(StartupError):
            match await self.get("v1/models"):
                case {"data": [{"owned_by": "baton"}, *_]}:
                    return True
        return False

    async def flush_cache(self) -> bool:
        """Empties the prefix cache through SGLang's route, and returns whether that worked."""
        url = self.url / "flush_cache"
        try:
            async with self.session.post(url, json={}, timeout=_QUERY_TIMEOUT) as response:
                return response.ok
        except _FAILURES:
            return False

    async def complete(
        self,
        model: str,
        prompt: str,
        output_tokens: int,
        on_first_event: Callable[[], None] | None = None,
    ) -> RequestResult:
        """Streams a greedy completion of exactly `output_tokens`.

        `on_first_event` is called no later than the first token arrives.
        """
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        if self.cache_salt:  # Only Baton gets a salt, and other servers may reject both fields.
            body |= {"cache_salt": self.cache_salt, "return_spec_tokens_details": True}
        sent = time.perf_counter()
        try:
            async with self.session.post(self.url / "v1/completions", json=body) as response:
                if not response.ok:
                    text = await response.text(errors="replace")
                    return RequestResult(error=f"HTTP {response.status}: {text[:300]}")
                # While streaming, only record arrival times. Parsing waits until the end.
                reads = []
                async for data in response.content.iter_any():
                    reads.append((time.perf_counter() - sent, data))
                    if on_first_event and b"{" in data:  # A keep-alive comment has no JSON.
                        on_first_event()
                        on_first_event = None
            return _parse(reads, output_tokens)
        except (*_FAILURES, msgspec.DecodeError) as error:
            return RequestResult(error=_describe(error))

    def _connection_error(self, error: Exception) -> StartupError:
        hint = f"is the server running, and {self.flags.url} right?"
        return StartupError(f"no response from {self.url}; {hint} ({_describe(error)})")


@asynccontextmanager
async def connect(
    url: str, api_key: str | None, flags: FlagNames | None = None
) -> AsyncIterator[BenchClient]:
    """Yields a client for the server at `url`, which may omit `http://` or end in `/v1`."""
    flags = flags or FlagNames()
    try:
        root = URL((url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"))
    except ValueError as error:
        raise StartupError(f"{flags.url} {url!r} is not valid: {error}") from None
    if api_key and not api_key.isprintable():
        raise StartupError(f"{flags.key} has a control character")
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=_TIMEOUT,
        # Some servers close a connection after a stream, which would fail the next request on it.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
    ) as session:
        yield BenchClient(root, session, flags)


def _decode_or_raise(data: bytes) -> Any:
    match found := msgspec.json.decode(data):
        case {"error": {"message": message} | message}:
            raise StartupError(str(message))
    return found


def _events(reads: list[tuple[float, bytes]]) -> Iterator[tuple[float, _Chunk]]:
    """Yields each server-sent event with the time at which its last byte arrived."""
    partial = b""
    for arrived, data in reads:
        *lines, partial = (partial + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                yield arrived, _CHUNK.decode(payload)


def _parse(reads: list[tuple[float, bytes]], output_tokens: int) -> RequestResult:
    """Turns a stream's raw reads into a result.

    Tokens are counted from `usage`, never from chunks. vLLM and Baton put several tokens in one
    chunk when they accept drafts or fall behind, and llama.cpp when a character spans several.
    """
    texts: list[str] = []
    times: list[float] = []
    totals = [0]  # the output tokens after each chunk that had its own usage
    usage, cached, drafts = None, None, None
    for arrived, chunk in _events(reads):
        if chunk.error:
            return RequestResult(error=f"in the stream: {chunk.error}")
        usage = chunk.usage or usage
        cached = chunk.timings.cache_n if chunk.timings else cached
        drafts = chunk.sglext.spec_tokens_details if chunk.sglext else drafts
        for choice in chunk.choices or ():
            texts.append(choice.text or "")
            if chunk.usage and len(totals) > len(times):  # Every chunk so far has had its usage.
                if chunk.usage.completion_tokens > totals[-1]:
                    totals.append(chunk.usage.completion_tokens)
                    times.append(arrived)
            # A final chunk without text carries no token, unless a token is still missing.
            elif choice.text or not choice.finish_reason or len(times) < output_tokens:
                times.append(arrived)
    if usage is None or not times:
        return RequestResult(error=f"the stream ended without {'usage' if times else 'tokens'}")
    if usage.completion_tokens != output_tokens:
        return RequestResult(
            error=f"{usage.completion_tokens} tokens came instead of {output_tokens}; "
            "does the server honor ignore_eos?"
        )
    if usage.prompt_tokens_details:
        cached = usage.prompt_tokens_details.cached_tokens
    counts = [after - before for before, after in pairwise(totals)]
    return RequestResult(
        *("".join(texts), times, usage.prompt_tokens, output_tokens, cached),
        token_counts=counts if len(counts) == len(times) else None,
        drafts=drafts,
    )


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
