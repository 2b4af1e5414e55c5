"""Formats a `ResponseStream` as a response of the Responses API, streamed or whole."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from msgspec.json import encode

from baton_router.api.json_chunks import encode_chunks
from baton_router.api.openai_responses.output_items import Event, OutputItem
from baton_router.api.openai_responses.requests import ResponsesCall
from baton_router.api.openai_responses.store import StoredResponse, StoredTurn
from baton_router.api.openai_responses.text_logprobs import TextLogprobs
from baton_router.api.responses import (
    CHUNK_BYTES,
    OPENAI_ERRORS,
    ResponseFormatter,
    sse_event_chunks,
)
from baton_router.errors import RequestError
from baton_router.input.tokenizer import ModelTokenizer
from baton_router.output.blocks import BlockDelta, BlockKind
from baton_router.output.choice_stream import ChoiceDelta
from baton_router.output.response_stream import ResponseStream

_ITEM_BYTES = 1024  # the approximate memory of an output item, apart from its text
# The SDK allows only a fixed set of codes in a failed response. The `error` event has Baton's own.
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesFormatter(ResponseFormatter):
    """The `ResponseFormatter` of `/v1/responses`.

    A stream's last event repeats the whole response, so the output is buffered even when streaming.
    """

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        call: ResponsesCall,
        store: Callable[[StoredResponse], None] | None,
        stream: ResponseStream,
    ) -> None:
        """`store` gets the finished response before the client does."""
        self._call, self._store, self._stream = call, store, stream
        self._choice, self._created_at = stream.choices[0], int(time.time())
        self._items: list[OutputItem] = []
        self._sequence_number = -1  # of the latest event
        self._delta_head = b""  # the bytes with which each delta event of the open item begins
        self._logprobs = None if call.request.top_logprobs is None else TextLogprobs(tokenizer)
        self._choice.parses_each_token = self._logprobs is not None

    def start_events(self) -> bytes | Iterator[bytes]:
        fields = {"response": self._document("in_progress")}
        events = [("response.created", fields), ("response.in_progress", fields)]
        return _joined(self._encode(events))

    def stream_events(self, delta: ChoiceDelta) -> bytes | Iterator[bytes]:
        logprobs = iter(self._logprobs.match(delta)) if self._logprobs else None
        chunks: list[bytes] = []
        has_ended_item = False
        for piece in delta.blocks:
            if piece.is_start:
                chunks += self._start_events(self._start_item(piece))
            text, extra_field = self._append(piece, next(logprobs) if logprobs else None)
            if text:
                self._sequence_number += 1
                values = self._delta_head, encode(text), extra_field, self._sequence_number
                chunks.append(b'%b%b%b,"sequence_number":%d}\n\n' % values)
            if piece.is_end:
                chunks += self._encode(self._end_item(piece, delta).end_events())
                has_ended_item = True
        return _joined(chunks) if has_ended_item else b"".join(chunks)

    def end_events(self) -> bytes | Iterator[bytes]:
        response = self.full_response()
        return _joined(self._encode([(f"response.{response['status']}", {"response": response})]))

    def error_events(self, error: RequestError) -> bytes | Iterator[bytes]:
        """OpenAI's SDK raises at an event with an `error` object, and Codex at the failure."""
        if self._items and self._items[-1].status == "in_progress":
            self._items[-1].status = "incomplete"
        details = {"code": error.code, "message": error.message, "param": error.param}
        body = OPENAI_ERRORS.encode(error)[1]
        assert isinstance(body, dict)
        failure = {"code": _FAILURE_CODES.get(error.status, "server_error")}
        response = self._document("failed") | {"error": details | failure}
        events: list[Event] = [
            ("error", details | body),
            ("response.failed", {"response": response}),
        ]
        return _joined(self._encode(events))

    def keep_alive_event(self) -> bytes:
        """Codex drops a stream that sends only comments, so this is an event.

        More clients know `response.in_progress`, but it would have to repeat all of the output.
        """
        if self._items:
            return b"".join(self._encode([("keepalive", {})]))
        fields = {"response": self._document("in_progress")}
        return b"".join(self._encode([("response.in_progress", fields)]))

    def accumulate(self, delta: ChoiceDelta) -> None:
        logprobs = iter(self._logprobs.match(delta)) if self._logprobs else None
        for piece in delta.blocks:
            if piece.is_start:
                self._start_item(piece)
            self._append(piece, next(logprobs) if logprobs else None)
            if piece.is_end:
                self._end_item(piece, delta)

    def full_response(self) -> dict[str, Any]:
        if self._choice.finish == "stop":
            response = self._document("completed") | {"completed_at": int(time.time())}
        else:  # OpenAI has no reason for an abort.
            reason = "max_output_tokens" if self._choice.finish == "length" else None
            response = self._document("incomplete") | {"incomplete_details": {"reason": reason}}
        if self._store:
            outputs = [encode(item.as_input()) for item in self._items]
            turn = StoredTurn(self._call.previous, self._call.encoded_inputs, outputs)
            self._store(StoredResponse(list(encode_chunks(response)), turn))
        return response

    def _start_item(self, piece: BlockDelta) -> OutputItem:
        self._stream.charge_memory(_ITEM_BYTES)
        item = OutputItem(self._stream.id, len(self._items), piece.block, self._call.tools)
        self._items.append(item)
        return item

    def _start_events(self, item: OutputItem) -> list[bytes]:
        kind, fields = item.delta_event()
        opening = encode({"type": kind, **fields}).removesuffix(b"}")
        self._delta_head = b'event: %b\ndata: %b,"delta":' % (kind.encode(), opening)
        return self._encode(item.start_events())

    def _append(self, piece: BlockDelta, logprobs: list[Any] | None) -> tuple[str, bytes]:
        """Adds a piece to the open item. Returns its text, and its event's `logprobs` field."""
        item, text, extra_field = self._items[-1], piece.text, b""
        if item.decoder:
            text = item.decoder.push(text)
            if piece.is_end:
                text += item.decoder.finish(is_cut_off=piece.block.is_cut_off)
        item.text += (data := text.encode())
        num_bytes = len(data) or len(piece.text)  # A decoder may hold what it does not return.
        if item.logprobs is not None:
            extra_field = b',"logprobs":[]'
            if logprobs:
                extra_field = b',"logprobs":' + encode(logprobs)
                num_bytes += item.logprobs.extend(logprobs)
        self._stream.charge_memory(num_bytes)
        return text, extra_field

    def _end_item(self, piece: BlockDelta, delta: ChoiceDelta) -> OutputItem:
        item, is_cut_off = self._items[-1], piece.block.is_cut_off
        if piece.block.kind is not BlockKind.TOOL_CALL:
            is_cut_off = piece is delta.blocks[-1] and self._choice.finish in ("length", "abort")
        item.status = "incomplete" if is_cut_off else "completed"
        return item

    def _document(self, status: str) -> dict[str, Any]:
        return {
            "id": self._stream.id,
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [item.as_output() for item in self._items],
            "usage": None if status == "in_progress" else self._usage(),
            **self._call.echo,
        }

    def _usage(self) -> dict[str, Any]:
        choice = self._choice
        cached = {"cached_tokens": choice.generation.stats.cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": choice.num_prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": choice.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.num_reasoning_tokens},
            "total_tokens": choice.num_prompt_tokens + choice.num_output_tokens,
        }

    def _encode(self, events: Iterable[Event]) -> list[bytes]:
        """Numbers the events, and returns their bytes in chunks."""
        chunks: list[Iterator[bytes]] = []
        for kind, fields in events:
            self._sequence_number += 1
            event = {"type": kind, **fields, "sequence_number": self._sequence_number}
            chunks.append(sse_event_chunks(event, kind))
        return list(chain.from_iterable(chunks))


def _joined(chunks: list[bytes]) -> bytes | Iterator[bytes]:
    """Joins small events into one write, and leaves large ones to be written in chunks."""
    return b"".join(chunks) if sum(map(len, chunks)) <= CHUNK_BYTES else iter(chunks)
