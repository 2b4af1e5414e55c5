"""Formats a `ResponseStream` as one of Anthropic's messages, streamed or whole."""

from typing import Any

from msgspec import DecodeError, Raw, Struct
from msgspec.json import decode, encode

from baton_router.api.anthropic.errors import error_body
from baton_router.api.anthropic.signatures import PLAIN_SIGNATURE, pack_reasoning
from baton_router.api.responses import ResponseFormatter, sse_event
from baton_router.errors import RequestError
from baton_router.output.blocks import Block, BlockDelta, BlockKind
from baton_router.output.choice_stream import ChoiceDelta
from baton_router.output.response_stream import ResponseStream

_BLOCK_BYTES = 512  # the approximate memory of a buffered block, apart from its text
# A `content_block_delta` event up to its text. It takes the block's index.
_DELTA_PREFIX = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":%b'
)
_DELTA_FIELDS = {
    BlockKind.TEXT: b'"text_delta","text":',
    BlockKind.REASONING: b'"thinking_delta","thinking":',
    BlockKind.TOOL_CALL: b'"input_json_delta","partial_json":',
}


class TextContent(Struct, tag="text"):
    """A block of the answer's text."""

    text: str


class ThinkingContent(Struct, tag="thinking"):
    """A block of reasoning. Send it back unchanged in the next turn."""

    thinking: str
    signature: str


class ToolUseContent(Struct, tag="tool_use"):
    """A tool call. Its `input` is an object."""

    id: str
    name: str
    input: Any


OutputContent = TextContent | ThinkingContent | ToolUseContent


class ThinkingUsage(Struct):
    """How many of the output tokens were reasoning."""

    thinking_tokens: int


class MessageUsage(Struct, kw_only=True):
    """A message's token counts. Its prompt has `input_tokens` plus `cache_read_input_tokens`."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0  # Baton caches every prompt, and does not count it apart.
    output_tokens: int = 0
    output_tokens_details: ThinkingUsage | None = None


class MessageResponse(Struct, tag="message", kw_only=True):
    """The response of `/v1/messages`."""

    id: str
    role: str = "assistant"
    model: str
    content: list[OutputContent]
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: MessageUsage


class MessageFormatter(ResponseFormatter):
    """The `ResponseFormatter` of `/v1/messages`."""

    def __init__(
        self, stream: ResponseStream, *, model: str, max_tokens: int, omits_thinking: bool
    ) -> None:
        """`max_tokens` is the client's limit, which may be more than the context has room for."""
        self._stream, self._choice = stream, stream.choices[0]
        self._model, self._max_tokens, self._omits_thinking = model, max_tokens, omits_thinking
        self._has_started = self._has_cut_off_call = False
        self._delta_prefix = b""  # for the open block, or empty if its text is not streamed
        self._buffers: dict[Block, bytearray] = {}  # the text of each block that is not streamed

    def stream_events(self, delta: ChoiceDelta) -> bytes:
        events = []
        if not self._has_started:  # The cache reads are not known before the first delta.
            self._has_started = True
            usage = self._input_usage()
            message = MessageResponse(
                id=self._stream.id, model=self._model, content=[], usage=usage
            )
            events.append(_event("message_start", message=message))
        for piece in delta.blocks:
            if piece.is_start:
                events.append(self._start_block(piece.block))
            if not self._delta_prefix:
                self._buffer(piece)
            elif piece.text:
                events += self._delta_prefix, encode(piece.text), b"}}\n\n"
            if piece.is_end:
                events.append(self._end_block(piece.block))
        return b"".join(events)

    def end_events(self) -> bytes:
        reason, sequence = self._stop()
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        return _event("message_delta", delta=delta, usage=self._usage()) + _event("message_stop")

    def error_events(self, error: RequestError) -> bytes:
        return sse_event(error_body(error, self._stream.id), "error")

    def keep_alive_event(self) -> bytes:
        return _event("ping")

    def accumulate(self, delta: ChoiceDelta) -> None:
        for piece in delta.blocks:
            self._buffer(piece)
            self._has_cut_off_call |= piece.block.is_cut_off

    def full_response(self) -> MessageResponse:
        reason, sequence = self._stop()
        return MessageResponse(
            id=self._stream.id,
            model=self._model,
            content=[self._content(block, data) for block, data in self._buffers.items()],
            stop_reason=reason,
            stop_sequence=sequence,
            usage=self._usage(),
        )

    def _start_block(self, block: Block) -> bytes:
        self._delta_prefix = _DELTA_PREFIX % (block.index, _DELTA_FIELDS[block.kind])
        content: OutputContent = TextContent("")
        if block.kind is BlockKind.TOOL_CALL:
            content = ToolUseContent(block.call_id, block.name, {})
        elif block.kind is BlockKind.REASONING:
            content = ThinkingContent("", "")
            if self._omits_thinking:
                self._delta_prefix = b""
        return _event("content_block_start", index=block.index, content_block=content)

    def _end_block(self, block: Block) -> bytes:
        self._has_cut_off_call |= block.is_cut_off
        stop = _event("content_block_stop", index=block.index)
        if block.kind is not BlockKind.REASONING:
            return stop
        signature = self._signature(self._buffers.get(block, bytearray()))
        delta = {"type": "signature_delta", "signature": signature}
        return _event("content_block_delta", index=block.index, delta=delta) + stop

    def _buffer(self, piece: BlockDelta) -> None:
        data = piece.text.encode()
        if piece.is_start:
            self._buffers[piece.block] = bytearray()
        self._buffers[piece.block] += data
        self._stream.charge_memory(len(data) + _BLOCK_BYTES * piece.is_start)

    def _content(self, block: Block, data: bytearray) -> OutputContent:
        if block.kind is BlockKind.TEXT:
            return TextContent(data.decode())
        if block.kind is BlockKind.TOOL_CALL:
            return ToolUseContent(block.call_id, block.name, _tool_input(block, data))
        return ThinkingContent("" if self._omits_thinking else data.decode(), self._signature(data))

    def _signature(self, reasoning: bytearray) -> str:
        return pack_reasoning(reasoning) if self._omits_thinking else PLAIN_SIGNATURE

    def _stop(self) -> tuple[str, str | None]:
        """Returns the `stop_reason` and the `stop_sequence`."""
        choice = self._choice
        if isinstance(choice.matched_stop, str):
            return "stop_sequence", choice.matched_stop
        if choice.finish == "length" and choice.num_output_tokens < self._max_tokens:
            return "model_context_window_exceeded", None
        if choice.finish != "stop":  # The API has no reason of its own for an abort.
            return "max_tokens", None
        has_calls = choice.finish_reason == "tool_calls" and not self._has_cut_off_call
        return "tool_use" if has_calls else "end_turn", None

    def _input_usage(self) -> MessageUsage:
        num_cached = self._choice.generation.stats.cached_tokens
        num_uncached = self._choice.num_prompt_tokens - num_cached
        return MessageUsage(input_tokens=num_uncached, cache_read_input_tokens=num_cached)

    def _usage(self) -> MessageUsage:
        usage = self._input_usage()
        usage.output_tokens = self._choice.num_output_tokens
        usage.output_tokens_details = ThinkingUsage(self._choice.num_reasoning_tokens)
        return usage


def _event(name: str, **fields: object) -> bytes:
    return sse_event({"type": name, **fields}, name)


def _tool_input(block: Block, arguments: bytearray) -> object:
    """Returns a call's arguments as a JSON object, even if the model did not write one."""
    try:
        decode(arguments, type=dict)
    except (DecodeError, RecursionError):
        if block.is_cut_off or not arguments.strip():
            return {}
        # With an empty input, a tool whose parameters are optional would run as if nothing failed.
        return {"INVALID_JSON": arguments.decode()}
    return Raw(arguments)
